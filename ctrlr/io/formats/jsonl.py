"""JSON Lines: an object on each line, whose keys are the columns.

Kernels turn the lines into columns of text. Their text ends with a newline, which nothing passes,
and 64 more bytes.

Arrow's reader cannot serve: one id that is a number among strings fails its whole block, it takes
strings for times and long ids for floats, and it names no line.
"""

import contextlib
import enum
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ctrlr import limits
from ctrlr.config.encode import DataOptions, column_key
from ctrlr.errors import DataError, quoted
from ctrlr.io import arrow as pa
from ctrlr.io.formats.base import BatchJob, LineFormat, Match, Places
from ctrlr.io.inputs import HEAD_BYTES, Input, reading_ahead, transcoded
from ctrlr.io.lines import CHUNK_BYTES, MARGIN, Chunk, LineTooLong, is_gap, line_chunks
from ctrlr.io.tables.batch import Batch, CellGrid, LazyColumns, text_records
from ctrlr.io.tables.cells import put_bytes, row_cells
from ctrlr.io.tables.columns import AVRO_TYPES, ColumnSpec
from ctrlr.io.tables.delimited import with_ending
from ctrlr.io.tables.values import (
    NUMBER,
    PLAIN,
    WHOLE,
    hexadecimal,
    next_item,
    put_unescaped,
    put_value,
)
from ctrlr.limits import JSON_DEPTH
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import bytes_at_most, bytes_equal, load_u64, packed, trailing_zeros
from ctrlr.runtime.jit import i64, inline, kernel, subroutine, u64
from ctrlr.runtime.threads import ordered_map

_ONE_A_LINE = "Each line must hold one whole object: `jq -c '.[]'` makes such lines of a list."
_NOT_TAGS = (
    "holds a list of real numbers, lists or objects, and those are not read by position. Give each "
    "position a key of its own, or leave it out of training with --drop."
)
_START = re.compile(
    rb'\s*(?:\{\s*"[^\n]*[}\[{],?|\{\s*\}|\[?\s*\{|\[\s*\{\s*"[^\n]*)[ \t]*(?:[\r\n]|\Z)'
)
_LONG_START = re.compile(rb'\s*\{\s*"[^"\n]*"\s*:[^\t\n]*\Z')
_MOST_NOTES = 10

_QUOTE, _COLON, _COMMA, _OPEN_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b'":,[{}'
_NEWLINE, _NINE, _N, _CLOSE_LIST = b"\n9n]"
_SPACE, _BACKSLASH, _MINUS, _PLUS, _POINT, _ZERO, _E, _U = b" \\-+.0eu"
_ESCAPES = tuple(b'"\\/bfnrt')
_CLOSING = 2  # from a bracket or a brace to its mate
# Python writes the last two, though they are no JSON.
_WORDS = (b"true", b"false", b"null", b"NaN", b"Infinity")
_PACKED = tuple(map(packed, _WORDS))
_LENGTHS = tuple(map(len, _WORDS))

_UNWANTED, _PARENT, _UNKNOWN = -1, -2, -3
_ABSENT, _EMPTY, _TEXT, _BARE, _LIST = range(5)
_AVRO_KEYS = np.array([list(f'"{name}"'.encode().ljust(9)) for name in AVRO_TYPES], np.uint8)
# FNV-1a, which goes on from a parent's name, so that {"a": {"b": …}} and "a.b" are one column.
_BASIS, _PRIME = u64(0xCBF29CE484222325), u64(0x100000001B3)


def _loaded(line: str | bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(line, parse_int=bool)  # only the keys matter, and int() has a limit
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _keys_in(row: Any, asked: set[str], above: str = "") -> Iterator[tuple[str, bool]]:
    """Each column's name, and whether it has a value. An object gives way to its own keys, as in
    geo.city, unless it is asked for."""
    for key, value in (row or {}).items():
        name = above + key.encode(errors="replace").decode()
        opens = isinstance(value, dict) and value and name.count(".") < JSON_DEPTH
        if opens and column_key(name) not in asked:
            yield from _keys_in(value, asked, name + ".")
        else:
            yield name, value is not None and value != {}


def _explain_line(line: str | bytes) -> str:
    too_deep = f"it is nested deeper than the limit of {JSON_DEPTH} levels."
    try:
        value = json.loads(line if isinstance(line, str) else line.decode(), parse_int=bool)
    except UnicodeError:
        return "this is not UTF-8 text. Name its encoding with --encoding, as in cp1252."
    except json.JSONDecodeError as error:
        cause = error.msg.lower().removesuffix(" at")
        return f"this is not JSON: {cause} at letter {error.pos + 1}. {_ONE_A_LINE}"
    except RecursionError:
        return too_deep
    if not isinstance(value, dict):
        return f"this is not a JSON object. {_ONE_A_LINE}"
    return too_deep if value else "its first rows have no keys."


class JsonLines(LineFormat):
    title = "JSON Lines"
    extension = ".jsonl"
    late_names = True

    def __init__(self, source: Input, options: DataOptions, wanted: ColumnSpec) -> None:
        super().__init__(source, options, wanted)
        head = source.head()
        self.empty = not head.strip()
        if not (options.read.encoding or "utf").startswith("utf"):  # those show by their marks
            self.encoding = options.read.encoding
        self._notes: list[str] = []
        self._notes_left = _MOST_NOTES if wanted.layout else 0
        if not self.empty:
            self._filled = self._first_keys(head)
            self._spellings = self._without_parents(self._filled)  # the kernel folds only ASCII
            seen = _distinct(self._spellings)
            whole_file = len(head) < HEAD_BYTES and not source.is_excerpt
            self._absent = self._absent_names(seen, whole_file)
            self.names = [*seen, *self._absent]
        # Every row has a cell in every column, however few keys it has.
        self.chunk_bytes = max(1 << 12, min(CHUNK_BYTES, (1 << 25) // (len(self.names) + 1)))

    @staticmethod
    def match(head: bytes) -> Match:
        return Match.CERTAIN if _START.match(head) or _LONG_START.match(head) else Match.NO

    def _first_keys(self, head: bytes) -> dict[str, bool]:
        """Whether each has a value."""
        text = head.decode(self.encoding or "utf-8", "replace")
        lines = re.split("\r\n?|\n", text)
        found: dict[str, bool] = {}
        for line in lines:
            for name, filled in _keys_in(_loaded(line), self.wanted.keys):
                found[name] = filled or found.get(name, False)
        if not found:
            filled_lines = ((at, line) for at, line in enumerate(lines, 1) if line.strip())
            number, line = next(filled_lines, (1, ""))
            if len(head) == HEAD_BYTES and number == len(lines):
                cause = f"the first object is longer than the limit of {HEAD_BYTES >> 10} KiB."
                raise DataError(cause, self.source.name, number)
            if _loaded(line) is None or not self.wanted.layout:
                raise DataError(_explain_line(line), self.source.name, number)
        return found

    def _without_parents(self, filled: Mapping[str, bool]) -> list[str]:
        """{"geo": null} beside {"geo": {"city": …}} is no column of its own."""
        filled = _unions_folded(filled, self.wanted.keys)
        names = (*filled, *self.wanted.layout)
        parents = {name[: dot.start()] for name in names for dot in re.finditer(r"\.", name)}
        return [name for name in filled if filled[name] or name not in parents]

    def all_names(self, inputs: Sequence[Input]) -> Sequence[str]:
        """A pass of its own, in which Python sees only the few lines that bring a key."""
        filled, asked = dict(self._filled), self.wanted.keys

        def key_table() -> KeyTable:
            names = [name for name in filled if filled[name]]
            opened = [f"{name}." for name in names if column_key(name) not in asked]
            return _make_keys(dict.fromkeys([*names, *opened], _UNWANTED))

        def scan(chunk: Chunk) -> tuple[Chunk, Array]:
            starts = MARGIN + np.flatnonzero(chunk.text[MARGIN - 1 : chunk.end] == ord("\n"))
            return chunk, _with_new_keys(chunk, np.stack([starts[:-1], starts[1:]]), keys)

        keys = key_table()
        for chunk, lines in ordered_map(scan, self._chunks(inputs), self.options.threads):
            step = 1
            while lines.size and (lines := _with_new_keys(chunk, lines, keys)).size:
                for start, end in lines.T[:step]:
                    row = _loaded(chunk.text[start:end].tobytes())
                    filled |= {name: True for name, has_value in _keys_in(row, asked) if has_value}
                if len(filled) > limits.COLUMNS:
                    raise DataError(
                        f"it has more than the limit of {limits.COLUMNS:,} keys, such as "
                        f"{quoted([*filled][-1])}. --drop an object whose keys are data.",
                        self.source.name,
                    )
                keys, lines, step = key_table(), lines[:, step:], 2 * step
        return _distinct([*self._without_parents(filled), *self._absent])

    def _chunks(self, inputs: Sequence[Input]) -> Iterator[Chunk]:
        """Whoever reads the rows reports a line that is too long."""
        for source in reading_ahead(inputs, self.options.threads):
            if source.size and self.match(source.head()):
                stream = transcoded(source.open(), self.encoding)
                with stream, contextlib.suppress(LineTooLong):
                    yield from line_chunks(stream)

    def _absent_names(self, seen: Sequence[str], whole_file: bool) -> list[str]:
        """A key that a row lacks is an empty cell, so the first rows may lack a whole column."""
        wanted = self.wanted
        asked = [*wanted.layout, *self.options.read.columns]
        if not whole_file:
            asked += wanted.columns
        labels = [*wanted.optional, *wanted.advice, self.options.encode.label or ""]
        taken = set(map(column_key, [*seen, *self.source.partition, *labels]))
        if whole_file and seen and wanted.layout and wanted.keys.isdisjoint(map(column_key, seen)):
            raise DataError(
                f"none of its keys, such as {quoted(seen[0])}, is a column of the log. If it is no "
                "log, move it away, or name the others with a glob.",
                self.source.name,
            )
        return _distinct(name for name in asked if column_key(name) not in taken)

    def jobs(self, places: Places) -> Iterator[BatchJob]:
        self._numbers = {place: at for at, place in enumerate(dict.fromkeys(places.values()))}
        numbers = {column_key(self.names[place]): at for place, at in self._numbers.items()}
        spellings = [*self._spellings, *self.names, *places]
        columns = {name: numbers.get(column_key(name), _UNWANTED) for name in spellings}
        self._keys = _make_keys(columns)
        # Numbers are written with the mark that numbers in strings are said to have.
        self._decimal = self.options.read.decimal or self.wanted.decimal
        commas = set(map(column_key, self.wanted.numbers if self._decimal == "comma" else ()))
        points = np.array([ord("," if key in commas else ".") for key in numbers], np.uint8)
        separator = ord(self.wanted.tag_separator) * (not self.wanted.rules.json_lists)
        style = WHOLE + (PLAIN + NUMBER) * self.wanted.rules.canonical
        self._spelling = Spelling(points, separator, style)
        return super().jobs(places)

    def record_jobs(self, places: Places, first: Self) -> Iterator[BatchJob]:
        self._notes_left = 0  # every key is copied, so none is lost
        return self.jobs(places)

    def parse(self, batch: Batch, places: Places) -> Batch:
        lines, width = batch.records.column(0), len(self._numbers)
        _, offsets, content = lines.buffers()
        starts = np.frombuffer(offsets, np.int64, batch.rows + 1).copy()
        text = np.concatenate([np.frombuffer(content or b"", np.uint8), np.zeros(MARGIN, np.uint8)])
        found = _new_found(batch.rows, width)
        _find_cells(text, starts, self._keys, found)
        found.states[_not_utf8(lines)] = RowState.INVALID
        # Text grows most from `1,` to `"1",` in a list.
        out, ends = np.empty(3 * len(text), np.uint8), np.zeros(width * batch.rows + 1, np.int32)
        odd = np.full(width, batch.rows)
        _write_cells(text, found, self._spelling, out, ends, odd)

        numbers = {name: self._numbers[place] for name, place in places.items()}
        errors = {
            name: batch.error(int(odd[at]), f"the column {quoted(name)} {_NOT_TAGS}")
            for name, at in numbers.items()
            if odd[at] < batch.rows
        }
        batch.columns = CellGrid(row_cells(out, ends, batch.rows, width), numbers)
        batch.add_columns(_Refused(errors))
        batch.decimal = self._decimal
        first_absent = len(self.names) - len(self._absent)
        batch.absent = [
            name
            for name, at in numbers.items()
            if places[name] >= first_absent and not found.kinds[:, at].any()
            if name not in self.wanted.extra
        ]
        bare = (found.kinds == _BARE).any(axis=0)
        batch.fractional = [name for name, at in numbers.items() if bare[at]]
        for row in np.flatnonzero(found.states == RowState.NEW_KEY)[: self._notes_left].tolist():
            self._note_new_keys(lines[row].as_py())
        batch.notes += self._notes

        def explain(row: int) -> str:
            if found.states[row] == RowState.TWICE:
                return "it has a key twice, if case is ignored. Rename or remove one."
            return _explain_line(lines[row].as_py())

        return batch.without(np.flatnonzero(found.states > RowState.NEW_KEY), explain)

    def _note_new_keys(self, line: bytes) -> None:
        known = set(map(column_key, self.names))
        for name, filled in _keys_in(_loaded(line), self.wanted.keys):
            cause = f"ignoring the key {quoted(name)}, which the encoder does not know."
            note = f"{self.source.name}: {cause}"
            new = filled and column_key(name) not in known and note not in self._notes
            if new and self._notes_left > 0:
                self._notes_left -= 1
                self._notes.append(note)

    def records_of(self, columns: Mapping[str, Any], file: str) -> Any:
        pieces: list[Any] = []
        for name, cells in columns.items():
            text = bytes(cells.buffers()[2] or b"")
            for letter in (chr(byte) for byte in (*b'\\"', *range(32)) if byte in text):
                cells = pa.compute.replace_substring(cells, letter, json.dumps(letter)[1:-1])
            pieces += [('",' if pieces else "{") + json.dumps(name) + ':"', cells]
        return text_records(pa.compute.binary_join_element_wise(*pieces, '"}\n', ""))

    def extended(self, records: Any, cells: Sequence[str]) -> Any:
        added = json.dumps(dict(zip(self.added, cells, strict=True)))[1:]
        unclosed = pa.compute.replace_substring_regex(records.column(0), r"\}\s*$", "")
        longer = with_ending(text_records(unclosed), "", f",{added}\n".encode()).column(0)
        return text_records(pa.compute.replace_substring_regex(longer, r"^\s*\{\s*,", "{"))


def _distinct(names: Iterable[str]) -> list[str]:
    found: dict[str, str] = {}
    for name in names:
        found.setdefault(column_key(name), name)
    return list(found.values())


def _with_new_keys(chunk: Chunk, lines: Array, keys: "KeyTable") -> Array:
    """Those of the lines, as their starts and their ends, that have a key outside the table."""
    found = _new_found(lines.shape[1], 0)
    _find_cells(chunk.text.copy(), lines[0].copy(), keys, found)  # it unescapes in place
    return lines[:, found.states == RowState.NEW_KEY]


class _Refused(LazyColumns):
    """A column without text is an error only for those who ask for it."""

    def __init__(self, errors: Mapping[str, DataError]) -> None:
        super().__init__(errors)
        self._errors = errors

    def write(self, name: str) -> Any:
        raise self._errors[name]


def _unions_folded(filled: Mapping[str, bool], asked: Collection[str]) -> dict[str, bool]:
    """Avro's {"ad": {"int": 3}} is the column ad, unless a model reads ad.int."""
    parts = {name: name.rpartition(".") for name in filled}
    objects = {
        parent
        for name, (parent, _, last) in parts.items()
        if last not in AVRO_TYPES or column_key(name) in asked
    }
    folded: dict[str, bool] = {}
    for name, (parent, _, _) in parts.items():
        column = parent if parent and parent not in objects else name
        folded[column] = filled[name] or folded.get(column, False)
    return folded


def _not_utf8(lines: Any) -> list[int]:
    try:
        lines.cast(pa.large_string())
    except pa.ArrowInvalid:
        texts = enumerate(lines.to_pylist())
        return [row for row, line in texts if line.decode(errors="replace").encode() != line]
    return []


@inline
def _past_blanks(text: Array, position: int) -> int:
    while text[u64(position)] <= _SPACE and is_gap(text[u64(position)]):
        position += 1
    return position


@inline
def _past_string(text: Array, position: int) -> tuple[int, bool]:
    """From its opening quote. Also says whether it has an escape."""
    escaped = False
    position += 1
    while True:
        marks = bytes_equal(text, position, _QUOTE) | bytes_equal(text, position, _BACKSLASH)
        marks |= bytes_at_most(text, position, _SPACE - 1)
        position += trailing_zeros(marks)
        if not marks:
            continue
        if text[u64(position)] == _QUOTE:
            return position + 1, escaped
        if text[u64(position)] != _BACKSLASH or not _is_escape(text, position + 1):
            return -1, False
        position, escaped = position + 2, True


@subroutine
def _is_escape(text: Array, position: int) -> bool:
    if text[position] == _U:
        return hexadecimal(text, position + 1, position + 5) >= 0
    return text[position] in _ESCAPES


@inline
def _past_digits(text: Array, start: int) -> int:
    end = start
    while u64(i64(text[u64(end)]) - _ZERO) <= u64(9):
        end += 1
    return end if end > start else -1


@inline
def _past_bare(text: Array, start: int) -> int:
    """A number or a word."""
    first = start + (text[u64(start)] == _MINUS)
    end = _past_digits(text, first)
    if end < 0:
        return _past_word(text, start, first)
    if text[u64(first)] == _ZERO and end > first + 1:
        return -1
    if text[u64(end)] == _POINT:
        end = _past_digits(text, end + 1)
    if end >= 0 and text[u64(end)] | 0x20 == _E:
        end = _past_digits(text, end + 1 + (text[end + 1] == _MINUS or text[end + 1] == _PLUS))
    return end


@subroutine
def _past_word(text: Array, start: int, first: int) -> int:
    for word in range(len(_PACKED) - 1 if first > start else 0, len(_PACKED)):
        if (load_u64(text, first) ^ _PACKED[word]) << u64(64 - 8 * _LENGTHS[word]) == 0:
            return first + _LENGTHS[word]
    return -1


@subroutine
def _past_nested(text: Array, position: int) -> int:
    """A list or an object."""
    depth = objects = 0  # a bit for each level, set if it is an object
    while position >= 0:
        position = _past_blanks(text, position)
        byte = text[position]
        if byte in (_OPEN_LIST, _OPEN_OBJECT):
            depth, objects = depth + 1, 2 * objects + (byte == _OPEN_OBJECT)
            position = _past_blanks(text, position + 1)
            if depth > JSON_DEPTH:
                return -1
            if text[position] != byte + _CLOSING:
                position = _past_key(text, position) if objects & 1 else position
                continue
        else:
            position = (
                _past_string(text, position)[0] if byte == _QUOTE else _past_bare(text, position)
            )
        while position >= 0:
            position = _past_blanks(text, position)
            if text[position] != (_OPEN_OBJECT if objects & 1 else _OPEN_LIST) + _CLOSING:
                break
            depth, objects, position = depth - 1, objects >> 1, position + 1
            if depth == 0:
                return position
        if position < 0 or text[position] != _COMMA:
            return -1
        position = (
            _past_key(text, _past_blanks(text, position + 1)) if objects & 1 else position + 1
        )
    return -1


@subroutine
def _past_key(text: Array, position: int) -> int:
    """With its colon."""
    position = _past_string(text, position)[0] if text[position] == _QUOTE else -1
    if position < 0:
        return -1
    position = _past_blanks(text, position)
    return position + 1 if text[position] == _COLON else -1


class RowState(enum.IntEnum):
    GOOD = 0
    NEW_KEY = 1  # good, but with a value that no column takes
    INVALID = 2
    TWICE = 3


class KeyTable(NamedTuple):
    """A hash table of the columns' names, whatever their case."""

    hashes: Array  # 0 for a free place
    columns: Array  # its number among those that are read, or _UNWANTED or _PARENT
    parents: Array  # whether other names go on from it


class Found(NamedTuple):
    """What `_find_cells` writes."""

    states: Array  # for each row
    kinds: Array  # [rows, columns], from zeros
    spans: Array  # [rows, columns, 2]
    paths: Array  # scratch: the hash of each open object's name


def _make_keys(columns: Mapping[str, int]) -> KeyTable:
    parents = {name[:place] for name in columns for place in range(len(name)) if name[place] == "."}
    size = 4 << (len(columns) + len(parents)).bit_length()
    keys = KeyTable(np.zeros(size, np.uint64), np.full(size, _UNKNOWN), np.zeros(size, np.bool_))
    for name in (*parents, *sorted(columns, key=columns.__getitem__)):
        place = _add_key(keys, np.frombuffer(bytearray(name.encode(errors="replace")), np.uint8))
        keys.columns[place] = columns.get(name, _PARENT)
        keys.parents[place] |= name in parents
    return keys


def _new_found(rows: int, columns: int) -> Found:
    spans, paths = np.empty((rows, columns, 2), np.int32), np.empty(JSON_DEPTH + 1, np.uint64)
    return Found(np.empty(rows, np.int8), np.zeros((rows, columns), np.int8), spans, paths)


@kernel
def _add_key(keys: KeyTable, name: Array) -> int:
    path = _hashed(_BASIS, name, i64(0), len(name))
    place = _place_of(keys, path)
    keys.hashes[place] = path
    return place


@inline
def _hashed(path: int, text: Array, start: int, end: int) -> int:
    for place in range(start, end):
        byte = u64(text[u64(place)])
        path = (path ^ (byte | u64(0x20 * (byte - u64(ord("A")) < u64(26))))) * _PRIME
    return path


@inline
def _place_of(keys: KeyTable, path: int) -> int:
    last = u64(len(keys.hashes) - 1)
    place = (path ^ path >> u64(32)) & last
    while keys.hashes[place] != path and keys.hashes[place] != 0:
        place = (place + u64(1)) & last
    return place


@kernel
def _find_cells(text: Array, starts: Array, keys: KeyTable, found: Found) -> None:
    """Escapes in strings are decoded in place."""
    for row in range(len(found.states)):
        found.states[row] = _find_in_row(text, _past_blanks(text, starts[row]), keys, found, row)


@inline
def _find_in_row(text: Array, position: int, keys: KeyTable, found: Found, row: int) -> int:
    if text[u64(position)] != _OPEN_OBJECT:
        return RowState.INVALID.value
    state, depth, found.paths[0] = RowState.GOOD.value, 0, _BASIS
    position, opened = _past_blanks(text, position + 1), True
    while True:
        if not (opened and text[u64(position)] == _CLOSE_OBJECT):
            start, end, position = _read_string(text, position)
            if position < 0:
                return RowState.INVALID.value
            position = _past_blanks(text, position)
            if text[u64(position)] != _COLON:
                return RowState.INVALID.value
            path = _hashed(found.paths[u64(depth)], text, start, end)
            place, position = _place_of(keys, path), _past_blanks(text, position + 1)
            column, byte = keys.columns[place], text[u64(position)]
            if byte == _OPEN_OBJECT and (keys.parents[place] or column == _UNKNOWN):
                depth += 1
                if depth > JSON_DEPTH:
                    return RowState.INVALID.value
                found.paths[depth] = (path ^ u64(_POINT)) * _PRIME
                position, opened = _past_blanks(text, position + 1), True
                continue
            kind, start, end, position = _read_value(text, position)
            if position < 0:
                return RowState.INVALID.value
            if column >= 0:
                if found.kinds[row, u64(column)] != _ABSENT:
                    state = RowState.TWICE.value
                if byte == _OPEN_OBJECT and kind == _TEXT:
                    kind, start, end = _in_union(text, start, end)
                found.kinds[row, u64(column)] = kind
                found.spans[row, u64(column), 0], found.spans[row, u64(column), 1] = start, end
            elif column != _UNWANTED and kind != _EMPTY:
                state = max(state, RowState.NEW_KEY.value)
            position = _past_blanks(text, position)
        while text[u64(position)] == _CLOSE_OBJECT:
            position, depth = _past_blanks(text, position + 1), depth - 1
            if depth < 0:
                return state if text[u64(position)] == _NEWLINE else RowState.INVALID.value
        if text[u64(position)] != _COMMA:
            return RowState.INVALID.value
        position, opened = _past_blanks(text, position + 1), False


@inline
def _read_string(text: Array, position: int) -> tuple[int, int, int]:
    """Its start, its end, and what follows its quote or else −1."""
    if text[u64(position)] != _QUOTE:
        return 0, 0, -1
    following, escaped = _past_string(text, position)
    start, end = position + 1, following - 1
    return start, put_unescaped(text, start, end, text, start) if escaped else end, following


@inline
def _read_value(text: Array, start: int) -> tuple[int, int, int, int]:
    """Its kind, its start, its end, and what follows it or else −1."""
    byte = text[u64(start)]
    if byte == _QUOTE:
        start, end, following = _read_string(text, start)
        return _TEXT, start, end, following
    if byte in (_OPEN_LIST, _OPEN_OBJECT):
        end = _past_nested(text, start)
        empty = _past_blanks(text, start + 1) == end - 1
        return _EMPTY if empty else _LIST if byte == _OPEN_LIST else _TEXT, start, end, end
    end = _past_digits(text, start)
    if end > start and text[u64(end)] in (_COMMA, _CLOSE_OBJECT) and byte != _ZERO:
        return _TEXT, start, end, end
    end = _past_bare(text, start)
    return _EMPTY if byte | 0x20 == _N else _BARE, start, end, end


@subroutine
def _in_union(text: Array, start: int, end: int) -> tuple[int, int, int]:
    """The kind and the span of x in Avro's {"string": x}. Another object is its own text."""
    key = _past_blanks(text, start + 1)
    after, named = _past_string(text, key)[0], False
    for name in range(len(_AVRO_KEYS) * (after - key <= _AVRO_KEYS.shape[1])):
        same = True
        for place in range(after - key):
            same &= text[key + place] == _AVRO_KEYS[name, place]
        named |= same
    value = _past_blanks(text, _past_blanks(text, after) + 1)
    if not named or text[value] == _OPEN_OBJECT:
        return _TEXT, start, end
    # Reading a string decodes it, so that waits until nothing follows it.
    after = _past_string(text, value)[0] if text[value] == _QUOTE else _read_value(text, value)[3]
    if _past_blanks(text, after) < end - 1:
        return _TEXT, start, end
    kind, start, end, _ = _read_value(text, value)
    return kind, start, end


class Spelling(NamedTuple):
    """How values are written, as in `columnar`."""

    points: Array  # the decimal mark for each column
    separator: int  # joins the items of a list. With 0, a list is written as JSON
    style: int  # of numbers


@kernel
def _write_cells(
    text: Array, found: Found, spelling: Spelling, out: Array, ends: Array, odd: Array
) -> None:
    """Row by row. `odd` gets, for each column, the first row whose list is not one of tags."""
    position = cell = 0
    for row in range(len(found.states)):
        for column in range(len(odd)):
            kind = found.kinds[row, column] * (found.states[row] <= RowState.NEW_KEY.value)
            start, end = i64(found.spans[row, column, 0]), i64(found.spans[row, column, 1])
            if kind == _TEXT:
                position = put_bytes(text, start, end, out, position)
            elif kind == _BARE:
                first = position
                position = put_value(text, start, end, out, position, spelling.style)
                for place in range(first, first if spelling.points[column] == _POINT else position):
                    out[place] = spelling.points[column] if out[place] == _POINT else out[place]
            elif kind == _LIST:
                after = _put_list(text, start + 1, end - 1, spelling.separator, out, position)
                if after < 0:
                    odd[column] = min(odd[column], row)
                position = max(position, after)
            cell += 1
            ends[u64(cell)] = position


@subroutine
def _put_list(
    source: Array, following: int, last: int, separator: int, text: Array, position: int
) -> int:
    """Returns where it ends, or −1 if it holds fractions, lists or objects."""
    first = position
    while following < last:
        start, end, in_quotes, following = next_item(source, following, last)
        if not in_quotes and start < end and not _is_tag(source, start, end):
            return -1
        if start == end:
            continue
        if separator:
            text[position] = separator
            position = put_unescaped(source, start, end, text, position + (position > first))
            continue
        text[position], text[position + 1] = _COMMA if position > first else _OPEN_LIST, _QUOTE
        for place in range(start, end):
            text[position + 2 + place - start] = source[place]
        position += end - start + 3
        text[position - 1] = _QUOTE
    text[position] = _CLOSE_LIST
    return position + (position > first and not separator)


@inline
def _is_tag(text: Array, start: int, end: int) -> bool:
    if text[start] == _OPEN_LIST or text[start] == _OPEN_OBJECT:
        return False
    fraction = False
    for place in range(start, end if _MINUS <= text[start] <= _NINE else start):
        fraction |= text[place] == _POINT or text[place] | 0x20 == _E
    return not fraction
