"""Numbers read from text in compiled code."""

import math

import numpy as np

from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import load_u64
from ctrlr.runtime.jit import f64, i64, inline, subroutine, u64

_ZEROS = u64(0x3030303030303030)
_LARGEST = u64((1 << 64) - 1)
_POWERS_OF_TEN = np.array([float(f"1e{power}") for power in range(309)])
_ZERO, _PLUS, _MINUS, _POINT, _E = b"0+-.e"


@inline
def short_integer(text: Array, end: int, digits: int) -> tuple[int, bool]:
    """The 1 to 8 digits before `end`, all at once in one word, and whether they are digits.

    The 8 bytes before `end` must exist.
    """
    word = (load_u64(text, end - 8) ^ _ZEROS) & (_LARGEST << (u64(-8 * digits) & u64(63)))
    valid = ((word + u64(0x7676767676767676)) | word) & u64(0x8080808080808080) == 0
    word = (word * u64(10 << 8 | 1) >> u64(8)) & u64(0x00FF00FF00FF00FF)
    word = (word * u64(100 << 16 | 1) >> u64(16)) & u64(0x0000FFFF0000FFFF)
    return word * u64(10000 << 32 | 1) >> u64(32), valid


@subroutine
def unsigned_integer(text: Array, start: int, end: int) -> tuple[int, bool]:
    """text[start:end] as a uint64, and whether it is one."""
    number = u64(0)
    for position in range(start, end):
        digit = u64(text[position]) - u64(_ZERO)
        if digit > u64(9) or number > (_LARGEST - digit) // u64(10):
            return number, False
        number = number * u64(10) + digit
    return number, end > start


@subroutine
def decimal(text: Array, start: int, end: int) -> float:
    """text[start:end] as a float64: NaN if it is no decimal number, infinite if too large.

    Exact up to 15 digits and powers of ±22, and otherwise within a few units of the last place.
    """
    position = start
    negative = position < end and text[position] == _MINUS
    if negative or (position < end and text[position] == _PLUS):
        position += 1
    mantissa = power = digits = 0
    past_point = False
    while position < end:
        digit = i64(text[u64(position)]) - _ZERO
        if 0 <= digit <= 9:
            digits += 1
            if mantissa < 10**17:
                mantissa = mantissa * 10 + digit
                power -= past_point
            else:
                power += not past_point
        elif digit == _POINT - _ZERO and not past_point:
            past_point = True
        else:
            break
        position += 1
    if digits == 0:
        return math.nan
    if position < end:
        if text[position] | 0x20 != _E:
            return math.nan
        position += 1
        downwards = position < end and text[position] == _MINUS
        if downwards or (position < end and text[position] == _PLUS):
            position += 1
        if position == end:
            return math.nan
        exponent = 0
        for place in range(position, end):
            digit = i64(text[place]) - _ZERO
            if not 0 <= digit <= 9:
                return math.nan
            exponent = min(exponent * 10 + digit, 1 << 40)
        power += -exponent if downwards else exponent
    value = f64(mantissa)
    if power > 308:
        value = math.inf if mantissa else 0.0
    elif power >= 0:
        value *= _POWERS_OF_TEN[power]
    elif power >= -308:
        value /= _POWERS_OF_TEN[-power]
    else:
        value = value / 1e308 / _POWERS_OF_TEN[min(-power - 308, 308)]
    return -value if negative else value
