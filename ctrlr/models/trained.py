"""A trained model: what it learned, from what, and how its margins become predictions."""

import copy
import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ctrlr.config.train import TrainOptions
from ctrlr.data.block import RowSpec
from ctrlr.data.feature_map import FIRST_FEATURE, FeatureMap
from ctrlr.data.outliers import within_caps
from ctrlr.data.profile import Profile
from ctrlr.data.windows import Rows, sum_unseen
from ctrlr.errors import event_of
from ctrlr.features.encoder import Encoder
from ctrlr.losses.base import SIGMOID, Link, LossSpec, loss_of
from ctrlr.metrics.calibration import Calibration
from ctrlr.models.base import ModelSpec, model_of, needs_of
from ctrlr.models.parameters import FrozenParameters, Parameters
from ctrlr.optim.base import OptimizerSpec, optimizer_of
from ctrlr.runtime.arrays import Array

_FOLLOWS, _FEWEST_TO_FOLLOW = 0.995, 3


@dataclass
class History:
    """How a model was trained. It names no file and no time, so equal runs give equal bytes."""

    rows: int = 0  # over all runs, each counted once
    positives: int = 0
    passes: int = 0  # over all runs
    penalty_rows: int = 0  # what --l2-sum is divided by at present
    inputs: list[str] = field(default_factory=list)  # fingerprints
    contents: list[tuple[int, str, int, int]] = field(default_factory=list)  # each a `Content`
    picked: list[str] = field(default_factory=list)  # the options that the user did not give
    epochs: list[dict[str, Any]] = field(default_factory=list)  # the metrics of the last run
    best_epoch: int = 0
    features_before: int = 0  # those that the last run started with
    earlier_epochs: int = 0  # that other runs made over the rows of the last
    # The click rate of the rows that calibrated it: as its weights predict it, and as it was.
    calibrated_rates: tuple[float, float] | None = None

    @property
    def best(self) -> dict[str, Any]:
        """The metrics of the epoch that was kept."""
        return self.epochs[self.best_epoch - 1]


@dataclass
class Checkpoint:
    """Where in a run a model was saved, and what the run needs in order to go on."""

    epoch: int = 1
    window: int = 0
    rows_in_window: int = 0
    digest: int = 0  # of the rows up to the end of that window; in later epochs, of all rows
    rows: int = 0  # of this epoch so far, as are the next two
    loss: float = 0.0
    weight: float = 0.0
    validated: bool = False
    shards: int = 0  # on a cluster; `window` then counts the epoch's finished rounds
    best: Parameters | None = None
    tidies: bool = True  # a run of an earlier release took copies and order as they came

    @property
    def mean_loss(self) -> float:
        return self.loss / (self.weight or 1)


class Usage(NamedTuple):
    """For each feature, in the order of the slots. Those added since the last run have none."""

    counts: Array  # Σ x², in which earlier runs count less
    idle: Array  # the runs since it last occurred


class Joint(NamedTuple):
    """How a model's labels go together, and with its value."""

    together: tuple[tuple[int, ...], ...] = ()  # for each two labels, the rows that had both
    valued: int = 0  # the label that has the value
    unit: float = 1.0  # the odds of the value's head are its mean in these

    def leaders(self, label: int) -> list[int]:
        """The labels that this one hardly ever comes without."""
        own = self.together[label] if self.together else ()
        return [
            other
            for other, both in enumerate(own)
            if both >= _FOLLOWS * own[label] >= _FEWEST_TO_FOLLOW
            and (self.together[other][other], label) > (own[label], other)
        ]


@dataclass
class TrainedModel:
    parameters: Parameters
    features: FeatureMap
    history: History = field(default_factory=History)
    positive_label: str | None = None
    negatives_kept: float = 1.0
    encoder: Encoder | None = None
    calibration: Calibration | None = None
    checkpoint: Checkpoint | None = None
    profile: Profile = ()
    usage: Usage | None = None  # only where features are to be dropped
    test_rows: tuple[dict[str, Any], ...] = ()  # a serving export's test vectors
    caps: dict[int, float] = field(default_factory=dict)  # by index: the largest |x| that counts
    unseen: dict[str, float] = field(default_factory=dict)  # by field: what an unseen value adds
    plain: "TrainedModel | None" = None  # without live features, for when the feed is stale
    heads: tuple["TrainedModel", ...] = ()  # for each output but the first
    joint: Joint = field(default_factory=Joint)
    judged: int = 0  # the output that labelled rows are read and scored for. It is not stored.

    @property
    def options(self) -> TrainOptions:
        return self.parameters.options

    @property
    def feature_count(self) -> int:
        # A frozen model's last slot stands for the features that it dropped.
        return max(0, self.parameters.slot_count - FIRST_FEATURE - self.is_frozen)

    @property
    def is_frozen(self) -> bool:
        """Whether it can only score, as a serving export does."""
        return isinstance(self.parameters, FrozenParameters)

    @property
    def spec(self) -> ModelSpec:
        return model_of(self.options)

    @property
    def loss(self) -> LossSpec:
        return loss_of(self.options)

    @property
    def optimizer(self) -> OptimizerSpec:
        return optimizer_of(self.options)

    @property
    def classes(self) -> tuple[int, ...]:
        return self.parameters.classes

    @property
    def link(self) -> Link:
        return self.loss.link if self.calibration is None else SIGMOID

    @property
    def weights_are_counts(self) -> bool:
        """Whether a row's weight is a number of impressions, each a separate observation."""
        options = None if self.encoder is None else self.encoder.options
        return options is not None and bool(options.impressions) and not options.weight

    @property
    def event(self) -> str:
        return event_of(self.encoder.options.outputs[self.judged] if self.encoder else None)

    @property
    def outputs(self) -> tuple[str, ...]:
        """Their names, if it has several."""
        return self.encoder.options.outputs if self.encoder and self.heads else ()

    @property
    def label_count(self) -> int:
        return len(self.encoder.options.label_names) if self.encoder else 1

    def output_margins(self, own: Callable[[int], Array], output: int) -> Array:
        """From each head's `own` margins. Those of the value are the log of what is expected."""
        if output == self.label_count:
            log_chance = -np.logaddexp(0, -self.output_margins(own, self.joint.valued))
            return np.asarray(log_chance + own(output) + math.log(self.joint.unit))
        ceilings = (self.output_margins(own, each) for each in self.joint.leaders(output))
        return functools.reduce(np.minimum, ceilings, own(output))

    def all_margins(self, own: Callable[[int], Array]) -> Array:
        """As [rows, outputs]."""
        own = functools.cache(own)
        return np.column_stack([self.output_margins(own, n) for n in range(len(self.outputs))])

    def all_scores(self, margins: Array) -> Array:
        labels, value = np.hsplit(margins, [self.label_count])
        return np.hstack([SIGMOID.apply(np.ascontiguousarray(labels)), np.exp(value)])

    @property
    def gives_probabilities(self) -> bool:
        return self.link.gives_probabilities

    @property
    def sampling_shift(self) -> float:
        """Added to each margin, it undoes the sampling of non-clicks (He et al. 2014)."""
        return math.log(self.negatives_kept) if self.loss.log_odds else 0.0

    def correction(self) -> Callable[[Any], Any]:
        """From raw margins, as an array or one float, to new ones that are ready for the link."""
        shift, calibration = self.sampling_shift, self.calibration
        if calibration is None:
            return functools.partial(operator.add, shift)  # a lambda would slow the score of a row
        return lambda margins: calibration.apply(margins + shift)

    def capped(self, rows: Rows) -> Rows:
        """The rows as the model takes them: outliers are capped where training met any."""
        return within_caps(rows, self.features, self.caps)

    def unseen_effects(self) -> Array:
        """In the order of the encoder's fields."""
        names = self.encoder.field_names if self.encoder else ()
        return np.array([self.unseen.get(name, 0.0) for name in names])

    def unseen_margins(self, rows: Rows) -> Array | float:
        """What each row's unseen values add to its raw margin. It takes rows with fields."""
        if not (self.unseen and len(rows.fields)):
            return 0.0
        sums = np.zeros(len(rows.labels))
        sum_unseen(rows, self.unseen_effects(), sums)
        return sums

    def needs(self, labelled: bool = True, columns: tuple[str, ...] = ()) -> RowSpec:
        """Of the rows that it scores."""
        needs = needs_of(self.options, labelled, columns)
        origins = any(x.unseen for x in self.members())
        return replace(needs, origins=origins, output=self.judged * labelled)

    def members(self) -> list["TrainedModel"]:
        """It, and the models within it. Those have its encoder, but for the trees."""
        return [
            self,
            *(x for each in filter(None, [self.plain, *self.heads]) for x in each.members()),
        ]

    def with_members(self, change: Callable[["TrainedModel"], "TrainedModel"]) -> "TrainedModel":
        """With each model directly within it changed, and given its encoder."""

        def changed(member: TrainedModel) -> TrainedModel:
            encoder = self.encoder and self.encoder.without_trees()
            return replace(change(member), encoder=encoder).with_members(lambda each: each)

        return replace(
            self, plain=self.plain and changed(self.plain), heads=tuple(map(changed, self.heads))
        )

    def copy(self) -> "TrainedModel":
        """One that can be trained without changing this."""
        at = self.checkpoint
        return replace(
            self,
            parameters=self.parameters.copy(),
            features=FeatureMap(self.features.ids[FIRST_FEATURE:]),
            caps=dict(self.caps),
            history=copy.deepcopy(self.history),
            checkpoint=at and replace(at, best=at.best and at.best.copy()),
        ).with_members(TrainedModel.copy)
