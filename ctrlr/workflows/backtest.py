"""`backtest`: history as production would have met it. Each period is scored, and then learned."""

import datetime
import functools
import math
import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from ctrlr import limits
from ctrlr.config.encode import DataOptions, EncodeOptions
from ctrlr.config.options import seconds_in
from ctrlr.config.preparing import SplitOptions
from ctrlr.config.scoring import EvalOptions
from ctrlr.config.train import (
    GROUP_METRICS,
    BacktestOptions,
    FitOptions,
    SchemaOptions,
    TrainOptions,
)
from ctrlr.data.block import Block
from ctrlr.errors import DataError, UsageError
from ctrlr.evaluation.evaluate import evaluate_model
from ctrlr.evaluation.scores import accumulator_for
from ctrlr.inference.predictor import Predictor
from ctrlr.io.inputs import Input, Replay, name_of, replayable
from ctrlr.io.tables.batch import take
from ctrlr.io.tables.times import TimeReader, instant_of
from ctrlr.metrics.results import Metrics
from ctrlr.models.trained import TrainedModel
from ctrlr.persistence.model_file import load_model, save_model
from ctrlr.runtime.files import temporary_folder
from ctrlr.runtime.progress import Observer, Progress, silent
from ctrlr.training.retries import may_know
from ctrlr.workflows.split import KeyedReader
from ctrlr.workflows.train import train

_DAY = 86_400
_MONDAY = datetime.datetime(1969, 12, 29)  # periods count from here, so that weeks start on one
_TO_1970 = 3 * _DAY
_WEEK = 7 * _DAY * 10**6
_STALENESS = (1, 7)  # the periods that a model has missed
_LOSSES = ("log_loss", "mse", "auc")  # the first that a model has is the one that it is judged by


def backtest(
    inputs: Sequence[Input],
    options: FitOptions,
    how: BacktestOptions,
    start: TrainedModel | None = None,
    progress: Progress = silent,
) -> tuple[Metrics, TrainedModel]:
    """What `backtest --json` prints, and the model that has learned every period."""
    if how.period is None and len(inputs) < 2 and start is None:
        raise UsageError(
            "A backtest needs two periods or more. Give a file for each, or --period and --time."
        )
    with temporary_folder(options.data.resources.temp_dir) as folder:
        # Models wait on disk, the newest first: eight of them may not fit in memory.
        saved, scored = list[str](), list[Metrics]()
        if start is not None:
            saved.append(os.path.join(folder, "start.ctrlr"))
            save_model(start, saved[0])
        is_late = (start.encoder.options if start and start.encoder else options.data.encode).delay
        periods: Iterable[tuple[Input, int]] = ((each, 0) for each in inputs)
        if how.period is not None:
            reader = _timed_reader(inputs, options.data, start)
            periods = _cut_by_time(reader, max(1, round(seconds_in(how.period))), folder, progress)
        elif is_late or options.data.read.as_of:
            periods = _with_ends(replayable(inputs, options.data.resources), options.data, start)
        week: list[tuple[Input, int]] = []  # the periods whose labels may have grown
        for number, (period, end) in enumerate(periods):
            path, learning = os.path.join(folder, f"{number}.ctrlr"), options
            while week and (not is_late or week[0][1] < end - _WEEK):
                if (old := week.pop(0)[0]).is_excerpt and old.path:
                    os.unlink(old.path)
            week.append((period, end))
            if is_late:
                learning = _as_of(options, end)
            learned = [each for each, _ in week]
            if saved:
                scored.append(
                    _score_and_learn(learned, options.data, learning, saved, path, progress)
                )
            else:
                train(learned, learning, output=path, progress=progress)
            saved.insert(0, path)
            if len(saved) > max(_STALENESS) + 1:
                os.unlink(saved.pop())
            options = _for_later_periods(options)
        if not scored:
            cause = "its rows all lie in one period. Give a shorter --period."
            raise DataError(cause, name_of(inputs))
        model = load_model(saved[0])
        return _summary(scored, model.options.metric), model


def _as_of(options: FitOptions, end: int) -> FitOptions:
    read = options.data.read
    known = min(end, instant_of(read.as_of, options.data.encode.time_format) if read.as_of else end)
    read = read.replace(as_of=f"{np.datetime64(known, 'us')}Z")
    check = options.check.replace(max_row_ratio=math.inf)  # the week grows at first
    return options.replace(data=options.data.replace(read=read), check=check)


def _with_ends(
    inputs: Sequence[Input], options: DataOptions, start: TrainedModel | None
) -> Iterator[tuple[Input, int]]:
    """Each file that has a row by --as-of, with the time of its last."""
    for each in inputs:
        if ends := [x.keys[:, 0].max() for x in _timed_reader([each], options, start).rows()]:
            yield each, int(max(ends))


def _timed_reader(
    inputs: Sequence[Input], options: DataOptions, start: TrainedModel | None
) -> KeyedReader:
    given = options.encode
    stored = start.encoder.options if start and start.encoder else given
    time, time_format = given.time or stored.time, given.time_format or stored.time_format
    if time is None:
        raise UsageError("--period and --as-of need the column of times: add --time.")
    reader = KeyedReader(inputs, options, SplitOptions(time=time, time_format=time_format))
    reader.times = TimeReader(time_format, time)  # instants, not an order
    return reader


def _cut_by_time(
    reader: KeyedReader, seconds: int, folder: str, progress: Progress
) -> Iterator[tuple[Input, int]]:
    """In the order of time, each named by its start in UTC, and with its last instant. Rows keep
    their order within one."""
    spill = os.path.join(folder, "rows.arrow")
    pieces = _spilled(reader, seconds, spill, progress)
    with pa.OSFile(spill) as file:
        batches = pa.ipc.open_file(file)
        for number in sorted(pieces):
            path = os.path.join(folder, f"period{number}{reader.first.extension}")
            with open(path, "wb") as out:
                reader.first.write(out, map(batches.get_batch, pieces[number]))
            start = _MONDAY + datetime.timedelta(seconds=number * seconds)
            period = Input(path)
            period.is_excerpt = True
            period.name = f"{start:%Y-%m-%d %H:%M}" if seconds % _DAY else f"{start:%Y-%m-%d}"
            yield period, ((number + 1) * seconds - _TO_1970) * 10**6 - 1


def _spilled(
    reader: KeyedReader, seconds: int, path: str, progress: Progress
) -> dict[int, list[int]]:
    """Write the rows as batches of one period each. Returns the batches of each period."""
    pieces: dict[int, list[int]] = {}
    writer, written = None, 0
    for rows in reader.rows():
        writer = writer or pa.ipc.new_file(path, rows.records.schema)
        numbers = (rows.keys[:, 0] // 10**6 + _TO_1970) // seconds
        order = np.argsort(numbers, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            pieces.setdefault(int(numbers[own[0]]), []).append(written)
            if len(pieces) > limits.PERIODS:
                cause = f"it has more than the limit of {limits.PERIODS:,} periods."
                raise DataError(f"{cause} Give a longer --period.", reader.name)
            writer.write_batch(take(rows.records, own))
            written += 1
        progress("reading", reader.count, reader.fraction_read())
    if writer is None:
        raise DataError("no row is as old as --as-of.", reader.name)
    writer.close()
    return pieces


def _for_later_periods(options: FitOptions) -> FitOptions:
    """The model holds the rest."""
    encode = EncodeOptions(time_format=options.data.encode.time_format)
    data = options.data.replace(encode=encode)
    return options.replace(train=TrainOptions(), schema=SchemaOptions(), data=data)


def _score_and_learn(
    learned: list[Input],
    judging: DataOptions,
    options: FitOptions,
    saved: Sequence[str],
    output: str,
    progress: Progress,
) -> Metrics:
    """The last of these periods is scored."""
    period = learned[-1]
    models = {age: load_model(saved[age]) for age in (0, *_STALENESS) if age < len(saved)}
    encoders = [model.encoder for model in models.values()]
    # If the old models would read the rows as training does, they score its very blocks.
    as_it_is = not (options.schema.changed() or may_know(models[0], period))
    as_it_is &= models[0].options.metric not in GROUP_METRICS and not models[0].heads
    shared = as_it_is and all(
        each is None
        or (
            each.is_fixed
            and not each.options.group
            and encoders[0]
            and each.fields == encoders[0].fields
        )
        for each in encoders
    )
    scorers, found = dict[int, _Scorer](), dict[int, Metrics]()
    if not shared and period.size is None:
        period = Replay(period, options.data.resources.temp_dir)
    for age, model in models.items():
        if shared:
            scorers[age] = _Scorer(model, period.name)
        else:
            found[age] = evaluate_model(model, [period], EvalOptions(), judging).metrics

    load = functools.partial(load_model, saved[0])
    train(
        [*learned[:-1], period],
        options,
        None,
        load(),
        output,
        [*scorers.values()],
        progress,
        reload=load,
    )
    found |= {age: scorer.metrics() for age, scorer in scorers.items()}
    fresh = found.pop(0)
    keys = [
        key
        for key in (*_LOSSES, *GROUP_METRICS, "accuracy", "predicted_over_actual")
        if key in fresh
    ]
    stale = {str(age): {key: own[key] for key in keys} for age, own in found.items()}
    return {"period": period.name, **fresh, "stale": stale}


class _Scorer(Observer):
    def __init__(self, model: TrainedModel, name: str) -> None:
        self._predictor, self._name = Predictor(model), name
        self.wants_origins = bool(model.unseen)
        self._new_accumulator = functools.partial(accumulator_for, model, EvalOptions())
        self.on_restart()

    def on_restart(self) -> None:
        self._accumulator, self._unseen = self._new_accumulator(), 0

    def on_block(self, block: Block, /) -> None:
        if block.rows:
            rows = self._predictor.rows(block)
            margins = self._predictor.margins(rows, self._name)
            self._accumulator.add(block.targets, margins)
            self._unseen += len(rows.slots) - int(np.count_nonzero(rows.slots))

    def metrics(self) -> Metrics:
        return self._accumulator.metrics() | {"unseen_entries": self._unseen}


def _summary(periods: list[Metrics], watched: str) -> Metrics:
    """Means are weighted by the periods' rows, and a cost is over those that have it."""
    wanted = [watched] * (watched in GROUP_METRICS) + list(_LOSSES)
    known = (key for key in wanted if any(each.get(key) is not None for each in periods))
    metric = next(known, "auc")
    judged = [each for each in periods if each.get(metric) is not None]

    def mean(own: list[Metrics], values: list[float]) -> float | None:
        return float(np.average(values, weights=[each["weight"] for each in own])) if own else None

    costs = {}
    for age in map(str, _STALENESS):
        own = [each for each in judged if age in each["stale"]]
        costs[age] = mean(own, [each["stale"][age][metric] - each[metric] for each in own])
    overall = mean(judged, [each[metric] for each in judged])
    return {"metric": metric, "mean": overall, "stale_cost": costs, "periods": periods}
