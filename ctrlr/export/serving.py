"""A ctrlr model without what only training needs."""

import dataclasses

from ctrlr.config.encode import DataOptions
from ctrlr.config.scoring import EvalOptions
from ctrlr.errors import UsageError
from ctrlr.evaluation.evaluate import evaluate_model
from ctrlr.export.formats import ExportSpec
from ctrlr.features.dataset import Data
from ctrlr.inference.coefficients import frozen
from ctrlr.metrics.results import Metrics
from ctrlr.models.parameters import FrozenParameters
from ctrlr.models.trained import TrainedModel
from ctrlr.persistence.container import MODEL_FILE
from ctrlr.persistence.model_file import save_model
from ctrlr.registry import MODELS


def write(model: TrainedModel, path: str) -> int:
    if path == "-":
        raise UsageError("A model needs a file: give -o a path.")
    model = frozen(model)
    if model.encoder is not None:
        from ctrlr.export.description import row_vectors

        model = dataclasses.replace(model, test_rows=tuple(row_vectors(model, model.encoder)))
    save_model(model, path)
    return model.feature_count


def with_half_vectors(model: TrainedModel) -> TrainedModel:
    if not model.spec.has_embeddings:
        able = MODELS.names_where(lambda spec: spec.has_embeddings, "and")
        raise UsageError(
            f"--float16 is for the vectors of {able}, and --model {model.options.model} has none."
        )
    model = frozen(model)
    assert isinstance(model.parameters, FrozenParameters)
    return dataclasses.replace(model, parameters=model.parameters.halved()).with_members(
        with_half_vectors
    )


def cost_of(model: TrainedModel, export: TrainedModel, data: Data, options: DataOptions) -> Metrics:
    """Both models' log loss on the data or, if they have none, the metric of their loss."""
    name = "log_loss" if model.gives_probabilities else model.loss.metric
    before, after = (
        evaluate_model(each, data, EvalOptions(), options).metrics[name] for each in (model, export)
    )
    return {"metric": name, "before": before, "after": after}


SPEC = ExportSpec(write, lambda model: True, MODEL_FILE, suffix="ctrlr", is_model=True)
