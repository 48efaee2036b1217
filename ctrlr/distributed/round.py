"""A round of online learning, as the workers do it. No weight passes through the client.

Each range hands out pieces, each shard learns its rows with its pieces, and each range merges
what the shards made of them.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctrlr.data.feature_map import FIRST_FEATURE, FeatureMap
from ctrlr.data.windows import Window
from ctrlr.distributed import merging
from ctrlr.distributed.graphs import TaskGraph
from ctrlr.distributed.held import HeldShard
from ctrlr.distributed.homes import Ref
from ctrlr.distributed.ranges import RangeIndex, Visits, at_home, piece, span_of
from ctrlr.distributed.slices import ParameterSlice, with_bias
from ctrlr.models.base import check_fields
from ctrlr.models.trained import History, TrainedModel
from ctrlr.optim.base import Rates, optimizer_of
from ctrlr.runtime.arrays import Array
from ctrlr.training.learner import Learner


class Round(NamedTuple):
    number: int  # within its epoch
    rows: int
    history: History  # with just what decides the rates
    adapted: Sequence[str]  # the options that a self-tuning optimizer may change


class Tally(NamedTuple):
    loss: float
    weight: float
    evidence: Array


class ShardUpdate(NamedTuple):
    """What a shard learned of one range."""

    update: merging.ModelUpdate
    tally: Tally  # of all its rows


def coverage(index: RangeIndex, this: Round) -> Array:
    """For each feature, the part of the round's rows that is in the shards which touch it."""
    covered = np.zeros(len(index.ids))
    for shard, rows in enumerate(index.round_rows(this.number)):
        covered[index.touched(shard, this.number)] += rows
    return (covered / this.rows).astype(np.float32)


def handed_out(
    weights: ParameterSlice, index: RangeIndex, covered: Array, shard: int, number: int
) -> tuple[ParameterSlice, Array]:
    return piece(weights, index, shard, number), covered[index.touched(shard, number)]


def learn(
    held: HeldShard, visited: Visits, shard: int, this: Round, *given: tuple[ParameterSlice, Array]
) -> list[ShardUpdate]:
    pieces, covered = zip(*given, strict=True)
    parameters = ParameterSlice.joined(pieces).parameters()
    share = len(span_of(held.content.starts[-1], this.number, visited.rounds)) / this.rows
    peaks = np.concatenate(([np.float32(0)], visited.peaks[visited.touched(this.number)]))
    learning = merging.ShardRound(parameters, share, _after_bias(*covered), peaks)
    learner = Learner(TrainedModel(parameters, FeatureMap(), dataclasses.replace(this.history)))
    loss, weight, evidence = 0.0, 0.0, np.zeros_like(parameters.evidence)
    for place, run in enumerate(visited.rows(held, this.number)):
        check_fields(parameters.layout, run, held.content.name)
        rows, order = learner.begin(Window(run, 0), (this.number << 12 | shard) << 20 | place)
        parameters.evidence[:] = 0
        weight += float(rows.weights.sum(dtype=np.float64))
        loss = learner.learn(rows, order, loss)
        evidence += parameters.evidence
    update, ends = learning.update(), np.cumsum([len(each) for each in covered])
    spans = zip([0, *ends[:-1]], ends, strict=True)
    return [ShardUpdate(update.rows(*span), Tally(loss, weight, evidence)) for span in spans]


def _after_bias(*covered: Array) -> Array:
    return np.concatenate((np.ones(1, np.float32), *covered))


def handed_back(results: list[ShardUpdate], place: int) -> ShardUpdate:
    """A task of its own, so that only this travels."""
    return results[place]


def tally(*results: ShardUpdate) -> Tally:
    return Tally(*map(sum, zip(*(each.tally for each in results), strict=True)))  # type: ignore[arg-type]


def merge(
    weights: ParameterSlice, index: RangeIndex, covered: Array, this: Round, *results: ShardUpdate
) -> ParameterSlice:
    parameters, history = weights.parameters(), this.history
    parameters.set_rates(Rates.at(parameters.options, history.passes, history.penalty_rows))
    touched, places = np.flatnonzero(covered), np.cumsum(covered > 0, dtype=np.uint32)
    shards = np.flatnonzero(index.round_rows(this.number)).tolist()
    updates = (
        (np.insert(places[index.touched(shard, this.number)], 0, 0), results[shard].update)
        for shard in shards
    )
    table = merging.merge(1 + len(touched), updates).table
    slots, shares = with_bias(touched + FIRST_FEATURE), _after_bias(covered[touched])
    merging.absorb(parameters, slots, table, shares, this.rows, len(shards))
    if this.adapted:  # every range has the same evidence, and so comes to the same options
        options, evidence = parameters.options, parameters.evidence
        evidence += tally(*results).evidence
        changed = optimizer_of(options).adapt(options, this.adapted, parameters.table, evidence)
        parameters.options = options.replace(**changed)
    return ParameterSlice.of(parameters)


def plan_round(
    this: Round, shards: int, weights: Sequence[Ref], indexes: Sequence[Ref], graph: TaskGraph
) -> list[Ref]:
    """The `Tally`, and then each range's new weights."""
    ranges = [
        (own, index, graph.call(place, 0, coverage, index, this))
        for place, (own, index) in enumerate(zip(weights, indexes, strict=True))
    ]
    results: list[list[Ref]] = [[] for _ in ranges]
    for shard in range(shards):
        pieces = [
            graph.call(place, shard, handed_out, *each, shard, this.number)
            for place, each in enumerate(ranges)
        ]
        learned = graph.call(shard, 0, learn, *at_home(graph, shard), shard, this, *pieces)
        for place, own in enumerate(results):
            own.append(graph.call(shard, place, handed_back, learned, place))
    merged = [graph.call(x, 0, merge, *ranges[x], this, *results[x]) for x in range(len(ranges))]
    return [graph.call(0, 0, tally, *results[0]), *merged]
