"""Crossed and weighted tags, against a naive version."""

import itertools
import random
from pathlib import Path

import pytest

import ctrlr as api
from ctrlr.features.sidecar import load_sidecar

FLAGS = [
    "--label",
    "click",
    "--multi",
    "a",
    "--weighted-tags",
    "w",
    "--cross",
    "a,site",
    "--cross",
    "w,site,a",
]
NAMES = ["x", "y&z", "北京", "a rather long tag", "7"]


def random_row(generator):
    plain = generator.choices(NAMES, k=generator.randrange(5))
    weights = [generator.choice([None, 0.5, -2, 0]) for _ in range(generator.randrange(4))]
    weighted = [(generator.choice(NAMES), weight) for weight in weights]
    return generator.choice(["s", "", "t&"]), plain, weighted


def cells_of(site, plain, weighted):
    spelled = (name if weight is None else f"{name} : {weight}" for name, weight in weighted)
    return {"site": site, "a": "; ".join(plain), "w": "|".join(spelled)}


def naive_tokens(site, plain, weighted):
    values = {name: 1 if weight is None else weight for name, weight in reversed(weighted)}
    lists = {"site": {site: 1}, "a": dict.fromkeys(plain or [""], 1), "w": values or {"": 1}}
    tokens = {f"{column}={name}": x for column in lists for name, x in lists[column].items()}
    for cross in (("a", "site"), ("w", "site", "a")):
        for names in itertools.product(*(lists[column] for column in cross)):
            token = "&".join(cross) + "=" + "&".join(name.replace("&", "\\&") for name in names)
            tokens[token] = lists["w"][names[0]] if cross[0] == "w" else 1
    return {token: x for token, x in tokens.items() if x}


@pytest.fixture
def rows():
    generator = random.Random(0)
    rows = [random_row(generator) for _ in range(300)]
    lines = [f"{n % 2},{','.join(cells_of(*row).values())}" for n, row in enumerate(rows)]
    Path("log.csv").write_text("\n".join(["click,site,a,w", *lines, ""]), "utf-8")
    return rows


def test_tokens_and_values_are_those_of_a_naive_version(ctrlr, rows):
    ctrlr("encode", "log.csv", *FLAGS, "--one-hot", "-o", "log.svm")
    names = load_sidecar("log.svm.json").encoder.names(range(1000))
    for row, line in zip(rows, Path("log.svm").read_text().splitlines(), strict=True):
        pairs = (pair.split(":") for pair in line.split()[1:])
        assert {names[int(index)]: float(x) for index, x in pairs} == naive_tokens(*row)


def test_a_request_scores_as_the_log_does(ctrlr, rows):
    ctrlr("train", "log.csv", *FLAGS, "--lr", 0.5, "--epochs", 1, "-o", "m.ctrlr")
    model = api.load("m.ctrlr")
    scores = [model.score(cells_of(*row)) for row in rows[:30]]
    assert scores == pytest.approx(model.predict("log.csv")[:30], rel=1e-5)
    assert len(set(scores)) > 20


def test_a_weight_that_is_no_number_is_a_bad_row(ctrlr):
    Path("log.csv").write_text("click,site,a,w\n1,s,x,x:1\n0,s,x,x:high\n")
    error = ctrlr("encode", "log.csv", *FLAGS, "-o", "log.svm", status=1).err
    assert "log.csv:3" in error.replace(", line ", ":") and "weight that is no number" in error


def test_too_many_pairs_are_refused(ctrlr):
    tags = ";".join(map(str, range(2000)))
    Path("log.csv").write_text(f"click,site,a,w\n1,s,{tags},{tags}\n")
    assert "crossed tags exceed" in ctrlr("encode", "log.csv", *FLAGS, "-o", "x", status=1).err


@pytest.mark.parametrize("encoding", [(), ("--one-hot",)])
def test_the_clicks_and_non_clicks_of_a_line_have_the_same_tags(ctrlr, write, encoding):
    log = write("report.csv", "clicks,shown,tags\n1,5,x;y\n2,3,x\n")
    flags = "--label", "clicks", "--impressions", "shown", "--multi", "tags", *encoding
    rows = [line.split()[1:] for line in ctrlr("encode", log, *flags, "-o", "-").out.splitlines()]
    assert rows[0] == rows[1] and rows[2] == rows[3] and set(rows[2]) < set(rows[0])
