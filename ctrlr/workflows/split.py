"""Cutting a log in time into training, validation and test parts.

The input is read once, since it may be a pipe, and sorted into the order of the training part:
by a random key or by time. That needs no knowledge of the cuts, which are found from the times
alone. The merge then writes the training rows, and only the rest are sorted again, by time.

While a file's rows come in order, those well before the first cut are written at once. If one
proves not to belong there, the file is read again.
"""

import contextlib
import dataclasses
import functools
import itertools
import operator
import os
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from ctrlr.config.common import Resources
from ctrlr.config.encode import DataOptions
from ctrlr.config.preparing import PARTS, SplitOptions
from ctrlr.data.block import record_numbers
from ctrlr.errors import DataError, UsageError
from ctrlr.features.sidecar import SIDECAR_FILE, Sidecar, find_sidecar
from ctrlr.io.compression import plain_name
from ctrlr.io.formats.base import BatchJob, Format, Places, detect_format, is_table
from ctrlr.io.inputs import Input, paths_of, reading_ahead
from ctrlr.io.reader import TableReader
from ctrlr.io.sorting import KeyedRows, Pile, Ranks, Sorter
from ctrlr.io.tables.batch import Batch, take
from ctrlr.io.tables.columns import ColumnSpec, places_of
from ctrlr.io.tables.times import BAD, TimeReader, instant_of
from ctrlr.runtime import stores
from ctrlr.runtime.arrays import Array, bits_at
from ctrlr.runtime.files import OutputFolder, writing
from ctrlr.runtime.outputs import Guard, OutputKind, head_of, mark_for, mark_path
from ctrlr.runtime.progress import Progress
from ctrlr.runtime.randomness import draws
from ctrlr.runtime.threads import Chores, ordered_map
from ctrlr.training.tidying import without_repeated_messages

# How much is read, at most, in search of a date that tells the day from the month.
_UNSETTLED_BYTES = 128 << 20
_TIME = 2  # the column of a row's keys that has its time
_SHUFFLE_STREAM = int.from_bytes(b"split")
_EARLY = 0.9  # of the training part's share of the bytes
PART_FILE = OutputKind("a part of a split", lambda path: False)

Groups = Generator[KeyedRows, None, None]


class _TooEarly(Exception):
    pass


class KeyedReader(TableReader):
    """All the inputs as records whose keys are their times, or else their numbers."""

    first: Format  # the file that sets the layout of the parts, known once there is a row

    def __init__(self, inputs: Sequence[Input], options: DataOptions, splitting: SplitOptions):
        self._column = column = "" if splitting.random else splitting.time or ""
        super().__init__(inputs, options, ColumnSpec([column] if column else []))
        self.count = self._records = 0
        as_of = options.read.as_of
        self._as_of = instant_of(as_of, splitting.time_format) if as_of else None
        self.copies: Array | None = None  # a bit for each record, set for those to leave out
        self.times = TimeReader(splitting.time_format, column, order_only=True) if column else None

    def rows(self) -> Iterator[KeyedRows]:
        for source in self._inputs:
            if source.size is not None:
                source.bytes_read = 0  # or an earlier reading would count as progress
        timed = ordered_map(self._timed, self._settled(self._jobs()), self._threads)
        keyed = self._counting_bad_rows(itertools.starmap(self._keyed, timed))
        return (rows for rows in keyed if len(rows.keys))

    def _jobs(self) -> Iterator[BatchJob]:
        filled = next((source for source in self._inputs if source.head().strip()), self._inputs[0])
        shared, wanted, first = self._format_of(filled), self._wanted, None
        for source in reading_ahead(self._inputs, self._threads):
            form = self._format_of(source) if source.head().strip() else shared
            if form.title != shared.title and not (is_table(form) and is_table(shared)):
                cause = f"it is {form.title}, but the first file is {shared.title}."
                raise DataError(f"{cause} Split them apart.", source.name)
            file = form(source, self._options, wanted)
            if file.empty:
                continue
            if first is None:
                self.first = first = file
                first.lead(self._inputs)
            wanted = dataclasses.replace(wanted, layout=first.names)
            yield from self._record_jobs(file, first)

    def _record_jobs(self, file: Format, first: Format) -> Iterator[BatchJob]:
        partition, name = file.source.partition, file.source.name
        if lacking := [key for key in first.added if key not in partition]:
            cause = f"its path has no folder {lacking[0]}=…, as others have. Split them apart."
            raise DataError(cause, name)

        def extended(job: BatchJob) -> Batch:
            batch = job()
            batch.records = first.extended(batch.records, [partition[key] for key in first.added])
            return batch

        def converted(places: Places, first: Format) -> Iterator[BatchJob]:
            names = [each for each in (file if first.late_names else first).names if each]
            own = dict(zip(names, places_of(file.names, names, name), strict=True))

            def convert(job: BatchJob) -> Batch:
                batch = job()
                batch.records = first.records_of({each: batch.columns[each] for each in own}, name)
                return batch

            return (functools.partial(convert, job) for job in file.jobs({**places, **own}))

        in_layout = file.record_jobs if file.title == first.title else converted
        jobs = self._file_jobs(file, lambda places: in_layout(places, first))
        return (functools.partial(extended, job) for job in jobs) if first.added else jobs

    def _format_of(self, source: Input) -> type[Format]:
        form = detect_format(source, self._options.read.input_format, bool(self.times) or None)
        if self.times and not is_table(form):
            cause = f"{form.title} rows have no columns, so leave out --time."
            raise UsageError(f"{source.name}: {cause}")
        return form

    def _settled(self, jobs: Iterator[BatchJob]) -> Iterator[BatchJob]:
        """Hold batches back until their times show their form: a log may begin on 01/02."""
        held: list[Batch] = []
        doubt = None
        while self.times and not self.times.format:
            more = [job() for job in itertools.islice(jobs, len(held) + 1)]
            if not more or sum(batch.records.nbytes for batch in held) > _UNSETTLED_BYTES:
                if doubt:
                    raise DataError(doubt.cause, self.name)
                held += more
                break
            held += more
            try:
                self.times.infer_time_format(
                    pa.concat_arrays([each.columns[self._column] for each in held])
                )
            except DataError as error:
                doubt = error
        while held:
            yield functools.partial(lambda parsed: parsed, held.pop(0))
        yield from jobs

    def _timed(self, job: BatchJob) -> tuple[Batch, Array | None]:
        batch, times = self._run(job), self.times
        if times is None:
            return batch, None
        instants = times.instants(times.cells_of(batch))
        bad, cell = np.flatnonzero(instants <= BAD), batch.cell
        batch = batch.without(bad, lambda row: times.explain(cell(self._column, row)))
        return batch, np.delete(instants, bad)

    def _keyed(self, batch: Batch, instants: Array | None) -> tuple[Batch, KeyedRows]:
        places, self._records = record_numbers(batch.rows, batch.skipped, self._records)
        records = batch.records
        gone = np.zeros(batch.rows, bool) if self.copies is None else bits_at(self.copies, places)
        if self._as_of and instants is not None:
            gone = gone | (instants > self._as_of)
        if gone.any():
            kept = np.flatnonzero(~gone)
            records, instants = take(records, kept), None if instants is None else instants[kept]
        numbers = np.arange(self.count, self.count + len(records), dtype=np.int64)
        self.count += len(records)
        keys = np.column_stack((numbers if instants is None else instants, numbers))
        return batch, KeyedRows(keys, records)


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


def split(
    inputs: Sequence[Input],
    folder: OutputFolder,
    guard: Guard,
    options: SplitOptions,
    data_options: DataOptions,
    progress: Progress,
    within: str = "",
    after_run: bool = False,
    copies: Array | None = None,
) -> SplitSummary:
    """Stage the three parts, for the subfolder `within`. `after_run`: `run` wrote those there."""
    resources, guard = data_options.resources, guard.reading(paths_of(inputs))
    sidecar = _shared_sidecar(inputs)

    if data_options.read.as_of and (options.random or not options.time):
        raise UsageError("--as-of needs a split by --time.")

    def attempt(early: float, stack: contextlib.ExitStack) -> SplitSummary:
        reader, parts = KeyedReader(inputs, data_options, options), {}
        reader.copies = copies
        cutter = _Cutter(reader, options, resources, progress, stack)
        names = _part_names(within, reader.first, inputs)
        _check_parts(list(map(folder.target, names)), guard, bool(sidecar), after_run)
        for part, name, group in zip(PARTS, names, cutter.groups(early), strict=True):
            # A store takes one file at a time. So the mark goes first, and covers old parts too.
            folder.staged(mark_path(name))
            path, staged = folder.target(name), folder.staged(name)
            earlier = head_of(mark_path(path), 1000) if stores.is_remote(path) else b""
            with writing(path), contextlib.closing(group):
                span = _write_part(
                    staged, reader.first, group, functools.partial(cutter.tell, part)
                )
            folder.write(mark_path(name), mark_for(staged, PART_FILE) + earlier)
            if sidecar:
                folder.write(f"{name}.json", sidecar.json_for(staged))
            elif SIDECAR_FILE.recognises(f"{path}.json"):
                folder.remove(f"{name}.json")
            first, last = map(reader.times.show, span) if reader.times else (None, None)
            parts[part] = SplitPart(path, cutter.sizes[part], first, last)
        time_format = reader.times.format if reader.times else None
        return SplitSummary(reader.count, parts, tuple(cutter.moved), time_format, options.random)

    shares = list(map(Fraction, options.ratio.split(":")))
    with without_repeated_messages():
        if not (options.shuffle or options.random) and all(x.size is not None for x in inputs):
            with contextlib.suppress(_TooEarly), contextlib.ExitStack() as stack:
                return attempt(_EARLY * shares[0] / sum(shares), stack)
        with contextlib.ExitStack() as stack:
            return attempt(0, stack)


class _Cutter:
    """It reads the first rows at once, and the others as the training part is drawn."""

    def __init__(
        self,
        reader: KeyedReader,
        options: SplitOptions,
        resources: Resources,
        progress: Progress,
        stack: contextlib.ExitStack,
    ) -> None:
        self._reader, self._options, self._progress = reader, options, progress
        self._times = stack.enter_context(contextlib.closing(Ranks(resources.temp_dir)))
        self._sorters = [stack.enter_context(contextlib.closing(Sorter(resources))) for _ in PARTS]
        pieces = reader.rows()
        if (first := next(pieces, None)) is None:
            raise DataError("no row is as old as --as-of.", reader.name)
        self._pieces = itertools.chain([first], pieces)
        self.sizes: dict[str, int] = {}

    def groups(self, early: float) -> list[Groups]:
        """Each part's rows. Those in the `early` share of the input need not wait for the cuts."""
        return [self._training(early), *map(_sorted_rows, self._sorters[1:])]

    def tell(self, part: str, written: int) -> None:
        if self.sizes:
            self._progress(f"write {part}", written, written / self.sizes[part])

    def _training(self, early: float) -> Groups:
        reader, written, last, in_order = self._reader, 0, np.iinfo(np.int64).min, True
        for keys, records in self._pieces:
            rows = KeyedRows(_sort_keys(keys, self._options), records)
            self._times.add(times := rows.keys[:, _TIME])
            self._progress("read", reader.count, fraction := reader.fraction_read())
            in_order &= bool(times.min() >= last)
            is_next = in_order and written + len(times) == reader.count
            if is_next and (fraction or 1) < early and (times[:-1] <= times[1:]).all():
                written, last = reader.count, times[-1]
                yield rows
            elif in_order:
                self._sorters[0].add(rows)
        sizes, last_keys, self.moved = _find_cuts(self._times, reader, self._options)
        if not in_order or last > last_keys[0]:
            raise _TooEarly
        self.sizes = dict(zip(PARTS, sizes, strict=True))
        yield from _training_rows(self._sorters, last_keys)


def _part_names(within: str, form: Format, inputs: Sequence[Input]) -> list[str]:
    name = plain_name(inputs[0].path or "")
    extension = os.path.splitext(name)[1]
    if not re.fullmatch(r"\.[A-Za-z]\w*", extension):
        extension = form.extension
    return [os.path.join(within, part + extension) for part in PARTS]


def _check_parts(paths: list[str], guard: Guard, encoded: bool, after_run: bool) -> None:
    """Release 0.1.0 left no marks, and a nightly `run` must still replace its own parts."""
    unmarked = after_run and all(
        stores.is_file(path) and not stores.is_file(mark_path(path)) for path in paths
    )
    for path in paths:
        if stores.is_remote(path) or os.path.isdir(os.path.dirname(path)):
            guard.check(path, PART_FILE._replace(recognises=lambda _: unmarked))
            if encoded:
                guard.check(f"{path}.json", SIDECAR_FILE)


def _shared_sidecar(inputs: Sequence[Input]) -> Sidecar | None:
    """What `encode` said of the rows, which holds for the parts only if it holds for all."""
    facts = operator.attrgetter("fielded", "labelled", "weighted", "negatives_kept")
    first = find_sidecar(inputs[0])
    for source in inputs[1:]:
        other = find_sidecar(source)
        if (first and facts(first.data)) != (other and facts(other.data)) or (
            first and other and first.encoder.difference(other.encoder, first.data.fielded)
        ):
            cause = f"it was not encoded and sampled as {inputs[0].name} was. Split the raw logs."
            raise DataError(cause, source.name)
    return first


def _sort_keys(keys: Array, options: SplitOptions) -> Array:
    """From a row's time and number: its key in the training part, its number and its time."""
    keys = keys.take([0, 1, 0], axis=1)
    if options.shuffle or options.random:
        keys[:, 0] = draws(options.seed, _SHUFFLE_STREAM, keys[:, 1]).view(np.int64)
    if options.random:
        keys[:, _TIME] = keys[:, 0]
    return keys


def _find_cuts(
    times: Ranks, reader: KeyedReader, options: SplitOptions
) -> tuple[list[int], list[int], list[int]]:
    """Each cut goes to the nearest boundary between instants, the earlier on a tie.

    Returns the parts' sizes and, for each cut, the largest key it admits and how far it moved.
    """
    *shares, whole = itertools.accumulate(map(Fraction, options.ratio.split(":")))
    bounds, last_keys, moved = [0], [], []
    for share in shares:
        target = reader.count * share / whole
        key, start, stop = times.tie_at(int(target))
        earlier = target - start <= stop - target
        unmoved = int(target) + (target % 1 > Fraction(1, 2))
        bounds.append(start if earlier else stop)
        last_keys.append(key - earlier)
        moved.append(bounds[-1] - unmoved)
    sizes = np.diff([*bounds, reader.count]).tolist()
    if 0 in sizes:
        cause = f"{reader.count:,} rows are too few for the ratio {options.ratio}."
        if any(moved):
            cause = "too many rows share a time, and one instant never straddles two parts. "
            cause += "Use a finer --time column, or another --ratio."
        raise DataError(f"the {PARTS[sizes.index(0)]} part would be empty: {cause}", reader.name)
    return sizes, last_keys, moved


def _training_rows(sorters: Sequence[Sorter], last_keys: Sequence[int]) -> Groups:
    """Those in the first sorter. On the way, every other row goes to its own part's sorter."""

    def deal(pile: Pile) -> list[KeyedRows]:
        order = pile.order()
        times = pile.keys[:, _TIME]
        parts = np.take(sum((times > key).view(np.int8) for key in last_keys), order)
        return [pile.at(order[parts == part]) for part in range(len(PARTS))]

    for training, *others in sorters[0].in_order(deal):
        for sorter, rows in zip(sorters[1:], others, strict=True):
            if len(rows.keys):
                rows.keys[:, 0] = rows.keys[:, _TIME]
                sorter.add(rows)
        if len(training.keys):
            yield training


def _sorted_rows(sorter: Sorter) -> Groups:
    yield from sorter.in_order(Pile.sorted)


def _write_part(
    path: str, form: Format, groups: Groups, report: Callable[[int], None]
) -> tuple[int, int]:
    """Returns the part's least and greatest time."""
    extremes: list[int] = []

    def records() -> Iterator[Any]:
        done = 0
        for rows in groups:
            extremes.extend((int(rows.keys[:, _TIME].min()), int(rows.keys[:, _TIME].max())))
            yield rows.records
            if not syncing.busy:  # or the disk would idle now, and be waited for at the end
                syncing.add(os.fsync, file.fileno())
            done += len(rows.keys)
            report(done)

    with open(path, "wb") as file, contextlib.closing(Chores(1)) as syncing:
        form.write(file, records())
        syncing.wait()
    return min(extremes), max(extremes)
