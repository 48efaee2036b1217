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
from ctrlr.io.inputs import Input, name_of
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
    inputs: Sequence[Input],
    options: DataOptions,
    by: str | None,
    progress: Progress,
) -> tuple[PairedRows, tuple[Array, Any] | None]:
    """The rows that both models can read and, with `by`, what `Keys.numbered` gives for them.

    Each model reads the data in its own way, so a pipe is first copied to a temporary file.
    """
    folder = options.resources.temp_dir
    inputs = [Replay(each, folder) if each.size is None else each for each in inputs]
    keys, sides, readable = Keys(), [], []
    for role, model in zip(ROLES, models, strict=True):
        column = by if role == "baseline" else None
        scores = ModelScores(model, inputs, options, [column], progress=progress, stage=role)
        accumulator, kept = accumulator_for(model, EvalOptions()), KeptRows()
        for batch in scores:
            kept.add(batch.labels, accumulator.outcomes(batch.labels, batch.scores), batch.weights)
            if column:
                keys.add(batch.keys[column])
        labels, outcomes, weights = kept.arrays()
        sides.append((labels, np.ones(len(labels)) if weights is None else weights, outcomes))
        skipped = np.concatenate([np.empty(0, np.int64), *scores.skipped])
        readable.append(np.insert(np.ones(len(kept), np.bool_), skipped, False))

    differ = DataError(
        "the two models read different labels or weights from it. They must agree on --label, "
        "--positive-label, --weight and --impressions. With --impressions, also mend any row "
        "that only one of them skips.",
        name_of(inputs),
    )
    if len(readable[0]) != len(readable[1]):
        raise differ
    both = readable[0] & readable[1]
    if not both.any():
        raise DataError("no row can be read by both models.", name_of(inputs))
    shared = [slice(None) if both.all() else both[each] for each in readable]
    first, second = (
        [each[rows] for each in side] for side, rows in zip(sides, shared, strict=True)
    )
    if not (np.array_equal(first[0], second[0]) and np.array_equal(first[1], second[1])):
        raise differ
    if dropped := np.count_nonzero(readable[0] ^ readable[1]):
        log.warning("rows that only one model can read are left out for both: %s.", f"{dropped:,}")
    paired = PairedRows(first[0], first[1], (first[2], second[2]))
    if not by:
        return paired, None
    numbers, values = keys.numbered()
    return paired, (numbers[shared[0]], values)
