import pytest

from ctrlr.cli.main import run
from scripts.bench.days import FLAGS, Market, write


@pytest.fixture(scope="session")
def history(tmp_path_factory):
    """Ten synthetic days from a Monday on, as logs and as files."""
    market, folder = Market(seed=0, rows=30_000), tmp_path_factory.mktemp("days")
    logs = [market.next_day() for _ in range(10)]
    return logs, [write(folder / f"day_{n}.csv", log) for n, log in enumerate(logs)]


@pytest.fixture(scope="session")
def logs(history):
    return history[0]


@pytest.fixture(scope="session")
def days(history):
    return history[1]


@pytest.fixture(scope="session")
def live(days, tmp_path_factory):
    """A model that has learned the first three days, one at a time."""
    path = str(tmp_path_factory.mktemp("model") / "live.ctrlr")
    for number, day in enumerate(days[:3]):
        start = ["--resume", path] if number else FLAGS
        assert run(["train", str(day), *start, "-o", path, "--quiet"]) == 0
    return path
