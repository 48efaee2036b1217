"""The kernel that parses lines of `label score [weight]`."""

import enum
import math
from typing import NamedTuple

from ctrlr.io.chunks import MARGIN
from ctrlr.io.numerals import decimal
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import load_u32
from ctrlr.runtime.jit import inline, kernel, u64

_SPACE, _NEWLINE, _TAB, _RETURN, _HASH, _QUOTE = b' \n\t\r#"'
# How a spreadsheet's error cells begin. Taken for comments, they would vanish silently.
_ERRORS = tuple(
    u64(int.from_bytes(start, "little")) for start in b"#N/A #DIV #VAL #REF #NUM #NAM #NUL".split()
)
# The range of a float32, within which no sum of squares overflows or vanishes.
LARGEST = 3.4e38
SMALLEST_WEIGHT = 1e-38


class Fault(enum.IntEnum):
    NONE = 0
    LABEL = 1
    NOT_BINARY = 2
    SCORE = 3
    NOT_A_PROBABILITY = 4
    WEIGHT = 5
    TOO_FEW = 6
    TOO_MANY = 7


class ScoreForm(NamedTuple):
    separator: int  # a space stands for any run of blanks, a tab for a run with at most one tab
    probabilities: bool
    positive_label: float  # NaN unless the user named one


@kernel
def parse_scores(
    text: Array, end: int, form: ScoreForm, cells: Array, faults: Array
) -> tuple[int, int, int, bool]:
    """Returns the good rows, the lines, the bad rows, and whether any row has a weight.

    `cells` gets a row of (label, score, weight) for each good row, and `faults` one of
    (fault, line, line start, cell start, cell end) for each bad one. It stops when that is full.
    """
    position = MARGIN
    rows = lines = bad = 0
    weighted = False
    while position < end and bad < len(faults):
        line_start = start = position
        count = fault = 0
        position = _past_blanks(text, position)
        cell_due = not _ends_row(text, position)
        while cell_due and fault == 0:
            start = position
            while not _ends_cell(text, position, form.separator):
                position += 1
            quoted = text[u64(start)] == _QUOTE and text[u64(position - 1)] == _QUOTE
            number = decimal(text, start + quoted, position - quoted)
            fault = _store(number, count, form, cells[rows])
            count += 1
            if fault == 0:
                position, cell_due = _next_cell(text, position, form.separator)
        if fault == 0 and count == 1:
            fault = Fault.TOO_FEW.value
        if fault and not _is_empty_row(text, line_start, form.separator):
            record = faults[bad]
            record[0], record[1], record[2] = fault, lines, line_start
            record[3], record[4] = start, position
            bad += 1
        elif fault == 0 and count:
            rows += 1
            weighted |= count == 3
        while text[u64(position)] != _NEWLINE:
            position += 1
        position += 1
        lines += 1
    return rows, lines, bad, weighted


@inline
def _is_blank(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB) | (byte == _RETURN)


@inline
def _ends_row(text: Array, position: int) -> bool:
    byte = text[u64(position)]
    return bool(byte == _NEWLINE or (byte == _HASH and load_u32(text, position) not in _ERRORS))


@inline
def _ends_cell(text: Array, position: int, separator: int) -> bool:
    byte = text[u64(position)]
    return _is_blank(byte) or byte == separator or _ends_row(text, position)


@inline
def _past_blanks(text: Array, position: int) -> int:
    while _is_blank(text[u64(position)]):
        position += 1
    return position


@inline
def _is_empty_row(text: Array, position: int, separator: int) -> bool:
    """Spreadsheets save an empty row as its separators alone."""
    while _is_blank(text[u64(position)]) or text[u64(position)] == separator:
        position += 1
    return _ends_row(text, position)


@inline
def _next_cell(text: Array, position: int, separator: int) -> tuple[int, bool]:
    """Where the next cell starts, and whether there is one."""
    if _is_empty_row(text, position, separator):
        return position, False
    after = _past_blanks(text, position)
    # Staying in place makes the next cell empty, which is then refused.
    if not _is_blank(separator):
        parted = text[u64(after)] == separator
        return _past_blanks(text, after + 1) if parted else position, True
    tabs = 0
    for place in range(position, after):
        tabs += text[u64(place)] == _TAB
    return position if separator == _TAB and tabs > 1 else after, True


@inline
def _store(number: float, place: int, form: ScoreForm, row: Array) -> int:
    if place == 0:
        if not abs(number) <= LARGEST:
            return Fault.LABEL.value
        named = not math.isnan(form.positive_label)
        if not named and (number != 1) & (number != 0) & (number != -1):
            return Fault.NOT_BINARY.value
        row[0], row[2] = number == (form.positive_label if named else 1.0), 1.0
    elif place == 1:
        if not abs(number) <= LARGEST:
            return Fault.SCORE.value
        if form.probabilities and not 0 <= number <= 1:
            return Fault.NOT_A_PROBABILITY.value
        row[1] = number
    elif place == 2:
        if not (SMALLEST_WEIGHT <= number <= LARGEST or number == 0):
            return Fault.WEIGHT.value
        row[2] = number
    else:
        return Fault.TOO_MANY.value
    return 0
