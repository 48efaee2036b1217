"""What the guess makes of outcomes, amounts and copies, on synthetic logs and on KuaiRand."""

import tomllib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv

ROWS, USERS, VIDEOS = 20_000, 3000, 2000


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def guess(ctrlr):
    def call(columns, *flags, order=slice(None)):
        csv.write_csv(pa.table({name: x[order] for name, x in columns.items()}), "log.csv")
        ctrlr("init", "log.csv", *flags, "-o", "c.toml")
        encode = tomllib.loads(Path("c.toml").read_text())["encode"]
        return {name: set(encode.get(name, ())) for name in ("outcomes", "drop", "numeric")}

    return call


def feed(random, margin=0.0):
    user, video = random.integers(0, USERS, ROWS), random.integers(0, VIDEOS, ROWS)
    margin = margin + random.normal(-1, 1, USERS)[user] + random.normal(0, 1, VIDEOS)[video]
    return {"click": (random.logistic(size=ROWS) < margin) * 1, "user": user, "video": video}


@pytest.fixture
def log(random):
    return feed(random)


def flag(random, where, chance, otherwise):
    return (random.random(ROWS) < np.where(where, chance, otherwise)) * 1


def test_reactions_are_told_by_name_however_weak(ctrlr, guess, log, random):
    click = log["click"]
    after = {
        "like": flag(random, click, 0.04, 0.02),
        "visit": flag(random, click, 0.5, 0.3),
        "stay_time": random.exponential(5 + 3 * click).round(1),
        "propensity_score": random.random(ROWS).round(4),
    }
    before = {
        "like_count": random.poisson(5, ROWS),
        "last_stay_time": random.exponential(5, ROWS).round(1),
        "is_follow": flag(random, True, 0.2, 0)[log["user"]],
        "read_time": random.integers(1, 20, VIDEOS)[log["video"]],
    }
    found = guess(log | after | before)
    assert (found["outcomes"], found["drop"]) == (set(after), set())
    warning = ctrlr("init", "log.csv", "-o", "c.toml").err
    assert "'like', 'visit'" in warning and "--categorical" in warning
    flags = ("--categorical", "like", "--numeric", "stay_time", "--outcomes", "last_*")
    assert guess(log | after | before, *flags)["outcomes"] == {
        "last_*",
        "visit",
        "propensity_score",
    }


@pytest.mark.parametrize(
    ("label", "by"), [("click", None), ("click", "click"), ("a", "video"), ("b", "b"), ("c", None)]
)
def test_reactions_are_told_by_how_they_behave(guess, log, random, label, by):
    played = np.where(log["click"], 7 + random.exponential(20, ROWS), random.exponential(3, ROWS))
    liked = flag(random, played > 18, 0.15, 0.01)
    shared = flag(random, liked, 0.4, 0.005)
    log |= {"a": (played > 15) * 1, "b": liked, "c": shared, "d": played.round(2)}
    order = np.argsort(log[by], kind="stable") if by else slice(None)
    found = guess(log, "--label", label, order=order)
    assert found["outcomes"] == {"click", *"abcd"} - {label}


@pytest.mark.parametrize("kind", ["whole", "smoothed", "running", "count", "earlier"])
def test_a_click_rate_is_an_outcome_if_it_has_the_rows_own_click(guess, log, kind):
    user, click = log["user"], log["click"]
    clicks, shown = np.bincount(user, click)[user], np.bincount(user)[user]
    so_far, totals = np.zeros((ROWS, 2)), np.zeros((USERS, 2))
    for row in range(ROWS):
        totals[user[row]] += click[row], 1
        so_far[row] = totals[user[row]]
    rate = {
        "whole": clicks / shown,
        "smoothed": (clicks + 1) / (shown + 3),
        "running": so_far[:, 0] / so_far[:, 1],
        "count": clicks,
        "earlier": (so_far[:, 0] - click) / np.maximum(1, so_far[:, 1] - 1),
    }[kind]
    assert guess(log | {"ctr": rate})["outcomes"] == (set() if kind == "earlier" else {"ctr"})


def test_strong_features_stay_beside_outcomes(guess, random):
    intent, slot = random.normal(0, 1, ROWS), random.integers(0, 6, ROWS)
    flags = {name: (intent + random.normal(0, 1, ROWS) > 1.5) * 1 for name in "abc"}
    retargeted, score = flag(random, True, 0.05, 0), random.normal(0, 1.5, ROWS)
    log = feed(random, intent + 3.5 * retargeted + score - 0.5 * slot - 1)
    log |= flags | {"d": retargeted, "e": score.round(3), "f": slot}
    log["g"] = log["click"] * flag(random, retargeted, 0.5, 0.1)
    log["h"] = log["g"] * random.exponential(30, ROWS).round(2)
    assert guess(log)["outcomes"] == {"g", "h"}


def test_what_describes_an_id_stays_however_strong(guess, random):
    ad = random.integers(0, 300, ROWS)
    brand = (ad < 60) * 1
    rates = np.where(np.arange(300) < 60, 0.8, 0.02) * random.uniform(0.8, 1.2, 300)
    click = (random.random(ROWS) < rates[ad]) * 1
    assert not guess({"click": click, "ad": ad, "a": brand, "b": rates[ad]})["outcomes"]


@pytest.mark.parametrize("names", [("duration_ms", "fans_user_num", "author"), "abc"])
def test_amounts_of_things_are_told_from_their_codes(guess, log, random, names):
    duration = random.lognormal(10, 1.5, VIDEOS).astype(int)[log["video"]]
    fans = random.lognormal(7, 2.5, USERS).astype(int)[log["user"]]
    author = random.integers(0, 10**7, 400)[log["video"] % 400]
    found = guess(log | dict(zip(names, (duration, fans, author), strict=True)))
    assert found == {"numeric": set(names[:2]), "outcomes": set(), "drop": set()}


def test_a_named_amount_with_thousands_of_values_needs_no_id(guess, log, random):
    duration = random.integers(5000, 300_000, VIDEOS)[log.pop("video")]
    assert guess(log | {"duration_ms": duration, "store_num": log.pop("user")})["numeric"] == {
        "duration_ms"
    }


@pytest.mark.parametrize("copies", ["clicks", "all"])
def test_columns_are_judged_on_distinct_rows(guess, random, copies):
    price, device = random.integers(100, 5000, 3000), random.integers(0, 3, 3000)
    click = (random.logistic(size=3000) < np.log(price) - 9) * 1
    log = {"id": random.permutation(3000), "device": device, "a": price, "click": click}
    order = random.permutation(np.repeat(np.arange(3000), 1 + 12 * (click | (copies == "all"))))
    assert guess(log, order=order) == {"drop": {"id"}, "numeric": {"a"}, "outcomes": set()}


def test_rows_that_are_equal_by_chance_all_count(guess, random):
    ad = random.integers(0, 300, ROWS)
    click = (random.random(ROWS) < 0.005) * 1
    found = guess({"click": click, "ad": ad, "a": click * random.exponential(9, ROWS)})
    assert (found["drop"], found["outcomes"]) == (set(), {"a"})


@pytest.mark.parametrize("label", ["is_click", "is_like", "long_view"])
def test_kuairand(guess, real_data, label):
    table = csv.read_csv(real_data / "events" / "kuairand.csv.gz")
    log = {name: table[name].to_numpy() for name in table.column_names}
    after = {name for name in log if name.startswith(("is_", "long", "play")) or "stay" in name}
    found = guess(log, "--label", label)
    assert found["outcomes"] == after - {label, "is_rand"}
    assert found["drop"] == {"date", "is_rand"} and "duration_ms" in found["numeric"]
