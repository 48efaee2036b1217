"""What callers pass: keywords that stand for flags, and data as paths, a matrix or a table."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ctrlr.config.options import Options, options_of, parse_all, select, suggestion
from ctrlr.errors import DataError, UsageError, quoted
from ctrlr.io.inputs import Input, find_inputs

Path = str | os.PathLike[str]
Paths = Path | Sequence[Path]


def checked(keywords: Mapping[str, Any], *classes: type[Options]) -> dict[str, Any]:
    """The keywords as a command would hand them on. None stands for one that is not given."""
    known = [name for cls in classes for name in options_of(cls)]
    for name in keywords:
        if name not in known:
            raise UsageError(f"Unknown option {quoted(name)}.{suggestion(name, known)}")
    parsed = (parse_all(cls, select(cls, keywords)) for cls in classes)
    return {name: value for values in parsed for name, value in values.items()}


def inputs_of(paths: Paths) -> list[Input]:
    return find_inputs([paths] if isinstance(paths, str | os.PathLike) else paths)


def files_or_table(data: Any) -> Any:
    """Inputs or a pyarrow Table, as the readers take them. None for anything else."""
    listed = data if isinstance(data, list | tuple) else [data]
    if all(isinstance(each, str | os.PathLike) for each in listed):
        return inputs_of(listed)
    if isinstance(data, Mapping) and not hasattr(data, "tocsr"):
        return _table(data)
    # Where there is a DataFrame, pandas is loaded.
    frames = getattr(sys.modules.get("pandas"), "DataFrame", ())
    if isinstance(data, frames):
        return _table(data, from_pandas=True)
    return _table(data) if hasattr(data, "__arrow_c_stream__") else None


def _table(data: Any, from_pandas: bool = False) -> Any:
    import pyarrow as pa

    try:
        return pa.Table.from_pandas(data, preserve_index=False) if from_pandas else pa.table(data)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        cause = "; ".join(map(str, error.args))
        advice = "Give each column one name, one type and the same length."
        raise DataError(f"{cause}. {advice}", "the table") from None
