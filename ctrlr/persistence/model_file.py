"""A model to and from its file. docs/formats.md describes what is stored."""

import dataclasses
import os
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import asdict

from ctrlr.config.train import TrainOptions
from ctrlr.data.feature_map import BIAS, FIRST_FEATURE, FeatureMap, SortedMap
from ctrlr.errors import CtrlrError, ModelError, quoted
from ctrlr.features.encoder import restored_encoder
from ctrlr.losses.base import loss_of
from ctrlr.metrics.calibration import Calibration
from ctrlr.models.base import model_of
from ctrlr.models.parameters import FrozenParameters, Parameters
from ctrlr.models.trained import Checkpoint, History, Joint, TrainedModel, Usage
from ctrlr.optim.base import Rates, optimizer_of
from ctrlr.persistence import schema
from ctrlr.persistence.container import read_container, write_container
from ctrlr.persistence.migrate import restored_profile
from ctrlr.registry import LOSSES, MODELS, OPTIMIZERS
from ctrlr.rules import check
from ctrlr.runtime.arrays import Array

_CHECKED_AT_ONCE = 1 << 18
_ENCODER, _BEST, _USAGE, _PLAIN = "encoder.", "best.", "usage.", "plain."
_UPGRADE = "It is from a newer version, so upgrade ctrlr."


def save_model(model: TrainedModel, path: str | os.PathLike[str]) -> None:
    document, arrays = _stored(model)
    if model.encoder is not None:
        document.encoder, encoder_arrays = model.encoder.stored()
        arrays |= _prefixed(_ENCODER, encoder_arrays)
    write_container(os.fspath(path), msgspec.to_builtins(document, enc_hook=float), arrays)


def _stored(model: TrainedModel) -> tuple[schema.StoredModel, dict[str, Array]]:
    """All but its encoder."""
    checkpoint = None
    parameters, features = model.parameters, model.features
    if isinstance(parameters, FrozenParameters):
        assert isinstance(features, SortedMap)
        ids, starts, dropped, _ = features.table
        arrays = {"ids": ids, "id_starts": starts, "dropped": dropped, "weights": parameters.table}
        if parameters.layout.has_vectors:
            arrays["vectors"] = parameters.embeddings
        arrays |= parameters.arrays
    else:
        # In the order of their slots: sorting would take a tenth of a run, and a copy of the table.
        ids, arrays = features.ids[FIRST_FEATURE : parameters.slot_count], _arrays(parameters)
        arrays["ids"] = ids if ids.max(initial=0) >> 32 else ids.astype(np.uint32)
    if model.usage is not None:
        arrays |= _prefixed(_USAGE, model.usage._asdict())
    if (at := model.checkpoint) is not None:
        checkpoint = schema.StoredCheckpoint(**vars(at) | {"best": at.best and _state(at.best)})
        arrays |= _prefixed(_BEST, _arrays(at.best) if at.best else {})
    document = schema.StoredModel(
        options=schema.StoredOptions(**model.options.as_dict()),
        state=_state(parameters),
        history=schema.StoredHistory(**vars(model.history)),
        classes=model.classes,
        positive_label=model.positive_label,
        negatives_kept=model.negatives_kept,
        calibration=None if model.calibration is None else model.calibration.stored(),
        encoder=None,
        checkpoint=checkpoint,
        serving=schema.StoredServing(model.test_rows) if model.is_frozen else None,
        caps=tuple(sorted(model.caps.items())),
        unseen=model.unseen,
        profile=msgspec.convert(
            model.profile, tuple[schema.StoredPeriod, ...], from_attributes=True
        ),
    )
    if model.plain is not None:
        document.plain, own = _stored(model.plain)
        arrays |= _prefixed(_PLAIN, own)
    for number, head in enumerate(model.heads, 1):
        stored, own = _stored(head)
        document.heads, document.joint = (*document.heads, stored), model.joint
        arrays |= _prefixed(f"head{number}.", own)
    return document, arrays


def _arrays(parameters: Parameters) -> dict[str, Array]:
    table = parameters.table
    arrays = {"table": table[FIRST_FEATURE:], "bias": table[BIAS], **parameters.arrays}
    if not _are_finite(arrays):
        raise ModelError("Training diverged: a weight is no longer finite. Lower --lr.")
    return arrays


def _state(parameters: Parameters) -> schema.StoredState:
    rates = schema.StoredRates(**vars(parameters.rates))
    evidence = tuple(parameters.evidence.tolist())
    return schema.StoredState(rates, parameters.clock, parameters.flushed_steps, evidence)


def load_model(path: str | os.PathLike[str], mapped: bool = False) -> TrainedModel:
    """`mapped` lets processes share an export. It is for a file that nothing will write into."""
    document, arrays = read_container(os.fspath(path), mapped)
    try:
        stored = msgspec.convert(document, schema.StoredModel)
        _require(not stored.unseen or bool(stored.encoder), "unseen values")
        model = _restored(stored, arrays)
        outputs = len(model.encoder.options.outputs) if model.encoder else 1
        sizes = {model.label_count, *map(len, (model.joint.together, *model.joint.together))}
        _require(
            len(model.heads) == outputs - 1 and model.joint.valued < model.label_count, "labels"
        )
        _require(not model.heads or len(sizes) == 1, "labels")
        return model.with_members(lambda each: each)
    except (CtrlrError, KeyError, ValueError, msgspec.ValidationError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        advice = f". {_UPGRADE}" * ("unknown field" in cause)
        raise ModelError(f"{os.fspath(path)}: the model cannot be used: {cause}{advice}") from error


def _restored(stored: schema.StoredModel, arrays: dict[str, Array]) -> TrainedModel:
    options, ids = _options(stored.options), arrays["ids"]
    _require(ids.dtype in (np.uint32, np.uint64) and ids.ndim == 1, "indices")
    _require(list(stored.classes) == sorted(set(stored.classes)), "classes")
    _require(bool(stored.classes) == loss_of(options).multiclass, "classes")
    _require(set(stored.history.picked) <= set(options.as_dict()), "history")
    _require(not (stored.unseen and stored.classes), "unseen values")
    plain = _restored(stored.plain, _taken(arrays, _PLAIN)) if stored.plain else None
    heads = [_restored(x, _taken(arrays, f"head{n}.")) for n, x in enumerate(stored.heads, 1)]
    _require(all(index < 1 << 64 for index, _ in stored.caps), "caps")
    _require(all(each.sampled or not each.columns for each in stored.profile), "profile")
    encoder_arrays, best = _taken(arrays, _ENCODER), _taken(arrays, _BEST)
    usage = _usage(_taken(arrays, _USAGE), len(ids))
    parameters = _empty_parameters(options, stored.classes, stored.state)
    if stored.serving is None:
        features = FeatureMap(arrays.pop("ids"))
        _require(features.count == len(ids) + FIRST_FEATURE, "indices")
        _fill(parameters, len(ids), arrays)
        # Nothing may keep this file mapped, since training may write over it.
        encoder_arrays = {name: array.copy() for name, array in encoder_arrays.items()}
    else:
        features = _sorted_map(arrays)
        parameters = _frozen(parameters, features.count, arrays)
    model = TrainedModel(parameters, features, History(**asdict(stored.history)), usage=usage)
    model.positive_label, model.negatives_kept = stored.positive_label, stored.negatives_kept
    model.caps, model.unseen, model.plain = dict(stored.caps), stored.unseen, plain
    model.heads, model.joint = tuple(heads), Joint(*stored.joint or ())
    if stored.serving is not None:
        model.test_rows = stored.serving.test_rows
    if stored.calibration is not None:
        model.calibration = Calibration.from_stored(stored.calibration)
    if stored.encoder is not None:
        model.encoder = restored_encoder(stored.encoder, encoder_arrays)
    model.profile = restored_profile(stored.profile, model.encoder)
    if (at := stored.checkpoint) is not None:
        model.checkpoint = Checkpoint(**asdict(at))
        if at.best is not None:
            model.checkpoint.best = _empty_parameters(options, stored.classes, at.best)
            _fill(model.checkpoint.best, len(ids), best)
    return model


def _sorted_map(arrays: dict[str, Array]) -> SortedMap:
    ids, starts, dropped = arrays.pop("ids"), arrays.pop("id_starts"), arrays.pop("dropped")
    _require(starts.dtype == np.uint32 and dropped.dtype == np.uint64, "indices")
    _require(starts.ndim == dropped.ndim == 1, "indices")
    features = SortedMap(ids, starts, dropped)
    _require(features.is_sound(), "order of indices")
    return features


def _usage(arrays: dict[str, Array], most: int) -> Usage | None:
    if not arrays:
        return None
    counts, idle = arrays["counts"], arrays["idle"]
    _require(counts.dtype == np.float32 and idle.dtype == np.uint16, "usage")
    _require(counts.ndim == 1 and counts.shape == idle.shape and len(idle) <= most, "usage")
    return Usage(counts.copy(), idle.copy())


def _options(stored: schema.StoredOptions) -> TrainOptions:
    values: dict[str, Any] = asdict(stored)
    for kind, known in (("model", MODELS), ("loss", LOSSES), ("optimizer", OPTIMIZERS)):
        if values[kind] not in known:
            raise ValueError(f"its {kind} {quoted(values[kind])} is unknown. {_UPGRADE}")
    _require(not MODELS[values["model"]].searches, "kind of model")
    if "patience" not in OPTIMIZERS[values["optimizer"]].options:
        values["patience"] = None  # formats 1 and 2 stored a default
    return check(TrainOptions.parse(values))


def _empty_parameters(
    options: TrainOptions, classes: tuple[int, ...], state: schema.StoredState
) -> Parameters:
    spec, rates = model_of(options), Rates(**asdict(state.rates))
    layout = dataclasses.replace(spec.layout(options), outputs=len(classes) or 1)
    _require(spec.has_embeddings == (layout.vector_size > 0), "factors")
    optimizer_of(options).check_rates(rates)
    parameters = Parameters(options, layout, 0, rates, state.clock, state.settled_steps, classes)
    parameters.evidence[:] = state.evidence
    return parameters


def _fill(parameters: Parameters, count: int, arrays: dict[str, Array]) -> None:
    spec, width = model_of(parameters.options), parameters.layout.width
    _require(_are_finite(arrays), "weights")
    table, bias = arrays.pop("table"), arrays.pop("bias")
    _require((table.shape, bias.shape) == ((count, width), (width,)), "arrays")
    _require(table.dtype == bias.dtype == np.float32, "weights")
    parameters.reserve(count + FIRST_FEATURE)
    parameters.table[FIRST_FEATURE:], parameters.table[BIAS] = table, bias
    parameters.arrays = {name: array.copy() for name, array in arrays.items()}
    _require(spec.stored_arrays_fit(parameters), spec.arrays_name)


def _frozen(empty: Parameters, slots: int, arrays: dict[str, Array]) -> Parameters:
    layout, options, spec = empty.layout, empty.options, model_of(empty.options)
    _require(_are_finite(arrays), "weights")
    weights = arrays.pop("weights")
    vectors = arrays.pop("vectors") if layout.has_vectors else np.zeros((slots, 0), np.float32)
    width = layout.outputs + optimizer_of(options).has_variance + (vectors.dtype == np.float16)
    shapes = (slots, width), (slots, layout.vector_size)
    _require((weights.shape, vectors.shape) == shapes, "arrays")
    _require(weights.dtype == np.float32 and vectors.dtype in (np.float16, np.float32), "arrays")
    empty.slot_count, empty.arrays, empty.storage = slots, arrays, weights.reshape(-1)
    parameters = FrozenParameters(**vars(empty), embeddings=vectors)
    _require(spec.stored_arrays_fit(parameters), spec.arrays_name)
    return parameters


def _are_finite(arrays: dict[str, Array]) -> bool:
    """It also brings every page into memory, so that no request waits for one."""
    return all(
        np.isfinite(flat[first : first + _CHECKED_AT_ONCE]).all()
        for flat in (array.reshape(-1) for array in arrays.values())
        for first in range(0, len(flat), _CHECKED_AT_ONCE)
    )


def _prefixed(prefix: str, arrays: dict[str, Array]) -> dict[str, Array]:
    return {prefix + name: array for name, array in arrays.items()}


def _taken(arrays: dict[str, Array], prefix: str) -> dict[str, Array]:
    names = [name for name in arrays if name.startswith(prefix)]
    return {name.removeprefix(prefix): arrays.pop(name) for name in names}


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"something is wrong with its {what}.")
