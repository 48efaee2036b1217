"""The shapes of a model's arrays."""

import itertools
from dataclasses import dataclass

from ctrlr.config.train import NETWORKS, VECTOR_MODELS, TrainOptions
from ctrlr.rules import CELL
from ctrlr.runtime.lanes import LANES


def padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclass(frozen=True)
class Layout:
    """A slot's row of the table is a cell for each output or, for a model with vectors, the
    linear cell, the vector's cell and the vector."""

    model: str
    outputs: int = 1
    factors: int = 0
    field_count: int = 0  # 0 if the model has no use for fields, or its data had none
    hidden: tuple[int, ...] = ()

    @classmethod
    def of(cls, options: TrainOptions, outputs: int = 1) -> "Layout":
        """From options whose `factors` and `fields` are settled."""
        hidden = options.hidden if options.model in NETWORKS else ()
        return cls(options.model, outputs, options.factors or 0, options.fields or 0, hidden)

    @property
    def has_vectors(self) -> bool:
        return self.model in VECTOR_MODELS

    @property
    def factor_stride(self) -> int:
        """The room for one set of factors. FFM has a set for each field."""
        return padded(self.factors, LANES // 2 if self.model == "ffm" else LANES)

    @property
    def factor_sets(self) -> int:
        return self.field_count if self.model == "ffm" else 1

    @property
    def vector_size(self) -> int:
        return padded(self.factor_sets * self.factor_stride, LANES)

    @property
    def width(self) -> int:
        return 2 * CELL + self.vector_size if self.has_vectors else CELL * self.outputs

    @property
    def input_size(self) -> int:
        """Of a network's first layer."""
        return max(self.field_count, 1) * self.vector_size

    @property
    def layer_shapes(self) -> list[tuple[int, int]]:
        sizes = (self.input_size, *self.hidden, 1) if self.hidden else ()
        return list(itertools.pairwise(sizes))
