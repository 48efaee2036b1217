"""A learned vector for each feature, as factorization machines and networks need."""

from typing import NamedTuple

from ctrlr.models.loop import VECTOR_CELL, VECTOR_START, Row, Scratch, get_state, put_state, step_of
from ctrlr.optim.state import DescentOptimizer, OptimizerState, Step, per_scale
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import compiled, i64, kernel, u64
from ctrlr.runtime.lanes import LANES, Lanes, gather, load, scatter, store, where
from ctrlr.runtime.randomness import random_bits


@compiled
class Embedding(NamedTuple):
    """A whole vector shares one optimizer state, so it has one step size, and half the memory
    that a state for each number would take. The state's weight multiplies the stored numbers,
    which lets lazy decay work on vectors just as it does on weights."""

    table: Array
    width: int
    size: int  # of a vector, padded with zeros to whole lanes
    optimizer: DescentOptimizer

    def start_of(self, scratch: Scratch, entry: int) -> int:
        return i64(scratch.slots[u64(entry)]) * self.width + VECTOR_START

    def lookup(self, row: Row, scratch: Scratch) -> None:
        """Find the coefficients that turn each entry's stored numbers into x·v."""
        for first in range(0, row.entries, LANES):
            x = load(scratch.x, first)
            stored = OptimizerState(
                *gather(self.table, self.width, VECTOR_CELL, scratch.slots, first)
            )
            if row.learning:
                state = self.for_learning(stored, x, step_of(row, first))
                put_state(scratch.vector_state, first, state)
            else:
                state = self.optimizer.apply_lazy_decay(stored, step_of(row, first))
            store(scratch.coefficients, first, x * state.weight)

    def for_learning(self, stored: OptimizerState, x: Lanes, step: Step) -> OptimizerState:
        """The random start counts from a feature's first row on, at that row's scale."""
        state = self.optimizer.observe(self.optimizer.apply_lazy_decay(stored, step), x)
        multiplier = where(stored.scale > 0.0, state.weight, per_scale(state))
        return OptimizerState(multiplier, state.squares, state.last_step, state.scale)

    def update(self, row: Row, scratch: Scratch) -> None:
        """Step each entry's vector, given the loss's gradient by x·v in `directions`, from its
        place in `starts` on, and that gradient's squared length in `norms`."""
        for first in range(0, row.entries, LANES):
            step = step_of(row, first)
            state = get_state(scratch.vector_state, first)
            unit = per_scale(state)
            x = load(scratch.x, first) * unit
            squared = where(step.penalised > 0.0, x * x * load(scratch.norms, first), 0.0)
            keep, rate, after = self.optimizer.descend(state, squared, step)
            # These two arrays have served, and now carry each entry's factors.
            store(scratch.coefficients, first, keep * state.weight)
            store(scratch.norms, first, rate * unit * x)
            after = OptimizerState(step.penalised, after.squares, after.last_step, after.scale)
            scatter(self.table, self.width, VECTOR_CELL, scratch.slots, first, after)
        for entry in range(row.entries):
            start, direction = self.start_of(scratch, entry), scratch.starts[u64(entry)]
            keep, rate = scratch.coefficients[u64(entry)], scratch.norms[u64(entry)]
            for part in range(0, self.size, LANES):
                change = rate * load(scratch.directions, direction + part)
                store(self.table, start + part, keep * load(self.table, start + part) - change)


@compiled
class FrozenEmbedding(NamedTuple):
    """`Embedding` on the arrays of `FrozenParameters`."""

    table: Array  # float32, or float16 as uint16
    width: int
    size: int
    scales: Array  # [slots, columns], of which the last has them; no rows for float32

    def start_of(self, scratch: Scratch, entry: int) -> int:
        return i64(scratch.slots[u64(entry)]) * self.width

    def lookup(self, row: Row, scratch: Scratch) -> None:
        for entry in range(row.entries):
            scratch.coefficients[entry] = scratch.x[entry]
        for entry in range(row.entries if len(self.scales) else 0):
            scratch.coefficients[entry] *= self.scales[scratch.slots[entry], -1]


@kernel
def randomise(table: Array, ids: Array, seed: int, bounds: Array) -> None:
    """Start each row's vector within ±bounds, by its feature's index and not by its slot."""
    for row in range(len(ids)):
        stream = random_bits(seed, ids[row])
        for place in range(len(bounds)):
            word = (stream + u64(place)) * u64(0x9E3779B97F4A7C15)
            word = (word ^ (word >> u64(29))) * u64(0xBF58476D1CE4E5B9)
            table[row, VECTOR_START + place] = (i64(word) >> 40) * 2.0**-23 * bounds[place]
