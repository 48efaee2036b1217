"""Typed columns, of a Parquet file or a table in memory, and the text that a CSV would hold.

Categories are hashed as that text, so an encoder keeps the `TextRules` that it was fitted with.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ctrlr.config.common import ReadOptions
from ctrlr.config.encode import column_key
from ctrlr.errors import DataError, quoted
from ctrlr.io import arrow as pa
from ctrlr.io.tables.batch import Batch, LazyColumns, filled, from_buffers, int_array, text_array
from ctrlr.io.tables.columns import AVRO_TYPES, ColumnSpec, TextRules
from ctrlr.runtime.arrays import Array

# The name of a column, then of the fields within it.
FieldPath = Sequence[str]

_BATCH_CELLS = 1 << 19
_SPARK_VECTOR = ["type", "size", "indices", "values"]
_ROW_NUMBERS = ("__index_level_", "__null_dask_index__")
_HEXADECIMAL = np.frombuffer(b"0123456789abcdef", np.uint8)


def batch_rows(columns: int) -> int:
    return max(1, _BATCH_CELLS // max(8, columns))


def flat_columns(fields: Any, wanted: ColumnSpec) -> list[tuple[str, FieldPath]]:
    """A schema's columns by name. Unless it is asked for, a struct gives way to its fields, as in
    geo.city, and the row number that pandas or Dask stores is left out."""
    keys = wanted.keys

    def within(fields: Any, above: FieldPath) -> Iterator[tuple[str, FieldPath]]:
        for field in fields:
            path = (*above, field.name)
            asked = column_key(name := ".".join(filter(None, path))) in keys
            opened = pa.types.is_struct(field.type) and not (asked or _is_vector(field.type))
            if opened and _is_union(field.type):  # a model may read ad.int
                opened = any(column_key(f"{name}.{each}") in keys for each in field.type.names)
            if opened:
                yield from within(field.type, path)
            elif asked or not name.startswith(_ROW_NUMBERS):
                yield name, path

    return list(within(fields, ()))


def with_absent_fields(table: Any, wanted: ColumnSpec) -> Any:
    """A frame's types come from its own rows, so a struct may lack fields or be all null."""
    present = {column_key(name) for name, _ in flat_columns(table.schema, wanted)}
    for field in table.schema:
        if pa.types.is_struct(field.type) or pa.types.is_null(field.type):
            prefix = column_key(field.name) + "."
            below = [name for name in wanted.layout if column_key(name).startswith(prefix)]
            for name in (each for each in below if column_key(each) not in present):
                table = table.append_column(name, pa.nulls(len(table)))
            if below and pa.types.is_null(field.type) and prefix[:-1] not in wanted.keys:
                table = table.drop_columns(field.name)
    return table


def typed_batch(
    file: str,
    paths: Mapping[str, FieldPath],
    wanted: ColumnSpec,
    options: ReadOptions,
    piece: Any,
    rows_before: int,
) -> Batch:
    """`piece` is a pyarrow RecordBatch."""
    arrays, typed, fractional = {}, {}, []
    for name, (top, *within) in paths.items():
        column = piece.column(top)
        arrays[name] = column = pa.compute.struct_field(column, within) if within else column
        kind, real = column.type, pa.types.is_floating(column.type)
        exact = pa.types.is_integer(kind) or pa.types.is_timestamp(kind) or kind == pa.bool_()
        # A float that is rounded to its text may lie in the next bucket.
        if exact or (real and wanted.rules.exact_numbers):
            typed[name] = column
        if real or pa.types.is_decimal(kind):
            fractional.append(name)
    texts = _Texts(file, arrays, wanted)
    batch = Batch(file, len(piece), texts, lambda row: rows_before + row + 1, has_lines=False)
    batch.typed, batch.fractional = typed, fractional
    # Other numbers are written with a point, whatever the text beside them has.
    if all(_is_text(arrays[name].type) for name in {*wanted.numbers} & {*arrays} - {*typed}):
        batch.decimal = options.decimal or wanted.decimal
    return batch


def scalar_text(value: Any, rules: TextRules) -> str:
    """One value of a kind that only Arrow knows. Raises ValueError if it has no text."""
    try:
        arrays = {"value": pa.array([value], from_pandas=True)}
        return str(_Texts("", arrays, ColumnSpec((), rules=rules))["value"][0].as_py())
    except (pa.ArrowException, OverflowError, TypeError, DataError) as error:
        raise ValueError from error


def _is_text(kind: Any) -> bool:
    plain = kind.value_type if pa.types.is_dictionary(kind) else kind
    return plain in (pa.string(), pa.large_string(), pa.string_view())


def is_list_type(kind: Any) -> bool:
    return pa.types.is_nested(kind) and hasattr(kind, "value_type")


def _is_union(kind: Any) -> bool:
    return bool(pa.types.is_struct(kind) and kind.names and {"", *AVRO_TYPES} >= {*kind.names})


def _is_vector(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.names == _SPARK_VECTOR)
    return is_list_type(kind) and pa.types.is_floating(kind.value_type)


class _Texts(LazyColumns):
    """Null and NaN are empty cells."""

    def __init__(self, file: str, arrays: Mapping[str, Any], wanted: ColumnSpec) -> None:
        super().__init__(arrays)
        self._file, self._arrays, self._wanted = file, arrays, wanted

    def gather(self, rows: Array) -> Mapping[str, Any]:
        """Those rows alone, so that no others are written."""
        places = int_array(rows)
        try:
            few = {name: column.take(places) for name, column in self._arrays.items()}
        except pa.ArrowNotImplementedError:  # as for string views
            return super().gather(rows)
        return _Texts(self._file, few, self._wanted)

    def write(self, name: str) -> Any:
        column = self._arrays[name]
        if _is_vector(column.type) and self._wanted.rules.json_lists:
            raise DataError(
                f"the column {quoted(name)} holds vectors of real numbers, and those are not read "
                "by position. Give each position a column of its own and name those with --real, "
                "or leave it out of training with --drop.",
                self._file,
            )
        try:
            return _filled(self._text(column))
        except pa.ArrowException as error:
            raise DataError(
                f"the column {quoted(name)} cannot be read as text ({error}). Convert it, or leave "
                "it out of training with --drop.",
                self._file,
            ) from None

    def _text(self, column: Any) -> Any:
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        kind, rules = column.type, self._wanted.rules
        if is_list_type(kind):
            return self._list_text(column)
        if _is_union(kind):
            members = (_filled(self._text(each)) for each in column.flatten())
            return pa.compute.binary_join_element_wise(*members, _word(""))
        if pa.types.is_floating(kind):
            limit = rules.whole_floats_below
            return _in_plain_digits(column, limit) if rules.exact_numbers else _float_text(column)
        if isinstance(kind, pa.BaseExtensionType):
            return _uuid_text(column.storage) if kind == pa.uuid() else self._text(column.storage)
        text = column.cast(pa.string())
        if pa.types.is_timestamp(kind) or pa.types.is_time(kind):
            # The unit that a writer chose must not show: 07:00:00, not 07:00:00.000000.
            return pa.compute.replace_substring_regex(text, r"(\.\d*[1-9])0*|\.0+", r"\1")
        if pa.types.is_decimal(kind) and rules.exact_numbers:
            trimmed = pa.compute.replace_substring_regex(text, r"(\.\d*[1-9])0+$|\.0+$", r"\1")
            return pa.compute.replace_substring_regex(trimmed, r"^0E-\d+$", "0")
        return text

    def _list_text(self, column: Any) -> Any:
        lists = column.cast(pa.list_(column.type.value_type))
        if not self._wanted.rules.json_lists:
            items = _filled(lists.values.cast(pa.string()))
            between = _word(self._wanted.tag_separator)
            return pa.compute.binary_join(pa.ListArray.from_arrays(lists.offsets, items), between)
        # A slice keeps all the items of its table, so only its own are taken.
        lengths = filled(lists.value_lengths(), np.int32(0))
        offsets = int_array(np.append(0, lengths.cumsum())).cast(pa.int32())
        items = _filled(self._text(lists.flatten()))
        for mark in '\\"':
            items = pa.compute.replace_substring(items, mark, "\\" + mark)
        text = pa.compute.binary_join(pa.ListArray.from_arrays(offsets, items), _word('","'))
        text = pa.compute.binary_join_element_wise(_word('["'), text, _word('"]'), _word(""))
        return pa.compute.if_else(int_array(lengths).cast(pa.bool_()), text, _word(""))


def _word(text: str) -> Any:
    return text_array([text])[0]


def _float_text(column: Any) -> Any:
    return pa.compute.if_else(pa.compute.is_nan(column), _word(""), column.cast(pa.string()))


def _in_plain_digits(column: Any, limit: float) -> Any:
    """pandas makes floats of ids as soon as one is missing. Arrow would write 2.38e+10."""
    wide = column.cast(pa.float64())
    integers = wide.cast(pa.int64(), safe=False)
    whole = pa.compute.equal(integers.cast(pa.float64(), safe=False), wide)
    if (np.abs(filled(wide, np.float64(0))) >= limit).any():
        whole = pa.compute.and_(whole, pa.compute.less(pa.compute.abs(wide), limit))
    digits = integers.cast(pa.string())
    return pa.compute.if_else(whole, digits, _float_text(column)) if whole.false_count else digits


def _uuid_text(column: Any) -> Any:
    rows = len(column)
    octets = np.frombuffer(column.buffers()[1], np.uint8, 16 * rows, 16 * column.offset)
    digits = _HEXADECIMAL[np.stack([octets >> 4, octets & 15], axis=1).reshape(rows, 32)]
    text = np.ascontiguousarray(np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1))
    fixed = pa.Array.from_buffers(pa.binary(36), rows, [None, pa.py_buffer(text)])
    return pa.compute.if_else(column.is_valid(), fixed.cast(pa.string()), _word(""))


def _filled(text: Any) -> Any:
    if not text.null_count:
        return text
    # Nulls nearly always hold no bytes, and then need only lose their mark.
    marks, ends, content = text.buffers()
    offsets = np.frombuffer(ends, np.int32, len(text) + 1, 4 * text.offset)
    present = np.unpackbits(np.frombuffer(marks, np.uint8), bitorder="little")[text.offset :]
    if not ((offsets[1:] > offsets[:-1]) > present[: len(text)]).any():
        return from_buffers(text.type, offsets, content or b"")
    return pa.compute.coalesce(text, _word(""))
