"""What a stored model allows of the run that continues it."""

import dataclasses
import logging
from collections.abc import Collection

from ctrlr.config.encode import DataOptions
from ctrlr.config.options import as_flags, flag_of
from ctrlr.config.train import TrainOptions
from ctrlr.errors import DataError, ModelError, UsageError, quoted
from ctrlr.features.dataset import is_raw
from ctrlr.features.encoder import Encoder
from ctrlr.io.inputs import Input
from ctrlr.models.options import check, names_an_optimizer
from ctrlr.models.trained import TrainedModel

log = logging.getLogger(__name__)

# These give the stored numbers their meaning.
_FIXED = (
    "model", "loss", "optimizer", "bias", "l2_mode", "prior_variance", "factors", "fields",
    "hidden", "activation", "trees",
)  # fmt: skip
# Giving one of these retires the picked or stored values that would contradict or shadow it.
_REPLACES = {"l2": ("l2_sum",), "l2_sum": ("l2",), "l1": ("l1_sum",), "l1_sum": ("l1",)}
# In a new run these follow a given rate or penalty, so what was picked for them gives way too.
_FOLLOWERS = {
    "lr": ("factor_lr", "layer_lr"),
    "l2": ("factor_l2_sum",),
    "l2_sum": ("factor_l2_sum",),
}
_NO_ENCODER = (
    "the model was trained on plain LibSVM, which is a different encoding. "
    "Resume with such rows, or start afresh."
)


def resumed_options(model: TrainedModel, given: TrainOptions) -> TrainOptions:
    """The stored options, with those given anew in their place."""
    if model.is_frozen:
        raise ModelError(
            "A serving export cannot be resumed: it has no optimizer state. Give --resume the "
            "model that it was exported from."
        )
    stored, asked = model.options, given.explicit()
    if _hands_over(model, given):
        own = dict.fromkeys(model.optimizer.options - {"patience"})
        own |= model.optimizer.hand_over(stored, model.parameters.table[:0])
        stored = stored.replace(**own, optimizer=TrainOptions.optimizer)
    anew = {name: value for name, value in asked.items() if value != getattr(stored, name)}
    if anew.get("cap_outliers") is False and not stored.cap_outliers:
        del anew["cap_outliers"]
    for name in anew:
        if model.checkpoint is not None or name in _FIXED:
            kind = "model" if model.checkpoint is None else "checkpoint"
            value = getattr(stored, name)
            was = f"no {flag_of(name)}" if value is None else as_flags({name: value})
            raise UsageError(f"{flag_of(name)} cannot change on --resume: the {kind} has {was}.")
    retired = {other for name in anew for other in _FOLLOWERS.get(name, ())}
    retired &= set(model.history.picked)
    retired |= {other for name in anew for other in _REPLACES.get(name, ())}
    retired -= set(asked)
    kept = {name: value for name, value in stored.changed().items() if name not in retired}
    return check(TrainOptions(**{**kept, **anew}))


def _hands_over(model: TrainedModel, given: TrainOptions) -> bool:
    """A picked optimizer gives way to AdaGrad when options are given that are meant for that."""
    asked = given.optimizer if "optimizer" in given.given else TrainOptions.optimizer
    picked = "optimizer" in model.history.picked and model.checkpoint is None
    return picked and asked == TrainOptions.optimizer and names_an_optimizer(given)


def continue_with(model: TrainedModel, options: TrainOptions, validated: bool) -> None:
    """Make a stored model ready for more rows."""
    if model.checkpoint is not None:
        if model.checkpoint.validated != validated:
            had = "with" if model.checkpoint.validated else "without"
            raise UsageError(f"The checkpoint's run went {had} --valid, and so must this one.")
        return
    if not model.optimizer.online:
        log.warning(
            "%s fits the new rows alone, so what the model learned before is lost.",
            options.optimizer,
        )
    if model.calibration is not None:
        log.warning("the calibration is dropped, as it fits the old weights. Calibrate again.")
        model.calibration = None
    if options.optimizer != model.options.optimizer:
        log.info("Going on with %s, which these options need.", options.optimizer)
        model.parameters.flush_decay()
        model.optimizer.hand_over(model.options, model.parameters.table)
    if not options.cap_outliers:
        model.caps = {}
    history = model.history
    history.picked = [
        name for name in history.picked if getattr(options, name) == getattr(model.options, name)
    ]
    model.history = dataclasses.replace(
        history, epochs=[], best_epoch=0, features_before=model.feature_count
    )
    model.parameters.options = options
    model.optimizer.on_resume(options, model.parameters.table)


def warn_if_relabelled(model: TrainedModel, positive_label: str | None) -> None:
    """Not an error, since a later log may spell its clicks in another way."""
    stored = model.positive_label or (model.encoder and model.encoder.positive_label) or "1"
    if positive_label is not None and positive_label != stored:
        log.warning(
            "the model's clicks had the label %s, and from now on they have %s. "
            "If these are different events, start afresh.",
            quoted(stored),
            quoted(positive_label),
        )


def check_rows(same: bool, name: str) -> None:
    if not same:
        raise DataError(
            "these are not the rows that the checkpoint was learning. Give the same data "
            "and options, or start afresh without --resume.",
            name,
        )


def warn_if_learned(opened: Input, learned: Collection[str]) -> None:
    """A scheduler that retries a job may well give it the same input twice."""
    if opened.fingerprint in learned:
        log.warning("%s: the model has already learned from this input.", opened.name)


def check_format(model: TrainedModel, first: Input, options: DataOptions) -> None:
    """Opening a raw log would advise --label, or count its values, and both would be in vain."""
    if model.encoder is None and is_raw(first, options):
        raise DataError(f"it is not LibSVM, and {_NO_ENCODER}", first.name)


def check_data(
    model: TrainedModel, negatives_kept: float, encoder: Encoder | None, name: str
) -> None:
    """Two encoders are compared where the data is opened."""
    if model.encoder is None and encoder is not None:
        raise DataError(_NO_ENCODER, name)
    if abs(negatives_kept - model.negatives_kept) > 1e-9 * model.negatives_kept:
        raise ModelError(
            f"The model was trained with negatives kept at {model.negatives_kept:g}, but this data "
            f"has them at {negatives_kept:g}. Match it with --keep-negatives or --negatives-kept."
        )
