"""The last line of defence: reasons to doubt a trained click model."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ctrlr.data.windows import Rows, Window, rows_at
from ctrlr.models import linear
from ctrlr.models.base import ModelSpec
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.randomness import permutation

_PART_ROWS, _MOST_PARTS = 2048, 16
_SLIGHT = 1e-3  # of the loss
_CHANCE_NATS = 4.0  # a gain in summed log loss that luck alone may bring
_FEWEST_OF_A_LABEL = 30  # rows; with fewer, held-out rows flatter a model by chance
_FAR = 6.0  # standard deviations


class ThinnedRows:
    """A few rows from all along a stream: as it grows, every second part is let go."""

    def __init__(self) -> None:
        self.parts: list[Rows] = []
        self._windows, self._stride = 0, 1

    def add(self, window: Window) -> None:
        if self._windows % self._stride == 0:
            share = math.ceil(len(window) * _PART_ROWS / (1 << 16))
            count = len(window) if window.is_short and not self._windows else share
            places = np.sort(permutation(len(window), 0)[: min(count, 8 * _PART_ROWS)])
            self.parts.append(rows_at(window.rows, places))
        self._windows += 1
        if len(self.parts) > _MOST_PARTS:
            self.parts, self._stride = self.parts[::2], 2 * self._stride


class _Outcome(NamedTuple):
    """Weighted sums over some rows."""

    weight: float
    clicks: float
    predicted: float
    loss: float
    variance: float  # of clicks less predicted, by chance

    @classmethod
    def of(cls, model: TrainedModel, spec: ModelSpec, parts: Sequence[Rows]) -> "_Outcome":
        sums = np.zeros(5)
        for rows in parts:
            margins, weights = spec.margins(model.parameters, rows), rows.weights.astype(float)
            losses = np.logaddexp(0, margins) - rows.labels * margins
            chances = np.exp(-np.logaddexp(0, -margins))
            errors = weights * (rows.labels - chances) ** 2
            terms = np.ones(len(weights)), rows.labels, chances, losses, errors
            sums += [(weights * term).sum() for term in terms]
        return cls(*sums.tolist())

    def is_far_off(self, ratio: float) -> bool:
        least, most = sorted((self.clicks, self.predicted))
        return most > ratio * least and most - least > _FAR * math.sqrt(max(self.variance, most))

    def in_words(self) -> str:
        predicted, actual = (each / self.weight for each in (self.predicted, self.clicks))
        return f"the model predicts a click rate of {predicted:.3g}, where it is {actual:.3g}"


def doubts(
    model: TrainedModel, clicks: float, weight: float, sample: Sequence[Rows]
) -> Iterator[str]:
    """`clicks` and `weight` are of all training rows, and `sample` has a few of those."""
    if model.options.positive_weight != 1:
        return  # it is meant to be off, and training has said so
    history = model.history
    best, base = history.best, _entropy(clicks / weight)
    own = _Outcome.of(model, model.spec, sample)
    name, loss, constant, rows = "training", best["train_loss"], base, weight
    if "valid_ctr" in best:
        name, loss, rows = "validation", best["valid_log_loss"], best["valid_weight"]
        constant = _entropy(best["valid_ctr"])
    elif "cv_normalized_entropy" in best:
        name, loss = "cross-validated", base * best["cv_normalized_entropy"]
    elif model.optimizer.online:
        name, loss = "progressive", model.history.epochs[0]["train_loss"]
    rows = min(rows * _rows_per_weight(sample), 100 * best["rows"])
    if constant and loss > constant * (1 - _SLIGHT) - _CHANCE_NATS / rows:
        yield (
            f"the {name} log loss of {loss:.4g} is not clearly below the base rate's "
            f"{constant:.4g}. {_advice(model)}"
        )
    elif (rarer := min(history.positives, history.rows - history.positives)) < _FEWEST_OF_A_LABEL:
        label = "clicks" if rarer == history.positives else "non-clicks"
        yield f"with {label} in only {rarer} rows, the model may be no better than the base rate."
    elif own.weight and own.loss > own.weight * _entropy(own.clicks / own.weight) + 3 * _FAR:
        yield (
            "on the rows that it learned from, the final model is worse than the base rate. If "
            "they are sorted by anything but time, shuffle them with `ctrlr split --random`."
        )
    elif model.spec.has_embeddings and not model.spec.has_layers and own.weight:
        without = _Outcome.of(model, linear.SPEC, sample)
        if without.loss < own.loss * (1 + _SLIGHT):
            yield "the interactions added nothing, so --model linear does as well, and is faster."
    if own.weight and own.is_far_off(1.5):
        yield (
            f"on the rows that it learned from, {own.in_words()}. Unless the rate changed that "
            "much in time, shuffle the rows with `ctrlr split --random`, or leave out --lr."
        )
    elif "valid_ctr" in best:
        counts = (rows * best[key] for key in ("valid_ctr", "valid_mean_prediction"))
        if (held_out := _Outcome(rows, next(counts), next(counts), loss, 0.0)).is_far_off(1.2):
            yield (
                f"on the validation rows {held_out.in_words()}. If non-clicks were sampled, give "
                "--negatives-kept. If the rate has changed, run `ctrlr calibrate` on recent rows."
            )


def _rows_per_weight(sample: Sequence[Rows]) -> float:
    """Weights that are no counts would make a few rows pass for many (Kish)."""
    weights = np.concatenate([np.zeros(0), *(rows.weights for rows in sample)])
    return float(weights.sum() / (weights @ weights)) if (weights % 1).any() else 1.0


def _entropy(rate: float) -> float:
    return -sum(share * math.log(share) for share in (rate, 1 - rate) if share > 0)


def _advice(model: TrainedModel) -> str:
    if model.optimizer.self_tuning and {"lr", "prior_variance"} <= set(model.history.picked):
        return "Check the label and the columns, add rows, or try --model fm or --cross."
    return "Try the default --optimizer with no rate or penalty, and check the label and columns."
