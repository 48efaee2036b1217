"""Metrics on held-out rows that the workers hold. Only labels and margins come back."""

from typing import Any

from ctrlr.distributed.cluster import received
from ctrlr.distributed.data import ShardedData
from ctrlr.distributed.reading import HeldShard
from ctrlr.distributed.slices import ParameterSlice, touched_ids
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array
from ctrlr.training.validation import RawScores, metrics_of


def score(held: HeldShard, span: range, parameter_slice: ParameterSlice) -> list[RawScores]:
    parameters = parameter_slice.parameters()
    return [RawScores.of(parameters, rows) for rows in held.rows(span)]


class ShardedValidation:
    def __init__(self, data: ShardedData) -> None:
        self._data = data
        self._spans = {shard: range(rows) for shard, rows in data.row_counts.items()}
        self._ids: list[Array] = data.cluster.run(
            lambda: [data.submit(shard, touched_ids, span) for shard, span in self._spans.items()]
        )

    def __call__(self, model: TrainedModel) -> dict[str, Any]:
        data = self._data
        slots = (model.features.find(received(ids)) for ids in self._ids)
        slices = [ParameterSlice.of(model.parameters, each) for each in slots]
        shards = data.cluster.run(
            lambda: [
                data.submit(shard, score, span, parameter_slice)
                for (shard, span), parameter_slice in zip(self._spans.items(), slices, strict=True)
            ]
        )
        return metrics_of(model, (scored for shard in shards for scored in shard), data.name)
