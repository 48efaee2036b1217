"""Taking rows from many record batches at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.core import cgutils

from ctrlr.io import arrow as pa
from ctrlr.io.tables.batch import take
from ctrlr.io.tables.cells import read_only
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import element_pointer, intrinsic, prefetch, types
from ctrlr.runtime.jit import kernel

_AHEAD = 8  # rows
_CACHE_LINE = 64


class JoinedRecords:
    """Record batches, end to end.

    Rows of text go straight from their batch to their new place. pyarrow would first copy them
    into one batch, and then wait for memory at every row.
    """

    def __init__(self, pieces: Sequence[Any]) -> None:
        self._schema = pieces[0].schema
        self._lines: list[tuple[Array, Array]] = []
        if self._schema.types != [pa.large_binary()] or any(each[0].null_count for each in pieces):
            self._whole = pa.concat_batches(pieces)
            return
        for piece in pieces:
            _, ends, text = piece[0].buffers()
            own = read_only(ends, np.int64)[piece[0].offset :][: len(piece) + 1]
            self._lines.append((own, read_only(text, np.uint8)))
        self._lengths = np.concatenate([np.diff(ends) for ends, _ in self._lines])

    def take(self, rows: Array) -> Any:
        """No row may be named twice."""
        if not self._lines:
            return take(self._whole, rows)
        ends, targets = np.zeros(len(rows) + 1, np.int64), np.full(len(self._lengths), -1, np.int64)
        np.cumsum(self._lengths[rows], out=ends[1:])
        targets[rows] = ends[:-1]
        out, done = np.empty(ends[-1], np.uint8), 0
        for own, text in self._lines:
            _scatter(text, own, targets[done : done + len(own) - 1], out)
            done += len(own) - 1
        buffers = [None, pa.py_buffer(ends), pa.py_buffer(out)]
        lines = pa.Array.from_buffers(pa.large_binary(), len(rows), buffers)
        return pa.RecordBatch.from_arrays([lines], schema=self._schema)


@intrinsic
def _copy_bytes(_: Any, out: Any, target: Any, text: Any, start: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        to = element_pointer(context, builder, out, values[0], values[1], values[4])
        source = element_pointer(context, builder, text, values[2], values[3], values[4])
        cgutils.raw_memcpy(builder, to, source, values[4], 1)

    return types.none(out, types.int64, text, types.int64, types.int64), emit


@kernel
def _scatter(text: Array, ends: Array, targets: Array, out: Array) -> None:
    """Copy each row to its target, unless that is −1."""
    for row in range(len(targets)):
        later = min(row + _AHEAD, len(targets) - 1)
        if targets[later] >= 0:
            for done in range(0, ends[later + 1] - ends[later] + _CACHE_LINE - 1, _CACHE_LINE):
                prefetch(out, targets[later] + done)
        if targets[row] >= 0:
            _copy_bytes(out, targets[row], text, ends[row], ends[row + 1] - ends[row])
