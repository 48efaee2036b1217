"""Samples of a stream of blocks, by row number and seed."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ctrlr.data.block import Block, Source
from ctrlr.data.windows import concatenated
from ctrlr.errors import NoRowsError
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.randomness import draws

_DOWN_SAMPLING = int.from_bytes(b"sample")
_RESERVOIR = int.from_bytes(b"keep")
_FIRST_ROWS = 1024  # whose length stands for that of all
_SLACK = 1.25


class SampledSource:
    """Every click of `source`, and each non-click with probability `rate`."""

    def __init__(self, source: Source, rate: float, seed: int) -> None:
        self.name, self.fraction_read = source.name, source.fraction_read
        self.rows_read = 0
        self._source, self._rate, self._seed = source, rate, seed

    def blocks(self) -> Iterator[Block]:
        rows_kept = 0
        for block in self._source.blocks():
            bits = draws(self._seed, _DOWN_SAMPLING, self.rows_read + np.arange(block.rows))
            kept = block.targets.clicked | (bits * 2.0**-64 < self._rate)
            self.rows_read += block.rows
            if kept.any():
                rows_kept += int(kept.sum())
                yield block.gather(kept)
        if not rows_kept:
            raise NoRowsError("no row is left after sampling. Raise --keep-negatives.", self.name)


class StagedSource:
    """The blocks of `source`, as they come out of a stage."""

    def __init__(self, source: Source, stage: Callable[[Iterator[Block]], Iterator[Block]]) -> None:
        self.name, self.fraction_read = source.name, source.fraction_read
        self._source, self._stage = source, stage

    def blocks(self) -> Iterator[Block]:
        return self._stage(self._source.blocks())


@dataclasses.dataclass(frozen=True)
class HeldSource:
    """Blocks that have been read already."""

    name: str
    held: Iterable[Block]

    def blocks(self) -> Iterator[Block]:
        return iter(self.held)

    def fraction_read(self) -> None:
        return None


class Reservoir:
    """Keeps the rows with the lowest draws, which go by row number and seed.

    Of each label it keeps at most `rows` rows, and about `entries` entries. Blocks must end by
    row number, as `regrouped` ones do.
    """

    def __init__(self, rows: int, entries: int, seed: int, by_group: bool = False) -> None:
        """With `by_group`, the rows of a group share a draw, so that groups stay whole."""
        self.rows, self._by_group = 0, by_group
        self.rates = np.ones(2)  # the share that is kept, of non-clicks and of clicks
        self._quota, self._entries, self._seed = rows, entries, seed
        self._parts: list[tuple[Block, Array]] = []

    def add(self, block: Block) -> None:
        if not self.rows:
            first = min(block.rows, _FIRST_ROWS)
            fitting = self._entries * first // max(int(block.offsets[first]), 1)
            self._quota = max(1, min(self._quota, fitting))
        numbers = np.arange(self.rows, self.rows + block.rows)
        self.rows += block.rows
        self._parts.append(self._kept(block, numbers))
        if np.bincount(self._clicked()).max(initial=0) > _SLACK * self._quota:
            self._thin()

    def drawn(self) -> tuple[Block, Array]:
        """The rows in the order of the stream, and their numbers in it. This empties it."""
        self._thin()
        parts, self._parts = self._parts, []
        return concatenated([part[0] for part in parts]), np.concatenate([n for _, n in parts])

    def _clicked(self) -> Array:
        return np.concatenate([block.targets.clicked for block, _ in self._parts])

    def _thin(self) -> None:
        drawn = np.concatenate([self._draws(*part) for part in self._parts])
        clicked = self._clicked()
        for label in (0, 1):
            if len(own := drawn[clicked == label]) > self._quota:
                self.rates[label] = np.partition(own, self._quota)[self._quota]
        for place, part in enumerate(self._parts):
            self._parts[place] = self._kept(*part)

    def _kept(self, block: Block, numbers: Array) -> tuple[Block, Array]:
        kept = self._draws(block, numbers) < self.rates[block.targets.clicked.astype(int)]
        if block.targets.weights is not None:
            kept &= block.targets.weights > 0
        return (block, numbers) if kept.all() else (block.gather(kept), numbers[kept])

    def _draws(self, block: Block, numbers: Array) -> Array:
        if self._by_group and block.targets.groups is not None:
            numbers = block.targets.groups
        return np.asarray((draws(self._seed, _RESERVOIR, numbers) >> np.uint64(11)) * 2.0**-53)


def reweighted(block: Block, rates: Array) -> Block:
    """Rows that were kept at these rates, by label, with the weight of those they stand for."""
    weights = block.targets.dense_weights / np.where(block.targets.clicked, rates[1], rates[0])
    targets = block.targets._replace(weights=weights.astype(np.float32))
    return dataclasses.replace(block, targets=targets)
