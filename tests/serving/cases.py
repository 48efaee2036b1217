"""Synthetic logs and models on which every way to score must agree.

A new model, optimizer or loss is tried by itself. For a new way to encode a column, add the column
to `CELLS` and its flags to `ENCODINGS`.
"""

import csv
import random

import numpy as np

from ctrlr.registry import LOSSES, MODELS, OPTIMIZERS

# For each column, its cells: as the log has each, and then other values that mean the same.
CELLS = {
    "site": [(f"site{n}",) for n in range(6)] + [("", None, float("nan")), (" padded ",)],
    "ad": [("7", 7, 7.0), ("-12", -12), ("0.25", 0.25), ("true", True), ("北京",), ("a&b\\c",),
           ("18446744073709551615", 2**64 - 1), ("Shoes, red",), ("x" * 300,), ("007",)],
    "price": [("", None), ("0", 0, "0.0"), ("260", 260, 260.0, " 260 ", "2.6e2"), ("0.3", 0.3),
              ("-3", -3), ("1e30", 1e30), ("NA", " na"), ("1234567", 1234567)],
    "bid": [("", None), ("0", 0), ("0.5", 0.5), ("-1.25", -1.25), ("2", 2, 2.0), ("NA",)],
    "tags": [("", None, []), ("w", ["w"]), ("w;x", "x, w;w", ["w", "x"]), ("3|y", [3, "y"]),
             (";".join(map(str, range(90))),), ("7", 7)],
    "topics": [("", None), ("cars:0.5",), ("cars:2;news", ["cars:2", "news"]), ("a:b:-1",)],
    "age": [("", None), ("0", 0), ("18", 18, 18.0), ("33.5", 33.5), ("70", 70)],
    "user": [("3", 3, 3.0, "3.0"), ("true", True, "True"), ("12", 12), ("u1",)],
    "when": [(f"2024-03-{n + 1:02} {3 * n:02}:30:00",) for n in range(8)] + [("", None)],
    "unread": [("anything", {"at": ["all"]})],
}  # fmt: skip
NEW = {"site": [("new",)], "ad": [("99", 99)], "price": [("77", 77)], "tags": [("new;w",)]}

_KINDS = (
    "--label click --drop unread --numeric price --real bid --missing NA --time when --whole user "
    "--cross site,ad --cross when,price,site"
)
_TAGS = "--multi tags,topics"
ENCODINGS = {
    "hashed": f"{_KINDS} {_TAGS}",
    "colliding": f"{_KINDS} {_TAGS} --hash-bits 5",
    "one_hot": f"{_KINDS} {_TAGS} --one-hot --min-count 3",
    "learned": f"{_KINDS} {_TAGS} --quantiles age,bid --counts site,ad,user",
    "weighted_tags": f"{_KINDS} --multi tags --weighted-tags topics --cross site,tags",
}
_NEEDS = {"exact": "--loss squared"}
TRAININGS = {
    **{name: f"--model {name}" for name in MODELS},
    **{name: f"--optimizer {name} {_NEEDS.get(name, '')}" for name in OPTIMIZERS},
    **{name: f"--loss {name}" for name in LOSSES},
    # With weak decay, or the vectors would be too short to matter.
    **{
        name: f"--model {name} --factor-l2-sum 0.1 --factor-lr 0.2 --lr 0.1 --epochs 3"
        for name in MODELS
        if MODELS[name].has_embeddings
    },
    "dcn": "--model dcn --lr 0.1 --epochs 3",  # its crosses would explode at such rates
    "sparse": "--optimizer ftrl --l1 0.005",
    "no_bias": "--no-bias",
    "sampled": "--keep-negatives 0.5",
    "platt": "--keep-negatives 0.5 --epochs 3",
    "isotonic": "--epochs 3",
}


def random_rows(count, seed, new=False):
    """Rows of cells, each a tuple as in `CELLS`."""
    generator = random.Random(seed)
    choices = {name: cells + NEW.get(name, []) * new for name, cells in CELLS.items()}
    return [{name: generator.choice(choices[name]) for name in CELLS} for _ in range(count)]


def as_text(row):
    return {name: cell[0] for name, cell in row.items()}


def as_values(row, generator):
    """In any order, and with any of each cell's values."""
    return {name: generator.choice(row[name]) for name in generator.sample(list(row), len(row))}


def write_log(path, rows, classes=2):
    generator = random.Random(0)
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["click", *CELLS])
        writer.writeheader()
        for row in map(as_text, rows):
            usual = (len(row["ad"]) + len(row["tags"]) * (row["site"] < "site3")) % classes
            label = usual if generator.random() < 0.7 else generator.randrange(classes)
            writer.writerow({"click": label, **row})


def train(ctrlr, training="linear", encoding="hashed", path="model.ctrlr"):
    write_log("train.csv", random_rows(500, 0), 3 if training == "softmax" else 2)
    flags = f"{TRAININGS[training]} {ENCODINGS[encoding]} --threads 1"
    ctrlr("train", "train.csv", *flags.split(), "-o", path)
    if training in ("platt", "isotonic"):
        write_log("held_out.csv", random_rows(500, 99))
        ctrlr("calibrate", path, "held_out.csv", "--method", training, "-o", path)
    return path


def predicted(ctrlr, model, rows):
    write_log("rows.csv", rows)
    return np.loadtxt(ctrlr("predict", model, "rows.csv", "--threads", 1).out.splitlines())


def auctions(seed, count=12):
    """Contexts with their candidates. Any columns may be a candidate's own, or be in both."""
    generator = random.Random(seed)
    for number in range(count):
        context, *others = random_rows(generator.choice([2, 3, 6, 40]), seed + number, new=True)
        own = generator.sample(list(CELLS), generator.randrange(len(CELLS) + 1))
        overlaid = number % 3 == 0
        candidates = [
            {name: row[name] for name in own if not overlaid or generator.random() < 0.6}
            for row in others
        ]
        yield {name: context[name] for name in CELLS if overlaid or name not in own}, candidates
