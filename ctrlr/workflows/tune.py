"""`tune`: read the data once, rank the candidates, and keep the winner's model and options."""

import contextlib
import dataclasses
import logging
import math
import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from threadpoolctl import threadpool_limits

from ctrlr.config.common import ReadOptions
from ctrlr.config.encode import EncodeOptions, SamplingOptions
from ctrlr.config.files import format_config
from ctrlr.config.options import select
from ctrlr.config.train import NETWORKS, SOLVERS, TrainOptions, train_options
from ctrlr.config.tune import Candidate, TuneOptions, candidates_of
from ctrlr.data.feature_map import FeatureMap
from ctrlr.data.spool import Spool
from ctrlr.data.windows import windows
from ctrlr.errors import ModelError, UsageError
from ctrlr.features.dataset import Dataset
from ctrlr.io.inputs import Input, paths_of
from ctrlr.models.layout import Layout
from ctrlr.models.parameters import Parameters
from ctrlr.models.trained import Model
from ctrlr.runtime.files import atomic_output, check_output
from ctrlr.runtime.muting import muted
from ctrlr.runtime.progress import Progress, silent
from ctrlr.training.contest import Arena, Trial, hold_contest, train_in
from ctrlr.training.folds import Folds, HeldRows
from ctrlr.training.monitor import Seen, TrainingMonitor
from ctrlr.training.trainer import Job, check_paths, file_of
from ctrlr.training.validation import Validation

log = logging.getLogger(__name__)

_CLEARLY_BEHIND = 0.01  # of the figure, after two folds or more


@dataclass
class Entry:
    """A candidate, and how it did on each set of held-out rows."""

    candidate: Candidate
    trials: list[Trial] = field(default_factory=list)
    status: str = "finished"

    @property
    def loss(self) -> float:
        return statistics.fmean(trial.loss for trial in self.trials)

    @property
    def best_epoch(self) -> int | None:
        epochs = [trial.metrics["epoch"] for trial in self.trials if trial.metrics]
        return statistics.median_high(epochs) if epochs else None

    def metrics(self) -> dict[str, float | None]:
        """The held-out figures, as means over the folds."""
        names = [name for name in self.trials[-1].metrics if name.startswith("valid_")]
        found = {name: [trial.metrics[name] for trial in self.trials] for name in names}
        return {
            name: None if None in each else statistics.fmean(each) for name, each in found.items()
        }


@dataclass(frozen=True)
class Outcome:
    model: Model
    ranking: list[Entry]  # the winner first
    judged_by: str
    options: dict[str, Any]  # with these, `train` makes the same model
    config_path: str | None


def tune(
    inputs: Sequence[Input],
    given: Mapping[str, Any],
    valid: Sequence[Input] = (),
    output: str | None = None,
    progress: Progress = silent,
) -> Outcome:
    """In `given`, a training option may have a list of candidates."""
    how = TuneOptions.parse(given)
    if bool(valid) == (how.folds is not None):
        raise UsageError("Give either --valid DATA or --folds K to judge the candidates by.")
    check_paths(inputs, valid, output)
    path = how.save_config
    if path is None and file_of(output) is not None:
        path = f"{output}.toml"
    if path is not None:
        check_output(path, paths_of([*inputs, *valid]))
        if output is not None and os.path.realpath(path) == os.path.realpath(output):
            raise UsageError("--save-config and -o name the same file.")
    outcome = _Tuning(given, how, output, progress).search(inputs, valid)
    if path is not None:
        with atomic_output(path) as file:
            file.write(format_config({"train": outcome.options}).encode())
    return dataclasses.replace(outcome, config_path=path)


class _Tuning(Job):
    def __init__(
        self, given: Mapping[str, Any], how: TuneOptions, output: str | None, progress: Progress
    ) -> None:
        self._entries = [Entry(candidate) for candidate in candidates_of(given)]
        self._tuning, self._progress = how, progress
        # The rows are read as the most demanding candidate needs them.
        reader = max(self._entries, key=lambda entry: train_options(entry.candidate).wants_fields)
        others = {
            n: value for n, value in given.items() if n not in TrainOptions.__dataclass_fields__
        }
        super().__init__(others | reader.candidate, how.folds is None, output=output)

    def search(self, inputs: Sequence[Input], valid: Sequence[Input]) -> Outcome:
        data, held_out = self._opened(inputs, valid)
        # The solvers set and restore BLAS's thread count, which is the whole process's.
        with contextlib.ExitStack() as stack, threadpool_limits(1):
            arena, seen = self._read(data, held_out, stack)
            if held_out is None:
                self._judge_on_folds(arena)
                model = train_in(arena, train_options(self._winner()), self.resources.thread_count)
            else:
                self._judge(arena, "tuning")
                self._rank()
                model = self._best_model()
        model.encoder, model.positive_label = data.encoder, self.given["positive_label"]
        self.options = model.options
        self._warn_of_bias(data.negatives_kept)
        monitor = TrainingMonitor(model, data.source.name)
        monitor.seen = seen
        self._finish(model, monitor, inputs)
        return Outcome(model, self._entries, arena.judged_by, self._recipe(model), None)

    def _read(
        self, data: Dataset, held_out: Dataset | None, stack: contextlib.ExitStack
    ) -> tuple[Arena, Seen]:
        features, spool = FeatureMap(), stack.enter_context(Spool(self.resources))
        unread = None
        if held_out is not None:
            share = dataclasses.replace(self.resources, memory=self.resources.memory // 4)
            unread = Validation(held_out.source, stack.enter_context(Spool(share)), 1)
        layout = Layout("linear")
        monitor = TrainingMonitor(
            Model(Parameters(self.options, layout), features), data.source.name
        )
        for window in windows(data.source.blocks(), features):
            monitor.see(window)
            spool.append(window)
            self._progress("reading", spool.row_count, data.source.fraction_read())
        monitor.after_reading()
        validation = unread and HeldRows(unread.name, unread.read(features, layout))
        return Arena(
            data, features, spool, validation, self._judged_by(), self.resources
        ), monitor.seen

    def _judged_by(self) -> str:
        options = [train_options(entry.candidate) for entry in self._entries]
        if self.options.loss == "squared":
            return "valid_rmse"
        by_auc = any(
            each.metric == "auc" or each.loss in ("hinge", "perceptron") for each in options
        )
        return "valid_auc" if by_auc else "valid_log_loss"

    def _judge(self, arena: Arena, stage: str) -> None:
        """Hold a contest among those still in, and raise if none comes through."""
        entries = [entry for entry in self._entries if entry.status == "finished"]
        candidates = [train_options(entry.candidate) for entry in entries]
        with muted():
            trials = hold_contest(candidates, arena, self._progress, stage)
        for entry, trial in zip(entries, trials, strict=True):
            entry.trials.append(trial)
            if trial.status == "failed" or self._tuning.folds is None:
                entry.status = trial.status
        if not any(trial.status == "finished" and trial.loss < math.inf for trial in trials):
            error = next((trial.error for trial in trials if trial.error), "It diverged.")
            raise ModelError(f"No candidate came through. {error}")

    def _judge_on_folds(self, arena: Arena) -> None:
        how, name = self._tuning, arena.data.source.name
        assert how.folds is not None
        if not how.shuffle_folds and self.given.get("time"):
            log.warning(
                "folds follow the order of the rows, not --time. If %s is not in time order, "
                "sort it with `ctrlr split --time COLUMN --no-shuffle`.",
                name,
            )
        folds = Folds(
            arena.spool, name, how.folds, how.shuffle_folds, self.options.seed, self.resources
        )
        for done, (spool, held) in enumerate(folds, 1):
            fold = dataclasses.replace(arena, spool=spool, validation=held, picks_may_peek=False)
            self._judge(fold, f"fold {done} of {how.folds}")
            still_in = [entry for entry in self._entries if entry.status == "finished"]
            best = min(entry.loss for entry in still_in)
            for entry in still_in:
                entry.trials[-1].model = None
                if 1 < done < how.folds and entry.loss > best + _CLEARLY_BEHIND * abs(best):
                    entry.status = "dropped"
        self._rank()

    def _rank(self) -> None:
        self._entries.sort(key=lambda entry: (entry.status != "finished", entry.loss))

    def _best_model(self) -> Model:
        model = self._entries[0].trials[0].model
        assert model is not None
        if model.options.optimizer in SOLVERS:
            from ctrlr.training.solving import report

            report(model.options, model.history.epochs[0])
        return model

    def _winner(self) -> Candidate:
        """The best candidate, held to the epochs at which it was best."""
        best = self._entries[0]
        if train_options(best.candidate).optimizer in (*SOLVERS, "bayes"):
            return best.candidate
        return best.candidate | {"epochs": best.best_epoch}

    def _recipe(self, model: Model) -> dict[str, Any]:
        picked = {name: getattr(model.options, name) for name in model.history.picked}
        recipe = picked | self._winner()
        for cls in (SamplingOptions, EncodeOptions, ReadOptions):
            recipe |= select(cls, self.given)
        return recipe | ({"threads": 1} if model.options.model in NETWORKS else {})
