"""Scores for a few raw rows, in three calls of compiled code and no allocation.

In the entries, row 0 is the context, which may be empty, and each further row is a candidate.
Every entry has its field, and each row's indices ascend.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ctrlr.config.encode import column_key
from ctrlr.data.feature_map import UNSEEN, SortedIndices, SortedMap, find_slots, place_among
from ctrlr.data.windows import Rows
from ctrlr.errors import DataError, ModelError
from ctrlr.features.indexing import Entries, new_entries
from ctrlr.features.learned.kernels import RUN, TREES, RowSpace, TransformPlan, put_rows
from ctrlr.features.learned.transform import Transform
from ctrlr.features.live.counters import FEWEST_KEYS, Counters
from ctrlr.inference.coefficients import frozen
from ctrlr.inference.feed import DerivedSpace, Feed, StoredFeed, bound_deriver
from ctrlr.inference.request_kernel import DONE, OUT_OF_ROOM
from ctrlr.inference.requests import Cells, RequestEncoder, pack, place_of
from ctrlr.models.loop import RankingModel, Row, Scratch, new_scratch, stage
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.binding import Bound, bind, bound_arguments
from ctrlr.runtime.intrinsics import prefetch
from ctrlr.runtime.jit import f32, i64, inline, kernel, subroutine, u64

# What `make_rows` made: nothing, a whole row for each candidate, or the context and then each
# candidate's own part.
NO_ROOM, WHOLE, APART = range(3)

_NO_CONTEXT: Cells = {}
_UNPACKABLE = (TypeError, OverflowError, UnicodeError, RecursionError, msgspec.MsgspecError)


class Lookup(NamedTuple):
    features: SortedIndices
    learned: Array  # the slots of the indices from TREES on, which would crowd one bucket
    with_fields: bool  # or entries of one index add up, whatever their fields
    ranks: bool  # whether the model can take the context apart
    rare: Array  # for each field, the index of values outside its vocabulary, or 0
    capped: Array  # ascending slots
    caps: Array  # for each of these, the largest |x| that counts
    values_by_field: Array  # counts, which only grow
    unseen_by_field: Array


@kernel
def make_rows(fixed: Bound[tuple[Lookup, Entries, Array, Rows, int]], count: int) -> int:
    """Rows by slot for `count` candidates, none above `longest`. `slots` is scratch space."""
    lookup, entries, slots, rows, longest = bound_arguments(fixed)
    shared, total = entries.offsets[1], entries.offsets[count + 1]
    start = 0
    for entry in range(total if len(lookup.learned) else 0):
        learned = entries.indices[u64(entry)] - u64(TREES)
        if learned < u64(len(lookup.learned)):
            if start < entry:
                find_slots(lookup.features, entries.indices[start:entry], slots[start:])
            slots[u64(entry)], start = lookup.learned[learned], entry + 1
    find_slots(lookup.features, entries.indices[start:total], slots[start:])
    apart = lookup.ranks and shared > 0 and count > 1
    if apart and not lookup.with_fields:
        # An index in both is one entry, whose square and whose pair with itself would be wrong.
        for entry in range(shared, total):
            apart &= place_among(entries.indices, 0, shared, entries.indices[u64(entry)]) < 0
    if total + (0 if apart else (count - 1) * shared) > len(rows.slots):
        return NO_ROOM
    for row in range(1, count + 1):
        if shared + entries.offsets[row + 1] - entries.offsets[row] > longest:
            return NO_ROOM

    for entry in range(total):
        field, times = entries.fields[entry], count if entry < shared else 1
        unseen = (slots[entry] == UNSEEN) | (entries.indices[entry] == lookup.rare[field])
        lookup.values_by_field[field] += times
        lookup.unseen_by_field[field] += times * unseen
    out, first = (rows.slots, rows.values, rows.fields), 0 if apart else shared
    for row in range(count + apart):
        source, place = row + (not apart), i64(rows.offsets[row])
        rows.offsets[row + 1] = _merge(
            entries, slots, first, source, lookup.with_fields, out, place
        )
    if len(lookup.caps):
        _cap(lookup, rows, i64(rows.offsets[count + apart]))
    return APART if apart else WHOLE


@subroutine
def _cap(lookup: Lookup, rows: Rows, end: int) -> None:
    for entry in range(end):
        if rows.values[entry] != 1:
            place = place_among(lookup.capped, 0, len(lookup.capped), rows.slots[entry])
            if place >= 0:
                cap = lookup.caps[place]
                rows.values[entry] = max(-cap, min(rows.values[entry], cap))


@subroutine
def _merge(
    entries: Entries,
    keys: Array,
    shared: int,
    row: int,
    with_fields: bool,
    out: tuple[Array, Array, Array],
    place: int,
) -> int:
    """Write the first `shared` entries and those of `row` as one row, each with its key, value and
    field. Returns its end."""
    indices, (out_keys, values, fields) = entries.indices, out
    left, right, end = 0, entries.offsets[row], entries.offsets[row + 1]
    first, previous = place, u64(0)
    while left < shared or right < end:
        from_left = right == end or (left < shared and indices[u64(left)] <= indices[u64(right)])
        entry = u64(left if from_left else right)
        left, right = left + from_left, right + (not from_left)
        if place > first and indices[entry] == previous and not with_fields:
            values[u64(place - 1)] += entries.values[entry]
        else:
            out_keys[u64(place)], fields[u64(place)] = keys[entry], entries.fields[entry]
            values[u64(place)], previous = entries.values[entry], indices[entry]
            place += 1
    return place


@kernel
def score_candidates(
    fixed: Bound[tuple[RankingModel, Rows, Scratch, Scratch, Array, Array]], count: int, made: int
) -> None:
    """Write the margins, [candidates, outputs], of the rows that `make_rows` made."""
    model, rows, context, scratch, effects, margins = bound_arguments(fixed)
    apart, shared = i64(made == APART), 0.0
    for number in range(count + apart):
        space = context if number < apart else scratch
        row = _staged(model, rows, number, rows.offsets[count + apart], space)
        model.forward(row, space)
        unseen = shared
        for entry in range(row.entries):
            if space.slots[entry] == UNSEEN:
                unseen += effects[row.fields[entry]]
        if number < apart:
            shared = unseen
            continue
        if apart:
            model.add_context(context, row, scratch)
        for output in range(len(scratch.margins)):
            margins[number - apart, output] = scratch.margins[output] + unseen


@inline
def _staged(model: RankingModel, rows: Rows, number: int, total: int, scratch: Scratch) -> Row:
    start, end = i64(rows.offsets[u64(number)]), i64(rows.offsets[u64(number + 1)])
    for entry in range(end if number else 0, min(2 * end - start, total)):
        prefetch(model.table, i64(rows.slots[u64(entry)]) * model.width)
    stage(rows, start, end - start, start, scratch)
    return Row(end - start, rows.fields[start:end], rows.slots[:0], number, f32(0), False)


def _bound_transform(
    transform: Transform, found: Entries, with_fields: bool
) -> tuple[Entries, Callable[[int], bool]]:
    """Entries with an empty context, and a function that fills them from that many candidates.

    It returns False if `found` needs to be larger.
    """
    candidates = len(found.offsets) - 2
    whole = new_entries(candidates, len(found.indices))
    out = transform.new_entries(candidates + 1, len(found.indices))
    space, statistics = transform.new_space(), transform.new_statistics(1)
    rows = out._replace(offsets=out.offsets[1:])
    fixed = transform.plan(), found, whole, space, statistics, rows, not with_fields
    return out, bind(_transform, fixed, 0)


@kernel
def _transform(
    fixed: Bound[tuple[TransformPlan, Entries, Entries, RowSpace, Array, Entries, bool]], count: int
) -> bool:
    plan, found, whole, space, statistics, out, merging = bound_arguments(fixed)
    shared, joined = found.offsets[1], (whole.indices, whole.values, whole.fields)
    if found.offsets[count + 1] + (count - 1) * shared > len(whole.indices):
        return False
    for row in range(count):
        place = whole.offsets[row]
        whole.offsets[row + 1] = _merge(found, found.indices, shared, row + 1, True, joined, place)
    put_rows(plan, whole, space, statistics, out, False, merging, count)
    return True


def _request_encoder(model: TrainedModel) -> RequestEncoder:
    if model.encoder is None:
        raise ModelError(
            "The model was trained on plain LibSVM, so it knows no columns and cannot score a raw "
            "row. Train it on the raw log, or on what `ctrlr encode` wrote."
        )
    return RequestEncoder(model.encoder)


class Scorer:
    """A frozen model's buffers, for one call at a time. They grow to fit the largest request."""

    def __init__(
        self, model: TrainedModel, encoder: RequestEncoder | None = None, feed: Feed | None = None
    ) -> None:
        self._model, self._encoder = model, encoder or _request_encoder(model)
        assert model.encoder is not None and isinstance(model.features, SortedMap)
        fields, one_hot = model.encoder.fields, model.encoder.vocabulary is not None
        self.columns, self.multiclass = self._encoder.required, bool(model.classes)
        self.outputs, self.table_keys = model.outputs, [each.key for each in model.encoder.tables]
        self.unmatched = np.zeros(len(self.table_keys), np.int64)
        own = model.encoder.column_fields
        self.field_columns = ["&".join(part.column for part in field.parts) for field in own]
        self.feed, self._derived_fields = feed or StoredFeed(model.encoder), len(fields) - len(own)
        self._options, self.stale_rows = model.encoder.options, 0
        self._heads = [Scorer(each, self._encoder, self.feed) for each in model.heads]
        self._plain = None
        if model.plain is not None:
            silent = Feed(model.encoder, Counters.new(size=FEWEST_KEYS))
            self._plain = Scorer(model.plain, self._encoder, silent)
        rare = [(one_hot and not field.is_real) * number for number, field in enumerate(fields, 1)]
        self._counts = np.zeros((2, len(fields)), np.int64)
        self._corrected, self._learned = model.correction(), model.encoder.transform
        self._added = self._learned.most_added if self._learned else 0
        capped = model.features.find(np.array(list(model.caps), np.uint64))
        self._lookup = Lookup(
            model.features.table,
            model.features.find(np.arange(TREES, TREES + RUN * self._added // 2, dtype=np.uint64)),
            model.spec.uses_fields,
            model.spec.ranks,
            np.array(rare, np.uint64),
            np.sort(capped),
            np.array(list(model.caps.values()), np.float32)[capped.argsort()],
            *self._counts,
        )
        self._link, self._link_one = model.link.apply, model.link.apply_one
        self._bytes = self._candidates = self._entries = self._longest = 0
        self._reserve(1 << 12, 1, 4 * len(fields), 2 * len(fields))

    def warm_up(self) -> None:
        """Load or compile all that a request may need, so that the first is as quick as any."""
        empty = dict.fromkeys(self.columns)
        self._encoder.block(None, [empty])
        self.rank(empty, [{}, {}])
        self.take_counts()
        self.stale_rows = self.unmatched[:] = 0

    def take_counts(self) -> Array:
        """For each field, its values and its unseen values since the last call."""
        counts = self._counts[:, : len(self.field_columns)].copy()
        self._counts[:] = 0
        return counts

    def score(self, row: Cells) -> Any:
        if self.multiclass:
            return self.rank(None, (row,))[0]
        if self._heads:
            return self.listed(None, (row,))[0]
        if self._derived_fields:
            return self.rank(None, (row,)).item()
        # Nearly always nothing needs to grow or be read again, and each call in between counts.
        try:
            request = pack((_NO_CONTEXT, (row,)))
            usual = len(request) <= self._usual_bytes and self._encode(request) == DONE
        except _UNPACKABLE:
            usual = False
        if usual and (made := self._make_rows(1)) != NO_ROOM:
            self._score(1, made)
            margin = self._out.item(0)
        else:
            margin = self._margins(None, (row,)).item(0)
        if not math.isfinite(margin):
            raise _overflow(0, None)
        return self._link_one(self._corrected(margin))

    def rank(self, context: Cells | None, rows: Sequence[Cells]) -> Array:
        """Without a context, errors speak of rows and not of candidates."""
        if not self._heads:
            return self._link(self._own_margins(context, rows))
        scorers = self, *self._heads
        margins = self._model.all_margins(lambda n: scorers[n]._own_margins(context, rows))
        return self._model.all_scores(margins)

    def _own_margins(self, context: Cells | None, rows: Sequence[Cells]) -> Array:
        margins = self._checked(self._margins(context, rows) if rows else self._out[:0], context)
        if self._plain and (stale := np.isnan(self._space.numbers[: len(rows), -1])).any():
            margins[stale] = self._plain._own_margins(context, rows)[stale]
            self.stale_rows += int(stale.sum())
        return margins

    def plain_scores(self, rows: Sequence[Cells]) -> list[Any] | None:
        """None unless compiled code can read the rows, where none has a bearing on another."""
        if self._derived_fields or self._heads or not self._encode_compiled(None, rows):
            return None
        return self.as_list(self._link(self._checked(self._encoded_margins(len(rows)), None)))

    def _checked(self, margins: Array, context: Cells | None) -> Array:
        if not math.isfinite(margins.sum()):
            raise _overflow(int(np.isfinite(margins).all(axis=1).argmin()), context)
        return np.asarray(self._corrected(margins if self.multiclass else margins[:, 0]))

    def listed(self, context: Cells | None, rows: Sequence[Cells]) -> list[Any]:
        if context is None and len(rows) == 1 and not (self.multiclass or self._heads):
            return [self.score(rows[0])]
        return self.as_list(self.rank(context, rows))

    def as_list(self, scores: Array) -> list[Any]:
        """With several outputs, each row has a dict."""
        rows: list[Any] = scores.tolist()
        return (
            list(map(dict, map(zip, itertools.repeat(self.outputs), rows))) if self._heads else rows
        )

    def order_of(self, scores: Array) -> Array:
        """The best first: by any expected value, and else by the first label."""
        keys = scores[:, -bool(self._options.value)] if self._heads else scores
        return np.argsort(-keys, kind="stable")

    def _margins(self, context: Cells | None, rows: Sequence[Cells]) -> Array:
        """[rows, outputs], until the next call."""
        encode = self._encode_compiled
        if not (encode(context, rows) or encode(*self._encoder.flattened(context, rows))):
            self._encode_as_batch(context, rows)
        if self._options.lists:
            self._space.lists[: len(rows)] = self._lists(rows) if context is None else 0
        return self._encoded_margins(len(rows))

    def _lists(self, rows: Sequence[Cells]) -> Array:
        """As in a log, rows of one group and time are a list."""
        group = column_key(self._options.group or "")
        name = next((x for x in rows[0] if group and column_key(str(x)) == group), None)
        groups = np.unique([*map(str, map(methodcaller("get", name), rows))], return_inverse=True)
        times = np.unique(self._times[1 : len(rows) + 1], return_inverse=True)
        return np.unique(groups[1] * len(rows) + times[1], return_inverse=True)[1]

    def _encoded_margins(self, count: int) -> Array:
        while not self._transform(count) or (made := self._make_rows(count)) == NO_ROOM:
            sizes = np.diff(self._found.offsets[: count + 2])
            whole = sizes[0] + sizes[1:] + self._derived_fields
            self._reserve(0, 0, int(whole.sum()) + 1, int(whole.max()) + self._added)
        if self._score is not None:
            self._score(count, made)
            return self._out[:count]
        offsets, slots, _, values, fields, labels, weights = self._rows
        offsets, end = offsets[: count + 1], offsets[count]
        entries = offsets, slots[:end], offsets, values[:end], fields[:end]
        rows = Rows(*entries, labels[:count], weights[:count])
        margins = self._model.spec.margins(self._model.parameters, rows)
        return np.reshape(margins + self._model.unseen_margins(rows), (count, -1))

    def _encode_compiled(self, context: Cells | None, rows: Sequence[Cells]) -> bool:
        try:
            request = pack((_NO_CONTEXT if context is None else context, rows))
        except _UNPACKABLE:
            return False
        if len(request) > self._bytes or len(rows) > self._candidates:
            self._reserve(len(request), len(rows), 0, 0)
        if self._encode is None:
            return False
        while (outcome := self._encode(request)) == OUT_OF_ROOM:
            self._reserve(0, 0, 4 * self._entries, 0)
        return bool(outcome == DONE)

    def _encode_as_batch(self, context: Cells | None, rows: Sequence[Cells]) -> None:
        block = self._encoder.block(context, rows)
        count, size = len(rows), len(block.indices)
        if size >= self._entries or count > self._candidates:
            self._reserve(0, count, size + 1, 0)
        found = self._found
        found.offsets[0], found.offsets[1 : count + 2] = 0, block.offsets
        found.indices[:size], found.fields[:size] = block.indices, block.fields
        found.values[:size] = 1 if block.values is None else block.values
        self._times[1 : count + 1] = 0 if block.targets.times is None else block.targets.times

    def _reserve(self, request_bytes: int, candidates: int, entries: int, longest: int) -> None:
        """Make room for at least that much. The entries that were found are kept."""

        def grown(held: int, needed: int) -> int:
            return held if needed <= held else 1 << (needed - 1).bit_length()

        old = (*self._found, self._times) if self._entries else ()
        self._bytes = grown(self._bytes, request_bytes)
        self._longest = grown(self._longest, longest)
        count = self._candidates = grown(self._candidates, candidates)
        size = self._entries = grown(self._entries, entries)
        self._found: Entries = new_entries(count + 1, size)
        self._times: Array = np.zeros(count + 1, np.int64)
        for before, after in zip(old, (*self._found, self._times), strict=False):
            after[: len(before)] = before
        final = self._found
        self._transform: Callable[[int], bool] = bool  # with nothing to do, it succeeds
        if self._learned is not None:
            uses_fields = self._model.spec.uses_fields
            if self._derived_fields:
                lists = self._space.lists if old else ()
                final, space, derive = bound_deriver(self.feed, final, self._times)
                space.lists[: len(lists)] = lists
                self._space: DerivedSpace = space
            final, transform = _bound_transform(self._learned, final, uses_fields)
            self._transform = transform
            if self._derived_fields:
                self._transform = lambda count: derive(count) and transform(count)
            size = len(final.indices)
        offsets, slots = np.zeros(count + 2, np.int32), np.zeros(size, np.uint32)
        values, fields = np.zeros(size, np.float32), np.zeros(size, np.uint16)
        labels, weights = np.zeros(count), np.ones(count, np.float32)
        self._rows = rows = Rows(offsets, slots, offsets, values, fields, labels, weights)
        parameters, spec = self._model.parameters, self._model.spec
        layout = parameters.layout
        self._out = np.zeros((count, layout.outputs))
        is_compiled = self._encoder.is_compiled
        direct = is_compiled and spec.ranks and self._learned is None
        self._usual_bytes = self._bytes if direct else 0
        buffers = self._bytes, self._found, self._times, self.unmatched
        self._encode: Any = self._encoder.bound(*buffers) if is_compiled else None
        scratch = np.zeros(size, np.uint32)
        self._make_rows = bind(make_rows, (self._lookup, final, scratch, rows, self._longest), 0)
        self._score: Any = None
        if spec.ranks:
            shape = self._longest, layout.outputs, layout.vector_size, layout.factor_sets
            spaces, effects = (
                (new_scratch(*shape), new_scratch(*shape)),
                self._model.unseen_effects(),
            )
            fixed = spec.bind(parameters), rows, *spaces, effects, self._out
            self._score = bind(score_candidates, fixed, 0, 0)


class ScorerPool:
    """Each call borrows a scorer. A list's `pop` and `append` need no lock."""

    def __init__(self, model: TrainedModel, feed: Feed | None = None) -> None:
        self._model = frozen(model)
        self._encoder = _request_encoder(self._model)
        assert model.encoder is not None
        self._feed = feed or StoredFeed(model.encoder)
        self.idle: list[Scorer] = []

    def borrow(self) -> Scorer:
        try:
            return self.idle.pop()
        except IndexError:
            return Scorer(self._model, self._encoder, self._feed)


def _overflow(number: int, context: Cells | None) -> DataError:
    return DataError("its values are so large that its score overflows.", place_of(number, context))
