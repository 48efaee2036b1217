"""What was stored in version 3 of the formats still opens, scores alike, and resumes.

The rows are synthetic, and models.json has the command that made each model. Never regenerate them.
"""

import json
import shutil
from pathlib import Path

import pytest

from ctrlr.persistence.model_file import load_model
from tests.test_compatibility import near

FOLDER = Path(__file__).parent / "fixtures" / "format3"
MODELS = json.loads((FOLDER / "models.json").read_text())


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.glob("*.ctrlr")))
def test_a_stored_model_scores_as_it_did_and_resumes(ctrlr, name):
    data, model = FOLDER / MODELS[name]["data"], load_model(FOLDER / name)
    lines = ctrlr("predict", FOLDER / name, data).out.splitlines()
    assert list(map(float, " ".join(lines[:4] + lines[-4:]).split())) == near(
        MODELS[name]["scores"]
    )
    if not model.is_frozen:
        ctrlr("train", data, "--resume", FOLDER / name, "--epochs", 1, "-o", "m")
        assert load_model("m").history.passes > model.history.passes


def test_a_model_knows_the_late_labels_that_it_learned(ctrlr):
    line = FOLDER / "log.csv", "--resume", FOLDER / "bids.ctrlr", "--as-of", "2025-01-07"
    ctrlr("train", *line, "-o", "m")
    assert load_model("m").joint == load_model(FOLDER / "bids.ctrlr").joint


def test_a_stored_encoder_and_config_still_serve(ctrlr, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, Path.cwd() / "copy"))
    ctrlr("encode", "log.csv", "--encoder", "encoded.svm.json", "-o", "again.svm")
    assert Path("again.svm").read_text() == Path("encoded.svm").read_text()
    ctrlr("train", "log.csv", "--config", "config.toml", "-o", "m")
    assert load_model("m").outputs == ("sale", "amount")
