"""Metrics that need every row's own rank: GAUC, and the paired differences of two models."""

import math
from typing import NamedTuple

import numpy as np

from ctrlr.metrics.columns import pieces
from ctrlr.metrics.ranking import run_starts
from ctrlr.metrics.results import Metrics, Undefined, ratio
from ctrlr.runtime.arrays import Array


class Estimate(NamedTuple):
    value: float
    variance: float  # infinite for a single row
    freedom: float  # degrees of it

    def interval(self, miss: float = 0.05) -> list[float]:
        """Student's interval, which misses the truth that share of the time."""
        from scipy.special import stdtrit

        reach = float(stdtrit(self.freedom, 1 - miss / 2)) * math.sqrt(self.variance)
        return [self.value - reach, self.value + reach]


def effective_rows(weights: Array, counts: bool) -> float:
    """How many unweighted rows would tell as much (Kish). Counts are rows already."""
    total = float(weights.sum())
    return total if counts or not total else total**2 / float((weights * weights).sum())


def weighted_mean(values: Array, weights: Array, counts: bool) -> Estimate:
    """With `counts` a weight of n is n draws; otherwise it is one draw that matters n times."""
    total, rows = float(weights.sum()), effective_rows(weights, counts)
    mean, squares = float((weights * values).sum()) / total, 0.0
    for piece in pieces(len(values)):
        own = weights[piece]
        squares += float(((own if counts else own * own) * (values[piece] - mean) ** 2).sum())
    variance = squares / total**2 * rows / (rows - 1) if rows > 1 else math.inf
    return Estimate(mean, variance, rows - 1)


def auc_difference(
    clicked: Array, baseline: Array, candidate: Array, weights: Array, counts: bool
) -> Estimate:
    """Candidate less baseline, with DeLong's paired variance. Both classes must have weight."""

    def change(own: Array, sign: int) -> Estimate:
        gains = _share_below(candidate, own, weights)
        gains -= _share_below(baseline, own, weights)
        gains *= sign
        return weighted_mean(gains, weights[own], counts)

    of_clicks, of_others = change(clicked, 1), change(~clicked, -1)
    variance = of_clicks.variance + of_others.variance
    return Estimate(of_clicks.value, variance, min(of_clicks.freedom, of_others.freedom))


def _share_below(scores: Array, own: Array, weights: Array) -> Array:
    """For each of the `own` rows, the share of the others that score lower. A tie counts half."""
    others = scores[~own]
    below = np.append(0.0, weights[~own][np.argsort(others)])
    np.cumsum(below, out=below)
    others.sort()
    shares = scores[own]
    for piece in pieces(len(shares)):
        sides = (below[others.searchsorted(shares[piece], side)] for side in ("left", "right"))
        shares[piece] = sum(sides) / (2 * below[-1])
    return shares


def group_auc(clicked: Array, scores: Array, weights: Array, groups: Array) -> Metrics:
    """The mean AUC of the groups that have both classes, each weighted by its rows."""
    groups = np.unique(groups, return_inverse=True)[1]
    click_weights = weights * clicked
    clicks, others = np.bincount(groups, click_weights), np.bincount(groups, weights * ~clicked)
    won = np.bincount(groups, click_weights * _pairs_won(clicked, scores, weights, groups))
    mixed = (clicks > 0) & (others > 0)
    clicks, others = clicks[mixed], others[mixed]
    aucs, sizes = won[mixed] / (clicks * others), clicks + others
    none_mixed = Undefined("no group has both a click and a non-click")
    return {"gauc": ratio((aucs * sizes).sum(), sizes.sum(), none_mixed), "gauc_groups": len(aucs)}


def _pairs_won(clicked: Array, scores: Array, weights: Array, groups: Array) -> Array:
    """For each row, the weight of the other class in its group that it is ranked rightly against.

    A tie counts half.
    """
    order = np.argsort(scores)
    # A stable sort by group, several times faster than numpy's own.
    order = order[np.sort(groups[order] * len(order) + np.arange(len(order))) % len(order)]
    new_group = run_starts(groups[order])
    new_level = new_group | run_starts(scores[order])
    level = np.cumsum(new_level) - 1
    clicked, weights = clicked[order], weights[order]
    clicks, others = np.bincount(level, weights * clicked), np.bincount(level, weights * ~clicked)

    opens_group = new_group[new_level]
    others_below = _weight_before(others, opens_group)
    clicks_above = _weight_before(clicks[::-1], np.roll(opens_group, -1)[::-1])[::-1]
    won = np.empty(len(order))
    won[order] = np.where(clicked, others_below[level], clicks_above[level])
    return won


def _weight_before(weights: Array, opens_group: Array) -> Array:
    """The weight of a group's earlier levels, and half of this level's."""
    before = np.cumsum(weights) - weights
    found: Array = before - before[opens_group][np.cumsum(opens_group) - 1] + weights / 2
    return found
