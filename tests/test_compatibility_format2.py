"""What was stored in version 2 of the formats still opens, scores and resumes alike.

The rows are synthetic, and models.json has the command that made each model. Never regenerate them.
"""

import json
from pathlib import Path

import pytest

from tests.test_compatibility import near, scores

FOLDER = Path(__file__).parent / "fixtures" / "format2"
LOG = FOLDER / "log.csv"
MODELS = json.loads((FOLDER / "models.json").read_text())


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.glob("*.ctrlr")))
def test_a_stored_model_scores_and_resumes_as_it_did(ctrlr, name):
    stored = MODELS[name]
    assert scores(ctrlr, FOLDER / name, LOG) == near(stored["scores"])
    if stored["resumed_scores"] is not None:  # a serving export cannot learn
        ctrlr("train", LOG, "--resume", FOLDER / name, "-o", "m")
        assert scores(ctrlr, "m", LOG) == near(stored["resumed_scores"])


def test_a_stored_checkpoint_finishes_its_run(ctrlr):
    ctrlr("train", LOG, "--resume", FOLDER / "stopped.ctrlr.ckpt", "-o", "m")
    columns = "--label", "click", "--numeric", "price", "--hash-bits", 8
    ctrlr("train", LOG, *columns, "--epochs", 3, "-o", "whole")
    assert scores(ctrlr, "m", LOG) == near(scores(ctrlr, "whole", LOG))


def test_a_stored_encoder_gives_the_rows_that_it_did(ctrlr):
    ctrlr("encode", LOG, "--encoder", FOLDER / "encoded.svm.json", "-o", "again.svm")
    assert Path("again.svm").read_text().startswith((FOLDER / "encoded.svm").read_text())
