"""Values that training never met, on synthetic logs."""

import numpy as np
import pandas as pd
import pytest

import ctrlr as api
from tests.shipped import predicted, run_examples


def write_log(name, rows=20_000, seed=0, first_ad=0):
    """Ads come and go, 5% of the rows are members', and a user who never returns clicks less."""
    random, ads = np.random.default_rng(seed), np.random.default_rng(9).normal(0, 1, 1000)
    ad = first_ad + np.arange(rows) * 300 // rows + random.integers(20, size=rows)
    member, passing = random.random(rows) < 0.05, random.random(rows) < 0.4
    user = np.where(passing, random.integers(1 << 40, size=rows), random.integers(50, size=rows))
    chance = 1 / (1 + np.exp(1.8 - ads[ad] - 2.5 * member + 1.2 * passing))
    columns = {"ad": ad, "user": user, "member": member * 1, "click": random.random(rows) < chance}
    log = pd.DataFrame(columns).astype(int)
    log.to_csv(name, index=False)
    return log.assign(chance=chance, passing=passing)


def trained(ctrlr, *flags):
    log = write_log("train.csv")
    ctrlr("train", "train.csv", "--label", "click", *flags, "-o", "model")
    return log


@pytest.mark.parametrize("flags", ["", "--model fm", "--one-hot", "--keep-negatives 0.5"])
def test_an_unknown_flag_scores_as_the_average_row(ctrlr, flags):
    log = trained(ctrlr, *flags.split())[:4000]
    log.to_csv("known.csv", index=False)
    log.assign(member="").to_csv("empty.csv", index=False)
    known, empty = (predicted(ctrlr, data=name).mean() for name in ("known.csv", "empty.csv"))
    assert empty == pytest.approx(known, rel=0.06)


def test_new_ads_score_as_new_ads_do_also_after_a_resume(ctrlr):
    random, ad = np.random.default_rng(0), np.arange(120_000) // 80
    chance = 1 / (1 + np.exp(2.5 - random.normal(0, 1.2, 1500)[ad]))
    log = pd.DataFrame({"ad": ad, "click": (random.random(len(ad)) < chance) * 1})
    log[-1:].assign(ad="new").to_csv("new.csv", index=False)
    for rows, start in ((log[:70_000], "--label click"), (log[70_000:], "--resume model")):
        rows.to_csv("day.csv", index=False)
        ctrlr("train", "day.csv", *start.split(), "-o", "model")
        assert predicted(ctrlr, data="new.csv") == pytest.approx(chance.mean(), rel=0.1)


def test_each_field_has_its_own_effect(ctrlr):
    trained(ctrlr)
    test = write_log("test.csv", seed=1, first_ad=400)
    scores = predicted(ctrlr, data="test.csv")
    for rows in (test.passing, ~test.passing):
        assert scores[rows].mean() == pytest.approx(test.chance[rows].mean(), rel=0.12)


@pytest.mark.parametrize("flags", ["", "--model fm --hash-bits 14", "--counts user"])
def test_every_way_of_scoring_has_the_effects(ctrlr, flags):
    trained(ctrlr, *flags.split())
    test = write_log("test.csv", 40, seed=1, first_ad=200)[["ad", "user", "click"]]
    test.assign(member="").to_csv("test.csv", index=False)
    expected, rows = predicted(ctrlr, data="test.csv"), test[["ad", "user"]].to_dict("records")
    ctrlr("export", "model", "-o", "serving.ctrlr")
    for model in map(api.load, ("model", "serving.ctrlr")):
        singly = [model.score(row | {"member": None}) for row in rows]
        np.testing.assert_allclose(singly, expected, atol=1e-6)
        np.testing.assert_allclose(model.rank({"member": None}, rows), expected, atol=1e-6)
    mean = ctrlr("eval", "model", "test.csv", "--json").json["mean_prediction"]
    assert mean == pytest.approx(expected.mean())


def test_onnx_has_the_effects_if_it_is_given_fields(ctrlr):
    onnxruntime = pytest.importorskip("onnxruntime")
    trained(ctrlr)
    ctrlr("export", "model", "-o", "model.tsv")
    ctrlr("export", "model", "-o", "model.onnx")
    docs = run_examples("export.md", "def read_tsv")
    table, session = docs["read_tsv"]("model.tsv"), onnxruntime.InferenceSession("model.onnx")
    for row in table[0]["encoding"]["test_rows"]:
        given = {name: np.array([[*row[name], 0]]) for name in ("indices", "values", "fields")}
        given["values"] = given["values"].astype(np.float32)
        assert session.run(["score"], given)[0] == pytest.approx(row["score"], abs=1e-6)
        del given["fields"]
        plain = docs["score"](*table, dict(zip(row["indices"], row["values"], strict=True)))
        assert session.run(["score"], given)[0] == pytest.approx(plain, abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_bayes_doubts_a_new_item_more_than_the_commonest_on_rare_clicks(ctrlr, write, seed):
    random = np.random.default_rng(seed)
    log = {"item": random.zipf(1.3, 50_000).clip(max=2000), "click": random.random(50_000) < 0.001}
    pd.DataFrame(log).to_csv("log.csv", index=False)
    ctrlr("train", "log.csv", "--label", "click", "--optimizer", "bayes", "-o", "model")
    (_, common), (_, new) = predicted(ctrlr, "--uncertainty", data=write("asked", "item\n1\nnew\n"))
    assert new > 1.15 * common
