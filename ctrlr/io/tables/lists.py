"""Cells that hold a list, as JSON, Python, numpy and Spark print one, in compiled code."""

from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import load_u32
from ctrlr.runtime.jit import i64, inline, subroutine, u64

_OPEN, _CLOSE, _COMMA, _SPACE, _BACKSLASH, _QUOTE, _APOSTROPHE, _U = b"[], \\\"'u"
_NULL, _NONE = (u64(int.from_bytes(word, "little")) for word in (b"null", b"None"))
_ESCAPED, _MEANT = tuple(b"bfnrt"), tuple(b"\b\f\n\r\t")
_REPLACEMENT = 0xFFFD
BEFORE_ITEM = 0xFF  # no UTF-8 text has this byte


@subroutine
def _list_span(text: Array, start: int, end: int) -> tuple[int, int]:
    """What lies between the cell's brackets, or (−1, −1) if it is no list, like `[a] b [c]`."""
    while start < end and text[end - 1] <= _SPACE:
        end -= 1
    if end - start < 2 or text[start] != _OPEN or text[end - 1] != _CLOSE:
        return -1, -1
    for place in range(start + 1, end - 1):
        if text[place] == _QUOTE or text[place] == _APOSTROPHE:
            break
        if text[place] == _CLOSE:
            return -1, -1
    return start + 1, end - 1


@subroutine
def next_item(text: Array, position: int, last: int) -> tuple[int, int, bool, int]:
    """An item's start and end, whether it was in quotes, and where to go on. It may be empty."""
    while position < last and (text[position] <= _SPACE or text[position] == _COMMA):
        position += 1
    start = end = position
    if start < last and (text[start] == _QUOTE or text[start] == _APOSTROPHE):
        end += 1
        while end < last and text[end] != text[start]:
            end += 1 + (text[end] == _BACKSLASH)
        if end < last:
            return start + 1, end, True, end + 1
        end = start
    while end < last and text[end] != _COMMA:
        end += 1
    following = end
    while start < end and text[end - 1] <= _SPACE:
        end -= 1
    if end - start == 4 and load_u32(text, start) in (_NULL, _NONE):
        end = start
    return start, end, False, following


@subroutine
def put_items(source: Array, start: int, end: int, text: Array, position: int) -> int:
    """Copy a list as its items, each after BEFORE_ITEM, and return where it ends, or −1 if it is no
    list. It never grows, so it may stay put."""
    following, last = _list_span(source, start, end)
    if following < 0:
        return -1
    while following < last:
        start, end, in_quotes, following = next_item(source, following, last)
        text[position] = BEFORE_ITEM
        if in_quotes:
            position = put_unescaped(source, start, end, text, position + 1)
            continue
        for place in range(start, end):
            text[position + 1 + place - start] = source[place]
        position += 1 + end - start
    return position


@subroutine
def put_unescaped(source: Array, start: int, end: int, text: Array, position: int) -> int:
    """Copy what was in quotes, and return where it ends. It never grows, so it may stay put."""
    while start < end:
        byte = i64(source[u64(start)])
        start += 1
        if byte == _BACKSLASH and start < end:
            byte = i64(source[u64(start)])
            start += 1
            code = hexadecimal(source, start, end) if byte == _U else -1
            if code >= 0:
                code, start = _with_its_pair(source, code, start + 4, end)
                position = _put_utf8(code, text, position)
                continue
            for place in range(len(_ESCAPED)):
                if byte == _ESCAPED[place]:
                    byte = _MEANT[place]
        text[u64(position)] = byte
        position += 1
    return position


@inline
def hexadecimal(text: Array, start: int, end: int) -> int:
    """The next four digits, or −1."""
    if start + 4 > end:
        return -1
    code = 0
    for place in range(start, start + 4):
        digit, letter = i64(text[place]) - ord("0"), (i64(text[place]) | 0x20) - ord("a")
        if not (0 <= digit <= 9 or 0 <= letter <= 5):
            return -1
        code = 16 * code + (digit if digit <= 9 else 10 + letter)
    return code


@inline
def _with_its_pair(text: Array, code: int, start: int, end: int) -> tuple[int, int]:
    """A letter beyond 16 bits is written as two surrogates. One alone is no letter."""
    if not 0xD800 <= code < 0xE000:
        return code, start
    if code < 0xDC00 and start + 2 < end and text[start] == _BACKSLASH and text[start + 1] == _U:
        low = hexadecimal(text, start + 2, end)
        if 0xDC00 <= low < 0xE000:
            return 0x10000 + ((code - 0xD800) << 10) + low - 0xDC00, start + 6
    return _REPLACEMENT, start


@inline
def _put_utf8(code: int, text: Array, position: int) -> int:
    more = i64(code >= 0x80) + i64(code >= 0x800) + i64(code >= 0x10000)
    text[position] = (0xFF80 >> more & 0xFF) * (more > 0) | code >> 6 * more
    for place in range(1, more + 1):
        text[position + place] = 0x80 | code >> 6 * (more - place) & 0x3F
    return position + more + 1
