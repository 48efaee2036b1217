"""Choosing a format, and refusing the models that it cannot express."""

import os
from collections.abc import Callable
from typing import NamedTuple

from ctrlr.config.export import ExportOptions
from ctrlr.errors import ModelError, UsageError, import_extra
from ctrlr.models.trained import TrainedModel
from ctrlr.registry import EXPORTS, in_words


class ExportSpec(NamedTuple):
    write: Callable[[TrainedModel, str], int]  # returns how many features it wrote
    expresses: Callable[[TrainedModel], bool]  # by the kind of model alone
    extra: str | None = None  # the optional library that it needs


def format_for(path: str, options: ExportOptions) -> str:
    chosen = options.format or os.path.splitext(path)[1][1:].lower()
    if chosen not in EXPORTS:
        raise UsageError(f"Say what to write with --format {in_words(list(EXPORTS))}.")
    if extra := EXPORTS[chosen].extra:
        import_extra(extra, extra, f"Export to {chosen.upper()}")
    return chosen


def export_model(model: TrainedModel, path: str, chosen: str) -> int:
    """Returns how many features were written."""
    spec: ExportSpec = EXPORTS[chosen]
    if not spec.expresses(model):
        others = EXPORTS.names_where(lambda other: other.expresses(model))
        advice = f"Use --format {others}." if others else "Score it with `ctrlr predict`."
        raise ModelError(
            f"--format {chosen} cannot express --model {model.options.model}. {advice}"
        )
    return spec.write(model, path)
