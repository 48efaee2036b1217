"""Epochs of step-by-step learning: the first from the source, the rest from the spool."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctrlr.config.train import TrainOptions
from ctrlr.data.spool import Spool
from ctrlr.data.windows import Window
from ctrlr.models.trained import Checkpoint, Model
from ctrlr.runtime.progress import Progress
from ctrlr.training.checkpoints import Checkpoints
from ctrlr.training.learner import Learner, take_in
from ctrlr.training.resuming import check_judge, check_rows
from ctrlr.training.validation import MOST_EPOCHS, Validation, standing

EpochListener = Callable[[dict[str, Any]], None]


@dataclass
class Run:
    """All that a way of training is given. The model's options have nothing left to pick."""

    model: Model
    name: str  # of the data
    windows: Iterator[Window]  # can be read once
    fraction_read: Callable[[], float | None]
    spool: Spool  # empty; or, for step-by-step learning, holding just those windows
    validation: Validation | None
    threads: int
    hogwild: bool
    checkpoints: Checkpoints | None
    progress: Progress
    on_epoch: EpochListener

    def record(self, metrics: dict[str, Any], seconds: float) -> None:
        """Add an epoch's figures to the history, and tell the listener."""
        self.model.history.epochs.append(metrics)
        self.on_epoch({**metrics, "seconds": seconds})


def run_epochs(run: Run) -> None:
    """Train, from the model's checkpoint if it has one, and leave the model at its best epoch."""
    for _ in epoch_by_epoch(run):
        pass


def epoch_by_epoch(run: Run) -> Iterator[None]:
    """`run_epochs`, with a pause after each epoch but the last."""
    yield from _Epochs(run).run()
    run.model.checkpoint = None


def most_epochs(options: TrainOptions, validated: bool) -> int:
    return options.epochs or (MOST_EPOCHS if validated and options.optimizer != "bayes" else 1)


def repeat_epochs(
    model: Model,
    learn: Callable[[Checkpoint], None],
    judge: Callable[[Model], dict[str, Any]] | None,
    on_epoch: EpochListener,
) -> None:
    """Have `learn` finish the epoch of the model's checkpoint, then more while they gain."""
    for _ in _repeat_with_pauses(model, learn, judge, on_epoch):
        pass


def _repeat_with_pauses(
    model: Model,
    learn: Callable[[Checkpoint], None],
    judge: Callable[[Model], dict[str, Any]] | None,
    on_epoch: EpochListener,
) -> Iterator[None]:
    at, history = model.checkpoint, model.history
    assert at is not None
    if judge is not None and at.best is not None:
        check_judge(model, judge(dataclasses.replace(model, parameters=at.best)))
    best_passes = history.passes - (at.epoch - 1 - history.best_epoch)
    while True:
        started = time.perf_counter()
        learn(at)
        seconds = time.perf_counter() - started
        metrics = {"epoch": at.epoch, "rows": at.rows, "train_loss": at.loss / (at.weight or 1)}
        if judge is not None:
            metrics |= judge(model)
        history.epochs.append(metrics)
        on_epoch({**metrics, "seconds": seconds})
        last = at.epoch >= most_epochs(model.options, judge is not None)
        history.best_epoch = at.epoch
        if judge is not None:
            now = standing(model.options, history.epochs)
            history.best_epoch, last = now.best_epoch, last or now.out_of_patience
        if history.best_epoch == at.epoch:
            best_passes, at.best = history.passes, None
            if judge is not None and not last:
                at.best = model.parameters.copy()
        if last:
            break
        yield
        at = model.checkpoint = Checkpoint(
            at.epoch + 1, digest=at.digest, validated=at.validated, shards=at.shards, best=at.best
        )
    if at.best is not None:
        model.parameters, history.passes = at.best, best_passes


class _Epochs:
    def __init__(self, run: Run) -> None:
        self._run, self._model = run, run.model
        self._learner = Learner(run.model, run.threads, run.hogwild)
        repeats = most_epochs(run.model.options, run.validation is not None) > 1
        self._spooling = repeats and not len(run.spool)

    def run(self) -> Iterator[None]:
        run, model = self._run, self._model
        at = model.checkpoint = model.checkpoint or Checkpoint(validated=run.validation is not None)
        if at.epoch > 1:
            self._read_again(at)
        judge = None if run.validation is None else run.validation.metrics
        return _repeat_with_pauses(model, self._learn_epoch, judge, run.on_epoch)

    def _learn_epoch(self, at: Checkpoint) -> None:
        run, first = self._run, at.epoch == 1
        saved = dataclasses.replace(at)
        reached = not first or not saved.rows
        for number, window in enumerate(self._patiently(run.windows if first else iter(run.spool))):
            if first and self._spooling:
                run.spool.append(window)
            if saved.rows and number < saved.window:
                continue
            resuming = saved.rows > 0 and number == saved.window
            if first and resuming:
                check_rows(window.digest == saved.digest, run.name)
                reached = True
            elif first:
                take_in(self._model, window, run.name)
                at.digest = window.digest
            at.window, at.rows_in_window = number, saved.rows_in_window if resuming else 0
            self._learn_window(window, at)
            fraction = run.fraction_read() if first else at.rows / run.spool.row_count
            run.progress(
                f"epoch {at.epoch}", at.rows, fraction, f"loss {at.loss / (at.weight or 1):.4f}"
            )
        check_rows(reached, run.name)
        self._learner.finish_epoch()

    def _learn_window(self, window: Window, at: Checkpoint) -> None:
        checkpoints = self._run.checkpoints
        if at.rows_in_window >= len(window):
            return
        rows, order = self._learner.begin(window, at.window, again=at.rows_in_window > 0)
        if at.rows_in_window == 0:
            at.weight += float(rows.weights.sum(dtype=np.float64))
        while at.rows_in_window < len(order):
            most = checkpoints and checkpoints.rows_to_next(self._learner.grain)
            part = order[at.rows_in_window :][: most or None]
            at.loss = self._learner.learn(rows, part, at.loss)
            at.rows_in_window += len(part)
            at.rows += len(part)
            if checkpoints is not None:
                checkpoints.after(len(part), self._model)

    def _read_again(self, at: Checkpoint) -> None:
        """Fill the spool for a checkpoint from a later epoch."""
        run, digest = self._run, None
        for window in self._patiently(run.windows):
            run.spool.append(window)
            digest = window.digest
            run.progress("reading", run.spool.row_count, run.fraction_read())
        check_rows(digest == at.digest, run.name)

    def _patiently(self, windows: Iterator[Window]) -> Iterator[Window]:
        """While the next window is awaited, a signal can be obeyed at once."""
        checkpoints = self._run.checkpoints
        while True:
            with contextlib.nullcontext() if checkpoints is None else checkpoints.between_steps():
                window = next(windows, None)
            if window is None:
                return
            yield window
