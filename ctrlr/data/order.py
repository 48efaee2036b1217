"""Whether a log's rows follow time, judged by stretches of it and by the first row of each."""

import enum
import math
from typing import NamedTuple, Self

import numpy as np

from ctrlr.data.block import Block
from ctrlr.runtime.arrays import GOLDEN, Array

_MOST_STRETCHES = 1024
_WIDTH = 128  # the entries that are kept of a row
_INSTANTS = 1 << 59  # a time of a larger size is a plain number, or is missing
_DISPLACED = 0.02  # of the log: how far its rows may lie from their places in time, on average
_LABELS_TO_TELL, _MOST_POOLS = 25, 128
_SHORTEST_RUN = 200  # rows; a shorter one may be a session or a list
# Standard deviations of the log-odds that drift does not reach: between all stretches, between
# neighbours, and along with a feature that comes in runs.
_SPREAD, _JUMPS, _BY_RUNS = 1.2, 0.25, 0.12


class Disorder(enum.Enum):
    UNTIMELY = "not in the order of their times"
    SORTED = "sorted by the label or by a column"


class _Firsts(NamedTuple):
    numbers: Array
    tokens: Array  # [rows, _WIDTH], filled up with 0
    ids: Array
    times: Array
    sums: Array  # [rows, 5] of w, wy, w², w²y and w²y², over all rows before


class Stretches:
    """They are of one length, which doubles as rows come."""

    def __init__(self) -> None:
        self.rows, self._length, self._sums = 0, 1, np.zeros(5)
        self._firsts: list[_Firsts] = []

    def add(self, block: Block) -> None:
        if not block.rows:
            return
        while self.rows + block.rows > _MOST_STRETCHES * self._length:
            self._length *= 2
            self._firsts = [self._joined(self._length)] if self._firsts else []
        rows = np.arange(-self.rows % self._length, block.rows, self._length)
        targets = block.targets
        weights, labels = targets.dense_weights, targets.labels
        terms = weights, labels, weights, labels, labels * labels
        if targets.weights is not None:
            clicks = weights * labels
            terms = weights, clicks, weights * weights, weights * clicks, clicks * clicks
        cuts = np.union1d(0, rows)
        pieces = np.transpose([np.add.reduceat(term, cuts) for term in terms])
        sums = np.vstack([self._sums, pieces]).cumsum(axis=0)
        if len(rows):
            ids, times = (0 * rows if x is None else x[rows] for x in (targets.ids, targets.times))
            own = _tokens(block, rows), ids.view(np.int64), times, sums[-1 - len(rows) : -1]
            self._firsts.append(_Firsts(self.rows + rows, *own))
        self.rows, self._sums = self.rows + block.rows, sums[-1]

    def merge(self, later: Self) -> None:
        for own in later._firsts:
            moved = own._replace(numbers=own.numbers + self.rows, sums=own.sums + self._sums)
            self._firsts.append(moved)
        self.rows, self._sums = self.rows + later.rows, self._sums + later._sums

    def _joined(self, length: int = 1) -> _Firsts:
        whole = _Firsts(*map(np.concatenate, zip(*self._firsts, strict=True)))
        return _Firsts(*(each[whole.numbers % length == 0] for each in whole))

    def chance_twins(self) -> float:
        """How many others a row is like, if its features are independent and it has no id."""
        _, tokens, ids, *_ = self._joined()
        kinds = len(np.unique(tokens.sum(axis=1) + ids.view(np.uint64)))
        if len(np.unique(ids)) >= max(kinds / 2, 30):
            return 0.0
        _, places, counts = np.unique(tokens, return_inverse=True, return_counts=True)
        shares = np.where(tokens > 0, (counts[places] - 1) / len(tokens), 1)
        return self.rows * float(shares.prod(axis=1).mean())

    def disorder(self) -> Disorder | None:
        firsts = self._joined()
        times = firsts.times[firsts.times > -_INSTANTS]
        displaced = np.abs(times.argsort(kind="stable") - np.arange(len(times))).sum()
        if displaced > _DISPLACED * len(times) ** 2:
            if times.max() < _INSTANTS:
                return Disorder.UNTIMELY
            firsts.times[:] = 0  # numbers that do not ascend may be weekdays
        weight, summed, *_ = self._sums
        if len(firsts.times) < 2 or not weight:
            return None
        own = np.diff(firsts.sums, axis=0, append=[self._sums]).T
        mean, moments = summed / weight, np.unique(firsts.times, return_inverse=True)[1]
        # What changes with time is drift, so each stretch is set against those of its time.
        usual = np.bincount(moments, own[1]) / np.bincount(moments, own[0]).clip(1e-30)
        noise = own[4] - 2 * mean * own[3] + mean**2 * own[2]
        variance = noise.sum() / self._sums[2]
        binary = math.isclose(self._sums[3], self._sums[4]) and 0 < mean < 1
        unit = mean * (1 - mean) if binary else math.sqrt(max(variance, 0)) / 2
        if not unit > 1e-6 * abs(mean):
            return None
        sums = np.stack([own[0], (own[1] - usual[moments] * own[0]) / unit, noise / unit**2])
        if _vary_abruptly(sums) or _vary_by_runs(sums, firsts.tokens, self.rows):
            return Disorder.SORTED
        return None

    @property
    def are_timed(self) -> bool:
        """Whether they have times that may be followed."""
        times = self._joined().times
        return bool(times.max() < _INSTANTS or (np.diff(times) >= 0).all())


def _tokens(block: Block, rows: Array) -> Array:
    entries = block.offsets[rows, None] + np.arange(_WIDTH)
    inside = entries < block.offsets[rows + 1, None]
    entries, tokens = entries[inside], np.zeros(inside.shape, np.uint64)
    values = np.ones(len(entries), np.float32) if block.values is None else block.values[entries]
    tokens[inside] = block.indices[entries] * GOLDEN + values.view(np.uint32)
    return tokens


def _excess(deviations: Array, noise: Array, shares: Array) -> float:
    """The root of their mean square less that of chance, or 0 if chance could give it."""
    count, ratios = len(noise), deviations**2 / noise.clip(1e-30)
    if ratios.sum() < count + 6 * math.sqrt(2 * count) + 12:
        return 0.0
    return math.sqrt(max(0.0, float(shares @ (deviations**2 - noise))))


def _vary_abruptly(sums: Array) -> bool:
    """`sums` has each stretch's weight, its summed deviation in log-odds, and the variance of
    that. Stretches are pooled until each has enough labels."""
    count = sums.shape[1]
    pools = int(np.clip(sums[0].sum() ** 2 / sums[2].sum() / _LABELS_TO_TELL, 8, _MOST_POOLS))
    pooled = np.add.reduceat(sums, np.unique(np.arange(pools) * count // pools), axis=1)
    weights, summed, variances = pooled[:, pooled[0] > 0]
    deviations, noise, shares = summed / weights, variances / weights**2, weights / weights.sum()
    jumps = _excess(np.diff(deviations), noise[1:] + noise[:-1], shares[1:] / 2)
    # A stretch of clicks alone would seem to be all noise, so each gets the log's own.
    spread = _excess(deviations, variances.sum() * shares / weights**2, shares)
    return spread > _SPREAD or jumps > _JUMPS


def _vary_by_runs(sums: Array, tokens: Array, rows: int) -> bool:
    """Whether labels go with features that fill some stretches, and that the others lack."""
    count, stretches = len(tokens), np.nonzero(tokens)[0]
    features = np.unique(tokens[tokens > 0], return_inverse=True)[1]
    pairs = np.unique(features * (count + 1) + stretches)
    features, stretches = np.divmod(pairs, count + 1)
    present = np.bincount(features)
    followed = np.bincount(features[1:], np.diff(pairs) == 1, len(present))
    share = present / count
    beyond, spread = followed - present * share, (1 - share) * np.sqrt(present * share)
    in_runs = (beyond > 0.6 * present * (1 - share)) & (beyond > 6 * spread) & (share < 0.99)
    in_runs &= (present >= 3) & (share * rows >= min(_SHORTEST_RUN, rows / 20))
    weights, summed, variances = (np.bincount(features, each[stretches])[in_runs] for each in sums)
    weights = weights.clip(1e-30)
    return _excess(summed / weights, variances / weights**2, weights / sums[0].sum()) > _BY_RUNS
