"""Every command prints and writes what the transcripts in golden/ say.

A transcript holds cases. Each starts at `## name`, runs in a folder of its own with the files of
golden/inputs.py, and is made of steps, each followed by its output:

    $ ctrlr ARGUMENT...     standard output, `!` standard error, `>` files, `[exit N]` unless 0
    $ scores MODEL DATA     a summary of the model's predictions

Words must match, and decimals nearly, since processors round differently. A `bits:` digest covers
every bit, and counts only with CTRLR_EXACT_GOLDEN=1, which demands identical text.
CTRLR_UPDATE_GOLDEN=1 rewrites the outputs. To add a case, write its steps and update.
"""

import gzip
import hashlib
import math
import os
import re
import shlex
import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import ctrlr
from ctrlr.cli.main import run
from tests.golden import inputs

FOLDER = Path(__file__).parent / "golden"
UPDATE, EXACT = (os.environ.get(f"CTRLR_{name}_GOLDEN") == "1" for name in ("UPDATE", "EXACT"))
# A digest such as words:12e345 is no decimal.
DECIMAL = re.compile(
    r"((?<![\w.])(?<!words:)(?<!sha256:)[-+]?\d+(?:\.\d+(?:e[-+]?\d+)?|e[-+]?\d+))"
)
MASKS = {
    r"Compiling for this machine.*\n": "",
    r" +[\d,]+ rows/s": " <speed>",
    r'"seconds": [-+.\de]+': '"seconds": <time>',
}
# What rounding alone can change: digests, a solver's count of passes, and the width of a column.
UNSTEADY = re.compile(r'bits:\w+|[\d,]+(?= passes)|(?<="passes": )\d+|(?<= ) +')


def read_cases(path):
    _, *parts = re.split(r"^## (.+)\n", path.read_text("utf-8"), flags=re.MULTILINE)
    return {name: text.strip() for name, text in zip(parts[::2], parts[1::2], strict=True)}


def digest(content):
    return hashlib.sha256(content).hexdigest()[:12]


def describe_numbers(values):
    """The second mean is weighted by place, so that it notices a change of order."""
    sizes = np.abs(np.ravel(values))
    by_place = np.average(sizes, weights=np.arange(len(sizes)) % 7)
    return f"{len(sizes)} numbers, mean size {sizes.mean():.6f} and {by_place:.6f}"


def describe_file(path, holds_results):
    if path.suffix == ".ctrlr":
        return "a model"  # its bytes may change; `scores` pins what it predicts
    content = path.read_bytes()
    if path.suffix == ".toml":
        content = content.partition(b"# Written by ctrlr init")[0]
        return "".join(f"\n>   {line}".rstrip() for line in content.decode().splitlines())
    if path.suffix == ".onnx":
        import onnx

        graph = onnx.load(path).graph
        arrays = [onnx.numpy_helper.to_array(each).ravel() for each in graph.initializer]
        weights = np.concatenate([each for each in arrays if each.dtype.kind == "f"]).astype(float)
        return f"{len(graph.node)} nodes, {describe_numbers(weights)}, bits:{digest(weights)}"
    if path.suffix == ".gz":
        content = gzip.decompress(content)
    elif path.suffix == ".parquet":
        content = repr(pyarrow.parquet.read_table(path).to_pydict()).encode()
    elif path.suffix == ".html":  # charts vary with matplotlib's version
        content = re.sub(rb"(?s)<(svg|style)\b.*?</\1>|<[^>]*>", b" ", content)
    if not holds_results:
        return f"{len(content.splitlines())} lines, sha256:{digest(content)}"
    # A model's own digest changes with the rounding of its weights.
    parts = DECIMAL.split(re.sub(r'"[0-9a-f]{64}"', "<digest>", content.decode()))
    words = digest(" ".join(" ".join(parts[::2]).split()).encode())
    numbers = describe_numbers([float(each) for each in parts[1::2]])
    return f"words:{words}, {numbers}, bits:{digest(content)}"


def describe_scores(model, data):
    scores = ctrlr.load(model).predict(data, threads=1)
    first = " ".join(f"{score:.6f}" for score in scores.ravel()[:3])
    return [f"{first} ... {describe_numbers(scores)}, bits:{digest(scores.tobytes())}"]


def files_here():
    return {path: path.stat().st_mtime_ns for path in sorted(Path().rglob("*.*")) if path.is_file()}


def describe_command(arguments, capfd):
    before = files_here()
    capfd.readouterr()
    status = run(arguments)
    out, err = (masked(text).splitlines() for text in capfd.readouterr())
    lines = out + [f"! {line}" for line in err]
    for path, changed in files_here().items():
        if before.get(path) != changed and path.suffix != ".ctrlr-mark":
            rows = arguments[0] in ("split", "encode", "synth") or path.parent.name == "parts"
            lines.append(f"> {path.as_posix()}: {describe_file(path, holds_results=not rows)}")
    return lines + [f"[exit {status}]"] * bool(status)


def masked(text):
    for pattern, mask in MASKS.items():
        text = re.sub(pattern, mask, text)
    return text.replace(os.getcwd(), "<folder>")


def replay(transcript, capfd):
    lines = []
    for step in re.findall(r"^\$ (.+)", transcript, flags=re.MULTILINE):
        program, *arguments = shlex.split(step)
        lines.append(f"$ {step}")
        if program == "scores":
            lines += describe_scores(*arguments)
        else:
            lines += describe_command(arguments, capfd)
    return re.sub(r" +$", "", "\n".join(lines), flags=re.MULTILINE).strip()


def nearly_equal(found, expected):
    ours, theirs = (DECIMAL.split(UNSTEADY.sub("", line)) for line in (found, expected))
    return ours[::2] == theirs[::2] and all(map(close, ours[1::2], theirs[1::2]))


def close(*printed):
    """The last digit may round the other way, but not in a short number such as `--lr 0.2`."""
    _, digits, exponent = max((Decimal(each).as_tuple() for each in printed), key=lambda t: -t[2])
    slack = 1.5 * 10.0**exponent if len(digits) > 2 else 0
    return math.isclose(*map(float, printed), rel_tol=2e-4, abs_tol=max(slack, 1e-5))


@pytest.fixture(scope="session")
def input_folder(tmp_path_factory):
    inputs.write_all(folder := tmp_path_factory.mktemp("golden"))
    return folder


@pytest.mark.parametrize(
    ("group", "case"),
    [(path.stem, case) for path in sorted(FOLDER.glob("*.txt")) for case in read_cases(path)],
)
def test_transcript(group, case, input_folder, capfd):
    shutil.copytree(input_folder, ".", dirs_exist_ok=True)
    cases = read_cases(path := FOLDER / f"{group}.txt")
    found, expected = replay(cases[case], capfd).splitlines(), cases[case].splitlines()
    if UPDATE:
        assert "PYTEST_XDIST_WORKER" not in os.environ, "update without -n: cases share files"
        cases[case] = "\n".join(found)
        path.write_text("\n".join(f"## {name}\n{text}\n" for name, text in cases.items()), "utf-8")
        return
    if not EXACT:
        for place, (ours, theirs) in enumerate(zip(found, expected, strict=False)):
            found[place] = theirs if nearly_equal(ours, theirs) else ours
    assert "\n".join(found) == "\n".join(expected)
