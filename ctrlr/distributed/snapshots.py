"""The client's copy of a model that the workers are learning. A large one lies in a file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ctrlr.distributed.slices import ParameterSlice, fields_with, with_bias
from ctrlr.models.parameters import Parameters
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime import memory
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.files import temporary_file, writing_temporary

_COPIES = 4  # at most: the last snapshot, the next, the best epoch's, and a range on its way
_ZEROS = bytes(1 << 20)


@dataclass
class _Snapshot(Parameters):
    temp_dir: str | None = None

    def copy(self) -> Parameters:
        copy = _blank(self, self.slot_count, self.temp_dir)
        copy.table[:] = self.table
        return copy


def _blank(settings: Parameters, slot_count: int, temp_dir: str | None) -> Parameters:
    count = slot_count * settings.layout.width
    if _COPIES * 4 * count <= memory.memory_limit():
        storage = memory.zeros(count, np.float32)
    else:
        with temporary_file(temp_dir) as file, writing_temporary(temp_dir):
            for _ in range(0, 4 * count, len(_ZEROS)):  # a full disk is then an error, not a crash
                file.write(_ZEROS)
            file.flush()
            storage = np.asarray(np.memmap(file, np.float32, "r+", shape=count))
    return _Snapshot(**fields_with(settings, slot_count, storage), temp_dir=temp_dir)


def add_features(model: TrainedModel, ids: Sequence[Array], temp_dir: str | None) -> list[Array]:
    """Give the model the features of these ranges, and return each range's slots."""
    ascending = np.sort(np.concatenate(ids))  # so that no slot depends on the number of ranges
    model.features.add(ascending, np.empty(len(ascending), np.uint32))
    del ascending

    def grown(old: Parameters) -> Parameters:
        new = _blank(old, model.features.count, temp_dir)
        new.table[: old.slot_count], new.slot_count = old.table, old.slot_count
        new.add_features(model.features.ids)
        return new

    model.parameters = grown(model.parameters)
    if model.checkpoint is not None and model.checkpoint.best is not None:
        model.checkpoint.best = grown(model.checkpoint.best)
    return [model.features.find(each) for each in ids]


def gathered(
    old: Parameters,
    slots: Sequence[Array],
    fetch: Callable[[int], ParameterSlice],
    temp_dir: str | None,
) -> Parameters:
    """The ranges, a range at a time. Until all have come, `old` must stay as it is."""
    new = None
    for place, own in enumerate(slots):
        part = fetch(place)
        new = new or _blank(part.settings, old.slot_count, temp_dir)
        new.table[with_bias(own)] = part.table
    assert new is not None
    return new
