"""Running a whole process, and what it cost.

Linux counts a parent's memory towards its child's peak, so the scripts that measure import
nothing heavy: all such work is done by the tasks in `peers.py`.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Command = Sequence[object]

CHECKOUT = Path(__file__).resolve().parents[2]
_OUR_CODE = f"PYTHONPATH={CHECKOUT}"


class Failed(Exception):
    pass


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    output: str

    @property
    def json(self) -> Any:
        return json.loads(self.output)


def python(*arguments: object) -> Command:
    """It imports the ctrlr of this checkout, whatever is installed or in the current folder."""
    return ["env", _OUR_CODE, sys.executable, "-P", *arguments]


def in_checkout(command: Command, checkout: Path) -> Command:
    """The same command, with the ctrlr of another checkout."""
    return [f"PYTHONPATH={checkout}" if word == _OUR_CODE else word for word in command]


def ctrlr(*arguments: object) -> Command:
    return python("-m", "ctrlr", *arguments, "--quiet")


def vw(*arguments: object) -> Command:
    return [sys.executable, "-m", "vowpalwabbit", "--quiet", *arguments]


def peer(task: str, *arguments: object) -> Command:
    return python(Path(__file__).with_name("peers.py"), task, *arguments)


def run(command: Command, feeder: Command | None = None) -> Run:
    """Run to the end, reading the output of `feeder` if there is one. Only `command` is counted."""
    words = list(map(str, command))
    environment = {"USER": "benchmark", **os.environ}  # xLearn crashes without it
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        source = feeder and subprocess.Popen(list(map(str, feeder)), stdout=subprocess.PIPE)
        stdin = source.stdout if source else subprocess.DEVNULL
        process = subprocess.Popen(
            words, stdin=stdin, stdout=output, stderr=errors, env=environment
        )
        if source:
            source.stdout.close()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        fed = not source or source.wait() == 0
        output.seek(0)
        errors.seek(0)
        text = output.read().decode(errors="replace")
        if process.returncode or not fed:
            said = errors.read().decode(errors="replace") or text
            raise Failed(f"{' '.join(words)}\nended with {process.returncode}:\n{said[-2000:]}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Run(seconds, usage.ru_utime + usage.ru_stime, peak, text)


def seconds_to_read(path: Path) -> float:
    """The floor for any tool: reading the file, and doing nothing with it."""
    buffer = bytearray(1 << 20)
    start = time.perf_counter()
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    return time.perf_counter() - start
