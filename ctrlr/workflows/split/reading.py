"""The rows of the inputs to `split`, each with the key that orders it in time."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from ctrlr.config.encode import DataOptions
from ctrlr.config.split import SplitOptions
from ctrlr.data.block import BadRows
from ctrlr.errors import DataError
from ctrlr.io.inputs import Input, name_of
from ctrlr.io.tables.times import BAD, TimeReader
from ctrlr.runtime.threads import ordered_map
from ctrlr.workflows.split.formats import Job, Piece, format_of
from ctrlr.workflows.split.sorting import Rows

# How much is read, at most, in search of a date that tells the day from the month.
_UNSETTLED_BYTES = 128 << 20


class KeyedReader:
    """All the inputs as rows whose keys are their times, or else their numbers."""

    def __init__(self, inputs: Sequence[Input], data_options: DataOptions, options: SplitOptions):
        self.name = name_of(inputs)
        self.count = 0
        self._data_options, self._column = data_options, options.time
        self._bad_rows = BadRows(data_options.read.skip_bad_rows)
        self.times = (
            TimeReader(options.time_format, options.time, order_only=True) if options.time else None
        )
        self._inputs = inputs
        first = next((source for source in inputs if source.head().strip()), inputs[0])
        self.form = format_of(first, data_options, options.time)

    def rows(self, threads: int) -> Iterator[Rows]:
        pieces = ordered_map(lambda job: job(), self._jobs(), threads)
        for piece in self._settled(pieces):
            rows = self._keyed(piece)
            for fault in sorted(piece.batch.faults, key=lambda fault: fault.number):
                self._bad_rows.add(fault.error)
            self.count += len(rows.keys)
            if len(rows.keys):
                yield rows
        self._bad_rows.report()
        if not self.count:
            cause = "every row is bad." if self._bad_rows.count else "it is empty: it has no rows."
            raise DataError(cause, self.name)

    def _jobs(self) -> Iterator[Job]:
        for source in self._inputs:
            if source.head().strip():
                own = format_of(source, self._data_options, self._column).name
                if own != self.form.name:
                    cause = (
                        f"it is {own}, but the first file is {self.form.name}. Split them apart."
                    )
                    raise DataError(cause, source.name)
            yield from self.form.jobs(source)

    def _settled(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        """Hold pieces back until their times show their form: a log may begin on 01/02."""
        held: list[Piece] = []
        doubt = None
        while self.times and self._column and not self.times.format:
            more = list(itertools.islice(pieces, len(held) + 1))
            if not more or sum(piece.records.nbytes for piece in held) > _UNSETTLED_BYTES:
                if doubt:
                    raise DataError(doubt.cause, self.name)
                held += more
                break
            held += more
            try:
                cells = [piece.batch.columns[self._column] for piece in held]
                self.times.settle(pa.concat_arrays(cells))
            except DataError as error:
                doubt = error
        while held:
            yield held.pop(0)
        yield from pieces

    def _keyed(self, piece: Piece) -> Rows:
        records, batch = piece
        numbers = np.arange(self.count, self.count + batch.rows, dtype=np.int64)
        times, column = self.times, self._column
        if not (times and column):
            return Rows(np.column_stack((numbers, numbers)), records)
        instants = times.instants(batch.columns[column])
        rows, good = Rows(np.column_stack((instants, numbers)), records), instants > BAD
        if not good.all():
            batch.most_faults = self._bad_rows.allowed + 1
            batch.reject(np.flatnonzero(~good), lambda row: times.explain(batch.cell(column, row)))
            rows = rows.at(np.flatnonzero(good))
            rows.keys[:, 1] = numbers[: len(rows.keys)]
        return rows
