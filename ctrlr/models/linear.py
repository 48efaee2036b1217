"""The linear model: margin = bias + Σ w·x, for each output."""

from typing import Any, NamedTuple, cast

from ctrlr.config.train import TrainOptions
from ctrlr.data.feature_map import BIAS
from ctrlr.errors import UsageError
from ctrlr.models.base import ModelSpec, OnnxParts
from ctrlr.models.batches import BatchSteps
from ctrlr.models.frozen import FrozenParameters
from ctrlr.models.parameters import Parameters
from ctrlr.models.row import Row, Scratch, get_state, put_state, step_of
from ctrlr.models.steps import Steps
from ctrlr.optim.base import optimizer_of
from ctrlr.optim.state import CELL, OptimizerState, RowSums, confidence
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import compiled, f32, f64, i64, u64
from ctrlr.runtime.lanes import LANES, Lanes, broadcast, gather, load, maximum, reduce_sum, scatter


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
    if isinstance(parameters, FrozenParameters):
        options, width = parameters.options, parameters.table.shape[1]
        has_variance = optimizer_of(options).has_variance
        # In compiled code it stands in wherever nothing is learned.
        return cast(
            Linear, FrozenLinear(parameters.storage, width, int(options.bias), has_variance)
        )
    bias = float(parameters.options.bias)
    return Linear(parameters.storage, parameters.layout.width, bias, parameters.optimizer())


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

    def steps(self, parameters: Parameters, threads: int, hogwild: bool) -> Steps:
        if self.in_batches(parameters.options):
            return BatchSteps(parameters, bind_linear, threads)
        return super().steps(parameters, threads, hogwild)

    def onnx(self, parts: OnnxParts) -> str:
        return parts.linear()


SPEC = LinearSpec()
