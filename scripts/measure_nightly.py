"""Simulate nightly retraining on synthetic days, and print how it fares.

python scripts/measure_nightly.py faults    # which broken days check and the gate catch
python scripts/measure_nightly.py bounded   # 100 days with --max-features, and without
python scripts/measure_nightly.py drift     # resuming for 30 days, against the last 7 anew
"""

import argparse
import contextlib
import io
import json
import os
import tempfile
from collections import Counter
from typing import Any

from bench.days import FAULTS, FLAGS, Market, write
from bench.processes import ctrlr, python, run

from ctrlr.cli import main as cli

_GATE = ("--max-regression", 0.001, "--max-calibration-error", 0.1)


def call(*arguments: object) -> Any:
    """In this process, since there are hundreds of calls."""
    output, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        status = cli.run([*map(str, arguments), "--json"])
    if status not in (0, 3):
        raise SystemExit(errors.getvalue())
    return json.loads(output.getvalue())


def learn(data: object, model: str, *flags: object) -> Any:
    start = ("--resume", model) if os.path.exists(model) else FLAGS
    return call("train", data, *start, *flags, "-o", model)


def faults(seeds: int, rows: int) -> None:
    alarms, passes, caught, stopped, slipped = 0, 0, Counter(), Counter(), {}
    for seed in range(seeds):
        market, live = Market(seed, rows), f"live{seed}"
        learn(write("day.csv", market.next_day()), live)
        for day in range(1, 15):
            log = market.next_day()
            alarms += not call("check", live, write("day.csv", log))["passed"]
            if day < 14:
                learn("day.csv", live)
        write("next.csv", market.next_day())
        call("train", "day.csv", "--resume", live, "-o", "candidate")
        passes += call("compare", live, "candidate", "next.csv", *_GATE)["passed"]
        for name, (words, broken) in FAULTS.items():
            found = call("check", live, write("day.csv", broken(log)))["findings"]
            caught[name] += any(all(word in each["message"] for word in words) for each in found)
            call("train", "day.csv", "--resume", live, "-o", "candidate")
            gate = call("compare", live, "candidate", "next.csv", *_GATE)
            stopped[name] += not gate["passed"]
            if gate["passed"]:
                slipped[name] = max(slipped.get(name, -1), gate["difference"]["log_loss"])
    print(
        f"Sound days: {alarms} of {14 * seeds} fail check, and {passes} of {seeds} pass the gate."
    )
    print(
        f"\n| of {seeds} | named by check | fail the gate | worst change in log loss that passes |"
    )
    print("| --- | --- | --- | --- |")
    for name in FAULTS:
        worst = f"{slipped[name]:+.5f}" if name in slipped else ""
        print(f"| {name} | {caught[name]} | {stopped[name]} | {worst} |")


def bounded(seeds: int, rows: int) -> None:
    market, limits = Market(0, rows, users=100 * rows), {"bounded": rows // 2, "unbounded": 0}
    print(
        f"| day | {' | '.join(f'{name}: MB on disk, MB in training' for name in limits)} | cost |"
    )
    print("| --- | --- | --- | --- |")
    write("day.csv", market.next_day())
    for day in range(1, 101):
        cells = []
        for name, limit in limits.items():
            if day % 20:
                learn("day.csv", name, "--max-features", limit)
            else:
                peak = _peak_of_resuming(name)
                cells.append(f"{os.path.getsize(name) / 1e6:.2f}, {peak / 1e6:.0f}")
        write("day.csv", market.next_day())
        if cells:
            cost = call("compare", "unbounded", "bounded", "day.csv")["difference"]["log_loss"]
            print(f"| {day} | {' | '.join(cells)} | {cost:+.5f} |", flush=True)


def _peak_of_resuming(model: str) -> int:
    """Through a light parent, since Linux counts a parent's memory towards its child's peak."""
    code = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
    )
    return run(python("-c", code, *ctrlr("train", "day.csv", "--resume", model, "-o", model))).json


def drift(seeds: int, rows: int) -> None:
    print("| daily drift | log loss of resuming, less that of the last 7 days: mean | worst |")
    print("| --- | --- | --- |")
    for step in (0.04, 0.1, 0.2):
        changes = []
        for seed in range(min(seeds, 3)):
            market, model = Market(seed, rows, drift=step), f"resumed{step}-{seed}"
            for day in range(30):
                learn(write(f"{day}.csv", market.next_day()), model)
            call("train", *(f"{day}.csv" for day in range(23, 30)), *FLAGS, "-o", "anew")
            found = call("compare", "anew", model, write("day.csv", market.next_day()))
            changes.append(found["difference"]["log_loss"])
        print(f"| {step} | {sum(changes) / len(changes):+.5f} | {max(changes):+.5f} |", flush=True)


def main() -> None:
    known = {each.__name__: each for each in (faults, bounded, drift)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", choices=known)
    parser.add_argument("--seeds", type=int, default=10, help="drift takes 3 at most, bounded 1")
    parser.add_argument("--rows", type=int, default=100_000, help="in a day")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        known[arguments.name](arguments.seeds, arguments.rows)


if __name__ == "__main__":
    main()
