"""Sorting more rows than memory holds, and finding a rank among them without sorting."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from ctrlr.io.tables.batch import take
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.files import temporary_file, writing_temporary

_PAGES_PER_RUN = 256
_RADIX_BITS = 16


class KeyedRows(NamedTuple):
    keys: Array  # int64 [rows, 2]: what to sort by, then the row's number, which breaks ties
    records: Any  # a pyarrow RecordBatch

    @property
    def size(self) -> int:
        return int(self.keys.nbytes + self.records.nbytes)

    def between(self, start: int, stop: int) -> "KeyedRows":
        return KeyedRows(self.keys[start:stop], self.records.slice(start, stop - start))

    def at(self, places: Array) -> "KeyedRows":
        return KeyedRows(self.keys[places], take(self.records, places))


class SpillBuffer:
    """Holds rows in memory up to a budget, and the rest in a temporary file."""

    def __init__(self, budget: int, folder: str | None) -> None:
        self._room, self._folder = budget, folder
        self._file: IO[bytes] | None = None
        self._schema: Any = None
        self._items: list[tuple[bytes | slice, bytes | slice]] = []

    def __len__(self) -> int:
        return len(self._items)

    def add(self, rows: KeyedRows) -> None:
        self._schema = rows.records.schema
        self._items.append((self._put(rows.keys.tobytes()), self._put(rows.records.serialize())))

    def keys(self, item: int) -> Array:
        return np.frombuffer(self._get(self._items[item][0]), np.int64).reshape(-1, 2)

    def rows(self, item: int) -> KeyedRows:
        content = pa.py_buffer(self._get(self._items[item][1]))
        return KeyedRows(self.keys(item), pa.ipc.read_record_batch(content, self._schema))

    def close(self) -> None:
        self._items.clear()
        if self._file is not None:
            with writing_temporary(self._folder):
                self._file.close()

    def _put(self, content: Any) -> bytes | slice:
        self._room -= len(content)
        if self._room >= 0:
            return bytes(content)
        self._file = self._file or temporary_file(self._folder)
        with writing_temporary(self._folder):
            start = self._file.seek(0, 2)
            self._file.write(content)
            self._file.flush()
        return slice(start, start + len(content))

    def _get(self, place: bytes | slice) -> bytes:
        if isinstance(place, bytes):
            return place
        assert self._file is not None
        self._file.seek(place.start)
        return self._file.read(place.stop - place.start)


class Sorter:
    """An external merge sort that holds about `run_bytes` of rows at a time.

    Sorted runs go to disk in pages. Read back in the order of their first keys, the pages need
    no heap: every row below the first key of the next page is already in memory.
    """

    def __init__(self, run_bytes: int, folder: str | None) -> None:
        self._run_bytes = run_bytes
        self._held: list[KeyedRows] = []
        self._held_bytes = 0
        self._pages = SpillBuffer(0, folder)
        self._first_keys: list[tuple[int, int]] = []

    def add(self, rows: KeyedRows) -> None:
        self._hold(rows)
        if self._held_bytes >= self._run_bytes:
            self._spill()

    def in_order(self) -> Iterator[KeyedRows]:
        if self._first_keys and self._held:
            self._spill()
        limit = self._run_bytes
        for page in sorted(range(len(self._pages)), key=self._first_keys.__getitem__):
            if self._held_bytes >= limit:
                yield self._release_below(*self._first_keys[page])
                # With very many runs much is held back, and sorting it too often would be slow.
                limit = max(self._run_bytes, 2 * self._held_bytes)
            self._hold(self._pages.rows(page))
        if self._held:
            yield _sorted(self._take_held())

    def close(self) -> None:
        self._pages.close()

    def _hold(self, rows: KeyedRows) -> None:
        self._held.append(rows)
        self._held_bytes += rows.size

    def _take_held(self) -> KeyedRows:
        held, self._held, self._held_bytes = self._held, [], 0
        return _joined(held)

    def _spill(self) -> None:
        run = _sorted(self._take_held())
        step = len(run.keys) // _PAGES_PER_RUN + 16
        for start in range(0, len(run.keys), step):
            self._first_keys.append(tuple(run.keys[start].tolist()))
            self._pages.add(run.between(start, start + step))

    def _release_below(self, key: int, number: int) -> KeyedRows:
        held = self._take_held()
        keys, numbers = held.keys.T
        order = np.lexsort((numbers, keys))
        count = np.count_nonzero((keys < key) | ((keys == key) & (numbers < number)))
        self._hold(held.at(order[count:]))
        return held.at(order[:count])


def _joined(pieces: Sequence[KeyedRows]) -> KeyedRows:
    records = pa.concat_batches([piece.records for piece in pieces])
    return KeyedRows(np.concatenate([piece.keys for piece in pieces]), records)


def _sorted(rows: KeyedRows) -> KeyedRows:
    return rows.at(np.lexsort(rows.keys.T[::-1]))


class Tie(NamedTuple):
    """The rows that share a key are those from `start` to `stop` in sorted order."""

    key: int
    start: int
    stop: int


def tie_at(rank: int, keys: Callable[[], Iterable[Array]], least: int, most: int) -> Tie:
    """The tie that holds that rank. Each pass over the keys narrows their range 65,536 times."""
    below = 0
    while True:
        shift = max(0, (most - least).bit_length() - _RADIX_BITS)
        counts = np.zeros(1 << _RADIX_BITS, np.int64)
        for piece in keys():
            inside = piece[(least <= piece) & (piece <= most)]
            np.add.at(counts, (inside - least).view(np.uint64) >> shift, 1)
        chosen = int(np.searchsorted(counts.cumsum(), rank - below, side="right"))
        below += int(counts[:chosen].sum())
        least += chosen << shift
        most = min(most, least + (1 << shift) - 1)
        if shift == 0:
            return Tie(least, below, below + int(counts[chosen]))
