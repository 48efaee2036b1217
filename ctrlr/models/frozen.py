"""Parameters that can only score: plain weights and vectors, with no optimizer state."""

import dataclasses
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ctrlr.models.embedding import FrozenEmbedding
from ctrlr.models.parameters import Parameters
from ctrlr.runtime.arrays import Array


@dataclass
class FrozenParameters(Parameters):
    """A slot's row of the table has a weight for each output, then the weight's variance if the
    optimizer keeps one, then its vector's scale if the vectors are float16.

    Nothing is ever written, so the arrays may be those of a mapped file.
    """

    # [slots, vector_size], padded as in training
    embeddings: Array = field(default_factory=lambda: np.zeros((0, 0), np.float32))

    def __post_init__(self) -> None:
        for array in (self.storage, self.embeddings):
            array.flags.writeable = False

    @property
    def table(self) -> Array:
        return self.storage.reshape(self.slot_count, -1)

    @property
    def is_half(self) -> bool:
        return self.embeddings.dtype == np.float16

    def copy(self) -> Self:
        return self

    def weights(self) -> Array:
        return self.table[:, : self.layout.outputs]

    def vectors(self) -> Array:
        vectors = self._factors_in(self.embeddings)
        return self.table[:, -1, None, None] * vectors if self.is_half else vectors

    def embedding(self) -> FrozenEmbedding:
        size, vectors = self.layout.vector_size, self.embeddings.reshape(-1)
        if self.is_half:
            return FrozenEmbedding(vectors.view(np.uint16), size, size, self.table)
        return FrozenEmbedding(vectors, size, size, self.table[:0])

    def with_vectors(self, vectors: Array) -> Self:
        """`vectors` is [slots, sets, factors]."""
        embeddings = np.zeros((self.slot_count, self.layout.vector_size), np.float32)
        self._factors_in(embeddings)[:] = vectors
        return dataclasses.replace(self, embeddings=embeddings)

    def halved(self) -> Self:
        """With float16 vectors. Each has a scale of its own, since those of real features may lie
        far outside float16's range."""
        if self.is_half:
            return self
        scales = np.abs(self.embeddings).max(axis=1, keepdims=True)
        embeddings = (self.embeddings / np.where(scales > 0, scales, 1)).astype(np.float16)
        storage = np.hstack([self.table, scales]).reshape(-1)
        return dataclasses.replace(self, storage=storage, embeddings=embeddings)
