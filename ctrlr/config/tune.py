"""The options of `tune`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ctrlr.config.options import (
    SWITCH,
    Kind,
    Options,
    flag_of,
    integer,
    listed,
    option,
    options_of,
    text,
)
from ctrlr.config.train import (
    TrainOptions,
)
from ctrlr.errors import UsageError


@dataclass(frozen=True)
class TuneOptions(Options):
    GROUP = "Tuning"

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
