"""The tensors of a serving export. They are used where they lie, so each is checked, not copied."""

import dataclasses

import numpy as np

from ctrlr.data.sorted_map import SortedMap
from ctrlr.features.encoder import Encoder
from ctrlr.models.base import model_of
from ctrlr.models.frozen import FrozenParameters
from ctrlr.models.parameters import Parameters
from ctrlr.models.trained import TrainedModel
from ctrlr.optim.base import optimizer_of
from ctrlr.runtime.arrays import Array

_CHECKED_AT_ONCE = 1 << 18


def frozen_arrays(model: TrainedModel) -> dict[str, Array]:
    parameters, features = model.parameters, model.features
    assert isinstance(parameters, FrozenParameters) and isinstance(features, SortedMap)
    arrays = {
        "ids": features.table.ids,
        "id_starts": features.table.starts,
        "dropped": features.table.dropped,
        "weights": parameters.table,
        **({"vectors": parameters.embeddings} if parameters.layout.has_vectors else {}),
        **parameters.arrays,
    }
    if model.encoder is not None and model.encoder.vocabulary is not None:
        from ctrlr.features.vocabulary import IndexedVocabulary

        table = IndexedVocabulary.built(model.encoder.vocabulary).table
        arrays |= {"encoder.tokens": table.text, "encoder.token_slots": table.slots}
    return arrays


def restored_map(arrays: dict[str, Array]) -> SortedMap:
    ids, starts, dropped = arrays.pop("ids"), arrays.pop("id_starts"), arrays.pop("dropped")
    if (
        starts.dtype != np.uint32
        or dropped.dtype != np.uint64
        or {starts.ndim, dropped.ndim} != {1}
    ):
        raise ValueError("something is wrong with its indices.")
    features = SortedMap(ids, starts, dropped)
    if not features.is_sound():
        raise ValueError("its indices are out of order.")
    return features


def restored_parameters(empty: Parameters, slots: int, arrays: dict[str, Array]) -> Parameters:
    """`empty` has the options and the layout."""
    layout, options = empty.layout, empty.options
    if not all(map(_is_finite, arrays.values())):
        raise ValueError("something is wrong with its weights.")
    weights = arrays.pop("weights")
    vectors = arrays.pop("vectors") if layout.has_vectors else np.zeros((slots, 0), np.float32)
    width = layout.outputs + optimizer_of(options).has_variance + (vectors.dtype == np.float16)
    shaped = (weights.shape, vectors.shape) == ((slots, width), (slots, layout.vector_size))
    if not (shaped and weights.dtype == np.float32 and vectors.dtype in (np.float16, np.float32)):
        raise ValueError("something is wrong with its arrays.")
    parameters = FrozenParameters(
        options,
        layout,
        slots,
        empty.rates,
        classes=empty.classes,
        arrays=arrays,
        storage=weights.reshape(-1),
        embeddings=vectors,
    )
    if not model_of(options).stored_arrays_fit(parameters):
        raise ValueError(f"something is wrong with its {model_of(options).arrays_name}.")
    return parameters


def restored_encoder(settings: object, arrays: dict[str, Array]) -> Encoder:
    """A vocabulary comes with its hash table."""
    if "token_slots" not in arrays:
        return Encoder.from_stored(settings, arrays)
    from ctrlr.features.vocabulary import PADDING, IndexedVocabulary

    slots, padded = arrays.pop("token_slots"), arrays["tokens"]
    encoder = Encoder.from_stored(settings, arrays | {"tokens": padded[:-PADDING]})
    assert encoder.vocabulary is not None
    vocabulary = IndexedVocabulary.stored(encoder.vocabulary, padded, slots)
    return dataclasses.replace(encoder, vocabulary=vocabulary)


def _is_finite(array: Array) -> bool:
    """It also brings every page into memory, so that no request waits for one."""
    flat = array.reshape(-1)
    pieces = range(0, len(flat), _CHECKED_AT_ONCE)
    return all(np.isfinite(flat[first : first + _CHECKED_AT_ONCE]).all() for first in pieces)
