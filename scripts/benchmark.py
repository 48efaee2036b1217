"""Time ctrlr against its peers, on synthetic rows.

Whole processes take turns on the same rows, each peer in its own best format, and each saves its
model. The peers are the `benchmark` dependency group. Results are merged into results.json,
results.md and results.png in the work folder, so one comparison can be run again on its own.

  python scripts/benchmark.py                   # all: about 25 minutes
  python scripts/benchmark.py linear predict    # some
  python scripts/benchmark.py --rows 0.01       # a hundredth of the rows
  python scripts/benchmark.py --prepare         # only make the data files
  python scripts/benchmark.py raw --against ../old-ctrlr   # race another checkout too
"""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import bench.formats  # noqa: F401
from bench.comparisons import COMPARISONS, Comparison, LineUp
from bench.contestants import Contestant, from_checkout, other_vw
from bench.processes import Failed, run, seconds_to_read
from bench.results import as_markdown, draw_chart, environment
from bench.workspace import Workspace

_WARM_UP_ROWS = 2000


def take_turn(contestant: Contestant) -> dict[str, float]:
    if contestant.stale and contestant.stale.is_dir():
        shutil.rmtree(contestant.stale)
    elif contestant.stale:
        contestant.stale.unlink(missing_ok=True)
    # Some hosts drop idle files from the page cache, and the disk would then be what is timed.
    for word in {word for command in contestant.commands for word in command}:
        if isinstance(word, Path) and word.is_file():
            seconds_to_read(word)
    runs = [run(command, contestant.feeder) for command in contestant.commands]
    return {
        "seconds": sum(map(contestant.timed, runs)),
        "cpu_seconds": sum(each.cpu_seconds for each in runs),
        "peak_bytes": max(each.peak_bytes for each in runs),
    }


def with_more(
    comparison: Comparison, more: Callable[[Sequence[Contestant]], list[Contestant]]
) -> Comparison:
    def set_up(work: Workspace, rows: int) -> LineUp:
        data, contestants = comparison.set_up(work, rows)
        return data, [*contestants, *more(contestants)]

    return replace(comparison, set_up=set_up)


def measure(comparison: Comparison, work: Workspace, rows: int, repeats: int) -> dict[str, Any]:
    # A small round first, so that kernels are compiled and libraries are in the page cache.
    if comparison.warm:
        for contestant in comparison.set_up(work, min(rows, _WARM_UP_ROWS))[1]:
            run(contestant.commands[0], contestant.feeder)
    data, contestants = comparison.set_up(work, rows)
    os.sync()  # or writing back new data files would slow whoever runs first
    read_seconds = data and min(seconds_to_read(data) for _ in range(2))
    records: list[dict[str, Any]] = [{"name": contestant.name} for contestant in contestants]
    for turn in range(repeats):
        for contestant, record in zip(contestants, records, strict=True):
            for key, value in take_turn(contestant).items():
                record.setdefault(key, []).append(value)
            print(f"  {contestant.name}: {record['seconds'][-1]:.2f} s", file=sys.stderr)
            if turn == 0:
                record.update(contestant.judge())
                if record.get("auc") == 0.5:
                    raise Failed(f"{contestant.name} learned nothing, so its time means nothing.")
    return {
        "title": comparison.title,
        "rows": rows,
        "is_race": comparison.is_race,
        "read_seconds": read_seconds,
        "contestants": records,
        "environment": environment(),
    }


def parse_arguments() -> argparse.Namespace:
    listing = "".join(
        f"  {name:18}{each.title} ({each.rows:,} rows{'' if each.by_default else '; if named'})\n"
        for name, each in COMPARISONS.items()
    )
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"comparisons:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="comparisons to run")
    parser.add_argument(
        "--rows", type=float, default=1, help="a factor on each one's rows or, from 100 up, a count"
    )
    parser.add_argument("--repeats", type=int, help="rounds, instead of each one's own number")
    parser.add_argument("--work", type=Path, default=Path("bench"), help="default: bench")
    parser.add_argument("--render", action="store_true", help="only redraw the stored results")
    parser.add_argument("--prepare", action="store_true", help="only make the data files")
    parser.add_argument(
        "--against", type=Path, metavar="CHECKOUT", help="also race the ctrlr in this folder"
    )
    parser.add_argument("--vw", type=Path, metavar="PYTHON", help="also race this Python's VW")
    arguments = parser.parse_args()
    if arguments.against and not (arguments.against / "ctrlr" / "__init__.py").is_file():
        parser.error(f"--against: {arguments.against} is no checkout of ctrlr")
    if unknown := [name for name in arguments.names if name not in COMPARISONS]:
        parser.error(f"no comparison {unknown[0]!r}: choose from {', '.join(COMPARISONS)}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    names = arguments.names or [name for name, each in COMPARISONS.items() if each.by_default]
    stored = arguments.work / "results.json"
    results = json.loads(stored.read_text()) if stored.exists() else {}
    failed = []
    for name in [] if arguments.render else names:
        print(name, file=sys.stderr)
        comparison, work = COMPARISONS[name], Workspace(arguments.work)
        rows = round(arguments.rows * (comparison.rows if arguments.rows < 100 else 1))
        rows = comparison.rows if comparison.rows < _WARM_UP_ROWS else max(rows, _WARM_UP_ROWS)
        if arguments.against:
            comparison = with_more(comparison, partial(from_checkout, arguments.against.resolve()))
        if arguments.vw:
            comparison = with_more(comparison, partial(other_vw, arguments.vw))
        try:
            if arguments.prepare:
                comparison.set_up(work, rows)
                continue
            results[name] = measure(comparison, work, rows, arguments.repeats or comparison.repeats)
        except Failed as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            failed.append(name)
        finally:
            shutil.rmtree(work.scratch)
        results = {name: results[name] for name in COMPARISONS if name in results}
        stored.write_text(json.dumps(results, indent=2) + "\n")
    if arguments.prepare:
        return 1 if failed else 0
    table = as_markdown(results)
    print(table)
    stored.with_suffix(".md").write_text(table, encoding="utf-8")
    draw_chart(results, stored.with_suffix(".png"))
    if failed:
        print(f"Failed, and not updated: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
