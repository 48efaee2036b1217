"""A chunk of CSV or TSV as a batch.

Plain text is scanned where it lies: UTF-8 with no quote, in which all lines have the same width and
the same ending. pyarrow parses all else, after bad records are taken out.
"""

import bisect
import codecs
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ctrlr.config.encode import column_key
from ctrlr.errors import DataError
from ctrlr.io import arrow as pa
from ctrlr.io.lines import MARGIN, Chunk
from ctrlr.io.tables.batch import (
    BadRow,
    Batch,
    CellGrid,
    from_buffers,
    places_among,
    take,
    text_array,
    text_records,
)
from ctrlr.io.tables.cells import TextCells, read_only
from ctrlr.io.tables.records import (
    MISQUOTED,
    NOT_UTF8,
    Dialect,
    Records,
    RecordText,
    cells_of,
    count_lines,
    find_records,
    is_utf8,
)
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import bytes_at_most, bytes_equal, count_ones, trailing_zeros
from ctrlr.runtime.jit import kernel, u64

_QUOTE, _NEWLINE, _RETURN, _FILLER = b'"\n\rx'
_BURST = 12  # stops written at a time, whether or not there are that many: a branch costs more

_MISQUOTED = (
    "a cell opens with a quote that is not closed at its end. Put the whole cell in quotes, "
    "and double each quote inside it."
)
_ADVICE = "Pass the files themselves, not joined into one."
# The second file's byte order mark stays, and keeps a quote after it from being read as one.
_VARIANTS = ("{}", "\ufeff{}", '\ufeff"{}"')

_IMPRESSIONS = re.compile(r"(# of |total )?(impr\.?|imps|impression(s|en|i)|impresiones)")
_CLICKS = re.compile(r"clicks|klicks|clics?\b|kliks|klikken|interactions|taps")
_LABELS = ("click", "clicked", "is_click", "label", "target", "y")
_TOTAL = r"(?:grand )?(?:total[es]?|totaal|gesamt)"
_TOTAL_CELL = re.compile(_TOTAL + r"(?:(?: ?:| - | of (?=\d))\s*(.*))?")
# What ad platforms sum over. In a row with a day of its own, most of that may name a campaign.
_ACCOUNT = re.compile(r"konto|compte|cuenta|.*\b(account|filtered)\b.*")
_SCOPE = re.compile(
    r"search|display|video|shopping|smart|app|demand gen|performance max|konto|compte|cuenta"
    r"|.*\b(account|campaigns?|ad groups?|ads|keywords|search terms|filtered|results)\b.*"
)
_NOTICE = r"©|\(c\)|copyright|all rights reserved"
_TRACES = (b"ota", b"OTA", b"esamt", "©".encode(), b"(c)", b"(C)", b"ight", b"IGHT")  # of either
_BLANKS = ("", "-", "--", "—")

Parse = Callable[[RecordText, int], Batch]


def unnamed(places: Iterable[int]) -> dict[str, int]:
    """Columns to read under keys that no name can equal."""
    return {f"\0{place}": place for place in places}


class HeaderFinder:
    """`columns` are the places to read: the wanted ones, and enough to tell a header by."""

    def __init__(self, names: Sequence[str], places: Mapping[str, int]) -> None:
        self.columns = dict(places)
        if len(set(places.values())) < 2:  # one cell may equal a name by chance
            self.columns |= unnamed(range(min(2, len(names))))
        self._probes = {place: key for key, place in self.columns.items()}
        self._names = [name.strip().lower() for name in names]
        self._is_word = np.array([any(map(str.isalpha, name)) for name in names])
        # pandas names columns 0, 1, 2 …, which a row of data may equal.
        self._can_tell = bool(names) and self._is_word[list(self._probes)].any()
        self._may_start = np.zeros(256, bool)
        for name in (*self._names, " ", "\ufeff"):
            self._may_start[[*name.encode()[:1], *name.upper().encode()[:1]]] = True

    def without_headers(self, batch: Batch) -> Batch:
        """A header is a bad row. One in another order is an error: the rows below would be too."""
        rows = np.arange(batch.rows if self._can_tell else 0)
        # A look at first letters rules out nearly every row within a column or two.
        for place, key in self._probes.items():
            if len(rows) and self._names[place]:
                rows = rows[self._may_start[batch.cells([key]).first_bytes(0, rows)]]
        if not len(rows):
            return batch
        words = [variant.format(name) for variant in _VARIANTS for name in self._names]
        cells = (take(batch.columns[key], rows) for key in self._probes.values())
        found = np.stack([places_among(column, words) for column in cells], axis=1)
        named = (found >= 0).all(axis=1)
        rows, found = rows[named], found[named] % len(self._names)
        same = (found == list(self._probes)).all(axis=1)
        moved = ~same & (self._is_word[found].sum(axis=1) > 1)
        moved &= np.diff(np.sort(found)).all(axis=1)
        if moved.any():
            cause = f"a header with the columns in another order starts here. {_ADVICE}"
            raise batch.error(int(rows[moved][0]), cause)
        return batch.without(rows[same], lambda _: f"the header is repeated here. {_ADVICE}")


class AdReport:
    """Finds an ad report's totals and its copyright line, so that neither is learned."""

    def __init__(self, file: str, dialect: Dialect, impressions: int) -> None:
        self._file, self._dialect, self._impressions = file, dialect, impressions
        words = f"{_TOTAL}|{_NOTICE}".encode()
        delimiter = re.escape(dialect.delimiter.encode())
        self._start = re.compile(rb'(?i)(?<![^\r\n%s])[ "]*(?:%s)' % (delimiter, words))
        rows = [list(map(column_key, cells)) for cells in dialect.sample]
        self._sum_of_all = sum(map(self._shown, rows)) * (len(rows) > 2)
        rows = [row for row in rows if not any(map(_TOTAL_CELL.fullmatch, row)) and any(row[1:])]
        self._sum = sum(map(self._shown, rows)) * (len(rows) > 1)
        # The columns that say what a row is about, as its ad and its day do.
        self._subjects = [
            place
            for place, cells in enumerate(zip(*rows, strict=True))
            if set(cells).isdisjoint(_BLANKS) and re.search(r"[^\W\d_]|\d[-/]\d|\.\d+\.", cells[0])
        ]

    @classmethod
    def of(cls, file: str, dialect: Dialect, impressions: str | None) -> "AdReport | None":
        """A log of single impressions is none, though it may count a user's earlier ones."""
        names = list(map(column_key, dialect.names))
        if impressions:
            key = column_key(impressions)
            return cls(file, dialect, names.index(key)) if key in names else None
        places = [place for place, name in enumerate(names) if _IMPRESSIONS.fullmatch(name)]
        counts_clicks = any(map(_CLICKS.search, names)) and set(names).isdisjoint(_LABELS)
        return cls(file, dialect, places[0]) if places and counts_clicks else None

    def parse(self, parse: Parse, text: RecordText, first_line: int) -> Batch:
        """A row of totals counts as skipped, so that `predict` has a line for it."""
        text, totals = self._blanked(text, first_line)
        batch = parse(text, first_line)
        if totals:
            shown = ", ".join(map(str, totals[:10])) + ", …" * (len(totals) > 10)
            batch.notes.append(f"{self._file}: leaving out the totals on line {shown}.")
            places = [bisect.bisect(range(batch.rows), at, key=batch.number_of) for at in totals]
            batch.skipped = np.sort(np.concatenate([batch.skipped, places]))
        return batch

    def _blanked(self, text: RecordText, line: int) -> tuple[RecordText, list[int]]:
        """Blank lines in place of totals and notices, and the line numbers of the totals."""
        if not any(trace in text for trace in _TRACES):
            return text, []
        records = find_records(text, self._dialect.delimiter)
        found = [match.start() for match in self._start.finditer(text)]
        places = np.unique(np.searchsorted(records.ends, found, side="right"))
        pieces: list[RecordText] = []
        starts, lines = records.starts[places], line + records.lines_before[places]
        totals, done = [], 0
        for start, end, number in zip(starts, records.ends[places], lines.tolist(), strict=True):
            cells = list(map(column_key, cells_of(text[start:end], self._dialect.delimiter)))
            if (is_total := self._is_total(cells)) or _is_notice(cells):
                pieces += [text[done:start], re.sub(rb"[^\r\n]", b"", text[start:end])]
                totals += [number] * is_total
                done = end
        return b"".join([*pieces, text[done:]]), totals

    def _is_total(self, cells: Sequence[str]) -> bool:
        """A campaign may be named `Total: War`, so the word is not enough. A total also says what
        it sums, or lacks a subject, or has as many impressions as the other rows together."""
        scopes = [match[1] or "" for match in map(_TOTAL_CELL.fullmatch, cells) if match]
        if not scopes:
            return False
        dated = len(self._subjects) > 1 and len(cells) == self._dialect.width
        if any(map((_ACCOUNT if dated else _SCOPE).fullmatch, scopes)):
            return True
        if len(cells) != self._dialect.width:
            return False
        shown = self._shown(cells)
        is_sum = shown in (self._sum, self._sum_of_all - shown)
        is_sum |= shown > self._sum > 0 and not self._dialect.whole_sample
        return (is_sum and shown > 0) or any(cells[place] in _BLANKS for place in self._subjects)

    def _shown(self, cells: Sequence[str]) -> int:
        return int(re.sub(r"[.,]0{1,2}$|[^0-9]", "", cells[self._impressions])[:18] or 0)


def _is_notice(cells: Sequence[str]) -> bool:
    """Bing's reports end with a line of one cell, such as `©2024 Microsoft Corporation`. A keyword
    such as `copyright law` has no year."""
    filled = list(filter(None, cells))
    if len(filled) != 1 or not re.match(_NOTICE, filled[0]):
        return False
    return bool(re.search(r"©|\b(19|20)\d\d\b|rights reserved", filled[0]))


def line_batch(file: str, chunk: Chunk, first_line: int) -> Batch:
    """A row for each line that is neither blank nor a comment, with no columns yet."""
    offsets = MARGIN + np.flatnonzero(chunk.text[MARGIN - 1 : chunk.end] == ord("\n"))
    records, kept = _records(chunk.text, offsets), np.arange(len(offsets) - 1)
    if (chunk.text[offsets[:-1]] <= ord("#")).any():
        no_row = pa.compute.match_substring_regex(records.column(0), r"^\s*(#|$)")
        kept = kept[np.from_dlpack(no_row.cast(pa.uint8())) == 0]
        records = take(records, kept)
    return Batch(file, len(kept), {}, lambda row: first_line + int(kept[row]), records=records)


def original_records(text: RecordText, delimiter: str, first_line: int, batch: Batch) -> Any:
    """The records of delimited text that became the rows of `batch`."""
    if isinstance(batch.columns, CellGrid):
        cells = batch.columns.whole
        return _records(text, cells.ends[:: cells.step] - (MARGIN - 1))
    records = find_records(text, delimiter)
    kept = np.flatnonzero(~records.blank)
    if len(kept) != batch.rows:
        lines = first_line + records.lines_before[kept]
        kept = kept[np.searchsorted(lines, list(map(batch.number_of, range(batch.rows))))]
    return take(_records(text, np.append(0, records.ends)), kept)


def joined_records(columns: Sequence[Any], dialect: Dialect) -> Any:
    """Cells written anew as delimited text."""
    join = pa.compute.binary_join_element_wise
    special = f'[{re.escape(dialect.delimiter)}"\r\n]'
    gap = dialect.delimiter + " " * dialect.padded
    delimiter, quote, ending, nothing = text_array([gap, '"', dialect.ending.decode(), ""])
    cells = []
    for column in columns:
        in_quotes = join(quote, pa.compute.replace_substring(column, '"', '""'), quote, nothing)
        needs_quotes = pa.compute.match_substring_regex(column, special)
        cells.append(pa.compute.if_else(needs_quotes, in_quotes, column))
    return text_records(join(join(*cells, delimiter), ending, nothing))


def with_ending(records: Any, old: str, new: bytes) -> Any:
    """Each record without any of the characters `old` at its end, and with `new` there."""
    lines = pa.compute.ascii_rtrim(records.column(0).view(pa.large_string()), old)
    ending, nothing = text_array([new.decode(), ""]).cast(pa.large_string())
    return text_records(pa.compute.binary_join_element_wise(lines, ending, nothing))


def _records(text: Any, offsets: Array) -> Any:
    return text_records(from_buffers(pa.large_binary(), offsets.astype(np.int64), text))


class ChunkParser:
    """Parses the chunks of one file, on any thread. `places` are those of the wanted columns."""

    def __init__(
        self,
        file: str,
        dialect: Dialect,
        places: Mapping[str, int],
        skip_empty_rows: bool,
        most_faults: int,
        least_width: int,
    ) -> None:
        self._least_width = least_width
        self.headers = HeaderFinder(dialect.names, places)
        self._file, self._dialect, self._places = file, dialect, self.headers.columns
        self._skip_empty_rows, self._most_faults = skip_empty_rows, most_faults
        self._is_content = np.ones(256, bool)
        self._is_content[list(b" \r\n" + dialect.delimiter.encode() * skip_empty_rows)] = False

    def parse(self, text: RecordText, first_line: int) -> Batch:
        """Nearly every chunk is sound, so that is tried first."""
        if self._dialect.width == 1 and not self._skip_empty_rows:
            # In a table of one column, a blank line is a row with an empty cell.
            found = find_records(text, self._dialect.delimiter)
            text = np.insert(found.text, np.repeat(found.starts[found.blank], 2), _QUOTE).tobytes()
        records = functools.cache(lambda: find_records(text, self._dialect.delimiter))
        batch = self._parse_sound(text, first_line, records)
        if batch is None or (self._skip_empty_rows and _may_have_empty_row(batch)):
            return self._parse_sound_records(text, first_line, records())
        return batch

    def _parse_sound(
        self, text: RecordText, first_line: int, records: Callable[[], Records]
    ) -> Batch | None:
        """Lines are worked out only when there is something to report."""
        if not self._dialect.padded:
            grid = scan_grid(text, self._dialect.delimiter, self._dialect.width, self._places)
            if grid is not None:
                return self._batch(grid.whole.rows, grid, lambda row: first_line + row)
        if not is_utf8(text) or (b'"' in text and MISQUOTED in records().widths):
            return None
        lines = functools.cache(lambda: first_line + records().lines_before[~records().blank])
        try:
            return self._batch(*self._columns(text), lambda row: int(lines()[row]))
        except pa.ArrowInvalid:
            return None

    def _batch(self, rows: int, columns: Mapping[str, Any], line_of: Callable[[int], int]) -> Batch:
        return Batch(self._file, rows, columns, line_of, most_faults=self._most_faults)

    def _columns(self, text: RecordText) -> tuple[int, dict[str, Any]]:
        if not text:
            return 0, dict.fromkeys(self._places, text_array([]))
        names = [str(place) for place in range(self._dialect.width)]
        wanted = [str(place) for place in self._places.values()] or ["0"]
        types = dict.fromkeys(wanted, pa.string())
        table = pa.csv.read_csv(
            pa.BufferReader(text),
            pa.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
            pa.csv.ParseOptions(delimiter=self._dialect.delimiter, newlines_in_values=True),
            pa.csv.ConvertOptions(column_types=types, include_columns=wanted, check_utf8=False),
        )
        if not table.num_rows:
            return self._columns(b"")
        columns = table.combine_chunks().to_batches()[0].columns
        if self._dialect.padded:
            trimmed = (pa.compute.utf8_trim(column, " ") for column in columns)
            columns = [pa.compute.replace_substring_regex(x, '^"(.*)"$', r"\1") for x in trimmed]
        return table.num_rows, dict(zip(self._places, columns, strict=False))

    def _parse_sound_records(self, text: RecordText, first_line: int, records: Records) -> Batch:
        view, ends, widths = records
        starts, lines = records.starts, first_line + records.lines_before
        kept = np.logical_or.reduceat(self._is_content[view], starts)
        doubtful = ~kept | (widths != self._dialect.width)
        if not is_utf8(text):
            doubtful |= np.maximum.reduceat(view, starts) > 127
        pieces: list[RecordText] = []
        causes, copied = {}, 0
        for place in np.flatnonzero(doubtful).tolist():
            pieces.append(text[copied : starts[place]])
            record, width, copied = text[starts[place] : ends[place]], widths[place], ends[place]
            if not kept[place]:
                continue
            if width == MISQUOTED and self._dialect.delimiter == "\t":
                record, width = _with_plain_quotes(record), record.count(b"\t") + 1
            if self._least_width <= width < (full := self._dialect.width):
                cells = bytes(record).rstrip(b"\r\n")
                padding = self._dialect.delimiter.encode() * int(full - width)
                record, width = cells + padding + bytes(record)[len(cells) :], full
            if cause := self._fault_of(record, int(width)):
                kept[place], causes[place] = False, cause
            else:
                pieces.append(record)
        rows, columns = self._columns(b"".join([*pieces, text[copied:]]))
        places = np.flatnonzero(kept)
        batch = self._batch(rows, columns, lambda row: int(lines[places[row]]))
        batch.skipped = np.searchsorted(places, list(causes))
        for place in list(causes)[: self._most_faults]:
            line = int(lines[place])
            batch.faults.append(BadRow(line, DataError(causes[place], self._file, line)))
        return batch

    def _fault_of(self, record: RecordText, width: int) -> str | None:
        if width != self._dialect.width and b'\\"' in record:
            return 'a quote inside a cell is written \\", as by Spark. Add --backslash-quotes.'
        if width == MISQUOTED:
            return _MISQUOTED
        if width != self._dialect.width:
            advice = " Quote a cell that holds the delimiter." * (width > self._dialect.width)
            return (
                f"the row has {width} column{'s' * (width > 1)}, but the table has "
                f"{self._dialect.width}.{advice} --skip-bad-rows N leaves such rows out."
            )
        return None if is_utf8(record) else NOT_UTF8


def _may_have_empty_row(batch: Batch) -> bool:
    """Spreadsheets save an empty row as its delimiters alone. Blanks may be a false alarm."""
    empty = np.arange(batch.rows)
    for name in batch.columns:
        empty = empty[batch.cells([name]).first_bytes(0, empty) == ord(" ")]
        if not len(empty):
            return False
    return bool(batch.columns)


def scan_grid(
    text: RecordText, delimiter: str, width: int, places: Mapping[str, int]
) -> CellGrid | None:
    # With one column, a blank line would look like a row.
    if width < 2 or b"\n" not in text or text.startswith(codecs.BOM_UTF8):
        return None
    returns = text.endswith(b"\r", 0, text.find(b"\n"))
    if not text.endswith(b"\n"):
        text = text + b"\r" * returns + b"\n"
    rows, step = count_lines(text), width + returns
    if rows * step > len(text):
        return None
    padded = np.empty(len(text) + 2 * MARGIN, np.uint8)
    padded[:MARGIN] = padded[-MARGIN:] = _FILLER
    padded[MARGIN:-MARGIN] = np.frombuffer(text, np.uint8)
    stops = np.empty(1 + rows * step + 64 + _BURST, np.int32)
    plain, is_ascii = _find_stops(padded, ord(delimiter), returns, rows, step, stops)
    if not plain or not (is_ascii or is_utf8(text)):
        return None
    ends, firsts = read_only(stops[: 1 + rows * step], np.int32), np.empty(0, np.int64)
    return CellGrid(TextCells(read_only(padded, np.uint8), ends, firsts, rows, step, 1), places)


@kernel
def _find_stops(
    text: Array, delimiter: int, returns: bool, rows: int, step: int, stops: Array
) -> tuple[bool, bool]:
    """Where each delimiter and line ending is, after one stop before the first cell.

    Returns whether each row has `step` of them and no quote, and whether the text is ASCII.
    """
    stops[0] = MARGIN - 1
    count, expected, returns_seen, ascii_bytes = 1, 1 + rows * step, 0, ~u64(0)
    for start in range(MARGIN, len(text) - MARGIN, 64):
        if count > expected or bytes_equal(text, start, _QUOTE):
            return False, False
        ascii_bytes &= bytes_at_most(text, start, 127)
        found = bytes_equal(text, start, _RETURN)
        returns_seen += count_ones(found)
        found |= bytes_equal(text, start, _NEWLINE) | bytes_equal(text, start, delimiter)
        written, count = count, count + count_ones(found)
        while written < count:
            for place in range(_BURST):
                stops[u64(written + place)] = start + trailing_zeros(found)
                found &= found - u64(1)
            written += _BURST
    if count != expected or returns_seen != rows * returns:
        return False, False
    for row in range(rows):
        end = stops[u64((row + 1) * step)]
        if text[u64(end)] != _NEWLINE or (returns and text[u64(end - 1)] != _RETURN):
            return False, False
    return True, ascii_bytes == ~u64(0)


def _with_plain_quotes(record: RecordText) -> bytes:
    """A line of a TSV that knows no quoting, quoted so that each cell reads as it stands."""
    cells = record.rstrip(b"\r\n").replace(b'"', b'""').split(b"\t")
    return b'"' + b'"\t"'.join(cells) + b'"\n'
