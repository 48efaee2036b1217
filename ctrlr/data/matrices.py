"""Rows as scipy's sparse matrices, for the methods that are linear algebra."""

from typing import Any

import numpy as np
import scipy.sparse

from ctrlr.data.windows import Rows
from ctrlr.runtime.arrays import Array


def values_of(rows: Rows) -> Array:
    """A float64 for every entry, the ones included."""
    values = np.ones(len(rows.slots))
    values[np.repeat(np.diff(rows.value_offsets) > 0, np.diff(rows.offsets))] = rows.values
    return values


def matrix_of(rows: Rows, slot_count: int) -> Any:
    """CSR, with a column for each slot."""
    parts = values_of(rows), rows.slots.astype(np.int32), rows.offsets.copy()
    return scipy.sparse.csr_array(parts, shape=(len(rows.labels), slot_count))
