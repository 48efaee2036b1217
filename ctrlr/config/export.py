"""The options of export."""

from dataclasses import dataclass

from ctrlr.config.options import SWITCH, Options, choice, option
from ctrlr.registry import EXPORTS


@dataclass(frozen=True)
class ExportOptions(Options):
    format: str | None = option(
        None, choice(*EXPORTS), "What to write. Default: as PATH's extension."
    )
    float16: bool = option(False, SWITCH, "Store a serving export's vectors in half the room.")
