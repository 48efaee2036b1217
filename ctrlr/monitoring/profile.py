"""What each column of a sample of a raw log looks like, and what a model makes of it."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ctrlr.config.common import Resources
from ctrlr.data.block import Block, Labels, RowSpec
from ctrlr.data.feature_map import FIRST_FEATURE, UNSEEN
from ctrlr.data.profile import (
    VALUE_HASHES,
    ColumnSummary,
    LogProfile,
    ValueKind,
    last_tenth,
    past_of,
    rounded,
    shift_between,
)
from ctrlr.data.windows import rows_of
from ctrlr.features.encoder import Encoder
from ctrlr.features.featurizer import Featurizer
from ctrlr.features.hashing import hash_cells, table_of
from ctrlr.features.logs import weigher_of
from ctrlr.io.tables.batch import Batch, CellGrid
from ctrlr.io.tables.cells import TextCells, read_only, word_cells
from ctrlr.io.tables.numbers import read_numbers
from ctrlr.io.tables.times import BAD, MISSING, TimeReader
from ctrlr.models.trained import TrainedModel
from ctrlr.monitoring.statistics import RowSample, StatsCollector
from ctrlr.runtime.arrays import Array

_VALUES, _QUANTILES = 16, 20
_SHOWN_BYTES = 1000  # of a value
_COMMON = 0.02  # rarer values move by chance alone in a tenth of a sample
_KINDS: dict[str, ValueKind] = {"real": "real", "bucket": "number", "clock": "time"}


_MOST_ROWS, _FEWEST_ROWS = 512, 16
_ENTRIES = 1 << 18  # that are scored for reliance in all, unless that is too few rows
_GROUPS = 1_000
_DAY = 86_400 * 10**6


def _column_kinds(encoder: Encoder) -> dict[str, ValueKind]:
    """For each column that features are made of."""
    kinds: dict[str, ValueKind] = {}
    for part in encoder.parts:
        kinds.setdefault(part.column, _KINDS.get(part.kind.tokenizer, "text"))
    return kinds


def sampled_rows(sample: RowSample, encoder: Encoder) -> Block:
    """The rows of a sample that has some, as a model would score them."""
    batch = _batch_of(sample)
    featurizer = _featurizer(batch, encoder, sample.time_format)
    return featurizer.block(batch, featurizer.check(batch), table_of(encoder.vocabulary))


def labelled_rows(sample: RowSample, model: TrainedModel) -> Block:
    """The same, of a sample that was taken in training a click model."""
    assert model.encoder is not None
    batch, encoder = _batch_of(sample), model.encoder
    label = model.positive_label or encoder.positive_label
    as_of = encoder.arrivals.as_of if encoder.options.delay else None
    featurizer = Featurizer(encoder, RowSpec(fields=True, as_of=as_of), label, sample.time_format)
    featurizer.infer_time_format(batch)
    block = featurizer.block(batch, featurizer.check(batch), table_of(encoder.vocabulary))
    [block] = [block] if as_of is None else weigher_of(encoder, as_of)([block], Resources())
    return block


def _featurizer(batch: Batch, encoder: Encoder, time_format: str | None) -> Featurizer:
    featurizer = Featurizer(encoder, RowSpec(Labels.IGNORED, fields=True), None, time_format)
    featurizer.infer_time_format(batch)
    return featurizer


def _categories(batch: Batch, encoder: Encoder, time_format: str | None) -> dict[str, TextCells]:
    """Each column of text as the model reads it, so that a value's notation does not matter."""
    featurizer = _featurizer(batch, encoder, time_format)
    cells = featurizer.check(batch).cells
    return {
        name: cells._replace(firsts=cells.firsts[place : place + 1])
        for place, name in enumerate(featurizer.texts)
    }


def _hashes(column: TextCells) -> Array:
    return np.asarray(hash_cells(column)[0] % VALUE_HASHES, np.int64)


def hashes_of(texts: Mapping[str, Sequence[str]], encoder: Encoder) -> dict[str, list[int]]:
    """Those that a summary would list for these cells of each column."""
    names, rows = list(_column_kinds(encoder)), max(map(len, texts.values()))
    words = [word for name in names for word in [*texts.get(name, ()), *[""] * rows][:rows]]
    batch = _batch(word_cells(words)._replace(rows=rows), names, None)
    return {
        name: _hashes(each).tolist() for name, each in _categories(batch, encoder, None).items()
    }


def sort_if_shuffled(sample: RowSample, encoder: Encoder) -> bool:
    """By time, since how the end of a log differs from its start tells what change is ordinary."""
    if (instants := _instants(sample, encoder)) is None:
        return False
    order = np.argsort(instants, kind="stable")
    cut = last_tenth(len(order))
    shuffled = 2 * np.count_nonzero(order[cut:] >= cut) < len(order) - cut
    if shuffled:
        sample.reorder(order)
    return bool(shuffled)


def _instants(sample: RowSample, encoder: Encoder) -> Array | None:
    times = [name for name, kind in _column_kinds(encoder).items() if kind == "time"]
    if not (times and sample.time_format):
        return None
    return TimeReader(sample.time_format, times[0]).instants(_batch_of(sample).cells(times))


def _days(instants: Array | None) -> float:
    """Going by the day of a typical row, gaps and stray times change nothing."""
    if instants is None or not len(known := instants[instants > max(BAD, MISSING)]):
        return 0.0
    counts = np.unique((known - known.min()) // _DAY, return_counts=True)[1]
    return round(len(known) / float(np.median(counts.repeat(counts))), 2)


def _batch_of(sample: RowSample) -> Batch:
    text, ends, rows = sample.cells()
    cells = TextCells(read_only(text, np.uint8), read_only(ends, np.int32), np.empty(0), rows, 1, 0)
    return _batch(cells, sample.columns, sample.decimal)


def _batch(cells: TextCells, names: Sequence[str], decimal: str | None) -> Batch:
    """The cells lie column after column."""
    columns = CellGrid(cells, {name: place * cells.rows for place, name in enumerate(names)})
    return Batch("the sample", cells.rows, columns, lambda row: row + 1, False, decimal)


def summarized(period: LogProfile, sample: RowSample, encoder: Encoder) -> LogProfile:
    """With all that can be told of its columns without a model."""
    batch, kinds = _batch_of(sample), _column_kinds(encoder)
    categories = _categories(batch, encoder, sample.time_format)
    names = [name for name, kind in kinds.items() if kind in ("number", "real")]
    numbers = dict(zip(names, read_numbers(batch, names) if names else (), strict=True))
    summaries = []
    for name, kind in kinds.items():
        cells = categories[name] if kind == "text" else batch.cells([name])
        filled = cells.lengths(0) > 0
        summary = ColumnSummary(name, kind, _share(~filled))
        if kind == "text":
            summary = _of_text(summary, cells, filled)
        elif kind != "time":
            summary = _of_numbers(summary, numbers[name])
        summaries.append(summary)
    days = _days(_instants(sample, encoder))
    return dataclasses.replace(period, sampled=batch.rows, columns=tuple(summaries), days=days)


def _of_text(summary: ColumnSummary, cells: TextCells, filled: Array) -> ColumnSummary:
    rows, cut, hashes = cells.rows, last_tenth(cells.rows), _hashes(cells)
    # Each hash with its row below it, so that one plain sort groups them and keeps their order.
    keys = np.sort(hashes[filled] << 16 | np.flatnonzero(filled))
    if not len(keys):
        return summary
    starts = np.flatnonzero(np.diff(keys >> 16, prepend=-1))
    counts, firsts = np.diff(starts, append=len(keys)), keys[starts] & 0xFFFF
    late = np.add.reduceat(keys & 0xFFFF >= cut, starts, dtype=np.int64)
    commonest = np.argsort(firsts - (counts << 16))[: _VALUES + 1]
    top, shares = firsts[commonest[:_VALUES]], (counts[commonest] / rows).round(4).tolist()
    listed, (begins, ends) = hashes[top].tolist(), (each[top].tolist() for each in cells.spans(0))
    texts = {
        digest: str(cells.text.data[begin:end][:_SHOWN_BYTES], "utf-8", "replace")
        for digest, begin, end in zip(listed, begins, ends, strict=True)
    }
    after, before = late / max(rows - cut, 1), (counts - late) / cut
    moves = (after - before)[np.maximum(after, before) > _COMMON]
    return dataclasses.replace(
        summary,
        hashes=tuple(zip(listed, shares, strict=False)),
        texts=texts,
        rest=shares[-1] if len(counts) > _VALUES else 0.0,
        distinct=len(counts),
        late_shift=_beyond_noise(max(moves[moves > 0].sum(), -moves[moves < 0].sum()), rows - cut),
    )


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
        quantiles=rounded(others[places].tolist()) if len(others) else (),
    )


def _beyond_noise(shift: float, rows: int) -> float:
    return round(max(0.0, float(shift) - 2 / math.sqrt(max(rows, 1))), 4)


def _share(holds: Array) -> float:
    return round(int(np.count_nonzero(holds)) / max(len(holds), 1), 4)


def unseen_shares(
    model: TrainedModel, block: Block, known: Array | None = None
) -> dict[str, float]:
    """Each column's share of values that the model lacks, or whose slots are not `known`.

    The block has fields. A column that has only a part in a cross is left out.
    """
    assert model.encoder is not None and block.fields is not None
    fields, slots = model.encoder.fields, model.features.find(block.indices)
    unseen = slots == UNSEEN
    if known is not None:
        unseen |= ~known[slots]
    if model.encoder.vocabulary is not None:
        unseen |= block.indices <= len(fields)  # a field's slot for values that it lacks
    entries = np.bincount(block.fields, minlength=len(fields))
    missed = np.bincount(block.fields[unseen], minlength=len(fields))
    shares: dict[str, float] = {}
    for field, share in zip(fields, (missed / np.maximum(entries, 1)).tolist(), strict=True):
        if len(field.parts) == 1 and not field.is_real:
            shares.setdefault(field.parts[0].column, round(share, 4))
    return shares


def late_unseen_shares(model: TrainedModel, block: Block, in_order: bool) -> dict[str, float]:
    """For a model that has learned these rows' log: what was new to it in the last tenth.

    If slots were given `in_order` of the rows, the highest before tells what was known by then.
    """
    cut = last_tenth(block.rows)
    before = model.features.find(block.indices[: block.offsets[cut]])
    known = np.zeros(model.features.count, bool)
    known[slice(before.max(initial=0) + 1) if in_order else before] = True
    return unseen_shares(model, block.gather(np.arange(block.rows) >= cut), known)


def reliance(model: TrainedModel, block: Block, columns: list[str]) -> dict[str, float]:
    """Each column's share of the variance that the margin loses when one column is left out.

    Each costs a scoring of the rows, so a very wide log's columns go in groups.
    """
    size = -(-len(columns) // _GROUPS)
    groups = [columns[first : first + size] for first in range(0, len(columns), size)]
    count = _ENTRIES * block.rows // max(len(columns) * len(block.indices), 1)
    rows = _spread_over(block, min(max(count, _FEWEST_ROWS), _MOST_ROWS))
    changes = _margin_changes(model, rows, groups)
    variances = np.nan_to_num([change.var(axis=0).sum() for change in changes], posinf=0)
    variances = variances.repeat(size)[: len(columns)]
    shares = variances / variances.sum() if variances.any() else variances + 1 / len(columns)
    return {name: round(share, 6) for name, share in zip(columns, shares.tolist(), strict=True)}


def _margin_changes(model: TrainedModel, block: Block, groups: list[list[str]]) -> Iterator[Array]:
    assert model.encoder is not None and block.fields is not None
    whole, places = _margins(model, block), dict[str, list[int]]()
    for place, field in enumerate(model.encoder.fields):
        for part in field.parts:
            places.setdefault(part.column, []).append(place)
    for names in groups:
        others = np.ones(len(model.encoder.fields), bool)
        others[[place for name in names for place in places[name]]] = False
        yield whole - _margins(model, block.only_entries(others[block.fields]))


def _margins(model: TrainedModel, block: Block) -> Array:
    if model.encoder is not None and model.encoder.transform is not None:
        block = model.encoder.transform.apply(block, with_fields=True)
    return model.spec.margins(model.parameters, model.capped(rows_of(block, model.features)))


def _spread_over(block: Block, count: int) -> Block:
    """About that many rows, from all parts of the block. A fixed step might meet one position of
    each page view; the golden ratio falls in with no period."""
    return block.gather(np.arange(block.rows) * 0.6180339887 % 1 * block.rows < count)


def with_columns(period: LogProfile, model: TrainedModel, stats: StatsCollector) -> LogProfile:
    assert model.encoder is not None
    in_order = not sort_if_shuffled(stats.sample, model.encoder) and stats.in_order
    block = sampled_rows(stats.sample, model.encoder)
    period = summarized(period, stats.sample, model.encoder)
    relied = reliance(model, block, [column.name for column in period.columns])
    columns = [dataclasses.replace(each, reliance=relied[each.name]) for each in period.columns]
    period = dataclasses.replace(period, columns=tuple(columns))

    # All is new in a column's first period, so there the end of it is held against the rest.
    unseen = late_unseen_shares(model, block, in_order)
    if before := model.history.features_before:
        known = np.arange(model.features.count) < before + FIRST_FEATURE
        unseen |= _of_older_columns(unseen_shares(model, block, known), model)
    return period.with_unseen(unseen)


def _of_older_columns(shares: Mapping[str, float], model: TrainedModel) -> Mapping[str, float]:
    if not any(period.columns for period in model.profile):
        return shares
    return {name: share for name, share in shares.items() if past_of(model.profile, name)}


def after_pruning(period: LogProfile, model: TrainedModel, stats: StatsCollector) -> LogProfile:
    """What was dropped will seem new in the next log."""
    assert model.encoder is not None
    shares = unseen_shares(model, sampled_rows(stats.sample, model.encoder))
    return period.with_unseen(
        {each.name: max(each.unseen, shares.get(each.name, 0)) for each in period.columns}
    )
