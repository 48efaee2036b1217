"""The kernel that cuts lines of `label score [weight]` into numbers.

A table reader cannot: rows differ in width, any run of blanks is one gap, and # starts a comment.
"""

from ctrlr.io.chunks import MARGIN
from ctrlr.io.numerals import decimal
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import load_u32
from ctrlr.runtime.jit import inline, kernel, u64

MOST_CELLS = 4  # one more than a row may have

_SPACE, _NEWLINE, _TAB, _RETURN, _HASH, _QUOTE = b' \n\t\r#"'
# How a spreadsheet's error cells begin. Taken for comments, they would vanish silently.
_ERRORS = tuple(
    u64(int.from_bytes(start, "little")) for start in b"#N/A #DIV #VAL #REF #NUM #NAM #NUL".split()
)


@kernel
def parse_scores(text: Array, separator: int, widths: Array, numbers: Array, spans: Array) -> None:
    """Count each line's cells into `widths`, and fill numbers[cell, line] and spans[cell, line].

    As a separator, a space stands for any run of blanks, and a tab for a run with at most one tab.
    """
    position = MARGIN
    for line in range(len(widths)):
        position, cell = _past_blanks(text, position), 0
        cell_due = not _is_empty_row(text, position, separator)
        while cell_due and cell < MOST_CELLS:
            start = position
            while not _ends_cell(text, position, separator):
                position += 1
            quoted = text[u64(start)] == _QUOTE and text[u64(position - 1)] == _QUOTE
            numbers[cell, line] = decimal(text, start + quoted, position - quoted)
            spans[cell, line, 0], spans[cell, line, 1] = start, position
            position, cell_due = _next_cell(text, position, separator)
            cell += 1
        widths[line] = cell
        while text[u64(position)] != _NEWLINE:
            position += 1
        position += 1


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
