"""A row's derived numbers: how it stands in its list, and its live features.

They come in the order of `plan_fields`. With lists: the length, each number of the row against the
others', the live features, and those against the others'.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from ctrlr.config.encode import EncodeOptions, column_key
from ctrlr.config.options import seconds_in
from ctrlr.features.fields import CATEGORY, DERIVED, Field, live_names
from ctrlr.features.learned.kernels import TREES
from ctrlr.features.learned.transform import category_fields
from ctrlr.features.live.counters import TAG_MASK, LivePlan, Snapshot, put_keys
from ctrlr.runtime.arrays import GOLDEN, Array, crc32
from ctrlr.runtime.jit import f64, i64, inline, kernel, u64
from ctrlr.runtime.randomness import scramble

DERIVED_INDEX = TREES - 1  # of each such entry, until the transform replaces it


@dataclasses.dataclass
class LiveHistory:
    """What a model has seen of the feed."""

    # After its training rows and then after any later held-out ones, which a resume may yet learn.
    snapshots: Sequence[Snapshot] = ()
    patience: float = math.inf
    has_twins: bool = False  # whether equal events are common, and so are no repeats


class Derivation(NamedTuple):
    live: LivePlan
    compared: Array  # the fields whose numbers are set against those of the list
    telling: Array  # the fields by which two events differ
    first_field: int  # of the derived ones
    first_live: int  # among the derived numbers; 0 without lists
    live_count: int  # but for those against the list

    @classmethod
    def of(
        cls, options: EncodeOptions, fields: Sequence[Field], patience: float = math.inf
    ) -> Self:
        own = [each for each in fields if each.parts[0].kind != DERIVED]
        places = {column_key(name): place for name, place in category_fields(own).items()}
        keys = [sorted(map(column_key, names)) for names in options.recent]
        counters = [([places[key] for key in each] + [-1, -1])[:3] for each in keys]
        # By name, so that another model that follows the same columns can go on from these counts.
        alike = column_key(options.label or ""), options.hash_bits
        tags = [crc32(repr((each, alike)).encode()) % TAG_MASK + 1 for each in keys]
        delay = round(seconds_in(options.live or "1s") * 1e6)
        live = LivePlan(_integers(counters).reshape(-1, 3), _integers(tags), delay, patience)
        numbers: dict[str, int] = {}
        for place, each in enumerate(own if options.lists else ()):
            if each.is_real:
                numbers.setdefault(each.parts[0].column, place)
        telling = [x for x in places.values() if own[x].parts[0].kind == CATEGORY]
        first_live, count = bool(options.lists) + len(numbers), len(live_names(options.recent))
        return cls(
            live, _integers([*numbers.values()]), _integers(telling), len(own), first_live, count
        )

    @property
    def live_width(self) -> int:
        """The numbers that need a feed. They come last."""
        return self.live_count * (2 if self.first_live else 1)

    @property
    def fields(self) -> range:
        return range(self.first_field, self.first_field + self.first_live + self.live_width)

    def keys_and_identities(self, field_keys: Array, others: Array) -> tuple[Array, Array]:
        """Each row's key for each counter, and the identity of its event. `field_keys` is
        [rows, fields], and `others` a hash of what else tells events apart."""
        keys = np.empty((len(field_keys), len(self.live.tags)), np.int64)
        identities = others * GOLDEN
        _put_all_keys(self, field_keys, keys, identities)
        return keys, identities.view(np.int64)


def _integers(numbers: Sequence[object]) -> Array:
    return np.array(numbers, np.int64)


@kernel
def _put_all_keys(how: Derivation, field_keys: Array, keys: Array, identities: Array) -> None:
    for row in range(len(keys)):
        put_keys(how.live, field_keys[row], keys[row])
        for field in how.telling:
            identities[row] += field_keys[row, field]
        identities[row] = scramble(identities[row]) | u64(2)


@inline
def put_standings(how: Derivation, lists: Array, sums: Array, numbers: Array) -> None:
    """`numbers` comes with the compared ones and the live features in their places. `lists` has
    each row's list, from 0 on, and `sums` is scratch space of [3, lists, numbers]."""
    first, count = how.first_live, how.live_count
    if not first:
        return
    for own in lists:
        for place in range(first + count):
            sums[0, own, place] = sums[1, own, place] = sums[2, own, place] = 0
    for row, own in enumerate(lists):
        numbers[row, 0] = 0
        for place in range(first + count):
            number = f64(numbers[row, place])
            if place < first:
                numbers[row, place] = math.copysign(math.log1p(abs(number)), number)
                number = f64(numbers[row, place])
            if not math.isnan(number):
                sums[0, own, place] += 1
                sums[1, own, place] += number
                sums[2, own, place] += number * number
    for row, own in enumerate(lists):
        numbers[row, 0] = 1.5 * math.log(sums[0, own, 0]) - 3
        for place in range(i64(1), first + count):
            mean = sums[1, own, place] / sums[0, own, place]
            if place >= first:
                numbers[row, place + count] = 1.5 * (numbers[row, place] - mean)
            else:
                variance = max(sums[2, own, place] / sums[0, own, place] - mean * mean, 0.0)
                numbers[row, place] = (numbers[row, place] - mean) / (math.sqrt(variance) + 1e-4)


stand_in_lists = kernel(put_standings)
