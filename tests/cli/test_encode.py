import gzip
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from sklearn.datasets import load_svmlight_file

from tests.logs import as_csv, click_log

KINDS = ["--label", "click", "--numeric", "price", "--multi", "tags", "--time", "when"]
COUNTS = ",".join(f"I{number}" for number in range(1, 14))
HASHES = ",".join(f"C{number}" for number in range(1, 27))
CRITEO = ["--label", "label", "--numeric", COUNTS, "--columns", f"label,{COUNTS},{HASHES}"]


@pytest.fixture
def log(write):
    return write("log.csv", as_csv(click_log(600)))


@pytest.fixture
def model(ctrlr, log):
    ctrlr("train", log, *KINDS, "-o", "model")
    return "model"


def text(path):
    return Path(path).read_text()


def scores(outcome):
    return np.array(outcome.out.split(), float)


def test_three_values_become_three_pairs(ctrlr, write):
    path = write("log.csv", "click,Weekday,Gender,City\n1,Friday,Male,Shanghai\n")
    ctrlr("encode", path, "--label", "click", "--one-hot", "-o", "log.svm")
    assert text("log.svm") == "1 4:1 5:1 6:1\n"


def test_peers_read_the_output(ctrlr, log):
    ctrlr("encode", log, *KINDS, "--hash-bits", 6, "-o", "log.svm")
    matrix, labels = load_svmlight_file("log.svm", zero_based=False)
    assert labels.tolist() == [row[0] for row in click_log(600)[1:]]
    liblinear = pytest.importorskip("liblinear.liblinearutil")
    same_labels, same = liblinear.svm_read_problem("log.svm", return_scipy=True)
    assert (same != matrix).nnz == 0 and liblinear.train(same_labels, same, "-s 0 -q")


@pytest.mark.filterwarnings("ignore:.*Text file input")
def test_xgboost_reads_the_weights(ctrlr, write):
    xgboost = pytest.importorskip("xgboost")
    path = write("log.csv", "click,w,x\n0,3,a\n1,0.5,b\n")
    ctrlr("encode", path, "--label", "click", "--weight", "w", "--one-hot", "-o", "log.svm")
    matrix = xgboost.DMatrix("log.svm?format=libsvm")
    assert matrix.get_weight().tolist() == [3, 0.5] and matrix.num_nonmissing() == 2


def test_ffm_adds_fields(ctrlr, write):
    path = write("log.csv", "click,x,y\n1,a,2.5\n")
    ctrlr(
        "encode", path, "--label", "click", "--real", "y", "--one-hot", "--format", "ffm", "-o", "f"
    )
    assert text("f") == "1 1:2:2.5 0:3:1\n"


def test_the_collision_estimate_is_near_the_truth(ctrlr, write):
    path = write("log.csv", as_csv([["click", "x"], *([1, value] for value in range(60_000))]))
    figures = ctrlr("encode", path, "--label", "click", "--hash-bits", 17, "-o", "f", "--json").json
    _, counts = np.unique(load_svmlight_file("f")[0].indices, return_counts=True)
    assert figures["distinct_values"] == pytest.approx(60_000, rel=0.03)
    assert figures["collision_share"] == pytest.approx(counts[counts > 1].sum() / 60_000, abs=0.02)


@pytest.mark.parametrize(
    ("encoding", "training"),
    [
        (["--hash-bits", 5, "--cross", "site,ad"], []),
        (["--one-hot", "--min-count", 3], []),
        (["--keep-negatives", 0.5], []),
        (["--format", "ffm"], ["--model", "ffm"]),
    ],
)
def test_a_log_and_its_encoded_file_predict_the_same(ctrlr, log, encoding, training):
    ctrlr("encode", log, *KINDS, *encoding, "-o", "log.svm")
    ctrlr("train", "log.svm", *training, "-o", "encoded")
    ctrlr("train", log, *KINDS, *(training or encoding), "-o", "raw")
    expected = ctrlr("predict", "raw", log).out
    assert ctrlr("predict", "encoded", log).out == expected
    layout = encoding if training else []
    ctrlr("encode", log, "--encoder", "raw", *layout, "-o", "again.svm")
    assert ctrlr("predict", "encoded", "again.svm").out == expected


def test_sampling_is_corrected_exactly_once(ctrlr, write):
    path = write("log.csv", "click,x\n" + ("1,a\n" + "0,a\n" * 19) * 5000)
    ctrlr("encode", path, "--label", "click", "--keep-negatives", 0.1, "-o", "thin.svm")
    ctrlr("encode", path, "--encoder", "thin.svm.json", "-o", "full.svm")
    assert text("full.svm").count("\n") == 100_000
    plain = write("plain.svm", text("thin.svm"))
    for data in (
        ["thin.svm"],
        ["thin.svm", "--negatives-kept", 0.1],
        ["thin.svm", "--keep-negatives", 0.5],
        ["full.svm", "--keep-negatives", 0.1],
        [plain, "--negatives-kept", 0.1],
    ):
        ctrlr("train", *data, "--lr", 0.02, "--l2", 0, "-o", "model")
        assert scores(ctrlr("predict", "model", "full.svm"))[0] == pytest.approx(0.05, rel=0.05)
    wrong = ctrlr("train", "thin.svm", "--negatives-kept", 0.2, "-o", "model", status=2)
    assert "contradicts" in wrong.err
    mixed = ctrlr("train", "thin.svm", "full.svm", "-o", "model", status=1)
    assert "same --keep-negatives" in mixed.err


def test_weights_written_by_encode_need_no_flag(ctrlr, write):
    path = write("log.csv", "click,w,x\n0,3,a\n1,1,a\n")
    ctrlr("encode", path, "--label", "click", "--weight", "w", "-o", "log.svm")
    ctrlr("train", "log.svm", "--epochs", 300, "--lr", 0.1, "--l2", 0, "-o", "model")
    assert scores(ctrlr("predict", "model", "log.svm"))[0] == pytest.approx(0.25, abs=0.02)


def test_a_positive_label_travels_and_is_applied_once(ctrlr, write):
    path = write("log.csv", "click,x\n" + "2,a\n1,b\n" * 50)
    ctrlr("encode", path, "--label", "click", "--positive-label", 2, "-o", "log.svm")
    ctrlr("train", "log.svm", "--positive-label", 2, "-o", "model")
    ctrlr("encode", path, "--encoder", "model", "-o", "again.svm")
    assert text("again.svm") == text("log.svm") and text("log.svm").startswith("1 ")
    clicked, passed = scores(ctrlr("predict", "model", path))[:2]
    assert clicked > 0.5 > passed


def test_columns_are_matched_by_name_on_a_later_day(ctrlr, write, log, model):
    rows = click_log(600)
    expected = ctrlr("predict", model, log).out
    added = [[*row[::-1], "new"] for row in rows]
    outcome = ctrlr("predict", model, write("added.csv", as_csv(added)))
    assert outcome.out == expected and "ignoring columns" in outcome.err and "'new'" in outcome.err
    missing = write("missing.csv", as_csv(row[:-1] for row in rows))
    assert "no column 'when'" in ctrlr("predict", model, missing, status=1).err


def test_predict_takes_rows_that_lack_just_the_label(ctrlr, write, log, model):
    rows = click_log(600)
    expected = ctrlr("predict", model, log).out
    unlabelled = [row[1:] for row in rows]
    for content in (unlabelled, unlabelled[1:], rows[1:]):
        assert ctrlr("predict", model, write("bids.csv", as_csv(content))).out == expected
    one_short = write("short.csv", as_csv([unlabelled[1], *rows[2:]]))
    assert "line 1: the row has 5 columns" in ctrlr("predict", model, one_short, status=1).err


def test_rows_without_labels_can_be_encoded_but_not_learned_from(ctrlr, write, log, model):
    bids = write("bids.csv", as_csv(row[1:] for row in click_log(600)))
    assert "--no-labels" in ctrlr("encode", bids, "--encoder", model, "-o", "f", status=1).err
    ctrlr("encode", bids, "--encoder", model, "--no-labels", "-o", "bids.svm")
    assert ctrlr("predict", model, "bids.svm").out == ctrlr("predict", model, log).out
    assert "without labels" in ctrlr("train", "bids.svm", "-o", "other", status=1).err


def test_kept_cells_pass_through_unchanged(ctrlr, write):
    ids = ["007", "<script>", "=1+1", " a ", "北京"]
    path = write("log.csv", as_csv([["click", "id", "x"], *([1, each, "a"] for each in ids)]))
    ctrlr("train", path, "--label", "click", "--drop", "id", "-o", "model")
    lines = ctrlr("predict", "model", path, "--keep", "id").out.splitlines()[-5:]
    assert all(each in line.split("\t") for each, line in zip(ids, lines, strict=True))


def test_another_encoding_is_refused(ctrlr, log, model):
    ctrlr("encode", log, *KINDS, "-o", "same.svm")
    ctrlr("encode", log, *KINDS, "--drop", "ad", "-o", "other.svm")
    ctrlr("train", "same.svm", log, "--resume", model, *KINDS, "-o", "next")
    for line in (
        ["predict", model, "other.svm"],
        ["train", "same.svm", "other.svm", "-o", "next"],
        ["train", "same.svm", "--valid", "other.svm", "-o", "next"],
        ["train", "other.svm", "--resume", model, "-o", "next"],
    ):
        assert "other.svm: it was encoded differently" in ctrlr(*line, status=1).err
    outcome = ctrlr("train", log, "--resume", model, "--hash-bits", 8, "-o", "next", status=2)
    assert "different encoding" in outcome.err


def test_vocabularies_that_were_fitted_apart_are_refused(ctrlr, write):
    for name in "ab":
        path = write(f"{name}.csv", f"click,x\n1,{name}\n")
        ctrlr("encode", path, "--label", "click", "--one-hot", "-o", name)
    assert "vocabularies differ" in ctrlr("train", "a", "b", "-o", "model", status=1).err


def test_each_format_points_to_its_command(ctrlr, write, log):
    assert "ctrlr encode" in ctrlr("train", log, "-o", "model", status=1).err
    rows = write("rows.svm", "1 1:1\n0 2:1\n")
    assert "LibSVM already" in ctrlr("encode", rows, "--label", "y", "-o", "f", status=1).err
    assert "--label" in ctrlr("encode", log, "-o", "f", status=2).err


def test_a_failure_leaves_the_old_output_alone(ctrlr, write, log):
    ctrlr("encode", log, *KINDS, "-o", "log.svm")
    bad = write("bad.csv", text(log) + "1,short\n")
    before = {name: text(name) for name in os.listdir()}
    assert "bad.csv, line 602" in ctrlr("encode", bad, *KINDS, "-o", "log.svm", status=1).err
    assert "also an input" in ctrlr("encode", log, *KINDS, "-o", log, status=2).err
    assert {name: text(name) for name in os.listdir()} == before


def test_output_is_packed_as_its_name_says(ctrlr, log):
    for name in ("log.svm", "log.svm.gz", "log.svm.zst"):
        ctrlr("encode", log, *KINDS, "-o", name)
        ctrlr("train", name, "-o", f"{name}.model")
    assert gzip.decompress(Path("log.svm.gz").read_bytes()).decode() == text("log.svm")
    assert (
        ctrlr("predict", "log.svm.zst.model", log).out == ctrlr("predict", "log.svm.model", log).out
    )


@pytest.mark.parametrize("piped", ["log.csv", "log.parquet"])
def test_a_pipe_equals_a_file(ctrlr, ctrlr_process, log, piped):
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(log), "log.parquet")
    ctrlr("encode", log, *KINDS, "--one-hot", "-o", "log.svm")
    outcome = ctrlr_process(
        "encode", "-", *KINDS, "--one-hot", "-o", "-", stdin=Path(piped).read_bytes()
    )
    assert outcome.out == text("log.svm") and "encoder is not saved" in outcome.err


def test_encoded_files_are_read_without_pyarrow(ctrlr, log):
    ctrlr("encode", log, *KINDS, "--one-hot", "-o", "log.svm")
    script = (
        "import sys; from ctrlr.cli.main import run; "
        "sys.exit(run(['train', 'log.svm', '-o', 'm']) or 'pyarrow' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("name", "options", "rows", "fields", "scored"),
    [
        ("criteo.tsv.gz", CRITEO, 48_784, 39, "criteo_unlabelled.tsv"),
        ("criteo_floats.csv", CRITEO, 200, 39, "criteo_unlabelled.tsv"),
        (
            "avazu.csv.gz",
            ["--label", "click", "--drop", "id", "--time", "hour"],
            23_299,
            23,
            "avazu_unlabelled.csv",
        ),
        ("criteo5.csv.gz", ["--label", "click", "--drop", "orig_index"], 115_382, 5, None),
        (
            "ipinyou_99.tsv",
            ["--label", "click", "--multi", "usertag", "--time", "timestamp"],
            99,
            27,
            None,
        ),
    ],
)
def test_the_public_logs(ctrlr, real_data, name, options, rows, fields, scored):
    logs = real_data / "logs"
    figures = ctrlr("encode", logs / name, *options, "-o", "log.svm", "--json").json
    assert (figures["rows"], figures["fields"]) == (rows, fields)
    if scored:
        ctrlr("train", "log.svm", "-o", "model")
        predictions = scores(ctrlr("predict", "model", logs / scored))
        assert len(predictions) == 200 and 0.05 < predictions.mean() < 0.4
