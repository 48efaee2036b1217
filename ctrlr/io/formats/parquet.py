"""Parquet files."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, Self

import pyarrow as pa

from ctrlr.config.encode import DataOptions
from ctrlr.errors import DataError
from ctrlr.io.formats.base import BatchJob, Format, Match, Places
from ctrlr.io.inputs import Input
from ctrlr.io.replay import copied
from ctrlr.io.tables.batch import Batch
from ctrlr.io.tables.columnar import batch_rows, typed_batch
from ctrlr.io.tables.columns import Wanted, places_of

_ROW_GROUP_CELLS = 1 << 21


class Parquet(Format):
    title = "Parquet"
    extension = ".parquet"
    seeks = True

    def __init__(self, source: Input, options: DataOptions, wanted: Wanted) -> None:
        import pyarrow.parquet  # slow, and detection imports this module for every table

        super().__init__(source, options, wanted)
        seekable = source.path and source.size is not None and not source.compression
        place = source.path if seekable else copied(source, options.resources.temp_dir)
        with self._reading():
            self._file = pyarrow.parquet.ParquetFile(place, buffer_size=1 << 16, pre_buffer=False)
            self._schema, self._rows = self._file.schema_arrow, self._file.metadata.num_rows
            self.names, self.empty = self._schema.names, not self._rows

    @staticmethod
    def match(head: bytes) -> Match:
        return Match.CERTAIN if head.startswith(b"PAR1\x15") else Match.NO

    def jobs(self, places: Places) -> Iterator[BatchJob]:
        stored = {name: self.names[place] for name, place in places.items()}
        for done, piece in self._pieces(list(dict.fromkeys(stored.values()))):
            yield functools.partial(typed_batch, self.source.name, piece, stored, done, self.wanted)

    def record_jobs(self, places: Places, first: Self) -> Iterator[BatchJob]:
        file = self.source.name
        order = places_of(self.names, first.names, file)
        # A dictionary would be stored again with every page of a sort.
        plain = pa.schema(field.with_type(_plain_type(field.type)) for field in first._schema)

        def convert(piece: Any, done: int) -> Batch:
            try:
                records = piece.select(order).rename_columns(plain.names).cast(plain)
            except (pa.ArrowException, ValueError) as error:
                cause = f"its types are not those of the first file: {error}"
                raise DataError(cause, file) from None
            batch = typed_batch(file, piece, places, done, self.wanted)
            batch.records = records
            return batch

        for done, piece in self._pieces(self.names):
            yield functools.partial(convert, piece, done)

    def write(self, file: BinaryIO, records: Iterable[Any]) -> None:
        import pyarrow.parquet

        with pyarrow.parquet.ParquetWriter(file, self._schema) as writer:
            for group in _regrouped(records, _ROW_GROUP_CELLS // max(16, len(self._schema))):
                writer.write_batch(group.cast(self._schema))

    def _pieces(self, names: Sequence[str]) -> Iterator[tuple[int, Any]]:
        """Record batches, each with the number of rows before it."""
        done, rows = 0, batch_rows(len(names))
        with self._reading(), self._file:
            for piece in self._file.iter_batches(rows, columns=names, use_threads=False):
                yield done, piece
                done += len(piece)
                self.source.bytes_read = (self.source.size or 0) * done // max(done, self._rows, 1)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeError) as error:
            cause = f"this is not a whole Parquet file: {error}"
            raise DataError(cause, self.source.name) from None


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


FORMAT = Parquet
