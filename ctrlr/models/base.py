"""What other code may ask about a model."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Protocol, cast

import numpy as np

from ctrlr.config.train import TrainOptions
from ctrlr.data.block import Labels, RowSpec
from ctrlr.data.windows import WINDOW_ROWS, Rows, Spool, Window
from ctrlr.errors import DataError, UsageError
from ctrlr.losses.base import GraphBuilder, LossSpec, loss_of
from ctrlr.models.embedding import Embedding
from ctrlr.models.loop import RowModel, learn_rows, score_rows
from ctrlr.models.parameters import FrozenParameters, Layout, Parameters, padded
from ctrlr.models.sharded import BATCH_ROWS, LONGEST_ROW, MOST_THREADS, Workspace
from ctrlr.optim.base import Candidate, DescentSpec, Grid, OptimizerSpec, optimizer_of
from ctrlr.registry import MODELS
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.lanes import LANES
from ctrlr.runtime.progress import Progress

_HEAVY, _HUGE, _FAR = 16.0, 1e12, 1000.0  # a weight, a value and a row's reach
NO_VARIANCES = np.empty(0)
HOW_TO_ADD_FIELDS = (
    "Give it a raw log, or libffm rows (field:index:value) as `ctrlr encode --format ffm` writes."
)


class Steps:
    """A step for each row or, where that is safe, for each of a batch's distinct features.

    A subclass steps by the user's batches. Each advances the parameters' clock.
    """

    grain = 1  # a window may be learned in several calls, if they are cut at multiples of this

    def __init__(self, parameters: Parameters, threads: int) -> None:
        self._parameters, self._threads = parameters, threads
        self._workspace = Workspace(parameters.layout.vector_size)
        self._sharers = 0  # the threads that learn this window's batches

    def begin(self, rows: Rows, rows_met: int, reading: bool) -> None:
        """A window. While rows are still `reading`, half of the threads are left for that."""
        parameters = self._parameters
        if model_of(parameters.options).sharded and optimizer_of(parameters.options).sums_batches:
            # The first rows each move the model too far to be taken together.
            light = rows_met > WINDOW_ROWS and _are_light(rows, parameters)
            threads = min(max(self._threads >> reading, 1), MOST_THREADS)
            self._sharers = 1 << threads.bit_length() - 1 if light else 0
            self.grain = BATCH_ROWS if light else 1

    def learn(self, rows: Rows, order: Array, summed: float) -> float:
        """Returns `summed` plus the rows' weighted loss, rounded alike wherever calls are cut."""
        parameters, options = self._parameters, self._parameters.options
        given = (
            model_of(options).bind(parameters),
            loss_of(options).function,
            rows,
            order,
            parameters.clock,
        )
        parameters.clock += len(order)
        if self._sharers:
            return self._workspace.learn(*given, self._sharers, summed)
        return learn_rows(*given, parameters.scratch_for(rows), summed)

    def finish_epoch(self) -> None:
        """Step by the rows that are waiting, if a batch may outlast its window."""


def _are_light(rows: Rows, parameters: Parameters) -> bool:
    """Whether no row moves the model far, and the sums of a batch stay in their range."""
    longest = int(np.diff(rows.offsets).max())
    reach = 4 * longest * (parameters.options.prior_variance or 1.0)
    largest = max(rows.values.max(initial=0), -rows.values.min(initial=0))
    heavy = rows.weights.max() > _HEAVY or parameters.repeats > 1
    return longest <= LONGEST_ROW and reach < _FAR and largest < _HUGE and not heavy


class OnnxParts(Protocol):
    """What a model's ONNX formula is made from. An entry's values are [rows, entries, …]."""

    graph: GraphBuilder
    parameters: Parameters
    in_field: str | None  # [rows, entries, fields]: 1 at each entry's own field

    def linear(self) -> str:
        """The bias + Σ w·x, as [rows, outputs]."""

    def embedded(self) -> str:
        """Each entry's x·v."""

    def by_field(self, terms: str) -> str:
        """[rows, fields, …]: the sum over each field's entries."""


# A search: it gives the candidate with the least loss.
Least = Callable[[Callable[[Candidate], float], list[Candidate]], Candidate]


class ModelSpec:
    options: frozenset[str] = frozenset()  # those that it takes, of the ones that models decide
    implied: Mapping[str, Any] = MappingProxyType({})  # defaults of its own for other options
    multiclass = False
    has_weights = True  # a linear one for each feature
    has_embeddings = False
    has_layers = False  # so its rounding depends on the threads
    uses_fields = False
    additive = False  # its margin is a sum over features and over pairs with one vector each
    ranks = False  # frozen and bound, it is a RankingModel
    needs_every_feature = False  # even one with no weight and no vector
    arrays_name = "arrays"  # what messages call its own `parameters.arrays`
    exports_onnx = True
    distributed = False
    sharded = False  # bound, it has the methods that `sharded.py` calls
    fits_itself = False  # by `fit`, on all rows at once. It cannot be resumed.
    searches = False  # so it gives way to another before training

    def takes_loss(self, loss: LossSpec) -> bool:
        return True

    def takes_optimizer(self, optimizer: OptimizerSpec) -> bool:
        return True

    def check(self, options: TrainOptions) -> None:
        """Raise UsageError for values that it cannot work with."""

    def pick_shape(self, options: TrainOptions, field_count: int, name: str) -> Candidate:
        """The open options that fix its shape, for data with that many fields."""
        return {}

    def grid(self, options: TrainOptions) -> Grid:
        """What `tune` tries."""
        return optimizer_of(options).grid(options)

    def layout(self, options: TrainOptions) -> Layout:
        return Layout()

    def bind(self, parameters: Parameters) -> RowModel:
        """The model for kernels. It holds until the table grows or the rates change."""
        raise NotImplementedError

    def in_batches(self, options: TrainOptions) -> bool:
        """Whether a batch may go on from one window into the next."""
        return False

    def steps(self, parameters: Parameters, threads: int) -> Steps:
        return Steps(parameters, threads)

    def margins(self, parameters: Parameters, rows: Rows, variances: Array = NO_VARIANCES) -> Array:
        """As [rows] or [rows, classes], before sampling is corrected for."""
        order = np.arange(len(rows.labels), dtype=np.int32)
        margins = np.empty((len(order), parameters.layout.outputs))
        model, scratch = self.bind(parameters), parameters.scratch_for(rows)
        score_rows(model, rows, order, parameters.clock, False, scratch, margins, variances)
        return margins if parameters.classes else margins[:, 0]

    def stored_arrays_fit(self, parameters: Parameters) -> bool:
        """Whether `parameters.arrays`, as read from a file, are safe to score with."""
        return not parameters.arrays

    def scoring_arrays(self, parameters: Parameters, new_slots: Array) -> dict[str, Array]:
        """`parameters.arrays` for a frozen model, in which slot s has become new_slots[s]."""
        return {}

    def onnx(self, parts: OnnxParts) -> str:
        """The margins, as [rows, outputs]."""
        raise NotImplementedError

    def pick(self, options: TrainOptions, window: Window, least: Least) -> Candidate:
        """If it fits itself: values for the open options."""
        raise NotImplementedError

    def fit(
        self, parameters: Parameters, spool: Spool[Window], threads: int, progress: Progress
    ) -> float:
        """If it fits itself: do so, and return the mean loss."""
        raise NotImplementedError

    def describe_fit(self, options: TrainOptions, rows: int) -> str | None:
        """If it fits itself: what the user should know of the result."""
        return None


class EmbeddingSpec(ModelSpec):
    """A model with a learned vector for each feature."""

    options = frozenset({"epochs", "bias", "factors", "factor_init", "factor_lr", "factor_l2_sum"})
    has_embeddings = True
    default_factors = 8

    def takes_optimizer(self, optimizer: OptimizerSpec) -> bool:
        fits = "batch_size" in optimizer.options or not self.has_layers
        return isinstance(optimizer, DescentSpec) and fits

    def check(self, options: TrainOptions) -> None:
        if options.batch_size not in (None, 1):
            raise UsageError(f"--model {options.model} learns row by row: drop --batch-size.")

    def pick_shape(self, options: TrainOptions, field_count: int, name: str) -> Candidate:
        picked = {}
        if self.uses_fields and options.fields is None and field_count:
            picked["fields"] = field_count
        return picked | ({} if options.factors else {"factors": self.default_factors})

    def initial_factor_l2(self, few_rows: bool) -> float:
        return 100.0 if few_rows else 20.0  # on few rows, most of what pairs can learn is noise

    def highest_factor_lr(self, options: TrainOptions) -> float:
        return 0.2

    def grid(self, options: TrainOptions) -> Grid:
        return {"factor_l2_sum": (2.0, 8.0, 30.0, 120.0), "factors": (4, 8)}

    def layout(self, options: TrainOptions) -> Layout:
        factors = options.factors or 0
        return Layout(1, factors, options.fields or 0, factor_stride=padded(factors, LANES))

    def embedding(self, parameters: Parameters) -> Embedding:
        if isinstance(parameters, FrozenParameters):
            return cast(Embedding, parameters.embedding())  # as `bind_linear` does
        layout, optimizer = parameters.layout, parameters.vector_optimizer()
        return Embedding(parameters.storage, layout.width, layout.vector_size, optimizer)


def model_of(options: TrainOptions) -> ModelSpec:
    spec: ModelSpec = MODELS[options.model]
    return spec


def new_parameters(options: TrainOptions) -> Parameters:
    """For options whose shape is picked."""
    return Parameters(options, model_of(options).layout(options))


def needs_of(
    options: TrainOptions, labelled: bool = True, columns: tuple[str, ...] = ()
) -> RowSpec:
    labels = loss_of(options).labels if labelled else Labels.IGNORED
    return RowSpec(labels, model_of(options).uses_fields, columns)


def check_fields(layout: Layout, rows: Rows, name: str) -> None:
    """Kernels address memory by field, so this comes before each of them."""
    if not layout.field_count or not len(rows.slots):
        return
    if len(rows.fields) != len(rows.slots):
        raise DataError(f"this model needs fields, and it has none. {HOW_TO_ADD_FIELDS}", name)
    if (highest := int(rows.fields.max())) >= layout.field_count:
        raise DataError(
            f"it has field {highest}, but the model has fields 0 to {layout.field_count - 1}. "
            f"Train with --fields {highest + 1} or more.",
            name,
        )
