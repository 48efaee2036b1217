"""The commands `train`, `tune`, `backtest` and `run`."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from ctrlr import limits
from ctrlr.cli.command import (
    Args,
    Call,
    command,
    data_argument,
    load_command,
    output_option,
    report_option,
)
from ctrlr.cli.console import table, to_json
from ctrlr.cli.judging import describe_evaluation
from ctrlr.cli.preparing import EVERYDAY, UNUSED, describe_parts, guess
from ctrlr.config import files
from ctrlr.config.common import ClusterOptions, ReadOptions, Resources
from ctrlr.config.encode import DataOptions
from ctrlr.config.files import Config, load_config, parse_config
from ctrlr.config.options import SWITCH, as_flags, options_of
from ctrlr.config.preparing import GuessOptions, InitOptions, SplitOptions
from ctrlr.config.scoring import EvalOptions
from ctrlr.config.train import (
    CANDIDATE_KINDS,
    BacktestOptions,
    FitOptions,
    TrainOptions,
    TuneOptions,
    candidate_values,
)
from ctrlr.errors import UsageError
from ctrlr.evaluation import wording
from ctrlr.evaluation.wording import EPOCH_NAMES
from ctrlr.runtime.progress import Observer

if TYPE_CHECKING:
    from ctrlr.io.inputs import Input
    from ctrlr.workflows.run import RunSteps
    from ctrlr.workflows.train import TuneResult


@command(
    "train",
    FitOptions,
    without=("no_labels",),
    also_reads=("encode", "check"),
    everyday=(*EVERYDAY, "loss", "factors", "workers"),
    examples="""
        ctrlr train train.svm --valid valid.svm -o model.ctrlr
        ctrlr train clicks.csv.gz --label click --drop id --model fm -o model.ctrlr
        ctrlr train today.csv.gz --resume model.ctrlr -o next.ctrlr
        ctrlr train 'days/*.svm' --scheduler tcp://10.0.0.5:8786 -o model.ctrlr
    """,
)
@data_argument
@output_option("MODEL", "The model file to write.")
@click.option(
    "--valid",
    metavar="DATA",
    multiple=True,
    help="Held-out rows. Training goes on while they gain, and keeps the best epoch.",
)
@click.option("--resume", metavar="MODEL", help="Go on from this model or checkpoint.")
def train_command(call: Call, data: Args, output: str, valid: Args, resume: str | None) -> None:
    """Train a model on LibSVM, libffm or a raw log."""
    from ctrlr.rules import resolve
    from ctrlr.runtime.files import is_stream
    from ctrlr.workflows.train import train

    options = call.options(FitOptions)
    if resume is None:
        resolve(options.train)  # wrong usage is named before a missing file
    inputs, held_out = call.inputs(data), call.inputs(valid) or None
    resumed = None if resume is None else call.model(resume)
    reload = functools.partial(call.model, resume) if resume and not is_stream(resume) else None
    epochs, guard = EpochPrinter(call), call.guard()
    model = train(
        inputs, options, held_out, resumed, output, [epochs], call.progress, guard, reload
    )
    history = model.history
    metrics = {
        "rows": history.epochs[-1]["rows"] if epochs.seen["epochs"] else 0,
        "features": model.feature_count,
        "nonzero_weights": model.parameters.nonzero_count() if model.optimizer.sparse else None,
        "best_epoch": history.best_epoch,
        "picked": {name: getattr(model.options, name) for name in history.picked},
        "options": model.options.as_dict(),
    }
    summary = f"Saved {output}: {metrics['rows']:,} rows, {model.feature_count:,} features"
    if metrics["nonzero_weights"] is not None:
        summary += f", {metrics['nonzero_weights']:,} non-zero weights"
    if metrics["rows"] and history.best_epoch != len(history.epochs):
        summary += f", as of epoch {history.best_epoch}, the best"
    call.say(summary + ".", metrics | epochs.seen)


class EpochPrinter(Observer):
    def __init__(self, call: Call) -> None:
        self.seen: dict[str, Any] = {"epochs": []}  # for --json
        self._say = call.say

    def on_search(self, found: Mapping[str, Any]) -> None:
        self.seen = {"epochs": [], "search": found}  # the epochs that follow are the winner's
        if not found["leaderboard"]:
            self._say(f"Found {found['options'] or 'no cross that pays'}")
            return
        rows, held_out = found["rows"], found["held_out_rows"]
        metric = wording.NAMES[found["metric"]]
        self._say(
            f"Searched on {rows:,} rows. {metric[0].upper()}{metric[1:]} on {held_out:,} others:"
        )
        for row in found["leaderboard"]:
            name = " + ".join([row["model"], *row["features"]])
            self._say(f"{'*' if row['chosen'] else ' '} {row[found['metric']]:.5f}  {name}")
        self._say(f"Chose {found['options']}")

    def on_epoch(self, epoch: Mapping[str, Any]) -> None:
        self.seen["epochs"].append(dict(epoch))
        speed = f"{epoch['rows'] / max(epoch['seconds'], 1e-9):,.0f} rows/s"
        self._say("  ".join([f"epoch {epoch['epoch']:<2}", *wording.epoch_figures(epoch), speed]))


@command(
    "tune",
    TuneOptions,
    TrainOptions,
    DataOptions,
    without=("no_labels",),
    also_reads=("encode", "train"),
    kinds=CANDIDATE_KINDS,
    everyday=(*EVERYDAY, "lr", "l2", "factors"),
    examples="""
        ctrlr tune train.svm --valid valid.svm -o best.ctrlr
        ctrlr tune train.svm --folds 3 --lr 0.05,0.2 --l2 1e-6,1e-5,1e-4 -o best.ctrlr
        ctrlr tune train.svm --folds 3 --model dnn --hidden 64 --hidden 128,64 -o best.ctrlr
        ctrlr train tomorrow.svm --config best.ctrlr.toml -o next.ctrlr
    """,
)
@data_argument
@output_option("MODEL", "The file for the best model.")
@click.option("--valid", metavar="DATA", multiple=True, help="Held-out rows to judge by.")
def tune_command(call: Call, data: Args, output: str, valid: Args) -> None:
    """Try candidates for the training options, and keep the best.

    Give an option several values, separated by commas; --hidden repeats instead. With no such
    option, a grid that suits the model is tried.
    """
    from ctrlr.workflows.train import tune

    inputs, held_out = call.inputs(data), call.inputs(valid) or None
    lists, how = candidate_values(call.values), call.options(TuneOptions)
    reading = call.options(DataOptions)
    result = tune(inputs, held_out, lists, how, reading, output, call.guard(), call.progress)
    ranking = _ranking(result)
    call.show(_as_table(ranking))
    config = f", and its options to {result.config_path}" if result.config_path else ""
    metrics = {"metric": result.metric, "best": result.options, "config": result.config_path}
    summary = f"Saved the best by {EPOCH_NAMES[result.metric]} to {output}{config}."
    call.say(summary, metrics | {"candidates": ranking})


def _ranking(result: "TuneResult") -> list[dict[str, Any]]:
    """Each candidate is named by the options in which it differs from some other."""
    from ctrlr.search.grid import best_epoch, held_out_metrics

    shared = set.intersection(*(set(trial.candidate.items()) for trial in result.ranking))
    return [
        {
            "rank": rank,
            "options": dict(item for item in trial.candidate.items() if item not in shared),
            **held_out_metrics(trial),
            "best_epoch": best_epoch(trial),
            "status": trial.status,
        }
        for rank, trial in enumerate(result.ranking, 1)
    ]


def _as_table(ranking: list[dict[str, Any]]) -> str:
    names = [name for name in EPOCH_NAMES if any(row.get(name) is not None for row in ranking)]
    lines = [["rank", "options", *(EPOCH_NAMES[name] for name in names), "best epoch", ""]]
    for row in ranking:
        metrics = ("-" if row.get(name) is None else f"{row[name]:.5f}" for name in names)
        status = "" if row["status"] == "finished" else row["status"]
        flags, epoch = as_flags(row["options"]) or "(defaults)", str(row["best_epoch"] or "-")
        lines.append([str(row["rank"]), flags, *metrics, epoch, status])
    return table(lines, left=(0, 1))


@command(
    "backtest",
    BacktestOptions,
    FitOptions,
    without=(*UNUSED, *options_of(ClusterOptions)),
    also_reads=("encode", "check", "train"),
    everyday=(*EVERYDAY, "max_features"),
    examples="""
    ctrlr backtest 'days/*.csv.gz' --label click --report backtest.html
    ctrlr backtest month.parquet --label click --time timestamp --period 1d --max-features 1000000
    """,
)
@data_argument
@click.option("-o", "--output", metavar="MODEL", help="Also save the model of the last period.")
@click.option("--resume", metavar="MODEL", help="Start from this model, and score every period.")
@report_option
def backtest_command(
    call: Call, data: Args, output: str | None, resume: str | None, report: str | None
) -> None:
    """Replay history as production would: score each period, and then learn it."""
    from ctrlr.io.inputs import name_of
    from ctrlr.persistence.container import MODEL_FILE
    from ctrlr.persistence.model_file import save_model
    from ctrlr.report.pages import check_report, write_backtest_report
    from ctrlr.workflows.backtest import backtest

    options, how = call.options(FitOptions), call.options(BacktestOptions)
    inputs = call.inputs(data)
    if output:
        call.guard(inputs).check(output, MODEL_FILE)
    check_report(report, call.guard(inputs, resume, output))
    start = None if resume is None else call.model(resume)
    metrics, model = backtest(inputs, options, how, start, call.progress)
    if output:
        save_model(model, output)
    if report:
        write_backtest_report(report, metrics, name_of(inputs), model)
    periods = table(wording.period_table(metrics, model.event))
    call.show(f"{periods}\n\n{wording.backtest_summary(metrics)}", metrics)


@command(
    "run",
    InitOptions,
    without=UNUSED,
    everyday=EVERYDAY,
    examples="""
    ctrlr run clicks.csv.gz -o out/
    ctrlr run out/config.toml --model fm --by site -o fm/
    ctrlr run criteo 'days/day_*.gz' --keep-negatives 0.1 -o out/
    """,
)
@click.argument("arguments", metavar="[CONFIG] [DATA]...", nargs=-1)
@output_option("DIR", "The folder for the models, the figures, the report and the parts.")
def run_command(call: Call, arguments: Args, output: str) -> None:
    """Split a log in time, encode it, train, and judge the model on the newest rows.

    DIR/model.ctrlr is the model that was judged. Deploy DIR/final.ctrlr, which learned all rows.

    With DATA alone the options are guessed, as by `ctrlr init`, and kept in DIR/config.toml.
    CONFIG is a TOML file with a table for each step, or one of avazu, criteo, demo and ipinyou.
    A flag wins over either, in every step that takes that flag.
    """
    from ctrlr.runtime.ahead import compiling_ahead
    from ctrlr.workflows.run import FINAL, MODEL, run_pipeline

    threads = call.options(Resources).thread_count
    click.get_current_context().with_resource(compiling_ahead(threads))
    config, data, inputs = _config_and_data(call, arguments)
    call.config = config.name if config else None
    guard, flags, guessed = call.guard(), call.values, None
    if config is None:
        proposal, inputs = guess(call, data, inputs)
        call.say(guessed := proposal.as_toml())
        config = parse_config("the config", guessed.encode())
        # All other flags are in it, so that it alone repeats this run.
        flags = call.options(Resources).explicit()
    elif call.options(GuessOptions).given:
        raise UsageError("--categorical overrides a guess, and with a config nothing is guessed.")
    elif SWITCH.checked("force", _run_table(config).get("force", False)):
        guard = guard._replace(force=True)
    steps = _steps(config, flags)
    outcome = run_pipeline(
        inputs,
        output,
        guard,
        steps,
        call.progress,
        on_split=lambda summary: call.say(describe_parts(summary) + "\n"),
        observers=[EpochPrinter(call)],
        as_json=to_json,
        config=guessed,
    )
    call.say(
        f"\nOn the test part, as of epoch {outcome.best_epoch}:\n"
        f"{describe_evaluation(outcome.evaluation, steps.eval)}\n\n"
        f"Wrote {', '.join(os.path.join(output, name) for name in outcome.written)}.\n"
        f"Deploy {FINAL}, which has learned the newest rows too. The figures are {MODEL}'s.",
        outcome.evaluation.metrics,
    )


def _config_and_data(call: Call, arguments: Args) -> tuple[Config | None, Args, list["Input"]]:
    """The first argument is a config by its name or by its content."""
    config, opened = None, []
    if arguments and _names_a_config(arguments):
        config = load_config(arguments[0])
    elif arguments:
        # A pipe can be opened only once, so what was looked at is kept.
        opened = call.inputs(arguments[:1])
        first = opened[0]
        if first.path == arguments[0] and files.looks_like_config(first.head()):
            with first.open() as stream:
                config = parse_config(first.name, stream.read(limits.CONFIG_BYTES + 1) or b"")
    data = arguments
    if config is not None:
        data, opened = arguments[1:], []
    elif call.config is not None:
        config = load_config(call.config)
    if not data:
        if config is None:
            raise UsageError("Name a log, as in: ctrlr run clicks.csv -o out/")
        listed = _run_table(config).get("data", [])
        data = tuple(listed) if isinstance(listed, list) else (listed,)
        if not data or not all(isinstance(path, str) for path in data):
            raise UsageError(f"Name the log after {config.name}, or list it as `data` under [run].")
    if data.count("-") > 1 or not opened:
        return config, data, call.inputs(data)
    return config, data, opened + call.inputs(data[1:])


def _names_a_config(arguments: Sequence[str]) -> bool:
    name = arguments[0]
    if name in files.packaged_configs() and not os.path.isfile(name):
        return len(arguments) > 1 or not os.path.isdir(name)
    # A bare word that is no file is more likely a mistyped config than a missing log.
    return name.lower().endswith(".toml") or (name.isalnum() and not os.path.exists(name))


def _run_table(config: Config) -> dict[str, Any]:
    return config.values("run", {"data", *run_command.config_keys()})


def _steps(config: Config, flags: Mapping[str, Any]) -> "RunSteps":
    from ctrlr.workflows.run import RunSteps

    everywhere = {**_run_table(config), **flags}
    splitting, training, judging = (
        _layered(config, tables, everywhere)
        for tables in (("encode", "split"), ("encode", "train"), ("eval",))
    )
    # How the log is read must be the same in every step, whichever table says it.
    told = _layered(config, ("split",), everywhere) | training
    reading = {name: told[name] for name in options_of(ReadOptions, Resources) if name in told}
    return RunSteps(
        SplitOptions.parse(splitting),
        DataOptions.parse(reading | splitting),
        FitOptions.parse(reading | training).replace(cluster=ClusterOptions()),
        EvalOptions.parse(judging),
        DataOptions.parse(reading | judging),
    )


def _layered(
    config: Config, tables: Sequence[str], everywhere: Mapping[str, Any]
) -> dict[str, Any]:
    """Later tables win, and `everywhere` over them all."""
    layers = [config.values(table, load_command(table).config_keys()) for table in tables]
    values: dict[str, Any] = {}
    for layer in (*layers, everywhere):
        if "time" in layer and layer["time"] != values.get("time"):
            values.pop("time_format", None)  # it was that of another column
        values |= {name: value for name, value in layer.items() if name not in UNUSED}
    return values
