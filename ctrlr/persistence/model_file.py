"""A model to and from its file. docs/formats.md describes what is stored."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from ctrlr import limits
from ctrlr.config.train import NETWORKS, TrainOptions
from ctrlr.data.feature_map import BIAS, FIRST_FEATURE, FeatureMap
from ctrlr.errors import CtrlrError, ModelError
from ctrlr.models.layout import Layout
from ctrlr.models.parameters import Parameters, Rates
from ctrlr.models.trained import Checkpoint, History, Model
from ctrlr.persistence.container import read_container, write_container
from ctrlr.runtime.arrays import Array

Record = TypeVar("Record", History, Checkpoint, Rates)
_ENCODER, _BEST = "encoder.", "best."


def save_model(model: Model, path: str | os.PathLike[str]) -> None:
    # In the order of their slots: sorting would take a tenth of a run, and a copy of the table.
    ids = model.features.ids[FIRST_FEATURE : model.parameters.slot_count]
    state, arrays = _stored(model.parameters)
    arrays["ids"] = ids if ids.max(initial=0) >> 32 else ids.astype(np.uint32)
    document: dict[str, Any] = {
        # Every option, so that a later change of a default cannot change this model.
        "options": model.options.as_dict(),
        "state": state,
        "history": dataclasses.asdict(model.history),
        "classes": model.classes,
        "positive_label": model.positive_label,
        "negatives_kept": model.negatives_kept,
        "calibration": None if model.calibration is None else model.calibration.stored(),
        "encoder": None,
        "checkpoint": None,
    }
    if model.encoder is not None:
        document["encoder"], vocabulary = model.encoder.stored()
        arrays |= {_ENCODER + name: array for name, array in vocabulary.items()}
    if model.checkpoint is not None:
        document["checkpoint"] = {**vars(model.checkpoint), "best": None}
        if model.checkpoint.best is not None:
            document["checkpoint"]["best"], best = _stored(model.checkpoint.best)
            arrays |= {_BEST + name: array for name, array in best.items()}
    write_container(os.fspath(path), document, arrays)


def _stored(parameters: Parameters) -> tuple[dict[str, Any], dict[str, Array]]:
    table = parameters.table
    arrays = {"table": table[FIRST_FEATURE:], "bias": table[BIAS], **parameters.arrays}
    if not all(map(_is_finite, arrays.values())):
        raise ModelError("Training diverged: a weight is no longer finite. Lower --lr.")
    state = {
        "rates": dataclasses.asdict(parameters.rates),
        "clock": parameters.clock,
        "settled_steps": parameters.settled_steps,
    }
    return state, arrays


def _is_finite(array: Array) -> bool:
    return bool(np.isfinite(array.min(initial=0)) and np.isfinite(array.max(initial=0)))


def load_model(path: str | os.PathLike[str]) -> Model:
    document, arrays = read_container(os.fspath(path))
    try:
        return _restored(document, arrays)
    except (CtrlrError, KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ModelError(f"{os.fspath(path)}: the model cannot be used: {cause}") from error


def _restored(document: dict[str, Any], arrays: dict[str, Array]) -> Model:
    options = TrainOptions.parse(document["options"])
    classes = tuple(document["classes"])
    _require(all(type(label) is int and abs(label) < 2**53 for label in classes), "classes")
    _require(list(classes) == sorted(set(classes)) and len(classes) <= limits.CLASSES, "classes")
    _require(bool(classes) == (options.loss == "softmax"), "classes")
    layout = Layout.of(options, len(classes) or 1)
    _require(not layout.has_vectors or layout.vector_size > 0, "factors")
    ids = arrays.pop("ids")
    _require(ids.dtype in (np.uint32, np.uint64) and ids.ndim == 1, "indices")
    vocabulary, best = _taken(arrays, _ENCODER), _taken(arrays, _BEST)
    model = Model(
        _parameters(options, layout, len(ids), document["state"], arrays),
        FeatureMap(ids),
        _record(History, document["history"]),
        classes,
        document["positive_label"],
        document["negatives_kept"],
    )
    _require(model.features.count == len(ids) + FIRST_FEATURE, "indices")
    _require(isinstance(model.positive_label, str | None), "positive label")
    _require(0 < model.negatives_kept <= 1, "sampling rate")
    _require(all(isinstance(word, str) for word in model.history.inputs), "history")
    _require(set(model.history.picked) <= set(document["options"]), "history")
    metrics = (figure for epoch in model.history.epochs for figure in epoch.values())
    _require(all(isinstance(figure, int | float | None) for figure in metrics), "history")
    if document["calibration"] is not None:
        from ctrlr.metrics.calibration import Calibration

        model.calibration = Calibration.from_stored(document["calibration"])
    if document["encoder"] is not None:
        from ctrlr.features.encoder import Encoder

        model.encoder = Encoder.from_stored(document["encoder"], vocabulary)
    if (saved := document["checkpoint"]) is not None:
        model.checkpoint = _record(Checkpoint, {**saved, "best": None})
        if saved["best"] is not None:
            model.checkpoint.best = _parameters(options, layout, len(ids), saved["best"], best)
    return model


def _parameters(
    options: TrainOptions,
    layout: Layout,
    count: int,
    state: Mapping[str, Any],
    arrays: dict[str, Array],
) -> Parameters:
    shapes: dict[str, tuple[int, ...]] = {"table": (count, layout.width), "bias": (layout.width,)}
    if layout.model in NETWORKS:
        from ctrlr.models.layers import dense_size

        shapes["dense"] = shapes["dense_squares"] = (dense_size(layout),)
    landmarks = {}
    if layout.model == "kernel":
        from ctrlr.models.kernel import take_stored

        landmarks = take_stored(arrays, options, count)
    _require({name: array.shape for name, array in arrays.items()} == shapes, "arrays")
    _require(all(a.dtype == np.float32 and _is_finite(a) for a in arrays.values()), "weights")
    clock, settled_steps = state["clock"], state["settled_steps"]
    _require(
        all(type(steps) is int and 0 <= steps < 2**62 for steps in (clock, settled_steps)), "steps"
    )
    rates = _record(Rates, state["rates"])
    _require(min(rates.lr, rates.factor_lr, rates.layer_lr) > 0, "rates")
    parameters = Parameters(options, layout, 0, rates, clock, settled_steps)
    parameters.reserve(count + FIRST_FEATURE)
    parameters.table[FIRST_FEATURE:] = arrays.pop("table")
    parameters.table[BIAS] = arrays.pop("bias")
    parameters.arrays = {name: array.copy() for name, array in (arrays | landmarks).items()}
    parameters.bind()  # raises if the rates are ones that no rule can take
    return parameters


def _taken(arrays: dict[str, Array], prefix: str) -> dict[str, Array]:
    names = [name for name in arrays if name.startswith(prefix)]
    return {name.removeprefix(prefix): arrays.pop(name) for name in names}


def _record(cls: type[Record], values: Mapping[str, Any]) -> Record:
    """Each value must be of its default's type, and no number negative."""
    defaults = vars(cls())
    for name, value in values.items():
        _require(type(value) is type(defaults[name]), name)
        _require(not isinstance(value, int | float) or 0 <= value < math.inf, name)
    return cls(**values)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"something is wrong with its {what}.")
