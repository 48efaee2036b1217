"""Processes that start at once, as copies of one that has done the imports."""

import gc
import multiprocessing
import os

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *(f"ctrlr.distributed.{name}" for name in ("backend", "scoring")),
        *("ctrlr.cli.main", "ctrlr.report.charts", "ctrlr.workflows.run"),
        *("distributed.cli.dask_scheduler", "distributed.cli.dask_worker"),
        *("prometheus_client", "tests.forks"),
    ]
)


def fork(log, function, *arguments):
    """Calls the function in this folder and environment, and adds what it prints to `log`."""
    process = _CONTEXT.Process(target=_call, args=(dict(os.environ), log, function, arguments))
    process.start()
    return process


def _call(environment, log, function, arguments):
    gc.freeze()  # a collection would copy every page
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    function(*arguments)
