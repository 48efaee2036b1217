"""A learned vector for each feature, as factorization machines and networks need."""

from typing import NamedTuple

from ctrlr.models.row import (
    VECTOR_CELL,
    VECTOR_START,
    Row,
    Scratch,
    get_cells,
    moment_of,
    put_cells,
)
from ctrlr.rules import Cells, DescentRule, per_scale
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import compiled, i64, kernel, u64
from ctrlr.runtime.lanes import LANES, gather, load, scatter, store, where
from ctrlr.runtime.randomness import random_bits


@compiled
class Embedding(NamedTuple):
    """A whole vector shares one cell, so it has one step size, and half the memory that a state
    for each number would take. The cell's weight multiplies the stored numbers, which lets
    lazy decay work on vectors just as it does on weights."""

    table: Array
    width: int
    size: int  # of a vector, padded with zeros to whole lanes
    rule: DescentRule

    def start_of(self, scratch: Scratch, entry: int) -> int:
        return i64(scratch.slots[u64(entry)]) * self.width + VECTOR_START

    def lookup(self, row: Row, scratch: Scratch) -> None:
        """Find the coefficients that turn each entry's stored numbers into x·v."""
        for first in range(0, row.entries, LANES):
            x = load(scratch.x, first)
            stored = Cells(*gather(self.table, self.width, VECTOR_CELL, scratch.slots, first))
            cells = self.rule.recall(stored, moment_of(row, first))
            if row.learning:
                # The random start counts from a feature's first row on, at that row's scale.
                cells = self.rule.observe(cells, x)
                multiplier = where(stored.scale > 0.0, cells.weight, per_scale(cells))
                cells = Cells(multiplier, cells.squares, cells.memo, cells.scale)
                put_cells(scratch.vector_cells, first, cells)
            store(scratch.coefficients, first, x * cells.weight)

    def update(self, row: Row, scratch: Scratch) -> None:
        """Step each entry's vector, given the loss's gradient by x·v in `directions`, from its
        place in `starts` on, and that gradient's squared length in `norms`."""
        for first in range(0, row.entries, LANES):
            moment = moment_of(row, first)
            cells = get_cells(scratch.vector_cells, first)
            unit = per_scale(cells)
            x = load(scratch.x, first) * unit
            squared = where(moment.penalised > 0.0, x * x * load(scratch.norms, first), 0.0)
            keep, step, after = self.rule.descend(cells, squared, moment)
            # These two arrays have served, and now carry each entry's factors.
            store(scratch.coefficients, first, keep * cells.weight)
            store(scratch.norms, first, step * unit * x)
            after = Cells(moment.penalised, after.squares, after.memo, after.scale)
            scatter(self.table, self.width, VECTOR_CELL, scratch.slots, first, after)
        for entry in range(row.entries):
            start, direction = self.start_of(scratch, entry), scratch.starts[u64(entry)]
            keep, step = scratch.coefficients[u64(entry)], scratch.norms[u64(entry)]
            for part in range(0, self.size, LANES):
                change = step * load(scratch.directions, direction + part)
                store(self.table, start + part, keep * load(self.table, start + part) - change)


@kernel
def randomise(table: Array, ids: Array, seed: int, bounds: Array) -> None:
    """Start each row's vector within ±bounds, by its feature's index and not by its slot."""
    for row in range(len(ids)):
        stream = random_bits(seed, ids[row])
        for place in range(len(bounds)):
            word = (stream + u64(place)) * u64(0x9E3779B97F4A7C15)
            word = (word ^ (word >> u64(29))) * u64(0xBF58476D1CE4E5B9)
            table[row, VECTOR_START + place] = (i64(word) >> 40) * 2.0**-23 * bounds[place]
