"""A model whose probabilities are fitted to held-out rows."""

import dataclasses
import logging

import numpy as np

from ctrlr.config.encode import DataOptions
from ctrlr.errors import DataError, ModelError
from ctrlr.evaluation.model_scores import ModelScores
from ctrlr.features.dataset import Data
from ctrlr.metrics.accumulators import ClickAccumulator
from ctrlr.metrics.calibration import Calibration
from ctrlr.metrics.fitting import fit_isotonic, fit_platt
from ctrlr.metrics.ranking import Ranking
from ctrlr.metrics.results import Metrics
from ctrlr.metrics.scales import Scale
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.progress import Progress, silent

log = logging.getLogger(__name__)

_FITS = {"platt": fit_platt, "isotonic": fit_isotonic}
# Fewer clicks than this leave the overall rate uncertain by 10%, or an isotonic curve coarse.
_ENOUGH_CLICKS = {"platt": 100, "isotonic": 1_000}


def calibrate_model(
    model: TrainedModel, data: Data, method: str, options: DataOptions, progress: Progress = silent
) -> tuple[TrainedModel, Metrics]:
    """The calibrated model, in place of any earlier calibration, and what `--json` prints."""
    if not model.loss.binary:
        raise ModelError(
            f"Only a click model can be calibrated, not one with {model.options.loss} loss."
        )
    scores = ModelScores(
        dataclasses.replace(model, calibration=None), data, options, progress=progress
    )
    sampled = scores.negatives_kept < 1
    counts = model.weights_are_counts and not sampled
    if sampled:
        log.info(
            "Each non-click is weighted by %g, to undo the sampling.", 1 / scores.negatives_kept
        )
    accumulator = ClickAccumulator(counts=counts)
    for batch in scores:
        weights = batch.weights
        if sampled:
            restored = np.where(batch.labels > 0, 1, 1 / scores.negatives_kept)
            weights = restored if weights is None else restored * weights
        accumulator.add(batch.labels, batch.scores, weights)
    ranking = accumulator.ranking()
    fewest = min(each.effective_rows for each in ranking)
    if not fewest:
        raise DataError("calibrating needs both clicks and non-clicks.", scores.name)
    if fewest < _ENOUGH_CLICKS[method]:
        log.warning(
            "the rarer class has only %.0f rows, so this calibration is rough. Give it %s or more.",
            fewest,
            f"{_ENOUGH_CLICKS[method]:,}",
        )
    calibration = _FITS[method](ranking)
    if calibration.slope <= 0 or len(set(calibration.logits)) == 1:
        log.warning(
            "on these rows the model is no better than chance, so calibration %s its ranking.",
            "reverses" if calibration.slope < 0 else "flattens",
        )
    if model.calibration is not None:
        log.info("This replaces the model's earlier calibration.")
    scale = Scale.LOGIT if model.gives_probabilities else Scale.MARGIN
    metrics = {
        "calibration": calibration.stored(),
        "before": _metrics(ranking, model.calibration, ClickAccumulator(scale, counts=counts)),
        "after": _metrics(ranking, calibration, ClickAccumulator(counts=counts)),
    }
    return dataclasses.replace(model, calibration=calibration, test_rows=()), metrics


def _metrics(
    ranking: Ranking, calibration: Calibration | None, accumulator: ClickAccumulator
) -> Metrics:
    for label, own in zip((1, 0), ranking, strict=True):
        margins = own.scores if calibration is None else calibration.apply(own.scores)
        accumulator.add(np.full(len(margins), label, np.int8), margins, own.weights)
    return accumulator.metrics()
