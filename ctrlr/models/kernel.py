"""Kernel ridge regression: bias + Σ coefficient · k(x, landmark)."""

from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from ctrlr.config.train import TrainOptions
from ctrlr.data.feature_map import BIAS
from ctrlr.data.windows import Rows, Spool, Window
from ctrlr.errors import ModelError
from ctrlr.losses.base import LossSpec
from ctrlr.models.base import NO_VARIANCES, Least, ModelSpec
from ctrlr.models.parameters import Parameters
from ctrlr.optim import exact
from ctrlr.optim.base import Candidate, Grid, OptimizerSpec, Rates, rounded
from ctrlr.optim.exact import matrix_of
from ctrlr.optim.objective import check_memory
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.progress import Progress
from ctrlr.runtime.randomness import permutation
from ctrlr.runtime.threads import ordered_map

_PICKING_ROWS = 600
_CELLS_AT_ONCE = 1 << 21
_BYTES_PER_LANDMARK_PAIR = 50
# A kernel model's own arrays: its landmarks as CSR rows by slot, and a coefficient for each.
_TYPES = {
    "landmark_values": np.float32,
    "landmark_slots": np.uint32,
    "landmark_offsets": np.int64,
    "coefficients": np.float64,
}


def _squared_lengths(matrix: Any) -> Array:
    """Entry by entry: features never seen in training share a column, but each counts."""
    squares = scipy.sparse.csr_array((matrix.data**2, matrix.indices, matrix.indptr), matrix.shape)
    lengths: Array = squares.sum(axis=1)
    return lengths


class Kernel:
    """k(x, landmark), for options whose `gamma` is picked and landmarks that are CSR rows."""

    def __init__(self, options: TrainOptions, landmarks: Any) -> None:
        self._options, self._lengths = options, _squared_lengths(landmarks)
        mostly_filled = landmarks.nnz * 8 > np.prod(landmarks.shape)
        self._columns = landmarks.T.toarray(order="C") if mostly_filled else landmarks.T.tocsr()

    def of(self, matrix: Any) -> Array:
        """[rows, landmarks]"""
        options, products = self._options, matrix @ self._columns
        values: Array = products if isinstance(products, np.ndarray) else products.toarray()
        if options.kernel == "linear":
            return values
        assert options.gamma is not None
        if options.kernel == "poly":
            with np.errstate(over="ignore"):  # callers check what they make of it
                return (options.gamma * values + 1) ** options.degree
        values *= 2
        values -= self._lengths
        values -= _squared_lengths(matrix)[:, None]
        values *= options.gamma
        return np.exp(np.minimum(values, 0, out=values), out=values)

    def pieces(self, row_count: int) -> Iterator[slice]:
        """Runs of rows that are few enough to go through `of` at once."""
        step = max(1, _CELLS_AT_ONCE // len(self._lengths))
        return (slice(start, start + step) for start in range(0, row_count, step))


def _finite(values: Array) -> Array:
    if not np.isfinite(values).all():
        raise ModelError("The kernel overflows. Lower --gamma or --degree, or rescale the data.")
    return values


def _sample(
    spool: Spool[Window], slot_count: int, count: int, seed: int
) -> tuple[Any, Array, Array]:
    """Landmarks drawn evenly from all rows, with their labels and weights."""
    chosen = np.sort(np.random.default_rng(seed).choice(spool.row_count, count, False))
    matrices, labels, weights = [], [], []
    for window in spool:
        here, chosen = chosen[chosen < len(window)], chosen[chosen >= len(window)] - len(window)
        matrices.append(matrix_of(window.rows, slot_count)[here])
        labels.append(window.rows.labels[here])
        weights.append(window.rows.weights[here])
    landmarks = scipy.sparse.vstack(matrices, format="csr")
    return landmarks, np.concatenate(labels), np.concatenate(weights, dtype=np.float64)


def _solve(matrix: Array, penalty: float, right: Array) -> Any:
    """(matrix + penalty)⁻¹ · right, for a positive semi-definite matrix, which is overwritten."""
    negligible = penalty <= 1e-14 * matrix.trace()
    matrix.flat[:: len(matrix) + 1] += penalty
    if negligible:
        return scipy.linalg.pinvh(matrix) @ right
    return scipy.linalg.cho_solve(scipy.linalg.cho_factor(matrix, overwrite_a=True), right)


def _exactly(
    among: Array, labels: Array, weights: Array, penalty: float, bias: bool
) -> tuple[Array, float]:
    roots, mean = np.sqrt(weights), np.average(labels, weights=weights) * bias
    matrix = among
    if bias:  # the kernel of features whose weighted mean is 0
        means = among @ weights / weights.sum()
        matrix = among - means - means[:, None] + means @ weights / weights.sum()
    matrix = matrix * roots * roots[:, None]
    coefficients = roots * _solve(matrix, penalty, roots * (labels - mean))
    coefficients -= bias * coefficients.sum() * weights / weights.sum()
    return coefficients, bias * float(mean - np.average(among @ coefficients, weights=weights))


def _products(
    kernel: Kernel, spool: Spool[Window], slot_count: int, threads: int, progress: Progress
) -> Array:
    """The weighted sums of products among the columns k(x, each landmark), 1 and y."""

    def pieces() -> Any:
        for window in spool:
            matrix, rows = matrix_of(window.rows, slot_count), window.rows
            for piece in kernel.pieces(len(window)):
                yield matrix[piece], rows.labels[piece], rows.weights[piece]

    def share(piece: tuple[Any, Array, Array]) -> tuple[int, Array]:
        matrix, labels, weights = piece
        columns = np.column_stack((kernel.of(matrix), np.ones(len(labels)), labels))
        with np.errstate(all="ignore"):
            columns *= np.sqrt(weights, dtype=np.float64)[:, None]
            return len(labels), columns.T @ columns

    shares = ordered_map(share, pieces(), threads, ahead=threads)
    done, products = next(shares)
    for rows, part in shares:
        done, products = done + rows, np.add(products, part, out=products)
        progress("solving", done, done / spool.row_count)
    return products


def _by_nystroem(
    among: Array, products: Array, penalty: float, bias: bool
) -> tuple[Array, float, float]:
    """Ridge regression on the features k(x, landmarks) · among^(−½). Also gives the mean loss."""
    values, vectors = scipy.linalg.eigh(among, driver="evd")
    # The products square the condition number, so weaker directions are lost in their rounding.
    kept = values > 1e-10 * values[-1]
    whitening = vectors[:, kept] / np.sqrt(values[kept])
    whole = products[-2, -2]
    means = products[-2] / whole * bias
    products -= whole * np.outer(means, means)
    gram, right = whitening.T @ products[:-2, :-2] @ whitening, products[-1, :-2] @ whitening
    strengths, directions = scipy.linalg.eigh(gram, driver="evd")
    strong = strengths > 1e-14 * strengths.max(initial=0)
    strengths, directions = strengths[strong], directions[:, strong]
    along = right @ directions
    weights = along / (strengths + penalty)
    coefficients = whitening @ (directions @ weights)
    squares = products[-1, -1] - weights @ (2 * along - strengths * weights)
    return coefficients, float(means[-1] - means[:-2] @ coefficients), max(squares / whole, 0) / 2


def _left_out(among: Array, labels: Array, bias: bool, given: float | None) -> tuple[float, float]:
    """The least leave-one-out error over a ladder of penalties, and the penalty that gives it."""
    size = float(among.diagonal().mean()) or 1.0
    # A large constant feature stands in for the bias: next to it the penalty is nothing.
    values, vectors = scipy.linalg.eigh(among + 100 * size * bias, driver="evd")
    penalties = size * 0.5 ** np.arange(-4, 21) if given is None else np.array([given])
    inverses = 1 / (values.clip(0)[:, None] + penalties.clip(1e-10 * size))
    along = (labels - bias * labels.mean()) @ vectors
    errors = np.square(vectors @ (along[:, None] * inverses) / (vectors**2 @ inverses)).mean(axis=0)
    return float(errors.min()), float(penalties[errors.argmin()])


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

    def pick(self, options: TrainOptions, window: Window, least: Least) -> Candidate:
        """What is open of γ and λ, by the exact leave-one-out error on a sample of the window."""
        rows = window.rows
        chosen = permutation(len(window), options.seed)[:_PICKING_ROWS]
        sample, labels = matrix_of(rows, window.slot_count)[chosen], rows.labels[chosen]
        gammas = [options.gamma]
        if options.gamma is None and options.kernel != "linear":
            typical = _squared_lengths(sample).mean()
            if options.kernel == "rbf":  # the mean squared distance between two rows
                typical = 2 * (typical - np.square(sample.mean(axis=0)).sum())
            gammas = [rounded(step / (typical if typical > 0 else 1)) for step in (1, 0.25, 4, 16)]
        weight = float(rows.weights.mean(dtype=np.float64)) or 1.0
        given = None
        if options.l2 is not None or options.l2_sum is not None:
            given = Rates.at(options, 0, len(window)).l2 * len(window) / weight
            if len(gammas) == 1:
                return {}

        penalties = {}

        def leave_one_out(candidate: Candidate) -> float:
            among = _finite(Kernel(options.replace(**candidate), sample).of(sample))
            error, penalties[candidate["gamma"]] = _left_out(among, labels, options.bias, given)
            return error

        best = least(leave_one_out, [{"gamma": gamma} for gamma in gammas])
        picked = dict(best) if len(gammas) > 1 else {}
        if given is None:
            picked["l2_sum"] = rounded(penalties[best["gamma"]] * weight)
        return picked

    def fit(
        self, parameters: Parameters, spool: Spool[Window], threads: int, progress: Progress
    ) -> float:
        options, rows, slot_count = parameters.options, spool.row_count, parameters.slot_count
        count, penalty = min(rows, options.landmarks), Rates.at(options, 0, rows).l2 * rows
        check_memory(_BYTES_PER_LANDMARK_PAIR * count**2, "Lower --landmarks.")
        landmarks, labels, weights = _sample(spool, slot_count, count, options.seed)
        kernel = Kernel(options, landmarks)
        among = _finite(kernel.of(landmarks))
        if count == rows:
            coefficients, bias = _exactly(among, labels, weights, penalty, options.bias)
            errors = among @ coefficients + bias - labels
            loss = float(np.average(errors**2, weights=weights)) / 2
        else:
            products = _finite(_products(kernel, spool, slot_count, threads, progress))
            coefficients, bias, loss = _by_nystroem(among, products, penalty, options.bias)
        parameters.table[BIAS, 0] = bias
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
        kernel, matrix = Kernel(parameters.options, landmarks), matrix_of(rows, shape[1])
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
