"""Blocks regrouped into windows: the unit that is shuffled, learned and spooled.

Where a window ends depends on the rows alone, never on bytes or threads, and so then does
everything that is learned from it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ctrlr.data.block import Block
from ctrlr.data.feature_map import FeatureMap
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.checksum import crc32
from ctrlr.runtime.jit import kernel, u64

WINDOW_ROWS = 1 << 16
WINDOW_ENTRIES = 1 << 22  # a window also ends with the row that takes it this far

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


@dataclass(frozen=True)
class Window:
    rows: Rows
    slot_count: int  # of the feature map, once these rows were in it
    digest: int = 0  # of all rows up to here, if it was asked for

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
        block.labels,
        np.ones(block.rows, np.float32) if block.weights is None else block.weights,
    )


def rows_at(rows: Rows, places: Array) -> Rows:
    """A copy of the rows at those places."""
    offsets, value_offsets = (_offsets_at(x, places) for x in (rows.offsets, rows.value_offsets))
    return Rows(
        offsets,
        _entries_at(rows.slots, rows.offsets, places, offsets),
        value_offsets,
        _entries_at(rows.values, rows.value_offsets, places, value_offsets),
        _entries_at(rows.fields, rows.offsets, places, offsets),
        rows.labels[places],
        rows.weights[places],
    )


def _offsets_at(offsets: Array, places: Array) -> Array:
    return np.append(0, (offsets[places + 1] - offsets[places]).cumsum()).astype(np.int32)


def _entries_at(entries: Array, old: Array, places: Array, new: Array) -> Array:
    if not len(entries):
        return entries.copy()
    taken = np.empty(new[-1], entries.dtype)
    _copy_spans(entries, old[places], new, taken)
    return taken


@kernel
def _copy_spans(entries: Array, starts: Array, offsets: Array, taken: Array) -> None:
    for row, start in enumerate(starts):
        for entry in range(offsets[row], offsets[row + 1]):
            taken[u64(entry)] = entries[u64(start + entry - offsets[row])]


def windows(
    blocks: Iterable[Block], features: FeatureMap, digests: bool = False
) -> Iterator[Window]:
    """The blocks' rows in windows, their features added to the map."""
    builder = _Builder(features, 0 if digests else None)
    for block in blocks:
        taken = 0
        while taken < block.rows:
            taken = builder.take(block, taken)
            if builder.is_full:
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

    @property
    def is_full(self) -> bool:
        return self.row_count == WINDOW_ROWS or self._entries >= WINDOW_ENTRIES

    def take(self, block: Block, first: int) -> int:
        """Append as many of the block's rows from `first` on as fit. Returns the next."""
        offsets = block.offsets
        start = int(offsets[first])
        last = min(block.rows, first + WINDOW_ROWS - self.row_count)
        last = min(last, int(offsets.searchsorted(start + WINDOW_ENTRIES - self._entries)))
        end = int(offsets[last])
        row, entry = self.row_count, self._entries
        self.row_count, self._entries = row + last - first, entry + end - start
        rows = self._reserve(block, end - start, int(self._rows.value_offsets[row]))
        self._features.add(block.indices[start:end], rows.slots[entry : self._entries])
        values = _NO_VALUES if block.values is None else block.values
        _append_rows(offsets[first : last + 1], values, rows, row)
        rows.labels[row : self.row_count] = block.labels[first:last]
        if block.weights is not None:
            rows.weights[row : self.row_count] = block.weights[first:last]
        if block.fields is not None:
            rows.fields[entry : self._entries] = block.fields[start:end]
        if self._digest is not None:
            self._digest = crc32(block.indices[start:end], self._digest)
        return last

    def _reserve(self, block: Block, adding: int, values: int) -> Rows:
        needed = {"slots": self._entries}
        # Room for a window of rows like these. Much more would pin memory that others could reuse.
        whole = min(WINDOW_ROWS / self.row_count * 33 / 32, 1 << 10)
        if block.values is not None:
            needed["values"] = values + adding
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
        whole, count = self._rows, self.row_count
        rows = Rows(
            whole.offsets[: count + 1],
            whole.slots[: self._entries],
            whole.value_offsets[: count + 1],
            whole.values[: whole.value_offsets[count]],
            whole.fields[: self._entries],
            whole.labels[:count],
            whole.weights[:count],
        )
        digest = self._digest or 0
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
