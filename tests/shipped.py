"""Small synthetic data and trained models, for the tests of inspect, export and the API."""

import csv
import re
from pathlib import Path

import numpy as np

from ctrlr.metrics.calibration import Calibration
from ctrlr.persistence.model_file import load_model, save_model
from tests.rows import write_rows as write_as_given

FIELDS = 4
PLATT = Calibration("platt", slope=1.7, intercept=-0.4)
ISOTONIC = Calibration("isotonic", margins=(-3.0, -1.0, -0.9, 0.5), logits=(-4.0, -2.0, -1.0, 1.0))


def random_rows(count, seed, first=1, values_per_field=12):
    """Rows as lists of (field, index, value). A field has up to two entries, or none."""
    random = np.random.default_rng(seed)
    return [
        [
            (field, first + int(place) * FIELDS + field, float(random.choice([1, 1, 0.5, -2, 3])))
            for field in range(FIELDS)
            for place in random.choice(values_per_field, random.integers(3), replace=False)
        ]
        for _ in range(count)
    ]


def labels_for(rows, loss="logistic"):
    truth = np.array([sum(np.sin(index % 97) * x for _, index, x in row) for row in rows])
    truth += np.random.default_rng(len(rows)).normal(size=len(rows))
    if loss == "softmax":
        return np.array([-1, 2, 7])[np.digitize(truth, [-1, 1])]
    return truth.round(3) if loss == "squared" else (truth > 0.5).astype(int)


def write_rows(name, rows, labels=None, fielded=False):
    ascending = [sorted(row, key=lambda entry: entry[1]) for row in rows]
    return write_as_given(name, labels_for(rows) if labels is None else labels, ascending, fielded)


def train(ctrlr, flags="", calibration=None, fielded=False, first=1):
    """Write `model` and `test.svm`. Returns the latter's rows, in which some indices are new."""
    loss = re.search(r"--loss (\w+)|$", flags)[1] or "logistic"
    rows = random_rows(400, 1, first)
    write_rows("train.svm", rows, labels_for(rows, loss), fielded)
    ctrlr("train", "train.svm", *flags.split(), "-o", "model")
    if calibration is not None:
        model = load_model("model")
        model.calibration = calibration
        save_model(model, "model")
    rows = [*random_rows(60, 2, first, values_per_field=15), []]
    write_rows("test.svm", rows, labels_for(rows, loss), fielded)
    return rows


def predicted(ctrlr, *flags, data="test.svm", model="model"):
    return np.loadtxt(ctrlr("predict", model, data, *flags).out.splitlines())


def write_log(name, count, seed, sites=("a", "b", "c", "d")):
    """A CSV in which the first site is clicked most. Returns its rows as dicts."""
    random = np.random.default_rng(seed)
    rows = []
    for _ in range(count):
        site = int(random.integers(len(sites)))
        rows.append(
            {
                "click": str(int(random.random() < (0.9 if site == 0 else 0.2))),
                "site": sites[site],
                "ad": f"ad{random.zipf(1.5)}",
                "price": str(random.choice(["", "0", "260", "260.0", "-3", "0.3", "1e30", "19"])),
            }
        )
    with open(name, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return rows


def run_examples(page, containing=""):
    """Run the Python blocks of a page in docs/, in order, and return the names they define."""
    text = (Path(__file__).parents[1] / "docs" / page).read_text(encoding="utf-8")
    names = {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        if containing in block:
            exec(block, names)
    return names
