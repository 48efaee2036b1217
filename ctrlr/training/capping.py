"""Outliers among a run's real values: capped as they are read, noted in the model, and named."""

import logging
from collections.abc import Iterator, Mapping

import numpy as np

from ctrlr.config.train import TrainOptions
from ctrlr.data.feature_map import FeatureMap
from ctrlr.data.outliers import OutlierFilter
from ctrlr.data.windows import Window
from ctrlr.errors import quoted
from ctrlr.features.encoder import Encoder

log = logging.getLogger(__name__)

_MOST_NAMED = 3


class Capping:
    """Once the rows are read, `caps` has a limit for each feature that ever had an outlier."""

    def __init__(self, options: TrainOptions, features: FeatureMap, caps: Mapping[int, float]):
        self.caps = dict(caps)
        self._wanted, self._features, self._filter = options.cap_outliers, features, OutlierFilter()

    def __call__(self, windows: Iterator[Window]) -> Iterator[Window]:
        yield from self._filter(windows) if self._wanted else windows
        indices = [*self.caps, *self._features.ids[list(self._filter.found)].tolist()]
        slots = self._features.find(np.array(indices, np.uint64)).tolist()
        # A limit rises with its feature's ordinary values.
        self.caps |= {
            index: max(self.caps.get(index, 0.0), self._filter.top(slot))
            for index, slot in zip(indices, slots, strict=True)
        }

    def warn(self, name: str, encoder: Encoder | None) -> None:
        found = sorted(self._filter.found.items(), key=lambda item: -item[1].count)
        columns = encoder.real_columns() if encoder and found else {}
        for slot, outliers in found[:_MOST_NAMED]:
            index = int(self._features.ids[slot])
            log.warning(
                "%s: %s is far above its usual size in %s, at over %.6g. The model caps it at %g, "
                "when scoring too. %s",
                name,
                f"column {quoted(columns[index])}" if index in columns else f"feature {index}",
                f"{outliers.count:,} row{'s' * (outliers.count > 1)}",
                outliers.largest / 2,
                self.caps[index],
                "If that is a code for no value, name it with --missing. " * (index in columns)
                + "To keep such values, give --no-cap-outliers.",
            )
        if len(found) > _MOST_NAMED:
            log.warning("%s: %d more features are capped.", name, len(found) - _MOST_NAMED)
