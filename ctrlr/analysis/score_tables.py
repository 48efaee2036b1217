"""Rows that are scored already, read from the named columns of a table."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ctrlr.config.common import ReadOptions, Resources
from ctrlr.config.eval import ScoreOptions
from ctrlr.config.options import build, select
from ctrlr.dataset.block import Labels
from ctrlr.dataset.inputs import Input
from ctrlr.dataset.scores import CAUSES, Scored, faults_among
from ctrlr.dataset.scores_parser import Fault
from ctrlr.errors import quoted
from ctrlr.prepare.batch import Batch, take
from ctrlr.prepare.labels import explain_label, read_labels
from ctrlr.prepare.numbers import explain_number, read_numbers
from ctrlr.prepare.tables import TableReader, Wanted


def read_score_table(
    inputs: Sequence[Input], given: Mapping[str, Any], keys: Sequence[str]
) -> Iterator[Scored]:
    options = build(ScoreOptions, select(ScoreOptions, given))
    positive_label = build(ReadOptions, select(ReadOptions, given)).positive_label
    threads = build(Resources, select(Resources, given)).thread_count
    label, *numeric = filter(None, (options.label, options.score, options.weight))

    def convert(batch: Batch) -> Scored:
        labels = read_labels(batch, label, Labels.BINARY, positive_label)
        scores, *rest = numbers = read_numbers(batch, numeric)
        faults = faults_among(labels, scores, rest[0] if rest else None, not options.margin)

        def explain(row: int) -> str:
            fault = Fault(faults[row])
            if fault is Fault.NOT_BINARY:
                return explain_label(label, batch.cell(label, row), Labels.BINARY)
            place = int(fault is Fault.WEIGHT)
            cell = batch.cell(numeric[place], row)
            if np.isfinite(numbers[place, row]):
                return CAUSES[fault].format(cell=quoted(cell))
            return explain_number(numeric[place], cell)

        batch.reject(np.flatnonzero(faults), explain)
        good = np.flatnonzero(faults == 0)
        cells = {key: take(batch.columns[key], good) for key in keys}
        return Scored(labels[good], scores[good], rest[0][good] if rest else None, cells)

    wanted = Wanted(list(dict.fromkeys((label, *numeric, *keys))), numbers=numeric)
    return TableReader(inputs, given, wanted, threads).map(convert)
