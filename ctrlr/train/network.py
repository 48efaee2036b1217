"""Networks on mini-batches: the row loop for the embeddings, and BLAS for the layers."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import numpy as np

from ctrlr.dataset.windows import Rows
from ctrlr.losses import LOSSES, assess_rows
from ctrlr.models import layers
from ctrlr.models.deep import Deep
from ctrlr.models.parameters import Parameters
from ctrlr.models.row import Scratch
from ctrlr.rules import Cells, DescentRule, Moment
from ctrlr.runtime.jit import Array, kernel
from ctrlr.runtime.lanes import LANES, first_lanes, load, splat, store, where
from ctrlr.train.loop import learn_rows, score_rows

DEFAULT_BATCH = 512
_SCORED_AT_ONCE = 256
_SMALLEST_SHARD = 128  # rows; fewer do not repay a thread

_NO_SPREADS = np.empty(0)


def _embed(
    model: Deep, rows: Rows, order: Array, clock: int, learning: bool, scratch: Scratch
) -> tuple[Array, Array]:
    """The first layer's inputs, and the margins that come from beside the layers."""
    inputs, margins = (
        np.empty((len(order), model.input_size), np.float32),
        np.empty((len(order), 1)),
    )
    model = model._replace(inputs=inputs.reshape(-1))
    score_rows(model, rows, order, clock, learning, scratch, margins, _NO_SPREADS)
    return inputs, margins


def network_margins(parameters: Parameters, rows: Rows, order: Array) -> Array:
    model, scratch = cast(Deep, parameters.bind()), parameters.scratch_for(rows)
    stack = layers.layers_in(parameters.arrays["dense"], parameters.layout)
    margins = np.empty(len(order))
    for start in range(0, len(order), _SCORED_AT_ONCE):
        part = slice(start, start + _SCORED_AT_ONCE)
        inputs, beside = _embed(model, rows, order[part], parameters.clock, False, scratch)
        with np.errstate(all="ignore"):
            top = layers.forward(stack, inputs, parameters.options.activation)[-1]
        margins[part] = (beside + top)[:, 0]
    return margins


def _base_margin(parameters: Parameters, rows: Rows, order: Array) -> float:
    """The best constant for some rows. Layers would take long to find one that is far from 0."""
    labels, weights = rows.labels[order], rows.weights[order].astype(np.float64)
    summed, weight = float(labels @ weights), float(weights.sum())
    if parameters.options.loss == "squared":
        return summed / (weight or 1)
    logistic = parameters.options.loss == "logistic"
    return math.log((summed + 0.5) / (weight - summed + 0.5)) if logistic else 0.0


class NetworkSteps:
    """Threads share each batch. Their gradients are then summed in a fixed order."""

    def __init__(self, parameters: Parameters, threads: int) -> None:
        options, layout = parameters.options, parameters.layout
        if "dense" not in parameters.arrays:
            parameters.arrays["dense"] = layers.new_dense(layout, options.activation, options.seed)
            parameters.arrays["dense_squares"] = np.zeros_like(parameters.arrays["dense"])
        self.grain = int(options.batch_size or DEFAULT_BATCH)
        self._parameters = parameters
        self._shards = max(1, min(threads, self.grain // _SMALLEST_SHARD))
        self._gradients = np.zeros((self._shards, layers.dense_size(layout)), np.float32)
        self._gradient_layers = [layers.layers_in(each, layout) for each in self._gradients]
        self._layers = layers.layers_in(parameters.arrays["dense"], layout)

    def learn(self, rows: Rows, order: Array, summed: float) -> float:
        parameters = self._parameters
        if not parameters.steps:
            self._layers[-1].biases[:] = _base_margin(parameters, rows, order[: self.grain])
        model, size = cast(Deep, parameters.bind()), min(self.grain, len(order))
        scratches = [parameters.scratch_for(rows) for _ in range(self._shards)]
        gradients = np.empty((size, model.input_size), np.float32)
        slopes = np.empty((size, 1), np.float32)
        model = model._replace(input_gradients=gradients.reshape(-1), slopes=slopes.reshape(-1))
        loss = LOSSES[parameters.options.loss]

        def run(shard: int, batch: Array) -> float:
            first, last = (len(batch) * place // self._shards for place in (shard, shard + 1))
            part = slice(first, last)
            outputs = gradients[part], slopes[part]
            return self._propagate(
                model, rows, batch[part], first, shard, scratches[shard], *outputs
            )

        with ThreadPoolExecutor(max(1, self._shards - 1)) as pool:
            for start in range(0, len(order), self.grain):
                batch = order[start : start + self.grain]
                others = [pool.submit(run, shard, batch) for shard in range(1, self._shards)]
                summed += run(0, batch) + sum(other.result() for other in others)
                self._step_layers(len(batch))
                learn_rows(model, loss, rows, batch, parameters.clock, 1, scratches[0], 0.0)
                parameters.clock += len(batch)
        return summed

    def finish_epoch(self) -> None:
        """No batch outlasts its window."""

    def _propagate(
        self,
        model: Deep,
        rows: Rows,
        order: Array,
        first: int,
        shard: int,
        scratch: Scratch,
        input_gradients: Array,
        slopes: Array,
    ) -> float:
        parameters, options = self._parameters, self._parameters.options
        dropout = layers.Dropout(options.dropout, options.seed, parameters.steps + first)
        inputs, margins = _embed(model, rows, order, parameters.clock, True, scratch)
        with np.errstate(all="ignore"):  # divergence shows in the loss
            outputs = layers.forward(
                self._layers, inputs, options.activation, dropout if options.dropout else None
            )
            margins += outputs[-1]
            exact = np.empty_like(margins)
            loss = LOSSES[options.loss]
            summed = assess_rows(loss, margins, rows.labels[order], rows.weights[order], exact)
            slopes[:] = exact
            gradients = self._gradient_layers[shard]
            layers.backward(
                self._layers,
                outputs,
                slopes,
                options.activation,
                options.dropout,
                gradients,
                input_gradients,
            )
        return summed

    def _step_layers(self, rows: int) -> None:
        parameters, rates = self._parameters, self._parameters.rates
        # One step stands for the whole batch, in the gradient and so in the penalty too.
        l2 = min(rates.l2 * rows, 0.5 / rates.layer_lr)
        rule = parameters.descent_rule(rates.layer_lr, l2, lazy=False)
        dense, squares = parameters.arrays["dense"], parameters.arrays["dense_squares"]
        _descend(rule, dense, squares, self._gradients, layers.weight_count(parameters.layout))


@kernel
def _descend(
    rule: DescentRule, dense: Array, squares: Array, gradients: Array, penalised: int
) -> None:
    shards, size = gradients.shape
    for first in range(0, size, LANES):
        gradient = splat(0.0)
        for shard in range(shards):
            gradient += load(gradients, shard * size + first)
        cells = Cells(load(dense, first), load(squares, first), splat(0.0), splat(1.0))
        moment = Moment(splat(0.0), where(first_lanes(penalised - first), 1.0, 0.0))
        keep, step, after = rule.descend(cells, gradient * gradient, moment)
        store(dense, first, keep * cells.weight - step * gradient)
        store(squares, first, after.squares)
