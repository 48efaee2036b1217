"""The squared error of least squares."""

from typing import NamedTuple

from ctrlr.losses.base import LossSpec
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import compiled


@compiled
class Squared(NamedTuple):
    """½(y − m)²."""

    unused: bool = True  # numba needs a field

    def value_and_grad(self, margins: Array, label: float, grads: Array) -> float:
        error = grads[0] = margins[0] - label
        return float(0.5 * error * error)


class SquaredSpec(LossSpec):
    function = Squared()
    quadratic = True

    def null_loss(self, mean_square: float, classes: int) -> float:
        return mean_square / 2

    def initial_margin(self, label_sum: float, weight: float) -> float:
        return label_sum / (weight or 1)

    def constant_model(self, means: Array) -> tuple[Array, float]:
        return means, 1.0


SPEC = SquaredSpec()
