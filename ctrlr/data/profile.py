"""What a model remembers of the logs that it learned from. A period is one run of training.

Its marks are of clicks, which outlive the sampling of non-clicks. One row proves nothing, since
logs repeat themselves. A run of rows in their order does. So does finding most of some rows just
once each: by chance, that happens to at most 1/e of them.
"""

import functools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ctrlr import limits
from ctrlr.data.block import Block
from ctrlr.data.windows import Rows, Window
from ctrlr.runtime.arrays import GOLDEN, Array

_PERIODS = 8  # a week back is then in reach, with the day before it
_BURST = 10
# Enough to tell a column's commonest values apart, and too few to give back even an IPv4 address.
VALUE_HASHES = 1 << 16

# A `real` number is used as it is, so its scale goes straight into the margin.
ValueKind = Literal["text", "number", "real", "time"]

_RUNS, _RUN = 32, 16  # that a period keeps, and the rows in each
_ROWS, _FEWEST_ROWS, _FOUND_ONCE = 48, 40, 0.72
_FEWEST_DISTINCT = 12  # rows in a run; a log of few kinds of row would repeat others by chance


@dataclass(frozen=True)
class ColumnSummary:
    """Shares are of the rows of a sample."""

    name: str
    kind: ValueKind
    empty: float
    hashes: tuple[tuple[int, float], ...] = ()  # text: of the commonest values, with their shares
    rest: float = 0.0  # text: no value that is not listed has a larger share
    distinct: int = 0  # text: the different values in the sample
    zero: float = 0.0  # numbers: the share of zeros among them
    quantiles: tuple[float, ...] = ()  # numbers: of those that are not 0, evenly spaced
    late_shift: float = 0.0  # within the period: of its last tenth from all before that
    unseen: float = 0.0  # values new to the model. In its first period, of the last tenth.
    reliance: float = 0.0  # its share of the variance that columns give the margin
    # The values by their hashes, while their log is in hand. A model never holds them.
    texts: Mapping[int, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class LogProfile:
    rows: float  # before any sampling of non-clicks
    files: int  # 0 for a history of unknown length
    mean_label: float | None = None  # the click rate, for a click model
    mean_error: float = 0.0  # its standard error
    last_mean: float | None = None  # about that of the last file alone
    sampled: int = 0  # the rows behind `columns`
    columns: tuple[ColumnSummary, ...] = ()
    # By these its rows are known again: see `row_marks`.
    run_marks: tuple[int, ...] = ()
    row_marks: tuple[int, ...] = ()
    days: float = 0.0  # its rows over those of its typical day; 0 if it has no times
    had_copies: bool = False  # they were left out, and count in none of these figures

    def column(self, name: str) -> ColumnSummary | None:
        return self._by_name.get(name)

    @functools.cached_property
    def _by_name(self) -> dict[str, ColumnSummary]:
        return {column.name: column for column in self.columns}

    def with_unseen(self, shares: Mapping[str, float]) -> "LogProfile":
        columns = (replace(each, unseen=shares.get(each.name, 0.0)) for each in self.columns)
        return replace(self, columns=tuple(columns))


Profile = tuple[LogProfile, ...]  # the oldest first


def with_period(profile: Profile, period: LogProfile) -> Profile:
    """The profile, a period later."""
    columns = tuple(replace(column, texts={}) for column in period.columns)
    kept = (*profile, replace(period, columns=columns))[-_PERIODS:]
    while len(kept) > 1 and len(msgspec.json.encode(kept)) > limits.PROFILE_BYTES:
        kept = kept[1:]
    return kept


def past_of(profile: Profile, name: str) -> list[ColumnSummary]:
    """What the periods have of one column, the oldest first."""
    return [column for period in profile if (column := period.column(name))]


def usual_unseen(columns: Sequence[ColumnSummary]) -> float:
    return statistics.median_high(column.unseen for column in columns)


def most_unseen(columns: Sequence[ColumnSummary], margin: float) -> float:
    """The share of new values that is still ordinary. Where some come every day, or the mix moves
    within a day, as with ads, a few large ones may come at once. Where neither holds, as with
    cities, little more is ordinary."""
    usual, moving = usual_unseen(columns), statistics.median_high(c.late_shift for c in columns)
    most = max(0.8, (2 + usual) / 3)  # in news, most items are new on any day
    return max(min(_BURST * max(usual, moving / 2), most - margin), usual) + margin


def shift_between(first: ColumnSummary, second: ColumnSummary) -> float:
    """A lower bound on the share of rows that would have to change their value to turn one into
    the other: total variation for text, and Kolmogorov's distance for numbers."""
    if first.kind == "text":
        moves = list(moved_shares(first, second).values())
        return max(sum(move for move in moves if move > 0), -sum(m for m in moves if m < 0))
    if first.empty == 1 or second.empty == 1 or first.kind == "time":
        return 0.0
    points = np.array([0.0, *first.quantiles, *second.quantiles])
    gap = max(
        np.abs(_below(first, points, side) - _below(second, points, side)).max()
        for side in ("left", "right")
    )
    return max(0.0, float(gap) - 1 / max(len(first.quantiles), len(second.quantiles), 20))


def moved_shares(first: ColumnSummary, second: ColumnSummary) -> dict[int, float]:
    """The least by which each common value's share has moved, from the first to the second."""
    before, after = dict(first.hashes), dict(second.hashes)
    return {
        value: max(0.0, after.get(value, 0) - before.get(value, first.rest))
        - max(0.0, before.get(value, 0) - after.get(value, second.rest))
        for value in before | after
    }


def _below(column: ColumnSummary, points: Array, side: Literal["left", "right"]) -> Array:
    others = np.searchsorted(column.quantiles, points, side) / max(len(column.quantiles), 1)
    zeros = np.searchsorted([0.0], points, side)
    return np.asarray(column.zero * zeros + (1 - column.zero) * others)


def rounded(quantiles: Sequence[float]) -> tuple[float, ...]:
    """To four digits: a quantile is some row's number, which may be an id or a position."""
    return tuple(float(f"{each:.4g}") for each in np.clip(quantiles, -1e308, 1e308).tolist())


def last_tenth(rows: int) -> int:
    """Where it starts."""
    return rows - rows // 10


class Marker:
    """Takes marks from windows that lie ever further apart, and from the last."""

    def __init__(self) -> None:
        self._windows = 0
        self._taken: list[tuple[int, Array]] = []  # a window's number, and the hashes of its runs

    def see(self, window: Window, ids: Array) -> None:
        """`ids` has each slot's index."""
        number = 0 if window.is_short else self._windows
        self._windows += 1
        if not number % (step := 1 << max(0, self._windows.bit_length() - 4)):
            self._taken = [each for each in self._taken if not each[0] % step]
            count = max(4, _RUNS // self._windows)
            self._taken.append((number, _runs_in(window.rows, ids, count)))

    def merge(self, later: Self) -> None:
        self._taken += later._taken

    def marks(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those of runs, and those of single rows."""
        each = -(-_RUNS // len(self._taken))
        runs = _spread(np.concatenate([_spread(own, each) for _, own in self._taken]), _RUNS)
        rows = np.unique(_short(_spread(runs.reshape(-1), _ROWS)))
        return tuple(_run_hashes(runs).tolist()), tuple(rows.tolist())


class MarkFinder:
    """Looks for a profile's marks in the `click_hashes` of blocks that come in order."""

    def __init__(self, profile: Profile) -> None:
        self._profile, self._run_found = profile, False
        self._runs = _sorted([period.run_marks for period in profile])
        self._rows = _sorted([period.row_marks for period in profile])
        self._counts = np.zeros(len(self._rows), np.int64)
        self._held = np.empty(0, np.uint64)  # the last clicks of the blocks before

    def see(self, own: Array) -> None:
        if self._run_found or not len(self._runs):
            return
        np.add.at(self._counts, _places(self._rows, _short(own)), 1)
        hashes = np.concatenate([self._held, own])
        self._held = hashes[1 - _RUN :]
        if len(hashes) >= _RUN:
            runs = _run_hashes(sliding_window_view(hashes, _RUN))
            self._run_found = len(_places(self._runs, runs)) > 0

    @property
    def found(self) -> bool:
        marks = (_sorted([period.row_marks]) for period in self._profile)
        once = (self._counts[self._rows.searchsorted(own)] == 1 for own in marks)
        return self._run_found or any(
            len(own) >= _FEWEST_ROWS and own.mean() > _FOUND_ONCE for own in once
        )


def click_hashes(block: Block) -> Array:
    clicks = block.gather(block.targets.labels != 0)
    labels, weights = clicks.targets.labels, clicks.targets.dense_weights
    return _row_hashes(clicks.indices, clicks.offsets, labels, weights)


def _sorted(marks: Sequence[Sequence[int]]) -> Array:
    return np.array(sorted({mark for own in marks for mark in own}), np.uint64)


def _places(marks: Array, hashes: Array) -> Array:
    """Of the hashes that are among the marks."""
    places = marks.searchsorted(hashes)
    inside = places < len(marks)
    return np.asarray(places[inside][marks[places[inside]] == hashes[inside]])


def _spread(items: Array, most: int) -> Array:
    """That many, evenly from the first to the last."""
    return items[np.linspace(0, len(items) - 1, min(most, len(items))).astype(np.int64)]


def _runs_in(rows: Rows, ids: Array, count: int) -> Array:
    """The hashes of the rows in up to `count` runs, as [runs, rows]."""
    clicks = np.flatnonzero(rows.labels != 0)
    chosen = _spread(clicks[len(clicks) % _RUN :].reshape(-1, _RUN), count).reshape(-1)
    own = rows.gather(chosen)
    runs = _row_hashes(ids[own.slots], own.offsets, own.labels, own.weights).reshape(-1, _RUN)
    distinct = 1 + np.count_nonzero(np.diff(np.sort(runs)), axis=1)
    return np.asarray(runs[distinct >= _FEWEST_DISTINCT])


def _row_hashes(indices: Array, offsets: Array, labels: Array, weights: Array) -> Array:
    """The order of a row's entries does not count."""
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(_mixed(indices))])
    outcomes = (labels * weights).astype(np.float32).view(np.uint32)
    return _mixed(np.diff(sums[offsets]) + outcomes)


def _run_hashes(runs: Array) -> Array:
    """Of 53 bits, which JSON holds exactly."""
    return np.asarray(runs @ np.cumprod(np.full(_RUN, GOLDEN)) >> np.uint64(11))


def _short(hashes: Array) -> Array:
    return hashes >> np.uint64(24)


def _mixed(words: Array) -> Array:
    words = words * GOLDEN
    return np.asarray((words ^ words >> np.uint64(29)) * GOLDEN)
