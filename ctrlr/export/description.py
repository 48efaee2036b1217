"""What an export says of itself: the model's numbers, its encoding, and rows to test a scorer with.

A hashed model keeps no values, so the rows are made up: of digits that happen to hit its features,
and of cells on which a port is likely to go wrong.
"""

import dataclasses
import datetime
import itertools
import math
from typing import Any

import numpy as np

from ctrlr.config.encode import EncodeOptions, column_key
from ctrlr.data.block import Block, Targets
from ctrlr.data.feature_map import UNSEEN
from ctrlr.errors import ModelError, masked
from ctrlr.features.encoder import Encoder
from ctrlr.features.fields import CATEGORY, COLUMN_KINDS, FieldPart
from ctrlr.features.hashing import hashed_indices
from ctrlr.inference.coefficients import Coefficients
from ctrlr.inference.predictor import Predictor
from ctrlr.inference.requests import RequestEncoder
from ctrlr.io import arrow as pa
from ctrlr.io.tables.batch import joined, text_array
from ctrlr.io.tables.times import BAD, TimeReader
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array

_CELLS_TRIED = 1 << 20
_TEXTS = ("a&b\\c", "北京", " 07", "0.0", "True", "5.0E-4", "A")
_NUMBERS = ("260.0", "-3", "0.3", "1e-13", "9")
_MOMENTS = (datetime.datetime(2024, 2, 29, 23), datetime.datetime(2014, 10, 21, 7))
# A form in which each named --time-format may be written.
_TIME_PATTERNS = ("%Y-%m-%dT%H:%M:%S", "%Y%m%dT%H", "%d %b %Y %H:%M", "%b %d %Y %H:%M", "%y-%m-%d")
_TEST_VALUES: list[list[float]] = [[], [1.0], [1.0, 1.0, 1.0, 1.0], [2.0, -0.5, 0.25]]

_RULES = {
    **{kind.name: kind.rule for kind in COLUMN_KINDS if kind.rule},
    "cross": "the parts' names joined by &, then =, then their values joined by &. An & or a "
    "backslash in a value gets a backslash before it. There is a token for each tag of a part, "
    "whose value is the product of the tags' values.",
    "whole": "In whole_columns a whole number is written in plain digits, 3 for 3.0.",
    "value": "From spelling 3 on, a category or a tag has its number without an exponent, 1 and 0 "
    "for true and false in any case, nothing for NaN, and an ISO 8601 instant in UTC. In the "
    "columns of `places`, a fraction loses its last zeros, and is then filled to that many places.",
    "row": "Every token has the value 1, but for real ones and weighted tags. "
    "Tokens that share an index add up.",
}
_HASH_RULE = (
    "abs(h) mod 2^hash_bits + 1, where h is MurmurHash3 x86_32 with seed 0 of the token's UTF-8 "
    "bytes, read as signed, and abs is taken in 64 bits."
)
_VOCABULARY_RULE = (
    "The vocabulary's index for the token. A token that it lacks, and a real number, take their "
    "field's own index: its place among the fields, from 1."
)
_SAMPLE_TOKENS = ("C1=68fd1e64", "city=北京", "site=", "I1:bucket=256", "site&ad=a\\&b&7")
_SAMPLE_NUMBERS = ("0", "1", "7", "9", "260", "260.0", "-3", "0.3", "1e-13", "1234567", "1e30")


def folded(model: TrainedModel) -> tuple[Coefficients, float]:
    """The coefficients in use, and what is left to add after a Bayesian model's shrinkage.

    Isotonic calibration is no straight line, and is left to the caller.
    """
    numbers, calibration = Coefficients.in_use(model), model.calibration
    slope, offset = 1.0, model.sampling_shift
    if calibration is not None and calibration.method == "platt":
        slope, offset = calibration.slope, calibration.slope * offset + calibration.intercept
    if slope < 0 and numbers.vectors.size:
        raise ModelError("Factors cannot express a falling calibration. Use --format onnx.")
    bias = slope * numbers.bias
    if not numbers.variances.shape[1]:
        bias, offset = bias + offset, 0.0
    if slope != 1:
        numbers = dataclasses.replace(
            numbers,
            weights=np.float64(slope) * numbers.weights,
            vectors=math.sqrt(abs(slope)) * numbers.vectors,
            unseen=slope * numbers.unseen,
        )
    return dataclasses.replace(numbers, bias=bias), offset


def row_vectors(model: TrainedModel, encoding: Encoder) -> list[dict[str, Any]]:
    with_fields, transform = model.spec.uses_fields, encoding.transform
    encoder = RequestEncoder(encoding, with_fields or bool(transform))
    empty = dict.fromkeys(encoder.columns, "")
    awkward = [empty | _awkward(encoding, turn) for turn in range(2)]
    known = _known_cells(model, encoding, encoder.columns)
    vectors, predictor = [], Predictor(model)
    for row in (empty, awkward[0], awkward[1] | known):
        block = encoder.block(None, [row])
        block = transform.apply(block, with_fields) if transform else block
        scored = (
            {"score": predictor.score(row)}
            if encoding.derivation or model.heads
            else _scored(model, block)
        )
        vectors.append({"row": row, "tokens": encoder.tokens(row), **scored})
    return vectors


def _scored(model: TrainedModel, block: Block) -> dict[str, Any]:
    """A block of one row, scored by the code that `predict` runs."""
    predictor = Predictor(model)
    margins = predictor.margins(predictor.rows(block), "a test vector")
    values = np.ones(len(block.indices)) if block.values is None else block.values
    return {
        "indices": block.indices.tolist(),
        "values": values.tolist(),
        **({} if block.fields is None else {"fields": block.fields.tolist()}),
        "margin": margins[0].tolist(),
        "score": predictor.scores(margins)[0].tolist(),
    }


def _parts(encoder: Encoder, *tokenizers: str) -> list[FieldPart]:
    return [part for part in encoder.parts if part.kind.tokenizer in tokenizers]


def _awkward(encoder: Encoder, turn: int) -> dict[str, str]:
    options = encoder.options
    texts, numbers = enumerate(_parts(encoder, "text"), turn), _parts(encoder, "bucket", "real")
    cells = {part.column: _TEXTS[place % len(_TEXTS)] for place, part in texts}
    for part in _parts(encoder, "tags"):
        cells[part.column] = options.tag_separators[0].join(("b", " a", "", "b"))
    for place, part in enumerate(numbers, turn):
        cells[part.column] = _NUMBERS[place % len(_NUMBERS)]
    for part in _parts(encoder, "clock"):
        cells[part.column] = written_time(encoder, _MOMENTS[turn].replace(tzinfo=datetime.UTC))
    return cells


def written_time(encoder: Encoder, moment: datetime.datetime) -> str:
    """In the form of the training log."""
    form = encoder.options.time_format or encoder.time_format_seen or "iso"
    reader = TimeReader(form, "")
    if reader.steps is None:
        return str(round(moment.timestamp() * 1e6 / (reader.microseconds or 1e6)))
    texts = [moment.strftime(pattern) for pattern in (form, *_TIME_PATTERNS)]
    readable = reader.instants(text_array(texts)) > BAD
    return texts[readable.argmax()] if readable.any() else ""


def _known_cells(model: TrainedModel, encoder: Encoder, columns: list[str]) -> dict[str, str]:
    """For as many text columns as can be, a cell that gives a feature of the model."""
    texts = {(part,) for part in _parts(encoder, "text", "tags") if part.column in columns}
    plain = [field for field in encoder.fields if field.parts in texts]
    count, found = _CELLS_TRIED // max(len(plain), 16), {}
    if (vocabulary := encoder.vocabulary) is not None:
        tokens = [vocabulary.token(number) for number in range(min(len(vocabulary), count))]
        for field in plain:
            own = (token for token in tokens if token.startswith(field.prefix))
            fit = (token for token in itertools.islice(own, 100) if masked(token) == token)
            found[field.parts[0].column] = next(fit, "").removeprefix(field.prefix)
        return found
    digits = text_array([str(number) for number in range(count)])
    for field in plain:
        prefix, nothing = text_array([field.prefix, ""])
        cells = joined([pa.compute.binary_join_element_wise(prefix, digits, nothing)])
        indices = hashed_indices(cells, encoder.dimensions)
        if (hits := np.flatnonzero(model.features.find(indices) != UNSEEN)).size:
            found[field.parts[0].column] = str(hits[0])
    return found


def describe(encoder: Encoder) -> dict[str, Any]:
    """The encoder's rules as JSON, with test vectors. A vocabulary's tokens are left out."""
    options, hashed, whole = encoder.options, encoder.vocabulary is None, encoder.whole_keys
    if encoder.rules.canonical:
        whole = {column_key(part.column) for part in encoder.parts if part.kind == CATEGORY}
    # Buckets are named by the very code that encodes.
    numeric = Encoder(EncodeOptions(label="y", numeric=("x",), hash_bits=1), ("y", "x"))
    tokens = RequestEncoder(numeric).tokens
    buckets = {x: tokens({"x": x})[0].partition("=")[2] for x in _SAMPLE_NUMBERS}
    vectors: dict[str, Any] = {"buckets": buckets}
    if hashed:
        vectors["indices"] = dict(zip(_SAMPLE_TOKENS, encoder.hashed(_SAMPLE_TOKENS), strict=True))
    fields = []
    for field in encoder.fields:
        parts = [{"column": part.column, "kind": part.kind.name} for part in field.parts]
        fields.append({"name": field.name, "parts": parts})
    return {
        "hash_bits": options.hash_bits,
        "fields": fields,
        "tag_separators": options.tag_separators,
        "whole_columns": [name for name in encoder.columns if column_key(name) in whole],
        "spelling": encoder.spelling,
        "places": encoder.places,
        "utc_offset": encoder.utc_offset,
        "clock_changes": encoder.clock_changes,
        "missing_numbers": list(options.missing),
        "rules": {**_RULES, "index": _HASH_RULE if hashed else _VOCABULARY_RULE},
        "test_vectors": vectors,
        "time_format": options.time_format or encoder.time_format_seen,
    }


def description(model: TrainedModel, indices: Array) -> dict[str, Any]:
    """`indices` are those exported."""
    encoder = model.encoder
    encoding = encoder and describe(encoder) | {"test_rows": row_vectors(model, encoder)}
    caps = caps_among(model, indices)
    tests = [_test_row(model, indices, each) for each in _TEST_VALUES]
    if caps:
        index, cap = next(iter(caps.items()))
        tests.append(_test_row(model, np.array([index], np.uint64), [-2 * cap]))
    return {
        # A scorer that knows only version 1 would leave the caps out, and 2, misread values.
        "version": 3 if encoder and (encoder.rules.canonical or model.unseen) else 2 if caps else 1,
        "model": model.options.model,
        "loss": model.options.loss,
        "link": model.link.name,
        "classes": list(model.classes) or None,
        **({"caps": {str(index): cap for index, cap in caps.items()}} if caps else {}),
        "test_vectors": tests,
        "encoding": encoding,
    }


def caps_among(model: TrainedModel, indices: Array) -> dict[int, float]:
    """The caps that can move a margin, by ascending index."""
    capped = np.array(sorted(model.caps), np.uint64)
    return {index: model.caps[index] for index in capped[np.isin(capped, indices)].tolist()}


def _test_row(model: TrainedModel, indices: Array, values: list[float]) -> dict[str, Any]:
    """The values go to features from all over `indices`."""
    count, field_count = min(len(values), len(indices)), model.parameters.layout.field_count
    chosen = indices[np.arange(count) * len(indices) // max(count, 1)]
    fields = (np.arange(count) % field_count).astype(np.uint16) if field_count else None
    offsets, given = np.array([0, count], np.int64), np.array(values[:count], np.float32)
    return _scored(model, Block(offsets, chosen, Targets(np.zeros(1)), given, fields=fields))
