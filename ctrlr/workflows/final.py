"""The last step of `run`: the model to deploy, which has learned the held-out rows too."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from ctrlr.config.train import FitOptions, RunOptions, TrainOptions
from ctrlr.data.profile import LogProfile
from ctrlr.io.inputs import Input
from ctrlr.models.trained import TrainedModel
from ctrlr.persistence.model_file import load_model
from ctrlr.runtime.progress import Progress
from ctrlr.training.retries import remember
from ctrlr.workflows.train import train


def stretch_profile(model: TrainedModel, times: float, files: int, had_copies: bool) -> None:
    """From a part of a log to all of it, so that `check` knows how large its files and days are."""
    for period in model.profile:
        files = files if files > 1 or period.days else 0
        period = replace(period, rows=period.rows * times, days=period.days * times)
        model.profile = (replace(period, files=files, had_copies=had_copies),)


def final_model(
    judged: TrainedModel,
    saved: str,
    parts: Sequence[Input],
    options: FitOptions,
    whole: Sequence[Input],
    progress: Progress,
) -> TrainedModel:
    """`judged` learned the first of the parts of the `whole` log. It is `saved`, and used up."""
    own, first, optimizer = judged.options, judged.profile, judged.optimizer
    # Nothing is left to validate on, so the epochs that were asked for end where they did.
    epochs = own.epochs and judged.history.best_epoch if optimizer.online else own.epochs
    # A solver or a full batch would forget the older rows, and a further run would expire them.
    learns_on = optimizer.online and own.batch_size != "all" and not own.expire_after

    def ready(model: TrainedModel) -> TrainedModel:
        for each in model.members():
            own_epochs = own.epochs and each.history.best_epoch if optimizer.online else own.epochs
            each.parameters.options = each.options.replace(epochs=own_epochs)
        model.profile = ()
        return model

    def reload() -> TrainedModel:
        return ready(load_model(saved))

    options = options.replace(run=RunOptions())
    logging.disable(logging.WARNING)  # these rows have been read, and told of, before
    try:
        if learns_on:
            options = options.replace(train=TrainOptions())
            model = train(parts[1:], options, None, ready(judged), progress=progress, reload=reload)
        else:
            options = options.replace(train=options.train.replace(epochs=epochs))
            model = train(parts, options, progress=progress)
    finally:
        logging.disable(logging.NOTSET)
    model.profile = tuple(map(_joined, first, model.profile))
    remember(model.history, whole)
    return model


def _joined(period: LogProfile, newest: LogProfile) -> LogProfile:
    """The newest rows may be of a few hours only, so they add just the marks that know them."""
    return replace(period, run_marks=period.run_marks + newest.run_marks)
