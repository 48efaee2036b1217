"""Whether a candidate model is better than a baseline, beyond noise and in each segment."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctrlr.config.encode import DataOptions
from ctrlr.config.eval import CompareOptions, EvalOptions
from ctrlr.errors import ModelError, UsageError
from ctrlr.evaluation import gate, wording
from ctrlr.evaluation.kept_rows import columns_named
from ctrlr.evaluation.model_scores import (
    accumulator_for,
    is_libsvm,
)
from ctrlr.evaluation.paired_rows import ROLES, PairedRows, pair_rows
from ctrlr.features.dataset import Data
from ctrlr.io.inputs import Matrix
from ctrlr.metrics.accumulators import MetricAccumulator
from ctrlr.metrics.columns import pieces
from ctrlr.metrics.pairs import Estimate, auc_difference, effective_rows, weighted_mean
from ctrlr.metrics.results import (
    NO_CLICK,
    NO_WEIGHT,
    ONLY_CLICKS,
    Metrics,
    Undefined,
    settled,
)
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.progress import Progress, silent

log = logging.getLogger(__name__)

# With hardly any clicks, whichever model predicts less would seem to win beyond all doubt.
_FEWEST_ROWS = 5
_MISS = 0.05
_JUDGED = {
    "better": "is better than the baseline",
    "worse": "is worse than the baseline",
    "unclear": "is within noise of the baseline",
}


@dataclass(frozen=True)
class Comparison:
    metrics: Metrics  # just what `compare --json` prints
    accumulators: tuple[MetricAccumulator, ...]  # of both models, for the curves of a report


def compare_models(
    baseline: TrainedModel,
    candidate: TrainedModel,
    data: Data,
    options: CompareOptions,
    data_options: DataOptions,
    progress: Progress = silent,
) -> Comparison:
    models = (baseline, candidate)
    metric = check_models(models, data, options, data_options)
    paired, parts, learners = pair_rows(models, data, data_options, options.by, progress)
    # Bonferroni's bound: among many segments, some would otherwise differ by chance.
    miss = _MISS / max(len(parts), 1)
    segments = [
        heading | _compare(models, paired.part(rows), metric, options, miss)[0]
        for heading, rows in parts
    ]
    del parts
    metrics, accumulators = _compare(models, paired, metric, options, None)
    metrics = {"metric": metric, **metrics}
    if options.by:
        metrics["by"], metrics["segments"] = columns_named(dict.fromkeys(options.by)), segments
    if learners and not options.requirements:
        log.warning("%s, so the figures flatter it.", gate.learned_from(learners))
    metrics = {"verdict": _verdict(metrics), **metrics}
    if options.requirements:
        failures = list(gate.failures(metrics, options, learners))
        metrics = {"passed": not failures, "failures": failures, **metrics}
    return Comparison(metrics, accumulators)


def check_models(
    models: Sequence[TrainedModel], data: Data, options: CompareOptions, data_options: DataOptions
) -> str:
    """That they can be compared on this data. Returns the metric that decides."""
    metric = _deciding_metric(models, options)
    encoded = isinstance(data, Matrix) or is_libsvm(data, data_options)
    if encoded and not _read_indices_alike(models[0], models[1]):
        raise ModelError(
            "The two models were encoded differently, so the same LibSVM indices cannot serve "
            "both. Compare them on the raw log."
        )
    return metric


def _read_indices_alike(first: TrainedModel, second: TrainedModel) -> bool:
    if first.encoder is None or second.encoder is None:
        return True
    # Either may have the vocabulary that grew out of the other's.
    return not (
        first.encoder.difference(second.encoder) and second.encoder.difference(first.encoder)
    )


def _deciding_metric(models: Sequence[TrainedModel], options: CompareOptions) -> str:
    first, second = models
    if options.max_calibration_error is not None and not second.loss.binary:
        loss = second.options.loss
        raise UsageError(f"--max-calibration-error is for click models, not for {loss} loss.")
    if not (first.loss.binary and second.loss.binary):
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
    for role, model in zip(ROLES, models, strict=True):
        if options.requirements and not model.gives_probabilities:
            raise ModelError(
                f"{options.requirements[0]} judges by log loss, but the {role} gives margins, not "
                "probabilities. Run `ctrlr calibrate` on it first."
            )
    return "log_loss" if first.gives_probabilities and second.gives_probabilities else "auc"


def _compare(
    models: Sequence[TrainedModel],
    rows: PairedRows,
    metric: str,
    options: CompareOptions,
    miss: float | None,
) -> tuple[Metrics, tuple[MetricAccumulator, ...]]:
    """`miss` is the chance allowed of calling noise better or worse, if the rows are a segment."""
    accumulators = tuple(accumulator_for(model, EvalOptions()) for model in models)
    estimates, too_few = _differences(
        models, accumulators, rows, "mse" if metric == "mse" else "log_loss"
    )
    for own in map(rows.part, pieces(len(rows.labels))):
        for accumulator, outcomes in zip(accumulators, own.outcomes, strict=True):
            accumulator.add_outcomes(own.labels, outcomes, own.stored_weights)
    difference: Metrics = {}
    for key, estimate in estimates.items():
        if isinstance(estimate, Undefined):
            difference[key] = difference[f"{key}_interval"] = estimate
        else:
            difference[key] = estimate.value
            difference[f"{key}_interval"] = too_few or estimate.interval()
    outcome, deciding = "unclear", estimates[metric]
    told = deciding if isinstance(deciding, Estimate) and not too_few else None
    if told is not None:
        low, high = told.interval(miss or _MISS)
        if low > 0 or high < 0:
            outcome = "better" if (low > 0) == (metric == "auc") else "worse"
    sides = {
        role: accumulator.metrics() for role, accumulator in zip(ROLES, accumulators, strict=True)
    }
    metrics = {"outcome": outcome, "rows": sides["baseline"]["rows"]}
    if options.requirements:
        counts = all(model.weights_are_counts for model in models)
        metrics["breaches"] = gate.breaches(told, metric, rows, counts, options, miss)
    return metrics | {"difference": settled(difference)} | sides, accumulators


def _differences(
    models: Sequence[TrainedModel],
    accumulators: Sequence[MetricAccumulator],
    rows: PairedRows,
    loss_key: str,
) -> tuple[dict[str, Estimate | Undefined], Undefined | None]:
    """Candidate less baseline for each metric, and why they have no interval, if they have none."""
    counts = all(model.weights_are_counts for model in models)
    labels, weights = rows.labels, rows.weights
    estimates: dict[str, Estimate | Undefined] = {}
    if models[0].loss.binary:
        clicked = labels > 0
        clicks, others = (effective_rows(weights[own], counts) for own in (clicked, ~clicked))
        if clicks and others:
            estimates["auc"] = auc_difference(clicked, *rows.outcomes, weights, counts)
        else:
            estimates["auc"] = ONLY_CLICKS if clicks else NO_CLICK
        fewest, needed = min(clicks, others), "clicks and as many non-clicks"
    else:
        fewest, needed = effective_rows(weights, counts), "rows"

    changes = _loss_changes(accumulators, rows)
    if isinstance(changes, Undefined):
        estimates[loss_key] = changes
    else:
        if not (known := ~np.isnan(changes) & (weights > 0)).all():
            changes, weights = changes[known], weights[known]
        estimates[loss_key] = weighted_mean(changes, weights, counts) if known.any() else NO_WEIGHT
        fewest = min(fewest, effective_rows(weights, counts))
    too_few = Undefined(f"an interval needs {_FEWEST_ROWS} {needed}")
    return estimates, too_few if round(fewest, 6) < _FEWEST_ROWS else None


def _loss_changes(accumulators: Sequence[MetricAccumulator], rows: PairedRows) -> Array | Undefined:
    changes = np.zeros(len(rows.labels))
    for piece in pieces(len(changes)):
        for sign, accumulator, outcomes in zip((-1, 1), accumulators, rows.outcomes, strict=True):
            losses = accumulator.row_losses(rows.labels[piece], outcomes[piece])
            if isinstance(losses, Undefined):
                return losses
            changes[piece] += sign * losses
    return changes


def _verdict(metrics: Metrics) -> str:
    metric, difference = metrics["metric"], metrics["difference"]
    name, bounds = wording.NAMES[metric], difference[f"{metric}_interval"]
    if bounds is None:
        return f"The models cannot be told apart: {difference['undefined'][f'{metric}_interval']}."
    if bounds == [0, 0]:
        verdict = f"The candidate is no better than the baseline: its {name} is the same"
    else:
        change, span = wording.change(metric, difference, difference)
        judged = _JUDGED[metrics["outcome"]]
        verdict = f"The candidate {judged}: {name} changes by {change} (95% interval {span})"
    parts = metrics.get("segments", [])
    if worse := sum(part["outcome"] == "worse" for part in parts):
        link = "and" if metrics["outcome"] == "worse" else "but"
        verdict += f", {link} it is worse in {worse:,} of {len(parts):,} segments"
    return verdict + "."
