"""Down-sampling of non-clicks, by row number and seed."""

from collections.abc import Iterator

import numpy as np

from ctrlr.data.block import Block, Source
from ctrlr.errors import NoRowsError
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.randomness import random_bits

_PURPOSE = int.from_bytes(b"sample")


class SampledSource:
    """Every click of `source`, and each non-click with probability `rate`."""

    def __init__(self, source: Source, rate: float, seed: int) -> None:
        self.name = source.name
        self.rows_read = 0
        self._source, self._rate, self._seed = source, rate, seed

    def fraction_read(self) -> float | None:
        return self._source.fraction_read()

    def blocks(self) -> Iterator[Block]:
        rows_kept = 0
        for block in self._source.blocks():
            kept = (block.labels > 0) | (self._draws(block.rows) < self._rate)
            self.rows_read += block.rows
            if kept.any():
                rows_kept += int(kept.sum())
                yield _rows_of(block, kept)
        if not rows_kept:
            raise NoRowsError("no row is left after sampling. Raise --keep-negatives.", self.name)

    def _draws(self, rows: int) -> Array:
        numbers = np.arange(self.rows_read, self.rows_read + rows, dtype=np.uint64)
        with np.errstate(over="ignore"):  # the arithmetic is meant to wrap
            bits = random_bits(random_bits(self._seed, _PURPOSE), numbers)  # type: ignore[arg-type]
        return np.asarray(bits * 2.0**-64)


def _rows_of(block: Block, kept: Array) -> Block:
    lengths = np.diff(block.offsets)
    entries = np.repeat(kept, lengths)
    return Block(
        offsets=np.concatenate(([0], np.cumsum(lengths[kept]))),
        indices=block.indices[entries],
        labels=block.labels[kept],
        values=None if block.values is None else block.values[entries],
        weights=None if block.weights is None else block.weights[kept],
        fields=None if block.fields is None else block.fields[entries],
        groups=None if block.groups is None else block.groups[kept],
    )
