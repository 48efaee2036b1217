"""Oblivious trees: each level of a tree asks all rows the same question.

Their inputs are the numbers of some fields, and then each counter's rows and click rate.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ctrlr.features.fields import Field
from ctrlr.features.learned.counts import CountPlan, Counts, find_cell, find_keys, rows_and_rate
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import inline, u64

DEPTH = 6


class Forest(NamedTuple):
    """Bit d of a row's leaf says whether its input `columns[tree, d]` is above the threshold."""

    columns: Array  # uint32 [trees, DEPTH]
    thresholds: Array  # float32 [trees, DEPTH]; a missing input is above none
    leaves: Array  # float32 [trees, 2^DEPTH]


def new_forest(trees: int = 0) -> Forest:
    return Forest(
        np.zeros((trees, DEPTH), np.uint32),
        np.zeros((trees, DEPTH), np.float32),
        np.zeros((trees, 1 << DEPTH), np.float32),
    )


class TreePlan(NamedTuple):
    number_fields: Array
    counts: CountPlan
    forest: Forest


@dataclass(frozen=True, eq=False)
class Trees:
    """Their counts are those of the rows that they were fitted to, and never change."""

    number_fields: list[int] = field(default_factory=list)
    counts: Counts = field(default_factory=Counts)
    forest: Forest = field(default_factory=new_forest)

    def __len__(self) -> int:
        return len(self.forest.leaves)

    @property
    def inputs(self) -> int:
        return len(self.number_fields) + 2 * len(self.counts.counters)

    def moved(self, old: Sequence[Field], new: Sequence[Field]) -> "Trees":
        """For an encoder that has the same fields in other places."""
        numbers = [new.index(old[place]) for place in self.number_fields]
        return Trees(numbers, self.counts.moved(old, new), self.forest)

    def plan(self) -> TreePlan:
        return TreePlan(np.array(self.number_fields, np.int64), self.counts.plan(), self.forest)


@inline
def tree_margin(plan: TreePlan, keys: Array, numbers: Array, found: Array, inputs: Array) -> float:
    """From each field's key and number. `found` and `inputs` are scratch space."""
    counts, forest, first = plan.counts, plan.forest, len(plan.number_fields)
    find_keys(counts, keys, found)
    for place in range(first):
        inputs[place] = numbers[plan.number_fields[place]]
    for counter in range(len(counts.counters)):
        rows, rate = rows_and_rate(counts, find_cell(counts.cells, found[counter]))
        inputs[first + 2 * counter], inputs[first + 2 * counter + 1] = rows, rate
    margin = 0.0
    for tree in range(len(forest.leaves)):
        leaf = u64(0)
        for level in range(DEPTH):
            above = inputs[forest.columns[tree, level]] > forest.thresholds[tree, level]
            leaf |= u64(above) << u64(level)
        margin += forest.leaves[tree, leaf]
    return margin
