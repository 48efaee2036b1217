"""Training on whatever Python callers pass, by the job that `ctrlr train` runs."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from ctrlr.api.arguments import files_or_table
from ctrlr.config.encode import DataOptions, EncodeOptions
from ctrlr.config.options import select
from ctrlr.data.block import Labels
from ctrlr.data.feature_map import FIRST_FEATURE, FeatureMap
from ctrlr.errors import UsageError
from ctrlr.features.dataset import Dataset, open_for_scoring, open_for_training, sampled
from ctrlr.io.inputs import Matrix
from ctrlr.io.matrices import MatrixSource
from ctrlr.models.trained import Model
from ctrlr.training.trainer import Job


class Examples(NamedTuple):
    data: Any
    labels: Any = None
    weights: Any = None

    def files_or_table(self) -> Any:
        """None for a matrix, the only kind of data whose labels and weights come apart from it."""
        found = files_or_table(self.data)
        if found is not None and (self.labels is not None or self.weights is not None):
            raise UsageError(
                "Files and tables hold their own labels and weights: a table's columns are named "
                "by label= and weight=. To use a table as a matrix of numbers, pass .to_numpy()."
            )
        return found

    def as_matrix(
        self, kind: Labels, given: Mapping[str, Any], name: str = "the matrix"
    ) -> MatrixSource:
        return MatrixSource(
            Matrix(self.data, self.labels, self.weights, name), kind, given.get("positive_label")
        )


def train(
    examples: Examples, valid: Examples | None, given: Mapping[str, Any], resumed: Model | None
) -> Model:
    """A model that is resumed is changed in place."""
    job = Job(given, valid is not None, resumed)
    encoder = resumed.encoder if resumed else None
    if (inputs := examples.files_or_table()) is not None:
        data = open_for_training(
            inputs, DataOptions.parse(job.given), job.needs, encoder, job.options.seed
        )
    elif unused := select(EncodeOptions, given):
        raise UsageError(f"{next(iter(unused))}= is for tables and raw logs, not for a matrix.")
    else:
        matrix = examples.as_matrix(job.needs.labels, job.given)
        data = sampled(
            Dataset(matrix, encoder), DataOptions.parse(job.given), job.needs, job.options.seed
        )
    held_out = None if valid is None else _open_valid(valid, job, data)
    return job.run(data, held_out, inputs if isinstance(inputs, list) else ())


def _open_valid(valid: Examples, job: Job, training: Dataset) -> Dataset:
    if (inputs := valid.files_or_table()) is None:
        return Dataset(valid.as_matrix(job.needs.labels, job.given, "the validation matrix"))
    return open_for_scoring(inputs, DataOptions.parse(job.given), job.needs, training.encoder)


def duplicate(model: Model) -> Model:
    """A copy that can be trained without changing the original."""
    checkpoint = model.checkpoint
    if checkpoint is not None:
        checkpoint = dataclasses.replace(
            checkpoint, best=checkpoint.best and checkpoint.best.copy()
        )
    return dataclasses.replace(
        model,
        parameters=model.parameters.copy(),
        features=FeatureMap(model.features.ids[FIRST_FEATURE:]),
        history=copy.deepcopy(model.history),
        checkpoint=checkpoint,
    )
