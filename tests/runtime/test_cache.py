"""The kernel cache, on a copy of the package that the test may edit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from ctrlr.runtime.processors import baselines
from tests.conftest import ROOT

PROGRAM = """
import logging
import os
logging.basicConfig(level=logging.INFO)
if "FOR_IMAGE" in os.environ:
    from ctrlr.runtime.processors import compile_for_baseline
    compile_for_baseline()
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
    (entry,) = Path("cache").glob("*/ctrlr.*")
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


def test_a_baseline_serves_each_processor_that_can_run_it_and_no_other(probe):
    if baselines(llvm.get_process_triple(), llvm.get_host_cpu_features().flatten()) == ["generic"]:
        pytest.skip("needs x86-64-v3")
    assert probe(FOR_IMAGE="1") == (2, True)
    assert probe() == probe(NUMBA_CPU_NAME="haswell") == (2, False)
    assert probe(NUMBA_CPU_NAME="nehalem", NUMBA_CPU_FEATURES="+sse4.2,-avx2") == (2, True)


def test_a_baseline_needs_its_family_and_every_one_of_its_features():
    names = "avx avx2 bmi bmi2 cx16 f16c fma lzcnt movbe popcnt sahf sse3 sse4.1 sse4.2 ssse3 xsave"
    features = ",".join(f"+{name}" for name in names.split())
    assert baselines("x86_64-pc-linux", features) == ["x86-64-v3", "generic"]
    assert baselines("aarch64-pc-linux", features) == ["generic"]
    for name in names.split():
        assert baselines("x86_64-pc-linux", features.replace(f"+{name}", f"-{name}")) == ["generic"]
