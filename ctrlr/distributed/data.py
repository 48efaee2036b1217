"""The client's handle on rows that the workers hold."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ctrlr.data.block import BadRows
from ctrlr.distributed.cluster import Cluster
from ctrlr.distributed.held import HeldShard, findings_of
from ctrlr.distributed.homes import Homes, Ref
from ctrlr.distributed.reading import Findings, Note, ShardSpec
from ctrlr.distributed.shards import FilePart, Reading, Shard, plan_shards, true_end
from ctrlr.errors import DataError, NoRowsError
from ctrlr.io.inputs import Input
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


class Faults:
    """Takes the shards' findings in order, and so reports what one machine would."""

    def __init__(self, reading: Reading, name: str, notes: Notes) -> None:
        self._bad_rows = BadRows(reading.options.read.skip_bad_rows)
        self._name, self._notes = name, notes
        self._rows, self._why_empty = 0, ""

    def add(self, found: Findings) -> None:
        bad_rows = self._bad_rows
        self._notes.show(found.notes)
        for error in found.bad_rows:
            bad_rows.add(error)
        if found.failure is not None:
            raise found.failure
        bad_rows.count += found.bad_row_count - len(found.bad_rows)
        if bad_rows.count > bad_rows.allowed:
            raise bad_rows.too_many(DataError(f"{bad_rows.count:,} rows are bad.", self._name))
        self._rows += found.rows
        self._why_empty = self._why_empty or found.why_empty

    def finish(self) -> None:
        self._bad_rows.report()
        if not self._rows:
            raise NoRowsError(self._why_empty, self._name)


def cut(cluster: Cluster, inputs: Sequence[Input], count: int, reading: Reading) -> list[Shard]:
    def scan(parts: Sequence[FilePart]) -> list[tuple[int, int]]:
        return cluster.run(lambda: cluster.spread(true_end, parts, reading))

    return plan_shards(inputs, count, reading, scan)


class ShardedData:
    """Making one has the workers read the shards, and raises the first fault in them."""

    def __init__(self, cluster: Cluster, specs: Sequence[ShardSpec], name: str, notes: Notes):
        self.cluster, self.name, self._specs = cluster, name, list(specs)
        self._key, self._first_roster = cluster.new_name(), len(cluster.rosters) - 1
        self._kept: dict[tuple[Callable[..., Any], int], Ref] = {}
        found: list[Findings] = cluster.run(
            lambda: [self.submit(shard, findings_of) for shard in range(len(specs))]
        )
        faults = Faults(specs[0].reading, name, notes)
        for each in found:
            faults.add(each)
        faults.finish()
        self._specs = [
            dataclasses.replace(spec, digest=each.digest)
            for spec, each in zip(specs, found, strict=True)
        ]
        self.row_counts = [each.rows for each in found]
        self.digest = crc32(np.array([each.digest for each in found], "<u4"))
        self.classes = np.concatenate([each.classes for each in found])
        self.seen, self.caps = LabelStats(), dict[int, float]()
        self.records = [each.record for each in found]
        for each in found:
            self.seen.add(each.seen)
            self.caps |= {x: max(cap, self.caps.get(x, 0)) for x, cap in each.caps.items()}

    @property
    def homes(self) -> Homes:
        return Homes(self._key, tuple(self.cluster.rosters[self._first_roster :]))

    def keep(self, shard: int, function: Callable[..., Any], *arguments: Any) -> Ref:
        """A call whose result stays at the shard's home. It is made again only at a new home."""
        homes = self.homes
        if self._kept.get((function, shard)) != (wanted := homes.kept(function, shard)):
            kept = self.cluster.submit(homes.worker(shard), function, *arguments, key=wanted.key)
            self._kept[function, shard] = kept
        return self._kept[function, shard]

    def held(self, shard: int) -> Ref:
        return self.keep(shard, HeldShard, self._specs[shard])

    def submit(self, shard: int, function: Callable[..., Any], *arguments: Any) -> Ref:
        """A task whose function gets the HeldShard, and then the arguments."""
        return self.cluster.submit(self.homes.worker(shard), function, self.held(shard), *arguments)
