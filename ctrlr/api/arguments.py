"""What callers pass: keywords that stand for flags, and data as paths, a matrix or a table."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ctrlr.api.frames import as_table, is_table
from ctrlr.config.options import AnyOptions, Options, refuse_unknown
from ctrlr.errors import UsageError
from ctrlr.features.dataset import Data
from ctrlr.io.inputs import Input, Matrix, find_inputs

Path = str | os.PathLike[str]
Paths = Path | Sequence[Path]


def parsed(cls: type[AnyOptions], keywords: Mapping[str, Any], *known: type[Options]) -> AnyOptions:
    """The keywords that are options of `cls`. Each must be one of the `known` classes'."""
    refuse_unknown(keywords, *known)
    return cls.parse(keywords)


def inputs_of(paths: Paths) -> list[Input]:
    return find_inputs([paths] if isinstance(paths, str | os.PathLike) else paths)


def data_of(
    data: Any, labels: Any = None, weights: Any = None, *, name: str = "the matrix"
) -> Data:
    """Only a matrix has labels and weights that come apart from it."""
    found = _files_or_table(data)
    if found is None:
        return Matrix(data, labels, weights, name)
    if labels is not None or weights is not None:
        raise UsageError(
            "Files and tables hold their own labels and weights: a table's columns are named "
            "by label= and weight=. To use a table as a matrix of numbers, pass .to_numpy()."
        )
    return found


def _files_or_table(data: Any) -> Any:
    listed = data if isinstance(data, list | tuple) else [data]
    if all(isinstance(each, str | os.PathLike) for each in listed):
        return inputs_of(listed)
    return as_table(data) if is_table(data) else None
