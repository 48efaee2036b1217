"""All that a model has learned, and the views of it that kernels take."""

import dataclasses
import math
from dataclasses import dataclass, field

import numpy as np

from ctrlr import rules
from ctrlr.config.train import NETWORKS, TrainOptions
from ctrlr.data.feature_map import BIAS, FIRST_FEATURE
from ctrlr.data.windows import Rows
from ctrlr.errors import ModelError, readable_size
from ctrlr.models.layout import Layout
from ctrlr.models.linear import Linear
from ctrlr.models.row import VECTOR_CELL, VECTOR_START, RowModel, Scratch, new_scratch
from ctrlr.rules import CELL, Cells, DescentRule, Moment, Rule
from ctrlr.runtime import memory
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import f32, kernel
from ctrlr.runtime.lanes import LANES, broadcast, gather, load, scatter

_BIAS_BOOST = 30.0
_FIRST_LENGTH = 0.03  # of a new vector


@dataclass(frozen=True)
class Rates:
    """The numbers that the rules run on at present. Decay that is owed, is owed at these."""

    lr: float = 1.0
    l2: float = 0.0
    l1: float = 0.0
    factor_lr: float = 1.0
    factor_l2: float = 0.0
    layer_lr: float = 1.0


@dataclass
class Parameters:
    options: TrainOptions
    layout: Layout
    slot_count: int = 0
    rates: Rates = field(default_factory=Rates)
    # The clock is a float32 in kernels, so it restarts whenever the table is settled.
    clock: int = 0
    settled_steps: int = 0
    arrays: dict[str, Array] = field(default_factory=dict)  # those that go not by feature
    storage: Array = field(default_factory=lambda: np.zeros(0, np.float32))

    @property
    def table(self) -> Array:
        """[slots, width]"""
        width = self.layout.width
        return self.storage[: self.slot_count * width].reshape(-1, width)

    @property
    def steps(self) -> int:
        return self.settled_steps + self.clock

    def reserve(self, slot_count: int) -> None:
        """Grow the table to that many rows, of zeros."""
        width = self.layout.width
        if slot_count * width > len(self.storage):
            self._check_fits(slot_count)
            # Pages cost nothing until written, and a large step makes copies rare.
            room = min(16 * slot_count * width, memory.memory_limit() // 4 // 2)
            self.storage = memory.grown(self.storage, self.slot_count * width, room)
        self.slot_count = max(self.slot_count, slot_count)

    def add_features(self, ids: Array) -> None:
        """Give a row to each slot of a feature map that has none yet."""
        first = max(self.slot_count, FIRST_FEATURE)
        self.reserve(len(ids))
        if self.layout.has_vectors and first < len(ids):
            from ctrlr.models.embedding import randomise

            bounds = np.zeros(self.layout.vector_size, np.float32)
            self._factors_in(bounds[None])[:] = _FIRST_LENGTH * math.sqrt(3 / self.layout.factors)
            randomise(self.table[first:], ids[first:], self.options.seed, bounds)

    def _check_fits(self, slot_count: int) -> None:
        size, limit = 4 * slot_count * self.layout.width, memory.memory_limit()
        if 2 * size > limit:  # loading, or keeping the best epoch, holds it twice
            advice = "Lower --factors, or use" if self.layout.has_vectors else "Use"
            raise ModelError(
                f"The table for {slot_count - FIRST_FEATURE:,} features needs "
                f"{readable_size(size)}, and at times twice that, but memory is "
                f"{readable_size(limit)}. {advice} fewer features (--hash-bits, --min-count)."
            )

    def add_outputs(self, places: Array, outputs: int) -> None:
        """Widen a softmax table. `places` says where its present outputs go."""
        old, slot_count = self.table, self.slot_count
        self.layout = dataclasses.replace(self.layout, outputs=outputs)
        self.storage, self.slot_count = self.storage[:0], 0
        self.reserve(slot_count)
        if slot_count and len(places):
            self.table.reshape(slot_count, -1, CELL)[:, places] = old.reshape(slot_count, -1, CELL)

    def rule(self) -> Rule:
        rates, optimizer = self.rates, self.options.optimizer
        if optimizer == "ftrl":
            return rules.Ftrl(rates.lr, rates.l1, rates.l2, float(self.settled_steps))
        if optimizer == "bayes":
            return rules.Bayes(1 / (self.options.prior_variance or 1.0))
        return self.descent_rule(rates.lr, rates.l2, bias_boost=_BIAS_BOOST)

    def vector_rule(self) -> DescentRule:
        return self.descent_rule(self.rates.factor_lr, self.rates.factor_l2)

    def descent_rule(
        self, rate: float, l2: float, lazy: bool = True, bias_boost: float = 0.0
    ) -> DescentRule:
        lazy = lazy and self.options.l2_mode == "lazy"
        if self.options.optimizer == "sgd":
            return rules.sgd(rate, l2, lazy)
        return rules.adagrad(rate, l2, lazy, bias_boost)

    def bind(self) -> RowModel:
        """The model for kernels. It holds until the table grows or the rates change."""
        layout, table = self.layout, self.storage
        linear = Linear(table, layout.width, float(self.options.bias), self.rule())
        if not layout.has_vectors:
            return linear
        # Imported here, so that a linear model does not wait for them.
        from ctrlr.models import deep, ffm, fm
        from ctrlr.models import embedding as vectors

        embeddings = vectors.Embedding(table, layout.width, layout.vector_size, self.vector_rule())
        parts = table, layout.width, linear, embeddings
        if layout.model in NETWORKS:
            unset = table[:0]
            return deep.Deep(*parts, layout.model == "deepfm", layout.input_size, *[unset] * 3)
        if layout.model == "ffm":
            return ffm.Ffm(*parts, layout.field_count, layout.factor_stride)
        return fm.Fm(*parts)

    def scratch_for(self, rows: Rows) -> Scratch:
        layout = self.layout
        longest = int(np.diff(rows.offsets).max(initial=0))
        return new_scratch(longest, layout.outputs, layout.vector_size, layout.factor_sets)

    def set_rates(self, rates: Rates) -> None:
        if rates != self.rates:
            if self.steps:
                self.settle()
            self.rates = rates

    def settle(self) -> None:
        """Pay all decay that is owed, and restart the clock. Each cell then holds its weight."""
        layout = self.layout
        if self.slot_count:
            columns = [(self.rule(), CELL * output) for output in range(layout.outputs)]
            if layout.has_vectors:
                columns.append((self.vector_rule(), VECTOR_CELL))
            slots, penalised = np.zeros(LANES, np.uint32), np.zeros(LANES, np.float32)
            kept = float(self.options.optimizer == "ftrl")  # its memo is no step, but its z
            for rule, column in columns:
                _settle(self.table, column, rule, self.clock, kept, slots, penalised)
        self.settled_steps, self.clock = self.steps, 0

    def copy(self) -> "Parameters":
        storage = memory.grown(self.storage, self.table.size, self.table.size)
        arrays = {name: array.copy() for name, array in self.arrays.items()}
        return dataclasses.replace(self, storage=storage, arrays=arrays)

    def weights(self) -> Array:
        """The linear weights as [slots, outputs]; row BIAS has the bias. Settles the table."""
        self.settle()
        return self.table[:, : CELL * self.layout.outputs : CELL].copy()

    def nonzero_count(self) -> int:
        return int(np.count_nonzero(self.weights()[FIRST_FEATURE:]))

    def vectors(self) -> Array:
        """The embeddings as [slots, sets, factors]: FFM has a set for each field, the others
        one. Settles the table."""
        self.settle()
        multipliers = self.table[:, VECTOR_CELL, None, None]
        vectors: Array = multipliers * self._factors_in(self.table[:, VECTOR_START:])
        return vectors

    def _factors_in(self, vectors: Array) -> Array:
        sets, stride = self.layout.factor_sets, self.layout.factor_stride
        return vectors[:, : sets * stride].reshape(-1, sets, stride)[:, :, : self.layout.factors]


@kernel
def _settle(
    table: Array,
    column: int,
    rule: Rule,
    clock: int,
    memo_kept: float,
    slots: Array,
    penalised: Array,
) -> None:
    count, width = table.shape
    for first in range(0, count, LANES):
        for lane in range(LANES):
            slots[lane] = first + lane if first + lane < count else 0
            penalised[lane] = first + lane != BIAS
        cells = Cells(*gather(table, width, column, slots, 0))
        cells = rule.recall(cells, Moment(broadcast(f32(clock)), load(penalised, 0)))
        cells = Cells(cells.weight, cells.squares, cells.memo * memo_kept, cells.scale)
        scatter(table, width, column, slots, 0, cells)
