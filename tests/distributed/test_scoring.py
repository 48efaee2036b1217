"""`predict`, `eval`, `compare` and `check` give on a cluster what they give on one machine."""

import csv
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet
import pytest

from tests import planted

pytest.importorskip("distributed")


@pytest.fixture
def logs(ctrlr, write):
    """Two models, and the same kind of rows in files that are cut in different ways."""
    for name, rows in (("m", 3000), ("weak", 300)):
        ctrlr("train", write("a.csv", planted.log(rows)), "--label", "click", "-o", name)
    table = pyarrow.csv.read_csv(write("b.csv", planted.log(1500, seed=2)))
    pyarrow.parquet.write_table(table, "b.parquet", row_group_size=200)
    with open("quoted.csv", "w", newline="") as file:
        rows = [line.split(",") for line in planted.log(1500, seed=3).splitlines()]
        for row in rows[1::2]:
            row[4] += "\n1,v1,v1,v1,v1\n" * 3  # so that most line starts are no row's
        csv.writer(file).writerows(rows)
    return "b.csv", "b.parquet", "quoted.csv"


@pytest.mark.parametrize("shards", [1, 7])
def test_scores_come_in_order(ctrlr, on_cluster, logs, shards):
    line = "predict", "m", *logs, "--keep", "a"
    assert ctrlr(*line, *on_cluster, "--shards", shards).out == ctrlr(*line).out


def test_the_figures_are_the_same_to_the_bit(ctrlr, on_cluster, logs):
    for line in (("eval", "m", "--by", "a", "--group", "b"), ("compare", "weak", "m")):
        alone = ctrlr(*line, *logs, "--json").json
        assert ctrlr(*line, *logs, "--json", *on_cluster, "--shards", 5).json == alone


def test_the_gate_knows_learned_rows(ctrlr, on_cluster, logs, write):
    learned = write("again.csv", planted.log(3000).replace("click,", "CLICK,"))
    done = ctrlr("compare", "weak", "m", learned, "--require-better", *on_cluster, status=3)
    assert "learned from" in done.out + done.err


def test_check_sums_all_shards(ctrlr, on_cluster, logs, write):
    sound = write("sound.csv", planted.log(3000, seed=4))
    alone, spread = (ctrlr("check", "m", sound, "--json", *x).json for x in ((), on_cluster))
    assert spread == alone | {"mean_label": pytest.approx(alone["mean_label"])}
    header, *lines = planted.log(3000, seed=4).splitlines()
    broken = write("broken.csv", "\n".join([header, *(x.rpartition("v")[0] for x in lines)]))
    assert "'d' is empty" in ctrlr("check", "m", broken, *on_cluster, status=3).out


def test_a_bad_row_has_its_true_line(ctrlr, on_cluster, logs, write):
    write("quoted.csv", Path("quoted.csv").read_bytes() + b"1,too,short\r\n")
    line = "predict", "m", "quoted.csv", "-o", "scores"
    alone = ctrlr(*line, status=1).err.splitlines()[-1]
    assert ctrlr(*line, *on_cluster, "--shards", 4, status=1).err.splitlines()[-1] == alone
    assert not Path("scores").exists()
