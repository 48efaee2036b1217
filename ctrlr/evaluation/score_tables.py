"""Rows that were scored elsewhere, from files or from arrays."""

from collections.abc import Iterator, Sequence

from ctrlr.config.encode import DataOptions
from ctrlr.config.eval import ScoreOptions
from ctrlr.errors import UsageError
from ctrlr.io.inputs import Input
from ctrlr.io.scores import ScoredRows, ScoreLines, checked_arrays

__all__ = ["ScoredRows", "checked_arrays", "read_scores"]


def read_scores(
    inputs: Sequence[Input], scoring: ScoreOptions, options: DataOptions, keys: Sequence[str]
) -> Iterator[ScoredRows]:
    """Lines of `label score [weight]`, or a table if `scoring` names its columns.

    `keys` are further columns of a table, to group the rows by.
    """
    if options.read.weighted:
        raise UsageError("--weighted is for LibSVM rows. A third cell, or --weight, weighs scores.")
    if scoring.label:
        from ctrlr.io.tables.scores import read_score_table

        return read_score_table(inputs, scoring, options, keys)
    if keys:
        raise UsageError("--by and --group need a table: name its --label and --score columns.")
    return iter(ScoreLines(inputs, options.read, not scoring.margin, options.threads))
