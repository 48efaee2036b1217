"""Rows drawn from across the data, what each column holds, and how it relates to the label."""

import collections
import contextlib
import copy
import dataclasses
import functools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctrlr.config.encode import DataOptions, column_key
from ctrlr.data.block import Labels
from ctrlr.errors import DataError, NoRowsError
from ctrlr.features.lookup import added_names, joining, side_tables
from ctrlr.io import arrow as pa
from ctrlr.io.formats.base import BatchJob
from ctrlr.io.inputs import name_of
from ctrlr.io.reader import TableReader, Tables
from ctrlr.io.tables.batch import Batch, places_among, repeated_text, take
from ctrlr.io.tables.columns import ColumnSpec, find_columns
from ctrlr.io.tables.numbers import read_labels, read_numbers
from ctrlr.io.tables.records import detect_dialect
from ctrlr.monitoring.statistics import explained_share
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.progress import Progress, silent

_ROWS, _CELLS = 50_000, 4_000_000
_BATCHES = 16  # at least, and at most twice as many
_FILES = 64

_MISSING_WORDS = (
    "na", "n/a", "#n/a", "<na>", "nan", "null", "(null)", "none", "nil", "\\n", "-", "--", "—", "?",
    "unknown", "undefined", "missing", "(not set)",
)  # fmt: skip
_MOST_STRAY_WORDS, _STRAY_SHARE = 3, 0.01
PAST_WORDS = ("past", "prior", "prev", "previous", "last", "historical", "history", "hist")
_EVENT_WORDS = (
    "request", "req", "session", "display", "impression", "imp", "auction", "search", "srch",
    "pageview", "visit", "slate", "qid",
)  # fmt: skip
_ID_WORDS = (
    "id", "ids", "uid", "uuid", "guid", "key", "code", "zip", "zipcode", "postcode", "postal",
    "sku", "index", "idx", "hash", "phone", "type", "version", "category",
)  # fmt: skip

_CLEAR_GAIN = 6.0  # nats
_KEYS, _FEWEST_PAIRS = 24, 10
_FEW_VALUES = 1000
_AMOUNT_WORDS = (
    "age", "amount", "avg", "bid", "budget", "cnt", "cost", "count", "counts", "days", "distance",
    "duration", "floor", "frequency", "freq", "income", "length", "mean", "minutes", "n", "num",
    "pct", "percent", "price", "rate", "ratio", "score", "seconds", "size", "spend", "sum", "total",
    "views", "visits",
)  # fmt: skip
_THINGS = (
    "ad", "adgroup", "advertiser", "app", "banner", "brand", "browser", "campaign", "channel",
    "city", "country", "creative", "device", "domain", "exchange", "group", "ip", "item", "model",
    "os", "page", "placement", "product", "publisher", "region", "segment", "site", "slot",
    "source", "store", "user",
)  # fmt: skip


@dataclass(frozen=True)
class LogSample:
    name: str  # of the data
    columns: Mapping[str, Any]  # pyarrow arrays of text
    total_rows: float  # an estimate, where not every row was parsed
    made_up_names: tuple[str, ...] = ()  # for a file without a header
    added: Sequence[str] = ()  # by side tables


def draw_sample(
    tables: Tables, options: DataOptions, likely: Sequence[str] = (), progress: Progress = silent
) -> LogSample:
    """`likely` are names by which to know a header that also has numbers for names."""
    options, names, made_up = with_names(tables, options, likely)
    files = 1.0
    if isinstance(tables, Sequence) and len(tables) > _FILES:
        files = len(tables) / _FILES
        tables = [tables[place] for place in _evenly(len(tables), _FILES)]
    wanted = ColumnSpec([name for name in names if name], layout=names)
    sides = side_tables(options.read, options.encode)
    names = (*names, *(added := added_names(sides, names)))
    wanted = dataclasses.replace(wanted, columns=[name for name in names if name])
    for side in sides:  # as it is written in the log
        find_columns(names, ColumnSpec([side.key]), name_of(tables))
    wanted = joining(wanted, sides)
    reader = _ThinningReader(tables, options, wanted, progress)
    batches = list(reader.map(lambda batch: batch))
    parsed = sum(batch.rows for batch in batches)
    rows = min(parsed, _ROWS, max(1000, _CELLS // len(names)))
    chosen = _evenly(parsed, rows)
    dropped = set(map(column_key, options.encode.with_outcomes_among(names).left_out))
    columns = {}
    for name in filter(None, names):
        try:
            cells = pa.concat_arrays([batch.columns[name] for batch in batches])
        except DataError:  # its type has no text
            if column_key(name) not in dropped:
                raise
            cells = repeated_text("", parsed)
        columns[name] = take(cells, chosen)
    return LogSample(reader.name, columns, parsed * files / reader.share, made_up, added)


def with_names(
    tables: Tables, options: DataOptions, likely: Sequence[str]
) -> tuple[DataOptions, tuple[str, ...], tuple[str, ...]]:
    """The options to read it by, its columns, and those again if they had to be made up."""
    if names := _header(tables, options, likely):
        return options, names, ()
    width = max(detect_dialect(each, options.read).width for each in tables[:_FILES])
    made_up = tuple(f"c{number + 1}" for number in range(width))
    options = options.replace(read=options.read.replace(columns=made_up))
    return options, _header(tables, options, ()), made_up


def _evenly(count: int, wanted: int) -> Any:
    """The first, the last, and one at random from each stretch between: rows may take turns."""
    edges = np.arange(wanted + 1) * count // wanted
    places = edges[:-1] + np.random.RandomState(0).randint(np.diff(edges))
    places[0], places[-1] = 0, count - 1
    return places


def _header(tables: Tables, options: DataOptions, likely: Sequence[str]) -> tuple[str, ...]:
    def names(expected: Sequence[str]) -> tuple[str, ...]:
        reader = TableReader(tables, options, ColumnSpec((), expected), quiet=True)
        return tuple(name.strip() for name in reader.first_columns(late=True)[1])

    if given := [*options.encode.named(), *options.encode.left_out]:
        with contextlib.suppress(DataError):
            return names(given)
    try:
        return names(())
    except NoRowsError:
        if not any(each.head().strip() for each in tables):
            raise
    with contextlib.suppress(DataError):
        return names(likely)
    return ()


class _ThinningReader(TableReader):
    """Reads everything, but parses only batches that are evenly spaced, and the last."""

    share = 1.0  # of the batches

    def __init__(
        self, tables: Tables, options: DataOptions, wanted: ColumnSpec, progress: Progress
    ) -> None:
        super().__init__(tables, options, wanted, quiet=True)
        self._progress = progress

    def _jobs(self) -> Iterator[BatchJob]:
        kept: list[BatchJob] = []
        last: collections.deque[BatchJob] = collections.deque(maxlen=1)
        stride = count = 1
        for count, job in enumerate(super()._jobs(), 1):
            last.append(job)
            if (count - 1) % stride == 0:
                kept.append(job)
            if len(kept) > 2 * _BATCHES:
                kept, stride = kept[::2], 2 * stride
            self._progress("sample", count, self.fraction_read())
        kept += [job for job in last if job is not kept[-1]]
        self.share = max(1, len(kept)) / count
        yield from kept


class ColumnProfile:
    """Row n holds values[codes[n]]. Arrays "by value" have an entry for each of `values`."""

    def __init__(self, name: str, cells: Any) -> None:
        self.name, self.rows, self.decimal = name, len(cells), "point"
        encoded = cells.dictionary_encode()
        self.values = encoded.dictionary
        self.codes: Array = np.from_dlpack(encoded.indices)
        self.counts = np.bincount(self.codes)
        self._numbers: dict[str, Array | None] = {}
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
        self.words = tuple(re.findall(r"[^\W\d_]+", spaced.casefold()))  # of its name

    def keep(self, rows: Array) -> None:
        self.codes, self.rows = self.codes[rows], len(rows)
        self.counts = np.bincount(self.codes, minlength=len(self.values))

    def named(self, words: Collection[str], last: bool = False) -> bool:
        return any(word in words for word in self.words[-1 if last else 0 :])

    @property
    def named_as_request(self) -> bool:
        """Whether it names the page view or session that neighbouring rows share."""
        return bool(re.fullmatch(f"({'|'.join(_EVENT_WORDS)})(u?u?id|key)?", "".join(self.words)))

    @property
    def named_as_id(self) -> bool:
        last = self.words[-1] if self.words else ""
        joined = last.endswith("id") and not last.endswith(("bid", "paid", "valid"))  # userid
        return self.named(_ID_WORDS) or joined

    def matches(self, pattern: str) -> Array:
        """By value."""
        found = pa.compute.match_substring_regex(self.values, pattern)
        return np.from_dlpack(found.cast("uint8")).astype(bool)

    def share(self, by_value: Array) -> float:
        """Of the rows that are not blank."""
        filled = ~self.blank
        return float(self.counts[by_value & filled].sum() / max(1, self.counts[filled].sum()))

    def texts(self, by_value: Array) -> list[str]:
        return [text.strip() for text in take(self.values, np.flatnonzero(by_value)).to_pylist()]

    @property
    def example(self) -> str:
        return str(self.values[int((~self.blank).argmax())].as_py())

    @functools.cached_property
    def empty(self) -> Array:
        return self.matches(r"^\s*$")

    @functools.cached_property
    def blank(self) -> Array:
        """By value: empty, or a word such as NULL."""
        return np.asarray(self.empty | (places_among(self.values, _MISSING_WORDS) >= 0))

    def _batch(self, decimal: str) -> Batch:
        return Batch("", len(self.values), {"": self.values}, int, decimal=decimal)

    def labels(self, positive: str | None = None) -> Array:
        """By value: 1 for a click, 0 for a non-click, and NaN for neither."""
        return read_labels(self._batch(self.decimal), "", Labels.BINARY, positive)

    @functools.cached_property
    def _readings(self) -> dict[str, Array]:
        return {mark: read_numbers(self._batch(mark), [""])[0] for mark in ("point", "comma")}

    def read(self, decimal: str) -> Array | None:
        """By value, with NaN for no number. None if it is no column of numbers."""
        if decimal not in self._numbers:
            self._numbers[decimal] = self._without_words(self._readings[decimal])
        return self._numbers[decimal]

    def _without_words(self, numbers: Array) -> Array | None:
        stray = np.isinf(numbers) & ~self.blank
        if not np.isfinite(numbers).any() or stray.sum() > _MOST_STRAY_WORDS:
            return None
        if self.share(stray) > _STRAY_SHARE:
            return None
        return np.where(np.isinf(numbers), np.nan, numbers)

    @property
    def numbers(self) -> Array | None:
        """By row."""
        by_value = self.read(self.decimal)
        return None if by_value is None else by_value[self.codes]

    @property
    def missing_words(self) -> list[str]:
        """What stands in this column of numbers in place of one."""
        return self.texts(np.isinf(self._readings[self.decimal]))

    @property
    def runs(self) -> int:
        """Stretches of rows that hold the same value."""
        return int(np.count_nonzero(np.diff(self.codes))) + 1

    @property
    def ordered(self) -> bool:
        """Whether it is numbers that only rise or only fall."""
        numbers = self.numbers
        steps = np.zeros(0) if numbers is None else np.diff(numbers)
        return len(steps) > 10 and bool((steps >= 0).all() or (steps <= 0).all())


@dataclass(frozen=True)
class Target:
    """What is to be predicted, by row."""

    values: Array  # with impressions, click rates
    clicks: bool  # whether the values are clicks, and not amounts or classes
    impressions: Array | None = None

    def explained(self, groups: Array) -> float:
        weights = np.ones(len(groups))
        if self.impressions is not None and self.impressions.any():
            weights = self.impressions / self.impressions.mean()
        return explained_share(self.values, groups, weights)

    def gain(self, groups: Array) -> float:
        """The same as a log likelihood ratio."""
        return -len(groups) / 2 * math.log(max(1e-9, 1 - self.explained(groups)))


def equal_pairs(codes: Array) -> Array:
    """Two rows of places: each with another of its code, at random, as the log may be sorted."""
    rows = len(codes)
    shuffled = np.random.RandomState(0).permutation(rows)
    order = shuffled[np.sort(codes[shuffled].astype(np.int64) * rows + np.arange(rows)) % rows]
    pairs = np.array([order[:-1], order[1:]])
    return pairs.compress(codes[pairs[0]] == codes[pairs[1]], axis=1)


class RowKeys:
    """Columns that may name things, such as users or videos, which other columns describe."""

    def __init__(
        self, columns: Sequence[ColumnProfile], target: Target, times: Array | None
    ) -> None:
        """Rows of one of the `times` may be of one list, and share what any key would not."""
        self._times = times
        several = (each for each in reversed(columns) if 2 < len(each.values) < each.rows)
        self._columns = sorted(several, key=lambda each: len(each.values))[-_KEYS:]
        self._labels = target.values
        self._pairs: dict[ColumnProfile, Array] = {}

    def without(self, columns: Collection[ColumnProfile]) -> "RowKeys":
        fewer = copy.copy(self)
        fewer._columns = [each for each in self._columns if each not in columns]
        return fewer

    def described_by(self, column: ColumnProfile) -> ColumnProfile | None:
        """The coarsest key whose rows share the column's value, though their labels differ."""
        # Of two that are as fine, the later describes the earlier.
        start = self._columns.index(column) + 1 if column in self._columns else 0
        usual = column.counts.argmax()
        for key in self._columns[start:]:
            if len(key.values) >= len(column.values):
                first, second = column.codes[self._pairs_of(key)]
                telling = (first != usual) | (second != usual)
                if telling.sum() >= _FEWEST_PAIRS and np.mean((first == second)[telling]) > 0.9:
                    return key
        return None

    def _pairs_of(self, key: ColumnProfile) -> Array:
        if key not in self._pairs:
            first, second = pairs = equal_pairs(key.codes)
            telling = (self._labels[first] != self._labels[second]) & ~key.blank[key.codes[first]]
            if self._times is not None:
                telling &= self._times[first] != self._times[second]
            self._pairs[key] = pairs.compress(telling, axis=1)
        return self._pairs[key]


def correlation(first: Array, second: Array) -> float:
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.corrcoef(first, second)[0, 1]))


def is_amount(
    column: ColumnProfile, target: Target, total_rows: float, keys: RowKeys | None = None
) -> bool:
    """Whether its numbers measure something, so that near ones are alike. Ids are not."""
    numbers = column.numbers
    if numbers is None or column.matches(r"^\s*0\d").any():
        return False
    known = numbers[~np.isnan(numbers)]
    fractional = bool((known % 1).any())
    if column.named_as_id and not column.named(_AMOUNT_WORDS):
        return fractional and len(column.values) > 100
    if fractional and len(np.unique(known)) > 100:
        return True
    measures = not column.named(("n", "num")) or _is_long_tailed(known)  # store_num does not
    if column.named(_AMOUNT_WORDS) and measures and len(column.values) > _FEW_VALUES:
        return True
    lead = _lead_of_buckets(numbers, target)
    if lead < -_CLEAR_GAIN and keys and (key := keys.described_by(column)):
        # A video's exact length stands in for its id, so see which tells more of other videos.
        _, first, things, rows = np.unique(key.codes, True, True, True)
        means = np.bincount(things, target.values) / rows
        lead = _lead_of_buckets(numbers[first], Target(means, False, rows))
    if abs(lead) > _CLEAR_GAIN:
        return lead > 0
    if fractional or column.named(_AMOUNT_WORDS):
        return True
    # Ids that are numbered by frequency look like counts. In buckets they would lose everything,
    # whereas counts lose little as categories once each value has many rows.
    plenty = total_rows > 10 * column.rows and len(column.values) < _FEW_VALUES
    return not plenty and not column.named(_THINGS, last=True) and _is_long_tailed(known)


def _lead_of_buckets(numbers: Array, target: Target) -> float:
    """How much better they predict a row that is held out than exact values do."""
    values, exact = np.unique(numbers, return_inverse=True)
    buckets = np.unique(values.view(np.uint64) >> 50, return_inverse=True)[1]
    if buckets.max() == len(values) - 1:
        return 0.0
    return target.gain(buckets[exact]) - target.gain(exact)


def _is_long_tailed(numbers: Array) -> bool:
    """Counts crowd near 0, where ids lie anywhere in their range."""
    numbers = np.abs(numbers)
    middle, most = np.median(numbers), numbers.max()
    return bool(most > 2 and middle < most / 4 and numbers.min() < 1000 and most < 1e9)


def follows_the_label(column: ColumnProfile, target: Target) -> bool:
    """Whether the size of its numbers tells something, though none may recur."""
    numbers = column.numbers
    if numbers is None:
        return False
    tenths = np.argsort(np.argsort(numbers, kind="stable")) * 10 // len(numbers)
    return target.gain(tenths) > _CLEAR_GAIN
