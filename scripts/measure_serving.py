"""Measure `score`, `rank` and `ctrlr serve` on synthetic rows with Criteo's 39 columns.

  python scripts/measure_serving.py                 # all: about 4 minutes
  python scripts/measure_serving.py calls http      # some
  python scripts/measure_serving.py --scale 0.1     # a tenth of the rows, time and requests

It needs Linux, wrk, the `serve` extra and the `benchmark` group. Servers listen on 127.0.0.1 only.
"""

import argparse
import hashlib
import itertools
import json
import shutil
import statistics
import time
from pathlib import Path

from bench.load import started
from bench.peers import CRITEO_COLUMNS, CRITEO_COUNTS
from bench.processes import Failed, ctrlr, python
from bench.results import environment, markdown_table, megabytes
from bench.workspace import Workspace

from ctrlr import load

ROUNDS, CONNECTIONS = 5, 32
OWN_COLUMNS = CRITEO_COLUMNS[-5:]
TRAININGS = {
    "linear": [],
    "fm": ["--model", "fm", "--factors", 8],
    "large": ["--model", "fm", "--factors", 64, "--factor-lr", 0.02, "--factor-l2-sum", 1],
}
# VW's nearest to an FM: a low-rank product of every pair of features.
VW_FLAGS = {"linear": "", "fm": "--lrq ff8"}


class Setting:
    def __init__(self, folder, scale):
        self.work, self.scale = Workspace(folder), scale
        self.rows = self.read(self.work.synth(self.scaled(10_000), "criteo", seed=1))[1]

    def scaled(self, count):
        return max(100, round(count * self.scale))

    def read(self, log):
        """Labels, and rows as a bidder has them: counts are numbers, and an empty cell is None."""
        lines = [line.split("\t") for line in log.read_text().splitlines()]
        kinds = [int] * CRITEO_COUNTS + [str] * (len(CRITEO_COLUMNS) - CRITEO_COUNTS)
        return [int(line[0]) for line in lines], [
            {
                name: kind(cell) if cell else None
                for name, kind, cell in zip(CRITEO_COLUMNS, kinds, line[1:], strict=True)
            }
            for line in lines
        ]

    def export(self, kind, rows=200_000):
        log = self.work.synth(self.scaled(rows), "criteo")
        flags = [log, "--config", "criteo", "--epochs", 1, *TRAININGS[kind]]
        model = self.work.derived(log, f".{kind}", lambda path: ctrlr("train", *flags, "-o", path))
        return self.work.derived(model, ".ctrlr", lambda path: ctrlr("export", model, "-o", path))

    def auctions(self):
        own = [{name: row[name] for name in OWN_COLUMNS} for row in self.rows]
        return [
            ({name: row[name] for name in row if name not in OWN_COLUMNS}, own[first : first + 100])
            for first, row in zip(range(0, len(own) - 99, 100), self.rows, strict=False)
        ]

    def bodies(self, ranked=False):
        requests = [{"rows": [row]} for row in self.rows]
        if ranked:
            requests = [{"context": each, "candidates": own} for each, own in self.auctions()]
        path = self.work.scratch / f"bodies-{ranked}.jsonl"
        path.write_text("".join(json.dumps(request) + "\n" for request in requests))
        return path


def serving(model, *flags):
    return started(python("-m", "ctrlr", "serve", model, "--port", 0, *flags))


def microseconds(*contestants):
    """Processor time for each input, of functions that take turns. The first round warms up."""

    def turn(function, inputs):
        start = time.process_time()
        for each in inputs:
            function(each)
        return (time.process_time() - start) / len(inputs) * 1e6

    rounds = [[turn(*contestant) for contestant in contestants] for _ in range(1 + ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def vw_line(row):
    return "|f " + " ".join([f"{name}={value}" for name, value in row.items() if value is not None])


def calls_of(setting, kind):
    import vowpalwabbit

    model, auctions = load(setting.export(kind)), setting.auctions()
    stored = setting.work.scratch / "model.vw"
    learner = vowpalwabbit.Workspace(
        f"--quiet -b 22 --loss_function logistic --link logistic {VW_FLAGS[kind]} -f {stored}"
    )
    log = setting.work.synth(setting.scaled(10_000), "criteo")
    for label, row in zip(*setting.read(log), strict=True):
        learner.learn(f"{2 * label - 1} {vw_line(row)}")
    learner.finish()
    peer = vowpalwabbit.Workspace(f"--quiet -t -i {stored}")
    whole = [[context | own for own in candidates] for context, candidates in auctions]
    score, predict, rank, scores = microseconds(
        (model.score, setting.rows),
        (lambda row: peer.predict(vw_line(row)), setting.rows),
        (lambda auction: model.rank(*auction), auctions),
        (lambda rows: list(map(model.score, rows)), whole),
    )
    against_vw = f"{score:.1f} µs", f"{predict:.1f} µs", f"{predict / score:.1f}×"
    return [kind, *against_vw, f"{rank:.0f} µs", f"{scores:.0f} µs", f"{scores / rank:.1f}×"]


def calls(setting):
    header = ["model", "score", "VW's predict", "ratio", "rank of 100", "100 scores", "ratio"]
    return markdown_table(header, [calls_of(setting, kind) for kind in VW_FLAGS])


def http(setting):
    """One worker. The servers take turns, and each figure is the median of its rounds."""

    def turn(service, bodies, connections):
        with service.under_load(bodies, connections) as found:
            time.sleep(max(0.5, 2 * setting.scale))
        if found["failed"]:
            raise Failed(f"{found['failed']} requests failed.")
        return found

    with (
        started(python(Path(__file__).parent / "bench" / "empty_server.py")) as empty,
        serving(setting.export("linear")) as linear,
        serving(setting.export("fm")) as fm,
    ):
        services, table = {"empty": empty, "linear": linear, "fm": fm}, []
        for ranked, connections in ((False, CONNECTIONS), (False, 1), (True, CONNECTIONS)):
            bodies = setting.bodies(ranked)
            rounds = [
                {name: turn(service, bodies, connections) for name, service in services.items()}
                for _ in range(ROUNDS if not table else 3)
            ]
            for name in services:
                rate, cpu, p50, p99 = (
                    statistics.median(each[name][key] for each in rounds)
                    for key in ("rate", "cpu", "p50", "p99")
                )
                share = statistics.median(
                    each[name]["rate"] / each["empty"]["rate"] for each in rounds
                )
                work = "100 candidates" if ranked else "a row", name, str(connections)
                speed = f"{rate:,.0f}", f"{share:.0%}", f"{cpu * 1e6:.0f} µs"
                table.append([*work, *speed, f"{p50:.2f} ms", f"{p99:.2f} ms"])
    header = ["request", "handler", "connections", "a second", "of empty", "CPU", "p50", "p99"]
    return markdown_table(header, table, left=2)


def wait_for(service, path, text):
    deadline = time.monotonic() + 120
    while text not in service.get(path):
        if time.monotonic() > deadline:
            raise Failed(f"{path} never showed {text}.")
        time.sleep(0.05)


def swaps(setting):
    """20 good files, by rename and in place in turn, and a damaged one before every other."""
    contents = [setting.export(kind).read_bytes() for kind in ("fm", "linear")]
    live, beside = setting.work.scratch / "live.ctrlr", setting.work.scratch / "next.ctrlr"
    live.write_bytes(contents[1])
    with serving(live) as service, service.under_load(setting.bodies(), CONNECTIONS) as found:
        for number, content in zip(range(20), itertools.cycle(contents)):
            if number % 2:
                live.write_bytes(content[:-1] if number % 4 == 1 else content[:-64] + b"\xff" * 64)
                wait_for(service, "/metrics", f'"refused"}} {number // 2 + 1}.0')
            written = beside if number % 4 < 2 else live
            written.write_bytes(content)
            written.replace(live)
            wait_for(service, "/health", hashlib.sha256(content).hexdigest()[:16])
            if number in (1, 19):
                time.sleep(0.5)
                found[f"pss after {number + 1}"] = service.pss()
    return (
        f"Over 20 swaps and 10 damaged files, {found['failed']} of {found['requests']:,} requests "
        f"failed; p99 {found['p99']:.1f} ms. PSS after 2 swaps {megabytes(found['pss after 2'])}, "
        f"after 20 {megabytes(found['pss after 20'])}.\n"
    )


def endurance(setting):
    requests, sizes, bodies = 0, [], setting.bodies()
    with serving(setting.export("fm")) as service:
        while requests < setting.scaled(1_000_000):
            with service.under_load(bodies, CONNECTIONS) as found:
                time.sleep(2)
            requests += found["requests"] - found["failed"]
            sizes.append(service.pss() / 1e6)
    return (
        f"Over {requests:,} requests PSS went from {sizes[0]:.1f} MB, after 2 s, to "
        f"{sizes[-1]:.1f} MB, and was {max(sizes):.1f} MB at most.\n"
    )


def sharing(setting):
    sizes, large = [], setting.export("large", 420_000)
    for model in (setting.export("large", 0), large):
        with serving(model, "--workers", 4) as service:
            with service.under_load(setting.bodies(), CONNECTIONS):
                time.sleep(3)
            sizes.append(service.pss())
    size = large.stat().st_size
    return (
        f"Four workers and their supervisor take {megabytes(sizes[0])} (PSS) with a tiny model, "
        f"and {megabytes(sizes[1])} with one of {megabytes(size)}: "
        f"{(sizes[1] - sizes[0]) / size:.2f} times its size more.\n"
    )


def main():
    parts = {part.__name__: part for part in (calls, http, swaps, endurance, sharing)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(parts))
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--work", type=Path, default=Path("bench"), help="default: bench")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(parts):
        parser.error(f"no part {min(unknown)!r}: choose from {', '.join(parts)}")
    setting = Setting(arguments.work, arguments.scale)
    for name in arguments.names or parts:
        print(parts[name](setting), flush=True)
    shutil.rmtree(setting.work.scratch)
    print(f"Measured on {environment()}.")


if __name__ == "__main__":
    main()
