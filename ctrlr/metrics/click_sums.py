"""What one walk down a ranking gathers. Each class here takes its pieces in turn."""

import math

import numpy as np

from ctrlr.metrics.ranking import Levels, Ranking, run_starts
from ctrlr.metrics.results import (
    NO_CLICK,
    NO_PROBABILITY,
    NO_WEIGHT,
    ONLY_CLICKS,
    Z_95,
    Metrics,
    Undefined,
    interval,
    ratio,
    whole_if_possible,
)
from ctrlr.metrics.scales import Scale
from ctrlr.runtime.arrays import Array

_TOO_FEW = Undefined("an interval needs two clicks and two non-clicks")
_RELIABILITY_BINS = 10
_CURVE_STEPS = 500


class RankingSums:
    def __init__(self, ranking: Ranking) -> None:
        self.ranking = ranking
        self.clicks, self.others = ranking.clicks.weight, ranking.others.weight
        self.total = self.clicks + self.others

    @property
    def one_class(self) -> Undefined | None:
        """Why clicks cannot be told from non-clicks, if they cannot."""
        if not self.total:
            return NO_WEIGHT
        return NO_CLICK if not self.clicks else None if self.others else ONLY_CLICKS

    def add(self, levels: Levels, predictions: Array) -> None:
        raise NotImplementedError

    def metrics(self) -> Metrics:
        raise NotImplementedError


class Auc(RankingSums):
    """AUC, with the variance of DeLong et al. (1988).

    A row's placement is the share of the other class that it is ranked wrongly against, a tie
    counting half. Each class's placements average 1 − AUC, and their scatter gives the variance.
    """

    def __init__(self, ranking: Ranking) -> None:
        super().__init__(ranking)
        self._wrong_pairs = 0.0
        self._moments = np.zeros((2, 2))

    def add(self, levels: Levels, predictions: Array) -> None:
        _, clicks, others = levels
        others_ahead = others.above + others.at / 2
        clicks_behind = self.clicks - clicks.above - clicks.at / 2
        self._wrong_pairs += float((clicks.at * others_ahead).sum())
        for side, (own, wrong) in enumerate(((clicks, others_ahead), (others, clicks_behind))):
            weighted = own.squares * wrong
            self._moments[side] += weighted.sum(), (weighted * wrong).sum()

    def metrics(self) -> Metrics:
        if self.one_class:
            return dict.fromkeys(("auc", "auc_interval"), self.one_class)
        miss = self._wrong_pairs / (self.clicks * self.others)
        auc, variance = max(1 - miss, 0.0), 0.0
        sides = zip(self.ranking, (self.others, self.clicks), self._moments.tolist(), strict=True)
        for own, opposed, (first, second) in sides:
            if own.effective_rows <= 1:
                return {"auc": auc, "auc_interval": _TOO_FEW}
            squares = second / opposed**2 - 2 * miss * first / opposed + miss**2 * own.squares
            variance += squares / (own.weight**2 - own.squares)
        return {"auc": auc, "auc_interval": np.clip(interval(auc, variance), 0, 1).tolist()}


class LogLoss(RankingSums):
    """The metrics that take scores as probabilities."""

    def __init__(self, ranking: Ranking, scale: Scale) -> None:
        super().__init__(ranking)
        self._scale = scale
        self._loss = self._predicted = 0.0

    def add(self, levels: Levels, predictions: Array) -> None:
        if self._scale.gives_probabilities:
            if_click, if_not = self._scale.log_losses(levels.scores)
            self._loss += float((levels.clicks.at * if_click + levels.others.at * if_not).sum())
            self._predicted += float(((levels.clicks.at + levels.others.at) * predictions).sum())

    def metrics(self) -> Metrics:
        entropy = -sum(
            part * math.log(part / self.total) for part in (self.clicks, self.others) if part
        )
        metrics = {
            "log_loss": ratio(self._loss, self.total, NO_WEIGHT),
            "normalized_entropy": ratio(self._loss, entropy, self.one_class or NO_WEIGHT),
            "mean_prediction": ratio(self._predicted, self.total, NO_WEIGHT),
            "predicted_over_actual": ratio(self._predicted, self.clicks, NO_CLICK),
        }
        return (
            metrics if self._scale.gives_probabilities else dict.fromkeys(metrics, NO_PROBABILITY)
        )


class AveragePrecision(RankingSums):
    _sum = 0.0

    def add(self, levels: Levels, predictions: Array) -> None:
        found = levels.clicks.down_to
        self._sum += float((levels.clicks.at * found / (found + levels.others.down_to)).sum())

    def metrics(self) -> Metrics:
        return {"average_precision": ratio(self._sum, self.clicks, NO_CLICK)}


class Confusion(RankingSums):
    """A click is predicted where the prediction is above the threshold."""

    def __init__(self, ranking: Ranking, threshold: float) -> None:
        super().__init__(ranking)
        self._threshold = threshold
        self._cells = np.zeros(4)

    def add(self, levels: Levels, predictions: Array) -> None:
        cut = np.count_nonzero(predictions > self._threshold)
        clicks, others = levels.clicks.at, levels.others.at
        self._cells += (
            clicks[:cut].sum(),
            others[:cut].sum(),
            clicks[cut:].sum(),
            others[cut:].sum(),
        )

    def metrics(self) -> Metrics:
        tp, fp, fn, tn = map(whole_if_possible, self._cells.tolist())
        return {
            "threshold": self._threshold,
            "confusion": {"tp": tp, "fp": fp, "fn": fn, "tn": tn},
            "accuracy": ratio(tp + tn, self.total, NO_WEIGHT),
            "precision": ratio(tp, tp + fp, Undefined("no row is above the threshold")),
            "recall": ratio(tp, tp + fn, NO_CLICK),
            "f1": ratio(2 * tp, 2 * tp + fp + fn, Undefined("no click is there or predicted")),
        }


class BestF1(RankingSums):
    """Its threshold lies midway between two predictions, so that rounding it changes little."""

    def __init__(self, ranking: Ranking, scale: Scale) -> None:
        super().__init__(ranking)
        self._scale = scale
        self._last = -math.inf
        self._best = (0.0, 0.0)

    def add(self, levels: Levels, predictions: Array) -> None:
        if not self.clicks:
            return
        higher = np.concatenate(([self._last], predictions[:-1]))
        found = levels.clicks.above
        f1 = 2 * found / (found + levels.others.above + self.clicks)
        f1[higher <= predictions] = 0  # no threshold parts two margins of one probability
        best = int(f1.argmax())
        if f1[best] > self._best[0]:
            low, high = float(predictions[best]), float(higher[best])
            middle = low / 2 + high / 2
            self._best = float(f1[best]), middle if low <= middle < high else low
        self._last = float(predictions[-1])

    def metrics(self) -> Metrics:
        if not self.clicks:
            return dict.fromkeys(("best_f1", "best_f1_threshold"), NO_CLICK)
        f1, threshold = self._best
        below_all = 0.0 if self._scale.gives_probabilities else self._last - 1
        of_all = 2 * self.clicks / (self.total + self.clicks)
        if of_all > f1 and below_all < self._last:
            f1, threshold = of_all, below_all
        return {"best_f1": f1, "best_f1_threshold": threshold}


class TopK(RankingSums):
    """A tie across the K-th place counts in proportion, as a random order would on average."""

    def __init__(self, ranking: Ranking, k: int) -> None:
        super().__init__(ranking)
        self._k = k
        self._found = 0.0

    def add(self, levels: Levels, predictions: Array) -> None:
        _, clicks, others = levels
        room = self._k - (clicks.above + others.above)
        if room[0] > 0:
            self._found += float((clicks.at * np.clip(room / (clicks.at + others.at), 0, 1)).sum())

    def metrics(self) -> Metrics:
        return {
            "k": self._k,
            "precision_at_k": ratio(self._found, min(self._k, self.total), NO_WEIGHT),
            "recall_at_k": ratio(self._found, self.clicks, NO_CLICK),
        }


class Reliability(RankingSums):
    """Bins of equal weight: at a click rate of 0.1%, one bin of equal width would hold all."""

    def __init__(self, ranking: Ranking, scale: Scale) -> None:
        super().__init__(ranking)
        self._scale = scale
        self._sums = np.zeros((4, _RELIABILITY_BINS))
        self._lowest, self._highest = np.ones(_RELIABILITY_BINS), np.zeros(_RELIABILITY_BINS)

    def add(self, levels: Levels, predictions: Array) -> None:
        _, clicks, others = levels
        weights = clicks.at + others.at
        depth = (clicks.above + others.above + weights / 2) * (_RELIABILITY_BINS / self.total)
        bins = np.minimum(depth.astype(np.intp), _RELIABILITY_BINS - 1)
        starts = np.flatnonzero(run_starts(bins))
        terms = weights, clicks.at, weights * predictions, clicks.squares + others.squares
        for sums, term in zip(self._sums, terms, strict=True):
            np.add.at(sums, bins[starts], np.add.reduceat(term, starts))
        np.maximum.at(self._highest, bins[starts], predictions[starts])
        np.minimum.at(self._lowest, bins[starts], np.minimum.reduceat(predictions, starts))

    def metrics(self) -> Metrics:
        if not self._scale.gives_probabilities:
            return {"reliability": NO_PROBABILITY}
        bins = np.vstack((self._lowest, self._highest, self._sums)).T[::-1].tolist()
        table = [
            {
                "lowest": lowest,
                "highest": highest,
                "weight": whole_if_possible(weight),
                "mean_prediction": predicted / weight,
                "ctr": clicks / weight,
                "ctr_interval": _wilson_interval(clicks / weight, weight**2 / squares),
            }
            for lowest, highest, weight, clicks, predicted, squares in bins
            if squares
        ]
        return {"reliability": table}


class Curves(RankingSums):
    """Points of the ROC and precision-recall curves: enough to draw them, however many rows."""

    def __init__(self, ranking: Ranking) -> None:
        super().__init__(ranking)
        self._points: list[Array] = []

    def add(self, levels: Levels, predictions: Array) -> None:
        if self.one_class:
            return
        found, false = levels.clicks.down_to, levels.others.down_to
        steps = np.floor((found / self.clicks + false / self.others) * _CURVE_STEPS)
        # Both ends of each step, so that the straight stretch of a large tie stays straight.
        kept = run_starts(steps)
        kept |= np.roll(kept, -1)
        self._points.append(np.stack((found[kept], false[kept])))

    def metrics(self) -> Metrics:
        if not self._points:
            return {}
        found, false = np.hstack(self._points)
        return {
            "recall": found / self.clicks,
            "false_positive_rate": false / self.others,
            "precision": found / (found + false),
        }


def _wilson_interval(rate: float, rows: float) -> list[float]:
    """Unlike the normal interval, it holds for a bin with few clicks or none."""
    pull = Z_95**2 / rows
    centre = (rate + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * max(rate * (1 - rate), 0.0) + pull**2 / 4) / (1 + pull)
    return [max(centre - reach, 0.0), min(centre + reach, 1.0)]
