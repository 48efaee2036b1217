"""Networks on mini-batches: the row loop for the embeddings, and BLAS for the layers."""

import dataclasses
import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ctrlr.config.train import TrainOptions
from ctrlr.data.windows import Rows
from ctrlr.errors import UsageError
from ctrlr.losses.base import SIGMOID, GraphBuilder, loss_of, value_and_grad_rows
from ctrlr.models.base import NO_VARIANCES, EmbeddingSpec, OnnxParts, Steps
from ctrlr.models.embedding import Embedding
from ctrlr.models.fm import onnx_terms, pair_sum, partners, term
from ctrlr.models.linear import Linear, bind_linear
from ctrlr.models.loop import Row, Scratch, learn_rows, score_rows
from ctrlr.models.parameters import FrozenParameters, Layout, Parameters, padded
from ctrlr.optim.base import Candidate, Grid, descent_of
from ctrlr.optim.state import DescentOptimizer, OptimizerState, Step
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import compiled, f32, i64, kernel, u64
from ctrlr.runtime.lanes import LANES, broadcast, first_lanes, load, reduce_sum, store, where
from ctrlr.runtime.randomness import random_bits, random_fraction

DEFAULT_BATCH = 512
_SCORED_AT_ONCE = 256
_SMALLEST_SHARD = 128  # rows; fewer do not repay a thread
_FIRST_SHARD_SPARED = 0.125
_SUMMED_FACTORS = 32  # without fields, a row's features all share one sum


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


@compiled
class Deep(NamedTuple):
    """The input has a sum of x·v for each field, or one for the whole row if there are no fields.

    The dense layers come between `forward` and `backward`, a mini-batch at a time, so both
    work on a row of the batch's arrays.
    """

    table: Array
    width: int
    linear: Linear
    embedding: Embedding
    with_linear: bool
    with_pairs: bool
    input_size: int
    inputs: Array  # written by `forward`, unless it is empty
    input_gradients: Array  # read by `backward`; row weights are in them
    layer_margins: Array  # what the layers gave; read by `forward` if there are no inputs to write

    def forward(self, row: Row, scratch: Scratch) -> None:
        self.embedding.lookup(row, scratch)
        scratch.margins[0] = 0.0
        if self.with_linear:
            self.linear.forward(row, scratch)
        if self.with_pairs:
            scratch.margins[0] += pair_sum(self.embedding, row, scratch)
        if len(self.inputs) == 0:
            # The sparse part's gradient is taken anew for each row. Those of the batch's start
            # would all push the same way, and overshoot.
            scratch.margins[0] += self.layer_margins[row.position]
            return
        for part in range(0, self.input_size, LANES):
            store(self.inputs, row.position * self.input_size + part, broadcast(0.0))
        for entry in range(row.entries):
            place = self.place_of(row, entry)
            for part in range(0, self.embedding.size, LANES):
                pooled = load(self.inputs, place + part) + term(
                    self.embedding, scratch, entry, part
                )
                store(self.inputs, place + part, pooled)

    def backward(self, row: Row, weight: float, scratch: Scratch) -> None:
        if self.with_linear:
            self.linear.backward(row, weight, scratch)
        grad, size = f32(weight * scratch.grads[0]), self.embedding.size
        for entry in range(row.entries):
            place = self.place_of(row, entry)
            start = scratch.starts[u64(entry)] = (1 + entry) * size
            squares = broadcast(0.0)
            for part in range(0, size, LANES):
                direction = load(self.input_gradients, place + part)
                if self.with_pairs:
                    direction += grad * partners(self.embedding, scratch, entry, part)
                store(scratch.directions, start + part, direction)
                squares += direction * direction
            scratch.norms[u64(entry)] = reduce_sum(squares)
        self.embedding.update(row, scratch)

    def place_of(self, row: Row, entry: int) -> int:
        field = i64(row.fields[u64(entry)]) if self.input_size > self.embedding.size else 0
        return row.position * self.input_size + field * self.embedding.size


def _embed(
    model: Deep, rows: Rows, order: Array, clock: int, learning: bool, scratch: Scratch
) -> tuple[Array, Array]:
    """The first layer's inputs, and the margins that come from beside the layers."""
    inputs = np.empty((len(order), model.input_size), np.float32)
    margins = np.empty((len(order), 1))
    model = model._replace(inputs=inputs.reshape(-1))
    score_rows(model, rows, order, clock, learning, scratch, margins, NO_VARIANCES)
    return inputs, margins


class NetworkSteps(Steps):
    """Threads share each batch. Their gradients are then summed in a fixed order."""

    def __init__(self, parameters: Parameters, threads: int, spec: "NetworkSpec") -> None:
        super().__init__(parameters, threads)
        self._bind, self._network = spec.bind, spec.network(parameters)
        options, layout = parameters.options, parameters.layout
        if "dense" not in parameters.arrays:
            dense = np.zeros(dense_size(layout), np.float32)
            _fill_uniform(dense[: weight_count(layout)], options.seed)
            self._network.initialise(layers_in(dense, layout))
            parameters.arrays |= {"dense": dense, "dense_squares": np.zeros_like(dense)}
        self.grain = int(options.batch_size or DEFAULT_BATCH)
        self._shards = max(1, min(threads, self.grain // _SMALLEST_SHARD))
        self._gradients = np.zeros((self._shards, dense_size(layout)), np.float32)
        self._gradient_layers = [layers_in(each, layout) for each in self._gradients]
        self._layers = layers_in(parameters.arrays["dense"], layout)

    def learn(self, rows: Rows, order: Array, summed: float) -> float:
        parameters, loss = self._parameters, loss_of(self._parameters.options)
        if not parameters.steps:  # layers would take long to find a best constant far from 0
            first = order[: self.grain]
            weights = rows.weights[first].astype(np.float64)
            label_sum = float(rows.labels[first] @ weights)
            self._layers[-1].biases[:] = loss.initial_margin(label_sum, float(weights.sum()))
        model, size = self._bind(parameters), min(self.grain, len(order))
        scratches = [parameters.scratch_for(rows) for _ in range(self._shards)]
        model = model._replace(
            input_gradients=np.empty(size * model.input_size, np.float32),
            layer_margins=np.empty(size, np.float32),
        )
        propagated = threading.Semaphore(0)

        def run(shard: int, batch: Array) -> float:
            part = slice(*(self._cut(len(batch), place) for place in (shard, shard + 1)))
            scratch, gradients = scratches[shard], self._gradient_layers[shard]
            with np.errstate(all="ignore"):  # divergence shows in the loss
                try:
                    lost, outputs, deltas = self._propagate(model, rows, batch, part, scratch)
                finally:
                    propagated.release()
                ones = np.ones(len(deltas[0]), np.float32)
                for below, delta, gradient in zip(outputs, deltas, gradients, strict=False):
                    np.matmul(below.T, delta, out=gradient.weights)
                    np.matmul(ones, delta, out=gradient.biases)
            return lost

        with ThreadPoolExecutor(max(1, self._shards - 1)) as pool:
            for start in range(0, len(order), self.grain):
                batch = order[start : start + self.grain]
                others = [pool.submit(run, shard, batch) for shard in range(1, self._shards)]
                own = run(0, batch)
                for _ in range(self._shards):
                    propagated.acquire()
                # The embeddings learn here, while the other threads sum the layers' gradients.
                learn_rows(model, loss.function, rows, batch, parameters.clock, scratches[0], 0.0)
                summed += own + sum(other.result() for other in others)
                self._step_layers(len(batch))
                parameters.clock += len(batch)
        return summed

    def _cut(self, rows: int, shard: int) -> int:
        """Where a shard starts. The first is the shortest, since its thread has more to do."""
        before = max(0, shard - _FIRST_SHARD_SPARED)
        return int(rows * before / (self._shards - _FIRST_SHARD_SPARED))

    def _propagate(
        self, model: Deep, rows: Rows, batch: Array, part: slice, scratch: Scratch
    ) -> tuple[float, list[Array], list[Array]]:
        """Fill the model's gradients for a part of the batch. Returns its loss, and each layer's
        inputs and deltas."""
        parameters, options, order = self._parameters, self._parameters.options, batch[part]
        dropout = Dropout(options.dropout, options.seed, parameters.steps + part.start)
        inputs, margins = _embed(model, rows, order, parameters.clock, True, scratch)
        outputs = self._network.forward(self._layers, inputs, dropout if options.dropout else None)
        margins += outputs[-1]
        model.layer_margins[part] = outputs[-1][:, 0]
        loss, exact = loss_of(options).function, np.empty_like(margins)
        summed = value_and_grad_rows(loss, margins, rows.labels[order], rows.weights[order], exact)
        by_inputs = model.input_gradients.reshape(-1, model.input_size)[part]
        deltas = self._network.backward(self._layers, outputs, exact.astype(np.float32), by_inputs)
        return summed, outputs, deltas

    def _step_layers(self, rows: int) -> None:
        parameters, rates = self._parameters, self._parameters.rates
        # One step stands for the whole batch, in the gradient and so in the penalty too.
        l2 = min(rates.l2 * rows, 0.5 / rates.layer_lr)
        optimizer = descent_of(parameters.options).descent(rates.layer_lr, l2, lazy=False)
        dense, squares = parameters.arrays["dense"], parameters.arrays["dense_squares"]
        _descend(optimizer, dense, squares, self._gradients, weight_count(parameters.layout))


@kernel
def _descend(
    optimizer: DescentOptimizer, dense: Array, squares: Array, gradients: Array, penalised: int
) -> None:
    shards, size = gradients.shape
    for first in range(0, size, LANES):
        gradient = broadcast(0.0)
        for shard in range(shards):
            gradient += load(gradients, shard * size + first)
        state = OptimizerState(
            load(dense, first), load(squares, first), broadcast(0.0), broadcast(1.0)
        )
        step = Step(broadcast(0.0), where(first_lanes(penalised - first), 1.0, 0.0))
        keep, rate, after = optimizer.descend(state, gradient * gradient, step)
        store(dense, first, keep * state.weight - rate * gradient)
        store(squares, first, after.squares)


class NetworkSpec(EmbeddingSpec):
    options = EmbeddingSpec.options - {"bias"} | {
        "fields", "hidden", "layer_lr", "activation", "dropout",
    }  # fmt: skip
    has_layers = uses_fields = True
    has_pairs = False  # an FM's, on the same embeddings
    architecture = Mlp

    def check(self, options: TrainOptions) -> None:
        if options.batch_size == "all":
            raise UsageError("A network needs mini-batches: give --batch-size a number.")
        if not 1 <= len(options.hidden) <= 32:
            raise UsageError("--hidden needs from 1 to 32 widths, as in 128,64.")

    def pick_shape(self, options: TrainOptions, field_count: int, name: str) -> Candidate:
        if field_count or options.factors:
            return super().pick_shape(options, field_count, name)
        return {"factors": _SUMMED_FACTORS}

    def highest_factor_lr(self, options: TrainOptions) -> float:
        return 0.2 if options.fields else 0.1  # in one sum, all their steps add up

    def grid(self, options: TrainOptions) -> Grid:
        return super().grid(options) | {"factors": (8, 32)}

    def layout(self, options: TrainOptions) -> Layout:
        layout = super().layout(options)
        shapes = self.architecture(options, layout).shapes()
        return dataclasses.replace(layout, layer_shapes=tuple(shapes))

    def network(self, parameters: Parameters) -> Mlp:
        return self.architecture(parameters.options, parameters.layout)

    def bind(self, parameters: Parameters) -> Deep:
        linear, unset = bind_linear(parameters), parameters.storage[:0]
        shared = linear.table, linear.width, linear, self.embedding(parameters)
        beside = self.has_weights, self.has_pairs
        return Deep(*shared, *beside, parameters.layout.input_size, unset, unset, unset)

    def steps(self, parameters: Parameters, threads: int) -> Steps:
        return NetworkSteps(parameters, threads, self)

    def margins(self, parameters: Parameters, rows: Rows, variances: Array = NO_VARIANCES) -> Array:
        model, network = self.bind(parameters), self.network(parameters)
        order, scratch = np.arange(len(rows.labels), dtype=np.int32), parameters.scratch_for(rows)
        layers = layers_in(parameters.arrays["dense"], parameters.layout)
        margins = np.empty(len(order))
        for start in range(0, len(order), _SCORED_AT_ONCE):
            part = slice(start, start + _SCORED_AT_ONCE)
            inputs, beside = _embed(model, rows, order[part], parameters.clock, False, scratch)
            with np.errstate(all="ignore"):
                top = network.forward(layers, inputs)[-1]
            margins[part] = (beside + top)[:, 0]
        return margins

    def stored_arrays_fit(self, parameters: Parameters) -> bool:
        found = {name: (array.shape, array.dtype) for name, array in parameters.arrays.items()}
        wanted = (dense_size(parameters.layout),), np.dtype(np.float32)
        state = {} if isinstance(parameters, FrozenParameters) else {"dense_squares": wanted}
        return found == {"dense": wanted} | state

    def scoring_arrays(self, parameters: Parameters, new_slots: Array) -> dict[str, Array]:
        return {"dense": parameters.arrays["dense"]}

    def onnx(self, parts: OnnxParts) -> str:
        graph, parameters, terms = parts.graph, parts.parameters, parts.embedded()
        inputs = graph("Flatten", parts.by_field(terms)) if parts.in_field else graph.sum(terms, 1)
        layers = layers_in(parameters.arrays["dense"], parameters.layout)
        margins = self.network(parameters).onnx(graph, layers, inputs)
        if self.has_pairs:
            return graph("Sum", margins, *onnx_terms(parts, terms))
        return graph("Sum", margins, parts.linear()) if self.has_weights else margins
