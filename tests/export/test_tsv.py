"""The scorer under test is the one printed in docs/export.md."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.shipped import ISOTONIC, PLATT, predicted, run_examples, train, write_log

AWKWARD = ("a", "tab\there", "two\nlines", '"#100%"', "北京+1", "", "=1+1", "%41", "x\u2028y")


@pytest.fixture(scope="module")
def docs():
    pytest.importorskip("sklearn")
    return SimpleNamespace(**run_examples("export.md", "def "))


def exported(ctrlr, docs):
    ctrlr("export", "model", "-o", "weights.tsv")
    return docs.read_tsv("weights.tsv")


@pytest.mark.parametrize(
    ("flags", "calibration", "first"),
    [
        ("--optimizer sgd --lr 0.1 --l2 0.05", None, 0),
        ("--optimizer ftrl --l1 0.01 --negatives-kept 0.1", PLATT, 2**64 - 60),
        ("--optimizer ftrl --l1 100", None, 1),
        ("--optimizer bayes --negatives-kept 0.2", PLATT, 1),
        ("--optimizer bayes --no-bias", ISOTONIC, 1),
        ("--loss hinge", None, 1),
        ("--loss hinge", ISOTONIC, 1),
        ("--loss squared --optimizer exact", None, 1),
        ("--loss softmax", None, 1),
        ("--model fm --factors 5 --lr 0.3 --l2 0 --epochs 5 --negatives-kept 0.5", PLATT, 1),
    ],
)
def test_the_documented_scorer_agrees_with_predict(ctrlr, docs, flags, calibration, first):
    rows = train(ctrlr, flags, calibration, first=first)
    table = exported(ctrlr, docs)
    scores = [docs.score(*table, {index: value for _, index, value in row}) for row in rows]
    np.testing.assert_allclose(scores, predicted(ctrlr), rtol=0, atol=1e-5)
    for test in table[0]["test_vectors"]:
        row = dict(zip(test["indices"], test["values"], strict=True))
        assert docs.score(*table, row) == pytest.approx(test["score"], abs=1e-5)


@pytest.mark.parametrize(
    "flags",
    [
        "--hash-bits 24",
        "--hash-bits 3 --model fm --lr 0.3 --l2 0",
        "--one-hot --optimizer ftrl --l1 0.005",
        "--one-hot --min-count 3 --optimizer ftrl --l1 0.001",
        "--one-hot --min-count 3 --keep-negatives 0.1 --model fm",
    ],
)
def test_the_documented_encoder_scores_a_raw_log(ctrlr, docs, flags):
    write_log("train.csv", 600, 0, AWKWARD)
    rows = write_log("test.csv", 200, 1, (*AWKWARD, "new"))
    ctrlr("train", "train.csv", *f"--label click --numeric price {flags} -o model".split())
    header, names, features = exported(ctrlr, docs)
    vocabulary = docs.read_vocabulary(features)
    given = [(header["encoding"], vocabulary, row) for row in rows]
    encoded = [(docs.encode(*each), docs.fields_of(*each)) for each in given]
    scores = [docs.score(header, names, features, *row) for row in encoded]
    np.testing.assert_allclose(scores, predicted(ctrlr, data="test.csv"), rtol=0, atol=1e-5)
    buckets = header["encoding"]["test_vectors"]["buckets"]
    assert {cell: docs.bucket(cell) for cell in buckets} == buckets


def test_zero_weights_stay_out(ctrlr, docs):
    train(ctrlr, "--optimizer ftrl --l1 0.01")
    facts, features = ctrlr("inspect", "model", "--json").json, exported(ctrlr, docs)[2]
    assert 0 < len(features) == facts["nonzero_weights"] < facts["features"]
    assert list(features) == sorted(features)


def test_no_token_reads_as_a_formula(ctrlr, docs, write):
    write("log.csv", "click,=cmd\n1,a\n0,b\n")
    ctrlr("train", "log.csv", "--label", "click", "--one-hot", "-o", "model")
    tokens = {line["token"] for line in exported(ctrlr, docs)[2].values()}
    assert tokens == {"%3Dcmd=a", "%3Dcmd=b"}


def test_it_is_the_same_in_pieces_and_on_standard_output(ctrlr, docs, monkeypatch):
    train(ctrlr, "--model fm")
    exported(ctrlr, docs)
    monkeypatch.setattr("ctrlr.export.tsv._NUMBERS_AT_ONCE", 50)
    piped = ctrlr("export", "model", "--format", "tsv", "-o", "-")
    assert piped.out == Path("weights.tsv").read_text()
    assert "48 features" in piped.err


def test_a_kernel_model_is_inspected_but_not_exported(ctrlr):
    train(ctrlr, "--model kernel --loss squared")
    assert ctrlr("inspect", "model", "--json").json["strongest"] == []
    assert "--model kernel" in ctrlr("export", "model", "-o", "weights.tsv", status=1).err


def test_mistakes_are_refused_and_write_nothing(ctrlr):
    train(ctrlr, "--model dnn")
    before = Path("model").read_bytes()
    refused = ctrlr("export", "model", "-o", "weights.tsv", status=1)
    assert "--model dnn. Use --format onnx or serving." in refused.err
    assert "--format" in ctrlr("export", "model", "-o", "weights.txt", status=2).err
    assert (
        "also an input" in ctrlr("export", "model", "--format", "tsv", "-o", "model", status=2).err
    )
    assert Path("model").read_bytes() == before
    assert not list(Path().glob("weights*"))
