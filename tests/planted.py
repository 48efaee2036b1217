"""Small synthetic rows whose clicks follow planted weights."""

import numpy as np

FIELDS, VALUES = 4, 30


def planted(rows, seed):
    """Each row's label, and its value in each field."""
    effects = np.random.default_rng(0).normal(size=(FIELDS, VALUES))
    random = np.random.default_rng(seed)
    values = random.integers(VALUES, size=(rows, FIELDS))
    margins = effects[np.arange(FIELDS), values].sum(axis=1) - 1
    return (random.random(rows) < 1 / (1 + np.exp(-margins))).astype(int), values


def libsvm_lines(rows, seed=1):
    labels, values = planted(rows, seed)
    indices = values + VALUES * np.arange(FIELDS)
    form = "%d" + " %d:1" * FIELDS + "\n"
    return [form % tuple(row) for row in np.column_stack([labels, indices]).tolist()]


def libsvm(rows, seed=1):
    return "".join(libsvm_lines(rows, seed))


def log(rows, seed=1):
    form = "%d" + ",v%d" * FIELDS + "\n"
    lines = (form % tuple(row) for row in np.column_stack(planted(rows, seed)).tolist())
    return "click,a,b,c,d\n" + "".join(lines)
