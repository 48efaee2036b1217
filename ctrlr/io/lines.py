"""Files with a row on each line, parsed a chunk at a time on several threads."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from ctrlr.data.block import BadRows
from ctrlr.errors import DataError, NoRowsError, UsageError, quoted
from ctrlr.io.chunks import Chunk, LineTooLong, line_chunks
from ctrlr.io.inputs import Input, name_of
from ctrlr.runtime.threads import ordered_map

Form = TypeVar("Form")
Rows = TypeVar("Rows", covariant=True)
Result = TypeVar("Result")


class Counts(NamedTuple):
    rows: int
    lines: int
    faults: Iterator[tuple[int, str]]  # each bad row's line in the chunk, from 0, and its cause


class LineFormat(Protocol[Form, Rows]):
    def form_of(self, head: bytes) -> Form:
        """What a file's first rows show, and the rest must keep to."""

    def parse(self, chunk: Chunk, form: Form) -> tuple[Rows, Counts]:
        """Runs on any thread."""


def parse_lines(
    inputs: Sequence[Input],
    parser: LineFormat[Form, Result],
    bad_rows: BadRows,
    threads: int,
    chunk_bytes: int,
) -> Iterator[Result]:
    """Raises DataError for a bad row, and when there are no rows at all."""
    reading = rows = 0

    def jobs() -> Iterator[tuple[int, Chunk, Form]]:
        nonlocal reading
        for reading, each in enumerate(inputs):
            form = parser.form_of(each.head())
            with each.open() as stream:
                for chunk in line_chunks(stream, chunk_bytes):
                    yield reading, chunk, form

    lines = [0] * len(inputs)
    parsed = ordered_map(lambda job: (job[0], *parser.parse(*job[1:])), jobs(), threads)
    try:
        for place, result, counts in parsed:
            for line, cause in counts.faults:
                bad_rows.add(DataError(cause, inputs[place].name, lines[place] + line + 1))
            lines[place] += counts.lines
            rows += counts.rows
            yield result
    except LineTooLong:
        raise DataError(LineTooLong.CAUSE, inputs[reading].name, lines[reading] + 1) from None
    finally:
        parsed.close()
    bad_rows.report()
    if not rows:
        cause = "every row is bad." if bad_rows.count else "it is empty: it has no rows."
        raise NoRowsError(cause, name_of(inputs))


def positive_number(label: str | None, advice: str = "") -> float:
    """--positive-label as the parsers take it: NaN when it is not given."""
    if label is None:
        return math.nan
    try:
        if math.isfinite(number := float(label)):
            return number
    except ValueError:
        pass
    cause = f"--positive-label: {quoted(label)} is not a number, as these labels are."
    raise UsageError(f"{cause} {advice}".rstrip())
