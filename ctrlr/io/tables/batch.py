"""A run of a table's rows as columns of text, and pyarrow arrays of such text."""

from abc import abstractmethod
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ctrlr.errors import DataError
from ctrlr.io import arrow as pa
from ctrlr.io.tables.cells import PADDING, Spans, TextCells, cell_span, put_bytes, read_only
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import i64, kernel, u64


class LazyColumns(Mapping[str, Any]):
    """Columns whose text is written only when it is asked for."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._written: dict[str, Any] = {}

    @abstractmethod
    def write(self, name: str) -> Any: ...

    def gather(self, rows: Array) -> Mapping[str, Any]:
        return {name: take(self[name], rows) for name in self}

    def __getitem__(self, name: str) -> Any:
        if name not in self._written:
            self._written[name] = self.write(name)
        return self._written[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class CellGrid(LazyColumns):
    """Cells that lie where they were read, which is how kernels take them."""

    def __init__(self, cells: TextCells, places: Mapping[str, int]) -> None:
        super().__init__(places)
        self.whole, self._places = cells, places

    def cells(self, names: Sequence[str]) -> TextCells:
        places = [self._places[name] for name in names]
        return self.whole._replace(firsts=np.array(places, np.int64))

    def write(self, name: str) -> Any:
        cells, ends = self.cells([name]), np.zeros(self.whole.rows + 1, np.int32)
        np.cumsum(cells.lengths(0), out=ends[1:])
        text = np.empty(ends[-1] + 8, np.uint8)
        _copy_column(cells, ends, text)
        return from_buffers(pa.string(), ends, text)


@kernel
def _copy_column(cells: TextCells, ends: Array, text: Array) -> None:
    for row in range(cells.rows):
        start, end = cell_span(cells, i64(0), row)
        put_bytes(cells.text, start, end, text, i64(ends[u64(row)]))


class BadRow(NamedTuple):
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
    faults: list[BadRow] = field(default_factory=list)
    # For each record that is no row at all, how many of this batch's rows came before it.
    skipped: Array = field(default_factory=lambda: np.empty(0, np.int64))
    most_faults: int = 1  # one more than may be skipped: later ones need no message
    # Those of the columns that came typed, for readers of numbers and times to take as they are.
    typed: Mapping[str, Any] = field(default_factory=dict)
    fractional: Collection[str] = ()  # the columns whose fractions came as numbers
    notes: list[str] = field(default_factory=list)  # warnings, each of which is shown once
    absent: Sequence[str] = ()  # columns that are empty here because no row has their key
    records: Any = None  # a pyarrow RecordBatch of the whole rows, if they are to be written again
    unmatched: Mapping[str, int] = field(default_factory=dict)  # rows that side tables lack, by key
    lists: Array | None = None  # from 1 on, where each row was an item of a list

    def error(self, row: int, cause: str) -> DataError:
        if self.has_lines:
            return DataError(cause, self.file, self.number_of(row))
        return DataError(cause, f"{self.file}, row {self.number_of(row)}")

    def reject(self, rows: Array, explain: Callable[[int], str]) -> None:
        """Count these rows against --skip-bad-rows. Leaving them out is up to the caller."""
        for row in rows[: self.most_faults].tolist():
            self.faults.append(BadRow(self.number_of(row), self.error(row, explain(row))))

    def without(self, rows: Array, explain: Callable[[int], str]) -> "Batch":
        """Reject these rows, and leave them out."""
        if not len(rows):
            return self
        self.reject(rows, explain)
        kept = np.delete(np.arange(self.rows), rows)
        return replace(
            self,
            rows=len(kept),
            columns={name: take(column, kept) for name, column in self.columns.items()},
            typed={name: take(column, kept) for name, column in self.typed.items()},
            number_of=lambda row: self.number_of(int(kept[row])),
            skipped=np.searchsorted(kept, np.sort(np.concatenate([self.skipped, rows]))),
            records=None if self.records is None else take(self.records, kept),
        )

    def cell(self, name: str, row: int) -> str:
        return str(self.columns[name][row].as_py())

    def cells(self, names: Sequence[str]) -> TextCells:
        if isinstance(columns := self._holding(names), CellGrid):
            return columns.cells(names)
        return joined([columns[name] for name in names])._replace(rows=self.rows)

    def spans(self, names: Sequence[str], rows: Array) -> Spans:
        """The cells of a few rows."""
        if isinstance(columns := self._holding(names), CellGrid):
            cells = columns.cells(names)
        else:
            if isinstance(columns, LazyColumns):
                few = columns.gather(rows)
            else:
                few = {name: take(columns[name], rows) for name in names}
            cells, rows = joined([few[name] for name in names]), np.arange(len(rows))
        places = cells.firsts[:, None] + rows * cells.step
        return Spans(cells.text, cells.ends[places] + cells.gap, cells.ends[places + 1])

    def add_columns(self, columns: Mapping[str, Any]) -> None:
        """Or replace them. The others are left unread until they are asked for."""
        self.columns = ChainMap(columns, self.columns)  # type: ignore[arg-type]

    def _holding(self, names: Sequence[str]) -> Mapping[str, Any]:
        columns = self.columns
        while isinstance(columns, ChainMap) and columns.maps[0].keys().isdisjoint(names):
            columns = columns.maps[1]
        return columns


def joined(columns: Sequence[Any]) -> TextCells:
    """One buffer for all columns, so that one call of a kernel can work on the whole batch."""
    whole = pa.concat_arrays([*columns, text_array([PADDING.decode()])])
    _, ends, text = whole.buffers()
    rows = len(columns[0]) if columns else 0
    firsts = rows * np.arange(len(columns), dtype=np.int64)
    return TextCells(read_only(text, np.uint8), read_only(ends, np.int32), firsts, rows, 1, 0)


# pyarrow's own conversions import pandas where it is installed, which takes 0.3 s.
def from_buffers(kind: Any, ends: Array, text: Any) -> Any:
    """Item n is text[ends[n] : ends[n + 1]]. Nothing is copied."""
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(text)]
    return pa.Array.from_buffers(kind, len(ends) - 1, buffers)


def text_array(words: Sequence[str]) -> Any:
    encoded = [word.encode() for word in words]
    ends = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return from_buffers(pa.string(), ends, b"".join(encoded))


def repeated_text(word: str, count: int) -> Any:
    return pa.repeat(text_array([word])[0], count)


def int_array(numbers: Array) -> Any:
    buffer = pa.py_buffer(np.ascontiguousarray(numbers, np.int64))
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, buffer])


def take(column: Any, rows: Array) -> Any:
    return column.take(int_array(rows))


def blanked(column: Any, rows: Array) -> Any:
    """A column of text, with the cells of the marked rows empty."""
    places = np.where(rows, len(column), np.arange(len(column)))
    return take(pa.concat_arrays([column, text_array([""])]), places)


def filled(column: Any, missing: Any) -> Array:
    """A pyarrow array's numbers, which are of the type of `missing`, with that for each null."""
    content, rows = column.buffers()[1] or b"", slice(column.offset, column.offset + len(column))
    values = np.frombuffer(content, missing.dtype, rows.stop)[rows]
    if not column.null_count:
        return values
    bits = np.unpackbits(np.frombuffer(column.buffers()[0], np.uint8), bitorder="little")
    return np.where(bits[rows].view(np.bool_), values, missing)


def as_floats(column: Any) -> Array:
    """A pyarrow array's numbers as float64, with NaN for each null."""
    return filled(column.cast(pa.float64(), safe=False), np.float64("nan"))


def places_among(column: Any, words: Sequence[str]) -> Array:
    """Which of the lowercase words each cell is, whatever its case and padding; else -1."""
    plain = pa.compute.utf8_lower(pa.compute.utf8_trim_whitespace(column))
    return filled(pa.compute.index_in(plain, value_set=text_array(words)), np.int32(-1))


def text_records(lines: Any) -> Any:
    """Lines, each with its ending, as the records of a format that is text."""
    return pa.RecordBatch.from_arrays([lines.cast(pa.large_binary())], ["text"])
