"""Choosing the options that the user left open: a first guess, then a search on the first rows."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from ctrlr.config.options import as_flags
from ctrlr.config.train import TrainOptions
from ctrlr.data.feature_map import BIAS
from ctrlr.data.windows import WINDOW_ROWS, Rows, Spool, Window, merge_repeated_rows
from ctrlr.losses.base import as_learned, loss_of
from ctrlr.metrics.results import Metrics
from ctrlr.models.base import EmbeddingSpec, model_of, new_parameters
from ctrlr.models.trained import TrainedModel
from ctrlr.optim.base import Candidate, is_scale_free, optimizer_of, rounded
from ctrlr.optim.lbfgs import minimise
from ctrlr.optim.objective import Goal, SpooledObjective
from ctrlr.optim.state import LAST_STEP, SCALE, WEIGHT
from ctrlr.rules import is_open, leaves_optimizer_open
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.progress import Observer
from ctrlr.runtime.randomness import permutation
from ctrlr.search.evaluate import CLEAR_GAIN, Ladder, Search, rounds, scaled
from ctrlr.training.learner import Learner, grow
from ctrlr.training.pipeline import IN_MEMORY, TrainingData, watched

log = logging.getLogger(__name__)


_SMALL_GAIN = 5e-4  # of the loss
_FEWEST_ROWS = 20  # below this a search tells nothing
_SEARCHED_STEPS = 64
_FULL_BATCH_EPOCHS = 100
_MOST_EPOCHS = 12  # of a trial
_LOOKAHEAD_ENTRIES, _LOOKAHEAD_WINDOWS = 1 << 21, 4
_FEWEST_TO_HOLD_OUT = 40  # rows


# Vectors start near 0, and under a low rate or a high penalty they stay there. All such settings
# give the same loss, so a climb could not leave them: it starts from the best of these.
_STARTS = (
    {"factor_lr": 0.05, "factor_l2_sum": 100.0, "factor_init": 0.03},
    {"factor_lr": 0.1, "factor_l2_sum": 16.0, "factor_init": 0.03},
    {"factor_lr": 0.2, "factor_l2_sum": 4.0, "factor_init": 0.1},
    {"factor_lr": 0.4, "factor_l2_sum": 1.0, "factor_init": 0.1},
)
_CLIMBS = {"factor_init": 3.0, "factor_lr": 2.0, "factor_l2_sum": 2.5}
_GAIN_FOR_SIZE = 1e-3  # of the loss, since longer vectors cost time and memory
_EARLY_HARM = 2e-3

_FOLDS = 5
_MOST_PASSES = 1000
_ENOUGH_CLICKS = 1500  # held out, after which further folds tell little


def new_model(options: TrainOptions, data: TrainingData, peek: bool = True) -> TrainedModel:
    """An untrained model, with what the user left open picked from the first rows.

    Picks may `peek` at the held-out rows.
    """
    spec, [first] = model_of(options), data.head(1)
    count = 1
    if spec.has_embeddings and not spec.has_layers:  # what their vectors learn shows only later
        more = _LOOKAHEAD_ENTRIES // max(len(first.rows.slots), 1)
        count = min(1 + max(more, 1), _LOOKAHEAD_WINDOWS)
    sample, fields = _Sample(data.head(count), data, peek), first.rows.fields
    field_count = (data.dataset.field_count or int(fields.max()) + 1) if len(fields) else 0
    picked = spec.pick_shape(options, field_count, data.name)
    picked |= {"optimizer": options.optimizer} if leaves_optimizer_open(options) else {}
    shaped = options.replace(**picked)
    if not optimizer_of(options).online:
        picked |= _pick_for_solver(shaped, sample)
    elif spec.in_batches(options):
        picked |= _pick_for_batches(shaped, sample)
    else:
        picked |= _pick_rates(shaped, sample, picked.keys() & {"factors"})
    model = sample.new_model(options.replace(**picked))
    model.history.picked, model.negatives_kept = list(picked), data.dataset.negatives_kept
    return model


@dataclass(frozen=True)
class _Sample:
    """The first windows, on which candidates are tried."""

    windows: Sequence[Window]
    data: TrainingData
    peek: bool

    @property
    def held_out_rows(self) -> int:
        validation = self.data.validation
        return validation.read(self.data.features).row_count if validation and self.peek else 0

    @property
    def is_small(self) -> bool:
        """Whether it is all the data, and so small that a trial can be the run itself."""
        is_all = len(self.windows) <= 2 and self.windows[-1].is_short
        return is_all and 0 < self.held_out_rows <= WINDOW_ROWS

    def new_model(self, options: TrainOptions) -> TrainedModel:
        return TrainedModel(new_parameters(options), self.data.features, caps=self.data.caps)

    def progressive_loss(self, options: TrainOptions, windows: int = 1) -> float:
        """On the later rows of that many windows, each row scored before it is learned."""
        model = self.new_model(options.replace(loss=loss_of(options).surrogate or options.loss))
        learner, count, loss = Learner(model), sum(map(len, self.windows[:windows])), 0.0
        unjudged = max(count // 2, count - WINDOW_ROWS)
        for number, window in enumerate(self.windows[:windows]):
            grow(model, window, self.data.name)
            rows, order = learner.begin(window, number)
            if unjudged > 0:
                learner.learn(rows, order[:unjudged])
            if unjudged < len(order):
                loss += learner.learn(rows, order[max(unjudged, 0) :])
            unjudged -= len(order)
        return loss

    def validated_loss(self, options: TrainOptions) -> float:
        """That of the best epoch."""
        model = self.new_model(options.replace(epochs=min(options.epochs or 99, _MOST_EPOCHS)))
        spool = Spool(IN_MEMORY)
        for window in self.windows:
            spool.append(window)
        *_, report = rounds(model, self.data.part(spool, self.data.validation, threads=1))
        return report.loss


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


def _pick_for_batches(options: TrainOptions, sample: _Sample) -> Candidate:
    """A search needs steps, so a smaller batch may stand in: a rate that suits it is safe."""
    size = max(2, len(sample.windows[0]) // _SEARCHED_STEPS)
    if isinstance(options.batch_size, int):
        size = min(size, options.batch_size)
    picked = _pick_rates(options.replace(batch_size=size), replace(sample, peek=False))
    if options.batch_size == "all" and options.epochs is None:
        picked["epochs"] = _FULL_BATCH_EPOCHS
    return picked


def _pick_rates(options: TrainOptions, sample: _Sample, shape: Set[str] = frozenset()) -> Candidate:
    """`shape` names options that have a default, but may be searched too."""
    window, spec, optimizer = sample.windows[0], model_of(options), optimizer_of(options)
    picked, labels = _first_guess(options, window), window.rows.labels
    one_class = loss_of(options).binary and labels.min() == labels.max()
    if len(window) < _FEWEST_ROWS or one_class:
        return optimizer.stable(options, picked, len(window))

    def search_by(loss: Callable[[TrainOptions], float]) -> Search:
        return Search(
            lambda each: loss(options.replace(**optimizer.stable(options, each, len(window)))),
            sample.data.threads,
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
    # A few clicks would mislead the search for a prior: this share of the loss may be luck.
    clicks = int(np.count_nonzero(labels))
    luck = 0.5 / max(min(clicks, len(labels) - clicks), 1)
    if optimizer.self_tuning:
        gain = max(_SMALL_GAIN, luck)  # it needs only a fair start
        picked = search.climb_option(picked, "prior_variance", 3, 12, gain, gain)
    else:
        # A narrow prior predicts few clicks as well as any, but leaves no doubt about a new item.
        gains = max(CLEAR_GAIN, luck), max(CLEAR_GAIN, luck / 4)
        picked = search.climb_option(picked, "prior_variance", 2, 12, *gains)
        for name in ("lr", *(() if by_proxy else ("factor_lr", "layer_lr"))):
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
        judges = (
            sample.held_out_rows
            if in_full
            else min(len(window), sum(map(len, sample.windows)) // 2)
        )
        picked = _search_vectors(search, picked, judges, not sample.windows[-1].is_short)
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


def _pick_for_solver(options: TrainOptions, sample: _Sample) -> Candidate:
    spec = model_of(options)
    with threadpool_limits(1):
        if spec.fits_itself:
            return spec.pick(options, sample.windows[0], lambda loss, each: Search(loss).best(each))
        return _pick_penalty(options, sample) if is_open("l2_sum", options) else {}


def _pick_penalty(options: TrainOptions, sample: _Sample) -> Candidate:
    """Fitted on three quarters of the window, and judged on the rest."""
    # L-BFGS is quick from a warm start, whichever solver is asked for.
    model, [window] = sample.new_model(options), sample.windows
    rows = window.rows
    # The usual penalty would hold down the large weights that tiny values need.
    typical = float(np.square(rows.values, dtype=np.float64).mean()) if len(rows.values) else 1.0
    unit = float(f"{min(typical, 1.0) * float(rows.weights.mean(dtype=np.float64)):.1g}") or 1.0
    held = permutation(len(window), options.seed) % 4 == 0
    both_weigh = rows.weights[held].any() and rows.weights[~held].any()
    if len(window) < _FEWEST_TO_HOLD_OUT or not both_weigh:
        return {"l2_sum": unit}
    grow(model, window, sample.data.name)
    sides = (rows._replace(weights=rows.weights * side) for side in (~held, held))
    fitted, judged = (_objective_of(model, options, [side]) for side in sides)
    weights = None

    def held_out_loss(candidate: Candidate) -> float:
        nonlocal weights
        weights = minimise(fitted, options, Goal(candidate["l2_sum"], 1e-3, 30, weights)).weights
        return judged.evaluate(weights)[0]

    up, down = (
        [{"l2_sum": unit * 2.0**n} for n in way] for way in (range(4, 13), range(2, -13, -1))
    )
    best = Search(held_out_loss).climb({"l2_sum": unit * 8}, Ladder(up), Ladder(down))
    return {"l2_sum": rounded(best["l2_sum"])}


def _objective_of(
    model: TrainedModel, options: TrainOptions, parts: Sequence[Rows], threads: int = 1
) -> SpooledObjective:
    objective = SpooledObjective(options, Spool(IN_MEMORY), threads)
    for rows in parts:
        objective.append(Window(rows, model.parameters.slot_count))
    objective.classes = model.classes
    return objective


def _search_vectors(search: Search, picked: Candidate, judges: int, more_rows: bool) -> Candidate:
    """Only the options that `picked` has are open. `more_rows` follow the `judges`."""
    gain = max(3e-4, 10 / judges)  # a few nats in all may be luck
    starts = [picked | {name: start[name] for name in start.keys() & picked} for start in _STARTS]
    best = search.first_good(starts, gain)
    for _ in range(2):
        before = best
        for name, factor in _CLIMBS.items():
            best = search.climb_option(best, name, factor, 2, gain, gain)
        if "factors" in best:
            longer = [best | {"factors": best["factors"] * times} for times in (2, 4)]
            best = search.climb(best, Ladder(longer, max(gain, _GAIN_FOR_SIZE)))
        if best.get("factors") == before.get("factors"):
            break
    if more_rows and "factor_lr" in best:
        # A higher rate pays off late, so it need only do no clear harm early.
        best = search.climb(best, Ladder(scaled(best, {"factor_lr"}, [1.6]), -_EARLY_HARM))
    return best


def finishing(model: TrainedModel, data: TrainingData) -> list[Observer]:
    """What a new linear model needs, if the user left open how it learns."""
    left = model.options.epochs is None and "lr" in model.history.picked
    suits = model.optimizer.self_tuning and not (model.spec.has_embeddings or model.history.passes)
    return [_ExactFinish(model, data)] if left and suits else []


class _ExactFinish(Observer):
    """Data that is small gets its optimum, after the pass that showed it to be small.

    By L-BFGS, under the prior that does best on held-out rows, on features scaled as online.
    """

    def __init__(self, model: TrainedModel, data: TrainingData) -> None:
        self._model, self._data = model, data

    def on_pass(self, metrics: Metrics, /) -> None:
        model, kept = self._model, self._data.all_if_few() if metrics["epoch"] == 1 else []
        if kept and 0 < model.history.positives < metrics["rows"]:
            parts = [merge_repeated_rows(as_learned(x.rows, model.options, ())) for x in kept]
            with threadpool_limits(1):
                metrics |= self._solve(parts)

    def _solve(self, parts: Sequence[Rows]) -> Metrics:
        model, validation = self._model, self._data.validation
        whole, start = _Fit(model, parts, self._data.threads), model.options.prior_variance
        assert start is not None
        metrics: Metrics = {}
        if "prior_variance" not in model.history.picked:
            prior = start
        elif validation is None:
            folds = _Folds(model, parts, self._data.threads)
            prior = _best_prior(folds.loss, start)
            metrics = {"cv_normalized_entropy": folds.loss(prior) / folds.constant_loss}
        else:

            def judge(weights: Array) -> float:
                trial = dataclasses.replace(model, parameters=model.parameters.copy())
                trial.parameters.table[:, WEIGHT] = weights[:, 0]
                return watched(model.options, validation(trial)) or 0.0

            prior = _best_prior(lambda each: judge(whole.weights(each)), start)
            # Where effects drift, a model that leans to the latest rows beats the optimum.
            if judge(model.parameters.weights()) < judge(whole.weights(prior)):
                return {}
        table = model.parameters.table
        table[:, WEIGHT], table[:, LAST_STEP] = whole.solution(prior, 1e-6)[:, 0], 0
        model.parameters.options = model.options.replace(prior_variance=prior)
        model.parameters.evidence[:] = 0
        return metrics | {"converged": True}


def _best_prior(loss: Callable[[float], float], start: float) -> float:
    search = Search(lambda candidate: loss(candidate["prior"]))
    best = search.climb_option({"prior": start}, "prior", 2, 14, 2e-5, 2e-4)
    return rounded(search.climb_option(best, "prior", math.sqrt(2), 1, 2e-5, 2e-4)["prior"])


class _Fit:
    """The optimum on some rows."""

    def __init__(self, model: TrainedModel, parts: Sequence[Rows], threads: int) -> None:
        self._options = model.options.replace(positive_weight=1.0)  # the rows have it already
        self._squared_scales = model.parameters.table[:, SCALE].astype(np.float64) ** 2
        # Of heavy rows' loss, nearly all is what no model can remove. So less of it is a gain.
        weights = np.concatenate([rows.weights[rows.weights > 0] for rows in parts])
        self._lightness = min(1.0, 1 / float(weights.mean(dtype=np.float64)))
        self._solved: dict[float, Array] = {}
        self.objective = _objective_of(model, self._options, parts, threads)

    def weights(self, prior: float) -> Array:
        """Roughly, from those for the nearest prior."""
        if prior not in self._solved:
            nearest = min(self._solved, key=lambda each: abs(math.log(each / prior)), default=0.0)
            self._solved[prior] = self.solution(prior, 1e-4, self._solved.get(nearest))
        return self._solved[prior]

    def solution(self, prior: float, tolerance: float, start: Array | None = None) -> Array:
        goal = Goal(self._squared_scales / prior, tolerance * self._lightness, _MOST_PASSES, start)
        return minimise(self.objective, self._options, goal).weights


class _Folds:
    """Cross-validation, on as many folds as it takes to see enough clicks."""

    def __init__(self, model: TrainedModel, parts: Sequence[Rows], threads: int) -> None:
        rarer = min(model.history.positives, model.history.rows - model.history.positives)
        dealt = [
            permutation(len(rows.labels), model.options.seed, number) % _FOLDS
            for number, rows in enumerate(parts)
        ]
        self._folds, self.constant_loss = [], 1e-300
        for fold in range(min(_FOLDS, math.ceil(_FOLDS * _ENOUGH_CLICKS / rarer))):
            sides = [
                [
                    rows.gather(np.flatnonzero(((each == fold) == held) & (rows.weights > 0)))
                    for rows, each in zip(parts, dealt, strict=True)
                ]
                for held in (False, True)
            ]
            if all(any(len(rows.labels) for rows in side) for side in sides):
                fitted, judged = (_Fit(model, side, threads) for side in sides)
                self._folds.append((fitted, judged.objective))
                moments, targets = fitted.objective.survey()
                constant = np.zeros((model.parameters.slot_count, 1))
                constant[BIAS] = model.loss.initial_margin(targets[0], moments[BIAS, 0])
                self.constant_loss += judged.objective.evaluate(constant)[0]

    def loss(self, prior: float) -> float:
        return sum(judged.evaluate(fitted.weights(prior))[0] for fitted, judged in self._folds)
