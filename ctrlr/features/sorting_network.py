"""Sorting many short rows of one length at once, with a row in each vector lane."""

import functools

import numpy as np

from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import inline, u64

TILE = 64  # rows sorted side by side


@functools.cache
def sorting_network(count: int) -> Array:
    """Pairs of places to put in order, one after another: merge exchange (Batcher 1968)."""
    pairs: list[tuple[int, int]] = []
    bits = [1 << power for power in reversed(range((count - 1).bit_length()))]
    for stage, bit in enumerate(bits):
        rounds = [(bit, 0), *((larger - bit, bit) for larger in bits[:stage])]
        for gap, wanted in rounds:
            pairs += [(low, low + gap) for low in range(count - gap) if low & bit == wanted]
    return np.array(pairs, np.int64).reshape(-1, 2)


@inline
def sort_tile(tile: Array, network: Array) -> None:
    """A row's key at some place is tile[place · TILE + row]."""
    for pair in range(len(network)):
        lows, highs = u64(network[pair, 0] * TILE), u64(network[pair, 1] * TILE)
        for row in range(TILE):
            low, high = tile[lows + u64(row)], tile[highs + u64(row)]
            tile[lows + u64(row)], tile[highs + u64(row)] = min(low, high), max(low, high)
