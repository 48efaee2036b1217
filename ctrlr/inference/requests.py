"""Rows given as dicts, as entries. A candidate is its context with its own columns laid over it."""

import copy
import re
import reprlib
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np

from ctrlr.config.encode import column_key
from ctrlr.config.options import suggestion
from ctrlr.data.block import Block, Labels, RowSpec
from ctrlr.errors import DataError, quoted
from ctrlr.features.encoder import Encoder
from ctrlr.features.featurizer import Featurizer
from ctrlr.features.fields import BUCKET, CATEGORY, HOUR, QUANTILE, REAL, TAGS, WEEKDAY
from ctrlr.features.hashing import Vocabulary, table_of
from ctrlr.features.indexing import NO_DIGESTS, NO_SKETCH, Entries, Indexer, new_row_buffers
from ctrlr.features.lookup import SideTable, joining
from ctrlr.features.tokenize import room_needed
from ctrlr.inference import request_kernel as compiled
from ctrlr.inference.request_kernel import JoinPlan, RequestBuffers, RequestPlan
from ctrlr.io.tables.batch import Batch, text_array
from ctrlr.io.tables.columns import ColumnSpec
from ctrlr.io.tables.numbers import MARKS
from ctrlr.io.tables.times import NO_ZONE, TimePart, TimeReader
from ctrlr.io.tables.values import GROWTH, USUAL, is_list, list_items, value_text
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.binding import bind

Cells = Mapping[str, Any]

_ABOUT_FLAGS = re.compile(r"(?<=\.) [A-Z][^.]*--[a-z]")  # advice that only fits a command
# A kind of column that is not here is still scored, but as a batch.
_READ_AS = {
    CATEGORY: compiled.AS_TEXT,
    TAGS: compiled.AS_TAGS,
    BUCKET: compiled.AS_NUMBER,
    REAL: compiled.AS_REAL,
    QUANTILE: compiled.AS_REAL,
    HOUR: compiled.AS_HOUR,
    WEEKDAY: compiled.AS_WEEKDAY,
}


def _plain_value(value: Any) -> Any:
    """numpy's scalars, for msgspec. A short float's text is not that of its float64."""
    if isinstance(value, np.integer | np.float64 | np.str_):
        return value.item()
    raise TypeError


pack = msgspec.msgpack.Encoder(enc_hook=_plain_value, decimal_format="number").encode


class RequestEncoder:
    """It never changes, so threads may share it."""

    def __init__(self, encoder: Encoder, with_fields: bool = True) -> None:
        needs = RowSpec(Labels.IGNORED, fields=with_fields, quiet=True, origins=True)
        self._featurizer = Featurizer(encoder, needs, None, None)
        self._plan = plan = self._featurizer.plan
        self._tables, own = encoder.tables, self._featurizer.columns
        self.columns = list(dict.fromkeys([*own, *(each.key for each in self._tables)]))
        joins = joining(ColumnSpec(own), self._tables)
        self.required, self._joins = list(joins.columns), joins.stages
        self._keys = {column_key(name): name for name in self.columns}
        vocabulary, options = encoder.vocabulary, encoder.options
        self._below: dict[str, list[str]] = {}  # geo.city and geo.country, for geo
        for key, name in self._keys.items():
            for dot in re.finditer(r"\.", key):
                self._below.setdefault(key[: dot.start()], []).append(name)
        self._separator, self._rules = options.tag_separators[0], encoder.rules
        self._decimal, self._candidates = encoder.decimal, column_key(options.candidates or "")
        self._with_commas = set(self._featurizer.wanted.numbers if self._decimal == "comma" else ())
        self._table = table_of(vocabulary)
        self._hash_slots = encoder.dimensions if vocabulary is None else 0

        numbers = {name: number for number, name in enumerate(self.columns)}
        names = numbers | {column_key(name): number for name, number in numbers.items()}
        names |= {key: compiled.PARENT for key in self._below if key not in names}
        parts = [part for field in plan.field_numbers for part in encoder.fields[field].parts]
        sources = {
            (numbers[part.column], _READ_AS.get(part.kind, -1), source)
            for part, source in zip(parts, plan.sources.tolist(), strict=True)
        }
        styles = np.append(self._featurizer.styles, [USUAL] * len(self._tables)).astype(np.int64)
        key_sources = [
            (numbers[each.key], compiled.AS_TEXT, place)
            for place, each in enumerate(self._tables, len(self._featurizer.styles))
        ]
        self.is_compiled = all(how >= 0 for _, how, _ in sources)
        self.is_compiled &= not self._featurizer.counted_tags
        times = TimeReader(options.time_format or encoder.time_format_seen, "")
        missing = {word.lower() for word in options.missing}
        self._reading = RequestPlan(
            joins=_join_plan(self._tables, numbers, len(sources)),
            names=table_of(Vocabulary.of(list(names))),
            columns=np.array(list(names.values()), np.int64),
            sources=np.array(sorted(sources) + key_sources, np.int64),
            part_columns=np.array([numbers[part.column] for part in parts], np.int64),
            missing=table_of(Vocabulary.of(list(missing - {""}))),
            takes_fractions=not any(re.search(r"\d[.e]", word) for word in missing),
            styles=styles,
            decimal_mark=MARKS[self._decimal],
            time_steps=np.zeros((0, 5), np.int64) if times.steps is None else times.steps,
            microseconds=times.microseconds,
            utc_offset=NO_ZONE if encoder.utc_offset is None else encoder.utc_offset,
            clock_changes=np.array(encoder.clock_changes, np.int64).reshape(-1, 2),
        )

    def bound(self, request_bytes: int, out: Entries, times: Array, unmatched: Array) -> Any:
        """`encode_request` with buffers of its own, for requests up to that size."""
        reading, plan = self._reading, self._plan
        sources = len(reading.sources)
        cells = compiled.STRIDE * (int(reading.sources[:, 2].max()) + 1)
        lengths = np.full(sources, compiled.LONGEST_TEXT)
        tags = reading.sources[reading.sources[:, 1] == compiled.AS_TAGS, 2]
        lengths[tags] = compiled.LONGEST_TAGS
        given = compiled.DIGITS * sources + request_bytes
        given += 2 * (compiled.LONGEST_TEXT + 3) * len(reading.joins.fills)
        # Those of the context and those of one candidate, which may be the context's again.
        respelled = 2 * GROWTH * min(given, sources * compiled.LONGEST_TEXT)
        space = RequestBuffers(
            text=np.zeros(given + respelled + 32, np.uint8),
            ends=np.zeros(cells, np.int32),
            firsts=np.arange(0, cells, compiled.STRIDE, dtype=np.int64),
            numbers=np.zeros(cells),
            cells=np.empty((request_bytes, 2), np.int32),
            by_column=np.zeros((len(self.columns), 3), np.int64),
            chosen=np.zeros(sources + len(plan.field_numbers) + 1, np.int64),
            word=np.zeros(compiled.LONGEST_TEXT + 16, np.uint8),
            integers=np.zeros(4 + len(TimePart), np.int64),
            unmatched=unmatched,
            times=times,
        )
        scratch = new_row_buffers(*room_needed(plan, lengths, 1))
        indexer = Indexer(self._hash_slots, NO_DIGESTS, self._table, NO_SKETCH, True)
        return bind(compiled.encode_request, (reading, plan, indexer, space, scratch, out), b"")

    def flattened(
        self, context: Cells | None, rows: Sequence[Cells]
    ) -> tuple[Cells | None, list[Cells]]:
        """With the model's own columns, and values that `encode_request` takes."""
        shared, implied = ({}, {}) if context is None else self._flat(context, "the context")
        flat: list[Cells] = []
        for number, row in enumerate(rows):
            cells, empty = self._flat(row, place := place_of(number, context))
            if implied or empty:
                cells = {name: None for name in (*implied, *empty) if name not in shared} | cells
            if not (cells.keys() | shared.keys()).issuperset(self.required):
                name = next(name for name in self.required if name not in cells | shared)
                given = map(str, (*(context or ()), *row))
                others = [each for each in given if column_key(each) not in self._keys]
                cause = f"it has no column {quoted(name)}.{suggestion(name, others)}"
                raise DataError(f"{cause} An empty cell is None or null.", place)
            flat.append(cells)
        return None if context is None else shared, flat

    def _flat(self, row: Any, place: str) -> tuple[dict[str, Any], list[str]]:
        """A row's cells, and the columns that are empty unless another row has them.

        As in JSON Lines, {"geo": {"city": …}} has the column geo.city, and an empty geo.country.
        """
        if not hasattr(row, "items"):
            raise DataError(f"it must map columns to values, but is a {type(row).__name__}.", place)
        keys, cells, pending = self._keys, {}, [("", row)]
        nulls, implied = list[str](), list[str]()
        while pending:
            prefix, values = pending.pop()
            for name, value in values.items():
                key = prefix + (name if name in keys else column_key(str(name)))
                if key in self._below and isinstance(value, Mapping):
                    pending.append((key + ".", value))
                    implied += self._below[key] + [keys[key]] if key in keys else self._below[key]
                    continue
                nulls += self._below.get(key, ())
                if key in keys:
                    if keys[key] in cells:
                        raise DataError(f"it has two columns named {quoted(keys[key])}.", place)
                    cells[keys[key]] = self._cell(keys[key], value, place)
        return dict.fromkeys(nulls) | cells, implied

    def _cell(self, name: str, value: Any, place: str) -> str:
        if self._candidates and is_list(value) and column_key(name) == self._candidates:
            raise DataError(f"{quoted(name)} is a list. Give each item as a candidate.", place)
        try:
            if not self._rules.json_lists and is_list(value):
                return self._separator.join(list_items(value, self._rules))
            text = value_text(value, self._rules)
        except ValueError:
            where = f"{quoted(ascii(reprlib.repr(value))[1:-1])} in the column {quoted(name)}"
            cause = f"{where} is not text, a number, a list of tags or empty."
            raise DataError(cause, place) from None
        fraction = name in self._with_commas and isinstance(value, float | np.floating | Decimal)
        return text.replace(".", ",") if fraction else text

    def block(self, context: Cells | None, rows: Sequence[Cells]) -> Block:
        """The rows read as a batch is. This takes every kind of value, and words every error."""
        featurizer, batch = self._batch(context, rows)
        checked = featurizer.check(batch)
        if batch.faults:
            first = min(batch.faults, key=lambda fault: fault.number)
            raise DataError(without_flags(first.error.cause), place_of(first.number, context))
        return featurizer.block(batch, checked, self._table)

    def tokens(self, row: Cells) -> list[str]:
        """In the order of their fields."""
        featurizer, batch = self._batch(None, [row])
        tokens, count = featurizer.tokens(batch, with_reals=True)
        names = Vocabulary(tokens.text, tokens.ends[: count + 1])
        return [names.token(each) for each in np.argsort(tokens.fields[:count], kind="stable")]

    def _batch(self, context: Cells | None, rows: Sequence[Cells]) -> tuple[Featurizer, Batch]:
        shared, flat = self.flattened(context, rows)
        whole = [{**(shared or {}), **row} for row in flat]
        cells = {name: text_array([row.get(name) or "" for row in whole]) for name in self.columns}
        batch = Batch("the request", len(rows), cells, int, has_lines=False, decimal=self._decimal)
        for stage in self._joins:
            batch = stage(batch)
        featurizer = copy.copy(self._featurizer)
        featurizer.times = copy.copy(featurizer.times)  # finding their format changes it
        featurizer.infer_time_format(batch)
        return featurizer, batch


def _join_plan(tables: Sequence[SideTable], columns: Mapping[str, int], source: int) -> JoinPlan:
    """`source` is that of the first table's key."""
    rows, fills, ends, keys, cells, size = [], list[tuple[int, int]](), [], 0, 0, 0
    for number, table in enumerate(tables, source):
        first, count = len(fills), len(table.keys)
        for place, name in enumerate(table.names):
            fills += [(columns[name], cells + place * (count + 1))] if name in columns else []
        rows.append((number, keys, keys + count, first, len(fills)))
        ends.append(table.ends.astype(np.int64) + size)
        keys, cells, size = keys + count, cells + len(table.ends), size + len(table.text)
    return JoinPlan(
        np.array(rows, np.int64).reshape(-1, 5),
        np.array(fills, np.int64).reshape(-1, 2),
        np.concatenate([np.empty(0, np.uint64), *(each.keys for each in tables)]),
        np.concatenate([*(each.text for each in tables), np.zeros(8, np.uint8)]),
        np.concatenate([np.empty(0, np.int64), *ends]),
    )


def without_flags(cause: str) -> str:
    return _ABOUT_FLAGS.split(cause)[0]


def place_of(number: int, context: Cells | None) -> str:
    """What an error calls a row."""
    kind = "row" if context is None else "candidate"
    return f"{kind} {number + 1} ({kind}s[{number}])"
