"""`check` on a cluster: each shard is summed and sampled where it is read."""

from collections.abc import Sequence

from ctrlr.config.cluster import ClusterOptions
from ctrlr.data.row_sample import RowSample
from ctrlr.distributed.connection import connect
from ctrlr.distributed.data import Faults, Notes, cut
from ctrlr.distributed.reading import Findings, ShardSource
from ctrlr.distributed.shards import Reading, Shard
from ctrlr.io.inputs import Input, name_of
from ctrlr.training.record import RunRecord


def record_shard(shard: Shard, reading: Reading) -> Findings:
    source = ShardSource(shard, reading.sampled_into(sample := RowSample()))
    found = source.findings
    found.record.sample = sample
    with source.noting():
        for block in source.blocks():
            found.record.totals.add(block.labels, block.weights)
            found.rows += block.rows
    return found


def record_on_cluster(
    inputs: Sequence[Input], reading: Reading, place: ClusterOptions
) -> RunRecord:
    record, faults = RunRecord(), Faults(reading, name_of(inputs), Notes())
    with connect(place, reading.options.resources) as cluster:
        shards = cut(cluster, inputs, place.shards or len(cluster.workers), reading)
        for found in cluster.run(lambda: cluster.spread(record_shard, shards, reading)):
            faults.add(found)
            record.merge(found.record)
    faults.finish()
    return record
