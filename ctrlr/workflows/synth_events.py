"""Synthetic logs as an ad server writes them: impressions, clicks and sales apart, and its ads."""

import numpy as np
import pyarrow as pa
import pyarrow.csv

from ctrlr.config.preparing import SynthOptions
from ctrlr.errors import UsageError
from ctrlr.metrics.results import sigmoid
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.files import atomic_folder
from ctrlr.runtime.outputs import Guard, OutputKind, mark_for, mark_path

_START, _DAY, _DAYS = 1_736_121_600, 86_400, 14
_MOST_ROWS = 50_000_000  # they are made in memory
_SIZES = {"campaign": 30, "topic": 20, "site": 200, "device": 4}
_ADS, _RUNNING = 2000, 150
_EVENTS = OutputKind("a synthetic log of events", lambda path: False)


def write_events(output: str, guard: Guard, options: SynthOptions) -> dict[str, int]:
    """Returns the rows of each file."""
    if options.rows > _MOST_ROWS:
        raise UsageError(f"--format events writes {_MOST_ROWS:,} rows at most.")
    logs = {f"{name}.csv": pa.table(columns) for name, columns in event_logs(options).items()}
    with atomic_folder(output, None) as folder:
        for name, table in logs.items():
            guard.check(folder.target(name), _EVENTS)
            style = pa.csv.WriteOptions(quoting_style="none", include_header=False)
            with open(path := folder.staged(name), "wb") as file:
                file.write(",".join(table.column_names).encode() + b"\n")
                pa.csv.write_csv(table, file, style)
            folder.write(mark_path(name), mark_for(path, _EVENTS))
    return {name: len(table) for name, table in logs.items()}


def event_logs(options: SynthOptions, days: int = _DAYS) -> dict[str, dict[str, Array]]:
    """Ads run for about a day. A campaign's sales take from two hours to a week, on average.
    Events are those known after that many days."""
    truth, random = (
        np.random.default_rng([x, n]) for n, x in enumerate((options.truth_seed, options.seed))
    )
    rows = options.rows
    ads = {x: truth.integers(_SIZES[x], size=_ADS) for x in ("campaign", "topic")}
    seconds = np.sort(random.integers(_DAYS * _DAY, size=rows))
    ad = seconds * (_ADS - _RUNNING) // (_DAYS * _DAY) + random.integers(_RUNNING, size=rows)
    own = {x: (_SIZES[x] * random.random(rows) ** 2).astype(int) for x in ("site", "device")}
    values = own | {name: each[ad] for name, each in ads.items()}

    def effects(spread: float) -> Array:
        terms = (truth.normal(0, spread, _SIZES[x])[each] for x, each in values.items())
        return np.asarray(sum(terms))

    clicks = np.flatnonzero(random.random(rows) < sigmoid(effects(0.5) - 2))
    sales = clicks[random.random(len(clicks)) < sigmoid(effects(0.5) - 1.3)[clicks]]
    amounts = np.exp(random.normal(3.5 + effects(0.3)[sales], 0.5)).round(2)
    means = 7200 * 84 ** truth.random(_SIZES["campaign"])
    clicked_at = seconds + random.integers(1, 30, rows)
    sold_at = clicked_at[sales] + random.exponential(means[values["campaign"][sales]]).astype(int)
    clicks = np.sort(np.append(clicks, clicks[::20]))  # some are logged twice
    clicks, known = clicks[clicked_at[clicks] < days * _DAY], sold_at < days * _DAY
    request = 10**9 + random.permutation(rows)

    def named(columns: dict[str, Array]) -> dict[str, Array]:
        return {name: np.char.add(name[0], each.astype(str)) for name, each in columns.items()}

    return {
        "impressions": {"request": request, "time": _START + seconds, **named({"ad": ad, **own})},
        "clicks": {"request": request[clicks], "time": _START + clicked_at[clicks]},
        "sales": {
            "request": request[sales[known]],
            "time": _START + sold_at[known],
            "amount": amounts[known],
        },
        "ads": named({"ad": np.arange(_ADS), **ads}),
    }
