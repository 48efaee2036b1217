from typing import TYPE_CHECKING, Any

import click

from ctrlr.cli.command import Call, command, data_argument, output_option
from ctrlr.cli.console import Console
from ctrlr.config.cluster import ClusterOptions
from ctrlr.config.common import ReadOptions, Resources
from ctrlr.config.encode import EncodeOptions, SamplingOptions
from ctrlr.config.train import RunOptions, TrainOptions, train_options

if TYPE_CHECKING:
    from ctrlr.models.trained import Model

valid_option = click.option(
    "--valid",
    metavar="DATA",
    multiple=True,
    help="Held-out rows. Training goes on while they gain, and keeps the best epoch.",
)

FIGURES = {
    "train_loss": "train loss",
    "valid_auc": "valid AUC",
    "valid_log_loss": "valid log loss",
    "valid_rmse": "valid RMSE",
    "valid_accuracy": "valid accuracy",
}


@command(
    "train",
    TrainOptions,
    SamplingOptions,
    EncodeOptions,
    ReadOptions,
    Resources,
    RunOptions,
    ClusterOptions,
    without=("no_labels",),
    also_reads=("encode",),
    examples="""
        ctrlr train train.svm --valid valid.svm -o model.ctrlr
        ctrlr train clicks.csv.gz --label click --drop id --model fm -o model.ctrlr
        ctrlr train today.csv.gz --resume model.ctrlr -o next.ctrlr
        ctrlr train 'days/*.svm' --scheduler tcp://10.0.0.5:8786 -o model.ctrlr
    """,
)
@data_argument
@output_option("MODEL", "The model file to write.")
@valid_option
@click.option("--resume", metavar="MODEL", help="Go on from this model or checkpoint.")
def main(
    call: Call, data: tuple[str, ...], output: str, valid: tuple[str, ...], resume: str | None
) -> None:
    """Train a model on LibSVM, libffm or a raw log."""
    if resume is None:
        train_options(call.given)  # a mistake here need not wait for numba

    from ctrlr.io.inputs import find_inputs
    from ctrlr.persistence.model_file import load_model
    from ctrlr.training.trainer import Job, train

    job_class: type[Job] = Job
    if call.options(ClusterOptions).wanted:
        from ctrlr.distributed.job import ClusterJob

        job_class = ClusterJob

    inputs, held_out = find_inputs(data), find_inputs(valid) if valid else []
    resumed = None if resume is None else load_model(resume)
    epochs = EpochPrinter(call.console)
    with call.console.progress() as progress:
        model = train(inputs, call.given, held_out, resumed, output, progress, epochs, job_class)
    summarise(call.console, model, epochs.seen, output)


class EpochPrinter:
    def __init__(self, console: Console) -> None:
        self.seen: list[dict[str, Any]] = []
        self._console = console

    def __call__(self, epoch: dict[str, Any]) -> None:
        self.seen.append(epoch)
        metrics = (
            f"{label} {epoch[name]:.5f}"
            for name, label in FIGURES.items()
            if epoch.get(name) is not None
        )
        speed = f"{epoch['rows'] / max(epoch['seconds'], 1e-9):,.0f} rows/s"
        self._console.say("  ".join([f"epoch {epoch['epoch']:<2}", *metrics, speed]))


def summarise(console: Console, model: "Model", epochs: list[dict[str, Any]], path: str) -> None:

    history, options = model.history, model.options
    metrics = {
        "rows": history.epochs[-1]["rows"],
        "features": model.feature_count,
        "nonzero_weights": model.parameters.nonzero_count()
        if options.optimizer == "ftrl"
        else None,
        "best_epoch": history.best_epoch,
        "picked": {name: getattr(options, name) for name in history.picked},
        "options": options.as_dict(),
        "epochs": epochs,
    }
    summary = f"Saved {path}: {metrics['rows']:,} rows, {model.feature_count:,} features"
    if metrics["nonzero_weights"] is not None:
        summary += f", {metrics['nonzero_weights']:,} non-zero weights"
    if history.best_epoch != len(history.epochs):
        summary += f", as of epoch {history.best_epoch}, the best"
    console.say(summary + ".")
    console.json(metrics)
