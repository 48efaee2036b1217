"""The options of predict."""

from dataclasses import dataclass

from ctrlr.config.common import COLUMN
from ctrlr.config.options import SWITCH, Options, listed, number, option
from ctrlr.errors import UsageError


@dataclass(frozen=True)
class PredictOptions(Options):
    GROUP = "Output"

    margin: bool = option(False, SWITCH, "Write the margin (the logit), not the probability.")
    threshold: float | None = option(
        None, number(metavar="H"), "Write 1 where the score is above H, and otherwise 0."
    )
    uncertainty: bool = option(
        False, SWITCH, "For a bayes model: add the standard deviation of the row's margin."
    )
    keep: tuple[str, ...] = option(
        (),
        listed(COLUMN, "COLUMN,…", repeats=True),
        "Start each line with these cells of a raw log.",
    )

    def __post_init__(self) -> None:
        if self.threshold is not None and self.uncertainty:
            raise UsageError("--uncertainty goes with scores: drop --threshold.")
