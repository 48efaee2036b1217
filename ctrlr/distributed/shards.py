"""Cutting the inputs into shards of about equal size, and a worker's reading of its shard."""

import contextlib
import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ctrlr.config.encode import DataOptions
from ctrlr.config.train import TrainOptions
from ctrlr.data.block import BadRows, Block, RowSpec
from ctrlr.distributed.cluster import Cluster, Note, with_own_threads
from ctrlr.errors import DataError, NoRowsError, UsageError
from ctrlr.features.dataset import open_format, open_part
from ctrlr.features.encoder import Encoder
from ctrlr.io.formats.base import Format
from ctrlr.io.inputs import Input, Part, Span, lines_before
from ctrlr.monitoring.statistics import StatsCollector
from ctrlr.runtime.stores import prefetch
from ctrlr.training.tidying import LogSurvey


@dataclass(frozen=True)
class FilePart:
    """An `Input` as a worker is told of it: a whole file or, given `span`, some of its rows."""

    name: str  # as the user gave it
    path: str  # absolute, since a worker has a working folder of its own
    size: int  # of the whole file
    partition: Mapping[str, str]
    partition_columns: Sequence[str]
    may_have_sidecar: bool
    span: Span | None = None

    @classmethod
    def of(cls, each: Input) -> "FilePart":
        if each.path is None or each.size is None or each.path.startswith(("/dev/fd", "/dev/std")):
            raise UsageError(f"{each.name}: workers cannot read a pipe. Save it where they can.")
        path = each.path if each.remote else os.path.abspath(each.path)
        told = each.partition, each.partition_columns, each.may_have_sidecar
        return cls(each.name, path, each.size, *told)

    def whole_file(self) -> Input:
        """As a worker sees it."""
        advice = f"Every worker must see the same file at {self.path}."
        try:
            each = Input(self.path, self.size)
        except DataError as error:
            raise DataError(f"a worker cannot read it: {error.cause} {advice}", self.name) from None
        if each.size != self.size:
            raise DataError(f"its size has changed, or differs on a worker. {advice}", self.name)
        each.name, each.may_have_sidecar = self.name, self.may_have_sidecar
        each.partition, each.partition_columns = dict(self.partition), self.partition_columns
        return each

    def located(self, error: DataError) -> DataError:
        """The error with its line counted from the start of the file, and not of the part."""
        if self.span is None or self.span.first_line or error.line is None:
            return error
        before = lines_before(self.whole_file(), self.span.start)
        return DataError(error.cause, error.file, error.line + before)


Shard = tuple[FilePart, ...]


def open_parts(parts: Sequence[FilePart]) -> list[Input]:
    files = [part.whole_file() for part in parts]
    prefetch([each.remote for each in files if each.remote])
    pairs = zip(files, parts, strict=True)
    return [each if part.span is None else Part(each, part.span) for each, part in pairs]


@dataclass(frozen=True)
class Reading:
    """How rows are made of bytes."""

    options: DataOptions
    needs: RowSpec
    encoder: Encoder | None

    def format_of(self, source: Input) -> Format:
        return open_format(source, self.options, self.needs, self.encoder)


def true_end(part: FilePart, reading: Reading) -> tuple[int, int]:
    """Where its last row ends if its first begins where it is said to, and its lines."""
    assert part.span is not None
    return reading.format_of(part.whole_file()).span_from(part.span.start, part.span.end)


# The `true_end` of each part. That reads the part, so it is work for the cluster.
Scan = Callable[[Sequence[FilePart]], Sequence[tuple[int, int]]]


def cut(cluster: Cluster, inputs: Sequence[Input], count: int, reading: Reading) -> list[Shard]:
    def scan(parts: Sequence[FilePart]) -> list[tuple[int, int]]:
        return cluster.run(lambda: cluster.spread(true_end, parts, reading))

    return plan_shards(inputs, count, reading, scan)


def plan_shards(inputs: Sequence[Input], count: int, reading: Reading, scan: Scan) -> list[Shard]:
    """At most `count` shards. One after another, they hold the inputs' rows in order."""
    files = [FilePart.of(each) for each in inputs]
    total = sum(file.size for file in files)
    placed: list[tuple[int, FilePart]] = []
    unsure: dict[range, int] = {}  # the places of a file's parts, and its first row's line
    before = 0
    for each, file in zip(inputs, files, strict=True):
        if not file.size:
            continue
        first, last = (byte * count // total for byte in (before, before + file.size - 1))
        near = [-(-shard * total // count) - before for shard in range(first + 1, last + 1)]
        form = reading.format_of(each) if near else None
        if form and (cuts := form.cuts_near([0, *near])) and cuts[0] < cuts[-1]:
            spans = [Span(*pair) for pair in itertools.pairwise([*cuts, file.size])]
            if form.span_lines:
                places = range(len(placed), len(placed) + len(spans))
                unsure[places] = lines_before(each, cuts[0]) + 1
            placed += [(first + n, replace(file, span=span)) for n, span in enumerate(spans)]
        else:
            placed.append(((before + file.size // 2) * count // total, file))
        before += file.size
    parts = _mended([part for _, part in placed], unsure, scan)
    shards: list[list[FilePart]] = [[] for _ in range(count)]
    for (shard, _), part in zip(placed, parts, strict=True):
        if part.span is None or part.span.start < part.span.end:
            shards[shard].append(part)
    return [tuple(parts) for parts in shards if parts] or [tuple(files)]


def _mended(parts: list[FilePart], unsure: Mapping[range, int], scan: Scan) -> list[FilePart]:
    """Each part is to begin where the one before it truly ends. All are scanned at once, as if
    they did; those that did not are scanned again. Nearly always, twice is enough."""
    found: dict[tuple[int, int], tuple[int, int]] = {}  # by the place and the start that was tried
    while True:
        mended, asked = list(parts), {}
        for places, line in unsure.items():
            start = None
            for place in places:
                guess = parts[place].span
                assert guess is not None
                start = guess.start if start is None else start
                if place == places[-1] or start >= guess.end:
                    end, lines = max(start, guess.end), 0
                elif (place, start) in found:
                    end, lines = found[place, start]
                else:
                    asked[place, start] = replace(parts[place], span=Span(start, guess.end))
                    end, lines = guess.end, 0
                mended[place] = replace(parts[place], span=Span(start, end, line))
                start, line = end, line + lines
        if not asked:
            return mended
        found.update(zip(asked, scan(list(asked.values())), strict=True))


@dataclass(frozen=True)
class ShardSpec:
    """All that decides which rows a shard holds."""

    reading: Reading
    training: TrainOptions | None = None  # unless the rows are held out
    caps: Mapping[int, float] = field(default_factory=dict)  # for held-out rows
    shard: Shard = ()
    number: int = 0
    digest: int | None = None  # of the rows, once they have been read


@dataclass
class ShardReport:
    """What the client needs to know of a shard."""

    stats: StatsCollector
    rows: int = 0
    bad_rows: list[DataError] = field(default_factory=list)  # a sample of them
    bad_row_count: int = 0
    failure: DataError | None = None  # what ended the reading
    why_empty: str = ""
    notes: list[Note] = field(default_factory=list)
    # The rest is for training.
    digest: int = 0
    caps: Mapping[int, float] = field(default_factory=dict)
    survey: LogSurvey = field(default_factory=LogSurvey)


def check_reports(
    cluster: Cluster, reports: Iterable[ShardReport], reading: Reading, name: str
) -> None:
    """It takes them in order, and so shows and raises what one machine would."""
    bad_rows, rows, why_empty = BadRows(reading.options.read.skip_bad_rows), 0, ""
    for found in reports:
        cluster.show(found.notes)
        for error in found.bad_rows:
            bad_rows.add(error)
        if found.failure is not None:
            raise found.failure
        bad_rows.count += found.bad_row_count - len(found.bad_rows)
        if bad_rows.count > bad_rows.allowed:
            raise bad_rows.too_many(DataError(f"{bad_rows.count:,} rows are bad.", name))
        rows, why_empty = rows + found.rows, why_empty or found.why_empty
    bad_rows.report()
    if not rows:
        raise NoRowsError(why_empty, name)


class ShardSource:
    def __init__(self, shard: Shard, reading: Reading, stats: StatsCollector) -> None:
        self.name, self.report, self._shard = shard[0].name, ShardReport(stats), shard
        options, needs = with_own_threads(reading.options), replace(reading.needs, observer=stats)
        self.reading = replace(reading, options=options, needs=needs)

    def fraction_read(self) -> float | None:
        return None

    def blocks(self) -> Iterator[Block]:
        reading, found = self.reading, self.report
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
        """What is logged or goes wrong meanwhile goes into the report. A fault is not raised, since
        the client reports the first one in the data, and not the first to arrive."""
        found = self.report
        try:
            with collected_notes(self._shard) as found.notes:
                yield
        except NoRowsError as error:
            found.why_empty = found.why_empty or error.cause
        except DataError as error:
            found.failure = error


class _NotedBadRows(BadRows):
    """Only the client can count the bad rows of all shards, and so it reports them."""

    def __init__(self, allowed: int, part: FilePart, report: ShardReport) -> None:
        super().__init__(allowed)
        self._part, self._found = part, report

    def add(self, error: DataError) -> None:
        found = self._found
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
            # Bad rows are counted apart, and compiling is the worker's own affair.
            if record.name == "ctrlr.runtime.cache" or str(record.msg).startswith("skipped "):
                return
            message = record.getMessage()
            if record.thread == thread or any(part.name in message for part in parts):
                notes.append((record.levelno, message))

    logger, collector = logging.getLogger("ctrlr"), Collector()
    logger.setLevel(logging.INFO)
    logger.addHandler(collector)
    try:
        yield notes
    finally:
        logger.removeHandler(collector)
