"""From feature indices, which go up to 2^64 − 1, to slots, which count up as features appear.

Tables are addressed by slot, so their size follows the distinct features. Frequent features
tend to come first, which also packs them into few cache lines.
"""

from typing import NamedTuple

import numpy as np

from ctrlr import limits
from ctrlr.errors import DataError
from ctrlr.runtime import memory
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import prefetch, trailing_zeros, words_equal
from ctrlr.runtime.jit import i64, inline, kernel, u64
from ctrlr.runtime.randomness import scramble

UNSEEN = 0  # the slot of every index that has none; its weights stay zero
BIAS = 1
FIRST_FEATURE = 2

# Indices up to the default hashing's largest address an array directly. It costs 64 MiB at most.
_DIRECT = u64((1 << 24) + 1)
_AHEAD = u64(256)
_RUN = 64  # entries, a bit for each in a word


class _Tables(NamedTuple):
    direct: Array  # its last place stays UNSEEN, and stands for every larger index
    hashed: Array  # open addressing, at most half full. It holds slots; `ids` has their keys.
    ids: Array


class FeatureMap:
    def __init__(self, ids: Array | None = None) -> None:
        """`ids` take the first slots, in their order."""
        self.count = FIRST_FEATURE  # of slots
        self._large = 0
        self._tables = _Tables(
            memory.zeros(int(_DIRECT) + 1, np.uint32),
            np.zeros(2, np.uint32),
            np.zeros(2, np.uint64),
        )
        if ids is not None:
            self.add(ids.astype(np.uint64), np.empty(len(ids), np.uint32))

    @property
    def ids(self) -> Array:
        """The index of each slot, the two reserved ones included."""
        count = self.count  # read first: another thread may be adding
        return self._tables.ids[:count]

    def add(self, indices: Array, slots: Array) -> None:
        """Write each index's slot, giving new indices the next free ones."""
        done = 0
        while done < len(indices):
            stopped, self.count, self._large = _look_up(
                self._tables, indices[done:], slots[done:], True, self.count, self._large
            )
            done += stopped
            if done < len(indices):
                self._grow()

    def find(self, indices: Array) -> Array:
        """Each index's slot, or UNSEEN. Several threads may call this at once."""
        slots = np.empty(len(indices), np.uint32)
        _look_up(self._tables, indices, slots, False, self.count, self._large)
        return slots

    def _grow(self) -> None:
        direct, hashed, ids = self._tables
        if self.count >= limits.DISTINCT_FEATURES:
            raise DataError(f"The data has over {limits.DISTINCT_FEATURES:,} distinct features.")
        if self.count == len(ids):
            size = min(max(1 << 16, 8 * self.count), limits.DISTINCT_FEATURES)
            self._tables = _Tables(direct, hashed, memory.grown(ids, self.count, size))
        else:
            size = max(1 << 12, len(hashed) * (8 if len(hashed) < 1 << 23 else 2))
            del hashed
            self._tables = _Tables(direct, memory.zeros(size, np.uint32), ids)
            _rehash(self._tables, self.count)

    def slots_by_index(self, count: int) -> Array:
        """The features among the first `count` slots, in the order of their indices."""
        ids = self.ids[FIRST_FEATURE:count]
        if len(ids) and ids.max() >> 32:
            return (np.argsort(ids) + FIRST_FEATURE).astype(np.uint32)
        # Sorting the slot along in the key's low half is three times as fast as argsort.
        keys = ids << np.uint64(32)
        keys |= np.arange(FIRST_FEATURE, count, dtype=np.uint32)
        keys.sort()
        return keys.astype(np.uint32)


@inline
def _home(hashed: Array, index: int) -> int:
    return i64(scramble(index) & u64(len(hashed) - 1))


@inline
def _find_directly(direct: Array, indices: Array, slots: Array, first: int) -> int:
    """Fill a run of slots, and return a bit for each that may be left to find."""
    start = u64(first)
    if first + _RUN + i64(_AHEAD) > len(indices):
        return ~u64(0) >> u64(max(0, first + _RUN - len(indices)))
    # Nearly always this is all, so it has a loop of its own, with no branch.
    for step in range(_RUN):
        entry = start + u64(step)
        prefetch(direct, min(indices[entry + _AHEAD], _DIRECT))
        slots[entry] = direct[min(indices[entry], _DIRECT)]
    return u64(words_equal(slots, first, UNSEEN))


@kernel
def _look_up(
    tables: _Tables, indices: Array, slots: Array, adding: bool, count: int, large: int
) -> tuple[int, int, int]:
    """Returns how far it came before a table was full, and the new counts."""
    direct, hashed, ids = tables
    last = u64(len(indices) - 1)
    for first in range(0, len(indices), _RUN):
        left = _find_directly(direct, indices, slots, first)
        while left:
            entry = u64(first + trailing_zeros(left))
            left &= left - u64(1)
            index = indices[entry]
            table, place = direct, i64(index)
            if index >= _DIRECT:
                prefetch(hashed, _home(hashed, indices[min(entry + _AHEAD, last)]))
                soon = indices[min(entry + (_AHEAD >> u64(1)), last)]
                prefetch(ids, hashed[u64(_home(hashed, soon))])
                table, place = hashed, _home(hashed, index)
                while table[u64(place)] != UNSEEN and ids[table[u64(place)]] != index:
                    place = (place + 1) & (len(hashed) - 1)
            if table[u64(place)] == UNSEEN and adding:
                if count == len(ids) or 2 * (large + 1) > len(hashed):
                    return i64(entry), count, large
                table[u64(place)], ids[count] = count, index
                count += 1
                large += index >= _DIRECT
            slots[entry] = table[u64(place)]
    return len(indices), count, large


@kernel
def _rehash(tables: _Tables, count: int) -> None:
    _, hashed, ids = tables
    for slot in range(FIRST_FEATURE, count):
        prefetch(hashed, _home(hashed, ids[min(slot + i64(_AHEAD), count - 1)]))
        if ids[slot] >= _DIRECT:
            place = _home(hashed, ids[slot])
            while hashed[place] != UNSEEN:
                place = (place + 1) & (len(hashed) - 1)
            hashed[place] = slot
