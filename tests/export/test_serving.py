import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import ctrlr as api
from ctrlr.persistence.container import read_container, write_container
from ctrlr.persistence.model_file import load_model
from tests import shipped
from tests.serving.cases import ENCODINGS, as_text, predicted, random_rows, train

ROWS = random_rows(50, 1, new=True)


def export(ctrlr, model, *flags):
    return ctrlr("export", model, "--format", "serving", *flags, "-o", "live.ctrlr", "--json").json


def test_optimizer_state_and_zero_weights_are_left_out(ctrlr, write):
    rows = (f"{row % 2} {1 + row % 2}:1 {row + 10}:1\n" for row in range(20_000))
    ctrlr("train", write("rows", "".join(rows)), "--optimizer", "ftrl", "--l1", 1e-3, "-o", "model")
    assert export(ctrlr, "model")["features"] == 2
    assert os.path.getsize("live.ctrlr") < os.path.getsize("model") / 10
    whole, small = (ctrlr("eval", name, "rows", "--json").json for name in ("model", "live.ctrlr"))
    assert small["log_loss"] == pytest.approx(whole["log_loss"])
    assert small["unseen_entries"] == 0


def test_indices_of_64_bits_are_kept(ctrlr):
    shipped.train(ctrlr, "--model fm", first=2**63)
    export(ctrlr, "model")
    found = shipped.predicted(ctrlr, model="live.ctrlr")
    np.testing.assert_allclose(found, shipped.predicted(ctrlr), rtol=1e-5)


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_only_a_file_that_nothing_writes_into_stays_mapped(ctrlr):
    export(ctrlr, train(ctrlr, encoding="one_hot"))
    shutil.copy("live.ctrlr", "served.ctrlr")
    models = [api.load("model.ctrlr"), api.load("live.ctrlr")]
    served = load_model("served.ctrlr", mapped=True)
    maps = Path("/proc/self/maps").read_text()
    assert [name for name in os.listdir() if os.path.abspath(name) in maps] == ["served.ctrlr"]
    assert served.is_frozen
    models.append(pickle.loads(pickle.dumps(models[1])))
    export(ctrlr, train(ctrlr))  # the file is replaced, and the old one lives on
    assert len({model.score(as_text(ROWS[0])) for model in models}) == 1


@pytest.mark.parametrize("name", ["model.ctrlr", "live.ctrlr"])
def test_writing_into_the_file_leaves_a_loaded_model_alone(ctrlr, name):
    export(ctrlr, train(ctrlr, encoding="one_hot"))
    model, rows = api.load(name), list(map(as_text, ROWS))
    before = api.load(name).rank({}, rows).tolist()
    for content in (bytes(os.path.getsize(name)), b""):
        Path(name).write_bytes(content)  # in place, as cp does
        assert model.rank({}, rows).tolist() == before


def test_it_cannot_be_resumed(ctrlr):
    export(ctrlr, train(ctrlr))
    refusal = ctrlr("train", "train.csv", "--resume", "live.ctrlr", "-o", "next", status=1)
    assert "A serving export cannot be resumed" in refusal.err
    with pytest.raises(api.ModelError, match="serving export"):
        api.fit("train.csv", resume=api.load("live.ctrlr"))


@pytest.mark.parametrize("training", ["fm", "bayes", "softmax"])
def test_other_commands_take_it_as_they_take_the_model(ctrlr, training):
    export(ctrlr, train(ctrlr, training, "one_hot"))
    found = []
    for name in ("model.ctrlr", "live.ctrlr"):
        ctrlr("export", name, "-o", "weights.tsv")
        lines = Path("weights.tsv").read_text().splitlines()
        strongest = ctrlr("inspect", name, "--json").json["strongest"]
        explained = ctrlr("inspect", name, "--explain", "train.csv", "--rows", 1).out
        table = [line for line in lines if not line.startswith("#")]
        found.append((table, strongest, explained.splitlines()[-5:]))
    assert found[0] == found[1]
    ctrlr("export", "live.ctrlr", "-o", "again.ctrlr")
    assert Path("again.ctrlr").read_bytes() == Path("live.ctrlr").read_bytes()


@pytest.mark.parametrize("training", ["fm", "ffm", "deepfm"])
def test_float16_reports_its_cost(ctrlr, training):
    model = train(ctrlr, training)
    cost = export(ctrlr, model, "--float16", "--valid", "train.csv")["float16"]
    assert load_file("live.ctrlr")["vectors"].dtype == np.float16
    for key, name in (("before", model), ("after", "live.ctrlr")):
        assert cost[key] == ctrlr("eval", name, "train.csv", "--json").json["log_loss"]
    assert 0 < abs(cost["after"] - cost["before"]) < 1e-3
    halved = predicted(ctrlr, "live.ctrlr", ROWS)
    np.testing.assert_allclose(halved, predicted(ctrlr, model, ROWS), atol=5e-3)
    ranked = api.load("live.ctrlr").rank({}, list(map(as_text, ROWS)))
    np.testing.assert_allclose(ranked, halved, atol=1e-5)


def test_float16_is_refused_where_it_means_nothing(ctrlr):
    line = "export", train(ctrlr), "--float16", "-o"
    assert "--model linear has none" in ctrlr(*line, "live.ctrlr", status=2).err
    assert "--format serving" in ctrlr(*line, "weights.tsv", status=2).err


@pytest.mark.parametrize("encoding", [name for name in ENCODINGS if name != "learned"])
def test_the_documented_encoder_passes_the_test_rows(ctrlr, encoding):
    export(ctrlr, model := train(ctrlr, "fm", encoding))
    ctrlr("export", model, "-o", "weights.tsv")
    docs = shipped.run_examples("export.md", "def ")
    header, names, features = docs["read_tsv"]("weights.tsv")
    rules, vocabulary = header["encoding"], docs["read_vocabulary"](features)
    stored = ctrlr("inspect", "live.ctrlr", "--json").json["serving"]["test_rows"]
    assert len({vector["score"] for vector in stored}) == len(stored) > 2
    for vector in stored + rules["test_rows"]:
        tokens = [token for _, token, _ in docs["tokenize"](rules, vector["row"])]
        assert tokens == vector["tokens"]
        row = docs["encode"](rules, vocabulary, vector["row"])
        assert row == pytest.approx(dict(zip(vector["indices"], vector["values"], strict=True)))
        assert api.load(model).score(vector["row"]) == pytest.approx(vector["score"], rel=1e-5)
    given = [(rules, vocabulary, as_text(row)) for row in ROWS]
    rows = [(docs["encode"](*each), docs["fields_of"](*each)) for each in given]
    scores = [docs["score"](header, names, features, *row) for row in rows]
    np.testing.assert_allclose(scores, predicted(ctrlr, model, ROWS), atol=1e-5)


def test_well_sealed_nonsense_scores_or_is_refused(ctrlr):
    export(ctrlr, train(ctrlr, "fm", "one_hot"))
    document, arrays = read_container("live.ctrlr")
    changes = [lambda a: a[:-1], lambda a: a[:0], lambda a: a * 0, lambda a: a[::-1], np.float64]
    refused = 0
    for name in arrays:
        for change in changes:
            write_container("m", document, arrays | {name: change(arrays[name])})
            try:
                assert np.isfinite(api.load("m").score(as_text(ROWS[0])))
            except api.ModelError:
                refused += 1
    assert refused > len(arrays)
