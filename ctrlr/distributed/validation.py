"""Metrics on held-out rows that the workers hold. Only the figures come back."""

import functools
import itertools
from collections.abc import Sequence

from ctrlr.data.feature_map import FeatureMap
from ctrlr.distributed.data import ShardedData
from ctrlr.distributed.graphs import TaskGraph
from ctrlr.distributed.held import HeldShard
from ctrlr.distributed.homes import Ref
from ctrlr.distributed.ranges import Ranges, Visits, at_home, piece
from ctrlr.distributed.slices import ParameterSlice
from ctrlr.metrics.results import Metrics
from ctrlr.models.base import check_fields
from ctrlr.models.trained import TrainedModel
from ctrlr.training.validation import RawScores, metrics_of


def score(held: HeldShard, visited: Visits, *pieces: ParameterSlice) -> list[RawScores]:
    parameters, scored = ParameterSlice.joined(pieces).parameters(), []
    for rows in visited.rows(held, 0):
        check_fields(parameters.layout, rows, held.content.name)
        scored.append(RawScores.of(parameters, rows))
    return scored


def judge(
    weights: ParameterSlice, negatives_kept: float, name: str, *shards: list[RawScores]
) -> Metrics:
    model = TrainedModel(weights.settings, FeatureMap(), negatives_kept=negatives_kept)
    return metrics_of(model, itertools.chain(*shards), name)


def _plan(
    shards: int,
    ranges: Sequence[tuple[Ref, Ref]],
    negatives_kept: float,
    name: str,
    graph: TaskGraph,
) -> list[Ref]:
    scored = []
    for shard in range(shards):
        pieces = [graph.call(x, shard, piece, *each, shard, 0) for x, each in enumerate(ranges)]
        scored.append(graph.call(shard, 0, score, *at_home(graph, shard), *pieces))
    return [graph.call(0, 0, judge, ranges[0][0], negatives_kept, name, *scored)]


class ShardedValidation:
    def __init__(self, data: ShardedData) -> None:
        self._data, self._ranges = data, Ranges(data, rounds=1)
        self._ids = self._ranges.ids()

    def __call__(self, model: TrainedModel) -> Metrics:
        data, ranges = self._data, self._ranges
        slots = [model.features.find(ids) for ids in self._ids]

        def lay_out() -> list[Ref]:
            both = list(zip(ranges.upload(model.parameters, slots), ranges.indexes(), strict=True))
            plan = functools.partial(_plan, ranges.shards, both, model.negatives_kept, data.name)
            return data.cluster.submit_plan(data.homes, plan)

        metrics: Metrics = data.cluster.run(lay_out, "validation")[0]
        return metrics
