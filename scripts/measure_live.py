"""What --live is worth and what it costs.

python scripts/measure_live.py news ebnerd.csv.gz         # against features made by hand
python scripts/measure_live.py harm LOG [run's flags]     # with --live and without
python scripts/measure_live.py speed                      # on synthetic days
"""

import json
import subprocess
import sys
import tempfile
import time
import timeit
import urllib.request
from pathlib import Path

from bench.processes import ctrlr, python, run

_FLAGS = ("--label", "click", "--time", "time", "--numeric", "price")
_LIVE = ("--live", "1m", "--recent", "ad", "--recent", "user,ad")


def figures(folder: Path, *arguments: object) -> str:
    done = run(ctrlr("run", *arguments, "-o", folder, "--force", "--json"))
    gauc = f"GAUC {done.json['gauc']:.4f}, " if "gauc" in done.json else ""
    followed = done.json["run"]["options"]["encode"].get("recent", "nothing")
    return f"{gauc}log loss {done.json['log_loss']:.5f}, {done.seconds:.0f} s, follows {followed}"


def news(folder: Path, log: str) -> None:
    auto = ("--model", "auto", "--metric", "gauc")
    for flags in ((), *(("--live", x) for x in ("1h", "10m", "1m")), ("--live", "1m", *auto)):
        print(*flags, figures(folder, log, "--group", "impression_id", *flags))
    print(run(python(Path(__file__).parent / "bench/by_hand.py", folder / "parts", 60)).output)


def harm(folder: Path, *arguments: str) -> None:
    for flags in ((), ("--live", "1m")):
        print(*flags, figures(folder / str(len(flags)), *arguments, *flags))


def days(folder: Path, rows: str) -> None:
    """Ten days, with a user for each five rows. It runs apart, so that its memory does too."""
    import numpy as np
    from bench.days import Market, write

    market = Market(0, int(rows) // 9, users=int(rows) // 5)
    for day in range(10):
        log = market.next_day()
        seconds = np.linspace(0, 86_399, len(log["click"])).astype(int)
        write(str(folder / f"{day}.csv"), log | {"time": 1_736_121_600 + 86_400 * day + seconds})


def speed(folder: Path) -> None:
    for rows in (1_000_000, 10_000_000):
        (logs := folder / str(rows)).mkdir()
        run([sys.executable, __file__, "days", rows, logs])
        for name, flags in (("plain", ()), ("live", _LIVE), ("picked", _LIVE[:2])):
            line = ctrlr("train", logs, *_FLAGS, *flags, "--epochs", 1, "--hash-bits", 20, "--json")
            done = run([*line, "-o", folder / name])
            rate, peak = done.json["rows"] / done.seconds, done.peak_bytes / 1e6
            print(f"{name}, {done.json['rows']:,} rows: {rate:,.0f} rows/s, {peak:.0f} MB")
    _serving(folder, logs / "9.csv")


def _serving(folder: Path, log: Path) -> None:
    from pyarrow import csv

    import ctrlr as api

    events = csv.read_csv(log)[-100_000:].to_pylist()
    end, own = events[-1]["time"], ("ad", "campaign", "price")
    context = {name: x for name, x in events[-1].items() if name not in own} | {"time": end + 90}
    candidates = [{name: row[name] for name in own} for row in events[:100]]
    for name in ("plain", "live"):
        (rank := api.load(folder / name).rank)(context, candidates)
        best = min(timeit.repeat(lambda rank=rank: rank(context, candidates), number=200)) / 200
        print(f"{name}: rank of 100 takes {1e6 * best:.0f} µs")
    line = python("-m", "ctrlr", "serve", folder / "live", "--port", 0, "--json")
    with subprocess.Popen(list(map(str, line)), stdout=subprocess.PIPE, text=True) as server:
        url = next(x for x in server.stdout if '"url"' in x).split('"url": "')[1].split('"')[0]
        for size in (10, 100, 1000):
            later = [row | {"time": end + size + n // 1000} for n, row in enumerate(events)]
            bodies = [json.dumps({"rows": later[n * size :][:size]}).encode() for n in range(100)]
            start = time.perf_counter()
            for body in bodies:
                urllib.request.urlopen(f"{url}/events", body).close()
            print(f"/events of {size}: {100 * size / (time.perf_counter() - start):,.0f} rows/s")
        server.terminate()


if __name__ == "__main__":
    task, *given = sys.argv[1:] or ["help"]
    if task == "days":
        days(Path(given[1]), given[0])
    elif task in ("news", "harm", "speed"):
        with tempfile.TemporaryDirectory() as name:
            globals()[task](Path(name), *given)
    else:
        sys.exit(__doc__)
