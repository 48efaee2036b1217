"""Knowing an input again: whole, or as the start of one that has grown since."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from ctrlr.io.compression import piecewise
from ctrlr.io.inputs import HEAD_BYTES, Input, Span, Stream, opening, words_extent
from ctrlr.runtime.arrays import crc32
from ctrlr.runtime.outputs import file_digest


class Content(NamedTuple):
    start: int  # a checksum of the first lines, and of the cells that the path adds
    unit: str  # words or bytes of the content; or stored, where it was not read from end to end
    length: int
    checksum: int


def start_of(source: Input) -> int:
    """For an input that has been opened."""
    cells = [source.partition[key] for key in source.partition_columns]
    return crc32(repr(cells).encode(), source.seen.start)


def content_of(source: Input) -> Content:
    """For an input that has been read."""
    return Content(start_of(source), *(source.seen.whole or _stored_extent(source)))


def _stored_extent(source: Input) -> tuple[str, int, int]:
    if source.path is None or source.size is None:
        return "stored", 0, 0
    with opening(source.name):
        digest = file_digest(source.path, 2 if source.remote else 32)
    return "stored", source.size, int(digest[:8], 16)


def remainder(source: Input, known: Collection[Content]) -> Input | None:
    """What follows the longest of the contents that it starts with, or None if nothing does."""
    extents, head = {each[1:] for each in known}, source.head()
    lengths = {unit: sorted({x.length for x in known if x.unit == unit}) for unit, *_ in extents}
    if source.size in lengths.get("stored", ()) and _stored_extent(source) in extents:
        return None
    words, ends = head.split(), [0]
    for count in lengths.get("words", ()):
        if words_extent(words[:count]) in extents:
            ends.append(len(head.removesuffix(b"".join(head.split(None, count)[count:])).rstrip()))
    with source.open() as stream:
        done = checksum = 0
        for length in lengths.get("bytes", ()):
            for piece in _pieces(stream, length - done):
                done, checksum = done + len(piece), crc32(piece, checksum)
            ends += [done] * (("bytes", done, checksum) in extents)
    if not max(ends):
        return source
    with (rest := _Rest(source, max(ends))).open() as stream:
        if not any(piece.strip() for piece in iter(lambda: stream.read(HEAD_BYTES) or b"", b"")):
            return None
    return source if b"\0" in head else rest  # only text can be cut at a line


def _pieces(stream: Stream, length: int) -> Iterable[bytes]:
    while length > 0 and (piece := stream.read(min(length, HEAD_BYTES))):
        length -= len(piece)
        yield piece


class _Rest(Input):
    """The lines that start after `end` bytes. Those before are blank, so all keep their numbers."""

    def __init__(self, whole: Input, end: int) -> None:
        vars(self).update(vars(whole))
        self._whole, self._end, self.span = whole, end, Span(0, whole.size or 0)

    def head(self) -> bytes:
        return self._whole.head()

    def open(self) -> Stream:
        stream = self._whole.open()

        def pieces() -> Iterator[bytes]:
            lines = sum(piece.count(b"\n") for piece in _pieces(stream, self._end - 1))
            yield b"\n" * lines + re.sub(rb"\A[^\r\n]*", b"", stream.read(HEAD_BYTES) or b"")
            while piece := stream.read(HEAD_BYTES):
                self.bytes_read = self._whole.bytes_read
                yield piece

        return Stream(self.name, piecewise(pieces()), stream.close)
