"""`ctrlr predict`."""

import click

from ctrlr.cli.command import Call, command, data_argument, output_option
from ctrlr.cli.console import log
from ctrlr.config.common import ReadOptions, Resources
from ctrlr.config.encode import DataOptions
from ctrlr.config.predict import PredictOptions
from ctrlr.errors import UsageError


@command(
    "predict",
    PredictOptions,
    ReadOptions,
    Resources,
    without=("positive_label", "memory", "temp_dir"),
    examples="""
        ctrlr predict model.ctrlr test.svm -o scores.txt
        zcat bids.csv.gz | ctrlr predict model.ctrlr - --keep request_id > scores.tsv
    """,
)
@click.argument("model_path", metavar="MODEL")
@data_argument
@output_option("FILE", "Where the lines go. Default: standard output.", default="-")
def main(call: Call, model_path: str, data: tuple[str, ...], output: str) -> None:
    """Write a score for each row, in order."""
    options = call.options(PredictOptions)
    if call.console.as_json and output == "-":
        raise UsageError("--json prints a summary, so the scores need a file: add -o FILE.")

    from ctrlr.evaluation.predict import check_request, prediction_lines
    from ctrlr.inference.predictor import Predictor
    from ctrlr.io.inputs import find_inputs, paths_of
    from ctrlr.persistence.model_file import load_model
    from ctrlr.runtime.files import atomic_output, check_output

    inputs = find_inputs(data)
    check_output(output, [model_path, *paths_of(inputs)])
    model = load_model(model_path)
    check_request(model, options)
    stream = Predictor(model).stream(
        inputs, call.options(DataOptions), labelled=False, columns=options.keep
    )
    with call.console.progress() as progress, atomic_output(output) as file:
        for lines in prediction_lines(stream, options):
            file.write(lines)
            if not file.isatty():
                progress("scoring", stream.rows, stream.data.source.fraction_read())
    log.info(
        f"Scored {stream.rows:,} rows. {stream.unseen:,} of their {stream.entries:,} entries "
        "were features unseen in training."
    )
    call.console.json({"rows": stream.rows, "entries": stream.entries, "unseen": stream.unseen})
