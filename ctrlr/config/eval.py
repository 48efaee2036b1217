"""Options for judging scores: those of eval, compare and calibrate."""

from dataclasses import dataclass

from ctrlr.config.common import COLUMN
from ctrlr.config.options import SWITCH, Options, choice, flag_of, integer, number, option, repeated
from ctrlr.errors import UsageError


@dataclass(frozen=True)
class SegmentOptions(Options):
    by: tuple[str, ...] = option(
        (),
        repeated(COLUMN),
        "Also give the figures for each value of this column, or of qid. Repeatable.",
    )


@dataclass(frozen=True)
class EvalOptions(SegmentOptions):
    group: str | None = option(
        None, COLUMN, "Give GAUC, the mean AUC within each value of this column. Default: qid."
    )
    threshold: float | None = option(
        None,
        number(metavar="H"),
        "Predict a click when p > H. Default: 0.5, or 0 on the margin where there is no p.",
    )
    at: int | None = option(
        None, integer(1, metavar="K"), "Give precision and recall among the K highest scores."
    )


@dataclass(frozen=True)
class ScoreOptions(Options):
    """How to read rows that were scored elsewhere."""

    GROUP = "With --scores"

    margin: bool = option(False, SWITCH, "The scores are logits, not probabilities.")
    label: str | None = option(None, COLUMN, "A table's column of labels.")
    score: str | None = option(None, COLUMN, "A table's column of scores.")
    weight: str | None = option(None, COLUMN, "A table's column of row weights.")

    def __post_init__(self) -> None:
        if (self.label or self.score or self.weight) and not (self.label and self.score):
            raise UsageError("A table of scores needs both --label and --score.")


@dataclass(frozen=True)
class CompareOptions(SegmentOptions):
    require_better: bool = option(
        False, SWITCH, "Exit with status 3 unless the candidate's loss is lower beyond noise."
    )
    max_regression: float | None = option(
        None, number(least=0), "Likewise if its loss is higher by over X, overall or in a segment."
    )
    max_calibration_error: float | None = option(
        None, number(least=0), "Likewise if its predicted / actual clicks is further than X from 1."
    )

    @property
    def requirements(self) -> list[str]:
        """The flags that make the comparison a gate."""
        return [flag_of(name) for name in self.changed() if name != "by"]


@dataclass(frozen=True)
class CalibrateOptions(Options):
    method: str = option(
        "platt",
        choice("platt", "isotonic"),
        "A straight line on the margin, or any rising curve, which needs more clicks.",
    )
