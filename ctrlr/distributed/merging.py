"""Merging what several shards have learned from the same start (Agarwal et al. 2014).

A weight becomes Σ G·w / Σ G over the shards that touched it, G being a shard's accumulated squared
gradient: what it gained in the round, plus its share, by rows, of what there was before.
"""

from typing import NamedTuple

import numpy as np

from ctrlr.data.feature_map import BIAS
from ctrlr.distributed.cluster import received
from ctrlr.models.parameters import Parameters
from ctrlr.models.row import VECTOR_CELL, VECTOR_START
from ctrlr.optim.base import MergedRound, optimizer_of
from ctrlr.optim.state import CELL, LAST_STEP, SCALE, SQUARES, WEIGHT
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import f64, inline, kernel

# While a state is merged, it holds the squares gained, and G.
_GAINED, _MASS = SQUARES, LAST_STEP
_FIRST_SQUARES = 1.0  # as in AdaGrad; without it a shard with tiny gradients would have no say


class ModelUpdate(NamedTuple):
    """What some shards learned in a round: a row for the bias, then one for each feature."""

    ids: Array  # ascending, after a 0 for the bias
    table: Array
    shares: Array  # float32: the part of the round's rows that is in shards with that feature
    cells: int  # in a row of the table; a vector may follow them
    loss: float
    weight: float


def _cells(table: Array, count: int) -> list[Array]:
    return [table[:, CELL * cell : CELL * (cell + 1)] for cell in range(count)]


def _squares_in_unit(before: Array, scale: Array) -> Array:
    """The states' squares as they count once their scales have grown to `scale`."""
    ratio = before[:, SCALE] / np.maximum(scale, np.finfo(np.float32).tiny)
    squares: Array = before[:, SQUARES] * ratio * ratio
    return squares


def update_of(
    learned: Parameters, start: Array, ids: Array, share: float, loss: float, weight: float
) -> ModelUpdate:
    """`start` is the table, from the bias on, before the round. `learned` is used up."""
    learned.flush_decay()
    table, count = learned.table[BIAS:], learned.layout.cells
    for place, (cell, before) in enumerate(
        zip(_cells(table, count), _cells(start, count), strict=True)
    ):
        if learned.layout.has_vectors and place == VECTOR_CELL // CELL:
            table[:, VECTOR_START:] *= cell[:, WEIGHT, None]
            cell[:, WEIGHT] = 1
        else:
            optimizer_of(learned.options).before_merge(cell)
        earlier = _squares_in_unit(before, cell[:, SCALE])
        cell[:, _GAINED] = np.maximum(cell[:, SQUARES] - earlier, 0)
        cell[:, _MASS] = cell[:, _GAINED] + share * (_FIRST_SQUARES + earlier)
    keys = np.concatenate((np.zeros(1, np.uint64), ids))
    return ModelUpdate(keys, table, np.full(len(table), share, np.float32), count, loss, weight)


def merge(left: ModelUpdate, right: ModelUpdate) -> ModelUpdate:
    room = len(left.ids) + len(right.ids)
    both = ModelUpdate(
        np.empty(room, np.uint64),
        np.empty((room, left.table.shape[1]), np.float32),
        np.empty(room, np.float32),
        left.cells,
        left.loss + right.loss,
        left.weight + right.weight,
    )
    count = _merge(_received(left), _received(right), both)
    return both._replace(ids=both.ids[:count], table=both.table[:count], shares=both.shares[:count])


def _received(update: ModelUpdate) -> ModelUpdate:
    ids, table, shares = (received(array) for array in update[:3])
    return update._replace(ids=ids, table=table, shares=shares)


@kernel
def _merge(left: ModelUpdate, right: ModelUpdate, both: ModelUpdate) -> int:
    a = b = count = 0
    while a < len(left.ids) or b < len(right.ids):
        in_left = b == len(right.ids) or (a < len(left.ids) and left.ids[a] <= right.ids[b])
        in_right = a == len(left.ids) or (b < len(right.ids) and right.ids[b] <= left.ids[a])
        first, row = (left, a) if in_left else (right, b)
        both.ids[count], both.shares[count] = first.ids[row], first.shares[row]
        for column in range(both.table.shape[1]):
            both.table[count, column] = first.table[row, column]
        if in_left and in_right:
            both.shares[count] += right.shares[b]
            _blend(both.table[count], right.table[b], both.cells)
        a, b, count = a + in_left, b + in_right, count + 1
    return count


@inline
def _blend(row: Array, other: Array, cells: int) -> None:
    pull = 0.0
    for at in range(0, CELL * cells, CELL):
        scale = max(f64(row[at + SCALE]), f64(other[at + SCALE]), 1e-38)
        own, others = (row[at + SCALE] / scale) ** 2, (other[at + SCALE] / scale) ** 2
        mass = own * row[at + _MASS] + others * other[at + _MASS]
        pull = others * other[at + _MASS] / mass if mass > 0 else 0.5
        row[at + WEIGHT] += pull * (f64(other[at + WEIGHT]) - row[at + WEIGHT])
        row[at + _GAINED] = own * row[at + _GAINED] + others * other[at + _GAINED]
        row[at + _MASS], row[at + SCALE] = mass, max(row[at + SCALE], other[at + SCALE])
    # A vector follows its state, which is the last.
    for column in range(CELL * cells, len(row)):
        row[column] += pull * (f64(other[column]) - row[column])


def absorb(
    parameters: Parameters, slots: Array, update: ModelUpdate, rows: int, shards: int
) -> None:
    """Move flushed parameters on by a round of `rows` rows. `slots` are those of the update."""
    table, optimizer = update.table.copy(), optimizer_of(parameters.options)
    start = parameters.table.take(slots, axis=0)
    touching = np.maximum(update.shares * shards, 1)  # how many shards, were they of one size
    # A weight has decayed only for the rows of the shards that touched it. It owes that of the
    # other rows, divided among those shards just as their gradients were.
    owed = rows * np.maximum(1 - update.shares, 0) / touching
    merged = MergedRound(rows, parameters.rates, touching, rows - owed)
    for cell, before in zip(_cells(table, update.cells), _cells(start, update.cells), strict=True):
        # A mean goes only as far as one shard, so steps should shrink only as one shard's do.
        gained = cell[:, _GAINED] / (1 if optimizer.merges_as_sum else touching)
        cell[:, SQUARES] = _squares_in_unit(before, cell[:, SCALE]) + gained
        cell[:, LAST_STEP] = optimizer.merged_last_step(cell, before, merged)
    parameters.table[slots] = table
    parameters.clock = rows
    parameters.flush_decay()
