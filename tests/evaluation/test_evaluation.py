import gzip
import html
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pytest import approx
from sklearn import metrics as peer

from ctrlr import evaluate, limits, load, read_libsvm
from ctrlr.errors import DataError
from tests.scored import click_log, libsvm_rows, predictions

TABLE = ("--label", "click", "--score", "p")


@pytest.fixture
def judge(ctrlr, write):
    def call(content, *options, status=0):
        return ctrlr(
            "eval", "--scores", write("scores", content), "--json", *options, status=status
        )

    return call


def test_auc_with_a_tie_and_with_weights(judge):
    assert judge("1 .4\n0 .4\n1 .7\n0 .1\n").json["auc"] == 0.875
    assert judge("1 .4 2\n0 .4 3\n1 .7 1\n0 .1 1\n").json["auc"] == 0.75


def test_one_class_has_a_log_loss_and_a_reason_for_no_auc(judge, ctrlr):
    found = judge("0 .1\n0 .2\n0 .3\n").json
    assert (found["auc"], found["undefined"]["auc"]) == (None, "there is no click")
    assert found["log_loss"] == approx(0.228393, abs=1e-6)
    assert "n/a  there is no click" in ctrlr("eval", "--scores", "scores").out


def test_figures_at_a_threshold_are_printed_only_when_one_is_given(judge, ctrlr):
    assert judge("1 .4\n0 .4\n1 .7\n0 .1\n").json["accuracy"] == 0.75
    shown = ctrlr("eval", "--scores", "scores").out
    names = [line.split("  ")[0] for line in shown.splitlines()]
    assert names[:3] == ["AUC", "log loss", "predicted / actual"]
    assert not {"accuracy", "precision", "recall", "F1", "above"} & set(names)
    shown = ctrlr("eval", "--scores", "scores", "--threshold", 0.5).out
    assert "\naccuracy" in shown and "\nnot above" in shown


def test_log_loss_is_computed_on_margins(judge):
    assert judge("0 40\n1 0\n", "--margin").json["log_loss"] == approx(20.346574, abs=1e-6)


def test_a_wrong_certainty_is_clipped_with_a_warning(judge):
    outcome = judge("1 0\n0 0.5\n")
    assert outcome.json["log_loss"] == approx(peer.log_loss([1, 0], [0, 0.5]))
    assert "would be infinite" in outcome.err
    assert not judge("1 1\n0 0\n").err


def test_scores_come_from_a_pipe(ctrlr_process):
    outcome = ctrlr_process("eval", "--scores", "-", "--json", stdin=b"1 .9\n0 .1\n")
    assert outcome.json["auc"] == 1


def test_lines_a_table_and_arrays_give_the_same_figures(judge):
    lines = judge("1 .4 2\n0 .4 3\n1 .7 1\n0 .1 1\n", "--at", 2).json
    table = "P;w;Click\n0,4;2;yes\n0,4;3;no\n0,7;1;yes\n0,1;1;no\n"
    assert judge(table, *TABLE, "--weight", "w", "--at", 2).json == lines
    arrays = evaluate([1, -1, 1, 0], [0.4, 0.4, 0.7, 0.1], [2, 3, 1, 1], at=2)
    assert arrays == lines


@pytest.mark.parametrize(
    ("row", "cause"),
    [("2,.5,1", "label '2'"), ("1,,1", "'p'"), ("1,7,1", "--margin"), ("1,.5,-1", "weight '-1'")],
)
def test_a_bad_row_of_a_table_is_named_or_skipped(judge, row, cause):
    content, options = f"click,p,w\n0,.5,1\n{row}\n", (*TABLE, "--weight", "w")
    error = judge(content, *options, status=1).err
    assert "scores, line 3" in error and cause in error
    assert judge(content, *options, "--by", "w", "--skip-bad-rows", 1).json["rows"] == 1


@pytest.mark.parametrize(
    "arrays", [([1], [0.5, 0.5]), ([], []), ([2], [0.5]), ([1], [np.nan]), ([1], [2]), (["a"], [0])]
)
def test_bad_arrays_are_refused(arrays):
    with pytest.raises(DataError):
        evaluate(*arrays)


def scored_table(rows):
    random = np.random.default_rng(0)
    scores = random.random(rows).round(3).clip(0.001, 0.999)
    sites = random.choice(["a", "007", "", "x\ty", "7"], rows, p=[0.4, 0.3, 0.15, 0.1, 0.05])
    clicks, users = random.random(rows) < scores, random.integers(0, 9, rows)
    return pd.DataFrame({"click": clicks, "p": scores, "site": sites, "user": users})


def test_a_segment_has_the_figures_of_its_rows_alone(judge):
    log, options = scored_table(150_000), (*TABLE, "--group", "user", "--at", 5)
    found = judge(log.to_csv(index=False), *options, "--by", "site").json
    assert [each["value"] for each in found["segments"]] == ["a", "007", "", "x\ty", "7"]
    alone = judge(log[log.site == "007"].to_csv(index=False), *options).json
    assert found["segments"][1] | {"group": "user"} == alone | {"value": "007"}
    users = [rows for _, rows in log.groupby("user")]
    aucs = [peer.roc_auc_score(rows.click, rows.p) for rows in users]
    assert found["gauc"] == approx(np.average(aucs, weights=list(map(len, users))))


def test_segments_past_the_limit_are_pooled(judge, ctrlr, monkeypatch):
    monkeypatch.setattr(limits, "SEGMENTS", 2)
    outcome = judge(scored_table(500).to_csv(index=False), *TABLE, "--by", "site")
    segments = outcome.json["segments"]
    assert [each["value"] for each in segments] == ["a", "007", None]
    assert (segments[-1]["pooled_values"], sum(each["rows"] for each in segments)) == (3, 500)
    assert "the rest pooled" in outcome.err
    assert "(3 other values)" in ctrlr("eval", "--scores", "scores", *TABLE, "--by", "site").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "either MODEL and DATA"),
        ("model", "either MODEL and DATA"),
        ("model --scores scores", "either MODEL and DATA"),
        ("model data --margin", "--margin goes with --scores"),
        ("--scores scores --label click", "both --label and --score"),
        ("--scores scores --by site", "need a table"),
        ("--scores scores --threshold 2", "from 0 to 1"),
        ("--scores scores --report scores", "is also an input"),
    ],
)
def test_wrong_usage(ctrlr, write, arguments, cause):
    write("scores", "1 .5\n")
    assert cause in ctrlr("eval", *arguments.split(), status=2).err


def test_a_model_is_judged_on_its_own_predictions(ctrlr, write):
    labels, text = libsvm_rows(3000)
    ctrlr("train", write("data", text), "-o", "model")
    found, predicted = (
        ctrlr("eval", "model", "data", "--json").json,
        predictions(ctrlr, "model", "data"),
    )
    assert (found["rows"], found["positives"]) == (3000, labels.sum())
    assert found["auc"] == approx(peer.roc_auc_score(labels, predicted), abs=1e-5)
    assert found["log_loss"] == approx(peer.log_loss(labels, predicted), abs=1e-6)
    packed = write("data.gz", gzip.compress(text.encode()))
    assert ctrlr("eval", "model", packed, "--json", "--threads", 3).json == found


def test_row_weights_and_unseen_features_are_counted(ctrlr, write):
    ctrlr("train", write("train", "1 2:1\n0 3:1\n"), "-o", "model")
    found = ctrlr(
        "eval", "model", write("data", "0:3 2:1\n1 2:1 9:1\n"), "--weighted", "--json"
    ).json
    assert [found[key] for key in ("rows", "weight", "ctr", "unseen_entries")] == [2, 4, 0.25, 1]


def test_qids_are_the_groups_of_libsvm_rows(ctrlr, write):
    ctrlr("train", write("train", "1 1:1\n0 2:1\n" * 20), "-o", "model")
    write("data", "1 qid:5 1:1\n1 qid:9 2:1\n0 qid:5 2:1\n0 qid:9 1:1\n0 qid:5 2:1\n1 qid:1 1:1\n")
    found = ctrlr("eval", "model", "data", "--by", "qid", "--json").json
    assert (found["gauc"], found["gauc_groups"]) == (approx(3 / 5), 2)
    assert [(each["value"], each["auc"]) for each in found["segments"]] == [
        ("5", 1),
        ("9", 0),
        ("1", None),
    ]
    assert "gauc" not in ctrlr("eval", "model", "data", "train", "--json").json
    assert "qid" in ctrlr("eval", "model", "train", "--group", "qid", status=1).err
    assert "raw log" in ctrlr("eval", "model", "data", "--by", "site", status=2).err


@pytest.mark.parametrize("loss", ["hinge", "perceptron"])
def test_margins_get_no_log_loss(ctrlr, write, loss):
    ctrlr("train", write("data", libsvm_rows(2000)[1]), "--loss", loss, "-o", "model")
    found = ctrlr("eval", "model", "data", "--threshold", -1, "--json").json
    assert found["auc"] > 0.55
    assert found["log_loss"] is found["mean_prediction"] is None


@pytest.mark.parametrize(
    ("loss", "keys"),
    [("squared", {"rmse", "mae", "r2"}), ("softmax", {"accuracy", "log_loss", "macro_f1"})],
)
def test_each_loss_has_its_own_figures(ctrlr, write, loss, keys):
    write("data", "1 qid:1 1:1\n2 qid:1 2:1\n5 qid:2 3:1\n" * 50)
    ctrlr("train", "data", "--loss", loss, "-o", "model")
    found = ctrlr("eval", "model", "data", "--by", "qid", "--json").json
    assert keys <= set(found) & set(found["segments"][0]) and "auc" not in found
    assert found.get("r2", found.get("macro_f1")) > 0.8
    assert "qid  rows" in ctrlr("eval", "model", "data", "--by", "qid").out
    assert "for click models" in ctrlr("eval", "model", "data", "--at", 5, status=2).err


def test_impressions_are_judged_as_the_rows_that_they_stand_for(ctrlr, write):
    header = "click,shown,site\n"
    write("sums.csv", header + "30,100,a\n10,200,b\n0,50,c\n")
    single = ["1,1,a"] * 30 + ["0,1,a"] * 70 + ["1,1,b"] * 10 + ["0,1,b"] * 190 + ["0,1,c"] * 50
    write("single.csv", header + "\n".join(single))
    ctrlr("train", "sums.csv", "--label", "click", "--impressions", "shown", "-o", "model")
    sums, rows = (
        ctrlr("eval", "model", name, "--json").json for name in ("sums.csv", "single.csv")
    )
    assert (sums["rows"], sums["positives"]) == (350, 40)
    assert sums["auc_interval"] == approx(rows["auc_interval"])


def test_a_raw_log_is_cut_by_a_column_that_is_no_feature(ctrlr):
    log = click_log(2000)
    log.to_csv("log.csv", index=False)
    ctrlr("train", "log.csv", "--label", "click", "--drop", "site", "-o", "model")
    found = ctrlr("eval", "model", "log.csv", "--by", "Site", "--json").json
    assert {each["value"]: each["ctr"] for each in found["segments"]} == approx(
        log.groupby("site").click.mean().to_dict()
    )
    assert load("model").evaluate(pa.table(log), by="Site") == found


def test_a_value_is_one_segment_and_one_group_however_it_is_spelled(ctrlr, write):
    logs = [
        write(name, f"click,slot\n{label},1{tail}\n0,2{tail}\n1,2{tail}\n")
        for name, label, tail in (("a.csv", 1, ""), ("b.csv", 0, ".0"))
    ]
    ctrlr("train", *logs, "--label", "click", "-o", "model")
    found = ctrlr("eval", "model", *logs, "--by", "slot", "--group", "slot", "--json").json
    compared = ctrlr("compare", "model", "model", *logs, "--by", "slot", "--json").json
    for each in (found, compared):
        assert {part["value"]: part["rows"] for part in each["segments"]} == {"1": 2, "2": 4}
    assert found["gauc_groups"] == 2 and found["segments"][1]["gauc_groups"] == 1


def test_summaries_and_reports_call_the_label_by_its_name(ctrlr):
    click_log(2000).rename(columns={"click": "sale"}).to_csv("log.csv", index=False)
    ctrlr("train", "log.csv", "--label", "sale", "-o", "m")
    click_log(2000, seed=1).rename(columns={"click": "sale"}).to_csv("log.csv", index=False)
    line = ["eval", "m", "log.csv", "--by", "site", "--threshold", 0.5]
    for shown in (
        ctrlr(*line, "--report", "r.html").out,
        html.unescape(Path("r.html").read_text()),
        ctrlr("inspect", "m").out,
        ctrlr("calibrate", "m", "log.csv", "-o", "c").out,
    ):
        assert "'sale' r" in shown and "click" not in shown
    assert {"ctr", "positives"} <= ctrlr(*line, "--json").json.keys()


def test_plain_evaluation_imports_nothing_heavy(ctrlr, ctrlr_process, write, monkeypatch):
    ctrlr("train", write("data", "1 1:1\n0 2:1\n"), "-o", "model")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    imported = ctrlr_process("eval", "model", "data").err
    assert "ctrlr.metrics.accumulators" in imported
    assert not [name for name in ("pyarrow", "matplotlib", "scipy.special") if name in imported]


@pytest.mark.parametrize(("click", "other"), [("0", "1"), ("clicked", "ignored")])
def test_a_named_click_is_applied_once_to_encoded_rows(ctrlr, write, click, other):
    log = write("log.csv", "y,site\n" + f"{click},a\n{other},b\n{other},b\n" * 20)
    ctrlr("train", log, "--label", "y", "--positive-label", click, "-o", "m")
    piped = write("piped.svm", ctrlr("encode", log, "--encoder", "m", "-o", "-").out)
    expected = ctrlr("eval", "m", log, "--json").json
    assert expected.pop("learned_from_these_rows")
    assert expected["auc"] == 1 and ctrlr("eval", "m", piped, "--json").json == expected
    assert load("m").evaluate(*read_libsvm(piped))["auc"] == 1


def test_a_named_click_that_no_row_has_gets_a_warning(ctrlr, write):
    ctrlr("train", write("a.svm", "2 1:1\n1 2:1\n"), "--positive-label", 2, "-o", "m")
    assert "no row has" not in ctrlr("eval", "m", "a.svm").err
    assert "no row has the label '2'" in ctrlr("eval", "m", write("b.svm", "1 1:1\n0 2:1\n")).err
    swapped = write("scores", "0.3 1\n0.4 0\n")
    assert (
        "no row has the label '1'" in ctrlr("eval", "--scores", swapped, "--positive-label", 1).err
    )
