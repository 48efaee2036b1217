"""Dropping features, and changing columns, on --resume."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ctrlr.persistence.model_file import load_model
from scripts.bench.days import FLAGS, Market, write
from tests.scored import predictions

ENCODINGS = pytest.mark.parametrize("encoding", [("--hash-bits", 24), ("--one-hot",)], ids=str)


def small_log(name, ads):
    Path(name).write_text("click,ad\n" + "".join(f"1,{ad}\n0,stay\n" for ad in ads) * 20)
    return name


@ENCODINGS
def test_a_feature_expires_after_that_many_runs_without_it(ctrlr, encoding):
    def known():
        scores = predictions(ctrlr, "m", small_log("probe.csv", "abz"))[:6:2]
        return (scores[:2] != scores[2]).tolist()

    ctrlr(
        "train",
        small_log("0.csv", "ab"),
        "--label",
        "click",
        *encoding,
        "--expire-after",
        2,
        "-o",
        "m",
    )
    ctrlr("train", small_log("1.csv", "bc"), "--resume", "m", "-o", "m")
    assert known() == [True, True]
    assert (
        "1 for --expire-after"
        in ctrlr("train", small_log("2.csv", "cd"), "--resume", "m", "-o", "m").err
    )
    assert known() == [False, True]
    ctrlr("train", small_log("3.csv", "de"), "--resume", "m", "--expire-after", 0, "-o", "m")
    assert known() == [False, True]


@ENCODINGS
def test_a_bounded_model_keeps_its_size_and_its_loss(ctrlr, encoding):
    market, sizes = Market(seed=1, rows=20_000, users=1_000_000), []
    write("day.csv", market.next_day())
    ctrlr("train", "day.csv", *FLAGS, *encoding, "-o", "whole")
    ctrlr("train", "day.csv", *FLAGS, *encoding, "--max-features", 5000, "-o", "bounded")
    for _ in range(11):
        write("day.csv", market.next_day())
        for name in ("whole", "bounded"):
            assert "unlike" not in ctrlr("train", "day.csv", "--resume", name, "-o", name).err
        sizes.append(Path("bounded").stat().st_size)
    assert load_model("bounded").feature_count == 5000 < load_model("whole").feature_count / 10
    assert sizes[-1] < 1.01 * sizes[-5]
    write("day.csv", market.next_day())
    ctrlr("compare", "whole", "bounded", "day.csv", "--max-regression", 0.001)


@pytest.mark.parametrize("model", ["linear", "fm", "ffm", "dnn"])
def test_rows_without_a_dropped_feature_score_as_before(ctrlr, days, model):
    line = ("train", days[0], *FLAGS, "--one-hot", "--model", model, "--lr", 0.05, "--threads", 1)
    ctrlr(*line, "-o", "whole")
    ctrlr(*line, "--max-features", load_model("whole").feature_count - 100, "-o", "bounded")
    same = predictions(ctrlr, "whole", days[0]) == predictions(ctrlr, "bounded", days[0])
    assert 0.95 < same.mean() < 1


def test_a_cap_follows_its_feature(ctrlr, logs):
    log = logs[0] | {"price": np.where(np.arange(len(logs[0]["ad"])) == 9, 1e9, logs[0]["price"])}
    ctrlr(
        "train", write("a.csv", log), "--label", "click", "--real", "price", "--one-hot", "-o", "m"
    )
    ctrlr("train", write("b.csv", logs[1]), "--resume", "m", "--drop-column", "site", "-o", "m")
    model = load_model("m")
    assert list(model.encoder.names(model.caps).values()) == ["price"]


@ENCODINGS
@pytest.mark.parametrize("model", ["linear", "ffm", "deepfm"])
def test_a_change_of_columns_keeps_all_else(ctrlr, days, encoding, model):
    """The second run has no weight to speak of, so scores may move only by what was dropped."""
    frame = pd.read_csv(days[0]).assign(w=1)
    frame.drop(columns=["city", "price"]).to_csv("old.csv", index=False)
    frame[:200].assign(w=1e-30).to_csv("new.csv", index=False)
    frame[:200].assign(slot="new").to_csv("unseen_slot.csv", index=False)
    frame[:200].assign(city="new", price="").to_csv("probe.csv", index=False)
    flags = ("--label", "click", "--weight", "w", "--model", model, "--lr", 0.05, "--l2", 0)
    ctrlr("train", "old.csv", *flags, *encoding, "-o", "old")
    added = ("--add-column", "city,price", "--real", "price", "--add-cross", "city,device")
    ctrlr("train", "new.csv", "--resume", "old", *added, "--drop-column", "slot", "-o", "new")
    names = "site ad campaign device city price city&device"
    assert load_model("new").encoder.field_names == names.split()
    before, after = (
        predictions(ctrlr, "old", "unseen_slot.csv"),
        predictions(ctrlr, "new", "probe.csv"),
    )
    assert after == pytest.approx(before, rel=0.02)


def test_a_change_may_stay_in_the_nightly_command(ctrlr, live, logs, days):
    change = ("--add-cross", "slot,device", "--drop-column", "city")
    assert (
        "Adding 'slot&device'" in ctrlr("train", days[3], "--resume", live, *change, "-o", "m").err
    )
    write("b.csv", {name: cells for name, cells in logs[4].items() if name != "city"})
    ctrlr("check", "m", "b.csv")
    again = ctrlr("train", "b.csv", "--resume", "m", *change, "-o", "m").err
    assert "Adding" not in again and "Warning" not in again
    ctrlr("train", days[5], "--resume", "m", "--drop-cross", "device,slot", "-o", "m")
    assert "slot&device" not in load_model("m").encoder.field_names


def test_a_change_must_be_asked_for_and_make_sense(ctrlr, live, days):
    line = ("train", days[3], "-o", "m")
    assert "--add-cross" in ctrlr(*line, "--resume", live, "--cross", "ad,slot", status=2).err
    assert "city" in ctrlr(*line, "--resume", live, "--drop-column", "citty", status=2).err
    assert "'geo'" in ctrlr(*line, "--resume", live, "--add-column", "geo", status=1).err
    assert "--resume" in ctrlr(*line, *FLAGS, "--drop-column", "city", status=2).err
