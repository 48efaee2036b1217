"""The kernel that turns rows of cells into rows of ascending indices.

They are sorted so that a log and its encoded file give the very same sums, and so the same model.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types

from ctrlr.data.murmur import murmur
from ctrlr.features.hashing import add_to_sketch, hashed_index
from ctrlr.features.tokenize import Plan, Tokens, tokenize_row
from ctrlr.features.vocabulary import TokenTable, find_slot, number_in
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

_LANES = 16
_SHORT_ROW = 512
_ABOVE_ALL = (1 << 31) - 1
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class Indexer(NamedTuple):
    hash_slots: int  # 0 with a vocabulary
    digests: Array  # [fields, rows] of the plan's first fields, which then need no text
    table: TokenTable
    sketch: Array  # of the tokens seen; may be empty


class RowBuffers(NamedTuple):
    """Room for one row."""

    tokens: Tokens
    tag_table: Array
    keys: Array
    order: Array


class Entries(NamedTuple):
    """Where the kernel writes. Unless `fields` is empty, only entries of one field merge."""

    offsets: Array
    indices: Array
    values: Array
    fields: Array


def new_row_buffers(tokens: Tokens, tag_table: Array) -> RowBuffers:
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
    return _put_row(scratch, count, out, entry)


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
def _put_row(scratch: RowBuffers, count: int, out: Entries, entry: int) -> tuple[int, bool]:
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
            if scratch.keys[twin] != index or (with_fields and tokens.fields[twin] != field):
                break
            value = f32(max(-_LARGEST_FLOAT32, min(value + tokens.values[twin], _LARGEST_FLOAT32)))
            place += 1
        out.indices[u64(entry)], out.values[u64(entry)] = index, value
        if with_fields:
            out.fields[u64(entry)] = field
        valued |= value != 1
        entry += value != 0
    return entry, valued
