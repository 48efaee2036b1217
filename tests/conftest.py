import os
import subprocess
import sys
from dataclasses import dataclass
from json import loads
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Every test runs the kernels with bounds checks, so that a stray index fails loudly.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("CTRLR_FUZZ_EXAMPLES", "60")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

ROOT = Path(__file__).parents[1]


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return loads(self.out)


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.fixture
def ctrlr(capfd):
    """Run a command line in this process, and check its exit status."""
    from ctrlr.cli.main import run

    def call(*arguments, status=0):
        capfd.readouterr()
        outcome = Outcome(run([str(argument) for argument in arguments]), *capfd.readouterr())
        assert outcome.status == status, outcome.err
        return outcome

    return call


@pytest.fixture
def ctrlr_process():
    """The same in a process of its own, for pipes, signals and start-up."""

    def call(*arguments, status=0, stdin=b"", **settings):
        line = [sys.executable, "-m", "ctrlr", *map(str, arguments)]
        done = subprocess.run(line, input=stdin, capture_output=True, timeout=300, **settings)
        outcome = Outcome(done.returncode, done.stdout.decode(), done.stderr.decode())
        assert outcome.status == status, outcome.err
        assert "Traceback" not in outcome.err
        return outcome

    return call


@pytest.fixture
def write():
    """Write text or bytes to a file in the test's folder, and return its name."""

    def call(name, content):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return call


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("CTRLR_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set CTRLR_TEST_DATA to a folder with the public samples")
    return Path(folder)
