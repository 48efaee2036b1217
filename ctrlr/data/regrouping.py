"""Blocks cut and joined by row number, so that what is fitted to them depends on no byte count."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ctrlr.data.block import Block
from ctrlr.data.windows import WINDOW_ENTRIES, WINDOW_ROWS
from ctrlr.runtime.arrays import Array


def regrouped(blocks: Iterable[Block]) -> Iterator[Block]:
    """The same rows, in blocks that end where windows would."""
    parts: list[Block] = []
    rows = entries = 0
    for block in blocks:
        first = 0
        while first < block.rows:
            full = block.offsets.searchsorted(block.offsets[first] + WINDOW_ENTRIES - entries)
            last = min(block.rows, first + WINDOW_ROWS - rows, int(full))
            parts.append(rows_between(block, first, last))
            rows, entries, first = rows + last - first, entries + len(parts[-1].indices), last
            if rows == WINDOW_ROWS or entries >= WINDOW_ENTRIES:
                whole, parts, rows, entries = concatenated(parts), [], 0, 0
                yield whole
    if parts:
        yield concatenated(parts)


def rows_between(block: Block, first: int, last: int) -> Block:
    """Cells and groups are left behind."""
    offsets = block.offsets[first : last + 1]
    entries = slice(offsets[0], offsets[-1])
    return Block(
        offsets - offsets[0],
        block.indices[entries],
        block.labels[first:last],
        None if block.values is None else block.values[entries],
        None if block.weights is None else block.weights[first:last],
        None if block.fields is None else block.fields[entries],
    )


def concatenated(parts: Sequence[Block]) -> Block:
    def ones_unless(arrays: list[Array | None], sizes: list[int]) -> Array | None:
        if all(array is None for array in arrays):
            return None
        pairs = zip(arrays, sizes, strict=True)
        return np.concatenate([np.ones(n, np.float32) if a is None else a for a, n in pairs])

    fields = [part.fields for part in parts if part.fields is not None]
    return Block(
        np.concatenate([[0], *(np.diff(part.offsets) for part in parts)]).cumsum(),
        np.concatenate([part.indices for part in parts]),
        np.concatenate([part.labels for part in parts]),
        ones_unless([part.values for part in parts], [len(part.indices) for part in parts]),
        ones_unless([part.weights for part in parts], [part.rows for part in parts]),
        np.concatenate(fields) if len(fields) == len(parts) else None,
    )


def with_entries(block: Block, indices: Array, fields: Sequence[int]) -> Block:
    """Each row with further entries of value 1 at its end. `indices` is [rows, len(fields)]."""
    ends = block.offsets[1:].repeat(len(fields))
    added = np.tile(np.array(fields, np.uint16), block.rows)
    return dataclasses.replace(
        block,
        offsets=block.offsets + len(fields) * np.arange(block.rows + 1),
        indices=np.insert(block.indices, ends, indices.reshape(-1)),
        values=None if block.values is None else np.insert(block.values, ends, 1),
        fields=None if block.fields is None else np.insert(block.fields, ends, added),
    )


def only_entries(block: Block, kept: Array) -> Block:
    """Each row with just the entries for which `kept` is true."""
    return dataclasses.replace(
        block,
        offsets=np.append(0, kept.cumsum())[block.offsets],
        indices=block.indices[kept],
        values=None if block.values is None else block.values[kept],
        fields=None if block.fields is None else block.fields[kept],
    )
