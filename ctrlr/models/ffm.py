"""The field-aware factorization machine (Juan et al. 2016).

A feature has k factors for each field, and a pair adds (v_i[field of j]·v_j[field of i])·x_i·x_j.
Instead of visiting pairs, this builds sums[f][g], what the entries of field g show to field f.
An entry then meets all its partners in one contiguous dot product with its own field's row.
"""

from typing import NamedTuple

from ctrlr.models.embedding import Embedding
from ctrlr.models.linear import Linear
from ctrlr.models.row import LINE, Row, Scratch
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import prefetch
from ctrlr.runtime.jit import compiled, f32, i64, u64
from ctrlr.runtime.lanes import LANES, broadcast, load, load_half, reduce_sum, store, store_half

HALF = LANES // 2


@compiled
class Ffm(NamedTuple):
    table: Array
    width: int
    linear: Linear
    vectors: Embedding
    field_count: int
    factors: int  # padded with zeros to half lanes

    def forward(self, row: Row, scratch: Scratch) -> None:
        self.linear.forward(row, scratch)
        self.vectors.lookup(row, scratch)
        self.sum_by_fields(row, scratch)
        pairs = broadcast(0.0)
        for entry in range(row.entries):
            if entry < len(row.upcoming):  # a little at a time, while there is work to hide it
                for column in range(LINE, self.width + LINE // 2, LINE):
                    prefetch(self.table, i64(row.upcoming[u64(entry)]) * self.width + column)
            start = self.vectors.start_of(scratch, entry)
            direction = scratch.starts[u64(entry)] = self.find_partners(row, scratch, entry)
            products = squares = broadcast(0.0)
            for part in range(0, self.vectors.size, LANES):
                partners = load(scratch.directions, direction + part)
                products += partners * load(self.table, start + part)
                squares += partners * partners
            pairs += scratch.coefficients[u64(entry)] * products
            scratch.norms[u64(entry)] = reduce_sum(squares)
        scratch.margins[0] += 0.5 * reduce_sum(pairs)

    def backward(self, row: Row, weight: float, scratch: Scratch) -> None:
        self.linear.backward(row, weight, scratch)
        # The slope goes into x, which is far shorter than the directions.
        grad = f32(weight * scratch.grads[0])
        for first in range(0, row.entries, LANES):
            store(scratch.x, first, grad * load(scratch.x, first))
        self.vectors.update(row, scratch)

    def sum_by_fields(self, row: Row, scratch: Scratch) -> None:
        table, sums, field_counts = self.table, scratch.directions, scratch.field_counts
        size, factors, fields = self.vectors.size, self.factors, self.field_count
        for field in range(fields):
            field_counts[u64(field)] = 0
        for entry in range(row.entries):
            field, coefficient = i64(row.fields[u64(entry)]), scratch.coefficients[u64(entry)]
            for part in range(0, factors, HALF):
                source = self.vectors.start_of(scratch, entry) + part
                target = field * factors + part
                if field_counts[u64(field)] == 0:
                    for other in range(fields):
                        shown = coefficient * load_half(table, source + other * factors)
                        store_half(sums, target + other * size, shown)
                else:
                    for other in range(fields):
                        shown = coefficient * load_half(table, source + other * factors)
                        place = target + other * size
                        store_half(sums, place, load_half(sums, place) + shown)
            field_counts[u64(field)] += 1
        for field in range(fields):
            if field_counts[u64(field)] == 0:
                for part in range(field * factors, (field + 1) * factors, HALF):
                    for other in range(fields):
                        store_half(sums, other * size + part, broadcast(0.0))

    def find_partners(self, row: Row, scratch: Scratch, entry: int) -> int:
        """Where the sums of an entry's field are, less the entry itself."""
        directions, size, field = scratch.directions, self.vectors.size, i64(row.fields[u64(entry)])
        shared = own = field * size
        coefficient, start = scratch.coefficients[u64(entry)], self.vectors.start_of(scratch, entry)
        alone = scratch.field_counts[u64(field)] == 1
        if not alone:
            own = (self.field_count + entry) * size
            for part in range(0, size, LANES):
                store(directions, own + part, load(directions, shared + part))
        for part in range(field * self.factors, (field + 1) * self.factors, HALF):
            others = load_half(directions, own + part) - coefficient * load_half(
                self.table, start + part
            )
            store_half(directions, own + part, broadcast(0.0) if alone else others)
        return own
