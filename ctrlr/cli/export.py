"""`ctrlr export`."""

import click

from ctrlr.cli.command import Call, command, output_option
from ctrlr.config.export import ExportOptions


@command(
    "export",
    ExportOptions,
    examples="""
        ctrlr export model.ctrlr -o model.onnx
        ctrlr export model.ctrlr -o weights.tsv
        ctrlr export model.ctrlr --format liblinear -o model.txt
    """,
)
@click.argument("model_path", metavar="MODEL")
@output_option("PATH", "The file to write.")
def main(call: Call, model_path: str, output: str) -> None:
    """Write a model for onnxruntime, LIBLINEAR or a scorer of your own."""
    from ctrlr.export.formats import export_model, format_for
    from ctrlr.persistence.model_file import load_model
    from ctrlr.runtime.files import check_output

    chosen = format_for(output, call.options(ExportOptions))
    check_output(output, [model_path])
    features = export_model(load_model(model_path), output, chosen)
    place = "standard output" if output == "-" else output
    call.console.say(f"Wrote {features:,} features to {place}, as {chosen}.")
    call.console.json({"format": chosen, "features": features})
