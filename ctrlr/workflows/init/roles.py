"""Which columns are the label, the impressions, the weights and the time."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctrlr.config.encode import DataOptions, EncodeOptions, column_key
from ctrlr.config.preparing import SplitOptions
from ctrlr.data.block import Labels
from ctrlr.errors import DataError, quoted
from ctrlr.io.tables.batch import places_among
from ctrlr.io.tables.times import BAD, TimeReader
from ctrlr.runtime.arrays import Array
from ctrlr.workflows.init.proposal import Draft
from ctrlr.workflows.init.sample import PAST_WORDS, ColumnProfile, Target, correlation

log = logging.getLogger(__name__)

_CLICK = ("click", "clicks", "clicked", "clk", "isclick", "clickthrough", "klicks", "clics")
_GENERIC = ("label", "target", "y")
_OTHER = (
    "class", "outcome", "response", "reward", "converted", "conversion", "conversions",
    "attributed", "installed", "purchased", "purchase",
)  # fmt: skip
LABEL_NAMES = (*_CLICK, *_GENERIC)
_IMPRESSIONS = ("impressions", "impression", "impr", "imps", "imp", "impressionen")
_VIEWS = ("views", "shows", "shown", "served", "displays", "exposures", "trials")
_WEIGHTS = ("weight", "weights", "wt", "importance")
# These leave the meaning of a name as it is: is_click, num_clicks, "Clicks (all)".
_FILLERS = (
    "is", "was", "has", "had", "did", "got", "ad", "num", "n", "nb", "total", "all", "count", "cnt",
    "sum", "of", "flag", "label", "link", "on", "or", "not",
)  # fmt: skip
_TRAITS = (
    "is", "has", "gender", "sex", "male", "female", "mobile", "weekend", "new", "flag", "position",
    "pos",
)  # fmt: skip
_QUALIFIERS = ("non", "no", "not", "before", "ever", "fraud", "invalid", "bot", *PAST_WORDS)
_OF_ROWS = ("sample", "sampling", "row", "example", "instance", "importance")
_READABLE_SHARE = 0.95
_SHORT_DELAY = 0.001  # of the log's span

_INSTANTS = frozenset(["timestamp", "time", "ts", "datetime", "epoch"])
_TIMES = _INSTANTS | frozenset(
    ["date", "day", "dt", "ds", "hour", "week", "month", "year", "at", "when", "period"]
)
_OF_THE_EVENT = _TIMES | frozenset(
    ["event", "impression", "request", "log", "utc", "ms", "s", "unix", "stamp"]
)
_OF_OTHER_THINGS = (
    "account", "birth", "birthday", "campaign", "dob", "end", "expiry", "first", "install",
    "joined", "last", "launch", "modified", "prev", "previous", "registered", "registration",
    "release", "signup", "since", "updated", "user",
)  # fmt: skip
_DATE = r"\d[-/. ]\w{1,9}[-/., ]+\d|^\s*\d{8}T|^\s*[A-Za-z]{3}.*\d,? \d"
_YEAR = r"(^|\D)(19|20)\d\d"
_RANGE = r"^[^:]*(\d\s*(\s-\s|\sto\s|[–—~])[^:]*\d|\b(19|20)\d\d\b[^:]*\b(19|20)\d\d\b)[^:]*$"
# What `TimeReader` does not find by itself: web servers' logs, and the `date` command.
_PATTERNS = ("%d/%b/%Y:%H:%M:%S %z", "%a %b %d %H:%M:%S %Y", "%a %b %d %H:%M:%S %z %Y")
_CLOCK = r"(?i)^\s*\d\d?:\d\d(:[\d.]+)?( [ap]m)?\s*$"
_CLOCKS = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%I:%M:%S %p", "%I:%M %p")
_HOUR = 3_600_000_000  # microseconds
_LIKELY = np.array(["2000", "2050"], "datetime64[us]").view(np.int64)
_TIME_SHARE = 0.99
_FEWEST_ROWS_A_GROUP = 20


def joined_events(draft: Draft) -> dict[ColumnProfile, ColumnProfile]:
    """Each label that has its delays beside it, as `join` writes them."""
    named = {column_key(each.name): each for each in draft.columns}
    pairs = ((each, named.get(f"{key}_delay")) for key, each in named.items())
    return {label: delays for label, delays in pairs if delays and _is_binary(label)}


def choose_delays(draft: Draft, target: Target) -> None:
    """Those of the labels are used, unless they are too short to matter. Other events, and all
    that is named after one, are outcomes."""
    labels, times = draft.columns_for("label", "labels"), draft.instants
    is_timed = times is not None and bool(draft.columns_for("time"))
    for label, delays in joined_events(draft).items():
        longest, absent = _amounts(delays).max() * 1e6, label.labels()[label.codes] == 0
        matters = times is not None and longest > _SHORT_DELAY * np.ptp(times)
        if label in labels and is_timed and matters and delays in draft.own_columns():
            draft.take(delays, "delay", "these labels come late", f"{label.name}={delays.name}")
        for each in draft.own_columns():
            is_named = column_key(each.name).startswith(column_key(label.name) + "_")
            if each in (label, delays) or (is_named and each.blank[each.codes[absent]].all()):
                draft.take(each, "outcomes", "it was joined to the impression afterwards")
    if (
        times is not None
        and target.clicks
        and not draft.columns_for("delay")
        and draft.ranks is not None
    ):
        early, last = (
            target.values[x]
            for x in (draft.ranks < draft.rows / 2, draft.ranks >= 0.95 * draft.rows)
        )
        expected = early.mean() * len(last)
        if last.sum() < min(0.65 * expected, expected - 4 * expected**0.5):
            log.warning(
                f"the rate of {quoted(labels[0].name)} falls from {early.mean():.2%} to "
                f"{last.mean():.2%} at the end of the log. If those labels have not come yet, the "
                "model will predict too few. Give their delays with --delay: see `ctrlr join`."
            )


def choose_outcome(draft: Draft, options: DataOptions, kind: Labels) -> Target:
    encode, positive = options.encode, options.read.positive_label
    events = [each for each in joined_events(draft) if each in draft.own_columns()]
    named = {each for each in draft.own_columns() if _meaning(each) in LABEL_NAMES}
    if encode.label:
        label = draft.column(encode.label)
    elif events and kind is Labels.BINARY and named <= set(events):
        label = events[0]
        for each in events:
            draft.take(each, "labels" if events[1:] else "label", "an event that was joined")
    else:
        label = _find_label(draft, options, kind)
    shown = draft.column(encode.impressions) if encode.impressions else None
    if kind is Labels.BINARY and shown is None and positive is None:
        shown = _find_impressions(draft, label)
    if not encode.weight:
        _find_weight(draft)
    if shown is not None:
        clicks, impressions = _amounts(label), _amounts(shown)
        return Target(np.minimum(1, clicks / np.maximum(impressions, 1)), True, impressions)
    if kind is not Labels.BINARY:
        return Target(_amounts(label), False)
    _refuse_empty_labels(draft, label, options.read.skip_bad_rows)
    if positive is None and not _is_binary(label):
        positive = _find_positive_label(draft, label)
    return Target(np.nan_to_num(label.labels(positive))[label.codes].clip(0, 1), True)


def _refuse_empty_labels(draft: Draft, label: ColumnProfile, may_skip: int) -> None:
    """A join leaves non-clicks empty, but so does a log whose clicks are not known yet."""
    share = label.counts[label.empty].sum() / label.rows
    if share > 1 - _READABLE_SHARE and not may_skip:
        raise DataError(
            f"the label {quoted(label.name)} is empty in {share:.0%} of the rows. If those are "
            "non-clicks, fill them with 0. If their outcome is unknown, leave them out with "
            f"--skip-bad-rows {round(draft.total_rows)}."
        )


def _meaning(column: ColumnProfile) -> str:
    return " ".join(word for word in column.words if word not in _FILLERS) or " ".join(column.words)


def _amounts(column: ColumnProfile) -> Array:
    numbers = column.numbers
    return np.zeros(column.rows) if numbers is None else np.nan_to_num(numbers)


def _is_binary(column: ColumnProfile, share: float = _READABLE_SHARE) -> bool:
    """Counts that are mostly 0 and 1 are not, though a few stray words may be bad rows."""
    if len(column.values) > 20:
        return False
    unread = np.isnan(column.labels())
    counts = (unread & column.matches(r"^\s*-?[\d.,]+\s*$")).any()
    read = column.counts[~unread].sum()
    rows = column.rows if share == 1 else column.counts[~column.empty].sum()
    return bool(read and not counts and read >= share * rows)


def _click_value(column: ColumnProfile) -> str | None:
    """The word for a click in a column of events, such as `impression` and `click`."""
    found = column.texts(places_among(column.values, _CLICK) >= 0)
    return found[0] if found and (~column.blank).sum() == 2 else None


def _find_label(draft: Draft, options: DataOptions, kind: Labels) -> ColumnProfile:
    columns, positive = draft.own_columns(), options.read.positive_label

    def chosen(column: ColumnProfile, reason: str) -> ColumnProfile:
        draft.take(column, "label", reason)
        return column

    def doubt(cause: str, candidates: Sequence[ColumnProfile]) -> DataError:
        shown = ", ".join(quoted(column.name) for column in candidates[:8])
        shown += ", …" * (len(candidates) > 8)
        numbered = " With no header, its columns are c1, c2 and so on." * draft.headerless
        return DataError(f"{cause}: {shown}. Name the column to predict with --label.{numbered}")

    def fits(column: ColumnProfile, share: float = _READABLE_SHARE) -> bool:
        if positive is not None:
            return len(column.values) <= 20 and bool((column.labels(positive) == 1).any())
        return _is_binary(column, share)

    names = LABEL_NAMES if kind is Labels.BINARY else _GENERIC
    named = [column for column in columns if _meaning(column) in names]
    # `clicks` beside `click` is the user's history, and `label` may be any text.
    named = [column for column in named if fits(column)] or named
    if len(named) > 1 and any(not _agree(named[0], other) for other in named[1:]):
        raise doubt("several columns may be the label", named)
    if named:
        return chosen(named[0], "by its name")
    if kind is not Labels.BINARY:
        raise doubt("no name tells which column is the label", columns)
    if len(events := [column for column in columns if _click_value(column)]) == 1:
        return chosen(events[0], "its values name clicks")
    if any(_meaning(column) in _IMPRESSIONS for column in columns):
        counts = [each for each in columns if each.named(("clicks",), last=True) and not fits(each)]
        if len(counts) == 1 and not counts[0].named(_QUALIFIERS):
            return chosen(counts[0], "the only count of clicks in a report")

    binary = [each for each in columns if fits(each, 1) and len(each.values) > 1]
    binary = [each for each in binary if not each.named(PAST_WORDS)] or binary
    clicks = [each for each in binary if each.named(_CLICK) and not each.named(_QUALIFIERS)]
    if len(named := clicks or [each for each in binary if _meaning(each) in _OTHER]) == 1:
        return chosen(named[0], "by its name")
    first, last = draft.columns[0], draft.columns[-1]
    # Without a header the label is nearly always first, but only the last is as likely.
    likely = [each for each in binary if each in (first, last)] if draft.headerless else binary
    if len(likely) == 1 and (len(binary) == 1 or likely[0] is first):
        [only] = likely
        if only in (first, last) and not only.named((*_TRAITS, *PAST_WORDS)):
            place = "first" if only is first else "last"
            return chosen(only, f"the {place} column, and it holds only clicks and non-clicks")
    if binary:
        raise doubt("no name or position tells the label. These hold two values", binary)
    raise doubt("no column is named as a label, or holds only 0 and 1. It has", columns)


def _agree(first: ColumnProfile, second: ColumnProfile) -> bool:
    return np.array_equal(first.labels()[first.codes] > 0, second.labels()[second.codes] > 0)


def _find_positive_label(draft: Draft, label: ColumnProfile) -> str:
    if value := _click_value(label):
        draft.add("encode", "positive_label", value, "the value that names a click")
        return value
    values = ", ".join(map(quoted, label.values[:4].to_pylist())) + ", …" * (len(label.values) > 4)
    raise DataError(
        f"the label {quoted(label.name)} holds {values}, and not just 0 and 1. Say which value is "
        "a click with --positive-label, name the column of impressions with --impressions if it "
        "counts clicks, predict an amount with --loss squared, or name another --label."
    )


def _find_impressions(draft: Draft, label: ColumnProfile) -> ColumnProfile | None:
    """Beside a label of 0 and 1, such a column is more often how many the user saw before."""
    counted = not _is_binary(label)
    if label.numbers is None or not (counted or "clicks" in label.words):
        return None
    for names in (_IMPRESSIONS, _VIEWS * counted):
        for column in draft.own_columns():
            if _meaning(column) in names and np.mean(_amounts(label) > _amounts(column)) < 0.05:
                reason = "each row stands for this many impressions, and the label counts clicks"
                draft.take(column, "impressions", reason)
                return column
    return None


def _find_weight(draft: Draft) -> None:
    """A bare `weight` that is never small is more likely that of a person or a parcel."""
    for column in draft.own_columns():
        *before, last = column.words or ("",)
        numbers = column.numbers if last in _WEIGHTS and set(before) <= set(_OF_ROWS) else None
        if numbers is None or not ((numbers >= 0).all() and numbers.any()):
            continue
        if before or numbers.min() <= 2:
            reason = "by its name. If it describes the row instead, move it to numeric"
            draft.take(column, "weight", reason)
            return
        draft.note("encode", f"If {quoted(column.name)} weighs the rows, name it with `weight`.")


class _Times(NamedTuple):
    column: ColumnProfile
    format: str
    instants: Array  # by row


def choose_order(
    draft: Draft, encode: EncodeOptions, splitting: SplitOptions, target: Target
) -> None:
    if not encode.time:
        times = _find_times(draft, encode.time_format)
    elif (times := _read(column := draft.column(encode.time), encode.time_format)) is None:
        raise _unreadable(column)
    keys = np.arange(draft.rows)
    if times is not None:
        name = times.column.name
        if times.format == "number":
            draft.take(times.column, "drop", "it only orders the rows")
        elif not encode.time and (clock := _telling_clock(draft, times, target)):
            draft.take(times.column, "drop", "it only orders the rows")
            _take_time(draft, clock, "gives the hour of the day")
        else:
            _take_time(draft, times, "gives the hour of the day and the weekday")
        draft.instants = times.instants
        draft.ranks = np.argsort(np.argsort(times.instants, kind="stable"))
        if not splitting.random:
            keys = times.instants
            draft.add("split", "time", name, "the oldest rows train, and the newest test")
            draft.add("split", "time_format", times.format)
    elif not splitting.random:
        if disorder := _disorder(draft, target):
            draft.add("split", "random", True, f"there is no time column, and {disorder}")
        else:
            draft.note("split", "With no time column, the last rows are taken as the newest.")
    if "ratio" not in splitting.given and (ratio := _feasible_ratio(keys)):
        draft.add("split", "ratio", ratio, "8:1:1 would leave a part empty")


def _take_time(draft: Draft, times: _Times, reason: str) -> None:
    draft.take(times.column, "time", reason)
    draft.add("encode", "time_format", times.format, f"as in {quoted(times.column.example)}")


def _telling_clock(draft: Draft, dates: _Times, target: Target) -> _Times | None:
    """A time of day in a column of its own, if its hour tells more than the date's weekday."""
    for column in draft.own_columns():
        if len(column.values) <= 24 or column.share(column.matches(_CLOCK)) < _TIME_SHARE:
            continue
        if clock := next(filter(None, (_read(column, form) for form in _CLOCKS)), None):
            hours, weekdays = clock.instants // _HOUR % 24, dates.instants // (24 * _HOUR) % 7
            if not (dates.instants % _HOUR).any() and target.gain(hours) >= target.gain(weekdays):
                return clock
            draft.take(column, "drop", "only one column gives the time")
    return None


def _find_times(draft: Draft, time_format: str | None) -> _Times | None:
    found, errors = [], []
    for column in draft.own_columns():
        try:
            times = _as_times(draft, column, time_format)
        except DataError as error:
            errors.append(error)
            continue
        # Three parts need three instants.
        if times is not None and len(np.unique(times.instants)) > 2:
            found.append(times)
    if errors and not found:
        raise errors[0]
    if not found:
        return None
    dated = [times for times in found if times.format != "number"] or found
    best = max(dated, key=lambda each: (_names_the_event(each.column), len(each.column.values)))
    for other in found:
        if other is best:
            continue
        if correlation(other.instants.astype(float), best.instants.astype(float)) > 0.9:
            reason = f"{quoted(best.column.name)} tells the time already"
            draft.take(other.column, "drop", reason)
        elif other in dated and _names_the_event(other.column) == _names_the_event(best.column):
            raise DataError(
                f"{quoted(best.column.name)} and {quoted(other.column.name)} both hold times, and "
                "order the rows differently. Name that of the impression with --time."
            )
    return best


def _names_the_event(column: ColumnProfile) -> bool:
    return column.named(_TIMES) and _OF_THE_EVENT.issuperset(column.words)


def _as_times(draft: Draft, column: ColumnProfile, time_format: str | None) -> _Times | None:
    """Raises DataError for what is plainly a time, but in a form that cannot be told."""
    filled = column.counts[~column.blank].sum() >= _TIME_SHARE * column.rows
    if not filled or column.named(_OF_OTHER_THINGS) or len(column.values) < 3:
        return None
    named, numbers = column.named(_TIMES), column.numbers
    if numbers is None:
        dated = column.share(column.matches(_YEAR)) > _TIME_SHARE
        if column.share(column.matches(_DATE)) < _TIME_SHARE and not (named and time_format):
            return None
        if not (named or dated or column.matches(r"\d:\d\d").any()):  # 1.2.10 may be a version
            return None
        if dated and not time_format and column.share(column.matches(_RANGE)) > 1 - _TIME_SHARE:
            if named:
                draft.take(column, "drop", "a range of dates is no instant")
            return None
        times = _read(column, time_format)
        if times is None and named and dated:
            raise _unreadable(column)
        return times
    least, most = np.nanmin(numbers), np.nanmax(numbers)
    if least < 1e6 and not (named and time_format):
        # Small numbers may count seconds or days, but may as well be hours or durations.
        counts_on = column.named(_INSTANTS - {"time"}) or column.ordered
        counts_on |= column.words in (("day",), ("date",), ("week",)) and most > 53
        return _read(column, "number") if _names_the_event(column) and counts_on else None
    if named:
        return _read(column, time_format)
    if column.named_as_id or least < 0.9 * most:
        return None
    try:
        times = _read(column, time_format)
    except DataError:
        return None
    if times is None or times.format == "number":
        return None
    return times if _LIKELY[0] < np.median(times.instants) < _LIKELY[1] else None


def _read(column: ColumnProfile, time_format: str | None) -> _Times | None:
    numeric = column.numbers is not None
    for form in (time_format,) if time_format or numeric else (None, *_PATTERNS):
        reader = TimeReader(form, column.name, order_only=True)
        instants = reader.instants(column.values)
        if reader.format and column.share(instants > BAD) >= _TIME_SHARE:
            instants = np.where(instants > BAD, instants, instants.max())
            return _Times(column, reader.format, instants[column.codes])
    return None


def _unreadable(column: ColumnProfile) -> DataError:
    return DataError(
        f"times such as {quoted(column.example)} in the column {quoted(column.name)} cannot be "
        "read. Give their form with --time-format, as in '%d/%m/%Y %H:%M', or --drop the column."
    )


def _disorder(draft: Draft, target: Target) -> str | None:
    """Why the order of the rows cannot be their order in time."""
    changes = np.count_nonzero(np.diff(target.values))
    _, counts = np.unique(target.values, return_counts=True)
    by_chance = draft.rows - (counts**2).sum() / draft.rows
    if changes and (changes < by_chance / 10 or changes == len(counts) - 1 < by_chance / 2):
        return "the rows are sorted by label"
    if any(column.named(_TIMES) and _is_grouped(column) for column in draft.columns):
        return None
    if target.impressions is not None:
        return "a report's rows are in no order of time"
    for column in draft.own_columns():
        if _is_grouped(column) and not (column.named_as_request or column.matches(_DATE).all()):
            return f"the rows are sorted by {quoted(column.name)}"
    return None


def _is_grouped(column: ColumnProfile) -> bool:
    values = len(column.values)
    spread = column.counts.max() < 0.9 * column.rows
    return spread and column.runs == values <= column.rows / _FEWEST_ROWS_A_GROUP


def _feasible_ratio(keys: Array) -> str | None:
    """Shares that fall between instants, if the usual ones would leave a part empty."""
    ends = np.cumsum(np.unique(keys, return_counts=True)[1])
    first, second = (int(np.abs(ends - share * len(keys)).argmin()) for share in (0.8, 0.9))
    if len(ends) < 3 or first < second < len(ends) - 1:
        return None
    second = int(np.clip(second, 1, len(ends) - 2))
    shares = np.diff([0, ends[min(first, second - 1)], ends[second], ends[-1]]) / len(keys)
    return ":".join(f"{100 * share:.3g}" for share in shares)
