"""A table of weights below a commented JSON header. docs/export.md describes it."""

import dataclasses
import json
import re
import textwrap
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as compute

from ctrlr.export.description import description, folded
from ctrlr.export.formats import ExportSpec
from ctrlr.features.encoder import Encoder
from ctrlr.features.hashing import Vocabulary
from ctrlr.inference.coefficients import Coefficients
from ctrlr.io.numerals import format_lines
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.files import atomic_output
from ctrlr.runtime.outputs import starting

_NUMBERS_AT_ONCE = 1 << 18
_TEXT = pa.large_string()
# Bytes that would end a cell, or start a quote, a comment or a spreadsheet's formula.
_ESCAPED, _ESCAPED_FIRST = [*range(32), 127, *b'%"#'], list(b"=+-@")
_HEX_DIGITS = np.frombuffer(b"0123456789ABCDEF", np.uint8)


def write(model: TrainedModel, path: str) -> int:
    numbers, offset = folded(model)
    header, tokens = _header(model, numbers, offset), None
    if (encoder := model.encoder) is not None and encoder.vocabulary is not None:
        numbers = _with_known_tokens(numbers, encoder)
        # The token of each index from 0. A field's own index has the field's name.
        named = map(_escaped, (Vocabulary.of(encoder.field_names), encoder.vocabulary))
        tokens = pa.concat_arrays([pa.array([""], _TEXT), *named])
    columns = [f"weight_{label}" for label in model.classes] or ["weight"]
    columns += ["variance"] * numbers.variances.shape[1]
    columns += [f"factor_{place + 1}" for place in range(numbers.vectors.shape[2])]
    step = max(1, _NUMBERS_AT_ONCE // len(columns))
    with atomic_output(path) as file:
        names = ["index", *["token"] * (tokens is not None), *columns]
        file.write((header + "\t".join(names) + "\n").encode())
        for first in range(0, len(numbers.indices), step):
            file.write(_lines(numbers.take(slice(first, first + step)), tokens))
    return len(numbers.indices)


def _header(model: TrainedModel, numbers: Coefficients, offset: float) -> str:
    header = description(model, numbers.indices) | {"bias": numbers.bias.tolist()}
    if numbers.variances.shape[1]:
        header["shrinkage"] = {"bias_variance": numbers.bias_variance, "offset": offset}
    if numbers.unseen.any():
        header["unseen"] = numbers.unseen.tolist()
    if (calibration := model.calibration) is not None and calibration.method == "isotonic":
        header["isotonic"] = {"margins": calibration.margins, "logits": calibration.logits}
    header["encoding"] = header.pop("encoding")  # the longest part goes last
    indented = json.dumps(header, indent=2)
    # A list of numbers reads better on one line.
    text = re.sub(r"\[\n[-+.,\de\s]+\]", lambda found: json.dumps(json.loads(found[0])), indented)
    return textwrap.indent(text + "\n", "# ")


def _lines(numbers: Coefficients, tokens: Any) -> Any:
    count = len(numbers.indices)
    factors = numbers.vectors.reshape(count, -1)
    text, ends = format_lines(np.hstack([numbers.weights, numbers.variances, factors]))
    cells = [pa.array(numbers.indices).cast(_TEXT)]
    if tokens is not None:
        cells.append(tokens.take(np.where(numbers.indices < len(tokens), numbers.indices, 0)))
    lines = compute.binary_join_element_wise(*cells, _texts(text, ends), pa.scalar("\t", _TEXT))
    return lines.buffers()[2][: compute.sum(compute.binary_length(lines)).as_py()]


def _with_known_tokens(numbers: Coefficients, encoder: Encoder) -> Coefficients:
    """Where rare values have a weight, a token without one needs its line, to be told from them."""
    rare = [place + 1 for place, field in enumerate(encoder.fields) if not field.is_real]
    if not np.isin(rare, numbers.indices[: len(encoder.fields) + 1]).any():
        return numbers
    known = np.arange(len(encoder.fields) + 1, encoder.dimensions + 1, dtype=np.uint64)
    indices = np.union1d(numbers.indices, known)
    places, spread = indices.searchsorted(numbers.indices), {}
    for name in ("weights", "vectors", "variances"):
        held = getattr(numbers, name)
        spread[name] = np.zeros((len(indices), *held.shape[1:]), held.dtype)
        spread[name][places] = held
    assert encoder.vocabulary is not None
    unlearned = np.setdiff1d(known, numbers.indices)  # as their rows were sampled out
    for field, effect in zip(
        encoder.fields, numbers.unseen if len(unlearned) else (), strict=False
    ):
        own = known[encoder.vocabulary.having_prefix(field.prefix.encode())]
        spread["weights"][indices.searchsorted(np.intersect1d(own, unlearned))] = effect
    return dataclasses.replace(numbers, indices=indices, **spread)  # type: ignore[arg-type]


def _escaped(tokens: Vocabulary) -> Any:
    """Percent-encoded, as every language can decode that."""
    text, starts = tokens.text.copy(), tokens.ends[:-1]
    awkward = np.isin(text, _ESCAPED)
    awkward[starts] |= np.isin(text[starts], _ESCAPED_FIRST)
    places = np.flatnonzero(awkward)
    digits = _HEX_DIGITS[np.column_stack(np.divmod(text[places], 16))]
    text[places] = ord("%")
    text = np.insert(text, np.repeat(places + 1, 2), digits.reshape(-1))
    return _texts(text, tokens.ends + 2 * places.searchsorted(tokens.ends))


def _texts(text: Array | memoryview, ends: Array) -> Any:
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(text)]
    return pa.Array.from_buffers(_TEXT, len(ends) - 1, buffers)


SPEC = ExportSpec(
    write,
    lambda model: model.spec.additive,
    starting("a TSV export", rb'# \{\n#   "version": \d+,\n#   "model": '),
)
