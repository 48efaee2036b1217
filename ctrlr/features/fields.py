"""The fields that a table's columns become. Models freeze their names."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ctrlr import limits
from ctrlr.config.encode import EncodeOptions, column_key
from ctrlr.errors import UsageError, quoted
from ctrlr.features.column_kinds import BUCKET, CATEGORY, QUANTILE, REAL, ColumnKind, kinds_of


class FieldPart(NamedTuple):
    column: str
    kind: ColumnKind

    @property
    def name(self) -> str:
        return f"{self.column}:{self.kind.name}" if self.kind.suffixed else self.column


class Field(NamedTuple):
    parts: tuple[FieldPart, ...]  # several in a cross

    @property
    def name(self) -> str:
        return "&".join(part.name for part in self.parts)

    @property
    def is_real(self) -> bool:
        return self.parts[0].kind in (REAL, QUANTILE)

    @property
    def prefix(self) -> str:
        """What its tokens start with. A real number's token is its name alone."""
        return self.name if self.is_real else self.name + "="


def plan_fields(options: EncodeOptions, columns: Sequence[str]) -> tuple[Field, ...]:
    """The columns in their order, then the crosses. Every column that is named must be there."""
    roles: dict[str, str | None] = {column_key(name): role for name, role in options.roles()}
    written = {column_key(name): name for name in columns if name}
    ranked = set(map(column_key, options.quantiles))
    fields = [
        Field((FieldPart(name, kind),))
        for key, name in written.items()
        for kind in dict.fromkeys(kinds_of(roles.get(key)) + [QUANTILE] * (key in ranked))
    ]
    roles = {key: BUCKET.option if role == QUANTILE.option else role for key, role in roles.items()}
    for names in options.named_crosses:
        kinds = {key: kinds_of(roles.get(key)) or [CATEGORY] for key in map(column_key, names)}
        parts = (FieldPart(written[key], kinds[key][0]) for key in kinds)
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
