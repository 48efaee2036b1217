"""Train on shards and on one machine, and print the tables of docs/scale.md.

    ctrlr synth --rows 4000000 --format libsvm -o train.svm
    ctrlr synth --rows 400000 --format libsvm --seed 1 -o test.svm
    python scripts/measure_cluster.py train.svm test.svm

The cluster is on this machine and listens on 127.0.0.1 only. Keep the machine quiet meanwhile.
"""

import argparse
import itertools
import logging
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

from bench.results import environment, markdown_table, megabytes
from distributed import Client, LocalCluster, get_task_stream

from ctrlr import Model
from ctrlr.config.train import FitOptions
from ctrlr.distributed.online import round_count
from ctrlr.distributed.slices import ParameterSlice
from ctrlr.io.inputs import find_inputs
from ctrlr.training.callbacks import Callback
from ctrlr.workflows.train import train

MACHINES, ROWS, NETWORK_BYTES_PER_SECOND = 32, 4_000_000_000, 10e9 / 8


def held_out_loss(model, path):
    return Model(model).evaluate(path)["log_loss"]


def measure(client, path, given):
    """Train, and return the model, the epochs' seconds, and bytes and seconds by kind of task."""
    sizes, seconds, epochs, slice_of = defaultdict(int), defaultdict(float), [], ParameterSlice.of

    timer = Callback()
    timer.on_epoch = epochs.append

    def counted(parameters, slots):
        part = slice_of(parameters, slots)
        sizes["sent"] += part.table.nbytes
        sizes["features"] += len(slots)
        return part

    with get_task_stream(client) as stream, mock.patch.object(ParameterSlice, "of", counted):
        model = train(find_inputs([path]), FitOptions.parse(given), callbacks=[timer])
    for task in stream.data:
        kind = task["key"].rpartition("-")[0]
        sizes[kind] += task["nbytes"]
        computing = (span for span in task["startstops"] if span["action"] == "compute")
        seconds[kind] += sum(span["stop"] - span["start"] for span in computing)
    return model, sum(epoch["seconds"] for epoch in epochs), sizes, seconds


def warm_up(client, path, given):
    """So that neither imports nor compiling are timed."""
    with tempfile.TemporaryDirectory() as folder, open(path, "rb") as file:
        few = Path(folder, "few.svm")
        few.write_bytes(b"".join(itertools.islice(file, 256 * given["shards"])))
        measure(client, few, given)


def report(model, wall, sizes, seconds, workers, shards):
    rows, passes = model.history.rows, len(model.history.epochs)
    merges = passes * round_count(rows // shards)
    learning = seconds["learn"] + seconds["touched_ids"]
    # All of a round's time that the workers do not spend on rows.
    per_merge = (wall - learning / workers) / merges
    # Each task's result counts, though some stay on their worker.
    by_client = (sizes["sent"] + sizes["touched_ids"]) / merges
    by_tree = (sizes["learn"] + sizes["merge"]) / merges
    touched = sizes["features"] / merges / shards

    big_merges = round_count(ROWS // MACHINES)
    growth = MACHINES * model.feature_count / (shards * touched)
    read_rate, learn_rate = rows / seconds["findings_of"], passes * rows / learning
    big_merge = growth * (per_merge + by_client / NETWORK_BYTES_PER_SECOND)
    reading, learning = (ROWS / MACHINES / rate for rate in (read_rate, learn_rate))
    total = reading + learning + big_merges * big_merge
    figures = {
        "rows, shards": (f"{rows:,}, {shards}", f"{ROWS:,}, {MACHINES}"),
        "merges in a pass": (f"{merges // passes}", f"{big_merges}"),
        "features a shard touches in a round": (f"{touched:,.0f}", f"{model.feature_count:,}"),
        "a merge: weights and indices": (megabytes(by_client), megabytes(by_client * growth)),
        "a merge: results up the tree": (megabytes(by_tree), megabytes(by_tree * growth)),
        "a merge: time": (f"{per_merge:.2f} s", f"{big_merge:.0f} s"),
        "reading, on one core": (f"{read_rate:,.0f} rows/s", f"{reading:,.0f} s"),
        "learning, on one core": (f"{learn_rate:,.0f} rows/s", f"{learning:,.0f} s"),
        "reading and one pass": ("", f"{total / 60:,.0f} minutes"),
    }
    lines = [[name, *pair] for name, pair in figures.items()]
    print(markdown_table(["", "measured", "projected"], lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--workers", type=int, default=2, help="at most one for each core")
    parser.add_argument("--shards", type=int, default=8)
    parser.add_argument("--model", choices=["linear", "fm"], default="linear")
    arguments = parser.parse_args()

    given = {"model": arguments.model}
    alone = train(find_inputs([arguments.train]), FitOptions.parse(given))
    losses = [["one machine, 1 pass", f"{held_out_loss(alone, arguments.test):.4f}"]]
    with (
        LocalCluster(
            n_workers=arguments.workers,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster) as client,
    ):
        given |= {"scheduler": cluster.scheduler_address, "shards": arguments.shards}
        warm_up(client, arguments.train, given)
        for passes in (1, 2):
            model, *costs = measure(client, arguments.train, {**given, "epochs": passes})
            name = f"{arguments.shards} shards, {passes} pass{'es' * (passes > 1)}"
            losses.append([name, f"{held_out_loss(model, arguments.test):.4f}"])
    print(environment(), markdown_table(["run", "held-out log loss"], losses), sep="\n\n")
    report(model, *costs, arguments.workers, arguments.shards)


if __name__ == "__main__":
    main()
