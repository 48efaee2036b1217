"""Some rows of a model's table: what a worker owns, and what travels."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctrlr.data.feature_map import BIAS
from ctrlr.models.parameters import Parameters
from ctrlr.runtime import memory
from ctrlr.runtime.arrays import Array


@dataclass(frozen=True)
class ParameterSlice:
    settings: Parameters  # without a table
    table: Array  # the bias's row, then the features'

    @classmethod
    def of(cls, parameters: Parameters, slots: Array | None = None) -> "ParameterSlice":
        """With `slots` a copy, and otherwise a view of all rows."""
        settings = _rebuilt(parameters, 0, np.zeros(0, np.float32))
        table = parameters.table
        return cls(
            settings, table[BIAS:] if slots is None else table.take(with_bias(slots), axis=0)
        )

    @classmethod
    def joined(cls, slices: Sequence["ParameterSlice"]) -> "ParameterSlice":
        """Of one model, so all have the same bias."""
        tables = [slices[0].table, *(each.table[1:] for each in slices[1:])]
        return cls(slices[0].settings, np.concatenate(tables))

    def parameters(self) -> Parameters:
        """A copy, so that a task which learns leaves its arguments as they were."""
        slot_count = BIAS + len(self.table)
        storage = memory.zeros(slot_count * self.settings.layout.width, np.float32)
        parameters = _rebuilt(self.settings, slot_count, storage)
        parameters.table[BIAS:] = self.table
        return parameters

    def __sizeof__(self) -> int:
        """By which Dask knows what is worth spilling to disk."""
        return self.table.nbytes


def _rebuilt(settings: Parameters, slot_count: int, storage: Array) -> Parameters:
    return Parameters(**fields_with(settings, slot_count, storage))


def fields_with(settings: Parameters, slot_count: int, storage: Array) -> dict[str, Any]:
    """Those of parameters that have these settings, and another table."""
    values = {each.name: getattr(settings, each.name) for each in dataclasses.fields(Parameters)}
    own = {"slot_count": slot_count, "storage": storage, "evidence": settings.evidence.copy()}
    return values | own


def with_bias(slots: Array) -> Array:
    return np.concatenate((np.full(1, BIAS, np.uint32), slots))
