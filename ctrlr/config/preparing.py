"""The options of init, split and synth."""

import re
from typing import Any

from ctrlr.config.common import COLUMN, COLUMNS, DEFAULT_SEED
from ctrlr.config.encode import DataOptions
from ctrlr.config.options import (
    DURATION,
    SEED,
    SWITCH,
    Kind,
    Options,
    assigned,
    assignments,
    choice,
    integer,
    number,
    option,
    text,
)
from ctrlr.config.scoring import EvalOptions
from ctrlr.config.train import RunOptions, TrainOptions
from ctrlr.errors import UsageError, quoted

PARTS = ("train", "valid", "test")


def _ratio(value: Any) -> str:
    shares = value if isinstance(value, list | tuple) else re.split("[:/,]", str(value))
    if len(shares) != len(PARTS):
        raise ValueError(f"{quoted(str(value))} is not three shares, as in 8:1:1")
    return ":".join(f"{number(above=0).parse(share):.15g}" for share in shares)


class JoinOptions(Options):
    on: tuple[str, ...] = option((), COLUMNS, "The columns whose text names an impression.")
    time: str | None = option(None, COLUMN, "The column of times.")
    time_format: str | None = option(
        None, text("FORMAT"), "How they are written, if that is unclear."
    )
    event: tuple[str, ...] = option((), assignments("NAME=DATA"), "A log of events. Repeatable.")
    within: str | None = option(None, DURATION, "A later event does not count. Default: any does.")
    carry: tuple[str, ...] = option(
        (), assignments("NAME=COLUMN"), "Also take this cell of the event, as NAME_COLUMN."
    )
    event_on: tuple[str, ...] = option((), COLUMNS, "In place of --on, for events that have these.")
    event_time: str | None = option(None, COLUMN, "In place of --time, for events that have it.")

    def check(self) -> None:
        for name in ("on", "time", "event"):
            if not getattr(self, name):
                raise UsageError(f"join needs --{name}. See `ctrlr join --help`.")
        if len(self.event_on) not in (0, len(self.on)):
            raise UsageError("--event-on needs as many columns as --on.")
        for name in dict(assigned(self.carry)).keys() - dict(assigned(self.event)).keys():
            raise UsageError(f"--carry: no --event is named {quoted(name)}.")


class SplitOptions(Options, group="Splitting"):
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


class GuessOptions(Options, group="Encoding a raw log"):
    categorical: tuple[str, ...] = option(
        (), COLUMNS, "Columns to keep as categories, whatever would be guessed."
    )


class InitOptions(GuessOptions):
    """What was given for each step. It is written into the config, and the rest is guessed."""

    split: SplitOptions = SplitOptions()
    data: DataOptions = DataOptions()
    train: TrainOptions = TrainOptions()
    run: RunOptions = RunOptions()
    eval: EvalOptions = EvalOptions()


class SynthOptions(Options, group="Synthetic data"):
    rows: int = option(100_000, integer(1, 10**12), "How many rows to write.")
    format: str | None = option(
        None,
        choice("libsvm", "ffm", "csv", "criteo", "events"),
        "csv has a header and time stamps; criteo is tab-separated with neither; events is a "
        "folder of impressions, clicks, sales and ads. "
        "Default: by the extension (.ffm, .csv, .tsv), else libsvm.",
    )
    hash_bits: int = option(
        22, integer(8, 30, "B"), "In libsvm and ffm rows, indices stay below 2^B."
    )
    seed: int = option(DEFAULT_SEED, SEED, "Changes the rows, but not what makes them click.")
    truth_seed: int = option(DEFAULT_SEED, SEED, "Changes the planted effects.")
