"""What a value that training never met adds to a margin, for each field, from a sample of the log.

A weight of 0 is no neutral guess: it lies midway between a flag's two values however rare one is,
and the mean of many ads' rates is above the rate of their mean weight. So where new values keep
coming, an unseen one is to score as the newest did. Elsewhere it is to score as the average row.
"""

import numpy as np

from ctrlr.data.block import Block
from ctrlr.data.feature_map import FIRST_FEATURE, UNSEEN
from ctrlr.data.windows import Rows, rows_of
from ctrlr.features.fields import DERIVED, QUANTILE
from ctrlr.features.learned.transform import Transform
from ctrlr.metrics.results import sigmoid
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array

_FEWEST_ROWS = 100
_FEWEST_NEW = 8  # different values, for them to tell of those to come
_ENTRIES, _ROWS_OF_A_FIELD = 1 << 19, 16  # scored in all, unless that is fewer rows
_EARLIER_ROWS = 256  # what the effects of earlier runs are worth


def fit_unseen(model: TrainedModel, sample: Block, in_order: bool) -> None:
    """`sample` has fields and labels, and the model has just learned its log. Its slots may have
    been given `in_order` of the rows."""
    assert model.encoder is not None
    options, fields = model.options, model.encoder.fields
    if options.l1 or options.l1_sum:  # its exports leave out most values that it has seen
        model.unseen = {}
    elif sample.rows >= _FEWEST_ROWS:
        earlier, kept = model.unseen, _EARLIER_ROWS / (_EARLIER_ROWS + sample.rows)
        effects = zip(fields, _effects(model, sample, in_order).tolist(), strict=True)
        model.unseen = {
            field.name: round(own + kept * (earlier.get(field.name, own) - own), 4)
            for field, own in effects
        }


def _effects(model: TrainedModel, sample: Block, in_order: bool) -> Array:
    assert model.encoder is not None
    fields, learned = model.encoder.fields, model.encoder.transform or Transform(())
    if model.encoder.transform is not None:
        sample = learned.apply(sample, with_fields=True)
    rows = model.capped(rows_of(sample, model.features))
    whole, effects = _margins(model, rows), np.zeros(len(fields))
    owners = np.arange(sample.rows).repeat(np.diff(rows.offsets))
    most = max(_ENTRIES * sample.rows // (len(fields) * len(owners) or 1), _ROWS_OF_A_FIELD)
    ends = np.bincount(rows.fields, minlength=len(fields)).cumsum()[:-1]
    counted, newcomers = set().union(*learned.counts.counters), {}
    if derivation := model.encoder.derivation:  # the sample has none, so its margins are off
        followed = derivation.live.counters[derivation.live.counters[:, 1] < 0, 0]
        counted |= {-1, *(followed.tolist() if model.plain else ())}
    for number, entries in enumerate(np.split(rows.fields.argsort(kind="stable"), ends)):
        if fields[number].parts[0].kind == DERIVED:
            continue
        if fields[number].parts[0].kind != QUANTILE:
            entries = entries[sample.indices[entries] <= model.encoder.dimensions]
            if fields[number].is_real:
                continue
            if len(new := _newest(model, rows.slots[entries], in_order)):
                if number in counted:  # its counts have learned what a new value does
                    continue
                entries = newcomers[number] = entries[new]
        if len(entries):
            own, counts = np.unique(owners[entries], return_counts=True)
            chosen = np.arange(len(own)) * 0.6180339887 % 1 * len(own) < most
            own, weights = own[chosen], rows.weights[own[chosen]]
            without = _margins(model, _without(rows, entries).gather(own))
            shift = _shift(without, weights, float(weights @ sigmoid(whole[own])))
            effects[number] = shift / (1 if fields[number].is_real else counts[chosen].mean())
    if newcomers and model.options.positive_weight == 1 and not (counted or learned.position):
        _follow_labels(model, rows, owners, newcomers, effects)
    return effects


def _newest(model: TrainedModel, slots: Array, in_order: bool) -> Array:
    """The places of values that came in this run or, failing that, of the later half of all. For
    want of an order, the rarest stand in for those."""
    values, places, counts = np.unique(slots, return_inverse=True, return_counts=True)
    numbers, before = values.astype(np.int64) - FIRST_FEATURE, model.history.features_before
    later = numbers >= model.feature_count // 2 if in_order else counts == 1
    for new in (numbers >= (before or np.inf), later):
        if np.count_nonzero(new) >= _FEWEST_NEW:
            return np.flatnonzero(new[places])
    return places[:0]


def _follow_labels(
    model: TrainedModel, rows: Rows, owners: Array, newcomers: dict[int, Array], effects: Array
) -> None:
    """The weights of rare values stay near 0, whatever they have in common, so move each effect by
    as much as its rows' labels differ beyond chance."""
    every = np.concatenate(list(newcomers.values()))
    margins = _margins(model, _without(rows, every))
    np.add.at(margins, owners[every], effects[rows.fields[every]])
    for number, entries in newcomers.items():
        own, counts = np.unique(owners[entries], return_counts=True)
        chances, weights = sigmoid(margins[own]), rows.weights[own].astype(float)
        errors = weights * (rows.labels[own] - chances)
        noise = 4 * max(errors @ errors, weights**2 @ (chances * (1 - chances)))
        if (excess := errors.sum()) ** 2 > noise:
            step = _shift(margins[own], weights, weights @ chances + excess - noise / excess)
            effects[number] += step / counts.mean()
            margins[own] += step


def _margins(model: TrainedModel, rows: Rows) -> Array:
    return np.asarray(model.spec.margins(model.parameters, rows) + model.sampling_shift)


def _without(rows: Rows, entries: Array) -> Rows:
    slots = rows.slots.copy()
    slots[entries] = UNSEEN
    return rows._replace(slots=slots)


def _shift(margins: Array, weights: Array, clicks: float) -> float:
    """What must be added to the margins for them to predict that many clicks."""
    shift = 0.0
    for _ in range(20):
        chances = sigmoid(margins + shift)
        step = (clicks - weights @ chances) / (weights @ (chances * (1 - chances)) + 1e-30)
        shift += float(np.clip(step, -1, 1))
        if abs(step) < 1e-3:
            break
    return shift
