import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file, load_digits
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge

from ctrlr.data import windows
from ctrlr.errors import ModelError
from ctrlr.persistence.model_file import load_model, save_model
from tests.rows import click_rows, dense, fit, margins, write_rows


def saved(name, x, y):
    dump_svmlight_file(x, y, name, zero_based=False)
    return name


def wave(count, seed=0):
    random = np.random.default_rng(seed)
    x = random.uniform(-3, 3, (count, 2)).round(3)
    return x, np.sin(x[:, 0]) * x[:, 1] + 0.1 * random.normal(size=count)


@pytest.mark.parametrize(
    "shape",
    [
        {"kernel": "rbf", "gamma": 1e-3},
        {"kernel": "poly", "gamma": 1e-3, "degree": 2},
        {"kernel": "linear"},
    ],
)
def test_a_saved_model_predicts_as_kernel_ridge(ctrlr, shape):
    x, y = load_digits(return_X_y=True)  # some pixels are first lit after the rows trained on
    flags = [word for name, value in shape.items() for word in (f"--{name}", value)]
    ctrlr(
        "train",
        saved("a.svm", x[:200], y[:200]),
        "--model",
        "kernel",
        "--l2",
        1e-3,
        *flags,
        "-o",
        "m",
    )
    expected = KernelRidge(alpha=0.2, **shape).fit(x[:200], y[:200]).predict(x)
    ours = np.array(ctrlr("predict", "m", saved("b.svm", x, y)).out.split(), float)
    np.testing.assert_allclose(ours, expected, atol=1e-5)
    rmse = np.sqrt(np.mean((expected - y) ** 2))
    assert ctrlr("eval", "m", "b.svm", "--json").json["rmse"] == pytest.approx(rmse)


def test_sparse_weighted_rows_match_kernel_ridge():
    labels, rows = click_rows(150, values=40)
    weights, x = np.arange(150) % 4, dense(rows, 161)
    path = write_rows("a.svm", map("{}:{}".format, labels, weights), rows)
    model = fit(path, model="kernel", gamma=0.2, l2_sum=0.5, weighted=True)
    peer = KernelRidge(alpha=0.5, kernel="rbf", gamma=0.2).fit(x, labels, weights)
    np.testing.assert_allclose(margins(model, path, weighted=True), peer.predict(x), atol=1e-8)


@pytest.mark.parametrize("landmarks", [300, 20])
@pytest.mark.parametrize("bias", [True, False])
def test_the_linear_kernel_is_ridge_once_landmarks_span_the_features(landmarks, bias):
    x, y = wave(300)
    path = saved("a.svm", x + 1, y + 9)
    model = fit(path, model="kernel", kernel="linear", l2_sum=30, landmarks=landmarks, bias=bias)
    expected = Ridge(30, fit_intercept=bias).fit(x + 1, y + 9).predict(x + 1)
    np.testing.assert_allclose(margins(model, path), expected, atol=1e-5)
    loss = np.mean((expected - y - 9) ** 2) / 2
    assert model.history.epochs[0]["train_loss"] == pytest.approx(loss, rel=1e-5)


def test_nystroem_says_so_and_comes_near_the_exact_model(ctrlr, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_ROWS", 128)
    x, y = wave(900)
    order = x[:, 0].argsort()  # so that landmarks from the first rows alone would not do
    line = [
        "train",
        saved("a.svm", x[order], y[order]),
        "--model",
        "kernel",
        "--gamma",
        0.3,
        "--l2",
        1e-4,
    ]
    assert "Nyström" not in ctrlr(*line, "-o", "exact").err
    for threads in (1, 3):
        assert (
            "Nyström" in ctrlr(*line, "--landmarks", 150, "--threads", threads, "-o", threads).err
        )
    exact, one, three = (margins(load_model(name), "a.svm") for name in ("exact", "1", "3"))
    np.testing.assert_allclose(one, exact, atol=0.01)
    assert (one == three).all()


def test_picked_options_come_near_the_noise():
    model = fit(saved("a.svm", *wave(500)), model="kernel")
    x, y = wave(500, seed=1)
    assert model.history.picked == ["gamma", "l2_sum"]
    assert np.sqrt(np.mean((margins(model, saved("b.svm", x, y)) - y) ** 2)) < 0.13


def test_repeated_rows_without_a_penalty_are_averaged(write):
    path = write("a.svm", "1 1:1\n3 1:1\n5 2:1\n")
    np.testing.assert_allclose(margins(fit(path, model="kernel", l2=0), path), [2, 2, 5])


def test_resuming_is_refused(ctrlr, write):
    ctrlr("train", write("a.svm", "1 1:1\n"), "--model", "kernel", "-o", "m")
    assert "Train it anew" in ctrlr("train", "a.svm", "--resume", "m", "-o", "n", status=2).err


def test_landmarks_that_overrun_their_arrays_are_refused(write):
    model = fit(write("a.svm", "1 1:1\n2 2:1\n"), model="kernel")
    model.parameters.arrays["landmark_offsets"][1] = 99
    save_model(model, "m")
    with pytest.raises(ModelError, match="landmarks"):
        load_model("m")
