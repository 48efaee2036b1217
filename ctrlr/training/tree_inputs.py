"""Trees on a sample's numbers and counts. A row's own label is in none of its inputs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ctrlr import limits
from ctrlr.features.learned.counts import Counter, Counts, as_entries, counter_key, smoothed_rate
from ctrlr.features.learned.trees import Trees
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.jit import kernel
from ctrlr.runtime.randomness import permutation
from ctrlr.training.boosting import BinnedInputs, LabelledRows, boost

_VERSIONS, _FOLDS = 4, 5
_MOST_COMBINATIONS = 50
_MOST_CELLS = 16_000_000  # rows times counters
_NEARLY_UNIQUE = 0.8  # values for each row
_PURPOSE = int.from_bytes(b"orders")


class FittedTrees(NamedTuple):
    trees: Trees
    bias: float  # with it, the trees give log-odds
    margins: Array  # those of the held-out rows


class _Tally(NamedTuple):
    keys: Array
    codes: Array  # each row's place among the keys
    rows: Array  # for each key, among the fitted rows
    clicks: Array


def fit_trees(
    keys: Array,
    numbers: dict[int, Array],
    counters: Sequence[Counter],
    train: LabelledRows,
    held: LabelledRows,
    shift: float,
    seed: int,
) -> FittedTrees:
    """`keys` is [rows, fields] and `numbers` go by field, for `train` and then `held`.

    `counters` are the most promising first. `shift` turns the log-odds of `train` into the others'.
    """
    fitted, prior = len(train.clicked), float(train.clicked.mean())
    tallies = dict(_tallies(keys, counters, train.clicked))
    inputs = BinnedInputs(_VERSIONS, len(numbers) + 2 * len(tallies), train.clicked, len(keys))
    for each in numbers.values():
        inputs.add([each])
    orders = [permutation(fitted, seed, _PURPOSE, version) for version in range(_VERSIONS)]
    for tally in tallies.values():
        others = tally.rows[tally.codes] - (np.arange(len(keys)) < fitted)
        inputs.add([others.astype(np.float32)])
        inputs.add(list(_rates(tally, train.clicked, prior, orders)))
    boosted = boost(inputs, train, held, shift, seed)
    counts = Counts(list(tallies), fitted, prior)
    entries = [as_entries(t.keys, t.rows, t.clicks)[t.rows > 0] for t in tallies.values()]
    counts.fill(np.concatenate([counts.entries(), *entries]))
    return FittedTrees(Trees(list(numbers), counts, boosted.forest), boosted.bias, boosted.margins)


def _tallies(
    keys: Array, counters: Sequence[Counter], clicked: Array
) -> Iterator[tuple[Counter, _Tally]]:
    """Those that can tell anything, for as long as there is room."""
    singles, found = sum(len(each) == 1 for each in counters), np.empty(len(keys), np.uint64)
    most = min(singles + _MOST_COMBINATIONS, max(singles, _MOST_CELLS // len(keys)))
    taken, room = 0, limits.COUNTED_KEYS
    for counter in counters[: singles + 2 * _MOST_COMBINATIONS]:
        _write_keys(taken, np.array(counter), keys, found)
        distinct, codes = np.unique(found, return_inverse=True)
        own = codes[: len(clicked)]
        rows, clicks = (np.bincount(each, minlength=len(distinct)) for each in (own, own[clicked]))
        most_values = min(room, len(clicked) * (1 if len(counter) == 1 else _NEARLY_UNIQUE))
        if 1 < (values := int(np.count_nonzero(rows))) < most_values:
            yield counter, _Tally(distinct, codes.astype(np.int32), rows, clicks)
            taken, room = taken + 1, room - values
        if taken == most:
            return


def _rates(tally: _Tally, clicked: Array, prior: float, orders: Sequence[Array]) -> Iterator[Array]:
    """By turns from the other folds, and from the earlier rows of a random order.

    The first are more like those of new rows. The second teach how far to trust a few rows.
    """
    of_all = np.asarray(smoothed_rate(tally.rows, tally.clicks, prior), np.float32)[tally.codes]  # type: ignore[arg-type]
    own = tally.codes[: len(clicked)]
    for version, order in enumerate(orders):
        rates = of_all.copy()
        if version % 2 in MODE:
            _earlier_rates(own, clicked, order, np.zeros((len(tally.keys), 2)), prior, rates)
        else:
            cells = own * _FOLDS + order % _FOLDS
            rows = tally.rows[own] - np.bincount(cells)[cells]
            clicks = tally.clicks[own] - np.bincount(cells, clicked)[cells]
            rates[: len(own)] = smoothed_rate(rows, clicks, prior)
        yield rates


MODE = (1,)


@kernel
def _write_keys(counter: int, fields: Array, keys: Array, found: Array) -> None:
    for row in range(len(keys)):
        found[row] = counter_key(counter, fields, keys[row])


@kernel
def _earlier_rates(
    codes: Array, clicked: Array, order: Array, seen: Array, prior: float, rates: Array
) -> None:
    for row in order:
        rates[row] = smoothed_rate(seen[codes[row], 0], seen[codes[row], 1], prior)
        seen[codes[row], 0] += 1
        seen[codes[row], 1] += clicked[row]
