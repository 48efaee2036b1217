"""A model whose probabilities are fitted to held-out rows."""

import dataclasses
import logging
import math

import numpy as np
from scipy.optimize import isotonic_regression, minimize

from ctrlr import limits
from ctrlr.config.encode import DataOptions
from ctrlr.data.block import Targets
from ctrlr.errors import DataError, ModelError, about
from ctrlr.evaluation.scores import ModelScores
from ctrlr.features.dataset import Data
from ctrlr.io.inputs import replayable
from ctrlr.metrics.accumulators import ClickAccumulator
from ctrlr.metrics.calibration import Calibration
from ctrlr.metrics.ranking import Ranking, run_starts
from ctrlr.metrics.results import Metrics, Scale, sigmoid
from ctrlr.models.trained import Joint, TrainedModel
from ctrlr.runtime.arrays import Array, bits_at
from ctrlr.runtime.progress import Progress, silent
from ctrlr.training.tidying import usual_copies

log = logging.getLogger(__name__)

_FLOAT32_REACH = 1e37
# Fewer clicks than this leave the overall rate uncertain by 10%, or an isotonic curve coarse.
_ENOUGH_CLICKS = {"platt": 100, "isotonic": 1_000}


def fit_platt(ranking: Ranking) -> Calibration:
    """Logistic regression on the margin.

    As in Platt (1999), the labels are moved in by one row's worth, so that the slope stays
    finite where the margins part the classes.
    """
    margins, clicks, others = _ascending(ranking)
    click_rows, other_rows = (each.effective_rows for each in ranking)
    hits = clicks * (click_rows + 1) / (click_rows + 2) + others / (other_rows + 2)
    total = ranking.clicks.weight + ranking.others.weight
    hits, weights = hits / total, (clicks + others) / total
    base_logit = math.log(hits.sum() / (weights - hits).sum())
    if len(margins) == 1:
        return Calibration("platt", 1.0, base_logit - float(margins[0]))

    centre = float((weights * margins).sum())
    deviation = math.sqrt((weights * (margins - centre) ** 2).sum()) or 1.0
    standard = (margins - centre) / deviation

    def value_and_grad(line: Array) -> tuple[float, Array]:
        logits = line[0] * standard + line[1]
        if_click, if_not = Scale.LOGIT.log_losses(logits)
        errors = weights * sigmoid(logits) - hits
        value = float((hits * if_click + (weights - hits) * if_not).sum())
        return value, np.array([(errors * standard).sum(), errors.sum()])

    line = minimize(value_and_grad, [0.0, base_logit], jac=True, method="BFGS", tol=1e-12).x
    slope = float(line[0]) / deviation
    return Calibration("platt", slope, float(line[1]) - slope * centre)


def fit_isotonic(ranking: Ranking) -> Calibration:
    """Isotonic regression, with a knot at the mean margin of each of its steps.

    Lines between those knots keep the order of the rows within a step, which level steps would
    lose. One made-up click at the bottom and one non-click at the top keep every rate off 0 and 1.
    """
    margins, clicks, others = _ascending(ranking)
    clicks[0] += ranking.clicks.weight / ranking.clicks.effective_rows
    others[-1] += ranking.others.weight / ranking.others.effective_rows
    weights = clicks + others
    starts = isotonic_regression(clicks / weights, weights=weights).blocks[:-1]
    starts = starts[:: math.ceil(len(starts) / limits.CALIBRATION_KNOTS)]
    moments = np.add.reduceat(weights * margins, starts) / np.add.reduceat(weights, starts)
    # Exports compute in float32, and divide by the distance between knots.
    knots = np.clip(moments, -_FLOAT32_REACH, _FLOAT32_REACH).astype(np.float32)
    apart = run_starts(np.maximum.accumulate(knots))
    starts, places = starts[apart], knots[apart].tolist()
    odds = np.add.reduceat(clicks, starts) / np.add.reduceat(others, starts)
    logits = np.maximum.accumulate(np.log(odds)).tolist()
    if len(places) == 1:
        places, logits = [0.0, 1.0], logits * 2
    return Calibration("isotonic", margins=tuple(places), logits=tuple(logits))


def _ascending(ranking: Ranking) -> Array:
    """Three rows: the distinct margins, and the weight of each class at them."""
    pieces = [np.stack((each.scores, each.clicks.at, each.others.at)) for each in ranking.walk()]
    return np.hstack([piece[:, ::-1] for piece in reversed(pieces)])


def calibrate_model(
    model: TrainedModel, data: Data, method: str, options: DataOptions, progress: Progress = silent
) -> tuple[TrainedModel, Metrics]:
    """The calibrated model, in place of any earlier calibration, and what `--json` prints."""
    data = replayable(data, options.resources) if model.heads else data
    bare = dataclasses.replace(model, calibration=None, joint=Joint()).with_members(_uncalibrated)
    members, found = [model, *model.heads], []
    for place, each in enumerate(members[: model.label_count]):
        own = dataclasses.replace(bare, judged=place)
        members[place], metrics = _calibrate_label(each, own, data, method, options, progress)
        found.append(metrics)
    labels = {"labels": dict(zip(model.outputs, found, strict=False))} if found[1:] else {}
    return dataclasses.replace(members[0], heads=tuple(members[1:])), found[0] | labels


def _uncalibrated(model: TrainedModel) -> TrainedModel:
    return dataclasses.replace(model, calibration=None).with_members(_uncalibrated)


def _calibrate_label(
    model: TrainedModel,
    uncalibrated: TrainedModel,
    data: Data,
    method: str,
    options: DataOptions,
    progress: Progress,
) -> tuple[TrainedModel, Metrics]:
    """`model` is the head for the label that the other scores."""
    if not model.loss.binary:
        loss = model.options.loss
        raise ModelError(f"Only a click model can be calibrated, not one with {loss} loss.")
    data, copies = usual_copies(uncalibrated, data, options)
    scores = ModelScores(uncalibrated, data, options, progress=progress)
    counts = model.weights_are_counts and scores.negatives_kept == 1
    accumulator = ClickAccumulator(counts=counts)
    for batch in scores:
        kept = slice(None) if copies is None else ~bits_at(copies, scores.numbers)
        accumulator.add(batch.targets.take(kept), batch.scores[kept])
    if scores.learned:
        cause = "the model learned from these rows, so a calibration would make it overconfident."
        raise DataError(f"{cause} Give rows that it has not seen.", scores.name)
    ranking = accumulator.ranking()
    fewest = min(each.effective_rows for each in ranking)
    if not fewest:
        cause = about(model.event, "calibrating needs both clicks and non-clicks.")
        raise DataError(cause, scores.name)
    if fewest < _ENOUGH_CLICKS[method]:
        log.warning(
            f"the rarer class has only {fewest:.0f} rows, so this calibration is rough. "
            f"Give it {_ENOUGH_CLICKS[method]:,} or more."
        )
    calibration = fit_platt(ranking) if method == "platt" else fit_isotonic(ranking)
    if calibration.slope <= 0 or len(set(calibration.logits)) == 1:
        does = "reverses" if calibration.slope < 0 else "flattens"
        log.warning(
            f"on these rows the model is no better than chance, so calibration {does} its ranking."
        )
    if model.calibration is not None:
        log.info("This replaces the model's earlier calibration.")
    scale = Scale.LOGIT if model.gives_probabilities else Scale.MARGIN
    metrics = {
        "calibration": calibration.stored(),
        "before": _metrics(ranking, model.calibration, ClickAccumulator(scale, counts=counts)),
        "after": _metrics(ranking, calibration, ClickAccumulator(counts=counts)),
    }
    plain = _metrics(ranking, None, ClickAccumulator()) if model.calibration else metrics["before"]
    rates = plain.get("mean_prediction") or 0, plain["ctr"]
    shifts = model.loss.log_odds and all(0 < rate < 1 for rate in rates)
    history = dataclasses.replace(model.history, calibrated_rates=rates if shifts else None)
    calibrated = dataclasses.replace(model, calibration=calibration, history=history, test_rows=())
    if model.plain:
        calibrated.plain = dataclasses.replace(model.plain, calibration=calibration)
    return calibrated, metrics


def _metrics(
    ranking: Ranking, calibration: Calibration | None, accumulator: ClickAccumulator
) -> Metrics:
    for label, own in zip((1, 0), ranking, strict=True):
        margins = own.scores if calibration is None else calibration.apply(own.scores)
        accumulator.add(Targets(np.full(len(margins), label, np.int8), own.weights), margins)
    return accumulator.metrics()
