"""Whole runs on rows that are read already, as the objective of a search."""

import math
from collections.abc import Generator
from dataclasses import dataclass

from ctrlr.config.common import Resources
from ctrlr.config.train import TrainOptions
from ctrlr.data.feature_map import FeatureMap
from ctrlr.data.spool import Spool
from ctrlr.features.dataset import Dataset
from ctrlr.metrics.results import Metrics
from ctrlr.models.base import model_of
from ctrlr.models.trained import TrainedModel
from ctrlr.optim.base import optimizer_of
from ctrlr.optim.search import Report
from ctrlr.training.autotune import Sample, new_model
from ctrlr.training.local import local_trainer
from ctrlr.training.online import WindowStream
from ctrlr.training.trainer import Trainer
from ctrlr.training.validation import Validation, as_loss

# How much of its loss a candidate may yet gain after one epoch, or after a solver's rough fit.
_AFTER_FIRST_EPOCH, _AFTER_ROUGH_FIT = 0.04, 0.003
_LATER_GAINS = 5  # and later, how many times its last epoch's gain
_ROUGH_TOLERANCE = 0.01


@dataclass(frozen=True)
class TrialData:
    """What all candidates share."""

    data: Dataset
    features: FeatureMap
    spool: Spool  # filled
    validation: Validation | None
    metric: str  # the key of an epoch's metrics that decides
    resources: Resources
    picks_may_peek: bool = True  # at the held-out rows, as those of `train --valid` do

    def reports(self, options: TrainOptions, threads: int) -> Generator[Report, None, None]:
        optimizer = optimizer_of(options)
        if optimizer.loose_tolerance:
            rough = self._report(self.fit(options.replace(tolerance=_ROUGH_TOLERANCE), threads))
            yield Report(rough.loss, rough.loss - _AFTER_ROUGH_FIT * abs(rough.loss), rough.metrics)
            threads = self.resources.thread_count  # few are left by now
        if not optimizer.online:
            yield self._report(self.fit(options, threads))
            return
        trainer = self._trainer(options, threads, self.spool)
        for _ in trainer.epochs():
            if options.batch_size != "all":  # where an epoch is one step, it tells little
                now = self._report(trainer.model)
                yield Report(now.loss, now.loss - self._room(trainer.model, now.loss), now.metrics)
        yield self._report(trainer.model)

    def fit(self, options: TrainOptions, threads: int) -> TrainedModel:
        """The model that `train` would make of these rows."""
        memory = self.resources.memory * threads // self.resources.thread_count
        with Spool(self.resources.replace(memory=memory)) as own:
            spool = self.spool if optimizer_of(options).online else own
            return self._trainer(options, threads, spool).fit()

    def _trainer(self, options: TrainOptions, threads: int, spool: Spool) -> Trainer:
        if model_of(options).has_layers:
            threads = 1  # their rounding depends on the count
        name, peeked = self.data.source.name, self.validation if self.picks_may_peek else None
        sample = Sample(self.spool[0], self.features, name, threads, peeked)
        rows = WindowStream(name, iter(self.spool), spool)
        return local_trainer(new_model(options, self.data, sample), rows, self.validation, threads)

    def _report(self, model: TrainedModel) -> Report:
        return Report(self._loss(model.history.best), metrics=model.history.best, model=model)

    def _room(self, model: TrainedModel, loss: float) -> float:
        """How much it may yet gain."""
        latest = [self._loss(metrics) for metrics in model.history.epochs[-2:]]
        if len(latest) == 1:
            return _AFTER_FIRST_EPOCH * abs(loss)
        return max(_LATER_GAINS * (latest[0] - latest[1]), 0)

    def _loss(self, metrics: Metrics) -> float:
        loss = as_loss(self.metric, metrics)
        return math.inf if loss is None or math.isnan(loss) else loss
