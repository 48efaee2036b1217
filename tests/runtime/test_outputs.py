"""What an output may replace."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import ctrlr as api
from ctrlr.runtime import stores
from ctrlr.runtime.outputs import PIECE_BYTES
from tests import planted
from tests.s3 import s3  # noqa: F401

MINE = "click,site\n1,mine\n"
# Each command, a flag that changes its output, and the files that it writes.
COMMANDS = [
    ("train log.csv --label click -o x", "--hash-bits 12", "x"),
    ("train log.csv --label click --checkpoint-every 1h -o x", "--hash-bits 12", "x.ckpt"),
    ("tune log.csv --label click --folds 2 --lr .1 -o y --save-config x", "--hash-bits 12", "x y"),
    ("calibrate m new.csv -o x", "--method isotonic", "x"),
    ("backtest log.csv new.csv --label click -o x --report y", "--hash-bits 12", "x y"),
    ("predict m new.csv -o x", "--margin", "x"),
    ("predict m new.csv --threshold 0.3 -o x", "--keep a", "x"),
    ("predict m new.csv --keep a,b -o x", "--margin", "x"),
    ("eval m new.csv --report x", "--by a", "x"),
    ("compare m m new.csv --report x", "--by a", "x"),
    ("check m new.csv --report x", "--max-shift 0.9", "x"),
    ("export m --format serving -o x", "", "x"),
    ("export m --format tsv -o x", "", "x"),
    ("export m --format liblinear -o x", "", "x"),
    ("export m --format onnx -o x", "", "x"),
    ("encode log.csv --label click -o x", "--hash-bits 12", "x x.json"),
    ("split log.csv -o .", "--seed 1", "train.csv test.csv"),
    ("synth --rows 50 -o x.gz", "--seed 1", "x.gz"),
    ("init log.csv -o x", "--hash-bits 12", "x"),
    (
        "run log.csv -o .",
        "--seed 1",
        "model.ctrlr metrics.json report.html config.toml parts/valid.csv",
    ),
]


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    (folder / "log.csv").write_text(planted.log(600))
    (folder / "new.csv").write_text(planted.log(600, seed=2))
    api.fit(folder / "log.csv", label="click", hash_bits=10).save(folder / "m")
    return folder


@pytest.fixture(autouse=True)
def _logs_and_a_model(made, no_charts, _work_in_a_fresh_folder):
    shutil.copytree(made, ".", dirs_exist_ok=True)
    os.mkdir("parts")


@pytest.mark.parametrize(("line", "other", "names"), COMMANDS, ids=[each[0] for each in COMMANDS])
def test_a_command_replaces_its_own_files_and_not_the_users(ctrlr, write, line, other, names):
    for name in names.split():
        write(name, MINE)
        before, done = contents(), ctrlr(*line.split(), status=2)
        assert f"{name}: exists" in done.err and "--force" in done.err
        assert "epoch" not in done.out
        assert contents() == before
        os.unlink(name)
    for name in names.split():
        write(name, MINE)
    ctrlr(*line.split(), "--force")
    assert not any(contents().get(Path(name)) == MINE.encode() for name in names.split())
    ctrlr(*line.split(), *other.split())
    ctrlr(*line.split())


@pytest.mark.parametrize(
    "line",
    [
        "train log.csv --label click -o ./log.csv",
        "train log.csv --config c.toml -o c.toml",
        "predict m log.csv -o m",
        "encode log.csv --encoder a.json -o a.json",
        "split train.csv -o .",
        "run c.toml metrics.json -o .",
        "backtest log.csv new.csv --label click -o x --report x",
    ],
)
def test_not_even_force_replaces_an_input(ctrlr, write, line):
    write("c.toml", '[encode]\nlabel = "click"\n')
    ctrlr("encode", "log.csv", "--label", "click", "-o", "a")
    for name in ("train.csv", "metrics.json"):
        shutil.copy("log.csv", name)
    before = contents()
    assert "is also an input" in ctrlr(*line.split(), "--force", status=2).err
    assert contents() == before


def test_a_file_on_standard_input_is_an_input():
    with open("log.csv") as log:
        line = [sys.executable, "-m", "ctrlr", "predict", "m", "-", "-o", "log.csv", "--force"]
        assert b"is also an input" in subprocess.run(line, stdin=log, capture_output=True).stderr


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("predict m log.csv -o x", "train log.csv --label click -o x"),
        ("train log.csv --label click -o x", "predict m log.csv -o x"),
        ("train log.csv --label click -o x", "export m --format tsv -o x"),
        ("split log.csv -o .", "synth --rows 9 -o test.csv"),
        ("synth --rows 9 -o x", "encode log.csv --label click -o x"),
    ],
)
def test_an_output_of_another_kind_stays(ctrlr, first, second):
    ctrlr(*first.split())
    assert "--force" in ctrlr(*second.split(), status=2).err


@pytest.mark.parametrize(
    "text",
    ["0\n1\n1\n", "0.25\n0.5\n", "1\t5\t0.123456789\n", "1 2:1\n", "123456789\n", "one line"],
)
def test_the_users_numbers_are_not_taken_for_scores(ctrlr, write, text):
    ctrlr("predict", "m", "log.csv", "--threshold", 0.5, "-o", write("x", text), status=2)
    assert Path("x").read_text() == text


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("init log.csv -o x", "x"),
        ("run log.csv -o .", "config.toml"),
        ("run log.csv -o .", "parts/test.csv"),
        ("split log.csv -o .", "test.csv"),
        ("encode log.csv --label click -o x", "x"),
        ("synth --rows 50 -o x", "x"),
    ],
)
def test_an_output_that_was_edited_is_the_users(ctrlr, write, line, name):
    ctrlr(*line.split())
    write(name, Path(name).read_text() + "# mine\n")
    before = contents()
    assert f"{name}: exists" in ctrlr(*line.split(), status=2).err
    assert contents() == before


@pytest.mark.parametrize(
    ("line", "changed", "status"),
    [
        ("init log.csv -o x.toml", "--hash-bits 12", 2),
        ("predict m log.csv --keep a,b -o x", "--margin", 0),
        ("run log.csv -o .", "--seed 1", 0),
    ],
)
def test_outputs_without_a_mark_are_known_where_that_can_be_told(ctrlr, line, changed, status):
    for flags, expected in (("", 0), ("", 0), (changed, status)):
        before = contents()
        ctrlr(*line.split(), *flags.split(), status=expected)
        assert not expected or contents() == before
        for mark in Path().rglob("*.ctrlr-mark"):
            mark.unlink()
        for config in Path().glob("*.toml"):
            config.write_text(config.read_text().partition("# Written by")[0])


@pytest.mark.parametrize(
    "line", ["split log.csv -o .", "synth --rows 50 -o x", "predict m log.csv --threshold 0.5 -o x"]
)
def test_rows_without_their_mark_are_the_users(ctrlr, line):
    ctrlr(*line.split())
    for mark in Path().glob(".*.ctrlr-mark"):
        mark.unlink()
    before = contents()
    assert "--force" in ctrlr(*line.split(), status=2).err
    assert contents() == before


def test_an_output_may_be_written_with_its_own_encoder(ctrlr):
    ctrlr("encode", "log.csv", "--label", "click", "--one-hot", "-o", "a")
    for log in ("new.csv", "log.csv"):
        ctrlr("encode", log, "--encoder", "a.json", "-o", "a")


def test_long_metrics_are_known(ctrlr, write):
    rows = "".join(f"{row % 2},{row // 2 % 200}\n" for row in range(4000))
    line = "run", write("wide.csv", "click,ad\n" + rows), "--by", "ad", "--keep-copies", "-o", "out"
    ctrlr(*line)
    assert os.path.getsize("out/metrics.json") > PIECE_BYTES
    ctrlr(*line)


def test_empty_files_and_devices_are_written(ctrlr, write):
    ctrlr("predict", "m", "log.csv", "-o", write("empty", ""))
    ctrlr("predict", "m", "log.csv", "--threshold", 0.5, "-o", os.devnull)
    assert ctrlr("predict", "m", "log.csv").out == Path("empty").read_text()
    assert not list(Path().glob(".*"))


def test_force_is_a_key_of_the_commands_own_table_and_a_keyword(ctrlr, write):
    line = "train", "log.csv", "--config", "c.toml", "-o", write("x", MINE)
    write("c.toml", lent := '[encode]\nlabel = "click"\nforce = true\n')
    ctrlr(*line, status=2)
    write("c.toml", lent + "[train]\nforce = true\n[run]\nforce = true\n")
    ctrlr(*line)
    write("metrics.json", MINE)
    ctrlr("run", "c.toml", "log.csv", "-o", ".")

    model = api.load("x")
    for save, name in ((model.save, "a.ctrlr"), (model.export, "a.tsv")):
        with pytest.raises(api.UsageError, match="force"):
            save(write(name, MINE))
        save(name, force=True)
        save(name)
        assert Path(name).read_bytes() != MINE.encode()


def test_an_object_in_a_store_is_asked_too(ctrlr, s3):  # noqa: F811
    ctrlr("train", "log.csv", "--label", "click", "-o", s3.put("day1.csv", MINE), status=2)
    assert s3.get("day1.csv") == MINE.encode()
    for seed in (0, 1):
        ctrlr("split", "log.csv", "--seed", seed, "-o", f"{s3.url}/parts")
    s3.put("parts/test.csv", MINE)
    ctrlr("split", "log.csv", "-o", f"{s3.url}/parts", status=2)


@pytest.mark.parametrize("refused", ["/valid.csv", "/.valid.csv.ctrlr-mark"])
def test_a_job_that_failed_between_uploads_may_be_retried(ctrlr, s3, refused):  # noqa: F811
    def failing(file, path, upload=stores.upload):
        if path.endswith(refused):
            raise KeyboardInterrupt
        upload(file, path)

    line = "split", "log.csv", "--random", "-o", f"{s3.url}/parts"
    ctrlr(*line)
    with mock.patch.object(stores, "upload", failing):
        ctrlr(*line, "--seed", 1, status=130)
    ctrlr(*line, "--seed", 2)
