"""What searches and learned features go with, and what is left of them on --resume."""

from collections.abc import Iterator

from ctrlr.config.options import as_flags
from ctrlr.config.train import FitOptions
from ctrlr.losses.base import loss_of
from ctrlr.models.base import model_of
from ctrlr.models.trained import TrainedModel
from ctrlr.optim.base import DescentSpec, optimizer_of

_FOUND = {"cross", "quantiles", "counts"}


def search_flag(options: FitOptions) -> str | None:
    """The option that asks for a search before training, if any does."""
    if model_of(options.train).searches:
        return as_flags({"model": options.train.model})
    if options.data.encode.searches_crosses:
        return "--cross auto"
    return "--trees" if options.train.trees else None


def without_search(options: FitOptions) -> FitOptions:
    """For --resume with the first run's options, which keeps what that run found."""
    train, encode = options.train, options.data.encode
    if model_of(train).searches:
        train = train.replace(given=train.given - {"model"})
        encode = encode.replace(given=encode.given - _FOUND)
    if encode.searches_crosses:
        encode = encode.replace(cross=(), given=encode.given - {"cross"})
    return options.replace(train=train, data=options.data.replace(encode=encode))


def tree_conflict(options: FitOptions) -> str | None:
    """An option under which no blend can be made."""
    train, encode = options.train, options.data.encode
    conflicts = {
        as_flags({"model": train.model}): model_of(train).has_layers,
        as_flags({"optimizer": train.optimizer}): not isinstance(optimizer_of(train), DescentSpec),
        "--no-bias": not train.bias,
        "--position": encode.position,  # the trees would learn its effect as the ads'
    }
    return next((flag for flag, given in conflicts.items() if given), encode.counts_conflict())


def refusals(options: FitOptions, resumed: TrainedModel | None) -> Iterator[str]:
    train, encoder = options.train, resumed and resumed.encoder
    encode = encoder.options if encoder else options.data.encode
    search = None if resumed else search_flag(options)
    blending = search if model_of(train).searches else "--trees" * bool(train.trees and not resumed)
    counts = "--counts" * bool(encode.counts)
    learned = encode.learned_flag() or "--trees" * bool(encoder and encoder.transform)
    pairs = [
        (search or counts, not loss_of(train).log_odds and f"--loss {train.loss}"),
        (blending, train.positive_weight != 1 and "--positive-weight"),
        (blending, options.run.hogwild and model_of(train).searches and "--hogwild"),
        (blending or counts, options.run.checkpoint_every and "--checkpoint-every"),
        (blending or learned, options.cluster.wanted and options.cluster.flag),
        (blending and train.trees and "--trees", tree_conflict(options)),
    ]
    for first, second in pairs:
        if first and second:
            yield f"{first} does not go with {second}. Drop one of them."
