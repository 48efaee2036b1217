"""Changes to the columns and crosses of a model that is resumed."""

from dataclasses import dataclass

from ctrlr.config.common import COLUMN, COLUMNS
from ctrlr.config.options import Options, listed, option, repeated

_CROSSES = repeated(listed(COLUMN, "A,B"))


@dataclass(frozen=True)
class SchemaOptions(Options):
    GROUP = "Changing the columns on --resume"

    add_column: tuple[str, ...] = option(
        (),
        COLUMNS,
        "Use these columns too: as categories, unless --numeric or the like names them.",
    )
    drop_column: tuple[str, ...] = option((), COLUMNS, "Stop using these, and their crosses.")
    add_cross: tuple[tuple[str, ...], ...] = option((), _CROSSES, "Add this cross. Repeatable.")
    drop_cross: tuple[tuple[str, ...], ...] = option((), _CROSSES, "Drop this cross. Repeatable.")
