"""The JSON document of a model file. These names are the format, as are those of the dataclasses
that are stored here: no refactoring may change them.

To store more, add a field whose default means what older files meant, and raise `FORMAT`.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from ctrlr import limits
from ctrlr.config.train import TrainOptions
from ctrlr.features.encoder import Amount, Count, Record, record_of
from ctrlr.models.trained import Checkpoint, History
from ctrlr.optim.base import Rates

FORMAT = 3

Rate = Annotated[float, Meta(gt=0, le=1e308)]
Share = Annotated[float, Meta(ge=0, le=1)]
Chance = Annotated[float, Meta(gt=0, lt=1)]
Index = Annotated[int, Meta(ge=0)]
Label = Annotated[int, Meta(gt=-(1 << 53), lt=1 << 53)]

# Every option is stored, so that a later change of a default cannot change an old model.
_LATER_OPTIONS = {
    "trees": None,
    "search_rows": 400_000,
    "cap_outliers": None,
    "cross_layers": 2,
    "cross_rank": 32,
    "factor_init": None,
    "max_features": None,
    "expire_after": None,
    "profile": True,
}
StoredOptions: Any = record_of(TrainOptions, _LATER_OPTIONS)
StoredRates: Any = record_of(Rates, lr=Rate, factor_lr=Rate, layer_lr=Rate)
StoredHistory: Any = record_of(
    History,
    {"features_before": 0, "contents": [], "earlier_epochs": 0, "calibrated_rates": None},
    epochs=list[dict[str, bool | int | float | None]],
    calibrated_rates=tuple[Chance, Chance] | None,
)


class StoredState(Record):
    rates: StoredRates
    clock: Count
    settled_steps: Count
    evidence: tuple[float, float, float, float, float, float] = (0.0,) * 6


StoredCheckpoint: Any = record_of(Checkpoint, {"tidies": False}, best=StoredState | None)


class StoredColumn(Record, omit_defaults=True):
    name: str
    kind: Literal["text", "number", "real", "time"]
    empty: Share
    hashes: tuple[tuple[Count, Share], ...] = ()
    values: tuple[tuple[str, Share], ...] = ()  # format 2 had these in place of `hashes`
    rest: Share = 0.0
    distinct: Count = 0
    zero: Share = 0.0
    quantiles: tuple[float, ...] = ()
    late_shift: Amount = 0.0
    unseen: Share = 0.0
    reliance: Share = 0.0


class StoredPeriod(Record):
    rows: Rate
    files: Count
    mean_label: float | None
    mean_error: Amount
    last_mean: float | None
    sampled: Count
    columns: tuple[StoredColumn, ...]
    run_marks: tuple[Count, ...]
    row_marks: tuple[Count, ...]
    days: Amount = 0.0
    had_copies: bool = False


class StoredServing(Record):
    """It marks a serving export, whose tensors are others."""

    test_rows: tuple[dict[str, Any], ...]


class StoredModel(Record, omit_defaults=True):
    options: StoredOptions
    state: StoredState
    history: StoredHistory
    classes: Annotated[tuple[Label, ...], Meta(max_length=limits.CLASSES)]
    positive_label: str | None
    negatives_kept: Annotated[float, Meta(gt=0, le=1)]
    calibration: dict[str, Any] | None
    encoder: dict[str, Any] | None  # it has a version of its own, as it is also stored alone
    checkpoint: StoredCheckpoint | None
    serving: StoredServing | None = None
    caps: tuple[tuple[Index, Rate], ...] = ()
    profile: tuple[StoredPeriod, ...] = ()
    unseen: dict[str, Annotated[float, Meta(ge=-1e3, le=1e3)]] = field(default_factory=dict)
    plain: "StoredModel | None" = None  # it has no encoder of its own, and nor have the heads
    heads: "tuple[StoredModel, ...]" = ()
    joint: (
        tuple[tuple[tuple[Count, ...], ...], Count, Annotated[float, Meta(gt=0, lt=1e80)]] | None
    ) = None
