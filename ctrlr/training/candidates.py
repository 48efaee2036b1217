"""The candidates that `tune`'s lists of values stand for."""

import itertools
import logging
import math

from ctrlr import limits
from ctrlr.config.options import as_flags
from ctrlr.config.train import TrainOptions
from ctrlr.errors import UsageError
from ctrlr.models.base import model_of
from ctrlr.models.options import applies, is_open, preferred_optimizer, resolve, with_implied
from ctrlr.optim.search import Candidate, Grid
from ctrlr.registry import LOSSES, MODELS

log = logging.getLogger(__name__)


def options_for(candidate: Candidate) -> TrainOptions:
    return resolve(TrainOptions.parse(candidate))


def candidates_of(lists: Grid) -> list[Candidate]:
    """Every combination of the values that makes sense, or else a grid that suits the model.

    Each takes only the options that apply to it: `--model linear,fm --factors 4,8` is three.
    """
    sound: dict[TrainOptions, Candidate] = {}
    untuned = []
    if all(len(values) == 1 for values in lists.values()):
        options = options_for(given := {name: values[0] for name, values in lists.items()})
        grid = model_of(options).grid(options)
        lists = lists | {name: values for name, values in grid.items() if is_open(name, options)}
        # What `train` would do is then no point of the grid, and may beat them all.
        untuned = [given] if preferred_optimizer(options) else []
    if math.prod(map(len, lists.values())) > limits.CANDIDATES:
        raise UsageError(f"That is more than {limits.CANDIDATES:,} candidates. Give fewer values.")
    _require_comparable(lists)
    combinations = [
        dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())
    ]
    refused = {}
    for candidate in map(_applicable, combinations):
        try:
            sound.setdefault(options_for(candidate), candidate)
        except UsageError as error:
            refused[str(error)] = candidate
    # A value that fits no candidate is a mistake, and gets the error that `train` would give.
    used = {item for candidate in sound.values() for item in candidate.items()}
    for combination in combinations:
        if not used.issuperset(combination.items()):
            options_for(combination)
    for cause, candidate in refused.items():
        log.info("Leaving out candidates such as %s: %s", as_flags(candidate), cause)
    return [*(each for each in untuned if each not in sound.values()), *sound.values()]


def _applicable(values: Candidate) -> Candidate:
    options = with_implied(TrainOptions.parse(values))
    return {name: value for name, value in values.items() if applies(name, options)}


def _require_comparable(lists: Grid) -> None:
    if len({LOSSES[name].labels for name in lists.get("loss", ())}) > 1:
        raise UsageError("Those losses read labels differently. Tune each in a run of its own.")
    models = lists.get("model", ())
    for name in models if len(models) > 1 and "loss" not in lists else ():
        if loss := MODELS[name].implied.get("loss"):
            raise UsageError(
                f"--model {name} has {loss} loss. Give --loss {loss} for the others too."
            )
