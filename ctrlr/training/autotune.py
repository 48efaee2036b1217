"""Choosing the options that the user left open: a first guess, then a search on the first rows."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ctrlr.config.common import Resources
from ctrlr.config.options import as_flags
from ctrlr.config.train import TrainOptions
from ctrlr.data.feature_map import FeatureMap
from ctrlr.data.spool import Spool
from ctrlr.data.windows import WINDOW_ROWS, Window
from ctrlr.features.dataset import Dataset
from ctrlr.losses.base import loss_of
from ctrlr.models.base import EmbeddingSpec, model_of, new_parameters
from ctrlr.models.options import is_open
from ctrlr.models.trained import TrainedModel
from ctrlr.optim.base import is_scale_free, optimizer_of
from ctrlr.optim.search import CLEAR_GAIN, Candidate, Ladder, Search, rounded, scaled
from ctrlr.training.callbacks import NO_CALLBACKS
from ctrlr.training.learner import Learner, take_in
from ctrlr.training.online import OnlineEpochs, WindowStream
from ctrlr.training.trainer import Trainer
from ctrlr.training.validation import Validation, watched

log = logging.getLogger(__name__)

_FEWEST_ROWS = 20  # below this a search tells nothing
_MOST_EPOCHS = 12
_SEARCHED_STEPS = 64
_FULL_BATCH_EPOCHS = 100


@dataclass(frozen=True)
class Sample:
    """The first window of the data, and perhaps held-out rows to judge by."""

    window: Window
    features: FeatureMap
    name: str
    threads: int
    validation: Validation | None = None

    def new_model(self, options: TrainOptions) -> TrainedModel:
        return TrainedModel(new_parameters(options), self.features)

    def progressive_loss(self, options: TrainOptions) -> float:
        """On the window's second half, each row scored before it is learned."""
        model = self.new_model(options.replace(loss=loss_of(options).surrogate or options.loss))
        take_in(model, self.window, self.name)
        learner = Learner(model)
        rows, order = learner.begin(self.window, 0)
        learner.learn(rows, order[: len(order) // 2])
        return learner.learn(rows, order[len(order) // 2 :])

    def validated_loss(self, options: TrainOptions) -> float:
        """That of the best epoch."""
        model = self.new_model(options.replace(epochs=min(options.epochs or 99, _MOST_EPOCHS)))
        spool = Spool(Resources(memory=1 << 62))
        spool.append(self.window)
        epochs = OnlineEpochs(Learner(model), WindowStream.of(self.name, spool), True, NO_CALLBACKS)
        Trainer(model, epochs, self.validation).fit()
        losses = [watched(options, epoch) or 0.0 for epoch in model.history.epochs]
        return min(losses) if all(map(math.isfinite, losses)) else math.inf


def new_model(options: TrainOptions, data: Dataset, sample: Sample) -> TrainedModel:
    """An untrained model, with what the user left open picked from the first rows."""
    spec, fields = model_of(options), sample.window.rows.fields
    field_count = (data.field_count or int(fields.max()) + 1) if len(fields) else 0
    picked = spec.pick_shape(options, field_count, sample.name)
    shaped = options.replace(**picked)
    if not optimizer_of(options).online:
        from ctrlr.training.solving import pick_for_solver  # scipy is slow to import

        picked |= pick_for_solver(shaped, sample.window, sample.features, sample.name)
    elif spec.in_batches(options):
        picked |= _pick_for_batches(shaped, sample)
    else:
        picked |= _pick_rates(shaped, sample, _can_run_in_full(shaped, sample))
    model = sample.new_model(options.replace(**picked))
    model.history.picked, model.negatives_kept = list(picked), data.negatives_kept
    return model


def log_picked(model: TrainedModel, first: Window) -> None:
    picked = {}
    for name in model.history.picked:
        value = getattr(model.options, name)
        if first.is_short and name in ("l1_sum", "l2_sum"):  # λ is known for good
            name, value = name.removesuffix("_sum"), float(f"{value / len(first):.12g}")
        picked[name] = value
    if picked:
        log.info("Picked %s", as_flags(picked))


def _can_run_in_full(options: TrainOptions, sample: Sample) -> bool:
    """If the window is all the data, a trial can be the run itself."""
    if model_of(options).has_layers or optimizer_of(options).single_pass:
        return False
    if sample.validation is None or not sample.window.is_short:
        return False
    return sample.validation.read(sample.features).row_count <= WINDOW_ROWS


def _pick_for_batches(options: TrainOptions, sample: Sample) -> Candidate:
    """A search needs steps, so a smaller batch may stand in: a rate that suits it is safe."""
    size = max(2, len(sample.window) // _SEARCHED_STEPS)
    if isinstance(options.batch_size, int):
        size = min(size, options.batch_size)
    picked = _pick_rates(options.replace(batch_size=size), sample, in_full=False)
    if options.batch_size == "all" and options.epochs is None:
        picked["epochs"] = _FULL_BATCH_EPOCHS
    return picked


def _pick_rates(options: TrainOptions, sample: Sample, in_full: bool) -> Candidate:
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
        shared = "loss", "lr", "l2", "l2_sum", "l2_mode", "positive_weight", "shuffle", "seed"
        return sample.progressive_loss(TrainOptions(**{n: getattr(whole, n) for n in shared}))

    # On clicks, AdaGrad's best rate for the linear part is far quicker to find without vectors.
    by_proxy = spec.has_embeddings and is_scale_free(options)
    search = search_by(linear_loss if by_proxy else sample.progressive_loss)
    penalties = picked.keys() & {"l1_sum", "l2_sum"}
    if penalties and _has_tiny_feature(window):
        # The usual penalty would hold down the large weights that tiny values need.
        picked = search.first_good(scaled(picked, penalties, (1e-4**n for n in range(6))))
    for name in ("prior_variance", "lr", *(() if by_proxy else ("factor_lr", "layer_lr"))):
        picked = _climb(search, picked, name, 2, 12)
    if by_proxy and "factor_lr" in picked:
        assert isinstance(spec, EmbeddingSpec)
        # Vectors pay off late, so they get the highest rate that does no clear harm early.
        picked = picked | {"factor_lr": min(4 * picked["lr"], spec.highest_factor_lr(options))}
        lower = scaled(picked, {"factor_lr"}, (1, 1 / 2, 1 / 4, 1 / 8))
        picked = search_by(sample.progressive_loss).first_good(lower)
    if in_full and sample.validation is not None:
        search = search_by(sample.validated_loss)
        picked = _climb(search, picked, "lr", 2, 2)
        # Few rows favour a weak penalty by chance, so it must win by about a standard error.
        noise = 0.5 / math.sqrt(sample.validation.read(sample.features).row_count)
        for penalty in ("factor_l2_sum", "l2_sum"):
            picked = _climb(search, picked, penalty, 4, 2, noise)
    return optimizer.stable(options, picked, len(window))


def _climb(
    search: Search, start: Candidate, name: str, factor: int, rungs: int, gain: float = CLEAR_GAIN
) -> Candidate:
    """Divide an open option by `factor`, at that `gain`, or else multiply it."""
    if name not in start:
        return start
    down, up = (
        scaled(start, {name}, (factor ** (way * rung) for rung in range(1, rungs + 1)))
        for way in (-1, 1)
    )
    return search.climb(start, Ladder(down, gain), Ladder(up))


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
    guess |= {name: each for name, each in optimizer.defaults.items() if is_open(name, options)}
    if is_open("l2_sum", options):
        guess["l2_sum"] = 2.0
        if isinstance(spec, EmbeddingSpec) and options.factor_l2_sum is None:
            guess["factor_l2_sum"] = spec.initial_factor_l2(window.is_short)
    return guess
