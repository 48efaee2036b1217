"""Rows that are scored already, read from the named columns of a table."""

from collections.abc import Iterator, Sequence

import numpy as np

from ctrlr.config.encode import DataOptions
from ctrlr.config.eval import ScoreOptions
from ctrlr.data.block import Labels
from ctrlr.errors import quoted
from ctrlr.io.inputs import Input
from ctrlr.io.reader import TableReader
from ctrlr.io.scores import CAUSES, ScoredRows, ScoreFault, faults_among
from ctrlr.io.tables.batch import Batch, take
from ctrlr.io.tables.columns import Wanted
from ctrlr.io.tables.labels import explain_label, read_labels
from ctrlr.io.tables.numbers import explain_number, read_numbers


def read_score_table(
    inputs: Sequence[Input], scoring: ScoreOptions, options: DataOptions, keys: Sequence[str]
) -> Iterator[ScoredRows]:
    label, *numeric = filter(None, (scoring.label, scoring.score, scoring.weight))

    def convert(batch: Batch) -> ScoredRows:
        labels = read_labels(batch, label, Labels.BINARY, options.read.positive_label)
        scores, *rest = numbers = read_numbers(batch, numeric)
        faults = faults_among(labels, scores, rest[0] if rest else None, not scoring.margin)

        def explain(row: int) -> str:
            fault = ScoreFault(faults[row])
            if fault is ScoreFault.NOT_BINARY:
                return explain_label(label, batch.cell(label, row), Labels.BINARY)
            place = fault.cell - 1
            cell = batch.cell(numeric[place], row)
            if np.isfinite(numbers[place, row]):
                return CAUSES[fault].format(cell=quoted(cell))
            return explain_number(numeric[place], cell)

        batch.reject(np.flatnonzero(faults), explain)
        good = np.flatnonzero(faults == 0)
        cells = {key: take(batch.columns[key], good) for key in keys}
        return ScoredRows(labels[good], scores[good], rest[0][good] if rest else None, cells)

    wanted = Wanted(list(dict.fromkeys((label, *numeric, *keys))), numbers=numeric)
    return TableReader(inputs, options, wanted).map(convert)
