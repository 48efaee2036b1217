"""One row as a model sees it, and what a model must be able to do with it."""

from typing import NamedTuple, Protocol

import numpy as np

from ctrlr.data.windows import Rows
from ctrlr.optim.state import CELL, OptimizerState, Step
from ctrlr.runtime import memory
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import inline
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
    sizes = {
        "x": places,
        "row_sums": 3,
        "state": CELL * places * outputs,
        "vector_state": CELL * vector_places,
        "coefficients": vector_places,
        "norms": vector_places,
        "directions": (sets + vector_places) * vector_size,
    }
    return Scratch(
        slots=memory.zeros(places, np.uint32),
        starts=memory.zeros(vector_places, np.int64),
        field_counts=memory.zeros(sets, np.int64),
        margins=memory.zeros(outputs, np.float64),
        grads=memory.zeros(outputs, np.float64),
        margin_variance=memory.zeros(1, np.float64),
        **{name: memory.zeros(size, np.float32) for name, size in sizes.items()},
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
