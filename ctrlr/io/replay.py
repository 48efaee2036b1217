"""A copy of a pipe or a compressed file, for readers that must seek or read twice."""

import shutil
from typing import IO

from ctrlr.io.inputs import Input, Stream
from ctrlr.runtime.files import temporary_file, writing_temporary


def copied(source: Input, folder: str | None) -> IO[bytes]:
    """The input's plain content in a temporary file."""
    file = temporary_file(folder)
    with source.open() as stream, writing_temporary(folder):
        shutil.copyfileobj(stream, file, 1 << 20)
        file.flush()
    return file


class Replay(Input):
    """A pipe's content, which can be opened again and again."""

    def __init__(self, source: Input, folder: str | None) -> None:
        super().__init__(None)
        self.name = source.name
        self._file = copied(source, folder)
        self.size = self._file.tell()

    def open(self) -> Stream:
        self.bytes_read = self._file.seek(0)
        return Stream(self.name, self._read_copy, lambda: None)

    def _read_copy(self, buffer: memoryview) -> int:
        count: int = self._file.readinto(buffer)  # type: ignore[attr-defined]
        self.bytes_read += count
        return count
