"""Synthetic rows for the tests of metrics, and of the commands that use them."""

import numpy as np
import pandas as pd
from hypothesis import strategies as st

_SCORES = st.sampled_from([0, 0.1, 0.25, 0.5, 1]) | st.floats(0, 1)
_WEIGHTS = st.sampled_from([0, 1, 2]) | st.floats(0.01, 100)


@st.composite
def click_rows(draw, weights=_WEIGHTS):
    """Labels of both classes, probabilities with ties, and weights or None."""
    first = [(label, draw(_SCORES), 1) for label in (0, 1)]
    rest = draw(st.lists(st.tuples(st.booleans(), _SCORES, weights), max_size=30))
    labels, scores, drawn = np.array(first + rest, float).T
    return labels, scores, drawn if draw(st.booleans()) else None


def simulated(random, rows):
    """Synthetic labels, and the true logits that they were drawn from."""
    margins = random.normal(-1, 1.2, rows)
    return (random.logistic(size=rows) < margins).astype(float), margins


def click_log(rows, seed=0):
    """Clicks that depend much on `ad`, a little on `site`, and not at all on `price`."""
    random = np.random.default_rng(seed)
    ads, sites = random.integers(0, 20, rows), random.integers(0, 3, rows)
    clicks = random.logistic(size=rows) < ads / 5 + sites / 5 - 3
    names, prices = np.array(["news", "games", "mail"])[sites], random.integers(1, 9, rows)
    return pd.DataFrame({"click": clicks * 1, "ad": ads, "site": names, "price": prices})


def libsvm_rows(rows, seed=0):
    """The labels of `click_log`, and its ads and prices as LibSVM text."""
    log = click_log(rows, seed)
    lines = (f"{row.click} {row.ad + 1}:1 {row.price + 100}:1\n" for row in log.itertuples())
    return log.click.to_numpy(), "".join(lines)


def predictions(ctrlr, *arguments):
    return np.array(ctrlr("predict", *arguments).out.split(), float)
