"""A bounded sample of a log's rows, as text. Which rows it holds depends on their numbers alone."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import load_u64, store_u64
from ctrlr.runtime.jit import i64, kernel

_FEWEST_ROWS, _CELLS_IN_A_ROW = 512, 16  # a wider log has fewer rows in its sample
_BYTES = 1 << 28  # a cell that takes more than its share of these is cut
_PADDING = 16  # kernels read text a word at a time
# Multiples of the golden ratio spread evenly, and fall in with no period that a log may have.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Spans(NamedTuple):
    """Each cell is text[start:end]. Eight bytes past the last must exist."""

    text: Array
    starts: Array  # [columns, rows]
    ends: Array


class _Piece(NamedTuple):
    keys: Array
    text: Array
    ends: Array  # of the cells, column after column, from 0


class RowSample:
    """The rows whose keys are below a bound, which falls as rows come. So the samples of the parts
    of a log merge into one of it all."""

    def __init__(self, size: int = 4096) -> None:
        self.rows_seen = 0
        self.columns: tuple[str, ...] = ()
        self.decimal: str | None = None  # how the log writes numbers
        self.time_format: str | None = None
        self._size = size
        self._pieces: list[_Piece] = []
        self._held = 0

    def see(self, rows: int, spans_of: Callable[[Array], Spans]) -> None:
        """The log's next rows. `spans_of` gives the cells in `columns` for some of them."""
        keys = np.arange(self.rows_seen, self.rows_seen + rows, dtype=np.uint64)
        keys *= _GOLDEN
        self.rows_seen += rows
        chosen = np.flatnonzero(keys <= self._bound()) if rows else ()
        if len(chosen):
            self._pieces.append(self._copied(keys[chosen], spans_of(np.asarray(chosen))))
            self._held += len(chosen)
        if self._held > 4 * self._rows():
            self.cells()

    def merge(self, later: Self) -> None:
        """Take in the sample of the rows that follow these."""
        if not self.rows_seen:
            self.columns, self.decimal = later.columns, later.decimal
            self.time_format = later.time_format
        self._pieces += later._pieces
        self.rows_seen += later.rows_seen

    def cells(self) -> tuple[Array, Array, int]:
        """The text and the ends of the cells, column after column, and the number of rows. These
        are in the log's order."""
        keys, texts, starts, ends, before = [], [], [], [], 0
        for piece in self._pieces:
            keys.append(piece.keys)
            texts.append(piece.text)
            bounds = piece.ends + np.int32(before)
            starts.append(bounds[:-1].reshape(len(self.columns), -1))
            ends.append(bounds[1:].reshape(len(self.columns), -1))
            before += len(piece.text)
        kept = np.flatnonzero((joined := np.concatenate(keys)) <= self._bound())
        spans = Spans(np.concatenate(texts), np.hstack(starts)[:, kept], np.hstack(ends)[:, kept])
        self._pieces, self._held = [whole := self._copied(joined[kept], spans)], len(kept)
        return whole.text, whole.ends, len(kept)

    def reorder(self, order: Array) -> None:
        """Put the rows that `cells` gives in another order."""
        text, ends, rows = self.cells()
        starts, ends = (each.reshape(-1, rows)[:, order] for each in (ends[:-1], ends[1:]))
        self._pieces = [self._copied(self._pieces[0].keys[order], Spans(text, starts, ends))]

    def _rows(self) -> int:
        share = min(1.0, _CELLS_IN_A_ROW / max(len(self.columns), 1))
        return max(_FEWEST_ROWS, int(self._size * share))

    def _bound(self) -> np.uint64:
        return np.uint64(min((self._rows() << 64) // self.rows_seen, (1 << 64) - 1))

    def _copied(self, keys: Array, spans: Spans) -> _Piece:
        starts = np.ascontiguousarray(spans.starts, np.int32).reshape(-1)
        longest = _BYTES // (self._rows() * len(self.columns))
        ends = np.zeros(len(starts) + 1, np.int32)
        np.cumsum(
            np.minimum(spans.ends.reshape(-1) - starts, longest), out=ends[1:], dtype=np.int32
        )
        text, source = np.empty(ends[-1] + _PADDING, np.uint8), spans.text.view()
        source.flags.writeable = False  # so that the kernel is compiled once
        _copy_cells(source, starts, ends, text)
        return _Piece(keys, text, ends)


@kernel
def _copy_cells(source: Array, starts: Array, ends: Array, text: Array) -> None:
    """Copies whole words, and the next cell writes over what is too much."""
    for cell in range(len(starts)):
        for done in range(0, ends[cell + 1] - ends[cell], 8):
            store_u64(text, i64(ends[cell] + done), load_u64(source, i64(starts[cell] + done)))
