"""Telling copies of a row from rows that are equal by chance.

Rows are *alike* if they agree in their features, and in any id or time. Copies also agree in their
label. By chance, a row that is like a click is seldom a click itself, and the numbers of equal rows
have no common divisor.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from ctrlr.data.block import Block
from ctrlr.runtime.arrays import GOLDEN, Array
from ctrlr.runtime.jit import f64, inline, kernel, u64
from ctrlr.runtime.randomness import scramble

_ANY_KEY = (1 << 64) - 1
_SAMPLE_ROWS = 1 << 18
_FEWEST_GROUPS, _FEWEST_OF_A_LABEL, _FEWEST_TWINS = 100, 30, 10
_NEARLY_ALL = 0.98
_LARGEST_MULTIPLE = 1000
_TOP = u64(0xFFF << 52)
_ONE = u64(np.float32(1).view(np.uint32))
_NO_NUMBERS, _NO_IDS = np.empty(0, np.float32), np.empty(0, np.uint64)


class RowBits(NamedTuple):
    """A block for kernels. What it lacks is empty."""

    offsets: Array
    indices: Array
    values: Array  # the bits of each
    labels: Array
    weights: Array
    ids: Array

    @classmethod
    def of(cls, block: Block) -> "RowBits":
        (labels, weights, *_), ids = block.targets, block.targets.ids
        values, weights = (_NO_NUMBERS if x is None else x for x in (block.values, weights))
        ids = _NO_IDS if ids is None else ids
        return cls(block.offsets, block.indices, values.view(np.uint32), labels, weights, ids)


@inline
def token_at(rows: RowBits, entry: int) -> int:
    """A hash of its index and its value."""
    value = rows.values[entry] ^ _ONE if len(rows.values) else u64(0)
    return scramble(rows.indices[entry] + (value << u64(32)) + _ONE)


def keys_and_outcomes(block: Block, bound: int = _ANY_KEY) -> tuple[Array, Array]:
    """Of the rows whose keys are at most `bound`. Alike rows have one key. An outcome has a byte
    for the label, and below it one for the weight."""
    keys, outcomes = np.empty((2, block.rows), np.uint64)
    count = _find_keys(RowBits.of(block), u64(bound), keys, outcomes)
    return keys[:count], outcomes[:count]


@kernel
def _find_keys(rows: RowBits, bound: int, keys: Array, outcomes: Array) -> int:
    """A key's top bits come from a plain sum, which is enough to pass over most rows."""
    count = 0
    for row in range(len(keys)):
        entries = range(u64(rows.offsets[row]), u64(rows.offsets[row + 1]))
        rough = key = rows.ids[row] if len(rows.ids) else u64(0)
        for entry in entries:
            rough += rows.indices[entry]
        if len(rows.values):
            for entry in entries:
                rough += rows.values[entry] ^ _ONE
        top = scramble(rough) & _TOP
        if top <= bound:
            for entry in entries:
                key += token_at(rows, entry)
            weight = f64(rows.weights[row]) if len(rows.weights) else 1.0
            keys[count] = top | scramble(key) & ~_TOP
            outcomes[count] = _byte_of(rows.labels[row]) << u64(8) | _byte_of(weight)
            count += keys[count] <= bound
    return count


@inline
def _byte_of(number: float) -> int:
    return u64(np.float64(number).view(np.uint64) * GOLDEN >> u64(56))


class _Runs(NamedTuple):
    """Of equal neighbours."""

    starts: Array
    sizes: Array

    @classmethod
    def of(cls, *columns: Array) -> "_Runs":
        changes = np.logical_or.reduce([each[1:] != each[:-1] for each in columns])
        starts = np.flatnonzero(np.append(True, changes))
        return cls(starts, np.diff(starts, append=len(columns[0])))

    def places(self) -> Array:
        """Each item's, within its run."""
        return np.asarray(np.arange(self.sizes.sum()) - self.starts.repeat(self.sizes))


class Copies(NamedTuple):
    """Which of a log's rows are copies."""

    usual_label: int
    multiples: tuple[int, int]  # how often each row is there: with the usual label, and another
    uniform: bool  # whether all rows are there equally often, so that the first can stay
    largest_group: float = 1  # of alike rows that are still one impression, after that

    def among(self, keys: Array, outcomes: Array) -> Array:
        """A mask. The rows are sorted by key, by outcome, and then as in the log.

        Chance picks the one that stays, since the first of many comes early. A label that is
        repeated more, even by chance, would then seem to grow rare or common along the log.
        """
        drawn = (keys & 0xFFFFFFFF).view(np.int64)
        multiples = np.take(self.multiples, outcomes >> 8 != self.usual_label)
        equal = _Runs.of(keys, outcomes)
        kept = drawn % np.minimum(multiples, equal.sizes.repeat(equal.sizes))
        copies: Array = equal.places() % multiples != kept * (not self.uniform)
        left = np.flatnonzero(~copies)
        groups = _Runs.of(keys[left])
        kept = drawn[left] % groups.sizes.repeat(groups.sizes)
        small = (groups.sizes <= self.largest_group).repeat(groups.sizes)
        copies[left] = small & (groups.places() != kept)
        return copies


class KeySample:
    """The rows whose keys are below a bound, which falls as rows come. So it has all the rows that
    are like any one of them, however far apart they lie."""

    def __init__(self) -> None:
        self._bound, self._held = _ANY_KEY, 0
        self._marks = [_NO_IDS]  # a key, with the outcome in its lowest 16 bits

    def add(self, block: Block) -> None:
        keys, outcomes = keys_and_outcomes(block, self._bound)
        self._marks.append(keys >> 16 << 16 | outcomes)
        self._held += len(keys)
        if self._held > _SAMPLE_ROWS or len(self._marks) > 1000:
            self._thin()

    def merge(self, other: Self) -> None:
        self._bound, self._marks = min(self._bound, other._bound), self._marks + other._marks
        self._thin()

    def _thin(self) -> None:
        marks = np.concatenate(self._marks)
        while len(marks := marks[marks <= self._bound]) > _SAMPLE_ROWS:
            self._bound >>= 1
        self._marks, self._held = [marks], len(marks)

    def copies(self, by_chance: Callable[[], float]) -> tuple[Copies | None, float]:
        """And their share: of the rows, or of those with a rarer label if that is more.

        `by_chance` tells how many others a row would be like, were there no copies.
        """
        marks = np.sort(np.concatenate(self._marks))
        keys, outcomes = marks >> 16, (marks & 0xFFFF).view(np.int64)
        if not _FEWEST_GROUPS <= 1 + np.count_nonzero(keys[1:] != keys[:-1]) < len(keys):
            return None, 0.0
        alike, equal = _Runs.of(keys).sizes, _Runs.of(marks)
        usual = int(np.bincount(outcomes[equal.starts] >> 8).argmax())
        rare = outcomes >> 8 != usual
        # Where chance makes many rows alike, they may agree because the features fix the label.
        twins = alike.repeat(alike) - 1
        crowded = by_chance() > min(1, max(twins.mean(), twins @ rare / max(rare.sum(), 1)) / 4)
        if crowded and len(equal.starts) == len(alike):
            return None, 0.0
        multiples = _multiples(equal.sizes, rare[equal.starts])
        uniform = multiples[0] == multiples[1] and (equal.sizes != multiples[0]).mean() < 5e-4
        found = Copies(usual, multiples, bool(uniform))
        if not crowded:
            left = ~found.among(keys, outcomes)
            largest = _largest_group(keys[left], outcomes[left], rare[left])
            found = found._replace(largest_group=largest)
        copies = found.among(keys, outcomes)
        return found, max(float(copies.mean()), copies[rare].sum() / max(rare.sum(), 1))


def _multiples(counts: Array, rare: Array) -> tuple[int, int]:
    """For each side, the largest number that divides nearly all its counts of equal rows."""

    def divisor(own: Array) -> int:
        own = own if len(own) >= _FEWEST_OF_A_LABEL else counts
        values, times = np.unique(own, return_counts=True)
        tried = np.arange(1, min(values[times.argmax()], _LARGEST_MULTIPLE) + 1)
        return int(tried[(values % tried[:, None] == 0) @ times >= _NEARLY_ALL * times.sum()][-1])

    return divisor(counts[~rare]), divisor(counts[rare])


def _largest_group(keys: Array, outcomes: Array, rare: Array) -> float:
    """The size up to which the groups with a rare label agree on it far beyond chance."""
    groups = _Runs.of(keys)
    mixed = outcomes[groups.starts] != outcomes[groups.starts + groups.sizes - 1]
    agreeing = ~mixed & rare[groups.starts] & (groups.sizes > 1)
    rate = min(max(float(rare[groups.starts].mean()), 1e-9), 0.5)
    # By chance, there would be 2 (1 − rate) / rate mixed pairs for each that agrees.
    allowed = min(1.0, 0.3 * (1 - rate) / rate)
    evidence = np.bincount(groups.sizes, allowed * agreeing - mixed).cumsum()
    best = int(np.flatnonzero(evidence == evidence.max())[-1])
    if np.count_nonzero(agreeing & (groups.sizes <= best)) < _FEWEST_TWINS:
        return 1
    return np.inf if best == len(evidence) - 1 else best
