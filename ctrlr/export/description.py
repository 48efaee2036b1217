"""What an export says of itself: the kind of model, its encoding, and rows to test a scorer on."""

from typing import Any

import numpy as np

from ctrlr.data.block import Block
from ctrlr.inference.predictor import Predictor
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array

VERSION = 1
_TEST_VALUES: list[list[float]] = [[], [1.0], [1.0, 1.0, 1.0, 1.0], [2.0, -0.5, 0.25]]


def description(model: TrainedModel, indices: Array) -> dict[str, Any]:
    """`indices` are those exported."""
    encoding = None
    if model.encoder is not None:
        from ctrlr.export.row_vectors import row_vectors
        from ctrlr.features.naming import describe

        encoder = model.encoder
        encoding = describe(encoder) | {
            "time_format": encoder.options.time_format or encoder.time_format_seen,
            "test_rows": row_vectors(model, encoder),
        }
    return {
        "version": VERSION,
        "model": model.options.model,
        "loss": model.options.loss,
        "link": model.link.name,
        "classes": list(model.classes) or None,
        "test_vectors": [_test_row(model, indices, each[: len(indices)]) for each in _TEST_VALUES],
        "encoding": encoding,
    }


def _test_row(model: TrainedModel, indices: Array, values: list[float]) -> dict[str, Any]:
    """A row of features from all over the model, scored by the code that `predict` runs."""
    count, field_count = len(values), model.parameters.layout.field_count
    chosen = indices[np.arange(count) * len(indices) // max(count, 1)]
    fields = (np.arange(count) % field_count).astype(np.uint16) if field_count else None
    offsets = np.array([0, count], np.int64)
    block = Block(offsets, chosen, np.zeros(1), np.array(values, np.float32), fields=fields)
    predictor = Predictor(model)
    margins = predictor.margins(predictor.rows(block), "a test vector")
    return {
        "indices": chosen.tolist(),
        "values": values,
        **({} if fields is None else {"fields": fields.tolist()}),
        "margin": margins[0].tolist(),
        "score": predictor.scores(margins)[0].tolist(),
    }
