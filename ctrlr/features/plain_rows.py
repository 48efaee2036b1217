"""`index_rows` for the usual log, in which each field is one hashed token.

All rows are then equally long, so a sorting network orders many at once, in vector code.
"""

import numpy as np

from ctrlr.features.hashing import add_to_sketch, hashed_index
from ctrlr.features.indexing import Entries, Indexer
from ctrlr.features.sorting_network import TILE, sort_tile, sorting_network
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import inline, kernel, subroutine, u64

_FIELD_BITS = 8
MOST_FIELDS = 1 << _FIELD_BITS


def index_plain_rows(field_numbers: Array, rows: Array, indexer: Indexer, out: Entries) -> bool:
    """Returns whether any value is other than 1. If none is, the values are not written."""
    count, hashed = indexer.digests.shape
    if len(rows) != hashed or (np.diff(rows) != 1).any():
        indexer = indexer._replace(digests=indexer.digests.take(rows, axis=1))
    # Without the place of its field a key is half as long, and twice as many sort at once.
    tile = np.zeros(count * TILE, np.int64 if len(out.fields) else np.int32)
    return _index_tiles(field_numbers, indexer, sorting_network(count), tile, out)


@kernel
def _index_tiles(
    field_numbers: Array, indexer: Indexer, network: Array, tile: Array, out: Entries
) -> bool:
    (count, rows), with_fields = indexer.digests.shape, len(out.fields) > 0
    shift = _FIELD_BITS * (tile.itemsize > 4)
    entry, valued = 0, False
    out.offsets[0] = 0
    for first in range(0, rows, TILE):
        size = min(TILE, rows - first)
        _fill(tile, first, size, shift, indexer)
        sort_tile(tile, network)
        merging = not with_fields and _has_twins(tile)
        for each in range(len(out.values) if merging and not valued else 0):
            out.values[each] = 1.0
        for row in range(size):
            indices = out.indices[u64(entry) :]
            for place in range(count):
                indices[place] = tile[u64(place * TILE + row)] >> shift
            for place in range(count if with_fields else 0):
                field = tile[u64(place * TILE + row)] & (MOST_FIELDS - 1)
                out.fields[u64(entry + place)] = field_numbers[u64(field)]
            kept = _merge_twins(indices, out.values[u64(entry) :], count) if merging else count
            valued |= kept < count
            entry += kept
            out.offsets[u64(first + row + 1)] = entry
    return valued


@inline
def _fill(tile: Array, first: int, size: int, shift: int, indexer: Indexer) -> None:
    """Each key is an index and, in `shift` bits below it, the place of its field."""
    for place in range(len(indexer.digests)):
        digests, keys = indexer.digests[place, first:], tile[place * TILE :]
        for row in range(size):
            keys[row] = hashed_index(digests[row], indexer.hash_slots) << shift | place * (
                shift > 0
            )
        for row in range(size if len(indexer.sketch) else 0):
            add_to_sketch(indexer.sketch, u64(digests[row]))


@inline
def _has_twins(tile: Array) -> bool:
    found = False
    for key in range(len(tile) - TILE):
        found |= tile[key] == tile[u64(key + TILE)]
    return found


@subroutine
def _merge_twins(indices: Array, values: Array, count: int) -> int:
    """Count equal neighbours as one entry. Returns how many entries remain."""
    last = 0
    for place in range(1, count):
        if indices[place] == indices[last]:
            values[last] += 1
        else:
            last += 1
            indices[last] = indices[place]
    return last + 1
