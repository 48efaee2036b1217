"""Metrics as plain dicts, in which what is undefined is None and has its reason."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Metrics = dict[str, Any]

Z_95 = 1.959963984540054


@dataclass(frozen=True)
class Undefined:
    reason: str


NO_WEIGHT = Undefined("no row has any weight")
NO_CLICK = Undefined("there is no click")
ONLY_CLICKS = Undefined("every row is a click")
NO_PROBABILITY = Undefined("the scores are margins, not probabilities; see `ctrlr calibrate`")


def settled(metrics: Mapping[str, Any]) -> Metrics:
    """None in place of each `Undefined`, and the reasons under "undefined"."""
    reasons = {key: value.reason for key, value in metrics.items() if isinstance(value, Undefined)}
    values = {key: None if key in reasons else value for key, value in metrics.items()}
    return {**values, "undefined": reasons}


def ratio(part: float, whole: float, otherwise: Undefined) -> float | Undefined:
    return float(part / whole) if whole > 0 else otherwise


def interval(centre: float, variance: float) -> list[float]:
    """The normal 95% interval. Rounding may have left a variance of zero just below it."""
    reach = Z_95 * math.sqrt(max(variance, 0.0))
    return [centre - reach, centre + reach]


def whole_if_possible(weight: float) -> float:
    """A sum of whole weights is a count, and should print as one."""
    return int(weight) if weight.is_integer() and weight < 2**53 else weight
