"""Files with a row on each line, parsed a chunk at a time on several threads."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from ctrlr.data.block import BadRows
from ctrlr.errors import DataError
from ctrlr.io.chunks import Chunk, LineTooLong, line_chunks
from ctrlr.io.inputs import Input, name_of
from ctrlr.io.read_ahead import reading_ahead
from ctrlr.runtime.threads import ordered_map

Form = TypeVar("Form")
ParsedRows = TypeVar("ParsedRows", covariant=True)


class LineCounts(NamedTuple):
    rows: int
    lines: int
    faults: Iterator[tuple[int, str]]  # each bad row's line in the chunk, from 0, and its cause


class LineParser(Protocol[Form, ParsedRows]):
    def form_of(self, head: bytes) -> Form:
        """What a file's first rows show, and the rest must keep to."""

    def parse(self, chunk: Chunk, form: Form) -> tuple[ParsedRows, LineCounts]:
        """Runs on any thread."""


def parse_lines(
    inputs: Sequence[Input],
    parser: LineParser[Form, ParsedRows],
    bad_rows: BadRows,
    threads: int,
    chunk_bytes: int,
) -> Iterator[ParsedRows]:
    """Raises DataError for a bad row, and when there are no rows at all."""
    reading = rows = 0

    def jobs() -> Iterator[tuple[int, Chunk, Form]]:
        nonlocal reading
        for reading, each in enumerate(reading_ahead(inputs, threads)):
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
        raise bad_rows.no_rows(name_of(inputs))
