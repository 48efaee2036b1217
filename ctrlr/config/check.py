"""How far a log may differ from those that a model learned from."""

from dataclasses import dataclass

from ctrlr.config.common import COLUMNS
from ctrlr.config.options import Options, number, option

_SHARE = number(least=0, most=1)


@dataclass(frozen=True)
class CheckOptions(Options):
    GROUP = "Checking a new log"

    min_row_ratio: float = option(0.45, _SHARE, "The fewest rows, as a multiple of the usual.")
    max_row_ratio: float = option(1.8, number(least=1), "The most rows, likewise.")
    max_click_ratio: float = option(
        1.25, number(least=1), "The factor by which the click rate may rise or fall."
    )
    max_empty_change: float = option(
        0.15, _SHARE, "How far a column's share of empty cells may move."
    )
    max_unseen_change: float = option(
        0.1, _SHARE, "How far a column's share of new values may rise above what is ordinary."
    )
    max_shift: float = option(
        0.4, _SHARE, "The share of a column's rows that may move to other values."
    )
    unchecked: tuple[str, ...] = option((), COLUMNS, "Columns that are expected to change.")
