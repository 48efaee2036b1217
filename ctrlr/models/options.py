"""Which training options go together. The specs decide, and this file words the refusals."""

from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from ctrlr.config.options import flag_of
from ctrlr.config.train import TrainOptions
from ctrlr.errors import UsageError
from ctrlr.losses.base import loss_of
from ctrlr.models.base import model_of
from ctrlr.optim.base import DescentSpec, optimizer_of
from ctrlr.registry import LOSSES, MODELS, OPTIMIZERS, PREFERRED_OPTIMIZER, in_words

_KERNELS = {
    "rbf": SimpleNamespace(options={"gamma"}),
    "poly": SimpleNamespace(options={"gamma", "degree"}),
    "linear": SimpleNamespace(options=set()),
}
_SPECS: dict[str, Mapping[str, Any]] = {
    "optimizer": OPTIMIZERS,
    "model": MODELS,
    "loss": LOSSES,
    "kernel": _KERNELS,
}
# These options mean something only if the spec that is chosen lists them.
_DECIDES = {
    "optimizer": "lr lr_decay l2 l2_sum l2_mode l1 l1_sum prior_variance forget batch_size "
    "tolerance patience",
    "model": "tolerance epochs bias factors factor_init factor_lr factor_l2_sum fields hidden "
    "layer_lr activation dropout cross_layers cross_rank kernel gamma degree landmarks",
    "loss": "positive_weight metric",
    "kernel": "gamma degree",
}
_ADVICE = {
    "l2": "give --prior-variance instead",
    "l2_sum": "give --prior-variance instead",
    "positive_weight": "give rows weights",
}


def with_implied(options: TrainOptions) -> TrainOptions:
    implied = model_of(options).implied
    return options.replace(**{name: implied[name] for name in implied.keys() - options.given})


def resolve(options: TrainOptions) -> TrainOptions:
    """The options of a new model, with those that the others imply, checked."""
    options = with_implied(options)
    if options.cap_outliers is None:
        options = options.replace(cap_outliers=caps_by_default(options))
    return check(options)


def caps_by_default(options: TrainOptions) -> bool:
    """Under an unbounded loss a huge value may well belong to a huge label."""
    return optimizer_of(options).caps_outliers and loss_of(options).bounded_gradient


def preferred_optimizer(options: TrainOptions) -> dict[str, str]:
    """As an option, unless the user chose another, or gave options that only others take."""
    if names_an_optimizer(options):
        return {}
    try:
        check(options.replace(optimizer=PREFERRED_OPTIMIZER))
    except UsageError:
        return {}
    return {"optimizer": PREFERRED_OPTIMIZER}


def names_an_optimizer(options: TrainOptions) -> bool:
    """A rate or a penalty that comes without --optimizer is meant for AdaGrad."""
    own = {"optimizer", *DescentSpec.options} - {"patience"}
    return not own.isdisjoint(options.given | options.changed().keys())


def applies(name: str, options: TrainOptions) -> bool:
    return next(_ruling_out(name, options), None) is None


def is_open(name: str, options: TrainOptions) -> bool:
    """Whether the option is left for training to pick."""
    given = getattr(options, name), getattr(options, name.removesuffix("_sum"), None)
    return given == (None, None) and applies(name, options)


def check(options: TrainOptions) -> TrainOptions:
    for name in options.changed():
        for choice in _ruling_out(name, options):
            fits = [value for value, spec in _SPECS[choice].items() if name in spec.options]
            raise _refusal(flag_of(name), choice, options, fits, _ADVICE.get(name, "drop it"))
    model, loss, optimizer = model_of(options), loss_of(options), optimizer_of(options)
    pairs: list[tuple[str, str, Callable[[Any], bool]]] = [
        ("model", "loss", model.takes_loss),
        ("model", "optimizer", model.takes_optimizer),
        ("loss", "model", lambda other: other.multiclass or not loss.multiclass),
        ("optimizer", "loss", optimizer.takes_loss),
    ]
    for name, choice, takes in pairs:
        if not takes(_SPECS[choice][getattr(options, choice)]):
            fits = [value for value, spec in _SPECS[choice].items() if takes(spec)]
            subject = f"{flag_of(name)} {getattr(options, name)}"
            raise _refusal(subject, choice, options, fits, "drop it")
    for name in ("l1", "l2"):
        if getattr(options, name) is not None and getattr(options, f"{name}_sum") is not None:
            raise UsageError(f"Give --{name} or --{name}-sum, not both.")
    optimizer.check(options)
    model.check(options)
    return options


def _ruling_out(name: str, options: TrainOptions) -> Iterator[str]:
    for choice, decided in _DECIDES.items():
        if name in decided.split() and name not in _SPECS[choice][getattr(options, choice)].options:
            yield choice


def _refusal(
    subject: str, choice: str, options: TrainOptions, fits: list[str], advice: str
) -> UsageError:
    flag = flag_of(choice)
    return UsageError(
        f"{subject} does not go with {flag} {getattr(options, choice)}. "
        f"Use {flag} {in_words(fits)}, or {advice}."
    )
