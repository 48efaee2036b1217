"""`encode`: raw logs to a LibSVM or libffm file, with the encoder beside it."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from ctrlr.config.encode import DataOptions, OutputOptions
from ctrlr.data.block import Block, Labels, RowSpec
from ctrlr.errors import DataError, UsageError
from ctrlr.features.dataset import Dataset, check_options, sampled
from ctrlr.features.encoder import Encoder
from ctrlr.features.hashing import colliding_share, distinct_in, new_sketch
from ctrlr.features.logs import LogSource, fit
from ctrlr.features.sidecar import ENCODED_FILE, SIDECAR_FILE, EncodedRows, Sidecar
from ctrlr.io.compression import Text, compressor
from ctrlr.io.formats.base import detect_format, is_table, sparse_format
from ctrlr.io.formats.libsvm import format_block
from ctrlr.io.inputs import Input
from ctrlr.monitoring.diagnostics import ColumnChecks
from ctrlr.runtime.files import atomic_output, atomic_path, is_stream
from ctrlr.runtime.outputs import Guard
from ctrlr.runtime.progress import Observer, Progress
from ctrlr.runtime.threads import ordered_map

log = logging.getLogger(__name__)


@dataclass
class EncodeSummary:
    encoder: Encoder
    negatives_kept: float
    rows: int = 0
    positives: int = 0
    skipped: int = 0
    distinct: int | None = None  # an estimate; both are None with a vocabulary
    colliding: float | None = None
    encoder_file: str | None = None


def encode(
    inputs: Sequence[Input],
    output: str,
    guard: Guard,
    writing: OutputOptions,
    options: DataOptions,
    encoder: Encoder | None,
    progress: Progress,
) -> EncodeSummary:
    """Without an encoder, one is fitted by `options`."""
    guard.check(output, ENCODED_FILE)
    if to_file := not is_stream(output):
        guard.check(f"{output}.json", SIDECAR_FILE)
    checks = ColumnChecks() if encoder is None else Observer()
    fielded = sparse_format(writing.format).fielded
    needs = RowSpec(_labels(options, encoder), fielded, observer=checks)
    log_source = _open(inputs, options, needs, encoder)
    data = sampled(Dataset(log_source), options, needs, writing.seed)
    summary = EncodeSummary(log_source.encoder, data.negatives_kept)
    if summary.encoder.vocabulary is None:
        log_source.sketch = new_sketch()

    compress = compressor(output)

    def formatted(block: Block) -> tuple[Block, Text]:
        return block, compress(format_block(block, needs.fields)) if block.rows else b""

    def write(file: BinaryIO) -> None:
        for block, text in ordered_map(formatted, data.source.blocks(), min(options.threads, 4)):
            file.write(text)
            summary.rows += block.rows
            summary.positives += int(np.count_nonzero(block.targets.labels == 1))
            progress("Encoding", summary.rows, data.source.fraction_read())
        checks.on_read(None)

    if to_file:
        summary.encoder_file = f"{output}.json"
        with atomic_output(summary.encoder_file) as beside, atomic_path(output) as partial:
            with open(partial, "wb") as encoded:
                write(encoded)
            beside.write(_sidecar(summary, needs).json_for(partial))
            beside.flush()
    else:
        with atomic_output(output) as file:
            write(file)
        if encoder is None:
            log.warning("a stream has no .json beside it, so the encoder is not saved.")
        if summary.negatives_kept < 1:
            log.warning("train on these rows with --negatives-kept %g.", summary.negatives_kept)
    summary.skipped = log_source.bad_rows.count
    if summary.encoder.vocabulary is None:
        summary.distinct = round(distinct_in(log_source.sketch))
        summary.colliding = colliding_share(summary.distinct, summary.encoder.dimensions)
    return summary


def _labels(options: DataOptions, encoder: Encoder | None) -> Labels:
    """The loss is not known yet, so any number may be a label unless an option says otherwise."""
    reading, sampling = options.read, options.sampling
    if reading.no_labels:
        if encoder is None:
            raise UsageError("--no-labels needs --encoder: an encoder is fitted on a labelled log.")
        return Labels.IGNORED
    named = reading.positive_label or (encoder and encoder.positive_label)
    thinned = sampling.keep_negatives < 1 or sampling.negatives_kept
    return Labels.BINARY if named or thinned else Labels.REAL


def _open(
    inputs: Sequence[Input], options: DataOptions, needs: RowSpec, encoder: Encoder | None
) -> LogSource:
    for each in () if options.read.input_format else inputs:
        if not is_table(form := detect_format(each, None, expect_table=True)):
            cause = f"it is {form.title} already, which `ctrlr train` takes as it is."
            raise DataError(cause, each.name)
    flag = "--cross auto" if options.encode.searches_crosses else options.encode.learned_flag()
    flag = "--live" if options.encode.live else flag
    flag = flag or (encoder.options if encoder else options.encode).outcomes_flag()
    flag = "--lookup" if options.read.lookup else flag
    if flag or (encoder and (encoder.transform or encoder.tables)):
        subject = flag or "A model with learned features or side tables"
        raise UsageError(f"{subject} does not go with encode. Train and score on the raw log.")
    if encoder is None:
        return fit(inputs, options, needs)
    check_options(encoder, options)
    positive_label = options.read.positive_label or encoder.positive_label
    encoder = dataclasses.replace(encoder, positive_label=positive_label)
    return LogSource(inputs, options, needs, encoder)


def _sidecar(summary: EncodeSummary, needs: RowSpec) -> Sidecar:
    options, labelled = summary.encoder.options, needs.labels is not Labels.IGNORED
    weighted = labelled and bool(options.weight or options.impressions)
    rows = EncodedRows(needs.fields, labelled, weighted, summary.negatives_kept)
    return Sidecar(summary.encoder, rows)
