"""Whether a log's rows follow time, judged by stretches of it and by the first row of each."""

import enum
import math
from typing import NamedTuple, Self

import numpy as np

from ctrlr.data.block import Block
from ctrlr.data.copies import RowBits, token_at
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import f64, kernel, u64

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
    tokens: Array  # [rows, _WIDTH], filled up with 0
    ids: Array
    times: Array
    sums: Array  # [rows, 5] of w, wy, w², w²y and w²y², over all rows before


class Stretches:
    """They are of one length, which doubles as rows come."""

    def __init__(self) -> None:
        self.rows = self._count = 0
        self._length, self._sums = 1, np.zeros(5)
        self._firsts = _Firsts(
            np.zeros((_MOST_STRETCHES, _WIDTH), np.uint64),
            np.zeros(_MOST_STRETCHES, np.uint64),
            np.zeros(_MOST_STRETCHES, np.int64),
            np.zeros((_MOST_STRETCHES, 5)),
        )

    def add(self, block: Block) -> None:
        while self.rows + block.rows > _MOST_STRETCHES * self._length:
            self._length, self._count = 2 * self._length, (self._count + 1) // 2
            for each in self._firsts:
                each[: _MOST_STRETCHES // 2] = each[::2]
        first, start = -self.rows % self._length, self._count
        self.rows += block.rows
        self._count = -(-self.rows // self._length)
        targets, firsts = block.targets, self._firsts
        for own, kept in ((targets.ids, firsts.ids), (targets.times, firsts.times)):
            kept[start : self._count] = 0 if own is None else own[first :: self._length]
        _add_rows(RowBits.of(block), first, self._length, firsts, start, self._sums)

    def merge(self, later: Self) -> None:
        """No rows can be added after this."""
        moved = later._kept()._replace(sums=later._kept().sums + self._sums)
        self._firsts = _Firsts(*map(np.concatenate, zip(self._kept(), moved, strict=True)))
        self.rows, self._count = self.rows + later.rows, self._count + later._count
        self._sums = self._sums + later._sums

    def _kept(self) -> _Firsts:
        return _Firsts(*(each[: self._count].copy() for each in self._firsts))

    def chance_twins(self) -> float:
        """How many others a row is like, if its features are independent and it has no id."""
        tokens, ids, *_ = self._kept()
        kinds = len(np.unique(tokens.sum(axis=1) + ids))
        if len(np.unique(ids)) >= max(kinds / 2, 30):
            return 0.0
        _, places, counts = np.unique(tokens, return_inverse=True, return_counts=True)
        shares = np.where(tokens > 0, (counts[places] - 1) / len(tokens), 1)
        return self.rows * float(shares.prod(axis=1).mean())

    def disorder(self) -> Disorder | None:
        firsts = self._kept()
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
        times = self._kept().times
        return bool(times.max() < _INSTANTS or (np.diff(times) >= 0).all())


@kernel
def _add_rows(
    rows: RowBits, first: int, length: int, firsts: _Firsts, place: int, sums: Array
) -> None:
    """A stretch begins at row `first`, which goes to that place, and at every `length` rows on."""
    total, summed, squares, both, last = sums[0], sums[1], sums[2], sums[3], sums[4]
    for row in range(len(rows.labels)):
        if row == first:
            for column, each in enumerate((total, summed, squares, both, last)):
                firsts.sums[place, column] = each
            for column in range(_WIDTH):
                entry = rows.offsets[row] + column
                inside = entry < rows.offsets[row + 1]
                firsts.tokens[place, column] = token_at(rows, u64(entry)) if inside else u64(0)
            first, place = first + length, place + 1
        weight = f64(rows.weights[row]) if len(rows.weights) else 1.0
        label = weight * rows.labels[row]
        total, summed, squares = total + weight, summed + label, squares + weight * weight
        both, last = both + weight * label, last + label * label
    sums[0], sums[1], sums[2], sums[3], sums[4] = total, summed, squares, both, last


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
