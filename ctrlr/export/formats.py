"""Choosing a format, and refusing the models that it cannot express."""

import os
from collections.abc import Callable
from typing import NamedTuple

from ctrlr.config.scoring import ExportOptions
from ctrlr.errors import ModelError, UsageError, import_extra
from ctrlr.models.trained import TrainedModel
from ctrlr.registry import EXPORTS, in_words
from ctrlr.runtime.files import is_stream
from ctrlr.runtime.outputs import Guard, OutputKind


class ExportSpec(NamedTuple):
    write: Callable[[TrainedModel, str], int]  # returns how many features it wrote
    expresses: Callable[[TrainedModel], bool]  # by the kind of model alone
    kind: OutputKind
    extra: str | None = None  # the optional library that it needs
    suffix: str | None = None  # of its files, where that is not its name
    is_model: bool = False  # whether ctrlr itself reads it, so that --float16 applies
    companion: str | None = None  # the suffix of a second file that a large model needs


def format_for(path: str, options: ExportOptions) -> str:
    suffix = os.path.splitext(path)[1][1:].lower()
    named = (name for name in EXPORTS if suffix == EXPORTS[name].suffix)
    chosen = options.format or (suffix if suffix in EXPORTS else next(named, ""))
    if chosen not in EXPORTS:
        raise UsageError(f"Say what to write with --format {in_words(list(EXPORTS))}.")
    if extra := EXPORTS[chosen].extra:
        import_extra(extra, extra, f"Export to {chosen.upper()}")
    if options.float16 and not EXPORTS[chosen].is_model:
        able = EXPORTS.names_where(lambda spec: spec.is_model)
        raise UsageError(f"--float16 goes with --format {able}.")
    return chosen


def check_export(path: str, chosen: str, guard: Guard) -> None:
    spec: ExportSpec = EXPORTS[chosen]
    guard.check(path, spec.kind)
    if spec.companion and not is_stream(path):
        beside = OutputKind(spec.kind.name, lambda _: spec.kind.recognises(path))
        guard.check(path + spec.companion, beside)


def export_model(model: TrainedModel, path: str, chosen: str) -> int:
    """Returns how many features were written."""
    spec: ExportSpec = EXPORTS[chosen]
    if (learned := model.encoder and model.encoder.transform) and not spec.is_model:
        raise ModelError(
            f"--format {chosen} cannot express the model's learned features ({learned.summary()}). "
            f"Use --format {EXPORTS.names_where(lambda other: other.is_model)}."
        )
    if model.encoder and (model.heads or model.encoder.tables) and not spec.is_model:
        extra = "several outputs" if model.heads else "side tables"
        raise ModelError(
            f"--format {chosen} has no place for {extra}. "
            f"Use --format {EXPORTS.names_where(lambda other: other.is_model)}."
        )
    if not spec.expresses(model):
        others = EXPORTS.names_where(lambda other: other.expresses(model))
        cause = f"--format {chosen} cannot express --model {model.options.model}."
        raise ModelError(f"{cause} Use --format {others}.")
    return spec.write(model, path)
