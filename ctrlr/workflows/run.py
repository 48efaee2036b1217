"""From a log to a judged model: split, then encode and train, then evaluate.

Everything is fitted on the training part alone, and nothing in the output folder changes until
the model has been judged.
"""

import contextlib
import copy
import itertools
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ctrlr.config.encode import DataOptions, column_key
from ctrlr.config.eval import EvalOptions
from ctrlr.config.split import SplitOptions
from ctrlr.config.train import FitOptions
from ctrlr.data.block import Block, Needs
from ctrlr.errors import DataError, MissingExtraError, UsageError
from ctrlr.evaluation.evaluate import Evaluation, evaluate_model
from ctrlr.evaluation.model_scores import QID
from ctrlr.features.dataset import open_for_training
from ctrlr.io.inputs import Input, name_of
from ctrlr.metrics.results import Metrics
from ctrlr.models.base import needs_of
from ctrlr.models.trained import TrainedModel
from ctrlr.persistence.model_file import save_model
from ctrlr.report.pages import features_to_show, require_libraries, write_eval_report
from ctrlr.runtime import stores
from ctrlr.runtime.files import atomic_output, check_output, move
from ctrlr.runtime.objects import open_file
from ctrlr.runtime.progress import Progress, silent
from ctrlr.training.callbacks import Callback
from ctrlr.training.job import resolved
from ctrlr.workflows.split.parts import SplitSummary, output_folder, split
from ctrlr.workflows.train import train

log = logging.getLogger(__name__)

MODEL, METRICS, REPORT, PARTS_FOLDER = "model.ctrlr", "metrics.json", "report.html", "parts"
CONFIG = "config.toml"
_STAGING = ".parts.ctrlr-partial"


@dataclass(frozen=True)
class RunSteps:
    """The options of each step. Encoding happens within training."""

    split: SplitOptions
    split_data: DataOptions
    fit: FitOptions
    eval: EvalOptions
    eval_data: DataOptions

    def fit_sharing(self, time_format: str | None) -> FitOptions:
        """Where both read one column, the encoder takes the format that `split` has for it."""
        data, encode = self.fit.data, self.fit.data.encode
        same_column = column_key(self.split.time or "") == column_key(encode.time or "")
        if not same_column or encode.time_format or time_format in (None, "number"):
            return self.fit
        return self.fit.replace(data=data.replace(encode=encode.replace(time_format=time_format)))


@dataclass(frozen=True)
class RunResult:
    model: TrainedModel
    evaluation: Evaluation
    written: list[str]  # the names of the files


def run_pipeline(
    inputs: Sequence[Input],
    folder: str,
    steps: RunSteps,
    progress: Progress = silent,
    on_split: Callable[[SplitSummary], None] = lambda summary: None,
    callbacks: Sequence[Callback] = (),
    as_json: Callable[[Metrics], str] = json.dumps,
    config: str | None = None,
) -> RunResult:
    """Write the parts, the model, its figures, the report and any `config` into `folder`."""
    steps = replace(steps, fit=steps.fit_sharing(steps.split.time_format))
    needs = _check_before_splitting(inputs, steps)
    kept, report = os.path.join(folder, PARTS_FOLDER), os.path.join(folder, REPORT)
    reported = _can_report()
    with output_folder(folder), _staging(folder) as staging:
        _check_outputs(folder, inputs)
        summary = split(inputs, staging, steps.split, steps.split_data, progress)
        on_split(_moved(summary, kept))
        training, validation, test = (
            [_part(part.path, name, inputs)] for name, part in summary.parts.items()
        )
        fitting = steps.fit_sharing(summary.time_format)
        fitting = fitting.replace(data=_for_parts(fitting.data, inputs))
        judging = _for_parts(steps.eval_data, inputs)
        with _blaming_the_log(inputs, steps.fit.data, needs):
            model = train(training, fitting, validation, callbacks=callbacks, progress=progress)
            evaluation = evaluate_model(model, test, steps.eval, judging, progress, reported)
        _warn_if_sorted_by_label(steps.split, model, evaluation)
        save_model(model, os.path.join(folder, MODEL))
        _write(os.path.join(folder, METRICS), as_json(evaluation.metrics) + "\n")
        if config is not None:
            _replace_config(os.path.join(folder, CONFIG), config)
        if reported:
            features = features_to_show(model, training, fitting.data)
            write_eval_report(report, evaluation, test[0].name, model, MODEL, features)
        elif stores.is_file(report):
            stores.remove(report)  # it describes an earlier model
        with output_folder(kept):
            for name in os.listdir(staging):
                move(os.path.join(staging, name), os.path.join(kept, name))
    written = [MODEL, METRICS, *[REPORT] * reported, *[CONFIG] * (config is not None)]
    return RunResult(model, evaluation, written)


def _write(path: str, text: str) -> None:
    with atomic_output(path) as file:
        file.write(text.encode())


def _replace_config(path: str, text: str) -> None:
    """One that is there may have been edited, and unlike a model it cannot be made again."""
    if stores.is_file(path):
        with open_file(path) as file:
            if (earlier := file.read()) == text.encode():
                return
        copies = (f"{path}.{number}.bak" for number in itertools.count(1))
        kept = next(name for name in copies if not (os.path.lexists(name) or stores.is_file(name)))
        with atomic_output(kept) as file:
            file.write(earlier)
        log.info("The earlier %s is kept as %s. To use one, name it before the log.", CONFIG, kept)
    _write(path, text)


def _warn_if_sorted_by_label(options: SplitOptions, model: TrainedModel, test: Evaluation) -> None:
    if options.time or options.random or not model.loss.binary or test.metrics["ctr"] is None:
        return
    one_sided = model.history.positives in (0, model.history.rows) or test.metrics["ctr"] in (0, 1)
    if one_sided and model.history.rows:
        log.warning("a part has only clicks, or none. If the log is sorted by label, add --random.")


def _for_parts(options: DataOptions, inputs: Sequence[Input]) -> DataOptions:
    """The parts are UTF-8 with standard quotes, and have a header if partitions added columns."""
    columns = () if inputs[0].partition_columns else options.read.columns
    read = options.read.replace(encoding=None, backslash_quotes=False, columns=columns)
    return options.replace(read=read)


def _check_before_splitting(inputs: Sequence[Input], steps: RunSteps) -> Needs:
    """A wrong option or column name must not wait for a sort that may take hours."""
    steps.fit.data.encode.check()
    needs = replace(needs_of(resolved(steps.fit).train), quiet=True)
    if _are_files(inputs):
        named = (*steps.eval.by, steps.eval.group)
        columns = tuple(name for name in named if name and name != QID)
        next(_blocks(inputs, steps.fit.data, replace(needs, columns=columns)))
    return needs


def _check_outputs(folder: str, inputs: Sequence[Input]) -> None:
    paths = [source.path for source in inputs if source.path]
    for name in (MODEL, METRICS, REPORT, CONFIG):
        check_output(os.path.join(folder, name), paths)
    kept = os.path.realpath(os.path.join(folder, PARTS_FOLDER))
    if os.path.isfile(kept) or kept in (os.path.dirname(os.path.realpath(path)) for path in paths):
        raise UsageError(f"{kept}: the parts would replace what is there. Choose another -o.")


def _are_files(inputs: Sequence[Input]) -> bool:
    return all(source.path and source.size for source in inputs)


def _blocks(inputs: Sequence[Input], options: DataOptions, needs: Needs) -> Iterator[Block]:
    """The log, read only for the error that it may raise. A vocabulary would take a whole pass."""
    encode = options.encode
    hashing = encode.replace(
        one_hot=False, min_count=1, given=encode.given - {"one_hot", "min_count"}
    )
    fresh = list(map(copy.copy, inputs))
    return open_for_training(fresh, options.replace(encode=hashing), needs).source.blocks()


@contextlib.contextmanager
def _blaming_the_log(inputs: Sequence[Input], options: DataOptions, needs: Needs) -> Iterator[None]:
    """A line in a shuffled part tells the user little, so find the bad row in their own file."""
    try:
        yield
    except DataError as error:
        if error.file and _are_files(inputs):
            for _ in _blocks(inputs, options, needs):
                pass
        raise


@contextlib.contextmanager
def _staging(folder: str) -> Iterator[str]:
    """Its name is fixed, so the next run clears away what a killed one left."""
    remote = stores.is_remote(folder)
    staging = os.path.join(tempfile.mkdtemp(prefix="ctrlr-") if remote else folder, _STAGING)
    shutil.rmtree(staging, ignore_errors=True)
    try:
        yield staging
    finally:
        shutil.rmtree(os.path.dirname(staging) if remote else staging, ignore_errors=True)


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


def _can_report() -> bool:
    try:
        require_libraries()
    except MissingExtraError as error:
        log.warning("skipping %s. %s", REPORT, error)
        return False
    return True
