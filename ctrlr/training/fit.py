"""The one loop over epochs, for an online optimizer, a solver and a cluster alike."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ctrlr.config.train import TrainOptions
from ctrlr.data.windows import Window
from ctrlr.errors import DataError
from ctrlr.metrics.results import Metrics
from ctrlr.models.trained import Checkpoint, TrainedModel
from ctrlr.optim.base import optimizer_of
from ctrlr.runtime.progress import UNOBSERVED, Observers
from ctrlr.training.learner import Learner, grow
from ctrlr.training.pipeline import TrainingData, watched
from ctrlr.training.solve import fit_all_rows

_MOST_EPOCHS = 50  # with validation, unless the user says otherwise
_CLEAR_GAIN = 2e-5  # of the metric; a smaller one is kept, but earns no more patience
_STEADY_ROWS = 1_000_000  # with so many, an epoch that gains nothing is no mere chance


class RemoteData(NamedTuple):
    """Rows that other machines hold."""

    # It finishes the checkpoint's epoch, keeps that up to date, and returns any metrics of its own.
    run_epoch: Callable[[Checkpoint], Metrics]
    validation: Callable[[TrainedModel], Metrics] | None


def fit(
    model: TrainedModel,
    data: TrainingData | RemoteData,
    observers: Observers = UNOBSERVED,
) -> TrainedModel:
    """From the model's checkpoint if it has one, to its best epoch. Its options are all chosen."""
    for _ in epochs(model, data, observers):
        pass
    return model


def epochs(
    model: TrainedModel,
    data: TrainingData | RemoteData,
    observers: Observers = UNOBSERVED,
) -> Iterator[None]:
    """`fit`, with a pause after each epoch but the last."""
    history, validate = model.history, data.validation
    validated, most = validate is not None, most_epochs(model.options, validate is not None)
    if isinstance(data, RemoteData):
        run_epoch = data.run_epoch
    elif model.optimizer.online:
        run_epoch = _OnlineEpochs(Learner(model, data.threads), data, most > 1, observers)
    else:
        run_epoch = functools.partial(fit_all_rows, model, data, observers.progress)
    at = model.checkpoint = model.checkpoint or Checkpoint(validated=validated)
    if validate is not None and at.best is not None:
        _check_held_out(model, validate(dataclasses.replace(model, parameters=at.best)))
    best_passes = history.passes - (at.epoch - 1 - history.best_epoch)
    while True:
        started = time.perf_counter()
        own = run_epoch(at)
        metrics = {"epoch": at.epoch, "rows": at.rows, "train_loss": at.mean_loss} | own
        observers.on_pass(metrics)
        seconds = time.perf_counter() - started
        history.epochs.append(metrics := metrics | (validate(model) if validate else {}))
        observers.on_epoch({**metrics, "seconds": seconds})
        history.best_epoch, last = at.epoch, at.epoch >= most or bool(metrics.get("converged"))
        if validated and at.epoch > 1:
            history.best_epoch, stalled = _early_stopping(model.options, history.epochs)
            last |= stalled
        if history.best_epoch == at.epoch:
            best_passes = history.passes
            at.best = None  # freed before its successor is made
            at.best = model.parameters.copy() if validated and not last else None
        if last:
            break
        yield
        at = model.checkpoint = dataclasses.replace(
            at, epoch=at.epoch + 1, window=0, rows_in_window=0, rows=0, loss=0.0, weight=0.0
        )
    if at.best is not None:
        model.parameters, history.passes = at.best, best_passes
    model.checkpoint = None


def most_epochs(options: TrainOptions, validated: bool) -> int:
    optimizer = optimizer_of(options)
    if not optimizer.online or optimizer.single_pass:
        return 1  # a solver's passes all count as one
    return options.epochs or (_MOST_EPOCHS if validated else 1)


def _early_stopping(options: TrainOptions, history: Sequence[Metrics]) -> tuple[int, bool]:
    """The best epoch, and whether patience has run out. A checkpoint needs only the history."""
    best = mark = math.inf
    best_epoch = marked_epoch = 1
    for number, epoch in enumerate(history, 1):
        loss = watched(options, epoch)
        assert loss is not None
        if loss < best:
            best, best_epoch = loss, number
        if loss + _CLEAR_GAIN * abs(loss) < mark:
            mark, marked_epoch = loss, number
    patience = options.patience or (1 if history[0]["rows"] >= _STEADY_ROWS else 2)
    return best_epoch, len(history) - marked_epoch >= patience


def _check_held_out(model: TrainedModel, metrics: Metrics) -> None:
    """`metrics` are those of a checkpoint's best epoch, taken again."""
    before, now = (watched(model.options, each) or 0 for each in (model.history.best, metrics))
    if not math.isclose(before, now, rel_tol=1e-5):
        raise DataError(
            "--valid does not hold the rows that judged the checkpoint's epochs. Give the same "
            "rows, or start afresh without --resume."
        )


def check_rows(same: bool, name: str) -> None:
    if not same:
        raise DataError(
            "these are not the rows that the checkpoint was learning. Give the same data "
            "and options, or start afresh without --resume.",
            name,
        )


class _OnlineEpochs:
    """Unless it `repeats`, no row is kept."""

    def __init__(
        self, learner: Learner, data: TrainingData, repeats: bool, observers: Observers
    ) -> None:
        self._learner, self._data, self._repeats = learner, data, repeats
        self._observers = observers

    def __call__(self, at: Checkpoint) -> Metrics:
        data, first, saved = self._data, at.epoch == 1, dataclasses.replace(at)
        if not first and data.unread is not None:  # the checkpoint is from a later epoch
            with self._observers.between_steps():
                data.load()
            check_rows(data.spool[len(data.spool) - 1].digest == at.digest, data.name)
        reached = not first or not saved.rows
        for number, window in enumerate(self._await(data.windows(self._repeats))):
            if saved.rows and number < saved.window:
                continue
            resuming = saved.rows > 0 and number == saved.window
            if first and resuming:
                check_rows(window.digest == saved.digest, data.name)
                reached = True
            elif first:
                grow(self._learner.model, window, data.name)
                at.digest = window.digest
            at.window, at.rows_in_window = number, saved.rows_in_window if resuming else 0
            self._learn_window(window, at)
            fraction = data.fraction_read() if first else at.rows / data.spool.row_count
            detail = f"loss {at.mean_loss:.4f}"
            self._observers.progress(f"epoch {at.epoch}", at.rows, fraction, detail)
        check_rows(reached, data.name)
        self._learner.finish_epoch()
        return {}

    def _learn_window(self, window: Window, at: Checkpoint) -> None:
        if at.rows_in_window >= len(window):
            return
        again, reading = at.rows_in_window > 0, self._data.unread is not None
        rows, order = self._learner.begin(window, at.window, again, reading)
        if at.rows_in_window == 0:
            at.weight += float(rows.weights.sum(dtype=np.float64))
        while at.rows_in_window < len(order):
            part = order[at.rows_in_window :][: self._observers.rows_to_next(self._learner.grain)]
            at.loss = self._learner.learn(rows, part, at.loss)
            at.rows_in_window += len(part)
            at.rows += len(part)
            self._observers.on_rows(len(part))

    def _await(self, windows: Iterator[Window]) -> Iterator[Window]:
        """While the next window is awaited, a signal can be obeyed at once."""
        while True:
            with self._observers.between_steps():
                window = next(windows, None)
            if window is None:
                return
            yield window
