"""The label, weight and impressions of a table's rows."""

from typing import NamedTuple

import numpy as np

from ctrlr.data.block import Labels
from ctrlr.errors import quoted
from ctrlr.io.labels import as_labels
from ctrlr.io.tables.batch import Batch, places_among
from ctrlr.io.tables.numbers import explain_number, read_numbers
from ctrlr.runtime.arrays import Array

_NO_AND_YES = ("false", "true", "no", "yes", "f", "t", "n", "y")


class Outcomes(NamedTuple):
    """Rows to learn from. With impressions, a table's row gives two, one or none."""

    rows: Array
    labels: Array
    weights: Array | None


def read_labels(batch: Batch, name: str, kind: Labels, positive_label: str | None = None) -> Array:
    """float64, with NaN for a cell that is no label of this kind."""
    labels: Array = read_numbers(batch, [name])[0]
    empty, words = np.isnan(labels), np.isinf(labels)
    if positive_label is not None and kind is Labels.BINARY:
        word = positive_label.strip().lower()
        try:
            number = _NO_AND_YES.index(word, 0, 2) if word.isalpha() else float(word)
        except ValueError:
            number = np.nan
        clicks = (labels == number) & ~words
        if words.any():
            # true and 1 are one label, as a column changes its type between formats.
            same = _NO_AND_YES[int(number)] if number in (0, 1) else word
            clicks |= places_among(batch.columns[name], [word, same]) >= 0
        return np.where(empty, np.nan, clicks)
    if words.any():
        places = places_among(batch.columns[name], _NO_AND_YES)[words]
        labels[words] = np.where(places < 0, np.nan, places % 2)
    return as_labels(labels, kind)


def explain_label(name: str, cell: str, kind: Labels) -> str:
    if not cell.strip():
        return f"the label {quoted(name)} is empty."
    if cell.strip().casefold() == name.casefold():
        return "the header is repeated here. Pass the files themselves, not joined into one."
    if kind is Labels.CLASS:
        return f"the class label {quoted(cell)} is not a whole number below 2^53."
    if kind is Labels.BINARY:
        return (
            f"the label {quoted(cell)} is none of 1, 0, -1, true, false, yes and no. Say which "
            "label is a click with --positive-label, or use --impressions if labels count clicks."
        )
    return (
        explain_number(name, cell) + " If labels are words, name a click's with --positive-label."
    )


def explain_amount(name: str, cell: str) -> str:
    if not cell.strip():
        return f"the column {quoted(name)} is empty, and needs a number."
    if cell.strip().startswith("-"):
        return f"{quoted(cell)} in the column {quoted(name)} must not be negative."
    return explain_number(name, cell)


def per_impression(rows: Array, clicks: Array, impressions: Array, weights: Array) -> Outcomes:
    """Each row as a click and a non-click, weighted by how many there were of each."""
    counts = np.stack([clicks, impressions - clicks], axis=1).reshape(-1)
    present = counts > 0
    return Outcomes(
        np.repeat(rows, 2)[present],
        np.tile([1.0, 0.0], len(rows))[present],
        (counts * np.repeat(weights, 2))[present].astype(np.float32),
    )
