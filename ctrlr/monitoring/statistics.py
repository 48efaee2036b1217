"""The one collector of statistics on rows as they are read. It goes by row number alone, so a run
from a checkpoint collects what a whole one does.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from ctrlr.config.train import TrainOptions
from ctrlr.data.block import record_numbers
from ctrlr.data.outliers import Outliers
from ctrlr.data.profile import LogProfile, Marker
from ctrlr.data.windows import WINDOW_ROWS, Rows, Window
from ctrlr.io.tables.cells import Spans
from ctrlr.losses.base import loss_of
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import GOLDEN, Array, bits_at, grown
from ctrlr.runtime.intrinsics import load_u64, store_u64
from ctrlr.runtime.jit import i64, kernel, u64
from ctrlr.runtime.progress import Observer
from ctrlr.runtime.randomness import permutation

_FEWEST_ROWS, _CELLS_IN_A_ROW = 512, 16  # a wider log has fewer rows in its sample
_BYTES = 1 << 28  # a cell that takes more than its share of these is cut
_PART_ROWS, _MOST_PARTS = 2048, 16
_PRIOR_ROWS = (0.5, 4, 32, 256)
_PADDING = 16  # kernels read text a word at a time


class StatsCollector(Observer):
    """Without `options` it only samples a raw log's rows, and takes the labels that it is given."""

    def __init__(self, options: TrainOptions | None = None, sample_rows: int = 4096) -> None:
        self.sample, self.thinned = RowSample(sample_rows), ThinnedRows()
        self.totals, self.marker = LabelTotals(), Marker()
        self.classes: Array = np.empty(0)  # the labels that occur, if the loss has classes
        self.outliers: dict[int, Outliers] = {}  # by index
        self.counts: list[tuple[Array, Array]] = []  # for each shard: indices, and Σ x² of each
        self.in_order = True  # whether the model's slots follow the order of the rows
        self.profiles = options is not None and options.profile
        self.copies: Array | None = None  # a bit for each record, set for those not to sample
        self._options, self._squares, self._records = options, np.zeros(0, np.float32), 0

    def on_batch(self, batch: Any, checked: Any, featurizer: Any, block: Any, /) -> None:
        sample, good = self.sample, checked.good
        if self.copies is not None:
            numbers, self._records = record_numbers(block.rows, block.skipped, self._records)
            good = np.unique(checked.outcomes.rows[~bits_at(self.copies, numbers)])
        if not sample.rows_seen:
            columns = featurizer.sampled if self._options else featurizer.columns
            sample.columns, sample.decimal = tuple(dict.fromkeys(columns)), batch.decimal
        sample.time_format = sample.time_format or featurizer.times.format
        sample.see(len(good), lambda rows: batch.spans(sample.columns, good[rows]))

    def on_window(self, window: Window, ids: Array, /) -> None:
        self.totals.add(window.rows.labels, window.rows.weights)
        if (options := self._options) is None:
            return
        self.thinned.add(window)
        if loss_of(options).multiclass:
            self.classes = np.union1d(self.classes, window.rows.labels)
        if self.profiles:
            self.marker.see(window, ids)
        if options.prunes:
            if window.slot_count > len(self._squares):
                self._squares = grown(self._squares, len(self._squares), 2 * window.slot_count)
            _add_squares(window.rows, self._squares)

    def on_read(self, data: Any, /) -> None:
        met = np.flatnonzero(self._squares)
        self.counts.append((data.features.ids[met], self._squares[met]))
        self.outliers, self._squares = data.outliers, np.zeros(0, np.float32)

    def merge(self, later: Self) -> None:
        """Take in what a cluster's next shard collected. Its thinned rows have other slots."""
        self.sample.merge(later.sample)
        self.totals.merge(later.totals)
        self.marker.merge(later.marker)
        self.classes = np.union1d(self.classes, later.classes)
        for index, own in later.outliers.items():
            old = self.outliers.get(index, Outliers())
            self.outliers[index] = Outliers(old.count + own.count, max(old.largest, own.largest))
        self.counts += later.counts
        self.in_order, self.copies = False, later.copies


@kernel
def _add_squares(rows: Rows, counts: Array) -> None:
    for row in range(len(rows.labels)):
        start, first_value = rows.offsets[row], rows.value_offsets[row]
        valued = rows.value_offsets[row + 1] > first_value
        for entry in range(rows.offsets[row + 1] - start):
            value = rows.values[u64(first_value + entry)] if valued else 1.0
            counts[rows.slots[u64(start + entry)]] += min(max(value * value, 1e-30), 1e20)


@dataclass
class LabelTotals:
    """Sums over rows, in their order."""

    # For each run of rows, and for each power of the weights from 0 to 2: Σ 1, Σ y and Σ y².
    runs: list[list[list[float]]] = field(default_factory=list)
    changes: int = 0  # of label, from one row to the next
    ends: tuple[float, ...] = ()  # the first label and the last

    @property
    def sums(self) -> Array:
        """Those of all runs together, by the power of the weights and that of the label."""
        return np.asarray(np.reshape(self.runs, (-1, 3, 3)).sum(axis=0))

    @property
    def rows(self) -> int:
        return int(self.sums[0, 0])

    def add(self, labels: Array, weights: Array | None) -> None:
        if not len(labels):
            return
        plain = [len(labels), float(labels.sum()), float(np.einsum("i,i", labels, labels))]
        weighted = [plain, plain]
        if weights is not None and weights.min(initial=1) < weights.max(initial=1):
            terms = np.ones(len(labels)), labels, labels * labels
            powers = weights.astype(np.float64), np.square(weights, dtype=np.float64)
            weighted = [[float(np.einsum("i,i", power, x)) for x in terms] for power in powers]
        changes = int(np.count_nonzero(labels[1:] != labels[:-1]))
        self.merge(LabelTotals([[plain, *weighted]], changes, (labels[0], labels[-1])))

    def merge(self, later: "LabelTotals") -> None:
        if later.runs:
            first, last = self.ends or (later.ends[0],) * 2
            self.changes += later.changes + int(last != later.ends[0])
            self.runs += later.runs
            self.ends = first, later.ends[1]

    def period(
        self, model: TrainedModel, files: int, negatives_kept: float, labelled: bool = True
    ) -> LogProfile:
        """One without columns, of rows that were read for this model."""
        runs, has_mean = np.array(self.runs), labelled and not model.loss.multiclass
        if labelled and model.weights_are_counts:
            runs[:] = runs[:, 1:2]
        if negatives_kept < 1:
            gains = negatives_kept ** -np.array([1.0, 1.0, 2.0]) - 1
            runs[:, :, 0] += (runs[:, :, 0] - runs[:, :, 1]) * gains
        (rows, *_), (weight, summed, _), squared = runs.sum(axis=0).tolist()
        if not (has_mean and weight and math.isfinite(squared[2])):
            return LogProfile(rows, files)
        mean = summed / weight
        variance = squared[2] - 2 * mean * squared[1] + mean * mean * squared[0]
        start = int(np.cumsum(runs[:, 0, 0]).searchsorted(rows - rows / files, "right"))
        last_weight, last_sum, _ = runs[start:, 1].sum(axis=0).tolist()
        last_mean = last_sum / last_weight if last_weight else mean
        return LogProfile(rows, files, mean, math.sqrt(max(variance, 0)) / weight, last_mean)


def explained_share(values: Array, groups: Array, weights: Array) -> float:
    """The share of their variance that the mean of a row's group, less that row, explains."""
    errors = values - np.average(values, weights=weights)
    others = np.bincount(groups, errors * weights)[groups] - errors * weights
    sizes = np.bincount(groups, weights)[groups] - weights
    left = min(((errors - others / (sizes + x)) ** 2 * weights).sum() for x in _PRIOR_ROWS)
    whole = (errors**2 * weights).sum()
    return max(0.0, float(1 - left / whole)) if whole else 0.0


class ThinnedRows:
    """A few rows from all along a stream: as it grows, every second part is let go."""

    def __init__(self) -> None:
        self.parts: list[Rows] = []
        self._windows, self._stride = 0, 1

    def add(self, window: Window) -> None:
        if self._windows % self._stride == 0:
            share = math.ceil(len(window) * _PART_ROWS / WINDOW_ROWS)
            count = len(window) if window.is_short and not self._windows else share
            places = np.sort(permutation(len(window), 0)[: min(count, 8 * _PART_ROWS)])
            self.parts.append(window.rows.gather(places))
        self._windows += 1
        if len(self.parts) > _MOST_PARTS:
            self.parts, self._stride = self.parts[::2], 2 * self._stride


class _Piece(NamedTuple):
    keys: Array
    text: Array
    ends: Array  # of the cells, column after column, from 0


class RowSample:
    """A raw log's rows as text: those whose keys are below a bound, which falls as rows come. So
    the samples of the parts of a log merge into one of it all."""

    def __init__(self, size: int) -> None:
        self.rows_seen = 0
        self.columns: tuple[str, ...] = ()
        self.decimal: str | None = None  # how the log writes numbers
        self.time_format: str | None = None
        self._size = size
        self._pieces: list[_Piece] = []
        self._held = 0

    def see(self, rows: int, spans_of: Callable[[Array], Spans]) -> None:
        """The log's next rows. `spans_of` gives the cells in `columns` for some of them."""
        keys = np.arange(self.rows_seen, self.rows_seen + rows, dtype=np.uint64)
        keys *= GOLDEN
        self.rows_seen += rows
        chosen = np.flatnonzero(keys <= self._bound()) if rows else ()
        if len(chosen):
            self._pieces.append(self._copied(keys[chosen], spans_of(np.asarray(chosen))))
            self._held += len(chosen)
        if self._held > 4 * self._rows():
            self.cells()

    def merge(self, later: Self) -> None:
        """Take in the sample of the rows that follow these."""
        if not self.rows_seen:
            self.columns, self.decimal = later.columns, later.decimal
            self.time_format = later.time_format
        self._pieces += later._pieces
        self.rows_seen += later.rows_seen

    def cells(self) -> tuple[Array, Array, int]:
        """The text and the ends of the cells, column after column, and the number of rows. These
        are in the log's order."""
        keys, texts, starts, ends, before = [], [], [], [], 0
        for piece in self._pieces:
            keys.append(piece.keys)
            texts.append(piece.text)
            bounds = piece.ends + np.int32(before)
            starts.append(bounds[:-1].reshape(len(self.columns), -1))
            ends.append(bounds[1:].reshape(len(self.columns), -1))
            before += len(piece.text)
        kept = np.flatnonzero((joined := np.concatenate(keys)) <= self._bound())
        spans = Spans(np.concatenate(texts), np.hstack(starts)[:, kept], np.hstack(ends)[:, kept])
        self._pieces, self._held = [whole := self._copied(joined[kept], spans)], len(kept)
        return whole.text, whole.ends, len(kept)

    def reorder(self, order: Array) -> None:
        """Put the rows that `cells` gives in another order."""
        text, ends, rows = self.cells()
        starts, ends = (each.reshape(-1, rows)[:, order] for each in (ends[:-1], ends[1:]))
        self._pieces = [self._copied(self._pieces[0].keys[order], Spans(text, starts, ends))]

    def _rows(self) -> int:
        share = min(1.0, _CELLS_IN_A_ROW / max(len(self.columns), 1))
        return max(_FEWEST_ROWS, int(self._size * share))

    def _bound(self) -> np.uint64:
        return np.uint64(min((self._rows() << 64) // self.rows_seen, (1 << 64) - 1))

    def _copied(self, keys: Array, spans: Spans) -> _Piece:
        starts = np.ascontiguousarray(spans.starts, np.int32).reshape(-1)
        longest = _BYTES // (self._rows() * len(self.columns))
        ends = np.zeros(len(starts) + 1, np.int32)
        np.cumsum(
            np.minimum(spans.ends.reshape(-1) - starts, longest), out=ends[1:], dtype=np.int32
        )
        text, source = np.empty(ends[-1] + _PADDING, np.uint8), spans.text.view()
        source.flags.writeable = False  # so that the kernel is compiled once
        _copy_cells(source, starts, ends, text)
        return _Piece(keys, text, ends)


@kernel
def _copy_cells(source: Array, starts: Array, ends: Array, text: Array) -> None:
    """Copies whole words, and the next cell writes over what is too much."""
    for cell in range(len(starts)):
        for done in range(0, ends[cell + 1] - ends[cell], 8):
            store_u64(text, i64(ends[cell] + done), load_u64(source, i64(starts[cell] + done)))
