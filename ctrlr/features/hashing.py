"""From tokens to indices: hashed as by scikit-learn's FeatureHasher, or looked up in a table."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ctrlr import limits
from ctrlr.data.murmur import murmur
from ctrlr.errors import DataError, ModelError
from ctrlr.features.respelling import as_categories
from ctrlr.features.tokenize import Tokens
from ctrlr.io.tables.cells import TextCells, cell_span, put_bytes, same_bytes
from ctrlr.runtime.arrays import Array, grown, zeros
from ctrlr.runtime.intrinsics import leading_zeros, load_u64, prefetch
from ctrlr.runtime.jit import i64, inline, kernel, u64
from ctrlr.runtime.randomness import scramble

_SKETCH_BITS = 14
_AHEAD = 16
PADDING = 8  # bytes after a table's text, which is read a word at a time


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


@inline
def long_key(text: Array, start: int, end: int) -> int:
    """A hash of 64 bits, for values that must not collide. Models freeze it."""
    key = u64(end - start)
    for first in range(start, end, 8):
        key = scramble(key + (load_u64(text, first) << u64(8 * max(0, first + 8 - end))))
    return key


@kernel
def _key_each(cells: TextCells, keys: Array) -> None:
    for row in range(cells.rows):
        start, end = cell_span(cells, i64(0), row)
        keys[row] = long_key(cells.text, start, end)


def value_keys(column: TextCells) -> Array:
    """The `long_key` of each cell, in whatever notation. An empty one has 0."""
    keys = np.empty(column.rows, np.uint64)
    _key_each(as_categories(column), keys)
    return keys


def hashed_indices(cells: TextCells, slots: int) -> Array:
    """Of one column of tokens."""
    return np.asarray(hashed_index(hash_cells(cells)[0], slots), np.uint64)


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


class TokenTable(NamedTuple):
    """Token n is text[ends[n] : ends[n + 1]]. A slot holds 0, or its digest · 2^32 + n + 1."""

    slots: Array
    text: Array
    ends: Array


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Tokens in the order of their indices. Token n is text[ends[n] : ends[n + 1]]."""

    text: Array  # uint8
    ends: Array  # int64, from 0
    table: TokenTable | None = None  # a serving export has it ready

    @classmethod
    def of(cls, tokens: Sequence[str]) -> Self:
        encoded = [token.encode() for token in tokens]
        ends = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        return cls(np.frombuffer(b"".join(encoded), np.uint8), ends)

    def __len__(self) -> int:
        return len(self.ends) - 1

    def token(self, number: int) -> str:
        return self.text[self.ends[number] : self.ends[number + 1]].tobytes().decode()

    def tokens(self) -> list[str]:
        text = self.text.tobytes()
        return [text[start:end].decode() for start, end in itertools.pairwise(self.ends.tolist())]

    def only(self, kept: Array) -> "Vocabulary":
        lengths = np.diff(self.ends)
        text = self.text[: self.ends[-1]][np.repeat(kept, lengths)]
        return Vocabulary(text, np.append(0, np.cumsum(lengths[kept])))

    def having_prefix(self, prefix: bytes) -> Array:
        matches: Array = np.diff(self.ends) >= len(prefix)
        for place, byte in enumerate(prefix):
            matches[matches] = self.text[self.ends[:-1][matches] + place] == byte
        return matches

    def stored(self) -> dict[str, Array]:
        if self.table is None:
            return {"tokens": self.text, "token_ends": self.ends}
        return {"tokens": self.table.text, "token_ends": self.ends, "token_slots": self.table.slots}

    def with_table(self) -> "Vocabulary":
        table = table_of(self)
        return Vocabulary(table.text[:-PADDING], table.ends, table)

    def starts_with(self, other: "Vocabulary") -> bool:
        return np.array_equal(self.ends[: len(other.ends)], other.ends) and np.array_equal(
            self.text[: len(other.text)], other.text
        )


def table_of(vocabulary: Vocabulary | None) -> TokenTable:
    """It is read-only, as that of a mapped file is, so that each kernel is compiled once."""
    if vocabulary is not None and vocabulary.table is not None:
        return vocabulary.table
    table = TokenTable(np.zeros(0, np.uint64), np.zeros(0, np.uint8), np.zeros(1, np.int64))
    table = table if vocabulary is None else TokenCounter(vocabulary).table
    for array in table:
        array.flags.writeable = False
    return table


class TokenCounter:
    """Numbers tokens in the order of their first appearance, after those it starts with."""

    def __init__(self, known: Vocabulary) -> None:
        text = grown(known.text, len(known.text), len(known.text) + PADDING)
        self.table = TokenTable(np.zeros(0, np.uint64), text, known.ends.copy())
        self._known = self._size = len(known)
        self._counts = np.zeros(len(known), np.int64)
        self._make_slots(len(known))

    def add(self, tokens: Tokens, count: int) -> None:
        slots, text, ends = self.table
        size, used = self._size, int(ends[self._size])
        if size + count > limits.DISTINCT_FEATURES - limits.FIELDS:
            raise DataError("There are too many different values for --one-hot. Use hashing.")
        if (needed := used + int(tokens.ends[count]) + PADDING) > len(text):
            text = grown(text, used, 2 * needed)
        if size + count > len(self._counts):
            ends = grown(ends, size + 1, 2 * (size + count) + 1)
            self._counts = grown(self._counts, size, 2 * (size + count))
        self.table = TokenTable(slots, text, ends)
        if 3 * (size + count) > 2 * len(slots):
            self._make_slots(size + count)
        self._size = _count(tokens, count, self.table, self._counts, size)

    def vocabulary(self, min_count: int) -> Vocabulary:
        """The tokens it started with, then the new ones that are frequent enough."""
        kept = self._counts[: self._size] >= min_count
        kept[: self._known] = True
        return Vocabulary(self.table.text, self.table.ends[: self._size + 1]).only(kept)

    def _make_slots(self, tokens: int) -> None:
        slots = zeros(1 << (3 * tokens // 2 + 1).bit_length(), np.uint64)
        self.table = self.table._replace(slots=slots)
        if not _fill_slots(self.table, self._size):
            raise ModelError("The encoder is damaged: its vocabulary holds a token twice.")


@inline
def find_slot(table: TokenTable, text: Array, start: int, end: int, digest: int) -> int:
    """The slot that holds text[start:end], or else the empty one where it belongs."""
    mask = u64(len(table.slots) - 1)
    place = u64(digest) & mask
    while table.slots[place]:
        entry = table.slots[place]
        if entry >> u64(32) == digest:
            other = table.ends[number_in(entry)]
            as_long = table.ends[number_in(entry) + 1] - other == end - start
            if as_long and same_bytes(text, start, end, table.text, other):
                break
        place = (place + u64(1)) & mask
    return place


@inline
def number_in(entry: int) -> int:
    """A slot's token, or -1."""
    return i64(entry & u64(0xFFFFFFFF)) - 1


@kernel
def _fill_slots(table: TokenTable, size: int) -> bool:
    for number in range(size):
        start, end = table.ends[number], table.ends[number + 1]
        digest = murmur(table.text, start, end)
        place = find_slot(table, table.text, start, end, digest)
        if table.slots[place]:
            return False
        table.slots[place] = digest << u64(32) | u64(number + 1)
    return True


@kernel
def _count(tokens: Tokens, count: int, table: TokenTable, counts: Array, size: int) -> int:
    for token in range(count):
        coming = i64(tokens.digests[min(token + _AHEAD, count - 1)])
        prefetch(table.slots, coming & (len(table.slots) - 1))
        start, end, digest = tokens.ends[token], tokens.ends[token + 1], u64(tokens.digests[token])
        place = find_slot(table, tokens.text, start, end, digest)
        if not table.slots[place]:
            table.ends[size + 1] = put_bytes(tokens.text, start, end, table.text, table.ends[size])
            size += 1
            table.slots[place] = digest << u64(32) | u64(size)
        counts[number_in(table.slots[place])] += 1
    return size
