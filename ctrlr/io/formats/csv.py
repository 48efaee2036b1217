"""Delimited text, whose delimiter, encoding and header are found from its first rows."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, Self

import numpy as np

from ctrlr.config.encode import DataOptions, column_key
from ctrlr.errors import DataError, quoted
from ctrlr.io import inputs
from ctrlr.io.formats.base import BatchJob, Format, Match, Places
from ctrlr.io.inputs import Input, Part, Span
from ctrlr.io.lines import LineTooLong
from ctrlr.io.tables import delimited
from ctrlr.io.tables.batch import Batch, repeated_text, text_array
from ctrlr.io.tables.columns import ColumnSpec, looks_delimited, places_of
from ctrlr.io.tables.delimited import AdReport, ChunkParser, Parse, joined_records, unnamed
from ctrlr.io.tables.numbers import decimal_mark
from ctrlr.io.tables.records import (
    DELIMITERS,
    RecordText,
    count_lines,
    detect_dialect,
    find_records,
    record_chunks,
)


class Csv(Format):
    title = "CSV or TSV"
    delimiters = DELIMITERS
    span_lines = True

    def __init__(self, source: Input, options: DataOptions, wanted: ColumnSpec) -> None:
        super().__init__(source, options, wanted)
        layout = options.read.columns or wanted.layout
        optional = set(map(column_key, wanted.optional))
        in_path = set(map(column_key, source.partition))
        layouts = [
            [name for name in layout if column_key(name) not in lacking | later]
            for lacking in (set(), in_path, optional | in_path, optional)
            for later in (set(), set(map(column_key, wanted.outcomes)))
        ]
        expected = (*wanted.columns, *wanted.optional, *wanted.layout)
        self._dialect = dialect = detect_dialect(
            source, options.read, expected, self.delimiters, layouts if layout else []
        )
        needed = [name for name in expected if column_key(name) not in in_path]
        if needed and dialect.width and not dialect.names:
            raise DataError(
                f"it has no header with the column {quoted(needed[0])}. Name its "
                f"{dialect.width} columns with --columns, or check --delimiter.",
                source.name,
            )
        header = list(map(column_key, dialect.names))
        named = [list(map(column_key, each)) for each in layouts]
        if options.read.columns and dialect.header and header not in named:
            raise DataError(
                f"it has a header of its own, from {quoted(dialect.names[0])} to "
                f"{quoted(dialect.names[-1])}, which differs from --columns. Leave that out: it "
                "is for a log without a header. --drop leaves columns out.",
                source.name,
                dialect.data_line - 1,
            )
        impressions = wanted.impressions or options.encode.impressions
        self._report = AdReport.of(source.name, dialect, impressions)
        self.names, self.empty = dialect.names, not dialect.width
        self.extension = ".tsv" if dialect.delimiter == "\t" else ".csv"

    @staticmethod
    def match(head: bytes) -> Match:
        return Match.LIKELY if looks_delimited(head) else Match.MAYBE

    def jobs(self, places: Places) -> Iterator[BatchJob]:
        numbers = [places[name] for name in self.wanted.numbers if name in places]
        decimal = self.options.read.decimal or decimal_mark(
            (cells[place] for cells in self._dialect.sample for place in numbers),
            self._dialect.delimiter,
        )
        if decimal in (None, "unclear") and self.wanted.decimal:
            decimal = self.wanted.decimal
        # With no label to tell, a row of empty cells may be a real one that must be scored.
        labelled = all(
            name in places and any(cells[places[name]] for cells in self._dialect.sample)
            for name in self.wanted.optional
        )
        parser = self._parser(places, labelled)

        def parse(text: RecordText, line: int) -> Batch:
            batch = parser.parse(text, line)
            batch.decimal = decimal
            return parser.headers.without_headers(batch)

        return self._chunk_jobs(parse)

    def record_jobs(self, places: Places, first: Self) -> Iterator[BatchJob]:
        dialect, rewritten = self._dialect, self._columns_to_rewrite(first)
        # With no column parsed, a spreadsheet's empty row could not be told.
        few = {**places, **unnamed(rewritten)} or unnamed([self._fullest_column()])
        parsers = [self._parser(each, True) for each in (few, few | unnamed(range(dialect.width)))]

        def parse(text: RecordText, line: int) -> Batch:
            if not text.endswith((b"\n", b"\r")):
                text = text + first._dialect.ending
            # A few columns show that there is a header, but only all of them show its order.
            for parser in parsers:
                parsed = parser.parse(text, line)
                if (batch := parser.headers.without_headers(parsed)) is parsed:
                    break
            if rewritten:
                columns = [batch.columns[f"\0{place}"] for place in rewritten]
                batch.records = joined_records(columns, first._dialect)
            else:
                batch.records = delimited.original_records(text, dialect.delimiter, line, batch)
            return batch

        return self._chunk_jobs(parse)

    def cuts_near(self, positions: Sequence[int]) -> list[int] | None:
        start = inputs.text_start(self.source)
        if start is None or self._dialect.encoding or self.options.read.backslash_quotes:
            return None
        start += self._dialect.data_start
        return [inputs.line_start(self.source, position, start) for position in positions]

    def span_from(self, start: int, cut: int) -> tuple[int, int]:
        """A newline may lie within quotes, and only what comes before it can tell."""
        size, delimiter, lines = self.source.size or 0, self._dialect.delimiter, 0
        rest = Part(self.source, Span(start, size))
        # Whoever reads the span reports a record that is too long.
        with rest.open() as stream, contextlib.suppress(LineTooLong):
            for text in record_chunks(stream, delimiter):
                if start + len(text) < cut:
                    start, lines = start + len(text), lines + count_lines(text)
                    continue
                ends = np.concatenate(([0], find_records(text, delimiter).ends))
                end = int(ends[ends.searchsorted(cut - start)])
                return start + end, lines + count_lines(text[:end])
        return size, lines

    def records_of(self, columns: Mapping[str, Any], file: str) -> Any:
        nothing = repeated_text("", len(next(iter(columns.values()))))
        return joined_records([columns.get(name, nothing) for name in self.names], self._dialect)

    def extended(self, records: Any, cells: Sequence[str]) -> Any:
        return delimited.with_ending(records, "\r\n", self._tail(cells))

    def _tail(self, cells: Sequence[str]) -> bytes:
        """What ends a record that has these cells after its own."""
        columns = [text_array([cell]) for cell in ("", *cells)]
        return bytes(joined_records(columns, self._dialect).column(0)[0].as_buffer())

    def write(self, file: BinaryIO, records: Iterable[Any]) -> None:
        header = self._dialect.header
        if self.added and self.names:  # --columns no longer describes the rows, so a header must
            gap = len(self._dialect.delimiter) + self._dialect.padded
            header = self._tail([*self.names, *self.added])[gap:]
        file.write(header + self._dialect.ending * (header[-1:] not in b"\r\n"))
        super().write(file, records)

    def _parser(self, places: Places, skip_empty_rows: bool) -> ChunkParser:
        most_faults = self.options.read.skip_bad_rows + 1
        # A further cell shows that the last wanted one is not cut off.
        least = max(places.values()) + 2 if self.wanted.short_rows else self._dialect.width
        how = skip_empty_rows, most_faults, least
        return ChunkParser(self.source.name, self._dialect, places, *how)

    def _chunk_jobs(self, parse: Parse) -> Iterator[BatchJob]:
        dialect, line = self._dialect, self._dialect.data_line
        stream = inputs.transcoded(self.source.open(), dialect.encoding)
        if self.options.read.backslash_quotes:
            stream = inputs.with_doubled_quotes(stream)
        if self._report:
            parse = functools.partial(self._report.parse, parse)
        with stream:
            if self.source.span is None:
                stream.read(dialect.data_start)
            else:
                line = self.source.span.first_line or 1
            try:
                for text in record_chunks(stream, dialect.delimiter):
                    yield functools.partial(parse, text, line)
                    line += count_lines(text)
            except LineTooLong:
                cause = LineTooLong.CAUSE + " Is a quote left open?"
                raise DataError(cause, self.source.name, line) from None

    def _columns_to_rewrite(self, first: Self) -> list[int]:
        """None, if the file is laid out like the first: its records can then be copied."""
        own, other = self._dialect, first._dialect
        if other.names:
            places = places_of(own.names, other.names, self.source.name)
        elif own.width == other.width:
            places = list(range(own.width))
        else:
            cause = f"it has {own.width} columns, but the first file has {other.width}."
            raise DataError(cause, self.source.name)
        alike = (own.delimiter, own.padded) == (other.delimiter, other.padded)
        return [] if alike and places == list(range(own.width)) else places

    def _fullest_column(self) -> int:
        sample = self._dialect.sample
        return max(range(self._dialect.width), key=lambda at: sum(bool(row[at]) for row in sample))


class Tsv(Csv):
    delimiters = "\t"

    @staticmethod
    def match(head: bytes) -> Match:
        return Match.NO  # unless it is named, the CSV reader finds the tabs by itself
