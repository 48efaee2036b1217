"""Losses. Each turns a row's margins and label into a value, and a slope for each margin."""

import math
from typing import NamedTuple, Protocol

from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import compiled, i64, kernel


class Loss(Protocol):
    def value_and_grad(self, margins: Array, label: float, grads: Array) -> float:
        """Return the loss, and write its derivative by each margin. Both arrays are float64."""


@compiled
class Logistic(NamedTuple):
    """log(1 + e^m) − y·m, for y of 0 or 1."""

    smooth: bool = True

    def value_and_grad(self, margins: Array, label: float, grads: Array) -> float:
        margin = margins[0]
        small = math.exp(-abs(margin))  # never overflows
        grads[0] = (1.0 if margin >= 0 else small) / (1 + small) - label
        return float(max(margin, 0.0) - label * margin + math.log(1 + small))


@compiled
class Hinge(NamedTuple):
    """max(0, wanted − y·m), for y of ±1: a soft-margin SVM at 1, and the perceptron at 0."""

    wanted: float
    smooth: bool = False

    def value_and_grad(self, margins: Array, label: float, grads: Array) -> float:
        sign = 2 * label - 1
        shortfall = self.wanted - sign * margins[0]
        # A tie counts as an error, or a perceptron would never leave zero.
        grads[0] = 0.0 if shortfall < 0 else -sign
        return 0.0 if shortfall < 0 else float(shortfall)


@compiled
class Squared(NamedTuple):
    """½(y − m)²."""

    smooth: bool = True

    def value_and_grad(self, margins: Array, label: float, grads: Array) -> float:
        error = grads[0] = margins[0] - label
        return float(0.5 * error * error)


@compiled
class Softmax(NamedTuple):
    """log Σ e^m − m[y], where y is the class's place among the model's classes."""

    smooth: bool = True

    def value_and_grad(self, margins: Array, label: float, grads: Array) -> float:
        top = margins[0]
        for output in range(len(margins)):
            top = max(top, margins[output])
        whole = 0.0
        for output in range(len(margins)):
            grads[output] = math.exp(margins[output] - top)
            whole += grads[output]
        for output in range(len(margins)):
            grads[output] /= whole
        grads[i64(label)] -= 1
        return float(math.log(whole) + top - margins[i64(label)])


LOSSES: dict[str, Loss] = {
    "logistic": Logistic(),
    "hinge": Hinge(1.0),
    "perceptron": Hinge(0.0),
    "squared": Squared(),
    "softmax": Softmax(),
}


@kernel
def assess_rows(loss: Loss, margins: Array, labels: Array, weights: Array, grads: Array) -> float:
    """The weighted sum of losses, and the weighted slopes, for margins of [rows, outputs]."""
    summed = 0.0
    for row in range(len(labels)):
        summed += weights[row] * loss.value_and_grad(margins[row], labels[row], grads[row])
        for output in range(grads.shape[1]):
            grads[row, output] *= weights[row]
    return summed
