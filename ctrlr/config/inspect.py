"""The options of inspect."""

from dataclasses import dataclass

from ctrlr.config.options import Options, integer, option


@dataclass(frozen=True)
class InspectOptions(Options):
    top: int = option(20, integer(), "List the N strongest weights, or the N largest of a row.")
    rows: int = option(
        1000,
        integer(1),
        "With --explain, stop after N rows. If given with --importance, sample N.",
    )
