"""Cells rewritten before they become tokens: those of --whole columns, and lists of tags."""

import numpy as np

from ctrlr.io.tables.cells import PADDING, TextCells, cell_span, put_bytes, row_cells
from ctrlr.io.tables.lists import put_items
from ctrlr.io.tables.whole import MOST_GROWTH, put_whole
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import kernel, u64

AS_IT_IS, AS_WHOLE, AS_LIST = range(3)


def respelled(cells: TextCells, ways: Array) -> TextCells:
    """`ways` has one of those three for each column."""
    if not ways.any():
        return cells
    whole, rows = np.count_nonzero(ways == AS_WHOLE), np.arange(cells.rows)
    listed = np.flatnonzero(ways == AS_LIST).tolist()
    if not whole and not any(ord("[") in cells.first_bytes(column, rows) for column in listed):
        return cells
    room = cells.sizes()[0].sum() + MOST_GROWTH * whole * cells.rows + len(PADDING)
    text, ends = np.empty(room, np.uint8), np.zeros(len(ways) * cells.rows + 1, np.int32)
    _respell(cells, ways, text, ends)
    return row_cells(text, ends, cells.rows, len(ways))


@kernel
def _respell(cells: TextCells, ways: Array, text: Array, ends: Array) -> None:
    cell = position = 0
    for row in range(cells.rows):
        for column in range(len(ways)):
            start, end = cell_span(cells, column, row)
            after = -1
            if ways[column] == AS_WHOLE:
                after = put_whole(cells.text, start, end, text, position)
            elif ways[column] == AS_LIST:
                after = put_items(cells.text, start, end, text, position)
            position = put_bytes(cells.text, start, end, text, position) if after < 0 else after
            cell += 1
            ends[u64(cell)] = position
