"""Which numbers are labels. The LibSVM kernel alone has a copy of these rules, for speed."""

import math

import numpy as np

from ctrlr.config.common import ReadOptions
from ctrlr.data.block import Labels, Needs
from ctrlr.errors import UsageError, quoted
from ctrlr.runtime.arrays import Array


def as_labels(numbers: Array, kind: Labels, positive: float = math.nan) -> Array:
    """float64, with NaN where a number is no label of this kind.

    Binary labels come out as 0 or 1. `positive` is the label of a click, if the user named one.
    """
    if kind is Labels.BINARY and not math.isnan(positive):
        return np.where(np.isnan(numbers), np.nan, numbers == positive)
    if kind is Labels.BINARY:
        return np.where((np.abs(numbers) == 1) | (numbers == 0), numbers == 1, np.nan)
    if kind is Labels.CLASS:
        whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2.0**53)
        return np.where(whole, numbers, np.nan)
    return np.where(np.abs(numbers) < 3.4e38, numbers, np.nan)


def positive_number(label: str | None, advice: str = "") -> float:
    """--positive-label for a format whose labels are numbers: NaN when it is not given."""
    if label is None:
        return math.nan
    try:
        if math.isfinite(number := float(label)):
            return number
    except ValueError:
        pass
    cause = f"--positive-label: {quoted(label)} is not a number, as these labels are."
    raise UsageError(f"{cause} {advice}".rstrip())


def require_labels(options: ReadOptions, needs: Needs) -> None:
    if options.no_labels and needs.labels is not Labels.IGNORED:
        raise UsageError("This needs labels, so --no-labels cannot be used.")
