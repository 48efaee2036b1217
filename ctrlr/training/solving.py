"""Training by a solver, which takes all rows at once: its λ, its run, and its result."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from ctrlr.config.common import Resources
from ctrlr.config.train import TrainOptions
from ctrlr.data.feature_map import BIAS, FeatureMap
from ctrlr.data.spool import Spool
from ctrlr.data.windows import Window
from ctrlr.errors import ModelError, readable_size
from ctrlr.models.layout import Layout
from ctrlr.models.parameters import Parameters
from ctrlr.models.trained import Model
from ctrlr.rules import CELL
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.memory import memory_limit
from ctrlr.runtime.progress import Progress, silent
from ctrlr.runtime.randomness import permutation
from ctrlr.training import lbfgs
from ctrlr.training.epochs import Run
from ctrlr.training.lbfgs import Goal, Solution
from ctrlr.training.learner import rates_at, take_in
from ctrlr.training.objective import Objective, SpooledObjective
from ctrlr.training.preconditioner import penalise
from ctrlr.training.search import rounded

log = logging.getLogger(__name__)

MOST_PASSES = 10_000
_MANY_ROWS = 500_000
_FEWEST_ROWS = 40  # below this, held-out rows tell nothing
_MOST_RUNGS = 12
_BYTES_PER_WEIGHT, _BYTES_PER_LANDMARK_PAIR = 300, 50


def run_solver(run: Run) -> None:
    """Read all rows, fit the model to them, and record the result as the run's one epoch."""
    model, started, rows_before = run.model, time.perf_counter(), run.model.history.rows
    if model.options.model == "kernel":
        from ctrlr.training.kernel_ridge import fit_kernel

        for window in _read(run):
            run.spool.append(window)
        landmarks = min(run.spool.row_count, model.options.landmarks)
        _check_fits(_BYTES_PER_LANDMARK_PAIR * landmarks**2, "Lower --landmarks.")
        with threadpool_limits(1):
            metrics = fit_kernel(model, run.spool, run.threads, run.progress)
        report(model.options, metrics)
    else:
        objective = SpooledObjective(model, run.spool, run.threads)
        for window in _read(run):
            objective.append(window)
        rows = model.history.rows - rows_before
        if model.options.optimizer == "exact":
            metrics = _fit_exactly(model, objective, run.progress, rows)
        else:
            metrics = fit_lbfgs(model, objective, run.progress, rows)
    seconds = time.perf_counter() - started
    if run.validation is not None:
        metrics |= run.validation.metrics(model)
    run.record(metrics, seconds)
    model.history.best_epoch = 1


def _read(run: Run) -> Iterator[Window]:
    for window in run.windows:
        take_in(run.model, window, run.name)
        yield window
        run.progress("reading", run.spool.row_count, run.fraction_read())


def fit_lbfgs(
    model: Model, objective: Objective, progress: Progress = silent, rows: int | None = None
) -> dict[str, Any]:
    """Fit a model that has a slot for each feature of the objective, and return its figures.

    `rows` are the objective's, if they are not all that the model has counted.
    """
    rows = rows or model.history.rows
    _check_fits(_BYTES_PER_WEIGHT * model.parameters.table.size // CELL, "Use --optimizer adagrad.")
    # The last digits take most of the passes, and on many rows they hardly move a prediction.
    goal = _goal(model.options, rows, 1e-10 if rows < _MANY_ROWS else 1e-4)
    if rows >= _MANY_ROWS and model.options.tolerance is None:
        log.info("Picked --tolerance %g for this many rows.", goal.tolerance)
    start = model.parameters.weights() if model.history.passes else None
    with threadpool_limits(1):
        solution = lbfgs.minimise(objective, model.options, goal, start, _pacer(progress, rows))
        return _adopt(model, objective, solution, goal, rows)


def _fit_exactly(
    model: Model, objective: SpooledObjective, progress: Progress, rows: int
) -> dict[str, Any]:
    from ctrlr.training import least_squares

    goal = _goal(model.options, rows, 1e-8)
    with threadpool_limits(1):
        solution = least_squares.solve(objective, model.options.bias, goal, _pacer(progress, rows))
        return _adopt(model, objective, solution, goal, rows)


def _check_fits(size: int, advice: str) -> None:
    if size > (limit := memory_limit()):
        raise ModelError(
            f"The solver needs about {readable_size(size)}, but memory is "
            f"{readable_size(limit)}. {advice}"
        )


def _goal(options: TrainOptions, rows: int, tolerance: float) -> Goal:
    penalty = rates_at(options, 0, rows).l2 * rows
    return Goal(penalty, options.tolerance or tolerance, options.epochs or MOST_PASSES)


def _pacer(progress: Progress, rows: int) -> Callable[[int], None]:
    return lambda passes: progress("solving", passes * rows, None, f"pass {passes}")


def _adopt(
    model: Model, objective: Objective, solution: Solution, goal: Goal, rows: int
) -> dict[str, Any]:
    """Put the weights into the model, and tell how the solver ended."""
    weights, options = solution.weights, model.options
    if not np.abs(weights).max() < np.finfo(np.float32).max:
        raise ModelError("A weight is too large to be stored. Rescale the data, or raise --l2.")
    model.parameters.table[:, ::CELL] = weights
    model.history.passes += solution.passes
    model.history.penalty_rows = rows
    summed, gradient = objective.evaluate(weights)
    penalty = penalise(weights, goal.penalty, gradient)
    metrics = {
        "epoch": 1,
        "rows": rows,
        "train_loss": summed / float(objective.survey().moments[BIAS, 0]),
        "objective": (summed + penalty) / rows,
        "passes": solution.passes,
        "converged": solution.converged,
    }
    report(options, metrics)
    return metrics


def report(options: TrainOptions, metrics: Mapping[str, Any]) -> None:
    """Say how near the model is to the exact answer."""
    if options.model == "kernel":
        if metrics["rows"] > options.landmarks:
            log.info(
                "With %s rows, more than --landmarks %d, this is a Nyström approximation.",
                f"{metrics['rows']:,}",
                options.landmarks,
            )
    elif metrics["converged"]:
        log.info("%s converged after %d passes.", options.optimizer, metrics["passes"])
    else:
        log.warning(
            "%s stopped after %d passes, before it converged. Raise %s.",
            options.optimizer,
            metrics["passes"],
            "--epochs" if metrics["passes"] >= (options.epochs or math.inf) else "--l2",
        )


def pick_for_solver(
    options: TrainOptions, window: Window, features: FeatureMap, name: str
) -> dict[str, float]:
    with threadpool_limits(1):
        if options.model == "kernel":
            from ctrlr.training.kernel_ridge import pick_kernel

            return pick_kernel(options, window)
        return _pick_penalty(options, window, features, name)


def _pick_penalty(
    options: TrainOptions, window: Window, features: FeatureMap, name: str
) -> dict[str, float]:
    """--l2-sum, if λ is open: fit on three quarters of the window, and judged on the rest."""
    if options.l2 is not None or options.l2_sum is not None:
        return {}
    rows = window.rows
    # The usual penalty would hold down the large weights that tiny values need.
    typical = float(np.square(rows.values, dtype=np.float64).mean()) if len(rows.values) else 1.0
    start = float(f"{min(typical, 1.0) * float(rows.weights.mean(dtype=np.float64)):.1g}") or 1.0
    held = permutation(len(window), options.seed) % 4 == 0
    if len(window) < _FEWEST_ROWS or not (rows.weights[held].any() and rows.weights[~held].any()):
        return {"l2_sum": start}
    model = Model(Parameters(options, Layout.of(options)), features)
    take_in(model, window, name)
    fitted, judged = (_objective_of(model, window, rows.weights * part) for part in (~held, held))
    losses: dict[int, float] = {}
    weights = None

    def loss_at(rung: int) -> float:
        nonlocal weights
        if rung not in losses:
            goal = Goal(start * 2.0**rung, 1e-3, 30)
            weights = lbfgs.minimise(fitted, options, goal, weights).weights
            losses[rung] = judged.evaluate(weights)[0]
        return losses[rung]

    best = 3
    for direction in (1, -1):
        while abs(best) < _MOST_RUNGS and loss_at(best) * 0.9999 > loss_at(best + direction):
            best += direction
    return {"l2_sum": rounded(start * 2.0**best)}


def _objective_of(model: Model, window: Window, weights: Array) -> SpooledObjective:
    objective = SpooledObjective(model, Spool(Resources(memory=1 << 62)), 1)
    objective.append(dataclasses.replace(window, rows=window.rows._replace(weights=weights)))
    return objective
