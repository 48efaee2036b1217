"""Judging a model on held-out rows after each epoch, and knowing when to stop."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ctrlr.config.train import TrainOptions
from ctrlr.data.block import Source
from ctrlr.data.feature_map import FeatureMap
from ctrlr.data.spool import Spool
from ctrlr.data.windows import Rows, Window, rows_of
from ctrlr.errors import DataError
from ctrlr.inference.predictor import check_fields, raw_margins
from ctrlr.metrics.accumulators import new_accumulator
from ctrlr.models.layout import Layout
from ctrlr.models.trained import Model
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.threads import ordered_map

log = logging.getLogger(__name__)

MOST_EPOCHS = 50  # with validation, unless the user says otherwise
_CLEAR_GAIN = 2e-5  # of the figure; a smaller one is kept, but earns no more patience


class Validation:
    """The rows are parsed once, when training has seen all its features."""

    def __init__(self, source: Source, spool: Spool, threads: int) -> None:
        self.name = source.name
        self._spool, self._threads = spool, threads
        blocks = source.blocks()
        # Unreadable or empty data should fail now, not after the first epoch.
        self._unread = itertools.chain([next(blocks)], blocks)

    def read(self, features: FeatureMap, layout: Layout) -> Spool:
        for block in self._unread:
            rows = rows_of(block, features)
            check_fields(layout, rows, self.name)
            self._spool.append(Window(rows, 0))
        return self._spool

    def metrics(self, model: Model) -> dict[str, Any]:
        spool = self.read(model.features, model.parameters.layout)
        metrics = figures_on(model, (window.rows for window in spool), self._threads)
        check_judges(model.options, metrics, self.name)
        known = (np.isin(window.rows.labels, model.classes).all() for window in spool)
        if model.classes and not model.history.epochs and not all(known):
            log.warning("%s: its log loss leaves out classes that training lacks.", self.name)
        return metrics


class Scored(NamedTuple):
    labels: Array
    margins: Array  # raw
    weights: Array


def figures_on(model: Model, held_out: Iterable[Rows], threads: int) -> dict[str, Any]:
    """The headline figures, each named as in an epoch's record."""

    def score(rows: Rows) -> Scored:
        return Scored(rows.labels, raw_margins(model.parameters, rows), rows.weights)

    return figures_of(model, ordered_map(score, held_out, threads))


def figures_of(model: Model, scored: Iterable[Scored]) -> dict[str, Any]:
    accumulator = new_accumulator(model.options.loss, model.classes or None)
    for labels, margins, weights in scored:
        corrected = model.corrected(margins, calibrated=False)
        accumulator.add(labels, corrected, None if (weights == 1).all() else weights)
    return {f"valid_{name}": figure for name, figure in accumulator.headline().items()}


def check_judges(options: TrainOptions, metrics: Mapping[str, Any], name: str) -> None:
    if watched(options, metrics) is None:
        raise DataError("it has only one class or no weight, so it cannot judge.", name)


def watched(options: TrainOptions, metrics: Mapping[str, Any]) -> float | None:
    """The figure that decides, signed so that lower is better."""
    if options.loss == "squared":
        name = "valid_rmse"
    elif options.metric == "auc" or options.loss in ("hinge", "perceptron"):
        name = "valid_auc"
    else:
        name = "valid_log_loss"
    figure: float | None = metrics[name]
    return -figure if figure is not None and name == "valid_auc" else figure


@dataclasses.dataclass(frozen=True)
class Standing:
    best_epoch: int
    out_of_patience: bool


def standing(options: TrainOptions, epochs: Sequence[Mapping[str, Any]]) -> Standing:
    best = mark = math.inf
    best_epoch = marked_epoch = 0
    for number, epoch in enumerate(epochs, 1):
        figure = watched(options, epoch)
        assert figure is not None
        if figure < best:
            best, best_epoch = figure, number
        if figure + _CLEAR_GAIN * abs(figure) < mark:
            mark, marked_epoch = figure, number
    return Standing(best_epoch, len(epochs) - marked_epoch >= options.patience)
