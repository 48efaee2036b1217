"""Making a stored model ready for more rows, also with other columns and crosses."""

import dataclasses
import logging
import math
from collections.abc import Iterable
from operator import ne
from typing import Any

import numpy as np

from ctrlr.config.common import ReadOptions
from ctrlr.config.encode import EncodeOptions, column_key
from ctrlr.config.options import flag_of, suggestion
from ctrlr.config.train import FitOptions, SchemaOptions, TrainOptions
from ctrlr.data.feature_map import BIAS, FIRST_FEATURE
from ctrlr.errors import DataError, ModelError, UsageError, quoted
from ctrlr.features.dataset import Data, inputs_in, is_raw
from ctrlr.features.encoder import GONE, Encoder, field_places, with_fields_of
from ctrlr.features.fields import COLUMN_KINDS
from ctrlr.features.learned.transform import Transform
from ctrlr.features.lookup import refuse_other_keys
from ctrlr.models.base import model_of
from ctrlr.models.loop import VECTOR_START
from ctrlr.models.network import dense_size, layers_in
from ctrlr.models.parameters import Layout, Parameters
from ctrlr.models.trained import TrainedModel
from ctrlr.optim.state import WEIGHT
from ctrlr.runtime.arrays import Array
from ctrlr.training.prune import keep_features

log = logging.getLogger(__name__)


_NO_ENCODER = (
    "the model was trained on plain LibSVM, which is a different encoding. "
    "Resume with such rows, or start afresh."
)

# The options that list columns of a kind.
_LISTS = [
    kind.option
    for kind in COLUMN_KINDS
    if kind.option and getattr(EncodeOptions, kind.option) == ()
]


def prepared(
    model: TrainedModel, options: FitOptions, data: Data, validated: bool, again: bool
) -> FitOptions:
    """Make a stored model ready for more rows, or for the same ones `again`. Returns the options
    for it as it now is."""
    changed = {
        x: own for x, own in options.train.as_dict().items() if own != getattr(model.options, x)
    }
    for member in model.members():
        own = member.options.replace(**changed) if member is not model else options.train
        _continue_with(member, own, validated, again)
    _warn_if_relabelled(model, options.data.read.positive_label)
    # Opening a raw log would advise --label, or count its values, and both would be in vain.
    for first in inputs_in(data)[:1]:
        if model.encoder is None and is_raw(first, options.data) and not options.schema.changed():
            raise DataError(f"it is not LibSVM, and {_NO_ENCODER}", first.name)
    return _change_schema(model, options) if options.schema.changed() else options


def _continue_with(
    model: TrainedModel, options: TrainOptions, validated: bool, again: bool
) -> None:
    if model.checkpoint is not None:
        if model.checkpoint.validated != validated:
            had = "with" if model.checkpoint.validated else "without"
            raise UsageError(f"The checkpoint's run went {had} --valid, and so must this one.")
        return
    if not model.optimizer.online:
        log.warning(
            "%s fits the new rows alone, so what the model learned before is lost.",
            options.optimizer,
        )
    if not options.cap_outliers:
        model.caps = {}
    history = model.history
    history.picked = [
        name for name in history.picked if getattr(options, name) == getattr(model.options, name)
    ]
    history.earlier_epochs = (history.earlier_epochs + history.best_epoch) * again
    model.history = dataclasses.replace(
        history, epochs=[], best_epoch=0, features_before=model.feature_count
    )
    model.parameters.options = options
    model.optimizer.on_resume(options, model.parameters.table)


def with_newer_tables(model: TrainedModel, read: ReadOptions) -> TrainedModel:
    """Its weights stay as they are."""
    from ctrlr.features.logs import with_tables

    if not read.lookup:
        raise UsageError("Name the newer table with --lookup COLUMN=TABLE.")
    refuse_other_keys(model.encoder.tables if model.encoder else (), read)
    assert model.encoder is not None
    newer = dataclasses.replace(model, encoder=with_tables(model.encoder, read), test_rows=())
    return newer.with_members(lambda each: each)


def asks_for_change(model: TrainedModel, options: FitOptions) -> bool:
    """Of the columns, or of how the model learns."""
    old, change = model.encoder, options.schema
    if change.changed() and (
        old is None
        or _changed_options(old, change, options.data.encode).changed() != old.options.changed()
        or _without(change.add_column, _keys(old.columns))
    ):
        return True
    limits = {name: getattr(model.options, name) for name in ("max_features", "expire_after")}
    return options.train.as_dict() | limits != model.options.as_dict()


def settle_calibration(model: TrainedModel, rate: float) -> None:
    """After more rows with this click rate. If those were like the rows that calibrated the model,
    its weights have now learned what the calibration added, and that must not count twice."""
    rates, calibration = model.history.calibrated_rates, model.calibration
    if calibration and rates and 0 < rate < 1 and model.options.positive_weight == 1:
        predicted, actual, learned = (math.log(each / (1 - each)) for each in (*rates, rate))
        if abs(learned - actual) < abs(learned - predicted):
            model.calibration = calibration.for_margins_moved_by(actual - predicted)
            model.history.calibrated_rates = None
            if model.plain:
                model.plain.calibration = model.calibration


def _warn_if_relabelled(model: TrainedModel, positive_label: str | None) -> None:
    """Not an error, since a later log may spell its clicks in another way."""
    stored = model.positive_label or (model.encoder and model.encoder.positive_label) or "1"
    if positive_label is not None and positive_label != stored:
        log.warning(
            "the model's clicks had the label %s, and from now on they have %s. "
            "If these are different events, start afresh.",
            quoted(stored),
            quoted(positive_label),
        )


def check_data(
    model: TrainedModel | None, negatives_kept: float, encoder: Encoder | None, name: str
) -> None:
    """Two encoders are compared where the data is opened."""
    if model is None:
        return
    if model.encoder is None and encoder is not None:
        raise DataError(_NO_ENCODER, name)
    if abs(negatives_kept - model.negatives_kept) > 1e-9 * model.negatives_kept:
        raise ModelError(
            f"The model was trained with negatives kept at {model.negatives_kept:g}, but this data "
            f"has them at {negatives_kept:g}. Match it with --keep-negatives or --negatives-kept."
        )


def _change_schema(model: TrainedModel, options: FitOptions) -> FitOptions:
    """Returns the options for the changed model. A change that is made already is no change."""
    old, flag = model.encoder, flag_of(next(iter(options.schema.changed())))
    if old is None:
        raise UsageError(f"{flag} needs a model that was trained on a raw log.")
    given = options.data.encode
    encoding = _changed_options(old, options.schema, given)
    encoding.check()
    columns = _columns(old, options.schema, options.data.read.columns)
    new = dataclasses.replace(old, options=encoding, columns=columns)
    if new.fields != old.fields and model.checkpoint is not None:
        raise UsageError(f"{flag} cannot change a checkpoint. Finish its run first.")
    new.transform = _moved_transform(old, new, flag)
    for member in model.members():
        _move_to(member, old, new, member is model)
    # Lists may be given as they were, as they now are, or just for what is new.
    settled = {
        name
        for name in (*_LISTS, "drop", "cross")
        if _keys(getattr(given, name))
        <= _keys(getattr(old.options, name) + getattr(encoding, name))
    }
    data = options.data.replace(encode=given.replace(given=given.given - settled))
    return options.replace(data=data, train=options.train.replace(fields=model.options.fields))


def _keys(items: Iterable[Any]) -> set[Any]:
    """Of columns, or of crosses."""
    return {column_key(each) if isinstance(each, str) else frozenset(_keys(each)) for each in items}


def _without(items: Iterable[Any], keys: set[Any]) -> tuple[Any, ...]:
    return tuple(each for each in items if not _keys([each]) <= keys)


def _changed_options(old: Encoder, change: SchemaOptions, given: EncodeOptions) -> EncodeOptions:
    stored, added, dropped = old.options, _keys(change.add_column), _keys(change.drop_column)
    _check(old, change)
    values: dict[str, Any] = {}
    for name in _LISTS:
        kept = _without(getattr(stored, name), dropped)
        named = (each for each in getattr(given, name) if column_key(each) in added)
        values[name] = kept + _without(named, _keys(kept))
    if stored.time and column_key(stored.time) in dropped:
        values |= {"time": None, "time_format": None}
    if given.time and column_key(given.time) in added and not values.get("time", stored.time):
        values |= {"time": given.time, "time_format": given.time_format}
    values["drop"] = _without(stored.drop, added) + _without(change.drop_column, _keys(stored.drop))
    values["outcomes"] = _without(stored.outcomes, added)
    crosses = _without(stored.cross, _keys(change.drop_cross))
    crosses = tuple(names for names in crosses if not _keys(names) & dropped)
    return stored.replace(**values, cross=crosses + _without(change.add_cross, _keys(crosses)))


def _check(old: Encoder, change: SchemaOptions) -> None:
    known = _keys([*old.columns, *old.options.drop, *change.add_column])
    crossed = (name for names in change.add_cross + change.drop_cross for name in names)
    for name in _without([*change.drop_column, *crossed], known):
        hint = suggestion(name, old.columns) or " A new one needs --add-column."
        raise UsageError(f"The model has no column {quoted(name)}.{hint}")
    both = _keys(change.add_column) & _keys(change.drop_column)
    if both or _keys(change.add_cross) & _keys(change.drop_cross):
        raise UsageError("The same column or cross cannot be both added and dropped.")
    for names in _without(change.drop_cross, _keys(old.options.cross)):
        log.warning("the model has no cross %s to drop.", quoted(",".join(names)))


def _columns(old: Encoder, change: SchemaOptions, layout: tuple[str, ...]) -> tuple[str, ...]:
    """They name the columns of later logs without a header, so --columns sets their order."""
    columns = old.columns + _without(change.add_column, _keys(old.columns))
    written = {column_key(name): name for name in columns}  # tokens hold the name as written
    needed = set(written) - _keys([*old.options.left_out, *change.drop_column]) - {""}
    if layout and needed <= _keys(layout) <= set(written):
        return tuple(written[column_key(name)] for name in layout)
    return columns


def _moved_transform(old: Encoder, new: Encoder, flag: str) -> Transform | None:
    """Learned features are numbered in one run, so none can join or leave."""
    lost = set(old.transform.needed_fields() if old.transform else ()) - set(new.fields)
    derived = (len(each.fields) - len(each.column_fields) for each in (old, new))
    if lost or _keys(old.options.quantiles) != _keys(new.options.quantiles) or ne(*derived):
        raise UsageError(
            f"{flag} cannot change what --quantiles, --counts, --lists or --trees learn from. "
            "Train afresh."
        )
    return old.transform and old.transform.moved(new.fields)


def _move_to(model: TrainedModel, old: Encoder, new: Encoder, tells: bool) -> None:
    model.encoder, ids = with_fields_of(old, new, model.features.ids[FIRST_FEATURE:])
    if new.fields == old.fields:
        return
    # From now on a dropped column is unknown in every row, so its effect joins the bias.
    dropped = [model.unseen.pop(name) for name in sorted(model.unseen.keys() - new.field_names)]
    if model.spec.has_weights and model.options.bias:
        model.parameters.table[BIAS, WEIGHT] += sum(dropped)
    if model.parameters.layout.field_count:
        model.parameters = _with_fields(model.parameters, field_places(new, old).clip(0))
    if old.vocabulary is not None:
        keep_features(model, ids != GONE, ids[ids != GONE])
        model.history.features_before = model.feature_count
    for verb, own, other in (("Adding", new, old), ("Dropping", old, new)) * tells:
        if names := [quoted(field.name) for field in own.fields if field not in other.fields]:
            log.info("%s %s.", verb, ", ".join(names))


def _with_fields(old: Parameters, sources: Array) -> Parameters:
    """Field n gets what field `sources[n]` had.

    A new field may copy any other. It has no features yet, so that changes no score, and unlike
    zeros it lets gradients through.
    """
    spec, options = model_of(old.options), old.options.replace(fields=len(sources))
    layout = spec.layout(options)
    # What grows with the fields shows in a layout with one more.
    wider = spec.layout(old.options.replace(fields=old.layout.field_count + 1))
    new = dataclasses.replace(old, options=options, layout=layout)
    if wider.factor_sets != old.layout.factor_sets:
        new.storage, new.slot_count = old.storage[:0], 0
        new.reserve(old.slot_count)
        columns = np.append(
            range(VECTOR_START), VECTOR_START + _runs(sources, layout.factor_stride)
        )
        new.table[:, : len(columns)] = old.table[:, columns]
    if spec.has_layers:
        new.arrays = {
            name: _dense(array, old.layout, layout, wider, sources)
            for name, array in old.arrays.items()
        }
    return new


def _dense(dense: Array, old: Layout, new: Layout, wider: Layout, sources: Array) -> Array:
    moved, inputs = np.zeros(dense_size(new), np.float32), _runs(sources, new.vector_size)
    layers = zip(layers_in(dense, old), layers_in(moved, new), wider.layer_shapes, strict=True)
    for before, after, grown in layers:
        sizes = zip(before.weights.shape, after.weights.shape, grown, strict=True)
        rows, columns = (
            inputs if (size, more) == (len(inputs), wider.input_size) else np.arange(size) % was
            for was, size, more in sizes
        )
        after.weights[:] = before.weights[np.ix_(rows, columns)]
        after.biases[:] = before.biases[columns]
    return moved


def _runs(numbers: Array, length: int) -> Array:
    """The places of these runs, among runs of that length."""
    places: Array = (numbers[:, None] * length + np.arange(length)).reshape(-1)
    return places
