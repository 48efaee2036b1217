import gzip
import json
import re
import sys
from pathlib import Path

import pytest

DEMO = Path(__file__).parents[2] / "data" / "demo.csv.gz"
CONFIG = '[split]\ntime = "day"\n[encode]\nlabel = "click"\ndrop = ["day"]\n'


def small_log(rows=200):
    """Newest first. The site tells the click, and the last days have a site of their own."""
    lines = (f"{day},{day % 2},{'new' if day >= 190 else day % 2}\n" for day in range(rows)[::-1])
    return "day,click,site\n" + "".join(lines)


@pytest.fixture
def no_report(monkeypatch):
    """As where the extra is not installed, which also spares a test the drawing."""
    monkeypatch.setitem(sys.modules, "jinja2", None)


def listing(folder="out"):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*"))


def test_synth_reproduces_the_demo_log(ctrlr):
    ctrlr("synth", "--rows", 10000, "--format", "csv", "-o", "demo.csv")
    assert Path("demo.csv").read_bytes() == gzip.decompress(DEMO.read_bytes())


def test_the_demo_learns_and_equals_the_steps_taken_one_by_one(ctrlr):
    printed = ctrlr("run", "demo", DEMO, "-o", "out", "--json").json
    assert printed["auc"] > 0.62
    assert printed["normalized_entropy"] < 0.98
    assert json.loads(Path("out/metrics.json").read_text()) == printed
    assert printed.pop("run")["model"] == "model.ctrlr"
    assert re.search(r"C\d+=[0-9a-f]{8}", Path("out/report.html").read_text(encoding="utf-8"))
    assert ctrlr("eval", "out/model.ctrlr", "out/parts/test.csv", "--json").json == printed

    ctrlr("split", DEMO, "--config", "demo", "-o", "parts")
    ctrlr("train", "parts/train.csv", "--valid", "parts/valid.csv", "--config", "demo", "-o", "m")
    assert ctrlr("eval", "m", "parts/test.csv", "--json").json == printed


def test_without_the_extra_the_report_is_skipped(ctrlr, write, no_report):
    Path("out").mkdir()
    write("out/report.html", "<footer>Made by ctrlr 0.1.0, of an earlier model")
    done = ctrlr("run", write("c.toml", CONFIG), write("log.csv", small_log()), "-o", "out")
    assert ".[report]" in done.err
    parts = [f"parts/{name}.csv" for name in ("test", "train", "valid")]
    marks = [f"parts/.{name}.csv.ctrlr-mark" for name in ("test", "train", "valid")]
    assert listing() == ["final.ctrlr", "metrics.json", "model.ctrlr", "parts", *marks, *parts]


def test_flags_win_and_only_the_training_part_is_fitted(ctrlr, write, no_report):
    write("c.toml", f'[run]\ndata = "log.csv"\n{CONFIG}one-hot = true\n[train]\nlr = 9\n')
    write("log.csv", small_log())
    figures = ctrlr("run", "c.toml", "--ratio", "2:1:1", "--lr", 0.5, "-o", "out", "--json").json
    assert figures["rows"] == 50

    from ctrlr.persistence.model_file import load_model

    model = load_model("out/model.ctrlr")
    assert model.options.lr == 0.5
    assert "site=1" in model.encoder.vocabulary.tokens()
    assert "site=new" not in model.encoder.vocabulary.tokens()


def test_the_encoder_takes_the_time_format_of_the_split(ctrlr, write, no_report):
    dates = "".join(
        f"{day:02}/{month:02}/2024,{day % 2}\n" for day in (1, 2) for month in range(1, 11)
    )
    config = '[split]\ntime = "t"\ntime-format = "day-first"\n[encode]\nlabel = "y"\ntime = "t"'
    done = ctrlr("run", write("c.toml", config), write("log.csv", "t,y\n" + dates), "-o", "out")
    assert "2024-10-02" in done.out


def test_a_windows_log_and_a_pipe_are_read(ctrlr_process, write):
    log = small_log().replace("new", "café").replace(",", ";").encode("cp1252")
    line = ["run", write("c.toml", CONFIG), "-", "--encoding", "cp1252", "--by", "site"]
    assert "café" in ctrlr_process(*line, "-o", "out", stdin=log).out


def test_a_bad_row_is_found_in_the_log_and_nothing_is_replaced(ctrlr, write, no_report):
    line = ["run", write("c.toml", CONFIG), write("a.csv", small_log()), "-o", "out"]
    ctrlr(*line)
    before = listing(), Path("out/model.ctrlr").read_bytes()
    write("b.csv", "day,click,site\n3,1,1\n4,maybe,0\n")
    assert "b.csv, line 3" in ctrlr(*line, "b.csv", status=1).err
    assert (listing(), Path("out/model.ctrlr").read_bytes()) == before
    assert "would replace" in ctrlr(*line, "out/parts/train.csv", status=2).err


@pytest.mark.parametrize(
    ("more", "flags", "status", "cause"),
    [
        ("[train]\nmodle = 'fm'", ["log.csv"], 2, "Did you mean 'model'"),
        ("[train]\nlr = -1", ["log.csv"], 2, "--lr"),
        ("", ["log.csv", "--model", "fm", "--optimizer", "ftrl"], 2, "does not go with"),
        ("", ["log.csv", "--label", "clack"], 1, "log.csv"),
        ("", ["log.csv", "--by", "sight"], 1, "'sight'"),
        ("", [], 2, "Name the log"),
    ],
)
def test_mistakes_are_found_before_splitting(ctrlr, write, more, flags, status, cause):
    write("log.csv", small_log())
    done = ctrlr("run", write("c.toml", CONFIG + more), *flags, "-o", "out", status=status)
    assert cause in done.err
    assert not done.out
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("config", "log", "unlabelled", "most"),
    [
        ("criteo", "criteo.tsv.gz", "criteo_unlabelled.tsv", 0.466),
        ("avazu", "avazu.csv.gz", "avazu_unlabelled.csv", 0.4),
    ],
)
def test_the_public_samples(ctrlr, real_data, no_report, config, log, unlabelled, most):
    figures = ctrlr("run", config, real_data / "logs" / log, "-o", "out", "--json").json
    assert figures["log_loss"] <= most
    assert figures["normalized_entropy"] < 1
    scores = ctrlr("predict", "out/model.ctrlr", real_data / "logs" / unlabelled).out
    assert len(scores.split()) == 200


def test_the_ipinyou_config_fits_its_layout(ctrlr, real_data, no_report):
    done = ctrlr("run", "ipinyou", real_data / "logs/ipinyou_99.tsv", "-o", "out")
    assert "2013-06-06T00:01" in done.out
