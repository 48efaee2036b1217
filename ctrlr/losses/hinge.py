"""The hinge loss of a soft-margin SVM."""

from typing import NamedTuple

from ctrlr.losses.base import ClickLossSpec
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import compiled


@compiled
class Hinge(NamedTuple):
    """max(0, wanted − y·m), for y of ±1: a soft-margin SVM at 1, and the perceptron at 0."""

    wanted: float

    def value_and_grad(self, margins: Array, label: float, grads: Array) -> float:
        sign = 2 * label - 1
        shortfall = self.wanted - sign * margins[0]
        # A tie counts as an error, or a perceptron would never leave zero.
        grads[0] = 0.0 if shortfall < 0 else -sign
        return 0.0 if shortfall < 0 else float(shortfall)


class HingeSpec(ClickLossSpec):
    function = Hinge(1.0)
    smooth = False

    def null_loss(self, mean_square: float, classes: int) -> float:
        return 1.0


SPEC = HingeSpec()
