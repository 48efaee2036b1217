"""The ids and times of a raw log's rows, which tell copies apart and show their order."""

import contextlib
import re

import numpy as np

from ctrlr.config.encode import column_key
from ctrlr.errors import DataError
from ctrlr.features.encoder import Encoder
from ctrlr.features.hashing import hash_cells
from ctrlr.io.tables.batch import Batch
from ctrlr.io.tables.times import TimeReader
from ctrlr.runtime.arrays import GOLDEN, Array

_ID = re.compile(r"(?<![a-z])(key|req|request|imp|impression|auction|event|session)s?$|id$|^id_")
_TIME = re.compile(
    r"((event|impression|imp|request|log)[_ ]?)?(time|timestamp|ts|datetime|date|dt|ds|day|hour)"
)
_MOST_IDS = 3


class Identifier:
    """It reads columns that are no features too. They go by their names, since a dropped column
    may hold anything, and a copy may differ in what was joined to it."""

    def __init__(self, encoder: Encoder) -> None:
        options = encoder.options
        dropped = set(map(column_key, options.drop))
        label, keys = column_key(options.label or ""), {x: column_key(x) for x in encoder.columns}
        ids = [
            x for x, key in keys.items() if key in dropped and _ID.search(key) and label not in key
        ]
        clocks = [] if options.time else [x for x, key in keys.items() if _TIME.fullmatch(key)]
        self.ids, self._clocks = ids[:_MOST_IDS], clocks
        self._times: TimeReader | None = None
        features = {part.column for part in encoder.parts}
        self.columns = [x for x in (*self.ids, *clocks) if x not in features]

    def settle(self, batch: Batch) -> None:
        """Without --time, take the first column that is named as a time and holds times."""
        while self._times is None and self._clocks and batch.rows:
            name = self._clocks.pop(0)
            with contextlib.suppress(DataError):
                times = TimeReader(None, name, order_only=True)
                if name in batch.columns:
                    times.infer_time_format(batch.cells([name]))
                if times.format and (times.format != "number" or column_key(name) != "hour"):
                    self._times, self._clock = times, name

    def __call__(self, batch: Batch, times: Array | None) -> tuple[Array | None, Array | None]:
        """For each row of the batch. `times` are those of --time."""
        if self._times is not None and self._clock in batch.columns:
            times = self._times.instants(self._times.cells_of(batch))
        ids = None if times is None else times.view(np.uint64)
        for name in self.ids:
            with contextlib.suppress(DataError):  # a cell that has no text is no id
                if name in batch.columns:
                    digests = hash_cells(batch.cells([name]))[0]
                    ids = (digests if ids is None else ids + digests) * GOLDEN
        return ids, times
