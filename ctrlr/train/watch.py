"""Signs that a run is going wrong, which its user could not see from the model."""

import logging
import math

import numpy as np

from ctrlr.config.train import BINARY_LOSSES
from ctrlr.dataset.windows import Window
from ctrlr.errors import DataError, ModelError
from ctrlr.store.model import Model

log = logging.getLogger(__name__)

_STRETCH = 4096  # rows


class Watch:
    """Sees each window of a run once."""

    def __init__(self, model: Model, name: str) -> None:
        self._model, self._name = model, name
        self._rows = self._windows = self._changes = 0
        self._clicks = self._weight = self._squares = 0.0
        self._last_label = math.nan

    def see(self, window: Window) -> None:
        labels, weights = window.rows.labels, window.rows.weights
        self._rows += len(window)
        self._windows += 1
        self._weight += float(weights.sum(dtype=np.float64))
        self._clicks += int(np.count_nonzero(labels))
        self._changes += int(np.count_nonzero(labels[1:] != labels[:-1]))
        self._changes += labels[0] != self._last_label and self._windows > 1
        self._last_label = labels[-1]
        if self._model.options.loss == "squared":
            self._squares += float(np.dot(labels * weights, labels))

    def after_reading(self) -> None:
        options = self._model.options
        if not self._weight:
            raise DataError(
                "every row has a weight of 0, so there is nothing to learn.", self._name
            )
        if options.loss == "squared":
            return
        if not self._changes and self._rows > 1:
            log.warning("%s: every row has the same label.", self._name)
            return
        rate = self._clicks / self._rows if options.loss in BINARY_LOSSES else 0.5
        by_chance = 2 * rate * (1 - rate) * self._rows
        unmixed = self._windows > 1 or not options.shuffle
        in_steps = options.optimizer not in ("lbfgs", "exact") and options.batch_size != "all"
        long_runs = self._rows > self._changes * (_STRETCH if options.shuffle else 50)
        if in_steps and unmixed and long_runs and self._changes < by_chance / 10:
            log.warning(
                "%s: the rows are sorted by label, so the model leans to the last ones. "
                "Shuffle them first, as `ctrlr split` does.",
                self._name,
            )

    def after_training(self, loss: float) -> None:
        """Compare the training loss with that of a model which predicts nothing."""
        model, kind = self._model, self._model.options.loss
        if kind == "perceptron" or not self._weight:
            return
        idle = {
            "logistic": math.log(2),
            "hinge": 1.0,
            "squared": self._squares / self._weight / 2,
            "softmax": math.log(max(2, len(model.classes))),
        }[kind]
        if idle and loss > 1000 * idle:
            raise ModelError(f"Training diverged: its loss is {loss:.3g}. Lower --lr, or omit it.")
        if idle and loss > 2 * idle and self._rows >= 100:
            log.warning("the training loss of %.3g is worse than guessing. Lower --lr.", loss)
