"""The one row loop, for every model, loss and optimizer."""

from ctrlr.data.windows import Rows
from ctrlr.losses.base import Loss
from ctrlr.models.row import LINE, LONGEST_PREFETCHED, Row, RowModel, Scratch, stage
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.intrinsics import prefetch
from ctrlr.runtime.jit import f32, i64, inline, kernel, u64


@kernel
def learn_rows(
    model: RowModel,
    loss: Loss,
    rows: Rows,
    order: Array,
    clock: int,
    tick: int,
    scratch: Scratch,
    summed: float,
) -> float:
    """Learn from the rows in `order`, and add to `summed` each one's loss before its own step.

    The first is step `clock`, and each further one comes `tick` steps later.
    """
    for position in range(len(order)):
        row = _next_row(model, rows, order, position, f32(clock + position * tick), True, scratch)
        model.forward(row, scratch)
        label, weight = rows.labels[u64(order[position])], rows.weights[u64(order[position])]
        summed += weight * loss.value_and_grad(scratch.margins, label, scratch.grads)
        model.backward(row, weight, scratch)
    return summed


@kernel
def score_rows(
    model: RowModel,
    rows: Rows,
    order: Array,
    clock: int,
    learning: bool,
    scratch: Scratch,
    margins: Array,
    variances: Array,
) -> None:
    """Write the margins, [rows, outputs], of the rows in `order`. The model does not change.

    With `learning` they are what a learning step would see. `variances` may be empty.
    """
    for position in range(len(order)):
        row = _next_row(model, rows, order, position, f32(clock), learning, scratch)
        model.forward(row, scratch)
        for output in range(len(scratch.margins)):
            margins[position, output] = scratch.margins[output]
        if len(variances):
            variances[position] = scratch.margin_variance[0]


@inline
def _next_row(
    model: RowModel,
    rows: Rows,
    order: Array,
    position: int,
    now: float,
    learning: bool,
    scratch: Scratch,
) -> Row:
    # Three loads depend on each other, so each is started a few rows before the next needs it.
    last = len(order) - 1
    far = i64(order[u64(min(position + 16, last))])
    prefetch(rows.offsets, far)
    prefetch(rows.value_offsets, far)
    prefetch(rows.labels, far)
    prefetch(rows.weights, far)
    near = u64(order[u64(min(position + 8, last))])
    for line in range(4):
        prefetch(rows.slots, rows.offsets[near] + line * LINE)
    prefetch(rows.values, rows.value_offsets[near])
    if len(rows.fields):
        prefetch(rows.fields, rows.offsets[near])
        prefetch(rows.fields, rows.offsets[near] + 2 * LINE)
    soon = u64(order[u64(min(position + 2, last))])
    upcoming = rows.slots[u64(rows.offsets[soon]) : u64(rows.offsets[soon + u64(1)])]
    for entry in range(len(upcoming)):
        prefetch(model.table, i64(upcoming[u64(entry)]) * model.width)
    if LINE < model.width <= LONGEST_PREFETCHED:
        for slot in upcoming:
            for column in range(LINE, model.width + LINE // 2, LINE):
                prefetch(model.table, i64(slot) * model.width + column)

    row = u64(order[u64(position)])
    start, end = i64(rows.offsets[row]), i64(rows.offsets[row + u64(1)])
    values = i64(rows.value_offsets[row])
    if rows.value_offsets[row + u64(1)] == values:
        values = -1
    stage(rows, start, end - start, values, scratch)
    return Row(end - start, rows.fields[start:end], upcoming, position, now, learning)
