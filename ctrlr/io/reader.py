"""Tables in any format as a stream of batches, with columns matched by name."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from ctrlr.config.encode import DataOptions, column_key
from ctrlr.data.block import BadRows, notes
from ctrlr.io.formats.base import BatchJob, Format, Places, table_format
from ctrlr.io.inputs import Input, fraction_read, name_of, reading_ahead
from ctrlr.io.tables.batch import Batch, repeated_text
from ctrlr.io.tables.columnar import batch_rows, flat_columns, typed_batch, with_absent_fields
from ctrlr.io.tables.columns import ColumnSpec, few, find_columns
from ctrlr.runtime.threads import ordered_map

# Each holds about 30 MB, and more would only wait for the one that reads.
_MOST_THREADS = 12

Tables = Sequence[Input] | Any  # the latter is one pyarrow Table
Mapped = TypeVar("Mapped")


class TableReader:
    """A table in memory is read as a Parquet file of it would be."""

    def __init__(
        self, tables: Tables, options: DataOptions, wanted: ColumnSpec, quiet: bool = False
    ) -> None:
        self._table = None if isinstance(tables, Sequence) else tables
        self._inputs: Sequence[Input] = tables if self._table is None else ()
        self.name = name_of(self._inputs) if self._inputs else "the table"
        self.bad_rows = BadRows(options.read.skip_bad_rows, quiet)
        self._options, self._wanted, self._log = options, wanted, notes(quiet)
        self._threads = min(options.threads, _MOST_THREADS)
        self._ignored: set[str] = set()
        self._noted: set[str] = set()

    def fraction_read(self) -> float | None:
        return fraction_read(self._inputs) if self._inputs else None

    def first_columns(self, late: bool = False) -> tuple[str, Sequence[str]]:
        """The first file that has columns, and their names. A Parquet pipe must be a `Replay`.

        With `late`, also those that only later rows name. Any pipe that has such must be one too.
        """
        if self._table is not None:
            return self.name, [name for name, _ in flat_columns(self._table.schema, self._wanted)]
        for file in self._files(self._inputs):
            partition, names = self._partition(file), file.names
            if late and not self._options.read.columns:
                in_path = set(map(column_key, partition))
                names = [x for x in file.all_names(self._inputs) if column_key(x) not in in_path]
            return file.source.name, [*names, *partition]
        raise self.bad_rows.no_rows(self.name)

    def map(
        self, function: Callable[[Batch], Mapped], settle: Callable[[Batch], bool] | None = None
    ) -> Iterator[Mapped]:
        """Apply `function` to each batch on the thread that parsed it. It may reject rows.

        Before that, `settle` sees the first batches in order, until it returns True.
        Raises DataError for a bad row, and when there are no rows at all.
        """

        def jobs() -> Iterator[BatchJob]:
            settled = False
            for parse in self._jobs():
                job: BatchJob = functools.partial(self._run, parse)
                if settle is not None and not settled:
                    job = functools.cache(job)
                    settled = settle(job())
                yield job

        def work(job: BatchJob) -> tuple[Batch, Mapped]:
            batch = job()
            return batch, function(batch)

        return self._counting_bad_rows(ordered_map(work, jobs(), self._threads))

    def _run(self, job: BatchJob) -> Batch:
        batch = job()
        batch.most_faults = self.bad_rows.allowed + 1
        for stage in self._wanted.stages:
            batch = stage(batch)
        return batch

    def _counting_bad_rows(self, results: Iterable[tuple[Batch, Mapped]]) -> Iterator[Mapped]:
        rows, any_row, absent = 0, False, None
        for batch, result in results:
            absent = batch.absent if absent is None else [x for x in absent if x in batch.absent]
            for note in batch.notes:
                if note not in self._noted:
                    self._noted.add(note)
                    self._log.warning("%s", note)
            for fault in sorted(batch.faults, key=lambda fault: fault.number):
                self.bad_rows.add(fault.error)
            rows += batch.rows + len(batch.skipped)
            any_row |= batch.rows > 0  # a report may be all totals
            yield result
        self.bad_rows.report()
        if absent:
            self._log.warning("%s: it has no key %s. Such cells are empty.", self.name, few(absent))
        if rows <= self.bad_rows.count or not any_row:
            raise self.bad_rows.no_rows(self.name)

    def _files(self, inputs: Iterable[Input]) -> Iterator[Format]:
        for source in inputs:
            form = table_format(source, self._options.read.input_format)
            if (file := form(source, self._options, self._wanted)).names:
                yield file

    def _partition(self, file: Format) -> dict[str, str]:
        """The cells that the file's path adds to each row. A column in the file outweighs it."""
        source = file.source
        keys = self._wanted.keys | set(map(column_key, source.partition_columns))
        keys -= set(map(column_key, file.names))
        return {key: cell for key, cell in source.partition.items() if column_key(key) in keys}

    def _file_jobs(
        self, file: Format, jobs: Callable[[Places], Iterator[BatchJob]]
    ) -> Iterator[BatchJob]:
        """The `jobs` for the wanted columns of the file, with those in its path."""
        partition, width = self._partition(file), len(file.names)
        places = self._places([*file.names, *partition], file.source.name)
        values = list(partition.values())
        cells = {name: values[place - width] for name, place in places.items() if place >= width}
        for job in jobs({name: place for name, place in places.items() if place < width}):
            yield functools.partial(_with_cells, job, cells) if cells else job

    def _jobs(self) -> Iterator[BatchJob]:
        for file in self._files(reading_ahead(self._inputs, self._threads)):
            yield from self._file_jobs(file, file.jobs)
        if self._table is not None:
            yield from self._table_jobs(self._table)

    def _table_jobs(self, table: Any) -> Iterator[BatchJob]:
        table = with_absent_fields(table, self._wanted)
        columns = flat_columns(table.schema, self._wanted)
        places = self._places([name for name, _ in columns], self.name)
        paths = {name: columns[place][1] for name, place in places.items()}
        convert = functools.partial(typed_batch, self.name, paths, self._wanted, self._options.read)
        done = 0
        for piece in table.to_batches(batch_rows(len(places))):
            yield functools.partial(convert, piece, done)
            done += len(piece)

    def _places(self, names: Sequence[str], file: str) -> Places:
        places = find_columns(names, self._wanted, file)
        known = {column_key(name) for name in (*self._wanted.layout, *places, "")}
        new = [name for name in names if column_key(name) not in known | self._ignored]
        if new and self._wanted.layout:
            message = "%s: ignoring columns that the encoder does not know: %s."
            self._log.warning(message, file, few(new))
            self._ignored.update(map(column_key, new))
        return places


def _with_cells(job: BatchJob, cells: Mapping[str, str]) -> Batch:
    batch = job()
    batch.add_columns({name: repeated_text(cell, batch.rows) for name, cell in cells.items()})
    return batch
