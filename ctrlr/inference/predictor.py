"""A trained model's margins and scores, for a block of rows or for whole inputs."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ctrlr.config.encode import DataOptions
from ctrlr.data.block import Block
from ctrlr.data.feature_map import UNSEEN
from ctrlr.data.windows import Rows, rows_of
from ctrlr.errors import DataError
from ctrlr.features.dataset import Data, Dataset, open_for_scoring
from ctrlr.io.inputs import Matrix
from ctrlr.models.base import check_fields
from ctrlr.models.trained import TrainedModel
from ctrlr.monitoring.diagnostics import unseen_values, warn
from ctrlr.monitoring.statistics import StatsCollector
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.threads import ordered_map

if TYPE_CHECKING:
    from ctrlr.inference.feed import Feed
    from ctrlr.inference.scorer import ScorerPool

Result = TypeVar("Result")

SAMPLED_ROWS = 512  # enough to tell that a column is largely unseen


@dataclass(frozen=True)
class Predictor:
    """It never changes the model, and each call has scratch space of its own, so any number of
    threads may share it. Margins include the sampling correction and any calibration."""

    model: TrainedModel
    feed: "Feed | None" = None  # for `score` and `rank`, in place of what the model has stored
    all_outputs: bool = False  # whether a model with several gives a column for each

    def score(self, row: Mapping[str, Any]) -> Any:
        """One raw row's score: a float or, for softmax, an array with one for each class."""
        scorer = (pool := self._scorers).borrow()
        try:
            return scorer.score(row)
        finally:
            pool.idle.append(scorer)

    def rank(self, context: Mapping[str, Any], candidates: Sequence[Mapping[str, Any]]) -> Any:
        """The score of each candidate, whose columns are laid over those of the context."""
        if isinstance(candidates, Mapping | str) or not isinstance(candidates, Iterable):
            kind = type(candidates).__name__
            raise DataError(f"The candidates must be a list of dicts, but are a {kind}.")
        scorer = self._scorers.borrow()
        try:
            scores = scorer.rank(context, list(candidates))
            return dict(zip(scorer.outputs, scores.T, strict=True)) if scorer.outputs else scores
        finally:
            self._scorers.idle.append(scorer)

    @functools.cached_property
    def _scorers(self) -> "ScorerPool":
        from ctrlr.inference.scorer import ScorerPool  # it loads pyarrow

        return ScorerPool(self.model, self.feed)

    def margins(self, rows: Rows, name: str) -> Array:
        """As [rows] or [rows, classes]. `name` is what an error calls the rows."""
        model = self.model
        check_fields(model.parameters.layout, rows, name)
        margins = model.spec.margins(model.parameters, rows) + model.unseen_margins(rows)
        if not np.isfinite(margins).all():
            raise DataError("a row's values are so large that its score overflows.", name)
        return np.asarray(model.correction()(margins))

    def block_margins(self, block: Block, name: str, rows: Rows | None = None) -> Array:
        """`rows` are the block's."""
        model, encoder = self.model, self.model.encoder
        if not (model.heads and encoder):
            return self._own_margins(block, name, rows)
        shared = encoder.for_member(block)

        def own(output: int) -> Array:
            if not output:
                return self._own_margins(block, name, rows)
            return Predictor(model.heads[output - 1]).block_margins(shared, name)

        return (
            model.all_margins(own) if self.all_outputs else model.output_margins(own, model.judged)
        )

    def _own_margins(self, block: Block, name: str, rows: Rows | None) -> Array:
        """Rows whose feed is stale get those of the plain model."""
        plain, encoder = self.model.plain, self.model.encoder
        margins = self.margins(self.rows(block) if rows is None else rows, name)
        if plain and encoder and len(stale := encoder.stale_rows(block)):
            own = encoder.for_member(block.gather(stale), live=False)
            margins[stale] = Predictor(plain).block_margins(own, name)
        return margins

    def scores(self, margins: Array) -> Array:
        """Probabilities if the model has any, and else its margins or predicted values."""
        if self.all_outputs and self.model.heads:
            return self.model.all_scores(margins)
        return self.model.link.apply(margins)

    def rows(self, block: Block) -> Rows:
        return self.model.capped(rows_of(block, self.model.features))

    def deviations(self, block: Block) -> Array:
        """For a Bayesian model, the standard deviation of each row's w·x."""
        model, rows, variances = self.model, self.rows(block), np.empty(block.rows)
        model.spec.margins(model.parameters, rows, variances)
        # A feature never seen adds all of its prior to the doubt.
        unseen = np.diff(np.flatnonzero(rows.slots == UNSEEN).searchsorted(rows.offsets))
        deviations: Array = np.sqrt(variances + unseen * (model.options.prior_variance or 0))
        return deviations

    def stream(
        self, data: Data, options: DataOptions, labelled: bool = True, columns: Sequence[str] = ()
    ) -> "ScoredStream":
        """The data, read as the model's own training data was unless `options` say otherwise."""
        model, read = self.model, options.read
        read = read.replace(positive_label=read.positive_label or model.positive_label)
        stats = StatsCollector(sample_rows=SAMPLED_ROWS)
        needs = replace(model.needs(labelled, tuple(columns)), observer=stats)
        opened = open_for_scoring(data, options.replace(read=read), needs, model.encoder)
        return ScoredStream(self, opened, options.threads, isinstance(data, Matrix), stats)


@dataclass
class ScoredStream:
    """Yields each block with its margins, once."""

    predictor: Predictor
    data: Dataset
    threads: int
    is_matrix: bool
    stats: StatsCollector
    rows: int = 0
    entries: int = 0
    unseen: int = 0  # entries whose index was never seen in training

    def __iter__(self) -> Iterator[tuple[Block, Array]]:
        return self.map(lambda block, margins: (block, margins))

    def map(self, function: Callable[[Block, Array], Result]) -> Iterator[Result]:
        """The function's result for each block and its margins, worked out on the threads."""

        def score(block: Block) -> tuple[Rows, Result]:
            rows = self.predictor.rows(block)
            return rows, function(
                block, self.predictor.block_margins(block, self.data.source.name, rows)
            )

        for rows, result in ordered_map(score, self.data.source.blocks(), self.threads):
            self.rows += len(rows.labels)
            self.entries += len(rows.slots)
            self.unseen += len(rows.slots) - int(np.count_nonzero(rows.slots))
            yield result
        counts = self.entries, self.unseen, self.is_matrix
        if self.predictor.model.judged:  # the first label's pass has told
            return
        warn(unseen_values(self.predictor.model, self.stats, *counts), about=self.data.source.name)
