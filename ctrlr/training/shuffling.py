"""The order in which a window's rows are learned."""

import numpy as np

from ctrlr.config.train import TrainOptions
from ctrlr.losses.base import loss_of
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import kernel, u64
from ctrlr.runtime.randomness import permutation


def learning_order(options: TrainOptions, labels: Array, passes: int, window: int) -> Array:
    """Random, but with the clicks spread evenly.

    A model leans towards the last rows that it saw. After a plain shuffle, a chance run of clicks
    near the end shifts every prediction, which on small data costs more than a poor rate does.
    """
    if not options.shuffle:
        return np.arange(len(labels), dtype=np.int32)
    order = permutation(len(labels), options.seed, passes, window)
    if loss_of(options).binary:
        _spread_clicks(order, labels, np.empty_like(order))
    return order


@kernel
def _spread_clicks(order: Array, labels: Array, apart: Array) -> None:
    rows = len(order)
    clicks, others = 0, rows - 1
    for row in order:
        apart[u64(clicks)] = apart[u64(others)] = row  # no branch to mispredict
        clicked = labels[u64(row)] == 1
        clicks += clicked
        others -= not clicked
    front, back, due = 0, rows - 1, rows // 2
    for place in range(rows):
        due += clicks
        clicked = due >= rows
        order[u64(place)] = apart[u64(front if clicked else back)]
        due -= rows * clicked
        front += clicked
        back -= not clicked
