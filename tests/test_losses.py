import numpy as np
import pytest

from ctrlr.data.block import Labels
from ctrlr.losses.base import value_and_grad_rows
from ctrlr.registry import LOSSES


def value_and_grad(name, margins, label):
    grads = np.empty((1, len(margins)))
    weight = np.array([2], np.float32)
    return value_and_grad_rows(
        LOSSES[name].function, margins[None], np.array([label]), weight, grads
    ), grads[0]


@pytest.mark.parametrize("name", LOSSES)
def test_grads_match_finite_differences(name):
    random = np.random.default_rng(0)
    outputs = 4 if LOSSES[name].multiclass else 1
    for _ in range(50):
        margins = random.normal(size=outputs) * 3
        label = (
            random.normal()
            if LOSSES[name].labels is Labels.REAL
            else float(random.integers(max(2, outputs)))
        )
        numeric = [
            (
                value_and_grad(name, margins + step, label)[0]
                - value_and_grad(name, margins - step, label)[0]
            )
            / 2e-6
            for step in 1e-6 * np.eye(outputs)
        ]
        assert value_and_grad(name, margins, label)[1] == pytest.approx(numeric, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "margins", "label", "value"),
    [
        ("logistic", [0.0], 1.0, np.log(2)),
        ("logistic", [800.0], 0.0, 800),
        ("hinge", [0.25], 1.0, 0.75),
        ("perceptron", [0.25], 0.0, 0.25),
        ("squared", [1.0], 4.0, 4.5),
        ("softmax", [900.0, 0.0], 1.0, 900),
    ],
)
def test_values(name, margins, label, value):
    assert value_and_grad(name, np.array(margins), label)[0] == pytest.approx(2 * value)
