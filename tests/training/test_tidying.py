"""A log gives the model of its tidy twin, whatever an export did to it. All logs are synthetic."""

import collections
import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

import ctrlr as api
from ctrlr.config.common import Resources
from ctrlr.config.encode import DataOptions
from ctrlr.data.block import Block, Targets
from ctrlr.data.order import Disorder
from ctrlr.data.windows import WINDOW_ROWS, concatenated
from ctrlr.persistence.model_file import load_model
from ctrlr.runtime.arrays import bits_at
from ctrlr.training.rearranging import Rearranger, marked_copies
from ctrlr.training.tidying import LogSurvey
from tests.clusters import DaskCluster

ROWS = 2 * WINDOW_ROWS + 20_000
SIZES = {"user": 20_000, "site": 1000, "ad": 2000, "campaign": 40, "device": 3}
FEW = {"campaign": 40, "device": 3, "site": 30}
LITTLE = Resources(memory=1 << 20)


def drawn(rows, seed=1, sizes=SIZES, rate=0.1, trend=0.0):
    random, truth = np.random.default_rng(seed), np.random.default_rng(0)
    log, margins = {}, np.log(rate / (1 - rate)) + np.linspace(-trend, trend, rows)
    for name, size in sizes.items():
        shares = 1 / np.arange(2, size + 2)
        log[name] = random.choice(size, rows, p=shares / shares.sum())
        margins += truth.normal(0, 0.5, size)[log[name]]
    return {"click": (random.logistic(size=rows) < margins).astype(int), **log}


def saved(name, log, order=slice(None)):
    table = pa.table({column: cells[order] for column, cells in log.items()})
    (parquet.write_table if name.endswith("parquet") else csv.write_csv)(table, name)
    return name


def blocks_of(log, order=slice(None), size=5000):
    columns = [log[name][order] + (place << 20) for place, name in enumerate(SIZES) if name in log]
    indices, labels = np.column_stack(columns).astype(np.uint64), log["click"][order].astype(float)
    for start in range(0, len(labels), size):
        rows = slice(start, start + size)
        ids, times = (log[x][order][rows] if x in log else None for x in ("id", "time"))
        offsets = len(columns) * np.arange(len(labels[rows]) + 1)
        yield Block(offsets, indices[rows].ravel(), Targets(labels[rows], times=times, ids=ids))


def verdict_on(log, order=slice(None), size=5000):
    survey = LogSurvey()
    collections.deque(survey.watching(blocks_of(log, order, size)), 0)
    return survey.verdict(DataOptions(), will_cut=True)


def with_ids(log):
    return log | {"id": np.random.default_rng(5).permutation(len(log["click"])).astype(np.uint64)}


COPYING = {
    "twice": lambda rows, clicks, random: np.tile(rows, 2),
    "side by side": lambda rows, clicks, random: rows.repeat(3),
    "clicks twice": lambda rows, clicks, random: rows.repeat(1 + clicks),
    "overlap": lambda rows, clicks, random: np.append(rows, rows[-len(rows) // 10 :]),
    "fan-out": lambda rows, clicks, random: rows.repeat(random.integers(1, 5, len(rows))),
    "some clicks": lambda rows, clicks, random: rows.repeat(1 + clicks * (rows % 10 == 0)),
}


@pytest.mark.parametrize("kind", COPYING)
@pytest.mark.parametrize("shape", ["rich", "rare clicks", "few columns and an id"])
def test_each_impression_is_kept_once(kind, shape):
    log = drawn(60_000, rate=0.004 if shape == "rare clicks" else 0.1)
    log = with_ids(drawn(60_000, sizes=FEW)) if shape.endswith("id") else log
    order = COPYING[kind](np.arange(60_000), log["click"], np.random.default_rng(2))
    bits = marked_copies(blocks_of(log, order), verdict_on(log, order).copies, LITTLE)
    times = np.bincount(order[~bits_at(bits, np.arange(len(order)))], minlength=60_000)
    # Without an id, a few rows are equal by chance.
    assert (times != 1).mean() <= (0 if "id" in log else 0.003)


@pytest.mark.parametrize("kind", ["twice", "side by side", "clicks twice"])
def test_rows_that_are_equal_by_chance_keep_their_numbers_among_copies(kind):
    log = drawn(60_000, sizes=FEW)
    order = COPYING[kind](np.arange(60_000), log["click"], None)
    bits = marked_copies(blocks_of(log, order), verdict_on(log, order).copies, LITTLE)
    rows = np.column_stack(list(log.values()))
    kept = rows[order[~bits_at(bits, np.arange(len(order)))]]
    assert sorted(kept.tolist()) == sorted(rows.tolist())
    assert kept[-10_000:, 0].mean() == pytest.approx(log["click"].mean(), rel=0.15)


@pytest.mark.parametrize("seed", range(30))
def test_a_tidy_log_is_left_as_it_is(seed):
    random = np.random.default_rng(seed)
    sizes = {
        name: int(10 ** random.uniform(0.3, 3)) for name in list(SIZES)[: random.integers(1, 6)]
    }
    rows, rate = int(10 ** random.uniform(2, 5.3)), 10 ** random.uniform(-3, -0.1)
    log = drawn(rows, seed, sizes, rate, trend=random.choice([0, 0.7]))
    if seed % 3 == 0:  # the features fix the label
        log["click"] = sum(log[name] for name in sizes) % 2
    assert verdict_on(log).is_tidy


@pytest.mark.parametrize("column", ["click", *SIZES])
def test_a_log_that_is_sorted_by_a_column_is_known(column):
    log = drawn(ROWS)
    assert verdict_on(log, log[column].argsort(kind="stable")).disorder is Disorder.SORTED


def test_a_log_is_judged_within_each_of_its_times():
    log = drawn(ROWS, trend=2) | {"time": np.arange(ROWS) * 5 // ROWS}
    assert verdict_on(log).is_tidy
    assert verdict_on(log, np.lexsort([log["campaign"], log["time"]])).disorder is Disorder.SORTED
    assert verdict_on(log, slice(None, None, -1)).disorder is Disorder.UNTIMELY


def test_a_verdict_does_not_depend_on_where_blocks_end():
    log, order = drawn(ROWS), np.tile(np.arange(ROWS), 2)[:-50_000]
    assert verdict_on(log, order, 777) == verdict_on(log, order, 100_000)


def test_rearranged_rows_are_whole_and_the_same_in_any_memory():
    log = drawn(20_000) | {"time": np.random.default_rng(0).integers(0, 50, 20_000)}
    blocks = list(blocks_of(log, size=1500))
    values = np.arange(len(blocks[3].indices), dtype=np.float32) + 2
    blocks[3] = Block(blocks[3].offsets, blocks[3].indices, blocks[3].targets, values)

    def rows_in(parts):
        whole = concatenated(list(parts))
        return np.column_stack(
            [whole.targets.labels, *(x.reshape(-1, 5) for x in (whole.indices, whole.values))]
        )

    little, much = (
        rows_in(Rearranger(x, 0, None, True, True)(blocks)) for x in (LITTLE, Resources())
    )
    assert (little == much).all()
    first = rows_in(blocks)[log["time"] == 0]
    assert sorted(little[: len(first)].tolist()) == sorted(first.tolist())
    assert sorted(little.tolist()) == sorted(rows_in(blocks).tolist())


def train(ctrlr, data, *flags, **more):
    return ctrlr("train", data, "--label", "click", *flags, "-o", "m", **more).err


def loss(log):
    return api.load("m").evaluate(pa.table(log))["log_loss"]


@pytest.mark.parametrize("flags", [[], ["--counts", "user"], ["--keep-negatives", 0.5]])
@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_a_log_that_is_there_twice_gives_the_same_scores(ctrlr, name, flags):
    log, test = with_ids(drawn(20_000)), drawn(2000, 2)
    train(ctrlr, saved(name, log), "--drop", "id", *flags)
    tidy = loss(test)
    said = train(ctrlr, saved(name, log, np.tile(np.arange(20_000), 2)), "--drop", "id", *flags)
    assert f"{name}: 20,000 rows are copies of others, so they are left out.\n" in said
    assert loss(test) == tidy


def test_overlapping_reports_of_counts_are_learned_once(ctrlr):
    log, random = drawn(3000), np.random.default_rng(0)
    log |= {"shown": random.integers(20, 500, 3000), "click": random.integers(0, 20, 3000)}
    order = np.append(np.arange(3000), np.arange(2000, 3000))
    train(ctrlr, saved("log.csv", log, order), "--impressions", "shown")
    assert load_model("m").history.positives == np.count_nonzero(log["click"])


@pytest.mark.parametrize("flag", ["--keep-copies", "--no-shuffle"])
def test_copies_can_be_kept(ctrlr, flag):
    said = train(ctrlr, saved("log.csv", drawn(2000), np.arange(2000).repeat(2)), flag)
    assert load_model("m").history.rows == 4000
    assert ("learned as they are" in said) == (flag == "--no-shuffle")


@pytest.mark.parametrize("column", ["click", "campaign"])
def test_a_sorted_log_is_as_good_from_a_file_a_pipe_or_a_resume(ctrlr, column):
    log, test = drawn(ROWS), drawn(30_000, 2)
    train(ctrlr, saved("tidy.csv", log))
    tidy, name = loss(test), saved("log.csv", log, log[column].argsort(kind="stable"))
    assert "so they are learned shuffled" in train(ctrlr, name)
    assert loss(test) == pytest.approx(tidy, abs=5e-4)
    whole = Path("m").read_bytes()
    for data, flags in (("-", ["--threads", 3]), (name, ["--checkpoint-every", 50_000])):
        train(ctrlr, data, *flags, stdin=Path(name).read_bytes())
        assert Path("m").read_bytes() == whole
    ctrlr("train", saved("first.csv", drawn(1000, 3)), "--label", "click", "-o", "start")
    train(ctrlr, name, "--resume", "start")
    assert loss(test) < tidy + 1e-3 and load_model("m").history.rows == ROWS + 1000


def test_a_pipe_that_is_found_untidy_too_late_is_refused(ctrlr):
    piped = Path(saved("log.csv", drawn(ROWS), np.tile(np.arange(ROWS), 2))).read_bytes()
    said = train(ctrlr, "-", "--memory", "1M", stdin=piped, status=1)
    assert "copies of others" in said and "Save it to a file" in said
    assert not os.path.exists("m")


@pytest.mark.parametrize("flag", ["--time", "--drop"])
def test_a_log_that_is_newest_first_follows_its_trend(ctrlr, flag):
    log = drawn(ROWS, trend=0.7) | {"time": 1_700_000_000 + np.arange(ROWS) * 7}
    rates = []
    for order in (slice(None), slice(None, None, -1)):
        train(ctrlr, saved("log.csv", log, order), flag, "time")
        rates.append(api.load("m").predict(pa.table(log)).mean())
    assert rates[1] == pytest.approx(rates[0], rel=0.01) and rates[0] > 1.1 * log["click"].mean()


def test_a_warning_is_not_repeated_by_the_second_reading(ctrlr):
    text = Path(saved("log.csv", drawn(2000), np.arange(2000).repeat(2))).read_text()
    Path("log.csv").write_text(text.replace("\n", "\n1,2\n", 1))
    assert train(ctrlr, "log.csv", "--skip-bad-rows", 1).count("skipped 1 bad row") == 1
    assert load_model("m").history.rows == pytest.approx(2000, abs=2)


def test_a_cluster_learns_a_sorted_log_with_copies_as_a_tidy_one(ctrlr, tmp_path_factory):
    log, test = with_ids(drawn(40_000)), drawn(30_000, 2)
    order, losses = np.tile(log["campaign"].argsort(kind="stable"), 2), []
    with DaskCluster(tmp_path_factory.mktemp("dask"), workers=2) as cluster:
        for name in (saved("tidy.csv", log), saved("log.csv", log, order)):
            train(ctrlr, name, "--drop", "id", "--scheduler", cluster.address)
            assert load_model("m").history.rows == 40_000
            losses.append(loss(test))
    assert losses[1] == pytest.approx(losses[0], abs=1e-3)


@pytest.mark.parametrize("kind", ["tidy", "last rows again", "clicks last"])
def test_run_finds_what_the_first_window_does_not_show(ctrlr, write, no_charts, kind):
    log, rows = drawn(100_000), np.arange(100_000)
    log["page"] = np.full(100_000, "x" * 150)  # so that a chunk is less than a window
    order = {
        "last rows again": np.append(rows, rows[:10_000]),
        "clicks last": np.append(rows[:80_000], 80_000 + log["click"][80_000:].argsort()),
    }.get(kind, rows)
    config = write("run.toml", '[encode]\nlabel = "click"\n')
    said = ctrlr("run", config, saved("log.csv", log, order), "-o", "out").err
    assert ("split again" in said) == (kind != "tidy")
    told = json.loads(Path("out/metrics.json").read_text())
    assert told["rows"] == pytest.approx(10_000, abs=10)  # a few rows are twins by chance
    assert told["ctr"] == pytest.approx(log["click"].mean(), abs=0.02)


def test_run_names_a_late_bad_row_by_its_line_in_the_log(ctrlr, write):
    log = drawn(80_000) | {"page": np.full(80_000, "x" * 150)}
    lines = Path(saved("log.csv", log)).read_text().splitlines(keepends=True)
    lines[75_000] = "x" + lines[75_000]
    config = write("run.toml", '[encode]\nlabel = "click"\n')
    failed = ctrlr("run", config, write("log.csv", "".join(lines)), "-o", "out", status=1)
    assert "log.csv, line 75001" in failed.err


@pytest.mark.parametrize("kind", ["twice", "oversampled", "sorted", "LibSVM"])
def test_run_reports_what_new_rows_will_show(ctrlr, write, kind):
    log, new, random = drawn(20_000), drawn(20_000, 2), np.random.default_rng(0)
    rows, clicks = np.arange(20_000), np.flatnonzero(log["click"])
    order = {
        "oversampled": random.permutation(np.append(rows, random.choice(clicks, 20_000))),
        "sorted": log["click"].argsort(kind="stable"),
    }.get(kind, np.tile(rows, 2))
    name, later = saved("log.csv", log, order), saved("new.csv", new)
    Path(name).write_text(Path(name).read_text().replace("\n", "\n1,2\n", 1))
    config = write("run.toml", '[encode]\nlabel = "click"\nskip-bad-rows = 1\n')
    if kind == "LibSVM":
        for each in (name, later):
            ctrlr("encode", each, "--config", config, "-o", f"{each}.svm")
            os.unlink(f"{each}.svm.json")
        name, later, config = "log.csv.svm", "new.csv.svm", write("run.toml", "[run]\n")
        Path(name).write_text("# a comment\n\n" + Path(name).read_text())
    ctrlr("run", config, name, "-o", "out")
    told = json.loads(Path("out/metrics.json").read_text())
    real = ctrlr("eval", "out/model.ctrlr", later, "--json").json
    assert told["rows"] == pytest.approx(2000, abs=5)
    assert told["auc"] == pytest.approx(real["auc"], abs=0.04)
    assert real["predicted_over_actual"] == pytest.approx(1, abs=0.08)
