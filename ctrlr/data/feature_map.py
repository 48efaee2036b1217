"""From feature indices, which go up to 2^64 − 1, to slots, which count up as features appear.

Tables are addressed by slot, so their size follows the distinct features. Frequent features
tend to come first, which also packs them into few cache lines.

Indices are stored in ascending order, and an index's slot is its place plus FIRST_FEATURE.
"""

import functools
from typing import NamedTuple, Self

import numpy as np

from ctrlr import limits
from ctrlr.errors import DataError
from ctrlr.runtime.arrays import Array, grown, zeros
from ctrlr.runtime.intrinsics import prefetch, trailing_zeros, words_equal
from ctrlr.runtime.jit import i64, inline, kernel, u64
from ctrlr.runtime.randomness import scramble

UNSEEN = 0  # the slot of every index that has none; its weights stay zero
BIAS = 1
FIRST_FEATURE = 2

# Indices up to the default hashing's largest address an array directly. It costs 64 MiB at most.
_DIRECT = u64((1 << 24) + 1)
_AHEAD = u64(256)
_FINDING, _GUESSING, _ADDING, _COMPLETING = range(4)
_RUN = 64  # entries, a bit for each in a word
_DROPPED_PER_WORD = 8  # of the filter, which then errs on about 3% of other indices


class _Tables(NamedTuple):
    direct: Array  # its last place stays UNSEEN, and stands for every larger index
    hashed: Array  # open addressing, at most half full. It holds slots; `ids` has their keys.
    ids: Array


class FeatureMap:
    def __init__(self, ids: Array | None = None) -> None:
        """`ids` take the first slots, in their order."""
        self.count = FIRST_FEATURE  # of slots
        self._large = 0
        direct = zeros(int(_DIRECT) + 1, np.uint32)
        self._tables = _Tables(direct, np.zeros(2, np.uint32), np.zeros(2, np.uint64))
        if ids is not None:
            self.add(ids.astype(np.uint64), np.empty(len(ids), np.uint32))

    @property
    def ids(self) -> Array:
        """The index of each slot, the two reserved ones included."""
        count = self.count  # read first: another thread may be adding
        return self._tables.ids[:count]

    def add(self, indices: Array, slots: Array, guessed: bool = False) -> None:
        """Write each index's slot, giving new indices the next free ones. If the slots were
        `guessed`, only those that are UNSEEN are left to do."""
        done, task = 0, _COMPLETING if guessed else _ADDING
        while done < len(indices):
            stopped, self.count, self._large = _look_up(
                self._tables, indices[done:], slots[done:], task, self.count, self._large
            )
            done += stopped
            if done < len(indices):
                self._grow()

    def find(self, indices: Array, guessing: bool = False) -> Array:
        """Each index's slot, or UNSEEN. Several threads may call this at once, and while another
        adds if they are `guessing`, which leaves large indices UNSEEN."""
        slots, task = np.empty(len(indices), np.uint32), _GUESSING if guessing else _FINDING
        _look_up(self._tables, indices, slots, task, self.count, self._large)
        return slots

    def _grow(self) -> None:
        direct, hashed, ids = self._tables
        if self.count >= limits.DISTINCT_FEATURES:
            raise DataError(f"The data has over {limits.DISTINCT_FEATURES:,} distinct features.")
        if self.count == len(ids):
            size = min(max(1 << 16, 8 * self.count), limits.DISTINCT_FEATURES)
            self._tables = _Tables(direct, hashed, grown(ids, self.count, size))
        else:
            size = max(1 << 12, len(hashed) * (8 if len(hashed) < 1 << 23 else 2))
            del hashed
            self._tables = _Tables(direct, zeros(size, np.uint32), ids)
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
    tables: _Tables, indices: Array, slots: Array, task: int, count: int, large: int
) -> tuple[int, int, int]:
    """Returns how far it came before a table was full, and the new counts."""
    direct, hashed, ids = tables
    last = u64(len(indices) - 1)
    for first in range(0, len(indices), _RUN):
        if task != _COMPLETING:
            left = _find_directly(direct, indices, slots, first)
        elif first + _RUN <= len(indices):
            left = u64(words_equal(slots, first, UNSEEN))
        else:
            left = ~u64(0) >> u64(first + _RUN - len(indices))
        while left:
            entry = u64(first + trailing_zeros(left))
            left &= left - u64(1)
            index = indices[entry]
            table, place = direct, i64(index)
            if task == _GUESSING:
                slots[entry] = direct[min(index, _DIRECT)]
                continue
            if index >= _DIRECT:
                prefetch(hashed, _home(hashed, indices[min(entry + _AHEAD, last)]))
                soon = indices[min(entry + (_AHEAD >> u64(1)), last)]
                prefetch(ids, hashed[u64(_home(hashed, soon))])
                table, place = hashed, _home(hashed, index)
                while table[u64(place)] != UNSEEN and ids[table[u64(place)]] != index:
                    place = (place + 1) & (len(hashed) - 1)
            if table[u64(place)] == UNSEEN and task >= _ADDING:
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

    def add(self, indices: Array, slots: Array, guessed: bool = False) -> None:
        raise TypeError("a sorted map is read-only")

    def find(self, indices: Array, guessing: bool = False) -> Array:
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
