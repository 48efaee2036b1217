"""Sorting more rows than memory holds, and finding a rank among them without sorting."""

import bisect
import collections
import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numba.core import cgutils

from ctrlr.config.common import Resources
from ctrlr.io.tables.batch import from_buffers, take
from ctrlr.io.tables.cells import read_only
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.files import SpillFile
from ctrlr.runtime.intrinsics import element_pointer, intrinsic, prefetch, types
from ctrlr.runtime.jit import kernel
from ctrlr.runtime.threads import Chores, ordered_map

_LEAST_RUN_BYTES, _MOST_RUN_BYTES = 1 << 16, 1 << 30
_LEAST_PAGES, _MOST_PAGES = 32, 256
_FILES = 16
_MOST_THREADS = 2  # each holds a run twice over, and more would only wait for the disk
_RADIX_BITS = 16
_KEYS_HELD = 1 << 17
_AHEAD = 8  # rows
_CACHE_LINE = 64

Result = TypeVar("Result")


class KeyedRows(NamedTuple):
    keys: Array  # int64 [rows, 2 or more]: what to sort by, the row's number for ties, and cargo
    records: Any  # a pyarrow RecordBatch

    def between(self, start: int, stop: int) -> "KeyedRows":
        return KeyedRows(self.keys[start:stop], self.records.slice(start, stop - start))


class Pile:
    """Pieces as one. The list is emptied, so that they are freed with the pile.

    Rows of text go straight from their batch to their new place. pyarrow would first copy them
    into one batch, and then wait for memory at every row.
    """

    def __init__(self, pieces: list[KeyedRows]) -> None:
        self.keys = np.concatenate([piece.keys for piece in pieces])
        batches = [piece.records for piece in pieces]
        pieces.clear()
        self._schema = batches[0].schema
        self._lines: list[tuple[Array, Array]] = []
        if self._schema.types != [pa.large_binary()] or any(each[0].null_count for each in batches):
            self._whole = pa.concat_batches(batches)
            return
        for batch in batches:
            _, ends, text = batch[0].buffers()
            own = read_only(ends, np.int64)[batch[0].offset :][: len(batch) + 1]
            self._lines.append((own, read_only(text, np.uint8)))
        self._lengths = np.concatenate([np.diff(ends) for ends, _ in self._lines])

    def order(self) -> Array:
        first = self.keys[:, 0].copy()
        order = first.argsort()  # several times as fast as a sort that settles ties
        return order if np.diff(first[order]).all() else np.lexsort((self.keys[:, 1], first))

    def at(self, rows: Array) -> KeyedRows:
        """No row may be named twice."""
        keys = self.keys.take(rows, axis=0)
        if not self._lines:
            return KeyedRows(keys, take(self._whole, rows))
        ends, targets = np.zeros(len(rows) + 1, np.int64), np.full(len(self._lengths), -1, np.int64)
        np.cumsum(self._lengths[rows], out=ends[1:])
        targets[rows] = ends[:-1]
        out, done = np.empty(ends[-1], np.uint8), 0
        for own, text in self._lines:
            _scatter(text, own, targets[done : done + len(own) - 1], out)
            done += len(own) - 1
        lines = from_buffers(pa.large_binary(), ends, out)
        return KeyedRows(keys, pa.RecordBatch.from_arrays([lines], schema=self._schema))

    def sorted(self) -> KeyedRows:
        return self.at(self.order())


class _Page(NamedTuple):
    first_key: list[int]
    shape: tuple[int, ...]  # of its keys
    file: SpillFile
    place: slice


class Sorter:
    """An external merge sort.

    Sorted runs go to disk in pages. Read back in the order of their first keys, the pages need
    no heap: every row below the first key of the next page is already in memory.

    Pages at the same depth of their runs share a file. With random keys these files are read one
    after another, and each is freed at once, so that the output can take its place.
    """

    def __init__(self, resources: Resources) -> None:
        self._run_bytes = min(max(resources.memory // 12, _LEAST_RUN_BYTES), _MOST_RUN_BYTES)
        self._threads = min(resources.thread_count, _MOST_THREADS)
        self._held: list[KeyedRows] = []
        self._held_bytes = self._runs = 0
        self._files = [SpillFile(resources.temp_dir) for _ in range(_FILES)]
        self._spilling = Chores(self._threads - 1)
        self._pages: list[_Page] = []
        self._schema: Any = None

    def add(self, rows: KeyedRows) -> None:
        self._schema = rows.records.schema
        self._held.append(rows)
        self._held_bytes += rows.keys.nbytes + rows.records.nbytes
        if self._held_bytes >= self._run_bytes:
            self._spill()

    def in_order(self, pick: Callable[[Pile], Result]) -> Generator[Result, None, None]:
        """`pick` gets each pile of neighbours in turn, unsorted. It runs on threads."""
        if self._runs and self._held:
            self._spill()
        self._spilling.wait()
        groups = self._groups() if self._runs else [self._held]
        return ordered_map(lambda group: pick(Pile(group)), groups, self._threads, 2)

    def close(self) -> None:
        self._spilling.close()
        with contextlib.ExitStack() as stack:
            for file in self._files:
                stack.callback(file.close)

    def _spill(self) -> None:
        # A page of each run is in memory during the merge, so later runs get smaller pages.
        self._runs += 1
        pages = min(max(self._runs, _LEAST_PAGES), _MOST_PAGES)
        self._spilling.add(self._write_run, self._held, pages)
        self._held, self._held_bytes = [], 0

    def _write_run(self, pieces: list[KeyedRows], pages: int) -> None:
        run = Pile(pieces).sorted()
        rows = len(run.keys)
        step = rows // pages + 16
        for start in range(0, rows, step):
            keys, records = run.between(start, min(start + step, rows))
            file = self._files[start * _FILES // rows]
            place = file.put(keys, records.serialize())
            self._pages.append(_Page(keys[0, :2].tolist(), keys.shape, file, place))

    def _read(self, page: _Page) -> KeyedRows:
        content = pa.py_buffer(np.empty(page.place.stop - page.place.start, np.uint8))
        page.file.read_into(page.place, content)
        keys = np.ndarray(page.shape, np.int64, content)
        return KeyedRows(keys, pa.ipc.read_record_batch(content[keys.nbytes :], self._schema))

    def _groups(self) -> Iterator[list[KeyedRows]]:
        held: list[KeyedRows] = []
        fresh_bytes = fresh_pages = 0
        unread = collections.Counter(page.file for page in self._pages)
        for page in sorted(self._pages, key=lambda page: page.first_key):
            # With very many runs, cutting all their pages too often would be slow.
            if fresh_bytes >= self._run_bytes // 2 and 2 * fresh_pages >= len(held):
                group, held = _cut(held, page.first_key)
                fresh_bytes = fresh_pages = 0
                yield from [group] if group else ()  # all may have one key
            held.append(self._read(page))
            fresh_bytes += page.place.stop - page.place.start
            fresh_pages += 1
            unread[page.file] -= 1
            if not unread[page.file]:
                page.file.close()
        yield held


def _cut(pages: Sequence[KeyedRows], key: list[int]) -> tuple[list[KeyedRows], list[KeyedRows]]:
    """The rows of sorted pages that are below the key, and the rest."""
    below, rest = [], []
    for page in pages:
        count = bisect.bisect_left(page.keys, key, key=np.ndarray.tolist)
        if count:
            below.append(page.between(0, count))
        if count < len(page.keys):
            rest.append(page.between(count, len(page.keys)))
    return below, rest


class Ranks:
    """Finds keys by their rank. All but the last few keys wait on disk."""

    def __init__(self, folder: str | None) -> None:
        self._file = SpillFile(folder)
        self._held: list[Array] = []
        self._held_count = 0
        self._stored: list[tuple[int, int, slice]] = []  # the least key, the greatest, the place

    def add(self, keys: Array) -> None:
        if self._held_count >= _KEYS_HELD:
            piece, self._held, self._held_count = np.concatenate(self._held), [], 0
            self._stored.append((int(piece.min()), int(piece.max()), self._file.put(piece)))
        self._held.append(keys)
        self._held_count += len(keys)

    def tie_at(self, rank: int) -> tuple[int, int, int]:
        """The key of that rank, and the ranks at which the rows with that key start and stop."""
        held = np.concatenate(self._held)
        least = min([int(held.min()), *(low for low, _, _ in self._stored)])
        most = max([int(held.max()), *(high for _, high, _ in self._stored)])
        below = 0
        while True:  # each pass narrows the range of keys 65,536 times
            shift = max(0, (most - least).bit_length() - _RADIX_BITS)
            counts = np.zeros(1 << _RADIX_BITS, np.int64)
            for piece in itertools.chain([held], self._stored_between(least, most)):
                inside = piece[(least <= piece) & (piece <= most)]
                bins = (inside - least).view(np.uint64) >> shift
                counts += np.bincount(bins.view(np.int64), minlength=len(counts))
            chosen = int(np.searchsorted(counts.cumsum(), rank - below, side="right"))
            below += int(counts[:chosen].sum())
            least += chosen << shift
            most = min(most, least + (1 << shift) - 1)
            if shift == 0:
                return least, below, below + int(counts[chosen])

    def close(self) -> None:
        self._file.close()

    def _stored_between(self, least: int, most: int) -> Iterator[Array]:
        for low, high, place in self._stored:
            if low <= most and least <= high:
                keys = np.empty((place.stop - place.start) // 8, np.int64)
                self._file.read_into(place, keys)
                yield keys


@intrinsic
def _copy_bytes(_: Any, out: Any, target: Any, text: Any, start: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        to = element_pointer(context, builder, out, values[0], values[1], values[4])
        source = element_pointer(context, builder, text, values[2], values[3], values[4])
        cgutils.raw_memcpy(builder, to, source, values[4], 1)

    return types.none(out, types.int64, text, types.int64, types.int64), emit


@kernel
def _scatter(text: Array, ends: Array, targets: Array, out: Array) -> None:
    """Copy each row to its target, unless that is −1."""
    for row in range(len(targets)):
        later = min(row + _AHEAD, len(targets) - 1)
        if targets[later] >= 0:
            for done in range(0, ends[later + 1] - ends[later] + _CACHE_LINE - 1, _CACHE_LINE):
                prefetch(out, targets[later] + done)
        if targets[row] >= 0:
            _copy_bytes(out, targets[row], text, ends[row], ends[row + 1] - ends[row])
