from pathlib import Path

import pytest
from pytest import approx
from sklearn.metrics import log_loss

from ctrlr.persistence.model_file import load_model
from tests import logs
from tests.scored import click_log, libsvm_rows, predictions


@pytest.fixture
def test_labels(write):
    for seed, name in enumerate(("train", "valid", "test")):
        labels, text = libsvm_rows(10_000, seed)
        write(name, text)
    return labels


@pytest.mark.parametrize("method", ["platt", "isotonic"])
@pytest.mark.parametrize("skew", ["--positive-weight 5", "--loss hinge", "--negatives-kept 0.1"])
def test_a_skewed_model_gets_true_probabilities(ctrlr, test_labels, method, skew):
    ctrlr("train", "train", *skew.split(), "-o", "model")
    fit = ctrlr("calibrate", "model", "valid", "--method", method, "-o", "model", "--json").json
    assert fit["after"]["log_loss"] == ctrlr("eval", "model", "valid", "--json").json["log_loss"]
    assert fit["before"]["log_loss"] is None or fit["before"]["log_loss"] > 0.6
    found = ctrlr("eval", "model", "test", "--json").json
    assert found["predicted_over_actual"] == approx(1, abs=0.05)
    assert found["normalized_entropy"] < 0.9
    assert found["log_loss"] == approx(log_loss(test_labels, predictions(ctrlr, "model", "test")))


def test_a_second_calibration_replaces_the_first(ctrlr, test_labels):
    ctrlr("train", "train", "--positive-weight", 3, "-o", "model")
    ctrlr("calibrate", "model", "valid", "-o", "once")
    ctrlr("calibrate", "model", "test", "--method", "isotonic", "-o", "twice")
    assert "replaces" in ctrlr("calibrate", "twice", "valid", "-o", "twice").err
    assert Path("twice").read_bytes() == Path("once").read_bytes()


def test_doubtful_rows_get_a_warning_or_an_error(ctrlr, write):
    ctrlr("train", write("train", "1 1:1\n0 2:1\n" * 9), "-o", "model")
    warnings = ctrlr("calibrate", "model", write("upside", "0 1:1\n1 2:1\n" * 9), "-o", "odd").err
    assert "only 9 rows" in warnings and "reverses its ranking" in warnings
    error = ctrlr("calibrate", "model", write("none", "0 1:1\n"), "-o", "out", status=1).err
    assert "both clicks and non-clicks" in error and not Path("out").exists()
    assert "also an input" in ctrlr("calibrate", "model", "train", "-o", "train", status=2).err


def test_only_a_click_model_is_calibrated(ctrlr, write):
    ctrlr("train", write("data", "1.5 1:1\n3 2:1\n"), "--loss", "squared", "-o", "model")
    assert "squared loss" in ctrlr("calibrate", "model", "data", "-o", "out", status=1).err


def test_rows_known_to_be_down_sampled_are_weighted_back(ctrlr):
    click_log(20_000).to_csv("log.csv", index=False)
    ctrlr("encode", "log.csv", "--label", "click", "--keep-negatives", 0.2, "-o", "sampled.svm")
    ctrlr("train", "sampled.svm", "-o", "model")
    click_log(20_000, seed=1).to_csv("log.csv", index=False)
    ctrlr("encode", "log.csv", "--encoder", "model", "--keep-negatives", 0.2, "-o", "held.svm")
    ctrlr("calibrate", "model", "held.svm", "-o", "model")
    found = ctrlr("eval", "model", "log.csv", "--json").json
    assert found["predicted_over_actual"] == approx(1, abs=0.05)


def test_sampled_rows_are_judged_as_the_whole_log(ctrlr, write):
    write("train.csv", logs.as_csv(logs.click_log(4000)))
    write("valid.csv", logs.as_csv(logs.click_log(8000, seed=1)))
    ctrlr("encode", "train.csv", "--label", "click", "--keep-negatives", 0.25, "-o", "train.svm")
    for name, rate in (("whole.svm", 1), ("thin.svm", 0.25)):
        flags = "--encoder", "train.svm.json", "--keep-negatives", rate
        ctrlr("encode", "valid.csv", *flags, "-o", name)
    ctrlr("train", "train.svm", "--valid", "thin.svm", "-o", "m")
    whole, thin = (ctrlr("eval", "m", name, "--json").json for name in ("whole.svm", "thin.svm"))
    for metric in ("log_loss", "ctr", "predicted_over_actual"):
        assert thin[metric] == pytest.approx(whole[metric], rel=0.05)
    assert load_model("m").history.best["valid_log_loss"] == pytest.approx(thin["log_loss"])
