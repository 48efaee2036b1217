"""A server process on 127.0.0.1, and wrk's load on it."""

import contextlib
import http.client
import json
import signal
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from bench.processes import Command, Failed


@dataclass
class Service:
    url: str
    process: psutil.Process

    def get(self, path: str) -> str:
        with contextlib.closing(http.client.HTTPConnection(self.url.split("/")[2])) as connection:
            connection.request("GET", path)
            return connection.getresponse().read().decode()

    def pss(self) -> int:
        return sum(each.memory_full_info().pss for each in self._family())

    def _cpu_seconds(self) -> float:
        return sum(sum(each.cpu_times()[:2]) for each in self._family())

    def _family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    @contextlib.contextmanager
    def under_load(self, bodies: Path, connections: int) -> Iterator[dict[str, float]]:
        """wrk runs until the block ends, and its figures are then in the dict."""
        script, found = Path(__file__).with_name("post.lua"), {}
        line = ["wrk", "-t1", f"-c{connections}", "-d1h", "-s", script, f"{self.url}/score", bodies]
        before = self._cpu_seconds()
        with subprocess.Popen(line, stdout=subprocess.PIPE) as wrk:
            try:
                yield found
            finally:
                wrk.send_signal(signal.SIGINT)
            found |= json.loads(wrk.communicate()[0].splitlines()[-1])
        found["rate"] = found["requests"] / found["seconds"]
        found["cpu"] = (self._cpu_seconds() - before) / found["requests"]


@contextlib.contextmanager
def started(command: Command) -> Iterator[Service]:
    """The command's first line of output ends with its URL."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (line := process.stdout.readline()):
                raise Failed(f"{command} did not start.")
            yield Service(line.split()[-1], psutil.Process(process.pid))
        finally:
            process.terminate()
