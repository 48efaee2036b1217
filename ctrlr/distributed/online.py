"""Epochs of online learning on a cluster, as the client leads them."""

import dataclasses
import functools
import time

from ctrlr.distributed import snapshots
from ctrlr.distributed.data import ShardedData
from ctrlr.distributed.homes import Ref
from ctrlr.distributed.ranges import Ranges, span_of
from ctrlr.distributed.round import Round, Tally, plan_round
from ctrlr.metrics.results import Metrics
from ctrlr.models.trained import Checkpoint, History, TrainedModel
from ctrlr.training.callbacks import Callbacks

_ROUNDS = 16  # in an epoch, unless a shard's round would then have fewer or more rows than these:
_FEWEST_ROWS, _MOST_ROWS = 64, 1 << 22
_SNAPSHOT_SECONDS = 300


def round_count(largest_shard: int) -> int:
    return max(1, min(_ROUNDS, largest_shard // _FEWEST_ROWS), -(-largest_shard // _MOST_ROWS))


class Rounds:
    """The workers hold the model, and the client's is a snapshot of it, taken between rounds.

    If a worker is lost with its range, the rounds since the snapshot are repeated.
    """

    def __init__(
        self, model: TrainedModel, data: ShardedData, callbacks: Callbacks, temp_dir: str | None
    ) -> None:
        self._model, self._data, self._callbacks, self._temp_dir = model, data, callbacks, temp_dir
        self._count = round_count(max(data.row_counts))
        self._ranges = Ranges(data, self._count)
        self._slots = snapshots.add_features(model, self._ranges.ids(), temp_dir)
        self._done: list[Round] = []  # since the snapshot
        self._weights: list[Ref] = []  # each range's, after those rounds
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
            if due or self._callbacks.needs_model(rows):
                self._take_snapshot()
                self._model.history.rows += rows * (at.epoch == 1)
                self._model.history.penalty_rows = this.history.penalty_rows
                vars(at).update(vars(ahead))
                saved_at = time.monotonic()
                self._callbacks.on_rows(rows)
            stage, detail = f"epoch {at.epoch}", f"loss {ahead.mean_loss:.4f}"
            self._callbacks.progress(stage, ahead.rows, ahead.window / self._count, detail)
        self._model.history.passes += 1
        return {}

    def salvage(self) -> bool:
        """Whether there is anything to save. An epoch that was being validated is not over."""
        at = self._model.checkpoint
        if at is not None and at.window == self._count:
            self._model.history.passes -= 1
        return True

    def _next_round(self, at: Checkpoint, ahead: Checkpoint) -> Round:
        model, history, number = self._model, self._model.history, ahead.window
        rows = sum(len(span_of(each, number, self._count)) for each in self._data.row_counts)
        divisor = history.rows  # of --l2-sum and --l1-sum
        if at.epoch == 1:
            # Penalties that are not decay must grow evenly, or the merge would misjudge them.
            evenly = not (model.optimizer.counts_steps or model.optimizer.self_tuning)
            divisor += (self._data.seen.rows if evenly else ahead.rows + rows) - at.rows
        counted = History(divisor, passes=history.passes, penalty_rows=divisor)
        counted.epochs = [{}] * (at.epoch - 1)
        return Round(number, rows, counted, history.picked if at.epoch == 1 else ())

    def _run(self, this: Round) -> Tally:
        after: list[Ref] = []

        def lay_out() -> list[Ref]:
            after.clear()
            after.extend(self._submit(this, self._current()))
            return after[:1]

        tally: Tally = self._data.cluster.run(lay_out, "round")[0]
        self._weights = after[1:]
        self._done.append(this)
        return tally

    def _submit(self, this: Round, weights: list[Ref]) -> list[Ref]:
        ranges = self._ranges
        plan = functools.partial(plan_round, this, ranges.shards, weights, ranges.indexes())
        return self._data.cluster.submit_plan(self._data.homes, plan)

    def _current(self) -> list[Ref]:
        """Within a step: the weights after the rounds that are done."""
        rosters = self._data.cluster.rosters
        if not self._weights or self._roster != len(rosters):
            self._weights = []
            weights = self._ranges.upload(self._model.parameters, self._slots)
            for each in self._done:
                weights = self._submit(each, weights)[1:]
            self._weights, self._roster = weights, len(rosters)
        return self._weights

    def _take_snapshot(self) -> None:
        cluster, model = self._data.cluster, self._model
        model.parameters = snapshots.gathered(
            model.parameters,
            self._slots,
            lambda place: cluster.run(lambda: [self._current()[place]])[0],
            self._temp_dir,
        )
        # They go up again, because Dask remembers every task that led to a result that it holds.
        self._done, self._weights = [], []
