"""One row as a model sees it, and the one row loop for every model, loss and optimizer."""

from typing import NamedTuple, Protocol

import numpy as np

from ctrlr.data.windows import Rows
from ctrlr.losses.base import Loss
from ctrlr.optim.state import CELL, OptimizerState, Step
from ctrlr.runtime.arrays import Array, zeros
from ctrlr.runtime.intrinsics import prefetch
from ctrlr.runtime.jit import f32, i64, inline, kernel, u64
from ctrlr.runtime.lanes import (
    LANES,
    broadcast,
    copy_slots,
    first_lanes,
    load,
    load_first,
    store,
    where,
)

# In a slot's row of the table, the vector's state and the vector follow the weight's state.
VECTOR_CELL, VECTOR_START = CELL, 2 * CELL
LINE = 16  # float32 or uint32 numbers in a cache line
# Of a wider row of the table, the loop prefetches only the start: more at once would stall it.
LONGEST_PREFETCHED = 5 * LINE


class Scratch(NamedTuple):
    """One thread's working space. `forward` leaves in it what `backward` needs."""

    # The row: its entries, then the bias, then zeros up to a whole number of lanes.
    slots: Array
    x: Array
    margins: Array  # float64, one for each output
    grads: Array
    margin_variance: Array  # [0], if the optimizer keeps one
    row_sums: Array  # the optimizer's RowSums
    state: Array
    # The rest serves models with a vector for each feature.
    vector_state: Array
    coefficients: Array
    norms: Array
    directions: Array  # a vector of sums for each set of factors, then a vector for each entry
    starts: Array  # where each entry's direction is
    field_counts: Array  # of the entries in each field


class Row(NamedTuple):
    entries: int
    fields: Array  # of its entries, if the rows have any
    upcoming: Array  # the slots of a row that comes soon
    position: int  # among the rows of this call
    now: float
    learning: bool


class RowModel(Protocol):
    @property
    def table(self) -> Array:
        """float32: `width` numbers for each slot."""

    @property
    def width(self) -> int: ...

    def forward(self, row: Row, scratch: Scratch) -> None:
        """Write the row's margins."""

    def backward(self, row: Row, weight: float, scratch: Scratch) -> None:
        """Update the row's features by the loss's gradient, times the row's weight."""


class RankingModel(RowModel, Protocol):
    """A frozen model that can score a request's context once, for all its candidates."""

    def add_context(self, context: Scratch, row: Row, scratch: Scratch) -> None:
        """After `forward` on two rows with no entry in common, make the second's margins those of
        both together."""


def new_scratch(longest_row: int, outputs: int, vector_size: int, sets: int) -> Scratch:
    places = (longest_row // LANES + 1) * LANES
    vector_places = places if vector_size else 0
    return Scratch(
        slots=zeros(places, np.uint32),
        x=zeros(places, np.float32),
        margins=zeros(outputs, np.float64),
        grads=zeros(outputs, np.float64),
        margin_variance=zeros(1, np.float64),
        row_sums=zeros(3, np.float32),
        state=zeros(CELL * places * outputs, np.float32),
        vector_state=zeros(CELL * vector_places, np.float32),
        coefficients=zeros(vector_places, np.float32),
        norms=zeros(vector_places, np.float32),
        directions=zeros((sets + vector_places) * vector_size, np.float32),
        starts=zeros(vector_places, np.int64),
        field_counts=zeros(sets, np.int64),
    )


@inline
def stage(rows: Rows, start: int, entries: int, values: int, scratch: Scratch) -> None:
    """Copy a row into the scratch space. `values` is where its values begin, or −1."""
    for first in range(0, entries + 1, LANES):
        left = entries - first
        copy_slots(rows.slots, start + first, left, scratch.slots, first)
        x = where(first_lanes(left + 1), 1.0, 0.0)
        if values >= 0:
            x = load_first(rows.values, values + first, left, x)
        store(scratch.x, first, x)


@inline
def step_of(row: Row, first: int) -> Step:
    """For the lanes that start at entry `first`."""
    return Step(broadcast(row.now), where(first_lanes(row.entries - first), 1.0, 0.0))


@inline
def put_state(array: Array, first: int, state: OptimizerState) -> None:
    place = CELL * first
    store(array, place, state.weight)
    store(array, place + LANES, state.squares)
    store(array, place + 2 * LANES, state.last_step)
    store(array, place + 3 * LANES, state.scale)


@inline
def get_state(array: Array, first: int) -> OptimizerState:
    place = CELL * first
    return OptimizerState(
        load(array, place),
        load(array, place + LANES),
        load(array, place + 2 * LANES),
        load(array, place + 3 * LANES),
    )


@kernel
def learn_rows(
    model: RowModel,
    loss: Loss,
    rows: Rows,
    order: Array,
    clock: int,
    scratch: Scratch,
    summed: float,
) -> float:
    """Learn from the rows in `order`, and add to `summed` each one's loss before its own step.

    The first is step `clock`.
    """
    for position in range(len(order)):
        row = _next_row(model, rows, order, position, f32(clock + position), True, scratch)
        model.forward(row, scratch)
        label, weight = rows.labels[u64(order[position])], rows.weights[u64(order[position])]
        summed += weight * loss.value_and_grad(scratch.margins, label, scratch.grads)
        model.backward(row, weight, scratch)
    return summed


@kernel
def score_rows(
    model: RowModel,
    rows: Rows,
    order: Array,
    clock: int,
    learning: bool,
    scratch: Scratch,
    margins: Array,
    variances: Array,
) -> None:
    """Write the margins, [rows, outputs], of the rows in `order`. The model does not change.

    With `learning` they are what a learning step would see. `variances` may be empty.
    """
    for position in range(len(order)):
        row = _next_row(model, rows, order, position, f32(clock), learning, scratch)
        model.forward(row, scratch)
        for output in range(len(scratch.margins)):
            margins[position, output] = scratch.margins[output]
        if len(variances):
            variances[position] = scratch.margin_variance[0]


@inline
def _next_row(
    model: RowModel,
    rows: Rows,
    order: Array,
    position: int,
    now: float,
    learning: bool,
    scratch: Scratch,
) -> Row:
    # Three loads depend on each other, so each is started a few rows before the next needs it.
    last = len(order) - 1
    far = i64(order[u64(min(position + 16, last))])
    prefetch(rows.offsets, far)
    prefetch(rows.value_offsets, far)
    prefetch(rows.labels, far)
    prefetch(rows.weights, far)
    near = u64(order[u64(min(position + 8, last))])
    for line in range(4):
        prefetch(rows.slots, rows.offsets[near] + line * LINE)
    prefetch(rows.values, rows.value_offsets[near])
    if len(rows.fields):
        prefetch(rows.fields, rows.offsets[near])
        prefetch(rows.fields, rows.offsets[near] + 2 * LINE)
    soon = u64(order[u64(min(position + 2, last))])
    upcoming = rows.slots[u64(rows.offsets[soon]) : u64(rows.offsets[soon + u64(1)])]
    for entry in range(len(upcoming)):
        prefetch(model.table, i64(upcoming[u64(entry)]) * model.width)
    if LINE < model.width <= LONGEST_PREFETCHED:
        for slot in upcoming:
            for column in range(LINE, model.width + LINE // 2, LINE):
                prefetch(model.table, i64(slot) * model.width + column)

    row = u64(order[u64(position)])
    start, end = i64(rows.offsets[row]), i64(rows.offsets[row + u64(1)])
    values = i64(rows.value_offsets[row])
    if rows.value_offsets[row + u64(1)] == values:
        values = -1
    stage(rows, start, end - start, values, scratch)
    return Row(end - start, rows.fields[start:end], upcoming, position, now, learning)
