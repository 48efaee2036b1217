"""A log whose clock changes its offset, on synthetic rows."""

import numpy as np
import pandas as pd
import pytest

import ctrlr as api
from tests.shipped import predicted, run_examples


def write_log(name, times, shuffled=False):
    """Clicks come at 9 o'clock."""
    log = pd.DataFrame([(each.isoformat(), int(each.hour == 9)) for each in times])
    log = log.sample(frac=1, random_state=0) if shuffled else log
    log.to_csv(name, index=False, header=["when", "click"])


def times_in(zone, step="97min"):
    return pd.date_range("2024-03-01", "2024-11-30", freq=step, tz="UTC").tz_convert(zone)


@pytest.mark.parametrize(("zone", "shuffled"), [("Europe/Berlin", False), ("US/Eastern", True)])
def test_an_instant_has_one_score_across_daylight_saving(ctrlr, zone, shuffled):
    write_log("local.csv", times_in(zone), shuffled)
    ctrlr("train", "local.csv", "--label", "click", "--time", "when", "-o", "model")
    write_log("local.csv", times_in(zone))
    write_log("utc.csv", utc := times_in("UTC"))
    scores = predicted(ctrlr, data="utc.csv")
    assert scores.tolist() == predicted(ctrlr, data="local.csv").tolist()
    assert ((scores > 0.5) == (times_in(zone).hour == 9)).all()
    requests = [{"when": each.isoformat()} for each in utc]
    np.testing.assert_allclose(api.load("model").rank({}, requests), scores, atol=1e-6)

    ctrlr("export", "model", "-o", "model.tsv")
    docs = run_examples("export.md", "def ")
    encoding = docs["read_tsv"]("model.tsv")[0]["encoding"]
    hours = [int(docs["clock"](encoding, each["when"])["hour"]) for each in requests]
    assert hours == times_in(zone).hour.tolist()


def test_where_offsets_mix_each_row_keeps_its_own_clock(ctrlr):
    times = [*times_in("Etc/GMT-1"), *times_in("Etc/GMT-2", "101min")]
    write_log("local.csv", times)
    ctrlr("train", "local.csv", "--label", "click", "--time", "when", "-o", "model")
    assert (predicted(ctrlr, data="local.csv") > 0.5).tolist() == [x.hour == 9 for x in times]
