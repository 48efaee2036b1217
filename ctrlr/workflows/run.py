"""From a log to a judged model: split, then encode and train, then evaluate.

Everything is fitted on the training part alone, and nothing in the output folder changes until
the model has been judged.
"""

import contextlib
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ctrlr.config.encode import DataOptions, EncodeOptions, column_key
from ctrlr.config.eval import EvalOptions
from ctrlr.config.split import SplitOptions
from ctrlr.data.block import Needs
from ctrlr.errors import DataError, MissingExtraError, UsageError
from ctrlr.evaluation.evaluate import Evaluation, evaluate_model
from ctrlr.evaluation.inspect import strongest_features
from ctrlr.features.dataset import is_raw, open_for_training
from ctrlr.io.inputs import Input, name_of
from ctrlr.models.trained import Model
from ctrlr.persistence.model_file import save_model
from ctrlr.report.pages import require_libraries, write_eval_report
from ctrlr.runtime.files import check_output
from ctrlr.runtime.progress import Progress, silent
from ctrlr.training.epochs import EpochListener
from ctrlr.training.trainer import Job, train
from ctrlr.workflows.split.parts import SplitSummary, output_folder, split

log = logging.getLogger(__name__)

MODEL, METRICS, REPORT, PARTS_FOLDER = "model.ctrlr", "metrics.json", "report.html", "parts"
_STAGING = ".parts.ctrlr-partial"
_NAMED_FEATURES = 20


@dataclass(frozen=True)
class Steps:
    """The options given for each step, by name. Encoding happens within training."""

    split: Mapping[str, Any]
    train: Mapping[str, Any]
    eval: Mapping[str, Any]


@dataclass(frozen=True)
class Outcome:
    model: Model
    evaluation: Evaluation
    reported: bool


def run_pipeline(
    inputs: Sequence[Input],
    folder: str,
    steps: Steps,
    progress: Progress = silent,
    on_split: Callable[[SplitSummary], None] = lambda summary: None,
    on_epoch: EpochListener = lambda metrics: None,
) -> Outcome:
    """Write the parts, the model and the report into `folder`."""
    steps = _sharing_time_format(steps, steps.split.get("time_format"))
    needs = _check_before_splitting(inputs, steps)
    kept, report = os.path.join(folder, PARTS_FOLDER), os.path.join(folder, REPORT)
    reported = _can_report()
    with output_folder(folder), _staging(folder) as staging:
        _check_outputs(folder, inputs)
        summary = split(
            inputs,
            staging,
            SplitOptions.parse(steps.split),
            DataOptions.parse(steps.split),
            progress,
        )
        on_split(_moved(summary, kept))
        training, validation, test = (
            [_part(part.path, name, inputs)] for name, part in summary.parts.items()
        )
        # The parts are UTF-8, whatever the log was.
        fitting = {**_sharing_time_format(steps, summary.time_format).train, "encoding": None}
        with _blaming_the_log(inputs, steps.train, needs):
            model = train(training, fitting, validation, None, None, progress, on_epoch)
            evaluation = evaluate_model(model, test, {**steps.eval, "encoding": None}, progress)
        save_model(model, os.path.join(folder, MODEL))
        if reported:
            logs = (
                training
                if model.encoder and is_raw(training[0], DataOptions.parse(fitting))
                else None
            )
            features = strongest_features(model, _NAMED_FEATURES, logs, fitting)
            write_eval_report(report, evaluation, test[0].name, model, MODEL, features)
        elif os.path.isfile(report):
            os.remove(report)  # it describes an earlier model
        os.makedirs(kept, exist_ok=True)
        for name in os.listdir(staging):
            os.replace(os.path.join(staging, name), os.path.join(kept, name))
    return Outcome(model, evaluation, reported)


def _check_before_splitting(inputs: Sequence[Input], steps: Steps) -> Needs:
    """A wrong option or column name must not wait for a sort that may take hours."""
    judging = EvalOptions.parse(steps.eval)
    EncodeOptions.parse(steps.train).check()
    needs = Job(steps.train, validated=True).needs
    if _are_files(inputs):
        columns = tuple(name for name in (judging.by, judging.group) if name and name != "qid")
        _read_quietly(inputs, steps.train, replace(needs, columns=columns), whole=False)
    return needs


def _check_outputs(folder: str, inputs: Sequence[Input]) -> None:
    paths = [source.path for source in inputs if source.path]
    for name in (MODEL, METRICS, REPORT):
        check_output(os.path.join(folder, name), paths)
    kept = os.path.realpath(os.path.join(folder, PARTS_FOLDER))
    if os.path.isfile(kept) or kept in (os.path.dirname(os.path.realpath(path)) for path in paths):
        raise UsageError(f"{kept}: the parts would replace what is there. Choose another -o.")


def _are_files(inputs: Sequence[Input]) -> bool:
    return all(source.path and source.size for source in inputs)


def _read_quietly(
    inputs: Sequence[Input], given: Mapping[str, Any], needs: Needs, whole: bool
) -> None:
    """Read the log, or its start, only for the error that it may raise."""
    hashing = {**given, "one_hot": None, "min_count": None}  # a vocabulary would read it all
    logger = logging.getLogger("ctrlr")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        data = open_for_training(
            [Input(source.path) for source in inputs], DataOptions.parse(hashing), needs
        )
        for _ in data.source.blocks():
            if not whole:
                break
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def _blaming_the_log(
    inputs: Sequence[Input], given: Mapping[str, Any], needs: Needs
) -> Iterator[None]:
    """A line in a shuffled part tells the user little, so find the bad row in their own file."""
    try:
        yield
    except DataError as error:
        if error.file and _are_files(inputs):
            _read_quietly(inputs, given, needs, whole=True)
        raise


@contextlib.contextmanager
def _staging(folder: str) -> Iterator[str]:
    """Its name is fixed, so the next run clears away what a killed one left."""
    staging = os.path.join(folder, _STAGING)
    shutil.rmtree(staging, ignore_errors=True)
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _moved(summary: SplitSummary, folder: str) -> SplitSummary:
    parts = {
        name: replace(part, path=os.path.join(folder, os.path.basename(part.path)))
        for name, part in summary.parts.items()
    }
    return replace(summary, parts=parts)


def _part(path: str, name: str, inputs: Sequence[Input]) -> Input:
    part = Input(path)
    part.name = f"the {name} part of {os.path.basename(name_of(inputs))}"
    return part


def _sharing_time_format(steps: Steps, form: str | None) -> Steps:
    """Where both read one column, the encoder takes the form that `split` was given or found."""
    columns = {column_key(step.get("time") or "") for step in (steps.split, steps.train)}
    if len(columns) > 1 or form in (None, "number"):
        return steps
    return replace(steps, train={"time_format": form, **steps.train})


def _can_report() -> bool:
    try:
        require_libraries()
    except MissingExtraError as error:
        log.warning("skipping %s. %s", REPORT, error)
        return False
    return True
