"""Scored rows kept whole, for the metrics that sums cannot give, and cut into segments."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ctrlr import limits
from ctrlr.errors import quoted
from ctrlr.metrics.columns import Column, WeightColumn
from ctrlr.metrics.results import Metrics
from ctrlr.runtime.arrays import Array

log = logging.getLogger(__name__)


class KeptRows:
    def __init__(self) -> None:
        self._labels, self._outcomes = Column(np.float64), Column(np.float64)
        self._weights = WeightColumn()
        self._shape: tuple[int, ...] = ()

    def add(self, labels: Array, outcomes: Array, weights: Array | None) -> None:
        self._labels.extend(labels)
        self._outcomes.extend(outcomes)
        self._weights.extend(weights, len(labels))
        self._shape = outcomes.shape[1:]

    def __len__(self) -> int:
        return len(self._labels)

    def arrays(self) -> tuple[Array, Array, Array | None]:
        """The labels, the outcomes and the weights."""
        outcomes = self._outcomes.view().reshape(-1, *self._shape)
        return self._labels.view(), outcomes, self._weights.view()


class Keys:
    """The value that each row has in one column. Each block's values are stored once."""

    def __init__(self) -> None:
        self._places = Column(np.int64)
        self._values: list[Any] = []
        self._stored = 0

    def add(self, cells: Any) -> None:
        """`cells` is a pyarrow array of text, or a numpy array of qids."""
        if not len(cells):
            return
        if isinstance(cells, np.ndarray):
            values, places = np.unique(cells, return_inverse=True)
        else:
            encoded = cells.dictionary_encode()
            values, places = (
                encoded.dictionary.cast("large_string"),
                _integers(encoded.indices),
            )
        self._places.extend(places.astype(np.int64) + self._stored)
        self._values.append(values)
        self._stored += len(values)

    def numbered(self) -> tuple[Array, Any]:
        """Each row's number, and the distinct values, ascending, that these numbers index."""
        if isinstance(self._values[0], np.ndarray):
            values, numbers = np.unique(np.concatenate(self._values), return_inverse=True)
        else:
            import pyarrow as pa
            import pyarrow.compute as pc

            encoded = pa.concat_arrays(self._values).dictionary_encode()
            order = pc.sort_indices(encoded.dictionary)
            values = encoded.dictionary.take(order)
            numbers = np.argsort(_integers(order))[_integers(encoded.indices)]
        return numbers[self._places.view()], values


def _integers(column: Any) -> Array:
    """pyarrow's own `to_numpy` would import pandas."""
    return np.from_dlpack(column)


def segments(
    keys: Mapping[str, tuple[Array, Any]], weights: Array | None
) -> Iterator[tuple[Metrics, Array]]:
    """The heading and the rows of each segment. `keys` has `Keys.numbered` for each column."""
    for column, numbered in keys.items():
        named = {"column": column} if len(keys) > 1 else {}
        for heading, rows in _segments_of(column, *numbered, weights):
            yield named | heading, rows


def columns_named(keys: Mapping[str, Any]) -> str | list[str]:
    """What stands under "by" beside those segments."""
    return list(keys) if len(keys) > 1 else next(iter(keys))


def _segments_of(
    column: str, numbers: Array, values: Any, weights: Array | None
) -> Iterator[tuple[Metrics, Array]]:
    """Heaviest first. Past `limits.SEGMENTS` the rest are pooled into one whose value is None."""
    present = np.flatnonzero(np.bincount(numbers))
    heaviest = present[np.argsort(-np.bincount(numbers, weights)[present], kind="stable")]
    listed = heaviest[: limits.SEGMENTS]
    headings: list[Metrics] = [{"value": str(values[number])} for number in listed.tolist()]
    if pooled := len(present) - len(listed):
        headings.append({"value": None, "pooled_values": pooled})
        log.warning(
            "%s has %s values. The largest %s are listed, and the rest pooled.",
            quoted(column),
            f"{len(present):,}",
            f"{len(listed):,}",
        )
    ranks = np.full(len(values), len(listed), np.uint16)  # 16 bits sort in linear time
    ranks[listed] = np.arange(len(listed))
    row_ranks = ranks[numbers]
    ends = np.cumsum(np.bincount(row_ranks))
    return zip(headings, np.split(np.argsort(row_ranks, kind="stable"), ends[:-1]), strict=True)
