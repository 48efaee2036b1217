"""A synthetic log in which just one pair of columns interacts, and `noise` tells nothing.

python scripts/bench/planted_cross.py FOLDER [ROWS [SEED]]

FOLDER gets train.csv, valid.csv, test.csv, and in truth.json the test part's log loss under the
base rate and under the true probabilities.
"""

import json
import sys
from pathlib import Path

import numpy as np

VALUES = {"site": 1500, "ad": 4000, "region": 250, "app": 30, "browser": 8, "slot": 20}
PAIR = ("app", "slot")


def write_parts(folder: Path, rows: int = 400_000, seed: int = 0) -> None:
    generator, ends = np.random.default_rng(seed), np.cumsum([rows, rows // 8, rows // 2])
    columns, margins = {}, np.full(ends[-1], -2.8)
    for name, count in VALUES.items():
        popularity = np.arange(3, count + 3) ** -1.05
        columns[name] = generator.choice(count, len(margins), p=popularity / popularity.sum())
        margins += generator.normal(0, 0.5, count)[columns[name]]
    effects = generator.normal(0, 0.9, [VALUES[name] for name in PAIR])
    margins += effects[tuple(columns[name] for name in PAIR)]
    columns["noise"] = generator.integers(0, 400, len(margins))
    clicks = generator.logistic(size=len(margins)) < margins

    folder.mkdir(parents=True, exist_ok=True)
    table, header = np.column_stack([clicks, *columns.values()]), ",".join(["click", *columns])
    for name, part in zip(("train", "valid", "test"), np.split(table, ends[:2]), strict=True):
        np.savetxt(folder / f"{name}.csv", part, "%d", ",", header=header, comments="")
    clicks, margins = clicks[ends[1] :], margins[ends[1] :]
    guesses = {"base": np.log(clicks.sum() / (~clicks).sum()), "truth": margins}
    losses = {name: np.mean(np.logaddexp(0, m) - clicks * m) for name, m in guesses.items()}
    (folder / "truth.json").write_text(json.dumps(losses))


if __name__ == "__main__":
    write_parts(Path(sys.argv[1]), *map(int, sys.argv[2:]))
