"""Training, loading and using a model from Python."""

import dataclasses
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ctrlr.api.arguments import Path, checked
from ctrlr.api.training import Examples, duplicate, train
from ctrlr.config.common import ReadOptions, Resources
from ctrlr.config.encode import EncodeOptions, SamplingOptions
from ctrlr.config.eval import EvalOptions
from ctrlr.config.export import ExportOptions
from ctrlr.config.inspect import InspectOptions
from ctrlr.config.train import RunOptions, TrainOptions
from ctrlr.data.block import Block, Labels
from ctrlr.errors import UsageError
from ctrlr.evaluation import evaluate as evaluation
from ctrlr.evaluation import inspect as inspection
from ctrlr.evaluation.model_scores import accumulator_for
from ctrlr.evaluation.predict import scores_of
from ctrlr.export.formats import export_model, format_for
from ctrlr.inference.predictor import Scorer, score_block
from ctrlr.io.matrices import MatrixSource
from ctrlr.io.scores import checked_arrays
from ctrlr.models import trained as store
from ctrlr.persistence.model_file import load_model, save_model
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.files import check_output
from ctrlr.runtime.threads import ordered_map

log = logging.getLogger(__name__)

_READING = (ReadOptions, Resources)
_TRAINING = (TrainOptions, SamplingOptions, EncodeOptions, RunOptions, *_READING)


class Model:
    """A trained model, from `fit` or `load`. It never changes, so threads may share it."""

    __module__ = "ctrlr"  # pickles name the public class, wherever its code may move

    def __init__(self, stored: store.Model) -> None:
        self._stored = stored

    def predict(self, data: Any, *, margin: bool = False, **options: Any) -> Array:
        """What `ctrlr predict` writes: a score for each row or, for softmax, one for each class.

        `data` is a matrix, a table or paths. With `margin` the scores are logits. A bad row that
        `skip_bad_rows` lets pass scores NaN.
        """
        given, parts = checked(options, *_READING), []
        for block, margins in self._scored(Examples(data), given, labelled=False):
            scores = margins if margin else scores_of(self._stored, margins)
            parts.append(np.insert(scores, block.skipped, np.nan, axis=0))
        return np.concatenate(parts)

    def evaluate(
        self,
        data: Any,
        labels: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """What `ctrlr eval --json` prints. Only a matrix takes `labels` and `weights`."""
        given, examples = checked(options, EvalOptions, *_READING), Examples(data, labels, weights)
        if (inputs := examples.files_or_table()) is not None:
            return dict(evaluation.evaluate_model(self._stored, inputs, given).metrics)
        if given.get("by") or given.get("group"):
            raise UsageError("by= and group= name columns of a table or a log, not of a matrix.")
        accumulator = accumulator_for(self._stored, evaluation.options_for(self._stored, given))
        for block, margins in self._scored(examples, given, labelled=True):
            accumulator.add(block.labels, margins, block.weights)
        return dict(accumulator.metrics())

    def inspect(self, top: int = 20) -> dict[str, Any]:
        """What `ctrlr inspect --json` prints, with the `top` strongest weights."""
        model = self._free_to_settle()
        strongest = inspection.strongest_weights(model, InspectOptions.parse({"top": top}).top)
        return inspection.describe_model(model) | {"strongest": strongest}

    def save(self, path: Path) -> None:
        check_output(os.fspath(path))
        save_model(self._stored, path)

    def export(self, path: Path, format: str | None = None) -> None:
        """Write "onnx", "liblinear" or "tsv"; by default, what the path's extension says."""
        path = os.fspath(path)
        chosen = format_for(path, ExportOptions.parse({"format": format}))
        check_output(path)
        export_model(self._free_to_settle(), path, chosen)

    @property
    def classes(self) -> tuple[int, ...]:
        """The class of each column of a softmax model's scores. Other models have none."""
        return self._stored.classes

    def __repr__(self) -> str:
        options, count = self._stored.options, self._stored.feature_count
        return f"<ctrlr.Model: {options.model}, {options.loss} loss, {count:,} features>"

    def __getstate__(self) -> bytes:
        """A pickle holds the model's file, which later versions will read too."""
        with tempfile.TemporaryDirectory(prefix="ctrlr-") as folder:
            save_model(self._stored, path := os.path.join(folder, "model"))
            with open(path, "rb") as file:
                return file.read()

    def __setstate__(self, content: bytes) -> None:
        with tempfile.TemporaryDirectory(prefix="ctrlr-") as folder:
            with open(path := os.path.join(folder, "model"), "wb") as file:
                file.write(content)
            self._stored = load_model(path)

    def _free_to_settle(self) -> store.Model:
        """Reading weights pays the decay that is owed, which would change this model's rounding."""
        return dataclasses.replace(self._stored, parameters=self._stored.parameters.copy())

    def _scored(
        self, examples: Examples, given: Mapping[str, Any], labelled: bool
    ) -> Iterator[tuple[Block, Array]]:
        model = self._stored
        if (inputs := examples.files_or_table()) is not None:
            return iter(Scorer(model, inputs, given, labelled))
        kind = store.needs_of(model.options).labels if labelled else Labels.IGNORED
        # The rows that `encode` wrote have had the encoder's label applied.
        label = None if model.encoder and model.encoder.positive_label else model.positive_label
        matrix = examples.as_matrix(kind, {"positive_label": label, **given})
        threads = Resources.parse(given).thread_count
        return _scored_matrix(model, matrix, threads)


def _scored_matrix(
    model: store.Model, matrix: MatrixSource, threads: int
) -> Iterator[tuple[Block, Array]]:
    entries = known = 0
    for block, margins, rows in ordered_map(
        lambda block: (block, *score_block(model, block, matrix.name)), matrix.blocks(), threads
    ):
        entries += len(rows.slots)
        known += int(np.count_nonzero(rows.slots))
        yield block, margins
    if model.encoder is not None and known < entries / 10:
        log.warning(
            "the model knows under a tenth of the matrix's features. It was trained on a table or "
            "a raw log, so give it one."
        )


def fit(
    data: Any,
    labels: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    *,
    valid: Any = None,
    resume: Model | Path | None = None,
    **options: Any,
) -> Model:
    """Train as `ctrlr train` does. `options` are its flags, as in `model="fm", factors=8`.

    `data` is paths, a table, or a matrix with its `labels` and perhaps `weights`. So is `valid`,
    where a matrix comes as `(matrix, labels)` or `(matrix, labels, weights)`. A model given as
    `resume` is left as it is.
    """
    given = checked(options, *_TRAINING)
    if "checkpoint_every" in given:
        raise UsageError("Checkpoints are for the command line: use `ctrlr train`.")
    held_out = None
    if valid is not None:
        parts = isinstance(valid, tuple) and len(valid) in (2, 3)
        labelled_matrix = parts and not isinstance(valid[1], str | os.PathLike)
        held_out = Examples(*valid) if labelled_matrix else Examples(valid)
    resumed = None
    if resume is not None:
        resumed = duplicate(resume._stored) if isinstance(resume, Model) else load_model(resume)
    return Model(train(Examples(data, labels, weights), held_out, given, resumed))


def load(path: Path) -> Model:
    """Read a model that `Model.save` or the command line wrote."""
    return Model(load_model(path))


def evaluate(
    labels: ArrayLike,
    scores: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    margin: bool = False,
    threshold: float | None = None,
    at: int | None = None,
) -> dict[str, Any]:
    """What `ctrlr eval --scores --json` prints, for probabilities or, with `margin`, logits."""
    options = EvalOptions.parse({"threshold": threshold, "at": at})
    scored = checked_arrays(labels, scores, weights, probabilities=not margin)
    return dict(evaluation.evaluate_clicks([scored], margin, options).metrics)
