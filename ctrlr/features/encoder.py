"""The rules that turn a raw log into features, and their stored form.

The stored names are released. A new field needs a default that keeps old files as they were; a new
meaning for an old field needs a new version.

A hashed feature keeps its index, since that follows from its token alone.
"""

import copy
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Final, TypeVar

import msgspec
import numpy as np
from msgspec import Meta

from ctrlr import limits
from ctrlr.config.encode import EncodeOptions, column_key
from ctrlr.data.block import Block
from ctrlr.errors import ModelError, masked, quoted
from ctrlr.features.delays import KEYS, Arrivals, DelaySample
from ctrlr.features.fields import DERIVED, Field, FieldPart, plan_fields
from ctrlr.features.hashing import PADDING, TokenTable, Vocabulary, hashed_indices
from ctrlr.features.learned.counts import Counts
from ctrlr.features.learned.kernels import ABSENT, KNOTS, TREES, Forest, new_forest
from ctrlr.features.learned.transform import Transform, Trees
from ctrlr.features.live.counters import CELL, EVENT, Snapshot
from ctrlr.features.live.derived import Derivation, LiveHistory
from ctrlr.features.lookup import SideTable
from ctrlr.io.tables.cells import word_cells
from ctrlr.io.tables.columns import TextRules
from ctrlr.runtime.arrays import Array

Count = Annotated[int, Meta(ge=0, lt=1 << 62)]
Amount = Annotated[float, Meta(ge=0, le=1e308)]
Instant = Annotated[int, Meta(gt=-(1 << 60), lt=1 << 60)]  # in microseconds
Offset = Annotated[int, Meta(gt=-86400, lt=86400)]


class Record(msgspec.Struct, forbid_unknown_fields=True):
    """A part of a stored document. A field that it does not know is from a newer version."""


AnyRecord = TypeVar("AnyRecord", bound=Record)


def record_of(
    cls: Any, later: Mapping[str, Any] = {}, omit_defaults: bool = False, **types: Any
) -> Any:
    """The stored form of a dataclass, whose names are thus frozen. Only the fields that came
    `later` may be missing. Numbers are not negative, unless `types` or their option says more."""
    checked: dict[Any, Any] = {int: Count, float: Amount}
    fields = []
    for each in dataclasses.fields(cls):
        kind = each.type if each.metadata else checked.get(each.type, each.type)
        if each.name != "given":
            default = later.get(each.name, msgspec.NODEFAULT)
            fields.append((each.name, types.get(each.name, kind), default))
    return msgspec.defstruct(
        cls.__name__, fields, bases=(Record,), kw_only=True, omit_defaults=omit_defaults
    )


VERSION: Final = 3

# The rules that a stored `spelling` stands for. Other code asks the rules, and never this number.
SPELLINGS = {
    1: TextRules(exact_numbers=False, whole_floats_below=1e10, json_lists=False, canonical=False),
    2: TextRules(whole_floats_below=2.0**63, canonical=False),
    3: TextRules(),
}
_RESPELLED = {"3.0", "true", "True", "TRUE"}  # notations that canonical rules do not keep

_LEARNED = "learned."  # before the names of a transform's arrays
_TABLE_ARRAYS = {"keys": np.uint64, "text": np.uint8, "ends": np.int32}
GONE = 0  # no encoder gives this index

# An encoder stores these options only if they are set, since the first ones had none of them.
_LATER_OPTIONS = {
    "weighted_tags": (), "whole": (), "quantiles": (), "counts": (), "position": None,
    "outcomes": (), "live": None, "recent": (), "group": None, "lists": None, "candidates": None,
    "clicked": None, "labels": (), "delay": (), "value": None,
}  # fmt: skip
StoredEncodeOptions: Any = record_of(EncodeOptions, _LATER_OPTIONS, omit_defaults=True, label=str)


class StoredCounts(Record):
    counters: list[Annotated[tuple[Count, ...], Meta(min_length=1, max_length=3)]]  # fields
    rows: Count
    prior: Annotated[float, Meta(gt=0, lt=1)]


class StoredTransform(Record):
    """The learned features, beside their arrays."""

    bins: Annotated[int, Meta(ge=0, le=64)]
    counts: StoredCounts
    tree_counts: StoredCounts
    tree_numbers: list[Count]  # fields
    positions: list[tuple[Count, str]]  # each index, and its name
    position: Count


class StoredLive(Record):
    clocks: list[Instant]  # of its snapshots
    patience: Amount
    has_twins: bool


class StoredArrivals(Record):
    as_of: int
    spans: list[tuple[Instant, Instant]]
    samples: list[tuple[Count, list[str]]]  # each label, and the fields of its sample
    ends: list[tuple[Count, Instant]] = []


class StoredEncoder(Record, omit_defaults=True):
    version: Annotated[int, Meta(ge=1, le=VERSION)]
    columns: Annotated[list[str], Meta(max_length=limits.COLUMNS)]
    options: StoredEncodeOptions
    positive_label: str | None
    time_format_seen: str | None
    spelling: Annotated[int, Meta(ge=1, le=3)] = 1
    decimal: Annotated[str, Meta(pattern="^(point|comma)$")] | None = None
    notations: dict[str, list[str]] | None = None
    learned: StoredTransform | None = None
    places: dict[str, Annotated[int, Meta(ge=1, le=18)]] = {}
    utc_offsets: list[Offset] = []
    clock_changes: list[tuple[Annotated[int, Meta(gt=-(1 << 40), lt=1 << 40)], Offset]] = []
    live: StoredLive | None = None
    tables: list[tuple[str, list[str]]] = []  # each key, and the columns
    added: list[str] = []
    arrivals: StoredArrivals | None = None


def validated(stored: Any, schema: type[AnyRecord], subject: str) -> AnyRecord:
    """Raises ModelError for what a newer ctrlr wrote, and ValueError for what is damaged."""
    newer = ModelError(f"{subject} is from a newer version of ctrlr. Upgrade ctrlr.")
    version = stored.get("version") if isinstance(stored, dict) else None
    if type(version) is int and version > VERSION:
        raise newer
    try:
        return msgspec.convert(stored, schema)
    except msgspec.ValidationError as error:
        raise newer if "unknown field" in str(error) else ValueError(error) from None


@dataclass(eq=False)
class Encoder:
    """With hashing, a token's index is its slot + 1. With a vocabulary, indices 1 … fields are
    each field's slot for rare values, and its tokens follow."""

    options: EncodeOptions  # with either hash_bits or one_hot
    columns: tuple[str, ...]  # of the log that it was fitted on
    positive_label: str | None = None
    vocabulary: Vocabulary | None = None
    time_format_seen: str | None = None  # tried first on later logs, whose dates may be ambiguous
    rules: TextRules = field(default_factory=TextRules)
    decimal: str | None = None  # as it was given, for later logs that leave doubt
    notations: dict[str, list[str]] | None = None  # of its columns, if its rules are not canonical
    transform: Transform | None = None  # what training has learned, and applies to encoded rows
    places: dict[str, int] = field(default_factory=dict)  # of fractions, where all have as many
    utc_offsets: list[int] = field(default_factory=list)  # of its times: none, one, or two of many
    # If one clock changed that offset: each second since 1970 when it did, and the new offset.
    clock_changes: list[tuple[int, int]] = field(default_factory=list)
    history: LiveHistory = field(default_factory=LiveHistory)
    tables: tuple[SideTable, ...] = ()
    added: tuple[str, ...] = ()  # those of `columns` that only the tables had
    arrivals: Arrivals = field(default_factory=Arrivals)

    @functools.cached_property
    def fields(self) -> tuple[Field, ...]:
        return plan_fields(self.options, self.columns)

    @property
    def column_fields(self) -> list[Field]:
        """Those that are made of the row's own cells. They come first."""
        return [each for each in self.fields if each.parts[0].kind != DERIVED]

    @property
    def derivation(self) -> Derivation | None:
        if not (self.options.recent or self.options.lists):
            return None
        return Derivation.of(self.options, self.fields, self.history.patience)

    @functools.cached_property
    def live_indices(self) -> range:
        """Those of the features that need a feed."""
        if not (self.transform and (derivation := self.derivation)):
            return range(0)
        return self.transform.last_runs(derivation.live_width)

    def without_trees(self) -> "Encoder":
        transform = self.transform and dataclasses.replace(self.transform, trees=Trees())
        return dataclasses.replace(self, transform=transform)

    def for_member(self, block: Block, live: bool = True) -> Block:
        """Rows of this encoder without its trees' entry, and perhaps without the live features."""
        span = range(0) if live else self.live_indices
        if not (span or (self.transform and len(self.transform.trees))):
            return block
        outside = (block.indices < span.start) | (block.indices >= span.stop)
        return block.only_entries(outside & (block.indices != TREES))

    def stale_rows(self, block: Block) -> Array:
        """The places of those that have no live features."""
        marks = np.flatnonzero(block.indices == self.live_indices.start + ABSENT)
        return np.asarray(block.offsets.searchsorted(marks, "right") - 1)

    def copy(self) -> "Encoder":
        """One that can learn without changing this."""
        transform, history = self.transform and self.transform.copy(), copy.copy(self.history)
        arrivals = copy.copy(self.arrivals)
        return dataclasses.replace(self, transform=transform, history=history, arrivals=arrivals)

    @property
    def parts(self) -> list[FieldPart]:
        """Each way in which a column is read, once."""
        return list(dict.fromkeys(part for each in self.column_fields for part in each.parts))

    @property
    def spelling(self) -> int:
        """The number of its rules, in files and exports."""
        return next(number for number, rules in SPELLINGS.items() if rules == self.rules)

    @functools.cached_property
    def field_names(self) -> list[str]:
        return [each.name for each in self.fields]

    @property
    def dimensions(self) -> int:
        """The largest index."""
        if self.vocabulary is None:
            return 1 << (self.options.hash_bits or 0)
        return len(self.fields) + len(self.vocabulary)

    @property
    def is_fixed(self) -> bool:
        """Whether training leaves it as it is."""
        learns = self.vocabulary is not None or self.transform or self.options.delay
        return not learns

    @property
    def utc_offset(self) -> int | None:
        """That of the clock which it has learned, at first. With None, times are as written."""
        return self.utc_offsets[0] if len(self.utc_offsets) == 1 else None

    def summary(self) -> str:
        if self.vocabulary is None:
            return f"{len(self.fields):,} fields hashed into 2^{self.options.hash_bits} slots"
        return f"{len(self.fields):,} fields, one-hot, with {len(self.vocabulary):,} values"

    def names(self, indices: Iterable[int]) -> dict[int, str]:
        """The vocabulary's name for each index that it has. Hashing keeps no names."""
        found = {}
        for index in map(int, indices):
            if self.transform is not None and (name := self.transform.name(index)):
                found[index] = name
            if self.vocabulary is None or not 1 <= index <= self.dimensions:
                continue
            if index > len(self.fields):
                found[index] = self.vocabulary.token(index - len(self.fields) - 1)
            else:
                own = self.fields[index - 1]
                found[index] = own.name if own.is_real else f"{own.name} (rare or unseen)"
        return found

    def real_columns(self) -> dict[int, str]:
        """The columns of real numbers, by their index."""
        real = {place: each.name for place, each in enumerate(self.fields, 1) if each.is_real}
        if self.vocabulary is not None or not real:
            return real
        names = list(real.values())
        return dict(zip(self.hashed(names), names, strict=True))

    def hashed(self, tokens: Sequence[str]) -> list[int]:
        return list(map(int, hashed_indices(word_cells(tokens), self.dimensions)))

    def title(self, index: int) -> str:
        """What a message calls a feature whose values vary."""
        if column := self.real_columns().get(index):
            return f"column {quoted(column)}"
        if name := self.names([index]).get(index):
            return quoted(name)
        columns = " or ".join(map(quoted, self.options.weighted_tags))
        return f"a tag in {columns}" if columns else "a hashed value"

    def difference(self, other: "Encoder", with_fields: bool = False) -> str | None:
        """Why rows encoded by `other` would not mean the same here, if they would not."""
        if self.options.hash_bits != other.options.hash_bits:
            return f"{other.summary()}, against {self.summary()}"
        if odd := set(self.fields).symmetric_difference(other.fields):
            return f"they treat {quoted(min(odd).name)} differently"
        separators = set(self.options.tag_separators), set(other.options.tag_separators)
        if self.options.tag_columns and separators[0] != separators[1]:
            return "they separate tags differently"
        old = [each for each in (self, other) if not each.rules.canonical]
        if len(old) == 1:
            noted = (old[0].notations or {}).items()
            respelled = [name for name, seen in noted if _RESPELLED.intersection(seen)]
            if odd_names := {*respelled, *old[0].options.whole}:
                return f"they spell the values of {quoted(min(odd_names))} differently"
        elif old and (odd_names := self.whole_keys ^ other.whole_keys):
            return f"only one has --whole for {quoted(min(odd_names))}"
        if (with_fields or self.options.one_hot) and self.fields != other.fields:
            return "their columns are in another order"
        own, others = self.vocabulary, other.vocabulary
        if own is not None and others is not None and not own.starts_with(others):
            return "their vocabularies differ"
        return None

    @property
    def whole_keys(self) -> set[str]:
        return set(map(column_key, self.options.whole))

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        learned, arrays = _stored_transform(self.transform) if self.transform else (None, {})
        stored = StoredEncoder(
            version=self.spelling,  # an old encoder stays as it was
            columns=list(self.columns),
            options=StoredEncodeOptions(**self.options.as_dict()),
            positive_label=self.positive_label,
            time_format_seen=self.time_format_seen,
            spelling=self.spelling,
            decimal=self.decimal,
            notations=self.notations,
            learned=learned,
            places=self.places,
            utc_offsets=self.utc_offsets if self.rules.canonical else [],
            clock_changes=self.clock_changes,
        )
        if snapshots := self.history.snapshots:
            clocks = [each.clock for each in snapshots]
            stored.live = StoredLive(clocks, self.history.patience, self.history.has_twins)
            for number, each in enumerate(snapshots):
                names = (f"{_LEARNED}live{number}.{name}" for name in Snapshot._fields[1:])
                arrays |= zip(names, each[1:], strict=True)
        stored.tables = [(each.key, list(each.names)) for each in self.tables]
        stored.added = list(self.added)
        for number, table in enumerate(self.tables):
            arrays |= {f"{_LEARNED}table{number}.{x}": getattr(table, x) for x in _TABLE_ARRAYS}
        if samples := self.arrivals.samples:
            fields = [(label, list(own.fields)) for label, own in samples.items()]
            ends = list(self.arrivals.ends.items())
            stored.arrivals = StoredArrivals(self.arrivals.as_of, self.arrivals.spans, fields, ends)
            arrays[f"{_LEARNED}delay_marks"] = self.arrivals.marks
            arrays |= {f"{_LEARNED}delays{label}": own.rows for label, own in samples.items()}
        if self.vocabulary is not None:
            arrays |= self.vocabulary.stored()
        return msgspec.to_builtins(stored), arrays


def restored_encoder(settings: Any, arrays: Mapping[str, Array]) -> Encoder:
    """Of any version, from a model or a .json. Raises ModelError, which names no file."""
    try:
        return _restored(validated(settings, StoredEncoder, "its encoder"), arrays)
    except ValueError as error:
        raise ModelError(f"its encoder is damaged: {str(error).rstrip('.')}.") from None


def _restored(stored: StoredEncoder, arrays: Mapping[str, Array]) -> Encoder:
    msgspec.json.encode(stored)  # refuses half a surrogate pair, which JSON can hold
    options = EncodeOptions.parse(msgspec.structs.asdict(stored.options))
    options.check()
    tokens = {name: each for name, each in arrays.items() if not name.startswith(_LEARNED)}
    _require(stored.learned or not options.learned_flag(), "it lacks its learned features")
    _require(options.one_hot or options.hash_bits, "it neither hashes nor has a vocabulary")
    _require(options.one_hot or not tokens, "it both hashes and has a vocabulary")
    known = {column_key(name) for name in stored.columns if name}
    _require(known.issuperset(map(column_key, options.named())), "a column is missing")
    encoder = Encoder(
        options,
        tuple(stored.columns),
        stored.positive_label,
        _restored_vocabulary(tokens) if options.one_hot else None,
        stored.time_format_seen,
        SPELLINGS[stored.spelling],
        stored.decimal,
        stored.notations,
        places=stored.places,
        utc_offsets=stored.utc_offsets or _noted_offsets(stored),
        clock_changes=sorted(stored.clock_changes),
    )
    _require(encoder.dimensions <= limits.DISTINCT_FEATURES and encoder.fields, "it is too large")
    if stored.learned is not None:
        encoder.transform = _restored_transform(encoder.fields, stored.learned, arrays)
    if stored.live is not None:
        encoder.history = _restored_history(stored.live, arrays)
    if stored.arrivals is not None:
        encoder.arrivals = _restored_arrivals(stored.arrivals, arrays)
    encoder.tables = tuple(_restored_table(n, *x, arrays) for n, x in enumerate(stored.tables))
    encoder.added = tuple(stored.added)
    return encoder


def _restored_arrivals(stored: StoredArrivals, arrays: Mapping[str, Array]) -> Arrivals:
    samples = {}
    for label, fields in stored.samples:
        rows = arrays.get(f"{_LEARNED}delays{label}", np.empty(()))
        sound = rows.dtype == np.int64 and rows.shape[1:] == (KEYS + len(fields),)
        _require(sound, "its delays have the wrong shape")
        samples[label] = DelaySample(fields, rows)
    marks = arrays.get(f"{_LEARNED}delay_marks", np.empty(()))
    _require(marks.ndim == 1 and marks.dtype == np.int64, "its delays have the wrong shape")
    return Arrivals(stored.as_of, stored.spans, samples, dict(stored.ends), marks)


def _restored_table(
    number: int, key: str, names: list[str], arrays: Mapping[str, Array]
) -> SideTable:
    found = [arrays.get(f"{_LEARNED}table{number}.{x}", np.empty(())) for x in _TABLE_ARRAYS]
    (keys, text, ends), kinds = found, _TABLE_ARRAYS.values()
    sound = all(x.ndim == 1 and x.dtype == kind for x, kind in zip(found, kinds, strict=True))
    sound = sound and len(keys) > 0 and len(ends) == len(names) * (len(keys) + 1) + 1
    _require(sound and (np.diff(ends, prepend=0, append=len(text)) >= 0).all(), "a table is cut")
    return SideTable(key, tuple(names), keys, text, ends)


def _restored_history(stored: StoredLive, arrays: Mapping[str, Array]) -> LiveHistory:
    snapshots = []
    for number, clock in enumerate(stored.clocks):
        names = (f"{_LEARNED}live{number}.{name}" for name in Snapshot._fields[1:])
        keys, cells, queue = (arrays.get(name, np.empty(())) for name in names)
        shapes = (keys.size,), (keys.size + 1, CELL), (queue.size // EVENT, EVENT)
        sound = (keys.shape, cells.shape, queue.shape) == shapes and np.isfinite(cells).all()
        typed = keys.dtype == queue.dtype == np.int64 and cells.dtype == np.float64
        _require(sound and typed, "its live counters have the wrong shape")
        snapshots.append(Snapshot(clock, keys, cells, queue))
    return LiveHistory(snapshots, stored.patience, stored.has_twins)


def _noted_offsets(stored: StoredEncoder) -> list[int]:
    """Spelling 2 noted whether times had an offset, but not which: any two stand for that."""
    seen = {shown for column in (stored.notations or {}).values() for shown in column}
    epoch = (stored.time_format_seen or "").startswith(("epoch", "%s")) and stored.spelling == 2
    return [0, 3600] if "07:00+01:00" in seen else [0] * (epoch or "06:00Z" in seen)


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _restored_vocabulary(arrays: dict[str, Array]) -> Vocabulary:
    """In a serving export it has its table, and then its text is padded."""
    slots = arrays.pop("token_slots", None)
    _require(set(arrays) == {"tokens", "token_ends"}, "it lacks its vocabulary")
    whole, ends = arrays["tokens"], arrays["token_ends"]
    shaped = whole.dtype == np.uint8 and ends.dtype == np.int64 and whole.ndim == ends.ndim == 1
    _require(shaped and len(ends), "its vocabulary has the wrong shape")
    text = whole if slots is None else whole[:-PADDING]
    ordered = ends[0] == 0 and ends[-1] == len(text) and np.all(ends[1:] > ends[:-1])
    _require(ordered, "its vocabulary is out of order")
    text.tobytes().decode()
    _require(np.all(text[ends[:-1]] & 0xC0 != 0x80), "a token starts inside a letter")
    if slots is None:
        return Vocabulary(text, ends)
    shaped = slots.dtype == np.uint64 and slots.ndim == 1 and len(slots).bit_count() == 1
    safe = shaped and not slots.all() and slots.view(np.uint32)[::2].max() < len(ends)
    _require(safe, "the table of its vocabulary cannot be searched")
    return Vocabulary(text, ends, TokenTable(slots, whole, ends))


def _stored_transform(transform: Transform) -> tuple[StoredTransform, dict[str, Array]]:
    trees = transform.trees
    own, for_trees = (
        StoredCounts(c.counters, c.rows, c.prior) for c in (transform.counts, trees.counts)
    )
    positions = sorted((index, masked(name)) for index, name in transform.positions.items())
    settings = StoredTransform(
        transform.bins, own, for_trees, trees.number_fields, positions, transform.position
    )
    arrays = {
        "knots": transform.knots,
        "counts": transform.counts.entries(),
        "tree_counts": trees.counts.entries(),
        **{f"tree_{name}": array for name, array in trees.forest._asdict().items()},
    }
    return settings, {_LEARNED + name: array for name, array in arrays.items()}


def _restored_transform(
    fields: tuple[Field, ...], stored: StoredTransform, arrays: Mapping[str, Array]
) -> Transform:
    """Raises ValueError for all that a kernel could not safely use."""

    def array(name: str, like: Array) -> Array:
        """Where `like` has no rows, it may have any number."""
        found = arrays.get(_LEARNED + name, np.empty(()))
        shape = (len(like) or found.size // like.shape[1], like.shape[1])
        if (found.shape, found.dtype) != (shape, like.dtype):
            raise ValueError(f"its {name} have the wrong shape")
        return found

    def counts(name: str, settings: StoredCounts) -> Counts:
        made = Counts(settings.counters, settings.rows, settings.prior)
        made.fill(array(name, made.cells[:0])[: limits.COUNTED_KEYS])
        return made

    shapes = new_forest(len(array("tree_leaves", new_forest().leaves)))._asdict()
    forest = Forest(**{name: array(f"tree_{name}", like).copy() for name, like in shapes.items()})
    trees = Trees(stored.tree_numbers, counts("tree_counts", stored.tree_counts), forest)
    made = Transform(fields, counts("counts", stored.counts), trees, dict(stored.positions))
    made.knots = array("knots", np.zeros((len(made.quantile_fields), KNOTS), np.float32)).copy()
    made.position, made.bins = stored.position, stored.bins
    used = [*stored.counts.counters, *stored.tree_counts.counters, stored.tree_numbers]
    if (
        len(made.knots) != len(made.quantile_fields)
        or {len(each) for each in forest} != {len(trees)}
        or any(number >= len(fields) for numbers in used for number in numbers)
        or np.any(forest.columns >= trees.inputs)
        or not (np.isfinite(made.knots).all() and np.isfinite(forest.leaves).all())
        or made.position not in (made.positions or {0})
    ):
        raise ValueError("its learned features do not fit its fields")
    return made


def with_only(encoder: Encoder, indices: Array) -> tuple[Encoder, Array]:
    """The encoder with no token but those of these indices, and what the indices become."""
    if encoder.vocabulary is None:
        return encoder, indices
    used = np.zeros(encoder.dimensions + 1, bool)
    used[indices[indices <= encoder.dimensions]] = True
    return _renumbered(encoder, encoder, used[len(encoder.fields) + 1 :], indices)


def with_fields_of(old: Encoder, new: Encoder, indices: Array) -> tuple[Encoder, Array]:
    """`new`, with the tokens of the fields that it kept, and what the indices become."""
    if old.vocabulary is None:
        return new, indices
    kept = np.ones(len(old.vocabulary), bool)
    for gone in set(old.fields) - set(new.fields):
        kept &= ~old.vocabulary.having_prefix((gone.name + "=").encode())
    return _renumbered(old, new, kept, indices)


def field_places(encoder: Encoder, other: Encoder) -> Array:
    """The place of each of its fields among those of the other, or -1."""
    places = {field: place for place, field in enumerate(other.fields)}
    return np.array([places.get(field, -1) for field in encoder.fields])


def _renumbered(old: Encoder, new: Encoder, kept: Array, indices: Array) -> tuple[Encoder, Array]:
    assert old.vocabulary is not None
    tokens = np.where(kept, len(new.fields) + np.cumsum(kept), GONE)
    numbers = np.concatenate([[GONE], field_places(old, new) + 1, tokens]).astype(np.uint64)
    known = (indices > 0) & (indices <= old.dimensions)
    renumbered = np.where(known, numbers[np.minimum(indices, len(numbers) - 1)], indices)
    return dataclasses.replace(new, vocabulary=old.vocabulary.only(kept)), renumbered
