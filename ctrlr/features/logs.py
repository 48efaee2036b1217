"""What is read from raw logs: blocks with any learned features, an encoder, and features' names."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ctrlr import limits
from ctrlr.config.common import DEFAULT_SEED, ReadOptions
from ctrlr.config.encode import DEFAULT_HASH_BITS, DataOptions, column_key
from ctrlr.data.block import BadRows, Block, Labels, Learned, RowSpec, notes, require_labels
from ctrlr.data.windows import regrouped, with_entries
from ctrlr.errors import DataError, NoRowsError, UsageError, about, event_of, masked, quoted
from ctrlr.features.delays import Weigher
from ctrlr.features.encoder import Encoder
from ctrlr.features.featurizer import Checked, Featurizer
from ctrlr.features.hashing import TokenCounter, Vocabulary, hash_cells, hashed_index, table_of
from ctrlr.features.indexing import NO_SKETCH
from ctrlr.features.learned.kernels import FIRST_POSITION, POSITIONS
from ctrlr.features.learned.transform import Transform, keys_and_numbers
from ctrlr.features.lookup import added_names, joining, refuse_other_keys, side_tables, with_newer
from ctrlr.features.respelling import as_categories
from ctrlr.io.formats.base import table_format
from ctrlr.io.inputs import Input, Replay
from ctrlr.io.reader import Mapped, TableReader, Tables
from ctrlr.io.tables.batch import Batch, joined
from ctrlr.io.tables.columns import ColumnSpec, few, find_columns
from ctrlr.io.tables.times import instant_of
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.threads import ordered_map

_CHECKED_ROWS, _FEWEST_CHECKED = 1024, 100  # of each block, for numbers beyond the quantiles
_MOST_NAMES, _LEAST_TOKENS = 3, 4_000_000


class LogSource:
    """With a `seed` its rows are for training, and the encoder learns from them."""

    def __init__(
        self,
        tables: Tables,
        options: DataOptions,
        needs: RowSpec,
        encoder: Encoder,
        seed: int | None = None,
    ) -> None:
        reading = options.read
        require_labels(reading, needs)
        if reading.weighted:
            raise UsageError("--weighted is for LibSVM. Name a log's weights with --weight.")
        if reading.lookup and seed is None and needs.learned is Learned.FOR_SCORING:
            encoder = with_tables(encoder, reading)
        if reading.as_of and needs.labels is not Labels.IGNORED:
            if not encoder.options.time:
                raise UsageError("--as-of needs --time.")
            form = options.encode.time_format or encoder.options.time_format
            needs = dataclasses.replace(needs, as_of=instant_of(reading.as_of, form))
        self._weighs = bool(encoder.options.delay) and needs.labels is not Labels.IGNORED
        self.encoder, self._needs, self._seed, self._options = encoder, needs, seed, options
        self.sketch = NO_SKETCH  # `blocks` fills one that is put here
        self._transform = encoder.transform
        self._tidying = None if seed is None else options.tidying
        needs = dataclasses.replace(needs, identified=True) if self._tidying else needs
        self._position: str | None = None  # the column, if rows keep their own
        if encoder.transform is not None:
            if seed is not None or needs.learned is not Learned.FOR_SCORING:
                self._position = encoder.options.position
            elif (position := encoder.options.position) and needs.labels is not Labels.IGNORED:
                # A click is judged where its row was shown, if the log tells that.
                if isinstance(tables, Sequence):
                    tables = [rereadable(each, options) for each in tables]
                wanted = Featurizer(encoder, needs, None, None).wanted
                names = TableReader(tables, options, wanted, True).first_columns()[1]
                self._position = (
                    position if column_key(position) in map(column_key, names) else None
                )
            columns = (*needs.columns, *filter(None, [self._position]))
            needs = dataclasses.replace(needs, fields=True, columns=columns)
        needs = dataclasses.replace(needs, origins=needs.origins or self._weighs)
        positive_label = reading.positive_label or encoder.positive_label
        self.featurizer = Featurizer(encoder, needs, positive_label, options.encode.time_format)
        wanted = self.featurizer.wanted
        if seed is not None and needs.labels is not Labels.IGNORED:
            wanted = dataclasses.replace(
                wanted, columns=[*wanted.columns, *wanted.optional], optional=()
            )
        self._reader = TableReader(tables, options, wanted, needs.quiet)
        self.name, self.bad_rows = self._reader.name, self._reader.bad_rows

    def fraction_read(self) -> float | None:
        return self._reader.fraction_read()

    def map_quietly(self, function: Callable[[Batch], Mapped]) -> Iterator[Mapped]:
        """A pass that does not tell of bad rows, as `blocks` does."""
        self._reader.bad_rows = BadRows(self.bad_rows.allowed, quiet=True)
        return self._reader.map(function, self.featurizer.infer_time_format)

    def blocks(self) -> Iterator[Block]:
        blocks, needs = self._encoded(), self._needs
        if needs.learned is Learned.FOR_VALIDATION and (self._transform or self._weighs):
            # These rows are opened first, to fail early, but need what all training has shown.
            empty = (first := next(blocks)).gather(slice(0, 0))
            yield empty if needs.fields else dataclasses.replace(empty, fields=None)
            blocks = itertools.chain([first], blocks)
        for block in self._staged(blocks):
            targets = block.targets.of_output(needs.output) if needs.output else block.targets
            yield dataclasses.replace(block, targets=targets)

    def _staged(self, blocks: Iterator[Block]) -> Iterator[Block]:
        transform = self._transform
        if transform is not None and self._position:
            names = {} if self._seed is None else transform.positions
            blocks = self._positioned(blocks, self._position, names)
        blocks = self._tidying(blocks) if self._tidying else blocks
        if self._weighs and self._needs.learned is not Learned.NEVER:
            blocks = self._weighed(blocks)
        if transform is None or self._needs.learned is Learned.NEVER:
            return blocks
        if self._needs.learned is Learned.NOT_YET:
            return self._derived(blocks)
        if self._seed is None:
            return self._transformed(blocks, transform)
        return self._learned(self._derived(blocks), transform, self._seed)

    def _weighed(self, blocks: Iterator[Block]) -> Iterator[Block]:
        encoder, needs = self.encoder, self._needs
        has_fields = (
            self._transform or needs.fields or needs.origins or needs.observer.wants_origins
        )
        weigh = weigher_of(encoder, self.featurizer.as_of, self._seed is not None)
        for block in weigh(blocks, self._options.resources):
            yield block if has_fields else dataclasses.replace(block, fields=None)
        if weigh.rows_again:
            notes(needs.quiet).info(
                f"{self.name}: {weigh.rows_again:,} of {weigh.rows:,} rows were learned before, so "
                "they count only for what has become known since."
            )
        for label, end in weigh.ends.items():
            notes(needs.quiet).warning(
                f"{self.name}: no {quoted(encoder.options.outputs[label])} came after "
                f"{np.datetime64(end, 'us').astype('M8[s]')}Z, so later ones count as yet to come."
            )
        for label, pending in weigh.pending.items():
            if pending >= 0.005 * weigh.rows > 0 and needs.learned is not Learned.FOR_VALIDATION:
                by = few(weigh.fields_of(label))
                notes(needs.quiet or (self._seed is None and label != needs.output)).info(
                    f"{self.name}: about {pending / weigh.rows:.0%} of the labels in "
                    f"{quoted(encoder.options.outputs[label])} are yet to come, so young rows "
                    f"weigh less.{f' Delays depend on {by}.' * bool(by)}"
                )

    def _derived(self, blocks: Iterator[Block]) -> Iterator[Block]:
        if (how := self.encoder.derivation) is None:
            yield from blocks
            return
        from ctrlr.features.live.replay import LogReplay

        learns, learned = self._seed is not None, self._needs.learned
        if learns or learned is not Learned.FOR_SCORING:  # only scoring can fall back
            how = how._replace(live=how.live._replace(patience=math.inf))
        replay = LogReplay(how, self.encoder.history, learns, learned is Learned.FOR_VALIDATION)
        yield from replay(blocks, self._options.resources)
        if replay.misdated and how.live_count:
            notes(self._needs.quiet).warning(
                f"{self.name}: {replay.misdated:,} rows are dated hours after all others, so the "
                "live counters leave them out."
            )
        if replay.stale_rows and how.live.patience < math.inf:
            notes(self._needs.quiet).info(
                f"{replay.stale_rows:,} rows of {self.name} have no recent event before them, so "
                "they are scored without live features."
            )

    def _encoded(self) -> Iterator[Block]:
        featurizer, table, rows = self.featurizer, table_of(self.encoder.vocabulary), 0

        def encode(batch: Batch) -> tuple[Block, Array, Batch, Checked]:
            checked, sketch = featurizer.check(batch), np.zeros_like(self.sketch)
            return featurizer.block(batch, checked, table, sketch), sketch, batch, checked

        self._reader.bad_rows, lists = self.bad_rows, 0
        unmatched, joined_rows = collections.Counter[str](), 0
        for block, sketch, batch, checked in self._reader.map(encode, featurizer.infer_time_format):
            np.maximum(self.sketch, sketch, out=self.sketch)
            if featurizer.fitting:
                featurizer.note_notations(batch, checked)
            if self._seed is not None:
                self.encoder.time_format_seen = featurizer.times.format
            self._needs.observer.on_batch(batch, checked, featurizer, block)
            if batch.lists is not None and self.encoder.options.group not in batch.columns:
                assert block.targets.groups is not None
                block.targets.groups[:] += np.uint64(lists)
                lists += int(batch.lists.max(initial=0))
            rows, joined_rows = rows + block.rows, joined_rows + batch.rows
            unmatched.update(batch.unmatched)
            if block.rows or len(block.skipped):
                yield block
        if not rows:
            cause = "has an impression" if self.featurizer.as_of is None else "is as old as --as-of"
            raise NoRowsError(f"no row {cause}.", self.name)
        for key, count in (+unmatched).items():
            notes(self._needs.quiet or bool(self._needs.output)).warning(
                f"{self.name}: the table for {quoted(key)} lacks the key of {count:,} of "
                f"{joined_rows:,} rows, so its columns are empty there."
            )

    def _positioned(
        self, blocks: Iterator[Block], column: str, names: dict[int, str]
    ) -> Iterator[Block]:
        """Each row ends with an entry for its position. It notes their names in `names`."""
        for block in blocks:
            cells = joined([block.columns[column]])
            cells = as_categories(cells) if self.encoder.rules.canonical else cells
            digests, (starts, ends) = hash_cells(cells)[0].astype(np.uint64), cells.spans(0)
            indices = FIRST_POSITION + digests % np.uint64(POSITIONS)
            for index, row in zip(*np.unique(indices, return_index=True), strict=True):
                if int(index) not in names:
                    text = str(cells.text.data[starts[row] : ends[row]], "utf-8", "replace")
                    names[int(index)] = f"{column}={masked(text)[:100]}"
                if len(names) > limits.POSITIONS:
                    cause = f"--position {quoted(column)} has more than the limit of"
                    raise DataError(f"{cause} {limits.POSITIONS:,} values.", self.name)
            yield with_entries(block, indices, [0])

    def _transformed(self, blocks: Iterator[Block], transform: Transform) -> Iterator[Block]:
        """Rows to be scored, or to judge a run of training."""
        apply = functools.partial(
            transform.apply, with_fields=self._needs.fields, has_positions=bool(self._position)
        )
        yield from ordered_map(apply, self._derived(blocks), self._options.threads)

    def _learned(self, blocks: Iterator[Block], transform: Transform, seed: int) -> Iterator[Block]:
        """Training rows. Each has the features of those before it, and then adds to the counts."""
        log, warned = notes(self._needs.quiet), set[str]()
        for block in regrouped(blocks):
            fitted = transform.bins > 0
            learned = transform.learn(block, self._needs.fields, seed)
            if not fitted and transform.position:
                held = transform.positions[transform.position]
                clicks = about(event_of(self.encoder.options.label), "clicks")
                log.info("Rows will be scored at %s, which has the most %s.", held, clicks)
            for column, low, high in _beyond_quantiles(block, transform) if fitted else ():
                if column not in warned:
                    warned.add(column)
                    log.warning(
                        "%s: most values of %s lie beyond %g to %g, where its quantiles were "
                        "fitted, so they all look alike. Use --numeric, or start afresh on "
                        "shuffled rows.",
                        *(self.name, quoted(column), low, high),
                    )
            yield learned


def _beyond_quantiles(block: Block, transform: Transform) -> Iterator[tuple[str, float, float]]:
    """Each column whose numbers mostly lie outside its quantiles, with their range."""
    if transform.quantile_fields and block.rows >= _FEWEST_CHECKED:
        first = block.gather(slice(0, min(block.rows, _CHECKED_ROWS)))
        numbers = keys_and_numbers(first, len(transform.fields))[1]
        for field, knots in zip(transform.quantile_fields, transform.knots, strict=True):
            if ((numbers[:, field] < knots[0]) | (numbers[:, field] > knots[-1])).mean() > 0.5:
                yield transform.fields[field].parts[0].column, knots[0], knots[-1]


def fit(
    tables: Tables,
    options: DataOptions,
    needs: RowSpec,
    start: Encoder | None = None,
    seed: int = DEFAULT_SEED,
) -> LogSource:
    """Training rows with a new encoder, or with a copy of `start` that learns on from them.

    A vocabulary takes a pass of its own, so it is whole before any row is encoded.
    """
    encoding = start.options if start else options.encode
    if isinstance(tables, Sequence):
        tables = [rereadable(each, options, encoding.one_hot, start is None) for each in tables]
    encoder = _new_encoder(tables, options, needs.quiet) if start is None else start.copy()
    if start is not None and options.read.lookup:
        refuse_other_keys(start.tables, options.read)
        encoder.tables = with_tables(encoder, options.read).tables
    source = LogSource(tables, options, needs, encoder, seed)
    source.featurizer.fitting = start is None
    if encoder.vocabulary is not None:
        notes(needs.quiet).info("Counting the values in %s.", source.name)
        counter = TokenCounter(encoder.vocabulary)
        # A real number needs no token: it is the only user of its field's own slot.
        tokens_of = functools.partial(source.featurizer.tokens, with_reals=False)
        for tokens, count in source.map_quietly(tokens_of):
            counter.add(tokens, count)
        encoder.vocabulary = counter.vocabulary(encoding.min_count)
    return source


def with_tables(encoder: Encoder, read: ReadOptions) -> Encoder:
    """With the newer side tables that --lookup names."""
    newer = side_tables(read, encoder.options)
    return dataclasses.replace(encoder, tables=with_newer(encoder.tables, newer))


def weigher_of(encoder: Encoder, as_of: int | None, learns: bool = False) -> Weigher:
    names = [each.name for each in encoder.column_fields]
    return Weigher(encoder.arrivals, names, encoder.options.delays, as_of, learns)


def rereadable(
    source: Input, options: DataOptions, twice: bool = False, late: bool = False
) -> Input:
    """One whose columns, even `late` ones, can be found before it is read, or that can be read
    `twice`."""
    if source.size is not None:
        return source
    form = table_format(source, options.read.input_format)
    if twice or form.seeks or (late and form.late_names and not options.read.columns):
        return Replay(source, options.resources.temp_dir)
    return source


def absent_columns(tables: Tables, options: DataOptions, encoder: Encoder) -> list[str]:
    """Those of the encoder's features, and its label, that the first file lacks."""
    wanted = Featurizer(encoder, RowSpec(Labels.IGNORED), None, None).wanted
    present = set(map(column_key, TableReader(tables, options, wanted, True).first_columns()[1]))
    needed = dict.fromkeys([*wanted.columns, *encoder.options.label_names])
    return [name for name in needed if column_key(name) not in present]


def _new_encoder(tables: Tables, options: DataOptions, quiet: bool) -> Encoder:
    encoding = options.encode
    encoding.check()
    if encoding.label is None:
        raise UsageError("Name the column to predict with --label.")
    positive_label = options.read.positive_label
    if encoding.impressions and positive_label:
        raise UsageError("With --impressions the label counts clicks, so drop --positive-label.")
    wanted = ColumnSpec([*filter(None, [encoding.group]), *encoding.named(), *encoding.left_out])
    sides = side_tables(options.read, encoding)
    file, columns = TableReader(tables, options, joining(wanted, sides)).first_columns(late=True)
    added = added_names(sides, columns)
    names = tuple(name.strip() for name in (*columns, *added))
    keys = [each.key for each in sides]
    places = find_columns(names, ColumnSpec([*wanted.columns, *keys, *filter(None, names)]), file)
    encoding = encoding.with_outcomes_among(names)
    if "" in names:
        place = names.index("") + 1
        notes(quiet).warning("%s: ignoring column %d, which has no name.", file, place)
    if not encoding.one_hot:
        encoding = dataclasses.replace(encoding, hash_bits=encoding.hash_bits or DEFAULT_HASH_BITS)
    vocabulary = Vocabulary.of([]) if encoding.one_hot else None
    encoder = Encoder(encoding, names, positive_label, vocabulary, decimal=options.read.decimal)
    # The model keeps only the columns that it reads.
    read = [*(part.column for part in encoder.parts), *keys, encoding.group, encoding.position]
    written = {column_key(name): names[places[name]] for name in filter(None, read)}
    for side in sides:
        if kept := {x: written[column_key(x)] for x in side.names if column_key(x) in written}:
            encoder.tables += (dataclasses.replace(side.only(kept), key=names[places[side.key]]),)
    encoder.added = tuple(added)
    if encoding.learned_flag():
        encoder.transform = Transform.new(encoding, encoder.fields)
    return encoder


def name_features(
    encoder: Encoder,
    indices: Iterable[int],
    tables: Tables | None = None,
    options: DataOptions | None = None,
    thorough: bool = True,
) -> dict[int, str]:
    """Names such as `site=abc`, for the indices that have one.

    Hashed indices are named after the tokens in `tables` (inputs or a pyarrow Table) that reach
    them, joined by " | " where several do. Unless `thorough`, a long log is read only until each
    index has a name, which may miss a rare token that shares one.
    """
    if encoder.vocabulary is not None or tables is None:
        return encoder.names(indices)
    indices = list(indices)
    wanted = np.fromiter({index for index in indices if index <= encoder.dimensions}, np.int64)
    found: dict[int, list[str]] = {}
    needs = RowSpec(Labels.IGNORED, quiet=True)
    source = LogSource(tables, options or DataOptions(), needs, encoder)
    left: float = math.inf if thorough else _LEAST_TOKENS
    for digests, text_of in source.map_quietly(source.featurizer.digests):
        slots = np.asarray(hashed_index(digests, encoder.dimensions))  # type: ignore[arg-type]
        hits = np.flatnonzero(np.isin(slots, wanted))
        for token in np.sort(hits[np.unique(digests[hits], return_index=True)[1]]).tolist():
            if token >= left and len(found) == len(wanted):
                break
            name = text_of(token)
            names = found.setdefault(int(slots[token]), [])
            if name not in names and len(names) <= _MOST_NAMES:
                names.append(name)
        left -= len(digests)
        if left <= 0 and len(found) == len(wanted):
            break
    return encoder.names(indices) | {
        index: " | ".join(names[:_MOST_NAMES] + ["…"] * (len(names) > _MOST_NAMES))
        for index, names in found.items()
    }
