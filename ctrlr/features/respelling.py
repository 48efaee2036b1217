"""Cells of categories and tags: split, and rewritten in their columns' styles."""

import numpy as np

from ctrlr.data.block import LARGEST
from ctrlr.io.numerals import decimal
from ctrlr.io.tables.cells import (
    PADDING,
    TILE,
    TextCells,
    cell_span,
    put_bytes,
    row_cells,
    same_bytes,
)
from ctrlr.io.tables.values import (
    BEFORE_ITEM,
    GROWTH,
    MOST_PLACES,
    PLAIN,
    TAGS,
    USUAL,
    WEIGHTED,
    may_change,
    number_parts,
    put_items,
    put_value,
)
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import i64, inline, kernel, subroutine, u64

# What a column's fractions look like: bit n for one with n places, or most for an exponent.
ENDS_IN_ZERO, IRREGULAR = 1, 1 << MOST_PLACES + 1

_OPEN, _CLOSE, _COMMA, _SPACE, _MINUS, _ZERO, _POINT, _E, _COLON = b"[], -0.e:"
_BETWEEN_ITEMS = np.arange(256) == BEFORE_ITEM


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


def respelled(cells: TextCells, styles: Array, separates: Array) -> tuple[TextCells, Array]:
    """The cells, which are copied only if one changes, and the look of each column's fractions."""
    doubtful, fractions = np.zeros((2, len(styles)), np.int64)
    _survey(cells, styles, doubtful, fractions)
    if not doubtful.any():  # as in most logs, which thus never compile `put_cell`
        return cells, fractions
    room = cells.sizes()[0] @ np.where(doubtful, GROWTH, 1) + 32 + len(PADDING)
    text, ends = np.empty(room, np.uint8), np.zeros(len(styles) * cells.rows + 1, np.int32)
    if not _respell(cells, doubtful, separates, text, ends, True):
        return cells, fractions
    _respell(cells, doubtful, separates, text, ends, False)
    return row_cells(text, ends, cells.rows, len(styles)), fractions


def as_categories(cells: TextCells) -> TextCells:
    """For columns that have no style of their own, such as positions and segments."""
    return respelled(cells, np.full(len(cells.firsts), USUAL), _BETWEEN_ITEMS)[0]


@kernel
def _survey(cells: TextCells, styles: Array, doubtful: Array, fractions: Array) -> None:
    """`doubtful` gets the style of each column in which a cell may change."""
    for first in range(0, cells.rows, TILE):
        for column, style in enumerate(styles):
            for row in range(first, min(first + TILE, cells.rows)):
                start, end = cell_span(cells, column, row)
                if needs_look(cells.text, start, end, style):
                    fractions[column] |= _fraction(cells.text, start, end)
                    doubtful[column] = style


@inline
def needs_look(text: Array, start: int, end: int, style: int) -> bool:
    split = style & (TAGS | PLAIN) == TAGS | PLAIN
    return bool((style != 0) & (may_change(text, start, end, style) | split))


@inline
def _fraction(text: Array, start: int, end: int) -> int:
    _, point, last = number_parts(text, start, end)
    if last < end and text[last] | 0x20 == _E and (last > point or text[last + 1] == _MINUS):
        return 1 << MOST_PLACES
    if last == point:
        return 0
    if last < end or last - point - 1 > MOST_PLACES:
        return IRREGULAR
    zeros = last
    while text[zeros - 1] == _ZERO:
        zeros -= 1
    return 1 << last - point - 1 | ENDS_IN_ZERO * (zeros < last and text[zeros - 1] != _POINT)


@kernel
def _respell(
    cells: TextCells, styles: Array, separates: Array, text: Array, ends: Array, probing: bool
) -> bool:
    """When `probing` it keeps nothing, and only tells whether any cell changes."""
    cell = position = i64(0)
    for row in range(cells.rows):
        for column in range(len(styles)):
            if probing and not styles[column]:
                continue
            start, end = cell_span(cells, column, row)
            if needs_look(cells.text, start, end, styles[column]):
                after = put_cell(cells.text, start, end, text, position, styles[column], separates)
                if not probing:
                    position = after
                elif after != end - start or not same_bytes(cells.text, start, end, text, position):
                    return True
            elif not probing:
                position = put_bytes(cells.text, start, end, text, position)
            cell += 1
            ends[u64(cell)] = position
    return False


@subroutine
def put_cell(
    source: Array, start: int, end: int, text: Array, position: int, style: int, separates: Array
) -> int:
    """Returns where it ends. It needs room for GROWTH times its size, and 24 more bytes.

    Tags are written as `put_items` writes them. A list that is one category is written as [a,b].
    """
    # The cell or its items first go to the far end of the room, which no growth reaches. Reading
    # from there alone also spares compiling all this for a second type of array.
    first = position + (GROWTH - 1) * (end - start) + 8
    last = put_items(source, start, end, text, first) if style & (PLAIN | TAGS) else -1
    if last < 0:
        last = put_bytes(source, start, end, text, first)
        if style & (PLAIN | TAGS) != PLAIN | TAGS:
            return put_value(text, first, last, text, position, style)
    elif not style & PLAIN:
        return put_bytes(text, first, last, text, position)
    elif _is_spaced(source, start + 1, end - 1):
        for place in range(first, last):
            text[place] = BEFORE_ITEM if text[place] <= _SPACE else text[place]
    after = _put_tags(text, first, last, text, position, style, separates)
    if style & TAGS or after == position:
        return after
    for place in range(position, after):
        text[place] = _COMMA if text[place] == BEFORE_ITEM else text[place]
    text[position], text[after] = _OPEN, _CLOSE
    return after + 1


@inline
def _is_spaced(text: Array, start: int, end: int) -> bool:
    """numpy prints integers without commas between them."""
    spaced = True
    for byte in text[start:end]:
        spaced &= byte <= _SPACE or byte == _MINUS or _ZERO <= byte <= _ZERO + 9
    return spaced


@inline
def _put_tags(
    source: Array, following: int, last: int, text: Array, position: int, style: int, marks: Array
) -> int:
    while following < last:
        start, end, following = next_tag(marks, source, following, last)
        text[position] = BEFORE_ITEM
        after, name = position + 1, split_weight(source, start, end)[0] if style & WEIGHTED else end
        if may_change(source, start, name, style):
            start, after = name, put_value(source, start, name, text, after, style)
        after = put_bytes(source, start, end, text, after)
        position = after if after > position + 1 else position
    return position
