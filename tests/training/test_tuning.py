import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ctrlr.config.common import Resources
from ctrlr.data import windows
from ctrlr.data.feature_map import FeatureMap
from ctrlr.data.windows import Spool
from ctrlr.search.splits import folds
from ctrlr.training.pipeline import TrainingData
from tests.rows import click_rows, write_rows


@pytest.fixture(autouse=True)
def _files(_work_in_a_fresh_folder):
    write_rows("a.svm", *click_rows(600, real=True), with_fields=True)
    write_rows("v.svm", *click_rows(300, seed=1, real=True), with_fields=True)


def tuned(ctrlr, flags, data="a.svm"):
    return ctrlr("tune", data, "-o", "best", "--json", *flags.split()).json


def assert_reproduced(ctrlr, data="a.svm"):
    ctrlr("train", data, "--config", "best.toml", "-o", "again")
    assert ctrlr("predict", "again", data).out == ctrlr("predict", "best", data).out


@pytest.mark.parametrize(
    "flags",
    [
        "--valid v.svm",
        "--valid v.svm --model fm",
        "--folds 3 --lr 0.1,0.3",
        "--folds 3 --shuffle-folds --optimizer bayes",
        "--valid v.svm --optimizer lbfgs",
        "--valid v.svm --loss logistic,hinge --batch-size 1,16 --no-bias",
        "--folds 2 --loss softmax --l2 0.001,0.1",
        "--folds 2 --model kernel --kernel rbf,poly --degree 2,3 --landmarks 100",
        "--valid v.svm --model linear,fm --factors 2,4 --lr 0.1",
        "--folds 2 --model dnn --hidden 8 --hidden 8,4 --epochs 3",
    ],
)
def test_the_config_reproduces_the_winner(ctrlr, flags):
    assert len(tuned(ctrlr, flags)["candidates"]) > 1
    assert_reproduced(ctrlr)


def test_the_winner_is_the_best_of_separate_runs_and_losers_are_dropped(ctrlr):
    ranking = tuned(ctrlr, "--valid v.svm --lr 0.001,0.3 --l2 0.001,1")["candidates"]
    losses = []
    for entry in ranking:
        flags = [word for name, value in entry["options"].items() for word in (f"--{name}", value)]
        epochs = ctrlr("train", "a.svm", "--valid", "v.svm", *flags, "-o", "m", "--json").json[
            "epochs"
        ]
        losses.append(min(epoch["valid_log_loss"] for epoch in epochs))
    assert ranking[0]["valid_log_loss"] == losses[0] == min(losses)
    assert ctrlr("eval", "best", "v.svm", "--json").json["log_loss"] == pytest.approx(losses[0])
    assert [ranking[0]["status"], ranking[-1]["status"]] == ["finished", "dropped"]


def test_threads_memory_and_a_pipe_change_nothing(ctrlr):
    flags = "--folds 3 --lr 0.03,0.1,0.2,0.3,1 --l2 0,1e-4,1e-3,1e-2"
    one = tuned(ctrlr, f"{flags} --threads 1")
    line = f"tune - {flags} --threads 4 --memory 1k -o piped --json".split()
    four = ctrlr(*line, stdin=Path("a.svm").read_bytes()).json
    assert one["candidates"] == four["candidates"]
    assert ctrlr("predict", "piped", "v.svm").out == ctrlr("predict", "best", "v.svm").out


def test_a_raw_log_keeps_its_encoding_in_the_model_and_the_config(ctrlr):
    ctrlr("synth", "--rows", 1500, "--format", "csv", "-o", "log.csv")
    encoding = "--label click --drop timestamp --numeric I1,I2 --cross C1,C2 --keep-negatives 0.5"
    tuned(ctrlr, f"--folds 2 {encoding} --seed 7 --lr 0.05,0.1", "log.csv")
    assert_reproduced(ctrlr, "log.csv")


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="needs /dev/fd")
def test_no_config_is_written_beside_a_stream(ctrlr):
    with open("piped", "wb") as stream:
        output = f"/dev/fd/{stream.fileno()}"
        assert ctrlr("tune", "a.svm", "--folds", 2, "-o", output, "--json").json["config"] is None
    assert len(ctrlr("predict", "piped", "v.svm").out.split()) == 300


def test_full_batch_descent_is_not_dropped_after_its_first_step(ctrlr):
    ranking = tuned(ctrlr, "--valid v.svm --batch-size 1,all")["candidates"]
    (full,) = (entry for entry in ranking if entry["options"] == {"batch_size": "all"})
    assert full["status"] == "finished" and full["best_epoch"] > 1


def test_a_candidate_that_diverges_comes_last(ctrlr):
    flags = "--valid v.svm --optimizer sgd --loss squared --l2 0"
    assert tuned(ctrlr, f"{flags} --lr 50,0.01")["candidates"][1]["status"] == "failed"
    line = f"tune a.svm -o none {flags} --lr 50,60".split()
    assert "No candidate came through" in ctrlr(*line, status=1).err
    assert not list(Path().glob("none*"))


def test_candidates_from_a_config_and_the_table(ctrlr, write):
    write(
        "c.toml", '[train]\nmodel = "dnn"\nhidden = [8, 4]\nepochs = 1\n[tune]\nlr = [0.1, 0.2]\n'
    )
    shown = ctrlr("tune", "a.svm", "--valid", "v.svm", "--config", "c.toml", "-o", "best").out
    assert [line.split()[:2] for line in shown.splitlines()[:3]] == [
        ["rank", "options"], ["1", "--lr"], ["2", "--lr"]
    ]  # fmt: skip
    assert tomllib.loads(Path("best.toml").read_text())["train"]["hidden"] == [8, 4]


def test_a_candidate_takes_only_the_options_that_apply_to_it(ctrlr):
    ranking = tuned(ctrlr, "--valid v.svm --model linear,fm --optimizer sgd,lbfgs --factors 4,8")
    assert sorted(tuple(entry["options"].values()) for entry in ranking["candidates"]) == [
        ("fm", "sgd", 4),
        ("fm", "sgd", 8),
        ("linear", "lbfgs"),
        ("linear", "sgd"),
    ]


@pytest.mark.parametrize("shuffled", [False, True])
def test_no_fold_trains_on_its_future_or_on_its_own_rows(shuffled):
    spool = Spool(Resources())
    for first in (0, 20, 40):  # each row's label is its number, and it has a feature of its own
        offsets, numbers = np.arange(21, dtype=np.int32), np.arange(first, first + 20.0)
        slots, ones = numbers.astype(np.uint32) + 2, np.ones(20, np.float32)
        rows = windows.Rows(offsets, slots, offsets, ones, np.empty(0, np.uint16), numbers, ones)
        spool.append(windows.Window(rows, first + 22))
    judged = []
    source = SimpleNamespace(negatives_kept=1.0, source=SimpleNamespace(name="a"))
    data = TrainingData(source, FeatureMap(np.arange(60, dtype=np.uint64)), Resources(), spool)
    for fold in folds(data, 3, shuffled, 0):
        held_rows = [window.rows for window in fold.validation.read(None)]
        learned = [label for window in fold.windows() for label in window.rows.labels]
        own = [label for rows in held_rows for label in rows.labels]
        assert learned == (
            sorted(set(range(60)) - set(own)) if shuffled else list(range(int(own[0])))
        )
        assert not any(rows.slots.any() for rows in held_rows)
        judged += own
    assert sorted(judged) == list(range(0 if shuffled else 15, 60))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "either --valid DATA or --folds K"),
        ("--folds 2 --valid v.svm", "either --valid DATA or --folds K"),
        ("--valid v.svm --shuffle-folds", "needs --folds"),
        ("--folds 2 --lr 0.1,x", "not a finite number"),
        ("--folds 2 --factors 4,8", "Use --model fm"),
        ("--folds 2 --optimizer adagrad,exact", "Use --loss squared"),
        ("--folds 2 --loss logistic,squared", "labels differently"),
        ("--folds 2 --model linear,kernel", "Give --loss squared"),
        ("--folds 2 --seed 1,2 --keep-negatives 0.5", "one --seed"),
        ("--folds 2 --save-config m", "same file"),
        ("--folds 2 --seed " + ",".join(map(str, range(1001))), "1,000 candidates"),
    ],
    ids=lambda text: text[:50],
)
def test_nonsense_is_refused_before_reading(ctrlr, write, flags, cause):
    assert cause in ctrlr("tune", write("bad", "?"), "-o", "m", *flags.split(), status=2).err


def test_a_slow_starter_that_wins_is_not_dropped(ctrlr):
    flags = "--valid v.svm --optimizer sgd --lr 0.003,1 --l2 0.001 --epochs 60"
    ranking = tuned(ctrlr, flags)["candidates"]
    assert (ranking[0]["options"]["lr"], ranking[0]["status"]) == (0.003, "finished")
    assert ranking[0]["best_epoch"] > 20


def test_only_its_own_unchanged_config_is_written_over(ctrlr, write):
    flags = "--valid v.svm --lr 0.1,0.3"
    assert tuned(ctrlr, flags)["config"] == tuned(ctrlr, flags)["config"] == "best.toml"
    write("best.toml", edited := Path("best.toml").read_text() + "# mine\n")
    assert tuned(ctrlr, flags)["config"] == "best.2.toml"
    assert Path("best.toml").read_text() == edited


def test_folds_tell_of_a_class_that_their_training_lacks(ctrlr, write):
    write("rows.svm", "".join(f"{row % 2 + (row > 110)} {row % 2 + 1}:1\n" for row in range(120)))
    flags = "--loss", "softmax", "--lr", "0.1,0.2", "--folds", 2
    assert "fold 2: its log loss leaves out" in ctrlr("tune", "rows.svm", *flags, "-o", "m").err
