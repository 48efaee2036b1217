import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ctrlr.persistence.model_file import load_model
from ctrlr.runtime.progress import Observer
from ctrlr.training import learner
from tests import planted
from tests.rows import fit

if sys.platform == "win32":
    pytest.skip("these need POSIX signals", allow_module_level=True)

from tests.dying import die_at

# Two windows, so with a checkpoint every 25,000 rows the first epoch has four steps.
ROWS, EVERY = 70_000, ("--checkpoint-every", "25k")
OLD_MODEL = (Path(__file__).parents[1] / "fixtures" / "format1" / "sgd.ctrlr").read_bytes()
RUNS = {
    "linear": "{0}/train.svm --epochs 3",
    "validated": "{0}/train.svm --valid {0}/valid.svm --lr 2",
    "fm": "{0}/train.svm --model fm --epochs 2 --lr 0.1",
    "ftrl": "{0}/train.svm --optimizer ftrl --epochs 2 --lr 0.1 --keep-negatives 0.95",
    "network": "{0}/train.svm --model dnn --factors 4 --hidden 8 --dropout 0.1 --epochs 2 "
    "--lr 0.1 --threads 1",
    "one-hot": "{0}/train.csv --label click --one-hot --epochs 2 --lr 0.1",
}
KILLED, INTERRUPTED = -signal.SIGKILL, 130


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    (folder / "train.svm").write_text(planted.libsvm(ROWS))
    (folder / "valid.svm").write_text(planted.libsvm(2000, seed=2))
    (folder / "train.csv").write_text(planted.log(ROWS))
    return folder


@pytest.fixture
def unbroken(ctrlr):
    """The bytes of the model of a run that takes no checkpoint."""

    def call(*arguments):
        ctrlr("train", *arguments, "-o", "unbroken")
        content = Path("unbroken").read_bytes()
        os.unlink("unbroken")
        return content

    return call


@pytest.mark.parametrize(
    ("run", "point", "count", "sent", "epoch"),
    [
        ("linear", "step", 2, "SIGKILL", 1),
        ("linear", "step", 3, "SIGINT", 1),  # at the end of a window
        ("linear", "step", 4, "SIGTERM+SIGTERM", 1),  # at the end of an epoch, as `timeout` sends
        ("linear", "step", 10, "SIGTERM", 3),
        ("linear", "saved", 2, "SIGKILL", 1),  # a checkpoint, over the one before
        ("linear", "saved", 9, "SIGKILL", 3),  # the model
        ("validated", "judging", 1, "SIGTERM", 2),
        ("validated", "judging", 2, "SIGKILL", 2),
        ("fm", "step", 1, "SIGINT", 1),
        ("fm", "step", 7, "SIGKILL", 2),
        ("ftrl", "step", 6, "SIGTERM", 2),
        ("network", "step", 2, "SIGKILL", 1),
        ("network", "step", 6, "SIGINT", 2),
        ("one-hot", "step", 2, "SIGTERM", 1),
        ("one-hot", "step", 7, "SIGKILL", 2),
    ],
)
def test_a_killed_run_resumes_to_the_same_bytes(
    ctrlr, write, unbroken, data, run, point, count, sent, epoch
):
    arguments = RUNS[run].format(data).split()
    expected = unbroken(*arguments)
    write("m", OLD_MODEL)
    status, err = die_at(point, count, sent, "train", *arguments, *EVERY, "-o", "m")
    assert status == (KILLED if sent == "SIGKILL" else INTERRUPTED)
    assert ("--resume m.ckpt" in err) == (sent != "SIGKILL")
    assert Path("m").read_bytes() == OLD_MODEL
    assert load_model("m.ckpt").checkpoint.epoch == epoch

    ctrlr("train", *arguments, *EVERY, "--resume", "m.ckpt", "-o", "m")
    assert Path("m").read_bytes() == expected
    assert os.listdir() == ["m"]


def test_a_signal_during_the_last_save_lets_it_finish(unbroken, data):
    arguments = data / "valid.svm", "--checkpoint-every", "1h"
    expected = unbroken(*arguments)
    assert die_at("saved", 1, "SIGTERM", "train", *arguments, "-o", "m")[0] == 0
    assert Path("m").read_bytes() == expected


@pytest.mark.parametrize("point", ["step", "saved"])
def test_without_checkpoints_a_signal_leaves_only_the_old_model(write, data, point):
    write("m", OLD_MODEL)
    assert die_at(point, 1, "SIGTERM", "train", data / "valid.svm", "-o", "m")[0] == INTERRUPTED
    assert os.listdir() == ["m"]
    assert Path("m").read_bytes() == OLD_MODEL


@pytest.mark.parametrize("threads", [1, 2])
def test_a_signal_is_obeyed_while_a_pipe_is_silent(ctrlr, unbroken, write, threads):
    text = planted.libsvm(120_000).encode()  # one window, and enough to fill the buffers after it
    expected = unbroken(write("all.svm", text))
    line = [sys.executable, "-m", "ctrlr", "train", "-", "-o", "m", "--threads", str(threads)]
    line += ["--checkpoint-every", "65536"]
    with subprocess.Popen(line, stdin=subprocess.PIPE) as process:
        try:
            process.stdin.write(text)
            process.stdin.flush()
            while not os.path.exists("m.ckpt") and process.poll() is None:
                time.sleep(0.02)
            process.terminate()
            assert process.wait(timeout=300) == INTERRUPTED
        finally:
            process.kill()
    assert load_model("m.ckpt").checkpoint.rows == 65_536
    ctrlr("train", "all.svm", "--resume", "m.ckpt", "-o", "m")
    assert Path("m").read_bytes() == expected
    assert not os.path.exists("m.ckpt")


@pytest.fixture
def stop_at():
    """Train in this process, and leave m.ckpt as of that many steps."""

    def call(steps, path, resumed=None, valid=None, **given):
        calls = iter(range(1, 1000))

        class Stopping(Observer):
            def on_rows(self, rows):
                if next(calls) == steps:
                    signal.raise_signal(signal.SIGTERM)

        with pytest.raises(KeyboardInterrupt):
            fit(path, valid, resumed, "m", observers=[Stopping()], checkpoint_every=500, **given)

    return call


def test_a_run_may_be_stopped_again_and_again(ctrlr, unbroken, stop_at, write, data):
    """It continues a model, and its clock is due to restart in the middle of a window."""
    ctrlr("train", write("first.svm", planted.libsvm(300, seed=5)), "-o", "first")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learner, "_LONGEST_CLOCK", 700)
        expected = unbroken(data / "valid.svm", "--resume", "first", "--epochs", 2)
        stop_at(2, data / "valid.svm", load_model("first"), epochs=2)
        for _ in range(4):
            stop_at(1, data / "valid.svm", load_model("m.ckpt"))
        ctrlr("train", data / "valid.svm", "--resume", "m.ckpt", "-o", "m")
    assert Path("m").read_bytes() == expected


@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize(
    "change",
    [
        lambda lines: [lines[1], lines[0], *lines[2:]],
        lambda lines: ["0 1:2 2:1 3:1 4:1\n", *lines[1:]],
        lambda lines: lines[:100],
    ],
    ids=["order", "one row", "cut"],
)
def test_a_checkpoint_refuses_other_rows(ctrlr, stop_at, write, steps, change):
    lines = planted.libsvm_lines(2000)
    stop_at(steps, write("a.svm", "".join(lines)), epochs=2)
    saved = Path("m.ckpt").read_bytes()
    write("a.svm", "".join(change(lines)))
    done = ctrlr("train", "a.svm", "--resume", "m.ckpt", *EVERY, "-o", "m", status=1)
    assert "a.svm: these are not the rows that the checkpoint was learning" in done.err
    assert Path("m.ckpt").read_bytes() == saved
    assert not os.path.exists("m")


def test_a_checkpoint_refuses_another_run(ctrlr, stop_at, data):
    path = data / "valid.svm"
    stop_at(1, path)
    for options, named in (
        (("--lr", 7), "--lr cannot change"),
        (("--valid", path), "without --valid"),
        (("--workers", 2), "from one machine"),
    ):
        assert (
            named in ctrlr("train", path, "--resume", "m.ckpt", *options, "-o", "m", status=2).err
        )
    assert "use --resume m.ckpt" in ctrlr("train", path, *EVERY, "-o", "m").err


def test_a_checkpoint_refuses_other_held_out_rows(ctrlr, stop_at, write, data):
    path, same = data / "valid.svm", write("same.svm", planted.libsvm(500, seed=3))
    stop_at(5, path, valid=same, epochs=50)
    resume = path, "--resume", "m.ckpt", "-o", "m", "--valid"
    other = write("other.svm", planted.libsvm(500, seed=4))
    assert "--valid does not hold the rows" in ctrlr("train", *resume, other, status=1).err
    ctrlr("train", *resume, same)


@pytest.mark.parametrize("output", ["-", os.devnull])
def test_checkpoints_need_a_file_to_go_beside(ctrlr, data, output):
    error = ctrlr("train", data / "valid.svm", *EVERY, "-o", output, status=2).err
    assert "-o must name a file" in error


def test_checkpoints_by_the_clock_come_between_windows(data):
    saved = []

    def progress(stage, *_):
        if stage == "epoch 1":
            saved.append(os.path.exists("m.ckpt") and load_model("m.ckpt").checkpoint.rows)

    for every, expected in (("0s", [65_536, ROWS]), ("1h", [False, False])):
        saved.clear()
        given = {"checkpoint_every": every, "lr": 0.1}
        fit(data / "train.svm", **given, output="m", progress=progress)
        assert saved == expected


def test_an_input_that_was_learned_is_known_under_any_name(ctrlr, write):
    for day in (1, 2, 3):
        write(f"day{day}.svm", planted.libsvm(100, seed=day))
    ctrlr("train", "day1.svm", "-o", "m")
    assert "already" not in ctrlr("train", "day2.svm", "--resume", "m", "-o", "m").err
    os.rename("day1.svm", "retry.svm")
    err = ctrlr("train", "day3.svm", "retry.svm", "--resume", "m", "-o", "n").err
    assert err.startswith("Warning: retry.svm: the model has already learned from this input.\n")
    assert err.count("already") == 1
    piped = Path("day2.svm").read_bytes()
    assert "already learned" in ctrlr("train", "-", "--resume", "m", "-o", "n", stdin=piped).err
