"""An optimizer's state and compiled form.

Every method works on eight weights at once. All state starts at zero.

The adaptive optimizers learn on x / scale, where a feature's scale follows its largest value so far
(Ross, Mineiro and Langford 2013). So one rate suits features of any size. Weights and penalties
are still those of the plain x.
"""

import math
from typing import NamedTuple, Protocol

from ctrlr.runtime.jit import default_methods, f32, inline
from ctrlr.runtime.lanes import Lanes, anywhere, broadcast, magnitude, maximum, minimum, where

CELL = 4  # floats of state for each weight
WEIGHT, SQUARES, LAST_STEP, SCALE = range(CELL)
_SMALLEST_SCALE = 1e-15


class OptimizerState(NamedTuple):
    weight: Lanes
    squares: Lanes  # summed squared gradients, or the precision gained
    last_step: Lanes  # up to which decay is applied. FTRL keeps its z here, Newton its trace.
    scale: Lanes  # 0 until the feature is first learned from


class Step(NamedTuple):
    now: Lanes  # steps since decay was last flushed
    penalised: Lanes  # 1, or 0 for the bias


class RowSums(NamedTuple):
    """What an optimizer wants summed over a row before it steps: lanes, and then numbers."""

    reach: Lanes  # how far a unit of gradient moves the margin
    by_prior: Lanes  # the margin's derivatives by the log of two hyperparameters
    by_lr: Lanes


class RowGradient(NamedTuple):
    """The weighted loss's derivatives by the margin."""

    grad: float
    curvature: float
    trace_grad: float  # the derivative of `grad` by the log of all past step sizes


class BatchSums(NamedTuple):
    """For each feature, over the rows of a batch that have it. g and h are a `RowGradient`'s."""

    grad: Lanes  # Σ g·x
    curvature: Lanes  # Σ h·x²
    traced: Lanes  # Σ (g + trace_grad)·x
    crowded: Lanes  # Σ (h + g²)·x² times the row's length, with g² as for a weight of 1
    count: Lanes
    plain: Lanes  # Σ x² times the gradient that no step has damped
    paired: Lanes  # as `crowded`, for a vector: with that gradient squared times |Σ x·v|² for h
    lengths: Lanes  # of the rows


class Optimizer(Protocol):
    """A `@compiled` NamedTuple."""

    def apply_lazy_decay(self, state: OptimizerState, step: Step) -> OptimizerState:
        """The state with its present weights. The rest is as it was."""

    def observe(self, state: OptimizerState, x: Lanes) -> OptimizerState:
        """Take in the size of the values that are about to be learned from."""

    def apply_gradient(
        self, state: OptimizerState, x: Lanes, row: RowGradient, step: Step
    ) -> OptimizerState:
        """One step on weights that are up to date."""


@default_methods
class SecondOrder:
    """What an optimizer may also define. These defaults are those of a first-order one."""

    def variance(self, state: OptimizerState, x: Lanes, step: Step) -> Lanes:
        """The variance of each term w·x."""
        return broadcast(0.0)

    def row_terms(self, state: OptimizerState, x: Lanes, step: Step) -> RowSums:
        return RowSums(broadcast(0.0), broadcast(0.0), broadcast(0.0))

    def row_gradient(
        self, margin: float, grad: float, weight: float, variance: float, sums: RowSums
    ) -> RowGradient:
        """From the gradient of the unweighted loss."""
        return RowGradient(f32(weight * grad), f32(0), f32(0))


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


@inline
def confidence(variance: float) -> float:
    """Averaged over an uncertain margin, the sigmoid is flatter by this much (MacKay 1992)."""
    return 1.0 if variance == 0 else 1 / math.sqrt(1 + math.pi / 8 * variance)
