"""The shapes of a model's arrays."""

from dataclasses import dataclass

from ctrlr.optim.state import CELL
from ctrlr.runtime.lanes import LANES


def padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclass(frozen=True)
class Layout:
    """A slot's row of the table is an optimizer state for each output or, for a model with
    vectors, the weight's state, the vector's state and the vector."""

    outputs: int = 1
    factors: int = 0
    field_count: int = 0  # 0 if the model has no use for fields, or its data had none
    factor_sets: int = 1  # FFM has a set for each field
    factor_stride: int = 0  # the room for one set
    layer_shapes: tuple[tuple[int, int], ...] = ()  # a network's, as inputs and outputs

    @property
    def has_vectors(self) -> bool:
        return self.factors > 0

    @property
    def cells(self) -> int:
        return self.outputs + self.has_vectors

    @property
    def vector_size(self) -> int:
        return padded(self.factor_sets * self.factor_stride, LANES)

    @property
    def width(self) -> int:
        return CELL * self.cells + self.vector_size

    @property
    def input_size(self) -> int:
        """Of a network's first layer."""
        return max(self.field_count, 1) * self.vector_size
