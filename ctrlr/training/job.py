"""A run of training as a back end takes it, with its options checked before any data is opened."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from ctrlr.config.options import as_flags, flag_of
from ctrlr.config.train import FitOptions
from ctrlr.data.block import Block, Learned
from ctrlr.errors import UsageError
from ctrlr.features.dataset import Data, Dataset, open_for_scoring, open_for_training
from ctrlr.features.encoder import Encoder
from ctrlr.io.inputs import Input
from ctrlr.losses.base import loss_of
from ctrlr.models.base import model_of, needs_of
from ctrlr.models.options import resolve
from ctrlr.models.trained import TrainedModel
from ctrlr.optim.base import optimizer_of
from ctrlr.registry import LOSSES
from ctrlr.runtime.files import temporary_file
from ctrlr.training import learned_options, resuming
from ctrlr.training.callbacks import NO_CALLBACKS, Callbacks
from ctrlr.training.monitor import TrainingMonitor
from ctrlr.training.pruning import prunes
from ctrlr.training.record import RunRecord
from ctrlr.training.trainer import Trainer


@dataclass(frozen=True)
class Job:
    data: Data
    valid: Data | None
    options: FitOptions  # as `resolved` returns them
    resumed: TrainedModel | None = None  # it is changed in place
    model_file: str | None = None  # the output, if a checkpoint can go beside it
    callbacks: Callbacks = NO_CALLBACKS
    watch: Callable[[Block], None] | None = None  # sees every training row once, in order
    record: RunRecord = field(default_factory=RunRecord)

    @property
    def inputs(self) -> Sequence[Input]:
        return inputs_in(self.data)

    @property
    def has_checkpoints(self) -> bool:
        midway = self.resumed is not None and self.resumed.checkpoint is not None
        return midway or self.options.run.checkpoint_every is not None

    def open(self, encoder: Encoder | None) -> tuple[Dataset, Dataset | None]:
        """The training rows and the held-out ones."""
        options, needs = self.options, needs_of(self.options.train)
        own = replace(self.record.needs(needs, options.train), watch=self.watch)
        data = open_for_training(self.data, options.data, own, encoder, options.train.seed)
        if self.valid is None:
            return data, None
        needs = replace(needs, learned=Learned.FOR_VALIDATION)
        return data, open_for_scoring(self.valid, options.data, needs, data.encoder)

    def begin(self, name: str, negatives_kept: float, encoder: Encoder | None) -> TrainingMonitor:
        """Check the opened data against the model that is resumed."""
        if self.resumed is not None:
            resuming.check_data(self.resumed, negatives_kept, encoder, name)
        monitor = TrainingMonitor(self.options.train, name)
        monitor.before_training(negatives_kept)
        return monitor


# It reads the data and holds it for as long as the trainer is in use.
Backend = Callable[[Job], contextlib.AbstractContextManager[tuple[Trainer, TrainingMonitor]]]


def inputs_in(data: Data | None) -> Sequence[Input]:
    """The files, if it is not in memory."""
    return data if isinstance(data, Sequence) else ()


def resolved(options: FitOptions, resumed: TrainedModel | None = None) -> FitOptions:
    """With what is implied, or stored in the model that is resumed. Raises UsageError."""
    if resumed is None:
        options = options.replace(train=resolve(options.train))
    else:
        options = learned_options.without_search(options)
        read = options.data.read
        read = read.replace(positive_label=read.positive_label or resumed.positive_label)
        train = resuming.resumed_options(resumed, options.train)
        options = options.replace(train=train, data=options.data.replace(read=read))
    for refusal in learned_options.refusals(options, resumed):
        raise UsageError(refusal)
    for refusal in _refusals(options, resumed is not None):
        raise UsageError(refusal)
    if options.data.resources.temp_dir is not None:
        temporary_file(options.data.resources.temp_dir).close()
    return options


def _refusals(options: FitOptions, resumes: bool) -> Iterable[str]:
    train, run, spec = options.train, options.run, model_of(options.train)
    online = optimizer_of(train).online
    row_by_row = online and not spec.in_batches(train)
    if resumes and spec.fits_itself:
        yield f"A {train.model} model cannot --resume. Train it anew, on all the rows."
    if prunes(train) and spec.fits_itself:
        yield f"A {train.model} model cannot drop features. Use --hash-bits or --min-count."
    for name in options.schema.changed() if not resumes else ():
        yield f"{flag_of(name)} changes a model on --resume. A new one takes --drop and --cross."
    if options.data.read.positive_label is not None and not loss_of(train).binary:
        yield (
            f"--positive-label does not go with --loss {train.loss}, which learns labels as they "
            f"are. Use --loss {LOSSES.names_where(lambda loss: loss.binary)}, or drop it."
        )
    if run.hogwild and (spec.has_layers or not row_by_row):
        yield (
            "--hogwild is for linear, fm and ffm models that learn row by row. Drop it: "
            "solvers, networks and large batches use all threads without it."
        )
    if run.checkpoint_every is not None and not row_by_row:
        name = "batch_size" if online else "optimizer"
        yield (
            f"--checkpoint-every does not go with {as_flags({name: getattr(train, name)})}. Drop "
            "one of them: a linear model has checkpoints when it learns row by row."
        )
