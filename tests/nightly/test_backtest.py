import gc
import shutil
import tracemalloc
from pathlib import Path

import pandas as pd
import pytest

from scripts.bench.days import FLAGS, write


@pytest.fixture
def short_days(logs):
    starts = ({name: cells[:3000] for name, cells in log.items()} for log in logs)
    return [write(f"day_{number}.csv", log) for number, log in enumerate(starts)]


@pytest.mark.parametrize(
    "flags",
    [(), ("--one-hot", "--max-features", 1000), ("--keep-negatives", 0.5), ("--counts", "ad,city")],
    ids=str,
)
def test_its_figures_are_those_of_the_loop_by_hand(ctrlr, short_days, flags):
    days = short_days
    found = ctrlr("backtest", *days[:9], *FLAGS, *flags, "-o", "last", "--json").json["periods"]
    ctrlr("train", days[0], *FLAGS, *flags, "-o", "0")
    for number, period in enumerate(found, 1):
        assert ctrlr("eval", number - 1, days[number], "--json").json.items() <= period.items()
        ctrlr("train", days[number], "--resume", number - 1, *flags, "-o", number)
    assert len(found) == 8 and Path("last").read_bytes() == Path("8").read_bytes()
    for age, model in (("1", 6), ("7", 0)):
        stale = ctrlr("eval", model, days[8], "--json").json
        assert found[-1]["stale"][age]["log_loss"] == stale["log_loss"]


def test_a_pipe_is_cut_by_time_as_if_into_files(ctrlr, short_days):
    frames = [
        pd.read_csv(day).assign(at=f"2025-03-0{number + 1} 23:59:59")
        for number, day in enumerate(short_days[:3])
    ]
    for number, frame in enumerate(frames):
        frame.to_csv(f"part_{number}.csv", index=False)
    mixed = pd.concat(frames).sort_index(kind="stable").to_csv(index=False).encode()
    flags = (*FLAGS, "--time", "at", "--json")
    cut = ctrlr("backtest", "-", *flags, "--period", "1d", stdin=mixed).json["periods"]
    files = ctrlr("backtest", "part_*.csv", *flags).json["periods"]
    assert [each.pop("period") for each in cut] == ["2025-03-02", "2025-03-03"]
    assert [each.pop("period") for each in files] == ["part_1.csv", "part_2.csv"]
    assert cut == files
    assert "one period" in ctrlr("backtest", "part_0.csv", *flags, "--period", "1w", status=1).err


def test_it_needs_periods(ctrlr, days):
    assert "two periods" in ctrlr("backtest", days[0], *FLAGS, status=2).err
    assert "--time" in ctrlr("backtest", days[0], *FLAGS, "--period", "1d", status=2).err


def test_it_starts_from_a_model_and_writes_a_report(ctrlr, live, days):
    shutil.copy(days[4], "<script>.csv")
    printed = ctrlr("backtest", days[3], "<script>.csv", "--resume", live, "--report", "p.html").out
    assert "Over 2 periods" in printed and "1 period stale" in printed
    page = Path("p.html").read_text()
    assert "<script" not in page and "&lt;script&gt;.csv" in page and page.count("<img") >= 4


def test_memory_is_flat_without_the_garbage_collector(ctrlr, days):
    def peak(periods):
        tracemalloc.start()
        try:
            ctrlr("backtest", *days[:periods], *FLAGS, "--threads", 2)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    ctrlr("backtest", *days[:2], *FLAGS, "--threads", 2)  # compiles
    gc.disable()
    try:
        assert peak(9) < 1.5 * peak(3)
    finally:
        gc.enable()
