"""Rehearsals on synthetic rows, which leave in the cache the kernels that real rows will need."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from ctrlr.data.windows import WINDOW_ROWS
from ctrlr.errors import DataError
from ctrlr.inference.requests import RequestEncoder
from ctrlr.inference.scorer import Scorer
from ctrlr.persistence.model_file import load_model

Line = list[object]

# A column takes at least one of these, and its reader is compiled even if it refuses the rest.
_CELLS = ("", "1", "2025-01-06T00:00:00Z", "a b")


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
    header, *lines = (folder / "small.csv").read_text().splitlines(keepends=True)
    # Quotes take another reader, and copies another split.
    untidy = [f'"{line[0]}"{line[1:]}' for line in lines]
    (folder / "untidy.csv").write_text("".join([header, *untidy, *untidy[:1000]]))
    yield ["run", folder / "untidy.csv", "-o", folder / "out-untidy"]


def model_rehearsal(folder: Path, path: str) -> Iterator[Line]:
    """Scores requests, and yields command lines that score files, or may refuse their cells."""
    model = load_model(path)
    files = {"rows.svm": "0 1:1:1\n" if model.spec.uses_fields else "0 1:1\n"}
    if model.encoder is not None:
        encoder = RequestEncoder(model.encoder)
        for each in (model, load_model(path, mapped=True)):  # as in Python, and as served
            Scorer(each, encoder).warm_up()
        for number, cell in enumerate(_CELLS):
            row = dict.fromkeys(encoder.columns, cell)
            with contextlib.suppress(DataError):
                encoder.block(None, [row])
            files[f"{number}.jsonl"] = f"{json.dumps(row)}\n" * 2
            for quote in ("", '"'):
                lines = (
                    ",".join(quote + text + quote for text in cells)
                    for cells in (row, row.values())
                )
                files[f"{number}-{len(quote)}.csv"] = "\n".join(lines) + "\n"
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8")
        yield ["predict", path, folder / name, "-o", folder / f"{name}.scores"]
