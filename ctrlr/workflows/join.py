"""`join`: impressions and events as one labelled log. Our readers parse, and DuckDB joins.

Its tables have numbered columns of text. Only the last statement has the user's names, as quoted
identifiers, and no statement has a path of theirs.
"""

import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrlr.config.encode import DataOptions, EncodeOptions, column_key
from ctrlr.config.options import assigned, seconds_in
from ctrlr.config.preparing import JoinOptions
from ctrlr.errors import CtrlrError, DataError, NoRowsError, UsageError, quoted
from ctrlr.io.compression import compressor, plain_name
from ctrlr.io.inputs import Input, find_inputs, name_of, paths_of, replayable
from ctrlr.io.reader import TableReader
from ctrlr.io.tables.batch import Batch, int_array, text_array
from ctrlr.io.tables.columns import ColumnSpec, few, find_columns
from ctrlr.io.tables.times import BAD, TimeReader, instant_of
from ctrlr.metrics.results import Metrics
from ctrlr.runtime.files import temporary_folder
from ctrlr.runtime.outputs import Guard, OutputKind, marked_output
from ctrlr.runtime.progress import Progress
from ctrlr.runtime.threads import ordered_map
from ctrlr.workflows.init.sample import with_names

log = logging.getLogger(__name__)

JOINED_FILE = OutputKind("a joined log", lambda path: False)
_LEAST_MEMORY, _MEMORY_PER_THREAD = 1 << 30, 1 << 28
_NEARLY_NONE, _FEWEST_EVENTS, _FEWEST_CLASHES = 0.02, 10, 20
# How keys may differ, and what would make them equal.
_SPELLINGS = {
    "the spaces or quotes around them": "trim(key, chr(32) || chr(34) || chr(39))",
    "upper and lower case": "lower(key)",
    "leading zeros": "ltrim(key, '0')",
    "a .0 at their end": r"regexp_replace(key, '\.0+$', '')",
    "rounding, as by a spreadsheet": "format('{:.5e}', try_cast(key AS DOUBLE))",
    "a prefix, a suffix or punctuation": "nullif(regexp_replace(key, '[^0-9]', '', 'g'), '')",
}


class _Log(NamedTuple):
    """It becomes a table of `key`, `time`, `number`, and then c0, c1, … for the `cells`."""

    table: str
    name: str
    cells: Sequence[str]
    times: TimeReader


def join(
    inputs: Sequence[Input],
    output: str,
    guard: Guard,
    how: JoinOptions,
    options: DataOptions,
    progress: Progress,
) -> Metrics:
    """Returns what `join --json` prints."""
    sources: dict[str, list[Input]] = {}
    for name, path in assigned(how.event):
        sources.setdefault(name, []).extend(find_inputs([path]))
    if [x.path for x in (*inputs, *itertools.chain(*sources.values()))].count(None) > 1:
        raise UsageError("Standard input (-) can be read only once.")
    guard.reading(paths_of([*inputs, *itertools.chain(*sources.values())])).check(
        output, JOINED_FILE
    )
    as_of = options.read.as_of and instant_of(options.read.as_of, how.time_format)
    memory, is_parquet = max(options.resources.memory, _LEAST_MEMORY), _is_parquet(output)
    with temporary_folder(options.resources.temp_dir) as folder:
        settings: dict[str, Any] = {
            "memory_limit": f"{memory}B",
            "threads": min(options.threads, memory // _MEMORY_PER_THREAD),
            "temp_directory": folder,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
        }
        try:
            with duckdb.connect(config=settings) as database:
                database.execute("SET enable_progress_bar = false")
                joiner = _Joiner(database, how, options, progress)
                found = joiner.run(inputs, sources, None if as_of in ("", None) else int(as_of))
                joiner.write(path := os.path.join(folder, "log"), is_parquet)
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            cause = str(error).splitlines()[0]
            raise CtrlrError(f"{cause}. Raise --memory, or give another --temp-dir.") from None
        with open(path, "rb") as plain, marked_output(output, JOINED_FILE) as file:
            pieces = iter(functools.partial(plain.read, 1 << 22), b"")
            file.writelines(ordered_map(compressor(output), pieces, options.threads))
    return found


def _is_parquet(output: str) -> bool:
    extension = os.path.splitext(plain_name(output))[1].lower()
    if extension in (".json", ".jsonl", ".ndjson", ".tsv", ".svm", ".vw"):
        raise UsageError(f"{output}: join writes CSV or Parquet. Name it .csv or .parquet.")
    return extension in (".parquet", ".pq")


class _Joiner:
    def __init__(self, database: Any, how: JoinOptions, options: DataOptions, progress: Progress):
        self._database, self._how, self._progress = database, how, progress
        self._options = options.replace(encode=EncodeOptions())
        self._columns: dict[str, str] = {}  # of the output, each with its expression
        self._events: list[str] = []

    def _one(self, query: str, *values: object) -> Any:
        return self._database.execute(query, values).fetchone()

    def run(
        self, inputs: Sequence[Input], sources: dict[str, list[Input]], as_of: int | None
    ) -> Metrics:
        shown, events = self._load("shown", inputs, None, None), {}
        self._columns = {name: f"nullif(shown.c{n}, '')" for n, name in enumerate(shown.cells)}
        for number, (name, own) in enumerate(sources.items()):
            carried = [column for event, column in assigned(self._how.carry) if event == name]
            events[name] = self._load(f"event{number}", own, carried, shown.times.format)
            self._add_columns(name, f"first_event{number}", carried, shown.name)
        if as_of is None:
            tables = (f"(SELECT max(time) FROM {each.table})" for each in (shown, *events.values()))
            as_of = self._one(f"SELECT greatest({', '.join(tables)})")[0]
        later = self._one("DELETE FROM shown WHERE time > ?", as_of)[0]
        repeats = self._drop_repeats(shown)
        rows, start = self._one("SELECT count(*), min(time) FROM shown")
        if not rows:
            raise DataError("no impression is as old as --as-of.", shown.name)
        found = {"rows": rows, "repeats": repeats, "after_as_of": later}
        matches = {name: self._match(own, shown, start, as_of) for name, own in events.items()}
        return found | {"as_of": shown.times.show(as_of), "events": matches}

    def _add_columns(self, name: str, table: str, carried: Sequence[str], file: str) -> None:
        for column, expression in (
            (name, f"({table}.number IS NOT NULL)::TINYINT"),
            (f"{name}_delay", f"{table}.delay / 1e6"),
            *((f"{name}_{x}", f"nullif({table}.c{n}, '')") for n, x in enumerate(carried)),
        ):
            if column_key(column) in map(column_key, self._columns):
                cause = f"the log would have two columns {quoted(column)}. Rename one."
                raise DataError(cause, file)
            self._columns[column] = expression
        self._events.append(table)

    def _load(
        self, table: str, inputs: Sequence[Input], cells: Sequence[str] | None, form: str | None
    ) -> _Log:
        """Impressions have all their cells. `form` is that of their times."""
        how, options = self._how, self._options
        inputs, name = replayable(inputs, options.resources), name_of(inputs)
        on, time = how.on, how.time or ""
        empty = {"key": pa.string(), "time": pa.int64(), "number": pa.int64()}
        try:
            options, names = self._layout(inputs, cells is not None)
        except NoRowsError:
            if cells is None:
                raise
            names = (*on, time, *cells)
        known = set(map(column_key, names))
        if cells is not None:
            on = (
                how.event_on
                if how.event_on and known.issuperset(map(column_key, how.event_on))
                else on
            )
            time = (
                how.event_time if how.event_time and column_key(how.event_time) in known else time
            )
        places = find_columns(names, ColumnSpec([*on, time, *(cells or ())]), name)
        on, time = tuple(names[places[each]] for each in on), names[places[time]]
        own = [*filter(None, names)] if cells is None else [names[places[x]] for x in cells]
        columns, times = [f"c{n}" for n in range(len(own))], TimeReader(how.time_format, time)
        wanted = ColumnSpec(
            [*dict.fromkeys([*on, time, *own])], layout=names, short_rows=cells is not None
        )
        reader = TableReader(inputs, options, wanted)
        failures: list[BaseException] = []

        def settle(batch: Batch) -> bool:
            nonlocal times
            try:
                if form and times.format and not (times.instants(batch.cells([time])) > BAD).any():
                    times = TimeReader(None, time)  # --time-format was for the impressions
                times.infer_time_format(batch.cells([time]))
            except DataError as error:
                if form is None:
                    raise DataError(
                        error.cause.replace("Leave out --time, or give", "Give"), batch.file
                    ) from None
                times = TimeReader(form, time)
            return times.format is not None

        def arrays(batch: Batch) -> list[Any]:
            instants = times.instants(times.cells_of(batch))
            bad = np.flatnonzero(instants <= BAD)
            batch = batch.without(bad, lambda row: times.explain(batch.cell(time, row)))
            key = pc.binary_join_element_wise(
                *(batch.columns[x] for x in on), text_array(["\x1f"])[0]
            )
            return [key, int_array(np.delete(instants, bad)), *(batch.columns[x] for x in own)]

        def batches() -> Iterator[Any]:
            done = 0
            try:
                for key, instants, *rest in reader.map(arrays, settle):
                    numbers = int_array(np.arange(done, done := done + len(key)))
                    self._progress("reading", done, reader.fraction_read())
                    yield pa.record_batch([key, instants, numbers, *rest], schema=schema)
            except BaseException as error:  # DuckDB would pass on only its text
                if cells is None or not isinstance(error, NoRowsError) or reader.bad_rows.count:
                    failures.append(error)

        schema = pa.schema(empty | dict.fromkeys(columns, pa.string()))
        self._database.register("arriving", pa.RecordBatchReader.from_batches(schema, batches()))
        self._database.execute(
            f"CREATE TABLE {table} AS SELECT * REPLACE (nullif(key, ?) AS key) FROM arriving",
            ["\x1f" * (len(on) - 1)],
        )
        if failures:
            raise failures[0]
        return _Log(table, name, own, times)

    def _layout(
        self, inputs: Sequence[Input], are_events: bool
    ) -> tuple[DataOptions, Sequence[str]]:
        """--columns is for the impressions, and for the events that it fits."""
        how, options = self._how, self._options
        likely = [*how.on, how.time or "", *how.event_on, how.event_time or ""]
        if are_events and options.read.columns:
            with contextlib.suppress(DataError):
                return with_names(inputs, options, likely)[:2]
            options = options.replace(read=options.read.replace(columns=()))
        return with_names(inputs, options, likely)[:2]

    def _drop_repeats(self, shown: _Log) -> int:
        """The earliest row of each key stays. Few keys come twice, and their hashes tell which."""
        keys = {column_key(name) for name in (*self._how.on, self._how.time or "")}
        cells = [f"c{n}" for n, name in enumerate(shown.cells) if column_key(name) not in keys]
        self._database.execute(
            f"""CREATE TABLE repeats AS
            WITH twice AS (
                SELECT hash(key) AS digest FROM shown GROUP BY ALL HAVING count(key) > 1
            ), alike AS (
                SELECT key, time, number, hash(0, {", ".join([*cells, "0"])}) AS cells FROM shown
                WHERE key IS NOT NULL AND hash(key) IN (FROM twice)
            )
            SELECT key, number, cells <> first(cells) OVER own AS differs,
                time = first(time) OVER own AS at_once
            FROM alike WINDOW own AS (PARTITION BY key ORDER BY time, number)
            QUALIFY row_number() OVER own > 1"""
        )
        differing, together, example, most = self._one(
            """SELECT sum(rows)::BIGINT, sum(at_once), arg_max(key, (rows, key)), max(rows) FROM (
                SELECT key, count(*) AS rows, count(*) FILTER (at_once) AS at_once
                FROM repeats WHERE differs GROUP BY key)"""
        )
        if differing:
            rows = self._one("SELECT count(*) FROM shown")[0]
            cause = f"{differing:,} rows share their {few(self._how.on)} with an earlier row, but "
            cause += f"not their other cells, as at {_shown(example)}."
            if most >= _FEWEST_CLASHES:
                raise DataError(f"{cause} If that stands for no key, leave it empty.", shown.name)
            if max(together / 0.01, differing / 0.2) > rows and differing >= _FEWEST_CLASHES:
                raise DataError(
                    f"{cause} Add the column that tells them apart to --on.", shown.name
                )
            log.warning("%s: %s The earliest is kept.", shown.name, cause)
        return int(self._one("DELETE FROM shown WHERE number IN (SELECT number FROM repeats)")[0])

    def _match(self, events: _Log, shown: _Log, start: int, as_of: int) -> Metrics:
        table, within = events.table, self._how.within
        longest = round(1e6 * seconds_in(within)) if within else np.iinfo(np.int64).max
        later = self._one(f"DELETE FROM {table} WHERE time > ?", as_of)[0]
        cells = [f"c{n}" for n in range(len(events.cells))]
        self._database.execute(
            f"""CREATE OR REPLACE TABLE pairs AS
            SELECT event.* EXCLUDE (key), shown.number AS owner, event.time - shown.time AS delay
            FROM {table} AS event LEFT JOIN shown ON event.key = shown.key"""
        )
        firsts = "".join(f", arg_min({x}, (delay, pairs.number)) AS {x}" for x in cells)
        matched = self._one(
            f"""CREATE TABLE first_{table} AS SELECT owner AS number, min(delay) AS delay {firsts}
            FROM pairs WHERE delay BETWEEN 0 AND ? GROUP BY owner""",
            longest,
        )[0]
        rows, strays, older, early, late = self._one(
            """SELECT count(*), count(*) - count(owner),
                count(*) FILTER (owner IS NULL AND time < ?),
                count(*) FILTER (delay < 0), count(*) FILTER (delay > ?) FROM pairs""",
            *(start, longest),
        )
        # Events that are older than all impressions are no sign, unless there are no others.
        telling = rows - older or rows
        if not rows:
            log.warning("%s: it has no event by then, so its label is 0 throughout.", events.name)
        elif rows - strays <= _NEARLY_NONE * telling:
            self._refuse_keys(events, shown, rows - strays, telling)
        elif rows - strays >= _FEWEST_EVENTS and matched <= _NEARLY_NONE * (early + late):
            usual = self._one("SELECT median(delay) / 3.6e9 FROM pairs")[0]
            raise DataError(
                f"its keys match, but its events mostly come {abs(usual):,.2f} hours "
                f"{'after' if usual > 0 else 'before'} their impressions. Check the time zones and "
                "--within.",
                events.name,
            )
        counts = {"rows": rows + later, "matched": matched}
        counts |= {"repeats": rows - strays - early - late - matched, "no_impression": strays}
        return counts | {"before": early, "too_late": late, "after_as_of": later}

    def _refuse_keys(self, events: _Log, shown: _Log, matched: int, rows: int) -> None:
        theirs, ours = (self._one(f"SELECT min(key) FROM {x.table}")[0] for x in (events, shown))
        cause = f"only {matched:,} of its events have an impression's key. They look like "
        cause += f"{_shown(theirs)}, and those of {shown.name} like {_shown(ours)}."
        for words, plain in _SPELLINGS.items():
            query = (
                f"SELECT count(*) FROM {events.table} WHERE {plain} IN (SELECT {plain} FROM shown)"
            )
            if self._one(query)[0] > max(rows / 2, matched):
                raise DataError(f"{cause} They differ in {words}.", events.name)
        if rows >= _FEWEST_EVENTS:
            raise DataError(f"{cause} Check --on, and that both are of the same days.", events.name)
        log.warning("%s: %s", events.name, cause)

    def write(self, path: str, is_parquet: bool) -> None:
        def spelled(expression: str) -> str:
            is_delay = expression.endswith("/ 1e6") and not is_parquet
            return rf"regexp_replace(({expression})::TEXT, '\.0$', '')" if is_delay else expression

        names = (name.replace('"', '""') for name in self._columns)
        pairs = zip(map(spelled, self._columns.values()), names, strict=True)
        joins = "".join(f" LEFT JOIN {x} ON {x}.number = shown.number" for x in self._events)
        self._progress("writing", 0, None)
        columns = ", ".join(f'{own} AS "{name}"' for own, name in pairs)
        self._database.execute(
            f"""COPY (SELECT {columns} FROM shown {joins} ORDER BY shown.time, shown.number)
            TO ? (FORMAT {"parquet" if is_parquet else "csv"})""",
            [path],
        )


def _shown(key: str | None) -> str:
    return quoted((key or "").replace("\x1f", ","))
