"""The winner of a search against a network, once both have learned from all the rows.

A network gains most from rows beyond the sample, so it can lose there and still be the best.
"""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ctrlr.config.train import FitOptions
from ctrlr.features.dataset import Data
from ctrlr.models.base import model_of
from ctrlr.models.trained import TrainedModel
from ctrlr.training.callbacks import Callback
from ctrlr.workflows.auto.candidates import Entrant
from ctrlr.workflows.auto.report import SearchReport
from ctrlr.workflows.auto.sample import SearchSample

log = logging.getLogger(__name__)

_LEAST_GROWTH = 4  # all rows, over those of the sample


def find_challenger(
    entrants: Sequence[Entrant], winner: Entrant, sample: SearchSample
) -> Entrant | None:
    """A network that lost, but beat the first model that had its features."""
    if sample.all_rows < _LEAST_GROWTH * sample.train.rows or model_of(winner.train).has_layers:
        return None
    for each in entrants:
        plain = next(other for other in entrants if other.encode == each.encode)
        if model_of(each.train).has_layers and each.beats(plain, sample.held, 1.0):
            return each
    return None


class _Epochs(Callback):
    def __init__(self) -> None:
        self.seen: list[Mapping[str, Any]] = []

    def on_epoch(self, metrics: Mapping[str, Any], /) -> None:
        self.seen.append(metrics)


@dataclass(frozen=True)
class Rematch:
    winner: Entrant
    challenger: Entrant
    options: FitOptions  # the challenger's
    sample: SearchSample
    valid: Data
    report: SearchReport

    def decide(
        self,
        model: TrainedModel,
        train: Callable[[FitOptions, Callback], TrainedModel],
        callback: Callback,
    ) -> TrainedModel:
        """`model` is the winner's. `callback` hears of the challenger only if that replaces it."""
        name, epochs = self.challenger.train.model, _Epochs()
        log.info("Training %s on all the rows too, since it gains most from them.", name)
        rival = train(self.options, epochs)
        first, second = self._judged(self.winner, model), self._judged(self.challenger, rival)
        if not second.beats(first, self.sample.held, 1.0):
            log.info("%s was no better, and is dropped.", name)
            return model
        rival.history.picked += self.report.picked(second.train)
        rows = self.sample.all_rows
        callback.on_search(self.report.of([first, second], second, second.train, rows))
        for metrics in epochs.seen:
            callback.on_epoch(metrics)
        return rival

    def _judged(self, entrant: Entrant, model: TrainedModel) -> Entrant:
        margins = self.sample.held_out_margins(model, self.valid, self.options.data)
        return dataclasses.replace(entrant, margins=margins)
