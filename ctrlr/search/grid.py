"""`tune`'s search: the candidates that lists of values stand for, ranked on held-out rows."""

import itertools
import logging
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

from ctrlr import limits
from ctrlr.config.options import as_flags
from ctrlr.config.train import TrainOptions, TuneOptions
from ctrlr.errors import ModelError, UsageError
from ctrlr.models.base import model_of
from ctrlr.models.trained import TrainedModel
from ctrlr.optim.base import Candidate, Grid, optimizer_of
from ctrlr.registry import LOSSES, MODELS
from ctrlr.rules import is_open, leaves_optimizer_open, resolve, ruling_out, with_implied
from ctrlr.runtime.progress import Observers, Progress
from ctrlr.search.defaults import finishing, log_picked, new_model
from ctrlr.search.evaluate import MOST_AT_ONCE, Report, Reports, Trial, evaluate, rounds
from ctrlr.search.splits import folds
from ctrlr.training.fit import fit
from ctrlr.training.pipeline import TrainingData, Validation

log = logging.getLogger(__name__)

_CLEARLY_BEHIND = 0.01  # of the loss, after two folds or more
_ROUGH_TOLERANCE = 0.01
_AFTER_ROUGH_FIT = 0.003  # of its loss, that a solver may yet gain


def options_for(candidate: Candidate) -> TrainOptions:
    return resolve(TrainOptions.parse(candidate))


def candidates_of(lists: Grid) -> list[Candidate]:
    """Every combination of the values that makes sense, or else a grid that suits the model.

    Each takes only the options that apply to it: `--model linear,fm --factors 4,8` is three.
    """
    sound: dict[TrainOptions, Candidate] = {}
    untuned = []
    if all(len(values) == 1 for values in lists.values()):
        options = options_for(given := {name: values[0] for name, values in lists.items()})
        grid = model_of(options).grid(options)
        lists = lists | {name: values for name, values in grid.items() if is_open(name, options)}
        # What `train` would do is then no point of the grid, and may beat them all.
        untuned = [given] if optimizer_of(options).self_tuning else []
    if math.prod(map(len, lists.values())) > limits.CANDIDATES:
        raise UsageError(f"That is more than {limits.CANDIDATES:,} candidates. Give fewer values.")
    _require_comparable(lists)
    combinations = [
        dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())
    ]
    refused = {}
    for candidate in map(_applicable, combinations):
        try:
            sound.setdefault(options_for(candidate), candidate)
        except UsageError as error:
            refused[str(error)] = candidate
    # A value that fits no candidate is a mistake, and gets the error that `train` would give.
    used = {item for candidate in sound.values() for item in candidate.items()}
    for combination in combinations:
        if not used.issuperset(combination.items()):
            options_for(combination)
    for cause, candidate in refused.items():
        log.info("Leaving out candidates such as %s: %s", as_flags(candidate), cause)
    return [*(each for each in untuned if each not in sound.values()), *sound.values()]


def _applicable(values: Candidate) -> Candidate:
    options = with_implied(TrainOptions.parse(values))
    follows = {"optimizer"} if leaves_optimizer_open(options) else set()
    return {x: value for x, value in values.items() if follows.issuperset(ruling_out(x, options))}


def _require_comparable(lists: Grid) -> None:
    if len({LOSSES[name].labels for name in lists.get("loss", ())}) > 1:
        raise UsageError("Those losses read labels differently. Tune each in a run of its own.")
    models = lists.get("model", ())
    for name in models if len(models) > 1 and "loss" not in lists else ():
        if loss := MODELS[name].implied.get("loss"):
            raise UsageError(
                f"--model {name} has {loss} loss. Give --loss {loss} for the others too."
            )


def rank(
    trials: list[Trial[Candidate]],
    data: TrainingData,
    how: TuneOptions,
    metric: str,
    progress: Progress,
    on_fold: Callable[[TrainedModel, Validation | None], None],
) -> TrainedModel:
    """Sort the trials, the best first, and return its model. The rows are loaded."""
    if (count := how.folds) is None:
        _run_rung(trials, data, metric, progress, "tuning", peek=True)
    else:
        seed = options_for(trials[0].candidate).seed
        for done, fold in enumerate(folds(data, count, how.shuffle_folds, seed), 1):
            left = [trial for trial in trials if trial.status == "finished"]
            _run_rung(left, fold, metric, progress, f"fold {done} of {count}", peek=False)
            best = min(trial.loss for trial in left)
            on_fold(next(each.report.model for each in left if each.report.model), fold.validation)
            for trial in left:
                trial.reports[-1] = replace(trial.report, model=None)
                behind = 1 < done < count and trial.loss > best + _CLEARLY_BEHIND * abs(best)
                if trial.error is None:
                    trial.status = "dropped" if behind else "finished"
    trials.sort(key=lambda trial: (trial.status != "finished", trial.loss))
    model: TrainedModel = trials[0].report.model
    if count is not None:  # the last rung has all rows
        model, data, finish = _prepared(options_for(winning(trials[0])), data, data.threads, True)
        log_picked(fit(model, data, finish), data.spool[0])
    return model


def _run_rung(
    trials: Sequence[Trial[Candidate]],
    data: TrainingData,
    metric: str,
    progress: Progress,
    stage: str,
    peek: bool,
) -> None:
    def objective(candidate: Candidate) -> Reports:
        options, threads = options_for(candidate), data.threads // min(len(trials), MOST_AT_ONCE)
        if optimizer_of(options).loose_tolerance:
            loose = options.replace(tolerance=_ROUGH_TOLERANCE)
            [rough] = rounds(*_prepared(loose, data, threads or 1, peek), metric)
            yield Report(rough.loss, rough.loss - _AFTER_ROUGH_FIT * abs(rough.loss), rough.metrics)
            threads = data.threads  # few are left by now
        yield from rounds(*_prepared(options, data, threads or 1, peek), metric)

    def show(ended: int) -> None:
        progress(stage, ended * data.spool.row_count, ended / len(trials) or None)

    evaluate(trials, objective, data.threads, show)
    if not any(trial.status == "finished" and trial.report.loss < math.inf for trial in trials):
        error = next((trial.error for trial in trials if trial.error), "It diverged.")
        raise ModelError(f"No candidate came through. {error}")


def _prepared(
    options: TrainOptions, data: TrainingData, threads: int, peek: bool
) -> tuple[TrainedModel, TrainingData, Observers]:
    """What `fit` takes to make the model that `train` would. Layers round by the thread count."""
    data = data.part(data.spool, data.validation, 1 if model_of(options).has_layers else threads)
    model = new_model(options, data, peek)
    return model, data, Observers(finishing(model, data))


def best_epoch(trial: Trial[Candidate]) -> int | None:
    epochs = [report.metrics["epoch"] for report in trial.reports if report.metrics]
    return statistics.median_high(epochs) if epochs else None


def held_out_metrics(trial: Trial[Candidate]) -> dict[str, float | None]:
    """As means over the folds."""
    names = [name for name in trial.report.metrics if name.startswith("valid_")]
    found = {name: [report.metrics[name] for report in trial.reports] for name in names}
    return {name: None if None in each else statistics.fmean(each) for name, each in found.items()}


def winning(trial: Trial[Candidate]) -> Candidate:
    """The candidate, held to the epochs at which it was best."""
    optimizer = optimizer_of(options_for(trial.candidate))
    solved = any(report.metrics.get("converged") for report in trial.reports)
    repeats = optimizer.online and not optimizer.single_pass and not solved
    return trial.candidate | ({"epochs": best_epoch(trial)} if repeats else {})
