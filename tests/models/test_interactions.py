"""FM, FFM and the networks against their definitions, finite differences and PyTorch."""

import functools
import itertools

import numpy as np
import pytest

from ctrlr.models.loop import VECTOR_START
from ctrlr.models.network import layers_in
from tests.rows import by_index, click_rows, fit, log_loss, margins, write_rows

WIDTH = 30
SHAPES = [
    ({"model": "fm", "factors": 3}, False),
    ({"model": "fm", "factors": 20}, False),
    ({"model": "ffm", "factors": 2}, True),
    ({"model": "ffm", "factors": 7}, True),
    ({"model": "dnn", "factors": 5, "hidden": (10, 8)}, True),
    ({"model": "dnn", "factors": 9, "hidden": (6,), "activation": "sigmoid"}, False),
    ({"model": "deepfm", "factors": 3, "hidden": (5,), "activation": "sigmoid"}, True),
    ({"model": "deepfm", "factors": 8, "hidden": (5, 3)}, False),
    ({"model": "dcn", "factors": 3, "hidden": (5,), "cross_layers": 3, "cross_rank": 2}, True),
    ({"model": "dcn", "factors": 8, "hidden": (4, 3), "cross_layers": 1}, False),
]


def shaken(options, with_fields):
    """A model whose every weight matters, and rows with several entries in a field."""
    labels, rows = click_rows(40, fields=9, values=3, real=True)
    rows = [[(f % 3, i, x) for f, i, x in row[: 9 - place % 9]] for place, row in enumerate(rows)]
    path = write_rows("rows", labels, rows, with_fields)
    model = fit(path, optimizer="sgd", lr=0.01, l2=0, **options)
    parameters, random = model.parameters, np.random.default_rng(0)
    vectors = parameters.table[:, VECTOR_START:]
    vectors += random.normal(0, 0.3, vectors.shape) * (vectors != 0)
    for array in parameters.arrays.values():
        array += random.normal(0, 0.1, array.shape) * (array != 0)
    return model, path, labels, rows


def numbers_of(model):
    parameters = model.parameters
    weights = parameters.weights()[:, 0].astype(float)
    numbers = {
        "bias": weights[1:2],
        "weights": by_index(model, weights, WIDTH),
        "vectors": by_index(model, parameters.vectors(), WIDTH),
    }
    if "dense" in parameters.arrays:
        numbers["dense"] = parameters.arrays["dense"].astype(float)
    return numbers


def by_definition(model, numbers, row):
    layout, vectors = model.parameters.layout, numbers["vectors"]
    margin = 0.0
    if model.options.model != "dnn":
        margin = numbers["bias"][0] + sum(numbers["weights"][i] * x for _, i, x in row)
    if model.options.model not in ("dnn", "dcn"):
        for (f, i, x), (g, j, z) in itertools.combinations(row, 2):
            f, g = (f, g) if model.options.model == "ffm" else (0, 0)
            margin += vectors[i, g] @ vectors[j, f] * x * z
    if "dense" in numbers:
        units = np.zeros((max(1, layout.field_count), layout.vector_size))
        for f, i, x in row:
            units[f if layout.field_count else 0, : layout.factors] += x * vectors[i, 0]
        *hidden, last = layers_in(numbers["dense"], layout)
        units = crossed = units.ravel()
        if model.options.model == "dcn":
            for _ in range(model.options.cross_layers):
                (v, c), (u, b), *hidden = hidden
                crossed = units * ((crossed @ v + c) @ u + b) + crossed
            readout, *hidden = hidden
            margin += (crossed @ readout.weights + readout.biases)[0]
        for layer in hidden:
            units = units @ layer.weights + layer.biases
            relu = model.options.activation == "relu"
            units = np.maximum(units, 0) if relu else 1 / (1 + np.exp(-units))
        margin += (units @ last.weights + last.biases)[0]
    return margin


@pytest.mark.parametrize(("options", "with_fields"), SHAPES)
def test_scores_match_the_definition(options, with_fields):
    model, path, _, rows = shaken(options, with_fields)
    scores, numbers = margins(model, path), numbers_of(model)
    assert scores == pytest.approx([by_definition(model, numbers, r) for r in rows], abs=2e-5)


@pytest.mark.parametrize(("options", "with_fields"), SHAPES)
def test_a_step_follows_the_gradient_by_finite_differences(options, with_fields):
    model, _, labels, rows = shaken(options, with_fields)
    before = numbers_of(model)
    fit(
        write_rows("one", labels[:1], rows[:1], with_fields),
        resumed=model,
        lr=0.5,
        **({"layer_lr": 0.5} if "hidden" in options else {}),
    )
    after = numbers_of(model)
    for name, numbers in before.items():
        gradient = np.zeros_like(numbers)
        for place in np.ndindex(numbers.shape):
            for step in (1e-6, -1e-6):
                numbers[place] += step
                gradient[place] += (
                    log_loss(labels[0], by_definition(model, before, rows[0])) / step / 2
                )
                numbers[place] -= step
        assert (numbers - after[name]) / 0.5 == pytest.approx(gradient, abs=2e-5), name
    assert np.abs(before["vectors"] - after["vectors"]).max() > 1e-4


@pytest.mark.parametrize("activation", ["relu", "sigmoid"])
def test_a_batch_matches_pytorch_forward_and_backward(activation):
    torch = pytest.importorskip("torch")

    def perceptron(units, layers):
        for depth, layer in enumerate(layers):
            units = torch.addmm(
                layer.biases, getattr(torch, activation)(units) if depth else units, layer.weights
            )
        return units

    options = {"model": "dnn", "factors": 8, "hidden": (16, 8), "activation": activation}
    assert_matches_pytorch(torch, options, perceptron)


def test_a_batch_of_dcn_matches_pytorch_forward_and_backward():
    torch = pytest.importorskip("torch")

    def deep_and_cross(first, layers):
        *crosses, readout, hidden, last = [
            functools.partial(torch.nn.functional.linear, weight=weights.T, bias=biases)
            for weights, biases in layers
        ]
        crossed = first
        for down, up in zip(crosses[::2], crosses[1::2], strict=True):
            crossed = torch.addcmul(crossed, first, up(down(crossed)))
        return readout(crossed) + last(hidden(first).relu())

    options = {"model": "dcn", "factors": 8, "hidden": (16,), "cross_rank": 5}
    assert_matches_pytorch(torch, options, deep_and_cross)


def assert_matches_pytorch(torch, options, network):
    model, path, labels, rows = shaken(options, with_fields=True)
    layout, before = model.parameters.layout, numbers_of(model)
    vectors, dense = (torch.tensor(before[n], requires_grad=True) for n in ("vectors", "dense"))
    pooling = np.zeros((len(rows), 3, WIDTH))
    for place, row in enumerate(rows):
        for field, index, value in row:
            pooling[place, field, index] = value
    inputs = (torch.tensor(pooling) @ vectors[:, 0]).reshape(len(rows), -1)
    linear = torch.tensor(pooling.sum(1) @ before["weights"] + before["bias"])
    scores = linear + network(inputs, layers_in(dense, layout))[:, 0]
    assert margins(model, path) == pytest.approx(scores.detach().numpy(), abs=2e-5)
    targets = torch.tensor(labels, dtype=torch.float64)
    loss = torch.nn.functional.binary_cross_entropy_with_logits
    loss(scores, targets, reduction="sum").backward()
    after = numbers_of(fit(path, resumed=model, lr=0.1, layer_lr=0.1))
    for name, tensor in (("vectors", vectors), ("dense", dense)):
        assert (before[name] - after[name]) / 0.1 == pytest.approx(tensor.grad.numpy(), abs=1e-4)


def test_lazy_decay_reaches_idle_vectors(write):
    settings = {"model": "fm", "optimizer": "sgd", "lr": 0.1, "l2": 0.5, "shuffle": False}
    model = fit(write("first", "1 1:1 2:1\n"), **settings)
    before = model.parameters.copy().vectors()[2]
    fit(write("more", "0 3:1\n" * 3), resumed=model)
    assert model.parameters.vectors()[2] == pytest.approx(before * 0.95**3, rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"model": "fm"},
        {"model": "ffm"},
        {"model": "dnn"},
        {"model": "dnn", "dropout": 0.2},
        {"model": "deepfm"},
        {"model": "dcn"},
        {"model": "dcn", "dropout": 0.2, "threads": 2},
    ],
    ids=str,
)
def test_untuned_models_find_pairs_that_a_linear_one_cannot(options):
    train = write_rows("train", *click_rows(12_000, 0, pairwise=0.6), with_fields=True)
    labels, rows = click_rows(2000, 1, pairwise=0.6)
    valid = write_rows("valid", labels, rows, with_fields=True)
    losses = [
        log_loss(labels, margins(fit(train, valid, epochs=6, **o), valid)) for o in ({}, options)
    ]
    assert losses[1] < losses[0] - 0.05


def test_fields_are_asked_for_by_name(ctrlr, write):
    plain, fielded = write("plain", "1 1:1\n0 2:1\n"), write("fielded", "1 0:1:1\n0 1:2:1\n")
    assert "--format ffm" in ctrlr("train", plain, "--model", "ffm", "-o", "m", status=1).err
    ctrlr("train", fielded, "--model", "ffm", "-o", "m")
    assert "needs fields" in ctrlr("predict", "m", plain, status=1).err
    assert "--fields 8" in ctrlr("predict", "m", write("wider", "1 7:1:1\n"), status=1).err


def test_a_table_that_cannot_fit_is_refused_with_its_size(ctrlr, write):
    rows = write("rows", "1 " + " ".join(f"60000:{index}:1" for index in range(5000)) + "\n0\n")
    error = ctrlr("train", rows, "--model", "ffm", "--factors", 4000, "-o", "m", status=1).err
    assert "5,000 features needs 4.4 TiB" in error and "--factors" in error
