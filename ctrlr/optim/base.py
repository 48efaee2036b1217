"""What other code may ask about an optimizer."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ctrlr.config.train import TrainOptions
from ctrlr.data.windows import Rows
from ctrlr.losses.base import LossSpec, loss_of
from ctrlr.optim.state import LAST_STEP, DescentOptimizer, Optimizer
from ctrlr.registry import OPTIMIZERS
from ctrlr.runtime.arrays import Array

Candidate = dict[str, Any]  # training options by name
Grid = dict[str, tuple[Any, ...]]

EVIDENCE = 6  # sums that a self-tuning optimizer may keep
_BIAS_BOOST = 30.0


@dataclass(frozen=True)
class Rates:
    """The learning rates and penalties in force. Decay that is pending, is pending at these."""

    lr: float = 1.0
    l2: float = 0.0
    l1: float = 0.0
    factor_lr: float = 1.0
    factor_l2: float = 0.0
    layer_lr: float = 1.0

    @classmethod
    def at(cls, options: TrainOptions, passes: int, rows: int) -> "Rates":
        """For options with nothing left to pick, after that many passes and distinct rows."""

        def penalty(on_mean: float | None, on_sum: float | None) -> float:
            return (on_sum or 0.0) / rows if on_mean is None else on_mean

        slowing = 1 + options.lr_decay * passes
        lr, l2 = (options.lr or 1.0) / slowing, penalty(options.l2, options.l2_sum)
        return cls(
            lr=lr,
            l2=l2,
            l1=penalty(options.l1, options.l1_sum),
            factor_lr=lr if options.factor_lr is None else options.factor_lr / slowing,
            layer_lr=lr / 10 if options.layer_lr is None else options.layer_lr / slowing,
            factor_l2=l2 if options.factor_l2_sum is None else options.factor_l2_sum / rows,
        )


class Position(NamedTuple):
    """Where training stands."""

    flushed_steps: int
    epoch: int  # of this run
    evidence: Array  # what a self-tuning optimizer has summed since it last adapted
    repeats: float = 1.0  # how often each row counts, if the optimizer `repeats_rows`


class MergedRound(NamedTuple):
    """A round on a cluster. The arrays have a number for each weight that it touched."""

    rows: int
    rates: Rates
    shards: Array  # how many touched the weight, were they of one size
    decay_steps: Array  # for which its decay counts as applied


class OptimizerSpec:
    """The defaults are those of an adaptive optimizer that learns row by row."""

    options: frozenset[str] = frozenset()  # those that it takes, of the ones that optimizers decide
    online = True  # or it takes all rows at once
    single_pass = False
    adaptive = True  # its good rates do not depend on the size of the features
    self_tuning = False  # it adapts its open options as it goes, and takes rows of any weight
    sums_batches = False  # it has the methods that `models/sharded.py` calls
    caps_outliers = True  # unless told otherwise
    has_variance = False
    loose_tolerance: float | None = None  # of a solver that can stop early to good effect
    sparse = False  # it leaves many weights at exactly 0
    counts_steps = True  # `last_step` is a step, and restarts when decay is flushed
    distributed = True
    merges_as_sum = False  # on a cluster the shards' squares add up, where others' are averaged
    repeats_rows = False  # on a cluster a shard's rows stand in for those of the other shards

    def takes_loss(self, loss: LossSpec) -> bool:
        return True

    def check(self, options: TrainOptions) -> None:
        """Raise UsageError for values that it cannot work with."""

    def check_rates(self, rates: Rates) -> None:
        """The same, for penalties that depend on the rows."""

    def build(self, options: TrainOptions, rates: Rates, position: Position) -> Optimizer:
        """The compiled optimizer of the linear weights."""
        raise NotImplementedError

    def first_guess(self, rows: Rows) -> Candidate:
        """Where the search for its own options starts."""
        return {}

    def initial_lr(self, options: TrainOptions, rows: Rows) -> float:
        if loss_of(options).bounded_gradient:
            return 0.1
        return rounded(0.1 * (math.sqrt(np.square(rows.labels).mean()) or 1.0))

    def stable(self, options: TrainOptions, picked: Candidate, rows: int) -> Candidate:
        """Picked values, moved to where training cannot diverge."""
        return picked

    def grid(self, options: TrainOptions) -> Grid:
        """What `tune` tries on a linear model."""
        grid: Grid = {"l2_sum": (0.1, 2.0, 8.0, 30.0)}
        # Other rates depend on the data's scale, so each candidate picks its own.
        return grid | ({"lr": (0.04, 0.1, 0.3)} if is_scale_free(options) else {})

    def start(self, options: TrainOptions, table: Array, rows: Rows) -> None:
        """Prepare the state of a new model for its first rows."""

    def adapt(
        self, options: TrainOptions, names: Collection[str], table: Array, evidence: Array
    ) -> Candidate:
        """If it is self-tuning: new values for some of the named options, if the rows ask."""
        return {}

    def on_resume(self, options: TrainOptions, table: Array) -> None:
        """Prepare the stored state for new rows."""

    def first_squares(self, options: TrainOptions) -> float:
        """Added to the squares by which shards are weighed, so that each has some say."""
        return 1.0

    def before_merge(self, cells: Array) -> None:
        """Put what should be averaged over shards in the place of the weights."""

    def merged_last_step(self, cells: Array, before: Array, merged: MergedRound) -> Array:
        return merged.decay_steps if self.counts_steps else cells[:, LAST_STEP]


class DescentSpec(OptimizerSpec):
    """An optimizer that can also train embeddings and layers, and take mini-batches."""

    options = frozenset({"lr", "lr_decay", "l2", "l2_sum", "l2_mode", "batch_size", "patience"})
    averages_batches = False  # or it steps by the sum of their gradients

    def descent(
        self, lr: float, l2: float, lazy: bool, bias_boost: float = 0.0
    ) -> DescentOptimizer:
        """Unless `lazy`, only the weights that a step touches decay."""
        raise NotImplementedError

    def build(self, options: TrainOptions, rates: Rates, position: Position) -> Optimizer:
        return self.descent(rates.lr, rates.l2, options.l2_mode == "lazy", _BIAS_BOOST)


def rounded(number: float) -> float:
    """To three digits, so that the flag as printed is the very value used."""
    return min(max(float(f"{number:.3g}"), 1e-38), 1e30)


def optimizer_of(options: TrainOptions) -> OptimizerSpec:
    spec: OptimizerSpec = OPTIMIZERS[options.optimizer]
    return spec


def descent_of(options: TrainOptions) -> DescentSpec:
    spec = optimizer_of(options)
    assert isinstance(spec, DescentSpec)
    return spec


def is_scale_free(options: TrainOptions) -> bool:
    """Whether good rates are much the same on any data."""
    return optimizer_of(options).adaptive and loss_of(options).bounded_gradient
