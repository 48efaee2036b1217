"""Applies an encoder to batches: checks their cells, and makes blocks or tokens of them.

Training takes fractions and times as they are written. The encoder notes what it saw, and later
rows are brought to that.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from ctrlr import limits
from ctrlr.config.encode import column_key
from ctrlr.data.block import DELAY, FINAL, LABEL, LARGEST, WEIGHT, Block, Labels, RowSpec, Targets
from ctrlr.errors import DataError, quoted, readable_size
from ctrlr.features import indexing, tokenize
from ctrlr.features.candidates import exploded
from ctrlr.features.encoder import Encoder
from ctrlr.features.fields import WEIGHTED_TAGS, FieldPart, Tokenizer
from ctrlr.features.hashing import TokenTable, Vocabulary, value_keys
from ctrlr.features.identity import Identifier
from ctrlr.features.indexing import MOST_FIELDS, NO_DIGESTS, NO_SKETCH
from ctrlr.features.lookup import joining
from ctrlr.features.respelling import ENDS_IN_ZERO, IRREGULAR, count_tags, respelled
from ctrlr.features.tokenize import Tokens, hash_plain_fields, room_needed
from ctrlr.io.tables import numbers as labelling
from ctrlr.io.tables import values
from ctrlr.io.tables.batch import Batch, blanked, places_among, take
from ctrlr.io.tables.cells import TextCells
from ctrlr.io.tables.columns import ColumnSpec
from ctrlr.io.tables.numbers import explain_number, read_counts, read_numbers
from ctrlr.io.tables.times import (
    BAD,
    EPOCHS,
    MISSING,
    NO_MARKS,
    TimeReader,
    clock_changes,
    offset_marks,
)
from ctrlr.runtime.arrays import Array

_WORDS = [true for _, true in values.TRUTHS]
_NUMBER_STYLES = {"3": values.WHOLE, "3.0": values.POINT}
_LONG = 1 << 4  # no version has four places
_LONGEST_DELAY = 1e8
_NO_ROOM = np.zeros((2, 1), np.int64)


def _style(encoder: Encoder, part: FieldPart) -> int:
    tags = values.TAGS * (part.kind.tokenizer == "tags" and encoder.rules.json_lists)
    if encoder.rules.canonical:
        places = encoder.places.get(part.column, 0) * (not tags)
        weighted = values.WEIGHTED * (part.kind == WEIGHTED_TAGS)
        return values.USUAL + values.PLACES * places + tags + weighted
    if column_key(part.column) in encoder.whole_keys:
        return values.WHOLE + values.TRUTH * _WORDS.index("true")
    return tags or _noted_style((encoder.notations or {}).get(part.column, ()))


def _noted_style(seen: Collection[str]) -> int:
    """For an encoder that hashed cells as they were, and noted how they had 3 and true."""
    numbers = [_NUMBER_STYLES[shown] for shown in _NUMBER_STYLES if shown in seen]
    words = [_WORDS.index(word) for word in seen if word in _WORDS]
    style = numbers[0] if len(numbers) == 1 else 0
    if len(words) == 1:
        return style + values.TRUTH * words[0] + values.FROM_DIGIT * (not numbers)
    return style + values.TRUTH * _WORDS.index("1") * (len(numbers) == 1 and not words)


class Checked(NamedTuple):
    """A batch whose cells have been read."""

    good: Array  # the rows that are not bad
    outcomes: labelling.Outcomes
    cells: TextCells
    numbers: Array  # [columns, rows]: real numbers, numbers to bucket, then hour and weekday words
    tag_room: Array  # the tokens and bytes that crosses with tags make of each good row
    fractions: Array  # the look of those in each column of text, as `respelled` tells
    offsets: list[int]  # of its times, in seconds
    marks: Array  # their `offset_marks`, while an encoder is fitted
    times: Array | None
    others: Array | None  # `Targets.outcomes`, for each row of the batch


class _Checker:
    """Keeps each bad row's first fault."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.bad = np.zeros(batch.rows, bool)

    def refuse(self, bad: Array, name: str, explain: Callable[[str, str], str]) -> None:
        if bad.any():
            rows = np.flatnonzero(bad & ~self.bad)
            self.batch.reject(rows, lambda row: explain(name, self.batch.cell(name, row)))
            self.bad |= bad

    def refuse_amounts(self, name: str, amounts: Array) -> None:
        self.refuse(~((amounts >= 0) & (amounts < LARGEST)), name, labelling.explain_amount)


class Featurizer:
    """Its methods may run on several threads, once `infer_time_format` has returned True."""

    def __init__(
        self, encoder: Encoder, needs: RowSpec, positive_label: str | None, time_format: str | None
    ) -> None:
        self.encoder, self._needs, self._positive_label = encoder, needs, positive_label
        options, parts, self.as_of = encoder.options, encoder.parts, needs.as_of

        def read_as(*tokenizers: Tokenizer) -> list[FieldPart]:
            return [part for each in tokenizers for part in parts if part.kind.tokenizer == each]

        texts, numbers = read_as("text", "tags"), read_as("real", "bucket")
        times = sorted(read_as("clock"))  # the hour, then the weekday
        sources = {
            part: place for run in (texts, numbers + times) for place, part in enumerate(run)
        }
        self.plan = tokenize.make_plan(encoder.column_fields, sources, options.tag_separators)
        self._word_digests = tokenize.new_word_digests(self.plan)
        self.columns = list(dict.fromkeys(part.column for part in parts))
        self.parts = texts + numbers  # those of `Checked.cells`, then of its `numbers`
        self.texts = [part.column for part in texts]
        self.numbers = [part.column for part in numbers]
        self._tags = [part.column for part in read_as("tags")]
        crossed = {part for field in encoder.fields if len(field.parts) > 1 for part in field.parts}
        self.counted_tags = {
            sources[part]: part
            for part in read_as("tags")
            if part in crossed or part.kind == WEIGHTED_TAGS
        }
        self._missing = [word.lower() for word in options.missing]
        self._reals = len(read_as("real"))
        self._time = times[0].column if times else ""
        self.times = TimeReader(time_format or options.time_format, self._time)
        self.fitting = False  # whether the encoder is new, and takes its notations from these rows
        self._fractions, self._typed = np.zeros(len(texts), np.int64), set[str]()
        self._offsets, self._marks = set[int](), NO_MARKS
        self._take_notations()

        outcomes = list(filter(None, (options.label, options.weight, options.impressions)))
        labelled = needs.labels is not Labels.IGNORED
        timed = options.recent or options.lists or options.delay or needs.as_of is not None
        identified = needs.identified or timed
        self._identifier = Identifier(encoder) if identified else None
        group, stages = list(filter(None, [options.group])), []
        needs_group = bool(options.lists and not options.candidates)
        if options.candidates:
            names = {column_key(name): name for name in self.columns}
            candidates = names.get(column_key(options.candidates), options.candidates)
            stages.append(functools.partial(exploded, candidates, outcomes[0], needs.whole_lines))
        outcomes += options.labels[1:]
        # A test log may lack these.
        later = [*options.delays.values(), *filter(None, [options.value])]
        own = ColumnSpec(
            columns=[*outcomes * labelled, *self.columns, *needs.columns, *group * needs_group],
            optional=later if labelled else outcomes + later,
            extra=[*(self._identifier.columns if self._identifier else ()), *group],
            numbers=self.numbers + outcomes + later,
            layout=[name for name in encoder.columns if name not in encoder.added],
            outcomes=options.outcomes,
            advice={outcomes[0]: " A log without labels is for predict, or encode --no-labels."},
            rules=encoder.rules,
            tag_separator=options.tag_separators[0],
            decimal=encoder.decimal,
            impressions=options.impressions,
            stages=stages,
        )
        self.wanted, self.sampled = joining(own, encoder.tables), [*own.columns, *later * labelled]

    def _take_notations(self) -> None:
        texts = self.parts[: len(self.texts)]
        self.styles = np.array([_style(self.encoder, part) for part in texts], np.int64)
        self._clock = self.encoder.utc_offset, self.encoder.clock_changes
        self._local_clock = len(self.encoder.utc_offsets) > 1

    def note_notations(self, batch: Batch, checked: Checked) -> None:
        """Keep a new encoder up to date with the rows that it has been fitted on."""
        encoder = self.encoder
        self._offsets.update(checked.offsets)
        encoder.utc_offsets, encoder.clock_changes = sorted(self._offsets)[:2], []
        if len(checked.marks):
            self._marks = offset_marks(*np.concatenate([self._marks, checked.marks]).T)
        if len(self._offsets) == 2 and (changes := clock_changes(self._marks)):
            encoder.utc_offsets, encoder.clock_changes = [changes[0][1]], changes[1:]
        self._fractions |= checked.fractions
        self._typed.update(batch.fractional)
        places = {}
        for at in np.flatnonzero(self._fractions).tolist():
            name, look = self.texts[at], int(self._fractions[at])
            # A database writes every value with as many places. Versions, 1.9 and 1.10, differ.
            if look & ENDS_IN_ZERO and look.bit_count() == 2 and look < IRREGULAR:
                places[name] = look.bit_length() - 1
            elif not look & ENDS_IN_ZERO and (name in self._typed or look % IRREGULAR >= _LONG):
                places[name] = 1
        encoder.places = places

    def infer_time_format(self, batch: Batch) -> bool:
        if not self.fitting:
            self._take_notations()  # held-out rows are opened before training has noted any
        if self._identifier:
            self._identifier.settle(batch)
        if self._time:
            try:
                self.times.infer_time_format(self._time_cells(batch))
            except DataError as error:
                if self.encoder.time_format_seen is None:
                    raise DataError(error.cause, batch.file) from None
                self.times = TimeReader(self.encoder.time_format_seen, self._time)
        if self._local_clock and self.times.format in EPOCHS:
            raise DataError(
                f"the column {quoted(self._time)} has epoch times, but the model learned the hours "
                "of local clocks. Write these with their offset from UTC too, or train on epoch "
                "times.",
                batch.file,
            )
        return not self._time or self.times.format is not None

    def check(self, batch: Batch) -> Checked:
        checker = _Checker(batch)
        numbers, offsets, marks, times = self._read_numbers(checker), list[int](), NO_MARKS, None
        if self._time:
            words, offsets, marks, times = self._read_clock(checker)
            numbers = np.concatenate([numbers, words])
        if self._tags:
            size = sum(map(batch.cells(self._tags).lengths, range(len(self._tags))))
            cause = f"its tags exceed the limit of {readable_size(limits.TAG_BYTES_PER_ROW)}."
            too_long = np.asarray(size) > limits.TAG_BYTES_PER_ROW
            checker.refuse(too_long, self._tags[0], lambda *_: cause)
        cells, fractions = respelled(batch.cells(self.texts), self.styles, self.plan.separates)
        room = self._tag_room(checker, cells) if self.counted_tags else _NO_ROOM
        labelled, as_of = self._needs.labels is not Labels.IGNORED, self._needs.as_of
        if labelled and as_of is not None and times is not None:
            checker.bad |= times > as_of
        more = labelled and self.encoder.options.outcomes_flag()
        others = self._read_others(checker, times) if more else None
        outcomes = self._read_outcomes(checker)
        good = np.flatnonzero(~checker.bad)
        return Checked(
            good, outcomes, cells, numbers, room, fractions, offsets, marks, times, others
        )

    def block(
        self, batch: Batch, checked: Checked, table: TokenTable, sketch: Array = NO_SKETCH
    ) -> Block:
        (rows, labels, weights), needs = checked.outcomes, self._needs
        cells, fields = checked.cells, len(self.plan.field_numbers)
        slots = self.encoder.dimensions if self.encoder.vocabulary is None else 0
        plain = slots and self.plan.plain == fields <= MOST_FIELDS
        most = batch.rows * fields
        if not plain:
            total, widest = cells.sizes()
            most = room_needed(self.plan, total, batch.rows)[0] + int(checked.tag_room[0].sum())
        most *= 2 if self.encoder.options.impressions else 1
        with_fields = needs.fields or needs.origins or needs.observer.wants_origins
        out = indexing.new_entries(len(rows), most, with_fields)
        numbers, digests = checked.numbers.reshape(-1), NO_DIGESTS
        if slots:
            digests = hash_plain_fields(self.plan, cells, numbers, self._word_digests)
        indexer = indexing.Indexer(slots, digests, table, sketch, needs.fields)
        if plain:
            valued = indexing.index_plain_rows(rows, indexer, out)
        else:
            longest, size = (checked.tag_room.max(1) + room_needed(self.plan, widest, 1)).tolist()
            scratch = indexing.new_row_buffers(longest, size)
            valued = indexing.index_rows(self.plan, cells, numbers, rows, indexer, scratch, out)
        entries = out.offsets[-1]
        kept = {name: batch.columns[name] for name in self._needs.columns}
        if len(rows) < batch.rows or self.encoder.options.impressions:
            kept = {name: take(column, rows) for name, column in kept.items()}
        bad = np.delete(np.arange(batch.rows), checked.good)
        targets = Targets(labels, weights)
        if checked.others is not None:
            outcomes = checked.others[rows]
            outcomes[:, :, WEIGHT] = targets.dense_weights[:, None]
            targets = targets._replace(outcomes=outcomes).of_output(0)
        return Block(
            offsets=out.offsets,
            indices=out.indices[:entries],
            targets=self._identified(targets, batch, checked),
            values=out.values[:entries] if valued else None,
            fields=out.fields[:entries] if with_fields else None,
            columns=kept,
            skipped=np.searchsorted(rows, np.sort(np.concatenate([batch.skipped, bad]))),
        )

    def _identified(self, targets: Targets, batch: Batch, checked: Checked) -> Targets:
        groups, group = batch.lists, self.encoder.options.group
        if group and group in batch.columns:
            groups = value_keys(batch.cells([group]))
        if groups is not None:
            targets = targets._replace(groups=groups[checked.outcomes.rows].astype(np.uint64))
        if self._identifier is None:
            return targets
        both = self._identifier(batch, checked.times)
        ids, times = (None if each is None else each[checked.outcomes.rows] for each in both)
        if self.encoder.options.impressions:  # a line's clicks are not like its other impressions
            ids = targets.clicked + (np.uint64(0) if ids is None else ids)
        return targets._replace(ids=ids, times=times)

    def tokens(self, batch: Batch, with_reals: bool) -> tuple[Tokens, int]:
        """The tokens of the good rows, and how many there are."""
        good, _, cells, numbers, room, *_ = self.check(batch)
        if not with_reals:
            numbers[: self._reals] = 0
        total, widest = cells.sizes()
        longest = room_needed(self.plan, widest, 1)[0] + int(room[0].max())
        tokens = tokenize.new_tokens(*(room.sum(1) + room_needed(self.plan, total, batch.rows)))
        tag_table, flat = tokenize.new_tag_table(longest), numbers.reshape(-1)
        return tokens, tokenize.tokenize_rows(self.plan, cells, flat, good, tokens, tag_table)

    def digests(self, batch: Batch) -> tuple[Array, Callable[[int], str]]:
        """Those of the good rows' tokens, and what gives the text at a place among them."""
        plan, known = self.plan, self._word_digests
        if plan.plain < len(plan.field_numbers):
            tokens, count = self.tokens(batch, with_reals=True)
            return tokens.digests[:count], Vocabulary(tokens.text, tokens.ends).token
        good, _, cells, numbers, *_ = self.check(batch)
        digests = hash_plain_fields(plan, cells, numbers.reshape(-1), known).T[good].reshape(-1)

        def token(place: int) -> str:
            row, field = divmod(place, plan.plain)
            return tokenize.plain_token(plan, cells, known, field, good[row], digests[place])

        return digests, token

    def _tag_room(self, checker: _Checker, cells: TextCells) -> Array:
        counts = {}
        for source, part in self.counted_tags.items():
            weighted = part.kind == WEIGHTED_TAGS
            counts[source] = count_tags(self.plan.separates, cells, source, weighted)
            checker.refuse(counts[source] == 0, part.column, _explain_tag_weight)
        room = tokenize.tag_room(self.plan, cells, counts)
        cause = f"its crossed tags exceed the limit of {limits.CROSSED_TAGS:,}."
        checker.refuse(room[0] > limits.CROSSED_TAGS, self._tags[0], lambda *_: cause)
        return np.hstack([room[:, ~checker.bad], _NO_ROOM])

    def _read_numbers(self, checker: _Checker) -> Array:
        batch, missing = checker.batch, self._missing
        numbers = read_numbers(batch, self.numbers)
        unfit = np.isinf(numbers)
        unfit[: self._reals] = np.abs(numbers[: self._reals]) >= LARGEST
        for place in range(len(numbers)) if missing else np.flatnonzero(unfit.any(axis=1)).tolist():
            name, bad = self.numbers[place], unfit[place]
            if missing:
                absent = places_among(batch.columns[name], missing) >= 0
                numbers[place, absent] = np.nan
                bad = bad & ~absent
            if bad.any():  # a typed column has these as numbers
                words = places_among(batch.columns[name], ["false", "true", "nan"])
                read = bad & (words >= 0)
                numbers[place, read], bad = np.array([0, 1, np.nan])[words[read]], bad & ~read
            checker.refuse(bad, name, _explain_feature)
        return numbers

    def _time_cells(self, batch: Batch) -> Any:
        if self._missing and self._time not in batch.typed:
            column = batch.columns[self._time]
            return blanked(column, places_among(column, self._missing) >= 0)
        return self.times.cells_of(batch)

    def _read_clock(self, checker: _Checker) -> tuple[Array, list[int], Array, Array]:
        cells = self._time_cells(checker.batch)
        clock, offsets, marks = self.times.clock(cells, *self._clock, self.fitting)
        is_local = any(offsets) or (offsets and self._clock[0] is not None and any(self._clock))
        times = self.times.instants(cells) if self._identifier and is_local else clock
        checker.refuse(clock == BAD, self._time, lambda _, cell: self.times.explain(cell))
        if self._local_clock and offsets == [0, 0]:
            checker.batch.notes.append(
                f"{checker.batch.file}: times in {quoted(self._time)} are in UTC, but the model "
                "learned the hours of local clocks. Write them with the user's own offset."
            )
        words = np.where(clock == MISSING, 0.0, np.stack(tokenize.clock_words(clock)))
        return words, offsets, marks, times

    def _events(self, batch: Batch, rows: Array) -> labelling.Outcomes:
        """Rows that are only scored still feed a replay, where they have a label."""
        label, weight = self.encoder.options.label or "", self.encoder.options.weight
        labels, weights = np.full(batch.rows, np.nan), np.ones(batch.rows)
        if label in batch.columns:
            labels = labelling.read_labels(batch, label, Labels.BINARY, self._positive_label)
        if weight and weight in batch.columns:
            weights = read_numbers(batch, [weight])[0]
            weights[~(weights < LARGEST)] = 0
        return labelling.Outcomes(rows, labels[rows], weights[rows].astype(np.float32))

    def _read_others(self, checker: _Checker, times: Array | None) -> Array:
        """Exports write -1 for no delay and no value, so a negative one is unknown."""
        batch, options, as_of = checker.batch, self.encoder.options, self._needs.as_of
        found = np.full((batch.rows, len(options.outputs), 3), FINAL, np.float32)

        def amounts(name: str) -> Array:
            numbers: Array = read_numbers(batch, [name])[0]
            if (bad := np.abs(numbers) >= LARGEST).any():
                absent = places_among(batch.columns[name], ["nan", "null", "na", *self._missing])
                checker.refuse(bad & (absent < 0), name, explain_number)
            return np.where((numbers >= 0) & (numbers < LARGEST), numbers, np.nan)

        hidden = np.zeros(batch.rows, bool)
        for place, name in enumerate(options.label_names):
            labels = labelling.read_labels(batch, name, Labels.BINARY, self._positive_label)
            explain = functools.partial(labelling.explain_label, kind=Labels.BINARY)
            checker.refuse(np.isnan(labels), name, explain)
            if (column := options.delays.get(place, "")) in batch.columns:
                delays = np.where(labels > 0, amounts(column), np.nan)
                checker.refuse(delays > _LONGEST_DELAY, column, _explain_delay)
                if as_of is not None and times is not None:
                    hidden |= (unknown := times + 1e6 * delays > as_of)
                    labels[unknown], delays[unknown] = 0, np.nan
                found[:, place, DELAY] = delays
            found[:, place, LABEL] = labels
        if options.value:
            worth = amounts(options.value) if options.value in batch.columns else np.nan
            found[:, -1, LABEL] = np.where(hidden, np.nan, worth)
        return found

    def _read_outcomes(self, checker: _Checker) -> labelling.Outcomes:
        options, kind = self.encoder.options, self._needs.labels
        name = options.label or ""
        if kind is Labels.IGNORED:
            rows = np.flatnonzero(~checker.bad)
            if not options.recent:
                return labelling.Outcomes(rows, np.zeros(len(rows)), None)
            return self._events(checker.batch, rows)
        batch, weights = checker.batch, np.ones(checker.batch.rows)
        if options.weight:
            weights = read_numbers(batch, [options.weight])[0]
            checker.refuse_amounts(options.weight, weights)
        if options.impressions:
            labels, shown = read_counts(batch, name), read_counts(batch, options.impressions)
            labels[np.isnan(labels)] = 0  # reports leave out a count of no clicks
            shown[np.isnan(shown) & (labels == 0)] = 0  # and both, on a day with no traffic
            checker.refuse_amounts(name, labels)
            checker.refuse_amounts(options.impressions, shown)
            checker.refuse(labels > shown, name, _explain_excess)
            with np.errstate(invalid="ignore", over="ignore"):
                checker.refuse(shown * weights >= LARGEST, options.impressions, explain_number)
            rows = np.flatnonzero(~checker.bad)
            if self._needs.whole_lines:
                rates = labels[rows] / shown[rows].clip(1e-30)
                return labelling.Outcomes(rows, rates, shown[rows].astype(np.float32))
            return labelling.per_impression(rows, labels[rows], shown[rows], weights[rows])
        labels = labelling.read_labels(batch, name, kind, self._positive_label)
        explain = functools.partial(labelling.explain_label, kind=kind)
        checker.refuse(np.isnan(labels), name, explain)
        rows = np.flatnonzero(~checker.bad)
        row_weights = weights[rows].astype(np.float32) if options.weight else None
        return labelling.Outcomes(rows, labels[rows], row_weights)


def _explain_feature(name: str, cell: str) -> str:
    advice = " If it stands for no value, name it with --missing."
    return explain_number(name, cell) + ("" if any(map(str.isdigit, cell)) else advice)


def _explain_delay(name: str, cell: str) -> str:
    return f"{quoted(cell)} in the column {quoted(name)} is no delay in seconds: it is years long."


def _explain_tag_weight(name: str, cell: str) -> str:
    return f"{quoted(cell)} in the column {quoted(name)} has a weight that is no number, or huge."


def _explain_excess(name: str, cell: str) -> str:
    return (
        f"the {quoted(cell)} clicks in {quoted(name)} are more than the row's impressions. "
        "--skip-bad-rows N leaves out up to N such rows."
    )
