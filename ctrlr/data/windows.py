"""Blocks regrouped into windows: the unit that is shuffled, learned and spooled.

Where a window ends depends on the rows alone, never on bytes or threads, and so then does
everything that is learned from it.
"""

import dataclasses
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from ctrlr.config.common import Resources
from ctrlr.data.block import Block, Targets, gathering
from ctrlr.data.feature_map import UNSEEN, FeatureMap
from ctrlr.runtime.arrays import Array, crc32
from ctrlr.runtime.files import SpillFile
from ctrlr.runtime.intrinsics import trailing_zeros, words_equal
from ctrlr.runtime.jit import kernel, u64
from ctrlr.runtime.threads import in_background, ordered_map

WINDOW_ROWS = 1 << 16
WINDOW_ENTRIES = 1 << 22  # a window also ends with the row that takes it this far
_MOST_HELPERS = 4  # threads that look slots up

_NO_VALUES, _NO_FIELDS = np.empty(0, np.float32), np.empty(0, np.uint16)


class Rows(NamedTuple):
    """CSR rows as kernels take them: by slot, and with no values for a row that is all ones."""

    offsets: Array  # int32, one more than rows
    slots: Array  # uint32
    value_offsets: Array  # int32, one more than rows
    values: Array  # float32
    fields: Array  # uint16, beside the slots; or empty
    labels: Array  # float64
    weights: Array  # float32

    def gather(self, rows: Array | slice) -> "Rows":
        offsets, entries = gathering(self.offsets, rows)
        value_offsets, values = gathering(self.value_offsets, rows)
        arrays = entries(self.slots), value_offsets, values(self.values), entries(self.fields)
        return Rows(offsets, *arrays, self.labels[rows], self.weights[rows])


@dataclass(frozen=True)
class Window:
    rows: Rows
    slot_count: int  # of the feature map, once these rows were in it
    digest: int = 0  # of all rows up to here, if it was asked for
    groups: Array | None = None  # of held-out rows

    def __len__(self) -> int:
        return len(self.rows.labels)

    @property
    def is_short(self) -> bool:
        """Only a last window is."""
        return len(self) < WINDOW_ROWS and len(self.rows.slots) < WINDOW_ENTRIES


def rows_of(block: Block, features: FeatureMap) -> Rows:
    """A block's rows for scoring. Indices that the map lacks get the slot UNSEEN."""
    offsets = block.offsets.astype(np.int32)
    return Rows(
        offsets,
        features.find(block.indices),
        np.zeros_like(offsets) if block.values is None else offsets,
        _NO_VALUES if block.values is None else block.values,
        _NO_FIELDS if block.fields is None else block.fields,
        block.targets.labels,
        np.ones(block.rows, np.float32) if block.targets.weights is None else block.targets.weights,
    )


@kernel
def sum_unseen(rows: Rows, by_field: Array, sums: Array) -> None:
    """For each row, add up what the fields of its entries with the slot UNSEEN have."""
    row = 0
    for first in range(0, len(rows.slots), 64):
        whole = first + 64 <= len(rows.slots)
        left = ~u64(0) >> u64(max(0, first + 64 - len(rows.slots)))
        left = u64(words_equal(rows.slots, first, UNSEEN)) if whole else left
        while left:
            entry = u64(first + trailing_zeros(left))
            left &= left - u64(1)
            while rows.offsets[u64(row + 1)] <= entry:
                row += 1
            if rows.slots[entry] == UNSEEN and rows.fields[entry] < len(by_field):
                sums[u64(row)] += by_field[rows.fields[entry]]


def _pieces(blocks: Iterable[Block]) -> Iterator[tuple[Block, bool]]:
    """The blocks, cut where windows end. With each piece, whether one ends there."""
    rows = entries = 0
    for block in blocks:
        first = 0
        while first < block.rows:
            full = block.offsets.searchsorted(block.offsets[first] + WINDOW_ENTRIES - entries)
            last = min(block.rows, first + WINDOW_ROWS - rows, int(full))
            piece, first = block.gather(slice(first, last)), last
            rows, entries = rows + piece.rows, entries + len(piece.indices)
            if ends := rows == WINDOW_ROWS or entries >= WINDOW_ENTRIES:
                rows = entries = 0
            yield piece, ends


def windows(
    blocks: Iterable[Block], features: FeatureMap, digests: bool = False, threads: int = 1
) -> Iterator[Window]:
    """The blocks' rows in windows, their features added to the map."""

    def guessed(item: tuple[Block, bool]) -> tuple[Block, bool, Array | None]:
        return *item, features.find(item[0].indices, True) if helpers > 1 else None

    helpers = min(threads // 2, _MOST_HELPERS)  # on few cores, handing over costs what it saves
    builder = _Builder(features, 0 if digests else None)
    for piece, ends, slots in ordered_map(guessed, _pieces(blocks), helpers):
        builder.append(piece, slots)
        if ends:
            window = builder.finish()
            builder = _Builder(features, window.digest if digests else None)
            yield window
    if builder.row_count:
        yield builder.finish()


class _Builder:
    def __init__(self, features: FeatureMap, digest: int | None) -> None:
        self.row_count = self._entries = 0
        self._features, self._digest = features, digest
        self._rows = Rows(
            np.zeros(WINDOW_ROWS + 1, np.int32),
            np.empty(0, np.uint32),
            np.zeros(WINDOW_ROWS + 1, np.int32),
            _NO_VALUES,
            _NO_FIELDS,
            np.empty(WINDOW_ROWS, np.float64),
            np.ones(WINDOW_ROWS, np.float32),
        )

    def append(self, block: Block, guessed: Array | None) -> None:
        row, entry = self.row_count, self._entries
        self.row_count, self._entries = row + block.rows, entry + len(block.indices)
        rows = self._reserve(block, int(self._rows.value_offsets[row]))
        slots = rows.slots[entry : self._entries]
        if guessed is not None:
            slots[:] = guessed
        self._features.add(block.indices, slots, guessed is not None)
        _append_rows(block.offsets, _NO_VALUES if block.values is None else block.values, rows, row)
        rows.labels[row : self.row_count] = block.targets.labels
        if block.targets.weights is not None:
            rows.weights[row : self.row_count] = block.targets.weights
        if block.fields is not None:
            rows.fields[entry : self._entries] = block.fields
        if self._digest is not None:
            self._digest = crc32(block.indices, self._digest)

    def _reserve(self, block: Block, values: int) -> Rows:
        needed = {"slots": self._entries}
        # Room for a window of rows like these. Much more would pin memory that others could reuse.
        whole = min(WINDOW_ROWS / self.row_count * 33 / 32, 1 << 10)
        if block.values is not None:
            needed["values"] = values + len(block.values)
        if block.fields is not None:
            needed["fields"] = self._entries
        for name, size in needed.items():
            old = getattr(self._rows, name)
            if len(old) < size:
                new = np.empty(max(size, min(int(whole * size), WINDOW_ENTRIES)), old.dtype)
                new[: len(old)] = old
                self._rows = self._rows._replace(**{name: new})
        return self._rows

    def finish(self) -> Window:
        rows, digest = self._rows.gather(slice(0, self.row_count)), self._digest or 0
        if self._digest is not None:
            for array in rows._replace(slots=_NO_VALUES):  # the indices stand in for the slots
                digest = crc32(array, digest)
        return Window(rows, self._features.count, digest)


@kernel
def _append_rows(offsets: Array, values: Array, rows: Rows, first: int) -> None:
    shift = rows.offsets[first] - offsets[0]
    filled = rows.value_offsets[first] + 0
    for row in range(len(offsets) - 1):
        start, end = u64(offsets[row]), u64(offsets[row + 1])
        valued = False
        if len(values):
            for entry in range(start, end):
                valued |= values[entry] != 1
        if valued:
            for entry in range(start, end):
                rows.values[u64(filled)] = values[entry]
                filled += 1
        rows.offsets[u64(first + row + 1)] = offsets[row + 1] + shift
        rows.value_offsets[u64(first + row + 1)] = filled


def regrouped(blocks: Iterable[Block]) -> Iterator[Block]:
    """The same rows, in blocks that end where windows would."""
    parts: list[Block] = []
    for piece, ends in _pieces(blocks):
        parts.append(piece)
        if ends:
            whole, parts = concatenated(parts), []
            yield whole
    if parts:
        yield concatenated(parts)


def concatenated(parts: Sequence[Block]) -> Block:
    values = None
    if any(part.values is not None for part in parts):
        each = [np.ones(len(x.indices), "f4") if x.values is None else x.values for x in parts]
        values = np.concatenate(each)
    fields = [part.fields for part in parts if part.fields is not None]
    return Block(
        np.concatenate([[0], *(np.diff(part.offsets) for part in parts)]).cumsum(),
        np.concatenate([part.indices for part in parts]),
        Targets.joined([part.targets for part in parts]),
        values,
        np.concatenate(fields) if len(fields) == len(parts) else None,
    )


def with_entries(
    block: Block, indices: Array | int, fields: Sequence[int], values: Array | None = None
) -> Block:
    """Each row with further entries at its end. `indices` and any `values` are [rows, fields]."""
    offsets = block.offsets + len(fields) * np.arange(block.rows + 1)
    sizes = np.column_stack([np.diff(block.offsets), np.full(block.rows, len(fields))])
    is_new = np.tile([False, True], block.rows).repeat(sizes.reshape(-1))
    is_old = ~is_new

    def merged(old: Array | float, new: Any, kind: type) -> Array:
        both: Array = np.empty(len(is_new), kind)
        both[is_old], both[is_new] = old, np.ravel(new)
        return both

    if values is not None or block.values is not None:
        old, new = (1.0 if each is None else each for each in (block.values, values))
        values = merged(old, new, np.float32)
    places = block.fields
    if places is not None:
        places = merged(places, np.tile(np.array(fields, np.uint16), block.rows), np.uint16)
    indices = merged(block.indices, indices, np.uint64)
    return dataclasses.replace(
        block, offsets=offsets, indices=indices, values=values, fields=places
    )


def merge_repeated_rows(rows: Rows) -> Rows:
    """The first of them gets all their weight, and the others none.

    A row of an aggregated log arrives as two, its clicks and its non-clicks. Learned apart, each
    would pull the model far to its own side. Rows of weight 1 are light enough as they are.
    """
    if rows.weights.max(initial=0) <= 1:
        return rows
    digests = np.zeros(len(rows.labels), np.uint64)
    _digest_rows(rows, rows.values.view(np.uint32), digests)
    _, first, group = np.unique(digests, return_index=True, return_inverse=True)
    totals, clicks = (np.bincount(group, rows.weights * each) for each in (1.0, rows.labels))
    labels, weights = np.zeros_like(rows.labels), np.zeros_like(rows.weights)
    labels[first], weights[first] = clicks / np.where(totals > 0, totals, 1), totals
    return rows._replace(labels=labels, weights=weights)


@kernel
def _digest_rows(rows: Rows, bits: Array, digests: Array) -> None:
    for row in range(len(digests)):
        digest, shift = u64(0), rows.value_offsets[row] - rows.offsets[row]
        valued = rows.value_offsets[row + 1] > rows.value_offsets[row]
        for entry in range(rows.offsets[row], rows.offsets[row + 1]):
            value = u64(bits[u64(entry + shift)]) if valued else u64(0)
            word = (value << u64(32) | u64(rows.slots[u64(entry)])) * u64(0x9E3779B97F4A7C15)
            digest += (word ^ word >> u64(29)) * u64(0xBF58476D1CE4E5B9)
        digests[row] = digest


Item = TypeVar("Item", Window, Block)


class Spool(Generic[Item]):
    """In memory up to the budget, and past it in a file that has no name and dies with the run.

    Once filled, any number of threads may read it.
    """

    def __init__(self, resources: Resources) -> None:
        self.row_count = 0
        self._room, self._file = resources.memory, SpillFile(resources.temp_dir)
        # One that is on disk has its pickle here, and the place and the sizes of its arrays.
        self._items: list[Item | tuple[bytes, slice, list[int]]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._items.clear()
        self._file.close()

    def append(self, item: Item, /) -> None:
        self.row_count += item.rows if isinstance(item, Block) else len(item)
        buffers: list[pickle.PickleBuffer] = []
        shell = pickle.dumps(item, 5, buffer_callback=buffers.append)
        arrays = [np.frombuffer(each.raw(), np.uint8) for each in buffers]
        self._room -= sum(map(len, arrays))
        if self._room >= 0:  # copies, since the arrays are views of larger buffers
            self._items.append(pickle.loads(shell, buffers=[each.copy() for each in arrays]))
        else:
            self._items.append((shell, self._file.put(*arrays), list(map(len, arrays))))

    def keeping(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            self.append(item)
            yield item

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, place: int) -> Item:
        if not isinstance(kept := self._items[place], tuple):
            return kept
        arrays = [np.empty(size, np.uint8) for size in kept[2]]
        self._file.read_into(kept[1], *arrays)
        item: Item = pickle.loads(kept[0], buffers=arrays)
        return item

    def __iter__(self) -> Iterator[Item]:
        in_order = map(self.__getitem__, range(len(self)))
        return in_order if self._room >= 0 else in_background(in_order)
