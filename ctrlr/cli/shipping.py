"""The commands `predict`, `inspect`, `update`, `export`, `serve` and `compile`."""

import contextlib
import logging
import sys
from pathlib import Path

import click

from ctrlr.cli.command import Args, Call, command, data_argument, load_command, output_option
from ctrlr.cli.console import log, table
from ctrlr.config.common import ClusterOptions, ReadOptions, Resources
from ctrlr.config.encode import DataOptions
from ctrlr.config.options import options_of
from ctrlr.config.scoring import ExportOptions, InspectOptions, PredictOptions, ServeOptions
from ctrlr.errors import DataError, ModelError, UsageError, import_extra
from ctrlr.evaluation import wording
from ctrlr.runtime.progress import silent

_TERMS = {
    "bias": "bias",
    "others": "all smaller terms",
    "shrinkage": "shrinkage for uncertainty",
    "unseen": "values never seen in training",
    "sampling": "correction for sampling",
    "calibration": "calibration",
}
_model_argument = click.argument("model_path", metavar="MODEL")


@command(
    "predict",
    PredictOptions,
    ReadOptions,
    Resources,
    ClusterOptions,
    without=("positive_label", "memory", "temp_dir", "as_of"),
    examples="""
        ctrlr predict model.ctrlr test.svm -o scores.txt
        zcat bids.csv.gz | ctrlr predict model.ctrlr - --keep request_id > scores.tsv
    """,
)
@_model_argument
@data_argument
@output_option("FILE", "Where the lines go. Default: standard output.", default="-")
def predict_command(call: Call, model_path: str, data: Args, output: str) -> None:
    """Write a score for each row, in order."""
    options, reading = call.options(PredictOptions), call.options(DataOptions)
    cluster = call.options(ClusterOptions)
    if call.as_json and output == "-":
        raise UsageError("--json prints a summary, so the scores need a file: add -o FILE.")

    from ctrlr.evaluation.predict import check_request, predict, scores_file
    from ctrlr.runtime.outputs import marked_output

    inputs = call.inputs(data)
    call.guard(inputs, model_path).check(output, scores_file(len(options.keep)))
    model = call.model(model_path)
    check_request(model, options)
    with marked_output(output, scores_file()) as file:
        shown = silent if file.isatty() else call.progress
        if cluster.wanted:
            from ctrlr.distributed import scoring

            counts = scoring.predict(model, inputs, options, reading, cluster, file.write, shown)
        else:
            counts = predict(model, inputs, options, reading, file.write, shown)
    log.info(
        f"Scored {counts.rows:,} rows. {counts.unseen:,} of their {counts.entries:,} entries "
        "were features unseen in training."
    )
    call.show("", counts._asdict())


@command(
    "inspect",
    InspectOptions,
    ReadOptions,
    Resources,
    without=("positive_label", "memory"),
    examples="""
        ctrlr inspect model.ctrlr
        ctrlr inspect model.ctrlr --top 50 --names train.csv
        ctrlr inspect model.ctrlr --explain bids.csv --rows 3
        ctrlr inspect model.ctrlr --importance holdout.csv
    """,
)
@_model_argument
@click.option("--names", metavar="LOG", multiple=True, help="Name hashed features after this log.")
@click.option("--explain", metavar="DATA", multiple=True, help="Break rows' margins into terms.")
@click.option("--importance", metavar="DATA", multiple=True, help="Rank this log's columns.")
def inspect_command(
    call: Call, model_path: str, names: Args, explain: Args, importance: Args
) -> None:
    """Show how a model was trained and its strongest weights, or explain its scores."""
    options, reading = call.options(InspectOptions), call.options(DataOptions)
    if "rows" in options.given and not (explain or importance):
        raise UsageError("--rows goes with --explain or --importance. For the weights, use --top.")
    if importance and (explain or names or "top" in options.given):
        raise UsageError("--importance lists every column. Drop --explain, --names and --top.")
    if "-" in names and "-" in explain:
        raise UsageError("Standard input (-) can be read only once. Drop --names.")

    from ctrlr.evaluation import inspect

    model, logs = call.model(model_path), call.inputs(names) or None
    if importance:
        from ctrlr.evaluation.importance import column_importance

        size = options.rows if "rows" in options.given else None
        found = column_importance(model, call.inputs(importance), reading, size, call.progress)
        ranking, meaning = wording.importance_table(found)
        delays = f"\n\n{table(wording.delay_table(found))}" if "delays" in found else ""
        call.show(f"{table(ranking)}\n\n{meaning}{delays}", found)
        return
    if explain:
        rows = inspect.explain_rows(model, call.inputs(explain), options, reading, logs)
        tables = (_explanation(row, model.gives_probabilities) for row in rows)
        call.show("\n\n".join(tables), {"rows": rows})
        return
    facts = inspect.describe_model(model)
    weights = inspect.strongest_weights(model, options.top, logs, reading)
    sections = [table(inspect.model_facts(model, facts), left=(0, 1))]
    if weights:
        cells = [(wording.feature_name(each), f"{each['weight']:+.6g}") for each in weights]
        sections.append(table([("strongest features", "weight"), *cells]))
    call.show("\n\n".join(sections), facts | {"strongest": weights})
    if facts["nonzero_weights"] is None:
        log.info("A %s model has no weight of its own for each feature.", facts["model"])
    elif weights and logs is None and model.encoder and model.encoder.vocabulary is None:
        log.info("Hashing keeps no names. To see them, add --names with a raw log.")


def _explanation(row: wording.Figures, is_probability: bool) -> str:
    heading = f"row {row['row']:,}" + (f", class {row['class']}" if "class" in row else "")
    if row["unseen"]:
        heading += f" ({row['unseen']:,} unseen in training)"
    lines = [(heading, "")]
    lines += [(f"  {_term_name(term)}", f"{term['amount']:+.6f}") for term in row["terms"]]
    lines.append(("  = margin", f"{row['margin']:+.6f}"))
    if is_probability:
        lines.append(("  probability", f"{row['score']:.6g}"))
    return table(lines)


def _term_name(term: wording.Figures) -> str:
    if term["kind"] in _TERMS:
        return _TERMS[term["kind"]]
    return " × ".join(
        wording.feature_name(feature) + f" (x = {feature['value']:.6g})" * (feature["value"] != 1)
        for feature in term["features"]
    )


@command(
    "update",
    ReadOptions,
    without=set(options_of(ReadOptions)) - {"lookup", "encoding", "decimal", "backslash_quotes"},
    examples="""
        ctrlr update live.ctrlr --lookup ad=ads.csv -o live.ctrlr
    """,
)
@_model_argument
@output_option("MODEL", "Where to write the model. It may replace MODEL.")
def update_command(call: Call, model_path: str, output: str) -> None:
    """Put newer side tables into a model or a serving export, without training."""
    from ctrlr.persistence.container import MODEL_FILE
    from ctrlr.persistence.model_file import save_model
    from ctrlr.training.resume import with_newer_tables

    call.guard().check(output, MODEL_FILE)
    save_model(
        model := with_newer_tables(call.model(model_path), call.options(ReadOptions)), output
    )
    rows = {each.key: len(each.keys) for each in model.encoder.tables} if model.encoder else {}
    tables = " and ".join(f"{count:,} rows for {key}" for key, count in rows.items())
    call.say(f"Saved {output}, with {tables}.", {"tables": rows})


@command(
    "export",
    ExportOptions,
    examples="""
        ctrlr export model.ctrlr --format serving -o live.ctrlr
        ctrlr export model.ctrlr --format serving --float16 --valid valid.csv -o live.ctrlr
        ctrlr export model.ctrlr -o model.onnx
        ctrlr export model.ctrlr -o weights.tsv
        ctrlr export model.ctrlr --format liblinear -o model.txt
    """,
)
@_model_argument
@output_option("PATH", "The file to write.")
@click.option(
    "--valid", metavar="DATA", multiple=True, help="Measure what --float16 costs on this."
)
def export_command(call: Call, model_path: str, output: str, valid: Args) -> None:
    """Write a model for serving, onnxruntime, LIBLINEAR or a scorer of your own."""
    options = call.options(ExportOptions)
    if valid and not options.float16:
        raise UsageError("--valid goes with --float16. Other exports score as the model does.")

    from ctrlr.export.formats import check_export, export_model, format_for

    chosen, held_out = format_for(output, options), call.inputs(valid)
    check_export(output, chosen, call.guard(held_out, model_path))
    model, cost = call.model(model_path), {}
    if options.float16:
        from ctrlr.export.serving import cost_of, with_half_vectors

        whole, model = model, with_half_vectors(model)
        if held_out:
            cost = cost_of(whole, model, held_out, call.options(DataOptions))
        else:
            log.info("To measure what --float16 costs in log loss, add --valid DATA.")
    features = export_model(model, output, chosen)
    place = "standard output" if output == "-" else output
    text = f"Wrote {features:,} features to {place}, as {chosen}."
    if cost and cost["before"] is not None:
        name, before, after = cost["metric"].replace("_", " "), cost["before"], cost["after"]
        text += f"\nWith float16 the {name} goes from {before:.7f} to {after:.7f}."
    call.say(text, {"format": chosen, "features": features} | ({"float16": cost} if cost else {}))


@command(
    "serve",
    ServeOptions,
    examples="""
        ctrlr serve model.ctrlr --port 8000 --workers 4
        curl localhost:8000/score -d '{"rows": [{"site": "news", "ad": 7}]}'
        curl localhost:8000/score -d '{"context": {"site": "news"}, "candidates": [{"ad": 7}]}'
    """,
)
@_model_argument
def serve_command(call: Call, model_path: str) -> None:
    """Score raw rows over HTTP, and switch models when the file is replaced."""
    options = call.options(ServeOptions)

    def announce(url: str, digest: str) -> None:
        call.say(f"Serving {model_path} (model {digest}) on {url}", {"url": url, "model": digest})

    import_extra("ctrlr.serving.server", "serve", "Serving").serve(model_path, options, announce)


@command(
    "compile",
    Resources,
    without=("memory",),
    examples="""
        ctrlr compile
        CTRLR_CACHE_DIR=/opt/ctrlr-cache ctrlr compile model.ctrlr
    """,
)
@click.argument("model_path", metavar="[MODEL]", required=False)
def compile_command(call: Call, model_path: str | None) -> None:
    """Fill the cache of compiled code: for `run`, or for scoring and serving MODEL.

    The cache also works on other processors of this family, so an image with it starts at once.
    """
    from ctrlr.runtime.processors import compile_for_baseline

    compile_for_baseline()

    from ctrlr.runtime.cache import writable_folder
    from ctrlr.runtime.files import temporary_folder
    from ctrlr.serving.snapshots import publish
    from ctrlr.workflows.compile import model_rehearsal, run_rehearsal

    resources, cache = call.options(Resources), writable_folder()
    if cache is None:
        raise UsageError("The cache cannot be written. Set CTRLR_CACHE_DIR to a folder that can.")
    with temporary_folder(resources.temp_dir) as name, contextlib.ExitStack() as stack:
        logging.disable(logging.WARNING)  # notes would be about the synthetic rows
        stack.callback(logging.disable, logging.NOTSET)
        lines = model_rehearsal(Path(name), model_path) if model_path else run_rehearsal(Path(name))
        for step, *arguments in lines:
            flags = [*map(str, arguments), "--quiet", f"--threads={resources.thread_count}"]
            with contextlib.suppress(*[DataError, UsageError] if model_path else []):
                load_command(str(step)).main(flags, standalone_mode=False)
            logging.disable(logging.WARNING)  # `run` turns them on again
        if model_path and sys.platform != "win32":
            with contextlib.suppress(ModelError):  # one that knows no columns cannot be served
                publish(Path(name), Path(name), model_path)
    job = f"scoring and serving {model_path}" if model_path else "`ctrlr run`"
    call.say(f"The cache in {cache.parent} is ready for {job}.", {"cache": str(cache.parent)})
