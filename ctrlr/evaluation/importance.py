"""Permutation importance (Breiman 2001): how much the loss rises when a column is shuffled.

It is a priority sample (Duffield, Lund and Thorup 2007): the rows with the highest weight / u are
kept, for a uniform u. Clicks and non-clicks are sampled apart, so rare clicks are all kept.

The shuffling comes before encoding, so every feature made from a column changes with it.
"""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ctrlr.config.common import DEFAULT_SEED
from ctrlr.config.encode import DataOptions
from ctrlr.config.scoring import EvalOptions
from ctrlr.data.block import Block, Targets
from ctrlr.errors import DataError, ModelError
from ctrlr.evaluation.live import derived_importance
from ctrlr.evaluation.scores import GROUPS, ModelScores, accumulator_for
from ctrlr.features.dataset import Data, is_raw
from ctrlr.features.fields import FieldPart
from ctrlr.inference.predictor import Predictor
from ctrlr.io import arrow as pa
from ctrlr.io.scores import ScoredRows
from ctrlr.io.tables.batch import Batch, take
from ctrlr.io.tables.numbers import read_numbers
from ctrlr.metrics.accumulators import ClickAccumulator
from ctrlr.metrics.results import Metrics, interval
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.progress import Progress, silent
from ctrlr.runtime.randomness import permutation, random_bits
from ctrlr.runtime.threads import ordered_map

log = logging.getLogger(__name__)

_PURPOSE = int.from_bytes(b"priority")
_ROWS = 100_000
_MOST_SHUFFLES, _MOST_THREADS = 20, 8
# Each column costs a scoring of the whole sample, so time goes by rows · columns².
_CELLS_SCORED = 10**9
_FEWEST_ROWS = 1_000
_REPORT_ROWS, _REPORT_CELLS_SCORED = 20_000, 2 * 10**7
_NUMERIC = ("bucket", "real")


class SampledRows(NamedTuple):
    """In the order of the log."""

    cells: Any  # a pyarrow RecordBatch of text
    targets: Targets
    margins: Array
    priorities: Array

    def take(self, rows: Array) -> "SampledRows":
        cells, targets = take(self.cells, rows), self.targets.take(rows)
        return SampledRows(cells, targets, self.margins[rows], self.priorities[rows])

    @classmethod
    def joined(cls, parts: Sequence["SampledRows"]) -> "SampledRows":
        cells, targets, *arrays = zip(*parts, strict=True)
        return cls(pa.concat_batches(cells), Targets.joined(targets), *map(np.concatenate, arrays))


class PrioritySampler:
    """The sample depends on the rows' numbers, and not on where blocks end."""

    def __init__(self, columns: Sequence[str], size: int, binary: bool) -> None:
        self.columns, self.size, self._binary = list(columns), size, binary
        self._parts: list[SampledRows] = []
        self._seen = self._held = 0
        self._thresholds = np.zeros(2)  # for each class; no row below it can be kept

    def add(self, rows: ScoredRows) -> None:
        """Their keys must include the columns."""
        count = len(rows.scores)
        numbers = np.arange(self._seen, self._seen + count, dtype=np.uint64)
        self._seen += count
        with np.errstate(over="ignore"):  # the arithmetic is meant to wrap
            bits = random_bits(random_bits(DEFAULT_SEED, _PURPOSE), numbers)  # type: ignore[arg-type]
        priorities = rows.targets.dense_weights * 2.0**64 / (bits + 1.0)
        kept = np.flatnonzero(priorities > self._thresholds[self._classes(rows)])
        if len(kept):
            cells = pa.record_batch([rows.keys[name] for name in self.columns], self.columns)
            self._parts.append(SampledRows(cells, rows.targets, rows.scores, priorities).take(kept))
            self._held += len(kept)
        if self._held > 2.5 * self.size:
            self._prune([self.size, self.size])

    def watch(self, batches: Iterable[ScoredRows], keys: Sequence[str]) -> Iterator[ScoredRows]:
        """Add the rows, and pass them on with only these keys."""
        for rows in batches:
            self.add(rows)
            yield dataclasses.replace(
                rows, keys={x: rows.keys[x] for x in (*keys, GROUPS) if x in rows.keys}
            )

    def sample(self) -> SampledRows | None:
        """None if no row has any weight."""
        if not self._parts:
            return None
        counts = sum(np.bincount(self._classes(each), minlength=2) for each in self._parts)
        # Each class gets half of the room, and what the other leaves.
        rows = self._prune(np.maximum((self.size + 1) // 2, self.size - np.flip(counts)).tolist())
        weights = np.maximum(rows.targets.dense_weights, self._thresholds[self._classes(rows)])
        return rows._replace(targets=rows.targets._replace(weights=weights))

    def _classes(self, rows: ScoredRows | SampledRows) -> Array:
        return (rows.targets.clicked & self._binary).astype(np.intp)

    def _prune(self, sizes: Sequence[int]) -> SampledRows:
        rows = SampledRows.joined(self._parts)
        classes = self._classes(rows)
        for label, size in enumerate(sizes):
            if len(own := rows.priorities[classes == label]) > size:
                self._thresholds[label] = np.partition(own, -size - 1)[-size - 1]
        rows = rows.take(np.flatnonzero(rows.priorities > self._thresholds[classes]))
        self._parts, self._held = [rows], len(rows.margins)
        return rows


def column_importance(
    model: TrainedModel,
    data: Data,
    options: DataOptions,
    rows: int | None = None,
    progress: Progress = silent,
) -> Metrics:
    """What `inspect --importance --json` prints, from a sample of at most `rows` rows."""
    if model.encoder is None:
        raise ModelError(
            "--importance measures the columns of a raw log, but this model was trained on rows "
            "that have none. Use --top for its strongest features."
        )
    if encoded := _encoded_among(data, options):
        cause = "--importance shuffles the columns of a raw log, and this is none. Give the log."
        raise DataError(cause, encoded[0])
    if model.encoder.derivation:
        return derived_importance(model, data, options, rows)
    columns = _columns_of(model)
    size = rows or min(_ROWS, max(_FEWEST_ROWS, _CELLS_SCORED // len(columns) ** 2))
    sampler = PrioritySampler(columns, size, model.loss.binary)
    scores = ModelScores(model, data, options, columns, progress, "sampling")
    for scored in scores:
        sampler.add(scored)
    return importance_in(sampler, model, options, scores.name, progress)


def sampler_for_report(
    model: TrainedModel, data: Data, options: DataOptions
) -> PrioritySampler | None:
    """One for a quick estimate, or None where there are no columns, or too many."""
    if not (columns := _columns_of(model)) or _encoded_among(data, options):
        return None
    size = min(_REPORT_ROWS, _REPORT_CELLS_SCORED // len(columns) ** 2)
    return PrioritySampler(columns, size, model.loss.binary) if size >= _FEWEST_ROWS else None


def importance_in(
    sampler: PrioritySampler,
    model: TrainedModel,
    options: DataOptions,
    name: str,
    progress: Progress,
) -> Metrics:
    """The sampler has seen the model's scores on the data called `name`."""
    if (sample := sampler.sample()) is None or len(sample.margins) < 2:
        raise DataError("shuffling a column needs at least two rows that have any weight.", name)
    sample = _with_plain_numbers(model, sample, options, name)
    if model.loss.binary and not model.gives_probabilities:
        model = _calibrated(model, sample, name)
    # A small sample is one batch, so the threads take a column each.
    threads = min(options.threads, _MOST_THREADS) if sampler.size <= _REPORT_ROWS else 1
    each = options.replace(resources=options.resources.replace(threads=options.threads // threads))
    shuffler, increases = _Shuffler(model, sample, each, sampler.size, name), []
    for done, rise in enumerate(ordered_map(shuffler.increase, sampler.columns, threads)):
        progress("shuffling columns", done * len(sample.margins), done / len(sampler.columns))
        increases.append((sampler.columns[done], *rise))
    metric = "log_loss" if model.gives_probabilities else "mse"
    return {
        "rows": len(sample.margins),
        "metric": metric,
        metric: shuffler.loss,
        "importance": [
            {"column": column, f"{metric}_increase": mean, "interval": interval(mean, variance)}
            for column, mean, variance in sorted(increases, key=lambda each: -each[1])
        ],
    }


def _encoded_among(data: Data, options: DataOptions) -> list[str]:
    inputs = data if isinstance(data, Sequence) else ()
    return [each.name for each in inputs if each.size != 0 and not is_raw(each, options)]


def _parts_of(model: TrainedModel) -> list[FieldPart]:
    fields = model.encoder.column_fields if model.encoder else ()
    return [part for field in fields for part in field.parts]


def _columns_of(model: TrainedModel) -> list[str]:
    return list(dict.fromkeys(part.column for part in _parts_of(model)))


def _margins(model: TrainedModel, cells: Any, options: DataOptions) -> Array:
    """Without the stream's warnings, which reading the log has given already."""
    predictor = Predictor(model)
    source = predictor.stream(pa.Table.from_batches([cells]), options, labelled=False).data.source

    def score(block: Block) -> Array:
        return predictor.block_margins(block, source.name)

    return np.concatenate(list(ordered_map(score, source.blocks(), options.threads)))


def _with_column(cells: Any, name: str, column: Any) -> Any:
    return cells.set_column(cells.schema.get_field_index(name), name, column)


def _with_plain_numbers(
    model: TrainedModel, sample: SampledRows, options: DataOptions, name: str
) -> SampledRows:
    """Out of their file, cells lose its decimal mark. The right one gives the same margins."""
    strict = options.replace(read=options.read.replace(skip_bad_rows=0))
    numeric = {part.column for part in _parts_of(model) if part.kind.tokenizer in _NUMERIC}
    for mark in (None, "point", "comma"):
        cells = _respelled(sample.cells, sorted(numeric), mark) if mark else sample.cells
        try:
            if np.allclose(_margins(model, cells, strict), sample.margins, 1e-4, 1e-4):
                return sample._replace(cells=cells)
        except DataError:
            continue
    cause = "its files write numbers or times in different ways. Give them one at a time."
    raise DataError(cause, name)


def _respelled(cells: Any, names: Sequence[str], mark: str) -> Any:
    batch = Batch("", len(cells), {name: cells[name] for name in names}, int, decimal=mark)
    for name, numbers in zip(names, read_numbers(batch, names), strict=True):
        plain = pa.array(numbers, mask=~np.isfinite(numbers)).cast(pa.string())
        cells = _with_column(cells, name, pa.compute.coalesce(plain, cells[name]))
    return cells


def _calibrated(model: TrainedModel, sample: SampledRows, name: str) -> TrainedModel:
    if np.ptp(sample.targets.labels) == 0:
        cause = "this model gives no probabilities, so it needs clicks and non-clicks."
        raise DataError(cause, name)
    log.info("The model gives no probabilities, so importance is measured after a calibration.")
    accumulator = ClickAccumulator()
    accumulator.add(sample.targets, sample.margins)
    from ctrlr.evaluation.calibrate import fit_platt  # scipy.optimize is slow to import

    return dataclasses.replace(model, calibration=fit_platt(accumulator.ranking()))


class _Shuffler:
    """Gives each row the cell of another, which is drawn in proportion to its weight.

    With equal weights that is a permutation. A run of equal rows, such as the clicks and the
    non-clicks of an aggregated row, draws once, so that their noise cancels. Few rows are
    shuffled several times.
    """

    def __init__(
        self, model: TrainedModel, sample: SampledRows, options: DataOptions, size: int, name: str
    ) -> None:
        self._model, self._options, self._targets = model, options, sample.targets
        self._accumulator = accumulator_for(model, EvalOptions())
        starts = _run_starts(sample.cells)
        self._runs, distinct = np.cumsum(starts) - 1, take(sample.cells, np.flatnonzero(starts))
        before = self._losses(_margins(model, distinct, options))
        known = ~np.isnan(before)  # a class that the model never saw has no loss
        if not known.any():
            raise DataError("the model knows none of its labels.", name)
        weights = sample.targets.dense_weights
        self._shares = weights * known / weights[known].sum()
        self._before = np.nan_to_num(before)
        self.loss = float(self._shares @ self._before)

        self._shuffles = max(1, min(size // len(distinct), _MOST_SHUFFLES))
        draws = self._shuffles * len(distinct)
        self._copies = take(distinct, np.arange(draws) % len(distinct))
        ends = np.cumsum(np.bincount(self._runs, self._shares))
        self._donors = ends.searchsorted((permutation(draws, DEFAULT_SEED) + 0.5) / draws)

    def increase(self, column: str) -> tuple[float, float]:
        """The rise in the mean loss, and the variance of that estimate."""
        cells = _with_column(self._copies, column, take(self._copies[column], self._donors))
        shuffles = np.split(_margins(self._model, cells, self._options), self._shuffles)
        rises = sum(np.nan_to_num(self._losses(each)) - self._before for each in shuffles)
        rises = rises / self._shuffles
        mean = float(self._shares @ rises)
        deviations = np.bincount(self._runs, self._shares * (rises - mean))
        return mean, float(deviations @ deviations)

    def _losses(self, margins: Array) -> Array:
        """Each row's, from the margins of the runs."""
        outcomes = self._accumulator.outcomes(self._targets, margins[self._runs])
        return self._accumulator.row_losses(self._targets, outcomes)


def _run_starts(cells: Any) -> Array:
    """Whether each row differs from the one before it."""
    starts: Array = np.arange(len(cells)) == 0
    for column in cells.columns:
        differs = pa.compute.not_equal(column[1:], column[:-1]).cast(pa.uint8())
        starts[1:] |= np.from_dlpack(differs) > 0
    return starts
