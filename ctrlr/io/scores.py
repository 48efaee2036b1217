"""Rows that are scored already, read from lines of `label score [weight]`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ctrlr.config.common import ReadOptions
from ctrlr.data.block import BadRows
from ctrlr.errors import DataError, quoted
from ctrlr.io.chunks import CHUNK_BYTES, Chunk
from ctrlr.io.inputs import Input
from ctrlr.io.lines import Counts, parse_lines, positive_number
from ctrlr.io.scores_parser import LARGEST, SMALLEST_WEIGHT, Fault, ScoreForm, parse_scores
from ctrlr.runtime.arrays import Array

_FORM = "Lines must be `label score [weight]`"
_FOR_A_TABLE = "For a table, name its columns with --label and --score."
CAUSES = {
    Fault.LABEL: "the label {cell} is not a finite number.",
    Fault.NOT_BINARY: "the label {cell} is none of 1, 0 and -1. The label comes before the score; "
    "if it is right, say which label is a click with --positive-label.",
    Fault.SCORE: "the score {cell} is not a finite number of at most 3.4e38.",
    Fault.NOT_A_PROBABILITY: "the score {cell} is no probability from 0 to 1. If the scores are "
    "logits, pass --margin.",
    Fault.WEIGHT: "the weight {cell} must be 0, or a number from 1e-38 to 3.4e38.",
    Fault.TOO_FEW: f"it has a label, but no score. {_FORM}: `paste labels scores` makes them.",
    Fault.TOO_MANY: f"it has more than three cells. {_FORM}. {_FOR_A_TABLE}",
}


@dataclass(frozen=True)
class ScoredRows:
    """A run of rows with their scores."""

    labels: Array
    scores: Array  # [rows], or [rows, classes]
    weights: Array | None = None
    # What the rows may be grouped by: pyarrow arrays of text, or numpy arrays of uint64.
    keys: Mapping[str, Any] = field(default_factory=dict)


class ScoreLines:
    def __init__(
        self,
        inputs: Sequence[Input],
        options: ReadOptions,
        probabilities: bool,
        threads: int = 1,
        chunk_bytes: int = CHUNK_BYTES,
    ) -> None:
        self._inputs, self._probabilities = inputs, probabilities
        self._threads, self._chunk_bytes = threads, chunk_bytes
        self._bad_rows = BadRows(options.skip_bad_rows)
        self._positive_label = positive_number(options.positive_label, _FOR_A_TABLE)

    def __iter__(self) -> Iterator[ScoredRows]:
        return parse_lines(self._inputs, self, self._bad_rows, self._threads, self._chunk_bytes)

    def form_of(self, head: bytes) -> ScoreForm:
        return ScoreForm(_separator(head), self._probabilities, self._positive_label)

    def parse(self, chunk: Chunk, form: ScoreForm) -> tuple[ScoredRows, Counts]:
        text, end = chunk
        most_rows = int(np.count_nonzero(text[:end] == ord("\n")))
        cells = np.empty((most_rows, 3))
        faults = np.empty((min(most_rows, self._bad_rows.allowed + 1), 5), np.int64)
        rows, lines, bad, weighted = parse_scores(text, end, form, cells, faults)
        labels, scores, weights = cells[:rows].T
        causes = (
            (line, _explain(Fault(fault), chunk, *places))
            for fault, line, *places in faults[:bad].tolist()
        )
        return ScoredRows(labels, scores, weights if weighted else None), Counts(
            rows, lines, causes
        )


def checked_arrays(
    labels: ArrayLike, scores: ArrayLike, weights: ArrayLike | None, probabilities: bool
) -> ScoredRows:
    """Rows from Python, refused for whatever a file's would be."""
    try:
        columns = [np.asarray(each, np.float64) for each in (labels, scores)]
        columns += [] if weights is None else [np.asarray(weights, np.float64)]
    except (TypeError, ValueError) as error:
        raise DataError(f"Labels, scores and weights must be numbers: {error}") from None
    if any(each.shape != (columns[0].size,) for each in columns) or not columns[0].size:
        shapes = ", ".join(str(each.shape) for each in columns)
        raise DataError(f"Labels, scores and weights need one value a row, not shapes {shapes}.")
    scored = ScoredRows(columns[0], columns[1], None if weights is None else columns[2])
    faults = faults_among(scored.labels, scored.scores, scored.weights, probabilities)
    if faults.any():
        row = int(np.flatnonzero(faults)[0])
        fault = Fault(faults[row])
        column = columns[{Fault.NOT_BINARY: 0, Fault.WEIGHT: 2}.get(fault, 1)]
        raise DataError(CAUSES[fault].format(cell=column[row]), f"row {row}")
    return scored


def faults_among(labels: Array, scores: Array, weights: Array | None, probabilities: bool) -> Array:
    """The parser's checks, for rows that are numbers already: each row's `Fault`."""
    weights = np.ones(1) if weights is None else weights
    checks = {
        Fault.NOT_BINARY: np.isin(labels, (1, 0, -1)),
        Fault.SCORE: np.abs(scores) <= LARGEST,
        Fault.NOT_A_PROBABILITY: ((scores >= 0) & (scores <= 1)) | (not probabilities),
        Fault.WEIGHT: ((weights >= SMALLEST_WEIGHT) & (weights <= LARGEST)) | (weights == 0),
    }
    return np.select([~passed for passed in checks.values()], list(checks), Fault.NONE)


def _separator(head: bytes) -> int:
    """What follows the first label holds for the whole file, so `1 0,5` is never three cells."""
    first = re.search(rb'(?:\A|[\r\n])[ \t]*[-+.0-9eE"]+([ \t]*[,;|]|[ \t]+)', head)
    gap = first[1] if first else b" "
    return gap[-1] if gap.strip() or gap == b"\t" else ord(" ")


def _explain(fault: Fault, chunk: Chunk, line_start: int, start: int, end: int) -> str:
    line = chunk.text[line_start : min(line_start + 200, chunk.end)].tobytes().partition(b"\n")[0]
    cell = chunk.text[start : min(end, start + 200)].tobytes()
    if re.fullmatch(rb"[-+0-9]+,[0-9]+(?:[eE][-+0-9]+)?", cell) and fault is not Fault.TOO_MANY:
        return f"{quoted(cell)} has a comma. Write decimals with a point."
    if re.search(rb"\s[0-9]+:\S", line):
        return "this is a LibSVM row, with no score. Score it with `ctrlr eval MODEL DATA`."
    if not cell:
        return f"{quoted(line)} has an empty cell, or another separator than the first row."
    cause = CAUSES[fault].format(cell=quoted(cell))
    return f"{cause} {_FORM}. {_FOR_A_TABLE}" if fault is Fault.LABEL else cause
