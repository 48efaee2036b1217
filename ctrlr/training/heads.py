"""A model's members learn the same rows, which wait in a spool so that the log is read once."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ctrlr.config.common import Resources
from ctrlr.config.encode import EncodeOptions
from ctrlr.config.train import TrainOptions
from ctrlr.data.block import LABEL, WEIGHT, Block, Targets
from ctrlr.data.sampling import HeldSource, StagedSource
from ctrlr.data.windows import Spool
from ctrlr.errors import DataError, quoted
from ctrlr.features.dataset import Dataset
from ctrlr.models.trained import Joint, TrainedModel
from ctrlr.runtime.progress import Observers
from ctrlr.training.pipeline import TrainingData, assemble

_UNKNOWN = 0.25  # of the values. With more, an empty cell may well mean 0.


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
        self,
        view: Callable[[Block], Block],
        options: TrainOptions,
        start: TrainedModel | None,
        seen_by: Observers,
    ) -> contextlib.AbstractContextManager[TrainingData] | None:
        """None if the view leaves no row to learn."""
        opened: list[Dataset | None] = []
        for dataset, spool in zip(self.datasets, self.spools, strict=True):
            blocks = (x for x in map(view, map(_unpacked, spool)) if x.rows)
            first = list(itertools.islice(blocks, 1))
            source = HeldSource(dataset.source.name, itertools.chain(first, blocks))
            opened.append(replace(dataset, source=source) if first else None)
        rows, held_out, *_ = *opened, None
        if rows is None:
            return None
        return assemble(rows, held_out, options, self.resources, seen_by, start, ahead=True)

    def joint(self, earlier: Joint, options: EncodeOptions) -> Joint:
        """The value's label and unit are those of the first run."""
        labels = len(options.label_names)
        together = np.array(earlier.together or np.zeros((labels, labels)), np.int64)
        sums = np.zeros((4, labels))
        for block in self.spools[0]:
            outcomes = block.targets.outcomes
            assert outcomes is not None
            came = (outcomes[:, :labels, LABEL] > 0).astype(np.float64)
            new = came * (outcomes[:, :labels, WEIGHT] > 0)
            together += np.rint(new.T @ came).astype(np.int64)
            worth = np.nan_to_num(outcomes[:, -1, LABEL]).astype(np.float64)
            sums += (
                np.array([worth > 0, worth, worth * worth, np.isnan(outcomes[:, -1, LABEL])]) @ came
            )
        if not earlier.together:
            valued = int(np.argmax(sums[0] ** 2 / np.maximum(together.diagonal(), 1)))
            if (
                options.value
                and (share := sums[3, valued] / max(together[valued, valued], 1)) > _UNKNOWN
            ):
                raise DataError(
                    f"{quoted(options.value)} is empty in {share:.0%} of the rows with "
                    f"{quoted(options.label_names[valued])}. If those are worth nothing, fill in "
                    "0, or add the label that has the values to --labels.",
                    self.datasets[0].source.name,
                )
            earlier = Joint((), valued, float(sums[2, valued] / (sums[1, valued] or 1)) or 1.0)
        return earlier._replace(together=tuple(map(tuple, together.tolist())))


def for_output(model: TrainedModel, output: int, block: Block) -> Block:
    """A value is learned as odds (Covington et al. 2016): each conversion is a non-click, and a
    click that weighs its value. In units of E v² / E v, that is as noisy as a count."""
    if output < model.label_count:
        return replace(block, targets=block.targets.of_output(output)) if output else block
    own, worth = (block.targets.of_output(each) for each in (model.joint.valued, output))
    rows = np.flatnonzero(own.clicked & (own.dense_weights > 0) & (worth.labels >= 0))
    shares = np.column_stack([worth.labels[rows] / model.joint.unit, np.ones(len(rows))])
    weights = (shares * own.dense_weights[rows, None]).astype(np.float32).reshape(-1)
    return replace(
        block.gather(rows.repeat(2)), targets=Targets(np.tile([1.0, 0], len(rows)), weights)
    )


def _packed(block: Block) -> Block:
    """An encoder's indices fit in half the room."""
    values = None if block.values is None or (block.values == 1).all() else block.values
    indices, targets = block.indices.astype(np.uint32), block.targets._replace(times=None, ids=None)
    return replace(block, indices=indices, values=values, targets=targets, columns={})


def _unpacked(block: Block) -> Block:
    return replace(block, indices=block.indices.astype(np.uint64))
