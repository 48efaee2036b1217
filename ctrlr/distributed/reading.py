"""What a worker does with text: it reads its shard once, and holds the rows for later tasks."""

import contextlib
import dataclasses
import itertools
import logging
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ctrlr.config.encode import DataOptions
from ctrlr.config.train import TrainOptions
from ctrlr.data.block import BadRows, Block, Labels, Needs, Source
from ctrlr.data.feature_map import FIRST_FEATURE, FeatureMap
from ctrlr.data.sampling import SampledSource
from ctrlr.data.spool import Spool
from ctrlr.data.windows import Rows, windows
from ctrlr.distributed.shards import FilePart, Shard
from ctrlr.errors import DataError, NoRowsError
from ctrlr.features.dataset import open_part
from ctrlr.features.encoder import Encoder
from ctrlr.optim.objective import SpooledObjective
from ctrlr.runtime.arrays import Array
from ctrlr.training.monitor import LabelStats
from ctrlr.training.record import RunRecord

Note = tuple[int, str]  # a log message and its level


@dataclass(frozen=True)
class ShardSpec:
    """All that decides which rows a shard has."""

    shard: Shard
    options: DataOptions
    needs: Needs
    encoder: Encoder | None
    keep_negatives: float = 1.0
    seed: int = 0
    solving: TrainOptions | None = None  # if the rows are for a solver
    recording: TrainOptions | None = None  # if they are for training
    digest: int | None = None  # of the rows, once they have been read


@dataclass
class Findings:
    """What the client needs to know of a shard."""

    seen: LabelStats = field(default_factory=LabelStats)
    record: RunRecord = field(default_factory=RunRecord)
    digest: int = 0
    classes: Array = field(default_factory=lambda: np.empty(0))
    bad_rows: list[DataError] = field(default_factory=list)  # a sample of them
    bad_row_count: int = 0
    failure: DataError | None = None  # what ended the reading
    why_empty: str = ""
    notes: list[Note] = field(default_factory=list)


class Touched(NamedTuple):
    """The features in some rows of a shard."""

    ids: Array  # ascending
    slots: Array


class HeldShard:
    """A shard's rows, by slots of its own. If Dask moves or spills it, only the spec goes."""

    def __init__(self, spec: ShardSpec) -> None:
        self._spec = spec
        self._lock = threading.RLock()
        self._touched: dict[range, Touched] = {}
        self._content: _Content | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldShard, (self._spec,)

    @property
    def content(self) -> "_Content":
        with self._lock:
            if self._content is None:
                content = _Content(self._spec)
                found, expected = content.findings, self._spec.digest
                if expected is not None and (found.failure or found.digest != expected):
                    name = self._spec.shard[0].name
                    raise found.failure or DataError("it changed during training.", name)
                self._spec = dataclasses.replace(self._spec, digest=found.digest)
                self._content = content
            return self._content

    def touched(self, span: range) -> Touched:
        with self._lock:
            if span not in self._touched:
                ids = self.content.ids
                seen = np.zeros(len(ids), bool)
                for rows in self._rows(span):
                    seen[rows.slots] = True
                slots = np.flatnonzero(seen)
                slots = slots[np.argsort(ids[slots])]
                # The next round's are asked for while this round's are in use.
                latest = list(self._touched.items())[-1:]
                self._touched = dict([*latest, (span, Touched(ids[slots], slots))])
            return self._touched[span]

    def rows(self, span: range) -> Iterator[Rows]:
        """With the slots of a table that has just the features which they touch."""
        slots = self.touched(span).slots
        places = np.zeros(len(self.content.ids), np.uint32)
        places[slots] = np.arange(FIRST_FEATURE, FIRST_FEATURE + len(slots))
        for rows in self._rows(span):
            yield rows._replace(slots=places.take(rows.slots))

    def _rows(self, span: range) -> Iterator[Rows]:
        """The rows with those numbers, in runs of at most a window."""
        content = self.content
        for place, (start, end) in enumerate(itertools.pairwise(content.starts)):
            if max(start, span.start) < min(end, span.stop):
                first, last = max(start, span.start) - start, min(end, span.stop) - start
                yield _slice(content.spool[place].rows, first, last)


def findings_of(held: HeldShard) -> Findings:
    return held.content.findings


def _slice(rows: Rows, first: int, last: int) -> Rows:
    offsets, value_offsets = rows.offsets[first : last + 1], rows.value_offsets[first : last + 1]
    return Rows(
        offsets - offsets[0],
        rows.slots[offsets[0] : offsets[-1]],
        value_offsets - value_offsets[0],
        rows.values[value_offsets[0] : value_offsets[-1]],
        rows.fields[offsets[0] : offsets[-1]],
        rows.labels[first:last],
        rows.weights[first:last],
    )


class _Content:
    def __init__(self, spec: ShardSpec) -> None:
        self.findings = found = Findings()
        self.starts = [0]  # each window's first row, and then the number of rows
        spec = dataclasses.replace(spec, options=with_own_threads(spec.options))
        resources = spec.options.resources
        self.spool = Spool(resources)
        weakref.finalize(self, self.spool.__exit__)
        features = FeatureMap()
        keep = self.spool.append
        if spec.solving is not None:
            self.objective = SpooledObjective(spec.solving, self.spool, resources.thread_count)
            keep = self.objective.append
        if spec.recording is not None:
            spec = dataclasses.replace(spec, needs=found.record.needs(spec.needs, spec.recording))
        source: Source = _ShardSource(spec, found)
        if spec.keep_negatives < 1:
            source = SampledSource(source, spec.keep_negatives, spec.seed)
        stream = windows(source.blocks(), features, digests=True)
        if spec.recording is not None:
            stream = found.record.watching(stream, features, spec.recording)
        try:
            with collected_notes(spec.shard) as found.notes:
                for window in stream:
                    keep(window)
                    self.starts.append(self.spool.row_count)
                    found.seen.add(LabelStats.of(window))
                    found.digest = window.digest
                    if spec.needs.labels is Labels.CLASS:
                        found.classes = np.union1d(found.classes, window.rows.labels)
        except NoRowsError as error:
            found.why_empty = found.why_empty or error.cause
        except DataError as error:
            # Not raised: the client reports the first fault in the data, not the first to arrive.
            found.failure = error
        self.ids: Array = features.ids.copy()


class _ShardSource:
    def __init__(self, spec: ShardSpec, findings: Findings) -> None:
        self.name = spec.shard[0].name
        self._spec, self._findings = spec, findings

    def fraction_read(self) -> float | None:
        return None

    def blocks(self) -> Iterator[Block]:
        spec, found = self._spec, self._findings
        for part in spec.shard:
            source = open_part(part.open(), spec.options, spec.needs, spec.encoder)
            source.bad_rows = _NotedBadRows(source.bad_rows.allowed, part, found)
            try:
                yield from source.blocks()
            except NoRowsError as error:
                found.why_empty = error.cause
            except DataError as error:
                raise part.located(error) from None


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
    collector.addFilter(lambda record: record.name not in _NOT_FOR_THE_CLIENT)
    logger.setLevel(logging.INFO)
    logger.addHandler(collector)
    try:
        yield notes
    finally:
        logger.removeHandler(collector)


# Bad rows are counted apart, and compiling is the worker's own affair.
_NOT_FOR_THE_CLIENT = ("ctrlr.data.block", "ctrlr.runtime.cache")
