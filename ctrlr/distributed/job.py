"""One run of training on a cluster, from the user's options and inputs to a model."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ctrlr.config.cluster import ClusterOptions
from ctrlr.config.common import Resources
from ctrlr.config.encode import DataOptions, SamplingOptions
from ctrlr.config.train import BINARY_LOSSES, TrainOptions
from ctrlr.data.feature_map import FeatureMap
from ctrlr.data.spool import Spool
from ctrlr.data.windows import windows
from ctrlr.distributed.cluster import Cluster, ClusterLostError, connect
from ctrlr.distributed.data import Notes, ShardedData
from ctrlr.distributed.gradient import ShardedObjective
from ctrlr.distributed.online import Rounds
from ctrlr.distributed.reading import Note, ShardSpec, collected_notes, with_own_threads
from ctrlr.distributed.shards import Part, plan_shards
from ctrlr.distributed.validation import ShardedValidation
from ctrlr.errors import UsageError
from ctrlr.features.dataset import is_raw, open_for_scoring, open_for_training
from ctrlr.features.encoder import Encoder
from ctrlr.io.inputs import Input, name_of
from ctrlr.models.layout import Layout
from ctrlr.models.parameters import Parameters
from ctrlr.models.trained import Checkpoint, Model, needs_of
from ctrlr.persistence.model_file import save_model
from ctrlr.rules import CELL
from ctrlr.runtime.progress import Progress
from ctrlr.training import resuming
from ctrlr.training.checkpoints import checkpoint_path
from ctrlr.training.epochs import EpochListener, repeat_epochs
from ctrlr.training.learner import add_classes
from ctrlr.training.monitor import TrainingMonitor
from ctrlr.training.trainer import Job, new_model
from ctrlr.training.validation import Validation

log = logging.getLogger(__name__)


class Opening(NamedTuple):
    """What the first rows settle for all shards."""

    options: TrainOptions
    picked: list[str]
    encoder: Encoder | None
    negatives_kept: float
    notes: list[Note]


def open_data(
    files: Sequence[Part],
    valid: Sequence[Part],
    given: Mapping[str, Any],
    options: TrainOptions,
    encoder: Encoder | None,
    pick: bool,
) -> Opening:
    """On a worker: check the data and pick the open options, just as one machine would."""
    given, needs, picked = with_own_threads(given), needs_of(options), []
    resources = Resources.parse(given)
    with collected_notes([*files, *valid]) as notes, Spool(resources) as spool:
        data = open_for_training(
            [file.open() for file in files], DataOptions.parse(given), needs, encoder, options.seed
        )
        validation = None
        if valid:
            held_out = open_for_scoring(
                [file.open() for file in valid], DataOptions.parse(given), needs, data.encoder
            )
            validation = Validation(held_out.source, spool, resources.thread_count)
        features = FeatureMap()
        first = next(windows(data.source.blocks(), features))
        if pick:
            model = new_model(options, data, first, features, resources.thread_count, validation)
            options, picked = model.options, model.history.picked
    return Opening(options, picked, data.encoder, data.negatives_kept, notes)


class _Fit(NamedTuple):
    """All that a way of training on a cluster is given."""

    model: Model
    data: ShardedData
    judge: Callable[[Model], dict[str, Any]] | None
    progress: Progress
    on_epoch: EpochListener


class ClusterJob(Job):
    """For `train`'s `job_class`. What a cluster cannot do is refused before one is started."""

    def __init__(
        self, given: Mapping[str, Any], validated: bool, resumed: Model | None, output: str | None
    ) -> None:
        self.place = ClusterOptions.parse(given)
        super().__init__(given, validated, resumed, output)
        self.place.check(self.options, self._how)
        self._notes = Notes()

    def _check_place(self, at: Checkpoint) -> None:
        if not at.shards:
            raise UsageError(f"The checkpoint is from one machine, so drop {self.place.flag}.")
        if self.place.shards not in (None, at.shards):
            raise UsageError(f"--shards cannot change: the checkpoint has --shards {at.shards}.")

    def _has_checkpoints(self) -> bool:
        return True  # a lost cluster leaves one unasked

    def run_on_files(
        self,
        inputs: Sequence[Input],
        valid: Sequence[Input],
        progress: Progress,
        on_epoch: EpochListener,
    ) -> Model:
        self._inputs, self._valid = inputs, valid
        self._files, self._valid_files = list(map(Part.of, inputs)), list(map(Part.of, valid))
        encoder = self._resumed and self._resumed.encoder
        one_hot = encoder.options.one_hot if encoder else self.given.get("one_hot")
        if one_hot and all(is_raw(each, DataOptions.parse(self.given)) for each in inputs):
            raise UsageError(
                f"--one-hot on a raw log does not go with {self.place.flag}, as one machine must "
                "count the values. Use hashing, or run `ctrlr encode --one-hot` first."
            )
        with connect(self.place, self.resources) as cluster:
            return self._run_on(cluster, progress, on_epoch)

    def _run_on(self, cluster: Cluster, progress: Progress, on_epoch: EpochListener) -> Model:
        progress("reading", 0, None)
        model = self._open(cluster)
        saved = model.checkpoint
        count = saved.shards if saved else self.place.shards or len(cluster.workers)
        data = self._read(cluster, model, count)
        judge = None
        if self._valid:
            judge = ShardedValidation(self._read_valid(cluster, model, count)).metrics
        monitor = TrainingMonitor(model, data.name)
        monitor.seen = data.seen
        monitor.after_reading()
        if saved is not None:
            resuming.check_rows(saved.digest == data.digest, data.name)
        elif model.options.loss == "softmax":
            add_classes(model, data.classes, data.name)
        elif model.options.loss in BINARY_LOSSES:
            model.history.positives += data.seen.clicks
        model.parameters.settle()
        if model.options.optimizer == "lbfgs":
            way = self._solve
        else:
            fresh = Checkpoint(digest=data.digest, validated=bool(self._valid), shards=count)
            way, model.checkpoint = self._learn, saved or fresh
        with self._saving_on_signal(model):
            way(_Fit(model, data, judge, progress, on_epoch))
            self._finish(model, monitor, self._inputs)
        return model

    def _open(self, cluster: Cluster) -> Model:
        model = self._resumed
        encoder = model.encoder if model else None
        asked = self._files, self._valid_files, self.given, self.options, encoder, model is None
        opening: Opening = cluster.run(lambda: [cluster.submit(0, open_data, *asked)])[0]
        self._notes.show(opening.notes)
        self._warn_of_bias(opening.negatives_kept)
        if model is None:
            model = Model(Parameters(opening.options, Layout.of(opening.options)), FeatureMap())
            model.history.picked, model.negatives_kept = opening.picked, opening.negatives_kept
        else:
            name = name_of(self._inputs)
            resuming.check_data(model, opening.negatives_kept, opening.encoder, name)
        model.encoder, model.positive_label = opening.encoder, self.given["positive_label"]
        for each in self._inputs:
            each.head()  # which gives it its fingerprint
            resuming.warn_if_learned(each, model.history.inputs)
        return model

    def _read(self, cluster: Cluster, model: Model, count: int) -> ShardedData:
        shards, name = plan_shards(self._inputs, count, self.given), name_of(self._inputs)
        if len(shards) < count and self._inputs[0].size:
            log.warning(
                "%s makes only %d of %d shards, as a raw log or a packed file cannot be cut. "
                "Store it as more files of one size.",
                *(name, len(shards), count),
            )
        options = model.options
        rate = SamplingOptions.parse(self.given).keep_negatives
        solving = options if options.optimizer == "lbfgs" else None
        specs = [
            ShardSpec(shard, self.given, self.needs, model.encoder, rate, options.seed + n, solving)
            for n, shard in enumerate(shards)
        ]
        return ShardedData(cluster, specs, name, self._notes)

    def _read_valid(self, cluster: Cluster, model: Model, count: int) -> ShardedData:
        given = {**self.given, "memory": self.resources.memory // 4}
        shards = plan_shards(self._valid, count, given)
        specs = [ShardSpec(shard, given, self.needs, model.encoder) for shard in shards]
        return ShardedData(cluster, specs, name_of(self._valid), self._notes)

    def _learn(self, fit: _Fit) -> None:
        model = fit.model
        rounds = Rounds(model, fit.data, self._checkpoints, fit.progress)
        try:
            repeat_epochs(model, rounds.learn_epoch, fit.judge, fit.on_epoch)
        except ClusterLostError as error:
            rounds.rewind()
            raise self._salvaged(model, error, model.parameters.steps > 0) from None
        model.checkpoint = None

    def _solve(self, fit: _Fit) -> None:
        from ctrlr.training.solving import fit_lbfgs  # scipy is slow to import

        model, data, judge, progress, on_epoch = fit
        history, started = model.history, time.perf_counter()
        objective = ShardedObjective(model, data)
        history.rows += data.seen.rows
        try:
            metrics = fit_lbfgs(model, objective, progress, data.seen.rows)
            seconds = time.perf_counter() - started
            metrics |= {} if judge is None else judge(model)
        except ClusterLostError as error:
            # This is a plain model, which lbfgs takes as its start. The rows will count then.
            history.rows -= data.seen.rows
            history.positives -= data.seen.clicks * (model.options.loss in BINARY_LOSSES)
            history.passes += 1
            if objective.latest is not None:
                model.parameters.table[:, ::CELL] = objective.latest
            raise self._salvaged(model, error, objective.latest is not None) from None
        history.epochs.append(metrics)
        history.best_epoch = 1
        on_epoch({**metrics, "seconds": seconds})

    def _salvaged(self, model: Model, error: ClusterLostError, learned: bool) -> ClusterLostError:
        if not learned or self._model_file is None:
            return error
        path = checkpoint_path(self._model_file)
        save_model(model, path)
        return ClusterLostError(f"{error} To go on, run the same command with --resume {path}")
