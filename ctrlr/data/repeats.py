"""Rows with the same features as one, whose label is their click rate."""

import numpy as np

from ctrlr.data.windows import Rows
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import kernel, u64


def merge_repeated_rows(rows: Rows) -> Rows:
    """The first of them gets all their weight, and the others none.

    A row of an aggregated log arrives as two, its clicks and its non-clicks. Learned apart, each
    would pull the model far to its own side. Rows of weight 1 are light enough as they are.
    """
    if rows.weights.max(initial=0) <= 1:
        return rows
    digests = np.zeros(len(rows.labels), np.uint64)
    _digest_rows(rows, rows.values.view(np.uint32), digests)
    _, first, group = np.unique(digests, return_index=True, return_inverse=True)
    totals, clicks = (np.bincount(group, rows.weights * each) for each in (1.0, rows.labels))
    labels, weights = np.zeros_like(rows.labels), np.zeros_like(rows.weights)
    labels[first], weights[first] = clicks / np.where(totals > 0, totals, 1), totals
    return rows._replace(labels=labels, weights=weights)


@kernel
def _digest_rows(rows: Rows, bits: Array, digests: Array) -> None:
    for row in range(len(digests)):
        digest, shift = u64(0), rows.value_offsets[row] - rows.offsets[row]
        valued = rows.value_offsets[row + 1] > rows.value_offsets[row]
        for entry in range(rows.offsets[row], rows.offsets[row + 1]):
            value = u64(bits[u64(entry + shift)]) if valued else u64(0)
            word = (value << u64(32) | u64(rows.slots[u64(entry)])) * u64(0x9E3779B97F4A7C15)
            digest += (word ^ word >> u64(29)) * u64(0xBF58476D1CE4E5B9)
        digests[row] = digest
