"""The linear model: margin = bias + Σ w·x, for each output.

SGD steps by the batch's mean gradient. AdaGrad does not depend on the gradient's scale, so it
takes the sum, and each of the batch's rows is a tick of its clock for the decay.
"""

import sys
from typing import Any, NamedTuple, cast

import numpy as np

from ctrlr.config.train import TrainOptions
from ctrlr.data.feature_map import BIAS, UNSEEN
from ctrlr.data.windows import Rows
from ctrlr.errors import UsageError
from ctrlr.losses.base import loss_of
from ctrlr.models.base import ModelSpec, OnnxParts, Steps
from ctrlr.models.loop import Row, Scratch, get_state, learn_rows, put_state, step_of
from ctrlr.models.parameters import FrozenParameters, Parameters
from ctrlr.models.sharded import Shard
from ctrlr.optim.base import descent_of, optimizer_of
from ctrlr.optim.state import (
    CELL,
    BatchSums,
    OptimizerState,
    RowGradient,
    RowSums,
    Step,
    confidence,
)
from ctrlr.runtime.arrays import Array, zeros
from ctrlr.runtime.intrinsics import prefetch
from ctrlr.runtime.jit import compiled, f32, f64, i64, inline, kernel, subroutine, u64
from ctrlr.runtime.lanes import LANES, Lanes, broadcast, gather, load, maximum, reduce_sum, scatter
from ctrlr.runtime.threads import ordered_map

_PIECE = 4096  # rows that a thread sums by itself; a batch of two or more is shared out
_TOUCHED, _ROWS, _CLOCK = range(3)


@compiled
class Linear(NamedTuple):
    """A slot's row of the table begins with an optimizer state for each output."""

    table: Array
    width: int
    bias: float  # 1, or 0 for a model without one
    optimizer: Any  # an Optimizer, which in compiled code has the methods of SecondOrder too

    def x_at(self, scratch: Scratch, first: int, penalised: Lanes) -> Lanes:
        return load(scratch.x, first) * maximum(penalised, self.bias)

    def forward(self, row: Row, scratch: Scratch) -> None:
        kept = 0
        for output in range(len(scratch.margins)):
            terms = variance = reach = by_prior = by_lr = broadcast(0.0)
            for first in range(0, row.entries + 1, LANES):
                step = step_of(row, first)
                x = self.x_at(scratch, first, step.penalised)
                stored = gather(self.table, self.width, CELL * output, scratch.slots, first)
                state = self.optimizer.apply_lazy_decay(OptimizerState(*stored), step)
                if row.learning:
                    state = self.optimizer.observe(state, x)
                    put_state(scratch.state, kept, state)
                    kept += LANES
                    own = self.optimizer.row_terms(state, x, step)
                    reach, by_prior, by_lr = reach + own[0], by_prior + own[1], by_lr + own[2]
                terms += state.weight * x
                variance += self.optimizer.variance(state, x, step)
            for place, lanes in enumerate((reach, by_prior, by_lr)):
                scratch.row_sums[place] = reduce_sum(lanes)
            scratch.margin_variance[0] = reduce_sum(variance)
            scratch.margins[output] = reduce_sum(terms) * confidence(scratch.margin_variance[0])

    def backward(self, row: Row, weight: float, scratch: Scratch) -> None:
        kept, sums = 0, RowSums(scratch.row_sums[0], scratch.row_sums[1], scratch.row_sums[2])
        for output in range(len(scratch.margins)):
            margin, variance = scratch.margins[output], scratch.margin_variance[0]
            gradient = self.optimizer.row_gradient(
                margin, scratch.grads[output], weight, variance, sums
            )
            for first in range(0, row.entries + 1, LANES):
                step = step_of(row, first)
                x = self.x_at(scratch, first, step.penalised)
                state = get_state(scratch.state, kept)
                state = self.optimizer.apply_gradient(state, x, gradient, step)
                scatter(self.table, self.width, CELL * output, scratch.slots, first, state)
                kept += LANES

    def stage_features(
        self, shard: Shard, first: int, width: int, sizes: Lanes, step: Step
    ) -> None:
        stored = OptimizerState(*gather(self.table, self.width, 0, shard.slots, first))
        state = self.optimizer.observe(stored, sizes)
        put_state(shard.states, 2 * first, state)
        reach, by_prior, by_lr = self.optimizer.row_terms(state, broadcast(1.0), step)
        scatter(shard.terms, width, 0, shard.numbers, first, (state.weight, reach, by_prior, by_lr))

    def step_features(
        self, shard: Shard, first: int, width: int, sums: BatchSums, step: Step
    ) -> None:
        state = self.optimizer.apply_sums(get_state(shard.states, 2 * first), sums, step)
        scatter(self.table, self.width, 0, shard.slots, first, state)


@compiled
class FrozenLinear(NamedTuple):
    """`Linear` on the table of `FrozenParameters`. It leaves each output's w·x in `grads`."""

    table: Array
    width: int
    bias: int  # 1, or 0 for a model without one
    has_variance: bool

    def forward(self, row: Row, scratch: Scratch) -> None:
        outputs, entries, variance = len(scratch.margins), row.entries + self.bias, 0.0
        for entry in range(entries if self.has_variance else 0):
            variance += f64(scratch.x[entry]) ** 2 * self.cell_at(scratch.slots[entry], outputs)
        scratch.margin_variance[0] = variance
        for output in range(outputs):
            summed = 0.0
            for entry in range(entries):
                summed += scratch.x[entry] * self.cell_at(scratch.slots[entry], output)
            scratch.grads[output] = summed
            scratch.margins[output] = summed * confidence(variance)

    def add_context(self, context: Scratch, row: Row, scratch: Scratch) -> None:
        """Each of the two has counted the bias."""
        outputs = len(scratch.margins)
        shared, own = context.margin_variance[0], scratch.margin_variance[0]
        variance = shared + own - self.bias * self.cell_at(BIAS, outputs) if own else shared
        for output in range(outputs):
            first, second = context.grads[output], scratch.grads[output]
            apart = first * confidence(shared) + second * confidence(own)
            whole = first + second - self.bias * self.cell_at(BIAS, output)
            correction = whole * confidence(variance) - apart
            scratch.margins[output] += context.margins[output] + correction

    def cell_at(self, slot: int, column: int) -> float:
        return f32(self.table[u64(i64(slot) * self.width + column)])


def bind_linear(parameters: Parameters) -> Linear:
    options, storage = parameters.options, parameters.storage
    if isinstance(parameters, FrozenParameters):
        variance, width = optimizer_of(options).has_variance, parameters.table.shape[1]
        # In compiled code it stands in wherever nothing is learned.
        return cast(Linear, FrozenLinear(storage, width, int(options.bias), variance))
    return Linear(storage, parameters.layout.width, float(options.bias), parameters.optimizer())


class _Gradient(NamedTuple):
    """The gradient of the rows since the last step."""

    by_slot: Array  # [slots, 1 + outputs]: the feature's largest |x|, then its gradients
    touched: Array  # the slots whose row of `by_slot` is not zero
    counts: Array  # by _TOUCHED, _ROWS and _CLOCK
    lanes: Array  # scratch space for a step


@compiled
class _Batched(NamedTuple):
    """A linear model that adds up its rows' gradients, and steps once it has `size` of them."""

    table: Array
    width: int
    linear: Linear
    sums: _Gradient
    size: int
    averaged: bool

    def forward(self, row: Row, scratch: Scratch) -> None:
        for entry in range(row.entries):
            prefetch(self.sums.by_slot, i64(scratch.slots[entry]) * self.sums.by_slot.shape[1])
        now = f32(self.sums.counts[_CLOCK])
        self.linear.forward(
            Row(row.entries, row.fields, row.upcoming, row.position, now, True), scratch
        )

    def backward(self, row: Row, weight: float, scratch: Scratch) -> None:
        sums = self.sums
        for entry in range(row.entries + i64(self.linear.bias)):
            slot, x = scratch.slots[entry], scratch.x[entry]
            _touch(sums, slot, abs(x))
            for output in range(len(scratch.grads)):
                sums.by_slot[slot, 1 + output] += weight * scratch.grads[output] * x
        sums.counts[_ROWS] += 1
        if sums.counts[_ROWS] == self.size:
            _step(self)


@inline
def _touch(sums: _Gradient, slot: int, size: float) -> None:
    largest = sums.by_slot[slot, 0]
    sums.touched[sums.counts[_TOUCHED]] = slot
    sums.counts[_TOUCHED] += largest == 0 and size > 0
    sums.by_slot[slot, 0] = max(largest, size)


@subroutine
def _step(model: _Batched) -> None:
    by_slot, touched, counts, lanes = model.sums
    whole = RowGradient(f32(1), f32(0), f32(0))  # the gradient stands in the place of x
    optimizer, share = model.linear.optimizer, 1 / counts[_ROWS] if model.averaged else 1.0
    for lane in range(LANES):
        touched[counts[_TOUCHED] + lane] = UNSEEN
    for first in range(0, counts[_TOUCHED], LANES):
        for lane in range(LANES):
            slot = touched[first + lane]
            lanes[lane], by_slot[slot, 0] = by_slot[slot, 0], 0
            lanes[LANES + lane] = slot > BIAS
        step = Step(broadcast(f32(counts[_CLOCK])), load(lanes, LANES))
        for output in range(by_slot.shape[1] - 1):
            for lane in range(LANES):
                slot = touched[first + lane]
                lanes[2 * LANES + lane] = share * by_slot[slot, 1 + output]
                by_slot[slot, 1 + output] = 0
            state = OptimizerState(*gather(model.table, model.width, CELL * output, touched, first))
            state = optimizer.observe(optimizer.apply_lazy_decay(state, step), load(lanes, 0))
            state = optimizer.apply_gradient(state, load(lanes, 2 * LANES), whole, step)
            scatter(model.table, model.width, CELL * output, touched, first, state)
    counts[_CLOCK] += 1 if model.averaged else counts[_ROWS]
    counts[_TOUCHED] = counts[_ROWS] = 0


@kernel
def _step_now(model: _Batched) -> None:
    _step(model)


@kernel
def _move(part: _Gradient, whole: _Gradient) -> None:
    for place in range(part.counts[_TOUCHED]):
        slot = part.touched[place]
        _touch(whole, slot, part.by_slot[slot, 0])
        part.by_slot[slot, 0] = 0
        for column in range(1, part.by_slot.shape[1]):
            whole.by_slot[slot, column] += part.by_slot[slot, column]
            part.by_slot[slot, column] = 0
    whole.counts[_ROWS] += part.counts[_ROWS]
    part.counts[_TOUCHED] = part.counts[_ROWS] = 0


def _new_gradient(slot_count: int, parameters: Parameters) -> _Gradient:
    columns = 1 + parameters.layout.outputs
    return _Gradient(
        zeros(slot_count * columns, np.float64).reshape(slot_count, columns),
        zeros(slot_count + LANES, np.uint32),
        zeros(3, np.int64),
        zeros(3 * LANES, np.float32),
    )


class BatchSteps(Steps):
    """A batch goes on from one window into the next. The last of an epoch may be short."""

    def __init__(self, parameters: Parameters, threads: int) -> None:
        super().__init__(parameters, threads)
        size = parameters.options.batch_size
        self._size = size if isinstance(size, int) else sys.maxsize
        self._classes = parameters.classes
        self._sums = _new_gradient(0, parameters)
        self._parts: list[_Gradient] = []

    def learn(self, rows: Rows, order: Array, summed: float) -> float:
        self._make_room()
        if self._size < 2 * _PIECE:
            summed = self._add(rows, order, self._sums, self._size, summed)
            self._parameters.clock = int(self._sums.counts[_CLOCK])
            return summed
        while len(order):
            missing = self._size - int(self._sums.counts[_ROWS])
            summed += self._add_on_threads(rows, order[:missing])
            if self._sums.counts[_ROWS] == self._size:
                self.finish_epoch()
            order = order[missing:]
        return summed

    def finish_epoch(self) -> None:
        if self._sums.counts[_ROWS]:
            _step_now(self._bound(self._sums, self._size))
            self._parameters.clock = int(self._sums.counts[_CLOCK])

    def _add_on_threads(self, rows: Rows, order: Array) -> float:
        """Pieces go by row number and are added in order, so the threads change no bit."""
        pieces = range(-(-len(order) // _PIECE))
        threads = min(self._threads, len(pieces))
        while len(self._parts) <= threads:  # one more is being moved while all threads work
            self._parts.append(_new_gradient(len(self._sums.by_slot), self._parameters))

        def add(piece: int) -> tuple[_Gradient, float]:
            part = self._parts[piece % len(self._parts)]
            return part, self._add(rows, order[piece * _PIECE :][:_PIECE], part, sys.maxsize, 0.0)

        summed = 0.0
        for part, loss in ordered_map(add, pieces, threads, ahead=threads):
            _move(part, self._sums)
            summed += loss
        return summed

    def _add(self, rows: Rows, order: Array, sums: _Gradient, size: int, summed: float) -> float:
        parameters = self._parameters
        loss, scratch = loss_of(parameters.options).function, parameters.scratch_for(rows)
        return learn_rows(self._bound(sums, size), loss, rows, order, 0, scratch, summed)

    def _bound(self, sums: _Gradient, size: int) -> _Batched:
        parameters = self._parameters
        linear, sums.counts[_CLOCK] = bind_linear(parameters), parameters.clock
        averaged = descent_of(parameters.options).averages_batches
        return _Batched(linear.table, linear.width, linear, sums, size, averaged)

    def _make_room(self) -> None:
        """Follow the model's new features and classes, in the middle of a batch too."""
        parameters, classes, old = self._parameters, self._parameters.classes, self._sums
        if parameters.slot_count <= len(old.by_slot) and classes == self._classes:
            return
        new = _new_gradient(4 * parameters.slot_count, parameters)
        slots = old.touched[: old.counts[_TOUCHED]]
        if len(slots):
            outputs = np.searchsorted(classes, self._classes) if classes else np.zeros(1, int)
            new.by_slot[np.ix_(slots, np.append(0, 1 + outputs))] = old.by_slot[slots]
        new.touched[: len(slots)], new.counts[:] = slots, old.counts
        self._sums, self._classes, self._parts = new, classes, []


class LinearSpec(ModelSpec):
    options = frozenset({"tolerance", "epochs", "bias"})
    multiclass = additive = ranks = distributed = True

    def check(self, options: TrainOptions) -> None:
        if self.in_batches(options) and options.l2_mode == "touched":
            raise UsageError("--l2-mode touched goes row by row: drop it, or --batch-size.")

    def bind(self, parameters: Parameters) -> Linear:
        return bind_linear(parameters)

    def in_batches(self, options: TrainOptions) -> bool:
        return options.batch_size not in (None, 1)

    def steps(self, parameters: Parameters, threads: int) -> Steps:
        if self.in_batches(parameters.options):
            return BatchSteps(parameters, threads)
        return super().steps(parameters, threads)

    def onnx(self, parts: OnnxParts) -> str:
        return parts.linear()


SPEC = LinearSpec()
