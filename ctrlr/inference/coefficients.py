"""A model without what only training needs: as the numbers of its formula, or frozen."""

from dataclasses import dataclass, replace

import numpy as np

from ctrlr.data.feature_map import BIAS, FIRST_FEATURE, UNSEEN, SortedMap
from ctrlr.data.windows import Rows
from ctrlr.models.base import model_of
from ctrlr.models.parameters import FrozenParameters, Parameters
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array


@dataclass(frozen=True)
class Coefficients:
    """The arrays have a row for each feature. One that a model lacks has no columns."""

    indices: Array  # uint64
    weights: Array  # [features, outputs]
    bias: Array  # [outputs]
    vectors: Array  # [features, sets, factors]
    variances: Array  # [features, 1], of a Bayesian model's weights
    bias_variance: float
    unseen: Array  # [fields], if a value that the model lacks has any effect

    @classmethod
    def by_slot(cls, model: TrainedModel) -> "Coefficients":
        """Row UNSEEN is all zeros, and row BIAS belongs to no feature."""
        parameters = model.parameters
        weights = parameters.weights()
        count = len(weights)
        vectors = parameters.vectors() if parameters.layout.has_vectors else np.empty((count, 0, 0))
        variances, bias_variance = np.empty((count, 0)), 0.0
        if model.optimizer.has_variance:
            variances, bias_variance = _variances(parameters)
        bias = weights[BIAS].astype(np.float64)
        ids, unseen = model.features.ids[:count], model.unseen_effects() if model.unseen else ()
        return cls(ids, weights, bias, vectors, variances, bias_variance, np.array(unseen))

    @classmethod
    def in_use(cls, model: TrainedModel) -> "Coefficients":
        """The features that can move a margin, in the order of their indices."""
        whole = cls.by_slot(model)
        used = whole.used()
        slots = model.features.slots_by_index(len(used))
        return whole.take(slots[used[slots]])

    def used(self) -> Array:
        """For each row, whether it does other than an index that the model lacks."""
        used: Array = np.logical_or(self.weights.any(axis=1), self.variances.any(axis=1))
        used |= self.vectors.any(axis=(1, 2)) | self.unseen.any()
        return used

    def take(self, rows: Array | slice) -> "Coefficients":
        names = ("indices", "weights", "vectors", "variances")
        return replace(self, **{name: getattr(self, name)[rows] for name in names})


def _variances(parameters: Parameters) -> tuple[Array, float]:
    """Asked of the optimizer itself, as the variance of a row that holds just that one feature."""
    spec, slots = model_of(parameters.options), np.arange(FIRST_FEATURE, parameters.slot_count)
    unbiased = replace(parameters, options=parameters.options.replace(bias=False))
    variances, of_empty_row = np.zeros(parameters.slot_count), np.empty(1)
    spec.margins(unbiased, _rows(np.arange(len(slots) + 1), slots), variances[FIRST_FEATURE:])
    spec.margins(parameters, _rows(np.zeros(2), slots[:0]), of_empty_row)
    return variances[:, None], float(of_empty_row[0])


def _rows(offsets: Array, slots: Array) -> Rows:
    count = len(offsets) - 1
    return Rows(
        offsets=offsets.astype(np.int32),
        slots=slots.astype(np.uint32),
        value_offsets=np.zeros(count + 1, np.int32),
        values=np.empty(0, np.float32),
        fields=np.empty(0, np.uint16),
        labels=np.zeros(count),
        weights=np.ones(count, np.float32),
    )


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
        encoder = replace(encoder, vocabulary=encoder.vocabulary.with_table())
    if encoder is not None and len(marks := encoder.arrivals.marks):
        encoder = replace(encoder, arrivals=replace(encoder.arrivals, marks=marks[:0]))
    stripped = replace(model, checkpoint=None, profile=(), usage=None)
    made = replace(stripped, parameters=parameters, features=features, encoder=encoder)
    return made.with_members(frozen)
