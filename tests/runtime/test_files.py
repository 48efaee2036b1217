"""Outputs and temporary files when a disk is full, a folder is locked or a run is killed."""

import ctypes
import os
import signal
import stat
import sys
from pathlib import Path

import pytest

from ctrlr.errors import DataError
from ctrlr.runtime.files import atomic_output, atomic_path, check_writable
from tests import planted
from tests.rows import fit

if sys.platform == "win32":
    pytest.skip("these need POSIX limits and permissions", allow_module_level=True)

import resource

from tests.dying import die_at


def disk_with_room_for(size):
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))}


def tree():
    return sorted(str(path) for path in Path().rglob("*"))


@pytest.fixture
def old_model(ctrlr, write):
    """Also warms the cache of kernels, which could not be written under a limit."""
    ctrlr("train", write("a.svm", planted.libsvm(2000)), "--epochs", 2, "-o", "m")
    write("a.svm", planted.libsvm(2000, seed=5))
    return Path("m").read_bytes()


@pytest.mark.parametrize(
    ("room", "options", "message", "trained"),
    [
        (0, "", "Cannot write m: File too large.", False),
        (2000, "", "Cannot write m: File too large.", True),
        (2000, "--checkpoint-every 500", "Cannot write m.ckpt: File too large.", False),
        (
            20_000,
            "--epochs 2 --memory 1K --temp-dir .",
            "Cannot write a temporary file in .: File too large. Choose another folder with "
            "--temp-dir.",
            False,
        ),
    ],
)
def test_a_full_disk_is_an_error_that_spares_the_old_model(
    ctrlr_process, old_model, room, options, message, trained
):
    arguments = "train", "a.svm", "--resume", "m", *options.split(), "-o", "m"
    done = ctrlr_process(*arguments, status=1, **disk_with_room_for(room))
    assert done.err.splitlines()[-1] == f"Error: {message}"
    assert ("epoch 1" in done.out) == trained
    assert Path("m").read_bytes() == old_model
    assert tree() == ["a.svm", "m"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_device_is_an_error(ctrlr, old_model):
    err = ctrlr("train", "a.svm", "-o", "/dev/full", status=1).err
    assert "Cannot write /dev/full: No space left on device." in err


def _heed_permissions():
    """Have root give up, for the child process, its right to ignore them."""
    drop_from_bounding_set, override_permissions = 24, 1
    if os.geteuid() == 0 and ctypes.CDLL(None).prctl(drop_from_bounding_set, override_permissions):
        raise PermissionError


@pytest.mark.parametrize(
    ("options", "named"),
    [("-o locked/m", "locked/m"), ("-o m --temp-dir locked", "a temporary file in locked")],
)
def test_a_read_only_folder_is_found_before_any_row_is_read(ctrlr_process, options, named):
    os.mkdir("locked", 0o555)
    arguments = "train", "-", *options.split()
    done = ctrlr_process(*arguments, stdin=b"no row", status=1, preexec_fn=_heed_permissions)
    assert done.err.startswith(f"Error: Cannot write {named}: Permission denied.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o nowhere/m", "Cannot write nowhere/m: its folder does not exist."),
        ("-o m --temp-dir nowhere", "a temporary file in nowhere: its folder does not exist."),
        ("-o taken.ckpt", "taken.ckpt: is a folder."),
        ("-o taken --checkpoint-every 1h", "taken.ckpt: is a folder."),
    ],
)
def test_other_bad_places_are_found_before_any_row_is_read(ctrlr, write, options, message):
    os.mkdir("taken.ckpt")
    assert message in ctrlr("train", write("a.svm", "no row"), *options.split(), status=1).err


def test_an_input_that_vanishes_during_the_run_is_named(write, old_model):
    write("long.svm", planted.libsvm(120_000))
    with pytest.raises(DataError, match=r"^a\.svm: No such file"):
        given = {"threads": 1, "lr": 0.1}
        fit(["long.svm", "a.svm"], **given, output="m", progress=lambda *_: os.unlink("a.svm"))
    assert Path("m").read_bytes() == old_model
    assert tree() == ["long.svm", "m"]


@pytest.mark.parametrize(
    "command",
    [
        "train log.csv --label click -o out/m",
        "train log.csv --label click --checkpoint-every 100 -o out/m",
        "encode log.csv --label click --one-hot -o out/a.svm",
        "split log.csv -o out",
    ],
)
def test_the_next_run_clears_what_one_killed_within_a_write_left(ctrlr, write, command):
    write("log.csv", planted.log(1000))
    os.mkdir("out")
    ctrlr(*command.split())
    whole = {path: path.read_bytes() for path in Path("out").iterdir()}
    clean = tree()

    assert die_at("byte", 1000, "", *command.split())[0] == -signal.SIGXFSZ
    assert {path: path.read_bytes() for path in whole} == whole
    assert tree() != clean
    ctrlr(*command.replace("--checkpoint-every 100", "").split())
    assert tree() == clean


def test_a_killed_run_leaves_nothing_in_the_temporary_folder(old_model):
    os.mkdir("scratch")
    options = "--epochs", 2, "--memory", 0, "--temp-dir", "scratch"
    assert die_at("step", 2, "SIGKILL", "train", "a.svm", *options, "-o", "m")[0] == -signal.SIGKILL
    assert tree() == ["a.svm", "m", "scratch"]


def test_the_next_backtest_clears_the_models_of_a_killed_one(ctrlr, old_model):
    os.mkdir("scratch")
    line = "backtest", "a.svm", "--resume", "m", "--temp-dir", "scratch"
    assert die_at("saved", 1, "SIGKILL", *line)[0] == -signal.SIGKILL
    assert os.listdir("scratch")
    ctrlr(*line)
    assert tree() == ["a.svm", "m", "scratch"]


def test_rows_past_the_memory_budget_change_nothing(ctrlr, write, old_model):
    write("a.svm", planted.libsvm(2000))
    ctrlr("train", "a.svm", "--epochs", 2, "--memory", 0, "--temp-dir", ".", "-o", "n")
    assert Path("n").read_bytes() == old_model


def test_an_output_that_another_run_is_writing_is_left_alone():
    with atomic_output("m") as file:
        file.write(b"slow")
        check_writable("m")
        with atomic_output("m") as other:
            other.write(b"quick")
        assert Path("m").read_bytes() == b"quick"
    assert Path("m").read_bytes() == b"slow"
    assert tree() == ["m"]


def test_a_replaced_file_keeps_its_permissions_and_its_link(write):
    os.chmod(write("v1", "old"), 0o640)
    os.symlink("v1", "latest")
    with atomic_path("latest") as partial:
        os.rename(write("by a library", "new"), partial)
    assert os.path.islink("latest")
    assert (Path("v1").read_text(), stat.S_IMODE(os.stat("v1").st_mode)) == ("new", 0o640)
