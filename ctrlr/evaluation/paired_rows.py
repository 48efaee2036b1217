"""Two models' outcomes on the very same rows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctrlr.config.encode import DataOptions
from ctrlr.config.eval import EvalOptions
from ctrlr.errors import DataError
from ctrlr.evaluation.kept_rows import KeptRows, Keys
from ctrlr.evaluation.model_scores import ModelScores, accumulator_for
from ctrlr.features.dataset import Data
from ctrlr.io.replay import Replay
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.progress import Progress

log = logging.getLogger(__name__)

ROLES = ("baseline", "candidate")


@dataclass(frozen=True)
class PairedRows:
    labels: Array
    weights: Array
    outcomes: tuple[Array, Array]  # the baseline's and the candidate's

    def part(self, rows: Array) -> "PairedRows":
        baseline, candidate = self.outcomes
        return PairedRows(self.labels[rows], self.weights[rows], (baseline[rows], candidate[rows]))


def pair_rows(
    models: Sequence[TrainedModel],
    data: Data,
    options: DataOptions,
    by: Sequence[str],
    progress: Progress,
) -> tuple[PairedRows, dict[str, tuple[Array, Any]]]:
    """The rows that both models can read and, for each of `by`, their `Keys.numbered`.

    Each model reads the data in its own way, so a pipe is first copied to a temporary file.
    """
    if isinstance(data, Sequence):
        folder = options.resources.temp_dir
        data = [Replay(each, folder) if each.size is None else each for each in data]
    keys, sides, readable = {column: Keys() for column in by}, [], []
    for role, model in zip(ROLES, models, strict=True):
        columns = list(keys) if role == "baseline" else []
        scores = ModelScores(model, data, options, columns, progress=progress, stage=role)
        accumulator, kept = accumulator_for(model, EvalOptions()), KeptRows()
        for batch in scores:
            kept.add(batch.labels, accumulator.outcomes(batch.labels, batch.scores), batch.weights)
            for column in columns:
                keys[column].add(batch.keys[column])
        labels, outcomes, weights = kept.arrays()
        sides.append((labels, np.ones(len(labels)) if weights is None else weights, outcomes))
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
        [each[rows] for each in side] for side, rows in zip(sides, shared, strict=True)
    )
    if not (np.array_equal(first[0], second[0]) and np.array_equal(first[1], second[1])):
        raise differ
    if dropped := np.count_nonzero(readable[0] ^ readable[1]):
        log.warning("rows that only one model can read are left out for both: %s.", f"{dropped:,}")
    paired = PairedRows(first[0], first[1], (first[2], second[2]))
    numbered = {column: each.numbered() for column, each in keys.items()}
    return paired, {name: (rows[shared[0]], values) for name, (rows, values) in numbered.items()}
