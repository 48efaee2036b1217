"""Compiled code from encoded rows to rows with learned features. Models freeze these rules."""

import math
from typing import NamedTuple

import numpy as np

from ctrlr.features.fields import ZERO
from ctrlr.features.indexing import Entries
from ctrlr.features.learned.counts import CountPlan, count_row, find_cell, find_keys, rows_and_rate
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import f32, f64, i64, inline, kernel, u64
from ctrlr.runtime.randomness import scramble

KNOTS = 129
DEPTH = 6

# Learned indices are above any encoder's. Each number and each counter has a run of them.
TREES, RUN = 1 << 31, 128
FIRST_POSITION, POSITIONS = TREES + (1 << 30), 1 << 30
VALUE, ABSENT, FIRST_BIN = range(3)  # places in a run
REACH, DERIVED_BINS = 4.0, 32  # a derived number counts from −REACH to REACH
_RANK_SCALE = math.sqrt(12)  # to a variance of 1
_ODDS_SCALE = 0.25  # as small as a penalty that suits one-hot features wants it


def fit_knots(numbers: Array) -> Array:
    """Evenly spaced quantiles. Without any number, ranks tell only the sign."""
    present = numbers[~np.isnan(numbers)]
    if not len(present):
        return np.zeros(KNOTS, np.float32)
    knots: Array = np.quantile(present, np.linspace(0, 1, KNOTS), method="nearest")
    return knots


@inline
def rank_among(knots: Array, number: float) -> float:
    """Linear between knots. A number that is several knots has the rank of their middle."""
    below, through = _count_below(knots, number, False), _count_below(knots, number, True)
    if through > below:
        return (below + through - 1) / (2 * (KNOTS - 1))
    if below == 0 or below == KNOTS:
        return below / KNOTS
    low, high = f64(knots[below - 1]), f64(knots[below])
    return (below - 1 + (number - low) / (high - low)) / (KNOTS - 1)


@inline
def _count_below(knots: Array, number: float, or_equal: bool) -> int:
    first, left = 0, KNOTS
    while left > 1:
        half = left >> 1
        knot = knots[first + half - 1]
        first += half * (knot <= number if or_equal else knot < number)
        left -= half
    return first + int(knots[first] <= number if or_equal else knots[first] < number)


class Forest(NamedTuple):
    """Oblivious trees: each level of a tree asks all rows the same question. Bit d of a row's leaf
    says whether its input `columns[tree, d]` is above the threshold."""

    columns: Array  # uint32 [trees, DEPTH]
    thresholds: Array  # float32 [trees, DEPTH]; a missing input is above none
    leaves: Array  # float32 [trees, 2^DEPTH]


def new_forest(trees: int = 0) -> Forest:
    return Forest(
        np.zeros((trees, DEPTH), np.uint32),
        np.zeros((trees, DEPTH), np.float32),
        np.zeros((trees, 1 << DEPTH), np.float32),
    )


class TreePlan(NamedTuple):
    number_fields: Array
    counts: CountPlan
    forest: Forest


@inline
def tree_margin(plan: TreePlan, keys: Array, numbers: Array, found: Array, inputs: Array) -> float:
    """From each field's key and number. `found` and `inputs` are scratch space."""
    counts, forest, first = plan.counts, plan.forest, len(plan.number_fields)
    find_keys(counts, keys, found)
    for place in range(first):
        inputs[place] = numbers[plan.number_fields[place]]
    for counter in range(len(counts.counters)):
        rows, rate = rows_and_rate(counts, find_cell(counts.cells, found[counter]))
        inputs[first + 2 * counter], inputs[first + 2 * counter + 1] = rows, rate
    margin = 0.0
    for tree in range(len(forest.leaves)):
        leaf = u64(0)
        for level in range(DEPTH):
            above = inputs[forest.columns[tree, level]] > forest.thresholds[tree, level]
            leaf |= u64(above) << u64(level)
        margin += forest.leaves[tree, leaf]
    return margin


class TransformPlan(NamedTuple):
    replaced: Array  # for each field, whether quantiles take its place
    number_fields: Array  # those fields
    knots: Array  # [numbers, KNOTS], but for the derived ones, which come last
    bins: int
    counts: CountPlan
    trees: TreePlan
    position: int  # the index of the one that every row gets, or 0


class RowSpace(NamedTuple):
    keys: Array  # by field
    numbers: Array
    found: Array  # by counter
    inputs: Array  # of the trees


@inline
def read_row(entries: Entries, row: int, keys: Array, numbers: Array) -> None:
    """Each field's key and number. The key of tags stands for their whole set.

    A row's position, which has no field of its own, is left out.
    """
    for field in range(len(keys)):
        keys[field], numbers[field] = 0, math.nan
    for entry in range(entries.offsets[row], entries.offsets[row + 1]):
        field = entries.fields[u64(entry)]
        if entries.indices[u64(entry)] < FIRST_POSITION:
            number = entries.values[u64(entry)] if len(entries.values) else f32(1)
            keys[field] += scramble(entries.indices[u64(entry)])
            numbers[field] = number * (number != f32(ZERO))


@kernel
def read_rows(entries: Entries, keys: Array, numbers: Array) -> None:
    """As [rows, fields]."""
    for row in range(len(keys)):
        read_row(entries, row, keys[row], numbers[row])


@inline
def _look_up(counts: CountPlan, found: Array, before: int, label: float, out: Array) -> int:
    """For each counter, its key's share of the rows, and its log-odds less those of any row.

    Unless the label is negative, the row is then counted. Returns how many keys were new.
    """
    prior_odds, new = counts.prior / (1 - counts.prior), 0
    for counter in range(len(counts.counters)):
        place = find_cell(counts.cells, found[counter])
        rows, rate = rows_and_rate(counts, place)
        out[counter, 0] = rows / max(before, rows, 1)
        out[counter, 1] = math.log(rate / (1 - rate) / prior_odds) if rows else 0
        if label >= 0:
            new += count_row(counts.cells, place, found[counter], label > 0)
    return new


@kernel
def count_rows(
    counts: CountPlan,
    entries: Entries,
    space: RowSpace,
    labels: Array,
    order: Array,
    statistics: Array,
) -> int:
    """Write each row's statistics, and only then count it. Returns how many keys were new."""
    before, new = counts.rows, 0
    for row in order:
        read_row(entries, row, space.keys, space.numbers)
        find_keys(counts, space.keys, space.found)
        new += _look_up(counts, space.found, before, labels[row], statistics[row])
        before += labels[row] >= 0
    return new


@inline
def put_rows(
    plan: TransformPlan,
    entries: Entries,
    space: RowSpace,
    statistics: Array,
    out: Entries,
    counted: bool,
    merging: bool,
    count: int,
) -> None:
    """Each row's entries but for its numbers, and then the learned ones.

    Unless the rows were `counted`, they are looked up, and `statistics` is scratch space for one.
    With `merging`, neighbours of one index add up, whatever their fields.
    """
    end, numbers = i64(0), len(plan.number_fields)
    out.offsets[0] = 0
    for row in range(count):
        read_row(entries, row, space.keys, space.numbers)
        own = statistics[row * counted]
        if not counted:
            find_keys(plan.counts, space.keys, space.found)
            _look_up(plan.counts, space.found, plan.counts.rows, -1.0, own)
        end = _copy_row(entries, row, plan.replaced, merging, out, end)
        margin = tree_margin(plan.trees, space.keys, space.numbers, space.found, space.inputs)
        end = _put(out, end, TREES, margin, 0)
        for place in range(numbers):
            first, field, chosen = TREES + RUN * (1 + place), plan.number_fields[place], ABSENT
            if not math.isnan(space.numbers[field]):
                if place < len(plan.knots):
                    rank, bins = rank_among(plan.knots[place], space.numbers[field]), plan.bins
                else:
                    rank = min(max(0.5 + space.numbers[field] / (2 * REACH), 0.0), 1.0)
                    bins = DERIVED_BINS
                end = _put(out, end, first + VALUE, (rank - 0.5) * _RANK_SCALE, field)
                chosen = FIRST_BIN + min(int(rank * bins), bins - 1)
            end = _put(out, end, first + chosen, 1.0, field)
        for counter in range(len(own)):
            first, field = TREES + RUN * (1 + numbers + counter), plan.counts.counters[counter, 0]
            share, log_odds = own[counter, 0], own[counter, 1]
            end = _put(out, end, first + VALUE, log_odds * _ODDS_SCALE, field)
            chosen = FIRST_BIN + int(-math.log2(share)) if share > 0 else ABSENT
            end = _put(out, end, first + chosen, 1.0, field)
        end = _put(out, end, plan.position, f32(plan.position > 0), 0)
        out.offsets[row + 1] = end


transform_rows = kernel(put_rows)


@inline
def _copy_row(
    entries: Entries, row: int, replaced: Array, merging: bool, out: Entries, end: int
) -> int:
    start = end
    for entry in range(entries.offsets[row], entries.offsets[row + 1]):
        index, field = entries.indices[u64(entry)], entries.fields[u64(entry)]
        value = entries.values[u64(entry)] if len(entries.values) else f32(1)
        if not replaced[field] or index >= FIRST_POSITION:
            if merging and end > start and out.indices[u64(end - 1)] == index:
                end -= 1
                value += out.values[u64(end)]
            end = _put(out, end, i64(index), value, field)
    return end


@inline
def _put(out: Entries, end: int, index: int, value: float, field: int) -> int:
    """An entry of 0 is written over by the next, so `out` needs room for one more."""
    out.indices[u64(end)], out.values[u64(end)], out.fields[u64(end)] = index, value, field
    return end + (f32(value) != 0)
