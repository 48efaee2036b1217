"""`train` and `tune`: from options and data to a saved model, on one machine or on a cluster."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from threadpoolctl import threadpool_limits

from ctrlr import limits
from ctrlr.config.encode import DataOptions
from ctrlr.config.files import format_config, is_unedited, signed
from ctrlr.config.options import assigned
from ctrlr.config.train import FitOptions, TrainOptions, TuneOptions
from ctrlr.data.block import Block
from ctrlr.data.profile import with_period
from ctrlr.errors import DataError, UsageError
from ctrlr.features.dataset import Data, inputs_in
from ctrlr.io.inputs import Input, Matrix, name_of, paths_of, replayable
from ctrlr.models.base import model_of
from ctrlr.models.trained import TrainedModel
from ctrlr.monitoring.diagnostics import ColumnChecks, Diagnostics, warn_of_drift
from ctrlr.monitoring.statistics import StatsCollector
from ctrlr.optim.base import Candidate, Grid
from ctrlr.persistence.container import MODEL_FILE
from ctrlr.persistence.model_file import save_model
from ctrlr.rules import resolved, search_flag
from ctrlr.runtime.files import atomic_output, is_stream, temporary_file
from ctrlr.runtime.outputs import Guard, OutputKind, head_of, is_foreign
from ctrlr.runtime.progress import Observer, Observers, Progress, silent
from ctrlr.runtime.threads import ordered_map
from ctrlr.search.defaults import finishing, lasting_picks, log_picked, new_model
from ctrlr.search.evaluate import Trial
from ctrlr.training import resume, retries
from ctrlr.training.checkpoints import Checkpoints, checkpoint_path, discard_checkpoint
from ctrlr.training.fit import RemoteData, fit
from ctrlr.training.heads import KeptData, for_output
from ctrlr.training.pipeline import TrainingData, assemble, open_data, watched_metric
from ctrlr.training.prune import prune
from ctrlr.training.tidying import tidily

log = logging.getLogger(__name__)


def train(
    data: Data,
    options: FitOptions,
    valid: Data | None = None,
    resumed: TrainedModel | None = None,
    output: str | None = None,
    observers: Sequence[Observer] = (),
    progress: Progress = silent,
    guard: Guard = Guard(),
    reload: Callable[[], TrainedModel] | None = None,
) -> TrainedModel:
    """Saves the model if `output` is given.

    One that is resumed is changed in place. `reload` gives it as it was, which spares a pass.
    """
    guard, model_file = _check_paths(data, valid, output, options.data, guard), _file_of(output)
    at = resumed.checkpoint if resumed else None
    # A lost cluster leaves a checkpoint unasked.
    leaves_checkpoint = at or options.run.checkpoint_every or options.cluster.wanted
    if leaves_checkpoint and model_file:
        guard.check(checkpoint_path(model_file), MODEL_FILE)
    asked = options
    options = unprepared = resolved(options, resumed)
    if resumed is not None:
        data, again = retries.to_learn(resumed, data, options, asked)
        if data is None:
            if options.data.read.lookup:
                resumed = resume.with_newer_tables(resumed, options.data.read)
            if output is not None:
                save_model(resumed, output)
            return resumed
        options = resume.prepared(resumed, options, data, valid is not None, again)
    every, seen_by = options.run.checkpoint_every, Observers(observers, progress)
    checkpoints = None if every is None else Checkpoints(model_file, every, at is not None)

    def attempt(rows: Data, reading: DataOptions) -> TrainedModel:
        fit_all = functools.partial(_fit_all, resumed, model_file, checkpoints, until_saved)
        held_out = valid
        if resumed is None:
            rows, held_out, reading = _settled(rows, valid, options.replace(data=reading), progress)
        if resumed is None and search_flag(options):
            from ctrlr.search.auto import search

            return search(rows, held_out, asked.replace(data=reading), seen_by, fit_all)
        return fit_all(rows, held_out, options.replace(data=reading), seen_by)

    def undo() -> None:
        nonlocal resumed
        if reload and resumed:
            resume.prepared(resumed := reload(), unprepared, data, valid is not None, again)

    with contextlib.ExitStack() as until_saved:
        if at is not None and not at.tidies:
            model = attempt(data, options.data)
        else:
            # A checkpoint must be of the rows as they will be learned in the end.
            can_undo = (reload or not resumed) and not (checkpoints or at)
            encoder = resumed.encoder if resumed else None
            model = tidily(attempt, data, options, encoder, seen_by, undo if can_undo else None)
        if output is not None:
            save_model(model, output)
    if leaves_checkpoint and model_file:
        discard_checkpoint(model_file)
    return model


def _settled(
    data: Data, valid: Data | None, options: FitOptions, progress: Progress
) -> tuple[Data, Data | None, DataOptions]:
    """With what --live and --group leave open decided, and data that can be read again."""
    reading = options.data
    if not (reading.encode.live or reading.encode.group or reading.encode.candidates):
        return data, valid, reading
    from ctrlr.search.live import settled

    reading.encode.check()
    data, valid = (replayable(each, reading.resources) for each in (data, valid))
    return data, valid, reading.replace(encode=settled(data, valid, options, progress))


def _fit_all(
    resumed: TrainedModel | None,
    model_file: str | None,
    checkpoints: Checkpoints | None,
    until_saved: contextlib.ExitStack,
    data: Data,
    valid: Data | None,
    options: FitOptions,
    observers: Observers,
) -> TrainedModel:
    """One run over all rows, with options that are resolved and ask for no search."""
    diagnostics = Diagnostics(options.train)
    observers = observers.plus(checkpoints) if checkpoints else observers
    given = data, valid, options, resumed, observers, diagnostics
    rows: TrainingData | RemoteData
    kept = None
    with contextlib.ExitStack() as stack:
        if options.cluster.wanted:
            from ctrlr.distributed.backend import on_a_cluster

            model, rows = stack.enter_context(on_a_cluster(*given, model_file))
        else:
            rows, kept = stack.enter_context(_read(*given))
            model = resumed or new_model(options.train, rows)
            if resumed is None:
                log_picked(model, rows.head(1)[0])
            model.encoder, model.caps = rows.dataset.encoder, rows.caps
            observers = observers.plus(*finishing(model, rows))
        model.positive_label = options.data.read.positive_label
        if checkpoints:
            until_saved.enter_context(checkpoints.guarding(model))
        diagnostics.after_training(fit(model, rows, observers))
        if kept is not None:
            _fit_members(model, kept, options.train, observers.progress)
    _finalize(model, diagnostics.stats, data, options)
    return model


def _fit_members(
    model: TrainedModel, kept: KeptData, options: TrainOptions, progress: Progress
) -> None:
    """`model` has just learned these rows, with those options."""
    encoder = model.encoder
    assert encoder is not None

    def fitted(job: tuple[int, bool]) -> TrainedModel:
        def view(block: Block) -> Block:
            return for_output(model, output, block if live else encoder.for_member(block, False))

        (output, live), start = job, starts.get(job)
        own = start.options if start else options
        if output == model.label_count:
            own = own.replace(metric="log_loss")
        stats = StatsCollector()
        if (opened := kept.again(view, own, start, Observers([stats]))) is None:
            if start is None:
                raise DataError(
                    "no conversion has a --value. Give more rows.", kept.datasets[0].source.name
                )
            return start
        with opened as rows:
            member = start or new_model(own, rows)
            member.encoder, member.caps = encoder.without_trees(), rows.caps
            member.positive_label = model.positive_label
            fit(member, rows, Observers(finishing(member, rows), progress))
        if live and output < model.label_count:  # `check` holds each label to its rate
            period = stats.totals.period(member, 1, 1)
            member.profile = with_period(member.profile, period) if member.options.profile else ()
            resume.settle_calibration(member, period.mean_label or 0)
        return member

    if outputs := len(encoder.options.outputs) - 1:
        model.joint = kept.joint(model.joint, encoder.options)
    starts = {(n, True): each for n, each in enumerate((model, *model.heads))}
    starts |= {(n, False): each.plain for (n, _), each in starts.items() if each.plain}
    jobs = [(n, True) for n in range(1, 1 + outputs)]
    jobs += [(n, False) for n in range(1 + outputs) if encoder.options.recent]
    threads = min(kept.resources.thread_count, len(jobs))
    kept.resources = kept.resources.replace(memory=kept.resources.memory // threads)
    with threadpool_limits(1):  # solvers set and restore BLAS's threads, which are the process's
        done = dict(zip(jobs, ordered_map(fitted, jobs, threads), strict=True))
    model.heads = tuple(done[n, True] for n in range(1, 1 + outputs))
    for output, each in enumerate((model, *model.heads)):
        each.plain = done.get((output, False))


@contextlib.contextmanager
def _read(
    data: Data,
    valid: Data | None,
    options: FitOptions,
    start: TrainedModel | None,
    observers: Observers,
    diagnostics: Diagnostics,
) -> Iterator[tuple[TrainingData, KeptData | None]]:
    """The rows on this machine, as monitoring watches them, and as they are kept for members."""
    diagnostics.stats.copies = getattr(options.data.tidying, "copies", None)
    seen_by = observers.plus(ColumnChecks(), diagnostics.stats, diagnostics)
    opened, held_out = open_data(data, valid, options, start.encoder if start else None, seen_by)
    resume.check_data(start, opened.negatives_kept, opened.encoder, opened.source.name)
    diagnostics.before_training(opened.source.name, opened.negatives_kept)
    resources = options.data.resources
    digests = bool(options.run.checkpoint_every or (start and start.checkpoint))
    with contextlib.ExitStack() as stack:
        kept = None
        encoder = opened.encoder
        if encoder and ((has_heads := len(encoder.options.outputs) > 1) or encoder.options.recent):
            view = functools.partial(encoder.for_member, live=has_heads)
            both = filter(None, [opened, held_out])
            kept = stack.enter_context(KeptData.of(resources, view, *both))
            opened, held_out = kept.datasets[0], held_out and kept.datasets[1]
        how = options.train, resources, seen_by, start, digests, True
        yield stack.enter_context(assemble(opened, held_out, *how)), kept


def _finalize(model: TrainedModel, stats: StatsCollector, data: Data, options: FitOptions) -> None:
    """The run's log is checked and joins the profile, and features go."""
    inputs, history, period = inputs_in(data), model.history, None
    raw = model.encoder is not None and stats.sample.rows_seen > 0
    totals = stats.totals.period(model, len(inputs) or 1, model.negatives_kept)
    if raw:
        from ctrlr.monitoring import profile  # LibSVM needs none of its imports
        from ctrlr.training.unseen import fit_unseen

        if model.loss.log_odds:
            sample = profile.labelled_rows(stats.sample, model)
            for output, head in enumerate((model, *model.heads)[: model.label_count]):
                for member in filter(None, [head, head.plain]):
                    fit_unseen(member, for_output(model, output, sample), stats.in_order)
    if not model.options.profile:
        model.profile = ()
    elif stats.profiles and not isinstance(data, Matrix):  # one may be a mini-batch
        (runs, rows), had_copies = stats.marker.marks(), stats.copies is not None
        period = dataclasses.replace(totals, run_marks=runs, row_marks=rows, had_copies=had_copies)
        period = profile.with_columns(period, model, stats) if raw else period
        warn_of_drift(model, period, options.check, name_of(inputs) if inputs else "the table")
    for member in model.members():
        if not model.options.prunes:
            member.usage = None
        elif prune(member, stats.counts, raw) and period and raw and member is model:
            period = profile.after_pruning(period, model, stats)
    if period is not None:
        model.profile = with_period(model.profile, period)
    resume.settle_calibration(model, totals.mean_label or 0)
    retries.remember(history, inputs)


def _check_paths(
    data: Data, valid: Data | None, output: str | None, options: DataOptions, guard: Guard
) -> Guard:
    """Returns the guard for files that go beside the model."""
    both = inputs_in(data), inputs_in(valid)
    tables = [path for _, path in assigned(options.read.lookup)]
    guard = guard.reading([*paths_of([*both[0], *both[1]]), *tables])
    if output is not None:
        guard.check(output, MODEL_FILE)
    if all(any(each.path is None for each in inputs) for inputs in both):
        raise UsageError("Standard input (-) cannot be both the data and --valid.")
    if options.resources.temp_dir is not None:
        temporary_file(options.resources.temp_dir).close()
    return guard


def _file_of(output: str | None) -> str | None:
    """The output, if other files can go beside it."""
    return None if output is None or is_stream(output) else output


class TuneResult(NamedTuple):
    ranking: list[Trial[Candidate]]  # the winner first
    metric: str
    options: dict[str, Any]  # with these, `train` makes the same model
    config_path: str | None


def tune(
    inputs: Sequence[Input],
    valid: Sequence[Input] | None,
    lists: Grid,
    how: TuneOptions,
    data_options: DataOptions,
    output: str,
    guard: Guard,
    progress: Progress = silent,
) -> TuneResult:
    """`lists` has the values to try for each training option that was given."""
    from ctrlr.search import grid

    if (valid is None) == (how.folds is None):
        raise UsageError("Give either --valid DATA or --folds K to judge the candidates by.")
    path = _config_path(how, output, _check_paths(inputs, valid, output, data_options, guard))
    if len(lists.get("seed", ())) > 1 and data_options.sampling.keep_negatives < 1:
        raise UsageError("--keep-negatives samples the rows once, so give one --seed.")
    trials = list(map(Trial, grid.candidates_of(lists)))
    asked = (FitOptions(grid.options_for(trial.candidate), data_options) for trial in trials)
    each = [resolved(options, tuning=how).train for options in asked]
    # The rows are read as the most demanding candidate needs them.
    reader = max(each, key=lambda options: model_of(options).uses_fields)
    reader = reader.replace(cap_outliers=all(options.cap_outliers for options in each))
    metrics = set(map(watched_metric, each))
    metric = "valid_auc" if "valid_auc" in metrics else metrics.pop()
    reading, seen_by = FitOptions(reader, data_options), Observers((), progress)

    def attempt(rows: Data, own: DataOptions) -> tuple[TrainedModel, Diagnostics]:
        diagnostics = Diagnostics(reader)
        rows, held_out, own = _settled(rows, valid, reading.replace(data=own), progress)
        with (
            _read(rows, held_out, reading.replace(data=own), None, seen_by, diagnostics) as (
                data,
                kept,
            ),
            threadpool_limits(1),  # solvers set and restore BLAS's threads, which are the process's
        ):
            data.load()
            if data.validation is not None:
                data.validation.threads = 1  # the candidates use them
            model = grid.rank(trials, data, how, metric, progress, diagnostics.check_held_out)
            model.encoder, model.positive_label = data.dataset.encoder, own.read.positive_label
            diagnostics.after_training(model)
            if kept is not None:
                _fit_members(model, kept, model.options, progress)
        return model, diagnostics

    cuts = bool(how.folds and not how.shuffle_folds)
    model, diagnostics = tidily(attempt, inputs, reading, None, seen_by, lambda: None, cuts)
    options = lasting_picks(model) | grid.winning(trials[0])
    if model.options.cap_outliers and not reader.cap_outliers:
        model.parameters.options = model.options.replace(cap_outliers=False)
        options["cap_outliers"] = False
    _finalize(model, diagnostics.stats, inputs, reading)
    save_model(model, output)
    for given in (data_options.sampling, data_options.encode, data_options.read):
        options |= given.explicit()
    options |= {"threads": 1} if model.spec.has_layers else {}
    if path is not None:
        with atomic_output(path) as file:
            file.write(signed(format_config({"train": options}).encode(), "tune"))
    return TuneResult(trials, metric, options, path)


def _config_path(how: TuneOptions, output: str, guard: Guard) -> str | None:
    kind = OutputKind(
        "a config", lambda path: is_unedited(head_of(path, limits.CONFIG_BYTES), "tune")
    )
    path = how.save_config
    if path is None and _file_of(output):
        names = (f"{output}{f'.{number}' * (number > 1)}.toml" for number in itertools.count(1))
        path = next(x for x in names if guard.force or guard.reads(x) or not is_foreign(x, kind))
        if path != f"{output}.toml":
            log.warning("%s.toml is not as tune wrote it, so it stays. Writing %s.", output, path)
    if path is not None:
        guard.check(path, kind)
        if os.path.realpath(path) == os.path.realpath(output):
            raise UsageError("--save-config and -o name the same file.")
    return path
