"""Output that appears whole or not at all, and temporary files that no kill can leave behind."""

import contextlib
import errno
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, BinaryIO

from ctrlr.errors import CtrlrError, UsageError
from ctrlr.runtime import stores

_PARTIAL, _LOCK = ".ctrlr-partial", "lock"


def check_output(path: str, inputs: Iterable[str | None] = ()) -> None:
    """Refuse, before any work, an output that cannot be written or that is one of the inputs."""
    if is_stream(path):
        return
    remote = stores.is_remote(path)
    with writing(path):
        is_folder = stores.is_folder(path)
        if remote:
            stores.check_bucket(path)
    if is_folder or path.endswith(("/", os.sep)) or not path:
        raise CtrlrError(f"{path}: is a folder. Name a file to write.")
    for other in inputs:
        with contextlib.suppress(OSError):
            if other is not None and (path == other if remote else os.path.samefile(path, other)):
                raise UsageError(f"{path}: is also an input. Choose another output.")
    staged = _staged_file() if remote else _partial_file(os.path.realpath(path), path)
    with staged as partial, open(partial, "wb") as file:
        file.write(b"\0")  # an empty file may fit on a full disk


@contextlib.contextmanager
def atomic_output(path: str) -> Iterator[BinaryIO]:
    """A file that replaces `path` when the block ends well. `-` is standard output."""
    if path == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif is_stream(path):
        with writing(path), open(path, "wb") as stream:
            yield stream
    else:
        with atomic_path(path) as partial, open(partial, "wb") as file:
            yield file


@contextlib.contextmanager
def atomic_path(path: str) -> Iterator[str]:
    """Like `atomic_output`, for a library that wants a file's name."""
    if stores.is_remote(path):
        with _staged_file() as whole:
            yield whole
            move(whole, path)
        return
    if is_stream(path):
        with _staged_file() as whole:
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
        _sync_folder(os.path.dirname(target))


def move(file: str, path: str) -> None:
    """Within one file system, or to a store. A file that the store does not take is kept."""
    if not stores.is_remote(path):
        os.replace(file, path)
        return
    try:
        stores.upload(file, path)
    except OSError as error:
        kept = os.path.join(tempfile.mkdtemp(prefix="ctrlr-"), os.path.basename(path))
        shutil.move(file, kept)
        raise CtrlrError(f"Cannot write {path}: {error.strerror}. It is kept as {kept}.") from None


@contextlib.contextmanager
def _staged_file() -> Iterator[str]:
    """In the system's temporary folder, for an output that is then sent on."""
    folder = tempfile.gettempdir()
    with _partial_file(os.path.join(folder, "ctrlr"), f"a temporary file in {folder}") as whole:
        os.chmod(os.path.dirname(whole), 0o700)  # others use that folder too
        yield whole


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


def is_stream(path: str) -> bool:
    """Whether it is `-`, a device or a pipe, which must be written to and never replaced."""
    if path == "-" or path.startswith(("/dev/std", "/dev/fd/")):
        return True
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


@contextlib.contextmanager
def _partial_file(target: str, shown: str) -> Iterator[str]:
    """A new, empty file on the way to `target`, in a hidden folder beside it.

    The folder also catches the temporary files that a library makes next to its output. It holds
    a lock while in use, by which a later run can tell that of a killed run and remove it.
    """
    parent, name = os.path.split(target)
    prefix = f".{name[:48]}."
    folder = os.path.join(parent, f"{prefix}{os.urandom(4).hex()}{_PARTIAL}")
    with writing(shown):
        _remove_abandoned(parent, prefix)
        try:
            with _new_locked_folder(folder):
                partial = os.path.join(folder, "output")
                open(partial, "xb").close()
                yield partial
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _new_locked_folder(folder: str) -> IO[bytes]:
    """Until the lock is taken, another run may take the folder for abandoned. Then start again."""
    lock_path = os.path.join(folder, _LOCK)
    while True:
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)
        with contextlib.suppress(FileNotFoundError):
            lock = open(lock_path, "ab")  # noqa: SIM115
            _take_lock(lock, wait=True)
            if os.path.exists(lock_path):
                return lock
            lock.close()


def _remove_abandoned(parent: str, prefix: str) -> None:
    """Also for the files that go with this one, such as MODEL.ckpt and DATA.json."""
    pattern = re.compile(re.escape(prefix) + r"(.*\.)?[0-9a-f]{8}" + re.escape(_PARTIAL))
    with contextlib.suppress(PermissionError):
        for name in filter(pattern.fullmatch, os.listdir(parent)):
            folder = os.path.join(parent, name)
            if not os.path.islink(folder):
                with contextlib.suppress(OSError):
                    _remove_if_unlocked(folder)


def _remove_if_unlocked(folder: str) -> None:
    lock_path = os.path.join(folder, _LOCK)
    with open(lock_path, "ab") as lock:
        if sys.platform == "win32":
            lock.close()
            os.unlink(lock_path)  # Windows has no such lock, but refuses this for a file in use
        if _take_lock(lock):
            shutil.rmtree(folder)


def _take_lock(file: IO[bytes], wait: bool = False) -> bool:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            return False
    return True


def _sync_folder(folder: str) -> None:
    """Have a rename outlast a power cut, where the system allows."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
