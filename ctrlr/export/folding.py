"""The sampling correction and Platt's line, worked into a model's own numbers."""

import dataclasses
import math

import numpy as np

from ctrlr.errors import ModelError
from ctrlr.inference.coefficients import Coefficients
from ctrlr.models.trained import TrainedModel


def folded(model: TrainedModel) -> tuple[Coefficients, float]:
    """The coefficients in use, and what is left to add after a Bayesian model's shrinkage.

    Isotonic calibration is no straight line, and is left to the caller.
    """
    numbers, calibration = Coefficients.in_use(model), model.calibration
    slope, offset = 1.0, model.sampling_shift
    if calibration is not None and calibration.method == "platt":
        slope, offset = calibration.slope, calibration.slope * offset + calibration.intercept
    if slope < 0 and numbers.vectors.size:
        raise ModelError("Factors cannot express a falling calibration. Use --format onnx.")
    bias = slope * numbers.bias
    if not numbers.variances.shape[1]:
        bias, offset = bias + offset, 0.0
    if slope != 1:
        numbers = dataclasses.replace(
            numbers,
            weights=np.float64(slope) * numbers.weights,
            vectors=math.sqrt(abs(slope)) * numbers.vectors,
        )
    return dataclasses.replace(numbers, bias=bias), offset
