"""Gradient boosting of oblivious trees for the logistic loss, as in CatBoost (Prokhorenkova et al.
2018). The rows come in several versions, whose inputs differ by chance. Each tree is grown on one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from ctrlr.data.block import Block
from ctrlr.data.reservoir import weights_of
from ctrlr.features.learned.trees import DEPTH, Forest, new_forest
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import f32, inline, kernel, u64
from ctrlr.runtime.randomness import permutation
from ctrlr.training.crosses import newton_step

_BINS = 32
_GROUP = 4  # inputs whose histograms are filled in one pass over the rows
_SHARE = 0.2  # of the inputs, among which each level chooses
_RATE, _RATE_ROWS, _HIGHEST_RATE = 0.06, 30_000, 0.2  # more rows bear longer steps
_PENALTY = 10.0
_MOST_TREES, _PATIENCE = 1000, 50
_EDGE_ROWS = 4096  # of each label
_PURPOSE = int.from_bytes(b"trees")


class LabelledRows(NamedTuple):
    clicked: Array
    weights: Array  # they sum to the effective number of rows, so that a loss measures evidence

    @classmethod
    def of(cls, block: Block) -> Self:
        weights = weights_of(block)
        return cls(block.labels > 0, weights * (weights.sum() / (np.square(weights).sum() or 1)))

    def losses(self, margins: Array) -> Array:
        """Each row's weighted log loss."""
        against = np.where(self.clicked, -margins, margins)
        losses: Array = np.maximum(against, 0) + np.log1p(np.exp(-np.abs(against)))
        return losses * self.weights


class BinnedInputs:
    """Each input as a byte, [versions, inputs, rows]. The fitted rows come before the held-out."""

    def __init__(self, versions: int, inputs: int, clicked: Array, rows: int) -> None:
        self.bins = np.empty((versions, inputs, rows), np.uint8)
        self.edges = np.empty((inputs, _BINS - 1), np.float32)
        # Both labels count alike for the edges, or rare clicks would share a single bin.
        sides = [np.flatnonzero(clicked == label) for label in (False, True)]
        spread = [each[np.arange(_EDGE_ROWS) * len(each) // _EDGE_ROWS] for each in sides]
        self._spread, self._count = np.concatenate(spread), 0

    def add(self, versions: Sequence[Array]) -> None:
        """One float32 array serves all versions."""
        place, self._count = self._count, self._count + 1
        values = np.sort(np.nan_to_num(versions[0][self._spread], nan=-np.inf))
        self.edges[place] = values[np.arange(_BINS - 1) * len(values) // (_BINS - 1)]
        for version, each in enumerate(versions):
            _bin(each, self.edges[place], self.bins[version, place])
        self.bins[len(versions) :, place] = self.bins[0, place]


class Boosted(NamedTuple):
    forest: Forest
    margins: Array  # of the held-out rows
    bias: float  # what the margins add to the forest's


def boost(
    inputs: BinnedInputs, train: LabelledRows, held: LabelledRows, shift: float, seed: int
) -> Boosted:
    """As many trees as help `held`, whose log-odds are those of `train` plus `shift`."""
    (versions, width, rows), fitted = inputs.bins.shape, len(train.clicked)
    labels, weights = train.clicked.astype(np.float32), train.weights.astype(np.float32)
    rate = float(np.average(labels, weights=weights))
    bias = math.log(rate / (1 - rate))
    margins = np.full((versions, rows), bias, np.float32)
    margins[:, fitted:] += shift
    step = min(_RATE * max(fitted / _RATE_ROWS, 1) ** 0.5, _HIGHEST_RATE)

    def held_out_loss() -> float:
        return float(held.losses(margins[0, fitted:]).sum())

    forest, cuts = new_forest(_MOST_TREES), np.zeros((_MOST_TREES, DEPTH), np.uint8)
    derivatives, leaves = np.empty((fitted, 2), np.float32), np.empty(rows, np.uint8)
    sums, gains = np.empty((_GROUP, _BINS << DEPTH), np.complex64), np.empty(_BINS, np.float32)
    offered = _GROUP * math.ceil(_SHARE * width / _GROUP)
    best, count, best_margins = held_out_loss(), 0, margins[0, fitted:].copy()
    for tree in range(_MOST_TREES if width else 0):
        chances = 1 / (1 + np.exp(-margins[tree % versions, :fitted]))
        derivatives[:, 0] = weights * (labels - chances)
        derivatives[:, 1] = weights * chances * (1 - chances)
        choices = np.resize(permutation(width, seed, _PURPOSE, tree), (DEPTH, offered))
        own = forest.columns[tree], cuts[tree], forest.leaves[tree]
        bins, both = inputs.bins[tree % versions], derivatives.view(np.complex64)
        _grow(bins, both, choices, leaves, sums, gains, *own)
        forest.leaves[tree] *= step
        _add_tree(inputs.bins, leaves, *own, margins)
        if (loss := held_out_loss()) < best:
            best, count, best_margins = loss, tree + 1, margins[0, fitted:].copy()
        if tree >= count + _PATIENCE:
            break
    forest = Forest(*(array[:count].copy() for array in forest))
    forest.thresholds[:] = inputs.edges[forest.columns, cuts[:count]]
    return Boosted(forest, best_margins.astype(np.float64), bias + shift)


@kernel
def _bin(values: Array, edges: Array, bins: Array) -> None:
    """A bin is the count of edges below the number."""
    for row in range(len(values)):
        below = 0
        for edge in range(_BINS - 1):
            below += values[row] > edges[edge]
        bins[row] = below


@kernel
def _grow(
    bins: Array,
    derivatives: Array,
    choices: Array,
    leaves: Array,
    sums: Array,
    gains: Array,
    columns: Array,
    cuts: Array,
    values: Array,
) -> None:
    """A row's gradient and curvature are one complex number, to be added at once."""
    for row in range(len(leaves)):
        leaves[row] = 0
    for level in range(DEPTH):
        best = f32(-1)
        for first in range(0, choices.shape[1], _GROUP):
            group = choices[level, first : first + _GROUP]
            _fill_histograms(bins, group, derivatives, leaves, sums, _BINS << level)
            for member in range(_GROUP):
                _score_cuts(sums[member], 1 << level, gains)
                for cut in range(_BINS - 1):
                    if gains[cut] > best:
                        best, columns[level], cuts[level] = gains[cut], group[member], cut
        _split(bins[columns[level]], cuts[level], level, leaves)
    for leaf in range(len(values)):
        sums[0, leaf] = 0
    for row in range(len(derivatives)):
        sums[0, leaves[row]] += derivatives[row, 0]
    for leaf in range(len(values)):
        values[leaf] = newton_step(sums[0, leaf].real, sums[0, leaf].imag + _PENALTY)


@kernel
def _add_tree(
    bins: Array, leaves: Array, columns: Array, cuts: Array, values: Array, margins: Array
) -> None:
    for version in range(len(bins)):
        for row in range(len(leaves)):
            leaves[row] = 0
        for level in range(DEPTH):
            _split(bins[version, columns[level]], cuts[level], level, leaves)
        for row in range(len(leaves)):
            margins[version, row] += values[leaves[row]]


@inline
def _split(bins: Array, cut: int, level: int, leaves: Array) -> None:
    bit = np.uint8(1 << level)
    for row in range(len(leaves)):
        leaves[row] |= bit if bins[row] > cut else np.uint8(0)


@inline
def _fill_histograms(
    bins: Array, group: Array, derivatives: Array, leaves: Array, sums: Array, size: int
) -> None:
    for member in range(_GROUP):
        for place in range(size):
            sums[member, place] = 0
    first, second, third, fourth = bins[group[0]], bins[group[1]], bins[group[2]], bins[group[3]]
    for row in range(len(derivatives)):
        start, both = u64(leaves[row]) * u64(_BINS), derivatives[row, 0]
        sums[0, start + first[row]] += both
        sums[1, start + second[row]] += both
        sums[2, start + third[row]] += both
        sums[3, start + fourth[row]] += both


@inline
def _score_cuts(sums: Array, leaf_count: int, gains: Array) -> None:
    """For a cut after each bin, twice what the loss would fall by. `sums` become running sums."""
    for cut in range(_BINS):
        gains[cut] = 0
    for leaf in range(leaf_count):
        own = sums[leaf * _BINS : (leaf + 1) * _BINS]
        whole = own[0]
        for cut in range(1, _BINS):
            whole += own[cut]
            own[cut] = whole
        for cut in range(_BINS):
            gains[cut] += _gain(own[cut]) + _gain(whole - own[cut])


@inline
def _gain(sums: complex) -> float:
    return sums.real * sums.real / (sums.imag + f32(_PENALTY))
