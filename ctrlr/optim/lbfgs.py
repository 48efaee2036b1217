"""The optimum of a smooth loss with an L2 penalty, by scipy's L-BFGS."""

import numpy as np
from scipy.optimize import OptimizeResult, minimize

from ctrlr.config.train import TrainOptions
from ctrlr.data.feature_map import BIAS
from ctrlr.losses.base import LossSpec, loss_of
from ctrlr.optim.objective import Objective
from ctrlr.optim.preconditioner import Preconditioner, penalise
from ctrlr.optim.solver import Goal, Solution, SolverSpec
from ctrlr.runtime.arrays import Array

_MEMORY = 6  # past steps; more save few passes, and each costs scipy time and two vectors
_STRETCH = 5  # steps over which the gain is judged, since a single one may gain little by chance


def minimise(objective: Objective, options: TrainOptions, goal: Goal) -> Solution:
    """It has converged when a stretch of steps gains less than `tolerance` of the objective."""
    survey = objective.survey()
    origin = np.zeros((len(survey.moments), len(survey.targets)))
    biases, curvature = loss_of(options).constant_model(survey.targets / survey.moments[BIAS, 0])
    origin[BIAS] = biases * options.bias
    if goal.start is not None:
        origin[:] = goal.start
    preconditioner = Preconditioner(survey, curvature, goal.penalty, options.bias)
    del survey
    values: list[float] = []  # at the start, and after each step
    passes, converged = 0, False

    def evaluate(point: Array) -> tuple[float, Array]:
        nonlocal passes
        weights = preconditioner.weights_at(point)
        weights += origin
        value, gradient = objective.evaluate(weights)
        value += penalise(weights, goal.penalty, gradient)
        passes += 1
        goal.on_pass(passes)
        if not values:
            values.append(value)
        return value, preconditioner.gradient_by_point(gradient)

    def after_step(
        intermediate_result: "OptimizeResult",
    ) -> None:  # scipy goes by the argument's name
        nonlocal converged
        values.append(intermediate_result.fun)
        # An objective that can reach 0 never stops gaining in proportion to itself.
        small = goal.tolerance * max(values[-1], 1e-6 * values[0])
        converged = len(values) > _STRETCH and values[-1 - _STRETCH] - values[-1] <= small
        if converged or passes >= goal.most_passes:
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
    if not converged and passes < goal.most_passes:
        # No step helped. At the optimum that is so because the gradient is lost in rounding.
        converged = bool(result.jac @ result.jac <= 1e-9 * values[0] + 1e-20)
    return Solution(origin + preconditioner.weights_at(result.x), passes, converged)


class LbfgsSpec(SolverSpec):
    tolerance = 1e-10
    # The last digits take most of the passes, and on many rows they hardly move a prediction.
    loose_tolerance = 1e-4
    bytes_per_weight = 300

    def takes_loss(self, loss: LossSpec) -> bool:
        return loss.smooth

    def solve(self, objective: Objective, options: TrainOptions, goal: Goal) -> Solution:
        return minimise(objective, options, goal)


SPEC = LbfgsSpec()
