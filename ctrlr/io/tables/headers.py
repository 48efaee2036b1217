"""Headers among a table's rows, as `cat` leaves them when it joins files."""

from collections.abc import Mapping, Sequence

import numpy as np

from ctrlr.io.tables.batch import Batch, places_among, take
from ctrlr.runtime.arrays import Array

_ADVICE = "Pass the files themselves, not joined into one."
# The second file's byte order mark stays, and keeps a quote after it from being read as one.
_VARIANTS = ("{}", "\ufeff{}", '\ufeff"{}"')


class HeaderFinder:
    """`columns` are the places to read: the wanted ones, and enough to tell a header by."""

    def __init__(self, names: Sequence[str], places: Mapping[str, int]) -> None:
        self.columns = dict(places)
        if len(set(places.values())) < 2:  # one cell may equal a name by chance
            self.columns |= {f"\0{place}": place for place in range(min(2, len(names)))}
        self._probes = {place: key for key, place in self.columns.items()}
        self._names = [name.strip().lower() for name in names]
        self._is_word = np.array([any(map(str.isalpha, name)) for name in names])
        # pandas names columns 0, 1, 2 …, which a row of data may equal.
        self._can_tell = bool(names) and self._is_word[list(self._probes)].any()
        self._may_start = np.zeros(256, bool)
        for name in (*self._names, " ", "\ufeff"):
            self._may_start[[*name.encode()[:1], *name.upper().encode()[:1]]] = True

    def without_headers(self, batch: Batch) -> Batch:
        """A header is a bad row. One in another order is an error: the rows below would be too."""
        rows = self._candidates(batch)
        if not len(rows):
            return batch
        words = [variant.format(name) for variant in _VARIANTS for name in self._names]
        cells = (take(batch.columns[key], rows) for key in self._probes.values())
        found = np.stack([places_among(column, words) for column in cells], axis=1)
        named = (found >= 0).all(axis=1)
        rows, found = rows[named], found[named] % len(self._names)
        same = (found == list(self._probes)).all(axis=1)
        moved = ~same & (self._is_word[found].sum(axis=1) > 1)
        moved &= np.diff(np.sort(found)).all(axis=1)
        if moved.any():
            cause = f"a header with the columns in another order starts here. {_ADVICE}"
            raise batch.error(int(rows[moved][0]), cause)
        return batch.without(rows[same], lambda _: f"the header is repeated here. {_ADVICE}")

    def _candidates(self, batch: Batch) -> Array:
        """A look at first letters rules out nearly every row within a column or two."""
        rows = np.arange(batch.rows if self._can_tell else 0)
        for place, key in self._probes.items():
            if len(rows) and self._names[place]:
                rows = rows[self._may_start[batch.cells([key]).first_bytes(0, rows)]]
        return rows
