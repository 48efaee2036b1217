"""Helper processes that compile kernels ahead of a first run.

A run learns what it needs one call at a time, so `first_run.jsonl` has a recording of those calls.
The helpers start at its end and meet the run in the middle. It is only a hint: what it lacks, the
run compiles itself.
"""

import contextlib
import gc
import json
import os
import pkgutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numba

from ctrlr.config.common import memory_limits, usable_cores
from ctrlr.runtime.cache import KernelCache

types = cast(Any, numba.types)
RECORDING = Path(__file__).with_name("first_run.jsonl")
_MOST_PROCESSES = 8  # with more, all would wait for the longest kernel
_PROCESS_BYTES = 512 << 20


@contextlib.contextmanager
def compiling_ahead(threads: int) -> Iterator[None]:
    """Meanwhile, helpers start as soon as a recorded call finds no code in the cache."""
    helpers: list[subprocess.Popen[bytes]] = []

    def start(name: str, arguments: tuple[Any, ...]) -> None:
        if helpers or recorded(name, arguments) not in RECORDING.read_text().splitlines():
            return
        fitting = (limit // _PROCESS_BYTES for limit in memory_limits())
        line = [sys.executable, "-P", "-m", __name__]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        streams: Any = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        for _ in range(min(threads, usable_cores(), _MOST_PROCESSES, *fitting) - 1):
            helpers.append(
                subprocess.Popen(line, stdin=subprocess.PIPE, env=environment, **streams)
            )

    KernelCache.on_miss = start
    try:
        yield
    finally:
        KernelCache.on_miss = None
        for helper in helpers:
            helper.kill()
            helper.communicate()


def recorded(name: str, arguments: tuple[Any, ...]) -> str:
    """A call's line in the recording."""
    return json.dumps([name, *map(_described, arguments)])


def _described(kind: Any) -> Any:
    if isinstance(kind, types.BaseNamedTuple):
        name = f"{kind.instance_class.__module__}.{kind.instance_class.__qualname__}"
        return {name: [_described(each) for each in kind]}
    if isinstance(kind, types.BaseTuple):
        return [_described(each) for each in kind]
    if isinstance(kind, types.Array):
        return f"{kind.dtype} {kind.ndim} {kind.layout} {'rw' if kind.mutable else 'r'}"
    return str(kind)


def type_of(described: Any) -> Any:
    if isinstance(described, dict):
        ((name, fields),) = described.items()
        return types.BaseTuple.from_types(list(map(type_of, fields)), pkgutil.resolve_name(name))
    if isinstance(described, list):
        return types.BaseTuple.from_types(list(map(type_of, described)))
    if " " in described:
        item, dimensions, layout, access = described.split()
        return types.Array(type_of(item), int(dimensions), layout, readonly=access == "r")
    return types.boolean if described == "bool" else getattr(types, described)


def _end_with_parent() -> None:
    os.read(0, 1)  # the parent never writes, and its end closes however it dies
    os._exit(0)


def _help() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    gc.disable()  # it lives for seconds
    sys.modules["scipy.linalg.cython_blas"] = None  # type: ignore[assignment]  # slow, and unused
    KernelCache.waits = False
    for line in reversed(RECORDING.read_text().splitlines()):
        name, *arguments = json.loads(line)
        with contextlib.suppress(Exception):  # taken by another process, or out of date
            pkgutil.resolve_name(name).compile(tuple(map(type_of, arguments)))
    os._exit(0)


if __name__ == "__main__":
    _help()
