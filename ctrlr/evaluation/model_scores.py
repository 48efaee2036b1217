"""A model's scores on labelled data, and the accumulator that suits the model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctrlr.config.encode import DataOptions, column_key
from ctrlr.config.eval import EvalOptions
from ctrlr.data.block import NO_GROUP, Block, Source
from ctrlr.data.row_marks import MarkFinder, click_hashes
from ctrlr.errors import DataError, UsageError, quoted
from ctrlr.evaluation.score_tables import ScoredRows
from ctrlr.features.dataset import Data, is_raw
from ctrlr.inference.predictor import Predictor, ScoredStream
from ctrlr.io.inputs import Input
from ctrlr.metrics.accumulators import ClickAccumulator, MetricAccumulator
from ctrlr.metrics.scales import Scale
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.progress import Progress, silent

QID = "qid"


def accumulator_for(model: TrainedModel, options: EvalOptions) -> MetricAccumulator:
    if not model.loss.binary:
        return model.loss.accumulator(model.classes)
    scale = Scale.LOGIT if model.gives_probabilities else Scale.MARGIN
    return ClickAccumulator(scale, options.threshold, options.at, model.weights_are_counts)


def carried_columns(
    data: Data, options: DataOptions, columns: Sequence[str | None]
) -> tuple[str, ...]:
    """Those that are to be read along with the rows. A qid comes with them anyway."""
    names = tuple(dict.fromkeys(filter(None, columns)))
    if not (names and is_libsvm(data, options)):
        return names
    for name in names:
        if column_key(name) != QID:
            raise UsageError(
                f"LibSVM rows have no column {quoted(name)}, only qid. Pass the raw log."
            )
    return ()


@dataclass(frozen=True)
class ScoredBlocks:
    """What a `ScoredStream` gave on other machines. The blocks need no features."""

    model: TrainedModel
    blocks: Sequence[tuple[Block, Array, Array]]  # with its margins, and its `click_hashes`
    unseen: int
    name: str
    negatives_kept: float

    def fraction_read(self) -> None:
        return None


class ScoredInputs(list[Input]):
    """Files that some models have scored already, with the `carried_columns`."""

    def __init__(self, inputs: Sequence[Input], scored: Sequence[ScoredBlocks]) -> None:
        super().__init__(inputs)
        self._scored = scored

    def scored_by(self, model: TrainedModel) -> ScoredBlocks:
        return next(each for each in self._scored if each.model is model)


class ModelScores:
    """Iterate it once. Each `ScoredRows` has the `columns` as keys, and any qids under QID."""

    def __init__(
        self,
        model: TrainedModel,
        data: Data,
        options: DataOptions,
        columns: Sequence[str | None] = (),
        progress: Progress = silent,
        stage: str = "scoring",
    ) -> None:
        self._progress, self._stage = progress, stage
        names = tuple(dict.fromkeys(filter(None, columns)))
        carried = carried_columns(data, options, names)
        self._qid_names = () if carried else names
        self._stream: ScoredStream | ScoredBlocks
        self._source: Source | ScoredBlocks
        if isinstance(data, ScoredInputs):
            self._source = self._stream = data.scored_by(model)
            self.negatives_kept = self._stream.negatives_kept
        else:
            self._stream = Predictor(model).stream(data, options, columns=carried)
            self._source = self._stream.data.source
            self.negatives_kept = self._stream.data.negatives_kept  # by the data, not by the model
        self.name, self.rows = self._source.name, 0
        self.marks: MarkFinder | None = None  # set it to look for rows that the model learned
        self.skipped: list[Array] = []  # for each bad row, the good rows before it

    @property
    def unseen(self) -> int:
        return self._stream.unseen

    def __iter__(self) -> Iterator[ScoredRows]:
        for block, margins, hashes in self._blocks():
            if len(block.skipped):
                self.skipped.append(block.skipped + self.rows)
            if self.marks is not None and hashes is not None:
                self.marks.see(hashes)
            self.rows += block.rows
            self._progress(self._stage, self.rows, self._source.fraction_read())
            if block.rows:
                yield ScoredRows(block.labels, margins, block.weights, self._keys(block))

    def _blocks(self) -> Iterable[tuple[Block, Array, Array | None]]:
        if isinstance(self._stream, ScoredBlocks):
            return self._stream.blocks
        return self._stream.map(
            lambda block, margins: (block, margins, click_hashes(block) if self.marks else None)
        )

    def _keys(self, block: Block) -> Mapping[str, Any]:
        if block.groups is not None and np.all(block.groups != NO_GROUP):
            return dict.fromkeys((QID, *self._qid_names), block.groups)
        if self._qid_names:
            raise DataError("not every row has a qid to group it by.", self.name)
        return block.columns


def is_libsvm(data: Data, options: DataOptions) -> bool:
    return isinstance(data, Sequence) and not any(is_raw(each, options) for each in data)
