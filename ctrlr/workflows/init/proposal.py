"""Choices with their reasons, as they are gathered and as a config file."""

import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ctrlr import limits
from ctrlr.config.encode import EncodeOptions
from ctrlr.config.files import is_unedited
from ctrlr.io.tables.columns import ColumnSpec, find_columns
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.outputs import OutputKind, head_of
from ctrlr.workflows.init.sample import ColumnProfile, LogSample

_TABLES = ("run", "split", "encode", "train", "eval")
_WIDTH = 100


def _is_guessed(path: str) -> bool:
    """Release 0.1.0 did not sign its configs, so there only the heading tells."""
    content = head_of(path, limits.CONFIG_BYTES)
    if b"# Written by ctrlr" in content:
        return is_unedited(content, "init")
    return bool(re.match(rb"# (Guessed from |For .* rows hold features)", content))


GUESSED_CONFIG = OutputKind("a config", _is_guessed)


class Choice(NamedTuple):
    table: str
    option: str  # empty for a note
    value: Any  # tuples for one option add up
    reason: str


@dataclass
class Proposal:
    heading: str = ""
    choices: list[Choice] = field(default_factory=list)

    def add(self, table: str, option: str, value: Any, reason: str = "") -> None:
        self.choices.append(Choice(table, option, value, reason))

    def note(self, table: str, text: str) -> None:
        self.add(table, "", None, text)

    def as_toml(self) -> str:
        sections = ["\n".join(_comment(self.heading))]
        for table in _TABLES:
            options: dict[str, list[Choice]] = {}
            for choice in self.choices:
                if choice.table == table:
                    options.setdefault(choice.option, []).append(choice)
            notes = [line for each in options.pop("", ()) for line in _comment(each.reason)]
            lines = [line for choices in options.values() for line in _assignment(choices)]
            if lines or notes:
                sections.append("\n".join([f"[{table}]", *lines, *notes]))
        return "\n\n".join(sections) + "\n"


class Draft(Proposal):
    """A proposal in the making, which knows the columns that have no role yet."""

    def __init__(self, sample: LogSample, given: EncodeOptions, categorical: Sequence[str]) -> None:
        self.columns = [ColumnProfile(name, cells) for name, cells in sample.columns.items()]
        self.rows, self.total_rows = self.columns[0].rows, sample.total_rows
        rows = "the" if self.rows == self.total_rows else "a sample of"
        super().__init__(f"Guessed from {rows} {self.rows:,} rows of {sample.name}.")
        self.headerless, self._added = bool(sample.made_up_names), sample.added
        if self.headerless:
            self.add("encode", "columns", sample.made_up_names, "the log has no header")
        self.ranks: Array | None = None  # of the rows in time, once a column has told them
        self.instants: Array | None = None
        given = given.with_outcomes_among(list(sample.columns))
        crossed = [name for name in given.named() if name not in dict(given.roles())]
        self.crossed = set(map(self.column, crossed))
        self._roles = {self.column(name): role for name, role in given.roles()}
        self._categorical = set(map(self.column, categorical))

    def column(self, name: str) -> ColumnProfile:
        """Raises DataError, with the nearest name, if the log has none of this one."""
        names = [column.name for column in self.columns]
        advice = {name: " It has no header: see --columns." * self.headerless}
        return self.columns[find_columns(names, ColumnSpec([name], advice=advice), "")[name]]

    def open_columns(self) -> list[ColumnProfile]:
        return [each for each in self.columns_for(None) if each not in self._categorical]

    def own_columns(self) -> list[ColumnProfile]:
        """The open ones of the log itself. A side table gives only features."""
        return [each for each in self.open_columns() if each.name not in self._added]

    def columns_for(self, *roles: str | None) -> list[ColumnProfile]:
        """None is the role of a category."""
        return [column for column in self.columns if self._roles.get(column) in roles]

    def keep(self, rows: Array) -> None:
        """Judge the columns on these rows alone from now on."""
        self.total_rows, self.rows = self.total_rows * len(rows) / self.rows, len(rows)
        if self.ranks is not None:
            self.ranks = self.ranks[rows].argsort().argsort()
        for column in self.columns:
            column.keep(rows)

    def take(self, column: ColumnProfile, option: str, reason: str, value: str = "") -> None:
        """Give it the role that this option names."""
        self._roles[column] = option
        takes_many = getattr(EncodeOptions, option) == ()
        value = value or column.name
        self.add("encode", option, (value,) if takes_many else value, reason)


def _assignment(choices: Sequence[Choice]) -> Iterator[str]:
    key = choices[0].option.replace("_", "-")
    if not isinstance(choices[0].value, tuple):
        yield from _with_reason(f"{key} = {_toml(choices[0].value)}", choices[0].reason)
        return
    groups: dict[str, list[Any]] = {}
    for choice in choices:
        groups.setdefault(choice.reason, []).extend(choice.value)
    whole = f"{key} = {_toml([item for items in groups.values() for item in items])}"
    if len(groups) == 1 and len(whole) <= _WIDTH:
        yield from _with_reason(whole, choices[0].reason)
        return
    yield f"{key} = ["
    for reason, items in groups.items():
        lines = [""]
        for item in map(_toml, items):
            if lines[-1] and len(lines[-1]) + len(item) > _WIDTH - 6:
                lines.append("")
            lines[-1] += f" {item},"
        yield from _with_reason("\n".join("   " + line for line in lines), reason, "    ")
    yield "]"


def _with_reason(text: str, reason: str, indent: str = "") -> list[str]:
    if reason and len(beside := f"{text}  # {_printable(reason)}") <= _WIDTH:
        return [beside]
    return [*_comment(reason, indent), text]


def _comment(text: str, indent: str = "") -> list[str]:
    start = f"{indent}# "
    return textwrap.wrap(
        _printable(text), _WIDTH, initial_indent=start, subsequent_indent=start,
        break_long_words=False, break_on_hyphens=False,
    )  # fmt: skip


def _printable(text: str) -> str:
    """A line break in a column's name must not end a comment."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _toml(value: Any) -> str:
    """JSON spells these values just as TOML does, but for one control character."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
