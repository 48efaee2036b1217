"""Every metric for scored rows: those of a model on data, of a file, or in memory."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ctrlr.config.encode import DataOptions
from ctrlr.config.options import flag_of
from ctrlr.config.scoring import EvalOptions, ScoreOptions
from ctrlr.errors import DataError, UsageError, about, event_of, quoted
from ctrlr.evaluation.scores import (
    GROUPS,
    KeptRows,
    Keys,
    ModelScores,
    accumulator_for,
    group_name,
    segment_metrics,
    segments,
    with_groups,
)
from ctrlr.features.dataset import Data
from ctrlr.io.inputs import Input, fraction_read, replayable
from ctrlr.io.scores import ScoredRows, ScoreLines, read_score_table
from ctrlr.metrics.accumulators import ClickAccumulator, MetricAccumulator
from ctrlr.metrics.results import CLIP, Metrics, Scale
from ctrlr.models.trained import TrainedModel
from ctrlr.registry import LOSSES
from ctrlr.runtime.progress import Progress, silent

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics  # just what `eval --json` prints
    accumulator: MetricAccumulator  # of all rows, for the curves of a report
    event: str  # what a positive label is called
    importance: Metrics | None = None  # of the columns, for a report too


def evaluate_model(
    model: TrainedModel,
    data: Data,
    options: EvalOptions,
    data_options: DataOptions,
    progress: Progress = silent,
    for_report: bool = False,
) -> Evaluation:
    """With several labels, the first one's figures also stand at the top."""
    data = replayable(data, data_options.resources) if model.heads else data
    found = _evaluate_label(model, data, options, data_options, progress, for_report)
    if model.label_count > 1:
        labels = {model.outputs[0]: dict(found.metrics)}
        for place, name in enumerate(model.outputs[1 : model.label_count], 1):
            own = dataclasses.replace(model, judged=place)
            labels[name] = _evaluate_label(own, data, options, data_options, progress).metrics
        found.metrics["labels"] = labels
    if len(model.outputs) > model.label_count and (
        value := _value_metrics(model, data, data_options)
    ):
        found.metrics["value"] = value
    return found


def _value_metrics(model: TrainedModel, data: Data, options: DataOptions) -> Metrics | None:
    """None if no conversion has its value. One that lacks it is left out of the errors."""
    model = dataclasses.replace(model, judged=model.label_count)
    accumulator, sums = LOSSES["squared"].accumulator(()), np.zeros(4)
    for rows in ModelScores(model, data, options):
        own, worth = rows.targets.of_output(model.joint.valued), rows.targets.labels
        known, expected = ~(own.clicked & np.isnan(worth)), np.exp(rows.scores)
        targets = own._replace(labels=np.nan_to_num(worth) * own.clicked).take(known)
        accumulator.add(targets, expected[known])
        weights = own.dense_weights
        sums[:3] += np.array([expected, own.clicked, own.clicked & known]) @ weights
        sums[3] += targets.labels @ targets.dense_weights
    if not sums[3]:
        return None
    ratio = float(sums[0] * sums[2] / sums[1] / sums[3])
    return {**accumulator.metrics(), "predicted_over_actual": ratio}


def _evaluate_label(
    model: TrainedModel,
    data: Data,
    options: EvalOptions,
    data_options: DataOptions,
    progress: Progress,
    for_report: bool = False,
) -> Evaluation:
    check_options(model, options)
    named, sampler = [name for name in (*options.by, options.group) if name], None
    is_derived = bool(model.encoder and model.encoder.derivation)
    if for_report:
        from ctrlr.evaluation import importance  # it loads pyarrow

        if is_derived:
            data = replayable(data, data_options.resources)
        else:
            sampler = importance.sampler_for_report(model, data, data_options)
    columns = named + (sampler.columns if sampler else [])
    scores = ModelScores(model, data, data_options, columns, progress)
    batches = sampler.watch(scores, named) if sampler else scores
    found = _evaluate(batches, lambda: accumulator_for(model, options), options, model.event)
    _warn_if_unmet(data_options.read.positive_label or model.positive_label, found)
    if found.metrics.get("group") == GROUPS:
        found.metrics["group"] = group_name(model)
    found.metrics["unseen_entries"] = scores.stream.unseen
    if scores.learned:
        found.metrics["learned_from_these_rows"] = True
    if unknown := found.metrics.get("unknown_label_rows"):
        log.warning(
            f"{unknown:,} rows have a label that the model does not know. They count as missed, "
            "and are left out of the log loss."
        )
    if for_report and is_derived:
        measured = importance.column_importance(model, data, data_options)
        return dataclasses.replace(found, importance=measured)
    if sampler:
        try:
            measured = importance.importance_in(sampler, model, data_options, scores.name, progress)
            return dataclasses.replace(found, importance=measured)
        except DataError as error:
            log.warning("the report leaves out the columns' importance. %s", error)
    return found


def check_options(model: TrainedModel, options: EvalOptions) -> None:
    if not model.loss.binary:
        for name in ("threshold", "at", "group"):
            if getattr(options, name) is not None:
                loss = model.options.loss
                raise UsageError(f"{flag_of(name)} is for click models, not for {loss} loss.")
    if model.gives_probabilities:
        _check_threshold(options)


def evaluate_score_files(
    inputs: Sequence[Input],
    scoring: ScoreOptions,
    options: EvalOptions,
    data_options: DataOptions,
    progress: Progress = silent,
) -> Evaluation:
    """Lines of `label score [weight]` or, if `scoring` names its columns, a table."""
    keys = [name for name in (*options.by, options.group) if name]
    batches: Iterable[ScoredRows]
    if data_options.read.weighted:
        raise UsageError("--weighted is for LibSVM rows. A third cell, or --weight, weighs scores.")
    if scoring.label:
        batches = read_score_table(inputs, scoring, data_options, keys)
    elif keys:
        raise UsageError("--by and --group need a table: name its --label and --score columns.")
    else:
        batches = ScoreLines(inputs, data_options.read, not scoring.margin, data_options.threads)

    def watched() -> Iterator[ScoredRows]:
        rows = 0
        for batch in batches:
            rows += len(batch.scores)
            progress("reading", rows, fraction_read(inputs))
            yield batch

    found = evaluate_clicks(watched(), scoring.margin, options, event_of(scoring.label))
    _warn_if_unmet(data_options.read.positive_label, found)
    return found


def _warn_if_unmet(positive_label: str | None, found: Evaluation) -> None:
    """With a named click, every other label passes as a non-click, a mistyped one too."""
    if positive_label is not None and found.metrics.get("positives") == 0:
        log.warning(
            f"no row has the label {quoted(positive_label)}, which marks a positive. If these "
            "rows use another, name it with --positive-label."
        )


def _check_threshold(options: EvalOptions) -> None:
    if not 0 <= (options.threshold or 0) <= 1:
        raise UsageError(f"--threshold is a probability from 0 to 1, not {options.threshold:g}.")


def evaluate_clicks(
    batches: Iterable[ScoredRows], margin: bool, options: EvalOptions, event: str = "click"
) -> Evaluation:
    """The scores are probabilities or, given `margin`, logits."""
    _check_threshold(options)
    scale = Scale.LOGIT if margin else Scale.PROBABILITY
    new_accumulator = functools.partial(ClickAccumulator, scale, options.threshold, options.at)
    found = _evaluate(batches, new_accumulator, options, event)
    assert isinstance(found.accumulator, ClickAccumulator)
    clicks, others = found.accumulator.ranking()
    if not margin and ((clicks.scores[:1] < CLIP).any() or (others.scores[-1:] > 1 - CLIP).any()):
        cause = about(event, "a click has probability 0, or a non-click 1.")
        log.warning(
            f"{cause} The log loss would be infinite, so it takes probabilities as at least "
            f"{CLIP:.2g} from both."
        )
    return found


def _evaluate(
    batches: Iterable[ScoredRows],
    new_accumulator: Callable[[], MetricAccumulator],
    options: EvalOptions,
    event: str,
) -> Evaluation:
    """Rows are kept whole only if they are to be grouped."""
    accumulator, group = new_accumulator(), options.group
    binary = isinstance(accumulator, ClickAccumulator)
    kept = KeptRows((*options.by, group), binary)
    for batch in batches:
        if binary and not group and not accumulator.rows and GROUPS in batch.keys:
            kept.keys[GROUPS], group = Keys(), GROUPS
        elif GROUPS in kept.keys and GROUPS not in batch.keys:  # unasked, every row must have one
            del kept.keys[GROUPS]
            group = None
        outcomes = accumulator.outcomes(batch.targets, batch.scores)
        accumulator.add_outcomes(batch.targets, outcomes)
        if kept.keys:
            kept.add(batch, outcomes)
    metrics = accumulator.metrics()
    if not kept.keys:
        return Evaluation(metrics, accumulator, event)

    targets, outcomes = kept.arrays()
    numbered = {name: keys.numbered() for name, keys in kept.keys.items()}
    if group:
        targets = targets._replace(groups=numbered[group][0])
        metrics = with_groups(metrics, targets, outcomes) | {"group": group}
    parts = []
    for heading, rows in segments({name: numbered[name] for name in options.by}, targets.weights):
        part, own = new_accumulator(), (targets.take(rows), outcomes[rows])
        part.add_outcomes(*own)
        parts.append(heading | (with_groups(part.metrics(), *own) if group else part.metrics()))
    return Evaluation(metrics | segment_metrics(options.by, parts), accumulator, event)
