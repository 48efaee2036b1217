"""Learning from one window after another: growth, rates, shuffling, and the steps themselves."""

import math

import numpy as np

from ctrlr.config.train import TrainOptions
from ctrlr.data.windows import Rows, Window, merge_repeated_rows
from ctrlr.errors import ModelError
from ctrlr.losses.base import as_learned, loss_of
from ctrlr.models.base import check_fields
from ctrlr.models.trained import TrainedModel
from ctrlr.optim.base import Rates
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import kernel, u64
from ctrlr.runtime.randomness import permutation

_LONGEST_CLOCK = 1 << 23  # a float32 counts exactly up to twice this


def learning_order(options: TrainOptions, labels: Array, passes: int, window: int) -> Array:
    """Random, but with the clicks spread evenly.

    A model leans towards the last rows that it saw. After a plain shuffle, a chance run of clicks
    near the end shifts every prediction, which on small data costs more than a poor rate does.
    """
    if not options.shuffle:
        return np.arange(len(labels), dtype=np.int32)
    order = permutation(len(labels), options.seed, passes, window)
    if loss_of(options).binary:
        _spread_clicks(order, labels, np.empty_like(order))
    return order


@kernel
def _spread_clicks(order: Array, labels: Array, apart: Array) -> None:
    rows = len(order)
    clicks, others = 0, rows - 1
    for row in order:
        apart[u64(clicks)] = apart[u64(others)] = row  # no branch to mispredict
        clicked = labels[u64(row)] == 1
        clicks += clicked
        others -= not clicked
    front, back, due = 0, rows - 1, rows // 2
    for place in range(rows):
        due += clicks
        clicked = due >= rows
        order[u64(place)] = apart[u64(front if clicked else back)]
        due -= rows * clicked
        front += clicked
        back -= not clicked


def grow(model: TrainedModel, window: Window, name: str) -> None:
    """Count a window that is new to the model, and make room for its features and classes."""
    parameters, history, labels = model.parameters, model.history, window.rows.labels
    check_fields(parameters.layout, window.rows, name)
    count_labels(model, labels, int(np.count_nonzero(labels)), name)
    parameters.add_features(model.features.ids[: window.slot_count])
    if not history.rows:
        rows = as_learned(window.rows, model.options, model.classes)
        model.optimizer.start(model.options, parameters.table, rows)
    history.rows += len(window) * (not history.earlier_epochs)


def count_labels(model: TrainedModel, labels: Array, clicks: int, name: str) -> None:
    if model.loss.multiclass:
        model.parameters.add_classes(labels, name)
    elif model.loss.binary:
        model.history.positives += clicks * (not model.history.earlier_epochs)


class Learner:
    """Trains a model whose options have nothing left to pick."""

    def __init__(self, model: TrainedModel, threads: int = 1) -> None:
        self.model = model
        self._steps = model.spec.steps(model.parameters, threads)

    @property
    def grain(self) -> int:
        return self._steps.grain

    def begin(
        self, window: Window, number: int, again: bool = False, reading: bool = False
    ) -> tuple[Rows, Array]:
        """The rows of an epoch's window of that number, and their order. `grow` has seen it.

        `again` is for a window that a checkpoint cut short.
        """
        before = self.model.history
        self.model.parameters.epoch = before.earlier_epochs + len(before.epochs) + 1
        if not again:
            self._adapt()
        model, history, options = self.model, self.model.history, self.model.options
        # λ follows the rows in leaps, since each change costs a pass over the table.
        if history.rows >= 2 * history.penalty_rows:
            history.penalty_rows = history.rows
        model.parameters.set_rates(Rates.at(options, history.passes, history.penalty_rows))
        if model.parameters.clock > _LONGEST_CLOCK and not again:
            model.parameters.flush_decay()
        order = learning_order(options, window.rows.labels, history.passes, number)
        rows = as_learned(window.rows, options, model.classes)
        rows = merge_repeated_rows(rows) if model.optimizer.self_tuning else rows
        self._steps.begin(rows, history.rows, reading)
        return rows, order

    def learn(self, rows: Rows, order: Array, summed: float = 0.0) -> float:
        """Returns `summed` plus the rows' weighted loss."""
        summed = self._steps.learn(rows, order, summed)
        if not math.isfinite(summed):
            raise ModelError("Training diverged: the loss is no longer finite. Lower --lr.")
        return summed

    def finish_epoch(self) -> None:
        self._steps.finish_epoch()
        self._adapt()
        self.model.history.passes += 1
        self.model.history.penalty_rows = self.model.history.rows

    def _adapt(self) -> None:
        """Only rows that are new to the model can judge its options."""
        model, parameters = self.model, self.model.parameters
        if not (model.history.epochs or model.history.earlier_epochs):
            names, table = model.history.picked, parameters.table
            changed = model.optimizer.adapt(model.options, names, table, parameters.evidence)
            parameters.options = model.options.replace(**changed)
