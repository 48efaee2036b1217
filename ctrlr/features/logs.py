"""Raw logs as a source of blocks, and fitting an encoder to them."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ctrlr.config.encode import DEFAULT_HASH_BITS, DataOptions, EncodeOptions
from ctrlr.data.block import BadRows, Block, Labels, Needs
from ctrlr.errors import NoRowsError, UsageError
from ctrlr.features.checks import DataChecks
from ctrlr.features.encoder import Encoder, Vocabulary
from ctrlr.features.featurizer import Checked, Featurizer
from ctrlr.features.hashing import new_sketch
from ctrlr.features.tokenize import Tokens
from ctrlr.features.vocabulary import TokenCounter, empty_table
from ctrlr.io.inputs import Input
from ctrlr.io.replay import Replay
from ctrlr.io.tables.batch import Batch
from ctrlr.io.tables.dialect import is_parquet
from ctrlr.io.tables.reader import MemoryReader, TableReader, Wanted, find_columns
from ctrlr.runtime.arrays import Array

log = logging.getLogger(__name__)

# A sequence of inputs, or one pyarrow Table.
Tables = Sequence[Input] | Any


class _Unreported(BadRows):
    """For a first pass: the second reports the same rows."""

    SHOWN = 0

    def report(self) -> None:
        pass


class LogSource:
    def __init__(
        self, tables: Tables, data_options: DataOptions, needs: Needs, encoder: Encoder
    ) -> None:
        reading = data_options.read
        if reading.no_labels and needs.labels is not Labels.IGNORED:
            raise UsageError("This needs labels, so --no-labels cannot be used.")
        if reading.weighted:
            raise UsageError("--weighted is for LibSVM. Name a log's weights with --weight.")
        self.encoder = encoder
        self.fitting = False  # whether to warn about columns, and to note how times are written
        self.sketch: Array = np.zeros(0, np.uint8)
        self._featurizer = Featurizer(
            encoder,
            needs,
            reading.positive_label or encoder.positive_label,
            data_options.encode.time_format,
        )
        self._reader = _reader(tables, data_options, self._featurizer.wanted)
        self.name, self.bad_rows = self._reader.name, self._reader.bad_rows

    def fraction_read(self) -> float | None:
        return self._reader.fraction_read()

    def count_distinct(self) -> None:
        """Have `blocks` fill `sketch`."""
        self.sketch = new_sketch()

    def blocks(self) -> Iterator[Block]:
        featurizer, vocabulary = self._featurizer, self.encoder.vocabulary
        table = empty_table() if vocabulary is None else TokenCounter(vocabulary).table
        checks = DataChecks(self.encoder) if self.fitting else None

        def encode(batch: Batch) -> tuple[Block, Array, Batch, Checked]:
            checked, sketch = featurizer.check(batch), np.zeros_like(self.sketch)
            return featurizer.block(batch, checked, table, sketch), sketch, batch, checked

        self._reader.bad_rows = self.bad_rows
        rows = 0
        for block, sketch, batch, checked in self._reader.map(encode, featurizer.settle):
            np.maximum(self.sketch, sketch, out=self.sketch)
            if checks is not None:
                self.encoder.time_format_seen = featurizer.times.format
                if not checks.done:
                    checks.see(batch, checked)
            rows += block.rows
            if block.rows or len(block.skipped):
                yield block
        if not rows:
            raise NoRowsError("no row has an impression.", self.name)
        if checks is not None:
            checks.finish()

    def tokens(self, with_reals: bool = True) -> Iterator[tuple[Tokens, int]]:
        """Every token of every good row, in batches."""
        featurizer = self._featurizer
        self._reader.bad_rows = _Unreported(self.bad_rows.allowed)
        return self._reader.map(
            lambda batch: featurizer.tokens(batch, with_reals), featurizer.settle
        )


def fit(
    tables: Tables, data_options: DataOptions, needs: Needs, start: Encoder | None = None
) -> LogSource:
    """The log with a new encoder, or with `start` and the values that its vocabulary lacks.

    A vocabulary takes a pass of its own, so it is whole before any row is encoded.
    """
    options = start.options if start else data_options.encode
    if isinstance(tables, Sequence):
        folder = data_options.resources.temp_dir
        tables = [
            Replay(each, folder)
            if each.size is None and (options.one_hot or is_parquet(each))
            else each
            for each in tables
        ]
    encoder = dataclasses.replace(start) if start else _new_encoder(tables, data_options, options)
    source = LogSource(tables, data_options, needs, encoder)
    source.fitting = True
    if encoder.vocabulary is not None:
        log.info("Counting the values in %s.", source.name)
        counter = TokenCounter(encoder.vocabulary)
        # A real number needs no token: it is the only user of its field's own slot.
        for tokens, count in source.tokens(with_reals=False):
            counter.add(tokens, count)
        encoder.vocabulary = counter.vocabulary(options.min_count)
    return source


def _new_encoder(tables: Tables, data_options: DataOptions, options: EncodeOptions) -> Encoder:
    options.check()
    if options.label is None:
        raise UsageError("Name the column to predict with --label.")
    positive_label = data_options.read.positive_label
    if options.impressions and positive_label:
        raise UsageError("With --impressions the label counts clicks, so drop --positive-label.")
    wanted = Wanted([options.label, *options.named(), *options.drop])
    reader = _reader(tables, data_options, wanted)
    file, columns = reader.first_columns()
    names = tuple(name.strip() for name in columns)
    find_columns(names, Wanted([*wanted.columns, *filter(None, names)]), file)
    if "" in names:
        log.warning("%s: ignoring column %d, which has no name.", file, names.index("") + 1)
    if not options.one_hot:
        options = dataclasses.replace(options, hash_bits=options.hash_bits or DEFAULT_HASH_BITS)
    vocabulary = Vocabulary.of([]) if options.one_hot else None
    return Encoder(options, names, positive_label, vocabulary)


def _reader(tables: Tables, data_options: DataOptions, wanted: Wanted) -> TableReader:
    threads = data_options.threads
    kind = TableReader if isinstance(tables, Sequence) else MemoryReader
    return kind(tables, data_options, wanted, threads)
