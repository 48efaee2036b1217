"""The kernel cache, on a copy of the package that the test may edit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT

PROGRAM = """
import logging
logging.basicConfig(level=logging.INFO)
from ctrlr.probe_kernel import probe
print(probe(1))
"""
# The kernel is in one file, and the function that it inlines in another.
KERNEL = """
from ctrlr.runtime.jit import kernel
from ctrlr.probe_part import part
@kernel
def probe(x):
    return part(x)
"""
PART = """
from ctrlr.runtime.jit import inline
@inline
def part(x):
    return x + {adding}
"""


@pytest.fixture
def probe(write):
    shutil.copytree(ROOT / "ctrlr", "ctrlr", ignore=shutil.ignore_patterns("__pycache__"))
    write("ctrlr/probe_kernel.py", KERNEL)

    def call(adding=1, **variables):
        write("ctrlr/probe_part.py", PART.format(adding=adding))
        environment = {**os.environ, "CTRLR_CACHE_DIR": "cache", "PYTHONPATH": ".", **variables}
        line = [sys.executable, "-B", "-c", PROGRAM]
        done = subprocess.run(line, capture_output=True, text=True, env=environment, check=True)
        return int(done.stdout), "ompiling" in done.stderr

    return call


def test_only_a_first_run_compiles_and_nothing_stale_or_damaged_is_served(probe):
    assert probe() == (2, True)
    assert probe() == (2, False)
    (entry,) = Path("cache").glob("*/*")
    entry.write_bytes(entry.read_bytes()[:-50])
    assert probe() == (2, True)
    assert probe(adding=5) == (6, True)


def test_it_runs_with_no_folder_to_write_and_never_writes_in_the_install(probe, write):
    before = set(Path("ctrlr").rglob("*"))
    blocked = os.path.abspath(write("a-file", "")) + "/below"
    places = ("CTRLR_CACHE_DIR", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME")
    os.mkdir("tmp")
    write(f"tmp/ctrlr-cache-{os.getuid()}", "")
    assert probe(**dict.fromkeys(places, blocked), TMPDIR="tmp") == (2, True)
    assert set(Path("ctrlr").rglob("*")) - before == {Path("ctrlr/probe_part.py")}
