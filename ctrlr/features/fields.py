"""The kinds of column, and the fields that they become.

Models freeze these names and rules: a change needs a new encoder version.
"""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ctrlr import limits
from ctrlr.config.encode import EncodeOptions, column_key
from ctrlr.errors import UsageError, quoted

# The branches of the kernel in `tokenize`.
Tokenizer = Literal["text", "bucket", "clock", "real", "tags"]


class ColumnKind(NamedTuple):
    rank: int  # the order in which kinds sort
    name: str
    option: str | None  # the field of EncodeOptions that lists such columns
    tokenizer: Tokenizer
    rule: str  # in words, for scorers in other languages
    suffixed: bool = False  # whether its fields are named column:kind


CATEGORY = ColumnKind(0, "category", None, "text", "name=value. An empty cell gives name=.")
BUCKET = ColumnKind(
    1,
    "bucket",
    "numeric",
    "bucket",
    "name:bucket=edge. With m, e = frexp(x), edge = ldexp(trunc(8 m), e - 3), printed as %.6g. "
    "Below 2^-40 in size the edge is 0, and above 2^64 it is 2^64 with the sign of x. An empty "
    "cell gives name:bucket=.",
    suffixed=True,
)
HOUR = ColumnKind(
    2,
    "hour",
    "time",
    "clock",
    "name:hour=0 to 23. An epoch time, or one with an offset, is first brought to the clock that "
    "is utc_offset seconds east of UTC, or from the epoch second of each of clock_changes on, by "
    "that one's offset. Where utc_offset is null, the clock is as written.",
    suffixed=True,
)
WEEKDAY = ColumnKind(
    3,
    "weekday",
    "time",
    "clock",
    "name:weekday=Mon, Tue, Wed, Thu, Fri, Sat or Sun.",
    suffixed=True,
)
REAL = ColumnKind(
    4,
    "real",
    "real",
    "real",
    "name alone, whose value is the number. An empty cell gives no token.",
)
TAGS = ColumnKind(
    5,
    "tags",
    "multi",
    "tags",
    "name=tag for each different tag, without the spaces around it. No tag gives name=. From "
    "spelling 2 on, the tags of a cell such as ['a', 'b'], [\"a\"] or [a, b] are its items.",
)
WEIGHTED_TAGS = ColumnKind(
    7,
    "weighted_tags",
    "weighted_tags",
    "tags",
    "as tags, but the number after a tag's last colon is its value. A repeat keeps the first.",
)
# Learned features take its place, so no export states its rule.
QUANTILE = ColumnKind(9, "quantile", "quantiles", "real", "", suffixed=True)
# A number that comes from other rows, and from no cell. Learned features take its place too.
DERIVED = ColumnKind(10, "derived", None, "real", "")
ZERO = 2.0**-100  # stands for its 0, since rows hold none and an empty cell is another thing

LIVE_FEATURES = (
    "since_seen", "shown_1d", "rate_1d", "shown_2h", "rate_2h", "shown_15m", "rate_15m", "age",
)  # fmt: skip
PAIR_FEATURES = 3  # a pair is seen too seldom for the others

COLUMN_KINDS = (CATEGORY, BUCKET, REAL, TAGS, WEIGHTED_TAGS, HOUR, WEEKDAY, QUANTILE)


def kinds_of(option: str | None) -> list[ColumnKind]:
    """What a column becomes when this option names it. A cross takes the first."""
    return [kind for kind in COLUMN_KINDS if kind.option == option]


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
        return self.parts[0].kind in (REAL, QUANTILE, DERIVED)

    @property
    def prefix(self) -> str:
        """What its tokens start with. A real number's token is its name alone."""
        return self.name if self.is_real else self.name + "="


def plan_fields(options: EncodeOptions, columns: Sequence[str]) -> tuple[Field, ...]:
    """The columns in their order, the crosses, and then what is derived. Every column that is
    named must be there."""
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
        fields.append(Field(tuple(FieldPart(written[key], kinds[key][0]) for key in kinds)))
    _check(fields)
    live = live_names([[written[column_key(name)] for name in each] for each in options.recent])
    standing = [*dict.fromkeys(each.parts[0].column for each in fields if each.is_real)]
    if options.lists:
        live = [
            "list:length",
            *(f"{x}:in_list" for x in standing),
            *live,
            *(f"{x}:in_list" for x in live),
        ]
    return (*fields, *(Field((FieldPart(name, DERIVED),)) for name in live))


def live_names(followed: Sequence[Sequence[str]]) -> list[str]:
    """Of the numbers that `--live` gives for these columns and pairs."""
    return [
        f"{'&'.join(names)}:{feature}"
        for names in followed
        for feature in LIVE_FEATURES[: None if len(names) == 1 else PAIR_FEATURES]
    ]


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
