"""What a run of train promises, whatever the model."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ctrlr.cli.main import run
from ctrlr.config.options import as_flags, options_of
from ctrlr.config.train import TrainOptions
from ctrlr.data.windows import WINDOW_ROWS
from ctrlr.persistence.model_file import load_model
from ctrlr.training import learner
from tests.rows import click_rows, fit, log_loss, margins, write_rows


def model_bytes(ctrlr, *arguments):
    ctrlr("train", *arguments, "-o", "m")
    return Path("m").read_bytes()


@pytest.mark.parametrize("model", ["linear", "fm", "ffm"])
def test_threads_and_memory_change_no_byte_but_the_seed_does(ctrlr, model):
    ctrlr("synth", "--rows", WINDOW_ROWS + 500, "--format", "ffm", "--hash-bits", 12, "-o", "rows")
    if model == "ffm":  # its time grows with the square of the fields
        Path("rows").write_text(re.sub(r" \d\d:\S+", "", Path("rows").read_text()))
    same = "rows", "--model", model, "--epochs", 2
    first = model_bytes(ctrlr, *same, "--threads", 1)
    assert model_bytes(ctrlr, *same, "--threads", 8, "--memory", 0) == first
    assert model_bytes(ctrlr, *same, "--seed", 1) != first


def test_a_network_repeats_itself_at_a_given_thread_count(ctrlr):
    same = write_rows("rows", *click_rows(2000)), "--model", "dnn", "--dropout", 0.1, "--threads", 3
    assert model_bytes(ctrlr, *same) == model_bytes(ctrlr, *same)


@pytest.mark.parametrize(
    "flags",
    [
        "--lr 0.3 --l2 0.01",
        "--lr 0.3 --l2 0.01 --optimizer sgd",
        "--lr 0.3 --l2 0.01 --l1 0.01 --optimizer ftrl",
        "--optimizer bayes --prior-variance 0.5",
        "--lr 0.3 --l2 0.01 --model fm",
        "--lr 0.3 --l2 0.01 --model ffm",
        "--lr 0.1 --l2 0.01 --model deepfm --batch-size 5",
        "--lr 0.1 --l2 0.01 --model dcn --cross-layers 3 --cross-rank 4 --batch-size 5",
    ],
)
def test_resuming_equals_one_run_and_takes_in_new_features(ctrlr, flags):
    labels, rows = click_rows(12, real=True)
    for name, part in (("all", slice(12)), ("first", slice(5)), ("rest", slice(5, 12))):
        write_rows(name, labels[part], rows[part], with_fields=True)
    ctrlr("train", "all", *flags.split(), "--no-shuffle", "-o", "whole")
    before = ctrlr("train", "first", *flags.split(), "--no-shuffle", "-o", "m", "--json").json
    after = ctrlr("train", "rest", "--resume", "m", "-o", "m", "--json").json
    assert after["features"] > before["features"]
    assert ctrlr("predict", "m", "all").out == ctrlr("predict", "whole", "all").out


@pytest.mark.parametrize(
    ("flags", "optimizer"),
    [
        ("", "newton"),
        ("--prior-variance 0.1", "newton"),
        ("--lr 0.1", "newton"),
        ("--l2 0.01", "adagrad"),
        ("--lr-decay 0", "adagrad"),
        ("--loss hinge", "adagrad"),
        ("--l1 0.01", "ftrl"),
        ("--forget 0.1", "bayes"),
        ("--tolerance 0.01", "lbfgs"),
    ],
)
def test_the_optimizer_is_the_first_that_takes_the_options(ctrlr, flags, optimizer):
    rows = write_rows("rows", *click_rows(100))
    done = ctrlr("train", rows, *flags.split(), "-o", "m", "--json")
    assert done.json["options"]["optimizer"] == optimizer


def test_no_resume_changes_a_models_shape(ctrlr):
    rows = write_rows("rows", *click_rows(100), with_fields=True)
    ctrlr("train", rows, "--model", "dcn", "--hidden", 8, "--lr", 0.1, "-o", "m")
    before, changed = load_model("m").parameters, 0
    for name, option in options_of(TrainOptions).items():
        value = getattr(before.options, name)
        words = option.kind.metavar.split("|")
        other = next(x for x in words if x != value) if isinstance(value, str) else 1
        other = 0.5 if words == ["X"] else 3 if other == 1 else other
        flags = as_flags({name: other if option.kind.metavar else not value}).split()
        if run(["train", rows, "--resume", "m", *flags, "--quiet", "-o", "n"]) == 0:
            changed += 1
            assert load_model("n").parameters.layout == before.layout, name
    assert changed > 10
    error = ctrlr("train", rows, "--resume", "m", "--cross-rank", 4, "-o", "n", status=2).err
    assert "--cross-rank cannot change" in error


def test_resuming_takes_new_rates_but_no_new_shape(ctrlr):
    rows = write_rows("rows", *click_rows(100))
    ctrlr("train", rows, "--optimizer", "adagrad", "-o", "m")
    options = ctrlr("train", rows, "--resume", "m", "--l2", 0.5, "-o", "n", "--json").json[
        "options"
    ]
    assert (options["l2"], options["l2_sum"]) == (0.5, None)
    error = ctrlr("train", rows, "--resume", "m", "--model", "fm", "-o", "n", status=2).err
    assert "--model cannot change" in error


@pytest.mark.parametrize("data", ["log.csv", "log.csv --label click --one-hot", "encoded.svm"])
def test_a_model_of_plain_libsvm_cannot_resume_on_a_raw_log(ctrlr, write, data):
    ctrlr("train", write_rows("rows", *click_rows(100)), "-o", "m")
    write("log.csv", "click,site\n" + "1,a\n0,b\n" * 20)
    ctrlr("encode", "log.csv", "--label", "click", "-o", "encoded.svm")
    error = ctrlr("train", *data.split(), "--resume", "m", "-o", "n", status=1).err
    assert error.startswith(f"Error: {data.split()[0]}: ")
    assert "the model was trained on plain LibSVM" in error and "start afresh" in error
    assert not os.path.exists("n")


def test_a_rate_or_penalty_given_on_resume_reaches_the_parts_that_were_picked(ctrlr):
    rows, anew = write_rows("rows", *click_rows(100)), ("--lr", 1e-4, "--l2", 0.01)
    for own, expected in (((), 1e-4), (("--factor-lr", 0.3), 0.3)):
        ctrlr("train", rows, "--model", "dnn", *own, "-o", "m")
        ctrlr("train", rows, "--resume", "m", *anew, "-o", "n")
        rates = load_model("n").parameters.rates
        assert (rates.factor_lr, rates.layer_lr, rates.factor_l2) == (expected, 1e-5, 0.01)


def test_another_click_label_on_resume_gets_a_warning(ctrlr, write):
    ctrlr("train", write("first", "2 1:1\n1 2:1\n" * 9), "--positive-label", 2, "-o", "m")
    resume = write("second", "1 2:1\n2 1:1\n" * 9), "--resume", "m", "-o", "n"
    assert "Warning" not in ctrlr("train", *resume, "--positive-label", 2).err
    assert "had the label '2'" in ctrlr("train", *resume, "--positive-label", 1).err


def test_weighted_rows_are_not_taken_for_a_raw_log_on_resume(ctrlr, write):
    rows = write("rows", "1:3 1:1\n0:1 2:1\n" * 9)
    ctrlr("train", rows, "--weighted", "-o", "m")
    ctrlr("train", rows, "--weighted", "--resume", "m", "-o", "n")
    assert "--weighted" in ctrlr("train", rows, "--resume", "m", "-o", "n", status=1).err


def test_a_class_may_first_appear_after_a_resume(write):
    model = fit(write("first", "5 1:1\n9 2:1\n" * 30), loss="softmax")
    fit(write("second", "7 3:1\n5 1:1\n9 2:1\n" * 30), resumed=model)
    assert model.classes == (5, 7, 9)
    assert margins(model, "second")[:3].argmax(axis=1).tolist() == [1, 0, 2]


@pytest.mark.parametrize("optimizer", [(), ("--optimizer", "adagrad")])
@pytest.mark.parametrize("model", ["linear", "fm", "dnn"])
def test_the_flags_printed_as_picked_give_the_same_predictions(ctrlr, model, optimizer):
    rows = write_rows("rows", *click_rows(500))
    train = "train", rows, "--model", model, *optimizer
    picked = re.search("Picked (.*)", ctrlr(*train, "-o", "m").err)[1]
    again = ctrlr(*train, *picked.split(), "-o", "n")
    assert "newton" in picked or ("--lr" in picked and "--l2 " in picked)
    assert "Picked" not in again.err
    assert ctrlr("predict", "m", rows).out == ctrlr("predict", "n", rows).out


def test_settling_the_table_changes_no_result(monkeypatch):
    rows = write_rows("rows", *click_rows(500))
    options = {"model": "fm", "lr": 0.1, "l2": 0.01, "epochs": 4}
    plain = margins(fit(rows, **options), rows)
    monkeypatch.setattr(learner, "_LONGEST_CLOCK", 10)
    model = fit(rows, **options)
    assert model.parameters.clock == 500
    assert margins(model, rows) == pytest.approx(plain, abs=1e-5)


@pytest.mark.parametrize(("flags", "further"), [([], 1), (["--patience", 2], 2)])
def test_a_long_log_stops_at_the_first_epoch_with_no_gain(ctrlr, monkeypatch, flags, further):
    monkeypatch.setattr("ctrlr.training.fit._STEADY_ROWS", 300)
    write_rows("train", *click_rows(300, 0, values=60))
    write_rows("valid", *click_rows(500, 1, values=60))
    line = ["train", "train", "--valid", "valid", "--lr", 0.2, "--l2", 0, "-o", "m", "--json"]
    run = ctrlr(*line, *flags).json
    assert len(run["epochs"]) == run["best_epoch"] + further


def test_validation_stops_training_and_keeps_the_best_epoch(ctrlr):
    write_rows("train", *click_rows(300, 0, values=60))
    write_rows("valid", *click_rows(500, 1, values=60))
    run = ctrlr(
        "train", "train", "--valid", "valid", "--lr", 0.2, "--l2", 0, "-o", "m", "--json"
    ).json
    losses = [epoch["valid_log_loss"] for epoch in run["epochs"]]
    assert 1 < run["best_epoch"] == np.argmin(losses) + 1 == len(losses) - 2
    assert ctrlr("eval", "m", "valid", "--json").json["log_loss"] == pytest.approx(min(losses))
    shown = ctrlr("train", "train", "--valid", "valid", "--epochs", 1, "-o", "m").out
    assert re.match(r"epoch 1 +train loss .* valid AUC .* valid log loss .* rows/s\nSaved", shown)


@pytest.mark.parametrize(
    "options", [{}, {"optimizer": "ftrl"}, {"optimizer": "bayes"}, {"model": "fm"}], ids=str
)
@pytest.mark.parametrize("scales", [(1e6, 1e6, 1e6), (1e6, 1, 1e-4), (1e-5, 1e30, 1)], ids=str)
def test_the_defaults_learn_features_on_wild_scales(options, scales):
    random = np.random.default_rng(0)
    x = random.normal(size=(4000, 3))
    truth = x @ [1.5, -1, 2]
    labels = (random.random(len(x)) < 1 / (1 + np.exp(-truth))).astype(int)
    rows = write_rows("rows", labels, [[(0, i, v) for i, v in enumerate(r)] for r in x * scales])
    assert log_loss(labels, margins(fit(rows, **options), rows)) < log_loss(labels, truth) + 0.02


@pytest.mark.parametrize(
    "options", [{}, {"optimizer": "sgd"}, *({"model": m} for m in ("fm", "dnn", "dcn"))], ids=str
)
def test_the_defaults_learn_large_real_labels(options):
    _, rows = click_rows(3000)
    labels = np.array([5e4 + 1e3 * sum(index % 5 for _, index, _ in row) for row in rows])
    path = write_rows("rows", labels, rows)
    errors = margins(fit(path, loss="squared", epochs=10, **options), path) - labels
    assert np.sqrt(np.mean(errors**2)) < labels.std() / 2


@pytest.mark.parametrize("form", ["ffm", "libsvm"])
def test_the_defaults_of_deepfm_stay_stable_on_few_rows(ctrlr, form):
    ctrlr("synth", "--rows", 3000, "--format", form, "-o", "rows")
    [epoch] = ctrlr("train", "rows", "--model", "deepfm", "-o", "m", "--json").json["epochs"]
    assert epoch["train_loss"] < 0.58  # the base rate gives 0.56, once it is known


def test_one_small_value_does_not_weaken_the_penalties(ctrlr, write):
    ctrlr("synth", "--rows", 2000, "-o", "rows")
    write("all", Path("rows").read_text() + "1 1:1\n0 1:0.01\n")
    ctrlr("train", "all", "--optimizer", "ftrl", "-o", "m")
    assert load_model("m").options.l1_sum == load_model("m").options.l2_sum == 2


def test_validation_says_when_it_has_classes_that_training_lacks(ctrlr, write):
    flags = write("rows", "1 1:1\n2 2:1\n"), "--loss", "softmax", "-o", "m", "--valid"
    assert ctrlr("train", *flags, write("more", "1 1:1\n3 2:1\n")).err.count("leaves out") == 1
    assert "leaves out" not in ctrlr("train", *flags, "rows").err


def test_a_diverged_run_is_an_error_and_saves_nothing(ctrlr, write):
    rows = write("rows", "3 1:1e6\n-2 1:2e6 2:1\n" * 20)
    flags = "--optimizer", "sgd", "--loss", "squared", "--lr", 0.5
    assert "diverged" in ctrlr("train", rows, *flags, "-o", "m", status=1).err
    assert not os.path.exists("m")


@pytest.mark.parametrize("model", ["linear", "fm", "dnn"])
def test_sampled_negatives_are_corrected_exactly_once(ctrlr, write, model):
    rows = write("rows", "1\n" * 10 + "0\n" * 40)
    ctrlr("train", rows, "--model", model, "--negatives-kept", 0.1, "--epochs", 400, "-o", "m")
    ctrlr("train", rows, "--resume", "m", "--negatives-kept", 0.1, "-o", "m")
    assert float(ctrlr("predict", "m", rows).out.split()[0]) == pytest.approx(10 / 410, rel=0.02)
    assert "--negatives-kept" in ctrlr("train", rows, "--resume", "m", "-o", "n", status=1).err


def test_a_model_never_replaces_the_encoder_of_its_data(ctrlr, write):
    ctrlr("encode", write("log.csv", "click,site\n1,a\n0,b\n"), "--label", "click", "-o", "a.svm")
    assert "also an input" in ctrlr("train", "a.svm", "-o", "a.svm.json", status=2).err


def test_the_model_is_saved_though_nobody_reads_the_epochs():
    line = [sys.executable, "-m", "ctrlr", "train", write_rows("rows", *click_rows(100)), "-o", "m"]
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed:
        subprocess.run(
            [*line, "--epochs", "2"], stdout=closed, stderr=closed, check=True, timeout=300
        )
    assert load_model("m").history.passes == 2


def test_the_positive_weight_points_to_calibrate(ctrlr):
    rows = write_rows("rows", *click_rows(100))
    assert "calibrate" in ctrlr("train", rows, "--positive-weight", 5, "-o", "m").err


def test_forgetting_follows_drift(write):
    old, new = write("old", "1 1:1\n0 2:1\n" * 500), write("new", "0 1:1\n1 2:1\n" * 100)
    models = [fit(old, optimizer="bayes", prior_variance=1, forget=share) for share in (0, 1)]
    stubborn, forgetful = (margins(fit(new, resumed=model), new)[0] for model in models)
    assert forgetful < stubborn - 0.5


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--optimizer sgd --lr 2 --l2 0.5", "below 1"),
        ("--loss hinge --prior-variance 1", "--loss hinge and --prior-variance together"),
        ("--optimizer adagrad --l1 0.1", "--optimizer ftrl"),
        ("--optimizer bayes --lr 0.1", "--optimizer newton, adagrad"),
        ("--optimizer bayes --epochs 2", "one pass"),
        ("--optimizer lbfgs --loss hinge", "--loss logistic"),
        ("--model fm --optimizer ftrl", "--optimizer newton, adagrad or sgd"),
        ("--hidden 8", "--model dnn"),
        ("--loss squared --positive-weight 2", "--loss logistic"),
        ("--loss softmax --positive-label 2", "--loss logistic"),
        ("--lr-decay 1e308", "at most"),
        ("--lr -1", "above 0"),
    ],
)
def test_nonsense_is_refused_before_any_row_is_read(ctrlr, write, flags, advice):
    assert (
        advice in ctrlr("train", write("rows", "garbage"), *flags.split(), "-o", "m", status=2).err
    )


def test_an_input_that_was_learned_is_named_before_the_run_ends(ctrlr, write):
    rows = write("rows", "1 1:1\n0 2:1\n" * 35_000)
    ctrlr("train", rows, "--epochs", 1, "-o", "m")
    failed = ctrlr("train", rows, write("bad", "1 x\n"), "--resume", "m", "-o", "n", status=1)
    assert "rows: the model has already learned from this input" in failed.err
