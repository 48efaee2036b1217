"""LibSVM files as one scipy matrix."""

from typing import Any, Literal, overload

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from ctrlr.api.arguments import Paths, inputs_of, parsed
from ctrlr.config.common import ReadOptions, Resources
from ctrlr.config.encode import DataOptions
from ctrlr.config.options import integer
from ctrlr.data.block import NO_GROUP, Block, Labels, Needs
from ctrlr.errors import DataError, UsageError
from ctrlr.features.dataset import open_for_scoring
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.memory import memory_limit

_WIDEST = (1 << 63) - 1


@overload
def read_libsvm(
    paths: Paths, *, width: int | None = None, extras: Literal[False] = False, **options: Any
) -> tuple[sparse.csr_array, Array]: ...
@overload
def read_libsvm(
    paths: Paths, *, width: int | None = None, extras: Literal[True], **options: Any
) -> tuple[sparse.csr_array, Array, dict[str, Array]]: ...
def read_libsvm(
    paths: Paths, *, width: int | None = None, extras: bool = False, **options: Any
) -> tuple[Any, ...]:
    """Read LibSVM or libffm rows into a float32 matrix and their labels, as they are written.

    Index k is column k in every file. `width` is the number of columns; by default the highest
    index is the last. With `extras`, a third result has the rows' "weights" and "qid", where the
    files have them. `options` are the flags for reading, such as `weighted=True`.
    """
    reading = parsed(DataOptions, options, ReadOptions, Resources)
    kind = Labels.BINARY if reading.read.positive_label else Labels.REAL
    needs = Needs(Labels.IGNORED if reading.read.no_labels else kind)
    source = open_for_scoring(inputs_of(paths), reading, needs).source
    rows = _Collector(source.name, None if width is None else _checked_width(width))
    for block in source.blocks():
        if block.weights is not None and not extras:
            raise UsageError(f"{source.name} has row weights. Ask for them with extras=True.")
        rows.add(block, source.fraction_read())
    labels = np.concatenate(rows.labels)
    if needs.labels is Labels.IGNORED:
        labels[:] = np.nan
    return (rows.matrix(), labels, rows.extras()) if extras else (rows.matrix(), labels)


def _checked_width(width: int) -> int:
    try:
        return int(integer(1).parse(width))
    except ValueError as error:
        raise UsageError(f"width: {error}") from None


class _Collector:
    """Entries go straight to their final arrays, so the matrix is not held twice."""

    def __init__(self, name: str, width: int | None) -> None:
        self.labels: list[Array] = []
        self._name, self._width = name, width
        self._ends: list[Array] = [np.zeros(1, np.int64)]
        self._weights: list[Array | None] = []
        self._groups: list[Array | None] = []
        self._indices: Array = np.empty(0, np.int32)
        self._values: Array = np.empty(0, np.float32)
        self._entries = self._highest = 0

    def add(self, block: Block, fraction_read: float | None) -> None:
        self._highest = max(self._highest, int(block.indices.max(initial=0)))
        if self._highest >= (self._width or _WIDEST):
            bound = f"width={self._width:,}" if self._width else "a scipy matrix"
            advice = "" if self._width else " Pass the file itself to `fit` and `predict`."
            cause = f"the index {self._highest:,} is too large for {bound}.{advice}"
            raise DataError(cause, self._name)
        start, end = self._entries, self._entries + len(block.indices)
        self._reserve(end, fraction_read)
        self._indices[start:end] = block.indices
        self._values[start:end] = 1 if block.values is None else block.values
        self._entries = end
        self._ends.append(block.offsets[1:] + start)
        self.labels.append(block.labels)
        self._weights.append(block.weights)
        self._groups.append(block.groups)

    def _reserve(self, entries: int, fraction_read: float | None) -> None:
        size = len(self._values)
        if entries > size:
            # Pages cost nothing until written. Reading runs ahead, so the guess tends to be low.
            guess = min(8 * entries / (fraction_read or 1), memory_limit() / 16)
            size = max(2 * entries, int(guess))
            self._values = self._moved(self._values, size, np.float32)
        kind = np.int32 if max(self._highest + 1, entries) < 1 << 31 else np.int64
        if size > len(self._indices) or kind != self._indices.dtype:
            self._indices = self._moved(self._indices, size, kind)

    def _moved(self, array: Array, size: int, kind: DTypeLike) -> Array:
        larger = np.empty(size, kind)
        larger[: self._entries] = array[: self._entries]
        return larger

    def matrix(self) -> sparse.csr_array:
        for array in (self._indices, self._values):
            array.resize(self._entries, refcheck=False)
        offsets = np.concatenate(self._ends, dtype=self._indices.dtype)
        shape = len(offsets) - 1, self._width or self._highest + 1
        matrix = sparse.csr_array((self._values, self._indices, offsets), shape)
        matrix.sort_indices()
        return matrix

    def extras(self) -> dict[str, Array]:
        columns = {
            "weights": (self._weights, np.float32(1)),
            "qid": (self._groups, np.uint64(NO_GROUP)),
        }
        return {
            name: np.concatenate(
                [
                    np.full(len(labels), absent) if part is None else part
                    for part, labels in zip(parts, self.labels, strict=True)
                ]
            )
            for name, (parts, absent) in columns.items()
            if any(part is not None for part in parts)
        }
