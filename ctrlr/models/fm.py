"""The factorization machine (Rendle 2010): the linear margin + Σ_{i<j} (v_i·v_j)·x_i·x_j."""

from typing import NamedTuple

from ctrlr.models.base import EmbeddingSpec, OnnxParts
from ctrlr.models.embedding import Embedding
from ctrlr.models.linear import Linear, bind_linear
from ctrlr.models.loop import VECTOR_CELL, VECTOR_START, Row, Scratch, get_state, put_state
from ctrlr.models.parameters import Parameters
from ctrlr.models.sharded import Shard
from ctrlr.optim.state import CELL, BatchSums, OptimizerState, Step, per_scale
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import compiled, f32, i64, inline, u64
from ctrlr.runtime.lanes import (
    LANES,
    Lanes,
    broadcast,
    gather,
    load,
    maximum,
    minimum,
    reduce_sum,
    scatter,
    sqrt,
    store,
)


@compiled
class Fm(NamedTuple):
    table: Array
    width: int
    linear: Linear
    embedding: Embedding

    def forward(self, row: Row, scratch: Scratch) -> None:
        self.linear.forward(row, scratch)
        self.embedding.lookup(row, scratch)
        scratch.margins[0] += pair_sum(self.embedding, row, scratch)

    def add_context(self, context: Scratch, row: Row, scratch: Scratch) -> None:
        """`pair_sum` has left each one's Σ x·v, and the pairs between them are their product."""
        self.linear.add_context(context, row, scratch)  # type: ignore[attr-defined]
        pairs = broadcast(0.0)
        for part in range(0, self.embedding.size, LANES):
            pairs += load(context.directions, part) * load(scratch.directions, part)
        scratch.margins[0] += reduce_sum(pairs)

    def backward(self, row: Row, weight: float, scratch: Scratch) -> None:
        self.linear.backward(row, weight, scratch)
        grad = f32(weight * scratch.grads[0])
        size = self.embedding.size
        for entry in range(row.entries):
            start = scratch.starts[u64(entry)] = (1 + entry) * size
            squares = broadcast(0.0)
            for part in range(0, size, LANES):
                direction = grad * partners(self.embedding, scratch, entry, part)
                store(scratch.directions, start + part, direction)
                squares += direction * direction
            scratch.norms[u64(entry)] = reduce_sum(squares)
        self.embedding.update(row, scratch)

    def stage_features(
        self, shard: Shard, first: int, width: int, sizes: Lanes, step: Step
    ) -> None:
        """In a batch, the pairs are ½((Σ x·v)² − Σ (x·v)²)."""
        self.linear.stage_features(shard, first, width, sizes, step)
        stored = OptimizerState(*gather(self.table, self.width, VECTOR_CELL, shard.slots, first))
        state = self.embedding.for_learning(stored, sizes * step.penalised, step)
        put_state(shard.states, 2 * first + LANES, state)
        store(shard.lanes, 0, state.weight * step.penalised)
        for lane in range(LANES):
            start = i64(shard.slots[u64(first + lane)]) * self.width + VECTOR_START
            staged, squares = (first + lane) * width + LANES, broadcast(0.0)
            for part in range(0, self.embedding.size, LANES):
                vector = shard.lanes[lane] * load(self.table, start + part)
                store(shard.terms, staged + part, vector)
                squares += vector * vector
            shard.terms[u64(staged - CELL)] = f32(0.5) * reduce_sum(squares)

    def step_features(
        self, shard: Shard, first: int, width: int, sums: BatchSums, step: Step
    ) -> None:
        """The shard has each feature's Σ g·x·(Σ x·v), of which its own share must go."""
        self.linear.step_features(shard, first, width, sums, step)
        lanes, parts = shard.lanes, range(LANES, width, LANES)
        store(lanes, 0, sums.plain)
        for lane in range(LANES):
            at, squares = (first + lane) * width, broadcast(0.0)
            for part in parts:
                gradient = load(shard.sums, at + part) - lanes[lane] * load(shard.terms, at + part)
                store(shard.sums, at + part, gradient)
                squares += gradient * gradient
            lanes[LANES + lane] = reduce_sum(squares)
        state = get_state(shard.states, 2 * first + LANES)
        unit = per_scale(state) * step.penalised
        squared = load(lanes, LANES) * unit * unit
        keep, rate, after = self.embedding.optimizer.descend(state, squared, step)
        store(lanes, 0, keep)
        # The n vectors of a row may all move at once. So none takes more than 1 / n of the way,
        # and a frequent one moves by at most 1 / 2n, since pairs grow with the square of that.
        together = minimum((sums.count - 1.0) * (1 / 16), 1.0) * sums.lengths / sums.count
        length = 2.0 * rate * sqrt(squared) * together
        rate *= unit * unit
        gain = rate * sums.paired * (1.0 - 1.0 / sums.count)
        store(lanes, LANES, rate / maximum(maximum(gain, length), 1.0))
        # A rate past that limit follows each batch's noise, so it falls faster.
        slowed = after.squares * (1.0 + minimum(maximum(gain - 1.0, 0.0), 1.0) * (1 / 32))
        after = OptimizerState(step.penalised, slowed, after.last_step, after.scale)
        scatter(self.table, self.width, VECTOR_CELL, shard.slots, first, after)
        for lane in range(LANES):
            start, at = i64(shard.slots[u64(first + lane)]) * self.width, (first + lane) * width
            for part in parts:  # the table's rows and the shard's both have their vector at 8
                change = lanes[LANES + lane] * load(shard.sums, at + part)
                store(self.table, start + part, lanes[lane] * load(shard.terms, at + part) - change)


@inline
def term(embedding: Embedding, scratch: Scratch, entry: int, part: int) -> Lanes:
    """Eight numbers of an entry's x·v."""
    start = embedding.start_of(scratch, entry)
    return scratch.coefficients[u64(entry)] * load(embedding.table, start + part)


@inline
def pair_sum(embedding: Embedding, row: Row, scratch: Scratch) -> float:
    """The sum over pairs, in one pass: each entry meets the sum of those before it.

    Unlike ½((Σ x·v)² − Σ (x·v)²), this takes no difference of large numbers.
    """
    pairs = broadcast(0.0)
    for part in range(0, embedding.size, LANES):
        earlier = broadcast(0.0)
        for entry in range(row.entries):
            own = term(embedding, scratch, entry, part)
            pairs += own * earlier
            earlier += own
        store(scratch.directions, part, earlier)
    return float(reduce_sum(pairs))


@inline
def partners(embedding: Embedding, scratch: Scratch, entry: int, part: int) -> Lanes:
    """The derivative of `pair_sum` by an entry's x·v: the sum of all the others'."""
    return load(scratch.directions, part) - term(embedding, scratch, entry, part)


def onnx_terms(parts: OnnxParts, terms: str) -> list[str]:
    """The linear margin, and the pairs: each entry's x·v meets the sum of those before it."""
    graph = parts.graph
    pairs = graph.sum(graph("Mul", terms, graph("CumSum", terms, 1, exclusive=1)), 1, 2)
    return [parts.linear(), graph("Unsqueeze", pairs, [1])]


class FmSpec(EmbeddingSpec):
    additive = ranks = distributed = sharded = True

    def bind(self, parameters: Parameters) -> Fm:
        embedding = self.embedding(parameters)
        return Fm(embedding.table, embedding.width, bind_linear(parameters), embedding)

    def onnx(self, parts: OnnxParts) -> str:
        return parts.graph("Sum", *onnx_terms(parts, parts.embedded()))


SPEC = FmSpec()
