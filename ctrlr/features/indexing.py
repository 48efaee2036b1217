"""The kernel that turns rows of cells into rows of ascending indices.

They are sorted so that a log and its encoded file give the very same sums, and so the same model.
Where all rows are equally long, a sorting network orders many at once, in vector code.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types

from ctrlr.data.murmur import murmur
from ctrlr.features.hashing import TokenTable, add_to_sketch, find_slot, hashed_index, number_in
from ctrlr.features.tokenize import Plan, Tokens, new_tag_table, new_tokens, tokenize_row
from ctrlr.io.tables.cells import TextCells
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import (
    I32,
    I64,
    call_llvm,
    element_pointer,
    intrinsic,
    prefetch,
    repeated,
)
from ctrlr.runtime.jit import f32, i64, inline, kernel, subroutine, u64

TILE = 64  # rows sorted side by side
_LANES = 16
_SHORT_ROW = 512
_ABOVE_ALL = (1 << 31) - 1
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_FIELD_BITS = 8
MOST_FIELDS = 1 << _FIELD_BITS

NO_DIGESTS, NO_SKETCH = np.empty((0, 0), np.uint32), np.zeros(0, np.uint8)


@functools.cache
def sorting_network(count: int) -> Array:
    """Pairs of places to put in order, one after another: merge exchange (Batcher 1968)."""
    pairs: list[tuple[int, int]] = []
    bits = [1 << power for power in reversed(range((count - 1).bit_length()))]
    for stage, bit in enumerate(bits):
        rounds = [(bit, 0), *((larger - bit, bit) for larger in bits[:stage])]
        for gap, wanted in rounds:
            pairs += [(low, low + gap) for low in range(count - gap) if low & bit == wanted]
    return np.array(pairs, np.int64).reshape(-1, 2)


@inline
def sort_tile(tile: Array, network: Array) -> None:
    """A row's key at some place is tile[place · TILE + row]."""
    for pair in range(len(network)):
        lows, highs = u64(network[pair, 0] * TILE), u64(network[pair, 1] * TILE)
        for row in range(TILE):
            low, high = tile[lows + u64(row)], tile[highs + u64(row)]
            tile[lows + u64(row)], tile[highs + u64(row)] = min(low, high), max(low, high)


class Indexer(NamedTuple):
    hash_slots: int  # 0 with a vocabulary
    digests: Array  # [fields, rows] of the plan's first fields, which then need no text
    table: TokenTable
    sketch: Array  # of the tokens seen; may be empty
    apart: bool  # whether only entries of one field merge. If not, a sum has the first field.


class RowBuffers(NamedTuple):
    """Room for one row."""

    tokens: Tokens
    tag_table: Array
    keys: Array
    order: Array


class Entries(NamedTuple):
    """Rows in CSR form. `fields` may be empty."""

    offsets: Array
    indices: Array
    values: Array  # empty where they are read and all 1
    fields: Array


def new_entries(rows: int, size: int, with_fields: bool = True) -> Entries:
    indices, values = np.empty(size, np.uint64), np.empty(size, np.float32)
    fields = np.empty(size * with_fields, np.uint16)
    return Entries(np.zeros(rows + 1, np.int64), indices, values, fields)


def new_row_buffers(count: int, text_bytes: int) -> RowBuffers:
    tokens, tag_table = new_tokens(count, text_bytes), new_tag_table(count)
    size = len(tokens.values) + _LANES
    return RowBuffers(tokens, tag_table, np.empty(size, np.int32), np.empty(size, np.int32))


@kernel
def index_rows(
    plan: Plan,
    cells: TextCells,
    numbers: Array,
    rows: Array,
    indexer: Indexer,
    scratch: RowBuffers,
    out: Entries,
) -> bool:
    """Returns whether any value may be other than 1."""
    tokens, valued = scratch.tokens, False
    ready, fields = len(indexer.digests), len(plan.field_numbers)
    for token in range(ready):
        tokens.values[token], tokens.fields[token] = 1.0, plan.field_numbers[token]
    out.offsets[0] = 0
    for place in range(len(rows)):
        row = rows[place]
        if place and row == rows[place - 1]:  # a report's line: its clicks, and then the rest
            _repeat_row(out, place)
            continue
        count = tokenize_row(
            plan, ready, fields, cells, numbers, row, tokens, ready, scratch.tag_table
        )
        for token in range(ready):
            tokens.digests[token] = indexer.digests[token, u64(row)]
        out.offsets[place + 1], row_valued = index_tokens(
            plan, indexer, scratch, ready, count, out, out.offsets[place]
        )
        valued |= row_valued
    return valued


@subroutine
def _repeat_row(out: Entries, place: int) -> None:
    first, end = out.offsets[place - 1], out.offsets[place]
    for entry in range(first, end):
        copy = entry + end - first
        out.indices[copy], out.values[copy] = out.indices[entry], out.values[entry]
        if len(out.fields):
            out.fields[copy] = out.fields[entry]
    out.offsets[place + 1] = 2 * end - first


@inline
def index_tokens(
    plan: Plan,
    indexer: Indexer,
    scratch: RowBuffers,
    hashed: int,
    count: int,
    out: Entries,
    entry: int,
) -> tuple[int, bool]:
    """Write a row's tokens, of which the first `hashed` have their digests, from `entry` on.

    Returns where they end, and whether any value is other than 1.
    """
    tokens = scratch.tokens
    for token in range(hashed, count):
        start, end = tokens.ends[u64(token)], tokens.ends[u64(token + 1)]
        tokens.digests[u64(token)] = murmur(tokens.text, start, end)
    for token in range(count):
        scratch.keys[token] = hashed_index(tokens.digests[token], indexer.hash_slots)
    if not indexer.hash_slots:
        _look_up(indexer.table, tokens, count, len(plan.first_parts), scratch.keys)
    if len(indexer.sketch):
        for token in range(count):
            add_to_sketch(indexer.sketch, u64(tokens.digests[u64(token)]))
    if count <= _SHORT_ROW:
        _order_by_rank(scratch.keys, count, scratch.order)
    else:
        _order_by_shell_sort(scratch.keys, count, scratch.order)
    return _put_row(scratch, count, indexer.apart, out, entry)


@subroutine
def _look_up(table: TokenTable, tokens: Tokens, count: int, first_index: int, keys: Array) -> None:
    for token in range(count):
        prefetch(table.slots, i64(tokens.digests[token]) & (len(table.slots) - 1))
    for token in range(count):
        start, end, digest = tokens.ends[token], tokens.ends[token + 1], u64(tokens.digests[token])
        number = number_in(table.slots[find_slot(table, tokens.text, start, end, digest)])
        keys[token] = first_index + number if number >= 0 else i64(tokens.fields[token]) + 1


@intrinsic
def _count_below(_: Any, keys: Any, position: Any, key: Any) -> Any:
    """How many of the next _LANES keys are below `key`, by one vector comparison."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = element_pointer(context, builder, keys, values[0], values[1], _LANES)
        run = builder.load(
            builder.bitcast(pointer, ir.VectorType(I32, _LANES).as_pointer()), align=4
        )
        below = builder.icmp_signed("<", run, repeated(builder, values[2], _LANES))
        bits = builder.zext(builder.bitcast(below, ir.IntType(_LANES)), I64)
        return call_llvm(builder, "llvm.ctpop.i64", I64, bits)

    return types.int64(keys, types.int64, types.int32), emit


@inline
def _order_by_rank(keys: Array, count: int, order: Array) -> None:
    """A stable sort with no branch to mispredict: a key's place is the count of smaller keys."""
    for lane in range(_LANES):
        keys[u64(count + lane)] = _ABOVE_ALL
    for token in range(count):
        order[u64(token)] = -1
    for token in range(count):
        rank = first = 0
        while first < count:
            rank += _count_below(keys, first, keys[u64(token)])
            first += _LANES
        while order[u64(rank)] >= 0:
            rank += 1
        order[u64(rank)] = token


@subroutine
def _order_by_shell_sort(keys: Array, count: int, order: Array) -> None:
    for token in range(count):
        order[token] = token
    gap = count
    while gap > 1:
        gap = max(1, gap * 4 // 9)
        for last in range(gap, count):
            token, place = order[last], last
            while place >= gap:
                other = order[place - gap]
                if keys[other] < keys[token] or (keys[other] == keys[token] and other < token):
                    break
                order[place] = other
                place -= gap
            order[place] = token


@inline
def _put_row(
    scratch: RowBuffers, count: int, apart: bool, out: Entries, entry: int
) -> tuple[int, bool]:
    """Add up the tokens that share an index, and leave out those that come to 0."""
    tokens, with_fields = scratch.tokens, len(out.fields) > 0
    valued = False
    place = 0
    while place < count:
        token = u64(scratch.order[u64(place)])
        index, value, field = scratch.keys[token], tokens.values[token], tokens.fields[token]
        place += 1
        while place < count:
            twin = u64(scratch.order[u64(place)])
            if scratch.keys[twin] != index or (apart and tokens.fields[twin] != field):
                break
            value = f32(max(-_LARGEST_FLOAT32, min(value + tokens.values[twin], _LARGEST_FLOAT32)))
            place += 1
        out.indices[u64(entry)], out.values[u64(entry)] = index, value
        if with_fields:
            out.fields[u64(entry)] = field
        valued |= value != 1
        entry += value != 0
    return entry, valued


def index_plain_rows(rows: Array, indexer: Indexer, out: Entries) -> bool:
    """For an encoder whose fields are all plain, and so in the plan's order.

    Returns whether any value is other than 1. If none is, the values are not written."""
    count, hashed = indexer.digests.shape
    if len(rows) != hashed or (np.diff(rows) != 1).any():
        indexer = indexer._replace(digests=indexer.digests.take(rows, axis=1))
    # If keys are half as long, twice as many sort at once. Those of int32 have no field.
    with_field = np.uint32 if indexer.hash_slots << _FIELD_BITS <= 1 << 32 else np.int64
    tile = np.zeros(count * TILE, with_field if len(out.fields) else np.int32)
    return _index_tiles(indexer, sorting_network(count), tile, out)


@kernel
def _index_tiles(indexer: Indexer, network: Array, tile: Array, out: Entries) -> bool:
    # Only an int32 wraps around. With `np.iinfo`, loading this kernel would import scipy.linalg.
    (count, rows), with_fields = indexer.digests.shape, tile.dtype.type(_ABOVE_ALL + 1) > 0
    shift = _FIELD_BITS * with_fields
    entry, valued = 0, False
    out.offsets[0] = 0
    for first in range(0, rows, TILE):
        size = min(TILE, rows - first)
        _fill(tile, first, size, shift, indexer)
        sort_tile(tile, network)
        merging = not indexer.apart and _has_twins(tile, shift)
        for each in range(len(out.values) if merging and not valued else 0):
            out.values[each] = 1.0
        for row in range(size):
            indices, fields = out.indices[u64(entry) :], out.fields[u64(entry) :]
            for place in range(count):
                key = tile[u64(place * TILE + row)]
                indices[place] = (key >> shift) + with_fields
                if with_fields:
                    fields[place] = key & (MOST_FIELDS - 1)
            values = out.values[u64(entry) :]
            kept = _merge_twins(indices, values, fields, count) if merging else count
            valued |= kept < count
            entry += kept
            out.offsets[u64(first + row + 1)] = entry
    return valued


@inline
def _fill(tile: Array, first: int, size: int, shift: int, indexer: Indexer) -> None:
    """Each key is an index or else, less 1, that and the place of its field in `shift` bits."""
    for place in range(len(indexer.digests)):
        digests, keys = indexer.digests[place, first:], tile[place * TILE :]
        for row in range(size):
            index = hashed_index(digests[row], indexer.hash_slots)
            keys[row] = (index - 1) << shift | place if shift else index
        for row in range(size if len(indexer.sketch) else 0):
            add_to_sketch(indexer.sketch, u64(digests[row]))


@inline
def _has_twins(tile: Array, shift: int) -> bool:
    found = False
    for key in range(len(tile) - TILE):
        found |= tile[key] >> shift == tile[u64(key + TILE)] >> shift
    return found


@subroutine
def _merge_twins(indices: Array, values: Array, fields: Array, count: int) -> int:
    """Count equal neighbours as one entry. Returns how many entries remain."""
    last = 0
    for place in range(1, count):
        if indices[place] == indices[last]:
            values[last] += 1
        else:
            last += 1
            indices[last] = indices[place]
            if len(fields):
                fields[last] = fields[place]
    return last + 1
