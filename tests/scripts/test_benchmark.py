import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the scripts need wait4")


def script(name, *arguments):
    done = subprocess.run(
        [sys.executable, SCRIPTS / name, *map(str, arguments)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_comparison_is_merged_into_the_stored_results():
    def contestant(name, seconds):
        return {"name": name, "seconds": seconds, "cpu_seconds": [1], "peak_bytes": [10**8]}

    contestants = [contestant("ctrlr", [1, 2, 4]), contestant("a peer", [5, 6, 40])]
    earlier = {"title": "Earlier", "rows": 9, "is_race": True, "read_seconds": None}
    earlier |= {"environment": "a machine", "contestants": contestants}
    Path("bench").mkdir()
    Path("bench/results.json").write_text(json.dumps({"linear": earlier}))

    table = script("benchmark.py", "scale", "--rows", 3000)
    assert "5.0× (3.0–10.0)" in table  # the median of the pairs, not a ratio of medians
    results = json.loads(Path("bench/results.json").read_text())
    assert results["linear"] == earlier
    (piped,) = results["scale"]["contestants"]
    assert piped["auc"] > 0.55
    assert piped["peak_bytes"][0] > 10**7
    assert Path("bench/results.png").read_bytes().startswith(b"\x89PNG")


def test_another_checkout_runs_its_own_code_beside_ours():
    Path("old/ctrlr").mkdir(parents=True)
    Path("old/ctrlr/__init__.py").touch()
    Path("old/ctrlr/__main__.py").write_text("open('ran', 'a').write('x')")
    script("benchmark.py", "split", "--rows", 3000, "--repeats", 2, "--against", "old")
    ours, theirs = json.loads(Path("bench/results.json").read_text())["split"]["contestants"]
    assert (ours["name"], theirs["name"]) == ("ctrlr", "ctrlr, from old")
    assert Path("ran").read_text() == "xxx"  # once to warm up


def test_models_are_compared_beside_the_true_probabilities():
    table = script("compare_models.py", "--synth", 3000, "--models", "linear")
    linear, best = (line.split(" | ") for line in table.splitlines()[2:4])
    assert (linear[0], best[0]) == ("| linear", "| true probabilities")
    assert 0.55 < float(linear[1]) < float(best[1])


def test_the_defaults_are_compared_with_a_solver():
    table = script("compare_defaults.py", "outlier", "--seeds", 1, "--rows", 0.05)
    gains = [int(line.split("|")[3].partition("%")[0]) for line in table.splitlines()[2:4]]
    assert min(gains) > 50
