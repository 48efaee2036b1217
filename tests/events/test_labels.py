"""Late labels, several labels, and their value."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx

import ctrlr as api
from ctrlr.features.delays import DelayModel
from tests.events.conftest import DAY, END
from tests.serving.client import Server

SALE = {"label": "sale", "time": "time", "outcomes": ["click*", "amount"], "delay": "sale_delay"}
BOTH = {"labels": ["click", "sale"], "time": "time", "outcomes": ["*_delay"], "value": "amount"}


def known_by(log, time):
    log = log[log.time <= time].copy()
    log.loc[log.time + log.sale_delay > time, ["sale", "sale_delay", "amount"]] = 0, np.nan, np.nan
    return log


def level(model, log):
    """Against the final labels of the last days that it learned."""
    rows = log[log.time.between(END - 4 * DAY, END)]
    return model.predict(rows).reshape(len(rows), -1)[:, 0].sum() / rows.sale.sum()


@pytest.fixture(scope="module")
def late(events):
    return api.fit(events[0], as_of=END, lookup={"ad": events[1]}, **SALE)


@pytest.fixture(scope="module")
def both(events):
    return api.fit(events[0], as_of=END, lookup={"ad": events[1]}, delay="sale=sale_delay", **BOTH)


def test_delays_are_found_by_the_fields_that_matter_and_end_where_they_do():
    random = np.random.default_rng(0)
    keys, ages = random.integers(4, size=(20_000, 3)), random.uniform(0, 10 * DAY, 20_000)
    means = DAY * 2.0 ** (keys[:, 0] - 2 * keys[:, 2])
    delays = random.exponential(means)
    rows = np.column_stack([ages, 1e3 * delays, 1e3 * ages, keys]).astype(np.int64)
    model = DelayModel(rows[delays < ages])
    assert sorted(model.fields) == [0, 2]
    assert np.abs(model.known(keys, ages) + np.expm1(-ages / means)).mean() < 0.02
    cut = DelayModel(rows[delays < np.minimum(ages, DAY)])
    assert_allclose(cut.known(keys, np.full(len(keys), DAY + 1.0)), 1)


def test_it_predicts_the_final_rate_and_knows_nothing_later(events, late):
    log, options = events[0], SALE | {"lookup": {"ad": events[1]}}
    naive = api.fit(known_by(log, END).drop(columns="sale_delay"), **options | {"delay": None})
    assert level(naive, log) < 0.9 and level(late, log) == approx(1, abs=0.06)
    assert_array_equal(
        api.fit(known_by(log, END), as_of=END, **options).predict(log), late.predict(log)
    )
    young = known_by(log, END + DAY)[lambda rows: rows.time > END]
    assert late.evaluate(young)["predicted_over_actual"] == approx(1, abs=0.2)
    assert late.evaluate(young.drop(columns="sale_delay"))["predicted_over_actual"] > 1.5


def test_a_few_of_the_learned_rows_are_weighed_by_all_that_is_known(events, late):
    log = known_by(events[0], END)
    whole, few = (late.evaluate(rows, as_of=END) for rows in (log, log[::100]))
    assert few["weight"] / few["rows"] == approx(whole["weight"] / whole["rows"], abs=0.01)


def test_rows_that_come_again_count_once(events, late):
    log, start = events[0], SALE | {"lookup": {"ad": events[1]}}
    for night in range(END - 8 * DAY, END + 1, 2 * DAY):
        week = known_by(log, night)[lambda rows, night=night: rows.time > night - 7 * DAY]
        start = {"resume": (model := api.fit(week, as_of=night, **start))}
    assert level(model, log) == approx(1, abs=0.08)
    assert_allclose(api.fit(week, as_of=END, **start).predict(log), model.predict(log), rtol=0.05)
    other = api.fit(week.assign(time=week.time - 1, sale=0, sale_delay=np.nan), as_of=END, **start)
    assert level(other, log) < 0.8  # other rows of the same days are new


def test_sales_that_are_reported_late_and_days_that_are_filled_in_are_learned(events):
    log, start = events[0], SALE | {"lookup": {"ad": events[1]}}
    for night in range(END - 8 * DAY, END + 1, 2 * DAY):
        week = log[log.time.between(night - 7 * DAY, night)].copy()
        week.loc[week.time + week.sale_delay > night - DAY, ["sale", "sale_delay"]] = 0, np.nan
        start = {"resume": (model := api.fit(week, as_of=night, **start))}
    assert level(model, log) > 0.8
    days = (log.time - log.time.min()) // (4 * DAY)
    ends = api.fit(log[days == 2], resume=api.fit(log[days == 0], **SALE))
    whole = api.fit(log[days == 1], resume=ends)
    assert (
        whole.evaluate(log[days == 1])["log_loss"]
        < ends.evaluate(log[days == 1])["log_loss"] - 0.005
    )


def test_a_log_of_sales_that_lags_is_taken_as_of_its_last(events, late, caplog):
    log = known_by(events[0], END)
    log.loc[log.time + log.sale_delay > END - 2 * DAY, ["sale", "sale_delay"]] = 0, np.nan
    api.fit(log, lookup={"ad": events[1]}, **SALE).save("m")
    assert "no 'sale' came after 2025-01-15T23" in caplog.text
    assert level(api.load("m"), events[0]) == approx(1, abs=0.08)
    assert list(api.load("m")._stored.encoder.arrivals.ends) == [0]
    assert not late._stored.encoder.arrivals.ends


def test_a_value_that_most_conversions_lack_is_ambiguous(events):
    with pytest.raises(api.DataError, match="'amount' is empty in"):
        api.fit(events[0], label="click", value="amount", outcomes=["sale*", "click_*", "time"])


def test_each_label_is_as_if_alone_and_a_sale_stays_below_its_click(events, late, both):
    test = events[0][events[0].time > END].drop(columns="sale_delay")
    click, sale, worth = both.predict(test).T
    assert both.outputs == ("click", "sale", "amount")
    assert_allclose(sale, np.minimum(late.predict(test), click), rtol=1e-3)
    assert (sale <= click).all() and worth.min() > 0
    assert both.inspect()["encoding"]["fields"] == late.inspect()["encoding"]["fields"]
    found, actual = both.evaluate(test), test.amount.fillna(0)
    assert found["labels"]["sale"]["log_loss"] == approx(api.evaluate(test.sale, sale)["log_loss"])
    assert found["labels"]["click"]["log_loss"] == found["log_loss"]
    assert found["value"]["mse"] == approx(np.mean((actual - worth) ** 2), rel=1e-5)
    assert found["value"]["mse"] < actual.var()
    assert found["value"]["predicted_over_actual"] == approx(1, abs=0.15)


def test_a_follower_is_held_down_wherever_its_own_weights_would_pass():
    log = {"a": list("xxxxyyyy") * 9, "b": list("pqpq") * 18, "click": [1, 1, 1, 0, 0, 1, 0, 0] * 9}
    model = api.fit(log | {"sale": [1, 1, 1, 0, 0, 0, 0, 0] * 9}, labels="click,sale")
    alone = api.fit(log | {"click": [1, 1, 1, 0, 0, 0, 0, 0] * 9}, label="click")
    scores = model.predict(log)
    assert (alone.predict(log) > scores[:, 0]).any() and (scores[:, 1] <= scores[:, 0]).all()


def test_all_outputs_are_served_from_an_export(events, both, tmp_path):
    both.export("export.ctrlr")
    rows = events[0][["time", "ad", "site", "device"]][-20:]
    expected, rows = pd.DataFrame(both.predict(rows), columns=both.outputs), rows.to_dict("records")
    assert both.score(rows[0]) == approx(dict(expected.iloc[0]), rel=1e-5)
    assert_allclose(pd.DataFrame(both.rank({}, rows)), expected, rtol=1e-5)
    with Server(tmp_path, "export.ctrlr") as server:
        assert_allclose(pd.DataFrame(server.score({"rows": rows})["scores"]), expected, rtol=1e-5)
        assert server.score({"rows": rows, "top": 1})["indices"] == [expected.amount.argmax()]


def test_a_night_goes_through_check_resume_compare_and_calibrate(ctrlr, events, both):
    both.save("live")
    log = known_by(events[0], END + DAY)
    log.to_csv("night.csv", index=False)
    known_by(events[0], END + 2 * DAY)[len(log) :].to_csv("next.csv", index=False)
    log.assign(sale=log.sale * (log.index % 4 == 0)).to_csv("broken.csv", index=False)
    assert ctrlr("check", "live", "night.csv", "--json").json["passed"]
    assert "rate of 'sale' fell" in ctrlr("check", "live", "broken.csv", status=3).out
    for name in ("night", "broken"):
        ctrlr("train", f"{name}.csv", "--resume", "live", "-o", name)
    gate = "next.csv", "--max-regression", 0.002, "--json"
    assert list(ctrlr("compare", "live", "night", *gate).json["labels"]) == ["click", "sale"]
    assert "for 'sale'" in ctrlr("compare", "night", "broken", *gate, status=3).json["failures"][0]
    ctrlr("calibrate", "broken", "next.csv", "-o", "mended")
    found = ctrlr("eval", "mended", "next.csv", "--json").json["labels"]["sale"]
    assert found["predicted_over_actual"] == approx(1, abs=0.03)
    assert "several outputs" in ctrlr("export", "night", "-o", "m.onnx", status=1).err
    assert (
        "--workers"
        in ctrlr("train", "next.csv", "--resume", "live", "--workers", 2, "-o", "m", status=2).err
    )


def test_a_backtest_learns_only_what_was_known(ctrlr, events):
    log = events[0][events[0].time < END - 6 * DAY]
    flags = (
        "--label",
        "sale",
        "--time",
        "time",
        "--outcomes",
        "click*,amount",
        "--delay",
        "sale_delay",
    )
    for name, rows in (("final", log), ("then", known_by(log, END - 6 * DAY - 1))):
        rows.to_csv(f"{name}.csv", index=False)
        found = ctrlr("backtest", f"{name}.csv", *flags, "--period", "1d", "-o", name, "--json")
        assert len(found.json["periods"]) == 5
    assert_array_equal(api.load("final").predict(log), api.load("then").predict(log))


def test_run_knows_a_joined_log_and_says_why_a_rate_falls(ctrlr, events, no_charts):
    known_by(events[0], END).rename(columns={"amount": "sale_amount"}).to_csv(
        "log.csv", index=False
    )
    found = ctrlr("run", "log.csv", "-o", "out", "--json").json
    options = json.loads(json.dumps(found["run"]["options"]["encode"]))
    assert (options["labels"], options["delay"]) == (["click", "sale"], ["sale=sale_delay"])
    assert sorted(options["outcomes"]) == ["click_delay", "sale_amount"]
    known_by(events[0], END).drop(columns="sale_delay").to_csv("bare.csv", index=False)
    assert "--delay" in ctrlr("init", "bare.csv", "--label", "sale", "-o", "c.toml").err


def test_live_features_count_the_first_label_for_all(events):
    log = events[0][:6000]
    model = api.fit(log[:5000], live="1m", recent="ad", delay="sale=sale_delay", **BOTH)
    live, rows = model.live(), log[5000:].reset_index()[log.columns]
    live.observe(rows[["time", "ad", "site", "device", "click"]])
    assert_allclose(
        [*live.score(dict(rows.iloc[-1].dropna())).values()], model.predict(rows)[-1], rtol=1e-4
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (SALE | {"time": None}, "--delay needs --time"),
        (SALE | {"as_of": "soon"}, "is not a time"),
        (SALE | {"counts": "ad"}, "must come at once"),
        (BOTH | {"delay": "lag"}, "names no label"),
        (BOTH | {"keep_negatives": 0.5}, "sampling"),
        (BOTH | {"loss": "hinge"}, "--loss hinge"),
    ],
)
def test_what_cannot_work_is_refused(events, options, words):
    with pytest.raises(api.UsageError, match=words):
        api.fit(events[0], **options)
