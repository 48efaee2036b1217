"""Options for raw logs: how a table becomes features, and sampling."""

import fnmatch
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ctrlr import limits
from ctrlr.config import common
from ctrlr.config.common import COLUMN, COLUMNS, DEFAULT_SEED, ReadOptions, Resources
from ctrlr.config.options import (
    DURATION,
    SEED,
    SWITCH,
    Kind,
    Options,
    assigned,
    choice,
    flag_of,
    integer,
    listed,
    number,
    option,
    repeated,
    text,
)
from ctrlr.errors import UsageError, quoted
from ctrlr.io.formats import ENCODED_FORMATS

DEFAULT_HASH_BITS = 24
# Training fits their features.
LEARNED_OPTIONS = ("quantiles", "counts", "position", "recent", "lists")
_TARGETS = ("label", "labels", "delay", "value")
_NO_FEATURES = (*_TARGETS, "weight", "impressions", "position", "outcomes")
_NEEDS = (
    ("time_format", "time"), ("live", "time"), ("recent", "live"), ("candidates", "clicked"),
    ("clicked", "candidates"), ("delay", "time"),
)  # fmt: skip
_SEARCH = ("auto",)
_LIVE, _LABELS = "Live features and lists", "Several labels, and late ones"
_ID = "[ _.-]?(u?u?id|key)"
_REQUEST = re.compile(
    f"(req(uest)?|imp(ression)?|auction|slate|page ?view)({_ID})?|(search|srch|q|list|display){_ID}"
)
_RATE = number(above=0, most=1, metavar="R")


def _separators(value: Any) -> str:
    separators = common.DELIMITER_NAMES.get(str(value).lower(), str(value))
    if not separators or not separators.isascii():
        raise ValueError(f"{quoted(str(value))} is not one or more ASCII characters")
    return separators


class EncodeOptions(Options, group="Encoding a raw log"):
    """How the columns of a raw log become features. A column not named here is categorical."""

    label: str | None = option(None, COLUMN, "The column to predict.")
    hash_bits: int | None = option(
        None, integer(1, 30, "B"), f"Hash into 2^B slots. Default: {DEFAULT_HASH_BITS}."
    )
    one_hot: bool = option(False, SWITCH, "Give each value an index of its own, with no hashing.")
    min_count: int = option(
        1, integer(1), "With --one-hot, values in fewer rows share a slot per column."
    )
    drop: tuple[str, ...] = option((), COLUMNS, "Columns that are no features.")
    outcomes: tuple[str, ...] = option(
        (), COLUMNS, "Columns known only after the impression, so no features. Takes * and ?."
    )
    numeric: tuple[str, ...] = option((), COLUMNS, "Numbers to put in log-scale buckets.")
    real: tuple[str, ...] = option((), COLUMNS, "Numbers to use as they are.")
    whole: tuple[str, ...] = option((), COLUMNS, "Not needed: 3.0 is 3 in every category.")
    quantiles: tuple[str, ...] = option(
        (), COLUMNS, "Numbers to put in bins that are fitted to the data, beside their rank."
    )
    missing: tuple[str, ...] = option(
        (), listed(text("WORD"), "WORD,…"), "Words for a missing number or time, such as NA,null."
    )
    multi: tuple[str, ...] = option((), COLUMNS, "Lists of tags, such as a;b;c.")
    weighted_tags: tuple[str, ...] = option((), COLUMNS, "Lists such as a:0.5;b:2, with weights.")
    tag_separators: str = option(
        ",;|", Kind("CHARS", _separators), "Each of these separates the tags of a --multi cell."
    )
    cross: tuple[tuple[str, ...], ...] = option(
        (),
        repeated(listed(COLUMN, "A,B")),
        "Add the conjunction of these columns. Repeatable. auto searches for those that pay.",
    )
    counts: tuple[str, ...] = option(
        (), COLUMNS, "Add how often each value, and each pair, was seen and clicked before."
    )
    position: str | None = option(
        None, COLUMN, "Where the ad was shown. It is learned from, and held fixed when scoring."
    )
    time: str | None = option(None, COLUMN, "A time, which gives hour of day and weekday.")
    time_format: str | None = option(
        None, text("FORMAT"), "How times are written, as in %d/%m/%Y, where that is ambiguous."
    )
    weight: str | None = option(None, COLUMN, "The column of row weights.")
    impressions: str | None = option(
        None, COLUMN, "Each row stands for this many impressions, and its label counts the clicks."
    )
    live: str | None = option(
        None,
        DURATION._replace(metavar="DELAY"),
        "Events reach the served model this soon, so use what happened until then. Needs --time.",
        _LIVE,
    )
    recent: tuple[tuple[str, ...], ...] = option(
        (),
        repeated(listed(COLUMN, "A[,B]")),
        "A column or a pair for --live to follow. Repeatable. Default: those that pay.",
        _LIVE,
    )
    group: str | None = option(
        None, COLUMN, "Rows with one value are ranked against each other, as for GAUC.", _LIVE
    )
    lists: bool | None = option(
        None,
        SWITCH,
        "Rows of one --group and time were shown together, as a list. Default: picked.",
        _LIVE,
    )
    candidates: str | None = option(
        None, COLUMN, "A list of what was shown. Each item becomes a row.", _LIVE
    )
    clicked: str | None = option(
        None, COLUMN, "The list of those --candidates that were clicked. It is the label.", _LIVE
    )
    labels: tuple[str, ...] = option((), COLUMNS, "Several columns to predict at once.", _LABELS)
    delay: tuple[str, ...] = option(
        (),
        listed(COLUMN, "[LABEL=]COLUMN", repeats=True),
        "The seconds after which the label came. It is predicted as it will be in the end.",
        _LABELS,
    )
    value: str | None = option(
        None, COLUMN, "What a conversion is worth. Each row also gets its expected value.", _LABELS
    )

    def __post_init__(self) -> None:
        if not self.label:
            object.__setattr__(self, "label", next(iter(self.labels), self.clicked))

    @property
    def label_names(self) -> tuple[str, ...]:
        return self.labels or (self.label or "",)

    @property
    def outputs(self) -> tuple[str, ...]:
        """What is predicted: the labels, and then any value."""
        return (*self.label_names, *filter(None, [self.value]))

    @property
    def delays(self) -> dict[int, str]:
        """The columns, by the place of their label."""
        keys, found = list(map(column_key, self.label_names)), {}
        for label, column in assigned(x if "=" in x else f"={x}" for x in self.delay):
            key = column_key(label or column.removesuffix("_delay"))
            if key not in keys and (label or len(keys) > 1):
                raise UsageError(f"--delay {label or column} names no label. Give LABEL=COLUMN.")
            found[keys.index(key) if key in keys else 0] = column.strip()
        return found

    def outcomes_flag(self) -> str | None:
        """One of the options under which a row has more outcomes than its label."""
        return next((flag_of(name) for name in _TARGETS[1:] if getattr(self, name)), None)

    def check(self) -> None:
        """For a new encoder. Beside one that exists, any of them may be given alone."""
        if self.one_hot and self.hash_bits is not None:
            raise UsageError("--one-hot does not hash, so drop it or --hash-bits.")
        if self.min_count > 1 and not self.one_hot:
            raise UsageError("--min-count needs --one-hot: hashing does not count values.")
        roles: dict[str, str] = {}
        for name, role in self.roles():
            other = roles.setdefault(column_key(name), role)
            if other != role:
                flags = f"{flag_of(other)} and {flag_of(role)}"
                raise UsageError(f"{quoted(name)} is named by both {flags}.")

        def refuse_roles(flag: str, names: tuple[str, ...], *unusable: str) -> None:
            for name in names:
                if (role := roles.get(column_key(name), "")) in (*_NO_FEATURES, *unusable):
                    raise UsageError(f"{flag} cannot use {quoted(name)}, which is {flag_of(role)}.")

        for name in self.whole:
            if (role := roles.get(column_key(name), "drop")) != "drop":
                raise UsageError(f"{quoted(name)} is named by both --whole and {flag_of(role)}.")
        for names in self.named_crosses:
            keys = [column_key(name) for name in names]
            if len(set(keys)) < max(2, len(keys)):
                raise UsageError("--cross takes two or more different columns, as in site,ad.")
            refuse_roles("--cross", names, "real")
            if len(set(keys).intersection(map(column_key, self.tag_columns))) > 2:
                raise UsageError("--cross takes at most two columns of tags.")
        if self.weighted_tags and set(":.") & set(self.tag_separators):
            raise UsageError("With --weighted-tags, --tag-separators cannot have : or a point.")
        refuse_roles("--counts", self.counts, "drop", "real", "quantiles")
        for name in ("counts", "live", "lists", "candidates"):
            if getattr(self, name) and (conflict := self.counts_conflict()):
                raise UsageError(f"{flag_of(name)} does not go with {conflict}. Drop one of them.")
        for names in self.recent:
            if not len(names) == len(set(map(column_key, names))) <= 2:
                raise UsageError("--recent takes a column or a pair, as in ad or user,ad.")
            refuse_roles("--recent", names, "drop", "real", "quantiles", "time")
        if len(self.recent) > limits.FOLLOWED:
            raise UsageError(f"--recent may be given {limits.FOLLOWED} times at most.")
        for name, needed in _NEEDS:
            if getattr(self, name) and not getattr(self, needed):
                raise UsageError(f"{flag_of(name)} needs {flag_of(needed)}.")
        if self.lists and not (self.group or self.candidates):
            raise UsageError("--lists needs --group.")
        if self.clicked and column_key(self.clicked) != column_key(self.label or ""):
            raise UsageError("--clicked is the label, so drop --label.")
        keys = list(map(column_key, self.label_names))
        if keys[0] != column_key(self.label or "") or len(set(keys)) < len(keys):
            raise UsageError("--labels names each label once, and takes the place of --label.")
        if len(keys) > limits.LABELS:
            raise UsageError(f"--labels takes {limits.LABELS} columns at most.")
        if self.outcomes_flag() and (self.impressions or self.candidates):
            other = "--impressions" if self.impressions else "--candidates"
            raise UsageError(
                f"{self.outcomes_flag()} needs a row for each impression, not {other}."
            )

    @property
    def group_is_request(self) -> bool:
        """Whether its name tells that a value stands for one list, and never comes again."""
        return bool(_REQUEST.fullmatch(column_key(self.group or "")))

    @property
    def searches_crosses(self) -> bool:
        return _SEARCH in self.cross

    @property
    def named_crosses(self) -> tuple[tuple[str, ...], ...]:
        return tuple(names for names in self.cross if names != _SEARCH)

    def learned_flag(self) -> str | None:
        """One of the options whose features are fitted in training, if any is set."""
        return next((flag_of(name) for name in LEARNED_OPTIONS if getattr(self, name)), None)

    def counts_conflict(self) -> str | None:
        """Counting needs indices that never change, and one label for each line."""
        return "--one-hot" if self.one_hot else "--impressions" if self.impressions else None

    @property
    def tag_columns(self) -> tuple[str, ...]:
        return self.multi + self.weighted_tags

    def with_outcomes_among(self, columns: Sequence[str]) -> "EncodeOptions":
        """With a name for each column that a glob matches, unless another option names it.

        The label is an outcome in any case, so one list serves whichever of them is predicted.
        """
        written = {column_key(name): name for name in columns if name}
        taken = set(map(column_key, self.named()))
        names = []
        for name in self.outcomes:
            if (key := column_key(name)) in written or not is_glob(name):
                names += [name] * (key != column_key(self.label or ""))
            elif matches := [each for each in written if fnmatch.fnmatchcase(each, key)]:
                names += [written[each] for each in matches if each not in taken]
            else:
                raise UsageError(f"--outcomes {quoted(name)} matches no column.")
        return self.replace(outcomes=tuple(dict.fromkeys(names)))

    @property
    def left_out(self) -> list[str]:
        """The columns that are named as no features. A later log may lack them."""
        return [*self.drop, *(name for name in self.outcomes if not is_glob(name))]

    def named(self) -> list[str]:
        """The columns that the log must have."""
        needed = [name for name, role in self.roles() if role not in ("drop", "outcomes")]
        crossed = (name for names in self.named_crosses + self.recent for name in names)
        return [*needed, *self.whole, *self.counts, *crossed, *filter(None, [self.candidates])]

    def roles(self) -> list[tuple[str, str]]:
        """Each column that is not categorical, with the option that says so."""
        lists = ("drop", "numeric", "real", "multi", "weighted_tags")
        singles = ("label", "time", "weight", "impressions", "position", "value")
        roles = [(name, role) for role in lists for name in getattr(self, role)]
        roles += [(getattr(self, role), role) for role in singles if getattr(self, role)]
        roles += [(name, "labels") for name in self.labels[1:]]
        roles += [(name, "delay") for name in self.delays.values()]
        settled = {column_key(name) for name, role in roles if role in ("drop", *_TARGETS)}
        roles += [(name, "outcomes") for name in self.outcomes if column_key(name) not in settled]
        # Quantiles may stand beside another form of the same number.
        numbers = set(map(column_key, self.numeric + self.real))
        alone = (name for name in self.quantiles if column_key(name) not in numbers)
        return roles + [(name, "quantiles") for name in alone]


class SamplingOptions(Options, group="Sampling"):
    keep_negatives: float = option(
        1.0, _RATE, "Keep this share of the non-clicks. Predictions are corrected for it."
    )
    negatives_kept: float | None = option(
        None, _RATE, "The data was sampled already, and holds this share of the non-clicks."
    )
    keep_copies: bool = option(False, SWITCH, "Learn a row as often as the log repeats it.")


class DataOptions(Options):
    """All that decides how DATA becomes rows."""

    read: ReadOptions = ReadOptions()
    encode: EncodeOptions = EncodeOptions()
    sampling: SamplingOptions = SamplingOptions()
    resources: Resources = Resources()
    # No option: training's stage for a log's blocks, before any feature is learned from them.
    tidying: Callable[[Iterator[Any]], Iterator[Any]] | None = None

    @property
    def threads(self) -> int:
        return self.resources.thread_count


class OutputOptions(Options):
    """What only the `encode` command takes."""

    format: str = option("libsvm", choice(*ENCODED_FORMATS), "ffm adds each feature's field.")
    seed: int = option(DEFAULT_SEED, SEED, "Chooses the non-clicks that are kept.", "Sampling")


def is_glob(name: str) -> bool:
    return "*" in name or "?" in name


def column_key(name: str) -> str:
    """Names match whatever their case and the spaces around them."""
    return " ".join(name.split()).casefold()
