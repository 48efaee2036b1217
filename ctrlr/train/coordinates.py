"""Coordinates in which a linear model's objective is nearly round, so that solvers are quick."""

import numpy as np

from ctrlr.dataset.feature_map import BIAS
from ctrlr.runtime.jit import Array
from ctrlr.train.objective import Survey


class Coordinates:
    """Features are centred if there is a bias to take up their means, and scaled by curvature.

    `curvature` is the loss's usual second derivative, and `penalty` is λ times the rows.
    Without `scaled` all weights keep one scale, and so the shortest answer stays the shortest.
    """

    def __init__(
        self, survey: Survey, curvature: float, penalty: float, bias: bool, scaled: bool = True
    ) -> None:
        sums, squares = survey.moments.T
        whole = sums[BIAS]
        self._means = sums / whole * bias
        self._means[BIAS] = 0
        # Rounding must not pass for the spread of a feature that is constant.
        spread = np.maximum(squares - sums * self._means, 1e-13 * squares)
        diagonal = curvature * spread + penalty
        scales = np.divide(1, np.sqrt(diagonal), out=np.zeros(len(sums)), where=diagonal > 0)
        # A field's one-hot features can all shift alike at no cost but the penalty. The plain
        # diagonal makes that valley flat; easing it for frequent features saves a third of passes.
        counts = np.divide(sums * sums, squares, out=np.zeros(len(sums)), where=squares > 0)
        scales *= (1 + curvature * counts) ** 0.125
        if not scaled:
            scales[:] = 1 / np.sqrt(diagonal.max())
        scales[BIAS] = bias / np.sqrt(curvature * whole)
        self._scales = scales[:, None]

    def weights_at(self, point: Array) -> Array:
        """[slots, outputs], for a flat point. The map is linear."""
        weights: Array = point.reshape(len(self._scales), -1) * self._scales
        weights[BIAS] -= self._means @ weights
        return weights

    def gradient_by_point(self, gradient: Array) -> Array:
        """From a gradient by the weights, which is overwritten."""
        gradient -= self._means[:, None] * gradient[BIAS]
        gradient *= self._scales
        return gradient.reshape(-1)


def penalise(weights: Array, penalty: float, gradient: Array) -> float:
    """Returns penalty/2 · |w|², and adds its gradient. The bias is left out."""
    pull = penalty * weights
    pull[BIAS] = 0
    gradient += pull
    return float(np.vdot(pull, weights)) / 2
