"""Synthetic days of an ad log that drifts, and the ways in which a day's log breaks."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

Log = dict[str, np.ndarray]

VALUES = {"site": 1500, "ad": 6000, "campaign": 250, "city": 300, "device": 30, "slot": 10}
FLAGS = ("--label", "click", "--numeric", "price")
_EFFECT = 0.45  # a standard deviation, in log odds, as is `drift`
_NEW_ADS = 0.02  # the share that is replaced each day


class Market:
    """Each value has an effect on the log odds, which takes a random step every day. On a weekend
    there are 30% fewer rows, a tenth more of them are clicks, and other devices are common.

    With `users` each row has one of that many, so that most features are rare.
    """

    def __init__(self, seed: int, rows: int = 100_000, users: int = 0, drift: float = 0.04) -> None:
        self._drift = drift
        self._random, self._rows, self.days = np.random.default_rng(seed), rows, 0
        sizes = VALUES | ({"user": users} if users else {})
        self._effects = {name: self._random.normal(0, _EFFECT, n) for name, n in sizes.items()}
        self._ads = np.arange(VALUES["ad"])

    def next_day(self) -> Log:
        random, weekend = self._random, self.days % 7 >= 5
        self.days += 1
        for effects in self._effects.values():
            effects += random.normal(0, self._drift, len(effects))
        replaced = np.flatnonzero(random.random(len(self._ads)) < _NEW_ADS)
        self._ads[replaced] += len(self._ads)
        self._effects["ad"][replaced] = random.normal(0, _EFFECT, len(replaced))

        rows = round(self._rows * random.uniform(0.92, 1.08) * (0.7 if weekend else 1))
        log = {name: self._long_tailed(len(each), rows) for name, each in self._effects.items()}
        if weekend:
            log["device"] = np.where(random.random(rows) < 0.15, 3, log["device"])
        margins = sum(self._effects[name][values] for name, values in log.items())
        log["ad"], log["price"] = self._ads[log["ad"]], np.exp(random.normal(0, 0.7, rows)).round(2)
        margins += 0.1 * weekend - 3.4 - 0.5 * np.log(log["price"] + 0.01)
        return {"click": (random.logistic(size=rows) < margins).astype(int), **log}

    def _long_tailed(self, values: int, rows: int) -> np.ndarray:
        """Value n has a share of about 1 / (n + 2)."""
        return (2 * (values / 2 + 1) ** self._random.random(rows)).astype(int) - 2


def _chance(log: Log, share: float) -> np.ndarray:
    return np.random.default_rng(len(log["click"])).random(len(log["click"])) < share


def _prefixed(prefix: str, values: np.ndarray) -> np.ndarray:
    return pc.binary_join_element_wise(prefix, pa.array(values).cast("string"), "")


# For each fault: the words that a finding must have, and the log that has it.
FAULTS: dict[str, tuple[tuple[str, ...], Callable[[Log], Log]]] = {
    "empty column": (
        ("'city' is empty",),
        lambda log: log | {"city": np.full(len(log["city"]), "")},
    ),
    "swapped columns": (
        ("'site'", "'city'"),
        lambda log: log | {"site": log["city"], "city": log["site"]},
    ),
    "price in cents": (
        ("'price' is about 100 times larger",),
        lambda log: log | {"price": (100 * log["price"]).round()},
    ),
    "extra clicks": (
        ("'click' rose",),
        lambda log: log | {"click": log["click"] | _chance(log, 0.03)},
    ),
    "late clicks": (
        ("'click' fell",),
        lambda log: log | {"click": log["click"] & _chance(log, 0.7)},
    ),
    "cut short": (
        ("rows",),
        lambda log: {name: cells[: len(cells) // 5] for name, cells in log.items()},
    ),
    "respelled": (
        ("'campaign' has values new",),
        lambda log: log | {"campaign": _prefixed("c-", log["campaign"])},
    ),
}


def write(path: Path | str, log: Log) -> Path:
    options = pyarrow.csv.WriteOptions(quoting_style="none", include_header=False)
    with open(path, "wb") as file:
        file.write(",".join(log).encode() + b"\n")
        pyarrow.csv.write_csv(pa.table(log), file, options)
    return Path(path)
