"""The fields that a table's columns become, and how their tokens are spelled.

Models freeze these spellings: a change needs a new encoder version.
"""

import enum
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ctrlr import limits
from ctrlr.config.encode import EncodeOptions, column_key
from ctrlr.errors import UsageError, quoted


class Kind(enum.IntEnum):
    CATEGORY = 0
    BUCKET = 1
    HOUR = 2
    WEEKDAY = 3
    REAL = 4
    TAGS = 5


class Part(NamedTuple):
    column: str
    kind: Kind

    @property
    def name(self) -> str:
        derived = self.kind in (Kind.BUCKET, Kind.HOUR, Kind.WEEKDAY)
        return f"{self.column}:{self.kind.name.lower()}" if derived else self.column


class Field(NamedTuple):
    parts: tuple[Part, ...]  # several in a cross

    @property
    def name(self) -> str:
        return "&".join(part.name for part in self.parts)

    @property
    def is_real(self) -> bool:
        return self.parts[0].kind is Kind.REAL

    @property
    def prefix(self) -> str:
        """What its tokens start with. A real number's token is its name alone."""
        return self.name if self.is_real else self.name + "="


_KINDS = {
    None: (Kind.CATEGORY,),
    "numeric": (Kind.BUCKET,),
    "real": (Kind.REAL,),
    "multi": (Kind.TAGS,),
    "time": (Kind.HOUR, Kind.WEEKDAY),
}


def plan_fields(options: EncodeOptions, columns: Sequence[str]) -> tuple[Field, ...]:
    """The columns in their order, then the crosses. Every column that is named must be there."""
    roles = {column_key(name): role for name, role in options.roles()}
    spelled = {column_key(name): name for name in columns if name}
    fields = [
        Field((Part(name, kind),))
        for key, name in spelled.items()
        for kind in _KINDS.get(roles.get(key), ())
    ]
    for names in options.cross:
        keys = map(column_key, names)
        parts = (Part(spelled[key], _KINDS.get(roles.get(key), _KINDS[None])[0]) for key in keys)
        fields.append(Field(tuple(parts)))
    _check(fields)
    return tuple(fields)


def _check(fields: Sequence[Field]) -> None:
    if not fields:
        raise UsageError("No column is left to be a feature. Check --drop and --delimiter.")
    if len(fields) > limits.FIELDS:
        raise UsageError(f"That makes more than the limit of {limits.FIELDS:,} fields.")
    for part in (part for field in fields for part in field.parts):
        if len(part.column) > limits.COLUMN_NAME_LETTERS:
            raise UsageError(
                f"The column name {quoted(part.column)} is longer than the limit of "
                f"{limits.COLUMN_NAME_LETTERS:,} letters."
            )
    for first, second in itertools.pairwise(sorted(field.name + "=" for field in fields)):
        if second.startswith(first):
            raise UsageError(
                f"The features of {quoted(first[:-1])} and {quoted(second[:-1])} could not be "
                "told apart. Rename or drop one."
            )
