"""Choosing a format, and refusing the models that it cannot express."""

import importlib
import os
from typing import TYPE_CHECKING

from ctrlr.config.export import ExportOptions
from ctrlr.errors import ModelError, UsageError, import_extra

if TYPE_CHECKING:
    from ctrlr.models.trained import Model

# Each format is a module here with a function `write(model, path)`.
_MODELS = {
    "onnx": ("linear", "fm", "ffm", "dnn", "deepfm"),
    "tsv": ("linear", "fm"),
    "liblinear": ("linear",),
}


def format_for(path: str, options: ExportOptions) -> str:
    chosen = options.format or os.path.splitext(path)[1][1:].lower()
    if chosen not in _MODELS:
        raise UsageError("Say what to write with --format onnx, liblinear or tsv.")
    if chosen == "onnx":
        import_extra("onnx", "onnx", "Export to ONNX")
    return chosen


def export_model(model: "Model", path: str, chosen: str) -> int:
    """Returns how many features were written. Settles the model's table."""
    kind = model.options.model
    if kind not in _MODELS[chosen]:
        others = " or ".join(name for name, kinds in _MODELS.items() if kind in kinds)
        advice = f"Use --format {others}." if others else "Score it with `ctrlr predict`."
        raise ModelError(f"--format {chosen} cannot express --model {kind}. {advice}")
    features: int = importlib.import_module(f"ctrlr.export.{chosen}").write(model, path)
    return features
