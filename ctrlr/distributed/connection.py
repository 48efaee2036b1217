"""Joining a Dask cluster, or starting one on this machine."""

import contextlib
import logging
import signal
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

from ctrlr.config.cluster import ClusterOptions
from ctrlr.config.common import Resources
from ctrlr.distributed.cluster import Cluster
from ctrlr.errors import CtrlrError, UsageError, import_extra

_LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def connect(options: ClusterOptions, resources: Resources) -> Iterator[Cluster]:
    """Join the cluster or start one, and in the end leave it or stop it."""
    distributed = import_extra("distributed", "dask", options.flag)
    dask = import_extra("dask", "dask", options.flag)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_silenced("distributed", "distributed.client", "tornado", "asyncio"))
        # An encoder goes to a worker within its task, so that Dask can run the task again.
        stack.enter_context(
            dask.config.set({"distributed.admin.large-graph-warning-threshold": "1PB"})
        )
        stack.enter_context(warnings.catch_warnings())
        # `Cluster` says so in a line.
        warnings.simplefilter("ignore", distributed.versions.VersionMismatchWarning)
        address = options.scheduler
        if address is None:
            stack.enter_context(dask.config.set(temporary_directory=_temp_dir(resources)))
            with _deaf_to_ctrl_c():
                local = _local_cluster(distributed, options.workers or 1, resources)
                address = stack.enter_context(local).scheduler_address
        try:
            client = distributed.Client(address, set_as_default=False)
        except (OSError, TimeoutError):
            raise CtrlrError(f"No Dask scheduler answers at {address}.") from None
        except ValueError as error:
            raise UsageError(f"--scheduler: {error}") from None
        stack.callback(_close, client)
        yield Cluster(client, address)


def _temp_dir(resources: Resources) -> str:
    return resources.temp_dir or tempfile.gettempdir()


def _local_cluster(distributed: Any, workers: int, resources: Resources) -> Any:
    # By default Dask serves its dashboard on every interface, and workers that are threads
    # learn their address by probing an outside one.
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=max(1, resources.thread_count // workers),
        processes=True,
        protocol="tcp://",
        host=_LOOPBACK,
        dashboard_address=f"{_LOOPBACK}:0",
        scheduler_kwargs={"dashboard": False},
        memory_limit=0,  # --memory bounds the rows, and nothing else could be spilled
        silence_logs=logging.CRITICAL + 1,
    )


@contextlib.contextmanager
def _deaf_to_ctrl_c() -> Iterator[None]:
    """Processes started meanwhile stay so. The client stops them, where each would print a
    traceback."""
    if sys.platform == "win32":
        yield
        return
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # starting it later would unblock the signal
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _close(client: Any) -> None:
    with contextlib.suppress(OSError, TimeoutError):
        client.close(timeout=5)


@contextlib.contextmanager
def _silenced(*names: str) -> Iterator[None]:
    """Dask logs a traceback for each lost connection. What matters is reported in a line."""
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
