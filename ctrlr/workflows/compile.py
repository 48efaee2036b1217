"""Rehearsals on synthetic rows, which leave in the cache the kernels that real rows will need."""

import contextlib
import csv
import json
from collections.abc import Iterator
from pathlib import Path

from ctrlr.data.windows import WINDOW_ROWS
from ctrlr.errors import DataError
from ctrlr.inference.requests import RequestEncoder
from ctrlr.inference.scorer import ScorerPool
from ctrlr.persistence.model_file import load_model

Line = list[object]

# A column takes at least one of these, and its reader is compiled even if it refuses the rest.
_CELLS = ("", "1", "1.0", "2025-01-06T00:00:00Z", "a b")


def run_rehearsal(folder: Path) -> Iterator[Line]:
    """Command lines. Small logs are solved exactly, and large ones take windows and the disk."""
    for name, rows, flags in (
        ("small.csv", 5000, []),
        ("untimed.tsv", 1000, []),
        ("large.csv", 3 * WINDOW_ROWS, ["--memory", "16M"]),
    ):
        yield ["synth", "--rows", rows, "-o", folder / name]
        config = ["criteo"] if name.endswith(".tsv") else []
        yield ["run", *config, folder / name, *flags, "-o", folder / f"out-{rows}"]
    with open(folder / "small.csv") as file:
        untidy = list(csv.DictReader(file))[:1000]
    for row in untidy:  # tags, and categories that are spelled as floats
        row |= {"tags": f"{row['C1']}|{row['C2']}", "C3": f"{len(row['I2'])}.0"}
    for name in _write_forms(folder / "untidy", untidy + untidy[:200]):
        yield ["run", name, "-o", f"{name}-out"]
    # Values other than 1, which a large log gets wherever two hashes in a row collide.
    yield ["run", name, "--real", "I8", "-o", folder / "out-real"]


def model_rehearsal(folder: Path, path: str) -> Iterator[Line]:
    """Scores requests, and yields command lines that score files, or may refuse their cells."""
    model = load_model(path)
    if model.encoder is None:
        (folder / "rows").write_text("0 1:1:1\n" if model.spec.uses_fields else "0 1:1\n")
        yield ["predict", path, folder / "rows", "-o", folder / "scores"]
        return
    ScorerPool(model).borrow().warm_up()
    encoder = RequestEncoder(model.encoder)
    group = [*filter(None, [model.encoder.options.group])]
    for cell in _CELLS:
        row = dict.fromkeys([*encoder.columns, *group], cell)
        with contextlib.suppress(DataError):
            encoder.block(None, [row])
        for name in _write_forms(folder / "rows", [row, row]):
            for flags in ([], ["--keep", encoder.columns[0]]):
                yield ["predict", path, name, *flags, "-o", folder / "scores", "--force"]


def _write_forms(stem: Path, rows: list[dict[str, str]]) -> Iterator[str]:
    """A file for each reader of text."""
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
        with open(f"{stem}.csv", "w", encoding="utf-8") as file:
            writer = csv.writer(file, quoting=quoting, lineterminator="\n")
            writer.writerows([rows[0], *(row.values() for row in rows)])
        yield file.name
    Path(f"{stem}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    yield f"{stem}.jsonl"
