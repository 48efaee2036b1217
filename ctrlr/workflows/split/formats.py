"""Each kind of file as records that `split` can reorder and write back unchanged."""

import functools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as compute

from ctrlr.config.encode import DataOptions, column_key
from ctrlr.errors import DataError, UsageError, quoted
from ctrlr.io.chunks import MARGIN, Chunk, LineTooLong, line_chunks
from ctrlr.io.formats.libsvm import looks_like_libsvm
from ctrlr.io.inputs import Input
from ctrlr.io.replay import copied
from ctrlr.io.tables.batch import Batch, take, text_array
from ctrlr.io.tables.columnar import ParquetTable
from ctrlr.io.tables.delimited import ChunkParser
from ctrlr.io.tables.dialect import Dialect, detect_dialect, is_parquet, open_text
from ctrlr.io.tables.headers import HeaderFinder
from ctrlr.io.tables.reader import Wanted, find_columns, typed_batch
from ctrlr.io.tables.records import Text, count_lines, find_records, record_chunks
from ctrlr.runtime.arrays import Array

log = logging.getLogger(__name__)

_ROW_GROUP_CELLS = 1 << 21


class Piece(NamedTuple):
    records: Any  # a pyarrow RecordBatch
    batch: Batch  # the same rows, with the time column if there is one, and what was bad


Job = Callable[[], Piece]


class Format(Protocol):
    """The first file that it reads sets the layout of the parts."""

    name: str
    extension: str  # for input that has none

    def jobs(self, source: Input) -> Iterator[Job]:
        """The file's pieces, each to be made on any thread."""

    def write(self, file: BinaryIO, records: Iterable[Any]) -> None: ...


def format_of(source: Input, data_options: DataOptions, time: str | None) -> Format:
    named = data_options.read.input_format
    if is_parquet(source, named):
        return _Parquet(data_options, time)
    head = source.head()
    if named in ("libsvm", "ffm") or (
        not named and looks_like_libsvm(head) and (b":" in head or not time)
    ):
        if time:
            raise UsageError(f"{source.name}: LibSVM rows have no columns, so leave out --time.")
        return _Libsvm()
    return _Delimited(data_options, time)


def _text_records(text: Any, offsets: Array) -> Any:
    buffers = [None, pa.py_buffer(offsets.astype(np.int64)), pa.py_buffer(text)]
    lines = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    return pa.RecordBatch.from_arrays([lines], ["text"])


def _write_text(file: BinaryIO, records: Iterable[Any]) -> None:
    for batch in filter(len, records):
        lines = batch.column(0)
        _, offsets, text = lines.buffers()
        start, end = np.frombuffer(offsets, np.int64)[[lines.offset, lines.offset + len(lines)]]
        file.write(memoryview(text)[start:end])


def _places_of(names: Sequence[str], wanted: Sequence[str], file: str) -> list[int]:
    """Where a later file has the columns of the first."""
    keys, wanted_keys = list(map(column_key, names)), list(map(column_key, wanted))
    if keys == wanted_keys:
        return list(range(len(names)))
    places = find_columns(names, Wanted(wanted), file)
    if added := [name for name in names if column_key(name) not in wanted_keys]:
        shown = ", ".join(map(quoted, added[:5]))
        log.warning("%s: leaving out columns that the first file lacks: %s.", file, shown)
    return [places[name] for name in wanted]


class _Libsvm:
    name = "LibSVM"
    extension = ".svm"

    def jobs(self, source: Input) -> Iterator[Job]:
        line = 1
        with source.open() as stream:
            try:
                for chunk in line_chunks(stream):
                    yield functools.partial(self._piece, source.name, chunk)
                    line += int(np.count_nonzero(chunk.text[MARGIN : chunk.end] == ord("\n")))
            except LineTooLong:
                raise DataError(LineTooLong.CAUSE, source.name, line) from None

    def _piece(self, file: str, chunk: Chunk) -> Piece:
        offsets = MARGIN + np.flatnonzero(chunk.text[MARGIN - 1 : chunk.end] == ord("\n"))
        records = _text_records(chunk.text, offsets)
        if (chunk.text[offsets[:-1]] <= ord("#")).any():
            no_row = compute.match_substring_regex(records.column(0), r"^\s*(#|$)")
            records = records.filter(compute.invert(no_row))
        return Piece(records, Batch(file, len(records), {}, int))

    def write(self, file: BinaryIO, records: Iterable[Any]) -> None:
        _write_text(file, records)


class _Delimited:
    name = "CSV or TSV"
    extension = ".csv"

    def __init__(self, data_options: DataOptions, time: str | None) -> None:
        self._options = data_options.read
        self._reading = data_options.read
        self._times = [time] if time else []
        self._first: Dialect | None = None
        self._ending = b"\n"

    def jobs(self, source: Input) -> Iterator[Job]:
        dialect = self._dialect(source)
        if not dialect.width:
            return
        places = find_columns(dialect.names, Wanted(self._times), source.name)
        rewritten = self._columns_to_rewrite(dialect, source.name)
        places |= {f"\0{place}": place for place in rewritten}
        # With no column parsed, a spreadsheet's empty row could not be told.
        places = places or {"\0": _fullest_column(dialect)}
        every = places | {f"\0{place}": place for place in range(dialect.width)}
        finders = [HeaderFinder(dialect.names, each) for each in (places, every)]
        parsers = [ChunkParser(source.name, dialect, each.columns, True) for each in finders]

        def piece(text: Text, line: int) -> Piece:
            # A few columns show that there is a header, but only all of them show its order.
            for finder, parser in zip(finders, parsers, strict=True):
                parsed = parser.parse(text, line, self._reading.skip_bad_rows + 1)
                if (batch := finder.without_headers(parsed)) is parsed:
                    break
            if rewritten:
                return Piece(self._joined([batch.columns[f"\0{p}"] for p in rewritten]), batch)
            return Piece(self._records(text, dialect.delimiter, line, batch), batch)

        line = dialect.data_line
        with open_text(source, dialect) as stream:
            stream.read(dialect.data_start)
            try:
                for text in record_chunks(stream, dialect.delimiter):
                    ending = b"" if text.endswith((b"\n", b"\r")) else self._ending
                    yield functools.partial(piece, text + ending if ending else text, line)
                    line += count_lines(text)
            except LineTooLong:
                cause = LineTooLong.CAUSE + " Is a quote left open?"
                raise DataError(cause, source.name, line) from None

    def _dialect(self, source: Input) -> Dialect:
        layout = self._options.columns or (self._first.names if self._first else ())
        expected, layouts = [*self._times, *layout], [layout] if layout else []
        dialect = detect_dialect(
            source, self._options, expected, self._reading.input_format, layouts
        )
        if self._times and dialect.width and not dialect.names:
            raise DataError(
                f"it has no header with the column {quoted(self._times[0])}. Name its "
                f"{dialect.width} columns with --columns, or check --delimiter.",
                source.name,
            )
        if self._first is None and dialect.width:
            self._first = dialect
            self.extension = ".tsv" if dialect.delimiter == "\t" else ".csv"
            ending = re.search(rb"\r\n|\r|\n", source.head())
            self._ending = ending[0] if ending and not dialect.encoding else b"\n"
        return dialect

    def _columns_to_rewrite(self, dialect: Dialect, file: str) -> list[int]:
        """None, if the file is laid out like the first: its records can then be copied."""
        first = self._first
        assert first is not None
        if first.names:
            places = _places_of(dialect.names, first.names, file)
        elif dialect.width == first.width:
            places = list(range(first.width))
        else:
            cause = f"it has {dialect.width} columns, but the first file has {first.width}."
            raise DataError(cause, file)
        alike = (dialect.delimiter, dialect.padded) == (first.delimiter, first.padded)
        return [] if alike and places == list(range(dialect.width)) else places

    def _records(self, text: Text, delimiter: str, first_line: int, batch: Batch) -> Any:
        """The records that became the rows of `batch`."""
        view = np.frombuffer(text, np.uint8)
        breaks = np.flatnonzero(view == ord("\n" if b"\n" in text else "\r"))
        if len(breaks) == batch.rows and breaks[-1] + 1 == len(text) and b'"' not in text:
            return _text_records(text, np.concatenate(([0], breaks + 1)))
        offsets = np.concatenate(([0], find_records(text, delimiter).ends))
        kept = np.flatnonzero(~np.isin(view[offsets[:-1]], tuple(b"\r\n")))
        if len(kept) != batch.rows:
            lines = first_line + np.searchsorted(breaks, offsets[kept])
            kept = kept[np.searchsorted(lines, list(map(batch.number_of, range(batch.rows))))]
        return take(_text_records(text, offsets), kept)

    def _joined(self, columns: Sequence[Any]) -> Any:
        assert self._first is not None
        special = f'[{re.escape(self._first.delimiter)}"\r\n]'
        gap = self._first.delimiter + " " * self._first.padded
        delimiter, quote, ending, nothing = text_array([gap, '"', self._ending.decode(), ""])
        cells = []
        for column in columns:
            doubled = compute.replace_substring(column, '"', '""')
            in_quotes = compute.binary_join_element_wise(quote, doubled, quote, nothing)
            needs_quotes = compute.match_substring_regex(column, special)
            cells.append(compute.if_else(needs_quotes, in_quotes, column))
        lines = compute.binary_join_element_wise(*cells, delimiter)
        lines = compute.binary_join_element_wise(lines, ending, nothing)
        return pa.RecordBatch.from_arrays([lines.cast(pa.large_binary())], ["text"])

    def write(self, file: BinaryIO, records: Iterable[Any]) -> None:
        assert self._first is not None
        header = self._first.header
        file.write(header + self._ending * (header[-1:] not in b"\r\n"))
        _write_text(file, records)


def _fullest_column(dialect: Dialect) -> int:
    return max(range(dialect.width), key=lambda at: sum(bool(row[at]) for row in dialect.sample))


class _Parquet:
    name = "Parquet"
    extension = ".parquet"

    def __init__(self, data_options: DataOptions, time: str | None) -> None:
        self._temp_dir = data_options.resources.temp_dir
        self._wanted = Wanted([time] if time else [])
        self._schema: Any = None

    def jobs(self, source: Input) -> Iterator[Job]:
        seekable = source.size is not None and not source.compression
        place = source.path if source.path and seekable else copied(source, self._temp_dir)
        table = ParquetTable(place, source.name)
        times = find_columns(table.names, self._wanted, source.name)
        done, places = 0, None
        for records in table.pieces(table.names):
            self._schema = self._schema or records.schema
            places = places or _places_of(table.names, self._schema.names, source.name)
            columns = {name: records.column(at) for name, at in times.items()}
            yield functools.partial(self._piece, source.name, records.select(places), columns, done)
            done += len(records)
            source.bytes_read = (source.size or 0) * done // max(done, table.rows)

    def _piece(self, file: str, records: Any, times: Mapping[str, Any], done: int) -> Piece:
        # A dictionary would be stored again with every page of the sort.
        plain = pa.schema(field.with_type(_plain_type(field.type)) for field in self._schema)
        try:
            records = records.rename_columns(plain.names).cast(plain)
        except (pa.ArrowException, ValueError) as error:
            raise DataError(f"its types are not those of the first file: {error}", file) from None
        return Piece(records, typed_batch(file, times, len(records), done, self._wanted))

    def write(self, file: BinaryIO, records: Iterable[Any]) -> None:
        import pyarrow.parquet

        with pyarrow.parquet.ParquetWriter(file, self._schema) as writer:
            for group in _regrouped(records, _ROW_GROUP_CELLS // max(16, len(self._schema))):
                writer.write_batch(group.cast(self._schema))


def _plain_type(kind: Any) -> Any:
    if pa.types.is_dictionary(kind):
        return kind.value_type
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(kind, kind)


def _regrouped(batches: Iterable[Any], rows: int) -> Iterator[Any]:
    """Batches of a fixed length, so that the file does not depend on the memory budget."""
    held: list[Any] = []
    for batch in batches:
        while len(batch) >= (room := rows - sum(map(len, held))):
            yield pa.concat_batches([*held, batch.slice(0, room)])
            held, batch = [], batch.slice(room)
        held.append(batch)
    if any(map(len, held)):
        yield pa.concat_batches(held)
