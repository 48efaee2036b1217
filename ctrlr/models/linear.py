"""The linear model: margin = bias + Σ w·x, for each output."""

import math
from typing import NamedTuple

from ctrlr.models.row import Row, Scratch, get_cells, moment_of, put_cells
from ctrlr.rules import CELL, Cells, Rule
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import compiled, f32, f64, inline
from ctrlr.runtime.lanes import LANES, Lanes, broadcast, gather, load, maximum, reduce_sum, scatter


@compiled
class Linear(NamedTuple):
    """A slot's row of the table begins with one cell for each output."""

    table: Array
    width: int
    bias: float  # 1, or 0 for a model without one
    rule: Rule

    def x_at(self, scratch: Scratch, first: int, penalised: Lanes) -> Lanes:
        return load(scratch.x, first) * maximum(penalised, self.bias)

    def forward(self, row: Row, scratch: Scratch) -> None:
        kept = 0
        for output in range(len(scratch.margins)):
            terms = variance = broadcast(0.0)
            for first in range(0, row.entries + 1, LANES):
                moment = moment_of(row, first)
                x = self.x_at(scratch, first, moment.penalised)
                stored = gather(self.table, self.width, CELL * output, scratch.slots, first)
                cells = self.rule.recall(Cells(*stored), moment)
                if row.learning:
                    cells = self.rule.observe(cells, x)
                    put_cells(scratch.cells, kept, cells)
                    kept += LANES
                terms += cells.weight * x
                variance += self.rule.variance(cells, x, moment)
            scratch.margin_variance[0] = reduce_sum(variance)
            scratch.margins[output] = reduce_sum(terms) * _confidence(scratch.margin_variance[0])

    def backward(self, row: Row, weight: float, scratch: Scratch) -> None:
        kept = 0
        for output in range(len(scratch.margins)):
            grad, curvature = _derivatives(
                scratch.grads[output], weight, scratch.margin_variance[0]
            )
            for first in range(0, row.entries + 1, LANES):
                moment = moment_of(row, first)
                x = self.x_at(scratch, first, moment.penalised)
                cells = get_cells(scratch.cells, kept)
                cells = self.rule.update(cells, x, grad, curvature, moment)
                scatter(self.table, self.width, CELL * output, scratch.slots, first, cells)
                kept += LANES


@inline
def _confidence(variance: float) -> float:
    """Averaged over an uncertain margin, the sigmoid is flatter by this much (MacKay 1992)."""
    return 1.0 if variance == 0 else 1 / math.sqrt(1 + math.pi / 8 * variance)


@inline
def _derivatives(grad: float, weight: float, variance: float) -> tuple[float, float]:
    """The weighted loss's slope by w·x and, for a rule with variances, its curvature."""
    if variance == 0:
        return f32(weight * grad), f32(0)
    confidence = _confidence(variance)
    curvature = abs(grad) * (1 - abs(grad)) * confidence * confidence
    # A row of weight n is n rows, and each would have shortened the next one's step.
    damping = 1 + max(f64(weight) - 1, 0.0) * max(curvature, 0.05 * abs(grad)) * variance
    return f32(weight * grad * confidence / damping), f32(weight * curvature)
