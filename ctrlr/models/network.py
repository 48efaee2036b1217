"""Networks on mini-batches: the row loop for the embeddings, and BLAS for the layers."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ctrlr.data.windows import Rows
from ctrlr.losses.base import loss_of, value_and_grad_rows
from ctrlr.models import layers
from ctrlr.models.base import NO_VARIANCES
from ctrlr.models.deep import Deep
from ctrlr.models.loop import learn_rows, score_rows
from ctrlr.models.parameters import Parameters
from ctrlr.models.row import Scratch
from ctrlr.optim.base import descent_of
from ctrlr.optim.state import DescentOptimizer, OptimizerState, Step
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import kernel
from ctrlr.runtime.lanes import LANES, broadcast, first_lanes, load, store, where

DEFAULT_BATCH = 512
_SCORED_AT_ONCE = 256
_SMALLEST_SHARD = 128  # rows; fewer do not repay a thread

_FIRST_SHARD_SPARED = 0.125


def _embed(
    model: Deep, rows: Rows, order: Array, clock: int, learning: bool, scratch: Scratch
) -> tuple[Array, Array]:
    """The first layer's inputs, and the margins that come from beside the layers."""
    inputs, margins = (
        np.empty((len(order), model.input_size), np.float32),
        np.empty((len(order), 1)),
    )
    model = model._replace(inputs=inputs.reshape(-1))
    score_rows(model, rows, order, clock, learning, scratch, margins, NO_VARIANCES)
    return inputs, margins


def network_margins(parameters: Parameters, model: Deep, network: layers.Mlp, rows: Rows) -> Array:
    order, scratch = np.arange(len(rows.labels), dtype=np.int32), parameters.scratch_for(rows)
    stack = layers.layers_in(parameters.arrays["dense"], parameters.layout)
    margins = np.empty(len(order))
    for start in range(0, len(order), _SCORED_AT_ONCE):
        part = slice(start, start + _SCORED_AT_ONCE)
        inputs, beside = _embed(model, rows, order[part], parameters.clock, False, scratch)
        with np.errstate(all="ignore"):
            top = network.forward(stack, inputs)[-1]
        margins[part] = (beside + top)[:, 0]
    return margins


def _base_margin(parameters: Parameters, rows: Rows, order: Array) -> float:
    """The best constant for some rows. Layers would take long to find one that is far from 0."""
    labels, weights = rows.labels[order], rows.weights[order].astype(np.float64)
    return loss_of(parameters.options).initial_margin(float(labels @ weights), float(weights.sum()))


class NetworkSteps:
    """Threads share each batch. Their gradients are then summed in a fixed order."""

    def __init__(
        self,
        parameters: Parameters,
        bind: Callable[[Parameters], Deep],
        network: layers.Mlp,
        threads: int,
    ) -> None:
        options, layout = parameters.options, parameters.layout
        if "dense" not in parameters.arrays:
            parameters.arrays["dense"] = layers.new_dense(network, layout, options.seed)
            parameters.arrays["dense_squares"] = np.zeros_like(parameters.arrays["dense"])
        self.grain = int(options.batch_size or DEFAULT_BATCH)
        self._parameters, self._bind, self._network = parameters, bind, network
        self._shards = max(1, min(threads, self.grain // _SMALLEST_SHARD))
        self._gradients = np.zeros((self._shards, layers.dense_size(layout)), np.float32)
        self._gradient_layers = [layers.layers_in(each, layout) for each in self._gradients]
        self._layers = layers.layers_in(parameters.arrays["dense"], layout)

    def learn(self, rows: Rows, order: Array, summed: float) -> float:
        parameters = self._parameters
        if not parameters.steps:
            self._layers[-1].biases[:] = _base_margin(parameters, rows, order[: self.grain])
        model, size = self._bind(parameters), min(self.grain, len(order))
        scratches = [parameters.scratch_for(rows) for _ in range(self._shards)]
        model = model._replace(
            input_gradients=np.empty(size * model.input_size, np.float32),
            layer_margins=np.empty(size, np.float32),
        )
        loss, propagated = loss_of(parameters.options).function, threading.Semaphore(0)

        def run(shard: int, batch: Array) -> float:
            part = slice(*(self._cut(len(batch), place) for place in (shard, shard + 1)))
            with np.errstate(all="ignore"):  # divergence shows in the loss
                try:
                    found = self._propagate(model, rows, batch, part, scratches[shard])
                finally:
                    propagated.release()
                layers.sum_gradients(*found[1:], self._gradient_layers[shard])
            return found[0]

        with ThreadPoolExecutor(max(1, self._shards - 1)) as pool:
            for start in range(0, len(order), self.grain):
                batch = order[start : start + self.grain]
                others = [pool.submit(run, shard, batch) for shard in range(1, self._shards)]
                own = run(0, batch)
                for _ in range(self._shards):
                    propagated.acquire()
                # The embeddings learn here, while the other threads sum the layers' gradients.
                learn_rows(model, loss, rows, batch, parameters.clock, 1, scratches[0], 0.0)
                summed += own + sum(other.result() for other in others)
                self._step_layers(len(batch))
                parameters.clock += len(batch)
        return summed

    def finish_epoch(self) -> None:
        """No batch outlasts its window."""

    def _cut(self, rows: int, shard: int) -> int:
        """Where a shard starts. The first is the shortest, since its thread has more to do."""
        return int(
            rows * max(0, shard - _FIRST_SHARD_SPARED) / (self._shards - _FIRST_SHARD_SPARED)
        )

    def _propagate(
        self, model: Deep, rows: Rows, batch: Array, part: slice, scratch: Scratch
    ) -> tuple[float, list[Array], list[Array]]:
        """Fill the model's gradients for a part of the batch. Returns its loss, and each layer's
        inputs and deltas."""
        parameters, options, order = self._parameters, self._parameters.options, batch[part]
        dropout = layers.Dropout(options.dropout, options.seed, parameters.steps + part.start)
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
        _descend(optimizer, dense, squares, self._gradients, layers.weight_count(parameters.layout))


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
