"""Rows given as dicts, as entries. A candidate is its context with its own columns laid over it."""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from ctrlr.config.encode import column_key
from ctrlr.config.options import suggestion
from ctrlr.data.block import Block, Labels, Needs
from ctrlr.errors import DataError, quoted
from ctrlr.features import request_kernel as compiled
from ctrlr.features.column_kinds import BUCKET, CATEGORY, HOUR, QUANTILE, REAL, TAGS, WEEKDAY
from ctrlr.features.encoder import Encoder, Vocabulary
from ctrlr.features.featurizer import Featurizer
from ctrlr.features.indexing import Entries, Indexer, new_row_buffers
from ctrlr.features.request_kernel import RequestBuffers, RequestPlan
from ctrlr.features.tokenize import new_tag_table, new_tokens, room_needed
from ctrlr.features.vocabulary import IndexedVocabulary, TokenTable
from ctrlr.io.tables.batch import Batch, text_array
from ctrlr.io.tables.columnar import typed_batch
from ctrlr.io.tables.numbers import MARKS
from ctrlr.io.tables.time_patterns import TimePart
from ctrlr.io.tables.times import TimeReader
from ctrlr.runtime.binding import bind

Cells = Mapping[str, Any]

_NO_SKETCH = np.zeros(0, np.uint8)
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


pack = msgspec.msgpack.Encoder(enc_hook=_plain_value).encode


class RequestEncoder:
    """It never changes, so threads may share it."""

    def __init__(self, encoder: Encoder, with_fields: bool = True) -> None:
        needs = Needs(Labels.IGNORED, fields=with_fields, quiet=True)
        self._featurizer = Featurizer(encoder, needs, None, None)
        self._plan = plan = self._featurizer.plan
        self.columns = list(dict.fromkeys(self._featurizer.wanted.columns))
        self._keys = {column_key(name): name for name in self.columns}
        vocabulary, options = encoder.vocabulary, encoder.options
        self._tags = {self._keys[column_key(name)] for name in options.tag_columns}
        self._separator, self._takes_lists = options.tag_separators[0], encoder.spelling > 1
        self._decimal = encoder.decimal
        self._with_commas = set(self._featurizer.wanted.numbers if self._decimal == "comma" else ())
        self._table = IndexedVocabulary.built(vocabulary or Vocabulary.of([])).table
        self._hash_slots = encoder.dimensions if vocabulary is None else 0

        numbers = {name: number for number, name in enumerate(self.columns)}
        names = numbers | {column_key(name): number for name, number in numbers.items()}
        parts = [part for field in plan.field_numbers for part in encoder.fields[field].parts]
        whole = {self._keys.get(column_key(name)): compiled.AS_WHOLE for name in options.whole}
        sources = {
            (numbers[part.column], whole.get(part.column, _READ_AS.get(part.kind, -1)), source)
            for part, source in zip(parts, plan.sources.tolist(), strict=True)
        }
        self.is_compiled = all(how >= 0 for _, how, _ in sources)
        self.is_compiled &= not self._featurizer.counted_tags
        times = TimeReader(options.time_format or encoder.time_format_seen, "")
        self._reading = RequestPlan(
            names=_table_of(list(names)),
            columns=np.array(list(names.values()), np.int64),
            sources=np.array(sorted(sources), np.int64),
            part_columns=np.array([numbers[part.column] for part in parts], np.int64),
            missing=_table_of(list({word.lower() for word in options.missing} - {""})),
            takes_fractions=not any(re.search(r"\d[.e]", word.lower()) for word in options.missing),
            takes_lists=self._takes_lists,
            decimal_mark=MARKS[self._decimal],
            time_steps=np.zeros((0, 5), np.int64) if times.steps is None else times.steps,
            microseconds=times.microseconds,
        )

    def bound(self, request_bytes: int, out: Entries) -> Any:
        """`encode_request` with buffers of its own, for requests up to that size."""
        reading, plan = self._reading, self._plan
        sources, cells = len(reading.sources), compiled.STRIDE * (int(plan.sources.max()) + 1)
        lengths = np.full(sources, compiled.LONGEST_TEXT)
        lengths[reading.sources[reading.sources[:, 1] == compiled.AS_TAGS, 2]] = (
            compiled.LONGEST_TAGS
        )
        longest, size = room_needed(plan, lengths, 1)
        space = RequestBuffers(
            text=np.zeros(compiled.DIGITS * sources + request_bytes + 16, np.uint8),
            ends=np.zeros(cells, np.int32),
            firsts=np.arange(0, cells, compiled.STRIDE, dtype=np.int64),
            numbers=np.zeros(cells),
            cells=np.empty((request_bytes, 2), np.int32),
            by_column=np.zeros((len(self.columns), 3), np.int64),
            chosen=np.zeros(sources + len(plan.field_numbers) + 1, np.int64),
            word=np.zeros(compiled.LONGEST_TEXT + 16, np.uint8),
            integers=np.zeros(4 + len(TimePart), np.int64),
        )
        scratch = new_row_buffers(new_tokens(longest, size), new_tag_table(longest))
        indexer = Indexer(self._hash_slots, np.empty((0, 0), np.uint32), self._table, _NO_SKETCH)
        return bind(compiled.encode_request, (reading, plan, indexer, space, scratch, out), b"")

    def simplified(self, row: Any) -> Any:
        """The row with JSON's other values as text, for `encode_request` to try again."""
        if not hasattr(row, "items"):
            return row
        cells = list(_flat(row, self._keys, ""))
        simple = {name: self._spelled(name, value) for name, value in cells}
        return simple if len(simple) == len(cells) else row

    def _spelled(self, name: str, value: Any) -> Any:
        kind = type(value)
        if kind is bool:
            return "true" if value else "false"
        if name in self._with_commas and isinstance(value, float | np.floating | Decimal):
            return str(value).replace(".", ",") if value == value else None
        if kind is float and 1e-4 <= abs(value) < compiled.PLAIN_FLOATS and value % 1:
            return repr(value)
        if kind is list and name in self._tags and all(type(tag) in (str, int) for tag in value):
            tags = list(map(str, value))
            return json.dumps(tags) if self._takes_lists else self._separator.join(tags)
        return value

    def block(self, context: Cells | None, rows: Sequence[Cells]) -> Block:
        """The rows read as a batch is. This takes every kind of value, and words every error."""
        featurizer, batch = self._settled(context, rows)
        checked = featurizer.check(batch)
        if batch.faults:
            first = min(batch.faults, key=lambda fault: fault.number)
            cause = _ABOUT_FLAGS.split(first.error.cause)[0]
            raise DataError(cause, place_of(first.number, context))
        return featurizer.block(batch, checked, self._table, _NO_SKETCH)

    def tokens(self, row: Cells) -> list[str]:
        """In the order of their fields."""
        featurizer, batch = self._settled(None, [row])
        tokens, count = featurizer.tokens(batch, with_reals=True)
        names = Vocabulary(tokens.text, tokens.ends[: count + 1])
        return [names.token(each) for each in np.argsort(tokens.fields[:count], kind="stable")]

    def _settled(self, context: Cells | None, rows: Sequence[Cells]) -> tuple[Featurizer, Batch]:
        featurizer, batch = copy.copy(self._featurizer), self._batch(context, rows)
        featurizer.times = copy.copy(featurizer.times)  # settling changes it
        featurizer.settle(batch)
        return featurizer, batch

    def _batch(self, context: Cells | None, rows: Sequence[Cells]) -> Batch:
        keys = self._keys
        shared = {} if context is None else _by_column(context, keys, "the context")
        whole = []
        for number, row in enumerate(rows):
            place = place_of(number, context)
            whole.append(shared | _by_column(row, keys, place))
            if len(whole[-1]) < len(keys):
                name = next(name for name in self.columns if name not in whole[-1])
                given = map(str, (*(context or ()), *row))
                hint = suggestion(name, [each for each in given if column_key(each) not in keys])
                cause = f"it has no column {quoted(name)}.{hint} An empty cell is None or null."
                raise DataError(cause, place)
        columns = {
            name: self._texts(name, [row[name] for row in whole], context) for name in self.columns
        }
        return Batch(
            "the request", len(whole), columns, int, has_lines=False, decimal=self._decimal
        )

    def _texts(self, name: str, values: list[Any], context: Cells | None) -> Any:
        """Values of each type become the text that they would in a table of that type."""
        if all(type(value) is str and value.isascii() for value in values):
            return text_array(values)
        values, by_type = [self._spelled(name, value) for value in values], defaultdict(list)
        for number, value in enumerate(values):
            by_type[type(value)].append(number)
        texts = []
        for kind, numbers in by_type.items():
            alike = [str(values[each]) if kind is int else values[each] for each in numbers]
            try:
                texts.append(self._as_text(name, alike))
            except ValueError:  # one by one, to find which it is
                texts += [self._one_text(name, values[each], each, context) for each in numbers]
        order = np.argsort(np.concatenate(list(by_type.values())))
        return pa.concat_arrays(texts).take(order)

    def _one_text(self, name: str, value: Any, number: int, context: Cells | None) -> Any:
        try:
            return self._as_text(name, [value])
        except ValueError:
            where = f"{quoted(ascii(value))} in the column {quoted(name)}"
            cause = f"{where} is not text, a number{', a list' * (name in self._tags)} or empty."
            raise DataError(cause, place_of(number, context)) from None

    def _as_text(self, name: str, values: list[Any]) -> Any:
        try:
            piece = pa.record_batch([pa.array(values, from_pandas=True)], [name])
        except (pa.ArrowException, OverflowError, TypeError) as error:
            raise ValueError from error
        if pa.types.is_nested(piece.schema.types[0]) and name not in self._tags:
            raise ValueError
        return typed_batch("", piece, {name: [name]}, 0, self._featurizer.wanted).columns[name]


def place_of(number: int, context: Cells | None) -> str:
    """What an error calls a row."""
    kind = "row" if context is None else "candidate"
    return f"{kind} {number + 1} ({kind}s[{number}])"


def _table_of(words: list[str]) -> TokenTable:
    return IndexedVocabulary.built(Vocabulary.of(words)).table


def _by_column(row: Any, keys: Mapping[str, str], place: str) -> dict[str, Any]:
    if not hasattr(row, "items"):
        raise DataError(f"it must map columns to values, but is a {type(row).__name__}.", place)
    found = {}
    for name, value in _flat(row, keys, ""):
        if name in found:
            raise DataError(f"it has two columns named {quoted(name)}.", place)
        found[name] = value
    return found


def _flat(row: Any, keys: Mapping[str, str], prefix: str) -> Iterator[tuple[str, Any]]:
    """The wanted columns. As in JSON lines, {"geo": {"city": …}} has the column geo.city."""
    for name, value in row.items():
        if (key := prefix + (name if name in keys else column_key(str(name)))) in keys:
            yield keys[key], value
        elif isinstance(value, Mapping) and any(each.startswith(key + ".") for each in keys):
            yield from _flat(value, keys, key + ".")
