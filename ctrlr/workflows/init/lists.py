"""A log with a list of what was shown in each row, and a list of what was clicked."""

import dataclasses
import itertools

import numpy as np

from ctrlr.config.encode import EncodeOptions
from ctrlr.features.candidates import exploded, item_keys, items_of
from ctrlr.io.tables.batch import Batch, take
from ctrlr.io.tables.columns import ColumnSpec, find_columns
from ctrlr.workflows.init.sample import LogSample

_LOOKED_AT, _MOST_ROWS = 1000, 100_000


def find_lists(sample: LogSample, given: EncodeOptions) -> tuple[str, str] | None:
    """The candidates and the clicked. Nearly each of the latter is among its row's former."""
    names = list(sample.columns)
    if given.candidates and given.clicked:
        places = find_columns(names, ColumnSpec([given.candidates, given.clicked]), sample.name)
        return names[places[given.candidates]], names[places[given.clicked]]
    if given.label or not (clicks := [name for name in names if "click" in name.lower()]):
        return None
    first = {name: cells[:_LOOKED_AT] for name, cells in sample.columns.items()}
    keys = {name: item_keys(*items_of(cells)) for name, cells in first.items()}
    for shown, clicked in itertools.product(names, clicks):
        are_many = len(keys[shown]) >= 2 * len(first[shown])
        if are_many and 0 < len(keys[clicked]) < 0.75 * len(keys[shown]):
            are_flags = set(first[clicked].unique().to_pylist()) <= {"0", "1", ""}
            if not are_flags and np.isin(keys[clicked], keys[shown]).mean() > 0.99:
                return shown, clicked
    return None


def with_a_row_each(sample: LogSample, candidates: str, clicked: str) -> LogSample:
    rows = len(sample.columns[candidates])
    length = len(items_of(sample.columns[candidates])[1]) / rows
    kept = np.arange(0, rows, int(1 + rows * length // _MOST_ROWS))
    columns = {name: take(cells, kept) for name, cells in sample.columns.items()}
    longer = exploded(candidates, clicked, False, Batch(sample.name, len(kept), columns, int))
    columns = {name: longer.columns[name] for name in sample.columns}
    return dataclasses.replace(sample, columns=columns, total_rows=sample.total_rows * length)
