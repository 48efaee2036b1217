"""Rows to train candidates on and rows to judge them by: folds, or a sample of a whole log."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ctrlr.config.encode import DataOptions, EncodeOptions
from ctrlr.config.train import GROUP_METRICS, FitOptions
from ctrlr.data.block import Block, Learned, RowSpec, Targets
from ctrlr.data.feature_map import FIRST_FEATURE
from ctrlr.data.sampling import Reservoir, reweighted
from ctrlr.data.windows import (
    Rows,
    Spool,
    Window,
    concatenated,
    regrouped,
    rows_of,
    with_entries,
)
from ctrlr.errors import DataError
from ctrlr.features.dataset import (
    Data,
    Dataset,
    inputs_in,
    is_raw,
    open_for_scoring,
    open_for_training,
)
from ctrlr.features.encoder import Encoder
from ctrlr.features.fields import Field, plan_fields
from ctrlr.features.learned.boosting import LabelledRows
from ctrlr.features.learned.kernels import FIRST_POSITION
from ctrlr.features.learned.transform import keys_and_numbers
from ctrlr.io.inputs import Matrix
from ctrlr.metrics.groups import by_group
from ctrlr.models.base import needs_of
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.progress import Progress
from ctrlr.runtime.randomness import permutation, scramble
from ctrlr.training.pipeline import TrainingData, Validation

_DEALING = 1 << 40  # keeps the deal apart from any epoch's shuffle

_ENTRIES_PER_ROW = 20  # a longer row counts as several against --search-rows
_FEWEST_OF_A_LABEL = 3
_RUN = 8  # rows that are held out together, as the clicks and non-clicks of one line must be
_FIRST_CROSS = np.uint64(1 << 40)


def folds(data: TrainingData, count: int, shuffled: bool, seed: int) -> Iterator[TrainingData]:
    """Forward folds cut the rows, in their order, into one part more than `count`: each part but
    the first is judged after training on those before it. Shuffled ones train on the rest.

    The fold with the most rows to train on comes first. Each lasts until the next.
    """
    spool, parts = data.spool, count + (not shuffled)
    if spool.row_count < 2 * parts:
        raise DataError(f"it has too few rows for --folds {count}.", data.name)

    def dealt() -> Iterator[tuple[Rows, Array]]:
        """Each window's rows, and the part of each."""
        first = 0
        for number, window in enumerate(spool):
            if shuffled:
                yield window.rows, permutation(len(window), seed, _DEALING, number) % parts
            else:
                yield window.rows, (first + np.arange(len(window))) * parts // spool.row_count
            first += len(window)

    share = data.resources.replace(memory=data.resources.memory // 4)
    for fold in range(count, 0, -1):
        with Spool[Window](share) as training, Spool[Window](share) as held:
            seen, slot_count = np.zeros(data.features.count, bool), FIRST_FEATURE
            for rows, part in dealt():
                rows = _rows_where(rows, part != fold - 1 if shuffled else part < fold)
                seen[rows.slots] = True
                slot_count = max(slot_count, int(rows.slots.max(initial=0)) + 1)
                if len(rows.labels):
                    training.append(Window(rows, slot_count))
            for rows, part in dealt():
                if len((rows := _rows_where(rows, part == fold - shuffled)).labels):
                    # A feature that the fold never trained on gets slot 0, as an unseen one does.
                    held.append(Window(rows._replace(slots=rows.slots * seen[rows.slots]), 0))
            name, kept = f"{data.name}, fold {fold}", data.dataset.negatives_kept
            yield data.part(training, Validation(name, held, negatives_kept=kept), data.threads)


def _rows_where(rows: Rows, kept: Array) -> Rows:
    return rows if kept.all() else rows.gather(kept)


class GroupedRows(NamedTuple):
    """As `LabelledRows`, but the losses and their weights are those of groups."""

    targets: Targets
    metric: str
    weights: Array

    def losses(self, margins: Array) -> Array:
        return np.asarray((1 - by_group(self.targets, margins)[self.metric].values) * self.weights)


Judge = LabelledRows | GroupedRows


@dataclass(frozen=True)
class SearchSample:
    """Its rows are encoded, but have no learned features."""

    name: str
    encoder: Encoder | None  # unless the data is a raw log
    train: Block
    valid: Block  # weighted so as to stand for all held-out rows
    valid_numbers: Array  # of those rows, in --valid
    negatives_kept: float  # by `train`, over the share of clicks that it kept
    train_share: float  # that it kept of the commoner label
    all_rows: int
    metric: str = "log_loss"

    @functools.cached_property
    def held(self) -> LabelledRows:
        return LabelledRows.of(self.valid)

    def grouped(self, metric: str) -> GroupedRows | None:
        if (targets := self.valid.targets).groups is None:
            return None
        weights = by_group(targets, targets.labels)[metric].weights
        total = weights.sum()
        return (
            GroupedRows(targets, metric, weights * total / (weights @ weights)) if total else None
        )

    @functools.cached_property
    def judge(self) -> Judge:
        return (self.metric in GROUP_METRICS and self.grouped(self.metric)) or self.held

    @property
    def can_judge(self) -> bool:
        return _has_both_labels(self.train.targets.labels) and _has_both_labels(
            self.valid.targets.labels
        )

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.encoder.fields if self.encoder else ()

    def without_rows(self) -> "SearchSample":
        """All that a blend or a rematch still needs, once training proper wants the memory."""
        valid = self.valid.only_entries(np.zeros(len(self.valid.indices), bool))
        return dataclasses.replace(self, train=valid, valid=valid)

    def loss(self, margins: Array) -> float:
        return float(self.judge.losses(margins).sum() / self.judge.weights.sum())

    def held_out_margins(self, model: TrainedModel, valid: Data, options: DataOptions) -> Array:
        """Of the rows that were drawn from `valid`, which is read again."""
        needs = dataclasses.replace(needs_of(model.options), quiet=True)
        numbers, margins, before = self.valid_numbers, [], 0
        for block in open_for_scoring(valid, options, needs, model.encoder).source.blocks():
            first, last = numbers.searchsorted([before, before + block.rows])
            rows = model.capped(rows_of(block, model.features))
            margins.append(model.spec.margins(model.parameters, rows)[numbers[first:last] - before])
            before += block.rows
        return np.asarray(np.concatenate(margins) + model.sampling_shift)

    def keys_and_numbers(self) -> tuple[Array, Array]:
        """Of the training rows, and then the held-out ones."""
        return keys_and_numbers(concatenated([self.train, self.valid]), len(self.fields))

    def encoded_by(self, options: EncodeOptions) -> tuple[tuple[Field, ...], Block, Block]:
        """The fields and the rows under options that leave out fields, or cross those there are."""
        assert self.encoder is not None
        columns = self.encoder.columns
        fields = plan_fields(options.with_outcomes_among(columns), columns)
        return fields, self._with_fields(self.train, fields), self._with_fields(self.valid, fields)

    def _with_fields(self, block: Block, fields: tuple[Field, ...]) -> Block:
        if fields == self.fields:
            return block
        assert block.fields is not None
        old, new = ({field: n for n, field in enumerate(each)} for each in (self.fields, fields))
        places = np.array([new.get(field, -1) for field in self.fields])[block.fields]
        places[block.indices >= FIRST_POSITION] = 0
        renumbered = dataclasses.replace(block, fields=places.astype(np.uint16))
        narrowed = renumbered.only_entries(places >= 0)
        if not (crosses := [field for field in fields if field not in old]):
            return narrowed
        keys = keys_and_numbers(block, len(old))[0]
        indices = np.zeros((len(crosses), block.rows), np.uint64)
        for own, cross in zip(indices, crosses, strict=True):
            for part in cross.parts:
                words: Any = own + keys[:, old[Field((part,))]] + np.uint64(new[cross])
                own[:] = scramble(words)
        return with_entries(narrowed, (indices | _FIRST_CROSS).T, [new[each] for each in crosses])


def are_logs(data: Data, valid: Data | None, options: DataOptions) -> bool:
    """Whether all rows come from raw logs or tables."""
    inputs = [*inputs_in(data), *inputs_in(valid)]
    if isinstance(data, Matrix) or isinstance(valid, Matrix):
        return False
    return all(is_raw(each, options) for each in inputs if each.size != 0)


def draw_sample(
    data: Data, valid: Data | None, options: FitOptions, progress: Progress
) -> SearchSample:
    """Without `valid`, the last tenth of the rows is held out."""
    reading = options.data.replace(sampling=options.data.sampling.replace(keep_negatives=1.0))
    needs = RowSpec(fields=True, identified=True, quiet=True, learned=Learned.NOT_YET)
    opened = open_for_training(data, reading, needs)
    reservoir = _filled(opened, options, False, progress)
    (train, numbers), rates = reservoir.drawn(), reservoir.rates * (opened.negatives_kept, 1)
    share = float(reservoir.rates.min())
    if valid is not None:
        judging = open_for_scoring(valid, reading, needs, opened.encoder)
        held = _filled(judging, options, True, progress)
        (held_rows, numbers), held_rates = held.drawn(), held.rates * (judging.negatives_kept, 1)
    else:
        late = _latest_tenth(train, numbers, reservoir.rows)
        train, held_rows, held_rates = train.gather(~late), train.gather(late), rates
    return SearchSample(
        opened.source.name,
        opened.encoder if are_logs(data, valid, reading) else None,
        train,
        reweighted(held_rows, held_rates),
        numbers,
        float(rates[0] / rates[1]),
        share,
        reservoir.rows,
        options.train.metric,
    )


def _filled(data: Dataset, options: FitOptions, held_out: bool, progress: Progress) -> Reservoir:
    source, how = data.source, data.encoder and data.encoder.derivation
    quota = options.train.search_rows // (8 if held_out else 2)
    entries = quota * (_ENTRIES_PER_ROW + (len(how.fields) if how else 0))
    whole_groups = held_out and bool(
        options.data.encode.lists or options.train.metric in GROUP_METRICS
    )
    reservoir = Reservoir(quota, entries, options.train.seed, whole_groups)
    for block in regrouped(source.blocks()):
        reservoir.add(block)
        progress("sampling", reservoir.rows, source.fraction_read())
    return reservoir


def _latest_tenth(block: Block, numbers: Array, rows: int) -> Array:
    """Or a tenth from all over, if its click rate is far from that of the rest."""
    late: Array = numbers >= rows - rows // 10
    early_rate, late_rate = (
        (block.targets.labels[side].sum() + 1) / (side.sum() + 2) for side in (~late, late)
    )
    alike = 1 / 5 < late_rate / (1 - late_rate) * (1 - early_rate) / early_rate < 5
    return (
        late
        if alike and _has_both_labels(block.targets.labels[late])
        else every_nth_run(block.rows, 10)
    )


def every_nth_run(rows: int, nth: int) -> Array:
    return np.asarray(np.arange(rows) // _RUN % nth == nth - 1)


def _has_both_labels(labels: Array) -> bool:
    return _FEWEST_OF_A_LABEL <= int(np.count_nonzero(labels)) <= len(labels) - _FEWEST_OF_A_LABEL
