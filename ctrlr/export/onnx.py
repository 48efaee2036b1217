"""Each model's formula as an ONNX graph, from rows of raw indices to scores."""

import json
import math

import numpy as np
from onnx import TensorProto

from ctrlr.config.train import NETWORKS
from ctrlr.export.description import description
from ctrlr.export.graph import Graph, Shape
from ctrlr.inference.coefficients import Coefficients
from ctrlr.metrics.calibration import Calibration
from ctrlr.models.layers import layers_in
from ctrlr.models.trained import Model
from ctrlr.runtime.arrays import Array

_ENTRIES: Shape = ["rows", "entries"]


def write(model: Model, path: str) -> int:
    numbers, graph = Coefficients.in_use(model), Graph()
    margin = _Formula(graph, model, numbers).margin()
    if model.sampling_shift:
        margin = graph("Add", margin, model.sampling_shift)
    if model.calibration is not None:
        margin = _calibrated(graph, margin, model.calibration)
    if model.classes:
        score = graph("Softmax", margin, axis=1)
    else:
        margin = graph("Squeeze", margin, [1])
        score = _sigmoid(graph, margin) if model.gives_probabilities else margin
    shape: Shape = ["rows", len(model.classes)] if model.classes else ["rows"]
    graph.output("score", score, shape)
    graph.output("margin", margin, shape)
    metadata = {"ctrlr": json.dumps(description(model, numbers.indices))}
    if model.encoder is not None and model.encoder.vocabulary is not None:
        tokens = [*model.encoder.field_names, *model.encoder.vocabulary.tokens()]
        metadata["ctrlr.tokens"] = json.dumps(tokens, ensure_ascii=False)
    graph.save(path, metadata)
    return len(numbers.indices)


class _Formula:
    """Margins are [rows, outputs] here, and what belongs to an entry is [rows, entries, …]."""

    def __init__(self, graph: Graph, model: Model, numbers: Coefficients) -> None:
        self._graph, self._model, self._numbers = graph, model, numbers
        self._layout = model.parameters.layout
        indices = graph.input("indices", TensorProto.INT64, _ENTRIES)
        self._places = graph.place_among(numbers.indices.view(np.int64), indices)
        self._x = graph("Unsqueeze", graph.input("values", TensorProto.FLOAT, _ENTRIES), [2])
        self._in_field = self._field_marks() if self._layout.field_count else None

    def margin(self) -> str:
        graph, kind, vectors = self._graph, self._layout.model, self._numbers.vectors
        if kind == "linear":
            return self._linear()
        flat = vectors.reshape(len(vectors), math.prod(vectors.shape[1:]))
        terms = graph("Mul", self._looked_up(flat), self._x)
        parts = [self._layers(terms)] if kind in NETWORKS else []
        if kind != "dnn":
            pairs = self._field_pairs(terms) if kind == "ffm" else self._pairs(terms)
            parts += [self._linear(), graph("Unsqueeze", pairs, [1])]
        return graph("Sum", *parts)

    def _looked_up(self, table: Array) -> str:
        """Each entry's row of the table, and zeros for an index that the model lacks."""
        return self._graph("Gather", np.pad(table, ((0, 1), (0, 0))), self._places)

    def _field_marks(self) -> str:
        """[rows, entries, fields]: 1 at each entry's own field."""
        graph, every = self._graph, np.arange(self._layout.field_count)
        # Gather changes no field, but fails on one that the model does not have.
        fields = graph("Gather", every, graph.input("fields", TensorProto.INT64, _ENTRIES))
        marks = graph("Equal", graph("Unsqueeze", fields, [2]), every)
        return graph("Cast", marks, to=TensorProto.FLOAT)

    def _by_field(self, terms: str) -> str:
        """[rows, fields, …]: the sum over each field's entries."""
        graph = self._graph
        return graph("MatMul", graph("Transpose", self._in_field, perm=[0, 2, 1]), terms)

    def _linear(self) -> str:
        graph, numbers, x = self._graph, self._numbers, self._x
        terms = graph("Mul", self._looked_up(numbers.weights), x)
        margin = graph("Add", graph.sum(terms, 1), numbers.bias)
        if not numbers.variances.shape[1]:
            return margin
        doubts = graph("Mul", graph("Mul", self._looked_up(numbers.variances), x), x)
        spread = graph("Add", graph.sum(doubts, 1), numbers.bias_variance)
        flattening = graph("Sqrt", graph("Add", graph("Mul", spread, math.pi / 8), 1.0))
        return graph("Div", margin, flattening)

    def _pairs(self, terms: str) -> str:
        """Each entry's x·v meets the sum of those before it."""
        graph = self._graph
        return graph.sum(graph("Mul", terms, graph("CumSum", terms, 1, exclusive=1)), 1, 2)

    def _field_pairs(self, terms: str) -> str:
        """Half of what each two fields show to each other, less each entry's pair with itself."""
        graph, shape = self._graph, [0, 0, self._layout.field_count, self._layout.factors]
        shown = graph("Reshape", self._by_field(terms), shape)
        met = graph("Mul", shown, graph("Transpose", shown, perm=[0, 2, 1, 3]))
        own = graph("Mul", graph("Reshape", terms, shape), graph("Unsqueeze", self._in_field, [3]))
        twice = graph("Sub", graph.sum(met, 1, 2, 3), graph.sum(graph("Mul", own, own), 1, 2, 3))
        return graph("Mul", twice, 0.5)

    def _layers(self, terms: str) -> str:
        graph, layout = self._graph, self._layout
        first, *rest = layers_in(self._model.parameters.arrays["dense"], layout)
        units = graph("Flatten", self._by_field(terms)) if self._in_field else graph.sum(terms, 1)
        width = len(first.biases)
        unpadded = first.weights.reshape(-1, layout.vector_size, width)[:, : layout.factors]
        units = graph("Gemm", units, unpadded.reshape(-1, width), first.biases)
        relu = self._model.options.activation == "relu"
        for layer in rest:
            units = graph("Relu", units) if relu else _sigmoid(graph, units)
            units = graph("Gemm", units, layer.weights, layer.biases)
        return units


def _sigmoid(graph: Graph, margin: str) -> str:
    # onnxruntime's own Sigmoid is right to 1e-7, which is too coarse for a rare click.
    return graph("Reciprocal", graph("Add", graph("Exp", graph("Neg", margin)), 1.0))


def _calibrated(graph: Graph, margin: str, calibration: Calibration) -> str:
    if calibration.method == "platt":
        return graph("Add", graph("Mul", margin, calibration.slope), calibration.intercept)
    knots, logits = np.array(calibration.margins), np.array(calibration.logits)
    margin = graph("Clip", margin, knots[0], knots[-1])
    passed = graph("Cast", graph("GreaterOrEqual", margin, knots), to=TensorProto.INT64)
    piece = graph("Sub", graph("ReduceSum", passed, [1], keepdims=1), 1)
    slopes = np.append(np.diff(logits) / np.diff(knots), 0.0)
    along = graph("Sub", margin, graph("Gather", knots, piece))
    rise = graph("Mul", along, graph("Gather", slopes, piece))
    return graph("Add", graph("Gather", logits, piece), rise)
