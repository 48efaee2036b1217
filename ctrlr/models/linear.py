"""The linear model: margin = bias + Σ w·x, for each output."""

import math
from typing import NamedTuple

from ctrlr.config.train import TrainOptions
from ctrlr.errors import UsageError
from ctrlr.models.base import ModelSpec, OnnxParts
from ctrlr.models.batches import BatchSteps
from ctrlr.models.parameters import Parameters
from ctrlr.models.row import Row, Scratch, get_state, put_state, step_of
from ctrlr.models.steps import Steps
from ctrlr.optim.state import CELL, Optimizer, OptimizerState
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import compiled, f32, f64, inline
from ctrlr.runtime.lanes import LANES, Lanes, broadcast, gather, load, maximum, reduce_sum, scatter


@compiled
class Linear(NamedTuple):
    """A slot's row of the table begins with an optimizer state for each output."""

    table: Array
    width: int
    bias: float  # 1, or 0 for a model without one
    optimizer: Optimizer

    def x_at(self, scratch: Scratch, first: int, penalised: Lanes) -> Lanes:
        return load(scratch.x, first) * maximum(penalised, self.bias)

    def forward(self, row: Row, scratch: Scratch) -> None:
        kept = 0
        for output in range(len(scratch.margins)):
            terms = variance = broadcast(0.0)
            for first in range(0, row.entries + 1, LANES):
                step = step_of(row, first)
                x = self.x_at(scratch, first, step.penalised)
                stored = gather(self.table, self.width, CELL * output, scratch.slots, first)
                state = self.optimizer.apply_lazy_decay(OptimizerState(*stored), step)
                if row.learning:
                    state = self.optimizer.observe(state, x)
                    put_state(scratch.state, kept, state)
                    kept += LANES
                terms += state.weight * x
                variance += self.optimizer.variance(state, x, step)
            scratch.margin_variance[0] = reduce_sum(variance)
            scratch.margins[output] = reduce_sum(terms) * _confidence(scratch.margin_variance[0])

    def backward(self, row: Row, weight: float, scratch: Scratch) -> None:
        kept = 0
        for output in range(len(scratch.margins)):
            grad, curvature = _derivatives(
                scratch.grads[output], weight, scratch.margin_variance[0]
            )
            for first in range(0, row.entries + 1, LANES):
                step = step_of(row, first)
                x = self.x_at(scratch, first, step.penalised)
                state = get_state(scratch.state, kept)
                state = self.optimizer.apply_gradient(state, x, grad, curvature, step)
                scatter(self.table, self.width, CELL * output, scratch.slots, first, state)
                kept += LANES


@inline
def _confidence(variance: float) -> float:
    """Averaged over an uncertain margin, the sigmoid is flatter by this much (MacKay 1992)."""
    return 1.0 if variance == 0 else 1 / math.sqrt(1 + math.pi / 8 * variance)


@inline
def _derivatives(grad: float, weight: float, variance: float) -> tuple[float, float]:
    """The weighted loss's gradient by w·x and, for an optimizer with variances, its curvature."""
    if variance == 0:
        return f32(weight * grad), f32(0)
    confidence = _confidence(variance)
    curvature = abs(grad) * (1 - abs(grad)) * confidence * confidence
    # A row of weight n is n rows, and each would have shortened the next one's step.
    damping = 1 + max(f64(weight) - 1, 0.0) * max(curvature, 0.05 * abs(grad)) * variance
    return f32(weight * grad * confidence / damping), f32(weight * curvature)


def bind_linear(parameters: Parameters) -> Linear:
    bias = float(parameters.options.bias)
    return Linear(parameters.storage, parameters.layout.width, bias, parameters.optimizer())


class LinearSpec(ModelSpec):
    options = frozenset({"tolerance", "epochs", "bias"})
    multiclass = additive = distributed = True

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
