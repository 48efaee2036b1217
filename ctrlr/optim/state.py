"""The state of an online optimizer, four numbers for each weight, and its compiled interface.

Every method works on eight weights at once. All state starts at zero.

The adaptive optimizers learn on x / scale, where a feature's scale follows its largest value so far
(Ross, Mineiro and Langford 2013). So one rate suits features of any size. Weights and penalties
are still those of the plain x.
"""

from typing import NamedTuple, Protocol

from ctrlr.runtime.jit import inline
from ctrlr.runtime.lanes import (
    Lanes,
    anywhere,
    broadcast,
    magnitude,
    maximum,
    minimum,
    where,
)

CELL = 4  # floats of state for each weight
WEIGHT, SQUARES, LAST_STEP, SCALE = range(CELL)
_SMALLEST_SCALE = 1e-15


class OptimizerState(NamedTuple):
    weight: Lanes
    squares: Lanes  # summed squared gradients, or the precision gained
    last_step: Lanes  # up to which decay is applied. FTRL keeps its z here.
    scale: Lanes  # 0 until the feature is first learned from


class Step(NamedTuple):
    now: Lanes  # steps since decay was last flushed
    penalised: Lanes  # 1, or 0 for the bias


class Optimizer(Protocol):
    """A `@compiled` NamedTuple."""

    def apply_lazy_decay(self, state: OptimizerState, step: Step) -> OptimizerState:
        """The state with its present weights. The rest is as it was."""

    def observe(self, state: OptimizerState, x: Lanes) -> OptimizerState:
        """Take in the size of the values that are about to be learned from."""

    def variance(self, state: OptimizerState, x: Lanes, step: Step) -> Lanes:
        """The variance of each term w·x, if the optimizer keeps one."""

    def apply_gradient(
        self, state: OptimizerState, x: Lanes, grad: float, curvature: float, step: Step
    ) -> OptimizerState:
        """One step on weights that are up to date, given the loss's derivatives by the margin."""


class DescentOptimizer(Optimizer, Protocol):
    """One of the form w ← keep·w − rate·g, which can therefore update whole vectors too."""

    def descend(
        self, state: OptimizerState, squared: Lanes, step: Step
    ) -> tuple[Lanes, Lanes, OptimizerState]:
        """`keep`, `rate` and the new state, for the square of a gradient by w·scale."""


@inline
def per_scale(state: OptimizerState) -> Lanes:
    return 1.0 / maximum(state.scale, _SMALLEST_SCALE)


@inline
def rescaled(state: OptimizerState, x: Lanes) -> tuple[Lanes, OptimizerState]:
    """When a scale grows the weight shrinks alike, so that a first huge value does no harm."""
    size = magnitude(x)
    # A one-hot feature counts 2 now and then, by a hash collision. That is no new scale.
    scale = maximum(state.scale, maximum(minimum(size, 1.0), 0.5 * size))
    if not anywhere(where(state.scale > 0.0, scale, 0.0) > state.scale):
        return broadcast(1.0), OptimizerState(state.weight, state.squares, state.last_step, scale)
    ratio = maximum(state.scale, _SMALLEST_SCALE) / maximum(scale, _SMALLEST_SCALE)
    return ratio, OptimizerState(
        state.weight * ratio, state.squares * ratio * ratio, state.last_step, scale
    )


@inline
def descent_step(
    optimizer: DescentOptimizer, state: OptimizerState, x: Lanes, grad: float, step: Step
) -> OptimizerState:
    unit = per_scale(state)
    gradient = grad * (x * unit)
    keep, rate, after = optimizer.descend(state, gradient * gradient, step)
    weight = keep * state.weight - rate * (unit * gradient)
    return OptimizerState(weight, after.squares, after.last_step, after.scale)
