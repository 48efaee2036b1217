"""Cutting the inputs into shards of about equal size, and reading a stretch of a file."""

import codecs
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

from ctrlr.config.encode import DataOptions
from ctrlr.errors import DataError, UsageError
from ctrlr.features.dataset import is_raw
from ctrlr.io.inputs import Input, Stream

_PIECE_BYTES = 1 << 16


@dataclass(frozen=True)
class FilePart:
    """A whole file or, given `span`, the lines of a plain LibSVM file that begin within it."""

    name: str  # as the user gave it
    path: str  # absolute, since a worker has a working folder of its own
    size: int  # of the whole file
    span: tuple[int, int] | None = None

    @classmethod
    def of(cls, each: Input, span: tuple[int, int] | None = None) -> "FilePart":
        if each.path is None or each.size is None or each.path.startswith(("/dev/fd", "/dev/std")):
            raise UsageError(f"{each.name}: workers cannot read a pipe. Save it where they can.")
        return cls(each.name, os.path.abspath(each.path), each.size, span)

    def whole_file(self) -> Input:
        """As a worker sees it."""
        advice = f"Every worker must see the same file at {self.path}."
        try:
            each = Input(self.path)
        except DataError as error:
            raise DataError(f"a worker cannot read it: {error.cause} {advice}", self.name) from None
        if each.size != self.size:
            raise DataError(f"its size has changed, or differs on a worker. {advice}", self.name)
        each.name = self.name
        return each

    def open(self) -> Input:
        whole = self.whole_file()
        return whole if self.span is None else _Lines(whole, *self.span)

    def located(self, error: DataError) -> DataError:
        """The error with its line counted from the start of the file, and not of the part."""
        if self.span is None or error.line is None:
            return error
        with open(self.path, "rb") as file:
            left, lines = _line_start(file, self.span[0]), 0
            file.seek(0)
            while left and (piece := file.read(min(left, 1 << 20))):
                left, lines = left - len(piece), lines + piece.count(b"\n")
        return DataError(error.cause, error.file, error.line + lines)


Shard = tuple[FilePart, ...]


def plan_shards(inputs: Sequence[Input], count: int, options: DataOptions) -> list[Shard]:
    """At most `count` shards. One after another, they hold the inputs' rows in order."""
    files = [FilePart.of(each) for each in inputs]
    total = sum(file.size for file in files)
    shards: list[list[FilePart]] = [[] for _ in range(count)]
    before = 0
    for each, file in zip(inputs, files, strict=True):
        if not file.size:
            continue
        first, last = (byte * count // total for byte in (before, before + file.size - 1))
        if first == last or not _can_cut(each, options):
            shards[(before + file.size // 2) * count // total].append(file)
        else:
            for shard in range(first, last + 1):
                start, end = (-(-cut * total // count) - before for cut in (shard, shard + 1))
                shards[shard].append(FilePart.of(each, (max(start, 0), min(end, file.size))))
        before += file.size
    return [tuple(parts) for parts in shards if parts] or [tuple(files)]


def _can_cut(each: Input, options: DataOptions) -> bool:
    """Whether the bytes on disk are the text itself, and each newline in them ends a row."""
    head = each.head()
    with open(str(each.path), "rb") as file:
        on_disk = file.read(len(codecs.BOM_UTF8) + len(head)).removeprefix(codecs.BOM_UTF8)
    return b"\n" in head and on_disk.startswith(head) and not is_raw(each, options)


def _line_start(file: BinaryIO, position: int) -> int:
    """Where the first line begins that does so at `position` or later."""
    if position == 0:
        file.seek(0)
        return len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0
    file.seek(position - 1)
    while (piece := file.readline(_PIECE_BYTES)) and not piece.endswith(b"\n"):
        pass
    return file.tell()


class _Lines(Input):
    """Some lines of a file. Its head stays the file's, so all parts agree on the dialect."""

    def __init__(self, whole: Input, start: int, end: int) -> None:
        super().__init__(whole.path)
        self.name = whole.name
        self._whole, self._span = whole, (start, end)

    def head(self) -> bytes:
        return self._whole.head()

    def open(self) -> Stream:
        try:
            with open(str(self.path), "rb") as lines:
                start, end = (_line_start(lines, position) for position in self._span)
            file = io.FileIO(str(self.path))
        except OSError as error:
            raise DataError(f"{error.strerror}.", self.name) from None
        self.bytes_read = file.seek(start)

        def read(buffer: memoryview) -> int:
            left = end - self.bytes_read
            return self._read(file, buffer[:left]) if left > 0 else 0

        return Stream(self.name, read, file.close)
