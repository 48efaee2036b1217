"""`run`'s folder has one writer at a time, and is all old or all new."""

import errno
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from ctrlr.runtime import files
from tests import planted

if sys.platform != "linux":
    pytest.skip("only Linux can exchange two folders", allow_module_level=True)

from tests.dying import die_at


def contents(folder="out"):
    found = (path for path in Path(folder).rglob("*") if "ctrlr-partial" not in str(path))
    return {str(path.relative_to(folder)): path.read_bytes() for path in found if path.is_file()}


@pytest.fixture
def old(ctrlr, write, no_charts):
    write("b.csv", planted.log(600, seed=1))
    ctrlr("run", write("a.csv", planted.log(600)), "-o", "out")
    write("out/notes.txt", "mine")
    return contents()


@pytest.mark.parametrize("locks", [True, False])
def test_a_second_writer_is_refused(ctrlr, old, monkeypatch, locks):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if not locks:
        monkeypatch.setattr("fcntl.flock", no_locks)
    with files.atomic_folder("out", None) as first:
        first.write("first", b"kept")
        for command in ("run", "split"):
            assert "another ctrlr command" in ctrlr(command, "b.csv", "-o", "out", status=1).err
    assert contents() == old | {"first": b"kept"}


def test_a_run_that_fails_at_the_report_changes_nothing(ctrlr, old, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("ctrlr.workflows.run.write_eval_report", full)
    for folder in ("out", "new"):
        ctrlr("run", "b.csv", "-o", folder, status=1)
    assert contents() == old
    assert not list(Path().rglob("*ctrlr-partial")) and not os.path.exists("new")


@pytest.mark.parametrize(
    ("point", "count", "sent", "changed"),
    [
        ("renamed", 6, "SIGKILL", False),  # in the copy that is to stand in
        ("exchanged", 1, "SIGKILL", True),
        ("renamed", 19, "SIGKILL", True),  # in the folder, while it is out of sight
        ("renamed", 6, "SIGTERM", True),
    ],
)
def test_a_run_killed_near_its_end_leaves_all_old_or_all_new(
    ctrlr, old, point, count, sent, changed
):
    shutil.copytree("out", "new")
    ctrlr("run", "b.csv", "-o", "new")
    assert die_at(point, count, sent, "run", "b.csv", "-o", "out")[0] in (-signal.SIGKILL, 130)
    assert contents() == (contents("new") if changed else old)
    ctrlr("run", "b.csv", "-o", "out")
    assert contents() == contents("new")
    assert not list(Path().rglob("*ctrlr-partial"))


@pytest.mark.parametrize("exchanges", [True, False])
def test_the_folder_keeps_its_identity_and_loses_the_earlier_runs_files(
    ctrlr, old, monkeypatch, exchanges
):
    if not exchanges:
        monkeypatch.setattr(files, "_can_stand_in", lambda *_: False)
    before = os.stat("out")
    ctrlr("run", shutil.copy("b.csv", "b.txt"), "-o", "out")
    assert os.path.samestat(before, os.stat("out"))
    assert sorted(path.name for path in Path("out/parts").glob("[a-z]*")) == [
        f"{part}.txt" for part in ("test", "train", "valid")
    ]
    assert contents()["notes.txt"] == b"mine"
