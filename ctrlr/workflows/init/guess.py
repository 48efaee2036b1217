"""From data and the flags that were given to a whole config."""

import logging
import re
from collections.abc import Sequence

import numpy as np

from ctrlr.config.encode import EncodeOptions
from ctrlr.config.preparing import InitOptions
from ctrlr.errors import DataError, UsageError, quoted
from ctrlr.io import arrow as pa
from ctrlr.io.formats.base import detect_format, is_table
from ctrlr.io.inputs import Input, name_of
from ctrlr.losses.base import loss_of
from ctrlr.runtime.arrays import GOLDEN
from ctrlr.runtime.progress import Progress, silent
from ctrlr.workflows.init.lists import find_lists, with_a_row_each
from ctrlr.workflows.init.outcomes import find_outcomes
from ctrlr.workflows.init.proposal import Draft, Proposal
from ctrlr.workflows.init.roles import LABEL_NAMES, choose_delays, choose_order, choose_outcome
from ctrlr.workflows.init.sample import (
    ColumnProfile,
    RowKeys,
    Target,
    draw_sample,
    equal_pairs,
    follows_the_label,
    is_amount,
)

log = logging.getLogger(__name__)


_FEWEST_ROWS = 50  # to call a column unique
_FEWEST_INSTANTS = 1000  # for rows of one time to be of one request
_RECURRING_SHARE = 0.05
_AT_ONCE = 0.01  # of the rows
_WITH_UNIT = r"^\s*-?([A-Z]{0,3}\p{Sc}\s?-?\d[\d.,]*|\d[\d.,]*[\s\x{a0}]?[%\p{Sc}])\s*$"
_TAG_NAMES = re.compile("tag|keyword|interest|segments|topics|genres|categories|labels")
_COUNTS = frozenset(["impressions", "impr", "imps", "clicks", "klicks", "impressionen"])

_GIVEN = "given as a flag"
_TIME = ("time", "time_format")  # `choose_order` writes these, whether given or not
_LEFT_OUT = ("drop", "outcomes")


def choose_decimal(draft: Draft, given: str | None) -> None:
    """One mark holds for the whole log, so the columns that show it vote."""
    mark = given or _decimal_shown(draft)
    if mark and not given:
        example = "1.234,5" if mark == "comma" else "1,234.5"
        draft.add("encode", "decimal", mark, f"numbers are written as in {example}")
    for column in draft.columns:
        column.decimal = mark or "point"


def _decimal_shown(draft: Draft) -> str | None:
    """None where it is a point and no number has a comma."""
    votes, commas, doubtful = {"point": 0, "comma": 0}, False, None
    for column in draft.columns:
        point, comma = column.read("point"), column.read("comma")
        if (point is None and comma is None) or _TAG_NAMES.search(column.name.lower()):
            continue
        has_comma = bool(column.matches(r"\d,\d").any())
        commas |= has_comma and point is not None
        if point is None or comma is None:
            votes["comma" if point is None else "point"] += 1
        elif not np.array_equal(point, comma, equal_nan=True):
            # Beside 600, 1,400 is no fraction.
            if column.named(_COUNTS) or (point[point == comma] >= 100).any():
                votes["point" if has_comma else "comma"] += 1
            elif has_comma:
                doubtful = column
    if doubtful is not None and not any(votes.values()):
        raise DataError(
            f"numbers such as {quoted(doubtful.example)} in the column {quoted(doubtful.name)} may "
            "have a decimal mark or a thousands mark. Say how this file writes fractions with "
            "--decimal point or --decimal comma."
        )
    return "comma" if votes["comma"] > votes["point"] else "point" if commas else None


def without_copies(draft: Draft, target: Target) -> Target:
    """Keeps one of each row's copies. They agree on their label, unlike rows equal by chance."""
    groups, raised = np.zeros(draft.rows, np.uint64), target.values > target.values.mean()
    for column in draft.columns:
        # An outcome would make rows agree, and a row's number would tell copies apart.
        sides = (column.codes[raised], column.codes[~raised])
        spread = all(np.bincount(side).max(initial=0) <= len(side) / 2 for side in sides)
        if (
            spread
            and len(column.values) < column.rows
            and column not in draft.columns_for("label", "labels")
        ):
            groups = groups * GOLDEN + column.codes.astype(np.uint64)
    _, rows, codes = np.unique(groups, return_index=True, return_inverse=True)
    if not _FEWEST_ROWS < len(rows) < draft.rows:
        return target
    first, second = raised[equal_pairs(codes)]
    if np.mean(first != second) >= 0.2 * raised.var():  # a tenth of what chance gives
        return target
    draft.keep(rows := np.sort(rows))
    shown = None if target.impressions is None else target.impressions[rows]
    return Target(target.values[rows], target.clicks, shown)


def choose_kinds(draft: Draft, encode: EncodeOptions, target: Target) -> None:
    separator = encode.tag_separators if "tag_separators" in encode.given else None
    kinds, tags = {}, {}
    clocks = [x.codes for x in draft.columns_for("time") if len(x.values) > _FEWEST_INSTANTS]
    keys = RowKeys(draft.columns_for(None), target, clocks[0] if clocks else None)
    for column in draft.open_columns():
        crossed = column in draft.crossed
        if not crossed and len(column.values) == 1:
            same = "always empty" if column.empty[0] else "the same in every row"
            draft.take(column, "drop", same)
        elif not crossed and (own := _tag_separator(column, separator)):
            kinds[column], tags[column] = ("multi", "lists of tags"), own
        elif kind := _kind_of_single_values(draft, column, keys, target):
            kinds[column] = kind
    outcomes = find_outcomes(
        [column for column in draft.open_columns() if column not in draft.crossed],
        [column for column, (option, _) in kinds.items() if option == "numeric"],
        keys.without(kinds),
        target,
    )
    units = [each for each in draft.open_columns() if each not in outcomes and _has_units(each)]
    for column in draft.open_columns():
        if column in outcomes:
            draft.take(column, "outcomes", outcomes[column])
            tags.pop(column, None)
        elif column in kinds:
            draft.take(column, *kinds[column])
    _warn(
        list(outcomes),
        "leaving out what seems to be known only after the impression: %s. To keep a column that "
        "is known before it, name it with --categorical or --numeric.",
    )
    _warn(
        units,
        "amounts with a sign such as $ or %% are read as text: %s. Save them as plain numbers, "
        "and the model can use their size.",
    )
    used = "".join(sorted(set(tags.values())))
    others = [re.escape(each) for each in encode.tag_separators if each not in used]
    if not separator and any(column.matches(each).any() for column in tags for each in others):
        draft.add("encode", "tag_separators", used, "the other marks are part of a tag")
    words = {
        word.lower(): word
        for column in draft.columns_for("numeric", "real")
        if column.numbers is not None
        for word in column.missing_words
    }
    if words and not encode.missing:
        draft.add("encode", "missing", tuple(sorted(words.values())), "these stand for no number")


def _warn(columns: Sequence[ColumnProfile], message: str) -> None:
    if columns:
        log.warning(message, ", ".join(quoted(column.name) for column in columns))


def _has_units(column: ColumnProfile) -> bool:
    return len(column.values) > _FEWEST_ROWS and column.share(column.matches(_WITH_UNIT)) > 0.9


def _kind_of_single_values(
    draft: Draft, column: ColumnProfile, keys: RowKeys, target: Target
) -> tuple[str, str] | None:
    """An option and its reason. None is a category."""
    amount = is_amount(column, target, draft.total_rows, keys)
    unique = column not in draft.crossed and _is_unique(draft, column)
    if unique and column.ordered:
        amount = False
    elif unique and not (amount or column.named_as_id):
        amount = follows_the_label(column, target)
    if amount:
        return "numeric", "amounts, which go into log-scale buckets"
    if unique:
        return "drop", "its values do not recur later, so there is nothing to learn from them"
    return None


def _is_unique(draft: Draft, column: ColumnProfile) -> bool:
    """A value that seldom recurs in a small sample may recur often in the whole log.

    A request's id recurs, but only at once, so no later row will have it.
    """
    filled = ~column.blank[column.codes]
    if filled.sum() < _FEWEST_ROWS:
        return False
    ranks = np.arange(column.rows) if draft.ranks is None else draft.ranks
    first = np.full(len(column.values), column.rows)
    np.minimum.at(first, column.codes, ranks)
    at_once = _AT_ONCE * column.rows * (draft.ranks is not None or column.named_as_request)
    repeats = np.mean((ranks - first[column.codes])[filled] > at_once)
    return bool(repeats * draft.total_rows / draft.rows < _RECURRING_SHARE)


def _tag_separator(column: ColumnProfile, given: str | None) -> str | None:
    """Tags recur in other company. The halves of "Portland, OR" do not."""
    marks = {each: re.escape(each) for each in given or ",;|"}
    if column.numbers is not None or not column.matches("|".join([r"\[", *marks.values()])).any():
        return None
    shares = {each: column.share(column.matches(mark)) for each, mark in marks.items()}
    separator = max(shares, key=shares.__getitem__)
    if column.share(column.matches(r"(?s)^\s*\[.*\]\s*$")) > 0.99:
        return separator
    if not shares[separator]:
        return None
    if _TAG_NAMES.search(column.name.lower()):
        return separator
    tags = pa.compute.split_pattern(column.values, separator).flatten()
    different = len(pa.compute.utf8_trim_whitespace(tags).unique())
    return separator if shares[separator] > 0.05 and different < 0.8 * len(column.values) else None


def propose(inputs: Sequence[Input], options: InitOptions, progress: Progress = silent) -> Proposal:
    """Raises DataError, which names the flag to give, where the data does not tell.

    The inputs are read more than once, so a pipe must be a `Replay`.
    """
    data = options.data
    filled = next((each for each in inputs if each.head().strip()), inputs[0])
    if not is_table(detect_format(filled, data.read.input_format, expect_table=True)):
        proposal = Proposal(f"For {name_of(inputs)}, whose rows hold features already.")
        _add_flags(proposal, options)
        return proposal
    data.encode.replace(time=data.encode.time or "(to be guessed)").check()
    sample = draw_sample(inputs, data, LABEL_NAMES, progress)
    encode, categorical = data.encode, options.categorical
    if lists := find_lists(sample, encode):
        encode = encode.replace(candidates=lists[0], clicked=lists[1], label=lists[1])
        sample, categorical = with_a_row_each(sample, *lists), (*categorical, lists[0])
    try:
        draft = Draft(sample, encode, categorical)
        if lists and not data.encode.candidates:
            draft.add("encode", "candidates", lists[0], "a list, whose items each become a row")
            draft.add("encode", "clicked", lists[1], "those of them that were clicked")
        return _for_a_log(draft, options, encode)
    except DataError as error:
        raise DataError(error.cause, sample.name) from None


def _add_flags(proposal: Proposal, options: InitOptions) -> None:
    data = options.data
    tables = {
        "split": (options.split,),
        "encode": (data.read, data.encode, data.sampling),
        "train": (options.train, options.run),
        "eval": (options.eval,),
    }
    for table, groups in tables.items():
        for group in groups:
            for name, value in group.explicit().items():
                if name not in _TIME:
                    proposal.add(table, name, value, _GIVEN)


def _for_a_log(draft: Draft, options: InitOptions, encode: EncodeOptions) -> Draft:
    """Its errors name no file."""
    data = options.data.replace(encode=encode)
    _add_flags(draft, options)
    choose_decimal(draft, data.read.decimal)
    target = choose_outcome(draft, data, loss_of(options.train).labels)
    choose_order(draft, encode, options.split, target)
    if encode.time_format and not any(choice.option == "time" for choice in draft.choices):
        raise UsageError("No column holds times in that --time-format. Name one with --time.")
    choose_delays(draft, target)
    choose_kinds(draft, encode, without_copies(draft, target))

    if len(
        draft.columns_for("label", "labels", "delay", "value", "impressions", "weight", *_LEFT_OUT)
    ) == len(draft.columns):
        dropped = [each for each in draft.choices if each.option in _LEFT_OUT]
        why = "".join(f" {each.value[0]!r}: {each.reason}." for each in dropped[:5])
        advice = "Keep one with --categorical or --numeric."
        raise DataError(f"no column is left to learn from.{why} {advice}")
    if names := [column.name for column in draft.columns_for(None)]:
        draft.note("encode", f"Every other column is a category: {', '.join(names)}.")
    return draft
