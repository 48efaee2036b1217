"""Rows as the text that they came as, in a record batch with one column."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ctrlr.io import arrow as pa
from ctrlr.io.chunks import MARGIN, Chunk
from ctrlr.io.tables.batch import Batch, compute, take, text_array
from ctrlr.io.tables.cell_grid import CellGrid
from ctrlr.io.tables.dialect import Dialect
from ctrlr.io.tables.records import RecordText, find_records
from ctrlr.runtime.arrays import Array


def line_batch(file: str, chunk: Chunk, first_line: int) -> Batch:
    """A row for each line that is neither blank nor a comment, with no columns yet."""
    offsets = MARGIN + np.flatnonzero(chunk.text[MARGIN - 1 : chunk.end] == ord("\n"))
    records, kept = _records(chunk.text, offsets), np.arange(len(offsets) - 1)
    if (chunk.text[offsets[:-1]] <= ord("#")).any():
        no_row = compute().match_substring_regex(records.column(0), r"^\s*(#|$)")
        kept = kept[np.from_dlpack(no_row.cast(pa.uint8())) == 0]
        records = take(records, kept)
    return Batch(file, len(kept), {}, lambda row: first_line + int(kept[row]), records=records)


def original_records(text: RecordText, delimiter: str, first_line: int, batch: Batch) -> Any:
    """The records of delimited text that became the rows of `batch`."""
    if isinstance(batch.columns, CellGrid):
        return _records(text, batch.columns.line_starts())
    view = np.frombuffer(text, np.uint8)
    breaks = np.flatnonzero(view == ord("\n" if b"\n" in text else "\r"))
    if len(breaks) == batch.rows and breaks[-1] + 1 == len(text) and b'"' not in text:
        return _records(text, np.concatenate(([0], breaks + 1)))
    offsets = np.concatenate(([0], find_records(text, delimiter).ends))
    kept = np.flatnonzero(~np.isin(view[offsets[:-1]], tuple(b"\r\n")))
    if len(kept) != batch.rows:
        lines = first_line + np.searchsorted(breaks, offsets[kept])
        kept = kept[np.searchsorted(lines, list(map(batch.number_of, range(batch.rows))))]
    return take(_records(text, offsets), kept)


def joined_records(columns: Sequence[Any], dialect: Dialect) -> Any:
    """Cells written anew as delimited text."""
    join = compute().binary_join_element_wise
    special = f'[{re.escape(dialect.delimiter)}"\r\n]'
    gap = dialect.delimiter + " " * dialect.padded
    delimiter, quote, ending, nothing = text_array([gap, '"', dialect.ending.decode(), ""])
    cells = []
    for column in columns:
        in_quotes = join(quote, compute().replace_substring(column, '"', '""'), quote, nothing)
        needs_quotes = compute().match_substring_regex(column, special)
        cells.append(compute().if_else(needs_quotes, in_quotes, column))
    lines = join(join(*cells, delimiter), ending, nothing)
    return pa.RecordBatch.from_arrays([lines.cast(pa.large_binary())], ["text"])


def with_ending(records: Any, old: str, new: bytes) -> Any:
    """Each record without any of the characters `old` at its end, and with `new` there."""
    lines = compute().ascii_rtrim(records.column(0).view(pa.large_string()), old)
    ending, nothing = text_array([new.decode(), ""]).cast(pa.large_string())
    lines = compute().binary_join_element_wise(lines, ending, nothing)
    return pa.RecordBatch.from_arrays([lines.view(pa.large_binary())], ["text"])


def _records(text: Any, offsets: Array) -> Any:
    buffers = [None, pa.py_buffer(offsets.astype(np.int64)), pa.py_buffer(text)]
    lines = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    return pa.RecordBatch.from_arrays([lines], ["text"])
