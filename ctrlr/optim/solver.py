"""What a solver is: an optimizer that sees an objective over all rows, and never the rows."""

from collections.abc import Callable
from typing import NamedTuple

from ctrlr.config.train import TrainOptions
from ctrlr.errors import ModelError, readable_size
from ctrlr.optim import adagrad
from ctrlr.optim.base import OptimizerSpec, Position, Rates
from ctrlr.optim.objective import Objective
from ctrlr.optim.search import Grid
from ctrlr.optim.state import Optimizer
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.memory import memory_limit


class Goal(NamedTuple):
    penalty: float | Array  # λ times the rows; for lbfgs, perhaps one for each slot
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

    def build(self, options: TrainOptions, rates: Rates, position: Position) -> Optimizer:
        """Its weights are only read, so it shares AdaGrad's compiled scoring."""
        return adagrad.SPEC.build(options, rates, position)

    def grid(self, options: TrainOptions) -> Grid:
        return {"l2_sum": (0.1, 0.5, 2.0, 5.0, 12.0, 30.0, 80.0, 250.0)}


def check_memory(size: int, advice: str) -> None:
    if size > (limit := memory_limit()):
        raise ModelError(
            f"The solver needs about {readable_size(size)}, but memory is "
            f"{readable_size(limit)}. {advice}"
        )
