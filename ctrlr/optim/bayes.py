"""Bayesian logistic regression, with a mean and a variance for each weight."""

from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from ctrlr.config.train import TrainOptions
from ctrlr.errors import UsageError
from ctrlr.losses.base import LossSpec
from ctrlr.optim.base import MergedRound, OptimizerSpec, Rates
from ctrlr.optim.search import Grid
from ctrlr.optim.state import SQUARES, OptimizerState, Step, per_scale, rescaled
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import compiled
from ctrlr.runtime.lanes import Lanes, where


@compiled
class Bayes(NamedTuple):
    """A Gaussian for each weight, by assumed-density filtering.

    w ← w − v·x·grad and 1/v ← 1/v + x²·curvature, from a prior of mean 0.
    """

    prior_precision: float

    def apply_lazy_decay(self, state: OptimizerState, step: Step) -> OptimizerState:
        return state

    def observe(self, state: OptimizerState, x: Lanes) -> OptimizerState:
        return rescaled(state, x)[1]

    def precision(self, state: OptimizerState, step: Step) -> Lanes:
        # The bias gets a wide prior: it has far to go when clicks are rare.
        return state.squares + where(step.penalised > 0.0, self.prior_precision, 0.25)

    def variance(self, state: OptimizerState, x: Lanes, step: Step) -> Lanes:
        scaled = where(state.scale > 0.0, x * per_scale(state), 0.0)
        return scaled * scaled / self.precision(state, step)

    def apply_gradient(
        self, state: OptimizerState, x: Lanes, grad: float, curvature: float, step: Step
    ) -> OptimizerState:
        unit = per_scale(state)
        scaled = x * unit
        weight = state.weight - grad * scaled / self.precision(state, step) * unit
        return OptimizerState(
            weight, state.squares + curvature * scaled * scaled, state.last_step, state.scale
        )


class BayesSpec(OptimizerSpec):
    options = frozenset({"prior_variance", "forget", "patience"})
    defaults = MappingProxyType({"prior_variance": 0.04})
    single_pass = True
    has_variance = True
    merges_as_sum = True

    def takes_loss(self, loss: LossSpec) -> bool:
        return loss.log_odds

    def check(self, options: TrainOptions) -> None:
        if (options.epochs or 1) > 1:
            raise UsageError("bayes makes one pass: a second would count each row twice.")

    def build(self, options: TrainOptions, rates: Rates, flushed_steps: int) -> Bayes:
        return Bayes(1 / (options.prior_variance or 1.0))

    def grid(self, options: TrainOptions) -> Grid:
        return {"prior_variance": (0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.5, 2.0)}

    def on_resume(self, options: TrainOptions, table: Array) -> None:
        if options.forget:
            table[:, SQUARES] *= 1 - options.forget

    def merged_last_step(self, cells: Array, before: Array, merged: MergedRound) -> Array:
        return np.zeros(len(cells))


SPEC = BayesSpec()
