"""A disk cache of compiled kernels, in place of numba's own.

numba's cache serves stale code when a callee in another file changes, fails when no folder is
writable, crashes on a truncated file and can lose entries to a concurrent run. It also loads its
whole compiler, and scipy.linalg, just to read a file, which doubles start-up. Here each
compiled function is one checksummed file, in a folder named after all that the code depends on.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

log = logging.getLogger(__name__)

_DIGEST_BYTES = 32
_UNUSED_SECONDS = 30 * 24 * 3600


def source_digest(package: Path) -> str:
    """Names the code that kernels can reach: files that use the compiler, and the limits."""
    digest = hashlib.sha256(f"{sys.version} {numba.__version__}".encode())
    for folder, subfolders, names in os.walk(package):
        subfolders[:] = sorted(name for name in subfolders if name != "__pycache__")
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(os.path.join(folder, name), "rb") as file:
                source = file.read()
            if b"runtime.jit" in source or b"numba" in source or name == "limits.py":
                digest.update(source)
    return digest.hexdigest()[:24]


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
    name = "kernels-" + source_digest(Path(__file__).parents[1])
    for root in _roots():
        with contextlib.suppress(OSError):
            (root / name).mkdir(parents=True, exist_ok=True)
            if os.access(root / name, os.W_OK):
                os.utime(root / name)
            return root / name
    return None


@functools.cache
def _before_first_compile() -> None:
    folder = cache_folder()
    if folder is None or not os.access(folder, os.W_OK):
        log.warning("compiling, with no folder to keep the result in: set CTRLR_CACHE_DIR.")
        return
    log.info("Compiling for this machine; later runs start at once.")
    for other in folder.parent.glob("kernels-*"):
        with contextlib.suppress(OSError):
            if time.time() - other.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(other)


class KernelCache(NullCache):  # type: ignore[misc]
    def __init__(self, function: Any) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}"

    def _path(self, signature: Any, context: Any) -> Path | None:
        folder = cache_folder()
        # Kernels from outside the package are not covered by the folder's digest.
        if folder is None or not self._name.startswith("ctrlr."):
            return None
        arguments = tuple(getattr(signature, "args", signature))
        settings = numba.config.BOUNDSCHECK, numba.config.OPT, numba.config.DEBUGINFO_DEFAULT
        key = repr((str(arguments), context.codegen().magic_tuple(), str(settings)))
        return folder / f"{self._name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        path = self._path(signature, context)
        with contextlib.suppress(OSError):
            content = path.read_bytes() if path else b""
            payload = content[_DIGEST_BYTES:]
            if hashlib.sha256(payload).digest() == content[:_DIGEST_BYTES]:
                return CompileResult._rebuild(context, *pickle.loads(payload))
        _before_first_compile()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        path = self._path(signature, result.target_context)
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
