"""Compiled code from a request's entries to its margins.

In the entries, row 0 is the context, which may be empty, and each further row is a candidate.
Every entry has its field, and each row's indices ascend.
"""

from typing import NamedTuple

from ctrlr.data.feature_map import UNSEEN
from ctrlr.data.sorted_map import SortedIndices, find_slots, place_among
from ctrlr.data.windows import Rows
from ctrlr.features.indexing import Entries
from ctrlr.models.row import RankingModel, Row, Scratch, stage
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.binding import Bound, bound_arguments
from ctrlr.runtime.intrinsics import prefetch
from ctrlr.runtime.jit import f32, i64, inline, kernel, subroutine, u64

# What `make_rows` made: nothing, a whole row for each candidate, or the context and then each
# candidate's own part.
NO_ROOM, WHOLE, APART = range(3)


class Lookup(NamedTuple):
    features: SortedIndices
    with_fields: bool  # or entries of one index add up, whatever their fields
    ranks: bool  # whether the model can take the context apart
    rare: Array  # for each field, the index of values outside its vocabulary, or 0
    capped: Array  # ascending slots
    caps: Array  # for each of these, the largest |x| that counts
    values_by_field: Array  # counts, which only grow
    unseen_by_field: Array


@kernel
def make_rows(fixed: Bound[tuple[Lookup, Entries, Array, Rows, int]], count: int) -> int:
    """Rows by slot for `count` candidates, none above `longest`. `slots` is scratch space."""
    lookup, entries, slots, rows, longest = bound_arguments(fixed)
    shared, total = entries.offsets[1], entries.offsets[count + 1]
    find_slots(lookup.features, entries.indices[:total], slots)
    apart = lookup.ranks and shared > 0 and count > 1
    if apart and not lookup.with_fields:
        # An index in both is one entry, whose square and whose pair with itself would be wrong.
        for entry in range(shared, total):
            apart &= place_among(entries.indices, 0, shared, entries.indices[u64(entry)]) < 0
    if total + (0 if apart else (count - 1) * shared) > len(rows.slots):
        return NO_ROOM
    for row in range(1, count + 1):
        if shared + entries.offsets[row + 1] - entries.offsets[row] > longest:
            return NO_ROOM

    for entry in range(total):
        field, times = entries.fields[entry], count if entry < shared else 1
        unseen = (slots[entry] == UNSEEN) | (entries.indices[entry] == lookup.rare[field])
        lookup.values_by_field[field] += times
        lookup.unseen_by_field[field] += times * unseen
    for row in range(count + apart):
        source = row + (not apart)
        own = entries.offsets[source], entries.offsets[source + 1]
        rows.offsets[row + 1] = _merge(
            entries, slots, 0 if apart else shared, own, lookup.with_fields, rows, rows.offsets[row]
        )
    if len(lookup.caps):
        _cap(lookup, rows, i64(rows.offsets[count + apart]))
    return APART if apart else WHOLE


@subroutine
def _cap(lookup: Lookup, rows: Rows, end: int) -> None:
    for entry in range(end):
        if rows.values[entry] != 1:
            place = place_among(lookup.capped, 0, len(lookup.capped), rows.slots[entry])
            if place >= 0:
                cap = lookup.caps[place]
                rows.values[entry] = max(-cap, min(rows.values[entry], cap))


@subroutine
def _merge(
    entries: Entries,
    slots: Array,
    shared: int,
    own: tuple[int, int],
    with_fields: bool,
    rows: Rows,
    place: int,
) -> int:
    """Write the first `shared` entries and those in the span `own` as one row. Returns its end."""
    indices, (right, end) = entries.indices, own
    left, first, place, previous = 0, i64(place), i64(place), u64(0)
    while left < shared or right < end:
        from_left = right == end or (left < shared and indices[u64(left)] <= indices[u64(right)])
        entry = u64(left if from_left else right)
        left, right = left + from_left, right + (not from_left)
        if place > first and indices[entry] == previous and not with_fields:
            rows.values[u64(place - 1)] += entries.values[entry]
        else:
            rows.slots[u64(place)], rows.fields[u64(place)] = slots[entry], entries.fields[entry]
            rows.values[u64(place)], previous = entries.values[entry], indices[entry]
            place += 1
    return place


@kernel
def score_candidates(
    fixed: Bound[tuple[RankingModel, Rows, Scratch, Scratch, Array]], count: int, made: int
) -> None:
    """Write the margins, [candidates, outputs], of the rows that `make_rows` made."""
    model, rows, context, scratch, margins = bound_arguments(fixed)
    apart = i64(made == APART)
    for number in range(count + apart):
        space = context if number < apart else scratch
        row = _staged(model, rows, number, rows.offsets[count + apart], space)
        model.forward(row, space)
        if number >= apart:
            if apart:
                model.add_context(context, row, scratch)
            for output in range(len(scratch.margins)):
                margins[number - apart, output] = scratch.margins[output]


@inline
def _staged(model: RankingModel, rows: Rows, number: int, total: int, scratch: Scratch) -> Row:
    start, end = i64(rows.offsets[u64(number)]), i64(rows.offsets[u64(number + 1)])
    for entry in range(end if number else 0, min(2 * end - start, total)):
        prefetch(model.table, i64(rows.slots[u64(entry)]) * model.width)
    stage(rows, start, end - start, start, scratch)
    return Row(end - start, rows.fields[start:end], rows.slots[:0], number, f32(0), False)
