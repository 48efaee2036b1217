"""Rounds of online learning: each shard learns some of its rows, and the results are merged."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctrlr.data.feature_map import FeatureMap
from ctrlr.data.windows import Window
from ctrlr.distributed.cluster import Task, received
from ctrlr.distributed.data import ShardedData
from ctrlr.distributed.merging import ModelUpdate, absorb, merge, update_of
from ctrlr.distributed.reading import HeldShard
from ctrlr.distributed.slices import ParameterSlice, touched_ids, with_bias
from ctrlr.metrics.results import Metrics
from ctrlr.models.trained import Checkpoint, History, TrainedModel
from ctrlr.optim.base import Rates
from ctrlr.runtime.arrays import Array
from ctrlr.training.callbacks import Callbacks
from ctrlr.training.learner import Learner

_ROUNDS = 16  # in an epoch, unless a shard's round would then have fewer or more rows than these:
_FEWEST_ROWS, _MOST_ROWS = 64, 1 << 22


def round_count(largest_shard: int) -> int:
    return max(1, min(_ROUNDS, largest_shard // _FEWEST_ROWS), -(-largest_shard // _MOST_ROWS))


@dataclass(frozen=True)
class Assignment:
    """A shard's round."""

    span: range
    share: float  # of the round's rows
    number: int  # unlike any other in the epoch; it seeds the shuffle
    parameter_slice: ParameterSlice
    history: History


def learn(held: HeldShard, assignment: Assignment) -> ModelUpdate:
    parameters = assignment.parameter_slice.parameters()
    history = dataclasses.replace(assignment.history)
    learner = Learner(TrainedModel(parameters, FeatureMap(), history))
    loss = weight = 0.0
    for place, piece in enumerate(held.rows(assignment.span)):
        rows, order = learner.begin(Window(piece, 0), assignment.number << 20 | place)
        weight += float(rows.weights.sum(dtype=np.float64))
        loss = learner.learn(rows, order, loss)
    start, ids = assignment.parameter_slice.table, held.touched(assignment.span).ids
    return update_of(parameters, start, ids, assignment.share, loss, weight)


class Rounds:
    """The model stays on the client, and changes only when a round is complete."""

    def __init__(self, model: TrainedModel, data: ShardedData, callbacks: Callbacks) -> None:
        self._model, self._data, self._callbacks = model, data, callbacks
        self._count = round_count(max(data.row_counts.values()))

    def __call__(self, at: Checkpoint) -> Metrics:
        model, history = self._model, self._model.history
        ids = None
        while at.window < self._count:
            spans = self._spans(at.window)
            rows = sum(map(len, spans.values()))
            if ids is None:
                ids = self._run(lambda: self._ask_ids(at.window))
            known = history.rows + rows * (at.epoch == 1)
            divisor = known  # of --l2-sum and --l1-sum
            if not model.optimizer.counts_steps and at.epoch == 1:
                # Its penalties are not decay, and its merge needs them to grow evenly.
                divisor = history.rows - at.rows + self._data.seen.rows
            model.parameters.set_rates(Rates.at(model.options, history.passes, divisor))
            counted = History(rows=divisor, passes=history.passes, penalty_rows=divisor)
            update, *ids = self._round(at.window, spans, ids, counted)
            absorb(
                model.parameters, with_bias(self._slots(update.ids[1:])), update, rows, len(spans)
            )
            history.rows, history.penalty_rows = known, divisor
            at.window, at.rows = at.window + 1, at.rows + rows
            at.loss, at.weight = at.loss + update.loss, at.weight + update.weight
            self._callbacks.on_rows(rows)
            detail = f"loss {at.mean_loss:.4f}"
            self._callbacks.progress(f"epoch {at.epoch}", at.rows, at.window / self._count, detail)
        history.passes += 1
        return {}

    def salvage(self) -> bool:
        """Whether there is anything to save. An epoch that was being validated is not over."""
        at = self._model.checkpoint
        if at is not None and at.window == self._count:
            self._model.history.passes -= 1
        return self._model.parameters.steps > 0

    def _spans(self, number: int) -> dict[int, range]:
        """Each shard gives the same share of its rows, so that all end together."""
        spans = {
            shard: range(rows * number // self._count, rows * (number + 1) // self._count)
            for shard, rows in self._data.row_counts.items()
        }
        return {shard: span for shard, span in spans.items() if span}

    def _ask_ids(self, number: int) -> list[Task]:
        spans = self._spans(number) if number < self._count else {}
        return [self._data.submit(shard, touched_ids, span) for shard, span in spans.items()]

    def _round(
        self, number: int, spans: dict[int, range], ids: list[Array], history: History
    ) -> list[Any]:
        """The merged update, and then the features that each shard will touch next."""
        model, data = self._model, self._data
        rows = sum(map(len, spans.values()))
        assignments = {}
        for (shard, span), touched in zip(spans.items(), ids, strict=True):
            slots = self._slots(touched)
            parameter_slice = ParameterSlice.of(model.parameters, slots)
            assignments[shard] = Assignment(
                span, len(span) / rows, number << 12 | shard, parameter_slice, history
            )

        def lay_out() -> list[Task]:
            updates = [data.submit(shard, learn, each) for shard, each in assignments.items()]
            return [data.cluster.reduce(merge, updates), *self._ask_ids(number + 1)]

        return self._run(lay_out)

    def _slots(self, ids: Array) -> Array:
        features, slots = self._model.features, np.empty(len(ids), np.uint32)
        features.add(received(ids), slots)
        self._model.parameters.add_features(features.ids)
        return slots

    def _run(self, lay_out: Callable[[], list[Task]]) -> list[Any]:
        with self._callbacks.between_steps():
            return self._data.cluster.run(lay_out)
