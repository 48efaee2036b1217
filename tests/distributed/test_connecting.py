import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ctrlr.persistence.model_file import load_model
from tests import planted

pytest.importorskip("distributed")
pytestmark = pytest.mark.usefixtures("few_rounds", "data_files")


# Loaded by each process of a run. It lets no socket have another address, and notes the attempt.
ONLY_LOOPBACK = """
import os, sys

def audit(event, arguments):
    if event in ("socket.bind", "socket.connect") and isinstance(arguments[1], tuple):
        with open({record!r}, "a") as file:
            print(os.getpid(), arguments[1][0], file=file)
        if arguments[1][0] != "127.0.0.1":
            raise PermissionError(arguments[1])

sys.addaudithook(audit)
"""


def test_local_workers_stay_on_loopback_and_end_with_the_run(ctrlr_process, tmp_path, write):
    import psutil

    write("sitecustomize.py", ONLY_LOOPBACK.format(record=str(tmp_path / "sockets")))
    paths = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    arguments = "train", "train.svm", "--workers", 2, "-o", "m", "--quiet"
    done = ctrlr_process(*arguments, env=os.environ | {"PYTHONPATH": paths})
    assert done.err == ""
    processes, hosts = zip(*map(str.split, Path("sockets").read_text().splitlines()), strict=True)
    assert set(hosts) == {"127.0.0.1"}
    assert len(set(processes)) == 3
    assert not any(psutil.pid_exists(int(process)) for process in processes)
    assert load_model("m").history.rows == 3000


def test_ctrl_c_stops_local_workers_without_a_traceback():
    line = [sys.executable, "-m", "ctrlr", "train", "train.svm", "--workers", "1", "-o", "m"]
    line += ["--epochs", "1000000", "--checkpoint-every", "1", "--quiet"]

    def as_in_a_terminal():
        os.setsid()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(line, stderr=subprocess.PIPE, preexec_fn=as_in_a_terminal) as process:
        try:
            while not os.path.exists("m.ckpt") and process.poll() is None:
                time.sleep(0.05)
            os.killpg(process.pid, signal.SIGINT)
            err = process.communicate(timeout=300)[1].decode()
        finally:
            process.kill()
    assert process.returncode == 130
    assert "--resume m.ckpt" in err
    assert "Traceback" not in err


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("train.svm --model auto", "--model auto does not go with --workers"),
        ("log.csv --label click --counts a", "--counts does not go with --workers"),
        ("train.svm --model dnn", "--model dnn does not go with --workers"),
        ("train.svm --optimizer exact --loss squared", "--optimizer exact does not go"),
        ("train.svm --batch-size 10", "--batch-size does not go"),
        ("log.csv --label click --one-hot", "--one-hot on a raw log does not go"),
        ("-", "workers cannot read a pipe"),
        ("train.svm --valid -", "workers cannot read a pipe"),
        ("train.svm --scheduler tcp://127.0.0.1:1", "Give just one"),
    ],
)
def test_what_a_cluster_cannot_do_is_refused_by_name(ctrlr, write, options, named):
    write("log.csv", planted.log(10))
    assert named in ctrlr("train", *options.split(), "--workers", 2, "-o", "m", status=2).err


def test_a_scheduler_that_does_not_answer_is_a_plain_error(ctrlr):
    import socket

    import dask

    with socket.socket() as deaf, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        done = ctrlr("train", "train.svm", "--scheduler", address, "-o", "m", status=1)
    assert done.err == f"Error: No Dask scheduler answers at {address}.\n"
