"""With no options, a model is good, however its log was exported."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, dataset
from sklearn.linear_model import LogisticRegression

import ctrlr as api
from ctrlr.data.windows import WINDOW_ROWS
from ctrlr.persistence.model_file import load_model
from tests import planted

LONG = 3 * WINDOW_ROWS  # too many rows for the exact finish


def drawn(rows, seed, rate=0.1, strength=0.6, values=200):
    """Three categories and a rating, and the log odds of a click. No seed changes the effects."""
    random, effects = np.random.default_rng(seed), np.random.default_rng(0).normal(size=(3, values))
    ids, rating = random.zipf(1.3, (3, rows)) % values, random.uniform(0, 5, rows).round(2)
    margins = strength * (np.take_along_axis(effects, ids, 1).sum(0) + rating - 2.5)
    margins += np.log(rate / (1 - rate))
    click = (random.logistic(size=rows) < margins).astype(int)
    return {"click": click, **dict(zip("abc", ids, strict=True)), "rating": rating}, margins


def saved(name, columns):
    csv.write_csv(pa.table(columns), name)
    return name


def trained(ctrlr, columns, *flags):
    """What training said."""
    line = "train", saved("train.csv", columns), "--label", "click", "--real", "rating"
    return ctrlr(*line, *flags, "-o", "m").err


def expected_loss(margins, guess):
    truth, guess = 1 / (1 + np.exp(-margins)), np.clip(guess, 1e-9, 1 - 1e-9)
    return -np.mean(truth * np.log(guess) + (1 - truth) * np.log1p(-guess))


def gain(columns, margins, model="m"):
    """The share of the way from a constant's expected loss to the truth's."""
    truth = 1 / (1 + np.exp(-margins))
    guesses = truth.mean(), api.load(model).predict(pa.table(columns)), truth
    losses = [expected_loss(margins, guess) for guess in guesses]
    return (losses[0] - losses[1]) / max(losses[0] - losses[2], 1e-3 * losses[0])


@pytest.mark.parametrize("seed", range(40))
def test_no_model_is_clearly_worse_than_a_constant(ctrlr, seed):
    random = np.random.default_rng(seed)
    shape = {
        "rate": 10 ** random.uniform(-3, -0.2),
        "strength": random.choice([0, 0.1, 0.6, 2]),
        "values": random.choice([5, 200, 20_000]),
    }
    rows = int(random.choice([300, 3000, 20_000, LONG], p=[0.3, 0.3, 0.25, 0.15]))
    (train, margins), (test, truth) = drawn(rows, seed, **shape), drawn(20_000, 99, **shape)
    scale, flags = 10.0 ** random.integers(-6, 7), []
    train["rating"], test["rating"] = train["rating"] * scale, test["rating"] * scale
    if (weighing := random.integers(3)) == 1:
        train["w"], flags = random.lognormal(random.uniform(-3, 3), 1, rows), ["--weight", "w"]
    elif weighing == 2:
        train["n"], flags = 1 + random.lognormal(3, 2, rows).astype(int), ["--impressions", "n"]
        train["click"] = random.binomial(train["n"], 1 / (1 + np.exp(-margins)))
    order = np.argsort(
        [np.zeros(rows), train["click"], train["a"], margins][random.integers(4)], kind="stable"
    )
    order = [order, np.tile(order, 2), order.repeat(3)][random.integers(3)]
    data = pa.table({name: cells[order] for name, cells in train.items()})
    if random.integers(2):
        test["part"] = test["b"] % 4
        parts = data.append_column("part", pa.array(train["b"][order] % 4))
        how = {"partitioning": ["part"], "partitioning_flavor": "hive", "preserve_order": True}
        dataset.write_dataset(parts, "log", format="csv", **how)
    else:
        csv.write_csv(data, "log")
    said = ctrlr("train", "log", "--label", "click", "--real", "rating", *flags, "-o", "m").err
    # Where nothing can be learned, 0.05% of the loss is as good as a constant.
    if gain(test, truth) <= -0.5 * (shape["strength"] == 0):
        causes = "(not clearly below|no better than|worse than) the base rate|has the same label"
        assert re.search(f"Warning: .*({causes})", said), said
    # Even the constant that the log shows is off by chance, the more so with few clicks.
    weights, shown = train.get("w", np.ones(rows)), train.get("n", 1)
    rate = ((train["click"] * weights).sum() + weights.mean() / 2) / (shown * weights).sum()
    scores = api.load("m").predict(pa.table(test))
    assert expected_loss(truth, scores) < 1.05 * expected_loss(truth, rate) + 3 / rows


@pytest.mark.parametrize("rate", [0.002, 0.3])
def test_a_long_log_gets_nearly_all_that_a_solver_does(ctrlr, rate):
    (train, _), test = drawn(LONG, 1, rate), drawn(20_000, 2, rate)
    assert "Warning" not in trained(ctrlr, train)
    default = gain(*test)
    trained(ctrlr, train, "--optimizer", "lbfgs", "--l2-sum", 5)
    assert default > gain(*test) - 0.03


def test_the_hyperparameters_go_on_adapting_after_a_misleading_start(ctrlr):
    (noise, _), (train, _), test = drawn(LONG, 1, strength=0), drawn(2 * LONG, 2), drawn(20_000, 3)
    assert "not clearly below" in trained(ctrlr, noise)
    timid = load_model("m").options.prior_variance
    trained(ctrlr, train, "--resume", "m")
    assert load_model("m").options.prior_variance > 3 * timid
    assert gain(*test) > 0.9


@pytest.mark.parametrize("shown", [10, 1000, 1_000_000])
def test_a_row_of_weight_n_teaches_about_what_n_rows_do(ctrlr, shown):
    """The solver's optimum is just that of so many single rows."""
    (train, margins), test = drawn(3000, 1, 0.02), drawn(20_000, 2, 0.02)
    train["click"] = np.random.default_rng(0).binomial(shown, 1 / (1 + np.exp(-margins)))
    train["n"], gains = np.full(3000, shown), []
    for flags in (["--epochs", 1], [], ["--optimizer", "lbfgs", "--l2-sum", 3]):
        trained(ctrlr, train, "--impressions", "n", *flags)
        gains.append(gain(*test))
    in_one_pass, default, optimum = gains
    assert in_one_pass > optimum - 0.07 and default > optimum - 0.02


def test_small_data_gets_its_optimum(ctrlr, write):
    rows = write("rows.svm", planted.libsvm(2000))
    assert "exact optimum" in ctrlr("train", rows, "-o", "m").err
    matrix, labels = api.read_libsvm(rows)
    peer = LogisticRegression(C=load_model("m").options.prior_variance, tol=1e-8, max_iter=1000)
    expected = peer.fit(matrix, labels).predict_proba(matrix)[:, 1]
    assert api.load("m").predict(matrix) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("rows", [5000, LONG])
def test_an_outlier_is_named_and_does_no_harm(ctrlr, rows):
    (train, _), test = drawn(rows, 1), drawn(20_000, 2)
    trained(ctrlr, train)
    clean = gain(*test)
    train["rating"][100] = 99999
    assert "column 'rating' is far above its usual size in 1 row" in trained(ctrlr, train)
    assert gain(*test) > clean - 0.01
    assert "far above" not in trained(ctrlr, train, "--no-cap-outliers")


def test_vectors_that_add_nothing_are_named(ctrlr):
    columns = drawn(5000, 1)[0]
    assert "interactions added nothing" in trained(ctrlr, columns, "--model", "fm")
    odd = (columns["a"] + columns["b"]) % 2
    columns |= {"a": columns["a"] % 6, "b": columns["b"] % 6, "click": odd}
    assert "Warning" not in trained(ctrlr, columns, "--model", "fm")


def test_predictions_far_from_the_held_out_clicks_are_named(ctrlr):
    valid = saved("valid.csv", drawn(5000, 2, rate=0.05)[0])
    assert "--negatives-kept" in trained(ctrlr, drawn(5000, 1, rate=0.2)[0], "--valid", valid)


def test_a_pipe_threads_and_a_resume_change_no_byte(ctrlr, write):
    rows = write("rows.svm", planted.libsvm(LONG))
    ctrlr("train", rows, "--threads", 1, "-o", "m")
    ctrlr("train", "-", "--threads", 3, "-o", "piped", stdin=Path(rows).read_bytes())
    assert Path("piped").read_bytes() == Path("m").read_bytes()

    lines = planted.libsvm_lines(2 * LONG)
    write("first.svm", "".join(lines[:LONG]))
    write("second.svm", "".join(lines[LONG:]))
    ctrlr("train", "first.svm", "second.svm", "--no-shuffle", "-o", "whole")
    ctrlr("train", "first.svm", "--no-shuffle", "-o", "parts")
    ctrlr("train", "second.svm", "--resume", "parts", "-o", "parts")
    assert ctrlr("predict", "parts", rows).out == ctrlr("predict", "whole", rows).out


def test_a_resumed_model_keeps_its_optimizer(ctrlr, write):
    rows, test = write("a.svm", planted.libsvm(3000)), write("b.svm", planted.libsvm(3000, seed=2))
    ctrlr("train", rows, "-o", "m")
    more = write("c.svm", planted.libsvm(3000, seed=3))
    done = ctrlr("train", more, "--resume", "m", "--lr", 0.1, "-o", "n", "--json")
    assert done.json["options"].items() >= {"optimizer": "newton", "lr": 0.1}.items()
    before, after = (api.load(model).evaluate(test)["log_loss"] for model in "mn")
    assert after < before
    refused = ctrlr("train", more, "--resume", "m", "--l2", 0.1, "-o", "n", status=2)
    assert "start afresh with --optimizer adagrad" in refused.err
