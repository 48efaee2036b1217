"""Labels that come late, as weights of the rows. No model knows of them (Chapelle 2014).

If a row's label would be known by now with the chance F, a row that is still pending weighs
F·(1 − p) / (1 − p·F), where p is the final rate. The weighted rate of any rows is then their final
one. A row that comes again on a later night weighs what F has gained since.

Delays are a mixture of exponentials, which each value of a few fields stretches by a factor of its
own. The prior of those factors is fitted too, and so is the mixture, to the delays seen so far
given that they were short enough to be seen.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ctrlr.config.common import Resources
from ctrlr.data.block import DELAY, FINAL, LABEL, WEIGHT, Block
from ctrlr.data.windows import Spool
from ctrlr.features.learned.transform import keys_and_numbers
from ctrlr.features.live.counters import FAR_AHEAD, FEW_EVENTS, NEVER
from ctrlr.runtime.arrays import GOLDEN, Array

_TIME, _SECONDS, _AGE, KEYS = range(4)  # in a row of a sample
_KEPT, _KEPT_FIELDS, _MOST_FIELDS = 30_000, 6, 3
_MISSED = 30  # labels that a silence should have had, for it to be no chance
_MARKS, _MINUTE = 1 << 20, 60 * 10**6
_STEPS, _OCTAVES = 8, 27  # bins in an octave of seconds, and those of four years
_EDGES = 2 ** (np.arange(_STEPS * _OCTAVES) / _STEPS)
_SHIFTS = np.arange(-16, 17)  # of a value's delays, in half octaves
_SLOWEST = 1.5  # mean delay, over the longest that could be seen
_FEWEST, _CLEAR_GAIN, _SMOOTHING = 5, 8.0, 1.0


class DelaySample(NamedTuple):
    """Some rows whose label has come: the time of each, its delay, the longest that it could have
    had, and its keys in some fields."""

    fields: Sequence[str]
    rows: Array


@dataclasses.dataclass
class Arrivals:
    """What a model has seen of its labels."""

    as_of: int = NEVER
    spans: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # of its rows' times
    samples: dict[int, DelaySample] = dataclasses.field(default_factory=dict)  # by label
    # By label, where its events ended before `as_of`.
    ends: dict[int, int] = dataclasses.field(default_factory=dict)
    # Those of the newest labels that it has learned, ascending. One may be reported late.
    marks: Array = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))

    def covers(self, times: Array) -> Array:
        starts, ends = np.array(self.spans or [(0, -1)]).T
        return np.asarray(
            (times >= starts[0]) & (times <= ends[starts.searchsorted(times, "right") - 1])
        )

    def had_come(self, times: Array, seconds: Array) -> Array:
        """Whether labels of these times and delays are from its rows, and no later than it."""
        arrived = np.rint(1e6 * np.nan_to_num(seconds).clip(0).astype(float)) + times
        return np.asarray(self.covers(times) & (arrived <= self.as_of))

    def has(self, marks: Array) -> Array:
        """Those that are older than all that it could keep are taken as known."""
        places = self.marks.searchsorted(marks)
        is_kept = self.marks.take(places, mode="clip") == marks if len(self.marks) else places < 0
        return np.asarray(is_kept | ((places == 0) & (len(self.marks) >= _MARKS)))


def _bins(seconds: Array) -> Array:
    """Bin n ends at `_EDGES[n]`."""
    return np.asarray((np.log2(np.maximum(seconds, 1.0)) * _STEPS).clip(max=len(_EDGES) - 1.001))


class _Factor(NamedTuple):
    field: int
    keys: Array  # ascending
    known: Array  # [keys + 1, bins]: F, and last that of any other value
    scales: Array  # for each of those, what its delays are multiplied by

    def places(self, keys: Array) -> Array:
        own = keys[:, self.field] if self.field >= 0 else np.zeros(len(keys), np.int64)
        places = self.keys.searchsorted(own)
        return np.where(self.keys.take(places, mode="clip") == own, places, len(self.keys))


class DelayModel:
    """The first factor gives F for delays that the others have scaled."""

    def __init__(self, rows: Array) -> None:
        self._keys, self._delays = rows[:, KEYS:], rows[:, _SECONDS] / 1e3
        self._horizon, longest = math.inf, self._delays.max()
        ages = rows[:, _AGE] / 1e3
        self._limits, self._slowest = np.minimum(ages, longest), _SLOWEST * ages.max() + 1
        self._factors = [self._fit(-1, [])]
        chosen: list[_Factor] = []
        while True:
            seen = self.known(self._keys, self._delays) / self.known(self._keys, self._limits)
            gains = np.array([_gain(seen, own) for own in self._keys.T] + [0])
            gains[[each.field for each in chosen]] = 0
            if not chosen:
                self.gains = gains[:-1]  # of each field
            if gains.max() < _CLEAR_GAIN or len(chosen) == _MOST_FIELDS:
                break
            chosen.append(self._fit(int(gains.argmax()), chosen))
            if len(chosen) > 1:
                chosen[0] = self._fit(chosen[0].field, chosen[1:])
            self._factors = chosen
        self.fields = [each.field for each in chosen]
        # Labels that should have been seen past the longest delay, and were not, never come.
        beyond = 1 - self.known(self._keys, self._limits) / self.known(self._keys, ages)
        self._horizon = longest if beyond.sum() > _FEWEST else math.inf

    def known(self, keys: Array, seconds: Array) -> Array:
        """F for rows of these ages."""
        first, *others = self._factors
        scales, places = _scales(others, keys), first.places(keys)

        def at(seconds: Array | float) -> Array:
            bins = _bins(seconds / scales)
            low, high = (first.known[places, bins.astype(int) + step] for step in (0, 1))
            return np.asarray(low + (high - low) * (bins % 1))

        if self._horizon == math.inf:
            return at(seconds)
        return np.asarray(at(np.minimum(seconds, self._horizon)) / at(self._horizon))

    def _fit(self, field: int, others: Sequence[_Factor]) -> _Factor:
        from scipy.optimize import minimize  # both are slow to import
        from scipy.sparse import coo_array

        own = self._keys[:, field] if field >= 0 else np.zeros(len(self._keys), np.int64)
        (keys, places), scales = np.unique(own, return_inverse=True), _scales(others, self._keys)
        came, limits = np.ceil(_bins(self._delays / scales)), _bins(self._limits / scales) // 1
        within, size = came <= limits, len(_EDGES)
        cells = (
            np.tile(places[within], 2),
            np.append(came[within], size + limits[within]).astype(int),
        )
        signs = np.repeat([1.0, -1.0], np.count_nonzero(within))
        counts = coo_array((signs, cells), (len(keys), 2 * size)).tocsr()

        shifts = _SHIFTS if field >= 0 else np.zeros(1, int)
        steps = np.arange(2 * math.log2(self._slowest) + 1).astype(int)
        means = np.minimum(2 ** (steps / 2), self._slowest)
        sums = -np.expm1(-_EDGES / means[:, None])
        basis = np.hstack([np.diff(sums, prepend=0), sums])  # each bin's chance, and then F
        moved = (steps + shifts[:, None]).clip(0, steps[-1])
        spread = np.eye(len(steps))[moved]  # [shifts, components, means]
        bends = np.diff(np.eye(len(shifts)), 2, axis=0)

        def parts(theta: Array) -> tuple[Array, Array, Array, Array, float]:
            shares, prior = _softmax(theta[: len(steps)]), _softmax(theta[len(steps) :])
            chances = (shares @ spread) @ basis + 1e-12
            logs = counts @ np.log(chances).T + np.log(prior + 1e-300)
            posterior = _softmax(logs)
            total = float((logs.max(axis=1) - np.log(posterior.max(axis=1))).sum())
            return shares, prior, chances, posterior, total

        def loss(theta: Array) -> tuple[float, Array]:
            shares, prior, chances, posterior, total = parts(theta)
            by_mean = ((counts.T @ posterior).T / chances) @ basis.T
            by_share = np.take_along_axis(by_mean, moved, 1).sum(axis=0)
            bent = bends @ theta[len(steps) :]
            by_prior = posterior.sum(axis=0) - len(keys) * prior - _SMOOTHING * bent @ bends
            slope = np.append(shares * (by_share - shares @ by_share), by_prior)
            return _SMOOTHING / 2 * float(bent @ bent) - total, -slope

        middle = 2 * math.log2(np.median(self._delays) + 1)
        start = np.append(-np.abs(steps - middle) / 4, -np.square(shifts / 6) / 2)
        settings: Any = {"maxiter": 150}
        theta = minimize(loss, start, jac=True, method="L-BFGS-B", options=settings).x
        _, prior, chances, posterior, _ = parts(theta)
        posterior = np.vstack([posterior, prior])
        usual = (np.bincount(places) @ posterior[:-1] @ shifts) / len(places)
        known = (posterior @ chances[:, size:]).astype(np.float32)
        return _Factor(field, keys, known, 2 ** ((posterior @ shifts - usual) / 2))


def _scales(factors: Sequence[_Factor], keys: Array) -> Array:
    return np.asarray(
        math.prod((x.scales[x.places(keys)] for x in factors), start=np.ones(len(keys)))
    )


def _softmax(logs: Array) -> Array:
    shares = np.exp(logs - logs.max(axis=-1, keepdims=True))
    return np.asarray(shares / shares.sum(axis=-1, keepdims=True))


def _gain(ranks: Array, keys: Array) -> float:
    """In nats, of a random effect for each key."""
    _, places, counts = np.unique(keys, return_inverse=True, return_counts=True)
    ratio = np.mean(np.bincount(places, ranks - ranks.mean()) ** 2 / counts) / (ranks.var() + 1e-9)
    return len(counts) / 2 * (ratio - 1 - math.log(ratio)) if ratio > 1 else 0.0


def _thinned(rows: Array) -> Array:
    return rows[np.arange(min(len(rows), _KEPT)) * len(rows) // min(len(rows) or 1, _KEPT)]


def _marks(label: int, times: Array, seconds: Array) -> Array:
    """Each label's minute, and below that a hash. Models freeze it."""
    bits = np.nan_to_num(seconds, nan=FINAL).astype(np.float32).view(np.uint32)
    hashes = (times.astype(np.uint64) * GOLDEN + bits + np.uint64(label << 32)) * GOLDEN
    return np.asarray(times.clip(0) // _MINUTE << 32 | (hashes >> np.uint64(32)).astype(np.int64))


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(spans):
        if merged and first <= merged[-1][1]:
            first, last = merged[-1][0], max(last, merged.pop()[1])
        merged.append((first, last))
    return merged


class Weigher:
    """A log's rows, weighted for the labels that may yet come. If it `learns`, what the model has
    learned of them before is left out, and `arrivals` gains the rest."""

    def __init__(
        self,
        arrivals: Arrivals,
        fields: Sequence[str],
        labels: Iterable[int],
        as_of: int | None,
        learns: bool = False,
    ) -> None:
        self._arrivals, self._fields, self._learns = arrivals, list(fields), learns
        self._earlier, self._as_of = dataclasses.replace(arrivals), as_of
        self._came = {label: [np.empty((0, KEYS + len(fields)), np.int64)] for label in labels}
        self._strides, self._counts = dict.fromkeys(self._came, 1), dict.fromkeys(self._came, 0)
        self._marks, self._met = [arrivals.marks], np.zeros(2, int)  # should be known, and are
        self._latest, self._span = np.array([NEVER]), (-NEVER, NEVER)
        self._arrived = {label: np.empty(0, np.int64) for label in self._came}  # the latest
        self.ends: dict[int, int] = {}
        self._models: dict[int, tuple[DelayModel, list[int], float]] = {}
        self.rows, self.rows_again, self.is_again = 0, 0, False
        self.pending = dict.fromkeys(self._came, 0.0)  # the rows' worth of labels still to come

    def __call__(self, blocks: Iterable[Block], resources: Resources) -> Iterator[Block]:
        with Spool[Block](resources.replace(memory=resources.memory // 4)) as spool:
            for block in spool.keeping(blocks):
                self._note(block)
            if self._as_of is None:
                self._as_of = self._latest_time()
            self._fit(self._as_of)
            yield from map(self._weighed, spool)

    def fields_of(self, label: int) -> list[str]:
        """Those on which its delays depend."""
        model, places, _ = self._models.get(label, (None, [], 0))
        return [self._fields[places[each]] for each in (model.fields if model else ())]

    def _latest_time(self) -> int:
        """Of a row or a label, but for a few that are far ahead of many others."""
        leaps = (np.diff(self._latest) > FAR_AHEAD) & (len(self._latest) >= FEW_EVENTS)
        return int(self._latest[np.append(leaps, True).argmax()])

    def _find_ends(self, as_of: int) -> None:
        """A log of events may lag behind the impressions. Its silence says nothing of those."""
        for label, arrived in self._arrived.items():
            if len(arrived) > _FEWEST:
                silence = min(self._span[1], as_of) - arrived[-1]
                if silence / (np.ptp(arrived) + 1) * len(arrived) > _MISSED:
                    self.ends[label] = int(arrived[-1])
        if self.is_again and not self._learns and as_of == self._earlier.as_of:
            self.ends |= self._earlier.ends  # a few of its rows would not show them

    def _note(self, block: Block) -> None:
        times, outcomes = block.targets.times, block.targets.outcomes
        if times is None or outcomes is None or not (timed := times > NEVER).any():
            return
        self.rows += block.rows
        self._span = min(self._span[0], times[timed].min()), max(self._span[1], times.max())
        latest = times + np.rint(
            1e6 * np.nan_to_num(outcomes[:, :, DELAY]).max(axis=1, initial=0).astype(float)
        ).astype(int)
        self._latest = np.sort(np.append(self._latest, latest[timed]))[-FEW_EVENTS:]
        for label, parts in self._came.items():
            seconds = outcomes[:, label, DELAY].astype(float)
            rows = np.flatnonzero((seconds >= 0) & timed)
            keys = keys_and_numbers(block.gather(rows), len(self._fields))[0].view(np.int64)
            delays = np.rint(1e3 * seconds[rows]).astype(np.int64)
            came = np.column_stack(
                [times[rows], delays, self._counts[label] + np.arange(len(rows)), keys]
            )
            self._counts[label] += len(rows)
            arrived = np.append(self._arrived[label], times[rows] + 1000 * delays)
            self._arrived[label] = np.sort(arrived)[-FEW_EVENTS:]
            positive = (outcomes[:, label, LABEL] > 0) & timed
            marks = _marks(label, times[positive], seconds[positive])
            due = marks[self._earlier.had_come(times[positive], seconds[positive])]
            self._met += len(due), np.count_nonzero(self._earlier.has(due))
            self._marks += [marks] * self._learns
            if sum(map(len, self._marks)) > 2 * _MARKS:
                self._marks = [np.unique(np.concatenate(self._marks))[-_MARKS:]]
            parts.append(came[came[:, _AGE] % self._strides[label] == 0])
            while self._counts[label] > 2 * _KEPT * self._strides[label]:
                self._strides[label] *= 2
                parts[:] = [x[x[:, _AGE] % self._strides[label] == 0] for x in parts]

    def _fit(self, as_of: int) -> None:
        (first, last), earlier = self._span, self._earlier
        # Other rows of the same days, as from another region, are new.
        minutes, (due, met) = earlier.marks >> 32, self._met
        stored = int(np.count_nonzero((minutes > first // _MINUTE) & (minutes < last // _MINUTE)))
        self.is_again = 5 * met >= min(stored, due or stored)
        self._find_ends(as_of)
        samples = {}
        for label, parts in self._came.items():
            rows, names = np.concatenate(parts), self._fields
            rows[:, _AGE] = (self.ends.get(label, as_of) - rows[:, _TIME]) // 1000
            rows = rows[rows[:, _AGE] >= rows[:, _SECONDS]]
            if label in earlier.samples and len(earlier.samples[label].rows) >= FEW_EVENTS:
                names = [x for x in earlier.samples[label].fields if x in names]
                rows = _with_fields(DelaySample(self._fields, rows), names)
            own = rows
            if label in earlier.samples and set(names) <= set(earlier.samples[label].fields):
                old = _with_fields(earlier.samples[label], names)
                if self.is_again and self._learns:
                    old = old[(old[:, _TIME] < first) | (old[:, _TIME] > last)]
                elif self.is_again:  # these may be only a few of the rows that it has learned
                    rows = rows[~earlier.covers(rows[:, _TIME])]
                rows = np.concatenate([rows, old])
            sample = DelaySample(names, _thinned(rows))
            if len(sample.rows) >= _FEWEST:
                model = DelayModel(sample.rows)
                known = model.known(own[:, KEYS:], own[:, _AGE] / 1e3).clip(0.05)
                rate = min((1 / known).sum() * self._strides[label] / max(self.rows, 1), 0.9)
                self._models[label] = model, list(map(self._fields.index, names)), rate
                best = dict.fromkeys([*model.fields, *np.argsort(-model.gains, kind="stable")])
                names = [names[each] for each in best][:_KEPT_FIELDS]
            if len(sample.rows) < FEW_EVENTS:
                names = list(sample.fields)
            samples[label] = DelaySample(names, _with_fields(sample, names))
        if self._learns:
            self._arrivals.as_of, self._arrivals.samples = max(as_of, earlier.as_of), samples
            self._arrivals.ends = self.ends if as_of >= earlier.as_of else earlier.ends
            spans = [(int(first), int(last))] * bool(first <= last)
            self._arrivals.spans = _merged(earlier.spans + spans)
            self._arrivals.marks = np.unique(np.concatenate(self._marks))[-_MARKS:]

    def _weighed(self, block: Block) -> Block:
        times, outcomes, earlier = block.targets.times, block.targets.outcomes, self._earlier
        if times is None or outcomes is None or self._as_of is None:
            return block
        keys = keys_and_numbers(block, len(self._fields))[0].view(np.int64)
        again = earlier.covers(times) & (self._learns and self.is_again)
        self.rows_again += int(np.count_nonzero(again))
        for label, own in enumerate(outcomes.transpose(1, 0, 2)):
            weights, came = 1.0 - again, own[:, LABEL] > 0
            if label in self._models:
                model, fields, rate = self._models[label]
                late, chosen = (own[:, DELAY] != FINAL) & (times > NEVER), keys[:, fields]
                now, before = (
                    self.ends.get(label, self._as_of),
                    earlier.ends.get(label, earlier.as_of),
                )
                known = np.where(late, model.known(chosen, (now - times.clip(NEVER)) / 1e6), 1)
                self.pending[label] += float((1 - known).sum())
                gained = known.copy()
                gained[again] -= model.known(chosen[again], (before - times[again]) / 1e6)
                weights = gained.clip(0) * (1 - rate) / (1 - rate * known)
            learned = again & came
            if label in self._came and learned.any():
                late_ones = times[learned], own[learned, DELAY]
                learned[learned] = earlier.had_come(*late_ones) & earlier.has(
                    _marks(label, *late_ones)
                )
            own[:, WEIGHT] *= np.where(came, ~learned, weights)
        return dataclasses.replace(block, targets=block.targets.of_output(0))


def _with_fields(sample: DelaySample, names: Sequence[str]) -> Array:
    columns = [*range(KEYS), *(KEYS + sample.fields.index(name) for name in names)]
    return sample.rows.take(columns, axis=1)
