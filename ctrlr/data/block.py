"""The unit that every reader makes, what a reader is asked for, and what a label may be."""

import enum
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from ctrlr.config.common import ReadOptions
from ctrlr.errors import DataError, NoRowsError, UsageError, quoted
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import kernel, u64
from ctrlr.runtime.progress import Observer

LARGEST = 3.4e38  # numbers are learned from as float32
NO_GROUP = (1 << 64) - 1
LABEL, WEIGHT, DELAY = range(3)  # in `Targets.outcomes`
FINAL = -1.0  # the delay of a label that has no column of delays. An unknown one is NaN.

_SILENT = logging.Logger("silent", logging.CRITICAL)


def notes(quiet: bool) -> logging.Logger:
    """Where a reader sends its notes and warnings."""
    return _SILENT if quiet else logging.getLogger(__name__)


class Labels(enum.IntEnum):
    """What a label may be. Readers check it, because only they know the line."""

    BINARY = 0  # delivered as 0 or 1
    REAL = 1
    CLASS = 2  # any whole number
    IGNORED = 3  # may be absent; the values delivered mean nothing


class Learned(enum.Enum):
    """How rows get the learned features of a model that has any."""

    FOR_SCORING = enum.auto()  # at the position that is held fixed, unless a label is judged
    FOR_VALIDATION = enum.auto()  # at their own, and only once the training rows are read
    NOT_YET = enum.auto()  # encoded, with fields, their own position and any derived numbers
    NEVER = enum.auto()  # likewise, but with nothing that is derived from other rows


@dataclass(frozen=True)
class RowSpec:
    """What the consumer of a source wants of each row."""

    labels: Labels = Labels.BINARY
    fields: bool = False
    columns: tuple[str, ...] = ()  # cells of a raw log to carry along
    identified: bool = False  # with the ids and times that a raw log has
    whole_lines: bool = False  # a line of counts is one row, whose label is its click rate
    quiet: bool = False  # no notes or warnings, for data that is read a second time
    learned: Learned = Learned.FOR_SCORING
    # For rows that name their fields: the name of each. Any other name takes the next number.
    namespaces: tuple[str, ...] = ()
    observer: Observer = field(default_factory=Observer)  # of its batches and blocks
    output: int = 0  # which of a model's labels, or its value, the rows are to have as theirs
    as_of: int | None = None  # in microseconds. Later rows are left out, and later labels are 0.
    origins: bool = False  # fields from a raw log, though entries add up as they do without


class Targets(NamedTuple):
    """What is known of some rows beside their features. The first axis of each array is the row."""

    labels: Array  # float64
    weights: Array | None = None  # float32; None when all are 1
    groups: Array | None = None  # uint64: each row's qid or NO_GROUP, or a hash of its group
    times: Array | None = None  # int64, as `TimeReader.instants` gives them
    ids: Array | None = None  # uint64: a hash of what tells rows with the same features apart
    outcomes: Array | None = None  # float32 [rows, outputs, 3]: each label, weight and delay

    def of_output(self, output: int) -> "Targets":
        assert self.outcomes is not None
        labels, weights = self.outcomes[:, output, LABEL], self.outcomes[:, output, WEIGHT]
        own = None if (weights == 1).all() else weights.copy()
        return self._replace(labels=labels.astype(np.float64), weights=own)

    @property
    def clicked(self) -> Array:
        return self.labels > 0

    @property
    def dense_weights(self) -> Array:
        """As float64, also when all are 1."""
        return np.ones(len(self.labels)) if self.weights is None else self.weights.astype(float)

    def unsampled(self, negatives_kept: float) -> "Targets":
        """With each non-click weighted for those that it stands for."""
        if negatives_kept == 1:
            return self
        weights = self.dense_weights / np.where(self.clicked, 1, negatives_kept)
        return self._replace(weights=weights.astype(np.float32))

    def take(self, rows: Array | slice) -> "Targets":
        return Targets(self.labels[rows], *(x if x is None else x[rows] for x in self[1:]))

    @classmethod
    def joined(cls, parts: Sequence["Targets"]) -> "Targets":
        """What only some parts have is lost, but for weights."""
        if any(each.weights is not None for each in parts):
            parts = [x._replace(weights=x.dense_weights.astype(np.float32)) for x in parts]
        whole: list[Any] = [
            None if any(x is None for x in arrays) else np.concatenate(arrays)
            for arrays in zip(*parts, strict=True)
        ]
        return cls(*whole)


@dataclass(frozen=True)
class Block:
    """A run of rows in CSR form. Every array is contiguous, writable and of just this type.

    A row holds no zero value, and no index twice (with fields: twice in one field). Its
    indices need not ascend. Where blocks end depends on bytes, so no result may depend on it.
    """

    offsets: Array  # int64, one more than rows, from 0
    indices: Array  # uint64
    targets: Targets
    values: Array | None = None  # float32; None when all are 1
    fields: Array | None = None  # uint16; None unless both needed and in the input
    columns: Mapping[str, Any] = field(default_factory=dict)  # pyarrow arrays of UTF-8 text
    # For each bad row that was skipped, how many of this block's rows came before it.
    skipped: Array = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def rows(self) -> int:
        return len(self.offsets) - 1

    def gather(self, rows: Array | slice) -> "Block":
        """`columns` are left behind."""
        offsets, gather = gathering(self.offsets, rows)
        return Block(offsets, targets=self.targets.take(rows), **self._entries(gather))

    def only_entries(self, kept: Array) -> "Block":
        """Each row with just the entries for which `kept` is true."""
        places = np.flatnonzero(kept)
        offsets = places.searchsorted(self.offsets)
        return replace(self, offsets=offsets, **self._entries(lambda entries: entries[places]))

    def _entries(self, pick: Callable[[Array], Array]) -> dict[str, Any]:
        arrays = {"indices": self.indices, "values": self.values, "fields": self.fields}
        return {name: pick(array) for name, array in arrays.items() if array is not None}


def record_numbers(rows: int, skipped: Array, before: int) -> tuple[Array, int]:
    """Each row's place in its log, in which bad rows count, and the place that follows."""
    places = np.arange(rows)
    return before + places + skipped.searchsorted(places, "right"), before + rows + len(skipped)


def gathering(offsets: Array, rows: Array | slice) -> tuple[Array, Callable[[Array], Array]]:
    """For those rows of a CSR matrix: their new offsets, and a function that gives their entries.

    Rows are named by their places or a mask, or by a slice, whose entries are not copied.
    """
    if isinstance(rows, slice):
        own = offsets[rows.start : rows.stop + 1]
        return own - own[0], lambda entries: entries[own[0] : own[-1]]
    rows = np.flatnonzero(rows) if rows.dtype == bool else rows
    starts = offsets[rows].astype(np.int64)
    new = np.append(0, (offsets[rows + 1] - starts).cumsum())

    def gather(entries: Array) -> Array:
        gathered = np.empty(new[-1] if len(entries) else 0, entries.dtype)
        if len(gathered):
            _copy_spans(entries, starts, new, gathered)
        return gathered

    return new.astype(offsets.dtype), gather


@kernel
def _copy_spans(entries: Array, starts: Array, offsets: Array, gathered: Array) -> None:
    for row, start in enumerate(starts):
        for entry in range(offsets[row], offsets[row + 1]):
            gathered[u64(entry)] = entries[u64(start + entry - offsets[row])]


class Source(Protocol):
    """Rows in order. A source may stand on a pipe, so it is read once."""

    @property
    def name(self) -> str:
        """What messages call it."""

    def blocks(self) -> Iterator[Block]:
        """Raises DataError for a bad row, and when there are no rows at all."""

    def fraction_read(self) -> float | None:
        """How far reading has come, from 0 to 1, if the size is known."""


class BadRows:
    """Counts bad rows against --skip-bad-rows."""

    SHOWN = 5

    def __init__(self, allowed: int, quiet: bool = False) -> None:
        self.allowed = allowed
        self.count = 0
        self._quiet = quiet

    def add(self, error: DataError) -> None:
        self.count += 1
        if self.count > self.allowed:
            raise self.too_many(error)
        if self.count <= self.SHOWN:
            notes(self._quiet).warning("skipped %s", error)

    def too_many(self, last: DataError) -> DataError:
        more = f" That is more bad rows than --skip-bad-rows {self.allowed} allows."
        return DataError(last.cause + more, last.file, last.line) if self.allowed else last

    def report(self) -> None:
        if self.count:
            rows = f"{self.count:,} bad row{'s' * (self.count > 1)}"
            notes(self._quiet).warning("skipped %s in all.", rows)

    def no_rows(self, name: str) -> NoRowsError:
        cause = "every row is bad." if self.count else "it is empty: it has no rows."
        return NoRowsError(cause, name)


class FileSource(Source, Protocol):
    """A source whose bad rows can be counted along with those of others."""

    bad_rows: BadRows


def as_labels(numbers: Array, kind: Labels, positive: float = math.nan) -> Array:
    """float64, with NaN where a number is no label of this kind.

    Binary labels come out as 0 or 1. `positive` is the label of a click, if the user named one.
    """
    if kind is Labels.BINARY and not math.isnan(positive):
        return np.where(np.isnan(numbers), np.nan, numbers == positive)
    if kind is Labels.BINARY:
        return np.where((np.abs(numbers) == 1) | (numbers == 0), numbers == 1, np.nan)
    if kind is Labels.CLASS:
        whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2.0**53)
        return np.where(whole, numbers, np.nan)
    return np.where(np.abs(numbers) < LARGEST, numbers, np.nan)


def positive_number(label: str | None, advice: str = "") -> float:
    """--positive-label for a format whose labels are numbers: NaN when it is not given."""
    if label is None:
        return math.nan
    try:
        if math.isfinite(number := float(label)):
            return number
    except ValueError:
        pass
    cause = f"--positive-label: {quoted(label)} is not a number, as these labels are."
    raise UsageError(f"{cause} {advice}".rstrip())


def require_labels(options: ReadOptions, needs: RowSpec) -> None:
    if options.no_labels and needs.labels is not Labels.IGNORED:
        raise UsageError("This needs labels, so --no-labels cannot be used.")
