"""Which columns are filled in after the impression, by their names and by how they behave."""

import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from ctrlr.errors import quoted
from ctrlr.runtime.arrays import Array
from ctrlr.workflows.init.sample import PAST_WORDS, ColumnProfile, RowKeys, Target, correlation

_EXPLAINED_SHARE = 0.9
_FEWEST_OF_A_CLASS = 5
_CHANCE = 1e-8  # small, as every column is tried
_FEWEST_REPORT_ROWS = 20
_SEPARATED = 0.75  # true less false positive rate at the best cut: an AUC of about 0.95
_RELATED, _LINKED, _STRONG, _NESTED = 2, 4, 10, 50  # odds ratios
_FAMILY = 3  # flags
_RESULT_WORDS = (
    "click", "clicks", "conv", "conversion", "conversions", "cost", "cpa", "cpc", "cpm", "ctr",
    "cvr", "engagements", "installs", "interaction", "interactions", "leads", "orders", "purchase",
    "purchases", "results", "revenue", "roas", "sales", "sold", "spend", "spent",
)  # fmt: skip
_SETTING_WORDS = ("bid", "max", "target", *PAST_WORDS)
_KNOWN_BEFORE = (
    *PAST_WORDS, "ago", "average", "avg", "before", "daily", "day", "days", "estimated", "ever",
    "expected", "max", "mean", "median", "min", "month", "pred", "predicted", "recent", "total",
    "user", "week",
)  # fmt: skip
_REACTION = re.compile(
    "((is|was|has|did) )?((dis)?liked?|(hat|shar|bounc|purchas|complet|favou?rit)ed?|conversion|"
    "(click|follow|comment|forward|collect|visit|convert|install|finish)(ed)?|skip(ped)?|bought|"
    "attributed|add(ed)? to cart|long view|profile enter)( flag| label)?"
)
_MEASURE = re.compile(
    r"(\w+ )?((play|watch|stay|dwell|read|view|listen|scroll) ?"
    "(time|duration|ms|seconds|ratio|depth|percentage)|dwell)( ms| s| secs?| seconds)?"
)
_PROPENSITY = re.compile("propensity( score)?|pscore|(logging|action) prob(ability)?")


def find_outcomes(
    columns: Sequence[ColumnProfile],
    amounts: Sequence[ColumnProfile],
    keys: RowKeys,
    target: Target,
) -> dict[ColumnProfile, str]:
    """Each with its reason.

    What describes one of the `keys`, as a length does a video, was there before the impression. So
    it is left out only if it gives the label away.
    """
    found = {}
    for column in columns:
        if cause := _leak(column, target) or _by_name(column, keys):
            found[column] = cause
    clicked = target.values > 0
    if not target.clicks or target.impressions is not None or clicked.all():
        return found
    for column in columns:
        if column not in found and (key := _rate_of(column, keys, clicked)):
            found[column] = f"a click rate for each {quoted(key.name)} that has the row's own click"
    unsure = [each for each in columns if not _named_as_earlier(each)]
    for column, cause in _doubts(unsure, amounts, keys, clicked):
        found.setdefault(column, f"doubtful: {cause}")
    return found


def _named_as_earlier(column: ColumnProfile) -> bool:
    return column.named(_KNOWN_BEFORE) or bool(re.search(r"\d[dhw](_|$)", column.name.lower()))


def _by_name(column: ColumnProfile, keys: RowKeys) -> str | None:
    name = " ".join(column.words)
    if _PROPENSITY.fullmatch(name):
        return "the chance that the row was shown, which a candidate does not have yet"
    named = _MEASURE.fullmatch(name) or (_REACTION.fullmatch(name) and _events(column) is not None)
    is_own = column.named(("scroll", "dwell", "stay"))  # a play time may be a video's length
    if named and not _named_as_earlier(column) and (is_own or not keys.described_by(column)):
        return "by its name, a reaction to the impression"
    return None


def _events(column: ColumnProfile) -> Array | None:
    """The rows in which something happened, if it is a flag or is mostly empty, 0 or -1."""
    if len(column.values) == 2:
        return np.asarray(column.codes != column.counts.argmax())
    numbers = column.numbers
    events = ~column.blank[column.codes] if numbers is None else numbers > 0
    return events if events.mean() < 0.5 and not column.named_as_id else None


def _doubts(
    columns: Sequence[ColumnProfile],
    amounts: Sequence[ColumnProfile],
    keys: RowKeys,
    clicked: Array,
) -> Iterator[tuple[ColumnProfile, str]]:
    """Reactions seldom come without a click, and come together. Features merely shift its odds."""
    events, odds = {}, {}
    for column in columns:
        if (rows := _events(column)) is None:
            continue
        if len(column.values) == 2 and _odds_ratio(~rows, clicked) > _RELATED:
            rows = ~rows
        ratio = _odds_ratio(rows, clicked)
        if ratio > _RELATED and rows[~clicked].mean() < 0.5 and not keys.described_by(column):
            events[column], odds[column] = rows, ratio
            if ratio > _NESTED:
                yield column, "it goes with the label too closely for a feature"
    family = _reactions(events, np.array(list(odds.values())), clicked)
    for column in family:
        yield column, "they come together, and with the label, as reactions do"
    flags = [events[each][~clicked] for each in family if len(each.values) == 2]
    for column in columns:
        if column not in amounts or (numbers := column.numbers) is None:
            continue
        tells = _separates(numbers, clicked) or any(_separates(numbers[~clicked], x) for x in flags)
        if tells and not keys.described_by(column):
            yield column, "its size all but tells the label, or another outcome"


def _reactions(
    events: dict[ColumnProfile, Array], by_label: Array, clicked: Array
) -> list[ColumnProfile]:
    """Several flags that go together whatever the label, where one all but implies another."""
    flags = np.array([len(each.values) == 2 for each in events], int)
    if flags.sum() < _FAMILY:
        return []
    rows = np.array(list(events.values()))
    odds = np.maximum(_odds_ratios(rows[:, clicked]), _odds_ratios(rows[:, ~clicked]))
    np.fill_diagonal(odds, 0)
    together = np.linalg.matrix_power((odds > _LINKED) | np.eye(len(odds), dtype=bool), len(odds))
    paired, follows = together @ (odds.max(axis=1) > _NESTED), by_label > _NESTED
    family = (paired | together @ follows) & (together @ flags >= _FAMILY)
    if (family | follows).any():  # the log has reactions, so a comment and its time are enough
        family |= paired & (together @ (by_label > _STRONG))
    return list(itertools.compress(events, family))


def _odds_ratios(events: Array) -> Array:
    """For each pair of rows of this matrix, the lower end of a 95% interval."""
    counted = events.astype(np.float32)
    both = (counted @ counted.T).astype(float)
    alone = both.diagonal()[:, None] - both
    cells = np.array([both, events.shape[1] - both - alone - alone.T, alone, alone.T]) + 0.5
    ratio = cells[0] * cells[1] / (cells[2] * cells[3])
    return np.where(both >= _FEWEST_OF_A_CLASS, ratio / np.exp(2 * np.sqrt((1 / cells).sum(0))), 0)


def _odds_ratio(first: Array, second: Array) -> float:
    return float(_odds_ratios(np.array([first, second]))[0, 1])


def _separates(numbers: Array, events: Array) -> bool:
    sides = [np.sort(np.nan_to_num(numbers[rows], nan=-np.inf)) for rows in (events, ~events)]
    fewest = min(map(len, sides))
    if fewest < _FEWEST_OF_A_CLASS:
        return False
    cuts = np.concatenate([side[:: 1 + len(side) // 100] for side in sides])
    first, second = (np.searchsorted(side, cuts, "right") / len(side) for side in sides)
    return bool(np.abs(first - second).max() - fewest**-0.5 > _SEPARATED)


def _counts_its_own_click(column: ColumnProfile, clicked: Array) -> str | None:
    """A count or rate of earlier clicks is 0 at some clicks. One that has the row's own is not."""
    numbers = column.numbers
    if numbers is None or column.named_as_id or (numbers[clicked] <= 0).any():
        return None
    zeros, above = np.count_nonzero(numbers == 0), np.sort(numbers[numbers > 0])
    if not zeros or not len(above) or above[0] == above[-1]:
        return None
    next_lowest = (numbers > 0) & (numbers <= above[:zeros][-1])
    if (1 - clicked[next_lowest].mean()) ** zeros > _CHANCE:
        return None
    return "it is never 0 at a click, so it counts the row's own"


def _rate_of(column: ColumnProfile, keys: RowKeys, clicked: Array) -> ColumnProfile | None:
    """The key whose clicks stray less from this rate than they would from any forecast."""
    rates = column.numbers
    if rates is None or not 0 <= np.nanmin(rates) < np.nanmax(rates) <= 100:
        return None
    if not (np.nan_to_num(rates) % 1).any() or not (key := keys.described_by(column)):
        return None
    rates = np.nan_to_num(rates - np.nanmean(rates))
    errors = clicked - clicked.mean() - rates * (rates @ clicked) / (rates @ rates)
    products = np.bincount(key.codes, errors) ** 2 - np.bincount(key.codes, errors**2)
    products = products / np.maximum(1, np.bincount(key.codes))
    return key if products.sum() < -4 * np.sqrt(products @ products) else None


def _leak(column: ColumnProfile, target: Target) -> str | None:
    """How the column gives the label away, if it does."""
    if not target.clicks:
        return None
    if target.impressions is not None:
        return _result_in_a_report(column, target) or _only_on_clicks(column, target.values > 0)
    clicked = target.values > 0
    if min(clicked.sum(), (~clicked).sum()) < _FEWEST_OF_A_CLASS:
        return _only_on_clicks(column, clicked)
    blank = column.blank[column.codes]
    if blank.any() and target.explained(blank.astype(np.intp)) >= _EXPLAINED_SHARE:
        return "whether it is empty gives the label away"
    numbers = column.numbers
    if target.explained(column.codes) >= _EXPLAINED_SHARE or (
        numbers is not None and _explained_by_a_cut(numbers, clicked) >= _EXPLAINED_SHARE
    ):
        return "it gives the label away"
    return _only_on_clicks(column, clicked) or _counts_its_own_click(column, clicked)


def _only_on_clicks(column: ColumnProfile, clicked: Array) -> str | None:
    """A conversion or a dwell time has one value wherever there was no click."""
    if clicked.all() or not clicked.any():
        return None
    usual = int(np.bincount(column.codes[~clicked]).argmax())
    unusual = column.codes != usual
    hits = int(np.count_nonzero(unusual & clicked))
    if np.count_nonzero(unusual & ~clicked) > hits / 100 or clicked.mean() ** hits > _CHANCE:
        return None
    if (1 - unusual.mean()) ** (~clicked).sum() > 1e-3:
        return None
    value = "empty" if column.empty[usual] else quoted(column.values[usual].as_py())
    return f"it is {value} wherever there is no click, so it gives clicks away"


def _explained_by_a_cut(numbers: Array, clicked: Array) -> float:
    order = np.argsort(numbers)
    rows, rate = len(order), clicked.mean()
    below = np.arange(1, rows)
    excess = np.cumsum(clicked[order] - rate)[:-1]
    explained = excess**2 / (below * (rows - below) * rate * (1 - rate))
    return float(explained[np.diff(numbers[order]) > 0].max(initial=0))


def _result_in_a_report(column: ColumnProfile, target: Target) -> str | None:
    figures = column.share(column.matches(r"^\D{0,4}\d[\d.,\s\x{a0}]*\D{0,4}$")) > 0.9
    if not figures or column.named_as_id:
        return None
    if column.named(_RESULT_WORDS) and not column.named(_SETTING_WORDS):
        return "a result of the clicks, not known before them"
    numbers, shown = column.numbers, target.impressions
    if numbers is None or shown is None or column.rows < _FEWEST_REPORT_ROWS:
        return None
    numbers, clicks = np.nan_to_num(numbers), target.values * shown
    by_clicks = correlation(numbers, clicks)
    if correlation(numbers, target.values) > 0.99 or (
        by_clicks > 0.9 and by_clicks > correlation(numbers, shown)
    ):
        return "it follows the clicks, so it gives them away"
    return None
