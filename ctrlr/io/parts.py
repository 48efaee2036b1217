"""A stretch of a file, so that several machines can each read their own."""

import codecs
import io

from ctrlr.io.inputs import Input, Span, Stream, opening

_PIECE_BYTES = 1 << 16


class Part(Input):
    """Its head stays the file's, so all parts agree on the format and the dialect."""

    def __init__(self, whole: Input, span: Span) -> None:
        whole.head()
        vars(self).update(vars(whole))
        self._whole, self.span = whole, span

    def head(self) -> bytes:
        return self._whole.head()

    def open(self) -> Stream:
        assert self.span is not None
        file, end = self.stored_bytes(), self.span.end
        self.bytes_read = file.seek(self.span.start)

        def read(buffer: memoryview) -> int:
            left = end - self.bytes_read
            return self._read(file, buffer[:left]) if left > 0 else 0

        return Stream(self.name, read, file.close)


def text_start(source: Input) -> int | None:
    """Past any byte order mark. None unless the stored bytes are the text itself, in lines."""
    head = source.head()
    with source.stored_bytes() as file, opening(source.name):
        stored = file.read(len(codecs.BOM_UTF8) + len(head))
    start = len(codecs.BOM_UTF8) * stored.startswith(codecs.BOM_UTF8)
    return start if b"\n" in head and stored.startswith(head, start) else None


def line_start(source: Input, position: int, first: int) -> int:
    """Where the first line begins that does so at `position` or later, and not before `first`."""
    if position <= first:
        return first
    with io.BufferedReader(source.stored_bytes()) as file, opening(source.name):  # type: ignore[type-var]
        file.seek(position - 1)
        while (piece := file.readline(_PIECE_BYTES)) and not piece.endswith(b"\n"):
            pass
        return file.tell()


def lines_before(source: Input, position: int) -> int:
    with Part(source, Span(0, position)).open() as stream:
        return sum(piece.count(b"\n") for piece in iter(lambda: stream.read(1 << 20), b""))
