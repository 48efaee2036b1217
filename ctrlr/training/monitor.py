"""Signs that a run is going wrong, which its user could not see from the model."""

import logging
import math
from dataclasses import dataclass

import numpy as np

from ctrlr.config.train import BINARY_LOSSES
from ctrlr.data.windows import Window
from ctrlr.errors import DataError, ModelError
from ctrlr.models.trained import Model

log = logging.getLogger(__name__)

_STRETCH = 4096  # rows


@dataclass
class Seen:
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
    def of(cls, window: Window) -> "Seen":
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

    def add(self, later: "Seen") -> None:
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

    def __init__(self, model: Model, name: str) -> None:
        self.seen = Seen()
        self._model, self._name = model, name

    def see(self, window: Window) -> None:
        self.seen.add(Seen.of(window))

    def after_reading(self) -> None:
        options, seen = self._model.options, self.seen
        if not seen.weight:
            raise DataError(
                "every row has a weight of 0, so there is nothing to learn.", self._name
            )
        if options.loss == "squared":
            return
        if not seen.changes and seen.rows > 1:
            log.warning("%s: every row has the same label.", self._name)
            return
        rate = seen.clicks / seen.rows if options.loss in BINARY_LOSSES else 0.5
        by_chance = 2 * rate * (1 - rate) * seen.rows
        unmixed = seen.windows > 1 or not options.shuffle
        in_steps = options.optimizer not in ("lbfgs", "exact") and options.batch_size != "all"
        long_runs = seen.rows > seen.changes * (_STRETCH if options.shuffle else 50)
        if in_steps and unmixed and long_runs and seen.changes < by_chance / 10:
            log.warning(
                "%s: the rows are sorted by label, so the model leans to the last ones. "
                "Shuffle them first, as `ctrlr split` does.",
                self._name,
            )

    def after_training(self, loss: float) -> None:
        """Compare the training loss with that of a model which predicts nothing."""
        model, kind, seen = self._model, self._model.options.loss, self.seen
        if kind == "perceptron" or not seen.weight:
            return
        idle = {
            "logistic": math.log(2),
            "hinge": 1.0,
            "squared": seen.squares / seen.weight / 2,
            "softmax": math.log(max(2, len(model.classes))),
        }[kind]
        if idle and loss > 1000 * idle:
            raise ModelError(f"Training diverged: its loss is {loss:.3g}. Lower --lr, or omit it.")
        if idle and loss > 2 * idle and seen.rows >= 100:
            log.warning("the training loss of %.3g is worse than guessing. Lower --lr.", loss)
