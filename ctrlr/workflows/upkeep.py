"""What follows a run of training: its log is checked and joins the profile, and features go."""

import dataclasses
import logging

from ctrlr.data.profile import Period, with_period
from ctrlr.evaluation.findings import find_changes, period_of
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
    if dropped and period.columns:
        from ctrlr.workflows.column_profile import after_pruning

        period = after_pruning(period, model, record)
    model.profile = with_period(model.profile, period)


def _learned_period(model: TrainedModel, record: RunRecord, files: int) -> Period:
    period = period_of(record.totals, model, files, model.negatives_kept)
    run_marks, row_marks = record.marker.marks()
    period = dataclasses.replace(period, run_marks=run_marks, row_marks=row_marks)
    if model.encoder is None or not record.sample.rows_seen:
        return period
    from ctrlr.workflows.column_profile import with_columns  # LibSVM needs none of its imports

    return with_columns(period, model, record)


def _warn_of_changes(model: TrainedModel, period: Period, job: Job) -> None:
    found = find_changes(period, model, job.options.check) if model.profile else []
    messages = [each.message for each in found if each.fails]
    name = name_of(job.inputs) if job.inputs else "the table"
    for message in messages[:_SHOWN]:
        log.warning("%s: it is unlike the logs learned before. %s", name, message)
    if len(messages) > _SHOWN:
        log.warning("`ctrlr check` lists %d more changes.", len(messages) - _SHOWN)
