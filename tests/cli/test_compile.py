"""`compile` must ask for every kernel that later work does. The tests' own cache supplies them."""

import subprocess
import sys

import numba  # noqa: F401  # or `compile` would choose the processor for all later tests
import pytest

from tests.conftest import ROOT

DEMO = ROOT / "data" / "demo.csv.gz"
# numba is loaded first, so the code is this processor's. tests/runtime/test_cache.py has baselines.
PROGRAM = """
import sys
import ctrlr
from ctrlr.cli.main import run
from ctrlr.report import charts
from ctrlr.runtime.cache import KernelCache

charts.draw = lambda series: []
assert run(["compile", "--quiet", *sys.argv[2:]]) == 0

def load(cache, signature, context):
    raise AssertionError(f"{cache._name} {signature}")

KernelCache.load_overload = load
exec(sys.argv[1])
"""


def after_compile(work, *model):
    line = [sys.executable, "-c", PROGRAM, work, *model]
    done = subprocess.run(line, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_run_needs_nothing_more():
    after_compile(f"assert run(['run', {str(DEMO)!r}, '-o', 'out', '--quiet']) == 0")


def test_scoring_and_serving_need_nothing_more(ctrlr):
    ctrlr("train", DEMO, "--config", "demo", "--model", "fm", "--epochs", 1, "-o", "m")
    work = f"""
from pathlib import Path
from ctrlr.serving import snapshots
assert run(['predict', 'm', {str(DEMO)!r}, '-o', 'scores', '--quiet']) == 0
snapshots.publish(Path(), Path(), 'm')
scorer = snapshots.load(Path(), Path()).scorer
row = dict.fromkeys(scorer.columns, 3) | {{'timestamp': '2025-02-01T10:00:00Z'}}
assert scorer.score(row) == ctrlr.load('m').score(row)
"""
    after_compile(work, "m")


def test_a_model_without_columns_is_compiled_for_predict(ctrlr, write):
    ctrlr("train", write("rows", "1 1:1 2:0.5\n0 2:1 3:1\n" * 20), "-o", "m")
    after_compile("assert run(['predict', 'm', 'rows', '-o', 'scores', '--quiet']) == 0", "m")


@pytest.mark.parametrize("name", ["missing", "text"])
def test_what_is_no_model_is_refused(ctrlr, write, name):
    write("text", "a,b\n")
    assert ctrlr("compile", name, status=1).err.startswith(f"Error: {name}: ")


def test_a_cache_that_cannot_be_written_is_an_error(ctrlr, monkeypatch):
    monkeypatch.setattr("ctrlr.runtime.cache.cache_folder", lambda: None)
    assert "CTRLR_CACHE_DIR" in ctrlr("compile", status=2).err
