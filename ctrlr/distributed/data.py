"""Rows that the workers read once and hold for later tasks, and the client's handle on them."""

import itertools
import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ctrlr.config.train import TrainOptions
from ctrlr.data.outliers import within_caps
from ctrlr.data.sampling import SampledSource, StagedSource
from ctrlr.data.windows import Rows, Spool
from ctrlr.distributed.cluster import Cluster, Ref
from ctrlr.distributed.shards import ShardReport, ShardSource, ShardSpec, check_reports, cut
from ctrlr.errors import DataError
from ctrlr.features.dataset import Dataset
from ctrlr.io.inputs import Input, name_of
from ctrlr.monitoring.statistics import StatsCollector
from ctrlr.optim.base import optimizer_of
from ctrlr.optim.objective import SpooledObjective
from ctrlr.runtime.arrays import Array, crc32
from ctrlr.runtime.progress import Observers
from ctrlr.training.pipeline import assemble
from ctrlr.training.tidying import LogSurvey

log = logging.getLogger(__name__)


class ShardCache:
    """A shard's rows, by slots of its own. If Dask moves or spills it, only the spec goes."""

    def __init__(self, spec: ShardSpec) -> None:
        self._spec = spec
        self._lock = threading.Lock()
        self._content: _Content | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardCache, (self._spec,)

    @property
    def content(self) -> "_Content":
        with self._lock:
            if self._content is None:
                content = _Content(self._spec)
                found, expected = content.report, self._spec.digest
                if expected is not None and (found.failure or found.digest != expected):
                    name = self._spec.shard[0].name
                    raise found.failure or DataError("it changed during training.", name)
                self._spec = replace(self._spec, digest=found.digest)
                self._content = content
            return self._content

    def rows(self, span: range) -> Iterator[Rows]:
        """The rows with those numbers, in runs of at most a window."""
        content = self.content
        for place, (start, end) in enumerate(itertools.pairwise(content.starts)):
            first, last = max(start, span.start), min(end, span.stop)
            if first < last:
                yield content.spool[place].rows.gather(slice(first - start, last - start))


def report_of(held: ShardCache) -> ShardReport:
    return held.content.report


class _Content:
    def __init__(self, spec: ShardSpec) -> None:
        options = spec.training or TrainOptions(profile=False)
        shard = ShardSource(spec.shard, spec.reading, stats := StatsCollector(options))
        stats.copies = getattr(spec.reading.options.tidying, "copies", None)
        self.report, self.name = (found := shard.report), shard.name
        self.starts = [0]  # each window's first row, and then the number of rows
        resources = shard.reading.options.resources
        self.spool = Spool(resources)
        weakref.finalize(self, self.spool.__exit__)
        keep, source = self.spool.append, Dataset(shard)
        if spec.training:
            source = Dataset(
                StagedSource(shard, spec.reading.options.tidying or found.survey.watching)
            )
        if not optimizer_of(options).online:
            self.objective = SpooledObjective(options, self.spool, resources.thread_count)
            keep = self.objective.append
        if spec.training and (rate := spec.reading.options.sampling.keep_negatives) < 1:
            source = Dataset(SampledSource(source.source, rate, options.seed + spec.number))
        opened = assemble(source, None, options, resources, Observers([stats]), digests=True)
        with opened as data, shard.noting():
            for window in data.windows():
                keep(replace(window, rows=within_caps(window.rows, data.features, spec.caps)))
                self.starts.append(self.spool.row_count)
                found.digest = window.digest
        stats.thinned.parts.clear()
        if spec.number and spec.reading.options.tidying:  # the first shard read the same rows
            found.bad_rows, found.bad_row_count, stats.sample = [], 0, StatsCollector().sample
        found.rows, found.caps = stats.totals.rows, data.caps
        self.ids: Array = data.features.ids.copy()


class ShardedData:
    """Making one has the workers read `count` shards, and raises the first fault in them."""

    def __init__(self, cluster: Cluster, inputs: Sequence[Input], count: int, spec: ShardSpec):
        self.cluster, self.name = cluster, name_of(inputs)
        rearranger: Any = spec.reading.options.tidying
        # Rows that are rearranged may come from anywhere, so each shard reads all and keeps some.
        shards = cut(cluster, inputs, 1 if rearranger else count, spec.reading)
        shards *= count if rearranger else 1
        if spec.training and len(shards) < count and inputs[0].size:
            log.warning(
                f"{self.name} makes only {len(shards)} of {count} shards, as neither a compressed "
                "file nor a row group can be cut. Store it as more files of one size."
            )
        self._specs = [replace(spec, shard=shard, number=n) for n, shard in enumerate(shards)]
        for number, own in enumerate(self._specs) if rearranger else ():
            options = own.reading.options.replace(
                tidying=replace(rearranger, share=(number, count))
            )
            self._specs[number] = replace(own, reading=replace(own.reading, options=options))
        self._first_roster = len(cluster.rosters) - 1
        self._kept: dict[tuple[Callable[..., Any], int], Ref] = {}
        self.shards = range(len(shards))
        found: list[ShardReport] = cluster.run(
            lambda: [self.call(shard, report_of, self.held(shard)) for shard in self.shards]
        )
        check_reports(cluster, found, spec.reading, self.name)
        self._specs = [replace(self._specs[n], digest=found[n].digest) for n in self.shards]
        self.row_counts = [each.rows for each in found]
        self.rows = sum(self.row_counts)
        self.clicks = int(sum(each.stats.totals.sums[0, 1] for each in found))
        self.digest = crc32(np.array([each.digest for each in found], "<u4"))
        self.survey = LogSurvey()
        for each in found:
            self.survey.merge(each.survey)
        self.stats, self.caps = [each.stats for each in found], [each.caps for each in found]

    def home(self, place: int) -> str:
        """The worker of the shard or range of that number. It changes only when it is lost."""
        worker, turn = "", place
        for number, roster in enumerate(self.cluster.rosters[self._first_roster :]):
            if worker not in roster:
                worker = roster[(turn + number) % len(roster)]
                turn //= len(roster)
        return worker

    def call(self, place: int, function: Callable[..., Any], *given: Any) -> Ref:
        return self.cluster.call(self.home(place), function, *given)

    def keep(self, shard: int, function: Callable[..., Any], *given: Any) -> Ref:
        """A call whose result stays at the shard's home. It is made again only at a new home."""
        kept = self._kept.get((function, shard))
        if kept is None or kept.worker != self.home(shard):
            [self._kept[function, shard]] = self.cluster.send([self.call(shard, function, *given)])
        return self._kept[function, shard]

    def held(self, shard: int) -> Ref:
        return self.keep(shard, ShardCache, self._specs[shard])
