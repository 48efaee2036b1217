"""The defaults on synthetic logs that are hard for them, against a solver with a sound penalty.

Gain is the share of the way from the base rate's log loss to that of the true probabilities.

  python scripts/compare_defaults.py
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

from bench.processes import Failed, ctrlr, python, run
from bench.results import environment, markdown_table

SOLVER = "--optimizer lbfgs --l2-sum 5"
# For each log: what it is, its column flags, and the runs to compare.
LOGS = {
    "aggregated": ("a report of counts", "--impressions impressions", ["", SOLVER]),
    "rare": ("1 click in 2,000 rows", "", ["", SOLVER]),
    "outlier": ("one value of 99999", "--real rating", ["", SOLVER]),
    "unlike_head": ("test traffic first", "", ["", SOLVER]),
    "fields": ("pairs of columns interact", "", ["--model fm", "--model ffm"]),
}


def gain(folder: Path, flags: str) -> float:
    """The solver is spared the outlier."""
    clean, model = folder / "clean.csv", folder / "model.ctrlr"
    data = clean if SOLVER in flags and clean.exists() else folder / "train.csv"
    run(ctrlr("train", data, "--label", "click", *flags.split(), "-o", model))
    loss = run(ctrlr("eval", model, folder / "test.csv", "--json")).json["log_loss"]
    known = json.loads((folder / "truth.json").read_text())
    return 100 * (known["base"] - loss) / (known["base"] - known["truth"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="LOG", help=f"of {', '.join(LOGS)}")
    parser.add_argument("--seeds", type=int, default=5, help="default: 5")
    parser.add_argument("--rows", type=float, default=1, help="a factor on each log's rows")
    parser.add_argument("--work", type=Path, default=Path("bench"), help="default: bench")
    arguments, table = parser.parse_args(), []
    if not set(arguments.names) <= set(LOGS):
        parser.error(f"choose from {', '.join(LOGS)}")
    for name in arguments.names or LOGS:
        (title, columns, runs), folder = LOGS[name], arguments.work / "parts" / name
        gains: dict[str, list[float]] = {flags: [] for flags in runs}
        for seed in range(arguments.seeds):
            maker = Path(__file__).with_name("bench") / "hard_logs.py"
            run(python(maker, name, folder, seed, arguments.rows))
            for flags, own in gains.items():
                own.append(gain(folder, f"{columns} {flags}"))
        for flags, own in gains.items():
            spread = f"{statistics.mean(own):.0f}% ({min(own):.0f}–{max(own):.0f})"
            table.append([f"{name}: {title}", f"`{flags}`" if flags else "none", spread])
    print(markdown_table(["log", "options", "gain: mean (range)"], table, left=2))
    print(f"Measured on {environment()}.")


if __name__ == "__main__":
    try:
        main()
    except Failed as error:
        sys.exit(str(error))
