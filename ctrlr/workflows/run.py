"""From a log to a model: split, then encode and train, then evaluate, then learn the rest.

The judged model is fitted on the training part alone, and nothing in the output folder changes
until all is done.
"""

import hashlib
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ctrlr import limits
from ctrlr.config.encode import DataOptions, column_key
from ctrlr.config.files import is_unedited, signed
from ctrlr.config.preparing import SplitOptions
from ctrlr.config.scoring import EvalOptions
from ctrlr.config.train import FitOptions
from ctrlr.data.block import RowSpec
from ctrlr.errors import MissingExtraError, UsageError
from ctrlr.evaluation.evaluate import Evaluation, evaluate_model
from ctrlr.features.dataset import QID
from ctrlr.features.sidecar import SIDECAR_FILE
from ctrlr.io.inputs import Input, name_of, paths_of, replayable
from ctrlr.metrics.results import Metrics
from ctrlr.models.base import needs_of
from ctrlr.models.trained import TrainedModel
from ctrlr.persistence.container import MODEL_FILE
from ctrlr.persistence.model_file import save_model
from ctrlr.report.pages import REPORT_FILE, features_to_show, require_libraries, write_eval_report
from ctrlr.rules import resolved
from ctrlr.runtime import stores
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.files import OutputFolder, atomic_folder
from ctrlr.runtime.outputs import Guard, head_of, is_marked, mark_path, starting
from ctrlr.runtime.progress import Observer, Progress
from ctrlr.training.tidying import plain_blocks
from ctrlr.workflows.final import final_model, stretch_profile
from ctrlr.workflows.init.proposal import GUESSED_CONFIG
from ctrlr.workflows.split import PART_FILE, SplitSummary, split
from ctrlr.workflows.surveying import PartsWatch, on_tidy_parts
from ctrlr.workflows.train import train

log = logging.getLogger(__name__)

MODEL, METRICS, REPORT, PARTS_FOLDER = "model.ctrlr", "metrics.json", "report.html", "parts"
FINAL, CONFIG = "final.ctrlr", "config.toml"
_ROWS_FOR_ADVICE = 5000
_METRICS_FILE = starting("a file of metrics", rb'\{\s*"rows": .{,80}"weight": ')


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
    best_epoch: int  # of the judged model
    evaluation: Evaluation
    written: list[str]  # the names of the files


def run_pipeline(
    inputs: Sequence[Input],
    output: str,
    guard: Guard,
    steps: RunSteps,
    progress: Progress,
    on_split: Callable[[SplitSummary], None],
    observers: Sequence[Observer],
    as_json: Callable[[Metrics], str],
    config: str | None,
) -> RunResult:
    """Write the parts, both models, the figures, the report and any `config` into `output`."""
    steps = replace(steps, fit=steps.fit_sharing(steps.split.time_format))
    needs = _check_before_splitting(inputs, steps)
    guard, reported = guard.reading(paths_of(inputs)), _can_report()
    guard.spare_inputs(output)
    written = {MODEL: MODEL_FILE, FINAL: MODEL_FILE, METRICS: _METRICS_FILE}
    written |= {REPORT: REPORT_FILE} if reported else {}
    written |= {} if config is None else {CONFIG: GUESSED_CONFIG}
    with atomic_folder(output, steps.split_data.resources.temp_dir) as folder:
        for name, kind in written.items():
            guard.check(folder.target(name), kind)
        _check_parts_folder(folder.target(PARTS_FOLDER), inputs)
        # A store takes them in this order, and the model is the dearest to make again.
        model_file, final_file = folder.staged(MODEL), folder.staged(FINAL)
        after_run = bool(_METRICS_FILE.recognises(folder.target(METRICS)))
        log_files = replayable(inputs, steps.fit.data.resources)

        def attempt(
            splitting: SplitOptions, copies: Array | None, watch: PartsWatch | None
        ) -> tuple[TrainedModel, list[Input], FitOptions]:
            how = splitting, steps.split_data, progress, PARTS_FOLDER, after_run, copies
            on_split(summary := split(log_files, folder, guard, *how))
            parts = [_part(folder, part.path, name, inputs) for name, part in summary.parts.items()]
            fitting = steps.fit_sharing(summary.time_format)
            fitting = fitting.replace(data=_for_parts(fitting.data, inputs))
            if watch:
                watch.held_out = parts[1:], fitting.data
            seen_by = [*observers, *filter(None, [watch])]
            model = train(parts[:1], fitting, parts[1:2], observers=seen_by, progress=progress)
            times = summary.rows / summary.parts["train"].rows
            stretch_profile(model, times, len(inputs), copies is not None)
            return model, parts, fitting

        how = steps.split, steps.fit, needs, progress
        model, parts, fitting = on_tidy_parts(attempt, log_files, *how)
        training, test, judging = parts[:1], parts[2:], _for_parts(steps.eval_data, inputs)
        evaluation = evaluate_model(model, test, steps.eval, judging, progress, reported)
        save_model(model, model_file)
        if evaluation.metrics["rows"] >= _ROWS_FOR_ADVICE:
            from ctrlr.search.live import tell_worth_of_a_feed

            tell_worth_of_a_feed(model, test, fitting.data)
        if reported:
            features = features_to_show(model, training, fitting.data)
            report = folder.staged(REPORT)
            write_eval_report(report, evaluation, test[0].name, model, MODEL, features)
        best_epoch, record = model.history.best_epoch, _record(model, fitting, steps.split, inputs)
        save_model(final_model(model, model_file, parts, fitting, log_files, progress), final_file)
        record["sha256"] = {MODEL: _sha256(model_file), FINAL: _sha256(final_file)}
        evaluation.metrics["run"] = record
        folder.write(METRICS, f"{as_json(evaluation.metrics)}\n".encode())
        _replace_config(folder, config, guard)
        for name in _earlier_files(folder):
            if not guard.reads(folder.target(name)):
                folder.remove(name)
    return RunResult(best_epoch, evaluation, list(written))


def _record(
    model: TrainedModel, fit: FitOptions, splitting: SplitOptions, inputs: Sequence[Input]
) -> Metrics:
    """What the figures are of. The options are those in effect, whether given or picked."""
    encoding = model.encoder.options.changed() if model.encoder else {}
    options = {
        "split": splitting.as_dict(),
        "encode": fit.data.read.changed() | encoding,
        "train": fit.data.sampling.changed() | model.options.as_dict(),
    }
    data = [{"name": each.name, "bytes": each.size} for each in inputs]
    return {"model": MODEL, "data": data, "options": options}


def _sha256(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _earlier_files(folder: OutputFolder) -> Iterator[str]:
    """Those that describe an earlier model, and that this run may have nothing to replace with."""
    if REPORT_FILE.recognises(folder.target(REPORT)):
        yield REPORT
    parts = folder.target(PARTS_FOLDER)
    if stores.is_folder(parts):
        for path in stores.listing(parts, False) if stores.is_remote(parts) else os.listdir(parts):
            name = os.path.join(PARTS_FOLDER, os.path.basename(path))
            if not folder.writes(name) and is_marked(folder.target(name), PART_FILE):
                yield from (name, mark_path(name))
                if SIDECAR_FILE.recognises(folder.target(f"{name}.json")):
                    yield f"{name}.json"


def _replace_config(folder: OutputFolder, config: str | None, guard: Guard) -> None:
    """An earlier one is kept, since it may be the only record of that run's flags."""
    path, text = folder.target(CONFIG), (config or "").encode()
    earlier = head_of(path, limits.CONFIG_BYTES)
    if config is not None:
        folder.write(CONFIG, signed(text, "init"))
    elif is_unedited(earlier, "init") and not guard.reads(path):
        folder.remove(CONFIG)
    else:
        return
    if earlier not in (b"", text, signed(text, "init")):
        copies = (f"{path}.{number}.bak" for number in itertools.count(1))
        kept = next(name for name in copies if not (os.path.lexists(name) or stores.is_file(name)))
        folder.write(os.path.basename(kept), earlier)
        log.info("The earlier %s is kept as %s. To use one, name it before the log.", CONFIG, kept)


def _for_parts(options: DataOptions, inputs: Sequence[Input]) -> DataOptions:
    """The parts are UTF-8 with standard quotes, and have a header if partitions added columns."""
    columns = () if inputs[0].partition_columns else options.read.columns
    read = options.read.replace(encoding=None, backslash_quotes=False, columns=columns)
    return options.replace(read=read)


def _check_before_splitting(inputs: Sequence[Input], steps: RunSteps) -> RowSpec:
    """A wrong option or column name must not wait for a sort that may take hours."""
    steps.fit.data.encode.check()
    needs = replace(needs_of(resolved(steps.fit).train), quiet=True)
    if all(source.path and source.size for source in inputs):
        named = (*steps.eval.by, steps.eval.group)
        columns = tuple(name for name in named if name and name != QID)
        next(plain_blocks(inputs, steps.fit.data, replace(needs, columns=columns)))
    return needs


def _check_parts_folder(folder: str, inputs: Sequence[Input]) -> None:
    kept, paths = os.path.realpath(folder), [source.path for source in inputs if source.path]
    if os.path.isfile(kept) or kept in (os.path.dirname(os.path.realpath(path)) for path in paths):
        raise UsageError(f"{kept}: the parts would replace what is there. Choose another -o.")


def _part(folder: OutputFolder, path: str, name: str, inputs: Sequence[Input]) -> Input:
    part = Input(folder.staged(os.path.join(PARTS_FOLDER, os.path.basename(path))))
    part.is_excerpt = True
    part.name = f"the {name} part of {os.path.basename(name_of(inputs))}"
    return part


def _can_report() -> bool:
    try:
        require_libraries()
    except MissingExtraError as error:
        log.warning("skipping %s. %s", REPORT, error)
        return False
    return True
