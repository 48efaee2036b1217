"""`predict`, `eval`, `compare` and `check` on a cluster.

Each shard is scored where it is read. For the figures, one worker then takes the labels and the
scores of all shards in order, and runs the code of one machine on them.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ctrlr.config.common import ClusterOptions
from ctrlr.config.encode import DataOptions
from ctrlr.config.scoring import CompareOptions, EvalOptions, PredictOptions
from ctrlr.data.block import Block
from ctrlr.data.profile import click_hashes
from ctrlr.distributed.cluster import Cluster, Note, Ref, connect
from ctrlr.distributed.shards import (
    FilePart,
    Reading,
    Shard,
    ShardReport,
    ShardSource,
    check_reports,
    collected_notes,
    cut,
    open_parts,
)
from ctrlr.errors import UsageError
from ctrlr.evaluation import compare, evaluate
from ctrlr.evaluation.predict import ScoreCounts, prediction_lines
from ctrlr.evaluation.scores import ScoredBlocks, ScoredInputs, carried_columns
from ctrlr.features.dataset import Dataset
from ctrlr.inference.predictor import SAMPLED_ROWS, Predictor, ScoredStream
from ctrlr.io.inputs import Input, name_of
from ctrlr.metrics.accumulators import ClickAccumulator, MetricAccumulator
from ctrlr.models.trained import TrainedModel
from ctrlr.monitoring.statistics import StatsCollector
from ctrlr.persistence.model_file import load_model, save_model
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.files import temporary_folder
from ctrlr.runtime.progress import Progress

_SHARD_BYTES = 512 << 20  # for predictions, which wait in memory for their turn

Result = TypeVar("Result")


class ModelFile:
    """A model as it travels. Each worker loads it once."""

    def __init__(self, model: TrainedModel) -> None:
        with temporary_folder(None) as folder:
            save_model(model, path := Path(folder, "model"))
            self._content = path.read_bytes()

    def __getstate__(self) -> dict[str, bytes]:
        return {"_content": self._content}

    @functools.cached_property
    def model(self) -> TrainedModel:
        with temporary_folder(None) as folder:
            path = Path(folder, "model")
            path.write_bytes(self._content)
            return load_model(path)


class _Scored(NamedTuple):
    results: list[Any]  # one for each block
    counts: ScoreCounts
    report: ShardReport


def score_shard(
    shard: Shard, file: ModelFile, reading: Reading, output: PredictOptions | None
) -> _Scored:
    """Lines as `output` asks for them, or else each block, without features, and its margins."""
    stats, results = StatsCollector(sample_rows=SAMPLED_ROWS), list[Any]()
    source = ShardSource(shard, reading, stats)
    threads = source.reading.options.threads
    stream = ScoredStream(Predictor(file.model), Dataset(source), threads, False, stats)
    with source.noting():
        results += map(bytes, prediction_lines(stream, output)) if output else stream.map(_bare)
    source.report.rows, source.report.stats = stream.rows, StatsCollector()  # it need not travel
    return _Scored(results, ScoreCounts.of(stream), source.report)


def _bare(block: Block, margins: Array) -> tuple[Block, Array, Array]:
    offsets, nothing = np.zeros(block.rows + 1, np.uint8), np.empty(0, np.uint64)
    bare = dataclasses.replace(block, offsets=offsets, indices=nothing, values=None, fields=None)
    return bare, margins, click_hashes(block)


class _Scoring:
    """One model on the data. Making it checks the two against each other, as one machine does."""

    def __init__(
        self,
        model: TrainedModel,
        inputs: Sequence[Input],
        options: DataOptions,
        labelled: bool,
        columns: Sequence[str],
    ) -> None:
        if model.encoder and (model.encoder.derivation or model.encoder.options.candidates):
            raise UsageError(
                "A row's live and list features come from other rows, which a cluster cuts apart. "
                "Score on one machine."
            )
        if model.encoder and (flag := model.encoder.options.outcomes_flag()):
            raise UsageError(
                f"A cluster scores one final label, and the model has {flag}. Use one machine."
            )
        if options.read.lookup or options.read.as_of:
            raise UsageError(
                "A cluster takes no --lookup or --as-of. Use `ctrlr update`, or one machine."
            )
        self.inputs, self.files = inputs, list(map(FilePart.of, inputs))
        stream = Predictor(model).stream(inputs, options, labelled, columns)
        self._negatives_kept = stream.data.negatives_kept
        read = options.read
        read = read.replace(positive_label=read.positive_label or model.positive_label)
        needs = model.needs(labelled, tuple(columns))
        self.reading = Reading(options.replace(read=read), needs, model.encoder)
        self._file = ModelFile(model)

    def _model(self, cluster: Cluster) -> Ref:
        return cluster.once(cluster.upload, cluster.workers[0], self._file)

    def send(
        self, cluster: Cluster, shards: Sequence[Shard], output: PredictOptions | None = None
    ) -> Sequence[Ref]:
        calls = cluster.spread(score_shard, shards, self._model(cluster), self.reading, output)
        return cluster.send(calls)

    def score_all(self, cluster: Cluster, count: int) -> Callable[[], Ref]:
        """Raises the first fault. Within a later step, the result gives the `ScoredBlocks`."""
        shards, name = cut(cluster, self.inputs, count, self.reading), name_of(self.inputs)
        scored = functools.partial(cluster.once, lambda: self.send(cluster, shards))
        reports = cluster.run(lambda: cluster.attributes(scored(), "report"))
        check_reports(cluster, reports, self.reading, name)
        given = name, self._negatives_kept
        return lambda: cluster.call(
            cluster.workers[0], scored_blocks, self._model(cluster), *given, *scored()
        )


def predict(
    model: TrainedModel,
    inputs: Sequence[Input],
    options: PredictOptions,
    data_options: DataOptions,
    place: ClusterOptions,
    write: Callable[[bytes], object],
    progress: Progress,
) -> ScoreCounts:
    """The lines come to the client in order, a shard from each worker at a time."""
    scoring, counts = _Scoring(model, inputs, data_options, False, options.keep), ScoreCounts()

    def written(cluster: Cluster, shards: Sequence[Shard]) -> Iterator[ShardReport]:
        nonlocal counts
        done = 0
        while wave := shards[done : done + len(cluster.workers)]:
            for scored in cluster.run(functools.partial(scoring.send, cluster, wave, options)):
                yield scored.report  # a fault ends this before the shard's lines
                for lines in scored.results:
                    write(lines)
                counts = ScoreCounts(*map(operator.add, counts, scored.counts))
            done += len(wave)
            progress("scoring", counts.rows, done / len(shards))

    with connect(place, data_options.resources) as cluster:
        fewest = -(-sum(each.size or 0 for each in inputs) // _SHARD_BYTES)
        count = place.shards or max(len(cluster.workers), fewest)
        shards = cut(cluster, inputs, count, scoring.reading)
        check_reports(cluster, written(cluster, shards), scoring.reading, name_of(inputs))
    return counts


class _Curves(ClickAccumulator):
    """What a report needs of an accumulator, without its rows."""

    def __init__(self, accumulator: MetricAccumulator) -> None:
        super().__init__()
        self._curves = accumulator.curves()

    def curves(self) -> dict[str, Array]:
        return self._curves


def _evaluation(
    options: EvalOptions, reading: DataOptions, data: ScoredInputs, model: TrainedModel
) -> evaluate.Evaluation:
    found = evaluate.evaluate_model(model, data, options, reading)
    return dataclasses.replace(found, accumulator=_Curves(found.accumulator))


def _comparison(
    options: CompareOptions, reading: DataOptions, data: ScoredInputs, *models: TrainedModel
) -> compare.Comparison:
    found = compare.compare_models(models[0], models[1], data, options, reading)
    return dataclasses.replace(found, accumulators=tuple(map(_Curves, found.accumulators)))


def evaluate_on_cluster(
    model: TrainedModel,
    inputs: Sequence[Input],
    options: EvalOptions,
    data_options: DataOptions,
    place: ClusterOptions,
) -> evaluate.Evaluation:
    evaluate.check_options(model, options)
    columns = carried_columns(inputs, data_options, (*options.by, options.group))
    scorings = [_Scoring(model, inputs, data_options, True, columns)]
    return _judged(functools.partial(_evaluation, options, data_options), scorings, place)


def compare_on_cluster(
    models: Sequence[TrainedModel],
    inputs: Sequence[Input],
    options: CompareOptions,
    data_options: DataOptions,
    place: ClusterOptions,
) -> compare.Comparison:
    compare.check_models(models, inputs, options, data_options)
    columns = carried_columns(inputs, data_options, options.by)
    first = _Scoring(models[0], inputs, data_options, True, columns)
    second = _Scoring(models[1], inputs, data_options, True, ())
    return _judged(functools.partial(_comparison, options, data_options), [first, second], place)


def scored_blocks(
    file: ModelFile, name: str, negatives_kept: float, *shards: _Scored
) -> ScoredBlocks:
    blocks = [block for each in shards for block in each.results]
    unseen = sum(each.counts.unseen for each in shards)
    return ScoredBlocks(file.model, blocks, unseen, name, negatives_kept)


def judge(
    job: Callable[..., Result], files: Sequence[FilePart], *scored: ScoredBlocks
) -> tuple[Result, list[Note]]:
    inputs = open_parts(files)
    for each in inputs:
        each.head()  # which gives it its fingerprint
    with collected_notes(()) as notes:
        return job(ScoredInputs(inputs, scored), *(each.model for each in scored)), notes


def _judged(
    job: Callable[..., Result], scorings: Sequence[_Scoring], place: ClusterOptions
) -> Result:
    """`job` gets the `ScoredInputs`, and then the models."""
    with connect(place, scorings[0].reading.options.resources) as cluster:
        count = place.shards or len(cluster.workers)
        blocks = [each.score_all(cluster, count) for each in scorings]

        def lay_out() -> list[Ref]:
            scored = (each() for each in blocks)
            return [cluster.call(cluster.workers[0], judge, job, scorings[0].files, *scored)]

        result: Result
        [(result, notes)] = cluster.run(lay_out)
        cluster.show(notes)
    return result


def collect_shard(shard: Shard, reading: Reading) -> ShardReport:
    source = ShardSource(shard, reading, stats := StatsCollector())
    with source.noting():
        for block in source.blocks():
            stats.totals.add(block.targets.labels, block.targets.weights)
    source.report.rows = stats.totals.rows
    return source.report


def collect_on_cluster(
    inputs: Sequence[Input], reading: Reading, place: ClusterOptions
) -> StatsCollector:
    with connect(place, reading.options.resources) as cluster:
        shards = cut(cluster, inputs, place.shards or len(cluster.workers), reading)
        reports = cluster.run(lambda: cluster.spread(collect_shard, shards, reading))
        check_reports(cluster, reports, reading, name_of(inputs))
    stats = StatsCollector()
    for found in reports:
        stats.merge(found.stats)
    return stats
