"""Live features and lists, in training and in the replay of a log."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import ctrlr as api
from ctrlr.config.encode import DataOptions
from ctrlr.data.block import Learned, RowSpec
from ctrlr.data.windows import concatenated
from ctrlr.features.dataset import open_for_scoring
from ctrlr.features.learned.transform import keys_and_numbers
from ctrlr.features.live.derived import LiveHistory
from ctrlr.io.frames import as_table
from tests.live.conftest import FLAGS, LIVE, news


def derived(model, log):
    encoder = dataclasses.replace(model._stored.encoder, history=LiveHistory())
    needs = RowSpec(fields=True, learned=Learned.NOT_YET)
    source = open_for_scoring(as_table(log), DataOptions(), needs, encoder).source
    numbers = keys_and_numbers(concatenated(list(source.blocks())), len(encoder.fields))[1]
    return pd.DataFrame(numbers, columns=encoder.field_names)


def naive(log, row):
    past = log[log.time <= row.time - 60]
    own, found, rate = past[past["item"] == row["item"]], {}, 0.5
    pair = own[own.user == row.user]

    def sums(events, half_life):
        weights = 0.5 ** ((row.time - events.time) / half_life)
        return weights.sum(), weights @ events.click

    for name, half_life in (("1d", 86_400), ("2h", 7200), ("15m", 900)):
        shown, clicks = sums(past, half_life)
        rate = (clicks + 2 * rate) / (shown + 2)
        for column, events in (("item", own), ("user&item", pair))[: 1 + (name == "1d")]:
            shown, clicks = sums(events, half_life)
            volume = np.log1p(shown)
            found[f"{column}:shown_{name}"] = 1.5 * volume if "&" in column else 0.4 * volume - 1.5
            found[f"{column}:rate_{name}"] = 1.5 * np.log((clicks + 1) / (rate * shown + 1))
    age, since = (row.time - own.time.min(), row.time - own.time.max()) if len(own) else (0, None)
    found["item:age"] = 0.7 * np.log1p(age / 60) - 3.5
    return found | {"item:since_seen": 0.5 * np.log1p(since / 10) - 2.5 if since else 3}


def test_the_features_are_a_naive_versions_in_any_order(model):
    log = news(400, seed=1).sample(frac=1, random_state=0).reset_index(drop=True)
    found = derived(model, log)
    for place in log.index[log.time > log.time.min() + 60][:40]:
        expected = naive(log, log.loc[place])
        assert found.loc[place, list(expected)].tolist() == approx([*expected.values()], abs=1e-4)
    rates, prices = (x.groupby(log.request) for x in (found["item:rate_2h"], np.log1p(log.price)))
    above = 1.5 * (rates.obj - rates.transform("mean"))
    np.testing.assert_allclose(found["item:rate_2h:in_list"], above, atol=1e-4)
    standing = (prices.obj - prices.transform("mean")) / (prices.transform("std", ddof=0) + 1e-4)
    np.testing.assert_allclose(found["price:in_list"], standing, atol=1e-3)


def test_no_score_changes_with_a_label_inside_the_delay(model, parts):
    test, moment = parts[1], parts[1].time[1000]
    flipped = test.assign(click=test.click ^ (test.time >= moment))
    same = model.predict(test) == model.predict(flipped)
    assert same[test.time < moment + 60].all()
    assert not same[test.time == test.time[test.time >= moment + 60].min()].all()


def test_clicks_dealt_at_random_within_lists_cannot_be_ranked():
    log = news(6000, seed=2)
    dealt = np.lexsort([np.random.default_rng(0).random(len(log)), log.request])
    log["click"] = log.click.to_numpy()[dealt]
    found = api.fit(log[:15_000], **LIVE).evaluate(log[15_000:])
    assert found["gauc"] == approx(0.5, abs=0.025)


def test_it_picks_what_to_follow_and_stops_by_gauc(parts):
    plain = api.fit(parts[0], **FLAGS)
    live = api.fit(parts[0], valid=parts[1], live="1m", metric="gauc", **FLAGS)
    assert ["item"] in json.loads(json.dumps(live.inspect()["encoding"]["options"]["recent"]))
    verdict = api.compare(plain, live, news(4000)[-2500:].assign(), metric="gauc")
    assert verdict["outcome"] == "better"


def test_a_feed_that_is_a_day_stale_costs_nothing_against_a_plain_model(model, parts):
    later = parts[1].assign(time=parts[1].time + 86_400)
    plain, unlabelled = api.fit(parts[0], **FLAGS, epochs=2), later.drop(columns="click")
    found, usual = (api.evaluate(later.click, x.predict(unlabelled)) for x in (model, plain))
    assert found["log_loss"] <= usual["log_loss"] + 1e-4
    explained = model.explain(unlabelled, rows=1)[0]
    assert 1 / (1 + np.exp(-explained["margin"])) == approx(explained["score"], abs=1e-5)


def test_a_users_history_is_no_list(parts):
    model = api.fit(parts[0][::5], **FLAGS | {"group": "user", "drop": ["request"]})
    test = parts[1][::5]
    assert not model.inspect()["encoding"]["options"]["lists"]
    np.testing.assert_array_equal(model.predict(test)[:100], model.predict(test[:100]))


@pytest.mark.parametrize("name", ["query", "search_id"])
def test_a_group_whose_values_recur_stays_a_feature(parts, name):
    log = parts[0][::5].rename(columns={"user": name}).drop(columns="request")
    assert name in api.fit(log, **FLAGS | {"group": name}).inspect()["encoding"]["fields"]


def test_counters_go_on_through_a_resume(model, parts):
    cut = parts[0].time.iloc[6000]
    first, second = parts[0][parts[0].time < cut], parts[0][parts[0].time >= cut]
    resumed = api.fit(second, resume=api.fit(first, **LIVE))
    ours, whole = (x._stored.encoder.history.snapshots[-1] for x in (resumed, model))
    assert ours.clock == whole.clock
    for own, other in zip(
        *(x.cells[np.append(x.keys.argsort(), -1)] for x in (ours, whole)), strict=True
    ):
        np.testing.assert_allclose(own, other)


def test_run_guesses_a_list_in_each_row_and_reports_the_features(ctrlr, no_charts):
    log = news(1500)
    lists = log.groupby("request").agg(time=("time", "first"), shown=("item", list))
    lists["clicked"] = log[log.click == 1].groupby("request")["item"].agg(list)
    lists.to_parquet("lists.parquet", index=False)
    found = ctrlr(
        "run", "lists.parquet", "--live", "1m", "--recent", "shown", "-o", "out", "--json"
    )
    assert (found.json["rows"], found.json["group"]) == (approx(750, abs=10), "shown")
    assert found.json["gauc"] > 0.7
    with open("out/report.html") as report:
        assert all(words in page for page in [report.read()] for words in ("shown:age", "no feed"))
    worth = ctrlr("inspect", "out/model.ctrlr", "--importance", "out/parts/test.parquet", "--json")
    assert worth.json["importance"][0]["column"].startswith("shown:rate")
    assert worth.json["delays"][0]["log_loss"] == approx(found.json["log_loss"])
    assert worth.json["delays"][0]["log_loss"] < worth.json["delays"][-1]["log_loss"]


def test_a_click_on_what_was_not_shown_is_a_bad_row(ctrlr, write):
    write("log.csv", "shown,clicked\n1;2,2\n3;4,5\n")
    flags = "--candidates", "shown", "--clicked", "clicked"
    assert "log.csv, line 3" in ctrlr("train", "log.csv", *flags, "-o", "m", status=1).err


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"time": None}, "needs --time"),
        ({"one_hot": True}, "--one-hot"),
        ({"loss": "hinge"}, "--loss hinge"),
        ({"live": "soon"}, "length of time"),
        ({"recent": [["click"]]}, "--label"),
    ],
)
def test_what_cannot_work_is_refused(parts, changes, words):
    with pytest.raises(api.UsageError, match=words):
        api.fit(parts[0], **LIVE | changes)


def test_the_news_sample(ctrlr, real_data, no_charts):
    flags = "--group", "impression_id", "--live", "1m", "--json"
    assert ctrlr("run", real_data / "events/ebnerd.csv.gz", *flags, "-o", "out").json["gauc"] > 0.77
