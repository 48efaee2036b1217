"""A model's margins for rows, and for whole inputs."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ctrlr.config.common import Resources
from ctrlr.config.encode import DataOptions
from ctrlr.config.train import NETWORKS
from ctrlr.data.block import Block
from ctrlr.data.feature_map import UNSEEN
from ctrlr.data.windows import Rows, rows_of
from ctrlr.errors import DataError
from ctrlr.features.dataset import Dataset, open_for_scoring
from ctrlr.io.inputs import Input
from ctrlr.models.layout import Layout
from ctrlr.models.loop import score_rows
from ctrlr.models.parameters import Parameters
from ctrlr.models.trained import Model, needs_of
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.threads import ordered_map

log = logging.getLogger(__name__)

Result = TypeVar("Result")
_NO_VARIANCES = np.empty(0)
HOW_TO_ADD_FIELDS = (
    "Give it a raw log, or libffm rows (field:index:value) as `ctrlr encode --format ffm` writes."
)


def check_fields(layout: Layout, rows: Rows, name: str) -> None:
    """Kernels address memory by field, so this comes before each of them."""
    if not layout.field_count or not len(rows.slots):
        return
    if len(rows.fields) != len(rows.slots):
        raise DataError(f"this model needs fields, and it has none. {HOW_TO_ADD_FIELDS}", name)
    if (highest := int(rows.fields.max())) >= layout.field_count:
        raise DataError(
            f"it has field {highest}, but the model has fields 0 to {layout.field_count - 1}. "
            f"Train with --fields {highest + 1} or more.",
            name,
        )


def raw_margins(parameters: Parameters, rows: Rows, variances: Array = _NO_VARIANCES) -> Array:
    """As [rows] or, for softmax, [rows, classes]: before sampling is corrected for."""
    order = np.arange(len(rows.labels), dtype=np.int32)
    if parameters.layout.model in NETWORKS:
        from ctrlr.training.network import network_margins

        return network_margins(parameters, rows, order)
    if parameters.layout.model == "kernel":
        from ctrlr.models.kernel import kernel_margins

        return kernel_margins(parameters, rows)
    margins = np.empty((len(order), parameters.layout.outputs))
    scratch = parameters.scratch_for(rows)
    score_rows(parameters.bind(), rows, order, parameters.clock, False, scratch, margins, variances)
    return margins if parameters.options.loss == "softmax" else margins[:, 0]


def score_block(
    model: Model, block: Block, name: str, calibrated: bool = True
) -> tuple[Array, Rows]:
    """A block's margins as every command reports them, and its rows by slot."""
    rows = rows_of(block, model.features)
    check_fields(model.parameters.layout, rows, name)
    margins = raw_margins(model.parameters, rows)
    if not np.isfinite(margins).all():
        raise DataError("a row's values are so large that its score overflows.", name)
    return model.corrected(margins, calibrated), rows


def margin_deviations(model: Model, block: Block) -> Array:
    """For a Bayesian model, the standard deviation of each row's w·x."""
    rows, variances = rows_of(block, model.features), np.empty(block.rows)
    raw_margins(model.parameters, rows, variances)
    # A feature never seen adds nothing to the margin, but all of its prior to the doubt.
    unseen = np.diff(np.flatnonzero(rows.slots == UNSEEN).searchsorted(rows.offsets))
    deviations: Array = np.sqrt(variances + unseen * (model.options.prior_variance or 0))
    return deviations


def open_for_model(
    model: Model,
    inputs: Sequence[Input],
    given: Mapping[str, Any],
    labelled: bool = True,
    columns: Sequence[str] = (),
) -> Dataset:
    """Data read as the model's own training data was, unless `given` says otherwise."""
    if model.positive_label is not None and given.get("positive_label") is None:
        given = {**given, "positive_label": model.positive_label}
    needs = needs_of(model.options, labelled, tuple(columns))
    return open_for_scoring(inputs, DataOptions.parse(given), needs, model.encoder)


class Scorer:
    """Yields each block of the inputs with its margins."""

    def __init__(
        self,
        model: Model,
        inputs: Sequence[Input],
        given: Mapping[str, Any],
        labelled: bool = True,
        columns: Sequence[str] = (),
        calibrated: bool = True,
    ) -> None:
        self.data = open_for_model(model, inputs, given, labelled, columns)
        self.source = self.data.source
        self.rows = self.entries = 0
        self.unseen = 0  # entries whose index was never seen in training
        self._model, self._calibrated = model, calibrated
        self._threads = Resources.parse(given).thread_count

    def __iter__(self) -> Iterator[tuple[Block, Array]]:
        return self.map(lambda block, margins: (block, margins))

    def map(self, function: Callable[[Block, Array], Result]) -> Iterator[Result]:
        """The function's result for each block and its margins, worked out on the threads."""

        def score(block: Block) -> tuple[Rows, Result]:
            margins, rows = score_block(self._model, block, self.source.name, self._calibrated)
            return rows, function(block, margins)

        for rows, result in ordered_map(score, self.source.blocks(), self._threads):
            self.rows += len(rows.labels)
            self.entries += len(rows.slots)
            self.unseen += len(rows.slots) - int(np.count_nonzero(rows.slots))
            yield result
        if self.entries >= 100 and self.unseen > 0.9 * self.entries:
            log.warning(
                "%s: the model knows under a tenth of its features. Was it encoded another way?",
                self.source.name,
            )
