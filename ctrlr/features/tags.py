"""Compiled code that finds the tags in a cell, and their weights."""

import numpy as np

from ctrlr.io.numerals import decimal
from ctrlr.io.tables.cells import TextCells, cell_span
from ctrlr.io.tables.lists import BEFORE_ITEM
from ctrlr.io.tables.numbers import LARGEST
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import inline, kernel, subroutine, u64

_SPACE, _COLON = b" :"


@inline
def next_tag(separates: Array, text: Array, following: int, last: int) -> tuple[int, int, int]:
    """The first tag from `following` on, and where to look for the next. None is left if it is
    empty. Only their marks separate the items of a list."""
    start = end = last
    listed = following < last and text[u64(following)] == BEFORE_ITEM
    while following < last and start == end:
        start = end = following + listed
        while end < last and (
            text[u64(end)] != BEFORE_ITEM if listed else not separates[text[u64(end)]]
        ):
            end += 1
        following = end + 1 - listed
        start, end = _trimmed(text, start, end)
    return start, end, following


@inline
def _trimmed(text: Array, start: int, end: int) -> tuple[int, int]:
    while start < end and text[u64(start)] == _SPACE:
        start += 1
    while start < end and text[u64(end - 1)] == _SPACE:
        end -= 1
    return start, end


@subroutine
def split_weight(text: Array, start: int, end: int) -> tuple[int, float]:
    """Where the name of `tag:weight` ends, and its weight: 1 if it has none, NaN if unreadable."""
    for colon in range(end - 1, start - 1, -1):
        if text[u64(colon)] == _COLON:
            first, last = _trimmed(text, colon + 1, end)
            return _trimmed(text, start, colon)[1], decimal(text, first, last)
    return end, 1.0


def count_tags(separates: Array, cells: TextCells, column: int, weighted: bool) -> Array:
    """For each row, at least 1. It is 0 if a weight is no number."""
    counts = np.empty(cells.rows, np.int64)
    _count(separates, cells, column, weighted, counts)
    return counts


@kernel
def _count(separates: Array, cells: TextCells, column: int, weighted: bool, counts: Array) -> None:
    for row in range(cells.rows):
        following, last = cell_span(cells, column, row)
        count, sound = 0, True
        while following < last:
            start, end, following = next_tag(separates, cells.text, following, last)
            count += end > start
            if weighted:
                sound &= abs(split_weight(cells.text, start, end)[1]) < LARGEST**0.5
        counts[row] = max(count, 1) * sound
