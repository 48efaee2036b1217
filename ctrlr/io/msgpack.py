"""MessagePack read in compiled code, which is how Python's values reach a kernel in one piece.

The text must be well formed, as msgspec writes it, with eight more bytes after it.
"""

from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import i64, inline, subroutine, u64

NIL, TEXT, INTEGER, FLOAT, LIST, MAP, BOOLEAN, OTHER = range(8)


@inline
def read_item(text: Array, position: int) -> tuple[int, int, int]:
    """The type of the item at `position`, a number, and the position after that number.

    The number is the length of a text, list or map, an integer itself, or the bits of a float.
    """
    tag = i64(text[u64(position)])
    if 0xA0 <= tag <= 0xBF:
        return TEXT, tag & 0x1F, position + 1
    return _read_any(text, position + 1, tag)


@subroutine
def _read_any(text: Array, position: int, tag: int) -> tuple[int, int, int]:
    if tag < 0x80 or tag >= 0xE0:
        return INTEGER, tag - 256 * (tag >> 7), position
    if tag < 0xA0:
        return MAP if tag < 0x90 else LIST, tag & 0xF, position
    if tag <= 0xC3:
        return NIL if tag == 0xC0 else BOOLEAN, tag & 1, position
    if tag == 0xCB:
        kind, size = FLOAT, 8
    elif 0xCC <= tag <= 0xD3:
        kind, size = INTEGER, 1 << (tag & 3)
    elif 0xD9 <= tag <= 0xDB:
        kind, size = TEXT, 1 << (tag - 0xD9)
    elif tag >= 0xDC:
        kind, size = LIST if tag < 0xDE else MAP, 2 << (tag & 1)
    else:
        return OTHER, 0, position
    number = 0
    for place in range(position, position + size):
        number = number << 8 | i64(text[u64(place)])
    if 0xD0 <= tag <= 0xD3:
        number = number << (64 - 8 * size) >> (64 - 8 * size)
    return OTHER if tag == 0xCF and number < 0 else kind, number, position + size


@inline
def skip_item(text: Array, position: int) -> int:
    """The position after a whole item, or −1 if it holds one of type OTHER."""
    pending = 1
    while pending:
        kind, number, position = read_item(text, position)
        if kind == OTHER:
            return -1
        position += number * (kind == TEXT)
        pending += number * ((kind == LIST) + 2 * (kind == MAP)) - 1
    return position
