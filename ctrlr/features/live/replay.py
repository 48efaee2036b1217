"""A log's rows with their derived numbers, whatever their order.

The blocks wait in a spool while the little that matters of each row is sorted by time, and then
back. A row is there twice: to be scored at its time, and to be counted a delay later.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from ctrlr.config.common import Resources
from ctrlr.data.block import Block, Targets
from ctrlr.data.windows import Spool, with_entries
from ctrlr.features.learned.transform import keys_and_numbers
from ctrlr.features.live import counters
from ctrlr.features.live.counters import (
    FEW_EVENTS,
    FLOOR,
    KEYS,
    NEVER,
    TIME,
    Counters,
    LivePlan,
    Snapshot,
)
from ctrlr.features.live.derived import DERIVED_INDEX, Derivation, LiveHistory, stand_in_lists
from ctrlr.io.sorting import KeyedRows, Pile, Sorter
from ctrlr.metrics.ranking import run_starts
from ctrlr.runtime.arrays import GOLDEN, Array
from ctrlr.runtime.jit import kernel

# In a record. Its turn is twice a time, plus 1 if it is to be scored. An event follows these, and
# then the bits of the compared numbers.
TURN, _LIST, NUMBER, IDENTITY, EVENT = range(5)
_ROWS_FOR_TWINS, _TWIN_SHARE = 1 << 18, 0.05
_HOUR = 3600 * 10**6
_LEAP, _STRAY_SHARE = 4 * _HOUR, 0.01
_AHEAD = 4  # records
_LEAST_PATIENCE, _USUAL_GAPS = 600.0, 0.999


def records_of(how: Derivation, block: Block, first: int = 0) -> Array:
    """Those to be scored, and then those of the rows that have a label and a time."""
    targets, places = block.targets, np.arange(first, first + block.rows)
    field_keys, numbers = keys_and_numbers(block, how.fields.stop)
    times = np.full(block.rows, NEVER) if targets.times is None else targets.times.clip(NEVER)
    lists = places if targets.groups is None else targets.groups.view(np.int64)
    keys, identities = how.keys_and_identities(field_keys, _others(targets, times))
    events = counters.new_events(times, targets.dense_weights, targets.clicked, keys)
    compared = numbers[:, how.compared].astype(np.float64).view(np.int64)
    scored = np.column_stack([2 * times + 1, lists, places, identities, events, compared])
    counts = (times > NEVER) & (targets.dense_weights > 0) & ~np.isnan(targets.labels)
    counted = scored[counts & (how.live_count > 0)]
    counted[:, TURN] += 2 * how.live.delay - 1
    return np.concatenate([scored, counted])


def _others(targets: Targets, times: Array) -> Array:
    ids = times.view(np.uint64) if targets.ids is None else targets.ids
    return ids if targets.groups is None else np.asarray(ids * GOLDEN + targets.groups)


@kernel
def replay_records(
    state: Counters,
    plan: LivePlan,
    records: Array,
    last: int,
    overall: Array,
    out: Array,
    first: int,
) -> int:
    """The records are in turn, and no row after `last` counts. Each that is scored gets its live
    features from column `first` on, unless the feed is stale. Returns how many those are."""
    row, end = 0, EVENT + KEYS + len(plan.tags)
    for number, record in enumerate(records):
        if number + 2 * _AHEAD < len(records):
            far, near = records[number + 2 * _AHEAD], records[number + _AHEAD]
            counters.prefetch_keys(state, far[EVENT + KEYS : end], far[IDENTITY])
            counters.prefetch_cells(state, near[EVENT + KEYS : end], not near[TURN] & 1)
        event = record[EVENT:end]
        if record[TURN] & 1:
            if event[TIME] <= last and counters.catch_up(state, plan, event[TIME], overall):
                counters.put_features(
                    state, plan, event[TIME], event[KEYS:], overall, out[row, first:]
                )
            row += 1
        elif event[TIME] <= last:
            counters.observe(state, event, record[IDENTITY], event[TIME] + plan.delay <= last)
    return row


class LogReplay:
    """A row sees the newest snapshot that is no newer than itself, and the log's events since.

    It `learns` from training rows, and `extends` the history by held-out ones.
    """

    def __init__(
        self, how: Derivation, history: LiveHistory, learns: bool = False, extends: bool = False
    ) -> None:
        self.stale_rows = 0
        self._how, self._history, self._learns, self._extends = how, history, learns, extends
        self._earliest, self.misdated = -NEVER, 0
        self._hours: list[Array] = []  # rows of (an hour's last time, its rows)
        self._gaps, self._previous = np.zeros(64, np.int64), NEVER

    def __call__(self, blocks: Iterable[Block], resources: Resources) -> Iterator[Block]:
        how, small = self._how, resources.replace(memory=resources.memory // 8)
        with (
            Spool[Block](small) as spool,
            contextlib.closing(Sorter(resources.replace(memory=4 * small.memory))) as by_turn,
            contextlib.closing(Sorter(resources.replace(memory=4 * small.memory))) as by_place,
        ):
            identities = []
            for block in blocks:
                records = records_of(how, block, spool.row_count)
                if spool.row_count < _ROWS_FOR_TWINS:
                    identities.append(records[: block.rows, IDENTITY].copy())
                self._note_times(records[: block.rows, EVENT + TIME])
                spool.append(block)
                by_turn.add(_keyed(records))
            if self._learns and not self._history.snapshots:
                first = np.concatenate(identities)[:_ROWS_FOR_TWINS]
                self._history.has_twins = len(np.unique(first)) < (1 - _TWIN_SHARE) * len(first)
            for places, numbers in self._replayed(by_turn.in_order(_in_turn)):
                by_place.add(KeyedRows(np.column_stack([places, places]), _as_records(numbers)))
            pieces = by_place.in_order(lambda pile: pile.sorted().records[0].flatten().to_tensor())
            held = np.empty(0, np.float32)
            for block in spool:
                while len(held) < (size := block.rows * len(how.fields)):
                    held = np.concatenate([held, np.asarray(next(pieces))])
                yield with_entries(block, DERIVED_INDEX, how.fields, held[:size])
                held = held[size:]
            pieces.close()

    def _note_times(self, times: Array) -> None:
        times = np.sort(times[times > NEVER])
        self._earliest = int(times.min(initial=self._earliest))
        ends = np.flatnonzero(np.diff(times // _HOUR, append=NEVER))
        self._hours.append(np.column_stack([times[ends], np.diff(ends, prepend=-1)]))

    def _last_time(self) -> int:
        """Stored counters leave out a few rows that are hours past all others: if those are
        misdated, every real event until then would seem to be counted already."""
        hours = np.concatenate(self._hours)
        if not len(hours):
            return NEVER
        times, rows = hours[hours[:, 0].argsort()].T
        later = rows.sum() - rows.cumsum()
        leaps = (np.diff(times) > _LEAP) & (later[:-1] <= _STRAY_SHARE * rows.sum())
        place = np.append(leaps & (self._learns or self._extends), True).argmax()
        self.misdated = int(later[place])
        return int(times[place])

    def _replayed(self, piles: Iterable[Array]) -> Iterator[tuple[Array, Array]]:
        """The places of some rows in the log, and their derived numbers."""
        how, history, overall = self._how, self._history, np.empty(3)
        last = self._last_time()
        coming = [each for each in history.snapshots if each.clock > self._earliest]
        passed: Sequence[Snapshot] = history.snapshots[: len(history.snapshots) - len(coming)]
        state = Counters.new(passed[-1] if passed else None)
        is_newest = all(each.clock < last for each in coming)
        coming = [each for each in coming if each.clock < last]
        for records in piles:
            scored = records[records[:, TURN] & 1 > 0]
            numbers, done = np.full((len(scored), len(how.fields)), math.nan, np.float32), 0
            records[:, IDENTITY] *= not history.has_twins
            while how.live_count and len(records):
                turn = 2 * coming[0].clock + 3 if coming else -2 * NEVER
                cut = records[:, TURN].searchsorted(turn)
                done += replay_records(
                    state, how.live, records[:cut], last, overall, numbers[done:], how.first_live
                )
                if len(records := records[cut:]):
                    state = Counters.new(coming.pop(0))
                    state.header[FLOOR] += 1
            compared = scored[:, scored.shape[1] - len(how.compared) :]
            numbers[:, 1 : how.first_live] = compared.view(float)
            lists = np.cumsum(run_starts(scored[:, TURN]) | run_starts(scored[:, _LIST])) - 1
            sums = np.empty((3, lists.max(initial=0) + 1, numbers.shape[1] * bool(how.first_live)))
            stand_in_lists(how, lists, sums, numbers)
            self.stale_rows += int(np.isnan(numbers[:, -1]).sum()) * (how.live_count > 0)
            self._note_gaps(scored[:, EVENT + TIME])
            yield scored[:, NUMBER], numbers
        if how.live_count and is_newest and (self._learns or self._extends):
            kept = () if self._learns else history.snapshots[:1]
            if state.header[counters.CLOCK] > (kept[0].clock if kept else NEVER):
                history.snapshots = (*kept, state.snapshot())
        if self._learns and (self._gaps.sum() >= FEW_EVENTS or history.patience == math.inf):
            usual = int(self._gaps.cumsum().searchsorted(_USUAL_GAPS * self._gaps.sum()))
            history.patience = max(_LEAST_PATIENCE, 2 * 2**usual / 1e6)

    def _note_gaps(self, times: Array) -> None:
        """By their bits. They tell how long a silence is still ordinary."""
        times = np.append(self._previous, times)
        gaps, self._previous = np.diff(times[times > NEVER]), int(times[-1])
        self._gaps += np.bincount(np.frexp(gaps[gaps > 0])[1], minlength=len(self._gaps))


def _keyed(records: Array) -> KeyedRows:
    return KeyedRows(records, pa.record_batch([pa.nulls(len(records))], ["none"]))


def _in_turn(pile: Pile) -> Array:
    return pile.keys.take(np.lexsort(pile.keys.T[[NUMBER, _LIST, TURN]]), axis=0)


def _as_records(numbers: Array) -> object:
    flat = pa.Array.from_buffers(pa.float32(), numbers.size, [None, pa.py_buffer(numbers)])
    return pa.record_batch([pa.FixedSizeListArray.from_arrays(flat, numbers.shape[1])], ["numbers"])
