"""Learned features for a request. They need whole rows, so its context joins each candidate."""

from collections.abc import Callable

from ctrlr.features.indexing import Entries
from ctrlr.features.learned.kernels import EncodedEntries, RowSpace, TransformPlan, put_rows
from ctrlr.features.learned.transform import Transform
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.binding import Bound, bind, bound_arguments
from ctrlr.runtime.jit import i64, inline, kernel, u64


def bound_transform(
    transform: Transform, found: Entries, with_fields: bool
) -> tuple[Entries, Callable[[int], bool]]:
    """Entries with an empty context, and a function that fills them from that many candidates.

    It returns False if `found` needs to be larger.
    """
    candidates = len(found.offsets) - 2
    whole = EncodedEntries(*(array.copy() for array in found))
    out = transform.new_entries(candidates + 1, len(found.indices))
    space, statistics = transform.new_space(), transform.new_statistics(1)
    rows = out._replace(offsets=out.offsets[1:])
    fixed = transform.plan(), found, whole, space, statistics, rows, not with_fields
    return Entries(*out), bind(_transform, fixed, 0)


_Fixed = tuple[TransformPlan, Entries, EncodedEntries, RowSpace, Array, EncodedEntries, bool]


@kernel
def _transform(fixed: Bound[_Fixed], count: int) -> bool:
    plan, found, whole, space, statistics, out, merging = bound_arguments(fixed)
    if not _join_context(found, whole, count):
        return False
    put_rows(plan, whole, space, statistics, out, False, merging, count)
    return True


@inline
def _join_context(found: Entries, whole: EncodedEntries, count: int) -> bool:
    """Indices still ascend."""
    shared, place = found.offsets[1], i64(0)
    if found.offsets[count + 1] + (count - 1) * shared > len(whole.indices):
        return False
    whole.offsets[0] = 0
    for row in range(count):
        left, right, end = 0, found.offsets[row + 1], found.offsets[row + 2]
        while left < shared or right < end:
            from_left = right == end or (
                left < shared and found.indices[left] <= found.indices[right]
            )
            entry = u64(left if from_left else right)
            left, right = left + from_left, right + (not from_left)
            whole.indices[place], whole.values[place] = found.indices[entry], found.values[entry]
            whole.fields[place] = found.fields[entry]
            place += 1
        whole.offsets[row + 1] = place
    return True
