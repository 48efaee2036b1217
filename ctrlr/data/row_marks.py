"""Hashes by which learned rows are known again: in another format or order, or in another file.

They are of clicks, which outlive the sampling of non-clicks. One row proves nothing, since logs
repeat themselves. A run of rows in their order does. So does finding most of some rows just once
each: by chance, that happens to at most 1/e of them.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ctrlr.data.block import Block
from ctrlr.data.profile import Profile
from ctrlr.data.windows import Rows, Window
from ctrlr.runtime.arrays import Array

_RUNS, _RUN = 32, 16  # that a period keeps, and the rows in each
_ROWS, _FEWEST_ROWS, _FOUND_ONCE = 48, 40, 0.72
_FEWEST_DISTINCT = 12  # rows in a run; a log of few kinds of row would repeat others by chance
_ODD = np.uint64(0x9E3779B97F4A7C15)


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
    clicks = np.flatnonzero(block.labels != 0)
    entries, ends = _entries(block.offsets, clicks)
    weights = np.ones(len(clicks)) if block.weights is None else block.weights[clicks]
    return _row_hashes(block.indices[entries], ends, block.labels[clicks], weights)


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
    entries, ends = _entries(rows.offsets, chosen)
    hashes = _row_hashes(ids[rows.slots[entries]], ends, rows.labels[chosen], rows.weights[chosen])
    runs = hashes.reshape(-1, _RUN)
    return np.asarray(
        runs[1 + np.count_nonzero(np.diff(np.sort(runs)), axis=1) >= _FEWEST_DISTINCT]
    )


def _entries(offsets: Array, rows: Array) -> tuple[Array, Array]:
    """The places of these rows' entries, and where each row ends among them."""
    lengths = offsets[rows + 1] - offsets[rows]
    ends = np.cumsum(lengths)
    return np.arange(lengths.sum()) + np.repeat(offsets[rows] - (ends - lengths), lengths), ends


def _row_hashes(indices: Array, ends: Array, labels: Array, weights: Array) -> Array:
    """The order of a row's entries does not count."""
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(_mixed(indices))])
    outcomes = (labels * weights).astype(np.float32).view(np.uint32)
    return _mixed(np.diff(sums[np.append(0, ends)]) + outcomes)


def _run_hashes(runs: Array) -> Array:
    """Of 53 bits, which JSON holds exactly."""
    hashes: Array = runs @ np.cumprod(np.full(_RUN, _ODD)) >> np.uint64(11)
    return hashes


def _short(hashes: Array) -> Array:
    return hashes >> np.uint64(24)


def _mixed(words: Array) -> Array:
    words = words * _ODD
    mixed: Array = (words ^ words >> np.uint64(29)) * _ODD
    return mixed
