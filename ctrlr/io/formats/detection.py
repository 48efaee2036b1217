"""The one place that decides an input's format."""

import importlib
from collections.abc import Sequence
from typing import Any

from ctrlr.io.formats import SPARSE_FORMATS, TABLE_FORMATS
from ctrlr.io.formats.base import Format, Match, SparseFormat
from ctrlr.io.inputs import Input


def detect_format(
    source: Input, named: str | None, expect_table: bool | None = None
) -> type[Format]:
    """`named` is --input-format.

    What is in doubt goes to the kind of format that is expected, whose reader can best explain it.
    """
    if named:
        return sparse_format(named) if named in SPARSE_FORMATS else table_format(source, named)
    head = source.head()
    sparse, match = _best(SPARSE_FORMATS, head)
    if match >= Match.LIKELY or (match and not expect_table):
        return sparse
    table, match = _best(TABLE_FORMATS, head)
    return sparse if expect_table is False and match < Match.LIKELY else table


def table_format(source: Input, named: str | None) -> type[Format]:
    """For an input that must be a table. A signature outweighs the name."""
    table, match = _best(TABLE_FORMATS, source.head())
    if named and named in TABLE_FORMATS and match < Match.CERTAIN:
        table = _load(named)
    return table


def sparse_format(name: str) -> type[SparseFormat]:
    found: type[SparseFormat] = _load(name)
    return found


def is_table(form: type[Format]) -> bool:
    return not issubclass(form, SparseFormat)


def _load(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}").FORMAT


def _best(names: Sequence[str], head: bytes) -> tuple[type[Format], Match]:
    matches = [(form, form.match(head)) for form in map(_load, names)]
    return max(matches, key=lambda pair: pair[1])
