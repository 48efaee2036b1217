import gzip
from pathlib import Path

import numpy as np
import pytest

from ctrlr.distributed import rounds as online
from ctrlr.persistence.model_file import load_model
from tests import planted
from tests.clusters import log_loss, predictions, same_bytes
from tests.training.test_unseen import write_log

pytest.importorskip("distributed")
pytestmark = pytest.mark.usefixtures("few_rounds", "data_files")


@pytest.mark.parametrize(
    "options",
    [
        "--epochs 1",
        "--lr 0.5 --epochs 3",
        "--lr 0.5 --epochs 3 --model fm --factor-lr 0.05",
        "--lr 0.05 --epochs 6 --optimizer sgd",
        "--lr 0.5 --epochs 3 --optimizer ftrl",
        "--prior-variance 1 --optimizer bayes",
    ],
)
def test_each_online_optimizer_learns_from_few_rows(ctrlr, on_cluster, options):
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
    assert load_model("m").feature_count == load_model("local").feature_count
    assert log_loss(ctrlr, "m", "test.csv") < log_loss(ctrlr, "local", "test.csv") + 0.005
    packed = ctrlr("train", "b.csv.gz", "--label", "click", *on_cluster, "-o", "m")
    assert "makes only 1 of 2 shards" in packed.err


def test_eight_shards_are_as_good_as_one_machine(ctrlr, on_cluster, monkeypatch):
    monkeypatch.setattr(online, "_ROUNDS", 16)
    for name, rows, seed in (("long.svm", 400_000, 0), ("held.svm", 100_000, 1)):
        ctrlr("synth", "--rows", rows, "--seed", seed, "--hash-bits", 18, "-o", name)
    ctrlr("train", "long.svm", "-o", "local")
    ctrlr("train", "long.svm", *on_cluster, "--shards", 8, "-o", "m")
    assert log_loss(ctrlr, "m", "held.svm") < log_loss(ctrlr, "local", "held.svm") + 0.0005


def test_ffm_learns_what_the_linear_model_cannot(ctrlr, on_cluster, write):
    a, b, noise = np.random.default_rng(0).integers(0, [[4], [4], [10]], (3, 6000))
    clicks = ((a + b) % 2 == 0) ^ (noise == 0)
    write("xor.csv", "click,a,b\n" + "".join(map("{:d},{},{}\n".format, clicks.tolist(), a, b)))
    options = "--label", "click", "--model", "ffm", "--epochs", 4
    ctrlr("train", "xor.csv", *options, *on_cluster, "-o", "m")
    assert log_loss(ctrlr, "m", "xor.csv") < 0.4


def test_validation_stops_early_and_keeps_the_best_epoch(ctrlr, on_cluster, write):
    write("few.svm", planted.libsvm(200))
    options = "few.svm", "--valid", "test.svm", "--lr", 2, "--l2", 0
    done = ctrlr("train", *options, *on_cluster, "-o", "m", "--json").json
    assert len(done["epochs"]) == done["best_epoch"] + 2
    best = done["epochs"][done["best_epoch"] - 1]
    assert log_loss(ctrlr, "m") == pytest.approx(best["valid_log_loss"], rel=1e-6)


def test_sampled_non_clicks_are_corrected_for(ctrlr, on_cluster):
    options = "--keep-negatives", 0.3, "--optimizer", "lbfgs"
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


def test_unseen_values_have_their_effects_on_a_cluster(ctrlr, on_cluster):
    write_log("train.csv")
    ctrlr("train", "train.csv", "--label", "click", *on_cluster, "-o", "model")
    test = write_log("test.csv", seed=1, first_ad=400)
    test.assign(member="").to_csv("test.csv", index=False)
    here, there = (ctrlr("predict", "model", "test.csv", *each).out for each in ((), on_cluster))
    assert here == there
    assert np.loadtxt(here.split()).mean() == pytest.approx(test.chance.mean(), rel=0.12)
