import gzip
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from ctrlr.dataset.inputs import find_inputs
from ctrlr.distributed import online
from ctrlr.distributed.cluster import ClusterLostError
from ctrlr.distributed.job import train
from ctrlr.errors import DataError
from ctrlr.store.model_file import load_model
from tests import planted
from tests.clusters import DaskCluster

pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with DaskCluster(tmp_path_factory.mktemp("dask"), workers=2) as running:
        yield running


@pytest.fixture
def on_cluster(cluster):
    return "--scheduler", cluster.address


@pytest.fixture
def doomed(tmp_path_factory):
    """A cluster of this test's own, whose processes it may kill."""
    with DaskCluster(tmp_path_factory.mktemp("doomed"), workers=2) as running:
        yield running


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch):
    monkeypatch.setattr(online, "_ROUNDS", 4)


@pytest.fixture(autouse=True)
def _data(_work_in_a_fresh_folder, write):
    write("train.svm", planted.libsvm(3000))
    write("test.svm", planted.libsvm(2000, seed=2))


def log_loss(ctrlr, model, data="test.svm"):
    return ctrlr("eval", model, data, "--json").json["log_loss"]


def predictions(ctrlr, model, data="test.svm"):
    return np.array(ctrlr("predict", model, data).out.split(), float)


def same_bytes(first, second):
    return Path(first).read_bytes() == Path(second).read_bytes()


def after_steps(count, action):
    """A progress report that acts once, after so many rounds or passes."""
    steps = iter(range(1, 1 << 30))

    def progress(stage, rows, fraction, detail=""):
        if stage != "reading" and next(steps) == count:
            action()

    return progress


@pytest.mark.parametrize(
    "options",
    [
        "--lr 0.5 --epochs 3",
        "--lr 0.5 --epochs 3 --model fm --factor-lr 0.05",
        "--lr 0.05 --epochs 6 --optimizer sgd",
        "--lr 0.5 --epochs 3 --optimizer ftrl",
        "--prior-variance 1 --optimizer bayes",
    ],
)
def test_online_learning_comes_close_to_one_machine(ctrlr, on_cluster, options):
    local = ctrlr("train", "train.svm", *options.split(), "-o", "local", "--json").json
    spread = ctrlr("train", "train.svm", *options.split(), *on_cluster, "-o", "m", "--json").json
    assert (spread["rows"], spread["features"]) == (local["rows"], local["features"]) == (3000, 120)
    assert log_loss(ctrlr, "m") < log_loss(ctrlr, "local") + 0.01


@pytest.mark.parametrize("optimizer", ["adagrad", "ftrl"])
def test_a_penalty_does_not_count_once_for_each_shard(ctrlr, on_cluster, optimizer):
    def length(l2, *place):
        options = "--optimizer", optimizer, "--lr", 0.2, "--epochs", 4, "--l2", l2
        ctrlr("train", "train.svm", *options, *place, "-o", "m")
        return np.linalg.norm(load_model("m").parameters.weights()[2:])

    assert length(0.03) < length(0.01, *on_cluster, "--shards", 4) < 1.1 * length(0.01)


@pytest.mark.parametrize("optimizer", ["adagrad", "sgd", "ftrl"])
def test_one_shard_learns_what_one_machine_does(ctrlr, on_cluster, write, optimizer):
    write("valued.svm", planted.libsvm(3000).replace(":1\n", ":3.5\n", 2000))
    options = f"--optimizer {optimizer} --lr 0.02 --l2 0.01 --no-shuffle --epochs 2".split()
    options += ["--l1", "0.001"] * (optimizer == "ftrl")
    ctrlr("train", "valued.svm", *options, "-o", "local")
    ctrlr("train", "valued.svm", *options, *on_cluster, "--shards", 1, "-o", "m")
    assert predictions(ctrlr, "m") == pytest.approx(predictions(ctrlr, "local"), abs=1e-4)


@pytest.mark.parametrize("loss", ["logistic", "squared", "softmax"])
def test_lbfgs_finds_the_optimum_of_one_machine(ctrlr, on_cluster, write, loss):
    # The second file has a feature and, for softmax, a class that the first shards lack.
    extra = write("extra.svm", f"{2 if loss == 'softmax' else 1} 5:1 4000000000000:2\n" * 20)
    options = "train.svm", extra, "--optimizer", "lbfgs", "--loss", loss
    ctrlr("train", *options, "-o", "local")
    ctrlr("train", *options, *on_cluster, "--shards", 3, "-o", "m")
    for data in ("test.svm", extra):
        expected = predictions(ctrlr, "local", data)
        assert predictions(ctrlr, "m", data) == pytest.approx(expected, abs=1e-4)


def test_workers_read_raw_logs_and_the_model_keeps_the_encoder(ctrlr, on_cluster, write):
    write("a.csv", planted.log(1500, seed=3))
    reordered = [line.split(",") for line in planted.log(1500, seed=4).splitlines()]
    text = "".join(";".join([*cells[::-1], "extra"]) + "\n" for cells in reordered)
    write("b.csv.gz", gzip.compress(text.encode()))
    write("test.csv", planted.log(1000, seed=5))
    options = "a.csv", "b.csv.gz", "--label", "click", "--epochs", 3
    ctrlr("train", *options, "-o", "local")
    done = ctrlr("train", *options, *on_cluster, "--shards", 8, "-o", "m")
    assert done.err.count("b.csv.gz: ignoring columns") == 1
    assert "makes only 2 of 8 shards" in done.err
    assert load_model("m").feature_count == load_model("local").feature_count
    assert log_loss(ctrlr, "m", "test.csv") < log_loss(ctrlr, "local", "test.csv") + 0.01


def test_validation_stops_early_and_keeps_the_best_epoch(ctrlr, on_cluster, write):
    write("few.svm", planted.libsvm(200))
    options = "few.svm", "--valid", "test.svm", "--lr", 2, "--l2", 0
    done = ctrlr("train", *options, *on_cluster, "-o", "m", "--json").json
    assert len(done["epochs"]) == done["best_epoch"] + 2
    best = done["epochs"][done["best_epoch"] - 1]
    assert log_loss(ctrlr, "m") == pytest.approx(best["valid_log_loss"], rel=1e-6)


def test_sampled_non_clicks_are_corrected_for(ctrlr, on_cluster):
    options = "--keep-negatives", 0.3, "--epochs", 3
    done = ctrlr("train", "train.svm", *options, *on_cluster, "-o", "m", "--json").json
    clicks = planted.planted(3000, 1)[0].sum()
    assert done["rows"] == pytest.approx(clicks + 0.3 * (3000 - clicks), abs=70)
    figures = ctrlr("eval", "m", "test.svm", "--json").json
    assert figures["mean_prediction"] == pytest.approx(figures["ctr"], abs=0.05)


def test_a_model_goes_on_between_one_machine_and_a_cluster(ctrlr, on_cluster, write):
    ctrlr("train", write("first.svm", planted.libsvm(200, seed=7)), "-o", "first")
    ctrlr("train", "train.svm", "--resume", "first", *on_cluster, "-o", "m")
    assert load_model("m").history.rows == 3200
    assert log_loss(ctrlr, "m") < log_loss(ctrlr, "first") - 0.02
    for place in ((), on_cluster):
        assert (
            "already learned" in ctrlr("train", "train.svm", "--resume", "m", *place, "-o", "n").err
        )


def test_rows_past_the_memory_budget_change_nothing(ctrlr, on_cluster):
    ctrlr("train", "train.svm", *on_cluster, "-o", "held")
    ctrlr("train", "train.svm", *on_cluster, "--memory", 0, "--temp-dir", ".", "-o", "spooled")
    assert same_bytes("held", "spooled")


def test_shards_without_rows_do_no_harm(ctrlr, on_cluster, write):
    write("sparse.svm", "1 1:1\n" + "# nothing\n" * 500 + "0 2:1\n")
    assert (
        ctrlr("train", "sparse.svm", *on_cluster, "--shards", 5, "-o", "m", "--json").json["rows"]
        == 2
    )
    assert (
        "it is empty" in ctrlr("train", write("none.svm", ""), *on_cluster, "-o", "n", status=1).err
    )


@pytest.fixture
def spoiled(write):
    """Bad rows, all past the first window, which is read apart."""
    lines = planted.libsvm_lines(160_000)
    for line in (100_001, 130_002, 159_999):
        lines[line - 1] = "1 3:x\n"
    return write("bad.svm", "".join(lines))


def test_the_first_bad_row_is_reported_with_its_true_line(ctrlr, on_cluster, spoiled):
    options = spoiled, "--lr", 0.1, "-o", "m"
    for allowed, line in ((0, 100_001), (2, 159_999)):
        skipping = "--skip-bad-rows", allowed
        local = ctrlr("train", *options, *skipping, status=1).err.splitlines()[-1]
        spread = ctrlr("train", *options, *skipping, *on_cluster, "--shards", 4, status=1)
        assert spread.err.splitlines()[-1] == local
        assert local.startswith(f"Error: bad.svm, line {line}: ")
    assert not Path("m").exists()


def test_skipped_rows_are_counted_over_all_shards(ctrlr, on_cluster, spoiled):
    options = "--lr", 0.1, "--skip-bad-rows", 3, "--shards", 4
    done = ctrlr("train", spoiled, *options, *on_cluster, "-o", "m", "--json")
    assert done.json["rows"] == 159_997
    assert done.err.count("skipped bad.svm, line 130002") == 1
    assert "skipped 3 bad rows in all" in done.err


def test_a_lost_worker_changes_no_bit_and_costs_only_its_tasks(cluster, doomed, write, caplog):
    names = [
        write(f"{seed}.svm.gz", gzip.compress(planted.libsvm(1500, seed).encode()))
        for seed in (1, 2)
    ]
    given = {"model": "fm", "epochs": 2, "lr": 0.2}
    valid = find_inputs(["test.svm"])
    train(find_inputs(names), {**given, "scheduler": cluster.address}, valid, output="unbroken")

    def lose_worker():
        doomed.kill(doomed.workers[1])
        os.unlink(names[0])  # so the other worker must not need to read its shard again

    given["scheduler"], progress = doomed.address, after_steps(2, lose_worker)
    train(find_inputs(names), given, valid, output="m", progress=progress)
    assert caplog.text.count("lost the worker") == 1
    assert same_bytes("m", "unbroken")


def test_a_shard_that_is_read_again_must_be_the_same(doomed, write):
    def lose_worker():
        write("train.svm", "".join(reversed(planted.libsvm_lines(3000))))
        doomed.kill(doomed.workers[0])

    with pytest.raises(DataError, match=r"train\.svm: it changed during training"):
        given = {"scheduler": doomed.address}
        train(find_inputs(["train.svm"]), given, progress=after_steps(1, lose_worker))


def test_a_lost_scheduler_leaves_a_checkpoint_of_the_last_round(ctrlr, on_cluster, doomed):
    options = "train.svm", "--epochs", 2, "--valid", "test.svm"
    ctrlr("train", *options, *on_cluster, "--shards", 3, "-o", "unbroken")
    given = {"epochs": 2, "shards": 3, "scheduler": doomed.address}
    inputs, valid = find_inputs(["train.svm"]), find_inputs(["test.svm"])
    progress = after_steps(4, lambda: doomed.kill(doomed.scheduler))
    with pytest.raises(ClusterLostError, match=r"Lost the scheduler .* --resume m\.ckpt"):
        train(inputs, given, valid, output="m", progress=progress)
    assert load_model("m.ckpt").checkpoint.rows == 3000

    resume = "--resume", "m.ckpt", "-o", "m"
    assert "from a cluster" in ctrlr("train", *options, *resume, status=2).err
    assert (
        "--shards 3" in ctrlr("train", *options, *resume, *on_cluster, "--shards", 2, status=2).err
    )
    other = ctrlr("train", "test.svm", *options[1:], *resume, *on_cluster, status=1)
    assert "not the rows" in other.err
    ctrlr("train", *options, *resume, *on_cluster)
    assert same_bytes("m", "unbroken")
    assert not Path("m.ckpt").exists()


def test_lbfgs_outlasts_a_worker_and_then_resumes_after_the_scheduler(ctrlr, on_cluster, doomed):
    options = "train.svm", "--optimizer", "lbfgs"
    ctrlr("train", *options, *on_cluster, "--shards", 2, "-o", "unbroken")
    inputs, given = find_inputs(["train.svm"]), {"optimizer": "lbfgs", "shards": 2}
    given["scheduler"] = doomed.address
    train(
        inputs, given, output="m", progress=after_steps(3, lambda: doomed.kill(doomed.workers[0]))
    )
    assert same_bytes("m", "unbroken")

    with pytest.raises(ClusterLostError, match=r"--resume n\.ckpt"):
        progress = after_steps(8, lambda: doomed.kill(doomed.scheduler))
        train(inputs, given, output="n", progress=progress)
    assert log_loss(ctrlr, "n.ckpt") < 0.6
    ctrlr("train", *options, *on_cluster, "--resume", "n.ckpt", "-o", "n")
    assert predictions(ctrlr, "n") == pytest.approx(predictions(ctrlr, "unbroken"), abs=1e-4)
    assert load_model("n").history.rows == 3000


def test_a_signal_saves_the_rounds_that_are_done(ctrlr, cluster, on_cluster):
    ctrlr("train", "train.svm", "--epochs", 2, *on_cluster, "-o", "unbroken")
    given = {"epochs": 2, "checkpoint_every": "1h", "scheduler": cluster.address}
    with pytest.raises(KeyboardInterrupt):
        progress = after_steps(6, lambda: signal.raise_signal(signal.SIGTERM))
        train(find_inputs(["train.svm"]), given, output="m", progress=progress)
    at = load_model("m.ckpt").checkpoint
    assert (at.epoch, at.window) == (2, 2)
    ctrlr("train", "train.svm", "--resume", "m.ckpt", *on_cluster, "-o", "m")
    assert same_bytes("m", "unbroken")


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
    write("few.svm", planted.libsvm(300))
    arguments = "train", "few.svm", "--workers", 2, "-o", "m", "--quiet"
    done = ctrlr_process(*arguments, env=os.environ | {"PYTHONPATH": paths})
    assert done.err == ""
    processes, hosts = zip(*map(str.split, Path("sockets").read_text().splitlines()), strict=True)
    assert set(hosts) == {"127.0.0.1"}
    assert len(set(processes)) == 3
    assert not any(psutil.pid_exists(int(process)) for process in processes)
    assert load_model("m").history.rows == 300


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("train.svm --model ffm", "--model ffm does not go with --workers"),
        ("train.svm --model dnn", "--model dnn does not go with --workers"),
        ("train.svm --optimizer exact --loss squared", "--optimizer exact does not go"),
        ("train.svm --batch-size 10", "--batch-size does not go"),
        ("train.svm --hogwild", "--hogwild does not go"),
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
