"""--model auto against CatBoost and LightGBM, and what each of its parts is worth.

LOGS holds criteo.tsv.gz, avazu.csv.gz, criteo5.csv.gz and amazon.csv.gz. Each is cut 8:1:1.

  python scripts/compare_boosting.py peers LOGS      # needs catboost, lightgbm and pandas
  python scripts/compare_boosting.py ablation LOGS
  python scripts/compare_boosting.py cross           # a synthetic log with a planted cross
"""

import argparse
import csv
import gzip
import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bench.processes import Failed, ctrlr, python, run
from bench.results import environment, markdown_table

BENCH = Path(__file__).with_name("bench")
CRITEO_NUMBERS = [f"I{number}" for number in range(1, 14)]
CRITEO = ["click", *CRITEO_NUMBERS, *(f"C{number}" for number in range(1, 27))]


@dataclass(frozen=True)
class Log:
    file: str
    label: str = "click"
    row_id: str = ""
    numbers: str = ""
    time: str = ""


LOGS = {
    "criteo": Log("criteo.tsv.gz", numbers=",".join(CRITEO_NUMBERS)),
    "avazu": Log("avazu.csv.gz", row_id="id", time="hour"),
    "criteo5": Log("criteo5.csv.gz", row_id="orig_index"),
    "amazon": Log("amazon.csv.gz", label="ACTION"),
}


class Score(NamedTuple):
    log_loss: float
    seconds: float


def cut(log: Log, logs: Path, folder: Path) -> None:
    """In the order of the file, or of its time."""
    with gzip.open(logs / log.file, "rt", newline="") as file:
        tabbed = ".tsv" in log.file
        rows = list(csv.DictReader(file, CRITEO if tabbed else None, delimiter=",\t"[tabbed]))
    rows.sort(key=lambda row: row.get(log.time, ""))
    names = [name for name in rows[0] if name not in (log.label, log.row_id)]
    folder.mkdir(parents=True, exist_ok=True)
    for part, first, last in (("train", 0, 8), ("valid", 8, 9), ("test", 9, 10)):
        own = rows[len(rows) * first // 10 : len(rows) * last // 10]
        with open(folder / f"{part}.csv", "w", newline="") as file:
            lines = ([row[name] for name in (log.label, *names)] for row in own)
            csv.writer(file, lineterminator="\n").writerows([["click", *names], *lines])


def ours(folder: Path, log: Log, seed: int, *flags: object) -> Score:
    """The time is that of the whole process."""
    kinds = ["--numeric", log.numbers] * bool(log.numbers) + ["--time", log.time] * bool(log.time)
    model, data = folder / "model.ctrlr", [folder / "train.csv", "--valid", folder / "valid.csv"]
    fixed = "--label", "click", "--threads", 2, "--seed", seed, "-o", model
    seconds = run(ctrlr("train", *data, *kinds, *fixed, *flags)).seconds
    return Score(run(ctrlr("eval", model, folder / "test.csv", "--json")).json["log_loss"], seconds)


def theirs(folder: Path, log: Log, seed: int, tool: str) -> Score:
    return Score(
        **run(python(BENCH / "boosters.py", tool, folder, seed, log.numbers, log.time)).json
    )


def with_counts(folder: Path, log: Log, seed: int) -> Score:
    with open(folder / "train.csv") as file:
        names = file.readline().strip().split(",")[1:]
    return ours(folder, log, seed, "--counts", ",".join(names))


Entrant = Callable[[Path, Log, int], Score | None]

PEERS: dict[str, Entrant] = {
    "CatBoost": lambda *given: theirs(*given, "catboost"),
    "LightGBM": lambda *given: theirs(*given, "lightgbm"),
    "ctrlr": ours,
    "ctrlr `--model auto`": lambda *given: ours(*given, "--model", "auto"),
}
ABLATION: dict[str, Entrant] = {
    "the linear model": ours,
    "with `--quantiles`": lambda folder, log, seed: (
        ours(folder, log, seed, "--quantiles", log.numbers) if log.numbers else None
    ),
    "with `--counts` of all columns": with_counts,
    "with `--cross auto`": lambda *given: ours(*given, "--cross", "auto"),
    "with `--trees`": lambda *given: ours(*given, "--trees"),
    "`--model auto --no-trees`": lambda *given: ours(*given, "--model", "auto", "--no-trees"),
    "`--model auto`": PEERS["ctrlr `--model auto`"],
}


def compare(entrants: dict[str, Entrant], arguments: argparse.Namespace) -> str:
    names, table = arguments.sets.split(","), {tool: [tool] for tool in entrants}
    for name in names:
        folder = arguments.work / "parts" / name
        cut(LOGS[name], arguments.logs, folder)
        if not arguments.compiled:
            ours(folder, LOGS[name], 0, "--model", "auto")  # compiling is not timed
        for tool, entrant in entrants.items():
            found = [entrant(folder, LOGS[name], seed) for seed in range(arguments.seeds)]
            means = [statistics.mean(each) for each in zip(*filter(None, found), strict=True)]
            table[tool].append("{:.4f} ({:.1f} s)".format(*means) if means else "")
            print(f"{name}: {tool}: {table[tool][-1]}", file=sys.stderr)
    return markdown_table(["test log loss (time)", *names], list(table.values()))


def planted(folder: Path, share: float) -> str:
    run(python(BENCH / "hard_logs.py", "cross", folder, 0, share))
    known, table = json.loads((folder / "truth.json").read_text()), []
    for flags in ("", "--cross app,slot", "--cross auto", "--model auto"):
        loss = ours(folder, Log(""), 0, *flags.split()).log_loss
        gain = (known["base"] - loss) / (known["base"] - known["truth"])
        table.append([f"`{flags}`" if flags else "none", f"{loss:.4f}", f"{gain:.1%}"])
    return markdown_table(["options", "test log loss", "gain"], table)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", choices=("peers", "ablation", "cross"))
    parser.add_argument("logs", type=Path, nargs="?", metavar="LOGS")
    parser.add_argument("--sets", default=",".join(LOGS), help="default: all four")
    parser.add_argument("--seeds", type=int, default=3, help="to take the mean of; default: 3")
    parser.add_argument("--only", default="", help="just the rows whose names contain this")
    parser.add_argument("--compiled", action="store_true", help="skip the untimed first runs")
    parser.add_argument("--rows", type=float, default=1, help="for cross: a factor on its rows")
    parser.add_argument("--work", type=Path, default=Path("bench"), help="default: bench")
    arguments = parser.parse_args()
    if arguments.table == "cross":
        print(planted(arguments.work / "parts" / "cross", arguments.rows))
    elif arguments.logs is None or not set(arguments.sets.split(",")) <= set(LOGS):
        parser.error(f"name the folder of logs, and only sets among {', '.join(LOGS)}")
    else:
        entrants = PEERS if arguments.table == "peers" else ABLATION
        print(compare({k: v for k, v in entrants.items() if arguments.only in k}, arguments))
    print(f"Measured on {environment()}.")


if __name__ == "__main__":
    try:
        main()
    except Failed as error:
        sys.exit(str(error))
