"""The options of the commands that judge, score with, inspect, export and serve a model."""

from ctrlr.config.common import COLUMN
from ctrlr.config.options import (
    SWITCH,
    Options,
    choice,
    flag_of,
    integer,
    listed,
    number,
    option,
    repeated,
    text,
)
from ctrlr.config.train import GROUP_METRICS
from ctrlr.errors import UsageError
from ctrlr.registry import EXPORTS


class SegmentOptions(Options):
    by: tuple[str, ...] = option(
        (),
        repeated(COLUMN),
        "Also give the figures for each value of this column, or of qid. Repeatable.",
    )


class EvalOptions(SegmentOptions):
    group: str | None = option(
        None, COLUMN, "Give GAUC, NDCG and MRR within its values. Default: the model's, or qid."
    )
    threshold: float | None = option(
        None,
        number(metavar="H"),
        "Give accuracy, precision and recall for p > H. For --json, default 0.5; 0 for margins.",
    )
    at: int | None = option(
        None, integer(1, metavar="K"), "Give precision and recall among the K highest scores."
    )


class ScoreOptions(Options, group="With --scores"):
    """How to read rows that were scored elsewhere."""

    margin: bool = option(False, SWITCH, "The scores are logits, not probabilities.")
    label: str | None = option(None, COLUMN, "A table's column of labels.")
    score: str | None = option(None, COLUMN, "A table's column of scores.")
    weight: str | None = option(None, COLUMN, "A table's column of row weights.")

    def __post_init__(self) -> None:
        if (self.label or self.score or self.weight) and not (self.label and self.score):
            raise UsageError("A table of scores needs both --label and --score.")


class CompareOptions(SegmentOptions):
    group: str | None = option(
        None,
        COLUMN,
        "Take intervals over this column's values, and add GAUC. Default: the model's.",
    )
    metric: str | None = option(
        None, choice("log_loss", "auc", *GROUP_METRICS), "What decides. Default: the models' loss."
    )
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
        return [flag_of(name) for name in self.changed() if name not in ("by", "group", "metric")]


class CalibrateOptions(Options):
    method: str = option(
        "platt",
        choice("platt", "isotonic"),
        "A straight line on the margin, or any rising curve, which needs more clicks.",
    )


class PredictOptions(Options, group="Output"):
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


class InspectOptions(Options):
    top: int = option(20, integer(), "List the N strongest weights, or the N largest of a row.")
    rows: int = option(
        1000, integer(1), "With --explain, stop after N rows. If given with --importance, sample N."
    )


class ExportOptions(Options):
    format: str | None = option(
        None, choice(*EXPORTS), "What to write. Default: as PATH's extension."
    )
    float16: bool = option(False, SWITCH, "Store a serving export's vectors in half the room.")


class ServeOptions(Options):
    host: str = option(
        "127.0.0.1", text("ADDRESS"), "Where to listen. There is no authentication or TLS."
    )
    port: int = option(8000, integer(0, 65535), "The port, or 0 for any that is free.")
    workers: int = option(1, integer(1, 1024), "Processes that score. They share the model.")
    state: str | None = option(
        None, text("FOLDER"), "Keep the counters of live features here, across restarts."
    )
    temp_dir: str | None = option(
        None, text("FOLDER"), "Where the server's copy of the model goes. Default: the system's."
    )
