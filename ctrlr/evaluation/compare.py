"""Whether a candidate model is better than a baseline, beyond noise and in each segment."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ctrlr.config.encode import DataOptions, column_key
from ctrlr.config.scoring import CompareOptions, EvalOptions
from ctrlr.config.train import GROUP_METRICS
from ctrlr.data.block import Targets
from ctrlr.errors import DataError, ModelError, UsageError, about, quoted
from ctrlr.evaluation import wording
from ctrlr.evaluation.scores import (
    GROUPS,
    KeptRows,
    Keys,
    ModelScores,
    accumulator_for,
    is_libsvm,
    segment_metrics,
    segments,
    with_groups,
)
from ctrlr.features.dataset import Data
from ctrlr.io.inputs import Matrix, replayable
from ctrlr.metrics import results
from ctrlr.metrics.accumulators import MetricAccumulator
from ctrlr.metrics.groups import NONE_MIXED, ByGroup, by_group
from ctrlr.metrics.ranking import Estimate, auc_difference, clustered, effective_rows, weighted_mean
from ctrlr.metrics.results import Metrics, Undefined, pieces, settled, sigmoid
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array, bits_at
from ctrlr.runtime.progress import Progress, silent
from ctrlr.training.tidying import usual_copies

log = logging.getLogger(__name__)

ROLES = ("baseline", "candidate")
# A segment with fewer clicks than this, both predicted and actual, tells nothing of calibration.
_FEWEST_CLICKS = 20
# With hardly any clicks, whichever model predicts less would seem to win beyond all doubt.
_FEWEST_ROWS = 5
_MISS = 0.05
_RISING = ("auc", *GROUP_METRICS)  # where more is better
_PAST = "past --max-calibration-error"
_JUDGED = {"better": "better than", "worse": "worse than", "unclear": "within noise of"}


@dataclass(frozen=True)
class Comparison:
    metrics: Metrics  # just what `compare --json` prints
    accumulators: tuple[MetricAccumulator, ...]  # of both models, for the curves of a report


class PairedRows(NamedTuple):
    targets: Targets
    outcomes: Sequence[Array]  # the baseline's and the candidate's

    def take(self, rows: Array | slice) -> "PairedRows":
        return PairedRows(self.targets.take(rows), [each[rows] for each in self.outcomes])

    def pieces(self) -> Iterator["PairedRows"]:
        return map(self.take, pieces(len(self.targets.labels)))


def compare_models(
    baseline: TrainedModel,
    candidate: TrainedModel,
    data: Data,
    options: CompareOptions,
    data_options: DataOptions,
    progress: Progress = silent,
) -> Comparison:
    """Each label that both have is compared. The first decides, and the others must do no harm."""
    if not (baseline.heads or candidate.heads):
        return _compare_label((baseline, candidate), data, options, data_options, progress)
    data, found = replayable(data, data_options.resources), {}
    theirs, ours = (
        x.encoder.options.label_names if x.encoder else () for x in (baseline, candidate)
    )
    for (first, old), (second, name) in itertools.product(enumerate(theirs), enumerate(ours)):
        if column_key(old) == column_key(name):
            pair = replace(baseline, judged=first), replace(candidate, judged=second)
            found[name] = _compare_label(pair, data, options, data_options, progress)
    if not found:
        raise ModelError("The two models have no label in common, and cannot be compared.")
    (_, main), *others = found.items()
    metrics: Metrics = main.metrics | {"labels": {name: own.metrics for name, own in found.items()}}
    for name, own in others:
        metrics["verdict"] += (
            f" For {quoted(name)}: {own.metrics['verdict'].replace('The', 'the', 1)}"
        )
        if options.requirements:
            failed = [*_failures(own.metrics, options.replace(require_better=False))]
            failed += ["it is worse"] * (
                options.require_better and own.metrics["outcome"] == "worse"
            )
            own.metrics.update(passed=not failed, failures=failed)
            metrics["failures"] = metrics["failures"] + [f"for {quoted(name)}, {x}" for x in failed]
            metrics["passed"] = not metrics["failures"]
    return Comparison(metrics, main.accumulators)


def _compare_label(
    models: Sequence[TrainedModel],
    data: Data,
    options: CompareOptions,
    data_options: DataOptions,
    progress: Progress,
) -> Comparison:
    judge = _Judge(models, check_models(models, data, options, data_options), options)
    paired, parts, learners = _pair(models, data, data_options, options, progress)
    if judge.metric in GROUP_METRICS and paired.targets.groups is None:
        raise UsageError(f"--metric {judge.metric} needs --group.")
    # Bonferroni's bound: among many segments, some would otherwise differ by chance.
    miss = _MISS / max(len(parts), 1)
    found = [heading | judge.compare(paired.take(rows), miss).metrics for heading, rows in parts]
    del parts
    overall = judge.compare(paired, None)
    metrics = {"metric": judge.metric} | overall.metrics | segment_metrics(options.by, found)
    metrics = {"verdict": about(models[1].event, _verdict(metrics))} | metrics
    learned = f"the {' and the '.join(learners)} learned from this data"
    if options.requirements:
        failed = [f"{learned}, so it cannot judge. Give newer rows"] if learners else []
        failed += _failures(metrics, options)
        metrics = {"passed": not failed, "failures": failed} | metrics
    elif learners:
        log.warning(f"{learned}, so the figures flatter it.")
    if learners:
        metrics["learned_from_these_rows"] = learners
    return Comparison(metrics, overall.accumulators)


def check_models(
    models: Sequence[TrainedModel], data: Data, options: CompareOptions, data_options: DataOptions
) -> str:
    """That they can be compared on this data. Returns the metric that decides."""
    metric = _deciding_metric(models, options)
    first, second = (model.encoder for model in models)
    encoded = isinstance(data, Matrix) or is_libsvm(data, data_options)
    # Either may have the vocabulary that grew out of the other's.
    if encoded and first and second and first.difference(second) and second.difference(first):
        raise ModelError(
            "The two models were encoded differently, so the same LibSVM indices cannot serve "
            "both. Compare them on the raw log."
        )
    return metric


def _deciding_metric(models: Sequence[TrainedModel], options: CompareOptions) -> str:
    first, second = models
    if options.max_calibration_error is not None and not second.loss.binary:
        loss = second.options.loss
        raise UsageError(f"--max-calibration-error is for click models, not for {loss} loss.")
    if not (first.loss.binary and second.loss.binary):
        if options.metric:
            raise UsageError("--metric is for click models.")
        if first.options.loss != second.options.loss:
            raise ModelError(
                f"A model with {first.options.loss} loss and one with {second.options.loss} loss "
                "predict different things, and cannot be compared."
            )
        if not first.loss.multiclass:
            return "mse"
        if first.classes != second.classes:
            raise ModelError("The two models have different classes, and cannot be compared.")
        return "log_loss"
    asked = options.metric or ("log_loss" if options.requirements else None)
    for role, model in zip(ROLES, models, strict=True):
        if (asked == "log_loss" or options.max_calibration_error) and not model.gives_probabilities:
            raise ModelError(
                f"{[*options.requirements, '--metric'][0]} judges by log loss, but the {role} "
                "gives margins, not probabilities. Run `ctrlr calibrate` on it first."
            )
    return asked or ("log_loss" if all(each.gives_probabilities for each in models) else "auc")


def _pair(
    models: Sequence[TrainedModel],
    data: Data,
    options: DataOptions,
    how: CompareOptions,
    progress: Progress,
) -> tuple[PairedRows, list[tuple[Metrics, Array]], list[str]]:
    """The rows that both can read, their segments, and the roles that learned from the data.

    Each model reads the data in its own way, so a pipe is first copied to a temporary file.
    """
    data, copies = usual_copies(models[1], replayable(data, options.resources), options)
    kept = [KeptRows(columns, models[0].loss.binary) for columns in ((*how.by, how.group), ())]
    readable, learners = [], []
    for role, model, rows in zip(ROLES, models, kept, strict=True):
        scores = ModelScores(model, data, options, list(rows.keys), progress, role)
        accumulator = accumulator_for(model, EvalOptions())
        for batch in scores:
            if GROUPS not in batch.keys:
                rows.keys.pop(GROUPS, None)
            elif scores.rows == len(batch.scores) and not how.group:
                rows.keys[GROUPS] = Keys()
            rows.add(batch, accumulator.outcomes(batch.targets, batch.scores))
        if scores.learned:
            learners.append(role)
        skipped = np.concatenate([np.empty(0, np.int64), *scores.skipped])
        readable.append(np.insert(np.ones(scores.rows, np.bool_), skipped, False))

    differ = DataError(
        "the two models read different labels or weights from it. They must agree on --label, "
        "--positive-label, --weight and --impressions. With --impressions, also mend any row "
        "that only one of them skips.",
        scores.name,
    )
    if len(readable[0]) != len(readable[1]):
        raise differ
    both = readable[0] & readable[1]
    if copies is not None:
        both &= ~bits_at(copies, np.arange(len(both)))
    if not both.any():
        raise DataError("no row can be read by both models.", scores.name)
    shared = [slice(None) if both.all() else both[each] for each in readable]
    sides = zip((each.arrays() for each in kept), shared, strict=True)
    (first, second), outcomes = zip(*((x.take(own), y[own]) for (x, y), own in sides), strict=True)
    late = [bool(x.encoder and x.judged in x.encoder.options.delays) for x in models]
    if any(late):  # neither model's idea of the delays may favour it
        weights = np.average([_weights(first), _weights(second)], axis=0, weights=late)
        first, second = (each._replace(weights=weights) for each in (first, second))
    if (first.labels != second.labels).any() or (_weights(first) != _weights(second)).any():
        raise differ
    if dropped := np.count_nonzero(readable[0] ^ readable[1]):
        log.warning(f"rows that only one model can read are left out for both: {dropped:,}.")
    numbered = {}
    for rows, own in zip(kept, shared, strict=True):
        for name, keys in rows.keys.items():
            numbers, values = keys.numbered()
            numbered[name] = numbers[own], values
    if (group := how.group or GROUPS) in numbered:
        first = first._replace(groups=numbered[group][0])
    numbered = {name: numbered[name] for name in how.by}
    del kept, rows, sides
    return PairedRows(first, outcomes), list(segments(numbered, first.weights)), learners


def _weights(targets: Targets) -> Array:
    """Unlike `dense_weights`, they take no memory."""
    return np.broadcast_to(1.0, len(targets.labels)) if targets.weights is None else targets.weights


class _Judge:
    """Compares all rows, or a segment. That has a `miss`: the chance allowed of taking noise for
    a difference. It must be past a limit beyond noise, while all rows are held to it as measured.
    """

    def __init__(self, models: Sequence[TrainedModel], metric: str, options: CompareOptions):
        self._models, self.metric, self._options = models, metric, options
        self._counts = all(model.weights_are_counts for model in models)

    def compare(self, rows: PairedRows, miss: float | None) -> Comparison:
        accumulators = tuple(accumulator_for(model, EvalOptions()) for model in self._models)
        estimates, too_few = self._differences(accumulators, rows)
        for targets, outcomes in rows.pieces():
            for accumulator, own in zip(accumulators, outcomes, strict=True):
                accumulator.add_outcomes(targets, own)
        difference: Metrics = {}
        for key, estimate in estimates.items():
            if isinstance(estimate, Undefined):
                difference[key] = difference[f"{key}_interval"] = estimate
            else:
                difference[key] = estimate.value
                difference[f"{key}_interval"] = too_few or estimate.interval()
        outcome, deciding = "unclear", estimates[self.metric]
        told = deciding if isinstance(deciding, Estimate) and not too_few else None
        if told is not None:
            low, high = told.interval(miss or _MISS)
            if low > 0 or high < 0:
                outcome = "better" if (low > 0) == (self.metric in _RISING) else "worse"
        sides = {role: each.metrics() for role, each in zip(ROLES, accumulators, strict=True)}
        if rows.targets.groups is not None and self._models[0].loss.binary:
            for role, own in zip(ROLES, rows.outcomes, strict=True):
                sides[role] = with_groups(sides[role], rows.targets, own)
        metrics = {"outcome": outcome, "rows": sides["baseline"]["rows"]}
        if self._options.requirements:
            found = [self._regression(told, miss), self._miscalibration(rows, miss)]
            before, after = (sides[role].get("predicted_over_actual") for role in ROLES)
            event = self._models[1].event
            if _PAST in found[1] and before and after and _distance(after) < _distance(before):
                note = f"{found.pop()}, but the baseline's {before:.3g} is further off"
                metrics["notes"] = [about(event, note)]
            metrics["breaches"] = [about(event, each) for each in found if each]
        return Comparison(metrics | {"difference": settled(difference)} | sides, accumulators)

    def _differences(
        self, accumulators: Sequence[MetricAccumulator], rows: PairedRows
    ) -> tuple[dict[str, Estimate | Undefined], Undefined | None]:
        """Candidate less baseline for each metric, and why they have no interval, if so."""
        weights, counts, groups = _weights(rows.targets), self._counts, rows.targets.groups
        estimates: dict[str, Estimate | Undefined] = {}
        fewest, needed = math.inf, "rows"
        if self._models[0].loss.binary:
            clicked, (baseline, candidate) = rows.targets.clicked, rows.outcomes
            clicks, others = (effective_rows(weights[own], counts) for own in (clicked, ~clicked))
            if clicks and others:
                estimates["auc"] = auc_difference(
                    clicked, baseline, candidate, weights, counts, groups
                )
            else:
                estimates["auc"] = results.ONLY_CLICKS if clicks else results.NO_CLICK
            fewest, needed = min(clicks, others), "clicks and as many non-clicks"
            if groups is not None:
                before, after = (by_group(rows.targets, each) for each in rows.outcomes)
                for name, (values, sizes) in after.items():
                    estimates[name] = (
                        ByGroup(values - before[name].values, sizes).mean() or NONE_MIXED
                    )
        loss = "log_loss" if self.metric in _RISING else self.metric
        if self._models[0].loss.binary and not all(x.gives_probabilities for x in self._models):
            estimates[loss] = results.NO_PROBABILITY
        else:
            changes = np.zeros(len(weights))
            for piece in pieces(len(changes)):
                targets, outcomes = rows.take(piece)
                for sign, accumulator, own in zip((-1, 1), accumulators, outcomes, strict=True):
                    changes[piece] += sign * accumulator.row_losses(targets, own)
            if not (known := ~np.isnan(changes) & (weights > 0)).all():
                changes, weights = changes[known], weights[known]
                groups = None if groups is None else groups[known]
            mean = weighted_mean(changes, weights, counts) if known.any() else results.NO_WEIGHT
            if groups is not None and isinstance(mean, Estimate):
                mean = clustered(
                    mean.value, (changes - mean.value) * weights / weights.sum(), groups
                )
            estimates[loss], fewest = mean, min(fewest, effective_rows(weights, counts))
        if rows.targets.groups is not None:
            freedom = min(
                (x.freedom for x in estimates.values() if isinstance(x, Estimate)), default=0
            )
            fewest, needed = min((fewest, needed), (freedom + 1, "groups"))
        too_few = Undefined(f"an interval needs {_FEWEST_ROWS} {needed}")
        return estimates, too_few if round(fewest, 6) < _FEWEST_ROWS else None

    def _regression(self, change: Estimate | None, miss: float | None) -> str:
        """Too few rows give no `change`."""
        name, limit = wording.NAMES[self.metric], self._options.max_regression
        if limit is None:
            return ""
        if change is None:
            return "" if miss else f"there are too few rows or clicks to tell a change in {name}"
        verb = "falls" if self.metric in _RISING else "rises"
        change = change._replace(value=-change.value) if self.metric in _RISING else change
        if (change.interval(miss)[0] if miss else change.value) <= limit:
            return ""
        return (
            f"its {name} {verb} by {wording.decimal(change.value)}, over --max-regression {limit:g}"
        )

    def _miscalibration(self, rows: PairedRows, miss: float | None) -> str:
        """Whether predicted / actual clicks is further than the limit from 1."""
        if (limit := self._options.max_calibration_error) is None:
            return ""
        sums = np.zeros(4)
        for targets, (_, margins) in rows.pieces():
            weights = _weights(targets)
            sums += [(weights * x).sum() for x in (sigmoid(margins), targets.labels, weights, 1)]
        predicted, actual, squares, weight = sums.tolist()
        # Clicks are about Poisson, in units of a typical weight.
        unit = 1.0 if self._counts else squares / (weight or 1)
        if not unit or max(predicted, actual) < _FEWEST_CLICKS * unit:
            return "" if miss else "there are too few clicks to tell its calibration"
        # The actual clicks that would be just within the limit, on the side where they are.
        if actual < predicted:
            edge = predicted / (1 + limit)
            excess = edge - actual
        else:
            edge = predicted / (1 - limit) if limit < 1 else math.inf
            excess = actual - edge
        noise = -NormalDist().inv_cdf(miss / 2) * math.sqrt(max(edge, actual) * unit) if miss else 0
        if excess <= noise:
            return ""
        told = f"{predicted / actual:.3g} times the actual clicks" if actual else "clicks for none"
        return f"it predicts {told}, {_PAST} {limit:g}"


def _distance(ratio: float) -> float:
    return abs(math.log(ratio))


def _failures(metrics: Metrics, options: CompareOptions) -> Iterator[str]:
    if options.require_better and metrics["outcome"] != "better":
        yield "it is not better beyond noise"
    yield from metrics["breaches"]
    for segment in metrics.get("segments", ()):
        column = segment.get("column") or metrics["by"]
        for breach in segment["breaches"]:
            yield f"where {quoted(column)} is {wording.segment_name(segment)!r}, {breach}"


def _verdict(metrics: Metrics) -> str:
    metric, difference = metrics["metric"], metrics["difference"]
    name, bounds = wording.NAMES[metric], difference[f"{metric}_interval"]
    if bounds is None:
        return f"The models cannot be told apart: {difference['undefined'][f'{metric}_interval']}."
    if bounds == [0, 0]:
        verdict = f"The candidate is no better than the baseline: its {name} is the same"
    else:
        change, span = wording.change(metric, difference, difference)
        judged = f"is {_JUDGED[metrics['outcome']]} the baseline"
        verdict = f"The candidate {judged}: {name} changes by {change} (95% interval {span})"
    parts = metrics.get("segments", [])
    if worse := sum(part["outcome"] == "worse" for part in parts):
        link = "and" if metrics["outcome"] == "worse" else "but"
        verdict += f", {link} it is worse in {worse:,} of {len(parts):,} segments"
    return verdict + "."
