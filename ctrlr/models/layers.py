"""The dense half of a network, on mini-batches through BLAS."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from ctrlr.config.train import TrainOptions
from ctrlr.losses.links import SIGMOID, GraphBuilder
from ctrlr.models.layout import Layout, padded
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import f32, i64, kernel, u64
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


def new_dense(network: "Mlp", layout: Layout, seed: int) -> Array:
    dense = np.zeros(dense_size(layout), np.float32)
    _fill_uniform(dense[: weight_count(layout)], seed)
    network.initialise(layers_in(dense, layout))
    return dense


class Mlp:
    """A multilayer perceptron: the shapes of its layers, and the passes through them.

    It holds no weights. Another architecture is a subclass, in which each learned part is still a
    `Layer`, and the last one gives the margin.
    """

    def __init__(self, options: TrainOptions, layout: Layout) -> None:
        self.options, self.width = options, layout.input_size
        self._layout = layout

    @property
    def unpadded(self) -> Array:
        """Which of the inputs are not the embeddings' padding."""
        return np.arange(self.width) % self._layout.vector_size < self._layout.factors

    def shapes(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise((self.width, *self.options.hidden, 1)))

    def initialise(self, layers: list[Layer]) -> None:
        """Scale weights that are uniform in ±1, to keep the signal's variance (He et al. 2015)."""
        gain = 6.0 if self.options.activation == "relu" else 48.0
        for layer in layers:
            square = (3.0 if layer is layers[-1] else gain) / len(layer.weights)
            layer.weights[:] *= math.sqrt(square)
        # Zeros here keep the embeddings' padding at zero, and that in turn keeps these at zero.
        layers[0].weights[~self.unpadded] = 0

    def forward(
        self, layers: list[Layer], inputs: Array, dropout: Dropout | None = None
    ) -> list[Array]:
        """The input of each layer, then anything else that `backward` needs, and last the
        margins, as [rows, 1]."""
        outputs = [inputs]
        for depth, layer in enumerate(layers):
            units = outputs[-1] @ layer.weights
            if layer is layers[-1]:
                units += layer.biases
            elif self.options.activation == "relu":
                _relu(units, layer.biases)
            else:
                units = 0.5 + 0.5 * np.tanh(0.5 * (units + layer.biases))
            if dropout is not None and layer is not layers[-1]:
                _drop(units, dropout, depth)
            outputs.append(units)
        return outputs

    def backward(
        self, layers: list[Layer], outputs: list[Array], grads: Array, by_inputs: Array
    ) -> list[Array]:
        """Given the loss's gradient by the margins, return that by each layer's units before
        their activation, and write that by the inputs."""
        deltas, dropped = [grads], self.options.dropout
        for layer, below in zip(layers[:0:-1], outputs[-2:0:-1], strict=True):
            above = deltas[0]
            # BLAS is slow at an outer product.
            delta = above * layer.weights.T if above.shape[1] == 1 else above @ layer.weights.T
            # A dropped unit is 0, and so is its derivative by either formula.
            if self.options.activation == "relu":
                _through_relu(delta.reshape(-1), below.reshape(-1), 1 / (1 - dropped))
            else:
                delta *= below * (1 - (1 - dropped) * below)
            deltas.insert(0, delta)
        np.matmul(deltas[0], layers[0].weights.T, out=by_inputs)
        return deltas

    def onnx(self, graph: GraphBuilder, layers: list[Layer], inputs: str) -> str:
        """The margins, for inputs without their padding."""
        first, *rest = layers
        units = graph("Gemm", inputs, first.weights[self.unpadded], first.biases)
        relu = self.options.activation == "relu"
        for layer in rest:
            units = graph("Relu", units) if relu else SIGMOID.onnx(graph, units)
            units = graph("Gemm", units, layer.weights, layer.biases)
        return units


def sum_gradients(outputs: list[Array], deltas: list[Array], gradients: list[Layer]) -> None:
    """Write each layer's gradient, summed over the rows."""
    ones = np.ones(len(deltas[0]), np.float32)
    for below, delta, gradient in zip(outputs, deltas, gradients, strict=False):
        np.matmul(below.T, delta, out=gradient.weights)
        np.matmul(ones, delta, out=gradient.biases)


@kernel
def _relu(units: Array, biases: Array) -> None:
    for row in range(units.shape[0]):
        for unit in range(units.shape[1]):
            units[row, unit] = max(units[row, unit] + biases[unit], f32(0))


@kernel
def _through_relu(deltas: Array, units: Array, gain: float) -> None:
    for place in range(len(deltas)):
        deltas[place] *= f32(gain) if units[place] > 0 else f32(0)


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
