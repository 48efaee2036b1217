"""A model as an ONNX graph, from rows of raw indices to scores."""

import json
import math
from typing import TYPE_CHECKING, cast

import numpy as np

from ctrlr.export.description import caps_among, description
from ctrlr.export.formats import ExportSpec
from ctrlr.inference.coefficients import Coefficients
from ctrlr.losses.base import GraphBuilder
from ctrlr.metrics.calibration import Calibration
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.outputs import starting

if TYPE_CHECKING:
    from ctrlr.export.graph import Graph

_FLOAT, _INT64 = 1, 7  # ONNX's codes for these types
_ENTRIES: list[str | int] = ["rows", "entries"]


def write(model: TrainedModel, path: str) -> int:
    from ctrlr.export.graph import Graph  # it needs the extra

    numbers, graph = Coefficients.in_use(model), Graph()
    margin = model.spec.onnx(parts := _Parts(graph, model, numbers))
    if numbers.unseen.any():
        margin = graph("Add", margin, parts.unseen())
    if model.sampling_shift:
        margin = graph("Add", margin, model.sampling_shift)
    if model.calibration is not None:
        margin = _calibrated(graph, margin, model.calibration)
    if not model.classes:
        margin = graph("Squeeze", margin, [1])
    score = model.link.onnx(graph, margin)
    shape: list[str | int] = ["rows", len(model.classes)] if model.classes else ["rows"]
    graph.output("score", score, shape)
    graph.output("margin", margin, shape)
    metadata = {"ctrlr": json.dumps(description(model, numbers.indices))}
    if model.encoder is not None and model.encoder.vocabulary is not None:
        tokens = [*model.encoder.field_names, *model.encoder.vocabulary.tokens()]
        metadata["ctrlr.tokens"] = json.dumps(tokens, ensure_ascii=False)
    graph.save(path, metadata)
    return len(numbers.indices)


class _Parts:
    """The models' `OnnxParts`. Margins are [rows, outputs] here."""

    def __init__(self, graph: "Graph", model: TrainedModel, numbers: Coefficients) -> None:
        self.graph: GraphBuilder = graph
        self.parameters, self._numbers = model.parameters, numbers
        indices = graph.input("indices", _INT64, _ENTRIES)
        self._places = graph.place_among(numbers.indices.view(np.int64), indices)
        values = graph.input("values", _FLOAT, _ENTRIES)
        if caps := caps_among(model, numbers.indices):
            values = _capped(graph, indices, values, caps)
        self._x = graph("Unsqueeze", values, [2])
        self.in_field: str | None = None
        if field_count := model.parameters.layout.field_count:
            every = np.arange(field_count)
            # Gather changes no field, but fails on one that the model does not have.
            fields = graph("Gather", every, graph.input("fields", _INT64, _ENTRIES))
            marks = graph("Equal", graph("Unsqueeze", fields, [2]), every)
            self.in_field = graph("Cast", marks, to=_FLOAT)

    def unseen(self) -> str:
        """What the indices that the model lacks add. If `fields` is left out, that is nothing."""
        graph, effects, fields = self.graph, self._numbers.unseen, "fields"
        if self.in_field is None:
            cast("Graph", graph).input(
                fields, _INT64, ["its_rows", "its_entries"], np.array([[len(effects)]])
            )
        lacking = graph("Equal", self._places, len(self._numbers.indices))
        present = graph("Not", graph("Equal", graph("Squeeze", self._x, [2]), 0.0))
        own = graph("Gather", np.append(effects, 0.0), fields)
        summed = graph.sum(graph("Where", graph("And", lacking, present), own, 0.0), 1)
        return graph("Unsqueeze", summed, [1])

    def embedded(self) -> str:
        vectors = self._numbers.vectors
        flat = vectors.reshape(len(vectors), math.prod(vectors.shape[1:]))
        return self.graph("Mul", self._looked_up(flat), self._x)

    def _looked_up(self, table: Array) -> str:
        """Each entry's row of the table, and zeros for an index that the model lacks."""
        return self.graph("Gather", np.pad(table, ((0, 1), (0, 0))), self._places)

    def by_field(self, terms: str) -> str:
        return self.graph("MatMul", self.graph("Transpose", self.in_field, perm=[0, 2, 1]), terms)

    def linear(self) -> str:
        graph, numbers, x = self.graph, self._numbers, self._x
        terms = graph("Mul", self._looked_up(numbers.weights), x)
        margin = graph("Add", graph.sum(terms, 1), numbers.bias)
        if not numbers.variances.shape[1]:
            return margin
        doubts = graph("Mul", graph("Mul", self._looked_up(numbers.variances), x), x)
        variance = graph("Add", graph.sum(doubts, 1), numbers.bias_variance)
        flattening = graph("Sqrt", graph("Add", graph("Mul", variance, math.pi / 8), 1.0))
        return graph("Div", margin, flattening)


def _capped(graph: "Graph", indices: str, values: str, caps: dict[int, float]) -> str:
    places = graph.place_among(np.array(list(caps), np.uint64).view(np.int64), indices)
    cap = graph("Gather", [*caps.values(), math.inf], places)
    held = graph("Max", graph("Min", values, cap), graph("Neg", cap))
    return graph("Where", graph("Equal", values, 1.0), values, held)


def _calibrated(graph: "Graph", margin: str, calibration: Calibration) -> str:
    if calibration.method == "platt":
        return graph("Add", graph("Mul", margin, calibration.slope), calibration.intercept)
    knots, logits = np.array(calibration.margins), np.array(calibration.logits)
    margin = graph("Clip", margin, knots[0], knots[-1])
    passed = graph("Cast", graph("GreaterOrEqual", margin, knots), to=_INT64)
    piece = graph("Sub", graph("ReduceSum", passed, [1], keepdims=1), 1)
    slopes = np.append(np.diff(logits) / np.diff(knots), 0.0)
    along = graph("Sub", margin, graph("Gather", knots, piece))
    rise = graph("Mul", along, graph("Gather", slopes, piece))
    return graph("Add", graph("Gather", logits, piece), rise)


SPEC = ExportSpec(
    write,
    lambda model: model.spec.exports_onnx,
    starting("an ONNX export", rb"\x08.\x12\x05ctrlr"),
    extra="onnx",
    companion=".data",
)
