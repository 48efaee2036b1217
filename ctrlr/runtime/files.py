"""Output that appears whole or not at all, and temporary files that no kill can leave behind."""

import contextlib
import errno
import os
import re
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, BinaryIO

from ctrlr.errors import CtrlrError, UsageError

_PARTIAL = ".ctrlr-partial"


def check_output(path: str, inputs: Iterable[str | None] = ()) -> None:
    """Refuse, before any work, an output that cannot be written or that is one of the inputs."""
    if path == "-" or _is_stream(path):
        return
    if os.path.isdir(path) or path.endswith(("/", os.sep)) or not path:
        raise CtrlrError(f"{path}: is a folder. Name a file to write.")
    for other in inputs:
        with contextlib.suppress(OSError):
            if other is not None and os.path.samefile(path, other):
                raise UsageError(f"{path}: is also an input. Choose another output.")
    with _partial_file(os.path.realpath(path), path):
        pass


@contextlib.contextmanager
def atomic_output(path: str) -> Iterator[BinaryIO]:
    """A file that replaces `path` when the block ends well. `-` is standard output."""
    if path == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif _is_stream(path):
        with writing(path), open(path, "wb") as stream:
            yield stream
    else:
        with atomic_path(path) as partial, open(partial, "wb") as file:
            yield file


@contextlib.contextmanager
def atomic_path(path: str) -> Iterator[str]:
    """Like `atomic_output`, for a library that wants a file's name."""
    if path == "-" or _is_stream(path):
        with tempfile.TemporaryDirectory(prefix="ctrlr-") as folder:
            whole = os.path.join(folder, "output")
            yield whole
            with open(whole, "rb") as file, atomic_output(path) as stream:
                while piece := file.read(1 << 20):
                    stream.write(piece)
        return
    target = os.path.realpath(path)
    with _partial_file(target, path) as partial:
        mode = os.stat(target if os.path.exists(target) else partial).st_mode
        yield partial
        with open(partial, "rb+") as file:
            os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
        os.chmod(partial, stat.S_IMODE(mode))
        os.replace(partial, target)


def temporary_file(folder: str | None) -> IO[bytes]:
    """A file without a name: it is gone when closed, however the process ends."""
    with writing_temporary(folder):
        return tempfile.TemporaryFile(prefix="ctrlr-", dir=folder)


def writing_temporary(folder: str | None) -> contextlib.AbstractContextManager[None]:
    """`writing`, for temporary files."""
    place = f"a temporary file in {folder or tempfile.gettempdir()}"
    return writing(place, " Choose another folder with --temp-dir.")


@contextlib.contextmanager
def writing(name: str, advice: str = "") -> Iterator[None]:
    """Turn a failure to write into an error that names the file and the cause."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = "its folder does not exist" if error.errno == errno.ENOENT else error.strerror
        raise CtrlrError(f"Cannot write {name}: {cause or error}.{advice}") from error


def _is_stream(path: str) -> bool:
    """Whether it is a device or a pipe, which must be written to and never replaced."""
    if path.startswith(("/dev/std", "/dev/fd/")):
        return True
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


@contextlib.contextmanager
def _partial_file(target: str, shown: str) -> Iterator[str]:
    """A new file beside `target`, locked while in use so that an abandoned one can be told."""
    folder, name = os.path.split(target)
    prefix = f".{name[:48]}."
    partial = os.path.join(folder, f"{prefix}{os.urandom(4).hex()}{_PARTIAL}")
    with writing(shown):
        _remove_abandoned(folder, prefix)
        try:
            with open(partial, "xb") as held:
                if sys.platform == "win32":
                    held.close()  # Windows cannot rename an open file
                else:
                    _is_unlocked(held)
                yield partial
        finally:
            with contextlib.suppress(OSError):
                os.unlink(partial)


def _remove_abandoned(folder: str, prefix: str) -> None:
    pattern = re.compile(re.escape(prefix) + "[0-9a-f]{8}" + re.escape(_PARTIAL))
    with contextlib.suppress(PermissionError):
        for name in filter(pattern.fullmatch, os.listdir(folder)):
            path = os.path.join(folder, name)
            with contextlib.suppress(OSError):
                with open(path, "rb") as file:
                    abandoned = _is_unlocked(file)
                if abandoned:
                    os.unlink(path)


def _is_unlocked(file: IO[bytes]) -> bool:
    """Try to take the file's lock. Windows has none, but refuses to remove a file in use."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
