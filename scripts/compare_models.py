"""Train each kind of model on the same rows, and print their AUC, log loss, time and memory.

Each learns with its defaults, stops early on the validation part, and is judged on the test part.

  python scripts/compare_models.py --config criteo train.txt     # a log, split and encoded first
  python scripts/compare_models.py --parts train.ffm valid.ffm test.ffm
  python scripts/compare_models.py --synth 4000000               # with the best possible figures
"""

import argparse
import sys
from pathlib import Path

from bench.processes import Failed, ctrlr, run
from bench.results import environment, markdown_table, megabytes
from bench.workspace import Workspace

MODELS = ("linear", "fm", "ffm", "dnn", "deepfm", "dcn")


def prepared(work: Workspace, logs: list[str], config: str) -> list[Path]:
    """The log's three parts as libffm, encoded by what the training part alone shows."""
    split = run(ctrlr("split", *logs, "--config", config, "-o", work.scratch, "--json")).json
    encoded = [work.scratch / f"{name}.ffm" for name in split["parts"]]
    for part, output in zip(split["parts"].values(), encoded, strict=True):
        fitted = ["--encoder", f"{encoded[0]}.json"]
        encoding = ["--config", config] if output == encoded[0] else fitted
        run(ctrlr("encode", part["path"], *encoding, "--format", "ffm", "-o", output))
    return encoded


def figures(found: dict[str, float | None]) -> list[str]:
    return ["" if found[key] is None else f"{found[key]:.4f}" for key in ("auc", "log_loss")]


def trained_row(work: Workspace, model: str, train: Path, valid: Path, test: Path) -> list[str]:
    path = work.scratch / "model.ctrlr"
    done = run(ctrlr("train", train, "--valid", valid, "--model", model, "-o", path, "--json"))
    judged = run(ctrlr("eval", path, test, "--json")).json
    cost = [str(len(done.json["epochs"])), f"{done.seconds:.1f} s", megabytes(done.peak_bytes)]
    return [model, *figures(judged), *cost]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("logs", nargs="*", metavar="LOG")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--config", help="how to split and encode the logs: a file or a name")
    source.add_argument("--parts", nargs=3, type=Path, metavar=("TRAIN", "VALID", "TEST"))
    source.add_argument("--synth", type=int, metavar="ROWS", help="synthetic training rows")
    parser.add_argument("--hash-bits", type=int, default=22, help="for --synth; default: 22")
    parser.add_argument("--models", default=",".join(MODELS), help="default: all")
    parser.add_argument("--work", type=Path, default=Path("bench"), help="default: bench")
    arguments = parser.parse_args()
    if bool(arguments.logs) != bool(arguments.config):
        parser.error("logs and --config go together")

    work, parts, best = Workspace(arguments.work), arguments.parts, []
    if arguments.config:
        parts = prepared(work, arguments.logs, arguments.config)
    elif count := arguments.synth:
        form = ("ffm", arguments.hash_bits)
        held_out = [work.held_out(count, *form, seed=seed) for seed in (2, 1)]
        parts = [work.synth(count, *form), *held_out]
        best = [["true probabilities", *figures(work.truth(parts[2])), "", "", ""]]
    rows = []
    for model in arguments.models.split(","):
        try:
            trained_row(work, model, *[work.synth(200, "ffm")] * 3)  # compiling is not timed
            rows.append(trained_row(work, model, *parts))
            print("  ".join(rows[-1]), file=sys.stderr)
        except Failed as error:  # as ffm does on rows without fields
            print(f"{model} was left out: {error}", file=sys.stderr)
    print(markdown_table(["model", "AUC", "log loss", "epochs", "time", "memory"], rows + best))
    print(f"Measured on {'synthetic rows; ' * bool(best)}{environment()}.")
    return 0 if rows else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failed as error:
        sys.exit(str(error))
