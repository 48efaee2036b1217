"""Further models that learn the same rows, which wait in a spool so that the log is read once."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ctrlr.config.common import Resources
from ctrlr.config.train import TrainOptions
from ctrlr.data.block import Block
from ctrlr.data.sampling import HeldSource, StagedSource
from ctrlr.data.windows import Spool
from ctrlr.features.dataset import Dataset
from ctrlr.models.trained import TrainedModel
from ctrlr.training.pipeline import TrainingData, assemble


@dataclass
class KeptData:
    """The training rows and any held-out ones. They are kept as they are first read."""

    datasets: list[Dataset]
    spools: list[Spool[Block]]
    resources: Resources

    @classmethod
    @contextlib.contextmanager
    def of(
        cls, resources: Resources, view: Callable[[Block], Block], *datasets: Dataset
    ) -> Iterator["KeptData"]:
        """Of each block it keeps that `view`."""

        def keeping(spool: Spool[Block], blocks: Iterator[Block]) -> Iterator[Block]:
            for block in blocks:
                spool.append(_packed(view(block)))
                yield block

        with contextlib.ExitStack() as stack:
            small = resources.replace(memory=resources.memory // 8)
            spools = [stack.enter_context(Spool[Block](small)) for _ in datasets]
            watched = [
                replace(each, source=StagedSource(each.source, functools.partial(keeping, spool)))
                for each, spool in zip(datasets, spools, strict=True)
            ]
            yield cls(watched, spools, resources)

    def again(
        self, view: Callable[[Block], Block], options: TrainOptions, start: TrainedModel | None
    ) -> contextlib.AbstractContextManager[TrainingData]:
        rows, held_out, *_ = [
            replace(each, source=HeldSource(each.source.name, map(view, map(_unpacked, spool))))
            for each, spool in zip(self.datasets, self.spools, strict=True)
        ] + [None]
        assert rows is not None
        return assemble(rows, held_out, options, self.resources, start=start, ahead=True)


def _packed(block: Block) -> Block:
    """An encoder's indices fit in half the room."""
    values = None if block.values is None or (block.values == 1).all() else block.values
    return replace(block, indices=block.indices.astype(np.uint32), values=values, columns={})


def _unpacked(block: Block) -> Block:
    return replace(block, indices=block.indices.astype(np.uint64))
