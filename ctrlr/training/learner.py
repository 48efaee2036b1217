"""Learning from one window after another: growth, rates, shuffling, and the steps themselves."""

import math
from typing import Protocol

import numpy as np

from ctrlr import limits
from ctrlr.config.train import BINARY_LOSSES, NETWORKS, TrainOptions
from ctrlr.data.windows import Rows, Window
from ctrlr.errors import DataError, ModelError, UsageError
from ctrlr.inference.predictor import check_fields
from ctrlr.losses import LOSSES
from ctrlr.models.loop import learn_rows
from ctrlr.models.parameters import Parameters, Rates
from ctrlr.models.trained import Model
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.threads import ordered_map
from ctrlr.training.shuffling import learning_order

_LONGEST_CLOCK = 1 << 23  # a float32 counts exactly up to twice this


class Steps(Protocol):
    """A way to turn rows into steps. It advances the parameters' clock."""

    @property
    def grain(self) -> int:
        """A window may be learned in several calls, if they are cut at multiples of this."""

    def learn(self, rows: Rows, order: Array, summed: float) -> float:
        """Returns `summed` plus the rows' weighted loss, rounded alike wherever calls are cut."""

    def finish_epoch(self) -> None: ...


class RowSteps:
    """A step for each row. With several threads they share the table without locks (Hogwild)."""

    grain = 1

    def __init__(self, parameters: Parameters, threads: int) -> None:
        self._parameters, self._threads = parameters, threads

    def learn(self, rows: Rows, order: Array, summed: float) -> float:
        parameters, threads = self._parameters, self._threads
        model, loss = parameters.bind(), LOSSES[parameters.options.loss]

        def run(thread: int) -> float:
            # Runs, not strides: clicks are spread evenly, so a stride could take them all.
            share, clock = np.array_split(order, threads)[thread], parameters.clock + thread
            scratch, start = parameters.scratch_for(rows), 0.0 if thread else summed
            return learn_rows(model, loss, rows, share, clock, threads, scratch, start)

        total = sum(ordered_map(run, range(threads), threads))
        parameters.clock += len(order)
        return total

    def finish_epoch(self) -> None:
        """Nothing is ever pending."""


def _steps_for(model: Model, threads: int, hogwild: bool) -> Steps:
    parameters = model.parameters
    if parameters.options.in_batches:
        from ctrlr.training.batches import BatchSteps

        return BatchSteps(model, threads)
    if parameters.options.model in NETWORKS:
        from ctrlr.training.network import NetworkSteps

        return NetworkSteps(parameters, threads)
    return RowSteps(parameters, threads if hogwild else 1)


def rates_at(options: TrainOptions, passes: int, rows: int) -> Rates:
    """For options with nothing left to pick, after that many passes and distinct rows."""

    def penalty(on_mean: float | None, on_sum: float | None) -> float:
        return (on_sum or 0.0) / rows if on_mean is None else on_mean

    slowing = 1 + options.lr_decay * passes
    lr, l2 = (options.lr or 1.0) / slowing, penalty(options.l2, options.l2_sum)
    rates = Rates(
        lr=lr,
        l2=l2,
        l1=penalty(options.l1, options.l1_sum),
        factor_lr=lr if options.factor_lr is None else options.factor_lr / slowing,
        layer_lr=lr / 10 if options.layer_lr is None else options.layer_lr / slowing,
        factor_l2=l2 if options.factor_l2_sum is None else options.factor_l2_sum / rows,
    )
    if options.optimizer == "sgd" and max(lr * l2, rates.factor_lr * rates.factor_l2) >= 1:
        raise UsageError("With sgd, the rate times λ must be below 1. Lower one of them.")
    return rates


def take_in(model: Model, window: Window, name: str) -> None:
    """Count a window that is new to the model, and make room for its features and classes."""
    parameters, history, labels = model.parameters, model.history, window.rows.labels
    check_fields(parameters.layout, window.rows, name)
    if model.options.loss == "softmax":
        add_classes(model, labels, name)
    elif model.options.loss in BINARY_LOSSES:
        history.positives += int(np.count_nonzero(labels))
    parameters.add_features(model.features.ids[: window.slot_count])
    history.rows += len(window)


def add_classes(model: Model, labels: Array, name: str) -> None:
    """Give a softmax model an output for each label that has none yet."""
    classes = np.union1d(np.array(model.classes, np.int64), labels.astype(np.int64))
    if len(classes) > limits.CLASSES:
        cause = f"it has more than the limit of {limits.CLASSES:,} classes."
        raise DataError(f"{cause} For real labels use --loss squared.", name)
    if len(classes) > len(model.classes):
        model.parameters.add_outputs(classes.searchsorted(model.classes), len(classes))
        model.classes = tuple(classes.tolist())


def as_learned(model: Model, rows: Rows) -> Rows:
    """The rows with classes as places, and with --positive-weight in their weights."""
    options = model.options
    if options.loss == "softmax":
        return rows._replace(labels=np.searchsorted(model.classes, rows.labels).astype(np.float64))
    if options.positive_weight != 1:
        factors = np.where(rows.labels == 1, np.float32(options.positive_weight), np.float32(1))
        return rows._replace(weights=rows.weights * factors)
    return rows


class Learner:
    """Trains a model whose options have nothing left to pick."""

    def __init__(self, model: Model, threads: int = 1, hogwild: bool = False) -> None:
        self.model = model
        self._steps = _steps_for(model, threads, hogwild)
        self.grain = self._steps.grain

    def begin(self, window: Window, number: int, again: bool = False) -> tuple[Rows, Array]:
        """The rows of an epoch's window of that number, and their order. It is taken in already.

        `again` is for a window that a checkpoint cut short.
        """
        model, history, options = self.model, self.model.history, self.model.options
        # λ follows the rows in leaps, since each change costs a pass over the table.
        if history.rows >= 2 * history.penalty_rows:
            history.penalty_rows = history.rows
        model.parameters.set_rates(rates_at(options, history.passes, history.penalty_rows))
        if model.parameters.clock > _LONGEST_CLOCK and not again:
            model.parameters.settle()
        order = learning_order(options, window.rows.labels, history.passes, number)
        return as_learned(model, window.rows), order

    def learn(self, rows: Rows, order: Array, summed: float = 0.0) -> float:
        """Returns `summed` plus the rows' weighted loss."""
        summed = self._steps.learn(rows, order, summed)
        if not math.isfinite(summed):
            raise ModelError("Training diverged: the loss is no longer finite. Lower --lr.")
        return summed

    def finish_epoch(self) -> None:
        self._steps.finish_epoch()
        self.model.history.passes += 1
        self.model.history.penalty_rows = self.model.history.rows
