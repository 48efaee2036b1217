"""What earlier releases stored still opens and scores alike. The fixtures' rows are synthetic."""

import json
from pathlib import Path

import pytest

from ctrlr.persistence.model_file import load_model

FOLDER = Path(__file__).parent / "fixtures" / "format1"
STORED = json.loads((FOLDER / "scores.json").read_text())
STOPPED = "stopped.ctrlr.ckpt"


def scores(ctrlr, model, data):
    lines = ctrlr("predict", model, FOLDER / data).out.splitlines()[:8]
    return [float(cell) for line in lines for cell in line.split()]


def test_every_stored_model_has_its_scores():
    assert {path.name for path in FOLDER.glob("*.ctrlr*")} == set(STORED)


@pytest.mark.parametrize("name", STORED)
def test_a_stored_model_scores_as_it_did(ctrlr, name):
    found = scores(ctrlr, FOLDER / name, STORED[name]["data"])
    assert found == pytest.approx(STORED[name]["scores"], rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(
    "name", ["sgd", "ftrl", "bayes", "softmax", "fm", "ffm", "dnn", "deepfm", "hashed"]
)
def test_a_stored_model_resumes(ctrlr, name):
    stored = FOLDER / f"{name}.ctrlr"
    ctrlr("train", FOLDER / STORED[stored.name]["data"], "--resume", stored, "-o", "m")
    assert load_model("m").parameters.steps > load_model(stored).parameters.steps


def test_a_stored_checkpoint_finishes_its_run(ctrlr):
    rows = FOLDER / "clicks.ffm"
    ctrlr("train", rows, "--valid", rows, "--resume", FOLDER / STOPPED, "-o", "m")
    ctrlr("train", rows, "--valid", rows, "--epochs", 3, "--lr", 0.2, "--l2", 0.01, "-o", "whole")
    assert scores(ctrlr, "m", rows) == pytest.approx(scores(ctrlr, "whole", rows), rel=1e-4)


def test_a_stored_config_gives_the_model_that_it_did(ctrlr):
    ctrlr("train", FOLDER / "log.csv", "--config", FOLDER / "config.toml", "-o", "m")
    expected = STORED["hashed.ctrlr"]["scores"]
    assert scores(ctrlr, "m", "log.csv") == pytest.approx(expected, rel=1e-4)
