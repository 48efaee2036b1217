"""Learning in small batches on several threads, with the same result on any number of them.

Each feature belongs to a shard, and no weight is shared. For a batch, each shard finds its distinct
features, and sums their terms for each row. Those sums are in fixed point, so their total does not
depend on how features were dealt. Threads then share out the rows, and find their gradients. Last,
each shard sums those for each of its features, in the order of the rows, and takes one step.

The model has a `linear` part and an `embedding`. Its `stage_features` and `step_features` work on
eight distinct features at a time.
"""

import time
from typing import Any, NamedTuple

import numpy as np

from ctrlr.data.feature_map import BIAS
from ctrlr.data.windows import Rows
from ctrlr.losses.base import Loss
from ctrlr.models.loop import LINE
from ctrlr.optim.state import CELL, BatchSums, RowSums, Step
from ctrlr.runtime.arrays import Array, zeros
from ctrlr.runtime.intrinsics import atomic_add, atomic_load, compare_and_swap, prefetch
from ctrlr.runtime.jit import f32, f64, i64, inline, kernel, u64
from ctrlr.runtime.lanes import (
    LANES,
    Lanes,
    add_fixed,
    broadcast,
    from_fixed,
    gather,
    load,
    reduce_sum,
    store,
    to_fixed,
    where_above,
)
from ctrlr.runtime.threads import ordered_map

BATCH_ROWS, LONGEST_ROW = 256, 250  # so a batch's features can be numbered in 16 bits
MOST_THREADS = 16  # more would have too few rows each
_BLOCK_BITS = 5  # neighbouring slots share cache lines, so one shard has them all
_APART = 16  # int64s, between counters that different threads write
_PATIENCE = 200_000  # looks at a counter, which take about as long as two batches
_NAP_SECONDS, _MOST_NAPS = 1e-4, 3
_DONE, _NAPS = 0, 8
_AHEAD = 64  # entries
# For each of the first eight terms: whether it counts times 1, x or x². A feature's are its weight,
# its `RowSums` and half its vector's square, and a row's are those of `BatchSums`.
_FEATURE_POWERS, _ROW_POWERS = (1, 2, 1, 1, 2, 0, 0, 0), (1, 2, 1, 2, 0, 2, 2, 0)
_POWERS = np.vstack([np.eye(3, dtype="f4")[:, each] for each in (_FEATURE_POWERS, _ROW_POWERS)])


class Shard(NamedTuple):
    """Its part of a batch. Distinct features have places from 1 on. In `_Batch`, each of these
    arrays has a row for each shard."""

    entries: Array  # their slots
    values: Array
    found: Array  # each entry's place
    ends: Array  # of each row's entries, after the number of distinct features
    slots: Array  # by place, as are the next four
    sizes: Array  # the largest |x|
    states: Array  # the optimizer's, of the weight and of the vector
    terms: Array  # eight, and then the vector
    sums: Array  # of the rows' terms
    numbers: Array  # 0, 1, 2, …
    lanes: Array
    partial: Array  # by row: the sums of its features' terms


class _Batch(NamedTuple):
    shards: Shard
    terms: Array  # by row: eight, and then its gradient by each vector's x·v
    notes: Array  # [rows, 3]: its loss, and its margin's slopes by two hyperparameters
    places: Array  # by slot, or 0
    counters: Array  # the tasks done, the naps, and for each shard the phases begun
    loss: Array
    powers: Array


class Workspace:
    def __init__(self, vector_size: int) -> None:
        self._width = LANES + vector_size
        self._places = zeros(0, np.uint16)
        self._shards: Shard | None = None

    def learn(
        self,
        model: Any,
        loss: Loss,
        rows: Rows,
        order: Array,
        clock: int,
        threads: int,
        summed: float,
    ) -> float:
        """As `learn_rows` does. The threads number a power of two."""
        if len(self._places) < (slots := len(model.table) // model.width):
            self._places = zeros(slots, np.uint16)
        if self._shards is None or len(self._shards.entries) != threads:
            self._shards = self._new_shards(threads)
        terms, notes = zeros(BATCH_ROWS * self._width, np.float32), np.zeros((BATCH_ROWS, 3))
        counters, total = zeros(_APART * (1 + threads), np.int64), np.array([summed])
        batch = _Batch(self._shards, terms, notes, self._places, counters, total, _POWERS.ravel())

        def work(own: int) -> None:
            try:
                while not _take_tasks(model, loss, rows, order, clock, batch, own):
                    time.sleep(_NAP_SECONDS)  # the thread that it waits for has lost its core
                    counters[_NAPS] += 1
            except BaseException:
                counters[_DONE] = 1 << 62  # none may wait for one that failed
                raise

        for _ in ordered_map(work, range(threads), threads):
            pass
        return float(total[0])

    def _new_shards(self, count: int) -> Shard:
        def new(size: int, kind: type = np.float32) -> Array:
            # With room to look ahead, which also keeps shards off each other's cache lines.
            return zeros(count * (size + 4 * _AHEAD), kind).reshape(count, -1)

        most = 1 << 16
        return Shard(
            entries=new(most, np.uint32),
            values=new(most),
            found=new(most, np.uint16),
            ends=new(2 * BATCH_ROWS, np.uint32),
            slots=new(most, np.uint32),
            sizes=new(most),
            states=new(2 * CELL * most),
            terms=new(self._width * most),
            sums=new(self._width * most),
            numbers=np.tile(np.arange(most, dtype=np.uint32), (count, 1)),
            lanes=new(4 * LINE),
            partial=new(self._width * BATCH_ROWS),
        )


@kernel
def _take_tasks(
    model: Any, loss: Loss, rows: Rows, order: Array, clock: int, batch: _Batch, own: int
) -> bool:
    """Each phase has a task for each shard. A thread takes its own, and then any that no other has
    begun, so it never waits for one that is not at work. False if it has waited too long."""
    counters, shards = batch.counters, len(batch.shards.entries)
    for phase in range(
        atomic_load(counters, _DONE) // shards, 2 * -(-len(order) // BATCH_ROWS) + 1
    ):
        if own and counters[_NAPS] > _MOST_NAPS * shards:
            break  # the cores are busy, and one thread alone waits for nobody
        for turn in range(shards):
            task = own ^ turn
            begun = _APART * (1 + task)
            is_free = atomic_load(counters, begun) == phase
            if is_free and compare_and_swap(counters, begun, phase, phase + 1):
                _do_task(model, loss, rows, order, clock, batch, phase, task)
                atomic_add(counters, _DONE, 1)
        looks = 0
        while atomic_load(counters, _DONE) < (phase + 1) * shards:
            looks += 1
            if looks > _PATIENCE:
                return False
    return True


@inline
def _do_task(
    model: Any,
    loss: Loss,
    rows: Rows,
    order: Array,
    clock: int,
    batch: _Batch,
    phase: int,
    task: int,
) -> None:
    """Even phases end one batch and begin the next."""
    shard, shards, valued = (
        _shard_of(batch.shards, task),
        len(batch.shards.entries),
        len(rows.values) > 0,
    )
    first = phase // 2 * BATCH_ROWS
    count = min(BATCH_ROWS, len(order) - first)
    width = LANES + model.embedding.size
    if phase % 2:
        start, end = count * task // shards, count * (task + 1) // shards
        for other in range(shards):
            _fetch(batch.shards.partial[other], start * width, end * width)
        for place in range(start, end):
            _find_gradient(model, loss, rows, u64(order[first + place]), place, batch)
        return
    if first:
        before = min(BATCH_ROWS, count + BATCH_ROWS)
        _fetch(batch.terms, 0, before * width)
        _sum_by_feature(model, before, valued, batch, shard)
        _step(model, f32(clock + first - BATCH_ROWS), batch, shard)
        _note_rows(model, before * (task == shards - 1), batch)
    if count > 0:
        _pick_entries(model, rows, order, first, count, task, shards, shard)
        _find_distinct(model, count, valued, batch.places, shard)
        _stage(model, f32(clock + first), valued, shard)
        _sum_by_row(model, count, valued, batch, shard)


@inline
def _fetch(array: Array, start: int, end: int) -> None:
    """What another core has written is slow to come, so all of it is asked for at once."""
    for place in range(start, end, LINE):
        prefetch(array, place)


@inline
def _shard_of(shards: Shard, task: int) -> Shard:
    a, b, c, d, e, f, g, h, i, j, k, m = shards
    return Shard(
        a[task], b[task], c[task], d[task], e[task], f[task],
        g[task], h[task], i[task], j[task], k[task], m[task],
    )  # fmt: skip


@inline
def _pick_entries(
    model: Any,
    rows: Rows,
    order: Array,
    first: int,
    count: int,
    task: int,
    shards: int,
    shard: Shard,
) -> None:
    """List those of the shard, the bias too, with no branch to mispredict."""
    at, mask, own = u64(0), u64((shards - 1) << _BLOCK_BITS), u64(task << _BLOCK_BITS)
    for place in range(first, first + count):
        far = order[u64(min(place + 32, len(order) - 1))]
        prefetch(rows.offsets, far)
        prefetch(rows.value_offsets, far)
        prefetch(rows.labels, far)
        prefetch(rows.weights, far)
        soon = u64(order[u64(min(place + 16, len(order) - 1))])
        for line in range(4):
            prefetch(rows.slots, rows.offsets[soon] + line * LINE)
        row = u64(order[u64(place)])
        slots = rows.slots[rows.offsets[row] : rows.offsets[row + u64(1)]]
        if len(rows.values):
            prefetch(rows.values, rows.value_offsets[soon])
            values = rows.values[rows.value_offsets[row] : rows.value_offsets[row + u64(1)]]
            kept = at
            for entry in range(u64(len(slots))):
                shard.values[kept] = values[entry] if len(values) else f32(1)
                kept += u64(slots[entry] & mask == own)
            shard.values[kept] = 1.0
        for entry in range(u64(len(slots))):
            shard.entries[at] = slot = slots[entry]
            at += u64(slot & mask == own)
        shard.entries[at] = BIAS
        at += u64(task == 0 and model.linear.bias > 0)
        shard.ends[u64(place - first + 1)] = at


@inline
def _find_distinct(model: Any, count: int, valued: bool, places: Array, shard: Shard) -> None:
    distinct, entries, slots = u64(0), range(u64(shard.ends[count])), shard.slots
    for entry in entries:
        prefetch(places, shard.entries[entry + u64(4 * _AHEAD)])
        slot = shard.entries[entry]
        known = u64(places[slot])
        distinct += u64(known == 0)
        places[slot] = shard.found[entry] = known | distinct & (u64(0) - u64(known == 0))
    # Apart from that loop, so that no store's address waits for a load that may miss the cache.
    for entry in entries:
        slots[shard.found[entry]] = shard.entries[entry]
        prefetch(model.table, i64(shard.entries[entry]) * model.width)
    if valued:
        for place in range(u64(1), distinct + u64(1)):
            shard.sizes[place] = 0.0
        for entry in entries:
            place = shard.found[entry]
            shard.sizes[place] = max(shard.sizes[place], abs(shard.values[entry]))
    # The last feature fills up its lanes, which then all write the same.
    for place in range(distinct + u64(1), distinct + u64(LANES)):
        slots[place], shard.sizes[place] = slots[distinct], shard.sizes[distinct]
    shard.ends[0] = distinct


@inline
def _step_at(shard: Shard, first: int, now: float) -> Step:
    return Step(broadcast(now), where_above(shard.slots, first, BIAS))


@inline
def _stage(model: Any, now: float, valued: bool, shard: Shard) -> None:
    for first in range(1, shard.ends[0] + 1, LANES):
        for soon in range(first + _AHEAD // 2, first + _AHEAD // 2 + LANES):
            for column in range(0, model.width, LINE):
                prefetch(model.table, i64(shard.slots[u64(soon)]) * model.width + column)
        sizes = load(shard.sizes, first) if valued else broadcast(1.0)
        width = LANES + model.embedding.size
        model.stage_features(shard, first, width, sizes, _step_at(shard, first, now))


@inline
def _powers(batch: _Batch, start: int, x: float) -> Lanes:
    higher = load(batch.powers, start + LANES) + x * load(batch.powers, start + 2 * LANES)
    return load(batch.powers, start) + x * higher


@inline
def _sum_by_row(model: Any, count: int, valued: bool, batch: _Batch, shard: Shard) -> None:
    width, start = LANES + model.embedding.size, u64(0)
    for row in range(count):
        end = u64(shard.ends[u64(row + 1)])
        for part in range(0, width, LANES):
            total = broadcast(0.0)
            for entry in range(start, end):
                terms = load(shard.terms, i64(shard.found[entry]) * width + part)
                if valued:
                    x = shard.values[entry]
                    terms *= broadcast(x) if part else _powers(batch, 0, x)
                total = add_fixed(total, to_fixed(terms))
            store(shard.partial, row * width + part, total)
        start = end


@inline
def _find_gradient(model: Any, loss: Loss, rows: Rows, row: int, place: int, batch: _Batch) -> None:
    width, terms, partial = LANES + model.embedding.size, batch.terms, batch.shards.partial
    start, squares = place * width, broadcast(0.0)
    for part in range(start, start + width, LANES):
        total = broadcast(0.0)
        for other in range(len(partial)):
            total = add_fixed(total, load(partial, other * partial.shape[1] + part))
        total = from_fixed(total)
        store(terms, part, total)
        squares += total * total * f32(part > start)
    own, notes, weight = terms[start:], batch.notes[place], rows.weights[row]
    sums = RowSums(own[1], own[2], own[3])
    square = reduce_sum(squares)
    notes[0] = margin = f64(own[0]) + 0.5 * square - own[4]
    lost = loss.value_and_grad(notes[:1], rows.labels[row], notes[1:2])
    grad, curvature = model.linear.optimizer.damped(margin, notes[1], weight, sums)
    plain, length = f32(weight * notes[1]), rows.offsets[row + u64(1)] - rows.offsets[row] + 1
    # A margin far off has next to no curvature, so the gradient's square counts too.
    crowded = (curvature + grad * notes[1]) * length
    own[6], own[7] = plain * notes[1] * square * length, length
    notes[0], notes[1], notes[2] = weight * lost, sums.by_prior, sums.by_lr
    own[0], own[1], own[2] = grad, curvature, grad + curvature * (sums.by_prior + sums.by_lr)
    own[3], own[4], own[5] = crowded, 1.0, plain
    for part in range(start + LANES, start + width, LANES):
        store(terms, part, plain * load(terms, part))


@inline
def _note_rows(model: Any, count: int, batch: _Batch) -> None:
    for place in range(count):
        notes, terms = batch.notes[place], batch.terms[place * (LANES + model.embedding.size) :]
        batch.loss[0] += notes[0]
        model.linear.optimizer.weigh(terms[0], terms[1], notes[1], notes[2])


@inline
def _sum_by_feature(model: Any, count: int, valued: bool, batch: _Batch, shard: Shard) -> None:
    width, start = LANES + model.embedding.size, u64(0)
    for row in range(count):
        end = u64(shard.ends[u64(row + 1)])
        for part in range(0, width, LANES):
            terms = load(batch.terms, row * width + part)
            for entry in range(start, end):
                at, own = i64(shard.found[entry]) * width + part, terms
                if valued:
                    x = shard.values[entry]
                    own = terms * (broadcast(x) if part else _powers(batch, 3 * LANES, x))
                store(shard.sums, at, load(shard.sums, at) + own)
        start = end


@inline
def _step(model: Any, now: float, batch: _Batch, shard: Shard) -> None:
    width, distinct = LANES + model.embedding.size, i64(shard.ends[0])
    for at in range((distinct + 1) * width, (distinct + LANES) * width, LANES):
        store(shard.sums, at, load(shard.sums, at - width))
    for first in range(1, distinct + 1, LANES):
        grad, curvature, traced, crowded = gather(shard.sums, width, 0, shard.numbers, first)
        count, plain, paired, lengths = gather(shard.sums, width, CELL, shard.numbers, first)
        sums = BatchSums(grad, curvature, traced, crowded, count, plain, paired, lengths)
        model.step_features(shard, first, width, sums, _step_at(shard, first, now))
    for at in range(0, (distinct + LANES) * width, LANES):
        store(shard.sums, at, broadcast(0.0))
    for place in range(u64(1), u64(distinct + 1)):
        batch.places[shard.slots[place]] = 0
