"""A rising map from a model's margins to logits that match the observed click rates."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ctrlr import limits
from ctrlr.errors import ModelError
from ctrlr.runtime.arrays import Array

_LARGEST = 1e300


@dataclass(frozen=True)
class Calibration:
    """Platt: `slope · margin + intercept`.

    Isotonic: straight lines through the knots (`margins[i]`, `logits[i]`), of which there are at
    least two, and level beyond the first and the last. `margins` ascend strictly.
    """

    method: str
    slope: float = 1.0
    intercept: float = 0.0
    margins: tuple[float, ...] = ()
    logits: tuple[float, ...] = ()

    def apply(self, margins: Array | float) -> Any:
        if self.method == "platt":
            return self.slope * margins + self.intercept
        return np.interp(margins, self.margins, self.logits)

    def for_margins_moved_by(self, shift: float) -> "Calibration":
        knots = tuple(margin + shift for margin in self.margins)
        return replace(self, intercept=self.intercept - self.slope * shift, margins=knots)

    def stored(self) -> dict[str, Any]:
        if self.method == "platt":
            return {"method": self.method, "slope": self.slope, "intercept": self.intercept}
        return {"method": self.method, "margins": list(self.margins), "logits": list(self.logits)}

    @classmethod
    def from_stored(cls, stored: Any) -> "Calibration":
        method = stored.get("method") if isinstance(stored, Mapping) else None
        if method == "platt":
            slope, intercept = _numbers([stored.get("slope"), stored.get("intercept")])
            return cls(method, slope, intercept)
        if method != "isotonic":
            raise ModelError("its calibration is of no known method.")
        margins, logits = _numbers(stored.get("margins")), _numbers(stored.get("logits"))
        if (
            len(margins) != len(logits)
            or any(low >= high for low, high in itertools.pairwise(margins))
            or any(low > high for low, high in itertools.pairwise(logits))
        ):
            raise ModelError("the knots of its calibration do not ascend.")
        return cls(method, margins=margins, logits=logits)


def _numbers(values: Any) -> tuple[float, ...]:
    if (
        not isinstance(values, list)
        or not 2 <= len(values) <= limits.CALIBRATION_KNOTS
        or not all(type(value) in (int, float) and abs(value) < _LARGEST for value in values)
    ):
        raise ModelError("its calibration does not hold the finite numbers that it should.")
    return tuple(map(float, values))
