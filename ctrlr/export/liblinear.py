"""LIBLINEAR's model file: a short header, then a line for each index from 1, then the bias."""

import logging

import numpy as np

from ctrlr import limits
from ctrlr.data.block import Labels
from ctrlr.errors import ModelError
from ctrlr.export.description import caps_among, folded
from ctrlr.export.formats import ExportSpec
from ctrlr.inference.coefficients import Coefficients
from ctrlr.io.numerals import format_numbers
from ctrlr.losses.base import IDENTITY, SIGMOID, SOFTMAX
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.files import atomic_output
from ctrlr.runtime.outputs import starting

log = logging.getLogger(__name__)

_NUMBERS_AT_ONCE = 1 << 18


def write(model: TrainedModel, path: str) -> int:
    numbers, _ = folded(model)
    highest = int(numbers.indices.max(initial=1))
    if lacking := _beyond_liblinear(model, numbers, highest):
        raise ModelError(f"--format liblinear cannot express {lacking}. Use --format onnx or tsv.")
    if len(model.classes) > 2:
        log.warning("LIBLINEAR has no softmax: it will give classes and margins, no probabilities.")
    if caps := caps_among(model, numbers.indices):
        title = model.encoder.title if model.encoder else "feature {}".format
        named = ", ".join(f"{title(index)} at {caps[index]:g}" for index in list(caps)[:3])
        log.warning(
            "LIBLINEAR cannot cap values, and the model caps %s. Rows past a cap will not score as "
            "in ctrlr. Use --format onnx or tsv, or train with --no-cap-outliers.",
            named + f" and {len(caps) - 3:,} more" * (len(caps) > 3),
        )
    if numbers.unseen.any():
        log.info("LIBLINEAR gives unseen values no effect, unlike --format onnx and tsv.")
    indices, step = numbers.indices.astype(np.int64), _NUMBERS_AT_ONCE // len(numbers.bias)
    with atomic_output(path) as file:
        file.write(f"{_solver(model)}\nnr_feature {highest}\nbias 1\nw\n".encode())
        for first in range(1, highest + 1, step):
            lines = np.zeros((min(step, highest + 1 - first), len(numbers.bias)))
            held = slice(*indices.searchsorted([first, first + step]))
            lines[indices[held] - first] = numbers.weights[held]
            file.write(_as_text(lines))
        file.write(_as_text(numbers.bias[None]))
    return len(indices)


def _beyond_liblinear(model: TrainedModel, numbers: Coefficients, highest: int) -> str | None:
    if model.link not in (IDENTITY, SIGMOID, SOFTMAX):
        return f"the scores of --loss {model.options.loss}"
    if model.optimizer.has_variance:
        return f"the variances of --optimizer {model.options.optimizer}, which shrink each margin"
    if model.calibration is not None and model.calibration.method != "platt":
        return f"{model.calibration.method} calibration, only platt"
    if 0 in numbers.indices[:1]:
        return "a weight for feature 0, as its indices start at 1"
    if highest * len(numbers.bias) > limits.LIBLINEAR_WEIGHTS:
        return (
            f"feature {highest:,}: it stores a weight for every index below, and the limit is "
            f"{limits.LIBLINEAR_WEIGHTS:,} weights"
        )
    if (label := max(model.classes, key=abs, default=0)) not in range(-(1 << 31), 1 << 31):
        return f"the class {label}, as its labels have 32 bits"
    return None


def _solver(model: TrainedModel) -> str:
    """The lines that tell LIBLINEAR what the margins mean."""
    if model.loss.labels is Labels.REAL:
        return "solver_type L2R_L2LOSS_SVR\nnr_class 2"
    labels = model.classes or (1, 0)
    if len(labels) != 2:
        solver = "MCSVM_CS"
    else:
        solver = "L2R_LR" if model.gives_probabilities else "L2R_L1LOSS_SVC_DUAL"
    return f"solver_type {solver}\nnr_class {len(labels)}\nlabel {' '.join(map(str, labels))}"


def _as_text(weights: Array) -> memoryview:
    # Softmax over two classes is the logistic function of their margins' difference.
    return format_numbers(weights[:, 0] - weights[:, 1] if weights.shape[1] == 2 else weights)


SPEC = ExportSpec(
    write,
    lambda model: model.spec.additive and not model.spec.has_embeddings,
    starting("a LIBLINEAR export", rb"solver_type .*\nbias 1\nw\n"),
)
