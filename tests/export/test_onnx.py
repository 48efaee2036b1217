import json
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.shipped import FIELDS, ISOTONIC, PLATT, predicted, run_examples, train, write_log

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def exported(ctrlr):
    ctrlr("export", "model", "-o", "model.onnx")
    onnx.checker.check_model("model.onnx", full_check=True)
    return onnxruntime.InferenceSession("model.onnx")


def run(session, rows, padding=0):
    shape = len(rows), max(1, *map(len, rows))
    fields, values = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
    indices = np.full(shape, padding, np.uint64)
    for number, row in enumerate(rows):
        for place, entry in enumerate(row):
            fields[number, place], indices[number, place], values[number, place] = entry
    inputs = {"indices": indices.view(np.int64), "values": values, "fields": fields}
    return session.run(["score", "margin"], {i.name: inputs[i.name] for i in session.get_inputs()})


def assert_matches_predict(ctrlr, session, rows, padding=0):
    scores, margins = run(session, rows, padding)
    np.testing.assert_allclose(scores, predicted(ctrlr), rtol=0, atol=1e-5)
    np.testing.assert_allclose(margins, predicted(ctrlr, "--margin"), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "calibration"),
    [
        ("--optimizer sgd --lr 0.1 --l2 0.05", None),
        ("--optimizer ftrl --l1 0.01", None),
        ("--optimizer bayes --negatives-kept 0.2", PLATT),
        ("--negatives-kept 0.1 --no-bias", ISOTONIC),
        ("--optimizer lbfgs", None),
        ("--batch-size 32 --l2 0.01", None),
        ("--loss hinge", None),
        ("--loss perceptron", PLATT),
        ("--loss squared --optimizer exact", None),
        ("--loss softmax", None),
        ("--model fm --factors 5 --lr 0.3 --l2 0 --epochs 5", None),
        ("--model dnn --factors 5 --hidden 7,3 --batch-size 16 --epochs 5", ISOTONIC),
        ("--model dcn --factors 5 --cross-layers 3 --l2 0 --batch-size 16 --epochs 5", None),
        (
            "--model deepfm --l2 0 --activation sigmoid --dropout 0.2 --batch-size 16 --epochs 5",
            None,
        ),
    ],
)
def test_onnxruntime_agrees_with_predict(ctrlr, flags, calibration):
    rows = train(ctrlr, flags, calibration)
    assert_matches_predict(ctrlr, exported(ctrlr), rows)


@pytest.mark.parametrize(
    "model", ["ffm", *(f"{name} --batch-size 16" for name in ("dnn", "deepfm", "dcn"))]
)
def test_models_with_fields_agree_and_refuse_a_field_that_they_lack(ctrlr, model):
    rows = train(ctrlr, f"--model {model} --factors 3 --lr 0.2 --l2 0 --epochs 5", fielded=True)
    session = exported(ctrlr)
    assert_matches_predict(ctrlr, session, rows, padding=3)
    with pytest.raises(Exception, match="out of data bounds"):
        run(session, [[(FIELDS, 1, 1.0)]])


@pytest.mark.parametrize("first", [0, 2**63 - 20, 2**64 - 60])
def test_every_index_works(ctrlr, first):
    rows = train(ctrlr, "--model fm", first=first)
    assert_matches_predict(ctrlr, exported(ctrlr), rows, padding=first)
    assert Path("model.onnx").stat().st_size < 10_000


def test_a_model_without_weights_scores_by_its_bias(ctrlr):
    rows = train(ctrlr, "--optimizer ftrl --l1 100")
    assert ctrlr("export", "model", "-o", "model.onnx", "--json").json["features"] == 0
    assert_matches_predict(ctrlr, exported(ctrlr), rows)


def test_a_rare_click_keeps_its_digits(ctrlr):
    rows = train(ctrlr, "--negatives-kept 1e-8")
    np.testing.assert_allclose(run(exported(ctrlr), rows)[0], predicted(ctrlr), rtol=1e-5)


def test_metadata_has_the_tokens_and_rows_to_test_with(ctrlr):
    write_log("log.csv", 300, 0)
    ctrlr("train", "log.csv", "--label", "click", "--one-hot", "--model", "ffm", "-o", "model")
    session = exported(ctrlr)
    metadata = session.get_modelmeta().custom_metadata_map
    tests = json.loads(metadata["ctrlr"])["test_vectors"]
    rows = [list(zip(t["fields"], t["indices"], t["values"], strict=True)) for t in tests]
    assert run(session, rows)[0] == pytest.approx([test["score"] for test in tests], abs=1e-6)
    strongest = ctrlr("inspect", "model", "--json").json["strongest"][0]
    assert json.loads(metadata["ctrlr.tokens"])[strongest["index"] - 1] == strongest["name"]


def test_tensors_too_large_for_one_file_go_to_a_second(ctrlr, monkeypatch):
    monkeypatch.setattr("ctrlr.export.graph._LARGEST_FILE", 10_000)
    rows = train(ctrlr, "--model deepfm")
    assert_matches_predict(ctrlr, exported(ctrlr), rows)
    assert Path("model.onnx").stat().st_size < 10_000 < Path("model.onnx.data").stat().st_size
    assert "two files" in ctrlr("export", "model", "--format", "onnx", "-o", "-", status=1).err


def test_the_example_in_the_docs_runs(ctrlr, write):
    train(ctrlr)
    exported(ctrlr)
    expected = predicted(ctrlr, data=write("two.svm", "0 3:1 17:1 40:0.5\n0 5:1\n"))
    assert run_examples("export.md", "onnxruntime")["scores"] == pytest.approx(expected, abs=1e-6)


def test_a_missing_extra_gives_the_install_command(ctrlr, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert 'pip install ".[onnx]"' in ctrlr("export", "model", "-o", "model.onnx", status=1).err
