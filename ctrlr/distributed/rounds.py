"""Online learning on a cluster, in rounds. No weight passes through the client.

Each range hands out pieces, each shard learns its rows with its pieces, and each range merges
what the shards made of them.
"""

import dataclasses
import operator
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctrlr.data.feature_map import FIRST_FEATURE, FeatureMap
from ctrlr.data.windows import Window
from ctrlr.distributed import merging, ranges
from ctrlr.distributed.cluster import Ref
from ctrlr.distributed.data import ShardCache, ShardedData
from ctrlr.distributed.ranges import ParameterSlice, RangeIndex, Ranges, Visits, span_of, with_bias
from ctrlr.metrics.results import Metrics
from ctrlr.models.base import check_fields
from ctrlr.models.trained import Checkpoint, History, TrainedModel
from ctrlr.optim.base import Rates, optimizer_of
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.progress import Observers
from ctrlr.training.learner import Learner

_ROUNDS = 16  # in an epoch, unless a shard's round would then have fewer or more rows than these:
_FEWEST_ROWS, _MOST_ROWS = 64, 1 << 22
_SNAPSHOT_SECONDS = 300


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
    return ranges.piece(weights, index, shard, number), covered[index.touched(shard, number)]


def learn(
    held: ShardCache, visited: Visits, shard: int, this: Round, *given: tuple[ParameterSlice, Array]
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


def round_count(largest_shard: int) -> int:
    return max(1, min(_ROUNDS, largest_shard // _FEWEST_ROWS), -(-largest_shard // _MOST_ROWS))


class Rounds:
    """The workers hold the model, and the client's is a snapshot of it, taken between rounds.

    If a worker is lost with its range, the rounds since the snapshot are repeated.
    """

    def __init__(
        self, model: TrainedModel, data: ShardedData, observers: Observers, temp_dir: str | None
    ) -> None:
        self._model, self._data, self._observers, self._temp_dir = model, data, observers, temp_dir
        self._count = round_count(max(data.row_counts))
        self._ranges = Ranges(data, self._count)
        self._slots = ranges.add_features(model, self._ranges.ids(), temp_dir)
        self._done: list[Round] = []  # since the snapshot
        self._weights: Sequence[Ref] = []  # each range's, after those rounds
        self._roster = 0  # of the workers that have them

    def __call__(self, at: Checkpoint) -> Metrics:
        ahead, saved_at = dataclasses.replace(at), time.monotonic()
        while ahead.window < self._count:
            this = self._next_round(at, ahead)
            tally = self._run(this)
            ahead.window, ahead.rows = ahead.window + 1, ahead.rows + this.rows
            ahead.loss, ahead.weight = ahead.loss + tally.loss, ahead.weight + tally.weight
            rows = ahead.rows - at.rows
            due = time.monotonic() - saved_at > _SNAPSHOT_SECONDS or ahead.window == self._count
            if due or self._observers.needs_model(rows):
                self._take_snapshot()
                self._model.history.rows += rows * (self._epoch(at) == 1)
                self._model.history.penalty_rows = this.history.penalty_rows
                vars(at).update(vars(ahead))
                saved_at = time.monotonic()
                self._observers.on_rows(rows)
            stage, detail = f"epoch {at.epoch}", f"loss {ahead.mean_loss:.4f}"
            self._observers.progress(stage, ahead.rows, ahead.window / self._count, detail)
        self._model.history.passes += 1
        return {}

    def salvage(self) -> bool:
        """Whether there is anything to save. An epoch that was being validated is not over."""
        at = self._model.checkpoint
        if at is not None and at.window == self._count:
            self._model.history.passes -= 1
        return True

    def _epoch(self, at: Checkpoint) -> int:
        return self._model.history.earlier_epochs + at.epoch

    def _next_round(self, at: Checkpoint, ahead: Checkpoint) -> Round:
        model, history, number = self._model, self._model.history, ahead.window
        rows = sum(len(span_of(each, number, self._count)) for each in self._data.row_counts)
        divisor = history.rows  # of --l2-sum and --l1-sum
        if (epoch := self._epoch(at)) == 1:
            # Penalties that are not decay must grow evenly, or the merge would misjudge them.
            evenly = not (model.optimizer.counts_steps or model.optimizer.self_tuning)
            divisor += (self._data.rows if evenly else ahead.rows + rows) - at.rows
        counted = History(divisor, passes=history.passes, penalty_rows=divisor)
        counted.epochs = [{}] * (epoch - 1)
        return Round(number, rows, counted, history.picked if epoch == 1 else ())

    def _run(self, this: Round) -> Tally:
        after: list[Ref] = []

        def lay_out() -> list[Ref]:
            after[:] = self._send(this, self._current())
            return after[:1]

        tally: Tally = self._data.cluster.run(lay_out, "round")[0]
        self._weights = after[1:]
        self._done.append(this)
        return tally

    def _send(self, this: Round, weights: Sequence[Ref]) -> Sequence[Ref]:
        """The `Tally`, and then each range's new weights."""
        data, call = self._data, self._data.call
        owners = [
            (weights[place], index, call(place, coverage, index, this))
            for place, index in enumerate(self._ranges.indexes())
        ]
        results: list[list[Ref]] = [[] for _ in owners]
        for shard in data.shards:
            pieces = [call(x, handed_out, *own, shard, this.number) for x, own in enumerate(owners)]
            learned = call(shard, learn, *self._ranges.at_home(shard), shard, this, *pieces)
            for place, returned in enumerate(results):
                # A task of its own, so that only this range's part travels.
                returned.append(call(shard, operator.getitem, learned, place))
        merged = [call(x, merge, *own, this, *results[x]) for x, own in enumerate(owners)]
        return data.cluster.send([call(0, tally, *results[0]), *merged])

    def _current(self) -> Sequence[Ref]:
        """Within a step: the weights after the rounds that are done."""
        rosters = self._data.cluster.rosters
        if not self._weights or self._roster != len(rosters):
            self._weights = []
            weights: Sequence[Ref] = self._ranges.upload(self._model.parameters, self._slots)
            for each in self._done:
                weights = self._send(each, weights)[1:]
            self._weights, self._roster = weights, len(rosters)
        return self._weights

    def _fetch(self, place: int) -> ParameterSlice:
        part: ParameterSlice = self._data.cluster.run(lambda: [self._current()[place]])[0]
        return part

    def _take_snapshot(self) -> None:
        """A range at a time. Until all have come, the last snapshot must stay as it is."""
        new, slot_count = None, self._model.parameters.slot_count
        for place, slots in enumerate(self._slots):
            part = self._fetch(place)
            new = new or ranges.blank(part.settings, slot_count, self._temp_dir)
            new.table[with_bias(slots)] = part.table
        assert new is not None
        self._model.parameters = new
        # They go up again, because Dask remembers every task that led to a result that it holds.
        self._done, self._weights = [], []
