"""Clicks and non-clicks sorted by score, and the metrics that need each row's rank.

Only the scores are kept, one array a class, so an unweighted row costs 8 bytes. The walk merges
the two in small pieces, and so needs no memory that grows with the rows.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ctrlr.metrics.results import pieces
from ctrlr.runtime.arrays import Array

_PIECE_ROWS = 1 << 13


class Mass(NamedTuple):
    """One class at each score of a piece."""

    at: Array  # its weight at the score
    above: Array  # its weight at all higher scores, those of earlier pieces too
    squares: Array  # the sum of its squared weights at the score

    @property
    def down_to(self) -> Array:
        weight: Array = self.above + self.at
        return weight


class Levels(NamedTuple):
    """A piece of the walk: distinct scores, descending."""

    scores: Array
    clicks: Mass
    others: Mass


class SortedClass:
    """One class's scores, ascending, and their weights, none of which is zero."""

    def __init__(self, scores: Array, weights: Array | None, counts: bool) -> None:
        if weights is None:
            scores.sort()
        else:
            order = np.argsort(scores)
            scores, weights = scores[order], weights[order]
        self.scores, self.weights = scores, weights
        # A weight that counts n observations adds n ones to the squares, not n².
        self._squares = weights if weights is None or counts else weights * weights
        self.weight = float(len(scores) if weights is None else weights.sum())
        self.squares = float(len(scores) if self._squares is None else self._squares.sum())

    @property
    def effective_rows(self) -> float:
        """How many unweighted rows would tell as much (Kish)."""
        return self.weight**2 / self.squares if self.squares else 0.0

    def runs(self, start: int, end: int) -> tuple[Array, Array, Array]:
        """The distinct scores among these rows, with the weight and the squares of each."""
        scores = self.scores[start:end]
        starts = np.flatnonzero(run_starts(scores))
        if self.weights is None or self._squares is None:
            sizes = np.diff(starts, append=len(scores)).astype(np.float64)
            return scores[starts], sizes, sizes
        weights = np.add.reduceat(self.weights[start:end], starts)
        return scores[starts], weights, np.add.reduceat(self._squares[start:end], starts)


class Ranking(NamedTuple):
    clicks: SortedClass
    others: SortedClass

    def walk(self) -> Iterator[Levels]:
        # Pieces are cut at scores, so that a tie is never split.
        cuts = np.sort(np.concatenate([each.scores[_PIECE_ROWS::_PIECE_ROWS] for each in self]))
        bounds = [[0, *np.searchsorted(each.scores, cuts), len(each.scores)] for each in self]
        clicks_above = others_above = 0.0
        for clicks, others in reversed(list(zip(*map(itertools.pairwise, bounds), strict=True))):
            if clicks[0] == clicks[1] and others[0] == others[1]:
                continue
            click_scores, *click_sums = self.clicks.runs(*clicks)
            other_scores, *other_sums = self.others.runs(*others)
            scores, places = _merged(click_scores, other_scores)
            levels = Levels(
                scores,
                _mass(len(scores), places[: len(click_scores)], click_sums, clicks_above),
                _mass(len(scores), places[len(click_scores) :], other_sums, others_above),
            )
            clicks_above = levels.clicks.above[-1] + levels.clicks.at[-1]
            others_above = levels.others.above[-1] + levels.others.at[-1]
            yield levels


def run_starts(values: Array) -> Array:
    """True where a value differs from the one before it."""
    starts = np.ones(len(values), np.bool_)
    np.not_equal(values[1:], values[:-1], out=starts[1:])
    return starts


def _merged(first: Array, second: Array) -> tuple[Array, Array]:
    """The distinct values of two ascending arrays, descending, and where each value went."""
    values = np.concatenate((first, second))
    order = np.argsort(values, kind="stable")[::-1]  # merges two sorted runs in linear time
    values = values[order]
    starts = run_starts(values)
    places = np.empty(len(values), np.intp)
    places[order] = np.cumsum(starts) - 1
    return values[starts], places


def _mass(size: int, places: Array, sums: list[Array], above: float) -> Mass:
    weights, squares = sums
    at = squares_at = np.zeros(size)
    at[places] = weights
    if squares is not weights:
        squares_at = np.zeros(size)
        squares_at[places] = squares
    return Mass(at, np.cumsum(np.concatenate(([above], at[:-1]))), squares_at)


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


def clustered(value: float, influences: Array, groups: Array) -> Estimate:
    """Where the rows of a group go together. A row's influence is its part of the error."""
    sums, count = np.bincount(groups, influences), int(np.count_nonzero(np.bincount(groups)))
    variance = float(sums @ sums) * count / (count - 1) if count > 1 else math.inf
    return Estimate(value, variance, count - 1)


def auc_difference(
    clicked: Array,
    baseline: Array,
    candidate: Array,
    weights: Array,
    counts: bool,
    groups: Array | None = None,
) -> Estimate:
    """Candidate less baseline, with DeLong's paired variance, or that over `groups`, which are
    numbered from 0. Both classes must have weight."""
    influences = np.zeros(0 if groups is None else len(groups))

    def change(own: Array, sign: int) -> Estimate:
        gains = _share_below(candidate, own, weights)
        gains -= _share_below(baseline, own, weights)
        gains *= sign
        mean = weighted_mean(gains, weights[own], counts)
        if groups is not None:
            influences[own] = (gains - mean.value) * weights[own] / weights[own].sum()
        return mean

    of_clicks, of_others = change(clicked, 1), change(~clicked, -1)
    if groups is not None:
        return clustered(of_clicks.value, influences, groups)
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
