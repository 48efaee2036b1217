"""Side tables, whose columns join each row by its key: in training, in files and in requests alike.

A filled cell of the row's own wins over the table's. Keys are kept only as their `value_keys`.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ctrlr import limits
from ctrlr.config.common import ReadOptions
from ctrlr.config.encode import DataOptions, EncodeOptions, column_key
from ctrlr.config.options import assigned
from ctrlr.errors import DataError, UsageError, quoted, readable_size
from ctrlr.features.hashing import value_keys
from ctrlr.io import arrow as pa
from ctrlr.io.inputs import find_inputs, replayable
from ctrlr.io.reader import TableReader
from ctrlr.io.tables.batch import (
    Batch,
    LazyColumns,
    from_buffers,
    int_array,
    joined,
    places_among,
    take,
    text_array,
)
from ctrlr.io.tables.columns import ColumnSpec, find_columns
from ctrlr.io.tables.numbers import explain_number, read_numbers
from ctrlr.runtime import stores
from ctrlr.runtime.arrays import GOLDEN, Array


@dataclass(frozen=True, eq=False)
class SideTable:
    key: str  # the column of the log
    names: tuple[str, ...]
    keys: Array  # uint64, ascending
    # Its cells, column after column. Each column ends with an empty one, for a key that it lacks.
    text: Array
    ends: Array  # int32

    @classmethod
    def of(cls, key: str, keys: Array, columns: Mapping[str, Any]) -> "SideTable":
        empty = text_array([""])
        cells = joined([pa.concat_arrays([each, empty]) for each in columns.values()])
        return cls(key, tuple(columns), keys, cells.text, cells.ends[:-1])

    def column(self, name: str) -> Any:
        first = self.names.index(name) * (len(self.keys) + 1)
        return from_buffers(pa.string(), self.ends[first : first + len(self.keys) + 2], self.text)

    def only(self, names: Mapping[str, str]) -> "SideTable":
        """With these of its columns, under new names."""
        columns = {new: self.column(old)[:-1] for old, new in names.items()}
        return SideTable.of(self.key, self.keys, columns)


def side_tables(read: ReadOptions, encode: EncodeOptions) -> list[SideTable]:
    """Those that --lookup names. A column whose name is taken gets its key's name before it."""
    numbers = frozenset(map(column_key, (*encode.numeric, *encode.real, *encode.quantiles)))
    own = ReadOptions(
        encoding=read.encoding, decimal=read.decimal, backslash_quotes=read.backslash_quotes
    )
    never = {
        *encode.outputs,
        *encode.delays.values(),
        encode.time,
        encode.weight,
        encode.impressions,
    }
    tables, taken = [], set[str]()
    for key, path in assigned(read.lookup):
        stamps = tuple(stores.stamp(x.path) for x in find_inputs([path]) if x.path and x.size)
        table = _read_table(key, path, stamps, own, numbers, encode.missing)
        names = {
            name: f"{key}_{name}" if column_key(name) in taken else name
            for name in table.names
            if column_key(name) not in map(column_key, filter(None, never))
        }
        taken.update(map(column_key, (key, *names.values())))
        tables.append(table if tuple(names.values()) == table.names else table.only(names))
    return tables


@functools.lru_cache(4)  # a run opens its log several times
def _read_table(
    key: str,
    path: str,
    stamps: object,
    read: ReadOptions,
    numbers: frozenset[str],
    missing: tuple[str, ...],
) -> SideTable:
    options = DataOptions(read=read)
    inputs = replayable(find_inputs([path]), options.resources)
    file, found = TableReader(inputs, options, ColumnSpec((), [key, "id"])).first_columns(late=True)
    names = [name.strip() for name in found if name.strip()]
    keys = list(map(column_key, names))
    wanted = ColumnSpec(["id" if column_key(key) not in keys and "id" in keys else key])
    own_key = names.pop(find_columns(names, wanted, file)[wanted.columns[0]])
    if not names:
        raise DataError(f"it has no column beside its key {quoted(own_key)}.", file)
    numeric = [name for name in names if column_key(name) in numbers]

    def cells_of(batch: Batch) -> tuple[Batch, list[Any]]:
        batch.add_columns({name: _without_marks(batch, name, missing) for name in numeric})
        return batch, [batch.columns[name] for name in (own_key, *names)]

    spec, parts, size = ColumnSpec([own_key, *names], numbers=numeric, layout=found), [], 0
    for part in TableReader(inputs, options, spec).map(cells_of):
        parts.append(part)
        if (size := size + sum(each.nbytes for each in part[1])) > limits.TABLE_BYTES:
            most = readable_size(limits.TABLE_BYTES)
            raise DataError(f"it exceeds the limit of {most} for a side table.", file)
    key_cells, *columns = map(pa.concat_arrays, zip(*(own for _, own in parts), strict=True))
    hashes, contents = value_keys(joined([key_cells])), np.zeros(len(key_cells), np.uint64)
    for column in columns:
        contents = contents * GOLDEN + value_keys(joined([column]))
    distinct, firsts, places = np.unique(hashes, return_index=True, return_inverse=True)
    if (differs := (contents != contents[firsts[places]]) & (hashes > 0)).any():
        row = int(differs.argmax())
        cause = f"the key {quoted(key_cells[row].as_py())} came before, with other cells. Keep one."
        for batch, _ in parts:
            if row < batch.rows:
                raise batch.error(row, cause)
            row -= batch.rows
    if not distinct.any():
        raise DataError(f"its key {quoted(own_key)} is empty in every row.", file)
    kept = {x: take(each, firsts[distinct > 0]) for x, each in zip(names, columns, strict=True)}
    return SideTable.of(key, distinct[distinct > 0], kept)


def _without_marks(batch: Batch, name: str, missing: Sequence[str]) -> Any:
    """1.5 becomes 15e-1, which reads alike whatever decimal mark a log has."""
    compute, cells, numbers = pa.compute, batch.columns[name], read_numbers(batch, [name])[0]
    words = [word.lower() for word in (*missing, "true", "false", "nan")]
    bad = np.flatnonzero(np.isinf(numbers) & (places_among(cells, words) < 0))
    batch.reject(bad, lambda row: explain_number(name, batch.cell(name, row)))
    finite = np.isfinite(numbers)
    plain = pa.Array.from_buffers(pa.float64(), batch.rows, [None, pa.py_buffer(numbers)])
    found = compute.extract_regex(
        plain.cast(pa.string()), r"(?P<whole>[^.e]*)\.?(?P<part>\d*)e?\+?(?P<power>.*)"
    )
    whole, part, power = found.flatten()
    power = compute.subtract(
        compute.utf8_lpad(power, 1, "0").cast(pa.int32()), compute.utf8_length(part)
    )
    e, nothing = text_array(["e", ""])
    written = compute.binary_join_element_wise(whole, part, e, power.cast(pa.string()), nothing)
    written = compute.replace_substring_regex(written, "e0$", "")
    return compute.if_else(int_array(finite).cast(pa.bool_()), written, cells)


def with_newer(tables: Sequence[SideTable], newer: Sequence[SideTable]) -> tuple[SideTable, ...]:
    """Each table, or the same columns of the newer one that has its key."""
    found = {column_key(each.key): each for each in newer}

    def replaced(old: SideTable) -> SideTable:
        if (new := found.get(column_key(old.key))) is None:
            return old
        # Alone, a table has the names that it was told apart from another's by.
        names = [x if x in new.names else x.removeprefix(f"{old.key}_") for x in old.names]
        places = find_columns(new.names, ColumnSpec(names), f"the table for {quoted(old.key)}")
        columns = {new.names[places[x]]: own for x, own in zip(names, old.names, strict=True)}
        return replace(new.only(columns), key=old.key)

    return tuple(map(replaced, tables))


def refuse_other_keys(tables: Sequence[SideTable], read: ReadOptions) -> None:
    for key, _ in assigned(read.lookup):
        if column_key(key) not in (column_key(each.key) for each in tables):
            raise UsageError(f"The model has no table for {quoted(key)}. Train afresh to add one.")


def joining(spec: ColumnSpec, tables: Sequence[SideTable]) -> ColumnSpec:
    """For a file that may lack whichever of those columns the tables have."""
    needed, stages = list(spec.columns), []
    for table in reversed(tables):  # one may give a later one's key
        own = {column_key(name): name for name in table.names}
        names = {x: own[column_key(x)] for x in (*needed, *spec.extra) if column_key(x) in own}
        needed = [*(name for name in needed if name not in names), table.key]
        spec = replace(spec, extra=[*dict.fromkeys([*spec.extra, *names])])
        stages.append(functools.partial(_join, table, names))
    columns = list(dict.fromkeys(needed))
    return replace(spec, columns=columns, stages=[*spec.stages, *reversed(stages)])


class _Joined(LazyColumns):
    def __init__(self, table: SideTable, names: Mapping[str, str], batch: Batch, rows: Array):
        super().__init__(names)
        self._table, self._own, self._columns, self._rows = table, names, batch.columns, rows

    def write(self, name: str) -> Any:
        cells = take(self._table.column(self._own[name]), self._rows)
        if name not in self._columns:
            return cells
        is_filled = pa.compute.binary_length(self._columns[name]).cast(pa.bool_())
        return pa.compute.if_else(is_filled, self._columns[name], cells)


def _join(table: SideTable, names: Mapping[str, str], batch: Batch) -> Batch:
    keys, rows = value_keys(batch.cells([table.key])), np.zeros(batch.rows, np.int64)
    order = keys.argsort()  # a search in order stays in the cache
    rows[order] = table.keys.searchsorted(keys[order])
    lacking = table.keys.take(rows, mode="clip") != keys
    rows[lacking] = len(table.keys)
    batch.add_columns(_Joined(table, names, batch, rows))
    batch.typed = {name: each for name, each in batch.typed.items() if name not in names}
    batch.unmatched = {**batch.unmatched, table.key: int(np.count_nonzero(lacking))}
    return batch


def added_names(tables: Sequence[SideTable], columns: Collection[str]) -> list[str]:
    """Those of the tables that a log with these columns lacks."""
    known = set(map(column_key, columns))
    return [name for each in tables for name in each.names if column_key(name) not in known]
