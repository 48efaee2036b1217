"""Kernel ridge regression: bias + Σ coefficient · k(x, landmark)."""

from types import MappingProxyType

import numpy as np
import scipy.sparse

from ctrlr.config.train import TrainOptions
from ctrlr.data.feature_map import BIAS
from ctrlr.data.matrices import matrix_of
from ctrlr.data.spool import Spool
from ctrlr.data.windows import Rows, Window
from ctrlr.losses.base import LossSpec
from ctrlr.models.base import NO_VARIANCES, ModelSpec
from ctrlr.models.kernel_ridge import Kernel, fit_kernel, pick_kernel
from ctrlr.models.parameters import Parameters
from ctrlr.optim import exact
from ctrlr.optim.base import OptimizerSpec
from ctrlr.optim.search import Candidate, Grid
from ctrlr.optim.solver import check_memory
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.progress import Progress

_BYTES_PER_LANDMARK_PAIR = 50
# A kernel model's own arrays: its landmarks as CSR rows by slot, and a coefficient for each.
_TYPES = {
    "landmark_values": np.float32,
    "landmark_slots": np.uint32,
    "landmark_offsets": np.int64,
    "coefficients": np.float64,
}


class KernelSpec(ModelSpec):
    options = frozenset({"bias", "kernel", "gamma", "degree", "landmarks"})
    implied = MappingProxyType({"loss": "squared", "optimizer": "exact", "bias": False})
    has_weights = exports_onnx = False
    fits_itself = needs_every_feature = True
    arrays_name = "landmarks"

    def takes_loss(self, loss: LossSpec) -> bool:
        return loss.quadratic

    def takes_optimizer(self, optimizer: OptimizerSpec) -> bool:
        return optimizer is exact.SPEC

    def grid(self, options: TrainOptions) -> Grid:
        return {"l2_sum": (0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)}

    def pick(self, options: TrainOptions, window: Window) -> Candidate:
        return pick_kernel(options, window)

    def fit(self, parameters: Parameters, spool: Spool, threads: int, progress: Progress) -> float:
        count = min(spool.row_count, parameters.options.landmarks)
        check_memory(_BYTES_PER_LANDMARK_PAIR * count**2, "Lower --landmarks.")
        landmarks, coefficients, parameters.table[BIAS, 0], loss = fit_kernel(
            parameters.options, spool, parameters.slot_count, threads, progress
        )
        arrays = landmarks.data, landmarks.indices, landmarks.indptr, coefficients
        parameters.arrays = {
            name: array.astype(dtype)
            for (name, dtype), array in zip(_TYPES.items(), arrays, strict=True)
        }
        return loss

    def describe_fit(self, options: TrainOptions, rows: int) -> str | None:
        if rows <= options.landmarks:
            return None
        return (
            f"With {rows:,} rows, more than --landmarks {options.landmarks}, this is a Nyström "
            "approximation."
        )

    def margins(self, parameters: Parameters, rows: Rows, variances: Array = NO_VARIANCES) -> Array:
        values, slots, offsets, coefficients = (parameters.arrays[name] for name in _TYPES)
        shape = len(coefficients), parameters.slot_count
        landmarks = scipy.sparse.csr_array((values.astype(np.float64), slots, offsets), shape)
        kernel, matrix = (
            Kernel(parameters.options, landmarks),
            matrix_of(rows, parameters.slot_count),
        )
        margins = np.full(len(rows.labels), parameters.table[BIAS, 0], np.float64)
        for piece in kernel.pieces(len(margins)):
            with np.errstate(all="ignore"):
                # Not by BLAS, whose rounding of a row depends on the rows around it.
                margins[piece] += (kernel.of(matrix[piece]) * coefficients).sum(axis=1)
        return margins

    def scoring_arrays(self, parameters: Parameters, new_slots: Array) -> dict[str, Array]:
        arrays = parameters.arrays
        return arrays | {"landmark_slots": new_slots[arrays["landmark_slots"]]}

    def stored_arrays_fit(self, parameters: Parameters) -> bool:
        arrays, options = parameters.arrays, parameters.options
        found = {name: (array.dtype, array.ndim) for name, array in arrays.items()}
        if found != {name: (np.dtype(dtype), 1) for name, dtype in _TYPES.items()}:
            return False
        values, slots, offsets, coefficients = (arrays[name] for name in _TYPES)
        return bool(
            len(offsets) == len(coefficients) + 1 > 1
            and offsets[0] == 0
            and offsets[-1] == len(slots) == len(values)
            and (np.diff(offsets) >= 0).all()
            and (slots < parameters.slot_count).all()
            and (options.gamma is not None or options.kernel == "linear")
        )


SPEC = KernelSpec()
