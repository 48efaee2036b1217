"""The commands `join`, `init`, `split`, `encode` and `synth`."""

import dataclasses
from typing import TYPE_CHECKING

import click

from ctrlr import limits
from ctrlr.cli.command import Args, Call, command, data_argument, output_option
from ctrlr.cli.console import table
from ctrlr.config.common import ReadOptions, Resources
from ctrlr.config.encode import DataOptions, EncodeOptions, OutputOptions
from ctrlr.config.files import is_unedited, signed
from ctrlr.config.options import choice
from ctrlr.config.preparing import InitOptions, JoinOptions, SplitOptions, SynthOptions
from ctrlr.errors import ModelError, UsageError, about, event_of, import_extra
from ctrlr.io.formats import TABLE_FORMATS

if TYPE_CHECKING:
    from ctrlr.features.encoder import Encoder
    from ctrlr.io.inputs import Input
    from ctrlr.workflows.init.proposal import Proposal
    from ctrlr.workflows.split import SplitSummary

# What `init` and `run` have no use for.
UNUSED = ("no_labels", "checkpoint_every")
# What --help shows of the commands that train.
EVERYDAY = (
    "label", "drop", "outcomes", "numeric", "time", "cross", "model", "epochs", "keep_negatives",
    "threads", "categorical", "ratio", "by", "folds", "period",
)  # fmt: skip


@command(
    "join",
    JoinOptions,
    ReadOptions,
    Resources,
    without=("weighted", "no_labels", "positive_label", "decimal", "lookup"),
    examples="""
    ctrlr join impressions/ --on request --time time --event click=clicks/ -o log.csv
    ctrlr join 'shown/*.parquet' --on request,slot --time ts --event click=clicks/ \\
        --event sale=sales.csv --carry sale=amount --within 30d --as-of 2025-01-20 -o log.parquet
    """,
)
@data_argument
@output_option("LOG", "The file to write: CSV, or Parquet if its name says so.")
def join_command(call: Call, data: Args, output: str) -> None:
    """Label the impressions in DATA by the events that followed them.

    Each comes out once, in time order. For each --event it gains NAME, 1 or 0, and NAME_delay, the
    seconds until the first such event.
    """
    options, reading = call.options(JoinOptions), call.options(DataOptions)
    options.check()
    import_extra("duckdb", "join", "Joining")

    from ctrlr.workflows.join import join

    found = join(call.inputs(data), output, call.guard(), options, reading, call.progress)
    keys = list(next(iter(found["events"].values())))
    rows = [[name, *(f"{own[key]:,}" for key in keys)] for name, own in found["events"].items()]
    left = {"repeats": "repeats", "after_as_of": "after --as-of"}
    notes = "".join(f" Left out {found[x]:,} {words}." for x, words in left.items() if found[x])
    call.say(
        f"{table([['event', *(key.replace('_', ' ') for key in keys)], *rows])}\n"
        f"Wrote {found['rows']:,} impressions to {output}, as of {found['as_of']}.{notes}",
        found,
    )


@command(
    "init",
    InitOptions,
    without=UNUSED,
    everyday=EVERYDAY,
    examples="""
    ctrlr init clicks.csv.gz -o clicks.toml
    ctrlr init 'days/*.parquet' --label converted --outcomes price_paid -o clicks.toml
    """,
)
@data_argument
@output_option("CONFIG", "The TOML file to write.")
def init_command(call: Call, data: Args, output: str) -> None:
    """Look at a log, and write a config for it with the reason for each choice.

    It guesses the label, the time, numbers, tags, outcomes and what to drop. A flag overrides the
    guess for the columns that it names, and is written into the config.
    """
    from ctrlr.runtime.files import atomic_output
    from ctrlr.runtime.outputs import head_of
    from ctrlr.workflows.init.proposal import GUESSED_CONFIG

    inputs = call.inputs(data)
    guard = call.guard(inputs)
    guard.check(output, GUESSED_CONFIG)
    proposal, _ = guess(call, data, inputs)
    text = proposal.as_toml()

    def is_ours(path: str) -> bool:
        """One that is not signed may have been edited, unless it is this very guess."""
        content = head_of(path, limits.CONFIG_BYTES)
        return content == text.encode() or is_unedited(content, "init")

    guard.check(output, GUESSED_CONFIG._replace(recognises=is_ours))
    with atomic_output(output) as file:
        file.write(signed(text.encode(), "init"))
    choices = {"choices": [each._asdict() for each in proposal.choices if each.option]}
    advice = f"{text}\nWrote {output}. Check it, then: ctrlr run {output} -o out/"
    call.say(advice * (output != "-"), choices)


def guess(call: Call, data: Args, inputs: list["Input"]) -> tuple["Proposal", list["Input"]]:
    """The proposal, and the inputs with a copy in place of each pipe."""
    from ctrlr.io.inputs import replayable
    from ctrlr.workflows.init.guess import propose

    # Here --time-format may come alone, for a column that is yet to be guessed.
    options = InitOptions.parse({**call.values, "time_format": None})
    options = options.replace(data=call.options(DataOptions))
    files = replayable(inputs, options.data.resources)
    proposal = propose(files, options, call.progress)
    if all(each.size is not None for each in inputs):
        proposal.add("run", "data", data, "read when the command names no data")
    return proposal, files


@command(
    "split",
    SplitOptions,
    ReadOptions,
    Resources,
    without=("weighted", "no_labels", "positive_label", "decimal", "lookup"),
    also_reads=("encode",),
    examples="""
    ctrlr split clicks.csv.gz --time hour -o parts/
    ctrlr split 'days/*.tsv' --time day --time-format %d/%m/%Y --ratio 90:5:5 -o parts/
    zcat rows.svm.gz | ctrlr split - -o parts/
    """,
)
@data_argument
@output_option("DIR", "The folder for train, valid and test.")
def split_command(call: Call, data: Args, output: str) -> None:
    """Cut a log in time into training, validation and test parts.

    DATA may be unsorted and larger than memory. One instant never straddles two parts, and rows
    are written as they came.
    """
    from ctrlr.runtime.files import atomic_folder
    from ctrlr.workflows.split import split

    inputs, options = call.inputs(data), call.options(SplitOptions)
    reading = call.options(DataOptions)
    with atomic_folder(output, reading.resources.temp_dir) as folder:
        summary = split(inputs, folder, call.guard(), options, reading, call.progress)
    call.say(describe_parts(summary), dataclasses.asdict(summary))


def describe_parts(summary: "SplitSummary") -> str:
    timed = summary.time_format is not None
    rows = [["part", "file", "rows", "share", *["from", "to"] * timed]]
    for name, part in summary.parts.items():
        sizes = [f"{part.rows:,}", f"{part.rows / summary.rows:.1%}"]
        rows.append([name, part.path, *sizes, *[str(part.first), str(part.last)] * timed])
    return "\n".join([table(rows, left=(0, 1)), *summary.notes()])


@command(
    "encode",
    OutputOptions,
    DataOptions,
    without=("weighted", "memory"),
    kinds={"input_format": choice(*TABLE_FORMATS)},
    examples="""
        ctrlr encode train.csv --label click --drop id --numeric price -o train.svm
        ctrlr encode valid.csv --encoder train.svm.json -o valid.svm
        ctrlr encode 'day_*.gz' --config criteo --keep-negatives 0.1 -o week.svm
    """,
)
@data_argument
@output_option("FILE", "Where the rows go. The encoder goes to FILE.json.")
@click.option("--encoder", metavar="FILE", help="Encode as this .json or this model does.")
def encode_command(call: Call, data: Args, output: str, encoder: str | None) -> None:
    """Turn raw logs (CSV, TSV or Parquet) into LibSVM rows."""
    if encoder is None and call.options(EncodeOptions).label is None:
        raise UsageError("Name the column to predict with --label, or pass --encoder.")

    from ctrlr.workflows.encode import encode

    inputs, known = call.inputs(data), None if encoder is None else _load_encoder(call, encoder)
    # The output's own .json is written again with the same encoder.
    guard = call.guard(inputs, None if encoder == f"{output}.json" else encoder)
    writing, reading = call.options(OutputOptions), call.options(DataOptions)
    summary = encode(inputs, output, guard, writing, reading, known, call.progress)
    place = "standard output" if output == "-" else output
    lines = [f"Wrote {summary.rows:,} rows to {place}: {summary.encoder.summary()}."]
    if summary.colliding is not None:
        advice = " More --hash-bits would lower that." * (summary.colliding > 0.2)
        lines.append(
            f"Of about {summary.distinct:,} different values, an estimated "
            f"{summary.colliding:.2%} collide with another.{advice}"
        )
    if summary.negatives_kept < 1:
        event = event_of(summary.encoder.options.label)
        lines.append(about(event, f"They hold {summary.negatives_kept:g} of the non-clicks."))
    if summary.encoder_file:
        lines.append(f"The encoder is in {summary.encoder_file}.")
    metrics = {
        "rows": summary.rows,
        "positives": summary.positives,
        "skipped_rows": summary.skipped,
        "fields": len(summary.encoder.fields),
        "dimensions": summary.encoder.dimensions,
        "distinct_values": summary.distinct,
        "collision_share": summary.colliding,
        "negatives_kept": summary.negatives_kept,
        "encoder": summary.encoder_file,
    }
    call.say("\n".join(lines), metrics)


def _load_encoder(call: Call, path: str) -> "Encoder":
    from ctrlr.features.sidecar import is_sidecar, load_sidecar

    if is_sidecar(path) or path.endswith(".json"):
        return load_sidecar(path).encoder
    if (encoder := call.model(path).encoder) is None:
        raise ModelError(f"{path}: the model was trained on plain LibSVM, so it has no encoder.")
    return encoder


@command(
    "synth",
    SynthOptions,
    Resources,
    without=("memory", "temp_dir"),
    examples="""
    ctrlr synth --rows 1000000 -o train.svm
    ctrlr synth --rows 100000 --seed 1 -o test.svm
    ctrlr synth --rows 50000 --format csv -o clicks.csv.gz
    ctrlr synth --format events -o events/
    ctrlr synth --rows 80000000 --hash-bits 30 -o - | ctrlr train - -o model.ctrlr
    """,
)
@output_option("FILE", "The file to write, or - for standard output.")
def synth_command(call: Call, output: str) -> None:
    """Write synthetic click data in the shape of Criteo's log.

    Rows have 13 integer and 26 categorical fields. Clicks are drawn from planted linear, pairwise
    and three-way effects, so the best figures that any model can reach are known, and printed.
    """
    options, threads = call.options(SynthOptions), call.options(Resources).thread_count

    if options.format == "events":
        from ctrlr.workflows.synth_events import write_events

        counts = write_events(output, call.guard(), options)
        files = ", ".join(f"{name} ({rows:,} rows)" for name, rows in counts.items())
        call.say(f"Wrote synthetic logs to {output}: {files}.", counts)
        return

    from ctrlr.workflows.synth import synthesize

    summary = synthesize(output, call.guard(), options, threads, call.progress)
    auc = "undefined" if summary.auc is None else f"{summary.auc:.4f}"
    call.say(
        f"Wrote {summary.rows:,} synthetic rows as {summary.format}, "
        f"with a click rate of {summary.ctr:.4f}.\n"
        f"The true probabilities, the best any model can do, give AUC {auc} "
        f"and log loss {summary.log_loss:.4f}.",
        dataclasses.asdict(summary),
    )
