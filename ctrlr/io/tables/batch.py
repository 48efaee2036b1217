"""A run of a table's rows as columns of text, and that text as kernels see it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ctrlr.errors import DataError
from ctrlr.runtime.arrays import Array


class Cells(NamedTuple):
    """Columns end to end. Cell n, which is column · rows + row, is text[ends[n] : ends[n + 1]]."""

    text: Array
    ends: Array
    rows: int


class Fault(NamedTuple):
    number: int  # of its line or row, to put faults in order
    error: DataError


@dataclass
class Batch:
    """Where batches end depends on bytes, so no result may depend on it."""

    file: str
    rows: int
    columns: Mapping[str, Any]  # pyarrow arrays of UTF-8 text, in which an empty cell is ""
    number_of: Callable[[int], int]  # a row's line or, where there are no lines, its row number
    has_lines: bool = True
    decimal: str | None = None  # the file's decimal mark, if known
    faults: list[Fault] = field(default_factory=list)
    # For each record that is no row at all, how many of this batch's rows came before it.
    skipped: Array = field(default_factory=lambda: np.empty(0, np.int64))
    most_faults: int = 1  # one more than may be skipped: later ones need no message

    def error(self, row: int, cause: str) -> DataError:
        if self.has_lines:
            return DataError(cause, self.file, self.number_of(row))
        return DataError(cause, f"{self.file}, row {self.number_of(row)}")

    def reject(self, rows: Array, explain: Callable[[int], str]) -> None:
        """Count these rows against --skip-bad-rows. Leaving them out is up to the caller."""
        for row in rows[: self.most_faults].tolist():
            self.faults.append(Fault(self.number_of(row), self.error(row, explain(row))))

    def cell(self, name: str, row: int) -> str:
        return str(self.columns[name][row].as_py())

    def cells(self, names: Iterable[str]) -> Cells:
        return joined([self.columns[name] for name in names], self.rows)


def joined(columns: Sequence[Any], rows: int) -> Cells:
    """One buffer for all columns, so that one call of a kernel can work on the whole batch."""
    whole = pa.concat_arrays([*columns, _PADDING])
    _, ends, text = whole.buffers()
    return Cells(_read_only(text, np.uint8), _read_only(ends, np.int32)[: len(whole)], rows)


def cell_lengths(column: Any) -> Array:
    ends = _read_only(column.buffers()[1], np.int32)
    return np.diff(ends[column.offset : column.offset + len(column) + 1])


def first_bytes(column: Any, rows: Array) -> Array:
    """An empty cell gives the next one's, or a space."""
    _, starts, text = column.buffers()
    letters = np.frombuffer(text or b" ", np.uint8)
    places = np.frombuffer(starts, np.int32, len(column), 4 * column.offset)[rows]
    return np.asarray(letters.take(places, mode="clip"))


# pyarrow's own conversions import pandas where it is installed, which takes 0.3 s.
def text_array(words: Sequence[str]) -> Any:
    encoded = [word.encode() for word in words]
    ends = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(
        len(words), pa.py_buffer(ends), pa.py_buffer(b"".join(encoded))
    )


# Kernels read text a word at a time, and so up to this far past the last cell.
_PADDING = text_array([" " * 16])


def take(column: Any, rows: Array) -> Any:
    buffer = pa.py_buffer(np.ascontiguousarray(rows, np.int64))
    return column.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, buffer]))


def places_among(column: Any, words: Sequence[str]) -> Array:
    """Which of the lowercase words each cell is, whatever its case and padding; else -1."""
    import pyarrow.compute as compute

    plain = compute.utf8_lower(compute.utf8_trim_whitespace(column))
    found = compute.index_in(plain, value_set=text_array(words))
    valid, places = found.buffers()
    result = np.frombuffer(places, np.int32, len(found)).copy()
    if found.null_count:
        result[
            np.unpackbits(np.frombuffer(valid, np.uint8), count=len(found), bitorder="little") == 0
        ] = -1
    return result


def _read_only(buffer: Any, dtype: type) -> Array:
    count = buffer.size // np.dtype(dtype).itemsize
    return np.frombuffer(memoryview(buffer).toreadonly(), dtype, count)
