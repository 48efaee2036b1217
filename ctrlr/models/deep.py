"""The sparse half of a network: its pooled input, and any linear model or FM beside it."""

from typing import NamedTuple

from ctrlr.models.embedding import Embedding
from ctrlr.models.fm import pair_sum, partners, term
from ctrlr.models.linear import Linear
from ctrlr.models.row import Row, Scratch
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import compiled, f32, i64, u64
from ctrlr.runtime.lanes import LANES, broadcast, load, reduce_sum, store


@compiled
class Deep(NamedTuple):
    """The input has a sum of x·v for each field, or one for the whole row if there are no fields.

    The dense layers come between `forward` and `backward`, a mini-batch at a time, so both
    work on a row of the batch's arrays.
    """

    table: Array
    width: int
    linear: Linear
    embedding: Embedding
    with_linear: bool
    with_pairs: bool
    input_size: int
    inputs: Array  # written by `forward`, unless it is empty
    input_gradients: Array  # read by `backward`; row weights are in them
    layer_margins: Array  # what the layers gave; read by `forward` if there are no inputs to write

    def forward(self, row: Row, scratch: Scratch) -> None:
        self.embedding.lookup(row, scratch)
        scratch.margins[0] = 0.0
        if self.with_linear:
            self.linear.forward(row, scratch)
        if self.with_pairs:
            scratch.margins[0] += pair_sum(self.embedding, row, scratch)
        if len(self.inputs) == 0:
            # The sparse part's gradient is taken anew for each row. Those of the batch's start
            # would all push the same way, and overshoot.
            scratch.margins[0] += self.layer_margins[row.position]
            return
        for part in range(0, self.input_size, LANES):
            store(self.inputs, row.position * self.input_size + part, broadcast(0.0))
        for entry in range(row.entries):
            place = self.place_of(row, entry)
            for part in range(0, self.embedding.size, LANES):
                pooled = load(self.inputs, place + part) + term(
                    self.embedding, scratch, entry, part
                )
                store(self.inputs, place + part, pooled)

    def backward(self, row: Row, weight: float, scratch: Scratch) -> None:
        if self.with_linear:
            self.linear.backward(row, weight, scratch)
        grad, size = f32(weight * scratch.grads[0]), self.embedding.size
        for entry in range(row.entries):
            place = self.place_of(row, entry)
            start = scratch.starts[u64(entry)] = (1 + entry) * size
            squares = broadcast(0.0)
            for part in range(0, size, LANES):
                direction = load(self.input_gradients, place + part)
                if self.with_pairs:
                    direction += grad * partners(self.embedding, scratch, entry, part)
                store(scratch.directions, start + part, direction)
                squares += direction * direction
            scratch.norms[u64(entry)] = reduce_sum(squares)
        self.embedding.update(row, scratch)

    def place_of(self, row: Row, entry: int) -> int:
        field = i64(row.fields[u64(entry)]) if self.input_size > self.embedding.size else 0
        return row.position * self.input_size + field * self.embedding.size
