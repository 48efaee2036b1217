"""Rows that are scored already, read from lines of `label score [weight]`."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ctrlr.config.common import ReadOptions
from ctrlr.dataset.block import BadRows
from ctrlr.dataset.chunks import CHUNK_BYTES, Chunk, LineTooLong, line_chunks
from ctrlr.dataset.inputs import HEAD_BYTES, Input, name_of
from ctrlr.dataset.scores_parser import LARGEST, SMALLEST_WEIGHT, Fault, ScoreForm, parse_scores
from ctrlr.errors import DataError, UsageError, quoted
from ctrlr.runtime.jit import Array
from ctrlr.runtime.threads import ordered_map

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
class Scored:
    """A run of rows with their scores."""

    labels: Array
    scores: Array  # [rows], or [rows, classes]
    weights: Array | None = None
    # What the rows may be grouped by: pyarrow arrays of text, or numpy arrays of uint64.
    keys: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Job:
    place: int  # of its input
    form: ScoreForm
    chunk: Chunk | None  # None in place of a line that is too long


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
        self._positive_label = _positive_label(options.positive_label)

    def __iter__(self) -> Iterator[Scored]:
        place = line = rows = 0
        for job, scored, lines, faults in ordered_map(self._parse, self._jobs(), self._threads):
            if job.place != place:
                place, line = job.place, 0
            name = self._inputs[place].name
            if job.chunk is None or scored is None:
                raise DataError(LineTooLong.CAUSE, name, line + 1)
            for fault, fault_line, *places in faults.tolist():
                cause = _explain(Fault(fault), job.chunk, *places)
                self._bad_rows.add(DataError(cause, name, line + fault_line + 1))
            line += lines
            rows += len(scored.labels)
            yield scored
        self._bad_rows.report()
        if not rows:
            cause = "every row is bad." if self._bad_rows.count else "it is empty: it has no rows."
            raise DataError(cause, name_of(self._inputs))

    def _jobs(self) -> Iterator[_Job]:
        for place, each in enumerate(self._inputs):
            with each.open() as stream:
                separator = _separator(stream.peek(HEAD_BYTES))
                form = ScoreForm(separator, self._probabilities, self._positive_label)
                try:
                    for chunk in line_chunks(stream, self._chunk_bytes):
                        yield _Job(place, form, chunk)
                except LineTooLong:
                    yield _Job(place, form, None)
                    return

    def _parse(self, job: _Job) -> tuple[_Job, Scored | None, int, Array]:
        if job.chunk is None:
            return job, None, 0, np.empty((0, 5), np.int64)
        text, end = job.chunk
        most_rows = int(np.count_nonzero(text[:end] == ord("\n")))
        cells = np.empty((most_rows, 3))
        faults = np.empty((min(most_rows, self._bad_rows.allowed + 1), 5), np.int64)
        rows, lines, bad, weighted = parse_scores(text, end, job.form, cells, faults)
        labels, scores, weights = cells[:rows].T
        return job, Scored(labels, scores, weights if weighted else None), lines, faults[:bad]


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


def _positive_label(label: str | None) -> float:
    if label is None:
        return math.nan
    try:
        if math.isfinite(number := float(label)):
            return number
    except ValueError:
        pass
    raise UsageError(
        f"--positive-label: {quoted(label)} is not a number, as these labels are. {_FOR_A_TABLE}"
    )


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
