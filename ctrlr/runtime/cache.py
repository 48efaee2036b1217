"""A disk cache of compiled kernels, in place of numba's own.

numba's cache serves stale code when a callee in another file changes, fails when no folder is
writable, crashes on a truncated file and can lose entries to a concurrent run. It also loads its
whole compiler, and scipy.linalg, just to read a file, which doubles start-up. Here each
compiled function is one checksummed file, named after all that its code depends on.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import re
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from ctrlr.runtime.processors import baselines

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parents[1]
_NEVER_COMPILED = ("ctrlr.config", "ctrlr.errors", "ctrlr.runtime.cache")
_DIGEST_BYTES = 32
_UNUSED_SECONDS = 30 * 24 * 3600
_WAIT_SECONDS = 30  # the process that has a lock may have been suspended


@functools.cache
def _read(module: str) -> tuple[bytes, list[str]]:
    """A module's digest, and the modules that it may import as it loads."""
    path = _PACKAGE.parent.joinpath(*module.split("."))
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    if module.startswith(_NEVER_COMPILED) or not file.is_file():
        return b"", []
    source, imported = file.read_text("utf-8"), []
    for origin, names in re.findall(r"(?m)^from (ctrlr[.\w]*) import (.*)", source):
        imported += [origin, *(f"{origin}.{name}" for name in re.findall(r"\b[a-z]\w*", names))]
    return hashlib.sha256(source.encode()).digest(), imported


def _source_digest(modules: set[str]) -> str:
    """Names these modules, and all that they import, directly or not."""
    waiting = list(modules)
    while waiting:
        new = set(_read(waiting.pop())[1]) - modules
        modules |= new
        waiting += new
    return hashlib.sha256(b"".join(_read(module)[0] for module in sorted(modules))).hexdigest()


def _modules_of(types: Iterable[Any]) -> Iterator[str]:
    """Where the tuples among a kernel's arguments, whose methods it may call, are defined."""
    for each in types:
        if hasattr(each, "instance_class"):
            yield each.instance_class.__module__
        yield from _modules_of(getattr(each, "types", ()))


def _roots() -> Iterator[Path]:
    for variable, below in (
        ("CTRLR_CACHE_DIR", ""),
        ("NUMBA_CACHE_DIR", "ctrlr"),
        ("XDG_CACHE_HOME", "ctrlr"),
        ("LOCALAPPDATA", "ctrlr"),
    ):
        if os.environ.get(variable):
            yield Path(os.environ[variable], below)
    with contextlib.suppress(RuntimeError):
        yield Path.home() / ".cache" / "ctrlr"
    with contextlib.suppress(OSError, AttributeError):
        # The cache holds code that will run, so a folder in a shared place must be ours alone.
        shared = Path(tempfile.gettempdir(), f"ctrlr-cache-{os.getuid()}")
        shared.mkdir(mode=0o700, exist_ok=True)
        status = shared.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o077:
            yield shared


@functools.cache
def cache_folder() -> Path | None:
    name = f"kernels-{sys.implementation.cache_tag}-{numba.__version__}"
    for root in _roots():  # one that is there already may be read-only
        with contextlib.suppress(OSError):
            (root / name).mkdir(parents=True, exist_ok=True)
            return root / name
    return None


def writable_folder() -> Path | None:
    folder = cache_folder()
    return folder if folder and os.access(folder, os.W_OK) else None


@functools.cache
def _before_first_compile() -> None:
    if (folder := writable_folder()) is None:
        log.warning("compiling, with no folder to keep the result in: set CTRLR_CACHE_DIR.")
        return
    log.info("Compiling for this machine; later runs start at once.")
    for other in folder.parent.glob("kernels-*/*"):
        with contextlib.suppress(OSError):
            if time.time() - other.stat().st_mtime > _UNUSED_SECONDS:
                other.unlink()


def _short(*key: Any) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:20]


def _lock(file: Any, name: str, waits: bool) -> bool:
    """One byte of the file stands for the name, until the file is closed or the process ends."""
    import fcntl

    deadline = time.monotonic() + waits * _WAIT_SECONDS
    while True:
        with contextlib.suppress(BlockingIOError, PermissionError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, zlib.crc32(name.encode()))
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.01)


class KernelCache(NullCache):  # type: ignore[misc]
    on_miss: ClassVar[Callable[[str, tuple[Any, ...]], None] | None] = None
    waits = True  # for a kernel that another process is compiling

    def __init__(self, function: Any) -> None:
        self._module = function.__module__
        self._name = f"{function.__module__}.{function.__qualname__}"

    def _path(self, signature: Any, context: Any) -> Path | None:
        """What the entries for all processors start with."""
        folder = cache_folder()
        # Kernels from outside the package are not covered by the digest.
        if folder is None or not self._name.startswith("ctrlr."):
            return None
        arguments = tuple(getattr(signature, "args", signature))
        settings = numba.config.BOUNDSCHECK, numba.config.OPT, numba.config.DEBUGINFO_DEFAULT
        modules = {self._module, *_modules_of(arguments)}
        code = sys.version, sorted(modules), _source_digest(modules)
        return folder / f"{self._name}-{_short(code, str(arguments), str(settings))}"

    def _entries(self, signature: Any, context: Any) -> list[Path]:
        """This processor's own, and then those of the baselines that it can run."""
        path = self._path(signature, context)
        triple, _, features = own = context.codegen().magic_tuple()
        processors = own, *((triple, name, "") for name in baselines(triple, features))
        return [Path(f"{path}-{_short(*each)}") for each in processors if path]

    @contextlib.contextmanager
    def turn(self, signature: Any, context: Any) -> Iterator[None]:
        """Of the processes that miss a kernel, one compiles it, and the others then load it."""
        entries = self._entries(signature, context)
        with contextlib.ExitStack() as held:
            if entries and sys.platform != "win32" and not any(map(os.path.exists, entries)):
                with contextlib.suppress(OSError):  # a read-only cache, or a drive without locks
                    locks = held.enter_context(open(entries[0].with_name("locks"), "ab"))
                    if KernelCache.on_miss:
                        KernelCache.on_miss(self._name, signature)
                    if not _lock(locks, entries[0].name, self.waits) and not self.waits:
                        raise RuntimeError("Another process is compiling it.")
            yield

    def load_overload(self, signature: Any, context: Any) -> Any:
        for path in self._entries(signature, context):
            with contextlib.suppress(OSError):
                content = path.read_bytes()
                payload = content[_DIGEST_BYTES:]
                if hashlib.sha256(payload).digest() == content[:_DIGEST_BYTES]:
                    with contextlib.suppress(OSError):  # the cache may be read-only
                        os.utime(path)
                    return CompileResult._rebuild(context, *pickle.loads(payload))
        _before_first_compile()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        path = next(iter(self._entries(signature, result.target_context)), None)
        if path is None or result.library.has_dynamic_globals:
            return
        payload = dumps(result._reduce())
        partial = path.with_name(f"{path.name}.{os.getpid()}")
        try:
            partial.write_bytes(hashlib.sha256(payload).digest() + payload)
            partial.replace(path)
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()
