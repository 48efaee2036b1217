"""The back end that trains on a Dask cluster."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ctrlr.config.train import FitOptions, TrainOptions
from ctrlr.data.feature_map import BIAS, FIRST_FEATURE, FeatureMap
from ctrlr.distributed.cluster import (
    Cluster,
    ClusterLostError,
    Note,
    Ref,
    connect,
    with_own_threads,
)
from ctrlr.distributed.data import ShardCache, ShardedData
from ctrlr.distributed.ranges import ParameterSlice, Ranges, Visits, piece
from ctrlr.distributed.rounds import Rounds
from ctrlr.distributed.shards import FilePart, Reading, ShardSpec, collected_notes, open_parts
from ctrlr.distributed.solver import ShardedSolver
from ctrlr.errors import UsageError
from ctrlr.features.dataset import Data, inputs_in, is_raw
from ctrlr.features.encoder import Encoder
from ctrlr.io.inputs import name_of
from ctrlr.metrics.results import Metrics
from ctrlr.models.base import needs_of, new_parameters
from ctrlr.models.trained import Checkpoint, TrainedModel
from ctrlr.monitoring.diagnostics import ColumnChecks, Diagnostics
from ctrlr.persistence.model_file import save_model
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.progress import Observers
from ctrlr.search.defaults import log_picked, new_model
from ctrlr.training.checkpoints import checkpoint_path
from ctrlr.training.fit import RemoteData, check_rows
from ctrlr.training.learner import count_labels, grow
from ctrlr.training.pipeline import RawScores, assemble, metrics_of, open_data
from ctrlr.training.resume import check_data
from ctrlr.training.tidying import Surveyor


def score(held: ShardCache, visited: Visits, *pieces: ParameterSlice) -> list[RawScores]:
    parameters = ParameterSlice.joined(pieces).parameters()
    return [RawScores.of(parameters, rows, held.content.name) for rows in visited.rows(held, 0)]


def judge(
    weights: ParameterSlice, kept: tuple[float, float], name: str, *shards: list[RawScores]
) -> Metrics:
    """`kept` has the share of non-clicks among the training rows, and among these."""
    model = TrainedModel(weights.settings, FeatureMap(), negatives_kept=kept[0])
    return metrics_of(model, itertools.chain(*shards), name, kept[1])


def _validation(
    cluster: Cluster, valid: Data, count: int, reading: Reading, caps: dict[int, float], kept: float
) -> Callable[[TrainedModel], Metrics]:
    """Held-out rows get a quarter of the memory, as on one machine."""
    resources = reading.options.resources.replace(memory=reading.options.resources.memory // 4)
    options = reading.options.replace(resources=resources, tidying=None)
    reading = dataclasses.replace(reading, options=options)
    data = ShardedData(cluster, inputs_in(valid), count, ShardSpec(reading, caps=caps))
    ranges = Ranges(data, rounds=1)
    ids = ranges.ids()

    def validate(model: TrainedModel) -> Metrics:
        slots = [model.features.find(each) for each in ids]

        def lay_out() -> list[Ref]:
            weights, scored = ranges.upload(model.parameters, slots), []
            both = list(zip(weights, ranges.indexes(), strict=True))
            for shard in data.shards:
                pieces = [data.call(x, piece, *each, shard, 0) for x, each in enumerate(both)]
                scored.append(data.call(shard, score, *ranges.at_home(shard), *pieces))
            return [
                data.call(0, judge, weights[0], (model.negatives_kept, kept), data.name, *scored)
            ]

        metrics: Metrics = cluster.run(lay_out, "validation")[0]
        return metrics

    return validate


@contextlib.contextmanager
def on_a_cluster(
    source: Data,
    valid: Data | None,
    options: FitOptions,
    resumed: TrainedModel | None,
    observers: Observers,
    diagnostics: Diagnostics,
    model_file: str | None,
) -> Iterator[tuple[TrainedModel, RemoteData]]:
    """The model, and the rows that the workers hold. A lost cluster leaves a checkpoint."""
    inputs, encoder = inputs_in(source), resumed.encoder if resumed else None
    one_hot = (encoder.options if encoder else options.data.encode).one_hot
    if one_hot and all(is_raw(each, options.data) for each in inputs if each.size):
        raise UsageError(
            f"--one-hot on a raw log does not go with {options.cluster.flag}, as one machine must "
            "count the values. Use hashing, or run `ctrlr encode --one-hot` first."
        )
    files, held = ([FilePart.of(each) for each in inputs_in(data)] for data in (source, valid))
    watch = options.data.tidying
    if isinstance(watch, Surveyor):  # it judges what the shards survey
        options = options.replace(data=options.data.replace(tidying=None))
    with connect(options.cluster, options.data.resources) as cluster:
        observers.progress("reading", 0, None)
        asked, name = (files, held, options, encoder, not resumed), name_of(inputs)
        [opening] = cluster.run(lambda: [cluster.call(cluster.workers[0], open_first, *asked)])
        cluster.show(opening.notes)
        check_data(resumed, opening.negatives_kept, opening.encoder, name)
        diagnostics.before_training(name, opening.negatives_kept)
        model = resumed or opening.new_model()
        model.encoder, saved = opening.encoder, model.checkpoint
        count = saved.shards if saved else options.cluster.shards or len(cluster.workers)
        reading = Reading(options.data, needs_of(model.options), model.encoder)
        identified = dataclasses.replace(
            reading, needs=dataclasses.replace(reading.needs, identified=True)
        )
        data = ShardedData(cluster, inputs, count, ShardSpec(identified, model.options))
        if isinstance(watch, Surveyor):
            watch.judge(data.survey)
        for caps in data.caps:
            model.caps |= {index: max(cap, model.caps.get(index, 0)) for index, cap in caps.items()}
        validation = None
        if valid is not None:
            validation = _validation(
                cluster, valid, count, reading, model.caps, opening.held_out_kept
            )
        while data.stats:
            diagnostics.stats.merge(data.stats.pop(0))
        for each in inputs:
            each.head()  # which gives it its fingerprint
        diagnostics.on_read(None)
        if saved is None:
            count_labels(model, diagnostics.stats.classes, data.clicks, name)
            model.checkpoint = Checkpoint(digest=data.digest, validated=bool(held), shards=count)
        else:
            check_rows(saved.digest == data.digest, name)
        model.parameters.flush_decay()
        epochs: Rounds | ShardedSolver
        if model.optimizer.online:
            epochs = Rounds(model, data, observers, options.data.resources.temp_dir)
        else:
            epochs = ShardedSolver(model, data, observers)
        try:
            yield model, RemoteData(epochs, validation)
        except ClusterLostError as error:
            if not epochs.salvage() or model_file is None:
                raise
            save_model(model, path := checkpoint_path(model_file))
            advice = f"To go on, run the same command with --resume {path}"
            raise ClusterLostError(f"{error} {advice}") from None


class _Opening(NamedTuple):
    """What the first rows decide for all shards."""

    options: TrainOptions
    picked: list[str]
    encoder: Encoder | None
    negatives_kept: float
    held_out_kept: float  # the same, of --valid
    bias: Array | None  # its state at the start
    notes: list[Note]

    def new_model(self) -> TrainedModel:
        model = TrainedModel(new_parameters(self.options), FeatureMap())
        model.history.picked, model.negatives_kept = self.picked, self.negatives_kept
        if self.bias is not None:
            model.parameters.reserve(FIRST_FEATURE)
            model.parameters.table[BIAS] = self.bias
        return model


def open_first(
    files: Sequence[FilePart],
    valid: Sequence[FilePart],
    options: FitOptions,
    encoder: Encoder | None,
    pick: bool,
) -> _Opening:
    """On a worker: check the data and pick the open options, just as one machine would."""
    options = options.replace(data=with_own_threads(options.data))
    train, picked, bias, checks = options.train, [], None, Observers([ColumnChecks()])
    with collected_notes([*files, *valid]) as notes:
        opened = open_data(open_parts(files), open_parts(valid) or None, options, encoder, checks)
        with assemble(*opened, train, options.data.resources, checks) as data:
            [first] = data.head(1)
            if pick:
                log_picked(model := new_model(train, data), first)
                train, picked = model.options, model.history.picked
                if model.optimizer.self_tuning:
                    grow(model, first, data.name)
                    bias = model.parameters.table[BIAS].copy()
    kept, held_out_kept = (each.negatives_kept if each else 1.0 for each in opened)
    return _Opening(train, picked, opened[0].encoder, kept, held_out_kept, bias, notes)
