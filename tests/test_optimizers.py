"""Each optimizer in the lazy, compiled loop against a dense loop in numpy."""

import numpy as np
import pytest
from scipy.optimize import brentq

from tests.rows import by_index, click_rows, dense, fit, margins, write_rows

FIELDS, VALUES = 11, 5
WIDTH = FIELDS * VALUES + 1
PENALISED = np.arange(WIDTH) > 0  # column 0 stands for the bias


def sigmoid(margin):
    return 1 / (1 + np.exp(-margin))


GRADIENTS = {
    "logistic": lambda margin, y: sigmoid(margin) - y,
    "squared": lambda margin, y: margin - y,
    "hinge": lambda margin, y: (1 - 2 * y) * ((2 * y - 1) * margin <= 1),
    "perceptron": lambda margin, y: (1 - 2 * y) * ((2 * y - 1) * margin <= 0),
}


def prepared(real, count=300):
    labels, rows = click_rows(count, fields=FIELDS, values=VALUES, real=real)
    rows = [row[: 1 + place % FIELDS] for place, row in enumerate(rows)]
    matrix = dense(rows, WIDTH)
    matrix[:, 0] = 1
    return write_rows("rows.svm", labels, rows), matrix, labels


def learned(path, **options):
    model = fit(path, shuffle=False, **options)
    by_slot = model.parameters.weights()
    weights = by_index(model, by_slot, WIDTH)
    weights[0] = by_slot[1]
    return weights.squeeze()


@pytest.mark.parametrize("loss", GRADIENTS)
@pytest.mark.parametrize("mode", ["lazy", "touched"])
def test_sgd(loss, mode):
    path, matrix, labels = prepared(real=True)
    w = np.zeros(WIDTH)
    for epoch in range(3):
        rate = 0.07 / (1 + 0.5 * epoch)
        for x, y in zip(matrix, labels, strict=True):
            decaying = PENALISED & ((x != 0) | (mode == "lazy"))
            w = (1 - rate * 0.03 * decaying) * w - rate * GRADIENTS[loss](w @ x, y) * x
    options = {"lr": 0.07, "l2": 0.03, "lr_decay": 0.5, "epochs": 3, "l2_mode": mode, "loss": loss}
    assert learned(path, optimizer="sgd", **options) == pytest.approx(w, abs=2e-5)


@pytest.mark.parametrize(("mode", "expected"), [("lazy", 0.05 * 0.95**3), ("touched", 0.05)])
def test_the_decay_of_an_idle_weight(write, mode, expected):
    path = write("rows.svm", "1 1:1\n" + "0 2:1\n" * 3)
    weights = learned(path, optimizer="sgd", lr=0.1, l2=0.5, bias=False, l2_mode=mode)
    assert weights[:2] == pytest.approx([0, expected], rel=1e-6)


@pytest.mark.parametrize("mode", ["lazy", "touched"])
def test_adagrad_with_its_scales(mode):
    path, matrix, labels = prepared(real=True)
    w, squares, scale = np.zeros(WIDTH), np.zeros(WIDTH), np.full(WIDTH, 1e-15)
    for x, y in zip(matrix, labels, strict=True):
        ratio = scale / np.maximum(scale, np.abs(x))
        w, squares, scale = w * ratio, squares * ratio**2, scale / ratio
        gradient = (sigmoid(w @ x) - y) * x
        squares += (gradient / scale) ** 2
        rate = 0.2 / np.sqrt(1 + squares) / scale**2
        rate[0] *= 1 + 30 / np.sqrt(1 + squares[0])
        decaying = PENALISED & ((x != 0) | (mode == "lazy"))
        w = np.exp(-0.01 * rate * decaying) * (w - rate * gradient)
    assert learned(path, lr=0.2, l2=0.01, l2_mode=mode) == pytest.approx(w, abs=2e-5)


def test_ftrl():
    path, matrix, labels = prepared(real=False)
    z, n = np.zeros(WIDTH), np.zeros(WIDTH)

    def weights(steps):
        excess = np.maximum(np.abs(z) - 0.005 * steps * PENALISED, 0)
        return -np.sign(z) * excess / ((1 + np.sqrt(n)) / 0.3 + 0.01 * steps * PENALISED)

    for steps, (x, y) in enumerate(zip(matrix, labels, strict=True)):
        w = weights(steps)
        gradient = (sigmoid(w @ x) - y) * x
        z += gradient - (np.sqrt(n + gradient**2) - np.sqrt(n)) / 0.3 * w
        n += gradient**2
    found = learned(path, optimizer="ftrl", lr=0.3, l1=0.005, l2=0.01)
    assert found == pytest.approx(weights(len(labels)), abs=2e-5)
    assert 5 < np.count_nonzero(found) < WIDTH - 5


def test_bayes():
    path, matrix, labels = prepared(real=False)
    w, v = np.zeros(WIDTH), np.where(PENALISED, 0.2, 4.0)
    for x, y in zip(matrix, labels, strict=True):
        k = 1 / np.sqrt(1 + np.pi / 8 * v @ x**2)
        p = sigmoid(k * w @ x)
        w = w + v * x * k * (y - p)
        v = v / (1 + v * x**2 * k**2 * p * (1 - p))
    model = fit(path, optimizer="bayes", prior_variance=0.2, shuffle=False)
    expected = matrix @ w / np.sqrt(1 + np.pi / 8 * matrix**2 @ v)
    assert margins(model, path) == pytest.approx(expected, abs=2e-5)


def test_newton():
    path, matrix, labels = prepared(real=False)
    w, curvatures, precisions = (
        np.zeros(WIDTH),
        np.zeros(WIDTH),
        np.where(PENALISED, 1 / 0.05, 0.25),
    )
    w[0] = np.log((labels.sum() + 0.5) / ((1 - labels).sum() + 0.5))
    for x, y in zip(matrix, labels, strict=True):
        moves = (1 + 0.1 * np.sqrt(curvatures)) / (precisions + curvatures) * x
        p, reach = sigmoid(w @ x), moves @ x
        damping = 1 / (1 + p * (1 - p) * reach)
        gradient, curvature = (p - y) * damping, p * (1 - p) * damping
        if abs(gradient) * reach > 1:
            shift = brentq(lambda s, m=w @ x, y=y, r=reach: s + r * (sigmoid(m + s) - y), -50, 50)
            p = sigmoid(w @ x + shift)
            gradient, curvature = p - y, p * (1 - p) / (1 + p * (1 - p) * reach)
        w -= gradient * moves
        curvatures += curvature * x / (1 - curvature * moves * x)
    found = learned(path, optimizer="newton", lr=0.1, prior_variance=0.05)
    assert found == pytest.approx(w, abs=2e-4)


def test_softmax_with_any_labels():
    path, matrix, _ = prepared(real=True)
    places = np.random.default_rng(0).integers(3, size=len(matrix))
    with open(path) as file:
        lines = [f"{(-7, 0, 2**40)[c]}{line[1:]}" for c, line in zip(places, file, strict=True)]
    with open(path, "w") as file:
        file.writelines(lines)
    w = np.zeros((WIDTH, 3))
    for x, place in zip(matrix, places, strict=True):
        grads = np.exp(x @ w) / np.exp(x @ w).sum() - np.eye(3)[place]
        w = (1 - 0.1 * 0.02 * PENALISED[:, None]) * w - 0.1 * np.outer(x, grads)
    found = learned(path, optimizer="sgd", loss="softmax", lr=0.1, l2=0.02)
    assert found == pytest.approx(w, abs=2e-5)


def test_row_weights_and_the_positive_weight_multiply_the_gradient():
    path, matrix, labels = prepared(real=False)
    row_weights = np.arange(len(labels)) % 4 / 2
    with open(path) as file:
        lines = [f"{line[0]}:{c}{line[1:]}" for c, line in zip(row_weights, file, strict=True)]
    with open(path, "w") as file:
        file.writelines(lines)
    w = np.zeros(WIDTH)
    for x, y, c in zip(matrix, labels, row_weights, strict=True):
        w -= 0.05 * c * (3 if y else 1) * (sigmoid(w @ x) - y) * x
    found = learned(path, optimizer="sgd", lr=0.05, l2=0, weighted=True, positive_weight=3)
    assert found == pytest.approx(w, abs=2e-5)
