"""JSON Lines: an object on each line, whose keys are the columns."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ctrlr.config.encode import DataOptions, column_key
from ctrlr.errors import DataError, quoted
from ctrlr.io import arrow as pa
from ctrlr.io.chunks import CHUNK_BYTES, MARGIN
from ctrlr.io.formats.base import BatchJob, LineFormat, Match, Places
from ctrlr.io.inputs import HEAD_BYTES, Input
from ctrlr.io.jsonl import parser
from ctrlr.io.jsonl.faults import explain_line, explain_list, keys_in, loaded
from ctrlr.io.tables.batch import Batch, Overlay
from ctrlr.io.tables.cell_grid import CellGrid
from ctrlr.io.tables.cells import row_cells
from ctrlr.io.tables.columns import Wanted
from ctrlr.io.tables.text_records import with_ending

_START = re.compile(
    rb'\s*(?:\{\s*"[^\n]*[}\[{],?|\{\s*\}|\[?\s*\{|\[\s*\{\s*"[^\n]*)[ \t]*(?:[\r\n]|\Z)'
)
_LONG_START = re.compile(rb'\s*\{\s*"[^"\n]*"\s*:[^\t\n]*\Z')
_MOST_NOTES = 10


class JsonLines(LineFormat):
    title = "JSON Lines"
    extension = ".jsonl"

    def __init__(self, source: Input, options: DataOptions, wanted: Wanted) -> None:
        super().__init__(source, options, wanted)
        head = source.head()
        self.empty = not head.strip()
        if not (options.read.encoding or "utf").startswith("utf"):  # those show by their marks
            self.encoding = options.read.encoding
        self._notes: list[str] = []
        self._notes_left = _MOST_NOTES
        if not self.empty:
            seen = self._first_names(head)
            self.names = [*seen, *self._absent_names(seen, whole_file=len(head) < HEAD_BYTES)]
        # Every row has a cell in every column, however few keys it has.
        self.chunk_bytes = max(1 << 12, min(CHUNK_BYTES, (1 << 25) // (len(self.names) + 1)))

    @staticmethod
    def match(head: bytes) -> Match:
        return Match.CERTAIN if _START.match(head) or _LONG_START.match(head) else Match.NO

    def _first_names(self, head: bytes) -> list[str]:
        text = head.decode(self.encoding or "utf-8", "replace")
        lines = re.split("\r\n?|\n", text)
        found: dict[str, bool] = {}
        for line in lines:
            for name, filled in keys_in(loaded(line), self.wanted.keys):
                found[name] = filled or found.get(name, False)
        if not found:
            filled_lines = ((at, line) for at, line in enumerate(lines, 1) if line.strip())
            number, line = next(filled_lines, (1, ""))
            if len(head) == HEAD_BYTES and number == len(lines):
                cause = f"the first object is longer than the limit of {HEAD_BYTES >> 10} KiB."
                raise DataError(cause, self.source.name, number)
            if loaded(line) is None or not self.wanted.layout:
                raise DataError(explain_line(line), self.source.name, number)
        # {"geo": null} beside {"geo": {"city": …}} is no column of its own.
        parents = {name[: dot.start()] for name in found for dot in re.finditer(r"\.", name)}
        kept = [name for name, filled in found.items() if filled or name not in parents]
        self._spellings = kept  # the kernel ignores the case of ASCII letters alone
        return list({column_key(name): name for name in kept}.values())

    def _absent_names(self, seen: Sequence[str], whole_file: bool) -> list[str]:
        """A key that a row lacks is an empty cell, so the first rows may lack a whole column."""
        wanted = self.wanted
        asked = [
            *wanted.layout,
            *self.options.read.columns,
            *(() if whole_file else wanted.columns),
        ]
        labels = [*wanted.optional, *wanted.advice, self.options.encode.label or ""]
        taken = [*seen, *self.source.partition, *labels]
        taken_keys, needed = set(map(column_key, taken)), set(map(column_key, wanted.columns))
        absent = {column_key(name): name for name in asked if column_key(name) not in taken_keys}
        if lacking := [name for key, name in absent.items() if key in needed]:
            shown = ", ".join(map(quoted, lacking[:5])) + ", …" * (len(lacking) > 5)
            self._notes.append(
                f"{self.source.name}: its first rows have no key {shown}. Such cells are empty."
            )
        return list(absent.values())

    def jobs(self, places: Places) -> Iterator[BatchJob]:
        self._numbers = {place: at for at, place in enumerate(dict.fromkeys(places.values()))}
        numbers = {column_key(self.names[place]): at for place, at in self._numbers.items()}
        spellings = [*self._spellings, *self.names, *places]
        self._keys = parser.make_keys(
            {name: numbers.get(column_key(name), parser.UNWANTED) for name in spellings}
        )
        # Numbers are written with the mark that numbers in strings are said to have.
        self._decimal = self.options.read.decimal or self.wanted.decimal
        commas = set(map(column_key, self.wanted.numbers if self._decimal == "comma" else ()))
        points = np.array([ord("," if key in commas else ".") for key in numbers], np.uint8)
        separator = ord(self.wanted.tag_separator) * (self.wanted.spelling == 1)
        self._spelling = parser.Spelling(points, separator)
        return super().jobs(places)

    def record_jobs(self, places: Places, first: Self) -> Iterator[BatchJob]:
        self._notes_left = 0  # every key is copied, so none is lost
        return self.jobs(places)

    def parse(self, batch: Batch, places: Places) -> Batch:
        lines, width = batch.records.column(0), len(self._numbers)
        _, offsets, content = lines.buffers()
        starts = np.frombuffer(offsets, np.int64, batch.rows + 1).copy()
        text = np.concatenate([np.frombuffer(content or b"", np.uint8), np.zeros(MARGIN, np.uint8)])
        found = parser.new_found(batch.rows, width)
        parser.find_cells(text, starts, self._keys, found)
        found.states[_not_utf8(lines)] = parser.RowState.INVALID
        # Text grows most from `1,` to `"1",` in a list.
        out, ends = np.empty(3 * len(text), np.uint8), np.zeros(width * batch.rows + 1, np.int32)
        odd = np.full(width, batch.rows)
        parser.write_cells(text, found, self._spelling, out, ends, odd)

        numbers = {name: self._numbers[place] for name, place in places.items()}
        errors = {
            name: batch.error(int(odd[at]), explain_list(name))
            for name, at in numbers.items()
            if odd[at] < batch.rows
        }
        grid = CellGrid(row_cells(out, ends, batch.rows, width), numbers)
        batch.columns = Overlay(grid, _Refused(errors))
        batch.decimal = self._decimal
        for row in np.flatnonzero(found.states == parser.RowState.NEW_KEY)[
            : self._notes_left
        ].tolist():
            self._note_new_keys(lines[row].as_py())
        batch.notes += self._notes
        bad = np.flatnonzero(found.states > parser.RowState.NEW_KEY)
        twice = found.states == parser.RowState.TWICE
        return batch.without(
            bad,
            lambda row: (
                "it has a key twice, if case is ignored. Rename or remove one."
                if twice[row]
                else explain_line(lines[row].as_py())
            ),
        )

    def _note_new_keys(self, line: bytes) -> None:
        known = set(map(column_key, self.names))
        for name, filled in keys_in(loaded(line), self.wanted.keys):
            note = (
                f"{self.source.name}: ignoring the key {quoted(name)}, which its first rows lack. "
                "To learn from it, name it with --columns."
            )
            new = filled and column_key(name) not in known and note not in self._notes
            if new and self._notes_left > 0:
                self._notes_left -= 1
                self._notes.append(note)

    def extended(self, records: Any, cells: Sequence[str]) -> Any:
        added = json.dumps(dict(zip(self.added, cells, strict=True)))[1:]
        unclosed = pa.compute.replace_substring_regex(records.column(0), r"\}\s*$", "")
        longer = with_ending(records.set_column(0, "text", unclosed), "", f",{added}\n".encode())
        lines = pa.compute.replace_substring_regex(longer.column(0), r"^\s*\{\s*,", "{")
        return records.set_column(0, "text", lines)


class _Refused(Mapping[str, Any]):
    """A column without text is an error only for those who ask for it."""

    def __init__(self, errors: Mapping[str, DataError]) -> None:
        self._errors = errors

    def __getitem__(self, name: str) -> Any:
        raise self._errors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._errors

    def __iter__(self) -> Iterator[str]:
        return iter(self._errors)

    def __len__(self) -> int:
        return len(self._errors)


def _not_utf8(lines: Any) -> list[int]:
    try:
        lines.cast(pa.large_string())
    except pa.ArrowInvalid:
        texts = enumerate(lines.to_pylist())
        return [row for row, line in texts if line.decode(errors="replace").encode() != line]
    return []


FORMAT = JsonLines
