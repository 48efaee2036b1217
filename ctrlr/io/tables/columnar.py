"""Typed columns, of a Parquet file or a table in memory, as the text that a CSV would hold."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as compute

from ctrlr.errors import DataError, quoted
from ctrlr.io.tables.batch import text_array

_BATCH_CELLS = 1 << 18
_EMPTY = text_array([""])[0]


def batch_rows(columns: int) -> int:
    return max(1, _BATCH_CELLS // max(8, columns))


class ParquetTable:
    def __init__(self, file: IO[bytes] | str, name: str) -> None:
        import pyarrow.parquet

        self._name = name
        with self._reading():
            self._file = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
            self.names: list[str] = self._file.schema_arrow.names
            self.rows: int = self._file.metadata.num_rows

    def pieces(self, names: Sequence[str]) -> Iterator[Any]:
        with self._reading(), self._file:
            yield from self._file.iter_batches(
                batch_rows(len(names)), columns=names, use_threads=False
            )

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise DataError(f"this is not a whole Parquet file: {error}", self._name) from None


def as_text(column: Any, name: str, file: str, separator: str) -> Any:
    """Null and NaN are empty cells, and a list is its items with `separator` between them."""
    try:
        return _as_text(column, separator)
    except pa.ArrowException as error:
        cause = f"the column {quoted(name)} cannot be read as text ({error}). Use --drop."
        raise DataError(cause, file) from None


def _as_text(column: Any, separator: str) -> Any:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_nested(column.type):
        lists = column.cast(pa.list_(pa.string()))
        items = pa.ListArray.from_arrays(lists.offsets, _filled(lists.values))
        return _filled(compute.binary_join(items, text_array([separator])[0]))
    if pa.types.is_timestamp(column.type) or pa.types.is_time(column.type):
        # The unit that a writer chose must not show: 07:00:00, not 07:00:00.000000.
        text = column.cast(pa.string())
        return _filled(compute.replace_substring_regex(text, r"(\.\d*[1-9])0*|\.0+", r"\1"))
    text = column.cast(pa.string())
    if pa.types.is_floating(column.type):
        text = compute.if_else(compute.is_nan(column), _EMPTY, text)
    return _filled(text)


def _filled(text: Any) -> Any:
    return compute.coalesce(text, _EMPTY) if text.null_count else text
