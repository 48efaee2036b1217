"""An encoder that has lost tokens or changed its fields, and the indices that features then have.

A hashed feature keeps its index, since that follows from its token alone.
"""

import dataclasses

import numpy as np

from ctrlr.features.encoder import Encoder, Vocabulary
from ctrlr.runtime.arrays import Array

GONE = 0  # no encoder gives this index


def with_only(encoder: Encoder, indices: Array) -> tuple[Encoder, Array]:
    """The encoder with no token but those of these indices, and what the indices become."""
    if encoder.vocabulary is None:
        return encoder, indices
    used = np.zeros(encoder.dimensions + 1, bool)
    used[indices[indices <= encoder.dimensions]] = True
    return _renumbered(encoder, encoder, used[len(encoder.fields) + 1 :], indices)


def with_fields_of(old: Encoder, new: Encoder, indices: Array) -> tuple[Encoder, Array]:
    """`new`, with the tokens of the fields that it kept, and what the indices become."""
    if old.vocabulary is None:
        return new, indices
    kept = np.ones(len(old.vocabulary), bool)
    for field in set(old.fields) - set(new.fields):
        kept &= ~_starting_with(old.vocabulary, (field.name + "=").encode())
    return _renumbered(old, new, kept, indices)


def field_places(encoder: Encoder, other: Encoder) -> Array:
    """The place of each of its fields among those of the other, or -1."""
    places = {field: place for place, field in enumerate(other.fields)}
    return np.array([places.get(field, -1) for field in encoder.fields])


def _renumbered(old: Encoder, new: Encoder, kept: Array, indices: Array) -> tuple[Encoder, Array]:
    assert old.vocabulary is not None
    lengths = np.diff(old.vocabulary.ends)
    text = old.vocabulary.text[np.repeat(kept, lengths)]
    vocabulary = Vocabulary(text, np.append(0, np.cumsum(lengths[kept])))
    tokens = np.where(kept, len(new.fields) + np.cumsum(kept), GONE)

    numbers = np.concatenate([[GONE], field_places(old, new) + 1, tokens]).astype(np.uint64)
    known = (indices > 0) & (indices <= old.dimensions)
    renumbered = np.where(known, numbers[np.minimum(indices, len(numbers) - 1)], indices)
    return dataclasses.replace(new, vocabulary=vocabulary), renumbered


def _starting_with(vocabulary: Vocabulary, prefix: bytes) -> Array:
    starts = vocabulary.ends[:-1]
    matches: Array = np.diff(vocabulary.ends) >= len(prefix)
    for place, byte in enumerate(prefix):
        matches[matches] = vocabulary.text[starts[matches] + place] == byte
    return matches
