"""The weights in ranges, each with a worker of its own, and the slices that shards take of them.

A feature's range follows from a hash of its index. Nothing that is computed depends on how many
ranges there are.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ctrlr.data.feature_map import FIRST_FEATURE
from ctrlr.data.windows import Rows
from ctrlr.distributed.cluster import received
from ctrlr.distributed.data import ShardedData
from ctrlr.distributed.graphs import TaskGraph
from ctrlr.distributed.held import HeldShard
from ctrlr.distributed.homes import Ref
from ctrlr.distributed.slices import ParameterSlice, with_bias
from ctrlr.models.parameters import Parameters
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import f32, kernel, u64

_MOST_RANGES = 32  # a round has two tasks for each shard and range
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


def span_of(rows: int, number: int, rounds: int) -> range:
    """A shard's rows in that round. Each gives the same share, so that all end together."""
    return range(rows * number // rounds, rows * (number + 1) // rounds)


class Visits(NamedTuple):
    """The rounds in which a shard touches each of its features."""

    slots: Array  # the shard's own, by range and then by index
    ends: Array  # of each range among them
    bits: Array  # uint8 [rounds / 8, features]
    peaks: Array  # the size of each one's largest value
    rounds: int

    def touched(self, number: int) -> Array:
        return _set_in(self.bits, number)

    def rows(self, held: HeldShard, number: int) -> Iterator[Rows]:
        """A round's, with the slots of a table that has just the features which they touch."""
        slots = self.slots[self.touched(number)]
        places = np.zeros(len(held.content.ids), np.uint32)
        places[slots] = np.arange(FIRST_FEATURE, FIRST_FEATURE + len(slots))
        for rows in held.rows(span_of(held.content.starts[-1], number, self.rounds)):
            yield rows._replace(slots=places.take(rows.slots))


def _set_in(bits: Array, number: int) -> Array:
    return np.flatnonzero((bits[number // 8] & (1 << number % 8)) > 0)


def visits(held: HeldShard, rounds: int, ranges: int) -> Visits:
    ids = held.content.ids
    bits = np.zeros((-(-rounds // 8), len(ids)), np.uint8)
    peaks = np.zeros(len(ids), np.float32)
    for number in range(rounds):
        for rows in held.rows(span_of(held.content.starts[-1], number, rounds)):
            _mark(rows, 1 << number % 8, bits[number // 8], peaks)
    slots = np.argsort(ids[FIRST_FEATURE:]).astype(np.uint32) + FIRST_FEATURE
    owners = (((ids[slots] * _SPREAD) >> np.uint64(32)) % np.uint64(ranges)).astype(np.uint8)
    slots = slots[np.argsort(owners, kind="stable")]
    ends = np.cumsum(np.bincount(owners, minlength=ranges))
    return Visits(slots, ends, bits.take(slots, axis=1), peaks[slots], rounds)


@kernel
def _mark(rows: Rows, bit: int, bits: Array, peaks: Array) -> None:
    for row in range(len(rows.labels)):
        valued = rows.value_offsets[row] < rows.value_offsets[row + 1]
        shift = rows.value_offsets[row] - rows.offsets[row]
        for entry in range(rows.offsets[row], rows.offsets[row + 1]):
            slot = rows.slots[u64(entry)]
            bits[slot] |= bit
            size = abs(rows.values[u64(entry + shift)]) if valued else f32(1)
            peaks[slot] = max(peaks[slot], size)


class Visitor(NamedTuple):
    """One shard's visits to one range."""

    features: Array  # their indices and, once the range knows all of its own, their places in it
    bits: Array
    rows: int


def visitor(held: HeldShard, visited: Visits, place: int) -> Visitor:
    own = slice(visited.ends[place - 1] if place else 0, visited.ends[place])
    content = held.content
    return Visitor(content.ids[visited.slots[own]], visited.bits[:, own].copy(), content.starts[-1])


class RangeIndex(NamedTuple):
    ids: Array  # ascending
    visitors: list[Visitor]  # one for each shard
    rounds: int

    def touched(self, shard: int, number: int) -> Array:
        """The places of the features that the shard touches in that round."""
        features, bits, _ = self.visitors[shard]
        places: Array = features[_set_in(bits, number)]
        return places

    def round_rows(self, number: int) -> list[int]:
        return [len(span_of(each.rows, number, self.rounds)) for each in self.visitors]


def range_index(rounds: int, *visitors: Visitor) -> RangeIndex:
    ids = np.sort(np.concatenate([each.features for each in visitors]))
    ids = np.delete(ids, np.flatnonzero(ids[1:] == ids[:-1]))
    placed = [x._replace(features=ids.searchsorted(x.features).astype(np.uint32)) for x in visitors]
    return RangeIndex(ids, placed, rounds)


def ids_in(index: RangeIndex) -> Array:
    return index.ids


def _index_plan(shards: int, ranges: int, rounds: int, graph: TaskGraph) -> list[Ref]:
    def index(place: int) -> Ref:
        visitors = [graph.call(x, place, visitor, *at_home(graph, x), place) for x in range(shards)]
        return graph.call(place, 0, range_index, rounds, *visitors)

    return [index(place) for place in range(ranges)]


def at_home(graph: TaskGraph, shard: int) -> tuple[Ref, Ref]:
    """Its `HeldShard` and its `Visits`."""
    return graph.homes.kept(HeldShard, shard), graph.homes.kept(visits, shard)


class Ranges:
    """The client's handle on the ranges that some data's features fall into."""

    def __init__(self, data: ShardedData, rounds: int) -> None:
        self.data, self.rounds, self.shards = data, rounds, len(data.row_counts)
        self.count = min(len(data.cluster.workers), _MOST_RANGES)
        self._indexes: list[Ref] = []
        self._roster = -1

    def indexes(self) -> list[Ref]:
        """Within a step: each range's `RangeIndex`. It makes sure of all that `at_home` names."""
        data = self.data
        if self._roster != len(data.cluster.rosters):
            for shard in range(self.shards):
                data.keep(shard, visits, data.held(shard), self.rounds, self.count)
            plan = functools.partial(_index_plan, self.shards, self.count, self.rounds)
            self._indexes = data.cluster.submit_plan(data.homes, plan)
            self._roster = len(data.cluster.rosters)
        return self._indexes

    def ids(self) -> list[Array]:
        """Each range's features."""
        cluster, data = self.data.cluster, self.data
        found = cluster.run(
            lambda: [
                cluster.submit(data.homes.worker(place), ids_in, index)
                for place, index in enumerate(self.indexes())
            ]
        )
        return list(map(received, found))

    def upload(self, parameters: Parameters, slots: Sequence[Array]) -> list[Ref]:
        """Within a step: each range's `ParameterSlice`, which has those slots."""
        homes = self.data.homes
        return [
            self.data.cluster.upload(homes.worker(place), ParameterSlice.of(parameters, own))
            for place, own in enumerate(slots)
        ]


def piece(weights: ParameterSlice, index: RangeIndex, shard: int, number: int) -> ParameterSlice:
    """What a shard needs of a range in that round."""
    rows = with_bias(index.touched(shard, number) + FIRST_FEATURE) - 1
    return ParameterSlice(weights.settings, weights.table.take(rows, axis=0))
