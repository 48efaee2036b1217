"""The events that a model in use has been told of, and the derived numbers of its requests."""

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ctrlr import limits
from ctrlr.config.common import Resources
from ctrlr.config.encode import DataOptions, column_key
from ctrlr.data.block import Block, Learned, RowSpec
from ctrlr.errors import DataError
from ctrlr.features.dataset import Data, inputs_in
from ctrlr.features.encoder import Encoder
from ctrlr.features.featurizer import Featurizer
from ctrlr.features.hashing import table_of
from ctrlr.features.indexing import Entries
from ctrlr.features.learned.kernels import read_row
from ctrlr.features.live import counters
from ctrlr.features.live.counters import ARRIVED, FELL_BACK, NEVER, QUEUED, TIME, Counters, Snapshot
from ctrlr.features.live.derived import DERIVED_INDEX, Derivation, put_standings
from ctrlr.features.live.replay import EVENT, IDENTITY, records_of
from ctrlr.io import arrow as pa
from ctrlr.io.reader import TableReader
from ctrlr.io.tables.batch import Batch
from ctrlr.runtime.arrays import GOLDEN, Array
from ctrlr.runtime.binding import Bound, bind, bound_arguments
from ctrlr.runtime.jit import i64, inline, kernel, u64

_EVENTS = RowSpec(fields=True, identified=True, quiet=True, learned=Learned.NEVER)
_READING = DataOptions(resources=Resources(threads=1))


class FeedStatus(NamedTuple):
    is_stale: bool  # no event has come for too long, or the last request had to do without
    idle_seconds: float


class Feed:
    """Threads may share it. With counters and a lock that are theirs, so may processes."""

    def __init__(self, encoder: Encoder, state: Counters | None = None, lock: Any = None) -> None:
        self._encoder, self.how = encoder, encoder.derivation
        self.takes_events, self.is_live = bool(encoder.options.live), bool(encoder.options.recent)
        self._featurizer: Featurizer | None = None
        self.start = encoder.history.snapshots[-1] if encoder.history.snapshots else None
        size = limits.LIVE_KEYS if self.is_live else counters.FEWEST_KEYS
        self.state, self.lock = state or Counters.new(self.start, size), lock or threading.Lock()

    def prepare(self, times: Array) -> None:
        """Under the lock, before rows of these times are scored."""

    def observe(self, data: Data, digest: int = 0) -> int:
        """Count all of these impressions or none, and return how many were news.

        Where equal events are common, only a message with the same `digest` is a repeat.
        """
        if self.how is None or not self.is_live:
            return 0
        name, blocks = self._read(self._completed(data))
        with self.lock:
            newest = max(_now(), self.state.counted_until, self.state.header[counters.FLOOR])
        parts, first, end = [], 1, EVENT + counters.KEYS + len(self.how.live.tags)
        for block in blocks:
            parts.append(records := records_of(self.how, block)[: block.rows, :end])
            times = records[:, EVENT + TIME]
            for bad, cause in (
                (times <= NEVER, "it has no time."),
                (times > newest + counters.FAR_AHEAD, "it is dated more than 30 days ahead."),
            ):
                if bad.any():
                    raise DataError(cause, f"{name}, row {first + bad.argmax()}")
            first += block.rows
        records = np.concatenate(parts)
        identities = records[:, IDENTITY].copy()
        if self._encoder.history.has_twins:
            places = np.arange(len(records), dtype=np.uint64) + np.uint64(digest)
            identities = (places * GOLDEN).view(np.int64) * bool(digest and len(records) > 1)
        with self.lock:
            self.state.header[[ARRIVED, FELL_BACK]] = _now(), False
            return counters.observe_all(self.state, records[:, EVENT:].copy(), identities)

    def _read(self, data: Data) -> tuple[str, list[Block]]:
        """Making a featurizer takes longer than a few events do, so the last one is tried first."""

        def read(featurizer: Featurizer) -> tuple[str, list[Block]]:
            def encode(batch: Batch) -> Block:
                return featurizer.block(batch, featurizer.check(batch), table_of(None))

            reader = TableReader(data, _READING, featurizer.wanted, quiet=True)
            blocks = list(reader.map(encode, featurizer.infer_time_format))
            self._featurizer = featurizer
            return reader.name, blocks

        if self._featurizer is not None:
            with contextlib.suppress(DataError):  # these may write their times in another way
                return read(self._featurizer)
        options = self._encoder.options  # only the first label is counted
        others = {*options.outputs[1:], *options.delays.values()}
        options = options.replace(labels=(), delay=(), value=None, drop=(*options.drop, *others))
        encoder = dataclasses.replace(self._encoder, options=options)
        return read(Featurizer(encoder, _EVENTS, encoder.positive_label, None))

    def _completed(self, data: Data) -> Data:
        """An event in memory needs only its time, its label and the columns that are followed."""
        if inputs_in(data):
            return data
        table: Any = data
        options = self._encoder.options
        needed = [options.time, options.weight, options.candidates, *sum(options.recent, ())]
        keys = {name: each.key for each in self._encoder.tables for name in each.names}
        needed += [keys.get(name or "") for name in needed]
        taken = {column_key(name) for name in (*table.column_names, *needed) if name}
        spare = [part.column for part in self._encoder.parts] + [options.group or ""]
        spare += [each.key for each in self._encoder.tables]
        for name in dict.fromkeys(filter(None, spare)):
            if taken.isdisjoint([column_key(name), column_key(name.partition(".")[0])]):
                table = table.append_column(name, pa.nulls(len(table)))
        return table

    def snapshot(self) -> Snapshot:
        assert self.how is not None
        with self.lock:
            return self.state.snapshot(self.how.live.delay + self.how.live.patience * 1e6)

    def status(self) -> FeedStatus | None:
        if self.how is None or not self.is_live:
            return None
        header = self.state.header.tolist()
        idle = max(_now() - max(header[ARRIVED], header[counters.FLOOR]), 0) / 1e6
        is_overdue = idle > self.how.live.delay / 1e6 + self.how.live.patience
        return FeedStatus(is_overdue or bool(header[FELL_BACK]), idle)


class StoredFeed(Feed):
    """What the model itself knows. No call may leave a trace that a later one would see."""

    def prepare(self, times: Array) -> None:
        if self.start is not None and self.how is not None:
            drained = self.state.header[QUEUED] < len(self.start.queue)
            if drained and times[times > NEVER].min(initial=-NEVER) < self._settled:
                self.state.restore(self.start)

    @property
    def _settled(self) -> int:
        assert self.how is not None
        return self.state.counted_until + self.how.live.delay


def _now() -> int:
    return time.time_ns() // 1000


class DerivedSpace(NamedTuple):
    times: Array  # of the context, and then of each row
    lists: Array  # each row's, from 0 on
    numbers: Array  # [rows, derived fields]
    sums: Array
    field_keys: Array  # [2, fields]: of the context, and of one row
    field_numbers: Array
    keys: Array  # by counter
    overall: Array


def bound_deriver(
    feed: Feed, found: Entries, times: Array
) -> tuple[Entries, DerivedSpace, Callable[[int], bool]]:
    """Like `found`, with each candidate's derived numbers, and a function that fills it from that
    many. It returns False if `found` needs to be larger."""
    assert feed.how is not None
    how, rows, width = feed.how, len(times) - 1, len(feed.how.fields)
    out = Entries(*map(np.zeros_like, found))
    space = DerivedSpace(
        times,
        np.zeros(rows, np.int64),
        np.zeros((rows, width), np.float32),
        np.zeros((3, rows, width)),
        np.zeros((2, how.first_field), np.uint64),
        np.zeros((2, how.first_field), np.float32),
        np.zeros(len(how.live.tags), np.int64),
        np.zeros(3),
    )
    put = bind(_put_derived, (how, feed.state, found, out, space), 0, 0)

    def derive(count: int) -> bool:
        with feed.lock if feed.is_live else contextlib.nullcontext():
            feed.prepare(times[1 : count + 1])
            return bool(put(count, _now() + counters.DAY))  # a time without a zone may be ahead

    return out, space, derive


@kernel
def _put_derived(
    fixed: Bound[tuple[Derivation, Counters, Entries, Entries, DerivedSpace]],
    count: int,
    newest: int,
) -> bool:
    how, state, found, out, space = bound_arguments(fixed)
    numbers, keys, own = space.numbers, space.field_keys, space.field_numbers
    width, is_fresh = numbers.shape[1], False
    if found.offsets[count + 1] + count * width > len(out.indices):
        return False
    read_row(found, 0, keys[0], own[0])
    for row in range(count):
        read_row(found, row + 1, keys[1], own[1])
        for place in range(width):
            numbers[row, place] = math.nan
        for place, field in enumerate(how.compared):
            numbers[row, 1 + place] = own[i64(math.isnan(own[0, field])), field]
        now = space.times[row + 1]
        if how.live_count and now > NEVER and (not row or now != space.times[row]):
            is_fresh = counters.is_plausible(state, how.live, now, newest)
            is_fresh = is_fresh and counters.catch_up(state, how.live, now, space.overall)
            state.header[FELL_BACK] = not is_fresh
        if is_fresh and now > NEVER:
            for field in range(how.first_field):
                keys[1, field] += keys[0, field]
            counters.put_keys(how.live, keys[1], space.keys)
            live = numbers[row, how.first_live :]
            counters.put_features(state, how.live, now, space.keys, space.overall, live)
    put_standings(how, space.lists[:count], space.sums, numbers)
    end = out.offsets[1] = _copy(found, 0, out, i64(0))
    for row in range(count):
        end = _copy(found, row + 1, out, end)
        for place in range(width):
            at = u64(end + place)
            out.indices[at], out.values[at] = DERIVED_INDEX, numbers[row, place]
            out.fields[at] = how.first_field + place
        end = out.offsets[row + 2] = end + width
    return True


@inline
def _copy(found: Entries, row: int, out: Entries, end: int) -> int:
    for entry in range(u64(found.offsets[row]), u64(found.offsets[row + 1])):
        at = u64(end)
        out.indices[at], out.values[at] = found.indices[entry], found.values[entry]
        out.fields[at] = found.fields[entry]
        end += 1
    return end
