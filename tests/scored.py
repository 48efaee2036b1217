"""Scored rows for the tests of metrics."""

import numpy as np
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
