"""From events to a bid: what each step costs and is worth.

python scripts/measure_events.py join [ROWS]     # against the same SQL by hand
python scripts/measure_events.py delay           # against the final labels, on synthetic events
python scripts/measure_events.py criteo LOG      # Criteo Sponsored Search, as of five dates
python scripts/measure_events.py kuairand FOLDER # side tables, and three labels at once
"""

import functools
import json
import logging
import subprocess
import sys
import tempfile
import timeit
import urllib.request
from pathlib import Path

from bench.processes import ctrlr, python, run

_DAY = 86_400
_BY_HAND = """
import duckdb, sys
duckdb.execute(f'''SET memory_limit = '1GiB'; SET temp_directory = '{sys.argv[1]}/spill';
SET file_search_path = '{sys.argv[1]}';
COPY (
  WITH shown AS (SELECT DISTINCT ON (request) * FROM read_csv('impressions.csv',
    types = {{'request': 'TEXT'}}) ORDER BY time),
  clicks AS (SELECT request, min(time) AS time FROM read_csv('clicks.csv',
    types = {{'request': 'TEXT'}}) GROUP BY ALL),
  sales AS (SELECT request, min(time) AS time FROM read_csv('sales.csv',
    types = {{'request': 'TEXT'}}) GROUP BY ALL)
  SELECT shown.*,
    (clicks.time IS NOT NULL)::INT AS click, clicks.time - shown.time AS click_delay,
    (sales.time IS NOT NULL)::INT AS sale, sales.time - shown.time AS sale_delay
  FROM shown LEFT JOIN clicks USING (request) LEFT JOIN sales USING (request) ORDER BY shown.time
) TO '{sys.argv[1]}/by_hand.csv' ''')
"""


def _join_line(folder: Path) -> list[object]:
    events = (f"--event={name}={folder}/{name}s.csv" for name in ("click", "sale"))
    keys = "--on", "request", "--time", "time", "--carry", "sale=amount"
    return [*ctrlr("join", folder / "impressions.csv", *keys, *events, "-o", folder / "log.csv")]


def join(folder: Path, rows: str = "20000000") -> None:
    run(ctrlr("synth", "--format", "events", "--rows", rows, "-o", folder))
    for name, line in [("ctrlr", _join_line(folder)), ("SQL", python("-c", _BY_HAND, folder))] * 2:
        done = run(line)
        print(f"{name}: {done.seconds:.1f} s, {done.peak_bytes / 1e6:.0f} MB")


def _fits(log, as_of: int, label: str, delay: str, **options) -> dict:
    """Each way to treat the labels that have not come."""
    import ctrlr as api

    fit, time = functools.partial(api.fit, label=label, **options), log[options["time"]]
    past = log[time <= as_of].drop(columns=delay)
    known = past[label] * (time + log[delay].fillna(0) <= as_of)[past.index]
    return {
        "final labels": fit(past),
        "--delay": fit(log, delay=delay, as_of=as_of),
        "ignoring it": fit(past.assign(**{label: known})),
        "waiting a week": fit(past.assign(**{label: known})[time[past.index] <= as_of - 7 * _DAY]),
    }


def _tell(name: object, models: dict, test) -> None:
    found = {key: model.evaluate(test) for key, model in models.items()}
    cells = (
        f"{x}: {y['log_loss']:.4f} ({y['predicted_over_actual']:.2f})" for x, y in found.items()
    )
    print(name, *cells, sep=" | ")


def delay(folder: Path) -> None:
    import pandas as pd

    import ctrlr as api
    from ctrlr.config.preparing import SynthOptions
    from ctrlr.workflows.synth_events import event_logs

    for seed in range(5):
        logs = event_logs(SynthOptions(rows=1_400_000, seed=seed, truth_seed=seed), days=1000)
        for name, columns in logs.items():
            pd.DataFrame(columns).to_csv(folder / f"{name}.csv", index=False)
        run(_join_line(folder))
        log = pd.read_csv(folder / "log.csv", usecols=[1, 2, 3, 4, 7, 8])
        end, options = log.time.max() - _DAY, {"time": "time", "lookup": {"ad": folder / "ads.csv"}}
        models = _fits(log, end, "sale", "sale_delay", **options)
        start = options | {"label": "sale", "delay": "sale_delay"}
        for night in range(end - 12 * _DAY, end + 1, _DAY):
            models["nightly"] = api.fit(log[log.time > night - 7 * _DAY], as_of=night, **start)
            start = {"resume": models["nightly"]}
        _tell(seed, models, log[log.time > end].drop(columns="sale_delay"))


def criteo(_: Path, path: str) -> None:
    """Each model is judged on the next week's final labels."""
    import numpy as np
    import pandas as pd

    import ctrlr as api

    amount, late, time = "SalesAmountInEuro", "time_delay_for_conversion", "click_timestamp"
    log = pd.read_csv(path, index_col=0).drop(columns="product_price").reset_index(drop=True)
    options = {"time": time, "numeric": ["nb_clicks_1week"]}
    for day in (14, 17, 20, 23, 26):
        as_of = int(log[time].min()) + day * _DAY
        test = log[log[time].between(as_of + 1, as_of + 7 * _DAY)].drop(columns=late)
        _tell(day, _fits(log, as_of, "Sale", late, outcomes=[amount], **options), test)
        model = api.fit(log, label="Sale", delay=late, value=amount, as_of=as_of, **options)
        worth, expected = test[amount].clip(0), model.predict(test)[:, 1]
        usual = log[amount][log[time] <= as_of].clip(0).mean()  # with hindsight
        ours, constant = (np.mean((worth - x) ** 2) ** 0.5 for x in (expected, usual))
        print(f"  RMSE {ours:.2f}, a constant's {constant:.2f}; the least is {expected.min():.2f}")


def kuairand(folder: Path, source: str) -> None:
    import pandas as pd

    log = Path(source, "kuairand.csv.gz")
    paths = {f"{x}_id": Path(source, f"kuairand_{x}s.csv.gz") for x in ("user", "video")}
    tables = {key: pd.read_csv(x, dtype=str, na_filter=False) for key, x in paths.items()}
    whole = functools.reduce(pd.merge, tables.values(), pd.read_csv(log, dtype=str))
    whole.to_csv(folder / "by_hand.csv", index=False)
    flags = [f"--lookup={key}={path}" for key, path in paths.items()]
    for name, *line in (
        ("by hand", folder / "by_hand.csv"),
        ("lookup", log, *flags),
        ("auto", log, *flags, "--model", "auto"),
    ):
        found = run(ctrlr("run", *line, "-o", folder / name, "--json")).json
        print(f"{name}: log loss {found['log_loss']:.5f}")
    context = {x: y for x, y in whole.iloc[0].items() if not any(x in t for t in tables.values())}
    videos = [{"video_id": int(x)} for x in tables["video_id"].video_id]
    body = json.dumps({"context": context | {"user_id": 712}, "candidates": videos}).encode()
    for name in ("lookup", "auto"):
        line = python("-m", "ctrlr", "serve", folder / name / "model.ctrlr", "--port", 0)
        with subprocess.Popen(list(map(str, line)), stdout=subprocess.PIPE, text=True) as server:
            ask = functools.partial(
                urllib.request.urlopen, server.stdout.readline().split()[-1] + "/score", body
            )
            seconds = sorted(timeit.repeat(lambda ask=ask: ask().read(), number=1, repeat=21))[10]
            print(f"{name}: {len(videos):,} videos in {1000 * seconds:.1f} ms")
            server.terminate()
    labels, parts = ("is_click", "long_view", "is_like"), folder / "lookup/parts"
    others = "--time", "time_ms", "--outcomes", "is_*,long_view,*_time,play_time_ms", *flags
    for chosen in (*labels, ",".join(labels)):
        line = ctrlr("train", parts / "train.csv", "--labels", chosen, *others, "-o", folder / "m")
        seconds = min(run(line).seconds for _ in range(3))
        found = run(ctrlr("eval", folder / "m", parts / "test.csv", "--json")).json
        losses = (f"{x['log_loss']:.5f}" for x in found.get("labels", {"": found}).values())
        print(f"{chosen}: {seconds:.2f} s, log loss", *losses)


if __name__ == "__main__":
    task, *given = sys.argv[1:] or ["help"]
    if task not in ("join", "delay", "criteo", "kuairand"):
        sys.exit(__doc__)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        globals()[task](Path(name), *given)
