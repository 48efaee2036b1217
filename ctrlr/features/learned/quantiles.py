"""A number's rank among those that training saw first, from 0 to 1."""

import numpy as np

from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import f64, inline

KNOTS = 129


def fit_knots(numbers: Array) -> Array:
    """Evenly spaced quantiles. Without any number, ranks tell only the sign."""
    present = numbers[~np.isnan(numbers)]
    if not len(present):
        return np.zeros(KNOTS, np.float32)
    knots: Array = np.quantile(present, np.linspace(0, 1, KNOTS), method="nearest")
    return knots


@inline
def rank_among(knots: Array, number: float) -> float:
    """Linear between knots. A number that is several knots has the rank of their middle."""
    below, through = _count_below(knots, number, False), _count_below(knots, number, True)
    if through > below:
        return (below + through - 1) / (2 * (KNOTS - 1))
    if below == 0 or below == KNOTS:
        return below / KNOTS
    low, high = f64(knots[below - 1]), f64(knots[below])
    return (below - 1 + (number - low) / (high - low)) / (KNOTS - 1)


@inline
def _count_below(knots: Array, number: float, or_equal: bool) -> int:
    first, left = 0, KNOTS
    while left > 1:
        half = left >> 1
        knot = knots[first + half - 1]
        first += half * (knot <= number if or_equal else knot < number)
        left -= half
    return first + int(knots[first] <= number if or_equal else knots[first] < number)
