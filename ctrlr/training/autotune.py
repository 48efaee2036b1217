"""Choosing the options that the user left open: a first guess, then a search on the first rows."""

import functools
import logging
import math
from collections.abc import Callable, Set
from dataclasses import replace

import numpy as np

from ctrlr.config.options import as_flags
from ctrlr.config.train import TrainOptions
from ctrlr.data.windows import Window
from ctrlr.features.dataset import Dataset
from ctrlr.losses.base import loss_of
from ctrlr.models.base import EmbeddingSpec, model_of
from ctrlr.models.options import is_open, preferred_optimizer
from ctrlr.models.trained import TrainedModel
from ctrlr.optim.base import is_scale_free, optimizer_of
from ctrlr.optim.search import Candidate, Search, rounded, scaled
from ctrlr.training.sample import Sample
from ctrlr.training.solving import pick_for_solver
from ctrlr.training.vector_search import search_vectors

log = logging.getLogger(__name__)

_SMALL_GAIN = 5e-4  # of the loss
_FEWEST_ROWS = 20  # below this a search tells nothing
_SEARCHED_STEPS = 64
_FULL_BATCH_EPOCHS = 100


def new_model(options: TrainOptions, data: Dataset, sample: Sample) -> TrainedModel:
    """An untrained model, with what the user left open picked from the first rows."""
    spec, fields = model_of(options), sample.window.rows.fields
    field_count = (data.field_count or int(fields.max()) + 1) if len(fields) else 0
    picked = spec.pick_shape(options, field_count, sample.name)
    picked |= preferred_optimizer(options)
    shaped = options.replace(**picked)
    if not optimizer_of(options).online:
        picked |= pick_for_solver(shaped, sample.window, sample.features, sample.name)
    elif spec.in_batches(options):
        picked |= _pick_for_batches(shaped, sample)
    else:
        picked |= _pick_rates(shaped, sample, picked.keys() & {"factors"})
    model = sample.new_model(options.replace(**picked))
    model.history.picked, model.negatives_kept = list(picked), data.negatives_kept
    return model


def lasting_picks(model: TrainedModel) -> Candidate:
    """Those that give the same model again. A self-tuning optimizer's own move as it learns."""
    moving = set(model.optimizer.options if model.optimizer.self_tuning else ())
    if model.history.epochs and model.history.best.get("converged"):
        moving.discard("prior_variance")
    return {x: getattr(model.options, x) for x in model.history.picked if x not in moving}


def log_picked(model: TrainedModel, first: Window) -> None:
    picked = {}
    for name, value in lasting_picks(model).items():
        if first.is_short and name in ("l1_sum", "l2_sum"):  # λ is known for good
            name, value = name.removesuffix("_sum"), float(f"{value / len(first):.12g}")
        picked[name] = value
    if picked:
        log.info("Picked %s", as_flags(picked))


def _pick_for_batches(options: TrainOptions, sample: Sample) -> Candidate:
    """A search needs steps, so a smaller batch may stand in: a rate that suits it is safe."""
    size = max(2, len(sample.window) // _SEARCHED_STEPS)
    if isinstance(options.batch_size, int):
        size = min(size, options.batch_size)
    picked = _pick_rates(options.replace(batch_size=size), replace(sample, validation=None))
    if options.batch_size == "all" and options.epochs is None:
        picked["epochs"] = _FULL_BATCH_EPOCHS
    return picked


def _pick_rates(options: TrainOptions, sample: Sample, shape: Set[str] = frozenset()) -> Candidate:
    """`shape` names options that have a default, but may be searched too."""
    window, spec, optimizer = sample.window, model_of(options), optimizer_of(options)
    picked, labels = _first_guess(options, window), window.rows.labels
    one_class = loss_of(options).binary and labels.min() == labels.max()
    if len(window) < _FEWEST_ROWS or one_class:
        return optimizer.stable(options, picked, len(window))

    def search_by(loss: Callable[[TrainOptions], float]) -> Search:
        return Search.by_loss(
            lambda each: loss(options.replace(**optimizer.stable(options, each, len(window)))),
            sample.threads,
        )

    def linear_loss(whole: TrainOptions) -> float:
        shared = "loss", "optimizer", *optimizer.options - {"batch_size"}, "positive_weight"
        values = {name: getattr(whole, name) for name in (*shared, "shuffle", "seed")}
        return sample.progressive_loss(TrainOptions(**values))

    # On clicks, the best rate for the linear part is far quicker to find without vectors.
    by_proxy = spec.has_embeddings and is_scale_free(options)
    search = search_by(linear_loss if by_proxy else sample.progressive_loss)
    penalties = picked.keys() & {"l1_sum", "l2_sum"}
    if penalties and _has_tiny_feature(window):
        # The usual penalty would hold down the large weights that tiny values need.
        picked = search.first_good(scaled(picked, penalties, (1e-4**n for n in range(6))))
    if optimizer.self_tuning:
        # It needs only a fair start, and a few clicks would mislead it.
        clicks = int(np.count_nonzero(labels))
        gain = max(_SMALL_GAIN, 0.5 / min(clicks, len(labels) - clicks))
        picked = search.climb_option(picked, "prior_variance", 3, 12, gain, gain)
    else:
        for name in ("prior_variance", "lr", *(() if by_proxy else ("factor_lr", "layer_lr"))):
            picked = search.climb_option(picked, name, 2, 12)
    in_full = not (spec.has_layers or optimizer.single_pass) and sample.is_small
    if by_proxy and spec.has_layers and "factor_lr" in picked:
        assert isinstance(spec, EmbeddingSpec)
        # Vectors pay off late, so they get the highest rate that does no clear harm early.
        picked = picked | {"factor_lr": min(4 * picked["lr"], spec.highest_factor_lr(options))}
        lower = scaled(picked, {"factor_lr"}, (1, 1 / 2, 1 / 4, 1 / 8))
        picked = search_by(sample.progressive_loss).first_good(lower)
    elif by_proxy and not spec.has_layers:
        in_one_pass = functools.partial(sample.progressive_loss, windows=len(sample.windows))
        picked |= {name: getattr(options, name) for name in shape}
        if "factor_lr" in picked and options.factor_init is None:
            picked["factor_init"] = None
        search = search_by(sample.validated_loss if in_full else in_one_pass)
        judges = sample.held_out_rows if in_full else min(len(window), sample.rows // 2)
        picked = search_vectors(search, picked, judges, not sample.windows[-1].is_short)
    if in_full and not optimizer.self_tuning:
        search = search_by(sample.validated_loss)
        picked = search.climb_option(picked, "lr", 2, 2)
        # Few rows favour a weak penalty by chance, so it must win by about a standard error.
        noise = 0.5 / math.sqrt(sample.held_out_rows)
        for penalty in ("l2_sum",) if by_proxy else ("factor_l2_sum", "l2_sum"):
            picked = search.climb_option(picked, penalty, 4, 2, noise)
    return optimizer.stable(options, picked, len(window))


def _has_tiny_feature(window: Window) -> bool:
    """Whether some feature's values all stay below 0.1."""
    rows, sizes = window.rows, np.abs(window.rows.values)
    if sizes.min(initial=1) >= 0.1:
        return False
    valued = np.repeat(np.diff(rows.value_offsets) > 0, np.diff(rows.offsets))
    large = np.zeros(window.slot_count, bool)
    large[rows.slots[~valued]] = large[rows.slots[valued][sizes >= 0.1]] = True
    return not large[rows.slots].all()


def _first_guess(options: TrainOptions, window: Window) -> Candidate:
    spec, optimizer, guess = model_of(options), optimizer_of(options), {}
    if is_open("lr", options):
        lr = guess["lr"] = optimizer.initial_lr(options, window.rows)
        # An adaptive rate for real labels is of their size. A pair's term is a product, so each
        # factor needs only the root of that.
        sized = optimizer.adaptive and not is_scale_free(options)
        if is_open("factor_lr", options):
            guess["factor_lr"] = rounded(math.sqrt(lr / 10)) if sized else lr
        if is_open("layer_lr", options):
            guess["layer_lr"] = 0.1 if sized else rounded(lr / 10)
    own = optimizer.first_guess(window.rows)
    guess |= {name: each for name, each in own.items() if is_open(name, options)}
    if is_open("l2_sum", options):
        guess["l2_sum"] = 2.0
    no_penalty = options.l2 is None and options.l2_sum is None and options.factor_l2_sum is None
    if isinstance(spec, EmbeddingSpec) and no_penalty:
        guess["factor_l2_sum"] = spec.initial_factor_l2(window.is_short)
    return guess
