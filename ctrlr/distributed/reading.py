"""A worker's reading of its shard. Faults and notes go to the client, which reports them."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ctrlr.config.encode import DataOptions
from ctrlr.config.train import TrainOptions
from ctrlr.data.block import BadRows, Block
from ctrlr.distributed.shards import FilePart, Reading, Shard, open_parts
from ctrlr.errors import DataError, NoRowsError
from ctrlr.features.dataset import open_part
from ctrlr.runtime.arrays import Array
from ctrlr.training.monitor import LabelStats
from ctrlr.training.record import RunRecord

Note = tuple[int, str]  # a log message and its level


@dataclass(frozen=True)
class ShardSpec:
    """All that decides which rows a shard holds."""

    shard: Shard
    reading: Reading
    training: TrainOptions | None = None  # unless the rows are held out
    keep_negatives: float = 1.0
    seed: int = 0
    caps: Mapping[int, float] = field(default_factory=dict)  # for held-out rows
    digest: int | None = None  # of the rows, once they have been read


@dataclass
class Findings:
    """What the client needs to know of a shard."""

    rows: int = 0
    bad_rows: list[DataError] = field(default_factory=list)  # a sample of them
    bad_row_count: int = 0
    failure: DataError | None = None  # what ended the reading
    why_empty: str = ""
    notes: list[Note] = field(default_factory=list)
    # The rest is for training.
    seen: LabelStats = field(default_factory=LabelStats)
    digest: int = 0
    classes: Array = field(default_factory=lambda: np.empty(0))
    caps: Mapping[int, float] = field(default_factory=dict)
    record: RunRecord = field(default_factory=RunRecord)


class ShardSource:
    def __init__(self, shard: Shard, reading: Reading) -> None:
        self.name, self.findings, self._shard = shard[0].name, Findings(), shard
        self.reading = dataclasses.replace(reading, options=with_own_threads(reading.options))

    def fraction_read(self) -> float | None:
        return None

    def blocks(self) -> Iterator[Block]:
        reading, found = self.reading, self.findings
        for part, opened in zip(self._shard, open_parts(self._shard), strict=True):
            source = open_part(opened, reading.options, reading.needs, reading.encoder)
            source.bad_rows = _NotedBadRows(source.bad_rows.allowed, part, found)
            try:
                yield from source.blocks()
            except NoRowsError as error:
                found.why_empty = error.cause
            except DataError as error:
                raise part.located(error) from None

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """What is logged or goes wrong meanwhile becomes a finding. A fault is not raised, since
        the client reports the first one in the data, and not the first to arrive."""
        found = self.findings
        try:
            with collected_notes(self._shard) as found.notes:
                yield
        except NoRowsError as error:
            found.why_empty = found.why_empty or error.cause
        except DataError as error:
            found.failure = error


def with_own_threads(options: DataOptions) -> DataOptions:
    """--threads is the client's. A worker uses those that it was started with."""
    from distributed import get_worker

    return options.replace(resources=options.resources.replace(threads=get_worker().state.nthreads))


class _NotedBadRows(BadRows):
    """Only the client can count the bad rows of all shards, and so it reports them."""

    def __init__(self, allowed: int, part: FilePart, findings: Findings) -> None:
        super().__init__(allowed)
        self._part, self._findings = part, findings

    def add(self, error: DataError) -> None:
        found = self._findings
        self.count += 1
        found.bad_row_count += 1
        if found.bad_row_count > self.allowed:
            raise self.too_many(error)
        if len(found.bad_rows) < self.SHOWN:
            found.bad_rows.append(self._part.located(error))

    def report(self) -> None:
        pass


@contextlib.contextmanager
def collected_notes(parts: Sequence[FilePart]) -> Iterator[list[Note]]:
    """What is logged meanwhile on this thread or about these files, for the client to show."""
    notes: list[Note] = []
    thread = threading.get_ident()

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            message = record.getMessage()
            if record.thread == thread or any(part.name in message for part in parts):
                notes.append((record.levelno, message))

    logger, collector = logging.getLogger("ctrlr"), Collector()
    collector.addFilter(_is_for_the_client)
    logger.setLevel(logging.INFO)
    logger.addHandler(collector)
    try:
        yield notes
    finally:
        logger.removeHandler(collector)


def _is_for_the_client(record: logging.LogRecord) -> bool:
    """Bad rows are counted apart, and compiling is the worker's own affair."""
    return record.name != "ctrlr.runtime.cache" and not str(record.msg).startswith("skipped ")
