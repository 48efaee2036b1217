"""The dense half of a network, on mini-batches through BLAS."""

import math
from typing import NamedTuple

import numpy as np

from ctrlr.models.layout import Layout, padded
from ctrlr.runtime.jit import Array, i64, kernel, u64
from ctrlr.runtime.lanes import LANES
from ctrlr.runtime.randomness import random_bits, random_fraction


class Layer(NamedTuple):
    weights: Array  # [inputs, outputs]
    biases: Array


class Dropout(NamedTuple):
    share: float
    seed: int
    first_step: int  # of the batch's first row


def weight_count(layout: Layout) -> int:
    return sum(inputs * outputs for inputs, outputs in layout.layer_shapes)


def dense_size(layout: Layout) -> int:
    return padded(weight_count(layout) + sum(shape[1] for shape in layout.layer_shapes), LANES)


def layers_in(dense: Array, layout: Layout) -> list[Layer]:
    """Views of one flat array, which holds every layer's weights and then every layer's biases."""
    layers = []
    weights, biases = 0, weight_count(layout)
    for inputs, outputs in layout.layer_shapes:
        matrix = dense[weights : weights + inputs * outputs].reshape(inputs, outputs)
        layers.append(Layer(matrix, dense[biases : biases + outputs]))
        weights, biases = weights + inputs * outputs, biases + outputs
    return layers


def new_dense(layout: Layout, activation: str, seed: int) -> Array:
    """Uniform weights that keep the signal's variance from layer to layer (He et al. 2015)."""
    dense = np.zeros(dense_size(layout), np.float32)
    _fill_uniform(dense[: weight_count(layout)], seed)
    gain = 6.0 if activation == "relu" else 48.0
    layers = layers_in(dense, layout)
    for layer in layers:
        layer.weights[:] *= math.sqrt((3.0 if layer is layers[-1] else gain) / len(layer.weights))
    # Zeros here keep the embeddings' padding at zero, and that in turn keeps these at zero.
    first = layers[0].weights
    first.reshape(-1, layout.vector_size, first.shape[1])[:, layout.factors :] = 0
    return dense


def forward(
    layers: list[Layer], inputs: Array, activation: str, dropout: Dropout | None = None
) -> list[Array]:
    """The input of each layer, and last the margins, as [rows, 1]."""
    outputs = [inputs]
    for depth, layer in enumerate(layers):
        units = outputs[-1] @ layer.weights
        units += layer.biases
        if layer is not layers[-1]:
            if activation == "relu":
                np.maximum(units, 0, out=units)
            else:
                np.tanh(np.multiply(units, 0.5, out=units), out=units)
                np.multiply(np.add(units, 1, out=units), 0.5, out=units)
            if dropout is not None:
                _drop(units, dropout, depth)
        outputs.append(units)
    return outputs


def backward(
    layers: list[Layer],
    outputs: list[Array],
    slopes: Array,
    activation: str,
    dropped: float,
    gradients: list[Layer],
    input_gradients: Array,
) -> None:
    """Write the gradients, summed over the rows, from the loss's slopes as [rows, 1]."""
    above = slopes
    for depth in range(len(layers) - 1, -1, -1):
        below, weights = outputs[depth], layers[depth].weights
        np.matmul(below.T, above, out=gradients[depth].weights)
        np.sum(above, axis=0, out=gradients[depth].biases)
        if depth == 0:
            np.matmul(above, weights.T, out=input_gradients)
            return
        # BLAS is slow at an outer product.
        above = above * weights.T if above.shape[1] == 1 else above @ weights.T
        # A dropped unit is 0, and so is its derivative by either formula.
        if activation == "relu":
            above *= below > 0
            if dropped:
                above /= 1 - dropped
        else:
            above *= below * (1 - (1 - dropped) * below)


@kernel
def _fill_uniform(numbers: Array, seed: int) -> None:
    for place in range(len(numbers)):
        numbers[place] = 2 * random_fraction(seed, place) - 1


@kernel
def _drop(units: Array, dropout: Dropout, depth: int) -> None:
    below = i64(dropout.share * 2.0**32)
    kept = 1 / (1 - dropout.share)
    for row in range(units.shape[0]):
        stream = random_bits(random_bits(dropout.seed, depth), dropout.first_step + row)
        for unit in range(units.shape[1]):
            units[row, unit] *= kept * (i64(random_bits(stream, unit) >> u64(32)) >= below)
