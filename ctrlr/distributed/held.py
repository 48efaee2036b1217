"""A shard's rows on its worker: read once, and held for later tasks."""

import dataclasses
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from ctrlr.data.block import Labels, Source
from ctrlr.data.feature_map import FeatureMap
from ctrlr.data.outliers import capped
from ctrlr.data.sampling import SampledSource
from ctrlr.data.spool import Spool
from ctrlr.data.windows import Rows, Window, windows
from ctrlr.distributed.reading import Findings, ShardSource, ShardSpec
from ctrlr.errors import DataError
from ctrlr.optim.base import optimizer_of
from ctrlr.optim.objective import SpooledObjective
from ctrlr.runtime.arrays import Array
from ctrlr.training.capping import Capping
from ctrlr.training.monitor import LabelStats


class HeldShard:
    """A shard's rows, by slots of its own. If Dask moves or spills it, only the spec goes."""

    def __init__(self, spec: ShardSpec) -> None:
        self._spec = spec
        self._lock = threading.Lock()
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

    def rows(self, span: range) -> Iterator[Rows]:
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
        shard = ShardSource(spec.shard, spec.reading)
        self.findings = found = shard.findings
        self.name = shard.name
        if spec.training is not None:
            needs = found.record.needs(shard.reading.needs, spec.training)
            shard.reading = dataclasses.replace(shard.reading, needs=needs)
        self.starts = [0]  # each window's first row, and then the number of rows
        resources = shard.reading.options.resources
        self.spool = Spool(resources)
        weakref.finalize(self, self.spool.__exit__)
        features, keep = FeatureMap(), self.spool.append
        if spec.training is not None and not optimizer_of(spec.training).online:
            self.objective = SpooledObjective(spec.training, self.spool, resources.thread_count)
            keep = self.objective.append
        source: Source = shard
        if spec.keep_negatives < 1:
            source = SampledSource(source, spec.keep_negatives, spec.seed)
        stream = windows(source.blocks(), features, digests=True)
        if spec.training is None:
            capping, stream = None, _within(spec, stream, features)
        else:
            capping = Capping(spec.training, features, {})
            stream = found.record.watching(capping(stream), features, spec.training)
        with shard.noting():
            for window in stream:
                keep(window)
                self.starts.append(self.spool.row_count)
                found.seen.add(LabelStats.of(window))
                found.digest = window.digest
                if spec.reading.needs.labels is Labels.CLASS:
                    found.classes = np.union1d(found.classes, window.rows.labels)
            if capping:
                found.caps = capping.caps
                capping.warn(self.name, spec.reading.encoder)
        found.rows = found.seen.rows
        self.ids: Array = features.ids.copy()


def _within(spec: ShardSpec, stream: Iterator[Window], features: FeatureMap) -> Iterator[Window]:
    """Held-out rows, with the values that a model with those caps takes."""
    indices, limits = np.array(list(spec.caps), np.uint64), np.array(list(spec.caps.values()))
    for window in stream:
        rows = capped(window.rows, features.find(indices), limits) if spec.caps else window.rows
        yield dataclasses.replace(window, rows=rows)
