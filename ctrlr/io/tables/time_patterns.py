"""strptime patterns, compiled to steps that a kernel follows.

Arrow's strptime has no fractions of a second, and loses the clock as written to the offset. Its
cast takes only ISO 8601, and fails whole on one bad cell.
"""

import enum
import re

import numpy as np

from ctrlr.errors import UsageError, quoted
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import i64, inline, kernel

BAD = -(1 << 63) + 1
NO_ZONE = 1 << 40

# What a step reads.
_DIGITS, _YEAR, _MONTH, _FRACTION, _BYTE, _GAP, _BEFORE_TIME, _WORD, _HALF, _ZONE = range(10)


class TimePart(enum.IntEnum):
    YEAR = 0
    MONTH = 1
    DAY = 2
    HOUR = 3
    MINUTE = 4
    SECOND = 5
    MICROSECOND = 6
    HALF_DAY = 7  # 0 for a clock of 24 hours, 1 for AM, 2 for PM
    ZONE = 8  # seconds east of UTC
    UNUSED = 9


# Each directive's step, the part it fills, and the fewest and most digits it takes.
_DIRECTIVES = {
    "%Y": (_YEAR, TimePart.YEAR, 4, 4),
    "%y": (_YEAR, TimePart.YEAR, 2, 2),
    "%m": (_DIGITS, TimePart.MONTH, 1, 2),
    "%b": (_MONTH, TimePart.MONTH, 1, 2),
    "%d": (_DIGITS, TimePart.DAY, 1, 2),
    "%H": (_DIGITS, TimePart.HOUR, 1, 2),
    "%M": (_DIGITS, TimePart.MINUTE, 1, 2),
    "%S": (_DIGITS, TimePart.SECOND, 1, 2),
    "%f": (_FRACTION, TimePart.MICROSECOND, 1, 9),
    "%p": (_HALF, TimePart.HALF_DAY, 0, 0),
    "%z": (_ZONE, TimePart.ZONE, 0, 0),
    "%a": (_WORD, TimePart.UNUSED, 0, 0),
    "%%": (_BYTE, TimePart.UNUSED, ord("%"), ord("%")),
}
_SYNONYMS = {
    "%B": "%b", "%h": "%b", "%e": "%d", "%A": "%a", "%Z": "%z", "%I": "%H",
    "%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%R": "%H:%M",
}  # fmt: skip
# Only built-in patterns have these: a year of 2 or 4 digits, what parts a date, what parts a date
# from a time, and what starts a fraction. They also have [optional groups].
_LOOSE = {
    "{year}": (_YEAR, TimePart.YEAR, 2, 4),
    "{-}": (_GAP, TimePart.UNUSED, 1, 0),
    "{T}": (_BEFORE_TIME, TimePart.UNUSED, 0, 0),
    "{.}": (_BYTE, TimePart.UNUSED, ord("."), ord(",")),
}
ANY_TIME = "[{T}%H[:%M[:%S[{.}%f]]][%p]][%z]"

_MONTHS = np.array(
    [int.from_bytes(name) for name in b"jan feb mar apr may jun jul aug sep oct nov dec".split()]
)
_AM, _PM, _UTC, _GMT, _Z = map(int.from_bytes, (b"am", b"pm", b"utc", b"gmt", b"z"))
_DAYS_BEFORE = np.array([0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365])
_SPACE, _ZERO, _PLUS, _MINUS, _COLON, _COMMA, _POINT, _SLASH, _T = b" 0+-:,./T"


def user_steps(pattern: str) -> Array:
    """The steps for a --time-format. One that names only a date allows any time after it."""
    whole = re.sub("%.", lambda found: _SYNONYMS.get(found[0], found[0]), pattern.strip())
    tokens = re.findall("%.?|.", whole, re.DOTALL)
    for token in tokens:
        if token.startswith("%") and token not in _DIRECTIVES:
            known = " ".join([*_DIRECTIVES, *_SYNONYMS])
            raise UsageError(f"--time-format: {quoted(token)} is not one of {known}.")
    if "%I" in pattern and "%p" not in tokens:
        raise UsageError("--time-format: %I needs %p, for AM or PM. A 24-hour clock is %H.")
    if "%d" in tokens and not {"%m", "%b"} & set(tokens):
        raise UsageError("--time-format has a day but no month. %m is the month, %M the minute.")
    return (
        _steps(tokens) if "%H" in tokens else np.vstack([_steps(tokens), built_in_steps(ANY_TIME)])
    )


def built_in_steps(pattern: str) -> Array:
    return _steps(re.findall(r"%.|\{.*?\}|.", pattern), with_groups=True)


def _steps(tokens: list[str], with_groups: bool = False) -> Array:
    """Rows of (step, part, fewest, most, skip). When the first step of an optional group fails,
    `skip` steps are passed over; any other failure is the cell's."""
    steps: list[list[int]] = []
    groups = []
    numeric = [_DIRECTIVES.get(token, (_BYTE,))[0] in (_DIGITS, _YEAR) for token in tokens]
    for place, token in enumerate(tokens):
        if with_groups and token == "[":
            groups.append(len(steps))
        elif with_groups and token == "]":
            first = groups.pop()
            steps[first][4] = len(steps) - first
        elif known := _DIRECTIVES.get(token) or _LOOSE.get(token):
            step, part, fewest, most = known
            run_together = numeric[place] and sum(numeric[max(place - 1, 0) : place + 2]) > 1
            steps.append([step, part, most if run_together else fewest, most, 0])
        elif token.isspace():
            steps.append([_GAP, TimePart.UNUSED, 0, 0, 0])
        else:
            steps += [[_BYTE, TimePart.UNUSED, byte, byte, 0] for byte in token.encode()]
    return np.array(steps, np.int64)


@kernel
def read_times(
    text: Array, offsets: Array, steps: Array, parts: Array, clocks: Array, zones: Array
) -> None:
    """Each cell's microseconds since 1970 on its own clock, or BAD; and its zone, or NO_ZONE.

    Each cell must end with a zero byte, at which every step stops.
    """
    for cell in range(len(clocks)):
        for part in range(len(parts)):
            parts[part] = 0
        parts[0], parts[1], parts[2], parts[TimePart.ZONE.value] = 1970, 1, 1, NO_ZONE
        position, turn = i64(offsets[cell]), 0
        while turn < len(steps) and position >= 0:
            end, value = _follow(text, position, steps[turn, 0], steps[turn, 2], steps[turn, 3])
            if end < 0 and steps[turn, 4]:
                turn += steps[turn, 4]
            else:
                position, parts[steps[turn, 1]] = end, value
                turn += 1
        clocks[cell] = _microseconds(parts) if position == offsets[cell + 1] - 1 else BAD
        zones[cell] = parts[TimePart.ZONE.value]


@inline
def _follow(text: Array, start: int, step: int, fewest: int, most: int) -> tuple[int, int]:
    """Where the step ends, or −1 if the text does not fit, and the value it read."""
    if step == _BYTE:
        return start + 1 if text[start] == fewest or text[start] == most else -1, 0
    if step <= _FRACTION:
        end, value = _digits(text, start, most)
        if step == _MONTH and end == start:
            end, word = _word(text, start)
            for month in range(12):
                if word == _MONTHS[month]:
                    return end, month + 1
            return -1, 0
        if end - start < fewest or (step == _YEAR and end - start == 3):
            return -1, 0
        if step == _YEAR and end - start == 2:
            value += 2000 if value < 69 else 1900
        if step == _FRACTION:
            for _ in range(9 - (end - start)):
                value *= 10
            value //= 1000
        return end, value
    end = start
    if step == _GAP and fewest and (text[end] == _COMMA or _MINUS <= text[end] <= _SLASH):
        end += 1
    if step == _BEFORE_TIME and (text[end] == _COMMA or text[end] == _COLON or text[end] == _T):
        end += 1
    while text[end] == _SPACE:
        end += 1
    if step == _GAP:
        return end if end - start >= fewest else -1, 0
    if step == _BEFORE_TIME:
        return end if end > start and 0 <= text[end] - _ZERO <= 9 else -1, 0
    after, word = _word(text, end)
    if step == _HALF:
        return after if word in (_AM, _PM) else -1, 1 + (word == _PM)
    if step == _WORD:
        for month in range(12):
            word = 0 if word == _MONTHS[month] else word
        return after if word else -1, 0
    named = word in (_UTC, _GMT, _Z)
    return _zone(text, after if named else end, named)


@inline
def _digits(text: Array, start: int, most: int) -> tuple[int, int]:
    end, value = start, 0
    while end < start + most and 0 <= i64(text[end]) - _ZERO <= 9:
        value = 10 * value + i64(text[end]) - _ZERO
        end += 1
    return end, value


@inline
def _word(text: Array, start: int) -> tuple[int, int]:
    """Where a run of letters ends, and its first three in lower case, packed in a number."""
    end, word = start, 0
    while ord("a") <= text[end] | 0x20 <= ord("z"):
        word = word << 8 | i64(text[end]) | 0x20 if end < start + 3 else word
        end += 1
    return end, word


@inline
def _zone(text: Array, sign: int, named: bool) -> tuple[int, int]:
    if text[sign] != _PLUS and text[sign] != _MINUS:
        return sign if named else -1, 0
    colon, hours = _digits(text, sign + 1, i64(2))
    start = colon + (text[colon] == _COLON)
    end, minutes = _digits(text, start, i64(2))
    if colon != sign + 3 or (end != colon and end != start + 2) or hours > 23 or minutes > 59:
        return -1, 0
    return end, (hours * 3600 + minutes * 60) * (1 if text[sign] == _PLUS else -1)


@inline
def _microseconds(parts: Array) -> int:
    year, month, day, hour = parts[0], parts[1], parts[2], parts[3]
    minute, second, microsecond, half_day = parts[4], parts[5], parts[6], parts[7]
    if not (year > 0 and 1 <= month <= 12 and minute < 60 and second <= 60):
        return BAD
    leap = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    days = _DAYS_BEFORE[month] - _DAYS_BEFORE[month - 1] + (leap and month == 2)
    if not (1 <= day <= days and hour <= (12 if half_day else 23)):
        return BAD
    if half_day:
        hour = hour % 12 + 12 * (half_day - 1)
    past = year - 1
    days = past * 365 + past // 4 - past // 100 + past // 400 - 719162  # those before 1970
    days += _DAYS_BEFORE[month - 1] + (leap and month > 2) + day - 1
    return i64((((days * 24 + hour) * 60 + minute) * 60 + second) * 1_000_000 + microsecond)
