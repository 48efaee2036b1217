"""Options of backtest."""

import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from ctrlr.config.options import Kind, Options, option
from ctrlr.errors import quoted

_SECONDS = {"m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def _length(value: Any) -> timedelta:
    if isinstance(value, timedelta):
        return value
    match = re.fullmatch(r"([1-9][0-9]{0,4}) ?([mhdw])", str(value).strip())
    if not match:
        raise ValueError(f"{quoted(str(value))} is not a length of time such as 30m, 6h, 1d or 1w")
    return timedelta(seconds=int(match[1]) * _SECONDS[match[2]])


@dataclass(frozen=True)
class BacktestOptions(Options):
    period: timedelta | None = option(
        None,
        Kind("LENGTH", _length),
        "Cut the rows by --time into periods this long, as in 6h or 1d. Default: each file.",
    )
