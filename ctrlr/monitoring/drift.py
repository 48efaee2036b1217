"""How a new log differs from the periods in a model's profile, in plain words.

A figure passes if it is near that of the last period, or near what the period a week before
suggests. So weekends pass, and so does a lasting change once it has been learned.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass

from ctrlr.config.encode import column_key
from ctrlr.config.train import CheckOptions
from ctrlr.data.profile import (
    ColumnSummary,
    LogProfile,
    Profile,
    most_unseen,
    moved_shares,
    shift_between,
    usual_unseen,
)
from ctrlr.errors import quoted
from ctrlr.metrics.results import Metrics
from ctrlr.models.trained import TrainedModel

_WEEK = 7
_SIGMAS = 4  # of sampling noise: a wide log is checked in hundreds of ways every night
_PAIRED = 100  # of the columns that changed, so many are tried in pairs for a swap


@dataclass(frozen=True)
class Finding:
    check: str  # for drift: missing, rows, label, empty, unseen, swapped, scale or values
    column: str | None
    message: str
    severity: float = 2  # the change over its limit, times the column's weight. Over 1 fails.

    @property
    def fails(self) -> bool:
        return self.severity > 1


@dataclass(frozen=True)
class CheckResult:
    period: LogProfile | None  # the new log, if it could be read
    findings: list[Finding]  # those that fail it
    notes: list[Finding]  # changes in columns that the model makes little of
    unchecked: list[str]  # what could not be checked, in sentences

    @property
    def verdict(self) -> str:
        return f"The log is {'unlike' if self.findings else 'like'} those the model learned from."

    def metrics(self) -> Metrics:
        """Just what `check --json` prints."""
        return {
            "passed": not self.findings,
            "verdict": self.verdict,
            "rows": self.period and round(self.period.rows),
            "mean_label": self.period and self.period.mean_label,
            "findings": list(map(asdict, self.findings)),
            "notes": list(map(asdict, self.notes)),
            "unchecked": self.unchecked,
        }


def find_changes(log: LogProfile, model: TrainedModel, options: CheckOptions) -> list[Finding]:
    """The most severe first."""
    profile, event = model.profile, model.event * model.loss.binary
    label = model.encoder.options.label if model.encoder else None
    like = _like(log, profile)
    found = [*_size(log, like, options), *_labels(log, like, label, event, options)]
    pasts = [past for column in log.columns if (past := _Past(log, column, profile)).columns]
    own = {past: finding for past in pasts if (finding := past.finding(options))}
    suspects = [past for past in pasts if past in own or past.variety_changed]
    paired = sorted(suspects, key=lambda past: (past not in own, -past.weight))[:_PAIRED]
    swaps = {past: _swapped(past, paired, own) for past in paired}
    found += filter(None, (swaps.get(past) or own.get(past) for past in suspects))
    unchecked = set(map(column_key, options.unchecked))
    found = [each for each in found if column_key(each.column or "") not in unchecked]
    return sorted(found, key=lambda finding: -finding.severity)


def _like(log: LogProfile, profile: Profile) -> list[list[LogProfile]]:
    """The histories against which the log's totals may be held.

    A model often starts on many days at once, and is then given one at a time.
    """
    first, histories = profile[0], [list(profile)]
    for own, all_of_them in ((log.files, first.files), (max(round(log.days), 1), first.days)):
        if len(profile) == 1 and own < round(all_of_them):
            part = own / all_of_them
            mean = first.last_mean if log.files == 1 else first.mean_label
            error = first.mean_error / math.sqrt(part)
            histories.append([LogProfile(first.rows * part, log.files, mean, error)])
    return histories


def _expected(values: Sequence[float], factor: float) -> list[float]:
    """What the next of these may be near. A last one that was out of line does not stand alone."""
    last, middle = values[-1], statistics.median(values[-3:] if len(values) > 2 else values[:1])
    expected = [last] if max(last, middle) <= min(last, middle) * factor**0.5 else [middle, last]
    if len(values) > _WEEK and values[-_WEEK - 1]:
        step = values[-_WEEK] / values[-_WEEK - 1]
        if not factor**-0.5 < step < factor**0.5:
            expected.append(last * step)
    return expected


def _size(
    log: LogProfile, like: list[list[LogProfile]], options: CheckOptions
) -> Iterator[Finding]:
    least, most = options.min_row_ratio, options.max_row_ratio
    least *= like[0][-1].files > 0
    sizes = [[period.rows for period in history] for history in like]
    for own in sizes:  # the first period may have been of many days
        if least * min(_expected(own, most)) <= log.rows <= most * max(own[len(own) > 2 :]):
            return
    usual = statistics.median(sizes[-1][-3:])
    fewer = log.rows < usual
    ratio = max(log.rows, usual) / max(min(log.rows, usual), 1e-9)
    cause = "cut short, or missing a file" if fewer else "partly there twice, or of a longer time"
    message = (
        f"The log has {log.rows:,.0f} rows, {_about(ratio)} times {'fewer' if fewer else 'more'} "
        f"than the usual {usual:,.0f}. It may be {cause}."
    )
    yield Finding("rows", None, message, max(ratio * least if fewer else ratio / most, 1.01))


def _labels(
    log: LogProfile,
    like: list[list[LogProfile]],
    label: str | None,
    event: str,
    options: CheckOptions,
) -> Iterator[Finding]:
    history = [period for period in like[-1] if period.mean_label is not None]
    if len(like) > 1 and log.rows > math.sqrt(like[0][0].rows * like[1][0].rows):
        history = [period for period in like[0] if period.mean_label is not None]
    if log.mean_label is None or not history:
        return
    mean, last, factor = log.mean_label, history[-1], options.max_click_ratio
    # A log without a click shows no spread of its own, so its noise is taken from the past too.
    error = max(log.mean_error, last.mean_error * math.sqrt(last.rows / max(log.rows, 1e-9)))
    noise = _SIGMAS * math.hypot(error, last.mean_error)

    def severity(usual: float) -> float:
        allowed = (factor - 1) * min(abs(mean), abs(usual))
        return abs(mean - usual) / max(math.hypot(allowed, noise), 1e-12)

    usual = min(_expected([period.mean_label or 0 for period in history], factor), key=severity)
    if severity(usual) <= 1:
        return
    place = f" in {quoted(label)}" if label else ""
    if not event:
        message = f"The mean label{place} is {mean:.4g}, against the usual {usual:.4g}."
    else:
        cause = "late or lost" if mean < usual else "counted twice or not human, or the others lost"
        rate, events = (
            (f"click rate{place}", "Clicks")
            if event == "click"
            else (f"rate of {event}", "Its events")
        )
        message = (
            f"The {rate} {'fell' if mean < usual else 'rose'} to {100 * mean:.3g}% "
            f"from the usual {100 * usual:.3g}%. {events} may be {cause}."
        )
    yield Finding("label", label, message, severity(usual))


class _Past:
    """One column of the new log, beside what the profile has of it."""

    def __init__(self, log: LogProfile, column: ColumnSummary, profile: Profile) -> None:
        self.now, self.name = column, quoted(column.name)
        known = [(period, period.column(column.name)) for period in profile]
        pairs = [(period, past) for period, past in known if past and past.kind == column.kind]
        self.columns = [past for _, past in pairs]
        self._as_many = bool(pairs) and 0.8 < log.sampled / pairs[-1][0].sampled < 1.25
        self._noise = [2 * math.sqrt(1 / log.sampled + 1 / each.sampled) for each, _ in pairs]
        # In full from half of the average column's reliance up.
        shares = [2 * past.reliance * len(period.columns) for period, past in pairs[-3:]]
        self.weight = min(1.0, max(shares, default=0))

    @property
    def variety_changed(self) -> bool:
        """Whether it has far more or fewer different values, in a sample of the same size."""
        fewer, more = sorted((self.now.distinct, self.columns[-1].distinct))
        return self._as_many and fewer > 0 and more > 1.5 * fewer + 4

    def finding(self, options: CheckOptions) -> Finding | None:
        """The first that fails, as it tends to explain the rest; or else the first."""
        checks = self._empty(options.max_empty_change), self._unseen(options.max_unseen_change)
        found = [each for each in (*checks, self._shift(options.max_shift)) if each]
        return next((each for each in found if each.fails), found[0] if found else None)

    def _nearest(self, change: Callable[[ColumnSummary], float]) -> tuple[float, ColumnSummary]:
        """The change beyond noise from the last period, that a week back or the typical one,
        whichever is least."""
        changes = [
            change(past) - noise for past, noise in zip(self.columns, self._noise, strict=True)
        ]
        order = sorted(range(len(changes)), key=changes.__getitem__)
        places = [len(order) - 1, order[(len(order) - 1) // 2], len(order) - _WEEK]
        place = min((place for place in places if place >= 0), key=changes.__getitem__)
        return changes[place], self.columns[place]

    def _found(self, check: str, words: str, change: float, limit: float) -> Finding:
        severity = change * self.weight / max(limit, 1e-9)
        return Finding(check, self.now.name, f"{self.name} {words}.", severity)

    def _named(self, value: int) -> str:
        """The profile has only its hash, so it takes the new log to name a value."""
        text = self.now.texts.get(value)
        return "one that was common" if text is None else quoted(text, column=self.now.name)

    def _empty(self, limit: float) -> Finding | None:
        change, past = self._nearest(lambda past: abs(self.now.empty - past.empty))
        words = f"is empty in {_against(self.now.empty, past.empty)}"
        return self._found("empty", words, change, limit) if change > limit else None

    def _unseen(self, limit: float) -> Finding | None:
        if self.now.kind != "text":
            return None
        usual = usual_unseen(self.columns)
        # A share near 0 has far less noise than one near a half.
        most = most_unseen(self.columns, limit)
        noise = 2 * self._noise[-1] * math.sqrt(max(most * (1 - most), 0))
        change = self.now.unseen - noise - most + limit
        if change <= limit:
            return None
        words = f"has values new to the model in {_against(self.now.unseen, usual)}"
        before, after = self.columns[-1].hashes, self.now.hashes
        if before and after and after[0][0] not in dict(before):
            words += f": its commonest is now {self._named(after[0][0])}"
        return self._found("unseen", words, change, limit)

    def _shift(self, limit: float) -> Finding | None:
        now = self.now
        change, past = self._nearest(lambda past: shift_between(past, now) - past.late_shift)
        if change > limit / 4 and (factor := _scale(past, now)):
            size, way = (factor, "larger") if factor > 1 else (1 / factor, "smaller")
            # However little the model made of a real number, its term grows by the factor.
            gain = max(factor, 1) ** 2 if now.kind == "real" else 1
            excess = max(change / max(limit, 1e-9), math.log(size, 3))
            message = f"{self.name} is about {_about(size)} times {way}: {_medians(now, past)}."
            if excess > 1:
                return Finding("scale", now.name, message, excess * min(self.weight * gain, 1))
        if change <= limit:
            return None
        if now.kind == "text":
            moves = moved_shares(past, now)
            # A value that can be named tells more, even if it moved less.
            value = max(
                moves, key=lambda value: abs(moves[value]) * (3 if value in now.texts else 1)
            )
            shares = (dict(each.hashes).get(value, 0) for each in (now, past))
            words = f"has another mix of values: {self._named(value)} is in {_against(*shares)}"
            return self._found("values", words, change, limit)
        if abs(now.zero - past.zero) > limit or not (now.quantiles and past.quantiles):
            return self._found("values", f"is 0 in {_against(now.zero, past.zero)}", change, limit)
        words = f"has other values: most lie in {span_of(now)}, against {span_of(past)} before"
        return self._found("values", words, change, limit)


def _swapped(past: _Past, suspects: list[_Past], own: dict[_Past, Finding]) -> Finding | None:
    """If the column looks as another one used to, and that as this one did."""
    matches = [
        (min(_likeness(past, other), _likeness(other, past)), other)
        for other in suspects
        if other is not past
    ]
    likeness, other = max(matches, key=lambda match: match[0], default=(0, past))
    if likeness < 0.8 or likeness < _likeness(past, past) + 0.2:
        return None
    severities = (own[each].severity if each in own else 3 * each.weight for each in (past, other))
    message = f"{past.name} looks as {other.name} used to, and the reverse: they seem swapped."
    return Finding("swapped", past.now.name, message, max(severities))


def _likeness(column: _Past, other: _Past) -> float:
    """From 0 to 1, of a column now to the other in its last period."""
    now, before = column.now, other.columns[-1]
    if now.quantiles and before.quantiles:
        return 1 - 2 * shift_between(now, before)
    if column.variety_changed and other.variety_changed:
        # Ids that both count up from 1 share their values. Only their number tells them apart.
        return min(now.distinct, before.distinct) / max(now.distinct, before.distinct)
    shares = dict(before.hashes)
    shared = sum(min(share, shares.get(value, 0)) for value, share in now.hashes)
    return shared / max(sum(shares.values()), sum(dict(now.hashes).values()), 1e-9)


def _scale(before: ColumnSummary, after: ColumnSummary) -> float | None:
    """The factor between them, if most quantiles agree on one."""
    if not (before.quantiles and after.quantiles) or abs(before.zero - after.zero) > 0.2:
        return None
    ratios = sorted(new / old for old, new in zip(before.quantiles, after.quantiles, strict=True))
    low, middle, high = (ratios[len(ratios) * quarters // 4] for quarters in (1, 2, 3))
    return middle if 0 < high < 2 * low and not 2 / 3 < middle < 3 / 2 else None


def _about(factor: float) -> str:
    """Rounded as a person would: a change of units is likelier than a factor of 97."""
    power = 10.0 ** round(math.log10(factor))
    rounded = power if 0.85 < factor / power < 1.15 else float(f"{factor:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:g}"


def _against(now: float, usual: float) -> str:
    return f"{now:.0%} of rows, against the usual {usual:.0%}"


def _medians(now: ColumnSummary, past: ColumnSummary) -> str:
    new, old = (statistics.median(each.quantiles) for each in (now, past))
    return f"a typical value is {new:.4g}, and was {old:.4g}"


def span_of(column: ColumnSummary) -> str:
    return f"{column.quantiles[1]:.4g} to {column.quantiles[-2]:.4g}"
