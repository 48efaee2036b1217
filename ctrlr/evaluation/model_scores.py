"""A model's scores on labelled data, and the accumulator that suits the model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ctrlr.config.encode import DataOptions, column_key
from ctrlr.config.eval import EvalOptions
from ctrlr.data.block import NO_GROUP, Block
from ctrlr.data.row_marks import MarkFinder
from ctrlr.errors import DataError, UsageError, quoted
from ctrlr.evaluation.score_tables import ScoredRows
from ctrlr.features.dataset import Data, is_raw
from ctrlr.inference.predictor import Predictor
from ctrlr.metrics.accumulators import ClickAccumulator, MetricAccumulator
from ctrlr.metrics.scales import Scale
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.progress import Progress, silent

QID = "qid"


def weights_are_counts(model: TrainedModel) -> bool:
    """Whether a row's weight is a number of impressions, each a separate observation."""
    options = None if model.encoder is None else model.encoder.options
    return options is not None and bool(options.impressions) and not options.weight


def accumulator_for(model: TrainedModel, options: EvalOptions) -> MetricAccumulator:
    if not model.loss.binary:
        return model.loss.accumulator(model.classes)
    scale = Scale.LOGIT if model.gives_probabilities else Scale.MARGIN
    return ClickAccumulator(scale, options.threshold, options.at, weights_are_counts(model))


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
        self._qid_names = names if names and is_libsvm(data, options) else ()
        for name in self._qid_names:
            if column_key(name) != QID:
                raise UsageError(
                    f"LibSVM rows have no column {quoted(name)}, only qid. Pass the raw log."
                )
        carried = () if self._qid_names else names
        self._stream = Predictor(model).stream(data, options, columns=carried)
        self.negatives_kept = self._stream.data.negatives_kept  # by the data, not by the model
        self.name, self.rows = self._stream.data.source.name, 0
        self.marks: MarkFinder | None = None  # set it to look for rows that the model learned
        self.skipped: list[Array] = []  # for each bad row, the good rows before it

    @property
    def unseen(self) -> int:
        return self._stream.unseen

    def __iter__(self) -> Iterator[ScoredRows]:
        for block, margins in self._stream:
            if len(block.skipped):
                self.skipped.append(block.skipped + self.rows)
            if self.marks is not None:
                self.marks.see(block)
            self.rows += block.rows
            self._progress(self._stage, self.rows, self._stream.data.source.fraction_read())
            if block.rows:
                yield ScoredRows(block.labels, margins, block.weights, self._keys(block))

    def _keys(self, block: Block) -> Mapping[str, Any]:
        if block.groups is not None and np.all(block.groups != NO_GROUP):
            return dict.fromkeys((QID, *self._qid_names), block.groups)
        if self._qid_names:
            raise DataError("not every row has a qid to group it by.", self.name)
        return block.columns


def is_libsvm(data: Data, options: DataOptions) -> bool:
    return isinstance(data, Sequence) and not any(is_raw(each, options) for each in data)
