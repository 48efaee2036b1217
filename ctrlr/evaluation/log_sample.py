"""A bounded sample of a scored log, weighted so that its means estimate those of all rows.

It is a priority sample (Duffield, Lund and Thorup 2007): the rows with the highest weight / u are
kept, for a uniform u. Clicks and non-clicks are sampled apart, so rare clicks are all kept.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ctrlr.config.common import DEFAULT_SEED
from ctrlr.io.scores import ScoredRows
from ctrlr.io.tables.batch import take
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.randomness import random_bits

_PURPOSE = int.from_bytes(b"priority")


class SampledRows(NamedTuple):
    """In the order of the log."""

    cells: Any  # a pyarrow RecordBatch of text
    labels: Array
    weights: Array
    margins: Array
    priorities: Array

    def take(self, rows: Array) -> "SampledRows":
        return SampledRows(take(self.cells, rows), *(array[rows] for array in self[1:]))

    @classmethod
    def joined(cls, parts: Sequence["SampledRows"]) -> "SampledRows":
        cells, *arrays = zip(*parts, strict=True)
        return cls(pa.concat_batches(cells), *map(np.concatenate, arrays))


class PrioritySampler:
    """The sample depends on the rows' numbers, and not on where blocks end."""

    def __init__(self, columns: Sequence[str], size: int, binary: bool) -> None:
        self.columns, self.size, self._binary = list(columns), size, binary
        self._parts: list[SampledRows] = []
        self._seen = self._held = 0
        self._thresholds = np.zeros(2)  # for each class; no row below it can be kept

    def add(self, rows: ScoredRows) -> None:
        """Their keys must include the columns."""
        count = len(rows.labels)
        numbers = np.arange(self._seen, self._seen + count, dtype=np.uint64)
        self._seen += count
        with np.errstate(over="ignore"):  # the arithmetic is meant to wrap
            bits = random_bits(random_bits(DEFAULT_SEED, _PURPOSE), numbers)  # type: ignore[arg-type]
        weights = np.ones(count) if rows.weights is None else rows.weights.astype(float)
        priorities = weights * 2.0**64 / (bits + 1.0)
        kept = np.flatnonzero(priorities > self._thresholds[self._classes(rows.labels)])
        if len(kept):
            cells = pa.record_batch([rows.keys[name] for name in self.columns], self.columns)
            whole = SampledRows(cells, rows.labels, weights, rows.scores, priorities)
            self._parts.append(whole.take(kept))
            self._held += len(kept)
        if self._held > 2.5 * self.size:
            self._prune([self.size, self.size])

    def watch(self, batches: Iterable[ScoredRows], hidden: Sequence[str]) -> Iterator[ScoredRows]:
        """Add the rows, and pass them on without the `hidden` keys."""
        for rows in batches:
            self.add(rows)
            keys = {name: cells for name, cells in rows.keys.items() if name not in hidden}
            yield dataclasses.replace(rows, keys=keys)

    def sample(self) -> SampledRows | None:
        """None if no row has any weight."""
        if not self._parts:
            return None
        counts = sum(np.bincount(self._classes(each.labels), minlength=2) for each in self._parts)
        # Each class gets half of the room, and what the other leaves.
        rows = self._prune(np.maximum((self.size + 1) // 2, self.size - np.flip(counts)).tolist())
        least = self._thresholds[self._classes(rows.labels)]
        return rows._replace(weights=np.maximum(rows.weights, least))

    def _classes(self, labels: Array) -> Array:
        return ((labels > 0) & self._binary).astype(np.intp)

    def _prune(self, sizes: Sequence[int]) -> SampledRows:
        rows = SampledRows.joined(self._parts)
        classes = self._classes(rows.labels)
        for label, size in enumerate(sizes):
            if len(own := rows.priorities[classes == label]) > size:
                self._thresholds[label] = np.partition(own, -size - 1)[-size - 1]
        rows = rows.take(np.flatnonzero(rows.priorities > self._thresholds[classes]))
        self._parts, self._held = [rows], len(rows.labels)
        return rows
