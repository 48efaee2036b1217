"""Synthetic logs on which fixed hyperparameters fail, with their true click probabilities.

  python scripts/bench/hard_logs.py KIND FOLDER [SEED [SHARE_OF_ROWS]]

FOLDER gets train.csv, valid.csv, test.csv, and in truth.json the test part's log loss under the
base rate and under the true probabilities. `outlier` also has clean.csv, without its one bad value.
"""

import itertools
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

VALUES = {
    "site": 1500,
    "ad": 4000,
    "region": 250,
    "brand": 200,
    "app": 30,
    "browser": 8,
    "slot": 20,
}
_ROWS = {
    "aggregated": (3000, 1000, 20_000),
    "rare": (2_000_000, 200_000, 1_000_000),
    "outlier": (300_000, 30_000, 200_000),
    "unlike_head": (1_000_000, 50_000, 200_000),
    "fields": (500_000, 50_000, 200_000),
    "cross": (400_000, 50_000, 200_000),
}


@dataclass
class Log:
    random: np.random.Generator
    rows: int
    train_rows: int
    columns: dict[str, np.ndarray] = field(default_factory=dict)

    def main_effects(self, spread: float = 0.5) -> np.ndarray:
        """Draws the columns, whose values have a long tail."""
        margins = np.zeros(self.rows)
        for name, count in VALUES.items():
            popularity = np.arange(3, count + 3) ** -1.05
            values = self.random.choice(count, self.rows, p=popularity / popularity.sum())
            self.columns[name] = values
            margins += self.random.normal(0, spread, count)[values]
        return margins

    def click(self, margins: np.ndarray, rate: float, shown: np.ndarray | int = 1) -> np.ndarray:
        """Draws clicks at about that rate, and returns their log odds."""
        margins = margins + np.log(rate / (1 - rate) / np.exp(margins).mean())
        self.columns["click"] = self.random.binomial(shown, 1 / (1 + np.exp(-margins)))
        return margins


def aggregated(log: Log) -> np.ndarray:
    """A report: each row counts the clicks among one to millions of impressions."""
    shown = log.columns["impressions"] = 1 + log.random.lognormal(8, 2, log.rows).astype(int)
    return log.click(log.main_effects(), 0.002, shown)


def rare(log: Log) -> np.ndarray:
    return log.click(log.main_effects(), 1 / 2000)


def outlier(log: Log) -> np.ndarray:
    rating = log.columns["rating"] = log.random.integers(0, 501, log.rows) / 100
    return log.click(log.main_effects() + 0.8 * rating, 0.06)


def unlike_head(log: Log) -> np.ndarray:
    """The first tenth is test traffic, whose clicks tell nothing."""
    margins = log.click(log.main_effects(), 0.03)
    log.random.shuffle(log.columns["click"][: log.train_rows // 10])
    return margins


def fields(log: Log) -> np.ndarray:
    """Six pairs of columns interact, each through vectors of its own."""
    margins, pairs = log.main_effects(0.25), list(itertools.combinations(list(VALUES)[2:], 2))
    for place in log.random.permutation(len(pairs))[:6]:
        left, right = (
            log.random.normal(0, 0.6, (VALUES[name], 3))[log.columns[name]] for name in pairs[place]
        )
        margins += np.einsum("ij,ij->i", left, right)
    return log.click(margins, 0.2)


def cross(log: Log) -> np.ndarray:
    """Just `app` and `slot` interact, and `noise` tells nothing."""
    margins, effects = (
        log.main_effects(),
        log.random.normal(0, 0.9, (VALUES["app"], VALUES["slot"])),
    )
    log.columns["noise"] = log.random.integers(0, 400, log.rows)
    return log.click(margins + effects[log.columns["app"], log.columns["slot"]], 0.1)


def write_parts(kind: str, folder: Path, seed: int = 0, share: float = 1.0) -> None:
    ends = np.cumsum([0, *(round(share * rows) for rows in _ROWS[kind])])
    log = Log(np.random.default_rng(seed), ends[-1], ends[1])
    margins = globals()[kind](log)[ends[2] :]
    folder.mkdir(parents=True, exist_ok=True)

    def write(name: str, part: int) -> None:
        rows = {column: cells[ends[part] : ends[part + 1]] for column, cells in log.columns.items()}
        pyarrow.csv.write_csv(pa.table(rows), folder / f"{name}.csv")

    if "rating" in log.columns:
        write("clean", 0)
        log.columns["rating"][ends[1] // 1000] = 99999
    for part, name in enumerate(("train", "valid", "test")):
        write(name, part)
    clicks, shown = (
        log.columns.get(x, np.ones(log.rows))[ends[2] :] for x in ("click", "impressions")
    )
    guesses = {"base": np.log(clicks.sum() / (shown - clicks).sum()), "truth": margins}
    losses = {
        name: (shown * np.logaddexp(0, guess) - clicks * guess).sum() / shown.sum()
        for name, guess in guesses.items()
    }
    (folder / "truth.json").write_text(json.dumps(losses))


if __name__ == "__main__":
    kind, folder, *rest = sys.argv[1:]
    write_parts(kind, Path(folder), *(read(x) for read, x in zip((int, float), rest, strict=False)))
