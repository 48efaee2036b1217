"""Untuned ctrlr against its peers on real LibSVM sets: AUC / log loss on each test part.

FOLDER holds NAME.train.svm, NAME.valid.svm and NAME.test.svm for each set, plain or gzipped.

  python scripts/compare_accuracy.py FOLDER
"""

import argparse
import gzip
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from bench.contestants import (
    Contestant,
    ctrlr_model,
    liblinear_model,
    sklearn_model,
    vw_model,
    xlearn_model,
)
from bench.processes import Failed, run
from bench.results import environment, markdown_table
from bench.workspace import Workspace

COSTS = (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3)


def figures(contestant: Contestant) -> dict[str, float]:
    run(contestant.commands[0])
    return dict(contestant.judge())


def line_up(
    work: Workspace, train: Path, valid: Path, test: Path
) -> Iterator[tuple[str, Contestant]]:
    for model in ("linear", "fm", "dnn"):
        flags = ["--model", model, "--valid", valid]
        yield f"ctrlr {model}, --valid", ctrlr_model(work, train, test, *flags)
    yield "ctrlr bayes, one pass", ctrlr_model(work, train, test, "--optimizer", "bayes")

    def liblinear(cost: float, judged_on: Path) -> Contestant:
        return liblinear_model(work, train, judged_on, "-B", 1, "-c", cost)

    best = min(COSTS, key=lambda cost: figures(liblinear(cost, valid))["log_loss"])
    yield f"LIBLINEAR, the best of {len(COSTS)} values of C", liblinear(best, test)
    yield "Vowpal Wabbit, one pass", vw_model(work, ["-d", work.for_vw(train)], work.for_vw(test))
    yield "scikit-learn SGDClassifier", sklearn_model(work, train, test)
    yield "xLearn FM, k = 8, early stopping", xlearn_model(work, "fm", train, test, 50, valid)


def plain_copy(work: Workspace, folder: Path, name: str) -> Path:
    """Peers read no archives, and xLearn writes beside its input."""
    plain = folder / name
    with (
        open(plain, "rb") if plain.exists() else gzip.open(f"{plain}.gz") as source,
        open(work.scratch / name, "wb") as copy,
    ):
        shutil.copyfileobj(source, copy)
    return work.scratch / name


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: every set in FOLDER")
    parser.add_argument("--work", type=Path, default=Path("bench"), help="default: bench")
    arguments = parser.parse_args()
    found = {path.name.partition(".valid")[0] for path in arguments.folder.glob("*.valid.svm*")}
    names = arguments.names or sorted(found)
    if not names or not found.issuperset(names):
        parser.error(f"{arguments.folder} has no such set, with a NAME.valid.svm")

    work, rows = Workspace(arguments.work), {}
    for name in names:
        files = (f"{name}.{part}.svm" for part in ("train", "valid", "test"))
        parts = [plain_copy(work, arguments.folder, file) for file in files]
        for tool, contestant in line_up(work, *parts):
            cell = "{auc:.4f} / {log_loss:.4f}".format(**figures(contestant))
            rows.setdefault(tool, [tool]).append(cell)
            print(f"{name}: {tool}: {cell}", file=sys.stderr)
    print(markdown_table(["AUC / log loss", *names], list(rows.values())))
    print(f"Measured on {environment()}.")


if __name__ == "__main__":
    try:
        main()
    except Failed as error:
        sys.exit(str(error))
