"""What --quantiles, --counts, --position and --trees have learned, from block to block."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ctrlr.config.encode import EncodeOptions, column_key
from ctrlr.data.block import Block
from ctrlr.data.windows import WINDOW_ROWS
from ctrlr.features.fields import DERIVED, QUANTILE, Field
from ctrlr.features.indexing import Entries, new_entries
from ctrlr.features.learned import kernels
from ctrlr.features.learned.counts import MOST_FIELDS, Counter, Counts
from ctrlr.features.learned.kernels import KNOTS, Forest, RowSpace, TransformPlan, new_forest
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.randomness import permutation

MOST_PAIRED = 10  # columns of --counts, for all their pairs to be counted too
_FEW_BINS, _MANY_BINS = 8, 32
_KEYS_AT_ONCE = 1 << 18
_PURPOSE = int.from_bytes(b"counts")
_ALL_ONES = np.empty(0, np.float32)


@dataclass(frozen=True, eq=False)
class Trees:
    """Their inputs are the numbers of some fields, and then each counter's rows and click rate.

    Their counts are those of the rows that they were fitted to, and never change.
    """

    number_fields: list[int] = field(default_factory=list)
    counts: Counts = field(default_factory=Counts)
    forest: Forest = field(default_factory=new_forest)

    def __len__(self) -> int:
        return len(self.forest.leaves)

    @property
    def inputs(self) -> int:
        return len(self.number_fields) + 2 * len(self.counts.counters)

    def moved(self, old: Sequence[Field], new: Sequence[Field]) -> "Trees":
        """For an encoder that has the same fields in other places."""
        numbers = [new.index(old[place]) for place in self.number_fields]
        return Trees(numbers, self.counts.moved(old, new), self.forest)


@dataclass(eq=False)
class Transform:
    """Blocks that it takes must have fields. Unless it is learning, threads may share it."""

    fields: tuple[Field, ...]
    counts: Counts = field(default_factory=Counts)
    trees: Trees = field(default_factory=Trees)
    positions: dict[int, str] = field(default_factory=dict)  # the name of each, by its index
    # These are fitted to the first rows, and then stay.
    position: int = 0  # the index of the one that is scored at
    knots: Array = field(default_factory=lambda: np.zeros((0, KNOTS), np.float32))
    bins: int = 0

    @classmethod
    def new(cls, options: EncodeOptions, fields: tuple[Field, ...]) -> Self:
        """It counts each column of --counts, each pair if they are few, and their crosses."""
        numbers = {column_key(name): number for name, number in category_fields(fields).items()}
        counted = {key: numbers[key] for key in map(column_key, options.counts)}
        singles = sorted(counted.values())
        counters: list[Counter] = [(each,) for each in singles]
        if len(singles) <= MOST_PAIRED:
            counters += itertools.combinations(singles, 2)
        for names in options.named_crosses:
            keys = [column_key(name) for name in names]
            if len(keys) <= MOST_FIELDS and counted.keys() >= set(keys):
                counters.append(tuple(sorted(counted[key] for key in keys)))
        return cls(fields, Counts(list(dict.fromkeys(counters))))

    @property
    def number_fields(self) -> list[int]:
        kinds = (each.parts[0].kind for each in self.fields)
        return [place for place, kind in enumerate(kinds) if kind in (QUANTILE, DERIVED)]

    @property
    def quantile_fields(self) -> list[int]:
        return [place for place, each in enumerate(self.fields) if each.parts[0].kind == QUANTILE]

    def last_runs(self, count: int) -> range:
        """The indices of that many of the last numbers."""
        end = kernels.TREES + kernels.RUN * (1 + len(self.number_fields))
        return range(end - kernels.RUN * count, end)

    @property
    def most_added(self) -> int:
        """Entries, to a row."""
        return 2 + 2 * (len(self.number_fields) + len(self.counts.counters))

    def copy(self) -> Self:
        counts = dataclasses.replace(self.counts, cells=self.counts.cells.copy())
        return dataclasses.replace(self, counts=counts, positions=dict(self.positions))

    def moved(self, fields: tuple[Field, ...]) -> Self:
        """For an encoder with other fields. Each of `needed_fields` must be among them."""
        counts = self.counts.moved(self.fields, fields)
        trees = self.trees.moved(self.fields, fields)
        return dataclasses.replace(self, fields=fields, counts=counts, trees=trees)

    def needed_fields(self) -> list[Field]:
        counters = (*self.counts.counters, *self.trees.counts.counters)
        places = {*self.number_fields, *self.trees.number_fields}.union(*counters)
        return [self.fields[place] for place in sorted(places)]

    def plan(self, with_position: bool = True) -> TransformPlan:
        numbers = np.array(self.number_fields, np.int64)
        replaced = np.isin(np.arange(len(self.fields)), numbers)
        tree_numbers = np.array(self.trees.number_fields, np.int64)
        trees = kernels.TreePlan(tree_numbers, self.trees.counts.plan(), self.trees.forest)
        counts, position = self.counts.plan(), self.position * with_position
        return TransformPlan(replaced, numbers, self.knots, self.bins, counts, trees, position)

    def new_space(self) -> RowSpace:
        counters = max(len(self.counts.counters), len(self.trees.counts.counters))
        return RowSpace(
            np.empty(len(self.fields), np.uint64),
            np.empty(len(self.fields), np.float32),
            np.empty(counters, np.uint64),
            np.empty(self.trees.inputs, np.float32),
        )

    def new_statistics(self, rows: int) -> Array:
        return np.empty((rows, len(self.counts.counters), 2), np.float32)

    def new_entries(self, rows: int, entries: int) -> Entries:
        """Room for what that many rows and entries become."""
        return new_entries(rows, entries + rows * self.most_added + 1)

    def apply(self, block: Block, with_fields: bool, has_positions: bool = False) -> Block:
        """For rows that are to be scored. They are held at one position, unless they have one."""
        return self._transformed(block, None, with_fields, has_positions)

    def learn(self, block: Block, with_fields: bool, seed: int) -> Block:
        """Each row gets the counts of those before it, and is then counted.

        They are shuffled first: in rows sorted by label, the counts would tell it.
        """
        if not self.bins:
            self._fit(block)
        counts, statistics = self.counts, self.new_statistics(block.rows)
        order = permutation(block.rows if counts.counters else 0, seed, _PURPOSE, counts.rows)
        labels = block.targets.clicked.astype(np.float64)
        if block.targets.weights is not None:
            labels[block.targets.weights == 0] = -1  # not counted
        step = max(1, _KEYS_AT_ONCE // (len(counts.counters) or 1))
        for part in (order[first : first + step] for first in range(0, len(order), step)):
            counts.make_room(len(part) * len(counts.counters))
            counts.used += kernels.count_rows(
                counts.plan(), _entries_of(block), self.new_space(), labels, part, statistics
            )
            counts.rows += int(np.count_nonzero(labels[part] >= 0))
        return self._transformed(block, statistics, with_fields, True)

    def _transformed(
        self, block: Block, statistics: Array | None, with_fields: bool, has_positions: bool
    ) -> Block:
        out, counted = self.new_entries(block.rows, len(block.indices)), statistics is not None
        plan, space = self.plan(not has_positions), self.new_space()
        statistics = self.new_statistics(1) if statistics is None else statistics
        kernels.transform_rows(
            plan, _entries_of(block), space, statistics, out, counted, not with_fields, block.rows
        )
        indices, values, fields = (array[: out.offsets[-1]] for array in out[1:])
        kept = fields if with_fields or not counted else None  # scoring may want their origins
        return dataclasses.replace(
            block, offsets=out.offsets, indices=indices, values=values, fields=kept
        )

    def _fit(self, block: Block) -> None:
        numbers = keys_and_numbers(block, len(self.fields))[1].T[self.quantile_fields]
        self.knots = np.array(list(map(kernels.fit_knots, numbers)), np.float32).reshape(-1, KNOTS)
        self.bins = _FEW_BINS if block.rows < WINDOW_ROWS else _MANY_BINS
        self.counts.prior = (int(np.count_nonzero(block.targets.labels)) + 1) / (block.rows + 2)
        if self.positions:
            shown_at = block.indices[block.indices >= kernels.FIRST_POSITION]
            positions, places = np.unique(shown_at, return_inverse=True)
            clicks = block.targets.labels * block.targets.dense_weights
            self.position = int(positions[np.bincount(places, clicks).argmax()])

    def name(self, index: int) -> str | None:
        """Of an index that it may give."""
        if index >= kernels.FIRST_POSITION:
            return self.positions.get(index)
        run, place = divmod(index - kernels.TREES, kernels.RUN)
        numbers, step = self.number_fields, place - kernels.FIRST_BIN
        if not 0 <= run <= len(numbers) + len(self.counts.counters):
            return None
        if not run:
            return "(trees)"
        if run <= len(numbers):
            name = self.fields[numbers[run - 1]].name
            if step < 0:
                return name if place == kernels.VALUE else f"{name}="
            if run > len(self.knots):
                return f"{name}={step + 1}/{kernels.DERIVED_BINS}"
            low, high = self.knots[run - 1, np.array([step, step + 1]) * (KNOTS - 1) // self.bins]
            return f"{name}={step + 1}/{self.bins} ({low:g} to {high:g})"
        counter = self.counts.counters[run - 1 - len(numbers)]
        name = "&".join(self.fields[each].name for each in counter)
        if step < 0:
            return f"{name}:rate" if place == kernels.VALUE else f"{name}:share=0"
        return f"{name}:share=1/{1 << step:,}"

    def summary(self) -> str:
        derived = len(self.number_fields) - len(self.quantile_fields)
        counts = len(self.quantile_fields), derived, len(self.counts.counters), len(self.trees)
        words = "quantiles of {:,} column", "{:,} live or list feature", "{:,} counter", "{:,} tree"
        pairs = zip(counts, words, strict=True)
        parts = [word.format(count) + "s" * (count > 1) for count, word in pairs if count]
        if self.position:
            parts.append(f"scored at {self.positions[self.position]}")
        return ", ".join(parts)


def _entries_of(block: Block) -> Entries:
    assert block.fields is not None
    values = _ALL_ONES if block.values is None else block.values
    return Entries(block.offsets, block.indices, values, block.fields)


def keys_and_numbers(block: Block, fields: int) -> tuple[Array, Array]:
    """Both as [rows, fields]. A position is left out."""
    keys, numbers = (np.empty((block.rows, fields), each) for each in (np.uint64, np.float32))
    kernels.read_rows(_entries_of(block), keys, numbers)
    return keys, numbers


def category_fields(fields: Sequence[Field]) -> dict[str, int]:
    """For each column that gives a category, the first such field."""
    found: dict[str, int] = {}
    for number, each in enumerate(fields):
        if len(each.parts) == 1 and not each.is_real:
            found.setdefault(each.parts[0].column, number)
    return found
