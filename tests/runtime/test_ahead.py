"""Compiling side by side. CTRLR_UPDATE_GOLDEN=1 records the first run's calls anew."""

import json
import os
import subprocess
import sys

import numba
import pytest

from ctrlr.runtime import ahead
from ctrlr.runtime.cache import KernelCache
from tests.conftest import ROOT

RECORDER = """
import sys
from ctrlr.cli.main import run
from ctrlr.runtime.ahead import recorded
from ctrlr.runtime.cache import KernelCache

def load(cache, signature, context, load=KernelCache.load_overload):
    print(recorded(cache._name, signature), flush=True)
    return load(cache, signature, context)

KernelCache.load_overload = load
sys.exit(run(["run", sys.argv[1], "-o", "out", "--quiet", "--threads", "1"]))
"""


def test_the_recording_has_the_calls_of_the_readmes_run():
    line = [sys.executable, "-c", RECORDER, ROOT / "data" / "demo.csv.gz"]
    calls = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    if os.environ.get("CTRLR_UPDATE_GOLDEN") == "1":
        ahead.RECORDING.write_text(calls)
    assert sorted(calls.splitlines()) == sorted(ahead.RECORDING.read_text().splitlines())
    for call in calls.splitlines():
        name, *arguments = json.loads(call)
        assert ahead.recorded(name, tuple(map(ahead.type_of, arguments))) == call


@pytest.fixture
def started(monkeypatch):
    """The helpers that start, with a cache of their own, as if there were two cores."""
    helpers, start = [], subprocess.Popen
    monkeypatch.setenv("CTRLR_CACHE_DIR", "cache")
    monkeypatch.setattr(ahead, "usable_cores", lambda: 2)
    monkeypatch.setattr(ahead, "memory_limits", list)
    monkeypatch.setattr(
        subprocess, "Popen", lambda *line, **how: helpers.append(start(*line, **how)) or helpers[-1]
    )
    return helpers


def miss():
    name, *arguments = json.loads(ahead.RECORDING.read_text().splitlines()[0])
    KernelCache.on_miss(name, tuple(map(ahead.type_of, arguments)))


def test_no_helper_starts_on_one_thread_or_for_a_call_that_is_not_recorded(started):
    with ahead.compiling_ahead(1):
        miss()
    with ahead.compiling_ahead(8):
        KernelCache.on_miss("ctrlr.other", (numba.int64,))
    assert not started


def test_a_helper_starts_once_and_ends_with_the_command(started):
    with ahead.compiling_ahead(8):
        miss()
        miss()
    assert [helper.poll() is not None for helper in started] == [True]


def test_a_helper_ends_in_silence_when_its_parent_is_killed(started, capfd):
    with ahead.compiling_ahead(2):
        miss()
        started[0].stdin.close()  # as the system would
        started[0].stdin = None
        assert started[0].wait(60) == 0
    assert capfd.readouterr() == ("", "")
    assert sum(len(files) for _, _, files in os.walk("cache")) < 5
