"""A log's rows without their copies, and in the order of their times or else shuffled.

Both take an external sort, so memory holds a part of the rows, and one bit of each is mapped.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ctrlr.config.common import Resources
from ctrlr.data.block import NO_GROUP, Block, Targets, record_numbers
from ctrlr.data.copies import Copies, keys_and_outcomes
from ctrlr.io.sorting import KeyedRows, Pile, Sorter
from ctrlr.io.tables.batch import int_array
from ctrlr.io.tables.times import MISSING
from ctrlr.runtime.arrays import Array, bits_at
from ctrlr.runtime.files import temporary_file
from ctrlr.runtime.randomness import draws

_SHUFFLING, _DEALING = int.from_bytes(b"order"), int.from_bytes(b"deal")


def marked_copies(blocks: Iterable[Block], copies: Copies, resources: Resources) -> Array:
    """A bit for each record of the log, which is set for a copy."""

    def find(pile: Pile) -> Array:
        keys, _, outcomes, numbers = pile.keys[np.lexsort(pile.keys.T[[3, 2, 0]])].T
        return np.asarray(numbers[copies.among(keys.view(np.uint64), outcomes)])

    with (
        contextlib.closing(Sorter(resources)) as sorter,
        temporary_file(resources.temp_dir) as file,
    ):
        records = 0
        for block in blocks:
            numbers, records = record_numbers(block.rows, block.skipped, records)
            keys, outcomes = (each.view(np.int64) for each in keys_and_outcomes(block))
            # With no second key, alike rows come in one pile.
            columns = np.column_stack([keys, 0 * keys, outcomes, numbers])
            sorter.add(KeyedRows(columns, pa.record_batch([pa.nulls(block.rows)], ["none"])))
        bits = np.memmap(file, np.uint8, "w+", shape=records // 8 + 1)
        for found in sorter.in_order(find):
            np.add.at(bits, found >> 3, (1 << (found & 7)).astype(np.uint8))
    return bits.view(np.ndarray)


@dataclasses.dataclass(frozen=True)
class Rearranger:
    resources: Resources
    seed: int
    copies: Array | None  # as `marked_copies` gives them
    sorts: bool = False
    by_time: bool = False  # and at random within one time
    share: tuple[int, int] = (0, 1)  # a shard's number, and how many are dealt the rows

    def __call__(self, blocks: Iterable[Block]) -> Iterator[Block]:
        kept = self._kept(blocks)
        if not self.sorts:
            yield from (block for block, _ in kept)
            return
        with contextlib.closing(Sorter(self.resources)) as sorter:
            for block, numbers in kept:
                keys = draws(self.seed, _SHUFFLING, numbers).view(np.int64), numbers
                if self.by_time and block.targets.times is not None:
                    keys = block.targets.times, keys[0]
                sorter.add(KeyedRows(np.column_stack(keys), _records_of(block)))
            yield from sorter.in_order(lambda pile: _block_of(pile.sorted().records))

    def _kept(self, blocks: Iterable[Block]) -> Iterator[tuple[Block, Array]]:
        (own, shards), records = self.share, 0
        for block in blocks:
            numbers, records = record_numbers(block.rows, block.skipped, records)
            kept = draws(self.seed, _DEALING, numbers) % shards == own
            if self.copies is not None:
                kept &= ~bits_at(self.copies, numbers)
            if kept.any():
                yield block if kept.all() else block.gather(kept), numbers[kept]


def _records_of(block: Block) -> Any:
    """What a block lacks is an empty list in each row."""

    def plain(array: Array) -> Any:
        if array.ndim > 1:
            return pa.FixedSizeListArray.from_arrays(plain(array.reshape(-1)), array[0].size)
        kind = pa.from_numpy_dtype(array.dtype)
        return pa.Array.from_buffers(kind, len(array), [None, pa.py_buffer(array)])

    def listed(entries: Array | None, kind: type) -> Any:
        offsets = int_array(block.offsets * (entries is not None))
        entries = np.empty(0, kind) if entries is None else entries
        return pa.LargeListArray.from_arrays(offsets, plain(entries))

    targets = block.targets._replace(
        weights=block.targets.dense_weights.astype(np.float32),
        groups=_or_else(block.targets.groups, np.uint64(NO_GROUP), block.rows),
        times=_or_else(block.targets.times, np.int64(MISSING), block.rows),
        ids=_or_else(block.targets.ids, np.uint64(0), block.rows),
    )
    return pa.record_batch(
        {
            "indices": listed(block.indices, np.uint64),
            "values": listed(block.values, np.float32),
            "fields": listed(block.fields, np.uint16),
            **{name: plain(x) for name, x in targets._asdict().items() if x is not None},
        }
    )


def _or_else(array: Array | None, filler: np.generic, rows: int) -> Array:
    """Records must have one layout, though files of several kinds may follow each other."""
    return np.full(rows, filler) if array is None else np.ascontiguousarray(array)


def _block_of(records: Any) -> Block:
    def plain(column: Any) -> Array:
        if pa.types.is_fixed_size_list(column.type):
            return plain(column.flatten()).reshape(len(column), -1, 3)
        return np.array(column.to_tensor()) if len(column) else np.empty(0)

    offsets, weights = plain(records["indices"].offsets), plain(records["weights"])
    indices, values, fields = (plain(records[x].values) for x in ("indices", "values", "fields"))
    if 0 < len(values) < len(indices):
        valued = np.diff(plain(records["values"].offsets)) > 0
        some, values = values, np.ones(len(indices), np.float32)
        values[valued.repeat(np.diff(offsets))] = some
    targets = Targets(
        **{x: plain(records[x]) for x in Targets._fields if x in records.schema.names}
    )
    targets = targets._replace(weights=None if (weights == 1).all() else weights)
    if np.all(targets.groups == NO_GROUP):
        targets = targets._replace(groups=None)
    return Block(
        offsets, indices, targets, values if len(values) else None, fields if len(fields) else None
    )
