"""What one column of a sample holds. Work is done once for each different value."""

import functools
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from ctrlr.io.tables.batch import Batch, compute, places_among, take
from ctrlr.io.tables.numbers import read_numbers
from ctrlr.runtime.arrays import Array

_MISSING_WORDS = (
    "na", "n/a", "#n/a", "<na>", "nan", "null", "(null)", "none", "nil", "\\n", "-", "--", "—", "?",
    "unknown", "undefined", "missing", "(not set)",
)  # fmt: skip
_MOST_STRAY_WORDS, _STRAY_SHARE = 3, 0.01
PAST_WORDS = ("past", "prior", "prev", "previous", "last", "historical", "history", "hist")
_EVENT_WORDS = (
    "request", "req", "session", "display", "impression", "imp", "auction", "search", "srch",
    "pageview", "visit", "slate", "qid",
)  # fmt: skip
_ID_WORDS = (
    "id", "ids", "uid", "uuid", "guid", "key", "code", "zip", "zipcode", "postcode", "postal",
    "sku", "index", "idx", "hash", "phone", "type", "version", "category",
)  # fmt: skip


class ColumnProfile:
    """Row n holds values[codes[n]]. Arrays "by value" have an entry for each of `values`."""

    def __init__(self, name: str, cells: Any, decimal: str = "point") -> None:
        self.name, self.cells, self.rows, self.decimal = name, cells, len(cells), decimal
        encoded = cells.dictionary_encode()
        self.values = encoded.dictionary
        self.codes: Array = np.from_dlpack(encoded.indices)
        self.counts = np.bincount(self.codes)
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
        self.words = tuple(re.findall(r"[^\W\d_]+", spaced.casefold()))  # of its name

    def named(self, words: Collection[str], last: bool = False) -> bool:
        return any(word in words for word in self.words[-1 if last else 0 :])

    @property
    def named_as_request(self) -> bool:
        """Whether it names the page view or session that neighbouring rows share."""
        return bool(re.fullmatch(f"({'|'.join(_EVENT_WORDS)})(u?u?id|key)?", "".join(self.words)))

    @property
    def named_as_id(self) -> bool:
        last = self.words[-1] if self.words else ""
        joined = last.endswith("id") and not last.endswith(("bid", "paid", "valid"))  # userid
        return self.named(_ID_WORDS) or joined

    def matches(self, pattern: str) -> Array:
        """By value."""
        found = compute().match_substring_regex(self.values, pattern)
        return np.from_dlpack(found.cast("uint8")).astype(bool)

    def share(self, by_value: Array) -> float:
        """Of the rows that are not blank."""
        filled = ~self.blank
        return float(self.counts[by_value & filled].sum() / max(1, self.counts[filled].sum()))

    def texts(self, by_value: Array) -> list[str]:
        return [text.strip() for text in take(self.values, np.flatnonzero(by_value)).to_pylist()]

    @property
    def example(self) -> str:
        return str(self.values[int((~self.blank).argmax())].as_py())

    @functools.cached_property
    def empty(self) -> Array:
        return self.matches(r"^\s*$")

    @functools.cached_property
    def blank(self) -> Array:
        """By value: empty, or a word such as NULL."""
        return np.asarray(self.empty | (places_among(self.values, _MISSING_WORDS) >= 0))

    @functools.cached_property
    def _readings(self) -> dict[str, Array]:
        batches = {
            mark: Batch("", len(self.values), {"": self.values}, int, decimal=mark)
            for mark in ("point", "comma")
        }
        return {mark: read_numbers(batch, [""])[0] for mark, batch in batches.items()}

    def read(self, decimal: str) -> Array | None:
        """By value, with NaN for no number. None if it is no column of numbers."""
        numbers = self._readings[decimal]
        stray = np.isinf(numbers) & ~self.blank
        if not np.isfinite(numbers).any() or stray.sum() > _MOST_STRAY_WORDS:
            return None
        if self.share(stray) > _STRAY_SHARE:
            return None
        return np.where(np.isinf(numbers), np.nan, numbers)

    @property
    def numbers(self) -> Array | None:
        """By row."""
        by_value = self.read(self.decimal)
        return None if by_value is None else by_value[self.codes]

    @property
    def missing_words(self) -> list[str]:
        """What stands in this column of numbers in place of one."""
        return self.texts(np.isinf(self._readings[self.decimal]))

    @property
    def whole(self) -> bool:
        """Whether it holds only whole numbers, none with a zero before it as a code may have."""
        return self.share(self.matches(r"^\s*-?(0|[1-9]\d*)(\.0*)?\s*$")) == 1

    @property
    def runs(self) -> int:
        """Stretches of rows that hold the same value."""
        return int(np.count_nonzero(np.diff(self.codes))) + 1

    @property
    def ordered(self) -> bool:
        """Whether it is numbers that only rise or only fall."""
        numbers = self.numbers
        steps = np.zeros(0) if numbers is None else np.diff(numbers)
        return len(steps) > 10 and bool((steps >= 0).all() or (steps <= 0).all())
