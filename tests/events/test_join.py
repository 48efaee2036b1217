"""`ctrlr join`."""

import numpy as np
import pandas as pd
import pytest

KEYS = "--on", "id", "--time", "time"
START = 1_736_121_600


def naive(shown, clicks, within, as_of):
    rows = {}
    for row in sorted(shown, key=lambda row: row["time"]):
        if row["time"] <= as_of and row["id"] not in rows:
            delays = [
                x["time"] - row["time"]
                for x in clicks
                if x["id"] == row["id"] and x["time"] <= as_of
            ]
            delay = min((each for each in delays if 0 <= each <= within), default="")
            rows[row["id"]] = row | {"click": int(delay != ""), "click_delay": delay}
    return [{name: str(cell) for name, cell in row.items()} for row in rows.values()]


@pytest.mark.parametrize("seed", range(6))
def test_it_equals_a_naive_join(ctrlr, seed):
    random = np.random.default_rng(seed)
    ids = [
        "7",
        "007",
        "7.0",
        "a",
        "A",
        " a",
        "x,'\"y",
        "9007199254740993",
        "9007199254740992",
        "北",
    ]
    ids += [f"r{n}" for n in range(20)]

    def rows(count):
        return [
            {"id": ids[random.integers(30)], "time": START + int(random.integers(90))}
            for _ in range(count)
        ]

    name = 'ad"); DROP TABLE shown; --'
    shown, clicks = [row | {name: row["id"] * (seed % 2)} for row in rows(40)], rows(60)
    pd.DataFrame(shown).to_csv("it's [shown].csv", index=False)
    pd.DataFrame(clicks[:30]).to_parquet("a.parquet")
    pd.DataFrame(clicks[30:]).to_json("b.jsonl", orient="records", lines=True)
    flags = "--event", "click=a.parquet", "--event", "click=b.jsonl", "--within", "30s", "--json"
    found = ctrlr(
        "join", "it's [shown].csv", *KEYS, *flags, "--as-of", START + 80, "-o", "log.csv.gz"
    ).json
    expected = naive(shown, clicks, 30, START + 80)
    assert pd.read_csv("log.csv.gz", dtype=str, na_filter=False).to_dict("records") == expected
    assert found["rows"] + found["repeats"] + found["after_as_of"] == 40
    assert found["events"]["click"]["matched"] == sum(row["click"] == "1" for row in expected)
    assert sum(found["events"]["click"].values()) == 2 * 60


def test_events_may_have_other_names_carry_a_cell_or_be_none(ctrlr, write):
    write("shown.csv", f"id,slot,time\n1,a,{START}\n1,b,{START}\n,,{START}\n,,{START}\n")
    write(
        "sales.csv",
        "req,at,pos,sum,time\n1,2025-01-06T00:00:09.5Z,b,8,\n1,2025-01-06T00:01:00Z,b,9,\n",
    )
    write("none.csv", "id,slot,time\n")
    flags = "--event-on", "req,pos", "--event-time", "at", "--carry", "sale=sum", "--time", "time"
    events = "--event", "sale=sales.csv", "--event", "like=none.csv"
    for _ in range(2):
        ctrlr("join", "shown.csv", "--on", "id,slot", *events, *flags, "-o", "log.parquet")
    log = pd.read_parquet("log.parquet")
    assert (log.sale.tolist(), log.like.sum()) == ([0, 1, 0, 0], 0)
    assert (log.sale_delay[1], log.sale_sum[1]) == (9.5, "8")
    assert (
        "also an input"
        in ctrlr("join", "shown.csv", *KEYS, *events, "-o", "none.csv", status=2).err
    )


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("{n}.0,{time}", "a .0 at their end"),
        ("000{n},{time}", "leading zeros"),
        ("req-{n},{time}", "a prefix"),
        ("zz,{time}", "Check --on"),
        ("{n},1736118000", "1.00 hours before"),
        ("{n},soon", "clicks.csv, line 2"),
    ],
)
def test_it_says_why_nothing_matches(ctrlr, write, tmp_path, row, words):
    write("shown.csv", "id,time\n" + "".join(f"{n},{START}\n" for n in range(1, 30)))
    write(
        "clicks.csv",
        "id,time\n" + "".join(row.format(n=n, time=START) + "\n" for n in range(1, 20)),
    )
    assert (
        words
        in ctrlr(
            "join", "shown.csv", *KEYS, "--event", "click=clicks.csv", "-o", "log.csv", status=1
        ).err
    )
    assert not (tmp_path / "log.csv").exists()


def test_a_key_that_names_several_impressions_is_refused(ctrlr, write):
    write("shown.csv", "id,time,ad\n" + "".join(f"{n // 2},{START},{n}\n" for n in range(60)))
    write("clicks.csv", f"id,time\n1,{START}\n")
    line = "join", "shown.csv", *KEYS, "--event", "click=clicks.csv", "-o", "log.csv"
    assert "tells them apart" in ctrlr(*line, status=1).err
    write(
        "shown.csv",
        "id,time,ad\n" + "".join(f"{n if n % 9 else 'NULL'},{START + n},{n}\n" for n in range(300)),
    )
    assert "'NULL'. If that stands for no key" in ctrlr(*line, status=1).err


def test_ipinyous_conversions(ctrlr, real_data):
    clicks, sales = (real_data / f"events/ipinyou_{x}.tsv.gz" for x in ("clicks", "conversions"))
    flags = "--on", "c1", "--time", "c2", "--event", f"sale={sales}", "--json"
    found = ctrlr("join", clicks, *flags, "-o", "log.csv").json
    assert (found["rows"], found["events"]["sale"]["matched"]) == (8838, 404)
