"""Update rules. A rule is four numbers of state for each weight, and how they change.

Every method works on eight weights at once. All state starts at zero.

The adaptive rules learn on x / scale, where a feature's scale follows its largest value so far
(Ross, Mineiro and Langford 2013). So one rate suits features of any size. Weights and penalties
are still those of the plain x.
"""

import math
from typing import NamedTuple, Protocol

from ctrlr.runtime.jit import compiled, inline
from ctrlr.runtime.lanes import (
    Lanes,
    anywhere,
    broadcast,
    decay,
    magnitude,
    maximum,
    minimum,
    sqrt,
    where,
)

CELL = 4  # floats of state for each weight
_SMALLEST_SCALE = 1e-15


class Cells(NamedTuple):
    weight: Lanes
    squares: Lanes  # summed squared gradients, or the precision gained
    memo: Lanes  # the step up to which decay is paid, or FTRL's z
    scale: Lanes  # 0 until the feature is first learned from


class Moment(NamedTuple):
    now: Lanes  # steps since the table was last settled
    penalised: Lanes  # 1, or 0 for the bias


class Rule(Protocol):
    def recall(self, cells: Cells, moment: Moment) -> Cells:
        """The cells with their present weights. The rest of their state is as it was."""

    def observe(self, cells: Cells, x: Lanes) -> Cells:
        """Take in the size of the values that are about to be learned from."""

    def variance(self, cells: Cells, x: Lanes, moment: Moment) -> Lanes:
        """The variance of each term w·x, if the rule keeps one."""

    def update(
        self, cells: Cells, x: Lanes, grad: float, curvature: float, moment: Moment
    ) -> Cells:
        """One step on recalled cells, given the loss's derivatives by the margin."""


class DescentRule(Rule, Protocol):
    """A rule of the form w ← keep·w − step·g, which can therefore move whole vectors too."""

    def descend(self, cells: Cells, squared: Lanes, moment: Moment) -> tuple[Lanes, Lanes, Cells]:
        """`keep`, `step` and the new state, for the square of a gradient by w·scale."""


@inline
def per_scale(cells: Cells) -> Lanes:
    return 1.0 / maximum(cells.scale, _SMALLEST_SCALE)


@inline
def _rescaled(cells: Cells, x: Lanes) -> tuple[Lanes, Cells]:
    """When a scale grows the weight shrinks alike, so that a first huge value does no harm."""
    size = magnitude(x)
    # A one-hot feature counts 2 now and then, by a hash collision. That is no new scale.
    scale = maximum(cells.scale, maximum(minimum(size, 1.0), 0.5 * size))
    if not anywhere(where(cells.scale > 0.0, scale, 0.0) > cells.scale):
        return broadcast(1.0), Cells(cells.weight, cells.squares, cells.memo, scale)
    ratio = maximum(cells.scale, _SMALLEST_SCALE) / maximum(scale, _SMALLEST_SCALE)
    return ratio, Cells(cells.weight * ratio, cells.squares * ratio * ratio, cells.memo, scale)


@inline
def _descended(rule: DescentRule, cells: Cells, x: Lanes, grad: float, moment: Moment) -> Cells:
    unit = per_scale(cells)
    gradient = grad * (x * unit)
    keep, step, after = rule.descend(cells, gradient * gradient, moment)
    weight = keep * cells.weight - step * (unit * gradient)
    return Cells(weight, after.squares, after.memo, after.scale)


@compiled
class Sgd(NamedTuple):
    """w ← (1 − ηλ)·w − η·g. A weight that a row leaves alone pays its decay when next read."""

    rate: float
    shrink: float  # ηλ
    idle_decay: float  # −log(1 − ηλ), or 0 if only touched weights decay

    def recall(self, cells: Cells, moment: Moment) -> Cells:
        idle = maximum(moment.now - cells.memo, 0.0) * moment.penalised
        weight = cells.weight * decay(idle * self.idle_decay)
        return Cells(weight, cells.squares, cells.memo, cells.scale)

    def observe(self, cells: Cells, x: Lanes) -> Cells:
        return Cells(cells.weight, cells.squares, cells.memo, broadcast(1.0))

    def variance(self, cells: Cells, x: Lanes, moment: Moment) -> Lanes:
        return broadcast(0.0)

    def descend(self, cells: Cells, squared: Lanes, moment: Moment) -> tuple[Lanes, Lanes, Cells]:
        # The squares steer no step here. They weigh each shard when models are merged.
        paid = maximum(cells.memo, moment.now + 1.0)
        after = Cells(cells.weight, cells.squares + squared, paid, cells.scale)
        return 1.0 - self.shrink * moment.penalised, broadcast(self.rate), after

    def update(
        self, cells: Cells, x: Lanes, grad: float, curvature: float, moment: Moment
    ) -> Cells:
        return _descended(self, cells, x, grad, moment)


def sgd(rate: float, l2: float, lazy: bool) -> Sgd:
    return Sgd(rate, rate * l2, -math.log1p(-rate * l2) if lazy else 0.0)


@compiled
class AdaGrad(NamedTuple):
    """w ← e^(−ηλ)·(w − η·g), with η = rate / √(1 + Σ g²) for each weight (Duchi et al. 2011).

    η stands still while a feature is idle, so its decay can be paid later in one go. The factor
    is 1 − ηλ to first order but, unlike that, stays positive however large η is.

    The bias takes longer steps at first: η is 1 + boost / √(1 + Σ g²) times as large. So it is
    the bias that learns the base rate, and a row of unseen features is scored near that rate.
    """

    rate: float
    bias_boost: float
    idle_l2: float  # λ if every weight decays at every step, else 0
    touched_l2: float  # λ if only touched weights do

    def recall(self, cells: Cells, moment: Moment) -> Cells:
        idle = maximum(moment.now - cells.memo, 0.0) * moment.penalised
        unit = per_scale(cells)
        amount = idle * (self.idle_l2 * self.rate) / sqrt(cells.squares + 1.0) * unit * unit
        return Cells(cells.weight * decay(amount), cells.squares, cells.memo, cells.scale)

    def observe(self, cells: Cells, x: Lanes) -> Cells:
        return _rescaled(cells, x)[1]

    def variance(self, cells: Cells, x: Lanes, moment: Moment) -> Lanes:
        return broadcast(0.0)

    def descend(self, cells: Cells, squared: Lanes, moment: Moment) -> tuple[Lanes, Lanes, Cells]:
        paid = maximum(cells.memo, moment.now)  # with --hogwild another thread may be ahead
        after = Cells(cells.weight, cells.squares + squared, paid, cells.scale)
        slowing = 1.0 / sqrt(after.squares + 1.0)
        step = self.rate * slowing * (1.0 + self.bias_boost * (1.0 - moment.penalised) * slowing)
        if self.touched_l2 == 0:
            return broadcast(1.0), step, after
        unit = per_scale(cells)
        keep = decay(self.touched_l2 * moment.penalised * step * unit * unit)
        return keep, keep * step, after

    def update(
        self, cells: Cells, x: Lanes, grad: float, curvature: float, moment: Moment
    ) -> Cells:
        return _descended(self, cells, x, grad, moment)


def adagrad(rate: float, l2: float, lazy: bool, bias_boost: float) -> AdaGrad:
    return AdaGrad(rate, bias_boost, l2 if lazy else 0.0, 0.0 if lazy else l2)


@compiled
class Ftrl(NamedTuple):
    """FTRL-Proximal (McMahan et al. 2013), with β = 1. The weight follows from z and n:

    w = 0 if |z| ≤ t·l1, else −(z − sign(z)·t·l1) / ((1 + √n) / rate + t·l2), after t rows.
    """

    rate: float
    l1: float
    l2: float
    earlier_steps: float  # those before the table was last settled

    def recall(self, cells: Cells, moment: Moment) -> Cells:
        unit = per_scale(cells)
        steps = (moment.now + self.earlier_steps) * moment.penalised
        excess = maximum(magnitude(cells.memo) - steps * self.l1 * unit, 0.0)
        stiffness = (1.0 + sqrt(cells.squares)) / self.rate + steps * self.l2 * unit * unit
        weight = where(cells.memo > 0.0, 0.0 - excess, excess) / stiffness * unit
        return Cells(weight, cells.squares, cells.memo, cells.scale)

    def observe(self, cells: Cells, x: Lanes) -> Cells:
        ratio, after = _rescaled(cells, x)
        return Cells(after.weight, after.squares, cells.memo * ratio, after.scale)

    def variance(self, cells: Cells, x: Lanes, moment: Moment) -> Lanes:
        return broadcast(0.0)

    def update(
        self, cells: Cells, x: Lanes, grad: float, curvature: float, moment: Moment
    ) -> Cells:
        gradient = grad * (x * per_scale(cells))
        squared = gradient * gradient
        squares = cells.squares + squared
        # √(n + g²) − √n, in a form that does not cancel once n is large.
        sigma = squared / maximum(sqrt(squares) + sqrt(cells.squares), 1e-30) / self.rate
        z = cells.memo + gradient - sigma * (cells.weight * cells.scale)
        return Cells(cells.weight, squares, z, cells.scale)


@compiled
class Bayes(NamedTuple):
    """A Gaussian for each weight, by assumed-density filtering.

    w ← w − v·x·slope and 1/v ← 1/v + x²·curvature, from a prior of mean 0.
    """

    prior_precision: float

    def recall(self, cells: Cells, moment: Moment) -> Cells:
        return cells

    def observe(self, cells: Cells, x: Lanes) -> Cells:
        return _rescaled(cells, x)[1]

    def precision(self, cells: Cells, moment: Moment) -> Lanes:
        # The bias gets a wide prior: it has far to go when clicks are rare.
        return cells.squares + where(moment.penalised > 0.0, self.prior_precision, 0.25)

    def variance(self, cells: Cells, x: Lanes, moment: Moment) -> Lanes:
        scaled = where(cells.scale > 0.0, x * per_scale(cells), 0.0)
        return scaled * scaled / self.precision(cells, moment)

    def update(
        self, cells: Cells, x: Lanes, grad: float, curvature: float, moment: Moment
    ) -> Cells:
        unit = per_scale(cells)
        scaled = x * unit
        weight = cells.weight - grad * scaled / self.precision(cells, moment) * unit
        return Cells(weight, cells.squares + curvature * scaled * scaled, cells.memo, cells.scale)
