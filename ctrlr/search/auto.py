"""--model auto, --cross auto and --trees: a search on a sample, with all rows as its last rung.

Features for the linear model come first, then other models, then a blend with trees.
"""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ctrlr.config.encode import EncodeOptions
from ctrlr.config.options import as_flags
from ctrlr.config.train import FitOptions, TrainOptions
from ctrlr.data.sampling import HeldSource
from ctrlr.data.windows import regrouped, rows_of
from ctrlr.errors import UsageError
from ctrlr.features.dataset import Data, Dataset
from ctrlr.features.learned.boosting import FittedTrees, LabelledRows, fit_trees
from ctrlr.features.learned.counts import Counter
from ctrlr.features.learned.transform import MOST_PAIRED, Transform, category_fields
from ctrlr.io.inputs import replayable
from ctrlr.models.base import model_of
from ctrlr.models.trained import TrainedModel
from ctrlr.registry import AUTO_MODELS
from ctrlr.rules import resolve, resolved, search_flag, tree_conflict
from ctrlr.runtime.progress import Observer, Observers, Progress
from ctrlr.runtime.threads import ordered_map
from ctrlr.search.blend import best_share, blend_in
from ctrlr.search.crosses import Crosses, search_crosses
from ctrlr.search.defaults import finishing, new_model
from ctrlr.search.evaluate import Report, Trial, rounds
from ctrlr.search.splits import Judge, SearchSample, are_logs, draw_sample, every_nth_run
from ctrlr.training.pipeline import IN_MEMORY, assemble

log = logging.getLogger(__name__)

_LONGEST_VECTOR = 64  # floats for each feature, at a model's default size
_FEW_VALUES = 100
_LEAST_GROWTH = 4  # all rows over those of the sample, for a network to get a second chance
# What a factorization machine searches for. The final run is given them, to spare it that time.
_SEARCHED = ("factors", "factor_lr", "factor_l2_sum", "factor_init")


class Recipe(NamedTuple):
    train: TrainOptions
    encode: EncodeOptions
    tree_share: float = 0.0


Tried = Trial[Recipe]
FitAll = Callable[[Data, Data | None, FitOptions, Observers], TrainedModel]


def search(
    data: Data, valid: Data | None, options: FitOptions, observers: Observers, fit_all: FitAll
) -> TrainedModel:
    """`options` are as the user gave them, and `fit_all` trains on all rows with explicit ones."""

    def final(train: TrainOptions, encode: EncodeOptions, seen_by: Observers) -> TrainedModel:
        explicit = resolved(_with_encoding(options, encode).replace(train=train))
        return fit_all(data, valid, explicit, seen_by)

    asked, encode = options.train, options.data.encode
    data, valid = (replayable(each, options.data.resources) for each in (data, valid))
    searches, raw = model_of(asked).searches, are_logs(data, valid, options.data)
    if not raw and (asked.trees or encode.searches_crosses):
        flag = "--trees" if asked.trees else "--cross auto"
        raise UsageError(f"{flag} needs the raw log, as it works on columns.")
    given = encode.replace(cross=encode.named_crosses)
    numbers = dict.fromkeys((*given.quantiles, *given.numeric, *given.real))
    widest = given.replace(quantiles=tuple(numbers)) if searches and raw else given
    sample = draw_sample(data, valid, _with_encoding(options, widest), observers.progress)
    if not sample.can_judge:
        log.warning("%s has too few rows of one label for %s.", sample.name, search_flag(options))
        train = asked.replace(model=next(iter(AUTO_MODELS))) if searches else asked
        del sample  # training wants its memory
        return final(train, given, observers)

    among = _SampleSearch(sample, options, observers.progress)
    start = among.with_crosses(given) if encode.searches_crosses else given
    if not (searches or asked.trees):
        found = as_flags({"cross": start.cross[len(given.cross) :]}) if start != given else ""
        observers.on_search({"leaderboard": [], "options": found})
        del among, sample
        return final(asked, start, observers)
    with_trees = raw and asked.trees is not False and not tree_conflict(options)
    winner, trees = among.run(start, with_trees, will_reweigh=valid is not None)
    train, encode, share = winner.candidate
    train = train.replace(trees=asked.trees or share > 0 or asked.trees)
    if valid is None and train.epochs is None and winner.report.metrics["epoch"] > 1:
        train = train.replace(epochs=winner.report.metrics["epoch"])
    result = SearchResult(Recipe(asked, given), sample.train.rows, among.trials, winner, train)
    observers.on_search(result.summary(sample))
    rival = None if asked.trees or valid is None else among.challenger(winner)
    sample = sample.without_rows()
    del among

    def judged(recipe: Recipe, model: TrainedModel) -> Tried:
        margins = sample.held_out_margins(model, valid, options.data)
        return Trial(recipe, [Report(sample.loss(margins), margins=margins)])

    model = final(train, encode, observers)
    model.history.picked += result.picked
    if share and trees is not None:
        if valid is not None and sample.train_share < 1:  # it has learned more rows than the trees
            own = judged(winner.candidate, model).report.margins
            share = best_share(own, trees.margins, sample.judge)
        blend_in(model, trees, share, sample.fields)
    if rival is None:
        return model

    log.info("Training %s on all the rows too, since it gains most from them.", rival.train.model)
    epochs = _Epochs()
    other = final(rival.train, rival.encode, Observers([epochs], observers.progress))
    first, second = judged(winner.candidate, model), judged(rival, other)
    if not beats(second, first, sample.judge, 1.0):
        log.info("%s was no better, and is dropped.", rival.train.model)
        return model
    result = SearchResult(result.asked, sample.all_rows, [first, second], second, rival.train)
    other.history.picked += result.picked
    observers.on_search(result.summary(sample))
    for metrics in epochs.seen:
        observers.on_epoch(metrics)
    return other


class _Epochs(Observer):
    def __init__(self) -> None:
        self.seen: list[Mapping[str, Any]] = []

    def on_epoch(self, metrics: Mapping[str, Any], /) -> None:
        self.seen.append(metrics)


def _with_encoding(options: FitOptions, encode: EncodeOptions) -> FitOptions:
    return options.replace(data=options.data.replace(encode=encode))


class SearchResult(NamedTuple):
    asked: Recipe
    rows: int  # that the trials learned
    trials: Sequence[Tried]
    winner: Tried
    train: TrainOptions  # for the winner's last rung

    @property
    def picked(self) -> list[str]:
        asked = self.asked.train
        return [
            name for name, value in self.train.as_dict().items() if value != getattr(asked, name)
        ]

    def summary(self, sample: SearchSample) -> dict[str, Any]:
        """For `Observer.on_search`."""
        held, metric = sample.held, getattr(sample.judge, "metric", "log_loss")

        def added(trial: Tried) -> dict[str, Any]:
            changed = trial.candidate.encode.changed().items()
            return {name: x for name, x in changed if x != getattr(self.asked.encode, name)}

        board = [
            {
                "model": each.candidate.train.model,
                "features": [*added(each), *["trees"] * (each.candidate.tree_share > 0)],
                metric: 1 - each.loss,
                "log_loss": float(held.losses(each.report.margins).sum() / held.weights.sum()),
                "chosen": each is self.winner,
            }
            for each in sorted(self.trials, key=lambda trial: trial.loss)
        ]
        chosen = {name: getattr(self.train, name) for name in ["model", *self.picked]}
        return {
            "rows": self.rows,
            "held_out_rows": len(held.weights),
            "metric": metric,
            "leaderboard": board,
            "options": as_flags(chosen | added(self.winner)),
        }


def beats(trial: Tried, other: Tried, held: Judge, errors: float) -> bool:
    """By that many standard errors, and by more than is worth any complexity."""
    gains = held.losses(other.report.margins) - held.losses(trial.report.margins)
    least = 2e-4 * other.loss * held.weights.sum()
    return bool(gains.sum() > max(errors * gains.std() * math.sqrt(len(gains)), least))


def try_out(
    sample: SearchSample, train: TrainOptions, encode: EncodeOptions, threads: int
) -> Tried:
    """One candidate, trained on the sample and judged on its held-out rows."""
    options, learned, held, count = resolve(train), [sample.train], sample.valid, None
    if sample.encoder is not None:
        fields, rows, held = sample.encoded_by(encode)
        transform, by_field = Transform.new(encode, fields), model_of(options).uses_fields
        learned = [transform.learn(block, by_field, options.seed) for block in regrouped([rows])]
        held, count = transform.apply(held, by_field, has_positions=True), len(fields)
    dataset = Dataset(HeldSource(sample.name, learned), None, sample.negatives_kept, count)
    held_out = Dataset(HeldSource(sample.name, [held]))
    resources = IN_MEMORY.replace(threads=threads)
    with assemble(dataset, held_out, options, resources) as data:
        data.load()
        model = new_model(options, data)
        *_, report = rounds(model, data, Observers(finishing(model, data)))
    margins = model.spec.margins(model.parameters, model.capped(rows_of(held, model.features)))
    margins = np.asarray(margins + model.sampling_shift)
    if not model.spec.has_layers:
        picked = {n: getattr(model.options, n) for n in _SEARCHED if n in model.history.picked}
        train = train.replace(**picked, given=train.given | picked.keys())
    report = Report(sample.loss(margins), metrics=report.metrics, margins=margins)
    return Trial(Recipe(train, encode), [report])


class _SampleSearch:
    """`options` are the user's. The sample has the quantiles of every number, if models vary."""

    def __init__(self, sample: SearchSample, options: FitOptions, progress: Progress) -> None:
        self._sample, self._options, self._progress = sample, options, progress
        self._held, self._threads = sample.judge, options.data.threads
        self.trials: list[Tried] = []

    def with_crosses(self, encode: EncodeOptions) -> EncodeOptions:
        fields = self._sample.fields
        found = (tuple(fields[n].parts[0].column for n in each) for each in self._crosses.taken)
        return encode.replace(cross=(*encode.cross, *found))

    def run(
        self, encode: EncodeOptions, with_trees: bool, will_reweigh: bool
    ) -> tuple[Tried, FittedTrees | None]:
        """Among all models or, if the user named one, for that one's blend.

        If it `will_reweigh`, the blend's shares are fitted again after training on all rows.
        """
        jobs: list[Callable[[], Any]] = [functools.partial(self._best_model, encode)]
        jobs += [self._fit_trees] * with_trees
        self._progress("searching", 0, None)
        _ = self._crosses  # both jobs need them
        best, *fitted = ordered_map(lambda job: job(), jobs, self._threads)
        blend = self._best_blend(fitted[0], best) if fitted and len(fitted[0].trees) else None
        if blend is None:
            return best, None
        self.trials.append(blend)
        pays = beats(blend, best, self._held, 0.0)
        if self._sample.train_share < 0.5 and not will_reweigh:
            pays &= blend.candidate.tree_share > 0.5  # since only the model learns from all rows
        return blend if pays else best, fitted[0]

    def challenger(self, winner: Tried) -> Recipe | None:
        """A network that lost, but beat the first model with its features.

        It gains most from rows beyond the sample, so it may still be the best.
        """
        grows = self._sample.all_rows >= _LEAST_GROWTH * self._sample.train.rows
        for each in (
            self.trials if grows and not model_of(winner.candidate.train).has_layers else ()
        ):
            plain = next(x for x in self.trials if x.candidate.encode == each.candidate.encode)
            if model_of(each.candidate.train).has_layers and beats(each, plain, self._held, 1.0):
                return each.candidate
        return None

    @functools.cached_property
    def _crosses(self) -> Crosses:
        sample, fields = self._sample, self._sample.fields
        if sample.encoder is None:
            return Crosses([], [])
        known = [number for number, each in enumerate(fields) if not each.is_real]
        columns = category_fields(fields).values()
        crossed = [each for each in columns if fields[each].parts[0].kind.tokenizer != "tags"]
        keys, rows = (
            sample.keys_and_numbers()[0][: sample.train.rows],
            LabelledRows.of(sample.train),
        )
        held = every_nth_run(len(keys), 3)
        return search_crosses(keys, rows.clicked, rows.weights, held, known, crossed)

    def _try(self, train: TrainOptions, encode: EncodeOptions) -> Tried:
        self.trials.append(try_out(self._sample, train, encode, self._threads))
        self._progress("searching", len(self.trials) * self._sample.train.rows, None)
        return self.trials[-1]

    def _better(self, best: Tried, other: Tried, errors: float = 1.0) -> Tried:
        return other if beats(other, best, self._held, errors) else best

    def _best_model(self, encode: EncodeOptions) -> Tried:
        asked, encoder = self._options.train, self._sample.encoder
        if not model_of(asked).searches:
            return self._try(asked, encode)
        first, *others = (asked.replace(model=name) for name in self._models())
        best = self._try(first, encode)
        if encoder is not None and encoder.options.quantiles != encode.quantiles:
            # The trees need these numbers too, so they go only if they do clear harm.
            wider = self._try(first, encode.replace(quantiles=encoder.options.quantiles))
            best = self._better(wider, best, 2.0)
        plain = best
        if self._crosses.taken:
            best = self._better(
                best, self._try(first, self.with_crosses(plain.candidate.encode)), 0.0
            )
        if counted := self._counted_columns(encode):
            best = self._better(
                best, self._try(first, best.candidate.encode.replace(counts=counted))
            )
        for train in others:
            trial = self._try(train, plain.candidate.encode)
            if not beats(trial, plain, self._held, 1.0):
                break  # pairs tell nothing here, and the later models cost more
            best = self._better(best, trial, 0.0)
        return best

    def _models(self) -> Iterator[str]:
        sample, fields = self._sample, self._sample.train.fields
        field_count = 0 if fields is None else int(fields.max(initial=0)) + 1
        for name, fewest_rows in AUTO_MODELS.items():
            try:
                options = resolve(self._options.train.replace(model=name))
            except UsageError:  # the user's other options rule it out
                continue
            spec = model_of(options)
            if sample.all_rows >= fewest_rows and (field_count or not spec.uses_fields):
                shaped = options.replace(**spec.pick_shape(options, field_count, sample.name))
                if spec.layout(shaped).vector_size <= _LONGEST_VECTOR:
                    yield name

    def _counted_columns(self, encode: EncodeOptions) -> tuple[str, ...]:
        """Those of the most promising pairs, as many as can all be paired."""
        if encode.counts or encode.position or encode.counts_conflict() or 0 in encode.delays:
            return ()
        ranked = dict.fromkeys(field for pair in self._crosses.pairs for field in pair)
        chosen = sorted(list(ranked)[:MOST_PAIRED])
        return tuple(self._sample.fields[each].parts[0].column for each in chosen)

    def _fit_trees(self) -> FittedTrees:
        sample, fields = self._sample, self._sample.fields
        keys, numbers = sample.keys_and_numbers()
        reals = {n: numbers[:, n].copy() for n, each in enumerate(fields) if each.is_real}
        with_number = {fields[each].parts[0].column for each in reals}

        # An id's count would outshine its live features in training, and then be out of date. And
        # the rows of a list tell each other's labels.
        ids = set[int]()
        if sample.encoder and sample.encoder.derivation:
            ids = {n for n, own in enumerate(keys.T) if len(np.unique(own)) > _FEW_VALUES}

        def is_category(counter: Counter) -> bool:
            columns = {part.column for n in counter for part in fields[n].parts}
            return not (columns <= with_number or ids.intersection(counter))

        singles = [(each,) for each in range(len(fields))]
        counters = dict.fromkeys([*singles, *self._crosses.taken, *self._crosses.pairs])
        return fit_trees(
            *(keys, reals, list(filter(is_category, counters))),
            *(LabelledRows.of(sample.train), sample.held),
            *(math.log(sample.negatives_kept), self._options.train.seed),
        )

    def _best_blend(self, fitted: FittedTrees, best: Tried) -> Tried | None:
        """Of the trials that have the trees' numbers, and whose margins can be scaled."""
        assert self._sample.encoder is not None
        chosen = None
        for each in [best, *self.trials]:
            recipe, own = each.candidate, each.report.margins
            has_numbers = recipe.encode.quantiles == self._sample.encoder.options.quantiles
            if has_numbers and not model_of(recipe.train).has_layers:
                share = best_share(own, fitted.margins, self._held)
                margins = own + share * (fitted.margins - own)
                report = replace(each.report, loss=self._sample.loss(margins), margins=margins)
                blend = Trial(recipe._replace(tree_share=share), [report])
                chosen = blend if chosen is None else self._better(chosen, blend)
        return chosen
