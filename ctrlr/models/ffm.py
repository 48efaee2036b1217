"""The field-aware factorization machine (Juan et al. 2016).

A feature has k factors for each field, and a pair adds (v_i[field of j]·v_j[field of i])·x_i·x_j.
Instead of visiting pairs, this builds sums[f][g], what the entries of field g show to field f.
An entry then meets all its partners in one contiguous dot product with its own field's row.
"""

from typing import NamedTuple

from ctrlr.models.linear import Linear
from ctrlr.models.row import Row, Scratch
from ctrlr.models.vectors import Vectors
from ctrlr.runtime.jit import Array, compiled, f32, i64, u64
from ctrlr.runtime.lanes import LANES, load, load_half, splat, store, store_half, total

HALF = LANES // 2


@compiled
class Ffm(NamedTuple):
    table: Array
    width: int
    linear: Linear
    vectors: Vectors
    field_count: int
    factors: int  # padded with zeros to half lanes

    def forward(self, row: Row, scratch: Scratch) -> None:
        self.linear.forward(row, scratch)
        self.vectors.fetch(row, scratch)
        table, sums, size, factors = self.table, scratch.sums, self.vectors.size, self.factors
        for place in range(0, self.field_count * size, LANES):
            store(sums, place, splat(0.0))
        for entry in range(row.entries):
            start, column = self.vectors.start_of(scratch, entry), self.column_of(row, entry)
            coefficient = scratch.coefficients[u64(entry)]
            for part in range(0, factors, HALF):
                for other in range(self.field_count):
                    place = other * size + column + part
                    shown = coefficient * load_half(table, start + other * factors + part)
                    store_half(sums, place, load_half(sums, place) + shown)
        pairs = splat(0.0)
        for entry in range(row.entries):
            start, column = self.vectors.start_of(scratch, entry), self.column_of(row, entry)
            coefficient = scratch.coefficients[u64(entry)]
            own_sums, direction = i64(row.fields[u64(entry)]) * size, entry * size
            for part in range(0, size, LANES):
                store(scratch.directions, direction + part, load(sums, own_sums + part))
            for part in range(column, column + factors, HALF):  # it is no partner of its own
                itself = coefficient * load_half(table, start + part)
                others = load_half(sums, own_sums + part) - itself
                store_half(scratch.directions, direction + part, others)
            products = squares = splat(0.0)
            for part in range(0, size, LANES):
                partners = load(scratch.directions, direction + part)
                products += partners * load(table, start + part)
                squares += partners * partners
            pairs += coefficient * products
            scratch.norms[u64(entry)] = total(squares)
        scratch.margins[0] += 0.5 * total(pairs)

    def backward(self, row: Row, weight: float, scratch: Scratch) -> None:
        self.linear.backward(row, weight, scratch)
        # The slope goes into x, which is far shorter than the directions.
        slope = f32(weight * scratch.slopes[0])
        for first in range(0, row.entries, LANES):
            store(scratch.x, first, slope * load(scratch.x, first))
        self.vectors.move(row, scratch)

    def column_of(self, row: Row, entry: int) -> int:
        return i64(row.fields[u64(entry)]) * self.factors
