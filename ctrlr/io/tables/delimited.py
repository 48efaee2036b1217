"""A chunk of CSV or TSV as a batch.

Plain text is scanned where it lies. pyarrow parses all else, after bad records are taken out.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ctrlr.errors import DataError
from ctrlr.io import arrow as pa
from ctrlr.io.tables.batch import BadRow, Batch, compute, text_array
from ctrlr.io.tables.cell_grid import scan_grid
from ctrlr.io.tables.dialect import NOT_UTF8, Dialect
from ctrlr.io.tables.headers import HeaderFinder
from ctrlr.io.tables.records import MISQUOTED, Records, RecordText, find_records, is_utf8
from ctrlr.runtime.arrays import Array

_MISQUOTED = (
    "a cell opens with a quote that is not closed at its end. Put the whole cell in quotes, "
    "and double each quote inside it."
)


class ChunkParser:
    """Parses the chunks of one file, on any thread. `places` are those of the wanted columns."""

    def __init__(
        self,
        file: str,
        dialect: Dialect,
        places: Mapping[str, int],
        skip_empty_rows: bool,
        most_faults: int,
    ) -> None:
        self.headers = HeaderFinder(dialect.names, places)
        self._file, self._dialect, self._places = file, dialect, self.headers.columns
        self._most_faults = most_faults
        self._names = [str(place) for place in range(dialect.width)]
        self._wanted = [str(place) for place in self._places.values()] or ["0"]
        self._skip_empty_rows = skip_empty_rows
        self._is_content = np.ones(256, bool)
        self._is_content[list(b" \r\n" + dialect.delimiter.encode() * skip_empty_rows)] = False

    def parse(self, text: RecordText, first_line: int) -> Batch:
        batch = self._parse_plain(text, first_line)
        return batch or self._parse_any(text, first_line)

    def _parse_plain(self, text: RecordText, first_line: int) -> Batch | None:
        dialect = self._dialect
        if dialect.padded:
            return None
        grid = scan_grid(text, dialect.delimiter, dialect.width, self._places)
        if grid is None:
            return None
        batch = self._batch(grid.rows, grid, lambda row: first_line + row)
        return None if self._may_have_empty_row(batch) else batch

    def _parse_any(self, text: RecordText, first_line: int) -> Batch:
        """Nearly every chunk is sound, so that is tried first."""
        chunk = _Chunk(text, self._dialect.delimiter, first_line)
        if is_utf8(text) and (b'"' not in text or MISQUOTED not in chunk.records.widths):
            try:
                rows, columns = self._columns(text)
            except pa.ArrowInvalid:
                pass
            else:
                batch = self._batch(rows, columns, lambda row: chunk.line(chunk.filled[row]))
                if not self._may_have_empty_row(batch):
                    return batch
        return self._parse_sound_records(chunk)

    def _may_have_empty_row(self, batch: Batch) -> bool:
        """Spreadsheets save an empty row as its delimiters alone. Blanks may be a false alarm."""
        if not self._skip_empty_rows:
            return False
        empty = np.arange(batch.rows)
        for name in batch.columns:
            empty = empty[batch.cells([name]).first_bytes(0, empty) == ord(" ")]
            if not len(empty):
                return False
        return bool(batch.columns)

    def _batch(self, rows: int, columns: Mapping[str, Any], line_of: Callable[[int], int]) -> Batch:
        return Batch(self._file, rows, columns, line_of, most_faults=self._most_faults)

    def _columns(self, text: RecordText) -> tuple[int, dict[str, Any]]:
        if not text:
            return 0, dict.fromkeys(self._places, text_array([]))
        table = pa.csv.read_csv(
            pa.BufferReader(text),
            pa.csv.ReadOptions(
                use_threads=False, block_size=len(text) + 1, column_names=self._names
            ),
            pa.csv.ParseOptions(delimiter=self._dialect.delimiter, newlines_in_values=True),
            pa.csv.ConvertOptions(
                column_types=dict.fromkeys(self._wanted, pa.string()),
                include_columns=self._wanted,
                check_utf8=False,
            ),
        )
        if not table.num_rows:
            return self._columns(b"")
        [parsed] = table.combine_chunks().to_batches()
        columns = dict(zip(self._places, parsed.columns, strict=False))
        if self._dialect.padded:
            columns = {name: _unpadded(column) for name, column in columns.items()}
        return table.num_rows, columns

    def _parse_sound_records(self, chunk: "_Chunk") -> Batch:
        text, starts, (ends, widths) = chunk.text, chunk.records.starts, chunk.records
        view = np.frombuffer(text, np.uint8)
        kept = np.logical_or.reduceat(self._is_content[view], starts)
        doubtful = ~kept | (widths != self._dialect.width)
        if not is_utf8(text):
            doubtful |= np.maximum.reduceat(view, starts) > 127
        pieces: list[RecordText] = []
        faults: list[BadRow] = []
        bad, copied = [], 0
        for place in np.flatnonzero(doubtful).tolist():
            pieces.append(text[copied : starts[place]])
            record, width, copied = text[starts[place] : ends[place]], widths[place], ends[place]
            if not kept[place]:
                continue
            if width == MISQUOTED and self._dialect.delimiter == "\t":
                record, width = _with_plain_quotes(record), record.count(b"\t") + 1
            if cause := self._fault_of(record, int(width)):
                kept[place] = False
                bad.append(place)
                if len(faults) < self._most_faults:
                    line = chunk.line(place)
                    faults.append(BadRow(line, DataError(cause, self._file, line)))
            else:
                pieces.append(record)
        rows, columns = self._columns(b"".join([*pieces, text[copied:]]))
        places = np.flatnonzero(kept)
        batch = self._batch(rows, columns, lambda row: chunk.line(places[row]))
        batch.faults, batch.skipped = faults, np.searchsorted(places, bad)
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


class _Chunk:
    """Records and lines are worked out only when there is something to report."""

    def __init__(self, text: RecordText, delimiter: str, first_line: int) -> None:
        self.text, self._delimiter, self._first_line = text, delimiter, first_line

    @functools.cached_property
    def records(self) -> Records:
        return find_records(self.text, self._delimiter)

    @functools.cached_property
    def filled(self) -> Array:
        """The records that are not empty lines, which pyarrow passes over."""
        first = np.frombuffer(self.text, np.uint8)[self.records.starts]
        return np.flatnonzero((first != ord("\n")) & (first != ord("\r")))

    @functools.cached_property
    def _lines(self) -> Array:
        ending = ord("\n" if b"\n" in self.text else "\r")
        endings = np.flatnonzero(np.frombuffer(self.text, np.uint8) == ending)
        return self._first_line + np.searchsorted(endings, self.records.starts)

    def line(self, record: int) -> int:
        return int(self._lines[record])


def _with_plain_quotes(record: RecordText) -> bytes:
    """A line of a TSV that knows no quoting, quoted so that each cell reads as it stands."""
    cells = record.rstrip(b"\r\n").replace(b'"', b'""').split(b"\t")
    return b'"' + b'"\t"'.join(cells) + b'"\n'


def _unpadded(column: Any) -> Any:
    return compute().replace_substring_regex(compute().utf8_trim(column, " "), '^"(.*)"$', r"\1")
