"""A model's answers as text: one line for each row of the input."""

import logging
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ctrlr.config.encode import DataOptions
from ctrlr.config.scoring import PredictOptions
from ctrlr.data.block import Block
from ctrlr.errors import UsageError
from ctrlr.features.dataset import Data
from ctrlr.inference.predictor import Predictor, ScoredStream
from ctrlr.io.numerals import format_lines, format_numbers
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.outputs import OutputKind, head_of
from ctrlr.runtime.progress import Progress

log = logging.getLogger(__name__)


def scores_file(kept: int = 0) -> OutputKind:
    """Lines of numbers after one or `kept` cells, most with our nine digits."""

    def recognises(path: str) -> bool:
        rows = [line.split(b"\t") for line in head_of(path).split(b"\n")[:-1][:200]]
        cells = [cell for row in rows for cell in row[min(max(kept, 1), len(row) - 1) :]]
        if not all(re.fullmatch(rb"-?[0-9.]+(e[-+]?[0-9]+)?|nan", cell) for cell in cells):
            return False
        digits = (cell.partition(b"e")[0].lstrip(b"-0.") for cell in cells if b"." in cell)
        ours = sum(len(each.replace(b".", b"")) == 9 for each in digits)
        return ours > len(cells) / 2

    return OutputKind("a file of scores", recognises)


def check_request(model: TrainedModel, options: PredictOptions) -> None:
    if options.uncertainty and not model.optimizer.has_variance:
        raise UsageError("--uncertainty needs a model trained with --optimizer bayes.")
    if options.threshold is not None:
        if model.loss.multiclass:
            raise UsageError("--threshold needs one score a row, and softmax has one a class.")
        if model.gives_probabilities and not options.margin and not 0 <= options.threshold <= 1:
            raise UsageError("--threshold is a probability, from 0 to 1. For a logit add --margin.")
    elif model.loss.binary and not (model.gives_probabilities or options.margin):
        log.warning("these are margins, not probabilities. For those, run `ctrlr calibrate`.")
    if model.outputs:
        if options.uncertainty or (
            options.threshold is not None and len(model.outputs) > model.label_count
        ):
            raise UsageError("--uncertainty is for one label, and --threshold is for no --value.")
        log.info("The columns are %s.", ", ".join(model.outputs))
    if model.loss.multiclass:
        log.info("The columns are the classes %s.", ", ".join(map(str, model.classes)))


class ScoreCounts(NamedTuple):
    rows: int = 0
    entries: int = 0
    unseen: int = 0

    @classmethod
    def of(cls, stream: ScoredStream) -> "ScoreCounts":
        return cls(stream.rows, stream.entries, stream.unseen)


def predict(
    model: TrainedModel,
    data: Data,
    options: PredictOptions,
    data_options: DataOptions,
    write: Callable[[Any], object],
    progress: Progress,
) -> ScoreCounts:
    stream = Predictor(model, all_outputs=True).stream(
        data, data_options, labelled=False, columns=options.keep
    )
    for lines in prediction_lines(stream, options):
        write(lines)
        progress("scoring", stream.rows, stream.data.source.fraction_read())
    return ScoreCounts.of(stream)


def prediction_lines(stream: ScoredStream, options: PredictOptions) -> Iterator[Any]:
    """Pieces of UTF-8 text. A bad row that is skipped still has its line, which reads nan."""

    def lines(block: Block, margins: Array) -> Any:
        answers = margins if options.margin else stream.predictor.scores(margins)
        if options.threshold is not None:
            answers = (answers > options.threshold).astype(np.float64)
        if options.uncertainty:
            answers = np.column_stack((answers, stream.predictor.deviations(block)))
        if len(block.skipped):
            answers = np.insert(answers, block.skipped, np.nan, axis=0)
        answers = np.ascontiguousarray(answers)
        return (
            _after_cells(block, options.keep, answers) if options.keep else format_numbers(answers)
        )

    return stream.map(lines)


def _after_cells(block: Block, names: tuple[str, ...], answers: Array) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    text, offsets = format_lines(answers)
    kind = pa.large_string()
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    parts = []
    for name in names:
        cells = block.columns[name].cast(kind) if block.rows else pa.array([], kind)
        awkward = pc.match_substring_regex(cells, r'^"|[\t\r\n]')
        if pc.any(awkward).as_py():
            # Quoted as in CSV, so that such a cell stays one cell and reads back unchanged.
            quote, doubled = pa.scalar('"', kind), pc.replace_substring(cells, '"', '""')
            wrapped = pc.binary_join_element_wise(quote, doubled, quote, pa.scalar("", kind))
            cells = pc.if_else(awkward, wrapped, cells)
        if len(block.skipped):
            places = np.insert(np.arange(block.rows), block.skipped, block.rows)
            cells = pa.concat_arrays([cells, pa.array([""], kind)]).take(places)
        parts.append(cells)
    numbers = pa.Array.from_buffers(kind, len(answers), buffers)
    joined = pc.binary_join_element_wise(*parts, numbers, pa.scalar("\t", kind))
    return joined.buffers()[2][: pc.sum(pc.binary_length(joined)).as_py()]
