"""The options of export."""

from dataclasses import dataclass

from ctrlr.config.options import Options, choice, option


@dataclass(frozen=True)
class ExportOptions(Options):
    format: str | None = option(
        None, choice("onnx", "liblinear", "tsv"), "What to write. Default: as PATH's extension."
    )
