"""A text stream cut into runs of whole lines, laid out for kernels that read a word at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ctrlr import limits
from ctrlr.errors import readable_size
from ctrlr.io.inputs import HEAD_BYTES, Stream
from ctrlr.runtime.arrays import Array

# With its parsed form, a chunk of this size stays in a core's own cache.
CHUNK_BYTES = 1 << 20
# Kernels may read this far before a chunk's first byte and past its last.
MARGIN = 64


class Chunk(NamedTuple):
    """The lines are text[MARGIN:end], and the last ends with a newline."""

    text: Array
    end: int


class LineTooLong(Exception):
    """Raised in place of the chunk that would begin with that line."""

    CAUSE = f"the line is longer than the limit of {readable_size(limits.LINE_BYTES)}."


def line_chunks(stream: Stream, size: int = CHUNK_BYTES) -> Iterator[Chunk]:
    head = stream.peek(HEAD_BYTES)
    ends_in_return = b"\n" not in head and b"\r" in head[:-1]  # as old Mac programs save
    rest = b""
    while True:
        if len(rest) > limits.LINE_BYTES:
            raise LineTooLong
        # A long line doubles the read, so that it is copied only a few times.
        wanted = min(max(size, len(rest)), limits.LINE_BYTES + 1 - len(rest))
        start = MARGIN + len(rest)
        text = np.empty(start + wanted + 1 + MARGIN, np.uint8)
        text[:MARGIN] = ord("\n")
        text.data[MARGIN:start] = rest
        end = start + stream.readinto(text.data[start : start + wanted])
        if ends_in_return:
            text[text == ord("\r")] = ord("\n")
        if end < start + wanted:
            if text[end - 1] != ord("\n"):
                text[end] = ord("\n")
                end += 1
            if end > MARGIN:
                yield Chunk(text, end)
            return
        cut = _after_last_newline(text, start, end)
        rest = text[cut:end].tobytes()
        if cut > MARGIN:
            yield Chunk(text, cut)


def _after_last_newline(text: Array, start: int, end: int) -> int:
    step = 1 << 12
    while end > start:
        first = max(start, end - step)
        found = text[first:end].tobytes().rfind(b"\n")
        if found >= 0:
            return first + found + 1
        end, step = first, step * 4
    return MARGIN
