import numpy as np
import pytest

from ctrlr.runtime.jit import kernel
from ctrlr.runtime.lanes import LANES, decay, gather, load, scatter, store


@kernel
def decayed(amounts):
    for first in range(0, len(amounts), LANES):
        store(amounts, first, decay(load(amounts, first)))


@kernel
def reversed_cells(table, slots):
    a, b, c, d = gather(table, 12, 4, slots, 0)
    scatter(table, 12, 4, slots, 0, (d, c, b, a))


def test_decay_is_the_exponential():
    amounts = np.concatenate([np.zeros(8), np.geomspace(1e-9, 60, 4000), np.full(8, np.inf)])
    found = amounts.astype(np.float32)
    decayed(found)
    assert found == pytest.approx(np.exp(-np.minimum(amounts, 60)), rel=1e-5, abs=0)
    assert found[amounts < 1] == pytest.approx(np.exp(-amounts[amounts < 1]), rel=2e-7)
    assert found[0] == 1


def test_gather_and_scatter_reach_just_their_states():
    table = np.arange(240, dtype=np.float32).reshape(20, 12)
    slots = np.array([7, 0, 19, 3, 11, 2, 5, 8], np.uint32)
    expected = table.copy()
    expected[slots, 4:8] = expected[slots, 7:3:-1]
    reversed_cells(table, slots)
    assert np.array_equal(table, expected)
