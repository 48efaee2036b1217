"""A trained model without what only training needs."""

import dataclasses

import numpy as np

from ctrlr.data.feature_map import BIAS, FIRST_FEATURE, UNSEEN
from ctrlr.data.sorted_map import SortedMap
from ctrlr.inference.coefficients import Coefficients
from ctrlr.models.frozen import FrozenParameters
from ctrlr.models.trained import TrainedModel


def frozen(model: TrainedModel) -> TrainedModel:
    """It scores the same, up to float32 rounding. Features that cannot move a margin are gone."""
    if model.is_frozen:
        return model
    old, numbers = model.parameters, Coefficients.by_slot(model)
    slots = model.features.slots_by_index(old.slot_count)
    used = numbers.used()[slots] | model.spec.needs_every_feature
    features = SortedMap.of(numbers.indices[slots[used]], numbers.indices[slots[~used]])
    order = np.concatenate([[UNSEEN, BIAS], slots[used], [UNSEEN]])
    numbers = numbers.take(order)

    table = np.hstack([numbers.weights, numbers.variances], dtype=np.float32)
    table[BIAS, old.layout.outputs :] = numbers.bias_variance
    new_slots = np.zeros(old.slot_count, np.uint32)
    new_slots[order[FIRST_FEATURE:-1]] = features.slots_by_index(features.count)
    parameters = FrozenParameters(
        old.options,
        old.layout,
        len(order),
        old.rates,
        classes=old.classes,
        arrays=model.spec.scoring_arrays(old, new_slots),
        storage=table.reshape(-1),
    )
    if old.layout.has_vectors:
        parameters = parameters.with_vectors(numbers.vectors)
    encoder = model.encoder
    if encoder is not None and encoder.vocabulary is not None:
        from ctrlr.features.vocabulary import IndexedVocabulary

        encoder = dataclasses.replace(
            encoder, vocabulary=IndexedVocabulary.built(encoder.vocabulary)
        )
    return dataclasses.replace(
        model,
        parameters=parameters,
        features=features,
        encoder=encoder,
        checkpoint=None,
        profile=(),
        usage=None,
    )
