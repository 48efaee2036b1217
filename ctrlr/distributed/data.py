"""The client's handle on rows that the workers hold."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ctrlr.data.block import BadRows
from ctrlr.distributed.cluster import Cluster, Task
from ctrlr.distributed.reading import Findings, HeldShard, Note, ShardSpec, findings_of
from ctrlr.errors import DataError, NoRowsError
from ctrlr.runtime.checksum import crc32
from ctrlr.training.monitor import LabelStats

log = logging.getLogger(__name__)


class Notes:
    """Shows what workers have logged. Many of them say the same, and that is shown once."""

    def __init__(self) -> None:
        self._shown: set[Note] = set()

    def show(self, notes: Iterable[Note]) -> None:
        for note in notes:
            if note not in self._shown:
                self._shown.add(note)
                log.log(note[0], "%s", note[1])


class ShardedData:
    """Making one has the workers read the shards, and raises the first fault in them."""

    def __init__(self, cluster: Cluster, specs: Sequence[ShardSpec], name: str, notes: Notes):
        self.cluster, self.name = cluster, name
        self._specs = list(specs)
        self._first = cluster.new_shards(len(specs))
        self._kept: dict[tuple[int, Callable[..., Any]], Task] = {}
        found: list[Findings] = cluster.run(
            lambda: [self.submit(shard, findings_of) for shard in range(len(specs))]
        )
        notes.show(note for each in found for note in each.notes)
        self._raise_faults(found)
        self._specs = [
            dataclasses.replace(spec, digest=each.digest)
            for spec, each in zip(specs, found, strict=True)
        ]
        # A shard without rows takes no further part.
        self.row_counts = {
            shard: each.seen.rows for shard, each in enumerate(found) if each.seen.rows
        }
        self.digest = crc32(np.array([each.digest for each in found], "<u4"))
        self.classes = np.concatenate([each.classes for each in found])
        self.seen, self.records = LabelStats(), [each.record for each in found]
        for each in found:
            self.seen.add(each.seen)

    def submit(self, shard: int, function: Callable[..., Any], *arguments: Any) -> Task:
        """A task whose function gets the HeldShard, and then the arguments."""
        held = self._kept_task(shard, HeldShard, self._specs[shard])
        return self.cluster.submit(self._first + shard, function, held, *arguments)

    def keep(self, shard: int, function: Callable[..., Any], *arguments: Any) -> Task:
        """The same, but it is run only once for each shard, and its result stays on the worker."""
        held = self._kept_task(shard, HeldShard, self._specs[shard])
        return self._kept_task(shard, function, held, *arguments)

    def _kept_task(self, shard: int, function: Callable[..., Any], *arguments: Any) -> Task:
        task = self._kept.get((shard, function))
        if task is None or not self.cluster.is_at_home(task):
            task = self.cluster.submit(self._first + shard, function, *arguments)
            self._kept[shard, function] = task
        return task

    def _raise_faults(self, found: Sequence[Findings]) -> None:
        bad_rows = BadRows(self._specs[0].options.read.skip_bad_rows)
        for each in found:
            for error in each.bad_rows:
                bad_rows.add(error)
            if each.failure is not None:
                raise each.failure
            bad_rows.count += each.bad_row_count - len(each.bad_rows)
            if bad_rows.count > bad_rows.allowed:
                raise bad_rows.too_many(DataError(f"{bad_rows.count:,} rows are bad.", self.name))
        bad_rows.report()
        if not any(each.seen.rows for each in found):
            raise NoRowsError(found[0].why_empty, self.name)
