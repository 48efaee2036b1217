"""Telling which workers a run should no longer wait for."""

import time
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

PATIENCE_SECONDS = 20.0  # doubled whenever it runs out, so a false alarm does not recur for ever
PAUSED, SILENT = "is paused for lack of memory", "does not answer"
_SLOWER = 10  # times what the step should take


class WorkerStatus(NamedTuple):
    """What the scheduler knows of a worker."""

    last_seen: float
    paused: bool
    waiting: int  # stands for the set of this run's tasks that it has yet to finish; 0 for none
    working: bool  # on one of those, or fetching what they need


def reports(job: str, dask_scheduler: Any) -> dict[str, WorkerStatus]:
    """Runs on the scheduler."""
    found = {}
    for address, worker in dask_scheduler.workers.items():
        # A task that is pinned to a paused worker is never handed to it.
        held_back = (
            x for x in dask_scheduler.unrunnable if address in (x.worker_restrictions or ())
        )
        own = frozenset(x.key for x in (*worker.processing, *held_back) if job in str(x.key))
        running = any(task.key in own for task in worker.executing)
        fetching = worker.metrics.get("transfer", {}).get("incoming_count", 0) > 0
        paused = worker.status.name == "paused"
        found[address] = WorkerStatus(
            worker.last_seen, paused, hash(own) if own else 0, running or (fetching and not paused)
        )
    return found


def software(dask_scheduler: Any) -> dict[str, dict[str, str]]:
    """Runs on the scheduler: the versions of Python and Dask there, and on each worker."""
    found = {"The scheduler": own_software()}
    for address, worker in dask_scheduler.workers.items():
        found[f"The worker at {address}"] = _essentials(worker.versions)
    return found


def own_software() -> dict[str, str]:
    from distributed import versions

    return _essentials(versions.get_versions())


def _essentials(versions: Mapping[str, Any]) -> dict[str, str]:
    packages = versions["packages"]
    return {"Python": ".".join(packages["python"].split(".")[:2]), "Dask": packages["distributed"]}


class Watch:
    """Goes by the client's clock alone, since those of other machines may differ."""

    def __init__(self) -> None:
        self.patience = PATIENCE_SECONDS
        self._since: dict[tuple[str, str], tuple[Hashable, float]] = {}

    def failing(self, found: Mapping[str, WorkerStatus], usual: float | None) -> dict[str, str]:
        """Those to give up on, and why. `usual` is the seconds that the step should take."""
        silent = {each: self._steady(each, "seen", found[each].last_seen) for each in found}
        stuck = {each: self._steady(each, "tasks", found[each][2:]) for each in found}
        failing = {each: SILENT for each in found if silent[each] > self.patience}
        # While one is falling silent, the others may only be waiting for it.
        if max(silent.values(), default=0) < self.patience / 2:
            for worker, report in found.items():
                if not report.waiting or stuck[worker] <= self.patience:
                    continue
                if not report.working:
                    failing[worker] = PAUSED if report.paused else "starts no task"
                elif usual is not None and stuck[worker] > self.patience + _SLOWER * usual:
                    failing[worker] = "is far too slow"
        if failing:
            self.patience *= 2
        return failing

    def _steady(self, worker: str, aspect: str, state: Hashable) -> float:
        """For how many seconds it has been in this state."""
        before, since = self._since.get((worker, aspect), (None, 0.0))
        if before != state:
            self._since[worker, aspect] = state, (since := time.monotonic())
        return time.monotonic() - since
