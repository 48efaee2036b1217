import contextlib
import gc
import os
import subprocess
import sys
import threading
from dataclasses import dataclass
from json import loads
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

ROOT = Path(__file__).parents[1]

# Every test runs the kernels with bounds checks, so that a stray index fails loudly.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["PYTHONPATH"] = str(ROOT)
# Many containers set this, and then each process that a test starts compiles the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# As in the command: huge pages are slow to zero, and compiling makes many objects.
os.environ.setdefault("NUMPY_MADVISE_HUGEPAGE", "0")
gc.set_threshold(200_000, 10, 10)

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("CTRLR_FUZZ_EXAMPLES", "60")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, as tests also wait: for a server, a timeout or a kernel."""
    return (yield) + 1


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that the tests have imported
    threadpool_limits(1)  # idle threads of BLAS and OpenMP spin on the other workers' cores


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


@contextlib.contextmanager
def _piped_in(content):
    """Standard input is a real pipe meanwhile."""
    reading, writing = os.pipe()

    def feed():
        with contextlib.suppress(BrokenPipeError), open(writing, "wb") as pipe:
            pipe.write(content)

    threading.Thread(target=feed, daemon=True).start()
    with open(reading) as pipe, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdin", pipe)
        yield


@pytest.fixture
def ctrlr(capfd):
    """Run a command line in this process, and check its exit status."""
    from ctrlr.cli.main import run

    def call(*arguments, status=0, stdin=None):
        capfd.readouterr()
        with contextlib.nullcontext() if stdin is None else _piped_in(stdin):
            outcome = Outcome(run([str(argument) for argument in arguments]), *capfd.readouterr())
        assert outcome.status == status, outcome.err
        return outcome

    return call


@pytest.fixture
def ctrlr_process():
    """The same in a process of its own, for limits, signals and start-up."""

    def call(*arguments, status=0, stdin=b"", **settings):
        line = [sys.executable, "-m", "ctrlr", *map(str, arguments)]
        done = subprocess.run(line, input=stdin, capture_output=True, timeout=300, **settings)
        outcome = Outcome(done.returncode, done.stdout.decode(), done.stderr.decode())
        assert outcome.status == status, outcome.err
        assert "Traceback" not in outcome.err
        return outcome

    return call


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing is most of the time of a small run."""
    monkeypatch.setattr("ctrlr.report.charts.draw", lambda series: [])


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
