"""Options of `init`."""

from dataclasses import dataclass

from ctrlr.config.common import COLUMNS
from ctrlr.config.encode import DataOptions
from ctrlr.config.eval import EvalOptions
from ctrlr.config.options import Options, option
from ctrlr.config.split import SplitOptions
from ctrlr.config.train import RunOptions, TrainOptions


@dataclass(frozen=True)
class GuessOptions(Options):
    GROUP = "Encoding a raw log"

    categorical: tuple[str, ...] = option(
        (), COLUMNS, "Columns to keep as categories, whatever would be guessed."
    )


@dataclass(frozen=True)
class InitOptions(GuessOptions):
    """What was given for each step. It is written into the config, and the rest is guessed."""

    split: SplitOptions = SplitOptions()
    data: DataOptions = DataOptions()
    train: TrainOptions = TrainOptions()
    run: RunOptions = RunOptions()
    eval: EvalOptions = EvalOptions()
