"""One spelling for whole numbers and truth values: 3 for 3.0, and true for True."""

from ctrlr.io.numerals import decimal
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import load_u64
from ctrlr.runtime.jit import i64, inline, subroutine, u64

MOST_GROWTH = 16  # in bytes, from 1e+15 to its digits

_ZERO, _POINT, _MINUS, _PLUS, _E = b"0.-+e"
_TRUE, _FALSE = (u64(int.from_bytes(word, "little")) for word in (b"true", b"false"))
_EXACT = 2.0**53


@subroutine
def put_whole(source: Array, start: int, end: int, text: Array, position: int) -> int:
    """Copy a cell, and return where it ends. Eight bytes from `start` must exist."""
    digits = point = start + (source[u64(start)] == _MINUS)
    while point < end and u64(i64(source[u64(point)]) - _ZERO) <= u64(9):
        point += 1
    lowered = 0
    if digits < point < end:
        zeros = point + 1
        while zeros < end and source[zeros] == _ZERO:
            zeros += 1
        if source[point] == _POINT and zeros == end > point + 1:
            end = point
            start += digits > start and point == digits + 1 and source[digits] == _ZERO
        # 12e4 may be a hexadecimal id. Programs write 1.2E5 or 1e+05.
        elif source[point] == _POINT or (point + 1 < end and source[point + 1] == _PLUS):
            number = decimal(source, start, end) if _has_exponent(source, point, end) else 0.5
            if abs(number) < _EXACT and number == i64(number):
                return _put_integer(i64(number), text, position)
    elif 4 <= end - start <= 5:
        word = (load_u64(source, start) | u64(0x2020202020)) & (
            (u64(1) << u64(8 * (end - start))) - u64(1)
        )
        lowered = 0x20 * (word in (_TRUE, _FALSE))
    for place in range(start, end):
        text[u64(position + place - start)] = source[u64(place)] | lowered
    return position + end - start


@inline
def _has_exponent(text: Array, start: int, end: int) -> bool:
    while start < end and text[start] | 0x20 != _E:
        start += 1
    return start < end


@inline
def _put_integer(number: int, text: Array, position: int) -> int:
    text[position] = _MINUS
    start = end = position + (number < 0)
    rest = abs(number)
    while rest or end == start:
        rest //= 10
        end += 1
    rest = abs(number)
    for place in range(end - 1, start - 1, -1):
        text[place] = _ZERO + rest % 10
        rest //= 10
    return end
