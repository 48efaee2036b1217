"""How a model turns rows into steps of its optimizer."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from ctrlr.data.windows import Rows
from ctrlr.losses.base import loss_of
from ctrlr.models.loop import learn_rows
from ctrlr.models.parameters import Parameters
from ctrlr.models.row import RowModel
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.threads import ordered_map

Bind = Callable[[Parameters], RowModel]


class Steps(Protocol):
    """It advances the parameters' clock."""

    @property
    def grain(self) -> int:
        """A window may be learned in several calls, if they are cut at multiples of this."""

    def learn(self, rows: Rows, order: Array, summed: float) -> float:
        """Returns `summed` plus the rows' weighted loss, rounded alike wherever calls are cut."""

    def finish_epoch(self) -> None: ...


class RowSteps:
    """A step for each row. With several threads they share the table without locks (Hogwild)."""

    grain = 1

    def __init__(self, parameters: Parameters, bind: Bind, threads: int) -> None:
        self._parameters, self._bind, self._threads = parameters, bind, threads

    def learn(self, rows: Rows, order: Array, summed: float) -> float:
        parameters, threads = self._parameters, self._threads
        model, loss = self._bind(parameters), loss_of(parameters.options).function

        def run(thread: int) -> float:
            # Runs, not strides: clicks are spread evenly, so a stride could take them all.
            share, clock = np.array_split(order, threads)[thread], parameters.clock + thread
            scratch, start = parameters.scratch_for(rows), 0.0 if thread else summed
            return learn_rows(model, loss, rows, share, clock, threads, scratch, start)

        total = sum(ordered_map(run, range(threads), threads))
        parameters.clock += len(order)
        return total

    def finish_epoch(self) -> None:
        """Nothing is ever pending."""
