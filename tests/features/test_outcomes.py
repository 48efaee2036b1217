from pathlib import Path

import pytest

import ctrlr as api

HEADER = "is_click,site,is_like,Stay_Time\n"
ROWS = "1,a,1,9\n0,b,0,0\n1,a,0,4\n0,a,0,0\n0,b,0,1\n" * 20
TRAIN = ("train", "log.csv", "--label", "is_click")


@pytest.fixture(autouse=True)
def _log(write):
    write("log.csv", HEADER + ROWS)


def test_outcomes_are_no_features_and_no_row_needs_them(ctrlr, write):
    ctrlr(*TRAIN, "--outcomes", "is_*,*_time", "-o", "m")
    ctrlr(*TRAIN, "--drop", "is_like,stay_time", "-o", "dropped")
    model = api.load("m")
    options = ctrlr("inspect", "m", "--json").json["encoding"]["options"]
    assert (options["outcomes"], options["drop"]) == (["is_like", "Stay_Time"], [])
    expected = ctrlr("predict", "dropped", "log.csv").out.split()[:2]
    for text in ("site\na\nb\n", "1,a\n0,b\n", "1,a,1,9\n0,b,0,0\n"):
        done = ctrlr("predict", "m", write("new.csv", text))
        assert done.out.split() == expected and "Warning" not in done.err
    assert model.score({"site": "a"}) == pytest.approx(float(expected[0]), abs=1e-5)


def test_a_resume_may_repeat_them_but_not_add_a_feature(ctrlr):
    flags = ("--outcomes", "is_click,is_l*")
    ctrlr(*TRAIN, *flags, "-o", "m")
    Path("next.csv").write_text(HEADER + "0,c,0,0\n1,d,1,3\n")
    resume = ("train", "next.csv", "--resume", "m", "-o", "n")
    ctrlr(*resume, *flags)
    assert "different encoding" in ctrlr(*resume, "--outcomes", "*_time", status=2).err


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--outcomes *_tmie", 2, "matches no column"),
        ("--outcomes is_liek", 1, "Did you mean 'is_like'"),
        ("--outcomes is_like --numeric is_like", 2, "named by both"),
        ("--outcomes is_like --cross site,is_like", 2, "which is --outcomes"),
    ],
)
def test_mistakes_are_refused(ctrlr, flags, status, message):
    assert message in ctrlr(*TRAIN, *flags.split(), "-o", "m", status=status).err
