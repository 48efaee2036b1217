"""Passing over JSON in compiled code. Each function returns where its part ends, or −1.

The text ends with a newline, which nothing passes, and 64 more bytes.
"""

from ctrlr.io.tables.lists import hexadecimal
from ctrlr.limits import JSON_DEPTH
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import bytes_at_most, bytes_equal, load_u64, trailing_zeros
from ctrlr.runtime.jit import i64, inline, subroutine, u64

QUOTE, COLON, COMMA, OPEN_LIST, OPEN_OBJECT, CLOSE_OBJECT = b'":,[{}'

_SPACE, _TAB, _RETURN, _BACKSLASH, _MINUS, _PLUS, _POINT, _ZERO, _E, _U = b" \t\r\\-+.0eu"
_ESCAPES = tuple(b'"\\/bfnrt')
_CLOSING = 2  # from a bracket or a brace to its mate
# Python writes the last two, though they are no JSON.
_WORDS = (b"true", b"false", b"null", b"NaN", b"Infinity")
_PACKED = tuple(u64(int.from_bytes(word, "little")) for word in _WORDS)
_LENGTHS = tuple(map(len, _WORDS))


@inline
def past_blanks(text: Array, position: int) -> int:
    while text[u64(position)] <= _SPACE and text[u64(position)] in (_SPACE, _TAB, _RETURN):
        position += 1
    return position


@inline
def past_string(text: Array, position: int) -> tuple[int, bool]:
    """From its opening quote. Also says whether it has an escape."""
    escaped = False
    position += 1
    while True:
        marks = bytes_equal(text, position, QUOTE) | bytes_equal(text, position, _BACKSLASH)
        marks |= bytes_at_most(text, position, _SPACE - 1)
        position += trailing_zeros(marks)
        if not marks:
            continue
        if text[u64(position)] == QUOTE:
            return position + 1, escaped
        if text[u64(position)] != _BACKSLASH or not _is_escape(text, position + 1):
            return -1, False
        position, escaped = position + 2, True


@subroutine
def _is_escape(text: Array, position: int) -> bool:
    if text[position] == _U:
        return hexadecimal(text, position + 1, position + 5) >= 0
    return text[position] in _ESCAPES


@inline
def past_digits(text: Array, start: int) -> int:
    end = start
    while u64(i64(text[u64(end)]) - _ZERO) <= u64(9):
        end += 1
    return end if end > start else -1


@inline
def past_bare(text: Array, start: int) -> int:
    """A number or a word."""
    first = start + (text[u64(start)] == _MINUS)
    end = past_digits(text, first)
    if end < 0:
        return _past_word(text, start, first)
    if text[u64(first)] == _ZERO and end > first + 1:
        return -1
    if text[u64(end)] == _POINT:
        end = past_digits(text, end + 1)
    if end >= 0 and text[u64(end)] | 0x20 == _E:
        end = past_digits(text, end + 1 + (text[end + 1] == _MINUS or text[end + 1] == _PLUS))
    return end


@subroutine
def _past_word(text: Array, start: int, first: int) -> int:
    for word in range(len(_PACKED) - 1 if first > start else 0, len(_PACKED)):
        if (load_u64(text, first) ^ _PACKED[word]) << u64(64 - 8 * _LENGTHS[word]) == 0:
            return first + _LENGTHS[word]
    return -1


@subroutine
def past_nested(text: Array, position: int) -> int:
    """A list or an object."""
    depth = objects = 0  # a bit for each level, set if it is an object
    while position >= 0:
        position = past_blanks(text, position)
        byte = text[position]
        if byte in (OPEN_LIST, OPEN_OBJECT):
            depth, objects = depth + 1, 2 * objects + (byte == OPEN_OBJECT)
            position = past_blanks(text, position + 1)
            if depth > JSON_DEPTH:
                return -1
            if text[position] != byte + _CLOSING:
                position = _past_key(text, position) if objects & 1 else position
                continue
        else:
            position = (
                past_string(text, position)[0] if byte == QUOTE else past_bare(text, position)
            )
        while position >= 0:
            position = past_blanks(text, position)
            if text[position] != (OPEN_OBJECT if objects & 1 else OPEN_LIST) + _CLOSING:
                break
            depth, objects, position = depth - 1, objects >> 1, position + 1
            if depth == 0:
                return position
        if position < 0 or text[position] != COMMA:
            return -1
        position = _past_key(text, past_blanks(text, position + 1)) if objects & 1 else position + 1
    return -1


@subroutine
def _past_key(text: Array, position: int) -> int:
    """With its colon."""
    position = past_string(text, position)[0] if text[position] == QUOTE else -1
    if position < 0:
        return -1
    position = past_blanks(text, position)
    return position + 1 if text[position] == COLON else -1
