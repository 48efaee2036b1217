"""MessagePack read in compiled code, which is how Python's values reach a kernel in one piece.

The text must be well formed, as msgspec writes it, with eight more bytes after it.

It takes text, numbers, booleans and nil, and hands them to the code that tokenizes and indexes a
batch. At anything else, a fault included, it gives up.
"""

import math
from typing import NamedTuple

import numpy as np

from ctrlr.data.block import LARGEST
from ctrlr.data.feature_map import place_among
from ctrlr.data.murmur import murmur
from ctrlr.features.hashing import TokenTable, find_slot, long_key, number_in
from ctrlr.features.indexing import Entries, Indexer, RowBuffers, index_tokens
from ctrlr.features.respelling import needs_look, put_cell
from ctrlr.features.tokenize import Plan, clock_words, tokenize_row
from ctrlr.io.numerals import decimal
from ctrlr.io.tables.cells import TextCells, put_bytes, same_bytes
from ctrlr.io.tables.numbers import parse_cell
from ctrlr.io.tables.times import BAD, MISSING, NO_ZONE, read_times
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.binding import Bound, bound_arguments
from ctrlr.runtime.intrinsics import store_u64
from ctrlr.runtime.jit import f64, i64, inline, kernel, subroutine, u64

NIL, TEXT, INTEGER, FLOAT, LIST, MAP, BOOLEAN, OTHER = range(8)

DONE, GAVE_UP, OUT_OF_ROOM = range(3)
AS_TEXT, AS_TAGS, AS_NUMBER, AS_REAL, AS_HOUR, AS_WEEKDAY = range(6)
PARENT = -1  # in place of a column, for geo where the model reads geo.city
LONGEST_TEXT, LONGEST_TAGS = 4096, 1024  # in bytes
DIGITS = 24  # room for an integer's text
# With two rows of TextCells, of which only the first is used, each cell has a start and an end
# of its own, and can stay where it is in the request.
STRIDE = 2
_ZERO, _MINUS, _SPACE, _TAB, _A, _Z = b"0- \tAZ"
_FALSE, _TRUE = (u64(int.from_bytes(word, "little")) for word in (b"false", b"true"))
_PLAIN_FLOATS = 1e10  # every set of `TextRules` has smaller ones in plain digits
_EXACT_FLOATS = 1e15


@inline
def read_item(text: Array, position: int) -> tuple[int, int, int]:
    """The type of the item at `position`, a number, and the position after that number.

    The number is the length of a text, list or map, an integer itself, or the bits of a float.
    """
    tag = i64(text[u64(position)])
    if 0xA0 <= tag <= 0xBF:
        return TEXT, tag & 0x1F, position + 1
    return _read_any(text, position + 1, tag)


@subroutine
def _read_any(text: Array, position: int, tag: int) -> tuple[int, int, int]:
    if tag < 0x80 or tag >= 0xE0:
        return INTEGER, tag - 256 * (tag >> 7), position
    if tag < 0xA0:
        return MAP if tag < 0x90 else LIST, tag & 0xF, position
    if tag <= 0xC3:
        return NIL if tag == 0xC0 else BOOLEAN, tag & 1, position
    if tag == 0xCB:
        kind, size = FLOAT, 8
    elif 0xCC <= tag <= 0xD3:
        kind, size = INTEGER, 1 << (tag & 3)
    elif 0xD9 <= tag <= 0xDB:
        kind, size = TEXT, 1 << (tag - 0xD9)
    elif tag >= 0xDC:
        kind, size = LIST if tag < 0xDE else MAP, 2 << (tag & 1)
    else:
        return OTHER, 0, position
    number = 0
    for place in range(position, position + size):
        number = number << 8 | i64(text[u64(place)])
    if 0xD0 <= tag <= 0xD3:
        number = number << (64 - 8 * size) >> (64 - 8 * size)
    return OTHER if tag == 0xCF and number < 0 else kind, number, position + size


@inline
def skip_item(text: Array, position: int) -> int:
    """The position after a whole item, or −1 if it holds one of type OTHER."""
    pending = 1
    while pending:
        kind, number, position = read_item(text, position)
        if kind == OTHER:
            return -1
        position += number * (kind == TEXT)
        pending += number * ((kind == LIST) + 2 * (kind == MAP)) - 1
    return position


class JoinPlan(NamedTuple):
    """The side tables, one after another."""

    tables: Array  # rows of (its key's source, its first key, its last, its first fill, its last)
    fills: Array  # rows of (column, the place in `ends` of the table's first cell for it)
    keys: Array
    text: Array
    ends: Array


class RequestPlan(NamedTuple):
    joins: JoinPlan
    names: TokenTable  # the columns' names and their lowercase forms
    columns: Array  # the column of each of these
    sources: Array  # rows of (column, how it is read, its place among the plan's cells or numbers)
    part_columns: Array  # for each part of the plan
    missing: TokenTable  # lowercase words for a missing number
    takes_fractions: bool  # or one of those words is a fraction, so that its spelling matters
    styles: Array  # of each of the plan's cells
    decimal_mark: int  # of numbers that come as text
    time_steps: Array  # empty if times are numbers
    microseconds: float  # in the unit of those numbers, or 0 to go by their size
    utc_offset: int  # of the model's clock, or NO_ZONE
    clock_changes: Array  # rows of (second since 1970, offset from then on)


class RequestBuffers(NamedTuple):
    text: Array  # DIGITS bytes for each source, the request, and then its respelled cells
    ends: Array
    firsts: Array
    numbers: Array
    cells: Array  # rows of (column, position of its value); column −1 ends a row of the request
    by_column: Array  # rows of (position in the context, position now, last row that had it)
    chosen: Array  # the sources, then the fields, of the context or of the candidates
    word: Array  # bytes
    integers: Array  # int64. The first has the time that was last read, as an instant.
    unmatched: Array  # for each side table, the keys that it lacked. They only grow.
    times: Array  # that of the context, and then of each candidate


@kernel
def encode_request(
    fixed: Bound[tuple[RequestPlan, Plan, Indexer, RequestBuffers, RowBuffers, Entries]],
    request: bytes,
) -> int:
    """Row 0 of `out` gets the fields that the context alone decides; each candidate, the rest."""
    reading, plan, indexer, space, scratch, out = bound_arguments(fixed)
    text, by_column, start = space.text, space.by_column, DIGITS * len(reading.sources)
    for place in range(len(request)):
        text[u64(start + place)] = request[u64(place)]
    count = _find_cells(reading, space, start + 1)
    if count < 0:
        return GAVE_UP
    _spread_dependence(reading, by_column)
    cells = TextCells(text, space.ends, space.firsts, STRIDE, 1, 0)
    cell = sources = fields = 0
    free = start + len(request)
    out.offsets[0] = 0
    for row in range(count + 1):
        if row < 2:
            sources, fields = _choose(reading, plan, space, row == 1)
        for source in space.chosen[:sources]:
            column = reading.sources[source, 0]
            by_column[column, 1] = by_column[column, 0]
        while space.cells[cell, 0] >= 0:
            if row == 0:
                by_column[space.cells[cell, 0], 0] = space.cells[cell, 1]
            by_column[space.cells[cell, 0], 1] = space.cells[cell, 1]
            cell += 1
        cell += 1
        tag_bytes, spare = 0, free
        for table in range(len(reading.joins.tables)):
            if (by_column[reading.sources[reading.joins.tables[table, 0], 0], 2] > 0) == (row > 0):
                spare = _join(reading, plan.separates, space, table, spare)
                if spare < 0:
                    return GAVE_UP
        for source in space.chosen[:sources]:
            start, end = _read_source(reading, plan.separates, space, source, spare)
            if end < 0:
                return GAVE_UP
            tag_bytes += (end - start) * (reading.sources[source, 1] == AS_TAGS)
            spare = max(spare, end)
        space.times[row] = space.integers[0]
        free = free if row else spare  # crosses need the context's cells in every row
        tags, tokens = scratch.tag_table[: _clear(scratch.tag_table, tag_bytes)], i64(0)
        for field in space.chosen[sources : sources + fields]:
            tokens = tokenize_row(
                plan, field, field + 1, cells, space.numbers, i64(0), scratch.tokens, tokens, tags
            )
        if out.offsets[row] + tokens >= len(out.indices):
            return OUT_OF_ROOM
        out.offsets[row + 1], _ = index_tokens(
            plan, indexer, scratch, i64(0), tokens, out, out.offsets[row]
        )
    return DONE


@inline
def _find_cells(reading: RequestPlan, space: RequestBuffers, position: int) -> int:
    """Fill `cells`, and mark the columns that candidates have. Returns their count, or −1."""
    text, by_column = space.text, space.by_column
    for column in range(len(by_column)):
        by_column[column, 0], by_column[column, 2] = 0, -1
    row = count = cell = 0
    while row <= count:
        kind, size, position = read_item(text, position)
        if kind != MAP:
            return -1
        name = -1
        for _ in range(size):
            kind, length, position = read_item(text, position)
            if kind != TEXT:
                return -1
            name += 1  # names mostly come in the model's order, which spares hashing them
            if not _is_token(reading.names, name, text, position, length):
                name = _number_of(reading.names, text, position, position + length)
            if name < 0:
                start, end = _plain(text, position, position + length)
                name = _number_of(reading.names, text, start, end)
            position += length
            if name >= 0:
                column = reading.columns[name]
                if column == PARENT or by_column[column, 2] == row:
                    return -1
                space.cells[cell, 0], space.cells[cell, 1] = column, position
                by_column[column, 2] = row
                cell += 1
            position = skip_item(text, position)
            if position < 0:
                return -1
        space.cells[cell, 0] = -1
        cell += 1
        if row == 0:
            kind, count, position = read_item(text, position)
            if kind != LIST:
                return -1
        row += 1
    return count


@inline
def _spread_dependence(reading: RequestPlan, by_column: Array) -> None:
    """If candidates have a table's key or one of its columns, each of them is joined to it."""
    joins = reading.joins
    for _ in range(len(joins.tables)):
        for source, _, _, first, end in joins.tables:
            key = reading.sources[source, 0]
            for column in joins.fills[first:end, 0]:
                by_column[key, 2] = max(by_column[key, 2], by_column[column, 2])
            for column in joins.fills[first:end, 0]:
                by_column[column, 2] = by_column[key, 2]


@subroutine
def _join(
    reading: RequestPlan, separates: Array, space: RequestBuffers, table: int, spare: int
) -> int:
    """Write the table's cells as items from `spare` on, for the columns that the row leaves empty.
    Returns their end, or −1 to give up."""
    joins, text = reading.joins, space.text
    source, first_key, end_key, first, last = joins.tables[table]
    start, end = _read_source(reading, separates, space, source, spare)
    if end < 0:
        return -1
    row = place_among(joins.keys, first_key, end_key, long_key(text, start, end))
    spare = max(spare, end)
    space.unmatched[table] += row < 0
    for column, cell in joins.fills[first:last]:
        if space.by_column[column, 1]:
            kind, number, _ = read_item(text, space.by_column[column, 1])
            is_nan = kind == FLOAT and math.isnan(np.int64(number).view(np.float64))
            if not (kind == NIL or is_nan or (kind == TEXT and not number)):
                continue
        place = cell + (end_key if row < 0 else row) - first_key
        start, end = joins.ends[place], joins.ends[place + 1]
        if end - start > LONGEST_TEXT:
            return -1
        text[spare] = 0xDA
        text[spare + 1] = (end - start) >> 8
        text[spare + 2] = (end - start) & 0xFF
        space.by_column[column, 1] = spare
        spare = put_bytes(joins.text, start, end, text, spare + 3)
    return spare


@inline
def _is_token(table: TokenTable, number: int, text: Array, start: int, length: int) -> bool:
    if number + 1 >= len(table.ends):
        return False
    first, end = table.ends[u64(number)], table.ends[u64(number + 1)]
    return bool(end - first == length) and same_bytes(table.text, first, end, text, start)


@inline
def _number_of(table: TokenTable, text: Array, start: int, end: int) -> int:
    return number_in(table.slots[find_slot(table, text, start, end, murmur(text, start, end))])


@inline
def _trimmed(text: Array, start: int, end: int) -> tuple[int, int]:
    while start < end and (text[start] == _SPACE or text[start] == _TAB):
        start += 1
    while start < end and (text[end - 1] == _SPACE or text[end - 1] == _TAB):
        end -= 1
    return start, end


@subroutine
def _plain(text: Array, start: int, end: int) -> tuple[int, int]:
    """Put a span in lower case, and return it without its padding."""
    for place in range(start, end):
        text[place] |= 0x20 * (_A <= text[place] <= _Z)
    return _trimmed(text, start, end)


@inline
def _choose(reading: RequestPlan, plan: Plan, space: RequestBuffers, own: bool) -> tuple[int, int]:
    """List the sources and the fields that depend on the candidate, or those that do not."""
    sources = fields = 0
    for source in range(len(reading.sources)):
        space.chosen[sources] = source
        sources += (space.by_column[reading.sources[source, 0], 2] > 0) == own
    for field in range(len(plan.field_numbers)):
        depends = False
        for part in range(plan.first_parts[field], plan.first_parts[field + 1]):
            depends |= space.by_column[reading.part_columns[part], 2] > 0
        space.chosen[sources + fields] = field
        fields += depends == own
    return sources, fields


@inline
def _clear(tag_table: Array, tag_bytes: int) -> int:
    """Empty as much of the table as a row needs, and return that size.

    It tells cells apart by their numbers, which here are the same in every row.
    """
    size = 2
    while size < 2 * tag_bytes and size < len(tag_table):
        size *= 2
    for place in range(size):
        tag_table[place] = 0
    return size


@inline
def _read_source(
    reading: RequestPlan, separates: Array, space: RequestBuffers, source: int, spare: int
) -> tuple[int, int]:
    """Set its cell or its number. Returns the span of its text, which ends at −1 to give up."""
    text, position = space.text, space.by_column[reading.sources[source, 0], 1]
    how, place = reading.sources[source, 1], u64(STRIDE * reading.sources[source, 2])
    if not position:
        return 0, -1
    kind, number, start = read_item(text, position)
    end = start + number * (kind == TEXT)
    if kind == FLOAT:
        fraction = np.int64(number).view(np.float64)
        limit = _PLAIN_FLOATS if how <= AS_TAGS else _EXACT_FLOATS
        if math.isnan(fraction):
            kind = NIL
        elif abs(fraction) < limit and fraction == i64(fraction) and (fraction or not number):
            kind, number = INTEGER, i64(fraction)
        elif AS_NUMBER <= how <= AS_REAL and reading.takes_fractions and abs(fraction) < LARGEST:
            space.numbers[place] = fraction
            return 0, 0
    if kind == INTEGER:
        is_number = AS_NUMBER <= how <= AS_REAL and len(reading.missing.ends) == 1
        if is_number and -_EXACT_FLOATS < number < _EXACT_FLOATS:
            space.numbers[place] = number
            return 0, 0
        end = DIGITS * (source + 1)
        start = _put_integer(number, text, end)
    elif kind == BOOLEAN:
        start, end = DIGITS * source, DIGITS * source + 5 - number
        store_u64(text, start, _TRUE if number else _FALSE)
    elif kind != TEXT and kind != NIL:
        return 0, -1
    longest = LONGEST_TAGS if how == AS_TAGS else LONGEST_TEXT
    if end - start > longest:
        return 0, -1
    if how <= AS_TAGS:
        style = reading.styles[u64(reading.sources[source, 2])]
        if needs_look(text, start, end, style):
            start, end = spare, put_cell(text, start, end, text, spare, style, separates)
        space.ends[place], space.ends[place + u64(1)] = start, end
        return start, end if end - start <= longest else -1
    if len(reading.missing.ends) > 1 and _is_among(reading.missing, text, start, end, space.word):
        end = start
    if how <= AS_REAL:
        value = parse_cell(text, start, end, reading.decimal_mark, space.word)
        space.numbers[place] = value
        return 0, -1 if math.isinf(value) or (how == AS_REAL and abs(value) >= LARGEST) else 0
    start, end = _trimmed(text, start, end)
    space.numbers[place], space.integers[0] = 0, MISSING
    if start < end:
        clock = _clock(reading, space, start, end)
        if clock == BAD:
            return 0, -1
        hour, weekday = clock_words(clock)
        space.numbers[place] = hour if how == AS_HOUR else weekday
    return 0, 0


@inline
def _put_integer(number: int, text: Array, end: int) -> int:
    """Write it to end at `end`, and return where it starts."""
    rest, start = u64(abs(number)), end
    while rest or start == end:
        start -= 1
        text[u64(start)] = u64(_ZERO) + rest % u64(10)
        rest //= u64(10)
    text[u64(start - 1)] = _MINUS
    return start - (number < 0)


@subroutine
def _is_among(words: TokenTable, text: Array, start: int, end: int, word: Array) -> bool:
    start, end = _plain(word, i64(0), put_bytes(text, start, end, word, i64(0)))
    return _number_of(words, word, start, end) >= 0


@subroutine
def _clock(reading: RequestPlan, space: RequestBuffers, start: int, end: int) -> int:
    """Microseconds since 1970 on the model's clock, or BAD."""
    steps = reading.time_steps
    if len(steps):
        size, integers = put_bytes(space.text, start, end, space.word, i64(0)), space.integers
        space.word[size], integers[0], integers[1] = 0, 0, size + 1
        read_times(space.word, integers[:2], steps, integers[4:], integers[2:3], integers[3:4])
        clock, zone = i64(integers[2]), i64(integers[3])
    else:
        number = decimal(space.text, start, end)
        unit = reading.microseconds or (
            1e6 if number < 1e11 else 1e3 if number < 1e14 else 1.0 if number < 1e17 else 1e-3
        )
        # From 1973 to 2068: digits outside that may well be a date.
        clock = i64(np.rint(number * unit)) if f64(1e14) <= number * unit < 3.1e15 else BAD
        zone = 0
    instant = space.integers[0] = clock - (0 if zone == NO_ZONE else zone * 1_000_000)
    if clock == BAD or zone == NO_ZONE or reading.utc_offset == NO_ZONE:
        return clock
    offset = reading.utc_offset
    for change in range(len(reading.clock_changes)):
        if instant >= reading.clock_changes[change, 0] * 1_000_000:
            offset = reading.clock_changes[change, 1]
    return instant + offset * 1_000_000
