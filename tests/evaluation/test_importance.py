"""`inspect --importance`, against the mean over every exchange of cells."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ctrlr import load
from tests.scored import click_log, libsvm_rows


def train(ctrlr, log, flags=""):
    log.to_csv("log.csv", index=False)
    ctrlr("train", "log.csv", "--label", "click", *flags.split(), "-o", "model")


def measured(ctrlr, data="log.csv", *flags):
    found = ctrlr("inspect", "model", "--importance", data, *flags, "--json").json
    return {each["column"]: each for each in found["importance"]}


def exact_increase(log, column, weights):
    """Every row takes every value of the column, in proportion to that value's weight."""
    model = load("model")

    def loss(rows):
        p = model.predict(rows.astype(str))
        return np.average(-np.log(np.where(log.click, p, 1 - p)), weights=weights)

    shares = weights.groupby(log[column]).sum() / weights.sum()
    losses = (share * loss(log.assign(**{column: value})) for value, share in shares.items())
    return sum(losses) - loss(log)


@pytest.mark.parametrize("rows", [(), ("--rows", 1500)])
@pytest.mark.parametrize("weighted", [False, True])
def test_it_estimates_the_exact_increase(ctrlr, weighted, rows):
    log = click_log(6000)
    weights = 1 + weighted * (log.ad % 3) ** 3
    train(ctrlr, log.assign(w=weights), "--weight w --numeric price --cross ad,site")
    found = measured(ctrlr, "log.csv", *rows)
    assert list(found) == ["ad", "site", "price"]
    for column, each in found.items():
        low, high = each["interval"]
        exact = exact_increase(log, column, weights)
        assert each["log_loss_increase"] == pytest.approx(exact, abs=0.75 * (high - low))
        assert high - low < 0.4 * found["ad"]["log_loss_increase"]


def test_columns_that_matter_only_together_both_count(ctrlr):
    random = np.random.default_rng(0)
    log = pd.DataFrame(random.integers(0, 2, (3000, 3)), columns=["noise", "a", "b"])
    log["click"] = (random.random(3000) < 0.1 + 0.7 * (log.a ^ log.b)) * 1
    train(ctrlr, log, "--cross a,b")
    found = measured(ctrlr)
    assert list(found)[-1] == "noise" and abs(found["noise"]["log_loss_increase"]) < 0.005
    assert min(found[name]["interval"][0] for name in "ab") > 0.3


def test_counted_impressions_match_the_rows_that_they_stand_for(ctrlr):
    log = click_log(8000).drop(columns="price")
    counted = log.groupby(["ad", "site"]).click.agg(click="sum", shown="size").reset_index()
    train(ctrlr, counted, "--impressions shown --epochs 20")
    exact = exact_increase(log, "ad", pd.Series(1, log.index))
    assert measured(ctrlr)["ad"]["log_loss_increase"] == pytest.approx(exact, rel=0.15)


def test_it_does_not_depend_on_how_the_log_is_stored(ctrlr):
    log = click_log(3000).assign(when=lambda log: "2024-03-05 " + log.ad.map("{:02}:30".format))
    log["price"] = (log.ad + log.price) / 8
    train(ctrlr, log, "--real price --time when")
    log[:1000].to_csv("a.csv.gz", index=False)
    log[1000:].iloc[:, ::-1].to_csv("b.csv", index=False)
    log.to_csv("german.csv", index=False, sep=";", decimal=",")
    log.to_parquet("log.parquet")
    expected = measured(ctrlr, "log.csv", "--rows", 500)
    assert set(expected) == {"ad", "site", "price", "when"}
    for data in (["a.csv.gz", "--importance", "b.csv"], ["german.csv"], ["log.parquet"]):
        assert measured(ctrlr, *data, "--rows", 500, "--threads", 2) == expected


@pytest.mark.parametrize(
    ("loss", "key"),
    [("hinge", "log_loss"), ("softmax", "log_loss"), ("squared", "mse")],
)
def test_other_losses_rank_the_columns_too(ctrlr, loss, key):
    train(ctrlr, click_log(3000), f"--loss {loss}")
    found = measured(ctrlr)
    assert next(iter(found)) == "ad" and found["ad"][f"{key}_increase"] > 0.01


def test_what_cannot_be_measured_is_refused_with_the_cause(ctrlr, write):
    def refusal(model, data, *flags, status=1):
        return ctrlr("inspect", model, "--importance", data, *flags, status=status).err

    log = click_log(200)
    train(ctrlr, log)
    ctrlr("train", write("rows.svm", libsvm_rows(50)[1]), "-o", "plain")
    assert "trained on rows that have none" in refusal("plain", "log.csv")
    assert "rows.svm" in refusal("model", "rows.svm")
    assert "--explain" in refusal("model", "log.csv", "--explain", "log.csv", status=2)
    assert "two rows" in refusal("model", write("one.csv", log[:1].to_csv(index=False)))
    assert "click" in refusal("model", write("bare.csv", log.iloc[:, 1:].to_csv(index=False)))
    write("bad.csv", Path("log.csv").read_text() + "1,2\n")
    assert "202" in refusal("model", "bad.csv")
    assert measured(ctrlr, "bad.csv", "--skip-bad-rows", 1) == measured(ctrlr)
