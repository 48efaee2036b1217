import numpy as np
import pytest
from scipy.special import expit, softmax

from ctrlr.data import windows
from ctrlr.models.linear import LinearSpec
from tests.rows import by_index, click_rows, dense, fit, log_loss, margins, write_rows

WIDTH = 25
GRADIENTS = {
    "logistic": lambda m, y: expit(m) - y[:, None],
    "squared": lambda m, y: m - y[:, None],
    "hinge": lambda m, y: ((2 * y[:, None] - 1) * m <= 1) * (1 - 2 * y[:, None]),
    "softmax": lambda m, y: softmax(m, axis=1) - np.eye(m.shape[1])[y],
}


def naive_sgd(x, labels, weights, loss, size, rate, l2, epochs):
    outputs = labels.max() + 1 if loss == "softmax" else 1
    w, bias = np.zeros((x.shape[1], outputs)), np.zeros(outputs)
    for start in list(range(0, len(x), size)) * epochs:
        batch = slice(start, start + size)
        grads = GRADIENTS[loss](x[batch] @ w + bias, labels[batch]) * weights[batch, None]
        w = (1 - rate * l2) * w - rate * x[batch].T @ grads / len(grads)
        bias -= rate * grads.mean(axis=0)
    return w, bias


@pytest.mark.parametrize(
    ("loss", "count", "size"),
    [*((loss, 500, 48) for loss in GRADIENTS), ("logistic", 500, "all"), ("softmax", 20_000, 9000)],
)
def test_sgd_steps_by_the_mean_gradient_across_windows(loss, count, size, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_ROWS", count * 7 // 20)
    labels, rows = click_rows(count, real=True)
    if loss == "softmax":
        labels[5::7] = 2
    weights = 1 + np.arange(count) % 3
    path = write_rows("a.svm", map("{}:{}".format, labels, weights), rows)
    options = {"optimizer": "sgd", "lr": 0.2, "l2": 0.05, "epochs": 3, "shuffle": False}
    model = fit(path, loss=loss, batch_size=size, weighted=True, **options)
    size = count if size == "all" else size
    w, bias = naive_sgd(dense(rows, WIDTH), labels, weights, loss, size, 0.2, 0.05, 3)
    learned = model.parameters.weights()
    np.testing.assert_allclose(by_index(model, learned, WIDTH), w, atol=2e-5)
    np.testing.assert_allclose(learned[1], bias, atol=2e-5)


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
def test_batches_of_one_row_equal_learning_row_by_row(optimizer, monkeypatch):
    path = write_rows("a.svm", *click_rows(300, real=True))
    options = {"optimizer": optimizer, "lr": 0.1, "l2": 0.01, "epochs": 2}
    by_row = margins(fit(path, **options), path)
    assert (margins(fit(path, batch_size=1, **options), path) == by_row).all()
    monkeypatch.setattr(LinearSpec, "in_batches", lambda *_: True)
    np.testing.assert_allclose(margins(fit(path, batch_size=1, **options), path), by_row, atol=1e-5)


def test_a_class_may_first_appear_in_the_middle_of_a_batch(monkeypatch, write):
    monkeypatch.setattr(windows, "WINDOW_ROWS", 2)
    path = write("a.svm", "5 1:1\n7 2:1\n3 3:1\n7 2:1\n")
    model = fit(path, loss="softmax", optimizer="sgd", batch_size="all", lr=1, l2=0, epochs=1)
    assert model.classes == (3, 5, 7)
    assert model.parameters.weights()[2:].argmax(axis=1).tolist() == [1, 2, 0]


def test_threads_change_no_bit():
    path = write_rows("a.svm", *click_rows(30_000))
    one, five = (fit(path, batch_size=20_000, epochs=3, threads=n) for n in (1, 5))
    assert one.parameters.table.tobytes() == five.parameters.table.tobytes()
    assert one.history == five.history


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
@pytest.mark.parametrize("size", [32, "all"])
def test_picked_rates_come_near_the_optimum(optimizer, size):
    labels, rows = click_rows(8000)
    path = write_rows("a.svm", labels, rows)
    best = log_loss(labels, margins(fit(path, optimizer="lbfgs"), path))
    model = fit(path, optimizer=optimizer, batch_size=size)
    assert log_loss(labels, margins(model, path)) < best + 0.008


@pytest.mark.parametrize(
    "flags", ["--checkpoint-every 100", "--l2-mode touched", "--optimizer ftrl"]
)
def test_what_needs_single_rows_is_refused_by_name(ctrlr, write, flags):
    line = f"train {write('a.svm', 'unreadable')} -o m --batch-size 8 {flags}"
    assert flags.split()[0] in ctrlr(*line.split(), status=2).err
