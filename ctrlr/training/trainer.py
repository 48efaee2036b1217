"""The one loop over epochs, for one machine, a solver and a cluster alike."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ctrlr.config.train import TrainOptions
from ctrlr.errors import DataError
from ctrlr.metrics.results import Metrics
from ctrlr.models.trained import Checkpoint, TrainedModel
from ctrlr.optim.base import optimizer_of
from ctrlr.training.callbacks import NO_CALLBACKS, Callbacks
from ctrlr.training.validation import EarlyStopping, watched

_MOST_EPOCHS = 50  # with validation, unless the user says otherwise


def most_epochs(options: TrainOptions, validated: bool) -> int:
    optimizer = optimizer_of(options)
    if not optimizer.online or optimizer.single_pass:
        return 1  # a solver's passes all count as one
    return options.epochs or (_MOST_EPOCHS if validated else 1)


@dataclass(frozen=True)
class Trainer:
    """Trains from the model's checkpoint if it has one, and leaves the model at its best epoch.

    `fit_epoch` finishes the epoch of the checkpoint that it is given, keeps that up to date, and
    returns any metrics of its own.
    """

    model: TrainedModel
    fit_epoch: Callable[[Checkpoint], Metrics]
    validate: Callable[[TrainedModel], Metrics] | None = None
    callbacks: Callbacks = NO_CALLBACKS

    def fit(self) -> TrainedModel:
        for _ in self.epochs():
            pass
        return self.model

    def epochs(self) -> Iterator[None]:
        """`fit`, with a pause after each epoch but the last."""
        model, history, validated = self.model, self.model.history, self.validate is not None
        at = model.checkpoint = model.checkpoint or Checkpoint(validated=validated)
        if self.validate is not None and at.best is not None:
            self._check_same_rows(self.validate(dataclasses.replace(model, parameters=at.best)))
        best_passes = history.passes - (at.epoch - 1 - history.best_epoch)
        while True:
            self._run_epoch(at)
            history.best_epoch, last = at.epoch, at.epoch >= most_epochs(model.options, validated)
            last |= bool(history.epochs[-1].get("converged"))
            if validated and at.epoch > 1:
                history.best_epoch, stalled = EarlyStopping.of(model.options, history.epochs)
                last |= stalled
            if history.best_epoch == at.epoch:
                best_passes = history.passes
                at.best = None  # freed before its successor is made
                at.best = model.parameters.copy() if validated and not last else None
            if last:
                break
            yield
            at = model.checkpoint = Checkpoint(
                at.epoch + 1, digest=at.digest, validated=validated, shards=at.shards, best=at.best
            )
        if at.best is not None:
            model.parameters, history.passes = at.best, best_passes
        model.checkpoint = None

    def _run_epoch(self, at: Checkpoint) -> None:
        started = time.perf_counter()
        own = self.fit_epoch(at)
        seconds = time.perf_counter() - started
        metrics = {"epoch": at.epoch, "rows": at.rows, "train_loss": at.mean_loss} | own
        if self.validate is not None:
            metrics |= self.validate(self.model)
        self.model.history.epochs.append(metrics)
        self.callbacks.on_epoch({**metrics, "seconds": seconds})

    def _check_same_rows(self, metrics: Mapping[str, Any]) -> None:
        """`metrics` are those of a checkpoint's best epoch, taken again."""
        options, then = self.model.options, self.model.history.best
        before, now = watched(options, then) or 0, watched(options, metrics) or 0
        if not math.isclose(before, now, rel_tol=1e-5):
            raise DataError(
                "--valid does not hold the rows that judged the checkpoint's epochs. Give the same "
                "rows, or start afresh without --resume."
            )
