"""Real `dask scheduler` and `dask worker` processes, on the loopback interface only."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class DaskCluster:
    def __init__(self, folder, workers):
        self._folder, self._count, self._processes = Path(folder), workers, []

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in self._processes:
            self.kill(process)

    def _start(self):
        from distributed import Client

        found = self._folder / "scheduler.json"
        self.scheduler = self._run("scheduler", "--port", "0", "--scheduler-file", found)
        self.address = self._address_in(found)
        settings = "--no-nanny", "--nthreads", "1", "--memory-limit", "0"
        started = [self._run("worker", self.address, *settings) for _ in range(self._count)]
        with Client(self.address, set_as_default=False, timeout=120) as client:
            client.wait_for_workers(self._count, timeout=300)
            ids = client.run(os.getpid)
        # In the order in which shards are dealt to them.
        by_id = {process.pid: process for process in started}
        self.workers = [by_id[ids[address]] for address in sorted(ids)]

    def _address_in(self, path):
        while self.scheduler.poll() is None:
            try:
                return json.loads(path.read_text())["address"]
            except (FileNotFoundError, ValueError):
                time.sleep(0.05)
        raise AssertionError((self._folder / "dask.log").read_text())

    def _run(self, *arguments):
        line = [sys.executable, "-m", "dask", *map(str, arguments), *_LOOPBACK]
        settings = {
            "PYTHONPATH": str(ROOT),
            "DASK_TEMPORARY_DIRECTORY": str(self._folder),
            "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
        }
        with open(self._folder / "dask.log", "ab") as log:
            process = subprocess.Popen(
                line, cwd=self._folder, env=os.environ | settings, stdout=log, stderr=log
            )
        self._processes.append(process)
        return process

    @staticmethod
    def kill(process):
        process.kill()
        process.wait()


def log_loss(ctrlr, model, data="test.svm"):
    return ctrlr("eval", model, data, "--json").json["log_loss"]


def predictions(ctrlr, model, data="test.svm"):
    return np.array(ctrlr("predict", model, data).out.split(), float)


def same_bytes(first, second):
    return Path(first).read_bytes() == Path(second).read_bytes()


def after_steps(count, action):
    """A progress report that acts once, after so many rounds or passes."""
    steps = iter(range(1, 1 << 30))

    def progress(stage, rows, fraction, detail=""):
        if stage != "reading" and next(steps) == count:
            action()

    return progress
