import csv
import datetime
import json
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

ROWS = 1500
START = datetime.datetime(2024, 3, 9, tzinfo=datetime.UTC)


@pytest.fixture(autouse=True)
def _no_report(monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def log(random):
    site, ad = random.choice(list("abcd"), ROWS), random.choice(["x", "y", "z"], ROWS)
    click = (random.random(ROWS) < np.where(site == "a", 0.5, 0.1)).astype(int)
    return {"site": site, "click": click, "ad": ad}


def save(columns, name="log.csv", header=True, order=slice(None), **style):
    rows = np.array([np.asarray(each).astype(str) for each in columns.values()]).T[order]
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **style).writerows([*[list(columns)] * header, *rows])
    return name


@pytest.fixture
def init(ctrlr):
    def call(data, *flags):
        ctrlr("init", save(data) if isinstance(data, dict) else data, *flags, "-o", "c.toml")
        return tomllib.loads(Path("c.toml").read_text(encoding="utf-8"))

    return call


@pytest.fixture
def refusal(ctrlr):
    def call(columns, *flags):
        done = ctrlr("init", save(columns), *flags, "-o", "refused.toml", status=1)
        assert not Path("refused.toml").exists()
        return done.err

    return call


def moments(random, days=20):
    seconds = random.integers(0, days * 86400, ROWS).tolist()
    return [START + datetime.timedelta(seconds=each) for each in seconds]


def amounts(encode):
    return {*encode.get("numeric", ()), *encode.get("quantiles", ())}


def test_each_kind_of_column_is_told(init, log, random):
    tags = [";".join(random.choice(list("pqrstuv"), size)) for size in random.integers(0, 5, ROWS)]
    log |= {
        "request": [f"{each:x}" for each in random.integers(0, 2**60, ROWS)],
        "row": np.arange(ROWS),
        "country": ["de"] * ROWS,
        "price": np.where(random.random(ROWS) < 0.1, "NA", random.lognormal(0, 1, ROWS).round(3)),
        "seen": random.geometric(0.02, ROWS),
        "creative": random.choice(random.integers(10**5, 10**6, 30), ROWS),
        "zip": random.choice(["01067", "10115", "80331"], ROWS),
        "likes": tags,
        "city": random.choice(["Portland, OR", "Austin, TX", "Salem, MA"], ROWS),
        "sample_weight": random.choice([1, 2.5], ROWS),
    }
    encode = init(log)["encode"]
    assert (encode["label"], encode["weight"]) == ("click", "sample_weight")
    assert set(encode["drop"]) == {"request", "row", "country"}
    assert amounts(encode) == {"price", "seen"}
    assert (encode["multi"], encode["missing"]) == (["likes"], ["NA"])


def test_ids_that_look_like_counts_are_told_by_their_clicks(init, random):
    slot, seen = random.zipf(1.3, (2, 6000)).clip(max=500)
    margin = random.normal(0, 1.5, 501)[slot] + np.log(seen) / 2 - 2
    encode = init({"y": (random.logistic(size=6000) < margin) * 1, "a": slot, "b": seen})["encode"]
    assert amounts(encode) == {"b"}


def test_ids_numbered_by_frequency_stay_categories_by_their_name(init, log, random):
    log |= {name: random.zipf(1.5, ROWS).clip(max=300) for name in ("channel", "channel_visits")}
    assert amounts(init(log)["encode"]) == {"channel_visits"}


def test_the_id_of_a_request_is_dropped_though_its_rows_share_it(init, log, random):
    request = np.arange(ROWS) // 10
    assert init(log | {"request_id": request})["encode"]["drop"] == ["request_id"]
    assert "drop" not in init(log | {"user_id": request})["encode"]
    timed = log | {"ts": 1_700_000_000 + 600 * request, "a": request * 7919 % 1009}
    config = init(save(timed | {"b": request % 50}, order=random.permutation(ROWS)))
    assert config["encode"]["drop"] == ["a"]


def test_empty_labels_are_asked_about_and_the_advice_works(ctrlr, refusal, log):
    log["click"] = np.where(log["ad"] == "z", "", log["click"].astype(str))
    assert f"--skip-bad-rows {ROWS}." in refusal(log) == refusal(log, "--positive-label", "1")
    assert ctrlr("run", "log.csv", "--skip-bad-rows", ROWS, "-o", "out", "--json").json["auc"] > 0.6


def test_only_a_likely_weight_weighs_the_rows(init, log, random):
    assert init(log | {"weight": random.choice([1, 20], ROWS)})["encode"]["weight"] == "weight"
    assert "weight" not in init(log | {"weight": random.integers(50, 99, ROWS)})["encode"]
    assert "weight" not in init(log | {"item_weight": random.random(ROWS)})["encode"]


def test_amounts_with_a_unit_get_a_warning(ctrlr, log, random):
    save(log | {"price": [f"${each:.2f}" for each in random.random(ROWS)]})
    assert "text: 'price'" in ctrlr("init", "log.csv", "-o", "c.toml").err


def test_an_ad_platforms_report(ctrlr, write, log, random):
    shown = np.ceil(random.lognormal(6, 1.5, ROWS)).astype(int)
    clicks = random.binomial(shown, np.where(log["site"] == "a", 0.05, 0.01))
    report = {
        "Campaign": log["site"],
        "Max. CPC": random.choice([0.5, 1.25], ROWS),
        "Clicks": [f"{each:,}" for each in clicks],
        "Impr.": [f"{each:,}" for each in shown],
        "CTR": [f"{each:.2%}" for each in clicks / shown],
        "Cost": [f"{each:,.2f}" for each in clicks * random.lognormal(0, 0.3, ROWS)],
        "Sessions": random.binomial(clicks, 0.9),
    }
    write("log.csv", "Campaign report\nAll time\n" + Path(save(report)).read_text())
    figures = ctrlr("run", "log.csv", "-o", "out", "--json").json
    encode = tomllib.loads(Path("out/config.toml").read_text())["encode"]
    assert (encode["label"], encode["impressions"]) == ("Clicks", "Impr.")
    assert encode["outcomes"] == ["CTR", "Cost", "Sessions"]
    assert figures["mean_prediction"] == pytest.approx(figures["ctr"], rel=0.05)


LEAKS = {
    "a copy": lambda click, random: np.where(click, "landed", "left"),
    "a noisy copy": lambda click, random: click ^ (random.random(ROWS) < 0.005),
    "filled for clicks": lambda click, random: np.where(click, random.integers(0, 10**9, ROWS), ""),
    "empty for clicks": lambda click, random: np.where(click, "", random.random(ROWS)),
    "a conversion": lambda click, random: click * (random.random(ROWS) < 0.1),
    "some dwell times": lambda click, random: click * random.poisson(0.7, ROWS) * 1.5,
    "a larger number": lambda click, random: click + random.random(ROWS),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_column_that_gives_the_label_away_is_dropped(ctrlr, init, log, random, leak):
    log["after"] = LEAKS[leak](log["click"], random)
    assert init(log)["encode"]["outcomes"] == ["after"]
    assert "'after'" in ctrlr("init", "log.csv", "--quiet", "-o", "c.toml").err
    assert "outcomes" not in init(log, "--categorical", "after")["encode"]


def test_strong_and_rare_features_are_no_leaks(init, log, random):
    click = log["click"]
    log |= {
        "score": (click + random.normal(0, 0.6, ROWS)).round(3),
        "visible": click | (random.random(ROWS) < 0.6),
        "rare": np.arange(ROWS) == click.argmax(),
    }
    assert not {"drop", "outcomes"} & set(init(log)["encode"])


@pytest.mark.parametrize(
    ("names", "label"),
    [
        ("site is_mobile isClick converted", "isClick"),
        ("prev_clicked Clicked site", "Clicked"),
        ("Male site Clicked_on_Ad", "Clicked_on_Ad"),
        ("is_mobile user_clicked clicked_before site", "user_clicked"),
        ("site prev_click", None),
        ("ACTION site", "ACTION"),
        ("site bought", "bought"),
        ("is_mobile target site", "target"),
        ("click label site", None),
        ("won site bought", None),
        ("is_mobile site", None),
        ("site won ad", None),
        ("site ad", None),
    ],
)
def test_the_label_is_told_by_name_or_position_or_asked_for(
    init, refusal, log, random, names, label
):
    columns = {name: log.get(name, random.integers(0, 2, ROWS)) for name in names.split()}
    if "click" in columns:
        columns["click"] = random.integers(0, 2, ROWS)
    if label:
        assert init(columns)["encode"]["label"] == label
    else:
        assert "--label" in refusal(columns)


def test_labels_that_are_not_0_and_1(init, refusal, log):
    click = log.pop("click")
    encode = init(log | {"event": np.where(click, "click", "impression")})["encode"]
    assert (encode["label"], encode["positive-label"]) == ("event", "click")
    assert "--positive-label" in refusal(log | {"label": click + 1})
    assert init(log | {"label": click + 1}, "--positive-label", 2)["encode"]["label"] == "label"
    assert init(log | {"y": click * 2.5}, "--loss", "squared")["train"] == {"loss": "squared"}


@pytest.mark.parametrize(
    ("name", "written", "form"),
    [
        ("ts", datetime.datetime.isoformat, "iso"),
        ("a", lambda at: f"{at:%Y-%m-%d}", "iso"),
        ("a", lambda at: int(at.timestamp()), "epoch"),
        ("event_time", lambda at: int(at.timestamp() * 1000), "epoch"),
        ("hour", lambda at: f"{at:%y%m%d%H}", "%y%m%d%H"),
        ("a", lambda at: f"{at:%Y%m%d%H%M%S}", "%Y%m%d%H%M%S"),
        ("Datum", lambda at: f"{at:%d.%m.%Y %H:%M}", "day-first"),
        ("Day", lambda at: f"{at:%b %d, %Y}", "month-first"),
        ("a", lambda at: f"{at:%d/%b/%Y:%H:%M:%S %z}", None),
        ("a", datetime.datetime.ctime, None),
    ],
)
def test_times_are_found_with_their_format(init, log, random, name, written, form):
    signup = [f"{at - datetime.timedelta(400):%Y-%m-%d}" for at in moments(random)]
    config = init({"signup_date": signup, **log, name: list(map(written, moments(random)))})
    assert config["split"]["time"] == config["encode"]["time"] == name
    assert form in (None, config["encode"]["time-format"])


def test_a_time_of_day_beside_a_date_gives_the_hour(ctrlr, log, random):
    times = moments(random)
    click = [int(random.random() < (0.6 if at.hour < 12 else 0.1)) for at in times]
    date, clock = ([f"{at:{form}}" for at in times] for form in ("%Y-%m-%d", "%H:%M:%S"))
    save(log | {"click": click, "date": date, "time": clock})
    assert ctrlr("run", "log.csv", "-o", "out", "--json").json["auc"] > 0.7
    assert tomllib.loads(Path("out/config.toml").read_text())["split"]["time"] == "date"


def test_doubtful_times_are_asked_about(init, refusal, log, random):
    unclear = log | {"date": [f"{at:%d/%m/%Y}" for at in moments(random, days=3)]}
    assert "--time-format day-first" in refusal(unclear)
    assert init(unclear, "--time-format", "day-first")["split"]["time"] == "date"
    two = log | {name: [at.isoformat() for at in moments(random)] for name in "ab"}
    assert "--time" in refusal(two)
    assert init(two, "--time", "b")["split"]["time"] == "b"


def test_hours_versions_and_phone_numbers_are_no_times(init, log, random):
    log |= {
        "hour": random.integers(0, 24, ROWS),
        "app": random.choice(["1.2.10", "1.3.11", "2.1.12"], ROWS),
        "caller": random.choice(random.integers(10**9, 2 * 10**9, 50), ROWS),
    }
    config = init(log)
    assert config["split"] == {} and "time" not in config["encode"]


def test_three_days_are_split_by_day(ctrlr, log, random):
    save(log | {"date": [f"{at:%Y-%m-%d}" for at in moments(random, days=3)]})
    ctrlr("run", "log.csv", "-o", "out")
    assert {line[-10:] for line in Path("out/parts/test.csv").read_text().split()[1:]} == {
        "2024-03-11"
    }


@pytest.mark.parametrize("column", ["click", "site"])
def test_a_sorted_log_is_split_at_random(ctrlr, log, column):
    save(log | {"n": np.argsort(order := np.argsort(log[column], kind="stable"))}, order=order)
    assert ctrlr("run", "log.csv", "-o", "out", "--json").json["auc"] > 0.65
    assert "sorted by" in Path("out/config.toml").read_text()


def test_the_advice_for_a_log_sorted_by_label_works(ctrlr, write, log):
    save(log, order=np.argsort(log["click"]))
    line = ["train", "--label", "click", "--no-shuffle", "-o", "m"]
    assert "sorted by the label" in ctrlr(*line, "log.csv").err
    assert "--random" in ctrlr("split", "log.csv", "-o", "parts").out
    ctrlr("split", "log.csv", "--random", "-o", "parts")
    assert "Warning" not in ctrlr(*line, "parts/train.csv").err
    assert ctrlr("eval", "m", "parts/test.csv", "--json").json["auc"] > 0.65
    line = ["run", write("c.toml", '[encode]\nlabel = "click"'), "log.csv", "-o", "out"]
    done = ctrlr(*line, "--json")
    assert "dealt to the parts at random" in done.err and done.json["auc"] > 0.65


def test_the_sample_is_drawn_from_across_the_data(init, monkeypatch, log):
    monkeypatch.setattr("ctrlr.workflows.init.sample._BATCHES", 2)
    monkeypatch.setattr("ctrlr.workflows.init.sample._FILES", 20)
    Path("days").mkdir()
    for day in range(30):
        save(log | {"test": ["old" if day < 25 else "new"] * ROWS}, f"days/{day}.csv")
    assert "drop" not in init("days")["encode"]
    assert "a sample of" in Path("c.toml").read_text()


def test_a_log_without_a_header(ctrlr, init, log, random):
    columns = {"click": log["click"], "flag": random.integers(0, 2, ROWS), "site": log["site"]}
    encode = init(save(columns, header=False, delimiter="\t"))["encode"]
    assert (encode["columns"], encode["label"]) == (["c1", "c2", "c3"], "c1")
    assert init("log.csv", "--label", "c2")["encode"]["label"] == "c2"
    assert init("log.csv", "--columns", "a,click,b")["encode"]["label"] == "click"
    assert ctrlr("run", "log.csv", "-o", "out", "--json").json["auc"] > 0.65


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_european_spreadsheet(ctrlr, write, log, random, encoding):
    price = np.char.replace(random.lognormal(0, 1, ROWS).round(2).astype(str), ".", ",")
    text = Path(save(log | {'Größe\n"€" netto': price}, delimiter=";")).read_bytes().decode()
    write("log.csv", ("Bericht;;;\r\n;;;\r\n" + text).encode(encoding))
    flags = ["--encoding", encoding] * (encoding == "cp1252")
    assert ctrlr("run", "log.csv", *flags, "-o", "out", "--json").json["auc"] > 0.6
    encode = tomllib.loads(Path("out/config.toml").read_text(encoding="utf-8"))["encode"]
    assert (encode["decimal"], amounts(encode)) == ("comma", {'Größe\n"€" netto'})


def test_flags_win_and_the_kept_config_repeats_the_run(ctrlr, log, random):
    save(log | {"id": np.arange(ROWS), "age": random.integers(18, 80, ROWS)})
    flags = ["--drop", "ad", "--real", "age", "--lr", 0.05, "--seed", 3, "--by", "site"]
    done = ctrlr("run", "log.csv", *flags, "-o", "out")
    text = Path("out/config.toml").read_text()
    assert text.partition("# Written by")[0] in done.out
    encode = tomllib.loads(text)["encode"]
    assert (encode["drop"], encode["real"], amounts(encode)) == (["ad", "id"], ["age"], set())
    figures = json.loads(Path("out/metrics.json").read_text())
    for line in (["out/config.toml"], ["log.csv", "--config", "out/config.toml"]):
        assert ctrlr("run", *line, "-o", "out", "--json").json == figures
    ctrlr("init", "log.csv", *flags, "-o", "c.toml")
    assert Path("c.toml").read_text() == text == Path("out/config.toml").read_text()
    ctrlr("run", "log.csv", "-o", "out")
    assert Path("out/config.toml.1.bak").read_text() == text


def test_the_guess_names_every_column(ctrlr, log, random):
    save(log | {f"kind{n}": random.choice(["p", "q"], ROWS) for n in range(40)})
    assert "kind39" in ctrlr("init", "log.csv", "-o", "c.toml").out


def test_run_tells_a_config_from_data(ctrlr, write, log):
    data = Path(save(log)).read_bytes()
    assert "Guessed" in ctrlr("run", write("demo", data), "-o", "a").out
    config = write("settings", '# mine\n[encode]\nlabel = "click"\n')
    assert "Guessed" not in ctrlr("run", config, "log.csv", "-o", "b").out
    assert "packaged ones" in ctrlr("run", "avasu", "log.csv", "-o", "c", status=2).err
    assert "No such file" in ctrlr("run", "lg.csv", "-o", "c", status=1).err
    assert "also an input" in ctrlr("init", "log.csv", "-o", "log.csv", status=2).err
    ctrlr("run", "-", "-o", "piped", stdin=data)
    piped, read = (json.loads(Path(x, "metrics.json").read_text()) for x in ("piped", "a"))
    assert piped["run"].pop("data") != read["run"].pop("data") and piped == read


def test_rows_of_features_need_no_guess(ctrlr, write, log):
    lines = (
        f"{click} {ord(site)}:1\n" for click, site in zip(log["click"], log["site"], strict=True)
    )
    assert ctrlr("run", write("rows.svm", "".join(lines)), "-o", "out", "--json").json["auc"] > 0.65


def test_nothing_to_learn_from_is_an_error(refusal, log):
    assert "--categorical" in refusal({"click": log["click"], "id": np.arange(ROWS)})
    assert "Did you mean 'site'" in refusal(log, "--drop", "sight")


CRITEO = "[encode]\nlabel = 'label'\nnumeric = " + str([f"I{n}" for n in range(1, 14)])


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("criteo.tsv.gz", "criteo"),
        ("avazu.csv.gz", "avazu"),
        ("criteo_floats.csv", CRITEO),
        ("criteo5.csv.gz", "[encode]\nlabel = 'click'\ndrop = ['orig_index']"),
        ("amazon.csv.gz", "[encode]\nlabel = 'ACTION'"),
    ],
    ids=lambda text: text.partition("\n")[0],
)
def test_guesses_match_the_written_configs(ctrlr, write, real_data, name, config):
    path, config = real_data / "logs" / name, write("c.toml", config) if "[" in config else config
    written = ctrlr("run", config, path, "-o", "a", "--json").json
    guessed = ctrlr("run", path, "-o", "b", "--json").json
    assert guessed["rows"] == written["rows"]
    assert guessed["log_loss"] <= written["log_loss"] + 0.001
