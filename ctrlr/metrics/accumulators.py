"""Accumulators that take scored rows block by block and give the metrics for their loss.

No metric depends on where the blocks end.
"""

import abc
import math
from collections.abc import Callable, Sequence

import numpy as np

from ctrlr.metrics import click_sums
from ctrlr.metrics.columns import added_in_order
from ctrlr.metrics.ranking import Ranking, RankingBuilder
from ctrlr.metrics.results import (
    NO_PROBABILITY,
    NO_WEIGHT,
    Metrics,
    Undefined,
    ratio,
    settled,
    whole_if_possible,
)
from ctrlr.metrics.scales import Scale
from ctrlr.runtime.arrays import Array


class MetricAccumulator(abc.ABC):
    HEADLINE: tuple[str, ...]

    def __init__(self) -> None:
        self.rows = 0

    def add(self, labels: Array, margins: Array, weights: Array | None = None) -> None:
        self.add_outcomes(labels, self.outcomes(labels, margins), weights)

    def headline(self) -> Metrics:
        """The few metrics that judge an epoch. An undefined one is None."""
        metrics = self.metrics()
        return {key: metrics[key] for key in self.HEADLINE}

    def outcomes(self, labels: Array, margins: Array) -> Array:
        """The least that must be kept of each row's margins to add it later."""
        return margins

    @abc.abstractmethod
    def add_outcomes(self, labels: Array, outcomes: Array, weights: Array | None) -> None: ...

    @abc.abstractmethod
    def row_losses(self, labels: Array, outcomes: Array) -> Array | Undefined:
        """The loss of each row, by which two models are compared. NaN where it has none."""

    @abc.abstractmethod
    def metrics(self) -> Metrics:
        """Everything that `eval --json` prints for these rows."""


class ClickAccumulator(MetricAccumulator):
    """Labels are 0 or 1. With `counts`, a row of weight n stands for n impressions."""

    def __init__(
        self,
        scale: Scale = Scale.LOGIT,
        threshold: float | None = None,
        at: int | None = None,
        counts: bool = False,
    ) -> None:
        super().__init__()
        self.scale, self._at, self._counts = scale, at, counts
        even_odds = 0.5 if scale.gives_probabilities else 0.0
        self._threshold = even_odds if threshold is None else threshold
        self._positives = 0
        self._builder = RankingBuilder()

    def add_outcomes(self, labels: Array, outcomes: Array, weights: Array | None) -> None:
        clicked = labels > 0
        self.rows += len(labels)
        self._positives += int(np.count_nonzero(clicked))
        self._builder.add(clicked, outcomes, weights)

    def row_losses(self, labels: Array, outcomes: Array) -> Array | Undefined:
        if not self.scale.gives_probabilities:
            return NO_PROBABILITY
        return np.where(labels > 0, *self.scale.log_losses(outcomes))

    def headline(self) -> Metrics:
        ranking = self.ranking()
        sums = [click_sums.Auc(ranking), click_sums.LogLoss(ranking, self.scale)]
        if not self.scale.gives_probabilities:
            return {"auc": settled(self._walk(ranking, sums))["auc"]}
        found = self._walk(ranking, [*sums, click_sums.Reliability(ranking, self.scale)])
        found = settled(found | self._sizes(ranking))
        return {key: found[key] for key in ("auc", "log_loss", "weight", "ctr", "mean_prediction")}

    def metrics(self) -> Metrics:
        ranking = self.ranking()
        sums = [
            click_sums.Auc(ranking),
            click_sums.LogLoss(ranking, self.scale),
            click_sums.AveragePrecision(ranking),
            click_sums.Confusion(ranking, self._threshold),
            click_sums.BestF1(ranking, self.scale),
            *([] if self._at is None else [click_sums.TopK(ranking, self._at)]),
            click_sums.Reliability(ranking, self.scale),
        ]
        return settled(self._sizes(ranking) | self._walk(ranking, sums))

    def _sizes(self, ranking: Ranking) -> Metrics:
        clicks, total = ranking.clicks.weight, ranking.clicks.weight + ranking.others.weight
        return {
            "rows": whole_if_possible(total) if self._counts else self.rows,
            "positives": whole_if_possible(clicks) if self._counts else self._positives,
            "weight": whole_if_possible(total),
            "ctr": ratio(clicks, total, NO_WEIGHT),
        }

    def curves(self) -> dict[str, Array]:
        """`recall`, `false_positive_rate` and `precision`; nothing if there is one class only."""
        ranking = self.ranking()
        return self._walk(ranking, [click_sums.Curves(ranking)])

    def ranking(self) -> Ranking:
        return self._builder.ranking(self._counts)

    def _walk(self, ranking: Ranking, sums: Sequence[click_sums.RankingSums]) -> Metrics:
        # The margins of a diverged model give NaN metrics, which its trainer then reports.
        with np.errstate(invalid="ignore", over="ignore"):
            for levels in ranking.walk():
                predictions = self.scale.predictions(levels.scores)
                for each in sums:
                    each.add(levels, predictions)
        return {key: value for each in sums for key, value in each.metrics().items()}


class RegressionAccumulator(MetricAccumulator):
    HEADLINE = ("rmse",)

    def __init__(self, predict: Callable[[Array], Array]) -> None:
        super().__init__()
        self._predict = predict
        self._origin: float | None = None  # sums about a real label do not cancel
        self._sums = [0.0] * 5

    def outcomes(self, labels: Array, margins: Array) -> Array:
        return self._predict(margins)

    def add_outcomes(self, labels: Array, outcomes: Array, weights: Array | None) -> None:
        self.rows += len(labels)
        weights = np.ones(len(labels)) if weights is None else weights
        if self._origin is None and weights.any():
            self._origin = float(labels[np.argmax(weights > 0)])
        errors, shifted = outcomes - labels, labels - (self._origin or 0.0)
        with np.errstate(invalid="ignore", over="ignore"):
            terms = np.ones(1), errors * errors, np.abs(errors), shifted, shifted * shifted
            self._sums = [
                added_in_order(total, weights * term)
                for total, term in zip(self._sums, terms, strict=True)
            ]

    def row_losses(self, labels: Array, outcomes: Array) -> Array:
        losses: Array = (outcomes - labels) ** 2
        return losses

    def metrics(self) -> Metrics:
        weight, squared, absolute, first, second = self._sums
        metrics: Metrics = {"rows": self.rows, "weight": whole_if_possible(weight)}
        if not weight:
            return settled(metrics | dict.fromkeys(("rmse", "mse", "mae", "r2"), NO_WEIGHT))
        variation = second - first * first / weight
        mse = squared / weight
        metrics |= {"rmse": math.sqrt(mse), "mse": mse, "mae": absolute / weight}
        metrics["r2"] = (
            1 - squared / variation if variation > 0 else Undefined("all labels are equal")
        )
        return settled(metrics)


class ClassAccumulator(MetricAccumulator):
    """A label that the model does not know is always missed, and has no log loss."""

    HEADLINE = ("accuracy", "log_loss")

    def __init__(self, classes: Sequence[float] | Array) -> None:
        super().__init__()
        self._classes = np.asarray(classes, np.float64)
        self._order = np.argsort(self._classes)
        self._actual, self._predicted, self._right = np.zeros((3, len(self._classes) + 1))
        self._loss = 0.0
        self._unknown_rows = 0
        self._unknown_labels = np.empty(0)

    def _places(self, labels: Array) -> Array:
        """Each label's column of the margins, or one past the last."""
        found = np.searchsorted(self._classes, labels, sorter=self._order)
        places = self._order[np.minimum(found, len(self._classes) - 1)]
        return np.where(self._classes[places] == labels, places, len(self._classes))

    def outcomes(self, labels: Array, margins: Array) -> Array:
        places = self._places(labels)
        known = places < len(self._classes)
        with np.errstate(invalid="ignore"):
            shifted = margins - margins.max(axis=1, keepdims=True)
        own = shifted[np.arange(len(labels)), places * known]
        losses = np.where(known, np.log(np.exp(shifted).sum(axis=1)) - own, 0.0)
        return np.column_stack((margins.argmax(axis=1), losses))

    def add_outcomes(self, labels: Array, outcomes: Array, weights: Array | None) -> None:
        self.rows += len(labels)
        weights = np.ones(len(labels)) if weights is None else weights.astype(np.float64)
        actual, predicted = self._places(labels), outcomes[:, 0].astype(np.intp)
        np.add.at(self._actual, actual, weights)
        np.add.at(self._predicted, predicted, weights)
        np.add.at(self._right, actual, weights * (actual == predicted))
        self._loss = added_in_order(self._loss, weights * outcomes[:, 1])
        unknown = (actual == len(self._classes)) & (weights > 0)
        if unknown.any():
            self._unknown_rows += int(np.count_nonzero(unknown))
            self._unknown_labels = np.union1d(self._unknown_labels, labels[unknown])

    def row_losses(self, labels: Array, outcomes: Array) -> Array:
        return np.where(self._places(labels) < len(self._classes), outcomes[:, 1], np.nan)

    def metrics(self) -> Metrics:
        weight, known = float(self._actual.sum()), float(self._actual[:-1].sum())
        sizes = (self._actual + self._predicted)[:-1]
        f1 = 2 * self._right[:-1][sizes > 0] / sizes[sizes > 0]
        none_known = Undefined("the model knows none of these labels") if weight else NO_WEIGHT
        return settled(
            {
                "rows": self.rows,
                "weight": whole_if_possible(weight),
                "accuracy": ratio(self._right.sum(), weight, NO_WEIGHT),
                "log_loss": ratio(self._loss, known, none_known),
                "macro_f1": ratio(f1.sum(), len(f1) + len(self._unknown_labels), NO_WEIGHT),
                "unknown_label_rows": self._unknown_rows,
            }
        )
