"""Down-sampling of non-clicks, by row number and seed."""

from collections.abc import Callable, Iterator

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
                yield block.only(kept)
        if not rows_kept:
            raise NoRowsError("no row is left after sampling. Raise --keep-negatives.", self.name)

    def _draws(self, rows: int) -> Array:
        numbers = np.arange(self.rows_read, self.rows_read + rows, dtype=np.uint64)
        with np.errstate(over="ignore"):  # the arithmetic is meant to wrap
            bits = random_bits(random_bits(self._seed, _PURPOSE), numbers)  # type: ignore[arg-type]
        return np.asarray(bits * 2.0**-64)


class WatchedSource:
    """Shows each block to a function on its way."""

    def __init__(self, source: Source, watch: Callable[[Block], None]) -> None:
        self.name, self.fraction_read = source.name, source.fraction_read
        self._source, self._watch = source, watch

    def blocks(self) -> Iterator[Block]:
        for block in self._source.blocks():
            self._watch(block)
            yield block
