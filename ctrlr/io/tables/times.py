"""A column of text as points in time.

Arrow's strptime has no fractions of a second, and loses the clock as written to the offset. Its
cast takes only ISO 8601, and fails whole on one bad cell.

The form is settled once, from the first cells, and every later cell must keep to it. Nothing
depends on the machine's time zone or locale: a time without an offset is taken as UTC.
"""

import contextlib
import enum
import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ctrlr.errors import DataError, UsageError, quoted
from ctrlr.io import arrow as pa
from ctrlr.io.numerals import decimal
from ctrlr.io.tables.batch import Batch, as_floats, filled, joined, text_array
from ctrlr.io.tables.cells import TextCells, cell_span, word_cells
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import i64, inline, kernel, u64

log = logging.getLogger(__name__)

BAD = -(1 << 63) + 1
MISSING = BAD - 1
NO_ZONE = 1 << 40

# What a step reads.
_DIGITS, _YEAR, _MONTH, _FRACTION, _BYTE, _GAP, _BEFORE_TIME, _WORD, _HALF, _ZONE = range(10)

# Dates written as one number. The first ones sort as numbers do.
_ASCENDING_DIGITS = (
    "%y%m%d%H", "%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%y%m%d%H%M%S", "%Y%m%d%H%M%S",
    "%Y%m%d%H%M%S%f",
)  # fmt: skip
_ONLY_DIGITS = (*_ASCENDING_DIGITS, "%d%m%Y", "%m%d%Y")
_MICROSECONDS_IN = {"epoch-s": 1e6, "%s": 1e6, "epoch-ms": 1e3, "epoch-us": 1.0, "epoch-ns": 1e-3}
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
EPOCHS = ("epoch", *_MICROSECONDS_IN)
_NUMBERS = ("number", *EPOCHS)
# Digits are taken for a date only in these years, and a number for an epoch only from 1973 on.
_LIKELY = np.array(["1980", "2069"], "datetime64[us]").view(np.int64)
_LEAST_EPOCH = 1e8
_FURTHEST = 2.534023008e17  # microseconds: the end of the year 9999
_HALF_HOUR, _WEEK = 1800 * 10**6, 7 * 86400 * 10**6
NO_MARKS = np.empty((0, 2), np.int64)
_SOME_ZONED = "only some times in column %s have an offset. The others are taken as UTC."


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
_ANY_TIME = "[{T}%H[:%M[:%S[{.}%f]]][%p]][%z]"

_MONTHS = np.array(
    [int.from_bytes(name) for name in b"jan feb mar apr may jun jul aug sep oct nov dec".split()]
)
_AM, _PM, _UTC, _GMT, _Z = map(int.from_bytes, (b"am", b"pm", b"utc", b"gmt", b"z"))
_DAYS_BEFORE = np.array([0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365])
_SPACE, _ZERO, _PLUS, _MINUS, _COLON, _COMMA, _POINT, _SLASH, _T = b" 0+-:,./T"
_TAB, _RETURN = b"\t\r"


def _user_steps(pattern: str) -> Array:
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
    steps = _steps(tokens)
    return steps if "%H" in tokens else np.vstack([steps, _built_in_steps(_ANY_TIME)])


def _built_in_steps(pattern: str) -> Array:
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


_DATES = {
    "iso": "%Y{-}%b{-}%d" + _ANY_TIME,
    "iso-basic": "%Y%m%dT%H[%M][%S[{.}%f]][%z]",
    "day-first": "[%a{-}]%d{-}%b{-}{year}" + _ANY_TIME,
    "month-first": "[%a{-}]%b{-}%d{-}{year}" + _ANY_TIME,
    "year-first": "%y{-}%m{-}%d" + _ANY_TIME,
}


def instant_of(text: str, time_format: str | None) -> int:
    """That of --as-of, which may also be written as the log's times are."""
    for form in dict.fromkeys((time_format, None)):
        with contextlib.suppress(DataError, UsageError):
            if (instant := int(TimeReader(form, "").instants(word_cells([text]))[0])) > BAD:
                return instant
    raise UsageError(f"--as-of: {quoted(text)} is not a time such as 2025-01-20T06:00:00Z.")


class TimeReader:
    """Reads one column, given as `TextCells` or as a pyarrow array.

    With `order_only`, plain numbers and dates that merely sort will do.
    """

    def __init__(self, time_format: str | None, column: str, order_only: bool = False) -> None:
        self.format = time_format
        self._column, self._order_only = column, order_only
        self.steps = None if time_format is None else _steps_for(time_format)
        self._zoned: set[bool] = set()  # whether the times so far had an offset
        if time_format == "number" and not order_only:
            raise UsageError("--time-format number has no hour of day or weekday to encode.")

    @property
    def microseconds(self) -> float:
        """In the unit of times that are numbers, or 0 where their size tells it."""
        return _MICROSECONDS_IN.get(self.format or "", 0.0)

    def cells_of(self, batch: Batch) -> Any:
        """Its column, as it is typed if that needs no parsing."""
        typed = batch.typed.get(self._column)
        ready = typed is not None and self.format is not None and self._takes(typed.type)
        return typed if ready else batch.cells([self._column])

    def infer_time_format(self, cells: Any) -> None:
        """Decide the form, if it is still open and a cell is not empty."""
        if self.format is None and (texts := _Texts(cells)).filled.any():
            form = self._detect(texts.distinct())
            self.steps, self.format = _steps_for(form), form

    def instants(self, cells: Any) -> Array:
        """Microseconds since 1970 in UTC, or MISSING or BAD; for `number`, keys in their order."""
        times, zones = self._read(cells)
        zoned, valid = zones != NO_ZONE, times > BAD
        if len(self._zoned) < 2 and valid.any():
            self._zoned |= {bool(zoned[valid].any()), bool(zoned[valid].all())}
            if len(self._zoned) == 2:
                log.warning(_SOME_ZONED, quoted(self._column))
        times -= np.where(zoned & valid, zones, 0) * 1_000_000
        return times

    def clock(
        self,
        cells: Any,
        offset: int | None = None,
        changes: Sequence[tuple[int, int]] = (),
        marking: bool = False,
    ) -> tuple[Array, list[int], Array]:
        """Like `instants`, but on a clock that starts that many seconds east of UTC and has these
        `clock_changes`, or else as written. A time without an offset stays as it is. Also gives
        the least and the greatest of their offsets and, if `marking`, their `offset_marks`."""
        times, zones = self._read(cells)
        if self.format in EPOCHS:
            zones, marking = np.where(zones == NO_ZONE, 0, zones), False
        zoned = (zones != NO_ZONE) & (times > BAD)
        if not zoned.any():
            return times, [], NO_MARKS
        instants = times - np.where(zoned, zones, 0) * 1_000_000
        if offset is not None:
            starts, offsets = np.array([(0, offset), *changes]).T
            own = offsets[(starts[1:] * 10**6).searchsorted(instants, "right") if changes else 0]
            times = np.where(zoned, instants + own * 1_000_000, times)
        marks = offset_marks(instants[zoned], zones[zoned]) if marking else NO_MARKS
        return times, [int(zones[zoned].min()), int(zones[zoned].max())], marks

    def explain(self, cell: str) -> str:
        """Why a cell gave MISSING or BAD."""
        if not cell.strip():
            return f"the time in column {quoted(self._column)} is empty."
        form = "" if self.format is None else f" in the form {self.format}"
        return (
            f"{quoted(cell)} in column {quoted(self._column)} is not a time{form}. "
            "Mend it, or give the form with --time-format, as in '%d/%m/%Y %H:%M'."
        )

    def show(self, instant: int) -> str:
        """An instant as people read it."""
        if self.format == "number":
            return f"{_sortable(np.array([instant], np.int64)).view(np.float64)[0]:.16g}"
        text = str(np.datetime64(instant, "us")).rstrip("0").rstrip(".")
        return text + "Z" * (True in self._zoned or self.steps is None)

    def _takes(self, kind: Any) -> bool:
        """Whether a column of this type needs no parsing."""
        number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        return bool(pa.types.is_timestamp(kind) or (number and self.steps is None))

    def _read(self, cells: Any) -> tuple[Array, Array]:
        self.infer_time_format(cells)
        typed = not isinstance(cells, TextCells) and isinstance(cells, pa.Array)
        if typed and pa.types.is_timestamp(cells.type):
            return _from_timestamps(cells)
        if typed and self._takes(cells.type):
            numbers = as_floats(cells)
            times = _from_numbers(numbers, self.format or "number")
            return np.where(np.isnan(numbers), MISSING, times), np.full(len(times), NO_ZONE)
        texts = _Texts(cells)
        if self.steps is not None:
            times, zones = texts.dates(self.steps)
        else:
            times = _from_numbers(texts.numbers(), self.format or "number")
            zones = np.full(len(times), NO_ZONE)
        times[~texts.filled] = MISSING
        return times, zones

    def _detect(self, texts: "_Texts") -> str:
        numbers = texts.numbers()
        numbers = numbers[np.isfinite(numbers)]
        if 2 * len(numbers) <= texts.filled.sum():
            forms, _ = texts.best_fits(_DATES, (-_FURTHEST, _FURTHEST))
            # With no fit at all, the first cell is reported as bad, with its line.
            return self._only(forms or ["iso"], texts)
        forms, fitting = texts.best_fits(_ONLY_DIGITS, _LIKELY)
        if fitting >= 0.9 * len(numbers):
            if self._order_only and len(forms) > 1 and set(forms) <= set(_ASCENDING_DIGITS):
                return "number"
            return self._only(forms, texts)
        if np.median(numbers) >= _LEAST_EPOCH:
            return "epoch"
        if self._order_only:
            return "number"
        raise DataError(
            f"column {quoted(self._column)} holds plain numbers such as {texts.example()}, which "
            "tell no hour or weekday. Leave out --time, or give --time-format, as in epoch-s."
        )

    def _only(self, forms: list[str], texts: "_Texts") -> str:
        if len(forms) > 1:
            choices = " or ".join(f"--time-format {form}" for form in forms)
            raise DataError(
                f"times such as {texts.example()} in column {quoted(self._column)} do not show "
                f"which part is the day and which the month. Say so with {choices}."
            )
        return forms[0]


def offset_marks(instants: Array, zones: Array) -> Array:
    """As rows of (instant, offset): the first and last time of each week for the least offset, and
    for the greatest. The marks of the marks of a log's parts are those of the log."""
    marks = []
    for zone in {zones.min(), zones.max()}:
        own = np.sort(instants[zones == zone])
        ends = np.flatnonzero(np.diff(own // _WEEK))
        own = own[np.concatenate([[0, -1], ends, ends + 1])]
        marks.append(np.column_stack([own, np.full(len(own), zone)]))
    return np.concatenate(marks)


def clock_changes(marks: Array) -> list[tuple[int, int]]:
    """If they are those of one clock, as with daylight saving: its first offset and each later one,
    after the second since 1970 from which it holds. Such a clock moves by up to an hour, on the
    hour or the half, and weeks apart."""
    instants, zones = marks[marks[:, 0].argsort()].T
    firsts = np.flatnonzero(np.diff(zones, prepend=NO_ZONE))
    starts = instants[firsts] // _HALF_HOUR * _HALF_HOUR
    apart = (starts[1:] > instants[firsts[1:] - 1]).all() and (np.diff(starts[1:]) > _WEEK).all()
    changes = zip((starts // 10**6).tolist(), zones[firsts].tolist(), strict=True)
    return list(changes) if apart and np.ptp(zones) <= 3600 else []


def _steps_for(form: str) -> Array | None:
    """None for a form that is a number."""
    if form in _NUMBERS:
        return None
    if form in _DATES:
        return _built_in_steps(_DATES[form])
    if form in _ONLY_DIGITS:
        return _built_in_steps(form + "[.0]")  # as a column of floats is saved
    if "%" not in form:
        names = ", ".join(name for name in (*_DATES, *_NUMBERS) if "%" not in name)
        raise UsageError(
            f"--time-format: {quoted(form)} is neither a pattern such as '%d/%m/%Y %H:%M' "
            f"nor one of {names}."
        )
    return _user_steps(form)


def _from_numbers(numbers: Array, form: str) -> Array:
    if form == "number":
        return np.where(np.isfinite(numbers), _sortable((numbers + 0.0).view(np.int64)), BAD)
    size = np.abs(numbers)
    unit = _MICROSECONDS_IN.get(form) or np.select(
        [size < 1e11, size < 1e14, size < 1e17], [1e6, 1e3, 1.0], 1e-3
    )
    valid = size < _FURTHEST / unit
    return np.where(valid, np.rint(np.where(valid, numbers, 0) * unit).astype(np.int64), BAD)


def _from_timestamps(column: Any) -> tuple[Array, Array]:
    """Each one's clock and zone, as its text would give them."""

    def microseconds(times: Any) -> Array:
        ticks, unit = filled(times.cast(pa.int64()), np.int64(0)), _PER_SECOND[times.type.unit]
        inside = np.abs(ticks / unit) < _FURTHEST / 1e6
        scaled = ticks // (unit // 10**6) if unit > 10**6 else ticks * (10**6 // unit)
        return np.where(inside, scaled, BAD)

    clocks = instants = microseconds(column)
    zones = np.full(len(column), NO_ZONE if column.type.tz is None else 0)
    if column.type.tz not in (None, "UTC"):
        clocks = np.where(instants == BAD, BAD, microseconds(pa.compute.local_timestamp(column)))
        zones = (clocks - instants) // 10**6
    if column.null_count:
        clocks[np.from_dlpack(column.is_null().cast(pa.uint8())) == 1] = MISSING
    return clocks, zones


def _sortable(bits: Array) -> Array:
    """Between the bits of floats and integers in the same order. It is its own inverse."""
    return np.where(bits < 0, bits ^ ((1 << 63) - 1), bits)


class _Texts:
    """Cells without the spaces around them, each followed by a zero byte."""

    def __init__(self, cells: Any) -> None:
        if not isinstance(cells, TextCells):
            column = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
            cells = joined([pa.compute.coalesce(column.cast(pa.string()), text_array([""])[0])])
        self._cells = cells
        self._offsets = np.zeros(cells.rows + 1, np.int32)
        self._text = np.empty(cells.lengths(0).sum() + cells.rows, np.uint8)
        _copy_trimmed(cells, self._text, self._offsets)
        self.filled = np.diff(self._offsets) > 1

    def distinct(self) -> "_Texts":
        return _Texts(word_cells(list(dict.fromkeys(self._cells.words(0, self._cells.rows)))))

    def example(self) -> str:
        first = self.filled.argmax()
        return quoted(self._text[self._offsets[first] : self._offsets[first + 1] - 1].tobytes())

    def numbers(self) -> Array:
        numbers = np.empty(len(self.filled), np.float64)
        _read_numbers(self._text, self._offsets, numbers)
        return numbers

    def dates(self, steps: Array) -> tuple[Array, Array]:
        clocks, zones = np.empty((2, len(self.filled)), np.int64)
        parts = np.empty(len(TimePart), np.int64)
        read_times(self._text, self._offsets, steps, parts, clocks, zones)
        return clocks, zones

    def best_fits(self, forms: Iterable[str], span: Any) -> tuple[list[str], int]:
        """The forms that read the most cells as times within `span`, and how many that is."""
        counts = {}
        for form in forms:
            steps = _steps_for(form)
            assert steps is not None
            times, _ = self.dates(steps)
            counts[form] = int(((span[0] <= times) & (times < span[1])).sum())
        most = max(counts.values())
        return [form for form, count in counts.items() if count == most > 0], most


@inline
def _is_blank(byte: int) -> bool:
    return byte == _SPACE or _TAB <= byte <= _RETURN


@kernel
def _copy_trimmed(cells: TextCells, text: Array, offsets: Array) -> None:
    for row in range(cells.rows):
        start, end = cell_span(cells, i64(0), row)
        while start < end and _is_blank(cells.text[u64(start)]):
            start += 1
        while start < end and _is_blank(cells.text[u64(end - 1)]):
            end -= 1
        target = offsets[row]
        for done in range(end - start):
            text[u64(target + done)] = cells.text[u64(start + done)]
        text[u64(target + end - start)] = 0
        offsets[row + 1] = target + end - start + 1


@kernel
def _read_numbers(text: Array, offsets: Array, numbers: Array) -> None:
    for cell in range(len(numbers)):
        numbers[cell] = decimal(text, i64(offsets[cell]), i64(offsets[cell + 1] - 1))
