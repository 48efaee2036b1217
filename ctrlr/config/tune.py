"""The options of `tune`, and the candidates that they stand for."""

import itertools
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ctrlr import limits
from ctrlr.config.options import (
    SWITCH,
    Kind,
    Options,
    as_flags,
    flag_of,
    integer,
    listed,
    option,
    options_of,
    text,
)
from ctrlr.config.train import (
    BINARY_LOSSES,
    NETWORKS,
    SOLVERS,
    VECTOR_MODELS,
    TrainOptions,
    applicable,
    train_options,
)
from ctrlr.errors import UsageError

log = logging.getLogger(__name__)

Candidate = dict[str, Any]  # training options by name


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


def candidates_of(given: Mapping[str, Any]) -> list[Candidate]:
    """Every combination of the values given that makes sense, or else a grid of our own.

    Each takes only the options that apply to it: `--model linear,fm --factors 4,8` is three.
    """
    lists = {
        name: _values_of(name, value)
        for name, value in given.items()
        if name in options_of(TrainOptions) and value is not None
    }
    if all(len(values) == 1 for values in lists.values()):
        lists |= _grid(train_options({name: values[0] for name, values in lists.items()}))
    if math.prod(map(len, lists.values())) > limits.CANDIDATES:
        raise UsageError(f"That is more than {limits.CANDIDATES:,} candidates. Give fewer values.")
    if len({loss in BINARY_LOSSES or loss for loss in lists.get("loss", ())}) > 1:
        raise UsageError("Those losses read labels differently. Tune each in a run of its own.")
    if "kernel" in lists.get("model", ()) and len(lists["model"]) > 1 and "loss" not in lists:
        raise UsageError("--model kernel has squared loss. Give --loss squared for the others too.")
    if len(lists.get("seed", ())) > 1 and (given.get("keep_negatives") or 1) < 1:
        raise UsageError("--keep-negatives samples the rows once, so give one --seed.")
    combinations = [
        dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())
    ]
    sound: dict[TrainOptions, Candidate] = {}
    refused = {}
    for candidate in map(applicable, combinations):
        try:
            sound.setdefault(train_options(candidate), candidate)
        except UsageError as error:
            refused[str(error)] = candidate
    _require_all_used(combinations, list(sound.values()))
    for cause, candidate in refused.items():
        log.info("Leaving out candidates such as %s: %s", as_flags(candidate), cause)
    return list(sound.values())


def _values_of(name: str, value: Any) -> tuple[Any, ...]:
    try:
        values = CANDIDATE_KINDS[name].parse(value) if name in CANDIDATE_KINDS else (value,)
    except ValueError as error:
        raise UsageError(f"{flag_of(name)}: {error}") from None
    if not values:
        raise UsageError(f"{flag_of(name)} needs at least one value.")
    if name == "hidden" and isinstance(values[0], int):
        return (values,)
    return tuple(dict.fromkeys(values))


def _require_all_used(combinations: list[Candidate], sound: list[Candidate]) -> None:
    """A value that fits no candidate is a mistake, and gets the error that `train` would give."""
    used = {item for candidate in sound for item in candidate.items()}
    for combination in combinations:
        if not used.issuperset(combination.items()):
            train_options(combination)


def _grid(options: TrainOptions) -> dict[str, tuple[Any, ...]]:
    """Candidates for the options that matter most, among those left open."""
    grid: dict[str, tuple[Any, ...]] = {}
    open_l2 = options.l2 is None and options.l2_sum is None
    if options.optimizer == "bayes":
        grid["prior_variance"] = (0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.5, 2.0)
    elif options.model == "kernel":
        grid["l2_sum"] = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
    elif options.optimizer in SOLVERS:
        grid["l2_sum"] = (0.1, 0.5, 2.0, 5.0, 12.0, 30.0, 80.0, 250.0)
    elif options.model in VECTOR_MODELS:
        grid["factor_l2_sum"] = (2.0, 8.0, 30.0, 120.0)
        grid["factors"] = (8, 32) if options.model in NETWORKS else (4, 8)
    else:
        grid["l2_sum"] = (0.1, 2.0, 8.0, 30.0)
        # Other rates depend on the data's scale, so each candidate picks its own.
        if options.optimizer != "sgd" and options.loss != "squared":
            grid["lr"] = (0.04, 0.1, 0.3)
    if not open_l2:
        grid.pop("l2_sum", None)
    return {name: values for name, values in grid.items() if getattr(options, name) is None}
