"""Counters of impressions and clicks that decay in time, for training, replays and servers alike.

They lie in one buffer of a fixed size, which processes can share. An event waits in a queue until
a row is scored that is a delay newer, so one that is dated far ahead never comes to count.
Times are in microseconds since 1970. Models freeze these rules.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from ctrlr import limits
from ctrlr.features.fields import LIVE_FEATURES, PAIR_FEATURES
from ctrlr.features.learned.counts import counter_key, smoothed_rate
from ctrlr.runtime.arrays import Array, reserved
from ctrlr.runtime.intrinsics import prefetch
from ctrlr.runtime.jit import f64, i64, inline, kernel, subroutine, u64

NEVER = -(1 << 61)
TAG_MASK = 0xFFFF  # the bits of a key that are its counter's tag
DAY = 86_400 * 10**6
FAR_AHEAD = 30 * DAY  # a few rows that are so far past all others have a wrong date
FEW_EVENTS = 100
# In the header. The floor is the time before which events are in the counts already. A server notes
# when the last event came, whether the last request did without, and what kind of event it counts.
QUEUED, CLOCK, FLOOR, ARRIVED, FELL_BACK, KIND = range(6)
_HEADER = 16
# In a cell: two times in seconds, and then the impressions and clicks for each half-life.
FIRST, LAST, _SUMS, CELL = 0, 1, 2, 8
_HALF_LIVES = (86_400.0, 7200.0, 900.0)
# In a waiting event: its time, the bits of its impressions and its clicks, and then its keys.
TIME, _SHOWN, _CLICKED, KEYS = range(4)
EVENT = KEYS + limits.FOLLOWED
FEWEST_KEYS = _WAYS = 8  # cells in which a key may lie
_PRIOR_CLICKS = 1.0  # what the overall rate is worth, for that of a value
_OLDEST = 3 * 86_400.0  # seconds. Beyond it, an age would tell only how long the log is.
_SINGLE_FEATURES = len(LIVE_FEATURES)


class Snapshot(NamedTuple):
    """Counters as a model stores them."""

    clock: int  # the time of the newest event
    keys: Array
    cells: Array  # one for each key, and then that of all events
    queue: Array


class LivePlan(NamedTuple):
    counters: Array  # [counters, 3]: the fields of each, and then −1
    tags: Array  # of each
    delay: int
    patience: float  # seconds without an event, beyond the delay, after which the feed is stale


class Counters(NamedTuple):
    header: Array
    keys: Array  # 0 for a cell that is free
    cells: Array  # [keys + 1, CELL]
    queue: Array  # [events, EVENT], a heap by time
    seen: Array  # the ids of the latest events, with the label in the lowest bit

    @staticmethod
    def words(size: int = limits.LIVE_KEYS) -> list[int]:
        """In each array."""
        return [_HEADER, size, (size + 1) * CELL, min(size, limits.WAITING_EVENTS) * EVENT, size]

    @classmethod
    def within(cls, buffer: Array, size: int = limits.LIVE_KEYS) -> Self:
        parts = np.split(buffer.view(np.int64), np.cumsum(cls.words(size))[:-1])
        header, keys, cells, queue, seen = parts
        return cls(
            header, keys, cells.view(float).reshape(-1, CELL), queue.reshape(-1, EVENT), seen
        )

    @classmethod
    def new(cls, start: Snapshot | None = None, size: int = limits.LIVE_KEYS) -> Self:
        made = cls.within(reserved(sum(cls.words(size)), np.int64), size)
        made.header[[CLOCK, FLOOR]] = NEVER
        if start is not None:
            made.restore(start)
        return made

    @property
    def counted_until(self) -> int:
        return round(self.cells[-1, LAST] * 1e6) if self.cells[-1, _SUMS] else NEVER

    def snapshot(self, leap: float = math.inf) -> Snapshot:
        """Its clock leaves out the waiting events that come after such a `leap`."""
        used, queue = np.flatnonzero(self.keys), self.queue[: self.header[QUEUED]].copy()
        known = max(self.counted_until, self.header[FLOOR])
        times = np.sort(np.append(queue[:, TIME].clip(known), known))
        clock = int(times[np.append(np.diff(times) > leap, True).argmax()])
        return Snapshot(clock, self.keys[used], self.cells[np.append(used, -1)], queue)

    def restore(self, stored: Snapshot) -> None:
        self.keys[:], self.cells[-1] = 0, stored.cells[-1]
        self.header[[QUEUED, CLOCK, FLOOR]] = 0, stored.clock, stored.clock
        _take(self, *(each.copy() for each in stored[1:]))

    def merge(self, older: Snapshot) -> None:
        """Take the cells that it lacks or has from earlier. Waiting events would count twice."""
        _take(self, older.keys.copy(), older.cells.copy(), older.queue[:0].copy())


@kernel
def _take(state: Counters, keys: Array, cells: Array, queue: Array) -> None:
    for number, key in enumerate(keys):
        cell = state.cells[_cell_for(state, key, cells[number, LAST])]
        if not cell[_SUMS] or cell[LAST] < cells[number, LAST]:
            for place in range(CELL):
                cell[place] = cells[number, place]
    for event in queue:
        _push(state, event)
        state.header[CLOCK] = max(state.header[CLOCK], event[TIME])


@inline
def put_keys(plan: LivePlan, field_keys: Array, keys: Array) -> None:
    """For each counter, from the key of each field's value."""
    for counter in range(len(plan.tags)):
        key = counter_key(plan.tags[counter], plan.counters[counter], field_keys)
        keys[counter] = i64(key & ~u64(TAG_MASK)) | plan.tags[counter]


@inline
def _first_way(places: Array, key: int) -> int:
    return (key >> 16) & (len(places) - _WAYS)


@inline
def _find(state: Counters, key: int) -> int:
    first = _first_way(state.keys, key)
    for place in range(first, first + _WAYS):
        if state.keys[u64(place)] == key:
            return place
    return -1


@subroutine
def _cell_for(state: Counters, key: int, now: float) -> int:
    """A new key takes the place of the one that was least seen in the last days."""
    chosen = _find(state, key)
    if chosen < 0:
        first, least = _first_way(state.keys, key), math.inf
        chosen = first
        for place in range(first, first + _WAYS):
            if not state.keys[place]:
                chosen = place
                break
            shown = state.cells[place, _SUMS] * _decay(now - state.cells[place, LAST], 0)
            if shown < least:
                chosen, least = place, shown
        state.keys[chosen] = key
        for place in range(CELL):
            state.cells[chosen, place] = 0
    return chosen


@inline
def prefetch_keys(state: Counters, keys: Array, identity: int) -> None:
    for key in keys:
        prefetch(state.keys, _first_way(state.keys, key))
    prefetch(state.seen, _first_way(state.seen, identity))


@inline
def prefetch_cells(state: Counters, keys: Array, to_count: bool) -> None:
    """A new key that is counted looks at all the cells that it may take."""
    for key in keys:
        place = _find(state, key)
        if place >= 0:
            prefetch(state.cells, CELL * place)
        elif to_count:
            for way in range(_WAYS):
                prefetch(state.cells, CELL * (_first_way(state.keys, key) + way))


@inline
def _decay(seconds: float, scale: int) -> float:
    return math.exp(max(-max(seconds, 0.0) * (math.log(2) / _HALF_LIVES[scale]), -200.0))


@inline
def _add(cell: Array, now: float, shown: float, clicked: float) -> None:
    """The sums are as of the cell's last event, whatever the order in which events came."""
    if not cell[_SUMS]:
        cell[FIRST] = cell[LAST] = now
    for scale in range(len(_HALF_LIVES)):
        factor, place = _decay(abs(now - cell[LAST]), scale), _SUMS + 2 * scale
        old, new = (factor, 1.0) if now >= cell[LAST] else (1.0, factor)
        cell[place] = cell[place] * old + shown * new
        cell[place + 1] = cell[place + 1] * old + clicked * new
    cell[FIRST], cell[LAST] = min(cell[FIRST], now), max(cell[LAST], now)


@subroutine
def _count(state: Counters, event: Array) -> None:
    now = event[TIME] / 1e6
    shown = np.int64(event[_SHOWN]).view(np.float64)
    clicked = np.int64(event[_CLICKED]).view(np.float64)
    _add(state.cells[-1], now, shown, clicked)
    for key in event[KEYS:]:
        if key:
            _add(state.cells[_cell_for(state, key, now)], now, shown, clicked)


@inline
def _put_event(queue: Array, place: int, event: Array) -> None:
    for column in range(EVENT):
        queue[u64(place), column] = event[column] if column < len(event) else 0


@subroutine
def _push(state: Counters, event: Array) -> None:
    if state.header[QUEUED] >= len(state.queue):
        _count_oldest(state)
    place = i64(state.header[QUEUED])
    while place and state.queue[(place - 1) >> 1, TIME] > event[TIME]:
        _put_event(state.queue, place, state.queue[(place - 1) >> 1])
        place = (place - 1) >> 1
    _put_event(state.queue, place, event)
    state.header[QUEUED] += 1


@subroutine
def _count_oldest(state: Counters) -> None:
    queue, place, last = state.queue, 0, state.header[QUEUED] - 1
    _count(state, queue[0])
    while 2 * place + 1 < last:
        child = 2 * place + 1
        child += child + 1 < last and queue[child + 1, TIME] < queue[child, TIME]
        if queue[child, TIME] >= queue[last, TIME]:
            break
        _put_event(queue, place, queue[child])
        place = child
    _put_event(queue, place, queue[last])
    state.header[QUEUED] = last


def new_events(times: Array, weights: Array, clicked: Array, keys: Array) -> Array:
    """As `observe` takes them. `keys` is [rows, counters]."""
    shown = weights.astype(np.float64)
    return np.column_stack([times, shown.view(np.int64), (shown * clicked).view(np.int64), keys])


@inline
def observe(state: Counters, event: Array, identity: int, is_due: bool) -> bool:
    """Returns whether it is news. Unless its identity is 0, an event that comes again is not,
    but for the click that it may have by now."""
    if event[TIME] < state.header[FLOOR]:
        return False
    if identity:
        first, mark = _first_way(state.seen, identity), identity & ~1
        carried = mark | (event[_CLICKED] != 0)
        for place in range(first, first + _WAYS):
            if state.seen[u64(place)] & ~1 == mark:
                if state.seen[u64(place)] >= carried:
                    return False
                event[_SHOWN] = 0
        for place in range(first, first + _WAYS):  # the oldest drops out
            carried, state.seen[u64(place)] = state.seen[u64(place)], carried
            if carried & ~1 == mark:
                break
    state.header[CLOCK] = max(state.header[CLOCK], event[TIME])
    if is_due:
        _count(state, event)
    else:
        _push(state, event)
    return True


@kernel
def observe_all(state: Counters, events: Array, identities: Array) -> int:
    """Returns how many were news."""
    news = 0
    for number in range(len(events)):
        news += observe(state, events[number], identities[number], False)
    return news


@inline
def advance(state: Counters, until: int) -> None:
    while state.header[QUEUED] and state.queue[0, TIME] <= until:
        _count_oldest(state)


advance_to = kernel(advance)


@inline
def is_plausible(state: Counters, plan: LivePlan, time: int, newest: int) -> bool:
    """For a request. The counts would tell an older one its future. One from a wrong clock, with
    an event of that clock, would age them all."""
    leaps = time - state.cells[-1, LAST] * 1e6 > 2 * DAY
    is_alone = leaps and state.header[QUEUED] < FEW_EVENTS
    return bool(state.header[FLOOR] - plan.delay < time <= newest and not is_alone)


@inline
def catch_up(state: Counters, plan: LivePlan, time: int, overall: Array) -> bool:
    """Count what a row at that time may see, and write the `overall` click rates. Returns whether
    the feed is fresh."""
    until, total = time - plan.delay, state.cells[-1]
    if time <= NEVER or (until - state.header[CLOCK]) / 1e6 > plan.patience:
        return False
    advance(state, until)
    rate = 0.5
    for scale in range(len(_HALF_LIVES)):
        factor, place = _decay(time / 1e6 - total[LAST], scale), _SUMS + 2 * scale
        rate = overall[scale] = smoothed_rate(
            total[place] * factor, total[place + 1] * factor, rate
        )
    return bool(total[_SUMS] > 0 and until / 1e6 - total[LAST] <= plan.patience)


@inline
def put_features(
    state: Counters, plan: LivePlan, time: int, keys: Array, overall: Array, out: Array
) -> None:
    """The `LIVE_FEATURES` of each counter, as logarithms on the scale of derived numbers."""
    now, end = time / 1e6, 0
    for counter in range(len(plan.tags)):
        place, is_pair = _find(state, keys[counter]), plan.counters[counter, 1] >= 0
        cell, known = state.cells[place], place >= 0
        since = max(now - cell[LAST], 0.0)
        out[end] = 0.5 * math.log1p(min(since, _OLDEST) / 10) - 2.5 if known else 3.0
        for scale in range(1 if is_pair else len(_HALF_LIVES)):
            factor = _decay(since, scale) if known else 0.0
            shown, clicked = cell[_SUMS + 2 * scale] * factor, cell[_SUMS + 2 * scale + 1] * factor
            volume = math.log(1 + shown)
            out[end + 1 + 2 * scale] = 1.5 * volume if is_pair else 0.4 * volume - 1.5
            expected = f64(overall[scale]) * shown
            out[end + 2 + 2 * scale] = 1.5 * math.log(
                (clicked + _PRIOR_CLICKS) / (expected + _PRIOR_CLICKS)
            )
        if not is_pair:
            age = min(max(now - cell[FIRST], 0.0), _OLDEST) if known else 0.0
            out[end + _SINGLE_FEATURES - 1] = 0.7 * math.log(1 + age / 60) - 3.5
        end += PAIR_FEATURES if is_pair else _SINGLE_FEATURES
