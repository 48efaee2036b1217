"""An online Newton step for clicks, which tunes its own two hyperparameters as it learns."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ctrlr.config.train import TrainOptions
from ctrlr.data.feature_map import BIAS
from ctrlr.data.windows import Rows
from ctrlr.losses.base import LossSpec, loss_of
from ctrlr.optim import adagrad
from ctrlr.optim.base import Candidate, DescentSpec, Grid, Position, Rates, rounded
from ctrlr.optim.state import (
    LAST_STEP,
    SCALE,
    SQUARES,
    WEIGHT,
    BatchSums,
    DescentOptimizer,
    OptimizerState,
    RowGradient,
    RowSums,
    Step,
    per_scale,
    rescaled,
)
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import compiled, f32, f64, kernel, subroutine, u64
from ctrlr.runtime.lanes import Lanes, maximum, sqrt, where

TRACE = LAST_STEP
_BIAS_PRECISION = 0.25
# In the order of the evidence, with their ranges. Near 0 a value's effect could not be measured.
_ADAPTED = {"prior_variance": (1e-12, 1e4), "lr": (0.004, 2.0)}
_CERTAIN = 1600.0  # evidence that places a value within 2.5%, and is then forgotten


@compiled
class Newton(NamedTuple):
    """w ← w − η·g, with η = (1 + lr·√C) / (1/prior + C), where C sums the loss's curvature.

    So steps are paced by clicks, not rows. A rare feature moves as under a Gaussian prior, and a
    frequent one as under AdaGrad, which lets it follow drift. g is the gradient after the step,
    so a row of any weight never overshoots (Karampatziakis and Langford 2011).

    Each weight's trace is its derivative by the log of its past step sizes (Sutton 1992). Rows
    are scored before they are learned, so `evidence` sums how a held-out loss depends on the
    prior and on lr: for each, the gradient, the curvature and the gradient's variance.
    """

    prior_precision: float
    rate: float
    share: float  # of a row's weight: 1/k in epoch k, as a row tells less each time it is seen
    evidence: Array
    repeats: float  # of each row, on a cluster

    def apply_lazy_decay(self, state: OptimizerState, step: Step) -> OptimizerState:
        return state

    def observe(self, state: OptimizerState, x: Lanes) -> OptimizerState:
        ratio, after = rescaled(state, x)
        return OptimizerState(after.weight, after.squares, state.last_step * ratio, after.scale)

    def row_terms(self, state: OptimizerState, x: Lanes, step: Step) -> RowSums:
        prior = where(step.penalised > 0.0, self.prior_precision, _BIAS_PRECISION)
        drift, variance = self.rate * sqrt(state.squares), 1.0 / (prior + state.squares)
        scaled, traced = x * per_scale(state), x * state.last_step
        return RowSums(
            (1.0 + drift) * variance * scaled * scaled,
            traced * prior * variance,
            traced * drift / (1.0 + drift),
        )

    def row_gradient(
        self, margin: float, grad: float, weight: float, variance: float, sums: RowSums
    ) -> RowGradient:
        after, curvature = self.damped(margin, grad, weight, sums)
        self.weigh(after, curvature, sums.by_prior, sums.by_lr)
        return RowGradient(
            f32(after), f32(curvature), f32(curvature * (sums.by_prior + sums.by_lr))
        )

    def damped(
        self, margin: float, grad: float, weight: float, sums: RowSums
    ) -> tuple[float, float]:
        """The loss's gradient and curvature after the row's own step."""
        count, reach = weight * self.share * self.repeats, f64(sums.reach)
        chance = 1 / (1 + math.exp(-margin))
        curvature = count * chance * (1 - chance)
        damping = 1 / (1 + curvature * reach)
        after, curvature = count * grad * damping, curvature * damping
        if abs(after) * reach > 1:  # too far for a quadratic to hold
            after, curvature = _implicit_step(margin, chance - grad, count, reach)
        return after, curvature

    def weigh(self, after: float, curvature: float, by_prior: float, by_lr: float) -> None:
        if self.share == 1:
            once = 1 / self.repeats
            for first, slope in ((0, by_prior), (3, by_lr)):
                self.evidence[first] += after * once * slope
                self.evidence[first + 1] += curvature * once * slope * slope
                self.evidence[first + 2] += (after * once * slope) ** 2

    def apply_gradient(
        self, state: OptimizerState, x: Lanes, row: RowGradient, step: Step
    ) -> OptimizerState:
        prior = where(step.penalised > 0.0, self.prior_precision, _BIAS_PRECISION)
        unit = per_scale(state)
        scaled = x * unit
        moved = (1.0 + self.rate * sqrt(state.squares)) / (prior + state.squares) * scaled
        # A row says less of one weight, the more doubt there is about its others.
        gained = row.curvature * scaled / maximum(1.0 - row.curvature * moved * scaled, 1e-4)
        return OptimizerState(
            state.weight - row.grad * (moved * unit),
            state.squares + gained * scaled,
            state.last_step - (row.grad + row.trace_grad) * (moved * unit),
            state.scale,
        )

    def apply_sums(self, state: OptimizerState, sums: BatchSums, step: Step) -> OptimizerState:
        """One step for a batch's rows. For a feature in one row it is `apply_gradient`.

        The n features of a row may all answer the same error at once. So none takes more than
        1 / 2n of the way, and what it leaves undone is not counted as known.
        """
        prior = where(step.penalised > 0.0, self.prior_precision, _BIAS_PRECISION)
        unit = per_scale(state)
        rate = (1.0 + self.rate * sqrt(state.squares)) / (prior + state.squares)
        curvature, each = sums.curvature * unit * unit, 1.0 / sums.count
        others = rate * (1.0 - each)
        own = 1.0 + others * curvature
        damping = 1.0 / maximum(own, others * (sums.crowded * unit * unit))
        moved = rate * damping * unit
        gained = curvature * own * damping / maximum(1.0 - rate * curvature * each, 1e-4)
        return OptimizerState(
            state.weight - sums.grad * unit * moved,
            state.squares + gained,
            state.last_step - sums.traced * unit * moved,
            state.scale,
        )


@subroutine
def _implicit_step(margin: float, label: float, count: float, reach: float) -> tuple[float, float]:
    """Solves shift = −reach · gradient(margin + shift). Returns the derivatives there."""
    shift, curvature, longest, last = 0.0, 0.0, 2.0, 0.0
    for _ in range(60):
        chance = 1 / (1 + math.exp(-margin - shift))
        curvature = count * chance * (1 - chance)
        step = -(shift + reach * count * (chance - label)) / (1 + reach * curvature)
        if step * last < 0:
            longest /= 2  # or it could swing to and fro for ever
        last = min(max(step, -longest), longest)
        shift += last
        if abs(step) < 1e-3:
            break
    return -shift / reach, curvature / (1 + curvature * reach)


class NewtonSpec(DescentSpec):
    options = frozenset({"lr", "prior_variance", "patience"})
    self_tuning = sums_batches = merges_as_sum = repeats_rows = True
    counts_steps = False

    def takes_loss(self, loss: LossSpec) -> bool:
        return loss.log_odds

    def build(self, options: TrainOptions, rates: Rates, position: Position) -> Newton:
        prior = options.prior_variance or 1.0
        return Newton(1 / prior, rates.lr, 1 / position.epoch, position.evidence, position.repeats)

    def descent(
        self, lr: float, l2: float, lazy: bool, bias_boost: float = 0.0
    ) -> DescentOptimizer:
        """Vectors learn by AdaGrad."""
        return adagrad.SPEC.descent(lr, l2, lazy, bias_boost)

    def first_guess(self, rows: Rows) -> Candidate:
        """The margins of click logs vary about alike, however many columns they have."""
        return {"prior_variance": rounded(1.5 / max(len(rows.slots) / len(rows.labels), 1))}

    def initial_lr(self, options: TrainOptions, rows: Rows) -> float:
        return 0.03

    def grid(self, options: TrainOptions) -> Grid:
        return {"prior_variance": (0.01, 0.04, 0.16, 0.64), "lr": (0.01, 0.1)}

    def start(self, options: TrainOptions, table: Array, rows: Rows) -> None:
        """The bias starts at the base rate, or else the first rows' features would take that up."""
        if options.bias:
            clicks = float((rows.labels * rows.weights).sum())
            weight = float(rows.weights.sum(dtype=np.float64))
            table[BIAS, WEIGHT] = loss_of(options).initial_margin(clicks, weight)
            table[BIAS, SCALE] = 1

    def adapt(
        self, options: TrainOptions, names: Collection[str], table: Array, evidence: Array
    ) -> Candidate:
        """A Newton step on each hyperparameter whose gradient is beyond chance."""
        changed = {}
        for name, sums in zip(_ADAPTED, evidence.reshape(2, 3), strict=True):
            least, most = _ADAPTED[name]
            gradient, curvature, noise = sums.tolist()
            factor = min(max(1 - gradient / (curvature + 1e-30), 0.5), 3.0)
            if gradient**2 > 4 * noise and abs(factor - 1) > 0.1 and name in names:
                changed[name] = rounded(min(max(getattr(options, name) * factor, least), most))
            if name in changed or curvature > _CERTAIN or name not in names:
                sums[:] = 0
        changed = {name: new for name, new in changed.items() if new != getattr(options, name)}
        if changed:  # move the weights to about where the new values would have led from the start
            old, new = options, options.replace(**changed)
            assert old.lr and new.lr and old.prior_variance and new.prior_variance
            by_prior = math.log(new.prior_variance / old.prior_variance)
            by_lr = math.log(new.lr / old.lr)
            _follow_traces(table, *map(f32, (old.lr, old.prior_variance, by_lr, by_prior)))
        return changed

    def first_squares(self, options: TrainOptions) -> float:
        return 1 / (options.prior_variance or 1.0)


@kernel
def _follow_traces(table: Array, lr: float, prior: float, by_lr: float, by_prior: float) -> None:
    one = f32(1)
    for slot in range(BIAS, len(table)):
        cell = table[u64(slot)]
        drift, doubt = lr * np.sqrt(cell[SQUARES]), one + prior * cell[SQUARES]
        change = (by_prior * (one + drift) + by_lr * drift * doubt) / (doubt * (one + drift))
        cell[WEIGHT] += cell[TRACE] * change


SPEC = NewtonSpec()
