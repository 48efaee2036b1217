"""The cells of plain delimited text, found by one vector scan and left where they lie.

Plain text is UTF-8 with no quote, in which all lines have the same width and the same ending.
Any other chunk is declined, and pyarrow reads it. Nothing here reports a fault.
"""

import codecs
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ctrlr.io import arrow as pa
from ctrlr.io.tables.cells import TextCells, cell_span, read_only
from ctrlr.io.tables.records import RecordText, count_lines, is_utf8
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import (
    bytes_at_most,
    bytes_equal,
    count_ones,
    load_u64,
    store_u64,
    trailing_zeros,
)
from ctrlr.runtime.jit import i64, kernel, u64

_QUOTE, _NEWLINE, _RETURN, _FILLER = b'"\n\rx'
_MARGIN = 64  # kernels may read this far before the first cell and past the last
_BURST = 12  # stops written at a time, whether or not there are that many: a branch costs more


class CellGrid(Mapping[str, Any]):
    """A batch's columns. One is copied into a pyarrow array only if it is asked for as one."""

    def __init__(self, cells: TextCells, places: Mapping[str, int]) -> None:
        self.rows, self._cells, self._places = cells.rows, cells, places
        self._copied: dict[str, Any] = {}

    def cells(self, names: Sequence[str]) -> TextCells:
        places = [self._places[name] for name in names]
        return self._cells._replace(firsts=np.array(places, np.int64))

    def line_starts(self) -> Array:
        """In the text that was scanned, and after them its end."""
        return self._cells.ends[:: self._cells.step] - (_MARGIN - 1)

    def __getitem__(self, name: str) -> Any:
        if name not in self._copied:
            cells, ends = self.cells([name]), np.zeros(self.rows + 1, np.int32)
            np.cumsum(cells.lengths(0), out=ends[1:])
            text = np.empty(ends[-1] + 8, np.uint8)
            _copy_column(cells, ends, text)
            buffers = pa.py_buffer(ends), pa.py_buffer(text)
            self._copied[name] = pa.StringArray.from_buffers(self.rows, *buffers)
        return self._copied[name]

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def scan_grid(
    text: RecordText, delimiter: str, width: int, places: Mapping[str, int]
) -> CellGrid | None:
    # With one column, a blank line would look like a row.
    if width < 2 or b"\n" not in text or text.startswith(codecs.BOM_UTF8):
        return None
    returns = text.endswith(b"\r", 0, text.find(b"\n"))
    if not text.endswith(b"\n"):
        text = text + b"\r" * returns + b"\n"
    rows, step = count_lines(text), width + returns
    if rows * step > len(text):
        return None
    padded = np.empty(len(text) + 2 * _MARGIN, np.uint8)
    padded[:_MARGIN] = padded[-_MARGIN:] = _FILLER
    padded[_MARGIN:-_MARGIN] = np.frombuffer(text, np.uint8)
    stops = np.empty(1 + rows * step + 64 + _BURST, np.int32)
    plain, is_ascii = _find_stops(padded, ord(delimiter), returns, rows, step, stops)
    if not plain or not (is_ascii or is_utf8(text)):
        return None
    ends, firsts = read_only(stops[: 1 + rows * step], np.int32), np.empty(0, np.int64)
    return CellGrid(TextCells(read_only(padded, np.uint8), ends, firsts, rows, step, 1), places)


@kernel
def _find_stops(
    text: Array, delimiter: int, returns: bool, rows: int, step: int, stops: Array
) -> tuple[bool, bool]:
    """Where each delimiter and line ending is, after one stop before the first cell.

    Returns whether each row has `step` of them and no quote, and whether the text is ASCII.
    """
    stops[0] = _MARGIN - 1
    count, expected, returns_seen, ascii_bytes = 1, 1 + rows * step, 0, ~u64(0)
    for start in range(_MARGIN, len(text) - _MARGIN, 64):
        if count > expected or bytes_equal(text, start, _QUOTE):
            return False, False
        ascii_bytes &= bytes_at_most(text, start, 127)
        found = bytes_equal(text, start, _RETURN)
        returns_seen += count_ones(found)
        found |= bytes_equal(text, start, _NEWLINE) | bytes_equal(text, start, delimiter)
        written, count = count, count + count_ones(found)
        while written < count:
            for place in range(_BURST):
                stops[u64(written + place)] = start + trailing_zeros(found)
                found &= found - u64(1)
            written += _BURST
    if count != expected or returns_seen != rows * returns:
        return False, False
    for row in range(rows):
        end = stops[u64((row + 1) * step)]
        if text[u64(end)] != _NEWLINE or (returns and text[u64(end - 1)] != _RETURN):
            return False, False
    return True, ascii_bytes == ~u64(0)


@kernel
def _copy_column(cells: TextCells, ends: Array, text: Array) -> None:
    """Copies whole words, so up to 8 bytes too many."""
    for row in range(cells.rows):
        start, end = cell_span(cells, i64(0), row)
        target = i64(ends[u64(row)])
        store_u64(text, target, load_u64(cells.text, start))
        for done in range(8, end - start, 8):
            store_u64(text, target + done, load_u64(cells.text, start + done))
