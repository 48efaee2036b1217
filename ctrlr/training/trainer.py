"""One run of training, from the user's options and inputs to a model."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ctrlr.config.common import Resources
from ctrlr.config.encode import DataOptions
from ctrlr.config.options import as_flags
from ctrlr.config.train import (
    BINARY_LOSSES,
    NETWORKS,
    SOLVERS,
    RunOptions,
    TrainOptions,
    train_options,
)
from ctrlr.data.feature_map import FeatureMap
from ctrlr.data.spool import Spool
from ctrlr.data.windows import WINDOW_ROWS, Window, windows
from ctrlr.errors import UsageError
from ctrlr.features.dataset import Dataset, open_for_scoring, open_for_training
from ctrlr.io.inputs import Input, paths_of
from ctrlr.models.layout import Layout
from ctrlr.models.parameters import Parameters
from ctrlr.models.trained import Checkpoint, Model, needs_of
from ctrlr.persistence.model_file import save_model
from ctrlr.runtime.files import check_output, is_stream, temporary_file
from ctrlr.runtime.progress import Progress, silent
from ctrlr.runtime.threads import in_background
from ctrlr.training import autotune as picking
from ctrlr.training import resuming
from ctrlr.training.checkpoints import Checkpoints, discard_checkpoint
from ctrlr.training.epochs import EpochListener, Run, run_epochs
from ctrlr.training.monitor import TrainingMonitor
from ctrlr.training.validation import Validation

log = logging.getLogger(__name__)

_REMEMBERED_INPUTS = 10_000


def train(
    inputs: Sequence[Input],
    given: Mapping[str, Any],
    valid: Sequence[Input] = (),
    resumed: Model | None = None,
    output: str | None = None,
    progress: Progress = silent,
    on_epoch: EpochListener = lambda metrics: None,
    job_class: "type[Job] | None" = None,
) -> Model:
    """Train on files or pipes, and save the model if `output` is given.

    `given` holds options by name. A model that is resumed is changed in place.
    `job_class` says where to train, if not on this machine.
    """
    check_paths(inputs, valid, output)
    job = (job_class or Job)(given, bool(valid), resumed, output)
    if resumed is not None:
        resuming.check_format(resumed, inputs[0], job.given)
    return job.run_on_files(inputs, valid, progress, on_epoch)


def check_paths(inputs: Sequence[Input], valid: Sequence[Input], output: str | None) -> None:
    if output is not None:
        check_output(output, paths_of([*inputs, *valid]))
    if any(each.path is None for each in inputs) and any(each.path is None for each in valid):
        raise UsageError("Standard input (-) cannot be both the data and --valid.")


def file_of(output: str | None) -> str | None:
    """The output, if other files can go beside it."""
    return None if output is None or is_stream(output) else output


class Job:
    """Checks the options when made, so that nonsense is refused before any data is opened."""

    def __init__(
        self,
        given: Mapping[str, Any],
        validated: bool,
        resumed: Model | None = None,
        output: str | None = None,
    ) -> None:
        self._resumed, self._output = resumed, output
        self._model_file = file_of(output)
        self.resources = Resources.parse(given)
        self._how = RunOptions.parse(given)
        if resumed is None:
            self.options = train_options(given)
        else:
            self.options = resuming.resumed_options(resumed, given)
        self.needs = needs_of(self.options)
        stored_label = resumed and resumed.positive_label
        self.given = {
            **given,
            "seed": self.options.seed,
            "positive_label": given.get("positive_label") or stored_label,
        }
        self._refuse_nonsense()
        if self.resources.temp_dir is not None:
            temporary_file(self.resources.temp_dir).close()
        self._resumes_midway = resumed is not None and resumed.checkpoint is not None
        if resumed is not None:
            if resumed.checkpoint is not None:
                self._check_place(resumed.checkpoint)
            resuming.continue_with(resumed, self.options, validated)
            resuming.warn_if_relabelled(resumed, given.get("positive_label"))
        self._checkpoints = None
        if self._how.checkpoint_every is not None:
            self._checkpoints = Checkpoints(str(output), self._how.checkpoint_every)
            self._checkpoints.check_path(self._resumes_midway)

    def _check_place(self, at: Checkpoint) -> None:
        if at.shards:
            raise UsageError("The checkpoint is from a cluster. Give --workers or --scheduler.")

    def _refuse_nonsense(self) -> None:
        options, how = self.options, self._how
        at_once = options.optimizer in SOLVERS
        if self._resumed is not None and options.model == "kernel":
            raise UsageError("A kernel model cannot --resume. Train it anew, on all the rows.")
        if self.given["positive_label"] is not None and options.loss not in BINARY_LOSSES:
            raise UsageError(
                f"--positive-label does not go with --loss {options.loss}, which learns labels "
                "as they are. Use --loss logistic, hinge or perceptron, or drop it."
            )
        if how.hogwild and (at_once or options.in_batches or options.model in NETWORKS):
            raise UsageError(
                "--hogwild is for linear, fm and ffm models that learn row by row. Drop it: "
                "solvers, networks and large batches use all threads without it."
            )
        if how.checkpoint_every is not None:
            if self._model_file is None:
                raise UsageError("--checkpoint-every writes MODEL.ckpt, so -o must name a file.")
            if at_once or options.in_batches:
                name = "optimizer" if at_once else "batch_size"
                flag = as_flags({name: getattr(options, name)})
                raise UsageError(
                    f"--checkpoint-every does not go with {flag}. Drop one of them: a linear "
                    "model has checkpoints when it learns row by row."
                )

    def run_on_files(
        self,
        inputs: Sequence[Input],
        valid: Sequence[Input],
        progress: Progress,
        on_epoch: EpochListener,
    ) -> Model:
        return self.run(*self._opened(inputs, valid), inputs, progress, on_epoch)

    def _opened(
        self, inputs: Sequence[Input], valid: Sequence[Input]
    ) -> tuple[Dataset, Dataset | None]:
        encoder = self._resumed.encoder if self._resumed else None
        data = open_for_training(
            inputs, DataOptions.parse(self.given), self.needs, encoder, self.options.seed
        )
        held_out = (
            open_for_scoring(valid, DataOptions.parse(self.given), self.needs, data.encoder)
            if valid
            else None
        )
        return data, held_out

    def run(
        self,
        data: Dataset,
        held_out: Dataset | None,
        inputs: Sequence[Input] = (),
        progress: Progress = silent,
        on_epoch: EpochListener = lambda metrics: None,
    ) -> Model:
        resumed, threads = self._resumed, self.resources.thread_count
        checkpoints = self._checkpoints
        if resumed is not None:
            resuming.check_data(resumed, data.negatives_kept, data.encoder, data.source.name)
        self._warn_of_bias(data.negatives_kept)
        features = FeatureMap() if resumed is None else resumed.features
        stream = windows(data.source.blocks(), features, self._has_checkpoints())
        with contextlib.ExitStack() as until_saved, contextlib.ExitStack() as stack:
            validation = None
            if held_out is not None:
                share = dataclasses.replace(self.resources, memory=self.resources.memory // 4)
                validation = Validation(held_out.source, stack.enter_context(Spool(share)), threads)
            if threads > 1:
                stream = stack.enter_context(contextlib.closing(in_background(stream, 2)))
            first = next(stream)
            model = resumed or new_model(self.options, data, first, features, threads, validation)
            model.encoder, model.positive_label = data.encoder, self.given["positive_label"]
            monitor = TrainingMonitor(model, data.source.name)
            stream = self._watched(itertools.chain([first], stream), model, monitor, inputs)
            del first
            until_saved.enter_context(self._saving_on_signal(model))
            spool = stack.enter_context(Spool(self.resources))
            run = Run(
                model, data.source.name, stream, data.source.fraction_read, spool, validation,
                threads, self._how.hogwild, checkpoints, progress, on_epoch,
            )  # fmt: skip
            fit(run)
            stack.close()  # saving needs the memory that the rows took
            self._finish(model, monitor, inputs)
        return model

    def _saving_on_signal(self, model: Model) -> contextlib.AbstractContextManager[None]:
        if self._checkpoints is None:
            return contextlib.nullcontext()
        return self._checkpoints.saving_on_signal(model)

    def _finish(self, model: Model, monitor: TrainingMonitor, inputs: Sequence[Input]) -> None:
        monitor.after_training(model.history.epochs[model.history.best_epoch - 1]["train_loss"])
        read = [each.fingerprint for each in inputs if each.fingerprint is not None]
        remembered = list(dict.fromkeys([*model.history.inputs, *read]))
        model.history.inputs = remembered[-_REMEMBERED_INPUTS:]
        if self._output is not None:
            save_model(model, self._output)
        if self._model_file is not None and self._has_checkpoints():
            discard_checkpoint(self._model_file)

    def _has_checkpoints(self) -> bool:
        return self._checkpoints is not None or self._resumes_midway

    def _warn_of_bias(self, negatives_kept: float) -> None:
        if self.options.positive_weight != 1 and self.options.loss == "logistic":
            log.warning(
                "--positive-weight shifts predictions on purpose, and that is not undone. "
                "For true click rates, run `ctrlr calibrate` afterwards."
            )
        if negatives_kept != 1 and self.options.loss != "logistic":
            log.warning("only the logistic loss can correct for the sampling of non-clicks.")

    def _watched(
        self,
        stream: Iterator[Window],
        model: Model,
        monitor: TrainingMonitor,
        inputs: Sequence[Input],
    ) -> Iterator[Window]:
        learned = set(model.history.inputs)
        unchecked = list(inputs) if learned else []
        for window in stream:
            while unchecked and unchecked[0].fingerprint is not None:
                resuming.warn_if_learned(unchecked.pop(0), learned)
            monitor.see(window)
            yield window
        monitor.after_reading()


def fit(run: Run) -> None:
    if run.model.options.optimizer in SOLVERS:
        from ctrlr.training.solving import run_solver  # scipy is slow to import

        run_solver(run)
    else:
        run_epochs(run)


def new_model(
    options: TrainOptions,
    data: Dataset,
    first: Window,
    features: FeatureMap,
    threads: int,
    validation: Validation | None = None,
) -> Model:
    """An untrained model, with what the user left open picked from the first rows."""
    name = data.source.name
    picked: dict[str, Any] = dict(picking.shape_options(options, first, data.field_count, name))
    shaped = dataclasses.replace(options, **picked)
    is_all = first.is_short
    if options.optimizer in SOLVERS:
        from ctrlr.training.solving import pick_for_solver

        picked |= pick_for_solver(shaped, first, features, name)
    elif options.in_batches:
        from ctrlr.training.batches import pick_for_batches

        picked |= pick_for_batches(shaped, first, features, name, threads)
    else:
        held_out: list[Window] = []
        if is_all and validation is not None:
            spool = validation.read(features, Layout.of(shaped))
            held_out = list(spool) if spool.row_count <= WINDOW_ROWS else []
        picked |= picking.pick_rates(shaped, first, features, name, threads, held_out)
    options = dataclasses.replace(options, **picked)
    model = Model(Parameters(options, Layout.of(options)), features)
    model.history.picked, model.negatives_kept = list(picked), data.negatives_kept
    if is_all:
        # λ is known for good and can be shown as it is.
        picked = dict(
            (name.removesuffix("_sum"), float(f"{value / len(first):.12g}"))
            if name in ("l1_sum", "l2_sum")
            else (name, value)
            for name, value in picked.items()
        )
    if picked:
        log.info("Picked %s", as_flags(picked))
    return model
