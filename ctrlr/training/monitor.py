"""Signs that a run is going wrong, which its user could not see from the model."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ctrlr.config.train import TrainOptions
from ctrlr.data.block import Labels
from ctrlr.data.windows import Window
from ctrlr.errors import DataError, ModelError
from ctrlr.losses.base import loss_of
from ctrlr.models.trained import TrainedModel
from ctrlr.optim.base import optimizer_of
from ctrlr.training.doubts import ThinnedRows, doubts
from ctrlr.training.solving import report

log = logging.getLogger(__name__)

_STRETCH = 4096  # rows


@dataclass
class LabelStats:
    """Sums over rows, in their order."""

    rows: int = 0
    windows: int = 0
    changes: int = 0  # of label, from one row to the next
    clicks: int = 0
    weight: float = 0.0
    squares: float = 0.0  # of the labels
    first_label: float = math.nan
    last_label: float = math.nan

    @classmethod
    def of(cls, window: Window) -> "LabelStats":
        labels, weights = window.rows.labels, window.rows.weights
        return cls(
            rows=len(window),
            windows=1,
            changes=int(np.count_nonzero(labels[1:] != labels[:-1])),
            clicks=int(np.count_nonzero(labels)),
            weight=float(weights.sum(dtype=np.float64)),
            squares=float((labels * labels * weights).sum()),
            first_label=float(labels[0]),
            last_label=float(labels[-1]),
        )

    def add(self, later: "LabelStats") -> None:
        if not later.rows:
            return
        if not self.rows:
            self.first_label = self.last_label = later.first_label
        self.rows += later.rows
        self.windows += later.windows
        self.changes += later.changes + (later.first_label != self.last_label)
        self.clicks += later.clicks
        self.weight += later.weight
        self.squares += later.squares
        self.last_label = later.last_label


class TrainingMonitor:
    """Sees each window of a run once."""

    def __init__(self, options: TrainOptions, name: str) -> None:
        self.seen = LabelStats()
        self._options, self._name, self._thinned = options, name, ThinnedRows()

    def watching(self, windows: Iterable[Window]) -> Iterator[Window]:
        for window in windows:
            self.seen.add(LabelStats.of(window))
            self._thinned.add(window)
            yield window
        self.after_reading()

    def before_training(self, negatives_kept: float) -> None:
        log_odds = loss_of(self._options).log_odds
        if self._options.positive_weight != 1 and log_odds:
            log.warning(
                "--positive-weight shifts predictions on purpose, and that is not undone. "
                "For true click rates, run `ctrlr calibrate` afterwards."
            )
        if negatives_kept != 1 and not log_odds:
            log.warning("only the logistic loss can correct for the sampling of non-clicks.")

    def after_reading(self) -> None:
        options, seen, loss = self._options, self.seen, loss_of(self._options)
        if not seen.weight:
            raise DataError(
                "every row has a weight of 0, so there is nothing to learn.", self._name
            )
        if loss.labels is Labels.REAL:
            return
        if not seen.changes and seen.rows > 1:
            log.warning("%s: every row has the same label.", self._name)
            return
        rate = seen.clicks / seen.rows if loss.binary else 0.5
        by_chance = 2 * rate * (1 - rate) * seen.rows
        unmixed = seen.windows > 1 or not options.shuffle
        in_steps = optimizer_of(options).online and options.batch_size != "all"
        long_runs = seen.rows > seen.changes * (_STRETCH if options.shuffle else 50)
        if in_steps and unmixed and long_runs and seen.changes < by_chance / 10:
            log.warning(
                "%s: the rows are sorted by label, so the model leans to the last ones. "
                "Shuffle them first with `ctrlr split --random`.",
                self._name,
            )

    def after_training(self, model: TrainedModel) -> None:
        """Compare the model with one that predicts nothing."""
        if not model.optimizer.online:
            report(model)
        elif model.history.best.get("converged"):
            log.info("The data is small, so the model is its exact optimum.")
        seen, loss = self.seen, model.history.best["train_loss"]
        null = model.loss.null_loss(seen.squares / seen.weight, len(model.classes))
        if null and loss > 1000 * null:
            raise ModelError(f"Training diverged: its loss is {loss:.3g}. Lower --lr, or omit it.")
        if null and loss > 2 * null and seen.rows >= 100:
            log.warning("the training loss of %.3g is worse than guessing. Lower --lr.", loss)
        elif model.loss.log_odds and seen.rows >= 100 and seen.changes:
            for doubt in doubts(model, seen.squares, seen.weight, self._thinned.parts):
                log.warning("%s: %s", self._name, doubt)
