"""A change of coordinates in which a linear model's objective is well conditioned."""

import numpy as np

from ctrlr.data.feature_map import BIAS
from ctrlr.optim.objective import Survey
from ctrlr.runtime.arrays import Array


class Preconditioner:
    """Features are scaled by their curvature, and their means are taken out.

    The means make one direction far steeper than all others. A bias can take them up; without
    one, that direction is shrunk. `curvature` is the loss's usual second derivative, and `penalty`
    is λ times the rows. Unless `scaled`, the shortest point gives the shortest weights.
    """

    def __init__(
        self,
        survey: Survey,
        curvature: float,
        penalty: float | Array,
        bias: bool,
        scaled: bool = True,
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


def penalise(weights: Array, penalty: float | Array, gradient: Array) -> float:
    """Returns penalty/2 · |w|², and adds its gradient. The bias is left out."""
    pull = np.reshape(penalty, (-1, 1)) * weights
    pull[BIAS] = 0
    gradient += pull
    return float(np.vdot(pull, weights)) / 2
