"""The one way from data to windows: for a run, for the candidates of a search, and for a shard."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ctrlr.config.common import Resources
from ctrlr.config.train import GROUP_METRICS, FitOptions, TrainOptions
from ctrlr.data.block import NO_GROUP, Block, Learned, Targets
from ctrlr.data.feature_map import FeatureMap
from ctrlr.data.outliers import OutlierFilter, Outliers
from ctrlr.data.windows import Rows, Spool, Window, rows_of, windows
from ctrlr.errors import DataError
from ctrlr.features.dataset import Data, Dataset, open_for_scoring, open_for_training
from ctrlr.features.encoder import Encoder
from ctrlr.losses.base import loss_of
from ctrlr.metrics.groups import NONE_MIXED, by_group
from ctrlr.metrics.results import Metrics
from ctrlr.models.base import check_fields, model_of, needs_of
from ctrlr.models.parameters import Parameters
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.progress import UNOBSERVED, Observers
from ctrlr.runtime.threads import in_background, ordered_map

IN_MEMORY = Resources(memory=1 << 62)
_FEW_WINDOWS = 2


@dataclass
class Validation:
    """Held-out rows in a spool. Once they are read, any number of threads may use them."""

    name: str
    spool: Spool[Window]
    threads: int = 1
    unread: Iterable[Block] = ()  # they wait until training has seen all its features
    negatives_kept: float = 1.0

    def read(self, features: FeatureMap) -> Spool[Window]:
        for block in self.unread:
            self.spool.append(Window(rows_of(block, features), 0, groups=block.targets.groups))
        return self.spool

    def __call__(self, model: TrainedModel) -> Metrics:
        def score(window: Window) -> RawScores:
            scores = RawScores.of(model.parameters, model.capped(window.rows), self.name)
            return scores._replace(groups=window.groups)

        spool = self.read(model.features)
        scored = ordered_map(score, spool, min(self.threads, len(spool)))
        return metrics_of(model, scored, self.name, self.negatives_kept)


@dataclass
class TrainingData:
    """Rows by slot. They can be read once, or any number of times if they are kept."""

    dataset: Dataset
    features: FeatureMap
    resources: Resources
    spool: Spool[Window]
    validation: Validation | None = None
    observers: Observers = UNOBSERVED
    # By index, and complete once all is read: the limit for each feature that ever had an outlier,
    # and the outliers among these rows.
    caps: dict[int, float] = field(default_factory=dict)
    outliers: dict[int, Outliers] = field(default_factory=dict)
    unread: Iterator[Window] | None = None  # None once the spool has them all
    _ahead: list[Window] = field(default_factory=list)
    _first: list[Window] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.dataset.source.name

    @property
    def threads(self) -> int:
        return self.resources.thread_count

    def head(self, count: int) -> list[Window]:
        """Up to that many of the first windows. `windows` still gives them."""
        if self.unread is None:
            return [self.spool[place] for place in range(min(count, len(self.spool)))]
        self._ahead += itertools.islice(self.unread, max(count - len(self._ahead), 0))
        if self._ahead[-1].is_short:
            next(self.unread, None)  # it is the last, so this only completes `caps`
        return self._ahead[:count]

    def windows(self, keep: bool = False) -> Iterator[Window]:
        if self.unread is None:
            yield from self.spool
            return
        for number in itertools.count():
            window = self._ahead.pop(0) if self._ahead else next(self.unread, None)
            if window is None:
                break
            if keep:
                self.spool.append(window)
            self._first = [*self._first, window] if number < _FEW_WINDOWS else []
            yield window
        self.unread = None if keep else self.unread
        self.observers.on_read(self)

    def load(self) -> None:
        """Read and keep all rows, so that threads may share them."""
        for _ in self.windows(keep=True):
            self.observers.progress("reading", self.spool.row_count, self.fraction_read())
        if self.validation is not None:
            self.validation.read(self.features)

    def fraction_read(self) -> float | None:
        return self.dataset.source.fraction_read()

    def all_if_few(self) -> list[Window]:
        """After a pass: every window, or none if there are more than two."""
        if self.unread is not None:
            return self._first
        return list(self.spool) if len(self.spool) <= _FEW_WINDOWS else []

    def part(
        self, spool: Spool[Window], validation: Validation | None, threads: int
    ) -> "TrainingData":
        """Other rows by the same slots, with that many of the threads and their share of memory."""
        memory = self.resources.memory * threads // self.threads
        resources = self.resources.replace(threads=threads, memory=memory)
        return replace(self, resources=resources, spool=spool, validation=validation, unread=None)


@contextlib.contextmanager
def assemble(
    dataset: Dataset,
    held_out: Dataset | None,
    options: TrainOptions,
    resources: Resources,
    observers: Observers = UNOBSERVED,
    start: TrainedModel | None = None,
    digests: bool = False,
    ahead: bool = False,
) -> Iterator[TrainingData]:
    """The features of `start` grow. With `ahead`, another thread reads while this one learns."""

    def stream() -> Iterator[Window]:
        outliers, threads = OutlierFilter(), resources.thread_count if ahead else 1
        rows = windows(dataset.source.blocks(), features, digests, threads)
        for window in outliers(rows) if options.cap_outliers else rows:
            observers.on_window(window, features.ids)
            yield window
        data.outliers |= {int(features.ids[slot]): x for slot, x in outliers.found.items()}
        indices = [*data.caps, *data.outliers]
        for index, slot in zip(indices, features.find(np.array(indices, np.uint64)), strict=True):
            # A limit rises with its feature's ordinary values.
            data.caps[index] = max(data.caps.get(index, 0.0), outliers.top(slot))

    features = start.features if start else FeatureMap()
    with contextlib.ExitStack() as stack:
        data = TrainingData(dataset, features, resources, stack.enter_context(Spool(resources)))
        data.observers, data.unread = observers, stream()
        data.caps = dict(start.caps if start else {})
        if held_out is not None:
            spool = stack.enter_context(Spool(resources.replace(memory=resources.memory // 4)))
            blocks = held_out.source.blocks()
            # Unreadable or empty data should fail now, not after the first epoch.
            blocks = itertools.chain([next(blocks)], blocks)
            data.validation = Validation(
                held_out.source.name, spool, data.threads, blocks, held_out.negatives_kept
            )
        if ahead and data.threads > 1:
            data.unread = stack.enter_context(contextlib.closing(in_background(data.unread, 2)))
        try:
            yield data
        finally:
            data._ahead, data._first = [], []  # saving a model needs that memory


def open_data(
    data: Data, valid: Data | None, options: FitOptions, encoder: Encoder | None, seen_by: Observers
) -> tuple[Dataset, Dataset | None]:
    """The training rows and the held-out ones. `encoder` is that of a model that is resumed."""
    needs, seed = needs_of(options.train), options.train.seed
    opened = open_for_training(data, options.data, replace(needs, observer=seen_by), encoder, seed)
    if valid is None:
        return opened, None
    needs = replace(needs, learned=Learned.FOR_VALIDATION)
    return opened, open_for_scoring(valid, options.data, needs, opened.encoder)


class RawScores(NamedTuple):
    labels: Array
    margins: Array
    weights: Array
    groups: Array | None = None

    @classmethod
    def of(cls, parameters: Parameters, rows: Rows, name: str) -> "RawScores":
        check_fields(parameters.layout, rows, name)
        margins = model_of(parameters.options).margins(parameters, rows)
        return cls(rows.labels, margins, rows.weights)


def metrics_of(model: TrainedModel, scored: Iterable[RawScores], name: str, kept: float) -> Metrics:
    """The headline metrics, named as in an epoch's record, of rows that `kept` some non-clicks."""
    accumulator = model.loss.accumulator(model.classes)
    grouped = []
    for labels, margins, weights, groups in scored:
        targets = Targets(labels, None if (weights == 1).all() else weights, groups).unsampled(kept)
        accumulator.add(targets, margins + model.sampling_shift)
        grouped += [(targets, margins)] * (model.options.metric in GROUP_METRICS)
    found = accumulator.headline()
    if grouped:
        whole, metric = Targets.joined([each for each, _ in grouped]), model.options.metric
        if whole.groups is None or (whole.groups == NO_GROUP).any():
            raise DataError(f"--metric {metric} needs each row's --group, or its qid.", name)
        mean = by_group(whole, np.concatenate([each for _, each in grouped]))[metric].mean()
        if mean is None:
            raise DataError(f"{NONE_MIXED.reason}, so it cannot judge.", name)
        found[metric] = mean.value
    metrics = {f"valid_{key}": value for key, value in found.items()}
    if watched(model.options, metrics) is None:
        raise DataError("it has only one class or no weight, so it cannot judge.", name)
    return metrics


def watched_metric(options: TrainOptions) -> str:
    return f"valid_{loss_of(options).metric if options.metric == 'log_loss' else options.metric}"


def as_loss(name: str, metrics: Metrics) -> float | None:
    """That metric, signed so that lower is better."""
    value: float | None = metrics[name]
    return -value if value is not None and name.endswith(("auc", "ndcg")) else value


def watched(options: TrainOptions, metrics: Metrics) -> float | None:
    return as_loss(watched_metric(options), metrics)
