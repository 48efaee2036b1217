"""Finding a table's columns. This module does not load pyarrow."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ctrlr import limits
from ctrlr.config.encode import column_key
from ctrlr.config.options import suggestion
from ctrlr.errors import DataError, quoted

log = logging.getLogger(__name__)

# Avro's JSON wraps the value of a union in the name of its type.
AVRO_TYPES = ("string", "int", "long", "float", "double", "boolean", "array")


@dataclass(frozen=True)
class TextRules:
    """How typed values are written as text. An encoder keeps those that it was fitted with."""

    # Without this, a number is as Arrow prints it, and a float is rounded to that text.
    exact_numbers: bool = True
    whole_floats_below: float = 2.0**53  # up to this size they are written in all their digits
    json_lists: bool = True  # or their items are joined by the tag separator
    canonical: bool = True  # whether all notations of a value become one, by the rule in `values`


@dataclass(frozen=True)
class ColumnSpec:
    """The columns to read."""

    columns: Sequence[str]
    optional: Sequence[str] = ()  # a file may lack these; without a header, all or none of them
    extra: Sequence[str] = ()  # columns of the layout, which are read where a file has them once
    numbers: Sequence[str] = ()  # those that show the file's decimal mark
    # The table that is expected: it names the columns of a file without a header, and a
    # column outside it gets a warning.
    layout: Sequence[str] = ()
    outcomes: Sequence[str] = ()  # in the layout, but a file without a header may lack them all
    advice: Mapping[str, str] = field(default_factory=dict)  # for a file that lacks that column
    rules: TextRules = TextRules()
    tag_separator: str = ","  # for rules without `json_lists`
    decimal: str | None = None  # the mark in training, for a file that leaves doubt
    impressions: str | None = None  # the column that counts them, in a report that may have totals
    short_rows: bool = False  # whether a row may lack cells at its end, past all that are wanted
    stages: Sequence[Callable[[Any], Any]] = ()  # that each batch goes through once it is parsed

    @property
    def keys(self) -> set[str]:
        """Of every column that is asked for or expected."""
        return set(map(column_key, (*self.columns, *self.optional, *self.layout)))


def looks_delimited(head: bytes) -> bool:
    """Whether the first line has a delimiter before anything that LibSVM could hold."""
    return bool(re.match(rb"\s*[^\n#:]*[,;|]", head))


def few(names: Sequence[str], most: int = 5) -> str:
    """The first names, for a message."""
    return ", ".join(map(quoted, names[:most])) + ", …" * (len(names) > most)


def find_columns(names: Sequence[str], wanted: ColumnSpec, file: str) -> dict[str, int]:
    """The place among `names` of each wanted column that is there."""
    if len(names) > limits.COLUMNS:
        raise DataError(f"it has more than the limit of {limits.COLUMNS:,} columns.", file)
    found: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        found.setdefault(column_key(name), []).append(place)
    places = {x: own[0] for x in wanted.extra if len(own := found.get(column_key(x), [])) == 1}
    for name in (*wanted.columns, *wanted.optional):
        matches = found.get(column_key(name), [])
        if len(matches) > 1:
            raise DataError(f"it has two columns named {quoted(name)}. Rename one.", file)
        if matches:
            places[name] = matches[0]
        elif name in wanted.columns:
            hint = suggestion(name, names) + " Check --delimiter." * (len(names) == 1)
            hint += wanted.advice.get(name, "")
            raise DataError(f"it has no column {quoted(name)}, only {few(names, 8)}.{hint}", file)
    return places


def places_of(names: Sequence[str], first: Sequence[str], file: str) -> list[int]:
    """Where a later file has the columns of the first."""
    keys, first_keys = list(map(column_key, names)), list(map(column_key, first))
    if keys == first_keys:
        return list(range(len(names)))
    places = find_columns(names, ColumnSpec(first), file)
    if added := [name for name in names if column_key(name) not in first_keys]:
        shown = ", ".join(map(quoted, added[:5]))
        log.warning("%s: leaving out columns that the first file lacks: %s.", file, shown)
    return [places[name] for name in first]
