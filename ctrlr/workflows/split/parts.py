"""Cutting a log in time into training, validation and test parts.

The input is read once, into a buffer that spills to disk, since it may be a pipe. The cuts are
found from the times alone; then each part is sorted on its own, by time or by a random key.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ctrlr.config.encode import DataOptions
from ctrlr.config.split import PARTS, SplitOptions
from ctrlr.errors import DataError, UsageError
from ctrlr.features.sidecar import Sidecar, find_sidecar, is_sidecar
from ctrlr.io.compression import plain_name
from ctrlr.io.formats.base import Format
from ctrlr.io.inputs import Input, fraction_read
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.files import atomic_output, atomic_path, check_output, writing
from ctrlr.runtime.jit import i64, kernel
from ctrlr.runtime.progress import Progress, silent
from ctrlr.runtime.randomness import random_bits
from ctrlr.workflows.split.reading import KeyedReader
from ctrlr.workflows.split.sorting import KeyedRows, Sorter, SpillBuffer, tie_at

_SHUFFLE_STREAM = int.from_bytes(b"split")
_LEAST_RUN_BYTES, _MOST_RUN_BYTES = 1 << 16, 1 << 30


@dataclass(frozen=True)
class SplitPart:
    path: str
    rows: int
    first: str | None  # its range of times, if there is a time column
    last: str | None


@dataclass(frozen=True)
class SplitSummary:
    rows: int
    parts: Mapping[str, SplitPart]
    cuts_moved: tuple[int, ...]  # by how many rows each cut moved to keep an instant whole
    time_format: str | None
    random: bool = False

    def notes(self) -> list[str]:
        """What a reader of the parts' sizes should know."""
        if self.random:
            return ["The rows were dealt at random, so the test part is no newer than the rest."]
        if self.time_format is None:
            return [
                "With no --time, the order of the rows was taken as their order in time.",
                "If they are sorted by something else, such as the label, add --random.",
            ]
        return [
            f"The cut before {name} moved {abs(rows):,} row{'s' * (abs(rows) > 1)} "
            f"{'later' if rows > 0 else 'earlier'}, to the nearest boundary between instants."
            for name, rows in zip(PARTS[1:], self.cuts_moved, strict=True)
            if rows
        ]


class _Cut(NamedTuple):
    rows: int  # before it
    last_key: int  # no row after it has a key this small
    moved: int


def split(
    inputs: Sequence[Input],
    folder: str,
    options: SplitOptions,
    data_options: DataOptions,
    progress: Progress = silent,
) -> SplitSummary:
    """Write the three parts into `folder`."""
    resources = data_options.resources
    # Sorting a run takes three times its size, and each part gathers one.
    run_bytes = min(max(resources.memory // 6, _LEAST_RUN_BYTES), _MOST_RUN_BYTES)
    with output_folder(folder), contextlib.ExitStack() as stack:
        reader, sidecar = KeyedReader(inputs, data_options, options), _shared_sidecar(inputs)
        spill = stack.enter_context(contextlib.closing(SpillBuffer(run_bytes, resources.temp_dir)))
        paths: list[str] = []
        for rows in reader.rows():
            paths = paths or _part_paths(folder, reader.first, inputs)
            if options.random:
                _draw_keys(options.seed, rows.keys)
            spill.add(rows)
            progress("read", reader.count, fraction_read(inputs))
        cuts = _find_cuts(spill, reader, options)

        sorters = [Sorter(run_bytes, resources.temp_dir) for _ in PARTS]
        for sorter in sorters:
            stack.callback(sorter.close)
        spans = _deal(spill, cuts, sorters, options, progress)
        spill.close()

        sizes = np.diff([0, *(cut.rows for cut in cuts), reader.count]).tolist()
        parts = {}
        for name, path, sorter, size, span in zip(PARTS, paths, sorters, sizes, spans, strict=True):
            # All three are complete before the first is renamed.
            partial = stack.enter_context(atomic_path(path))
            with open(partial, "wb") as file:
                reader.first.write(file, _reported(sorter.in_order(), name, size, progress))
            if sidecar:
                beside = stack.enter_context(atomic_output(f"{path}.json"))
                beside.write(sidecar.json_for(partial))
                beside.flush()
            first, last = map(reader.times.show, span) if reader.times else (None, None)
            parts[name] = SplitPart(path, size, first, last)
    for stale in () if sidecar else filter(is_sidecar, (f"{path}.json" for path in paths)):
        os.remove(stale)
    time_format = reader.times.format if reader.times else None
    moved = tuple(cut.moved for cut in cuts)
    return SplitSummary(reader.count, parts, moved, time_format, options.random)


@contextlib.contextmanager
def output_folder(folder: str) -> Iterator[None]:
    """Make the folder if need be, and take it away again if nothing comes to be in it."""
    if folder == "-":
        raise UsageError("This writes several files, so -o must name a folder.")
    existed = os.path.isdir(folder)
    with writing(folder, " Name a folder." * os.path.isfile(folder)):
        os.makedirs(folder, exist_ok=True)
    try:
        yield
    finally:
        if not existed and not os.listdir(folder):
            os.rmdir(folder)


def _part_paths(folder: str, form: Format, inputs: Sequence[Input]) -> list[str]:
    name = plain_name(inputs[0].path or "")
    extension = os.path.splitext(name)[1]
    if not re.fullmatch(r"\.[A-Za-z]\w*", extension):
        extension = form.extension
    paths = [os.path.join(folder, part + extension) for part in PARTS]
    for path in paths:
        check_output(path, (source.path for source in inputs))
    return paths


def _shared_sidecar(inputs: Sequence[Input]) -> Sidecar | None:
    """What `encode` said of the rows, which holds for the parts only if it holds for all."""

    def facts(sidecar: Sidecar | None) -> tuple[object, ...] | None:
        data = sidecar.data if sidecar else None
        return (data.fielded, data.labelled, data.weighted, data.negatives_kept) if data else None

    first = find_sidecar(inputs[0])
    for source in inputs[1:]:
        other = find_sidecar(source)
        if facts(other) != facts(first) or (
            first and other and first.encoder.difference(other.encoder, first.data.fielded)
        ):
            cause = f"it was not encoded and sampled as {inputs[0].name} was. Split the raw logs."
            raise DataError(cause, source.name)
    return first


def _find_cuts(spill: SpillBuffer, reader: KeyedReader, options: SplitOptions) -> list[_Cut]:
    """Each cut goes to the nearest boundary between instants, the earlier on a tie."""

    def keys() -> Iterator[Array]:
        return (spill.keys(item)[:, 0] for item in range(len(spill)))

    extremes = np.array([(piece.min(), piece.max()) for piece in keys()])
    *shares, whole = itertools.accumulate(map(Fraction, options.ratio.split(":")))
    cuts = []
    for share in shares:
        target = reader.count * share / whole
        tie = tie_at(int(target), keys, int(extremes.min()), int(extremes.max()))
        earlier = target - tie.start <= tie.stop - target
        rows = tie.start if earlier else tie.stop
        unmoved = int(target) + (target % 1 > Fraction(1, 2))
        cuts.append(_Cut(rows, tie.key - earlier, rows - unmoved))
    bounds = [0, *(cut.rows for cut in cuts), reader.count]
    for name, (start, stop) in zip(PARTS, itertools.pairwise(bounds), strict=True):
        if start == stop:
            tied = any(cut.moved for cut in cuts)
            cause = (
                "too many rows share a time, and one instant never straddles two parts. "
                "Use a finer --time column, or another --ratio."
                if tied
                else f"{reader.count:,} rows are too few for the ratio {options.ratio}."
            )
            raise DataError(f"the {name} part would be empty: {cause}", reader.name)
    return cuts


def _deal(
    spill: SpillBuffer,
    cuts: Sequence[_Cut],
    sorters: Sequence[Sorter],
    options: SplitOptions,
    progress: Progress,
) -> list[tuple[int, int]]:
    """Hand each row to its part's sorter. Returns each part's least and greatest key."""
    extremes: list[list[int]] = [[] for _ in PARTS]
    done = 0
    for item in range(len(spill)):
        rows = spill.rows(item)
        parts = np.searchsorted([cut.last_key for cut in cuts], rows.keys[:, 0])
        for part in np.flatnonzero(np.bincount(parts)).tolist():
            share = rows.at(np.flatnonzero(parts == part))
            extremes[part] += [int(share.keys[:, 0].min()), int(share.keys[:, 0].max())]
            if part == 0 and options.shuffle:
                _draw_keys(options.seed, share.keys)
            sorters[part].add(share)
        done += len(parts)
        progress("sort", done, (item + 1) / len(spill))
    return [(min(keys), max(keys)) for keys in extremes]


@kernel
def _draw_keys(seed: int, keys: Array) -> None:
    stream = random_bits(seed, _SHUFFLE_STREAM)
    for row in range(len(keys)):
        keys[row, 0] = i64(random_bits(stream, keys[row, 1]))


def _reported(
    runs: Iterable[KeyedRows], name: str, total: int, progress: Progress
) -> Iterator[Any]:
    done = 0
    for rows in runs:
        yield rows.records
        done += len(rows.keys)
        progress(f"write {name}", done, done / total)
