"""How well each group's rows are ranked: GAUC, NDCG and MRR. A tie counts as a random order."""

from typing import NamedTuple

import numpy as np

from ctrlr.data.block import Targets
from ctrlr.metrics.ranking import Estimate, run_starts, weighted_mean
from ctrlr.metrics.results import Metrics, Undefined, interval
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import kernel

NONE_MIXED = Undefined("no group has both a click and a non-click")
ONE_GROUP = Undefined("an interval needs two groups")


class ByGroup(NamedTuple):
    values: Array
    weights: Array  # 0 for a group that has no value

    def mean(self) -> Estimate | None:
        known = self.weights > 0
        return (
            weighted_mean(self.values[known], self.weights[known], False) if known.any() else None
        )


def by_group(targets: Targets, scores: Array) -> dict[str, ByGroup]:
    """In the order of the groups' numbers. A group's AUC weighs as much as its rows. NDCG and MRR
    go by places in the list, so rows and groups count alike, whatever their weights."""
    assert targets.groups is not None
    groups, order = np.unique(targets.groups, return_inverse=True)[1], np.argsort(scores)[::-1]
    # A stable sort by group, several times faster than numpy's own.
    order = order[np.sort(groups[order] * len(order) + np.arange(len(order))) % len(order)]
    new_group = run_starts(groups[order])
    ties = np.append(np.flatnonzero(new_group | run_starts(scores[order])), len(order))
    sums = np.zeros((np.count_nonzero(new_group), 6))
    _walk(ties, new_group, targets.clicked[order], targets.dense_weights[order], sums)
    clicks, others, won, gain, ideal, reciprocal = sums.T
    mixed, clicked = (clicks > 0) & (others > 0), (ideal > 0) * 1.0
    return {
        "gauc": ByGroup(won / np.where(mixed, clicks * others, 1), mixed * (clicks + others)),
        "ndcg": ByGroup(gain / np.maximum(ideal, 1), clicked),
        "mrr": ByGroup(reciprocal, clicked),
    }


@kernel
def _walk(ties: Array, new_group: Array, clicked: Array, weights: Array, sums: Array) -> None:
    """Down each group, one run of equal scores at a time."""
    group = above = found = 0
    for tie in range(len(ties) - 1):
        start, size = ties[tie], ties[tie + 1] - ties[tie]
        if tie and new_group[start]:
            group, above, found = group + 1, 0, 0
        own, hits, clicks, others = sums[group], 0, 0.0, 0.0
        for row in range(start, start + size):
            hits += clicked[row] and weights[row] > 0
            clicks += weights[row] * clicked[row]
            others += weights[row] * (not clicked[row])
        own[2] += others * (own[0] + clicks / 2)
        own[0], own[1] = own[0] + clicks, own[1] + others
        none_yet = 0.0 if found else 1.0
        for step in range(size if hits else 0):
            own[3] += hits / size / np.log2(above + step + 2)
            own[4] += (step < hits) / np.log2(found + step + 2)
            own[5] += none_yet * hits / (size - step) / (above + step + 1)
            none_yet *= max(1 - hits / (size - step), 0.0)
        above, found = above + size, found + hits


def group_metrics(targets: Targets, scores: Array) -> Metrics:
    found, metrics = by_group(targets, scores), Metrics()
    for name, each in found.items():
        mean = each.mean()
        metrics[name] = NONE_MIXED if mean is None else mean.value
        if mean is not None and mean.freedom > 0:
            metrics[f"{name}_interval"] = np.clip(interval(*mean[:2]), 0, 1).tolist()
        else:
            metrics[f"{name}_interval"] = NONE_MIXED if mean is None else ONE_GROUP
    return metrics | {"gauc_groups": int(np.count_nonzero(found["gauc"].weights))}
