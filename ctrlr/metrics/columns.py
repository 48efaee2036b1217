"""Values that arrive block by block: kept in one array, or summed as they come."""

import numpy as np
from numpy.typing import DTypeLike

from ctrlr.runtime.arrays import Array

_PIECE_ROWS = 1 << 16


class Column:
    """A growing array. A bytearray grows in place by an eighth, so rows are never held twice."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = np.dtype(dtype)
        self._bytes = bytearray()

    def __len__(self) -> int:
        return len(self._bytes) // self._dtype.itemsize

    def extend(self, values: Array) -> None:
        self._bytes += np.ascontiguousarray(values, self._dtype).reshape(-1).data

    def view(self) -> Array:
        """The values themselves. The column cannot grow while a view of it lives."""
        return np.frombuffer(self._bytes, self._dtype)


class WeightColumn:
    """Row weights, which take no memory until some block has them."""

    def __init__(self) -> None:
        self._rows = 0
        self._column: Column | None = None

    def extend(self, weights: Array | None, rows: int) -> None:
        if weights is not None and self._column is None:
            self._column = Column(np.float64)
            self._column.extend(np.ones(self._rows))
        if self._column is not None:
            self._column.extend(np.ones(rows) if weights is None else weights)
        self._rows += rows

    def view(self) -> Array | None:
        return None if self._column is None else self._column.view()


def added_in_order(total: float, terms: Array) -> float:
    """Term by term, so that rounding does not depend on where blocks end."""
    return float(np.cumsum(np.concatenate(([total], terms)))[-1])


def part(values: Array | None, rows: Array | slice) -> Array | None:
    """Some rows of a column that may be absent."""
    return None if values is None else values[rows]


def pieces(rows: int) -> list[slice]:
    """Runs of rows so short that what is worked out for one takes no memory to speak of."""
    return [slice(first, first + _PIECE_ROWS) for first in range(0, rows, _PIECE_ROWS)]
