"""Typed columns, of a Parquet file or a table in memory, as the text that a CSV would hold."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from ctrlr.errors import DataError, quoted
from ctrlr.io.tables.batch import Batch, compute, text_array
from ctrlr.io.tables.columns import Wanted

_BATCH_CELLS = 1 << 18
_EMPTY = text_array([""])[0]


def batch_rows(columns: int) -> int:
    return max(1, _BATCH_CELLS // max(8, columns))


def typed_batch(
    file: str, piece: Any, columns: Mapping[str, int | str], rows_before: int, wanted: Wanted
) -> Batch:
    """`columns` says where each is in `piece`, a pyarrow RecordBatch."""
    texts = {
        name: _checked_text(piece.column(place), name, file, wanted.tag_separator)
        for name, place in columns.items()
    }
    return Batch(file, len(piece), texts, lambda row: rows_before + row + 1, has_lines=False)


def _checked_text(column: Any, name: str, file: str, separator: str) -> Any:
    """Null and NaN are empty cells, and a list is its items with `separator` between them."""
    try:
        return _as_text(column, separator)
    except pa.ArrowException as error:
        cause = f"the column {quoted(name)} cannot be read as text ({error}). Use --drop."
        raise DataError(cause, file) from None


def _as_text(column: Any, separator: str) -> Any:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_nested(column.type):
        lists = column.cast(pa.list_(pa.string()))
        items = pa.ListArray.from_arrays(lists.offsets, _filled(lists.values))
        return _filled(compute().binary_join(items, text_array([separator])[0]))
    if pa.types.is_timestamp(column.type) or pa.types.is_time(column.type):
        # The unit that a writer chose must not show: 07:00:00, not 07:00:00.000000.
        text = column.cast(pa.string())
        return _filled(compute().replace_substring_regex(text, r"(\.\d*[1-9])0*|\.0+", r"\1"))
    text = column.cast(pa.string())
    if pa.types.is_floating(column.type):
        text = compute().if_else(compute().is_nan(column), _EMPTY, text)
    return _filled(text)


def _filled(text: Any) -> Any:
    return compute().coalesce(text, _EMPTY) if text.null_count else text
