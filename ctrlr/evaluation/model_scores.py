"""A model's scores on labelled data, and the tally that suits the model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ctrlr.config.encode import DataOptions, column_key
from ctrlr.config.eval import EvalOptions
from ctrlr.config.train import BINARY_LOSSES
from ctrlr.data.block import NO_GROUP, Block
from ctrlr.errors import DataError, UsageError, quoted
from ctrlr.features.dataset import is_raw
from ctrlr.inference.predictor import Scorer
from ctrlr.io.inputs import Input
from ctrlr.io.scores import ScoredRows
from ctrlr.metrics.accumulators import ClickAccumulator, MetricAccumulator, new_accumulator
from ctrlr.metrics.scales import Scale
from ctrlr.models.trained import Model
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.progress import Progress, silent

QID = "qid"


def predicts_clicks(model: Model) -> bool:
    return model.options.loss in BINARY_LOSSES


def weights_are_counts(model: Model) -> bool:
    """Whether a row's weight is a number of impressions, each a separate observation."""
    options = None if model.encoder is None else model.encoder.options
    return options is not None and bool(options.impressions) and not options.weight


def accumulator_for(model: Model, options: EvalOptions) -> MetricAccumulator:
    if not predicts_clicks(model):
        return new_accumulator(model.options.loss, model.classes)
    scale = Scale.LOGIT if model.gives_probabilities else Scale.MARGIN
    return ClickAccumulator(scale, options.threshold, options.at, weights_are_counts(model))


class ModelScores:
    """Iterate it once. Each `ScoredRows` has the `columns` as keys, and any qids under QID.

    `inputs` may also be a pyarrow Table.
    """

    def __init__(
        self,
        model: Model,
        inputs: Sequence[Input] | Any,
        given: Mapping[str, Any],
        columns: Sequence[str | None] = (),
        calibrated: bool = True,
        progress: Progress = silent,
        stage: str = "scoring",
    ) -> None:
        self._progress, self._stage = progress, stage
        names = tuple(dict.fromkeys(filter(None, columns)))
        self._qid_names = names if names and is_libsvm(inputs, given) else ()
        for name in self._qid_names:
            if column_key(name) != QID:
                raise UsageError(
                    f"LibSVM rows have no column {quoted(name)}, only qid. Pass the raw log."
                )
        carried = () if self._qid_names else names
        self._scorer = Scorer(model, inputs, given, columns=carried, calibrated=calibrated)
        self.negatives_kept = self._scorer.data.negatives_kept  # by the data, not by the model
        self.rows = 0
        self.skipped: list[Array] = []  # for each bad row, the good rows before it

    @property
    def unseen(self) -> int:
        return self._scorer.unseen

    def __iter__(self) -> Iterator[ScoredRows]:
        for block, margins in self._scorer:
            if len(block.skipped):
                self.skipped.append(block.skipped + self.rows)
            self.rows += block.rows
            self._progress(self._stage, self.rows, self._scorer.source.fraction_read())
            if block.rows:
                yield ScoredRows(block.labels, margins, block.weights, self._keys(block))

    def _keys(self, block: Block) -> Mapping[str, Any]:
        if block.groups is not None and np.all(block.groups != NO_GROUP):
            return dict.fromkeys((QID, *self._qid_names), block.groups)
        if self._qid_names:
            raise DataError("not every row has a qid to group it by.", self._scorer.source.name)
        return block.columns


def is_libsvm(inputs: Sequence[Input] | Any, given: Mapping[str, Any]) -> bool:
    """Judged by the first input that is not empty."""
    options = DataOptions.parse(given)
    return isinstance(inputs, Sequence) and not any(is_raw(each, options) for each in inputs)
