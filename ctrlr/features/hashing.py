"""From tokens to indices, as scikit-learn's FeatureHasher does it, and counting the tokens."""

import math

import numpy as np

from ctrlr.data.murmur import murmur
from ctrlr.io.tables.cells import TextCells, cell_span
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import leading_zeros
from ctrlr.runtime.jit import i64, inline, kernel, u64

_SKETCH_BITS = 14


@inline
def hashed_index(digest: int, slots: int) -> int:
    """The digest read as signed, then abs(digest) mod slots + 1. It also works on arrays."""
    signed = (i64(digest) ^ (1 << 31)) - (1 << 31)
    return (abs(signed) & (slots - 1)) + 1


@kernel
def _hash_each(cells: TextCells, digests: Array) -> None:
    for column in range(len(digests)):
        for row in range(cells.rows):
            start, end = cell_span(cells, column, row)
            digests[column, row] = murmur(cells.text, start, end)


def hash_cells(cells: TextCells) -> Array:
    """[columns, rows]"""
    digests = np.empty((len(cells.firsts), cells.rows), np.uint32)
    _hash_each(cells, digests)
    return digests


def new_sketch() -> Array:
    """HyperLogLog registers (Flajolet et al. 2007). Two are merged by their maximum."""
    return np.zeros(1 << _SKETCH_BITS, np.uint8)


@inline
def add_to_sketch(sketch: Array, digest: int) -> None:
    register = digest & u64((1 << _SKETCH_BITS) - 1)
    rank = leading_zeros(digest | u64((1 << _SKETCH_BITS) - 1)) - 31
    sketch[register] = max(sketch[register], rank)


def distinct_in(sketch: Array) -> float:
    """Within about 1%."""
    size, empty = len(sketch), np.count_nonzero(sketch == 0)
    estimate = 0.7213 * size**2 / float(np.exp2(-sketch.astype(np.float64)).sum())
    return size * math.log(size / empty) if empty and estimate < 2.5 * size else estimate


def colliding_share(distinct: float, slots: int) -> float:
    """The chance that a value shares its slot with another."""
    return -math.expm1(max(distinct - 1, 0) * math.log1p(-1 / slots))
