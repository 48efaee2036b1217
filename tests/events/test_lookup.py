"""Side tables."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ctrlr as api
from tests.serving.client import Server

FLAGS = {"label": "click", "numeric": ["price"], "multi": ["tags"], "cross": [["site", "maker"]]}
TABLES = {"ad": "ads.csv", "maker": "makers.jsonl"}


@pytest.fixture
def log():
    """With a table for its ads, and one for those ads' makers. Some keys are in neither."""
    random = np.random.default_rng(0)
    ads = pd.DataFrame({"ad": range(40), "maker": random.integers(6, size=40)})
    ads = ads.assign(
        price=random.choice([0.375, 12, 1e-7, 1234.5], 40), tags=["a;b", "", "b", "c"] * 10
    )
    ads.to_csv("ads.csv", index=False, sep=";", decimal=",")
    makers = pd.DataFrame({"id": range(5), "land": list("xyxzy")})
    makers.to_json("makers.jsonl", orient="records", lines=True)
    rows = pd.DataFrame({"ad": random.integers(44, size=900), "site": random.integers(5, size=900)})
    rows = rows.merge(ads, "left").merge(makers.rename(columns={"id": "maker"}), "left")
    return rows.assign(click=(random.random(900) < 0.1 + 0.4 * (rows.land == "x")) * 1)


@pytest.mark.parametrize("more", [{}, {"drop": ["ad"]}, {"one_hot": True}])
def test_it_equals_the_log_joined_by_hand_in_files_and_requests(log, more):
    bare = log[["ad", "site", "click"]]
    api.fit(bare, lookup=TABLES, **FLAGS | more).export("export.ctrlr")
    model, by_hand = api.load("export.ctrlr"), api.fit(log, **FLAGS | more)
    assert_allclose(model.predict(bare), by_hand.predict(log), atol=1e-6)
    rows = bare[:60].drop(columns="click").to_dict("records")
    assert_allclose([model.score(row) for row in rows], by_hand.predict(log[:60]), atol=1e-6)
    for context, candidates in (
        ({"site": 1}, [{"ad": x} for x in (3, "3.0", 42, None)]),
        ({"site": 1, "ad": 3}, [{"price": 99}, {"price": None}, {"maker": 2}, {"ad": 5}]),
        ({"ad": 3, "land": "z"}, [{"site": 1}, {"site": np.float32(2), "tags": ["c"]}]),
    ):
        alone = [model.predict([context | each])[0] for each in candidates]
        assert_allclose(model.rank(context, candidates), alone, atol=1e-6)
    assert model.score({"site": 1, "ad": 3, "land": "x"}) > model.score(
        {"site": 1, "ad": 3, "land": "y"}
    )


def test_a_newer_table_needs_no_training_and_missing_keys_are_counted(ctrlr, write, log, tmp_path):
    log[["ad", "site", "click"]].to_csv("log.csv", index=False)
    tables = "--lookup", "ad=ads.csv", "--lookup", "maker=makers.jsonl"
    guessed = ctrlr("run", "log.csv", *tables, "--numeric", "price", "-o", "out")
    assert 'multi = ["tags"]' in guessed.out
    assert "the table for 'ad' lacks the key of" in guessed.err
    write("new.csv", "tags,price,ad,maker,more\nc,1,900,0,z\n")
    ctrlr("update", "out/final.ctrlr", "--lookup", "ad=new.csv", "-o", "newer")
    row = {"site": 1, "ad": 900}
    expected = api.load("out/final.ctrlr").score(row | {"tags": "c", "price": 1, "maker": 0})
    with Server(tmp_path, "newer") as server:
        assert server.score({"rows": [row, row | {"ad": 3}]})["scores"][0] == pytest.approx(
            expected
        )
        assert server.metrics()["ctrlr_missing_keys_total ad"] == 1
    write("row.jsonl", json.dumps(row))
    given = ctrlr(
        "predict", "out/final.ctrlr", "row.jsonl", "--lookup", "ad=new.csv", "--keep", "land"
    ).out
    assert (given.split()[0], float(given.split()[1])) == ("x", pytest.approx(expected))
    ctrlr("train", "log.csv", "--resume", "newer", "--lookup", "ad=ads.csv", "-o", "again")
    assert_array_equal(
        api.load("again").predict("log.csv"), api.load("out/final.ctrlr").predict("log.csv")
    )
    assert "side tables" in ctrlr("export", "newer", "-o", "m.tsv", status=1).err
    assert (
        "also an input"
        in ctrlr("update", "newer", "--lookup", "ad=new.csv", "-o", "new.csv", status=2).err
    )


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("ad,price\n1,2\n2,3\n1,2\n1.0,4\n", "t.csv, line 5: the key '1.0' came before"),
        ("ad,price\n1,cheap\n", "t.csv, line 2: 'cheap'"),
        ("advert,price\n1,2\n", "Did you mean 'advert'"),
    ],
)
def test_a_bad_table_is_named(log, write, table, words):
    with pytest.raises(api.DataError, match=words):
        api.fit(
            log[["ad", "click"]],
            label="click",
            numeric="price",
            lookup={"ad": write("t.csv", table)},
        )


def test_two_tables_may_share_a_name_and_none_gives_the_label(write):
    write("a.csv", "ad,land,click\n1,x,1\n"), write("u.csv", "user,land\n1,y\n")
    log = {"ad": [1, 1], "user": [1, 1], "click": [0, 1]}
    model = api.fit(log, label="click", lookup=["ad=a.csv", "user=u.csv"]).update(
        lookup="user=u.csv"
    )
    assert model.inspect()["encoding"]["fields"] == ["ad", "user", "land", "user_land"]
    assert model.evaluate(log)["positives"] == 1


def test_a_tables_columns_are_never_guessed_to_be_weights_or_labels(ctrlr, write, log):
    log[["ad", "site", "click"]].to_csv("log.csv", index=False)
    write("t.csv", "ad,weight,clicks\n" + "".join(f"{n},{n / 9},{n % 2}\n" for n in range(44)))
    ctrlr("init", "log.csv", "--lookup", "ad=t.csv", "-o", "c.toml")
    ctrlr("train", "log.csv", "--config", "c.toml", "-o", "m")
    assert api.load("m").inspect()["encoding"]["fields"][-1] == "clicks"
