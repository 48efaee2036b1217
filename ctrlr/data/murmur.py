"""MurmurHash3 (Appleby 2011; x86_32), in compiled code."""

from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import load_u32
from ctrlr.runtime.jit import i64, inline, u32, u64

# A hash under way: its state, the bytes that do not fill a word yet, and the length so far.
Begun = tuple[int, int, int]


@inline
def _rotated(word: int, bits: int) -> int:
    return u32(u32(word) << u32(bits) | u32(word) >> u32(32 - bits))


@inline
def _mixed(word: int) -> int:
    return u32(_rotated(u32(word) * u32(0xCC9E2D51), 15) * u32(0x1B873593))


@inline
def _advanced(state: int, word: int) -> int:
    return u32(_rotated(state ^ _mixed(word), 13) * u32(5) + u32(0xE6546B64))


@inline
def absorb(before: Begun, text: Array, start: int, end: int) -> Begun:
    """Go on with text[start:end]. Eight bytes past `end` must exist."""
    state, tail, length = before
    held = length & 3
    left = held + end - start
    word = tail | load_u32(text, start) << u64(8 * held)
    position = start
    while left >= 4:
        state = _advanced(state, word)
        position += 4
        left -= 4
        word = word >> u64(32) | load_u32(text, position) << u64(8 * held)
    return state, word & ((u64(1) << u64(8 * left)) - u64(1)), length + end - start


@inline
def begin(seed: int = 0) -> Begun:
    return u32(seed), u64(0), i64(0)


@inline
def finish(begun: Begun) -> int:
    """The digest, as a uint64 below 2^32. An empty tail mixes to 0, so it needs no branch."""
    state, tail, length = begun
    state = u32(state ^ _mixed(tail) ^ u32(length))
    state = u32((state ^ state >> u32(16)) * u32(0x85EBCA6B))
    state = u32((state ^ state >> u32(13)) * u32(0xC2B2AE35))
    return u64(state ^ state >> u32(16))


@inline
def murmur(text: Array, start: int, end: int) -> int:
    return finish(absorb(begin(), text, start, end))


@inline
def hash_short(before: Begun, low: int, high: int, size: int) -> int:
    """The digest after up to 8 more bytes, given as two words. Having no branch and no load, a
    loop over this is vector code."""
    state, tail, length = before
    shift = u32(8 * (length & 3))
    total = u32(u32(length & 3) + u32(size))
    first = u32(u32(tail) | low << shift)
    second = u32(u32(high << shift) | _top(low, shift))
    once = _advanced(state, first)
    twice = _advanced(once, second)
    mixed = twice if total >= u32(8) else once if total >= u32(4) else state
    rest = _top(high, shift) if total >= u32(8) else second if total >= u32(4) else first
    kept = u32(u32(u32(1) << u32(u32(total << u32(3)) & u32(31))) - u32(1))
    return finish((mixed, u32(rest & kept), u32(length + size)))


@inline
def _top(word: int, bits: int) -> int:
    """A shift by 32 would be void."""
    return u32(u32(word >> u32(1)) >> u32(u32(31) - bits))
