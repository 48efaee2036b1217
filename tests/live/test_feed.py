"""Events that reach a model in use: in Python, and over HTTP."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ctrlr as api
from tests.live.conftest import LIVE, requests
from tests.serving.client import Server


def test_a_live_model_scores_as_the_replay_does_and_can_be_saved(model, parts):
    live, scores, test = model.live(), [], parts[1][:1500]
    context, candidates, _ = next(requests(test))
    first = model.rank(context, candidates)
    for number, (context, candidates, events) in enumerate(requests(test)):
        scores += list(live.rank(context, candidates))
        assert (live.observe(events), live.observe(events[::-1])) == (5, 0)
        if number == 150:
            live.save("saved")
            api.load("saved").export("export.ctrlr")
            live = api.load("export.ctrlr").live()
    assert_allclose(scores, model.predict(test), atol=1e-5)
    model.rank(context, candidates)
    assert_allclose(model.rank(*next(requests(test))[:2]), first)
    assert_allclose(first, scores[:5], atol=1e-6)


def test_events_may_come_out_of_order_and_a_click_after_its_impression(model, parts):
    test = parts[1][:500]
    context, candidates, _ = [*requests(test)][-1]
    tidy, untidy = model.live(), model.live()
    tidy.observe(test)
    untidy.observe(test.assign(click=0).sample(frac=1, random_state=0))
    untidy.observe(test[test.click == 1])
    assert_allclose(untidy.rank(context, candidates), tidy.rank(context, candidates), atol=1e-6)


def test_bad_events_and_far_dates_change_nothing(model, parts):
    context, candidates, events = [*requests(parts[1][:100])][-1]
    live, context = model.live(), context | {"time": context["time"] + 70}
    before = live.rank(context, candidates)
    for change, words in (
        ({"time": None}, "row 6: it has no time"),
        ({"time": 4_000_000_000}, "30 days ahead"),
        ({"click": "maybe"}, "maybe"),
    ):
        with pytest.raises(api.DataError, match=words):
            live.observe([*events, events[0] | change])
    bare = {name: events[0][name] for name in ("user", "item", "click")}
    assert live.observe([bare | {"time": context["time"] + 20 * 86_400}]) == 1
    live.rank(context | {"time": context["time"] + 20 * 86_400 + 70}, candidates)
    live.save("saved")
    for each in (live, again := api.load("saved").live()):
        assert_allclose(each.rank(context, candidates), before)
    assert again.observe(events) == 5


def test_a_misdated_training_row_does_not_block_the_feed_and_old_rows_see_no_future(parts):
    log = parts[0].copy()
    log.loc[5, "time"] += 20 * 86_400
    model = api.fit(log, **LIVE)
    assert model.live().observe(parts[1][:10]) == 10
    context, candidates, events = [*requests(log[:500])][-1]
    assert_allclose(model.live().rank(context, candidates), model.predict(events), atol=1e-6)


def test_a_server_scores_as_the_replay_does_across_a_kill_and_a_swap(model, parts, tmp_path):
    test, other = parts[1][:600], api.fit(parts[0], **LIVE | {"model": "fm", "seed": 1})
    model.save("first"), other.save("second")
    steps, scores = list(requests(test)), []

    def replay(server, steps):
        for context, candidates, events in steps:
            scores.extend(server.score({"context": context, "candidates": candidates})["scores"])
            assert server.ask("POST", "/events", json.dumps({"rows": events}))[0] == 200

    with Server(tmp_path, "first", "--state", "state", "--workers", 2) as server:
        replay(server, steps[:40])
        server.process.kill()
    with Server(tmp_path, "first", "--state", "state") as server:
        replay(server, steps[40:80])
        api.fit(parts[0], **LIVE | {"recent": "user"}).save("unrelated")
        server.switch_to("unrelated")
        server.switch_to("second")
        replay(server, steps[80:-2])
        scores += server.score({"rows": steps[-2][2] + steps[-1][2]})["scores"]
        expected = np.append(model.predict(test)[:400], other.predict(test)[400:])
        assert_allclose(scores, expected, atol=1e-5)

        for body, status in (({"rows": [{"item": 1}]}, 422), ({"events": []}, 400)):
            assert server.ask("POST", "/events", json.dumps(body))[0] == status
        assert json.loads(server.ask("GET", "/health")[1])["feed"] == "fresh"
        later = test[-5:].assign(time=test.time + 86_400).drop(columns="click")
        stale = server.score({"rows": later.to_dict("records")})["scores"]
        assert_allclose(stale, other.predict(later), atol=1e-5)
        assert json.loads(server.ask("GET", "/health")[1])["feed"] == "stale"
        found = server.metrics()
        assert (found["ctrlr_feed_stale"], found["ctrlr_stale_scores_total"]) == (1, 5)
