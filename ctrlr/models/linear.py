"""The linear model: margin = bias + Σ w·x, for each output."""

import math
from typing import NamedTuple

from ctrlr.models.row import Row, Scratch, get_cells, moment_of, put_cells
from ctrlr.rules import CELL, Cells, Rule
from ctrlr.runtime.jit import Array, compiled, f32, f64, inline
from ctrlr.runtime.lanes import LANES, Lanes, gather, load, maximum, scatter, splat, total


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
            terms = spread = splat(0.0)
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
                spread += self.rule.variance(cells, x, moment)
            scratch.spread[0] = total(spread)
            scratch.margins[output] = total(terms) * _confidence(scratch.spread[0])

    def backward(self, row: Row, weight: float, scratch: Scratch) -> None:
        kept = 0
        for output in range(len(scratch.margins)):
            slope, curvature = _derivatives(scratch.slopes[output], weight, scratch.spread[0])
            for first in range(0, row.entries + 1, LANES):
                moment = moment_of(row, first)
                x = self.x_at(scratch, first, moment.penalised)
                cells = get_cells(scratch.cells, kept)
                cells = self.rule.update(cells, x, slope, curvature, moment)
                scatter(self.table, self.width, CELL * output, scratch.slots, first, cells)
                kept += LANES


@inline
def _confidence(spread: float) -> float:
    """Averaged over an uncertain margin, the sigmoid is flatter by this much (MacKay 1992)."""
    return 1.0 if spread == 0 else 1 / math.sqrt(1 + math.pi / 8 * spread)


@inline
def _derivatives(slope: float, weight: float, spread: float) -> tuple[float, float]:
    """The weighted loss's slope by w·x and, for a rule with variances, its curvature."""
    if spread == 0:
        return f32(weight * slope), f32(0)
    confidence = _confidence(spread)
    curvature = abs(slope) * (1 - abs(slope)) * confidence * confidence
    # A row of weight n is n rows, and each would have shortened the next one's step.
    damping = 1 + max(f64(weight) - 1, 0.0) * max(curvature, 0.05 * abs(slope)) * spread
    return f32(weight * slope * confidence / damping), f32(weight * curvature)
