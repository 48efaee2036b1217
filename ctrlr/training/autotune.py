"""Choosing the options that the user left open: a first guess, then races on the first window."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ctrlr.config.train import BINARY_LOSSES, NETWORKS, VECTOR_MODELS, TrainOptions
from ctrlr.data.feature_map import FeatureMap
from ctrlr.data.windows import Window
from ctrlr.errors import DataError
from ctrlr.inference.predictor import HOW_TO_ADD_FIELDS
from ctrlr.training.search import Candidate, Race, rounded

_FEWEST_ROWS = 20  # below this a race tells nothing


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


def pick_rates(
    options: TrainOptions,
    window: Window,
    features: FeatureMap,
    name: str,
    threads: int,
    held_out: Sequence[Window] = (),
) -> Candidate:
    """Values for the open options, given those of the shape.

    `held_out` rows are of use if the window is all the data: a race can then be the run itself.
    """
    picked = _first_guess(options, window)
    labels = window.rows.labels
    one_class = options.loss in BINARY_LOSSES and labels.min() == labels.max()
    if len(window) < _FEWEST_ROWS or one_class:
        return _stable(options, picked, len(window))

    def in_full(candidate: Candidate) -> TrainOptions:
        values: dict[str, Any] = _stable(options, candidate, len(window))
        return dataclasses.replace(options, **values)

    def linear_part(candidate: Candidate) -> TrainOptions:
        whole = in_full(candidate)
        shared = "loss", "lr", "l2", "l2_sum", "l2_mode", "positive_weight", "shuffle", "seed"
        return TrainOptions(**{option: getattr(whole, option) for option in shared})

    # On clicks, AdaGrad's best rate for the linear part is far quicker to find without vectors.
    by_proxy = options.model in VECTOR_MODELS and _is_scale_free(options)
    race = Race(linear_part if by_proxy else in_full, window, features, name, threads)
    penalties = picked.keys() & {"l1_sum", "l2_sum"}
    if penalties and _has_tiny_feature(window):
        # The usual penalty would hold down the large weights that tiny values need.
        picked = race.first_good(picked, penalties, (1e-4**rung for rung in range(6)))
    for option in ("prior_variance", "lr", *(() if by_proxy else ("factor_lr", "layer_lr"))):
        if option in picked:
            picked = race.climb(picked, option, 2)
    if by_proxy and "factor_lr" in picked:
        # Vectors pay off late, so they get the highest rate that does no clear harm early.
        summed = options.model in NETWORKS and not options.fields  # all their steps add up
        picked["factor_lr"] = min(4 * picked["lr"], 0.1 if summed else 0.2)
        whole = Race(in_full, window, features, name, threads)
        picked = whole.first_good(picked, {"factor_lr"}, (1, 1 / 2, 1 / 4, 1 / 8))
    if held_out and options.model not in NETWORKS and options.optimizer != "bayes":
        race = Race(in_full, window, features, name, threads, held_out)
        if "lr" in picked:
            picked = race.climb(picked, "lr", 2, rungs=2)
        # Few rows favour a weak penalty by chance, so it must win by about a standard error.
        noise = 0.5 / math.sqrt(sum(map(len, held_out)))
        for penalty in ("factor_l2_sum", "l2_sum"):
            if penalty in picked:
                picked = race.climb(picked, penalty, 4, rungs=2, gain_to_lower=noise)
    return _stable(options, picked, len(window))


def _has_tiny_feature(window: Window) -> bool:
    """Whether some feature's values all stay below 0.1."""
    rows, sizes = window.rows, np.abs(window.rows.values)
    if sizes.min(initial=1) >= 0.1:
        return False
    valued = np.repeat(np.diff(rows.value_offsets) > 0, np.diff(rows.offsets))
    large = np.zeros(window.slot_count, bool)
    large[rows.slots[~valued]] = large[rows.slots[valued][sizes >= 0.1]] = True
    return not large[rows.slots].all()


def _is_scale_free(options: TrainOptions) -> bool:
    """Whether good rates are much the same on any data."""
    return options.optimizer != "sgd" and options.loss != "squared"


def _first_guess(options: TrainOptions, window: Window) -> Candidate:
    if options.optimizer == "bayes":
        return {"prior_variance": 0.04} if options.prior_variance is None else {}
    guess = {}
    vectors, layers = options.model in VECTOR_MODELS, options.model in NETWORKS
    if options.lr is None:
        guess["lr"] = _first_rate(options, window)
        free = options.optimizer == "sgd" or _is_scale_free(options)
        if vectors and options.factor_lr is None:
            # A pair's term is a product, so each factor needs only the root of a label's size.
            guess["factor_lr"] = guess["lr"] if free else rounded(math.sqrt(guess["lr"] / 10))
        if layers and options.layer_lr is None:
            guess["layer_lr"] = rounded(guess["lr"] / 10) if free else 0.1
    if options.optimizer == "ftrl" and options.l1 is None and options.l1_sum is None:
        guess["l1_sum"] = 2.0
    if options.l2 is None and options.l2_sum is None:
        guess["l2_sum"] = 2.0
        if vectors and options.factor_l2_sum is None:
            # On few rows, most of what pairs can learn is noise.
            pairs = 100.0 if window.is_short else 20.0
            guess["factor_l2_sum"] = 10.0 if options.model == "dnn" else pairs
    return guess


def _first_rate(options: TrainOptions, window: Window) -> float:
    rows = window.rows
    if options.optimizer == "sgd":
        # A step moves a row's own margin by the rate times its squared length and its weight.
        ones = len(rows.slots) - len(rows.values)
        length = 1 + (ones + np.square(rows.values, dtype=np.float64).sum()) / len(window)
        return rounded(0.2 / (length * max(float(rows.weights.mean(dtype=np.float64)), 1e-9)))
    if options.loss == "squared":
        return rounded(0.1 * (math.sqrt(np.square(rows.labels).mean()) or 1.0))
    return 0.1


def _stable(options: TrainOptions, candidate: Candidate, rows: int) -> Candidate:
    """Nothing picked may take SGD's rate times λ near 1."""
    if options.optimizer != "sgd":
        return candidate
    stable, rates = dict(candidate), ("lr", "factor_lr")
    l2 = max(options.l2 or 0, (options.l2_sum or 0) / rows, (options.factor_l2_sum or 0) / rows)
    for rate in stable.keys() & rates if l2 else ():
        stable[rate] = min(stable[rate], rounded(0.1 / l2))
    highest = max(stable.get(rate, getattr(options, rate) or 0) for rate in rates)
    for penalty in stable.keys() & {"l2_sum", "factor_l2_sum"}:
        stable[penalty] = min(stable[penalty], rounded(0.1 * rows / highest))
    return stable
