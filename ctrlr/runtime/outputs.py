"""What an output may replace: never an input, and without `force` only an output of its kind.

Most kinds show in their content. Rows look like the user's own, so those get a mark: a hidden file
beside them that holds their digest.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, NamedTuple

from ctrlr.errors import CtrlrError, UsageError
from ctrlr.runtime import stores
from ctrlr.runtime.files import atomic_output, atomic_path, check_writable, is_stream, writing

PIECE_BYTES, _PIECES = 1 << 16, 128


class OutputKind(NamedTuple):
    name: str  # marks hold it, so it must not change
    recognises: Callable[[str], object]  # takes the path of a file that is not empty


class Guard(NamedTuple):
    """What a command reads, and whether it may replace files that are not its own."""

    inputs: tuple[str | None, ...] = ()
    force: bool = False
    config: str | None = None

    def reading(self, paths: Iterable[str | None]) -> "Guard":
        return self._replace(inputs=(*self.inputs, *paths))

    def check(self, path: str, kind: OutputKind) -> None:
        """Refuse, before any work, an output that cannot or may not be written."""
        if is_stream(path):
            return
        self.spare_inputs(path)
        with writing(path):
            if stores.is_folder(path) or path.endswith(("/", os.sep)) or not path:
                raise CtrlrError(f"{path}: is a folder. Name a file to write.")
        if not self.force and is_foreign(path, kind):
            raise UsageError(
                f"{path}: exists, and is not {kind.name} as ctrlr wrote it. "
                "Choose another output, or replace it with --force."
            )
        check_writable(path)

    def spare_inputs(self, path: str) -> None:
        if self.reads(path):
            which = ", the config" if self.config and stores.is_same(path, self.config) else ""
            raise UsageError(f"{path}: is also an input{which}. Choose another output.")

    def reads(self, path: str) -> bool:
        return any(stores.is_same(path, other) for other in filter(None, self.inputs))


def is_foreign(path: str, kind: OutputKind) -> bool:
    """Whether replacing it would lose anything but an earlier output of this kind."""
    with writing(path, " What is there could not be read. To replace it, add --force."):
        return bool(head_of(path)) and not (kind.recognises(path) or is_marked(path, kind))


def head_of(path: str, count: int = PIECE_BYTES) -> bytes:
    """Its first bytes, or none if there is no such file."""
    if not stores.is_file(path):
        return b""
    with stores.open_file(path) as file:
        return file.read(count)


def starting(name: str, pattern: bytes) -> OutputKind:
    return OutputKind(name, lambda path: re.match(pattern, head_of(path), re.DOTALL))


def file_digest(path: str, pieces: int = _PIECES) -> str:
    """It covers the size and evenly spaced pieces, so that it stays cheap. By default, those are
    all of a file of up to 8 MiB."""
    with stores.open_file(path) as file:
        size = file.seek(0, os.SEEK_END)
        digest = hashlib.sha256(str(size).encode())
        span = max(size, pieces * PIECE_BYTES) - PIECE_BYTES
        for piece in range(pieces):
            file.seek(span * piece // (pieces - 1))
            digest.update(file.read(PIECE_BYTES))
    return digest.hexdigest()


def mark_path(path: str) -> str:
    name = os.path.basename(path)
    return f"{path.removesuffix(name)}.{name}.ctrlr-mark"


def mark_for(path: str, kind: OutputKind) -> bytes:
    return f"{kind.name} {file_digest(path)}\n".encode()


def is_marked(path: str, kind: OutputKind) -> bool:
    marks = head_of(mark_path(path)).splitlines(keepends=True)
    return bool(marks) and stores.is_file(path) and mark_for(path, kind) in marks


@contextlib.contextmanager
def marked_output(path: str, kind: OutputKind) -> Iterator[BinaryIO]:
    """`atomic_output`, with a mark if the content will not tell its kind."""
    if is_stream(path):
        with atomic_output(path) as stream:
            yield stream
        return
    with contextlib.ExitStack() as marking, atomic_path(path) as partial:
        with open(partial, "wb") as file:
            yield file
        if os.path.getsize(partial) and not kind.recognises(partial):
            marking.enter_context(atomic_output(mark_path(path))).write(mark_for(partial, kind))
