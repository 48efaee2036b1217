"""CSV, TSV and Parquet files as a stream of batches, with columns matched by name."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ctrlr import limits
from ctrlr.config.encode import DataOptions, column_key
from ctrlr.config.options import suggestion
from ctrlr.data.block import BadRows
from ctrlr.errors import DataError, NoRowsError, quoted
from ctrlr.io.chunks import LineTooLong
from ctrlr.io.inputs import Input, fraction_read, name_of
from ctrlr.io.replay import copied
from ctrlr.io.tables.batch import Batch
from ctrlr.io.tables.delimited import ChunkParser
from ctrlr.io.tables.dialect import Dialect, detect_dialect, is_parquet, open_text
from ctrlr.io.tables.headers import HeaderFinder
from ctrlr.io.tables.numbers import decimal_mark
from ctrlr.io.tables.records import CHUNK_BYTES, Text, count_lines, record_chunks
from ctrlr.runtime.threads import ordered_map

log = logging.getLogger(__name__)

# Each holds about 30 MB, and more would only wait for the one that reads.
_MOST_THREADS = 12

Result = TypeVar("Result")
_Job = Callable[[], Batch]


@dataclass(frozen=True)
class Wanted:
    """The columns to read."""

    columns: Sequence[str]
    optional: Sequence[str] = ()  # a file may lack these; without a header, all or none of them
    numbers: Sequence[str] = ()  # those that show the file's decimal mark
    # The table that is expected: it names the columns of a file without a header, and a
    # column outside it gets a warning.
    layout: Sequence[str] = ()
    advice: Mapping[str, str] = field(default_factory=dict)  # for a file that lacks that column
    tag_separator: str = ","  # joins the items of a Parquet list


class TableReader:
    def __init__(
        self,
        inputs: Sequence[Input],
        data_options: DataOptions,
        wanted: Wanted | Sequence[str],
        threads: int = 1,
        chunk_bytes: int = CHUNK_BYTES,
    ) -> None:
        reading = data_options.read
        self.name = name_of(inputs)
        self.inputs = inputs
        self.bad_rows = BadRows(reading.skip_bad_rows)
        self._wanted = wanted if isinstance(wanted, Wanted) else Wanted(wanted)
        self._options = data_options.read
        self._format = reading.input_format
        self._temp_dir = data_options.resources.temp_dir
        self._threads, self._chunk_bytes = min(threads, _MOST_THREADS), chunk_bytes
        self._ignored: set[str] = set()

    def fraction_read(self) -> float | None:
        return fraction_read(self.inputs)

    def names(self) -> Sequence[str]:
        return self.first_columns()[1]

    def first_columns(self) -> tuple[str, Sequence[str]]:
        """The first file that has columns, and their names. A Parquet pipe must be a `Replay`."""
        for source in self.inputs:
            parquet = is_parquet(source, self._format)
            if names := (self._parquet(source) if parquet else self._dialect(source)).names:
                return source.name, names
        raise DataError("it is empty: it has no rows.", self.name)

    def batches(self) -> Iterator[Batch]:
        """Raises DataError for a bad record, and when there are no rows at all."""
        return self.map(lambda batch: batch)

    def map(
        self, function: Callable[[Batch], Result], settle: Callable[[Batch], bool] | None = None
    ) -> Iterator[Result]:
        """Apply `function` to each batch on the thread that parsed it. It may reject rows.

        Before that, `settle` sees the first batches in order, until it returns True.
        """

        def jobs() -> Iterator[_Job]:
            rest = self._jobs()
            if settle is not None:
                for job in rest:
                    parsed = functools.cache(job)
                    settled = settle(parsed())
                    yield parsed
                    if settled:
                        break
            yield from rest

        def work(job: _Job) -> tuple[Batch, Result]:
            batch = job()
            batch.most_faults = self.bad_rows.allowed + 1
            return batch, function(batch)

        rows = 0
        for batch, result in ordered_map(work, jobs(), self._threads):
            for fault in sorted(batch.faults, key=lambda fault: fault.number):
                self.bad_rows.add(fault.error)
            rows += batch.rows + len(batch.skipped)
            yield result
        self.bad_rows.report()
        if rows <= self.bad_rows.count:
            cause = "every row is bad." if rows else "it is empty: it has no rows."
            raise NoRowsError(cause, self.name)

    def _jobs(self) -> Iterator[_Job]:
        for source in self.inputs:
            parquet = is_parquet(source, self._format)
            yield from self._parquet_jobs(source) if parquet else self._text_jobs(source)

    def _dialect(self, source: Input) -> Dialect:
        wanted = self._wanted
        layout = self._options.columns or wanted.layout
        optional = set(map(column_key, wanted.optional))
        short = [name for name in layout if column_key(name) not in optional]
        expected = (*wanted.columns, *wanted.optional, *wanted.layout)
        layouts = [layout, short] if layout else []
        dialect = detect_dialect(source, self._options, expected, self._format, layouts)
        if dialect.width and not dialect.names:
            raise DataError(
                f"it has no header with the column {quoted(expected[0] if expected else '')}. Name "
                f"its {dialect.width} columns with --columns, or check --delimiter.",
                source.name,
            )
        return dialect

    def _text_jobs(self, source: Input) -> Iterator[_Job]:
        dialect = self._dialect(source)
        if not dialect.width:
            return
        places = self._places(dialect.names, source.name)
        numbers = [places[name] for name in self._wanted.numbers if name in places]
        decimal = self._options.decimal or decimal_mark(
            (cells[place] for cells in dialect.sample for place in numbers), dialect.delimiter
        )
        # With no label to tell, a row of empty cells may be a real one that must be scored.
        skip_empty_rows = all(name in places for name in self._wanted.optional)
        headers = HeaderFinder(dialect.names, places)
        parser = ChunkParser(source.name, dialect, headers.columns, skip_empty_rows)

        def parse(text: Text, line: int) -> Batch:
            batch = parser.parse(text, line, self.bad_rows.allowed + 1)
            batch.decimal = decimal
            return headers.without_headers(batch)

        line = dialect.data_line
        with open_text(source, dialect) as stream:
            stream.read(dialect.data_start)
            try:
                for text in record_chunks(stream, dialect.delimiter, self._chunk_bytes):
                    yield functools.partial(parse, text, line)
                    line += count_lines(text)
            except LineTooLong:
                cause = LineTooLong.CAUSE + " Is a quote left open?"
                raise DataError(cause, source.name, line) from None

    def _parquet(self, source: Input) -> Any:
        from ctrlr.io.tables.columnar import ParquetTable

        source.head()
        if source.path is None or source.size is None or source.compression:
            return ParquetTable(copied(source, self._temp_dir), source.name)
        return ParquetTable(source.path, source.name)

    def _parquet_jobs(self, source: Input) -> Iterator[_Job]:
        table = self._parquet(source)
        places = self._places(table.names, source.name)
        stored = {name: table.names[place] for name, place in places.items()}
        done = 0
        for piece in table.pieces(list(dict.fromkeys(stored.values()))):
            columns = {name: piece[stored_name] for name, stored_name in stored.items()}
            yield functools.partial(
                typed_batch, source.name, columns, piece.num_rows, done, self._wanted
            )
            done += piece.num_rows
            source.bytes_read = (source.size or 0) * done // max(done, table.rows, 1)

    def _places(self, names: Sequence[str], file: str) -> dict[str, int]:
        places = find_columns(names, self._wanted, file)
        known = {column_key(name) for name in (*self._wanted.layout, *places, "")}
        new = [name for name in names if column_key(name) not in known | self._ignored]
        if new and self._wanted.layout:
            shown = ", ".join(map(quoted, new[:5])) + ", …" * (len(new) > 5)
            log.warning("%s: ignoring columns that the encoder does not know: %s.", file, shown)
            self._ignored.update(map(column_key, new))
        return places


class MemoryReader(TableReader):
    """A pyarrow Table, read as a Parquet file of it would be."""

    def __init__(
        self, table: Any, data_options: DataOptions, wanted: Wanted, threads: int = 1
    ) -> None:
        super().__init__([Input(None)], data_options, wanted, threads)
        self.name, self._table = "the table", table

    def first_columns(self) -> tuple[str, Sequence[str]]:
        return self.name, self._table.column_names

    def _jobs(self) -> Iterator[_Job]:
        from ctrlr.io.tables.columnar import batch_rows

        places = self._places(self.names(), self.name)
        done = 0
        for piece in self._table.to_batches(batch_rows(len(places))):
            columns = {name: piece.column(place) for name, place in places.items()}
            yield functools.partial(typed_batch, self.name, columns, len(piece), done, self._wanted)
            done += len(piece)


def find_columns(names: Sequence[str], wanted: Wanted, file: str) -> dict[str, int]:
    """The place among `names` of each wanted column that is there."""
    if len(names) > limits.COLUMNS:
        raise DataError(f"it has more than the limit of {limits.COLUMNS:,} columns.", file)
    found: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        found.setdefault(column_key(name), []).append(place)
    places = {}
    for name in (*wanted.columns, *wanted.optional):
        matches = found.get(column_key(name), [])
        if len(matches) > 1:
            raise DataError(f"it has two columns named {quoted(name)}. Rename one.", file)
        if matches:
            places[name] = matches[0]
        elif name in wanted.columns:
            shown = ", ".join(map(quoted, names[:8])) + ", …" * (len(names) > 8)
            hint = suggestion(name, names) + " Check --delimiter." * (len(names) == 1)
            hint += wanted.advice.get(name, "")
            raise DataError(f"it has no column {quoted(name)}, only {shown}.{hint}", file)
    return places


def typed_batch(
    file: str, columns: Mapping[str, Any], rows: int, rows_before: int, wanted: Wanted
) -> Batch:
    """A batch from pyarrow arrays of any type."""
    from ctrlr.io.tables.columnar import as_text

    texts = {
        name: as_text(array, name, file, wanted.tag_separator) for name, array in columns.items()
    }
    return Batch(file, rows, texts, lambda row: rows_before + row + 1, has_lines=False)
