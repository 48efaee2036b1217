"""What follows a run of training: its log is checked and joins the profile, and features go."""

import dataclasses
import logging
from collections.abc import Mapping

import numpy as np

from ctrlr.data.feature_map import FIRST_FEATURE
from ctrlr.data.profile import Period, past_of, with_period
from ctrlr.evaluation.findings import find_changes, period_of
from ctrlr.features.summaries import sampled_rows, sort_if_shuffled, summarize
from ctrlr.inference.column_use import late_unseen_shares, reliance, unseen_shares
from ctrlr.io.inputs import Matrix, name_of
from ctrlr.models.trained import TrainedModel
from ctrlr.training.job import Job
from ctrlr.training.pruning import prune, prunes
from ctrlr.training.record import RunRecord

log = logging.getLogger(__name__)

_SHOWN = 8


def after_run(model: TrainedModel, job: Job) -> None:
    record, period = job.record, None
    if not model.options.profile:
        model.profile = ()
    elif record.totals.runs and not isinstance(job.data, Matrix):  # one may be a mini-batch
        period = _learned_period(model, record, len(job.inputs) or 1)
        _warn_of_changes(model, period, job)
    if not prunes(model.options):
        model.usage = None
    dropped = prunes(model.options) and prune(model, record.counts, record.sample.rows_seen > 0)
    if period is None:
        return
    if dropped and period.columns and model.encoder is not None:
        # What was dropped will seem new in the next log.
        shares = unseen_shares(model, sampled_rows(record.sample, model.encoder)[1])
        period = period.with_unseen(
            {each.name: max(each.unseen, shares.get(each.name, 0)) for each in period.columns}
        )
    model.profile = with_period(model.profile, period)


def _learned_period(model: TrainedModel, record: RunRecord, files: int) -> Period:
    period = period_of(record.totals, model, files, model.negatives_kept)
    run_marks, row_marks = record.marker.marks()
    period = dataclasses.replace(period, run_marks=run_marks, row_marks=row_marks)
    if model.encoder is None or not record.sample.rows_seen:
        return period
    in_order = not sort_if_shuffled(record.sample, model.encoder) and record.in_order
    batch, block = sampled_rows(record.sample, model.encoder)
    columns = summarize(batch, model.encoder)
    relied = reliance(model, block, [column.name for column in columns])
    columns = [dataclasses.replace(each, reliance=relied[each.name]) for each in columns]
    period = dataclasses.replace(period, sampled=batch.rows, columns=tuple(columns))

    # All is new in a column's first period, so there the end of it is held against the rest.
    unseen = late_unseen_shares(model, block, in_order)
    if before := model.history.features_before:
        known = np.arange(model.features.count) < before + FIRST_FEATURE
        unseen |= _of_older_columns(unseen_shares(model, block, known), model)
    return period.with_unseen(unseen)


def _of_older_columns(shares: Mapping[str, float], model: TrainedModel) -> Mapping[str, float]:
    if not any(period.columns for period in model.profile):
        return shares
    return {name: share for name, share in shares.items() if past_of(model.profile, name)}


def _warn_of_changes(model: TrainedModel, period: Period, job: Job) -> None:
    found = find_changes(period, model, job.options.check) if model.profile else []
    messages = [each.message for each in found if each.fails]
    name = name_of(job.inputs) if job.inputs else "the table"
    for message in messages[:_SHOWN]:
        log.warning("%s: it is unlike the logs learned before. %s", name, message)
    if len(messages) > _SHOWN:
        log.warning("`ctrlr check` lists %d more changes.", len(messages) - _SHOWN)
