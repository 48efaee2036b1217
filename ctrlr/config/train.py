"""The options of training, tuning and backtests. `rules.py` says which go together."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ctrlr import limits
from ctrlr.config.common import COLUMN, COLUMNS, DEFAULT_SEED, ClusterOptions
from ctrlr.config.encode import DataOptions
from ctrlr.config.options import (
    DURATION,
    SEED,
    SWITCH,
    Kind,
    Options,
    adjustable,
    choice,
    flag_of,
    integer,
    listed,
    number,
    option,
    options_of,
    repeated,
    text,
)
from ctrlr.errors import UsageError, quoted
from ctrlr.registry import LOSSES, MODELS, OPTIMIZERS

_SHARE = number(least=0, most=1)
_CROSSES = repeated(listed(COLUMN, "A,B"))
_RATE = number(above=0, most=1e30)
_PENALTY = number(least=0, most=1e30)
_UPKEEP = "A model that is resumed every day"
_BATCH = Kind("N|all", lambda value: "all" if value == "all" else integer(1).parse(value))
GROUP_METRICS = ("gauc", "ndcg")


class CheckOptions(Options, group="Checking a new log"):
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


class SchemaOptions(Options, group="Changing the columns on --resume"):
    add_column: tuple[str, ...] = option(
        (),
        COLUMNS,
        "Use these columns too: as categories, unless --numeric or the like names them.",
    )
    drop_column: tuple[str, ...] = option((), COLUMNS, "Stop using these, and their crosses.")
    add_cross: tuple[tuple[str, ...], ...] = option((), _CROSSES, "Add this cross. Repeatable.")
    drop_cross: tuple[tuple[str, ...], ...] = option((), _CROSSES, "Drop this cross. Repeatable.")


class TrainOptions(Options, group="Learning"):
    """What is None here, training picks."""

    model: str = option(
        "linear", choice(*MODELS), "The kind of model. auto searches for the best.", "Model"
    )
    loss: str = option("logistic", choice(*LOSSES), "What to minimise.", "Model")
    bias: bool = option(
        True, SWITCH, "Learn an intercept, never penalised. For kernel, only if given.", "Model"
    )
    trees: bool | None = option(
        None, SWITCH, "Blend with boosted trees, where that pays. Default: only for auto.", "Model"
    )
    search_rows: int = adjustable(
        400_000, integer(1000), "The sample for auto, --cross auto and --trees.", "Model"
    )
    optimizer: str = option(
        "newton", choice(*OPTIMIZERS), "Default: the first of these that takes the other options."
    )
    lr: float | None = adjustable(None, _RATE, "The learning rate. Default: picked.")
    lr_decay: float = adjustable(
        0.0, number(least=0, most=1e6), "The rate becomes lr / (1 + X · epoch)."
    )
    l2: float | None = adjustable(None, _PENALTY, "λ in mean loss + λ/2 · |w|². Default: picked.")
    l2_sum: float | None = adjustable(
        None, _PENALTY, "Instead of --l2: λ is X over the rows read so far. LIBLINEAR's 1/C."
    )
    l2_mode: str = option(
        "lazy", choice("lazy", "touched"), "Decay all weights at each step, or a row's own."
    )
    l1: float | None = adjustable(None, _PENALTY, "For ftrl: adds X · Σ|w| to the mean loss.")
    l1_sum: float | None = adjustable(
        None, _PENALTY, "Instead of --l1: X over the rows read so far."
    )
    prior_variance: float | None = option(
        None, number(least=1e-12, most=1e12), "For newton and bayes. Default: picked."
    )
    forget: float = adjustable(
        0.0, _SHARE, "For bayes: the share of certainty to drop at each --resume."
    )
    batch_size: int | str | None = adjustable(
        None, _BATCH, "Rows for each step. Default: 1, or 512 for a network."
    )
    positive_weight: float = adjustable(
        1.0, number(above=0, most=1e12), "Count each click X times. This inflates predictions."
    )
    cap_outliers: bool | None = adjustable(
        None, SWITCH, "Cap a real value that is far above its others. Default: picked."
    )
    shuffle: bool = adjustable(
        True, SWITCH, "Shuffle within windows of 65,536, and undo any sorting or copying."
    )
    seed: int = adjustable(DEFAULT_SEED, SEED, "Fixes shuffling, sampling and random starts.")
    epochs: int | None = adjustable(
        None,
        integer(1),
        "Passes over the data; with --valid or a solver, the most. Default: 1, or picked.",
        "Stopping",
    )
    tolerance: float | None = adjustable(
        None,
        number(above=0, below=1),
        "For lbfgs and exact: the relative gain, or residual, at which they have converged.",
        "Stopping",
    )
    metric: str = adjustable(
        "log_loss",
        choice("log_loss", "auc", *GROUP_METRICS),
        "What --valid and a search go by. gauc and ndcg need --group.",
        "Stopping",
    )
    patience: int | None = adjustable(
        None,
        integer(1),
        "Stop after N epochs with no gain. Default: 2, or 1 from a million rows.",
        "Stopping",
    )
    max_features: int | None = adjustable(
        None, integer(0), "After each run, keep the N that matter most. 0 lifts it.", _UPKEEP
    )
    expire_after: int | None = adjustable(
        None, integer(0, 60_000), "Drop features that N runs in a row lacked. 0 lifts it.", _UPKEEP
    )
    profile: bool = adjustable(True, SWITCH, "Keep summaries of the logs, for check.", _UPKEEP)
    factors: int | None = option(
        None,
        integer(1, 4096, "K"),
        "Numbers in each embedding. Default: 8; 4 for ffm; 32 for a network without fields.",
        "Embeddings",
    )
    fields: int | None = option(
        None, integer(1, limits.FIELDS), "How many fields. Default: those seen first.", "Embeddings"
    )
    factor_lr: float | None = adjustable(
        None, _RATE, "The embeddings' learning rate. Default: --lr, or picked.", "Embeddings"
    )
    factor_init: float | None = adjustable(
        None,
        number(above=0, most=10),
        "A new embedding's length. Default: 0.03, or picked.",
        "Embeddings",
    )
    factor_l2_sum: float | None = adjustable(
        None,
        _PENALTY,
        "The embeddings' --l2-sum. Default: as the weights, or picked.",
        "Embeddings",
    )
    hidden: tuple[int, ...] = option(
        (128, 64), listed(integer(1, 1 << 16), "N,N,…"), "Widths of the layers.", "Networks"
    )
    layer_lr: float | None = adjustable(
        None, _RATE, "The layers' learning rate. Default: a tenth of --lr, or picked.", "Networks"
    )
    activation: str = option("relu", choice("relu", "sigmoid"), "After each layer.", "Networks")
    dropout: float = adjustable(
        0.0, number(least=0, below=1), "The share of hidden units to drop.", "Networks"
    )
    cross_layers: int = option(
        2, integer(1, 16), "For dcn: N layers make products of up to N + 1 fields.", "Networks"
    )
    cross_rank: int = option(
        32, integer(1, 4096), "For dcn: the rank of each cross layer's matrix.", "Networks"
    )
    kernel: str = option(
        "rbf",
        choice("rbf", "poly", "linear"),
        "exp(−γ·|x − z|²), (γ·x·z + 1)^degree, or x·z.",
        "Kernel ridge",
    )
    gamma: float | None = option(None, _RATE, "The kernel's γ. Default: picked.", "Kernel ridge")
    degree: int = option(3, integer(1, 100), "Of the poly kernel.", "Kernel ridge")
    landmarks: int = option(
        2000,
        integer(1, limits.LANDMARKS, "M"),
        "Exact up to M rows; beyond, an approximation on M of them.",
        "Kernel ridge",
    )

    @property
    def prunes(self) -> bool:
        return bool(self.max_features or self.expire_after)


@dataclass(frozen=True)
class Interval:
    rows: int | None = None
    seconds: float | None = None


def _interval(value: Any) -> Interval:
    if isinstance(value, Interval):
        return value
    # As everywhere, 5m is minutes and 5M is millions.
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?(s|m|min|h|k|K|M)", str(value).strip())
    if not match:
        try:
            return Interval(rows=integer(1).parse(value))
        except ValueError:
            raise ValueError(f"{quoted(str(value))} is neither rows nor 90s, 10m or 2h") from None
    if match[2] in "kKM":
        return Interval(rows=max(1, round(float(match[1]) * (1e6 if match[2] == "M" else 1e3))))
    return Interval(seconds=float(match[1]) * {"s": 1, "h": 3600}.get(match[2], 60))


class RunOptions(Options, group="Resources"):
    """How one run of training goes about it. A model stores none of this."""

    checkpoint_every: Interval | None = option(
        None,
        Kind("ROWS|TIME", _interval),
        "Save MODEL.ckpt this often, as in 5000000 or 10m, and when stopped by a signal.",
    )


class FitOptions(Options):
    """All that one run of training takes."""

    train: TrainOptions = TrainOptions()
    data: DataOptions = DataOptions()
    run: RunOptions = RunOptions()
    cluster: ClusterOptions = ClusterOptions()
    check: CheckOptions = CheckOptions()  # for the warnings of a run that resumes
    schema: SchemaOptions = SchemaOptions()


class TuneOptions(Options, group="Tuning"):
    folds: int | None = option(
        None, integer(2, 100, "K"), "Instead of --valid: judge on K folds, forward in time."
    )
    shuffle_folds: bool = option(False, SWITCH, "Deal rows to the folds at random instead.")
    save_config: str | None = option(
        None, text("FILE"), "Where the winning options go. Default: MODEL.toml."
    )

    def __post_init__(self) -> None:
        if self.shuffle_folds and self.folds is None:
            raise UsageError("--shuffle-folds needs --folds K.")


def _layer_lists(value: Any) -> tuple[Any, ...]:
    """Each item is a candidate's widths or, from a config's `hidden = [128, 64]`, one width."""
    widths = options_of(TrainOptions)["hidden"].kind.parse
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(widths(item)[0] if isinstance(item, int) else widths(item) for item in items)


# What the training options accept here. --metric judges the candidates, so it is not one of them.
CANDIDATE_KINDS = {
    name: listed(declared.kind, f"{declared.kind.metavar},…")
    for name, declared in options_of(TrainOptions).items()
    if declared.kind is not SWITCH and name != "metric"
} | {"hidden": Kind("N,N,…", _layer_lists, repeats=True)}


def candidate_values(values: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """The values to try for each training option that was given."""
    known = options_of(TrainOptions)
    return {name: _values_of(name, value) for name, value in values.items() if name in known}


def _values_of(name: str, value: Any) -> tuple[Any, ...]:
    values = CANDIDATE_KINDS[name].checked(name, value) if name in CANDIDATE_KINDS else (value,)
    if not values:
        raise UsageError(f"{flag_of(name)} needs at least one value.")
    if name == "hidden" and isinstance(values[0], int):
        return (values,)
    return tuple(dict.fromkeys(values))


class BacktestOptions(Options):
    period: str | None = option(
        None,
        DURATION,
        "Cut the rows by --time into periods this long, as in 6h or 1d. Default: each file.",
    )
