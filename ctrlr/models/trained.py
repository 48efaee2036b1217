"""A trained model: what it learned, from what, and how its margins become predictions."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ctrlr.config.train import BINARY_LOSSES, TrainOptions
from ctrlr.data.block import Labels, Needs
from ctrlr.data.feature_map import FIRST_FEATURE, FeatureMap
from ctrlr.models.parameters import Parameters
from ctrlr.runtime.arrays import Array

if TYPE_CHECKING:
    from ctrlr.features.encoder import Encoder
    from ctrlr.metrics.calibration import Calibration


@dataclass
class History:
    """How a model was trained. It names no file and no time, so equal runs give equal bytes."""

    rows: int = 0  # over all runs, each counted once
    positives: int = 0
    passes: int = 0  # over all runs
    penalty_rows: int = 0  # what --l2-sum is divided by at present
    inputs: list[str] = field(default_factory=list)  # fingerprints
    picked: list[str] = field(default_factory=list)  # the options that the user did not give
    epochs: list[dict[str, Any]] = field(default_factory=list)  # the figures of the last run
    best_epoch: int = 0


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


@dataclass
class Model:
    parameters: Parameters
    features: FeatureMap
    history: History = field(default_factory=History)
    classes: tuple[int, ...] = ()  # of a softmax model, ascending
    positive_label: str | None = None
    negatives_kept: float = 1.0
    encoder: "Encoder | None" = None
    calibration: "Calibration | None" = None
    checkpoint: Checkpoint | None = None

    @property
    def options(self) -> TrainOptions:
        return self.parameters.options

    @property
    def feature_count(self) -> int:
        return max(0, self.parameters.slot_count - FIRST_FEATURE)

    @property
    def gives_probabilities(self) -> bool:
        return self.options.loss in ("logistic", "softmax") or self.calibration is not None

    @property
    def sampling_shift(self) -> float:
        """Added to each margin, it undoes the sampling of non-clicks (He et al. 2014)."""
        return math.log(self.negatives_kept) if self.options.loss == "logistic" else 0.0

    def corrected(self, margins: Array, calibrated: bool = True) -> Array:
        """Raw margins as every command reports them."""
        margins = margins + self.sampling_shift
        if calibrated and self.calibration is not None:
            return self.calibration.apply(margins)
        return margins


def needs_of(options: TrainOptions, labelled: bool = True, columns: tuple[str, ...] = ()) -> Needs:
    if not labelled:
        labels = Labels.IGNORED
    elif options.loss in BINARY_LOSSES:
        labels = Labels.BINARY
    else:
        labels = Labels.CLASS if options.loss == "softmax" else Labels.REAL
    return Needs(labels, options.wants_fields, columns)
