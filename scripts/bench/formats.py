"""Comparisons of input formats."""

from dataclasses import replace
from pathlib import Path

from bench.comparisons import LineUp, comparison
from bench.contestants import Contestant, ctrlr_model, vw_model
from bench.peers import CRITEO_COLUMNS, CRITEO_COUNTS
from bench.processes import ctrlr, python
from bench.workspace import Workspace

_TITLES = {"parquet": "Parquet", "csv": "CSV", "jsonl": "JSON Lines", "vw": "VW text"}
_ENCODING = ["--label", "label", "--numeric", ",".join(CRITEO_COLUMNS[:CRITEO_COUNTS])]


def _converted(work: Workspace, log: Path, form: str, copies: int = 1) -> Path:
    script = Path(__file__).with_name("convert.py")
    return work.derived(
        log, f".{copies}.{form}", lambda path: python(script, log, form, copies, path)
    )


def _training(work: Workspace, rows: int, form: str, copies: int = 1) -> Contestant:
    data = _converted(work, work.synth(rows, "criteo"), form, copies)
    test = work.held_out(rows, "criteo")
    if form == "vw":
        return ctrlr_model(work, data, _converted(work, test, form))
    alike, model = _converted(work, test, form), work.scratch / "model.ctrlr"
    return replace(
        ctrlr_model(work, data, test, *_ENCODING),
        judge=lambda: work.judge(test, lambda scores: ctrlr("predict", model, alike, "-o", scores)),
    )


@comparison("vw-text", "VW's text, with names and namespaces, to model", 2_000_000, 5)
def vw_text(work: Workspace, rows: int) -> LineUp:
    data = _converted(work, work.synth(rows, "criteo"), "vw")
    test = _converted(work, work.held_out(rows, "criteo"), "vw")
    return data, [ctrlr_model(work, data, test), vw_model(work, ["-d", data], test, bits=24)]


@comparison("vw-numbers", "VW's text, with numbers as names, to model", 4_000_000, 5)
def vw_numbers(work: Workspace, rows: int) -> LineUp:
    data, test = work.for_vw(work.synth(rows)), work.for_vw(work.held_out(rows))
    return data, [ctrlr_model(work, data, test), vw_model(work, ["-d", data], test)]


@comparison("formats", "The same raw log to model, in each format", 2_000_000, 5)
def formats(work: Workspace, rows: int) -> LineUp:
    return None, [
        replace(_training(work, rows, form), name=f"ctrlr, {_TITLES[form]}")
        for form in ("parquet", "csv", "jsonl")
    ]


@comparison("formats-growth", "Each format, ten times the same rows", 5_000_000, 1, is_race=False)
def formats_growth(work: Workspace, rows: int) -> LineUp:
    """The rows repeat, so that the model stays the same size and only the reader can grow."""
    count = rows // 10
    return None, [
        replace(_training(work, count, form, copies), name=f"{title}, {copies * count:,} rows")
        for form, title in _TITLES.items()
        for copies in (1, 10)
    ]
