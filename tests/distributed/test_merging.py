import functools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrlr.config.train import TrainOptions
from ctrlr.distributed.gradient import ShardSums, add
from ctrlr.distributed.merging import ModelUpdate, absorb, merge
from ctrlr.models.layout import Layout
from ctrlr.models.parameters import Parameters
from ctrlr.optim.base import Rates

ID_SETS = st.lists(st.sets(st.sampled_from([0, 1, 2, 7, 2**40, 2**64 - 1])), min_size=2, max_size=5)


def update(ids, table, share=0.5):
    table = np.array(table, np.float32)
    shares, cells = np.full(len(table), share, np.float32), 1 if table.shape[1] == 4 else 2
    return ModelUpdate(np.array([0, *ids], np.uint64), table, shares, cells, 1.0, 2.0)


@given(ID_SETS, st.integers(0, 100))
def test_a_merge_is_the_mean_by_accumulated_gradient(id_sets, seed):
    random = np.random.default_rng(seed)
    updates = [update(sorted(ids), random.uniform(0.1, 3, (len(ids) + 1, 16))) for ids in id_sets]
    merged = functools.reduce(merge, updates)

    by_feature = {}
    for each in updates:
        for key, row in zip([-1, *each.ids[1:].tolist()], each.table, strict=True):
            by_feature.setdefault(key, []).append(row.astype(float))
    assert merged.ids[1:].tolist() == sorted(by_feature)[1:]
    assert (merged.loss, merged.weight) == (len(updates), 2 * len(updates))
    for place, key in enumerate(sorted(by_feature)):
        rows = np.array(by_feature[key])
        expected = []
        for weight, gained, mass, scale in (rows[:, :4].T, rows[:, 4:8].T):
            unit = (scale / scale.max()) ** 2
            mean = np.average(weight, weights=mass * unit)
            expected += [mean, gained @ unit, mass @ unit, scale.max()]
        expected += np.average(rows[:, 8:], axis=0, weights=mass * unit).tolist()
        assert merged.table[place] == pytest.approx(expected, rel=1e-5)
        assert merged.shares[place] == 0.5 * len(rows)


def test_decay_is_for_all_rows_of_a_round_whichever_shards_had_the_feature():
    options = TrainOptions(optimizer="sgd")
    parameters = Parameters(options, Layout(), rates=Rates(lr=0.1, l2=0.01))
    parameters.reserve(5)
    parameters.table[1:] = [1, 0, 0, 1]
    # Of four shards of 25 rows, all had feature 7, one had feature 8, and none had the third.
    learned = update([7, 8], [[1, 0, 1, 1]] * 3)
    learned.shares[:] = 1, 1, 0.25
    absorb(parameters, np.array([1, 2, 3], np.uint32), learned, 100, 4)
    unpaid = [0, 0, 75, 100]
    assert parameters.weights()[1:, 0] == pytest.approx([math.pow(0.999, n) for n in unpaid], 1e-5)


def test_sums_add_by_slot():
    left = ShardSums(np.array([1, 4], np.uint32), np.array([[1.0], [2.0]]), np.array([5.0]))
    right = ShardSums(
        np.array([1, 3, 9], np.uint32), np.array([[10.0], [20.0], [30.0]]), np.ones(1)
    )
    both = add(left, right)
    assert both.slots.tolist() == [1, 3, 4, 9]
    assert both.by_slot[:, 0].tolist() == [11, 20, 2, 30]
    assert both.others.tolist() == [6]
