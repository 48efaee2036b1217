"""The optimum of a smooth loss with an L2 penalty, by scipy's L-BFGS."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from ctrlr.config.train import TrainOptions
from ctrlr.data.feature_map import BIAS
from ctrlr.runtime.arrays import Array
from ctrlr.training.objective import Objective, Survey
from ctrlr.training.preconditioner import Preconditioner, penalise

_MEMORY = 6  # past steps; more save few passes, and each costs scipy time and two vectors
_STRETCH = 5  # steps over which the gain is judged, since a single one may gain little by chance


class Goal(NamedTuple):
    penalty: float  # λ times the rows
    tolerance: float
    most_passes: int


class Solution(NamedTuple):
    weights: Array
    passes: int
    converged: bool


def minimise(
    objective: Objective,
    options: TrainOptions,
    goal: Goal,
    start: Array | None = None,
    on_pass: Callable[[int], None] = lambda passes: None,
) -> Solution:
    """It has converged when a stretch of steps gains less than `tolerance` of the objective."""
    survey = objective.survey()
    origin = np.zeros((len(survey.moments), len(survey.targets)))
    biases, curvature = _constant_model(survey, options)
    origin[BIAS] = biases
    if start is not None:
        origin[:] = start
    preconditioner = Preconditioner(survey, curvature, goal.penalty, options.bias)
    del survey
    values: list[float] = []  # at the start, and after each step
    passes, settled = 0, False

    def evaluate(point: Array) -> tuple[float, Array]:
        nonlocal passes
        weights = preconditioner.weights_at(point)
        weights += origin
        value, gradient = objective.evaluate(weights)
        value += penalise(weights, goal.penalty, gradient)
        passes += 1
        on_pass(passes)
        if not values:
            values.append(value)
        return value, preconditioner.gradient_by_point(gradient)

    def after_step(intermediate_result: "_Step") -> None:  # scipy goes by the argument's name
        nonlocal settled
        values.append(intermediate_result.fun)
        # An objective that can reach 0 never stops gaining in proportion to itself.
        small = goal.tolerance * max(values[-1], 1e-6 * values[0])
        settled = len(values) > _STRETCH and values[-1 - _STRETCH] - values[-1] <= small
        if settled or passes >= goal.most_passes:
            raise StopIteration

    limits = {"maxiter": goal.most_passes + 1, "maxfun": 2 * goal.most_passes + 100}
    result = minimize(
        evaluate,
        np.zeros(origin.size),
        method="L-BFGS-B",
        jac=True,
        callback=after_step,
        options={"maxcor": _MEMORY, "ftol": 0, "gtol": 0, "maxls": 50, **limits},
    )
    if not settled and passes < goal.most_passes:
        # No step helped. At the optimum that is so because the gradient is lost in rounding.
        settled = bool(result.jac @ result.jac <= 1e-9 * values[0] + 1e-20)
    return Solution(origin + preconditioner.weights_at(result.x), passes, settled)


class _Step(NamedTuple):
    fun: float


def _constant_model(survey: Survey, options: TrainOptions) -> tuple[Array, float]:
    """The best biases for a model with no weights, and the loss's curvature there."""
    means = survey.targets / survey.moments[BIAS, 0]
    if options.loss == "squared":
        return means * options.bias, 1.0
    shares = means.clip(1e-6, 1 - 1e-6)
    if options.loss == "softmax":
        biases = np.log(shares) - np.log(shares).mean()
    else:
        biases = np.log(shares) - math.log1p(-shares[0])
    return biases * options.bias, max(float((shares * (1 - shares)).mean()), 1e-3)
