import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import stats
from sklearn.metrics import ndcg_score, roc_auc_score

from ctrlr.data.block import Targets
from ctrlr.metrics.groups import group_metrics
from ctrlr.metrics.ranking import auc_difference, weighted_mean
from ctrlr.metrics.results import Scale, Undefined
from tests.scored import click_rows, simulated


@given(click_rows(), st.integers(0, 99))
def test_gauc_is_the_weighted_mean_of_each_groups_auc(rows, seed):
    labels, scores, weights = rows
    weights = np.ones(len(labels)) if weights is None else weights
    groups = np.random.default_rng(seed).integers(0, 4, len(labels))
    groups[:2] = 1
    members = [(groups == group) & (weights > 0) for group in range(4)]
    mixed = [own for own in members if len(set(labels[own])) == 2]
    aucs = [roc_auc_score(labels[own], scores[own], sample_weight=weights[own]) for own in mixed]
    expected = np.average(aucs, weights=[weights[own].sum() for own in mixed])
    found = group_metrics(Targets(labels, weights, groups), scores)
    assert (found["gauc"], found["gauc_groups"]) == (approx(expected, abs=1e-9), len(mixed))


def test_ndcg_and_mrr_are_the_means_over_all_orders_of_ties():
    labels, scores = np.array([0, 1, 0, 1, 0, 0, 1]), np.array([3.0, 2, 2, 2, 1, 5, 5])
    groups = np.array([0, 0, 0, 0, 0, 1, 1])
    found = group_metrics(Targets(labels, groups=groups), scores)
    each = [ndcg_score([labels[groups == n]], [scores[groups == n]]) for n in range(2)]
    assert found["ndcg"] == approx(np.mean(each))
    assert found["mrr"] == approx(np.mean([2 / 3 / 2 + 1 / 3 / 3, 1 / 2 + 1 / 4]))


def test_gauc_needs_a_group_with_both_classes():
    found = group_metrics(Targets(np.array([1, 0]), groups=np.arange(2)), np.zeros(2))
    assert isinstance(found["gauc"], Undefined)


def test_the_auc_difference_is_paired_delong():
    random = np.random.default_rng(0)
    labels, margins = simulated(random, 200)
    clicked, first, second = (
        labels > 0,
        margins.round(1),
        (margins + random.normal(size=200)).round(),
    )

    def wins(scores):
        return (np.sign(scores[clicked, None] - scores[~clicked]) + 1) / 2

    gains = wins(second) - wins(first)
    variance = sum(stats.sem(gains.mean(axis=axis)) ** 2 for axis in (0, 1))
    found = auc_difference(clicked, first, second, np.ones(200), counts=False)
    assert (found.value, found.variance) == approx((gains.mean(), variance))


def test_the_interval_of_a_mean_is_students_and_counts_equal_repeats():
    values, counts = np.array([0.3, -1, 2, 0.5]), np.array([1, 4, 2, 3])
    expected = stats.ttest_1samp(values.repeat(counts), 0).confidence_interval()
    assert weighted_mean(values, counts * 1.0, counts=True).interval() == approx(expected)
    assert weighted_mean(values.repeat(counts), np.full(10, 7.0), False).interval() == approx(
        expected
    )


@pytest.mark.parametrize("sampled", [False, True])
def test_paired_intervals_cover_the_truth_95_times_in_100(sampled):
    random = np.random.default_rng(1)

    def differences(rows):
        labels, margins = simulated(random, rows)
        # Non-clicks kept at a third and weighted by 3, as a down-sampled log has them.
        kept = (labels > 0) | (random.random(rows) < (1 / 3 if sampled else 1))
        clicked, margins = labels[kept] > 0, margins[kept]
        weights = np.where(clicked | (not sampled), 1.0, 3.0)
        models = [margins + random.normal(0, noise, len(margins)) for noise in (0.8, 0.4)]
        before, after = (np.where(clicked, *Scale.LOGIT.log_losses(each)) for each in models)
        return (
            auc_difference(clicked, *models, weights, False),
            weighted_mean(after - before, weights, False),
        )

    truths = [each.value for each in differences(1_000_000)]
    bounds = np.array([[each.interval() for each in differences(800)] for _ in range(1000)])
    covered = ((bounds[..., 0] <= truths) & (truths <= bounds[..., 1])).mean(axis=0)
    assert covered == approx([0.95, 0.95], abs=0.02)
