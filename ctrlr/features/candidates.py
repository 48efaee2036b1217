"""A log with a list of candidates in each row, as one with a row for each candidate."""

import dataclasses
from typing import Any

import numpy as np

from ctrlr.errors import quoted
from ctrlr.features.hashing import value_keys
from ctrlr.io import arrow as pa
from ctrlr.io.tables.batch import Batch, LazyColumns, joined, take, text_array
from ctrlr.runtime.arrays import GOLDEN, Array


def items_of(column: Any) -> tuple[Any, Array]:
    """The items of cells such as ["a", "b"], [1 2] or a;b, and the row of each."""
    compute = pa.compute
    inner = compute.replace_substring_regex(column, r"^\s*[\[{(]?\s*|\s*[\]})]?\s*$", "")
    has_quotes = compute.match_substring_regex(inner, "^[\"']")
    lists = compute.if_else(
        compute.match_substring_regex(inner, "[,;|]"),
        compute.split_pattern_regex(inner, r"\s*[,;|]\s*"),
        compute.utf8_split_whitespace(inner),
    )
    if has_quotes.true_count:
        between = compute.split_pattern_regex(inner, r"""^["']|["']\s*,?\s*["']|["']$""")
        lists = compute.if_else(has_quotes, between, lists)
    items, rows = lists.flatten(), np.from_dlpack(compute.list_parent_indices(lists))
    filled = np.flatnonzero(np.from_dlpack(compute.binary_length(items)))
    return take(items, filled), rows[filled].astype(np.int64)


def item_keys(items: Any, rows: Array) -> Array:
    """Equal for equal items of one row."""
    return np.asarray(value_keys(joined([items])) + rows.astype(np.uint64) * GOLDEN)


class _Repeated(LazyColumns):
    def __init__(self, batch: Batch, rows: Array) -> None:
        super().__init__(batch.columns)
        self._columns, self._rows = batch.columns, rows

    def write(self, name: str) -> Any:
        return take(self._columns[name], self._rows)


def exploded(candidates: str, clicked: str, whole_lines: bool, batch: Batch) -> Batch:
    """The column `clicked`, where there is one, becomes 1 or 0. With `whole_lines`, a row stays
    one, which is a click if any of its candidates is."""
    shown, rows = items_of(batch.columns[candidates])
    columns = {} if whole_lines else {candidates: shown}
    if clicked in batch.columns:
        clicks, click_rows = items_of(batch.columns[clicked])
        keys, click_keys = item_keys(shown, rows), item_keys(clicks, click_rows)
        if len(stray := np.unique(click_rows[~np.isin(click_keys, keys)])):
            cause = f"in {quoted(clicked)} is not among the row's {quoted(candidates)}."
            sound = batch.without(stray, lambda row: f"{quoted(batch.cell(clicked, row))} {cause}")
            return exploded(candidates, clicked, whole_lines, sound)
        labels = (
            np.isin(np.arange(batch.rows), click_rows) if whole_lines else np.isin(keys, click_keys)
        )
        columns[clicked] = take(text_array(["0", "1"]), labels)
    rows = np.arange(batch.rows) if whole_lines else rows
    longer = dataclasses.replace(
        batch,
        rows=len(rows),
        columns=_Repeated(batch, rows),
        typed={
            name: take(x, rows)
            for name, x in batch.typed.items()
            if name not in (candidates, clicked)
        },
        number_of=lambda row: batch.number_of(int(rows[row])),
        skipped=rows.searchsorted(batch.skipped),
        lists=np.cumsum(np.diff(rows, prepend=-1) > 0),
    )
    longer.add_columns(columns)
    return longer
