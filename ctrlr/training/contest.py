"""Candidates trained side by side, an epoch at a time, with the clear losers dropped.

All finish an epoch before any is dropped, so the outcome does not depend on the threads.
"""

import dataclasses
import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ctrlr.config.common import Resources
from ctrlr.config.train import NETWORKS, SOLVERS, TrainOptions
from ctrlr.data.feature_map import FeatureMap
from ctrlr.data.spool import Spool
from ctrlr.errors import ModelError, UsageError
from ctrlr.features.dataset import Dataset
from ctrlr.models.trained import Model
from ctrlr.runtime.progress import Progress, silent
from ctrlr.runtime.threads import ordered_map
from ctrlr.training.epochs import Run, epoch_by_epoch
from ctrlr.training.trainer import fit, new_model
from ctrlr.training.validation import Validation

_HEAT = 16  # candidates in memory at once
# How much of its figure a candidate may yet gain after one epoch, or after a solver's rough fit.
_AFTER_FIRST_EPOCH, _AFTER_ROUGH_FIT = 0.04, 0.003
_LATER_GAINS = 5  # and later, how many times its last epoch's gain
_ROUGH_TOLERANCE = 0.01


@dataclass(frozen=True)
class Arena:
    """What all candidates share."""

    data: Dataset
    features: FeatureMap
    spool: Spool  # filled
    validation: Validation | None
    judged_by: str  # a key of an epoch's figures
    resources: Resources
    picks_may_peek: bool = True  # at the held-out rows, as those of `train --valid` do

    def loss_in(self, metrics: dict[str, Any]) -> float:
        """The deciding figure, signed so that lower is better."""
        figure: float | None = metrics[self.judged_by]
        if figure is None or math.isnan(figure):
            return math.inf
        return -figure if self.judged_by == "valid_auc" else figure


@dataclass
class Trial:
    options: TrainOptions
    status: str = "running"  # then finished, dropped or failed
    metrics: dict[str, Any] = field(default_factory=dict)  # of its best epoch
    loss: float = math.inf
    hope: float = -math.inf  # a loss that it is unlikely to get below
    model: Model | None = None  # only the leader's is kept
    error: Exception | None = None


def hold_contest(
    candidates: Sequence[TrainOptions], arena: Arena, progress: Progress, stage: str
) -> list[Trial]:
    trials, threads = [Trial(options) for options in candidates], arena.resources.thread_count
    share = max(1, threads // min(len(trials), _HEAT))
    for first in range(0, len(trials), _HEAT):
        running = [(trial, _rounds(trial, arena, share)) for trial in trials[first:][:_HEAT]]
        while running:
            steps = (rounds for _, rounds in running)
            for _ in ordered_map(lambda rounds: next(rounds, None), steps, threads, _HEAT):
                done = sum(trial.status != "running" for trial in trials)
                progress(stage, done * arena.spool.row_count, done / len(trials) or None)
            leader = min(trials, key=lambda trial: trial.loss)
            for trial, rounds in running:
                if trial.status == "running" and trial.hope > leader.loss:
                    trial.status = "dropped"
                    rounds.close()
            running = [(trial, rounds) for trial, rounds in running if trial.status == "running"]
            finished = sorted((each for each in trials if each.model), key=lambda each: each.loss)
            for trial in finished[1:]:
                trial.model = None
    return trials


def _rounds(trial: Trial, arena: Arena, threads: int) -> Generator[None, None, None]:
    """Pauses wherever the trial may be dropped."""
    options = trial.options

    def note(model: Model) -> None:
        trial.metrics = model.history.epochs[model.history.best_epoch - 1]
        trial.loss = arena.loss_in(trial.metrics)

    try:
        if options.optimizer == "lbfgs":
            rough = dataclasses.replace(options, tolerance=_ROUGH_TOLERANCE)
            note(train_in(arena, rough, threads))
            trial.hope = trial.loss - _AFTER_ROUGH_FIT * abs(trial.loss)
            yield
            threads = arena.resources.thread_count  # few are left by now
        if options.optimizer in SOLVERS:
            model = train_in(arena, options, threads)
        else:
            run = _new_run(arena, options, threads, arena.spool)
            model = run.model
            for _ in epoch_by_epoch(run):
                if options.batch_size == "all":
                    continue  # an epoch is a single step, and tells little of the end
                note(model)
                losses = [arena.loss_in(metrics) for metrics in model.history.epochs[-2:]]
                gain = max(_LATER_GAINS * (losses[0] - losses[-1]), 0)
                trial.hope = trial.loss - (
                    gain if losses[1:] else _AFTER_FIRST_EPOCH * abs(trial.loss)
                )
                yield
        note(model)
        trial.status, trial.model = "finished", model
    except (ModelError, UsageError) as error:
        trial.status, trial.error, trial.metrics, trial.loss = "failed", error, {}, math.inf


def train_in(arena: Arena, options: TrainOptions, threads: int) -> Model:
    """The model that `train` would make of the arena's rows."""
    memory = arena.resources.memory * threads // arena.resources.thread_count
    with Spool(dataclasses.replace(arena.resources, memory=memory)) as own:
        run = _new_run(
            arena, options, threads, own if options.optimizer in SOLVERS else arena.spool
        )
        fit(run)
    return run.model


def _new_run(arena: Arena, options: TrainOptions, threads: int, spool: Spool) -> Run:
    if options.model in NETWORKS:
        threads = 1  # their rounding depends on the count
    peeked = arena.validation if arena.picks_may_peek else None
    model = new_model(options, arena.data, arena.spool[0], arena.features, threads, peeked)
    return Run(
        model, arena.data.source.name, iter(arena.spool), lambda: None, spool, arena.validation,
        threads, False, None, silent, lambda metrics: None,
    )  # fmt: skip
