"""`index_rows` for the usual log, in which each field is one hashed token.

All rows are then equally long, so a sorting network orders many at once, in vector code.
"""

import numpy as np

from ctrlr.features.hashing import add_to_sketch, hashed_index
from ctrlr.features.indexing import Entries, Indexer
from ctrlr.features.sorting_network import TILE, sort_tile, sorting_network
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import inline, kernel, u64

MOST_FIELDS = 256


def index_plain_rows(field_numbers: Array, rows: Array, indexer: Indexer, out: Entries) -> bool:
    """Returns whether any value is other than 1. If none is, the values are not written."""
    count = len(field_numbers)
    tile = np.zeros(count * TILE, np.int64)
    return _index_tiles(field_numbers, rows, indexer, sorting_network(count), tile, out)


@kernel
def _index_tiles(
    field_numbers: Array, rows: Array, indexer: Indexer, network: Array, tile: Array, out: Entries
) -> bool:
    count, with_fields = len(field_numbers), len(out.fields) > 0
    entry, valued = 0, False
    out.offsets[0] = 0
    for first in range(0, len(rows), TILE):
        part = rows[first : first + TILE]
        _fill(tile, part, indexer)
        sort_tile(tile, network)
        for row in range(len(part)):
            previous = 0
            for place in range(count):
                key = tile[u64(place * TILE + row)]
                index = key >> 16
                if with_fields:
                    out.fields[u64(entry)] = field_numbers[u64(key & 0xFFFF)]
                elif index == previous:
                    for each in range(0 if valued else len(out.values)):  # mostly never needed
                        out.values[each] = 1.0
                    out.values[u64(entry - 1)] += 1
                    valued = True
                    continue
                out.indices[u64(entry)] = previous = index
                entry += 1
            out.offsets[u64(first + row + 1)] = entry
    return valued


@inline
def _fill(tile: Array, rows: Array, indexer: Indexer) -> None:
    """Each key is an index, and below it the place of its field."""
    for place in range(len(indexer.digests)):
        digests = indexer.digests[place]
        for row in range(len(rows)):
            index = hashed_index(digests[u64(rows[row])], indexer.hash_slots)
            tile[u64(place * TILE + row)] = index << 16 | place
        if len(indexer.sketch):
            for row in range(len(rows)):
                add_to_sketch(indexer.sketch, u64(digests[u64(rows[row])]))
