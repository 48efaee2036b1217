"""What a solver sees: a linear model's loss over all rows, its gradient, and good coordinates."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from ctrlr.config.train import TrainOptions
from ctrlr.data.feature_map import BIAS, FIRST_FEATURE
from ctrlr.data.windows import Rows, Spool, Window
from ctrlr.errors import ModelError, readable_size
from ctrlr.losses.base import Loss, as_learned, loss_of
from ctrlr.optim import adagrad
from ctrlr.optim.base import Grid, OptimizerSpec, Position, Rates, optimizer_of
from ctrlr.optim.state import Optimizer
from ctrlr.runtime.arrays import Array, memory_limit, zeros
from ctrlr.runtime.intrinsics import prefetch
from ctrlr.runtime.jit import f64, i64, inline, kernel, u64
from ctrlr.runtime.threads import ordered_map

Result = TypeVar("Result")
Penalty = float | Array  # λ times the rows; for lbfgs, perhaps one for each slot
_AHEAD = 64  # entries between a prefetch and its use
_MANY_ROWS = 500_000


class Survey(NamedTuple):
    """Weighted sums over the rows. Those of several shards add up."""

    moments: Array  # [slots, 2]: Σ x and Σ x². The bias's x is 1, so its row has the whole weight.
    targets: Array  # [outputs]: Σ y or, for softmax, the weight of each class


class Objective(Protocol):
    """Weights are float64 [slots, outputs], with the bias in row BIAS. There is no penalty."""

    def survey(self) -> Survey: ...

    def evaluate(self, weights: Array) -> tuple[float, Array]:
        """The weighted sum of the rows' losses, and its gradient as a new array."""


class SpooledObjective:
    """The objective of a loss, over the windows that were appended.

    Each window is kept with its features numbered afresh, and their slots after its entries.
    Its share of the gradient then fits in the cache, however many features there are in all.
    Threads take a window each and the shares are added in order, so their count changes no bit.
    """

    def __init__(self, options: TrainOptions, spool: Spool[Window], threads: int) -> None:
        self._options, self._spool, self._threads = options, spool, threads
        self.classes: tuple[int, ...] = ()  # set it once all are known
        self.slot_count = FIRST_FEATURE
        self._numbers = np.zeros(0, np.uint32)  # by slot; all 0 between windows
        self._survey: Survey | None = None

    def append(self, window: Window, /) -> None:
        self.slot_count = max(self.slot_count, window.slot_count)
        if len(self._numbers) < self.slot_count:
            self._numbers = zeros(4 * self.slot_count, np.uint32)
        entries = len(window.rows.slots)
        packed = np.empty(entries + min(entries + FIRST_FEATURE, self.slot_count), np.uint32)
        count = _renumber(window.rows.slots, self._numbers, packed[:entries], packed[entries:])
        rows = window.rows._replace(slots=packed[: entries + count], fields=window.rows.fields[:0])
        self._spool.append(Window(rows, count))
        self._survey = None

    def map(self, function: Callable[[Rows, Array], Result]) -> Iterator[tuple[Array, Result]]:
        """For each window in turn: the slots of its features, and `function(rows, slots)`."""

        def run(place: int) -> tuple[Array, Result]:
            rows = as_learned(self._spool[place].rows, self._options, self.classes)
            entries, slots = np.split(rows.slots, [rows.offsets[-1]])
            return slots, function(rows._replace(slots=entries), slots)

        return ordered_map(run, range(len(self._spool)), min(self._threads, len(self._spool)))

    def survey(self) -> Survey:
        if self._survey is not None:
            return self._survey
        classes = len(self.classes)

        def share(rows: Rows, slots: Array) -> Survey:
            moments = np.zeros((len(slots), 2))
            _add_moments(rows, moments)
            if classes:
                return Survey(moments, np.bincount(rows.labels.astype(int), rows.weights, classes))
            return Survey(moments, (rows.labels * rows.weights).sum(keepdims=True))

        moments, targets = np.zeros((self.slot_count, 2)), np.zeros(classes or 1)
        for slots, part in self.map(share):
            _add_at(moments, slots, part.moments)
            targets += part.targets
        self._survey = Survey(moments, targets)
        return self._survey

    def evaluate(self, weights: Array, labelled: bool = True) -> tuple[float, Array]:
        """Unless `labelled`, labels count as 0: squared loss's gradient is then XᵀX · weights."""
        loss, outputs = loss_of(self._options).function, weights.shape[1]

        def share(rows: Rows, slots: Array) -> tuple[float, Array]:
            if not labelled:
                rows = rows._replace(labels=np.zeros_like(rows.labels))
            pairs = np.empty((outputs, 2 * len(slots)))
            margins, grads = zeros(outputs, np.float64), zeros(outputs, np.float64)
            return _differentiate(loss, rows, slots, weights, pairs, margins, grads), pairs

        summed, gradient = 0.0, np.zeros(weights.shape)
        for slots, (part, pairs) in self.map(share):
            summed += part
            _add_at(gradient, slots, pairs[:, 1::2].T)
        return summed, gradient


@kernel
def _renumber(slots: Array, numbers: Array, entries: Array, distinct: Array) -> int:
    """Number the slots as they first appear. Returns how many there are, with the reserved."""
    for slot in range(FIRST_FEATURE):
        distinct[slot] = slot
    count = FIRST_FEATURE
    for entry in range(len(slots)):
        slot = slots[u64(entry)]
        prefetch(numbers, i64(slots[u64(min(entry + _AHEAD, len(slots) - 1))]))
        if numbers[slot] == 0:
            numbers[slot], distinct[u64(count)] = count, slot
            count += 1
        entries[u64(entry)] = numbers[slot]
    for number in range(count):
        numbers[distinct[u64(number)]] = 0
    return count


@kernel
def _add_at(whole: Array, slots: Array, part: Array) -> None:
    for column in range(whole.shape[1]):
        for number in range(len(slots)):
            prefetch(whole, i64(slots[min(number + _AHEAD, len(slots) - 1)]) * whole.shape[1])
            whole[slots[u64(number)], u64(column)] += part[u64(number), u64(column)]


@inline
def _span(rows: Rows, row: int) -> tuple[int, int, Array]:
    """Where a row's entries start and end, and its values: none if all are 1."""
    values = rows.values[rows.value_offsets[row] : rows.value_offsets[row + 1]]
    return u64(rows.offsets[row]), u64(rows.offsets[row + 1]), values


@kernel
def _add_moments(rows: Rows, moments: Array) -> None:
    for row in range(len(rows.labels)):
        start, end, values = _span(rows, row)
        weight = f64(rows.weights[row])
        for entry in range(start, end):
            x = f64(values[entry - start]) if len(values) else 1.0
            moments[rows.slots[entry], 0] += weight * x
            moments[rows.slots[entry], 1] += weight * x * x
        moments[BIAS, 0] += weight
        moments[BIAS, 1] += weight


@kernel
def _differentiate(
    loss: Loss,
    rows: Rows,
    distinct: Array,
    weights: Array,
    pairs: Array,
    margins: Array,
    grads: Array,
) -> float:
    """Returns the summed loss. `pairs` gets each weight and its gradient, in one cache line."""
    for output in range(len(margins)):
        for number in range(len(distinct)):
            coming = distinct[u64(min(number + _AHEAD, len(distinct) - 1))]
            prefetch(weights, i64(coming) * len(margins) + output)
            pairs[output, u64(2 * number)] = weights[distinct[u64(number)], output]
            pairs[output, u64(2 * number + 1)] = 0.0
    slots, summed = rows.slots, 0.0
    for row in range(len(rows.labels)):
        start, end, values = _span(rows, row)
        for output in range(len(margins)):
            own = pairs[output]
            margin = own[2 * BIAS]
            for entry in range(start, end):
                prefetch(own, 2 * i64(slots[min(entry + u64(_AHEAD), u64(len(slots) - 1))]))
                weight = own[u64(2) * slots[entry]]
                margin += weight * values[entry - start] if len(values) else weight
            margins[output] = margin
        summed += rows.weights[row] * loss.value_and_grad(margins, rows.labels[row], grads)
        for output in range(len(margins)):
            own, grad = pairs[output], rows.weights[row] * grads[output]
            own[2 * BIAS + 1] += grad
            for entry in range(start, end):
                term = grad * values[entry - start] if len(values) else grad
                own[u64(2) * slots[entry] + u64(1)] += term
    return summed


class Goal(NamedTuple):
    penalty: Penalty
    tolerance: float
    most_passes: int
    start: Array | None = None  # weights near the optimum
    on_pass: Callable[[int], None] = lambda passes: None


class Solution(NamedTuple):
    weights: Array
    passes: int
    converged: bool


class SolverSpec(OptimizerSpec):
    options = frozenset({"l2", "l2_sum", "tolerance"})
    online = caps_outliers = False
    tolerance: float
    bytes_per_weight = 0

    def solve(self, objective: Objective, options: TrainOptions, goal: Goal) -> Solution:
        raise NotImplementedError

    def loosened(self, options: TrainOptions, rows: int) -> float | None:
        """The tolerance that it takes in place of its own on so many rows, if any."""
        return self.loose_tolerance if rows >= _MANY_ROWS and options.tolerance is None else None

    def build(self, options: TrainOptions, rates: Rates, position: Position) -> Optimizer:
        """Its weights are only read, so it shares AdaGrad's compiled scoring."""
        return adagrad.SPEC.build(options, rates, position)

    def grid(self, options: TrainOptions) -> Grid:
        return {"l2_sum": (0.1, 0.5, 2.0, 5.0, 12.0, 30.0, 80.0, 250.0)}


def solver_of(options: TrainOptions) -> SolverSpec:
    solver = optimizer_of(options)
    assert isinstance(solver, SolverSpec)
    return solver


def check_memory(size: int, advice: str) -> None:
    if size > (limit := memory_limit()):
        raise ModelError(
            f"The solver needs about {readable_size(size)}, but memory is "
            f"{readable_size(limit)}. {advice}"
        )


class Preconditioner:
    """Features are scaled by their curvature, and their means are taken out.

    The means make one direction far steeper than all others. A bias can take them up; without
    one, that direction is shrunk. `curvature` is the loss's usual second derivative.
    Unless `scaled`, the shortest point gives the shortest weights.
    """

    def __init__(
        self, survey: Survey, curvature: float, penalty: Penalty, bias: bool, scaled: bool = True
    ) -> None:
        sums, squares = survey.moments.T
        whole = sums[BIAS]
        means = sums / whole
        means[BIAS] = 0
        # Rounding must not pass for the variance of a feature that is constant.
        variance = np.maximum(squares - sums * means, 1e-13 * squares) if bias else squares
        diagonal = curvature * variance + penalty
        scales = np.divide(1, np.sqrt(diagonal), out=np.zeros(len(sums)), where=diagonal > 0)
        # A field's one-hot features can all shift alike at no cost but the penalty. The plain
        # diagonal makes that valley flat; easing it for frequent features saves a third of passes.
        counts = np.divide(sums * sums, squares, out=np.zeros(len(sums)), where=squares > 0)
        scales *= (1 + curvature * counts) ** 0.125
        if not scaled:
            scales[:] = 1 / np.sqrt(diagonal.max())
        scales[BIAS] = bias / np.sqrt(curvature * whole)
        self._scales, self._means, self._steep = scales[:, None], means if bias else None, None
        if scaled and not bias and (length := np.linalg.norm(means * scales)):
            shrinking = 1 - 1 / np.sqrt(1 + curvature * whole * length**2)
            self._steep = means * scales * (np.sqrt(shrinking) / length)

    def weights_at(self, point: Array) -> Array:
        """[slots, outputs], for a flat point. The map is linear."""
        weights: Array = self._shrunk(point.reshape(len(self._scales), -1)) * self._scales
        if self._means is not None:
            weights[BIAS] -= self._means @ weights
        return weights

    def gradient_by_point(self, gradient: Array) -> Array:
        """From a gradient by the weights, which is overwritten."""
        if self._means is not None:
            gradient -= self._means[:, None] * gradient[BIAS]
        gradient *= self._scales
        return self._shrunk(gradient).reshape(-1)

    def _shrunk(self, columns: Array) -> Array:
        if self._steep is None:
            return columns
        shrunk: Array = columns - np.outer(self._steep, self._steep @ columns)
        return shrunk


def penalise(weights: Array, penalty: Penalty, gradient: Array) -> float:
    """Returns penalty/2 · |w|², and adds its gradient. The bias is left out."""
    pull = np.reshape(penalty, (-1, 1)) * weights
    pull[BIAS] = 0
    gradient += pull
    return float(np.vdot(pull, weights)) / 2
