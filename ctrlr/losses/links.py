"""Inverse link functions, which turn margins into the scores that users see."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from ctrlr.metrics.scales import sigmoid
from ctrlr.runtime.arrays import Array


class GraphBuilder(Protocol):
    """Writes ONNX: each operator is a call that returns its result's name."""

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> str: ...

    def sum(self, value: str, *axes: int) -> str: ...


class Link(NamedTuple):
    name: str  # as exports spell it
    apply: Callable[[Array], Array]
    onnx: Callable[[GraphBuilder, str], str]
    gives_probabilities: bool = False
    apply_one: Callable[[float], float] = float  # if a row has one margin; numpy is slow at that


def _sigmoid_of_one(margin: float) -> float:
    return 1 / (1 + math.exp(-margin)) if margin > -700 else 0.0


def _sigmoid_graph(graph: GraphBuilder, margin: str) -> str:
    # onnxruntime's own Sigmoid is right to 1e-7, which is too coarse for a rare click.
    return graph("Reciprocal", graph("Add", graph("Exp", graph("Neg", margin)), 1.0))


def _softmax(margins: Array) -> Array:
    shares: Array = np.exp(margins - margins.max(axis=1, keepdims=True))
    shares /= shares.sum(axis=1, keepdims=True)
    return shares


IDENTITY = Link("none", lambda margins: margins, lambda graph, margin: margin)
SIGMOID = Link("sigmoid", sigmoid, _sigmoid_graph, True, _sigmoid_of_one)
SOFTMAX = Link("softmax", _softmax, lambda graph, margin: graph("Softmax", margin, axis=1), True)
