"""Labelled rows with their scores: from a model, a file or arrays, summed or kept whole."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctrlr import limits
from ctrlr.config.encode import DataOptions, column_key
from ctrlr.config.scoring import EvalOptions
from ctrlr.data.block import NO_GROUP, Block, Source, Targets, record_numbers
from ctrlr.data.profile import MarkFinder, click_hashes
from ctrlr.errors import DataError, UsageError, masked, quoted
from ctrlr.features.dataset import QID, Data, inputs_in, is_raw
from ctrlr.inference.predictor import Predictor, ScoredStream
from ctrlr.io.inputs import Input, Matrix
from ctrlr.io.scores import ScoredRows
from ctrlr.metrics.accumulators import ClickAccumulator, MetricAccumulator
from ctrlr.metrics.groups import group_metrics
from ctrlr.metrics.results import Column, Metrics, Scale, WeightColumn, settled
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.progress import Progress, silent

log = logging.getLogger(__name__)

GROUPS = "\0groups"  # no column has this name


def accumulator_for(model: TrainedModel, options: EvalOptions) -> MetricAccumulator:
    if not model.loss.binary:
        return model.loss.accumulator(model.classes)
    scale = Scale.LOGIT if model.gives_probabilities else Scale.MARGIN
    return ClickAccumulator(scale, options.threshold, options.at, model.weights_are_counts)


def group_name(model: TrainedModel) -> str:
    """Of the groups that its rows have unasked."""
    options = model.encoder.options if model.encoder else None
    return (options and (options.group or options.candidates)) or QID


def with_groups(metrics: Metrics, targets: Targets, scores: Array) -> Metrics:
    gauc = settled(group_metrics(targets, scores))
    return metrics | gauc | {"undefined": metrics["undefined"] | gauc["undefined"]}


def carried_columns(
    data: Data, options: DataOptions, columns: Sequence[str | None]
) -> tuple[str, ...]:
    """Those that are to be read along with the rows. A qid comes with them anyway."""
    names = tuple(dict.fromkeys(filter(None, columns)))
    if names and isinstance(data, Matrix):
        raise UsageError("by= and group= name columns of a table or a log, not of a matrix.")
    if not (names and is_libsvm(data, options)):
        return names
    for name in names:
        if column_key(name) != QID:
            raise UsageError(
                f"LibSVM rows have no column {quoted(name)}, only qid. Pass the raw log."
            )
    return ()


@dataclass(frozen=True)
class ScoredBlocks:
    """What a `ScoredStream` gave on other machines. The blocks need no features."""

    model: TrainedModel
    blocks: Sequence[tuple[Block, Array, Array]]  # with its margins, and its `click_hashes`
    unseen: int
    name: str
    negatives_kept: float


class ScoredInputs(list[Input]):
    """Files that some models have scored already, with the `carried_columns`."""

    def __init__(self, inputs: Sequence[Input], scored: Sequence[ScoredBlocks]) -> None:
        super().__init__(inputs)
        self.scored = scored


class ModelScores:
    """Iterate it once. Each `ScoredRows` has the `columns` as keys, and any groups of its own
    under GROUPS. `numbers` has the places of its rows in the log."""

    def __init__(
        self,
        model: TrainedModel,
        data: Data,
        options: DataOptions,
        columns: Sequence[str | None] = (),
        progress: Progress = silent,
        stage: str = "scoring",
    ) -> None:
        self._progress, self._stage = progress, stage
        names = tuple(dict.fromkeys(filter(None, columns)))
        carried = carried_columns(data, options, names)
        self._qid_names = () if carried else names
        self.stream: ScoredStream | ScoredBlocks
        self._source: Source | None = None
        if isinstance(data, ScoredInputs):
            self.stream = next(each for each in data.scored if each.model is model)
            self.name, self.negatives_kept = self.stream.name, self.stream.negatives_kept
        else:
            self.stream = Predictor(model).stream(data, options, columns=carried)
            self._source, self.name = self.stream.data.source, self.stream.data.source.name
            self.negatives_kept = self.stream.data.negatives_kept  # by the data, not by the model
        self.rows = 0
        self._marks, self._model, self._inputs = MarkFinder(model.profile), model, inputs_in(data)
        self.skipped: list[Array] = []  # for each bad row, the good rows before it

    def __iter__(self) -> Iterator[ScoredRows]:
        records = 0
        for block, margins, hashes in self._blocks():
            self.numbers, records = record_numbers(block.rows, block.skipped, records)
            if len(block.skipped):
                self.skipped.append(block.skipped + self.rows)
            self._marks.see(hashes)
            self.rows += block.rows
            fraction = self._source.fraction_read() if self._source else None
            self._progress(self._stage, self.rows, fraction)
            if block.rows:
                yield ScoredRows(
                    block.targets.unsampled(self.negatives_kept), margins, self._keys(block)
                )

    @property
    def learned(self) -> bool:
        """Once they are read: whether the model learned from these rows."""
        files = {each.fingerprint for each in self._inputs}
        return self._marks.found or not files.isdisjoint(self._model.history.inputs)

    def _blocks(self) -> Iterable[tuple[Block, Array, Array]]:
        if isinstance(self.stream, ScoredBlocks):
            return self.stream.blocks
        return self.stream.map(lambda block, margins: (block, margins, click_hashes(block)))

    def _keys(self, block: Block) -> Mapping[str, Any]:
        if block.targets.groups is not None and np.all(block.targets.groups != NO_GROUP):
            return {
                **block.columns,
                **dict.fromkeys((GROUPS, *self._qid_names), block.targets.groups),
            }
        if self._qid_names:
            raise DataError("not every row has a qid to group it by.", self.name)
        return block.columns


def is_libsvm(data: Data, options: DataOptions) -> bool:
    return isinstance(data, Sequence) and not any(is_raw(each, options) for each in data)


class KeptRows:
    """Rows that are held whole, with their values in the `columns`."""

    def __init__(self, columns: Iterable[str | None], binary: bool) -> None:
        self.keys = {name: Keys() for name in columns if name}
        self._labels = Column(np.uint8 if binary else np.float64)
        self._outcomes, self._weights = Column(np.float64), WeightColumn()

    def add(self, rows: ScoredRows, outcomes: Array) -> None:
        self._labels.extend(rows.targets.labels)
        self._weights.extend(rows.targets.weights, len(outcomes))
        self._outcomes.extend(outcomes)
        self._shape = outcomes.shape[1:]
        for name, keys in self.keys.items():
            keys.add(rows.keys[name])

    def arrays(self) -> tuple[Targets, Array]:
        """With the outcomes."""
        outcomes = self._outcomes.view().reshape(-1, *self._shape)
        return Targets(self._labels.view(), self._weights.view()), outcomes


class Keys:
    """The value that each row has in one column. Each block's values are stored once."""

    def __init__(self) -> None:
        self._places = Column(np.uint32)
        self._values: list[Any] = []
        self._stored = 0

    def add(self, cells: Any) -> None:
        """`cells` is a pyarrow array of text, or a numpy array of qids."""
        if not len(cells):
            return
        places: Any
        if isinstance(cells, np.ndarray):
            values, places = np.unique(cells, return_inverse=True)
        else:
            encoded = cells.dictionary_encode()
            # pyarrow's own `to_numpy` would import pandas.
            values, places = _as_categories(encoded.dictionary), np.from_dlpack(encoded.indices)
        self._places.extend(np.add(places, self._stored, dtype=np.int64))
        self._values.append(values)
        self._stored += len(values)

    def numbered(self) -> tuple[Array, Any]:
        """Each row's number, and the distinct values, ascending, that these numbers index.

        It can be called once: each step frees the memory of the one before.
        """
        blocks, self._values = self._values, []
        if isinstance(blocks[0], np.ndarray):
            values, inverse = np.unique(np.concatenate(blocks), return_inverse=True)
            return inverse[self._places.view()], values
        import pyarrow as pa

        from ctrlr.io.tables.batch import take

        # Ranking takes a third of the memory of Arrow's hash table.
        stored, pool = pa.concat_arrays(blocks), pa.default_memory_pool()
        del blocks
        pool.release_unused()
        numbers = np.from_dlpack(pa.compute.rank(stored, tiebreaker="dense")).astype(np.uint32) - 1
        pool.release_unused()
        places = np.empty(numbers.max() + 1, np.uint32)
        places[numbers] = np.arange(len(numbers), dtype=np.uint32)
        return numbers[self._places.view()], take(stored, places)


def _as_categories(values: Any) -> Any:
    """Spelled as a model's categories are, so that 1.0 and 1 are one value."""
    import pyarrow as pa

    from ctrlr.features.respelling import as_categories
    from ctrlr.io.tables.batch import joined

    cells = as_categories(joined([values]))
    ends, text = pa.py_buffer(cells.ends), pa.py_buffer(cells.text)
    return pa.StringArray.from_buffers(cells.rows, ends, text).cast("large_string")


def segments(
    keys: Mapping[str, tuple[Array, Any]], weights: Array | None
) -> Iterator[tuple[Metrics, Array]]:
    """The heading and the rows of each segment. `keys` has `Keys.numbered` for each column."""
    for column, numbered in keys.items():
        named = {"column": column} if len(keys) > 1 else {}
        for heading, rows in _segments_of(column, *numbered, weights):
            yield named | heading, rows


def segment_metrics(by: Sequence[str], found: list[Metrics]) -> Metrics:
    """How the figures of those segments stand among the others."""
    columns = list(dict.fromkeys(by))
    return {"by": columns if len(columns) > 1 else columns[0], "segments": found} if by else {}


def _segments_of(
    column: str, numbers: Array, values: Any, weights: Array | None
) -> Iterator[tuple[Metrics, Array]]:
    """Heaviest first. Past `limits.SEGMENTS` the rest are pooled into one whose value is None."""
    present = np.zeros(len(values), bool)
    present[numbers] = True
    sizes = np.zeros(len(values))
    np.subtract.at(sizes, numbers, 1.0 if weights is None else weights)
    sizes[~present], count = 1, int(np.count_nonzero(present))
    listed = np.argsort(sizes, kind="stable")[: min(count, limits.SEGMENTS)].copy()
    headings: list[Metrics] = []
    times = Counter[str]()
    for number in listed.tolist():
        times[value := masked(str(values[number]), column)] += 1  # two addresses may share a mask
        headings.append({"value": value + f" ({times[value]})" * (times[value] > 1)})
    if pooled := count - len(listed):
        headings.append({"value": None, "pooled_values": pooled})
        cause = f"{quoted(column)} has {count:,} values"
        log.warning(f"{cause}. The largest {len(listed):,} are listed, and the rest pooled.")
    ranks = np.full(len(values), len(listed), np.uint16)  # 16 bits sort in linear time
    ranks[listed] = np.arange(len(listed))
    row_ranks = ranks[numbers]
    del sizes
    ends = np.cumsum(np.bincount(row_ranks))
    return zip(headings, np.split(np.argsort(row_ranks, kind="stable"), ends[:-1]), strict=True)
