"""`check`: a new log, held against the profile of those that a model learned from."""

from collections.abc import Sequence
from dataclasses import replace

from ctrlr.config.common import ClusterOptions
from ctrlr.config.encode import DataOptions, column_key
from ctrlr.config.options import suggestion
from ctrlr.config.train import CheckOptions
from ctrlr.data.block import RowSpec
from ctrlr.data.profile import LogProfile, past_of
from ctrlr.errors import ModelError, UsageError, quoted
from ctrlr.features.dataset import is_raw, open_for_scoring, sampled
from ctrlr.features.logs import absent_columns, rereadable
from ctrlr.features.sidecar import find_sidecar
from ctrlr.io.inputs import Input
from ctrlr.models.base import needs_of
from ctrlr.models.trained import TrainedModel
from ctrlr.monitoring.drift import CheckResult, Finding, find_changes
from ctrlr.monitoring.profile import sampled_rows, summarized, unseen_shares
from ctrlr.monitoring.statistics import LabelTotals, StatsCollector
from ctrlr.runtime.progress import Progress, silent
from ctrlr.training.tidying import usual_copies

_NO_PROFILE = (
    "The model has no profile to hold a log against. It gains one at its next "
    "`ctrlr train --resume`, unless it has --no-profile."
)
_EXPORTED = "A serving export has no profile. Give the model that it was exported from."


def check_log(
    model: TrainedModel,
    inputs: Sequence[Input],
    options: CheckOptions,
    data_options: DataOptions,
    place: ClusterOptions,
    progress: Progress = silent,
) -> CheckResult:
    if not model.profile:
        raise ModelError(_EXPORTED if model.is_frozen else _NO_PROFILE)
    columns = model.encoder.columns if model.encoder else ()
    for name in options.unchecked:
        if column_key(name) not in map(column_key, columns):
            hint = suggestion(name, columns)
            raise UsageError(f"--unchecked: the model has no column {quoted(name)}.{hint}")
    read, files = data_options.read, len(inputs)
    labelled, missing = not read.no_labels, list[str]()
    if model.encoder is not None and is_raw(inputs[0], data_options):
        inputs = [rereadable(each, data_options) for each in inputs]
        absent = absent_columns(inputs, data_options, model.encoder)
        labelled = labelled and model.encoder.options.label not in absent
        missing = [x for x in absent if labelled or x not in model.encoder.options.label_names]
    elif sidecar := find_sidecar(inputs[0]):
        labelled = sidecar.data.labelled
    if missing:
        found = [Finding("missing", name, f"{quoted(name)} is missing.", 10) for name in missing]
        return CheckResult(None, found, [], ["Nothing else was checked."])

    read = read.replace(positive_label=read.positive_label or model.positive_label)
    data_options, stats = data_options.replace(read=read), StatsCollector()
    needs = RowSpec(needs_of(model.options, labelled).labels, observer=stats)
    given, stats.copies = usual_copies(model, inputs, data_options) if labelled else (inputs, None)
    if (copies := stats.copies) is not None:
        from ctrlr.training.rearranging import Rearranger

        data_options = data_options.replace(tidying=Rearranger(data_options.resources, 0, copies))
    data = open_for_scoring(given, data_options, needs, model.encoder)
    if labelled:
        data = sampled(data, data_options, needs, seed=0)  # for --negatives-kept
    heads = {n: LabelTotals() for n in range(1, model.label_count) if labelled}
    is_plain = not (model.encoder and model.encoder.options.outcomes_flag()) and not read.lookup
    if place.wanted and copies is None and is_plain:
        from ctrlr.distributed.scoring import collect_on_cluster
        from ctrlr.distributed.shards import Reading

        reading = Reading(data_options, RowSpec(needs.labels), model.encoder)
        stats = collect_on_cluster(inputs, reading, place)
    else:
        rows = 0
        for block in data.source.blocks():
            stats.totals.add(block.targets.labels, block.targets.weights)
            for output, totals in heads.items():
                totals.add(*block.targets.of_output(output)[:2])
            progress("checking", rows := rows + block.rows, data.source.fraction_read())
    period = stats.totals.period(model, files, data.negatives_kept if labelled else 1, labelled)
    sample = stats.sample
    if model.encoder is not None and sample.rows_seen:
        unseen = unseen_shares(model, sampled_rows(sample, model.encoder))
        period = summarized(period, sample, model.encoder).with_unseen(unseen)
    others = [
        each
        for n, totals in heads.items()
        if (head := replace(model.heads[n - 1], judged=n)).profile
        for each in find_changes(totals.period(head, files, 1), head, options)
        if each.check == "label" and each.fails
    ]
    return _judged(period, model, options, labelled, others)


def _judged(
    period: LogProfile,
    model: TrainedModel,
    options: CheckOptions,
    labelled: bool,
    others: list[Finding],
) -> CheckResult:
    """`others` are the findings of further labels."""
    found, unchecked = others + find_changes(period, model, options), []
    if not labelled:
        unchecked.append("It has no labels, so they were not checked.")
        if model.weights_are_counts:
            found = [each for each in found if each.check != "rows"]
            unchecked.append("Nor was its size, which is counted in impressions.")
    if not (period.columns and any(each.columns for each in model.profile)):
        unchecked.append("Columns were not checked: that needs raw logs, in training and here.")
    elif new := [each.name for each in period.columns if not past_of(model.profile, each.name)]:
        names = quoted(new[0]) + f" and {len(new) - 1:,} more" * (len(new) > 1)
        unchecked.append(f"The profile lacks {names}. It gains every column at the next --resume.")
    failing = [each for each in found if each.fails]
    return CheckResult(period, failing, found[len(failing) :], unchecked)
