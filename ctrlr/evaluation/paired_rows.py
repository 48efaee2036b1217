"""Two models' outcomes on the very same rows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ctrlr.config.encode import DataOptions
from ctrlr.config.eval import EvalOptions
from ctrlr.data.row_marks import MarkFinder
from ctrlr.errors import DataError
from ctrlr.evaluation.kept_rows import KeptRows, Keys, segments
from ctrlr.evaluation.model_scores import ModelScores, accumulator_for
from ctrlr.features.dataset import Data
from ctrlr.io.replay import Replay
from ctrlr.metrics.columns import part
from ctrlr.metrics.results import Metrics
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.progress import Progress

log = logging.getLogger(__name__)

ROLES = ("baseline", "candidate")


@dataclass(frozen=True)
class PairedRows:
    labels: Array
    stored_weights: Array | None  # None when all are 1
    outcomes: tuple[Array, Array]  # the baseline's and the candidate's

    @property
    def weights(self) -> Array:
        stored = self.stored_weights
        return np.broadcast_to(1.0, len(self.labels)) if stored is None else stored

    def part(self, rows: Array | slice) -> "PairedRows":
        baseline, candidate = (each[rows] for each in self.outcomes)
        return PairedRows(self.labels[rows], part(self.stored_weights, rows), (baseline, candidate))


class Pairing(NamedTuple):
    rows: PairedRows  # those that both models can read
    segments: list[tuple[Metrics, Array]]
    learners: list[str]  # the roles of the models that learned from some of the data


def pair_rows(
    models: Sequence[TrainedModel],
    data: Data,
    options: DataOptions,
    by: Sequence[str],
    progress: Progress,
) -> Pairing:
    """Each model reads the data in its own way, so a pipe is first copied to a temporary file."""
    if isinstance(data, Sequence):
        folder = options.resources.temp_dir
        data = [Replay(each, folder) if each.size is None else each for each in data]
    keys, sides, readable = {column: Keys() for column in by}, [], []
    learners = []
    for role, model in zip(ROLES, models, strict=True):
        columns = list(keys) if role == "baseline" else []
        scores = ModelScores(model, data, options, columns, progress=progress, stage=role)
        accumulator, kept = accumulator_for(model, EvalOptions()), KeptRows(model.loss.binary)
        marks = scores.marks = MarkFinder(model.profile)
        for batch in scores:
            kept.add(batch.labels, accumulator.outcomes(batch.labels, batch.scores), batch.weights)
            for column in columns:
                keys[column].add(batch.keys[column])
        sides.append(kept.arrays())
        files = {each.fingerprint for each in data} if isinstance(data, Sequence) else set()
        if marks.found or files.intersection(model.history.inputs):
            learners.append(role)
        skipped = np.concatenate([np.empty(0, np.int64), *scores.skipped])
        readable.append(np.insert(np.ones(len(kept), np.bool_), skipped, False))

    differ = DataError(
        "the two models read different labels or weights from it. They must agree on --label, "
        "--positive-label, --weight and --impressions. With --impressions, also mend any row "
        "that only one of them skips.",
        scores.name,
    )
    if len(readable[0]) != len(readable[1]):
        raise differ
    both = readable[0] & readable[1]
    if not both.any():
        raise DataError("no row can be read by both models.", scores.name)
    shared = [slice(None) if both.all() else both[each] for each in readable]
    first, second = (
        PairedRows(labels, weights, (outcomes, outcomes)).part(rows)
        for (labels, outcomes, weights), rows in zip(sides, shared, strict=True)
    )
    if (first.labels != second.labels).any() or (first.weights != second.weights).any():
        raise differ
    if dropped := np.count_nonzero(readable[0] ^ readable[1]):
        log.warning("rows that only one model can read are left out for both: %s.", f"{dropped:,}")
    paired = replace(first, outcomes=(first.outcomes[0], second.outcomes[0]))
    numbered = {column: keys.pop(column).numbered() for column in list(keys)}
    numbered = {name: (rows[shared[0]], values) for name, (rows, values) in numbered.items()}
    return Pairing(paired, list(segments(numbered, paired.stored_weights)), learners)
