"""What each column of a sample of rows looks like."""

import dataclasses
import math

import numpy as np

from ctrlr import limits
from ctrlr.data.block import Block, Labels, Needs
from ctrlr.data.profile import ColumnSummary, ValueKind, last_tenth, shift_between
from ctrlr.data.row_sample import RowSample
from ctrlr.features.encoder import Encoder
from ctrlr.features.featurizer import Featurizer
from ctrlr.features.hashing import hash_cells
from ctrlr.features.vocabulary import TokenCounter, empty_table
from ctrlr.io.tables.batch import Batch
from ctrlr.io.tables.cell_grid import CellGrid
from ctrlr.io.tables.cells import TextCells, read_only
from ctrlr.io.tables.numbers import read_numbers
from ctrlr.io.tables.times import TimeReader
from ctrlr.runtime.arrays import Array

_VALUES, _QUANTILES = 16, 20
_LETTERS = 40  # of a value that are kept
_COMMON = 0.02  # rarer values move by chance alone in a tenth of a sample
_KINDS: dict[str, ValueKind] = {"real": "real", "bucket": "number", "clock": "time"}


def _column_kinds(encoder: Encoder) -> dict[str, ValueKind]:
    """For each column that features are made of."""
    kinds: dict[str, ValueKind] = {}
    for part in (part for field in encoder.fields for part in field.parts):
        kinds.setdefault(part.column, _KINDS.get(part.kind.tokenizer, "text"))
    return kinds


def add_to_sample(sample: RowSample, batch: Batch, good: Array, featurizer: Featurizer) -> None:
    """Offer it the good rows of a log's next batch."""
    if not sample.rows_seen:
        sample.columns, sample.decimal = tuple(featurizer.columns), batch.decimal
    sample.time_format = sample.time_format or featurizer.times.format
    sample.see(len(good), lambda rows: batch.spans(sample.columns, good[rows]))


def sampled_rows(sample: RowSample, encoder: Encoder) -> tuple[Batch, Block]:
    """The rows of a sample that has some: as they were written, and as a model would score them."""
    batch = _batch_of(sample)
    featurizer = Featurizer(encoder, Needs(Labels.IGNORED, fields=True), None, sample.time_format)
    featurizer.settle(batch)
    table = empty_table() if encoder.vocabulary is None else TokenCounter(encoder.vocabulary).table
    return batch, featurizer.block(batch, featurizer.check(batch), table, np.zeros(0, np.uint8))


def sort_if_shuffled(sample: RowSample, encoder: Encoder) -> bool:
    """By time, since how the end of a log differs from its start tells what change is ordinary."""
    times = [name for name, kind in _column_kinds(encoder).items() if kind == "time"]
    if not (times and sample.time_format):
        return False
    reader = TimeReader(sample.time_format, times[0])
    order = np.argsort(reader.clock(_batch_of(sample).cells(times)), kind="stable")
    cut = last_tenth(len(order))
    shuffled = 2 * np.count_nonzero(order[cut:] >= cut) < len(order) - cut
    if shuffled:
        sample.reorder(order)
    return bool(shuffled)


def _batch_of(sample: RowSample) -> Batch:
    text, ends, rows = sample.cells()
    places = {name: place * rows for place, name in enumerate(sample.columns)}
    cells = TextCells(read_only(text, np.uint8), read_only(ends, np.int32), np.empty(0), rows, 1, 0)
    columns = CellGrid(cells, places)
    return Batch("the sample", rows, columns, lambda row: row + 1, False, sample.decimal)


def summarize(batch: Batch, encoder: Encoder) -> list[ColumnSummary]:
    """All that can be told without a model."""
    present = [each for each in _column_kinds(encoder).items() if each[0] in batch.columns]
    kinds = dict(present[: limits.PROFILED_COLUMNS])
    texts = [name for name, kind in kinds.items() if kind == "text"]
    numbers = [name for name, kind in kinds.items() if kind in ("number", "real")]
    read = dict(zip(texts, hash_cells(batch.cells(texts)), strict=True))
    read |= dict(zip(numbers, read_numbers(batch, numbers) if numbers else (), strict=True))
    summaries = []
    for name, kind in kinds.items():
        filled = batch.cells([name]).lengths(0) > 0
        summary = ColumnSummary(name, kind, _share(~filled))
        if kind == "text":
            summary = _of_text(summary, batch, read[name], filled)
        elif kind != "time":
            summary = _of_numbers(summary, read[name])
        summaries.append(summary)
    return summaries


def _of_text(summary: ColumnSummary, batch: Batch, digests: Array, filled: Array) -> ColumnSummary:
    rows, cut = batch.rows, last_tenth(batch.rows)
    # Each digest with its row below it, so that one plain sort groups them and keeps their order.
    keys = np.sort(digests[filled].astype(np.int64) << 16 | np.flatnonzero(filled))
    if not len(keys):
        return summary
    starts = np.flatnonzero(np.diff(keys >> 16, prepend=-1))
    counts, firsts = np.diff(starts, append=len(keys)), keys[starts] & 0xFFFF
    late = np.add.reduceat(keys & 0xFFFF >= cut, starts, dtype=np.int64)
    top = firsts[(commonest := np.argsort(firsts - (counts << 16))[: _VALUES + 1])]
    listed = zip(top[:_VALUES].tolist(), counts[commonest].tolist(), strict=False)
    cells = batch.cells([summary.name])
    begins, ends = cells.spans(0)
    values = tuple(
        (
            _kept_text(cells.text[begins[row] : ends[row]].tobytes(), digests[row]),
            round(count / rows, 4),
        )
        for row, count in listed
    )
    after, before = late / max(rows - cut, 1), (counts - late) / cut
    moves = (after - before)[np.maximum(after, before) > _COMMON]
    return dataclasses.replace(
        summary,
        values=values,
        rest=round(int(counts[commonest[-1]]) / rows, 4) if len(counts) > _VALUES else 0.0,
        distinct=len(counts),
        late_shift=_beyond_noise(max(moves[moves > 0].sum(), -moves[moves < 0].sum()), rows - cut),
    )


def _kept_text(cell: bytes, digest: int) -> str:
    """Long values that start alike stay apart."""
    text = cell.decode(errors="replace")
    return text if len(text) <= _LETTERS else f"{text[:_LETTERS]}…{digest:08x}"


def _of_numbers(summary: ColumnSummary, numbers: Array) -> ColumnSummary:
    cut = last_tenth(len(numbers))
    whole, early, late = (_spread(summary, own) for own in (numbers, numbers[:cut], numbers[cut:]))
    shift = _beyond_noise(shift_between(early, late), len(numbers) - cut)
    return dataclasses.replace(whole, late_shift=shift)


def _spread(summary: ColumnSummary, numbers: Array) -> ColumnSummary:
    known = np.isfinite(numbers)  # the rows are sound, so any other cell is a word for missing
    others = np.sort(numbers[known & (numbers != 0)])
    places = np.arange(1, 2 * _QUANTILES, 2) * len(others) // (2 * _QUANTILES)
    return dataclasses.replace(
        summary,
        empty=_share(~known) if len(numbers) else 1.0,
        zero=_share(numbers[known] == 0),
        quantiles=tuple(others[places].tolist()) if len(others) else (),
    )


def _beyond_noise(shift: float, rows: int) -> float:
    return round(max(0.0, float(shift) - 2 / math.sqrt(max(rows, 1))), 4)


def _share(holds: Array) -> float:
    return round(int(np.count_nonzero(holds)) / max(len(holds), 1), 4)
