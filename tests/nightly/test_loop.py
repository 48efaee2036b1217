"""From `run` to the nights after it: the final model, retries, calibration and the gate."""

import gzip
import hashlib
import itertools
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ctrlr.cli.main import run
from ctrlr.persistence.model_file import load_model
from scripts.bench.days import FLAGS
from tests.conftest import ROOT


def clicks(name, seed, rows=4000, shift=0.0, ads=range(40)):
    """A synthetic log in which the ad and the site decide."""
    random = np.random.default_rng(seed)
    ad, site = random.choice(ads, rows), random.integers(5, size=rows)
    chance = 1 / (1 + np.exp(1.5 - shift - np.sin(ad * 7.0) - 0.2 * site))
    frame = pd.DataFrame({"click": random.random(rows) < chance, "ad": ad, "site": site})
    frame = frame.astype(int).assign(user=random.integers(10**6, 10**6 + 500, size=rows))
    frame.to_csv(name, index=False)
    return frame


def judged(ctrlr, model, data):
    return ctrlr("eval", model, data, "--json").json


def same(first, second):
    return Path(first).read_bytes() == Path(second).read_bytes()


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--model fm",
        "--model auto",
        "--model auto --outcomes us*",
        "--optimizer lbfgs",
        "--optimizer bayes",
        "--batch-size all",
        "--optimizer adagrad --epochs 20",
        "--expire-after 1",
        "--keep-negatives 0.5",
        "--one-hot",
    ],
)
def test_the_final_model_knows_the_newest_ads_and_the_oldest(ctrlr, write, no_charts, flags):
    parts = clicks("old.csv", 0, 8000), clicks("new.csv", 1, 2000, ads=range(40, 50))
    clicks("old_again.csv", 2), clicks("new_again.csv", 3, ads=range(40, 50))
    config = write("c.toml", '[encode]\nlabel = "click"\n')
    ctrlr("run", config, "old.csv", "new.csv", *flags.split(), "-o", "out")
    for data, least in (("new_again.csv", 0.01), ("old_again.csv", -0.015)):
        model, final = (judged(ctrlr, f"out/{name}.ctrlr", data) for name in ("model", "final"))
        assert model["log_loss"] - final["log_loss"] > least
    if "negatives" not in flags:
        assert load_model("out/final.ctrlr").history.rows == sum(map(len, parts))


def test_a_run_names_what_it_judged_and_knows_its_files(ctrlr, days, no_charts):
    done = ctrlr("run", *days[:4], *FLAGS, "-o", "out")
    assert "Deploy final.ctrlr" in done.out and "Warning" not in done.err
    record = json.loads(Path("out/metrics.json").read_text())["run"]
    assert [each["name"] for each in record["data"]] == list(map(str, days[:4]))
    assert record["options"]["encode"]["label"] == "click"
    assert record["options"]["train"]["optimizer"] == "newton"
    for name in ("model.ctrlr", "final.ctrlr"):
        assert record["sha256"][name] == hashlib.sha256(Path("out", name).read_bytes()).hexdigest()
        ctrlr("check", f"out/{name}", days[4])
        pd.read_csv(days[4])[:5000].to_csv("short.csv", index=False)
        ctrlr("check", f"out/{name}", "short.csv", status=3)
    ctrlr("train", days[3], "--resume", "out/final.ctrlr", "-o", "next")
    assert same("next", "out/final.ctrlr")


@pytest.mark.parametrize("timed", [True, False])
def test_a_day_passes_after_a_run_on_one_file_of_many(ctrlr, no_charts, timed):
    frames = [clicks("day.csv", day) for day in range(6)]
    for day, frame in enumerate(frames if timed else ()):
        frame["time"] = 1_700_000_000 + day * 86_400 + np.arange(len(frame)) * 21
    pd.concat(frames[:5]).to_csv("log.csv", index=False)
    frames[5].to_csv("day.csv", index=False)
    frames[5][:1000].to_csv("short.csv", index=False)
    ctrlr("run", "log.csv", "-o", "out")
    ctrlr("check", "out/final.ctrlr", "day.csv")
    ctrlr("check", "out/final.ctrlr", "short.csv", status=3 * timed)


@pytest.mark.parametrize("rows", [500, 30_000])
def test_a_retried_file_counts_once_and_a_grown_one_adds_its_new_rows(ctrlr, write, rows):
    frame = clicks("grown.csv", 0, rows + 300)
    frame[:rows].to_csv("day.csv", index=False)
    frame[rows:].to_csv("rest.csv", index=False)
    ctrlr("train", "day.csv", "--label", "click", "-o", "m")
    day, grown = (Path(name).read_bytes() for name in ("day.csv", "grown.csv"))
    for data in ("day.csv", write("day.gz", gzip.compress(day)), "-"):
        assert "0 rows" in ctrlr("train", data, "--resume", "m", "-o", "n", stdin=day).out
        assert same("m", "n")

    ctrlr("train", "rest.csv", "--resume", "m", "-o", "right")
    for data in ("grown.csv", write("grown.gz", gzip.compress(grown)), "-"):
        ctrlr("train", data, "--resume", "m", "-o", "n", stdin=grown)
        assert ctrlr("predict", "n", "rest.csv").out == ctrlr("predict", "right", "rest.csv").out
        ctrlr("train", "grown.csv", "day.csv", "--resume", "n", "-o", "again")
        assert same("n", "again")
    bad = write("bad.csv", grown + b"maybe,1,1,1\n")
    assert f"line {rows + 302}" in ctrlr("train", bad, "--resume", "m", "-o", "n", status=1).err


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_file_that_changed_after_its_start_is_learned(ctrlr, form):
    frame = clicks("log.csv", 0, 150_000)
    getattr(frame, f"to_{form}")("day", index=False)
    ctrlr("train", "day", "--label", "click", "-o", "m")
    ctrlr("train", "day", "--resume", "m", "-o", "n")
    assert same("m", "n")
    frame.loc[140_000:, "click"] = 1 - frame.click
    getattr(frame, f"to_{form}")("day", index=False)
    ctrlr("train", "day", "--resume", "m", "-o", "n")
    assert load_model("n").history.rows == 300_000


def test_with_epochs_a_learned_file_is_a_further_epoch(ctrlr):
    clicks("day.csv", 0)
    flags = "--label", "click", "--lr", 0.03, "--prior-variance", 0.3
    ctrlr("train", "day.csv", *flags, "--epochs", 3, "-o", "whole")
    ctrlr("train", "day.csv", *flags, "--epochs", 1, "-o", "m")
    for _ in range(2):
        ctrlr("train", "day.csv", "--resume", "m", "--epochs", 1, "-o", "m")
    assert ctrlr("predict", "m", "day.csv").out == ctrlr("predict", "whole", "day.csv").out
    assert load_model("m").history.rows == 4000

    ctrlr("train", "day.csv", "--label", "click", "--counts", "ad,user", "-o", "m")
    ctrlr("train", "day.csv", "--resume", "m", "--epochs", 1, "-o", "n")
    assert same("m", "n")


def test_learned_rows_cannot_calibrate_and_are_named_beside_their_figures(ctrlr):
    clicks("day.csv", 0)[500:].to_csv("part.csv", index=False)
    clicks("new.csv", 1)
    ctrlr("train", "day.csv", "--label", "click", "-o", "m")
    for data in ("day.csv", "part.csv"):
        assert "learned from these" in ctrlr("calibrate", "m", data, "-o", "c", status=1).err
        assert "learned from these" in ctrlr("eval", "m", data).out
        assert judged(ctrlr, "m", data)["learned_from_these_rows"] is True
    assert not Path("c").exists()
    assert "learned_from_these_rows" not in judged(ctrlr, "m", "new.csv")


@pytest.mark.parametrize("method", ["platt", "isotonic"])
@pytest.mark.parametrize(("cause", "shifts"), [("sampling", (1, 0, 1)), ("drift", (0, 1, 1))])
def test_a_resumed_model_is_still_calibrated(ctrlr, method, cause, shifts):
    for seed, (name, shift) in enumerate(zip(("a", "held", "b"), shifts, strict=True)):
        clicks(f"{name}.csv", seed, 20_000, shift)
    clicks("test.csv", 3, 20_000, shifts[1])
    ctrlr("train", "a.csv", "--label", "click", "-o", "m")
    ctrlr("calibrate", "m", "held.csv", "--method", method, "-o", "m")
    ctrlr("train", "b.csv", "--resume", "m", "-o", "m")
    assert load_model("m").calibration.method == method
    assert judged(ctrlr, "m", "test.csv")["predicted_over_actual"] == pytest.approx(1, abs=0.06)


def test_a_candidate_past_the_limit_passes_if_it_is_better_calibrated(ctrlr):
    for seed, (name, shift) in enumerate({"far": -1.2, "near": -0.6, "test": 0}.items()):
        clicks(f"{name}.csv", seed, shift=shift)
        ctrlr("train", f"{name}.csv", "--label", "click", "-o", name)
    limit = "test.csv", "--max-calibration-error", 0.15
    assert "passes. Note that it predicts" in ctrlr("compare", "far", "near", *limit).out
    assert len(ctrlr("compare", "far", "near", *limit, "--json").json["notes"]) == 1
    ctrlr("compare", "near", "far", *limit, status=3)


def test_each_row_is_judged_at_its_own_position(ctrlr):
    for seed, name in enumerate("abc"):
        frame = clicks("log.csv", seed, 10_000).assign(slot=np.arange(10_000) % 4)
        frame["click"] *= np.random.default_rng(9 + seed).random(10_000) < 1 / (1 + frame.slot)
        frame.to_csv(f"{name}.csv", index=False)
    frame.drop(columns="slot").to_csv("unplaced.csv", index=False)
    line = "train", "a.csv", "--label", "click", "--position", "slot", "--valid", "c.csv"
    trained = ctrlr(*line, "-o", "m", "--json").json
    best = trained["epochs"][trained["best_epoch"] - 1]
    assert judged(ctrlr, "m", "c.csv")["log_loss"] == pytest.approx(best["valid_log_loss"])
    assert judged(ctrlr, "m", "unplaced.csv")["predicted_over_actual"] > 1.5
    assert ctrlr("predict", "m", "c.csv").out == ctrlr("predict", "m", "unplaced.csv").out
    ctrlr("train", "b.csv", "--resume", "m", "-o", "n")
    ctrlr("compare", "m", "n", "c.csv", "--max-regression", 0.001, "--max-calibration-error", 0.15)


def test_a_backtest_scores_a_period_that_comes_twice(ctrlr):
    clicks("a.csv", 0), clicks("b.csv", 1)
    shutil.copy("b.csv", "c.csv")
    found = ctrlr("backtest", "?.csv", "--label", "click", "--json").json["periods"]
    assert ["learned_from_these_rows" in each for each in found] == [False, True]


def night(*data):
    """The guide's script, whose commands run in this process. Returns its exit status."""
    guide = (ROOT / "docs" / "guide.md").read_text("utf-8")
    script = guide.partition("```sh\n#!/bin/sh")[2].partition("```")[0]
    script = f'ctrlr() {{ echo "$@"; read status; return "$status"; }}{script}'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["sh", "-c", script, "nightly.sh", *data], **pipes) as shell:
        for line in shell.stdout:
            print(run(line.split()), file=shell.stdin, flush=True)
    return shell.returncode


KUAIRAND = "--label", "is_click", "--outcomes", "is_[lfhp]*,is_comment,long_view,play_*,*_stay_time"


@pytest.mark.skipif(not shutil.which("sh"), reason="needs a shell")
@pytest.mark.parametrize(
    ("log", "time", "flags"), [("kuairand", "date", KUAIRAND), ("ebnerd", "impression_time", ())]
)
def test_the_guides_script_holds_on_real_days(ctrlr, real_data, no_charts, log, time, flags):
    frame, days = pd.read_csv(real_data / "events" / f"{log}.csv.gz", dtype=str), []
    for day, rows in frame.groupby(frame[time].str[:10]):
        rows.to_csv(name := f"{day}.csv", index=False)
        days.append(name)
    ctrlr("run", *days[:3], *flags, "-o", "out")
    ctrlr("compare", "out/model.ctrlr", "out/final.ctrlr", days[3], "--max-regression", 0)
    shutil.copy("out/final.ctrlr", "live.ctrlr")
    for today, newer in itertools.pairwise(days[3:]):
        shutil.copy("live.ctrlr", "before")
        ctrlr("train", today, "--resume", "before", "--max-features", 5_000_000, "-o", "candidate")
        change = ctrlr("compare", "before", "candidate", newer, "--json").json["difference"]
        status = night(today, newer)
        assert status == 0 or change["log_loss"] > 0, today
        assert night(today, newer) == status
        assert same("live.ctrlr", "before" if status else "candidate")
        assert status or any(same("before", each) for each in Path("earlier").iterdir())


@pytest.mark.parametrize("start", ["train", "run"])
def test_a_log_that_always_repeats_its_clicks_is_judged_without_the_copies(
    ctrlr, write, no_charts, start
):
    for day in range(3):
        log = clicks(f"tidy{day}.csv", day, 12_000)
        log["request_id"] = np.arange(len(log)) + day * 10**5
        log.loc[log.index.repeat(1 + log.click)].to_csv(f"day{day}.csv", index=False)
        log.to_csv(f"tidy{day}.csv", index=False)
    config = write("c.toml", '[encode]\nlabel = "click"\ndrop = ["request_id"]\n')
    if start == "run":
        ctrlr("run", config, "day0.csv", "-o", "out")
        shutil.copy("out/final.ctrlr", "live")
    else:
        ctrlr("train", "day0.csv", "--config", config, "-o", "live")
    assert max(map(abs, load_model("live").unseen.values())) < 0.25
    assert ctrlr("check", "live", "day1.csv", "--json").json["passed"]
    ctrlr("train", "day1.csv", "--resume", "live", "-o", "next")
    gate = ctrlr("compare", "live", "next", "day2.csv", "--json").json
    assert gate["rows"] == 12_000
    assert gate["candidate"]["predicted_over_actual"] == pytest.approx(1, abs=0.05)
    ctrlr("calibrate", "next", "day2.csv", "-o", "calibrated")
    ratio = judged(ctrlr, "calibrated", "tidy2.csv")["predicted_over_actual"]
    assert ratio == pytest.approx(1, abs=0.005)
