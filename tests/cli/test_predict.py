import numpy as np
import pytest

from tests.rows import click_rows, write_rows


def table(outcome):
    return np.array([line.split("\t") for line in outcome.out.splitlines()], float)


def test_probabilities_margins_and_decisions_agree(ctrlr):
    rows = write_rows("rows", *click_rows(200))
    ctrlr("train", rows, "-o", "m")
    chances, margins, decisions = (
        table(ctrlr("predict", "m", rows, *flags))
        for flags in ([], ["--margin"], ["--threshold", 0.4])
    )
    assert chances.shape == (200, 1)
    assert chances == pytest.approx(1 / (1 + np.exp(-margins)), rel=1e-7)
    assert np.array_equal(decisions, chances > 0.4)


def test_a_margin_is_not_passed_off_as_a_probability(ctrlr):
    rows = write_rows("rows", *click_rows(2000))
    ctrlr("train", rows, "--loss", "hinge", "-o", "m")
    outcome = ctrlr("predict", "m", rows)
    assert "not probabilities" in outcome.err and table(outcome).min() < 0


def test_softmax_gives_a_probability_for_each_class(ctrlr, write):
    rows = write("rows", "-4 1:1\n10 2:1\n3 3:1\n" * 30)
    ctrlr("train", rows, "--loss", "softmax", "-o", "m")
    outcome = ctrlr("predict", "m", rows)
    assert "-4, 3, 10" in outcome.err and table(outcome)[:3].argmax(axis=1).tolist() == [0, 2, 1]
    assert table(outcome).sum(axis=1) == pytest.approx(1)


def test_uncertainty_grows_as_features_get_rarer(ctrlr, write):
    rows = write("rows", "1 1:1\n0 1:1\n" * 300 + "1 2:1\n0 2:1\n")
    ctrlr("train", rows, "--optimizer", "bayes", "--prior-variance", 1, "-o", "m")
    probes = write("probes", "0 1:1\n0 2:1\n0 3:1\n")
    common, rare, unseen = table(ctrlr("predict", "m", probes, "--uncertainty"))[:, 1]
    assert common < rare < unseen
    ctrlr("train", rows, "-o", "m")
    assert "bayes" in ctrlr("predict", "m", probes, "--uncertainty", status=2).err


def test_kept_cells_pass_through_and_stay_one_cell(ctrlr, write):
    ctrlr(
        "train",
        write("log.csv", "y,id,site\n1,a,x\n0,b,z\n"),
        "--label",
        "y",
        "--drop",
        "id",
        "-o",
        "m",
    )
    bids = write("bids.csv", 'id,site\n007,x\n=1+1,z\nshort\n"a\tb",x\n')
    lines = ctrlr("predict", "m", bids, "--keep", "id", "--skip-bad-rows", 1).out.splitlines()
    assert [line.rpartition("\t")[0] for line in lines] == ["007", "=1+1", "", '"a\tb"']
    assert lines[2] == "\tnan"


@pytest.mark.parametrize("header", ["", "site\n"])
def test_a_log_of_one_column_of_numbers_is_not_taken_for_labels(ctrlr, write, header):
    log = write("log.csv", "y,site\n" + "1,10\n0,20\n" * 20)
    ctrlr("train", log, "--label", "y", "-o", "m")
    scores = table(ctrlr("predict", "m", write("bids.csv", header + "10\n20\n")))
    assert np.array_equal(scores, table(ctrlr("predict", "m", log))[:2])


@pytest.mark.parametrize("command", ["predict", "calibrate"])
def test_an_output_never_replaces_the_encoder_of_the_data(ctrlr, write, command):
    log = write("log.csv", "click,site\n1,a\n0,b\n")
    ctrlr("encode", log, "--label", "click", "-o", "rows")
    ctrlr("train", "rows", "-o", "m")
    assert "also an input" in ctrlr(command, "m", "rows", "-o", "rows.json", status=2).err
