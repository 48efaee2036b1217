"""Kernel ridge regression's model: bias + Σ coefficient · k(x, landmark)."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from ctrlr.config.train import TrainOptions
from ctrlr.data.feature_map import BIAS, FIRST_FEATURE
from ctrlr.data.windows import Rows
from ctrlr.models.matrices import matrix_of
from ctrlr.models.parameters import Parameters
from ctrlr.runtime.arrays import Array

_CELLS_AT_ONCE = 1 << 21
# A kernel model's own arrays: its landmarks as CSR rows by slot, and a coefficient for each.
_TYPES = {
    "landmark_values": np.float32,
    "landmark_slots": np.uint32,
    "landmark_offsets": np.int64,
    "coefficients": np.float64,
}


def squared_lengths(matrix: Any) -> Array:
    """Entry by entry: features never seen in training share a column, but each counts."""
    squares = scipy.sparse.csr_array((matrix.data**2, matrix.indices, matrix.indptr), matrix.shape)
    lengths: Array = squares.sum(axis=1)
    return lengths


class Kernel:
    """k(x, landmark), for options whose `gamma` is settled and landmarks that are CSR rows."""

    def __init__(self, options: TrainOptions, landmarks: Any) -> None:
        self._options, self._lengths = options, squared_lengths(landmarks)
        mostly_filled = landmarks.nnz * 8 > np.prod(landmarks.shape)
        self._columns = landmarks.T.toarray(order="C") if mostly_filled else landmarks.T.tocsr()

    def of(self, matrix: Any) -> Array:
        """[rows, landmarks]"""
        options, products = self._options, matrix @ self._columns
        values: Array = products if isinstance(products, np.ndarray) else products.toarray()
        if options.kernel == "linear":
            return values
        assert options.gamma is not None
        if options.kernel == "poly":
            with np.errstate(over="ignore"):  # callers check what they make of it
                return (options.gamma * values + 1) ** options.degree
        values *= 2
        values -= self._lengths
        values -= squared_lengths(matrix)[:, None]
        values *= options.gamma
        return np.exp(np.minimum(values, 0, out=values), out=values)

    def pieces(self, row_count: int) -> Iterator[slice]:
        """Runs of rows that are few enough to go through `of` at once."""
        step = max(1, _CELLS_AT_ONCE // len(self._lengths))
        return (slice(start, start + step) for start in range(0, row_count, step))


def set_landmarks(parameters: Parameters, landmarks: Any, coefficients: Array) -> None:
    arrays = landmarks.data, landmarks.indices, landmarks.indptr, coefficients
    parameters.arrays = {
        name: array.astype(dtype)
        for (name, dtype), array in zip(_TYPES.items(), arrays, strict=True)
    }


def kernel_margins(parameters: Parameters, rows: Rows) -> Array:
    values, slots, offsets, coefficients = (parameters.arrays[name] for name in _TYPES)
    shape = len(coefficients), parameters.slot_count
    landmarks = scipy.sparse.csr_array((values.astype(np.float64), slots, offsets), shape)
    kernel, matrix = Kernel(parameters.options, landmarks), matrix_of(rows, parameters.slot_count)
    margins = np.full(len(rows.labels), parameters.table[BIAS, 0], np.float64)
    for piece in kernel.pieces(len(margins)):
        with np.errstate(all="ignore"):
            # Not by BLAS, whose rounding of a row depends on the rows around it.
            margins[piece] += (kernel.of(matrix[piece]) * coefficients).sum(axis=1)
    return margins


def take_stored(arrays: dict[str, Array], options: TrainOptions, features: int) -> dict[str, Array]:
    """Remove the kernel's arrays from those of a file. Raises ValueError unless they fit."""
    taken = {name: arrays.pop(name) for name in _TYPES}
    values, slots, offsets, coefficients = taken.values()
    if not (
        all(taken[name].dtype == dtype and taken[name].ndim == 1 for name, dtype in _TYPES.items())
        and len(offsets) == len(coefficients) + 1 > 1
        and offsets[0] == 0
        and offsets[-1] == len(slots) == len(values)
        and (np.diff(offsets) >= 0).all()
        and (slots < features + FIRST_FEATURE).all()
        and np.isfinite(values).all()
        and np.isfinite(coefficients).all()
        and (options.gamma is not None or options.kernel == "linear")
    ):
        raise ValueError("something is wrong with its landmarks.")
    return taken
