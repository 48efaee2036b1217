"""The part of a model that some rows touch: the only part that travels."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from ctrlr.data.feature_map import BIAS
from ctrlr.distributed.reading import HeldShard
from ctrlr.models.parameters import Parameters
from ctrlr.runtime import memory
from ctrlr.runtime.arrays import Array


def touched_ids(held: HeldShard, span: range) -> Array:
    return held.touched(span).ids


@dataclass(frozen=True)
class ParameterSlice:
    settings: Parameters  # without a table
    table: Array  # the bias's row, then the features'

    @classmethod
    def of(cls, parameters: Parameters, slots: Array) -> "ParameterSlice":
        settings = dataclasses.replace(parameters, slot_count=0, storage=parameters.storage[:0])
        return cls(settings, parameters.table.take(with_bias(slots), axis=0))

    def parameters(self) -> Parameters:
        """A copy, so that a task which learns leaves its arguments as they were."""
        slot_count = BIAS + len(self.table)
        storage = memory.zeros(slot_count * self.settings.layout.width, np.float32)
        parameters = dataclasses.replace(self.settings, slot_count=slot_count, storage=storage)
        parameters.table[BIAS:] = self.table
        return parameters


def with_bias(slots: Array) -> Array:
    return np.concatenate((np.full(1, BIAS, np.uint32), slots))
