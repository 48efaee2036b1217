"""Options of `split`."""

import re
from dataclasses import dataclass
from typing import Any

from ctrlr.config.common import COLUMN, DEFAULT_SEED
from ctrlr.config.options import SEED, SWITCH, Kind, Options, number, option, text
from ctrlr.errors import UsageError, quoted

PARTS = ("train", "valid", "test")


def _ratio(value: Any) -> str:
    shares = value if isinstance(value, list | tuple) else re.split("[:/,]", str(value))
    if len(shares) != len(PARTS):
        raise ValueError(f"{quoted(str(value))} is not three shares, as in 8:1:1")
    return ":".join(f"{number(above=0).parse(share):.15g}" for share in shares)


@dataclass(frozen=True)
class SplitOptions(Options):
    GROUP = "Splitting"

    time: str | None = option(
        None, COLUMN, "The column to sort by. Default: the order of the rows."
    )
    time_format: str | None = option(
        None, text("FORMAT"), "A pattern such as %d/%m/%Y, or day-first, month-first or epoch-ms."
    )
    random: bool = option(
        False, SWITCH, "Deal rows to the parts at random, and not by their time or their order."
    )
    ratio: str = option("8:1:1", Kind("A:B:C", _ratio), "The shares of train, valid and test.")
    shuffle: bool = option(True, SWITCH, "Shuffle the training part, or leave it in time order.")
    seed: int = option(DEFAULT_SEED, SEED, "Fixes the shuffle.")

    def __post_init__(self) -> None:
        if self.time_format and not self.time:
            raise UsageError("--time-format needs --time.")
