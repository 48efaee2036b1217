"""A connection to Dask, and running tasks on it so that a lost worker costs only its own."""

import asyncio
import concurrent.futures
import contextlib
import hashlib
import logging
import signal
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctrlr import __version__
from ctrlr.config.cluster import ClusterOptions
from ctrlr.config.common import Resources
from ctrlr.errors import CtrlrError, UsageError, import_extra
from ctrlr.runtime.arrays import Array

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.5
_ANSWER_SECONDS = 60  # for the scheduler
_WORKER_SECONDS = 120  # for a first worker, or for one to come back when all are lost
_MOST_LOSSES = 5  # within one step; more suggest that the step is what kills them


class ClusterLostError(CtrlrError):
    """The cluster can do no more for this run. What the client holds is sound."""


@dataclass(frozen=True)
class Task:
    """A pure call, made on the worker that is home to a shard."""

    future: Any
    shard: int
    worker: str


def received(array: Array) -> Array:
    """An array off the network may be read-only or unaligned, and kernels would compile anew."""
    return np.require(array, requirements=("C", "A", "W"))


class Cluster:
    """Each shard has a home, and its tasks are pinned there, because that is where its rows are.

    Dask cannot move a pinned task, so when a home is lost the step is laid out again. A task's
    key names its worker and its inputs, and so Dask keeps all that the other workers have done.
    """

    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address
        self._job = uuid.uuid4().hex
        self._homes: dict[int, str] = {}
        self._laid_out: list[Any] = []
        self._steps = self._shard_count = 0
        self.workers = self._wait_for_workers()

    def new_shards(self, count: int) -> int:
        """The first of `count` numbers that no shard has yet."""
        self._shard_count += count
        return self._shard_count - count

    def submit(self, shard: int, function: Callable[..., Any], *arguments: Any) -> Task:
        """A task of the present step. An argument that is a Task stands for its result.

        Within a step, the function, the shard and those Tasks must tell it from any other.
        """
        if shard not in self._homes:
            load = Counter(self._homes.values())
            self._homes[shard] = min(self.workers, key=lambda worker: load[worker])
        home = self._homes[shard]
        needed = [each.future.key for each in arguments if isinstance(each, Task)]
        identity = repr((self._job, self._steps, shard, home, needed))
        token = hashlib.sha256(identity.encode()).hexdigest()[:32]
        future = self._client.submit(
            function,
            *(each.future if isinstance(each, Task) else each for each in arguments),
            key=f"{function.__name__}-{token}",
            workers=[home],
        )
        self._laid_out.append(future)
        return Task(future, shard, home)

    def is_at_home(self, task: Task) -> bool:
        return self._homes.get(task.shard) == task.worker

    def reduce(self, function: Callable[[Any, Any], Any], tasks: Sequence[Task]) -> Task:
        """Join neighbours in a tree that depends on their number alone, and so does rounding."""
        while len(tasks) > 1:
            pairs = zip(tasks[::2], tasks[1::2], strict=False)
            joined = [self.submit(left.shard, function, left, right) for left, right in pairs]
            tasks = [*joined, *tasks[2 * len(joined) :]]
        return tasks[0]

    def run(self, lay_out: Callable[[], Sequence[Task]]) -> list[Any]:
        """One step: the results of the tasks that `lay_out` submits and returns."""
        self._steps += 1
        try:
            for _ in range(_MOST_LOSSES + 1):
                earlier, self._laid_out = self._laid_out, []
                with self._talking():
                    tasks = lay_out()
                del earlier  # only now, or Dask would forget what is done already
                if (results := self._gather(tasks)) is not None:
                    return results
        finally:
            self._laid_out = []
        raise ClusterLostError(
            "Worker after worker was lost in one step. If they ran out of memory, lower --memory."
        )

    def _gather(self, tasks: Sequence[Task]) -> list[Any] | None:
        """None if a home was lost first."""
        pending = self._begin(self._client.gather, [task.future for task in tasks])
        try:
            while not concurrent.futures.wait([pending], _POLL_SECONDS).done:
                if self._drop_lost_homes():
                    return None
            error = asyncio.CancelledError() if pending.cancelled() else pending.exception()
            if error is None:
                return list(pending.result())
        finally:
            pending.cancel()
        if isinstance(error, CtrlrError | MemoryError):
            raise error
        if self._drop_lost_homes():
            return None
        raise ClusterLostError(f"A task failed on the cluster: {error!r}") from error

    def _drop_lost_homes(self) -> bool:
        self.workers = self._wait_for_workers()
        lost = set(self._homes.values()) - set(self.workers)
        for worker in sorted(lost):
            log.warning("lost the worker at %s. Another takes over its rows.", worker)
        self._homes = {shard: home for shard, home in self._homes.items() if home not in lost}
        return bool(lost)

    def _wait_for_workers(self) -> list[str]:
        deadline, told = time.monotonic() + _WORKER_SECONDS, False
        while not (workers := self._ask(self._client.nthreads)):
            if time.monotonic() > deadline:
                raise ClusterLostError(f"The scheduler at {self._address} has no workers.")
            if not told:
                log.info("Waiting for a worker to join %s.", self._address)
            told = True
            time.sleep(_POLL_SECONDS)
        return sorted(workers)

    def _ask(self, question: Callable[[], Any]) -> Any:
        with self._talking():
            pending = self._begin(question)
            deadline = time.monotonic() + _ANSWER_SECONDS
            while self._client.status == "running" and time.monotonic() < deadline:
                if concurrent.futures.wait([pending], _POLL_SECONDS).done:
                    return pending.result()
            pending.cancel()
            raise TimeoutError

    def _begin(self, method: Callable[..., Any], *arguments: Any) -> concurrent.futures.Future[Any]:
        """The client's blocking calls can wait for ever, so its own loop runs them instead."""

        async def call() -> Any:
            return await method(*arguments, asynchronous=True)

        with self._talking():
            return asyncio.run_coroutine_threadsafe(call(), self._client.loop.asyncio_loop)

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # A closed client raises several types, the bare Exception among them.
            if isinstance(error, OSError) or self._client.status != "running":
                raise ClusterLostError(f"Lost the scheduler at {self._address}.") from error
            raise


@contextlib.contextmanager
def connect(options: ClusterOptions, resources: Resources) -> Iterator[Cluster]:
    """Join the cluster or start one, and in the end leave it or stop it."""
    distributed = import_extra("distributed", "dask", options.flag)
    dask = import_extra("dask", "dask", options.flag)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_silenced("distributed", "distributed.client", "tornado", "asyncio"))
        # Weights go to a worker within its task, so that Dask can run the task again.
        stack.enter_context(
            dask.config.set({"distributed.admin.large-graph-warning-threshold": "1PB"})
        )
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
        cluster = Cluster(client, address)
        if options.scheduler is not None:
            _check_versions(client)
        yield cluster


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


def _version() -> str:
    return __version__


def _check_versions(client: Any) -> None:
    advice = f"Install ctrlr {__version__} on the scheduler and on every worker."
    try:
        client.run_on_scheduler(_version)
        found = client.run(_version, on_error="return")
    except (ImportError, AttributeError) as error:
        raise CtrlrError(f"The scheduler cannot run ctrlr: {error}. {advice}") from None
    for worker, version in found.items():
        if version != __version__ and not isinstance(version, OSError):
            has = f"has ctrlr {version}" if isinstance(version, str) else "cannot run ctrlr"
            raise CtrlrError(f"The worker at {worker} {has}. {advice}")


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
