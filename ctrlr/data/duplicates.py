"""Adding up the entries of a row that share an index."""

from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import leading_zeros
from ctrlr.runtime.jit import i64, subroutine, u64


def merge_scratch_size(entries: int) -> int:
    """The int32 scratch that `merge_duplicates` needs for a row of up to that many entries."""
    return 8 * entries + 8


@subroutine
def merge_duplicates(
    indices: Array, values: Array, fields: Array, start: int, end: int, scratch: Array
) -> int:
    """Merge entries start … end in place, drop those that come to 0, and return the new end.

    `fields` may be empty; if not, only entries of one field merge. Entries keep their order:
    a small hash table finds the twins in a tenth of the time that sorting a row takes.
    """
    shift = u64(leading_zeros(u64(4 * (end - start) + 1)))
    size = i64(1) << (64 - i64(shift))
    for place in range(size):
        scratch[u64(place)] = -1
    with_fields = len(fields) > 0
    kept = start
    merged = False
    for entry in range(start, end):
        index, value = indices[u64(entry)], values[u64(entry)]
        field = fields[u64(entry)] if with_fields else 0
        place = i64((index + (u64(field) << u64(40))) * u64(0x9E3779B97F4A7C15) >> shift)
        twin = scratch[u64(place)]
        while twin >= 0 and (indices[twin] != index or (with_fields and fields[twin] != field)):
            place = (place + 1) & (size - 1)
            twin = scratch[u64(place)]
        if twin >= 0:
            values[twin] += value
            merged = True
            continue
        scratch[u64(place)] = kept
        indices[u64(kept)], values[u64(kept)] = index, value
        if with_fields:
            fields[u64(kept)] = field
        kept += 1
    if not merged:
        return kept
    end, kept = kept, start
    for entry in range(start, end):
        if values[entry] != 0:
            indices[kept], values[kept] = indices[entry], values[entry]
            if with_fields:
                fields[kept] = fields[entry]
            kept += 1
    return kept
