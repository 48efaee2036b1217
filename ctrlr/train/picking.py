"""Choosing the options that the user left open, by racing candidates on the first window.

A candidate learns the window from scratch, and is judged by its loss on the second half of the
rows, each scored before it is learned. Each open option in turn climbs a ladder of values from a
first guess until the loss stops falling.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ctrlr.config.train import BINARY_LOSSES, NETWORKS, VECTOR_MODELS, TrainOptions
from ctrlr.dataset.feature_map import FeatureMap
from ctrlr.dataset.windows import Window
from ctrlr.errors import DataError, ModelError, UsageError
from ctrlr.models.layout import Layout
from ctrlr.models.parameters import Parameters
from ctrlr.runtime.threads import ordered_map
from ctrlr.store.model import Model
from ctrlr.train.learner import Learner, take_in
from ctrlr.train.scoring import HOW_TO_ADD_FIELDS

_FEWEST_ROWS = 20  # below this a race tells nothing
_MOST_RUNGS = 12
_CLEAR_GAIN = 1e-4  # of the loss; a smaller one does not move a pick


@dataclasses.dataclass(frozen=True)
class _Ladder:
    start: float
    factor: float = 1.0  # between rungs; 1 for a value that is not raced
    rungs: tuple[int, int] = (-_MOST_RUNGS, _MOST_RUNGS)


def shape_options(
    options: TrainOptions, window: Window, field_count: int | None, name: str
) -> dict[str, int]:
    """The open options that fix the model's shape."""
    if options.model not in VECTOR_MODELS:
        return {}
    picked = {}
    fields = window.rows.fields
    if options.wants_fields and options.fields is None:
        if len(fields):
            picked["fields"] = field_count or int(fields.max()) + 1
        elif options.model == "ffm":
            raise DataError(f"--model ffm needs fields, and it has none. {HOW_TO_ADD_FIELDS}", name)
    if options.factors is None:
        summed = options.model in NETWORKS and not len(fields)
        picked["factors"] = 32 if summed else 4 if options.model == "ffm" else 8
    return picked


def _ladders(options: TrainOptions, window: Window) -> dict[str, _Ladder]:
    """The open options, in the order in which they are raced."""
    if options.optimizer == "bayes":
        return {"prior_variance": _Ladder(0.04, 2.0)} if options.prior_variance is None else {}
    ladders = {}
    if options.lr is None:
        ladders["lr"] = _Ladder(_first_rate(options, window), 2.0)
    if options.optimizer == "ftrl" and options.l1 is None and options.l1_sum is None:
        ladders["l1_sum"] = _Ladder(2.0)
    if options.l2 is None and options.l2_sum is None:
        # The usual penalty would hold down the large weights that tiny values need.
        tiny = len(window.rows.values) > 0 and float(np.abs(window.rows.values).min()) < 0.1
        ladders["l2_sum"] = _Ladder(2.0, 1e3, (-6, 0)) if tiny else _Ladder(2.0)
    if options.model in VECTOR_MODELS:
        if options.lr is None and options.factor_lr is None:
            ladders["factor_lr"] = _Ladder(ladders["lr"].start / 2, 2.0, (-_MOST_RUNGS, 2))
        if options.l2 is None and options.l2_sum is None and options.factor_l2_sum is None:
            ladders["factor_l2_sum"] = _Ladder(2.0)
    return ladders


def _first_rate(options: TrainOptions, window: Window) -> float:
    rows = window.rows
    if options.optimizer == "sgd":
        # A step moves a row's own margin by the rate times this.
        squares = (
            np.square(rows.values, dtype=np.float64).sum() + len(rows.slots) - len(rows.values)
        )
        weight = max(float(rows.weights.mean(dtype=np.float64)), 1e-9)
        return _rounded(0.2 / ((1 + squares / len(window)) * weight))
    if options.loss == "squared":
        return 0.1 * _rounded(math.sqrt(np.square(rows.labels).mean()) or 1.0)
    return 0.1


def _rounded(number: float) -> float:
    """To three digits, so that the flag as printed is the very value used."""
    return min(max(float(f"{number:.3g}"), 1e-38), 1e30)


def pick_rates(
    options: TrainOptions, window: Window, features: FeatureMap, name: str, threads: int
) -> dict[str, float]:
    """Values for the open options, given those of the shape."""
    ladders = _ladders(options, window)
    picked = {option: _rounded(ladder.start) for option, ladder in ladders.items()}
    labels = window.rows.labels
    one_class = options.loss in BINARY_LOSSES and labels.min() == labels.max()
    if len(window) < _FEWEST_ROWS or one_class:
        return _stable(options, picked, len(window))
    losses: dict[tuple[float, ...], float] = {}

    def race(*candidates: dict[str, float]) -> list[float]:
        new = [each for each in candidates if tuple(each.values()) not in losses]
        trials = ordered_map(
            lambda each: _trial(options, each, window, features, name), new, min(threads, len(new))
        )
        losses.update(zip((tuple(each.values()) for each in new), trials, strict=True))
        return [losses[tuple(each.values())] for each in candidates]

    for option, ladder in ladders.items():
        if ladder.factor == 1:
            continue

        def at(rung: int, option: str = option, ladder: _Ladder = ladder) -> dict[str, float]:
            return {**picked, option: _rounded(ladder.start * ladder.factor**rung)}

        if ladder.factor > 10:  # rungs so far apart that the loss may be level between them
            rungs = range(ladder.rungs[1], ladder.rungs[0] - 1, -1)
            results = race(*map(at, rungs))
            best = next(
                r for r, loss in zip(rungs, results, strict=True) if loss <= min(results) * 1.005
            )
        else:
            best = 0
            for direction in (-1, 1):
                while ladder.rungs[0] <= best + direction <= ladder.rungs[1]:
                    here, there = race(at(best), at(best + direction))
                    if not (
                        there < here * (1 - _CLEAR_GAIN) or (here == math.inf and direction < 0)
                    ):
                        break
                    best += direction
                if best:
                    break
        picked = at(best)
    return _stable(options, picked, len(window))


def _stable(options: TrainOptions, picked: dict[str, float], rows: int) -> dict[str, float]:
    """Nothing picked may take SGD's rate times λ near 1."""
    if options.optimizer != "sgd":
        return picked
    picked = dict(picked)
    for rate in {"lr", "factor_lr"} & set(picked) if options.l2 else ():
        picked[rate] = min(picked[rate], _rounded(0.1 / (options.l2 or 1)))
    highest = max(
        picked.get("lr", options.lr or 0), picked.get("factor_lr", options.factor_lr or 0)
    )
    for penalty in {"l2_sum", "factor_l2_sum"} & set(picked):
        picked[penalty] = min(picked[penalty], _rounded(0.1 * rows / highest))
    return picked


def _trial(
    options: TrainOptions,
    candidate: Mapping[str, Any],
    window: Window,
    features: FeatureMap,
    name: str,
) -> float:
    values: dict[str, Any] = _stable(options, dict(candidate), len(window))
    options = dataclasses.replace(options, **values)
    # A perceptron's own loss is least when it learns nothing, so it races as an SVM.
    if options.loss == "perceptron":
        options = dataclasses.replace(options, loss="hinge")
    model = Model(Parameters(options, Layout.of(options)), features)
    take_in(model, window, name)
    learner = Learner(model)
    try:
        rows, order = learner.begin(window, 0)
        half = len(order) // 2
        learner.learn(rows, order[:half])
        return learner.learn(rows, order[half:])
    except (ModelError, UsageError):  # it diverged, or would
        return math.inf
