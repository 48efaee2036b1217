"""A read-only feature map that needs no building, so it can be used where it lies in a file.

Indices are stored in ascending order, and an index's slot is its place plus FIRST_FEATURE.
"""

import functools
from typing import NamedTuple, Self

import numpy as np

from ctrlr.data.feature_map import FIRST_FEATURE, UNSEEN, FeatureMap
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import prefetch
from ctrlr.runtime.jit import i64, inline, kernel, u64
from ctrlr.runtime.randomness import scramble

_RUN = 64  # look-ups whose cache misses overlap
_DROPPED_PER_WORD = 8  # of the filter, which then errs on about 3% of other indices


class SortedIndices(NamedTuple):
    ids: Array  # uint32 or uint64
    starts: Array  # uint32: ids[starts[b] : starts[b + 1]] are those for which id >> shift is b
    dropped: Array  # uint64: a Bloom filter of the indices that were seen, but have no weight
    shift: int


class SortedMap(FeatureMap):
    """All dropped indices share the last slot, which scores as UNSEEN does but counts as seen."""

    def __init__(self, ids: Array, starts: Array, dropped: Array) -> None:
        for array in (ids, starts, dropped):
            array.flags.writeable = False
        self.table = SortedIndices(ids, starts, dropped, _shift(ids, len(starts) - 1))
        self.count = FIRST_FEATURE + len(ids) + 1

    @classmethod
    def of(cls, kept: Array, dropped: Array) -> Self:
        """Both are uint64, and `kept` ascends."""
        buckets = max(2, 1 << (len(kept) // 4).bit_length())
        edges = np.arange(buckets, dtype=np.uint64) << np.uint64(_shift(kept, buckets))
        starts = np.append(kept.searchsorted(edges), len(kept)).astype(np.uint32)
        words = np.zeros(-(-len(dropped) // _DROPPED_PER_WORD), np.uint64)
        _fill_filter(dropped, words)
        return cls(kept if kept.max(initial=0) >> 32 else kept.astype(np.uint32), starts, words)

    def is_sound(self) -> bool:
        """Whether arrays from a file are safe to search."""
        ids, starts = self.table.ids, self.table.starts
        ordered = (ids[1:] > ids[:-1]).all() and (starts[1:] >= starts[:-1]).all()
        return bool(ordered and len(starts) > 2 and starts[-1] == len(ids))

    @functools.cached_property
    def ids(self) -> Array:
        return np.pad(self.table.ids.astype(np.uint64), (FIRST_FEATURE, 1))

    def add(self, indices: Array, slots: Array) -> None:
        raise TypeError("a sorted map is read-only")

    def find(self, indices: Array) -> Array:
        slots = np.empty(len(indices), np.uint32)
        _find(self.table, indices, slots)
        return slots

    def slots_by_index(self, count: int) -> Array:
        return np.arange(FIRST_FEATURE, min(count, self.count - 1), dtype=np.uint32)


def _shift(ids: Array, buckets: int) -> int:
    largest = int(ids[-1]) if len(ids) else 0
    return max(0, largest.bit_length() - (buckets - 1).bit_length())


@kernel
def _find(table: SortedIndices, indices: Array, slots: Array) -> None:
    find_slots(table, indices, slots)


@inline
def find_slots(table: SortedIndices, indices: Array, slots: Array) -> None:
    ids, starts, dropped, shift = table
    last_bucket = u64(len(starts) - 2)
    for first in range(0, len(indices), _RUN):
        run = indices[first : first + _RUN]
        for index in run:
            prefetch(starts, i64(min(index >> u64(shift), last_bucket)))
        for index in run:
            prefetch(ids, i64(starts[min(index >> u64(shift), last_bucket)]))
        for step, index in enumerate(run):
            bucket = min(index >> u64(shift), last_bucket)
            place = place_among(ids, i64(starts[bucket]), i64(starts[bucket + u64(1)]), index)
            slot = UNSEEN if place < 0 else FIRST_FEATURE + place
            if place < 0 and len(dropped):
                word, bits = _filter_bits(dropped, index)
                if dropped[word] & bits == bits:
                    slot = FIRST_FEATURE + len(ids)
            slots[u64(first + step)] = slot


@inline
def place_among(ascending: Array, start: int, end: int, index: int) -> int:
    """Where the index is in ascending[start:end], or −1."""
    size = end - start
    while size > 1:
        half = size >> 1
        start += half * (ascending[u64(start + half)] <= index)
        size -= half
    return start if size and ascending[u64(start)] == index else -1


@inline
def _filter_bits(words: Array, index: int) -> tuple[int, int]:
    """All four bits of an index lie in one word, so a test costs one cache miss."""
    mixed, bits = scramble(index), u64(0)
    for place in range(0, 24, 6):
        bits |= u64(1) << (mixed >> u64(place) & u64(63))
    return (mixed >> u64(32)) * u64(len(words)) >> u64(32), bits


@kernel
def _fill_filter(indices: Array, words: Array) -> None:
    for index in indices:
        word, bits = _filter_bits(words, index)
        words[word] |= bits
