"""`ctrlr run`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import click

from ctrlr.cli import eval as eval_command
from ctrlr.cli import split as split_command
from ctrlr.cli.command import Call, command, load_command, output_option
from ctrlr.cli.console import to_json
from ctrlr.cli.train import EpochPrinter
from ctrlr.config.cluster import ClusterOptions
from ctrlr.config.common import ReadOptions, Resources
from ctrlr.config.encode import DataOptions, EncodeOptions, SamplingOptions
from ctrlr.config.eval import EvalOptions
from ctrlr.config.files import Config, load_config
from ctrlr.config.options import options_of
from ctrlr.config.split import SplitOptions
from ctrlr.config.train import FitOptions, RunOptions, TrainOptions
from ctrlr.errors import UsageError

_READING = (ReadOptions, Resources)
_TRAINING = (EncodeOptions, SamplingOptions, TrainOptions, RunOptions)
_UNUSED = ("no_labels", "checkpoint_every")


@command(
    "run",
    SplitOptions,
    *_TRAINING,
    EvalOptions,
    *_READING,
    without=_UNUSED,
    examples="""
    ctrlr run demo data/demo.csv.gz -o out/
    ctrlr run criteo 'days/day_*.gz' --model fm --keep-negatives 0.1 -o out/
    ctrlr run my-log.toml clicks.parquet --by site -o out/
    """,
)
@click.argument("config_name", metavar="CONFIG")
@click.argument("data", nargs=-1)
@output_option("DIR", "The folder for model.ctrlr, metrics.json, report.html and parts/.")
def main(call: Call, config_name: str, data: tuple[str, ...], output: str) -> None:
    """Split a log in time, encode it, train, and judge the model on the newest rows.

    CONFIG is a TOML file with a table for each step, or one of avazu, criteo, demo and ipinyou.
    A flag wins over it, in every step that takes that flag.
    """
    config = load_config(config_name)
    everywhere = config.values("run", {"data", *main.config_keys()})
    data = data or _paths(everywhere.get("data", ()), config)
    everywhere |= call.values
    splitting, training, judging = (
        _layered(config, tables, everywhere)
        for tables in (("encode", "split"), ("encode", "train"), ("eval",))
    )
    # How the log is read must be the same in every step, whichever table says it.
    told = _layered(config, ("split",), everywhere) | training
    reading = {name: told[name] for name in options_of(*_READING) if name in told}

    from ctrlr.io.inputs import find_inputs
    from ctrlr.runtime.files import atomic_output
    from ctrlr.workflows import run as pipeline

    steps = pipeline.RunSteps(
        SplitOptions.parse(splitting),
        DataOptions.parse(reading | splitting),
        FitOptions.parse(reading | training).replace(cluster=ClusterOptions()),
        EvalOptions.parse(judging),
        DataOptions.parse(reading | judging),
    )
    console = call.console
    with console.progress() as progress:
        outcome = pipeline.run_pipeline(
            find_inputs(data),
            output,
            steps,
            progress,
            on_split=lambda summary: console.say(split_command.describe(summary) + "\n"),
            callbacks=[EpochPrinter(console)],
        )
    metrics = outcome.evaluation.metrics
    with atomic_output(os.path.join(output, pipeline.METRICS)) as file:
        file.write(to_json(metrics).encode() + b"\n")
    written = [pipeline.MODEL, pipeline.METRICS, *[pipeline.REPORT] * outcome.reported]
    console.say(
        f"\nOn the test part, as of epoch {outcome.model.history.best_epoch}:\n"
        f"{eval_command.describe(metrics)}\n\n"
        f"Wrote {', '.join(os.path.join(output, name) for name in written)}."
    )
    console.json(metrics)


def _paths(value: Any, config: Config) -> tuple[str, ...]:
    paths = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not paths or not all(isinstance(path, str) for path in paths):
        raise UsageError(f"Name the log after {config.name}, or list it as `data` under [run].")
    return paths


def _layered(
    config: Config, tables: Sequence[str], everywhere: Mapping[str, Any]
) -> dict[str, Any]:
    """Later tables win, and `everywhere` over them all."""
    layers = [config.values(table, load_command(table).config_keys()) for table in tables]
    values: dict[str, Any] = {}
    for layer in (*layers, everywhere):
        if "time" in layer and layer["time"] != values.get("time"):
            values.pop("time_format", None)  # it was that of another column
        values |= {name: value for name, value in layer.items() if name not in _UNUSED}
    return values
