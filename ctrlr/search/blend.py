"""A weighted mean of a model's log-odds and its trees', folded into the model.

The trees' output becomes one more feature. So whatever scores the model needs to know nothing of
it, and on --resume its weight is learned like any other.
"""

import dataclasses
import logging
import math

import numpy as np

from ctrlr.data.feature_map import BIAS
from ctrlr.features.fields import Field
from ctrlr.features.learned.boosting import FittedTrees
from ctrlr.features.learned.kernels import TREES
from ctrlr.features.learned.transform import Transform
from ctrlr.models.loop import VECTOR_CELL
from ctrlr.models.trained import TrainedModel
from ctrlr.optim.state import SCALE, SQUARES, WEIGHT
from ctrlr.runtime.arrays import Array
from ctrlr.search.splits import Judge

log = logging.getLogger(__name__)

_SHARES = np.arange(1, 20) / 20
_PRIOR_NATS = 2.0  # for an even blend, which is all that a few clicks can support


def best_share(own: Array, trees: Array, held: Judge) -> float:
    """The trees' share of the blend, by the two margins of the held-out rows."""

    def cost(share: float) -> float:
        loss = held.losses(own + share * (trees - own)).sum()
        return float(loss) - _PRIOR_NATS * math.log(share * (1 - share))

    return float(min(_SHARES, key=cost))


def blend_in(
    model: TrainedModel, fitted: FittedTrees, share: float, fields: tuple[Field, ...]
) -> None:
    """Give the model trees that were fitted on these fields, with that share of its log-odds."""
    encoder, forest = model.encoder, fitted.trees.forest
    assert encoder is not None
    forest = forest._replace(leaves=forest.leaves * np.float32(share))
    trees = dataclasses.replace(fitted.trees, forest=forest).moved(fields, encoder.fields)
    transform = encoder.transform or Transform(encoder.fields)
    encoder.transform = dataclasses.replace(transform, trees=trees)
    log.info("Blended with %d trees, which give %.0f%% of the log-odds.", len(trees), 100 * share)
    parameters = model.parameters
    parameters.flush_decay()
    slots = np.empty(1, np.uint32)
    model.features.add(np.array([TREES], np.uint64), slots)
    parameters.reserve(model.features.count)
    table, outputs = parameters.table, share * (fitted.margins - fitted.bias)
    table[:, WEIGHT] *= 1 - share
    model.unseen = {name: (1 - share) * effect for name, effect in model.unseen.items()}
    table[BIAS, WEIGHT] += share * (fitted.bias - model.sampling_shift)
    # Its steps are to be as small as if it had been in every row so far.
    own, scale = table[slots[0]], max(1.0, float(np.abs(outputs).max()))
    own[WEIGHT], own[SCALE] = 1, scale
    own[SQUARES] = table[BIAS, SQUARES] * np.mean(np.square(outputs / scale))
    if parameters.layout.has_vectors:
        states = table[:, VECTOR_CELL:]
        states[:, WEIGHT] *= math.sqrt(1 - share)  # each term of a pair has two vectors
        states[slots[0], [WEIGHT, SQUARES, SCALE]] = 1, states[:, SQUARES].max(), scale
