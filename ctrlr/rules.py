"""Which options go together: with each other, with a model that is resumed, and with `tune`."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from ctrlr.config.options import as_flags, flag_of, options_of
from ctrlr.config.train import GROUP_METRICS, FitOptions, TrainOptions, TuneOptions
from ctrlr.errors import ModelError, UsageError
from ctrlr.losses.base import loss_of
from ctrlr.models.base import model_of
from ctrlr.models.trained import TrainedModel
from ctrlr.optim.base import DescentSpec, optimizer_of
from ctrlr.registry import LOSSES, MODELS, OPTIMIZERS, in_words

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
_FOUND = {"cross", "quantiles", "counts"}  # by --model auto
# Giving one of these retires the picked or stored values that would contradict or shadow it.
_REPLACES = {"l2": ("l2_sum",), "l2_sum": ("l2",), "l1": ("l1_sum",), "l1_sum": ("l1",)}
# In a new run these follow a given rate or penalty, so what was picked for them gives way too.
_FOLLOWERS = {
    "lr": ("factor_lr", "layer_lr"),
    "l2": ("factor_l2_sum",),
    "l2_sum": ("factor_l2_sum",),
}


class Conflict(NamedTuple):
    """Two things that cannot both be asked for. Each is its flags, or false if it was not asked."""

    first: object
    second: object
    advice: str | Callable[[], str] = "Drop one of them."  # a call may have to load every spec


def _refuse(conflicts: Iterable[Conflict]) -> None:
    for first, second, advice in conflicts:
        if first and second:
            advice = advice if isinstance(advice, str) else advice()
            raise UsageError(f"{first} does not go with {second}. {advice}")


def _conflicts_of_specs(options: TrainOptions, resumed: bool = False) -> Iterator[Conflict]:
    """Those that hold: each is an option or a spec against the spec that one choice names."""

    def advice(choice: str, takes: Callable[[Any], bool], name: str) -> str:
        fits = in_words([value for value, spec in _SPECS[choice].items() if takes(spec)])
        if resumed:
            return f"Drop it, or start afresh with {flag_of(choice)} {fits}."
        has_prior = name.startswith("l2") and "prior_variance" in optimizer_of(options).options
        otherwise = "give --prior-variance instead" if has_prior else "drop it"
        otherwise = "give rows weights" if name == "positive_weight" else otherwise
        return f"Use {flag_of(choice)} {fits}, or {otherwise}."

    def lists(name: str) -> Callable[[Any], bool]:
        return lambda spec: name in spec.options

    model, loss = model_of(options), loss_of(options)
    for name, choice, takes in [
        *((x, choice, lists(x)) for x in options.changed() for choice in ruling_out(x, options)),
        ("model", "loss", model.takes_loss),
        ("model", "optimizer", model.takes_optimizer),
        ("loss", "model", lambda other: other.multiclass or not loss.multiclass),
        ("optimizer", "loss", optimizer_of(options).takes_loss),
    ]:
        if not takes(_SPECS[choice][getattr(options, choice)]):
            subject = _flags(options, name) if name in _SPECS else flag_of(name)
            yield Conflict(
                subject, _flags(options, choice), functools.partial(advice, choice, takes, name)
            )


def _conflicts_of_a_run(
    options: FitOptions, resumed: TrainedModel | None, tuning: TuneOptions | None
) -> list[Conflict]:
    train, run, cluster = options.train, options.run, options.cluster
    spec, optimizer, encoder = model_of(train), optimizer_of(train), resumed and resumed.encoder
    encode, at = encoder.options if encoder else options.data.encode, resumed and resumed.checkpoint
    model, loss, rule = (_flags(train, name) for name in ("model", "loss", "optimizer"))
    search = None if resumed else search_flag(options)
    trees = train.trees and not resumed and "--trees"
    blending, counts = search if spec.searches else trees, encode.counts and "--counts"
    learned = encode.learned_flag() or (encoder and encoder.transform and "--trees")
    batches = _flags(train, "batch_size") if spec.in_batches(train) else None
    all_at_once = batches if optimizer.online else rule
    checkpoints = run.checkpoint_every and "--checkpoint-every"
    workers, here = cluster.wanted and cluster.flag, "Train on one machine, or drop it."
    live = encode.live and "--live"
    by_group = train.metric in GROUP_METRICS and _flags(train, "metric")
    lists = (encode.candidates and "--candidates") or (encode.group and "--group")
    outcomes, heads = encode.outcomes_flag(), len(encode.outputs) > 1 and encode.outcomes_flag()
    tables = (options.data.read.lookup or (encoder and encoder.tables)) and "--lookup"
    sampling = options.data.sampling
    return [
        Conflict(outcomes, not loss_of(train).log_odds and loss),
        Conflict(outcomes, checkpoints),
        Conflict(outcomes or tables or (options.data.read.as_of and "--as-of"), workers, here),
        Conflict(heads, encode.one_hot and "--one-hot"),
        Conflict(
            heads, min(sampling.keep_negatives, sampling.negatives_kept or 1) < 1 and "sampling"
        ),
        Conflict(heads, train.positive_weight != 1 and "--positive-weight"),
        Conflict(
            live or counts,
            0 in encode.delays and "--delay",
            "It counts the first of --labels, which must come at once.",
        ),
        Conflict(live, not loss_of(train).log_odds and loss),
        Conflict(live, checkpoints),
        Conflict(live or lists or by_group, workers, here),
        Conflict(live or by_group, tuning and tuning.folds and "--folds", "Use --valid."),
        Conflict(by_group, encode.label and not lists and "a log without groups", "Add --group."),
        Conflict(live, spec.fits_itself and model),
        Conflict(search or counts, not loss_of(train).log_odds and loss),
        Conflict(blending, train.positive_weight != 1 and "--positive-weight"),
        Conflict(blending or counts, checkpoints),
        Conflict(blending or learned, workers),
        Conflict(trees, trees and tree_conflict(options)),
        Conflict(resumed and "--resume", spec.fits_itself and model, "Train it anew."),
        Conflict(
            train.prunes and flag_of("max_features" if train.max_features else "expire_after"),
            spec.fits_itself and model,
            "It cannot drop features. Use --hash-bits or --min-count.",
        ),
        Conflict(
            next(map(flag_of, options.schema.changed()), None),
            not resumed and "a new model",
            "It changes a model on --resume. A new one takes --drop and --cross.",
        ),
        Conflict(
            options.data.read.positive_label is not None and "--positive-label",
            not loss_of(train).binary and f"{loss}, which learns labels as they are",
            lambda: f"Use --loss {LOSSES.names_where(lambda each: each.binary)}, or drop it.",
        ),
        Conflict(checkpoints, all_at_once, "Drop one of them: checkpoints need steps by the row."),
        Conflict(
            not spec.distributed and model,
            workers,
            lambda: f"Train on one machine, or use {MODELS.names_where(lambda x: x.distributed)}.",
        ),
        Conflict(not optimizer.distributed and rule, workers, "Use lbfgs, or one machine."),
        Conflict(train.batch_size not in (None, 1) and "--batch-size", workers, here),
        Conflict(
            at and at.shards and "A checkpoint from a cluster",
            not workers and "one machine",
            "Give --workers or --scheduler.",
        ),
        Conflict(workers, at and not at.shards and "a checkpoint from one machine", "Drop it."),
        Conflict(
            cluster.shards and _flags(cluster, "shards"),
            at and at.shards != cluster.shards and f"a checkpoint with --shards {at.shards}",
            "It cannot change.",
        ),
        Conflict(search, tuning and "tune", "It is a search of its own. Give it to train."),
        Conflict(
            counts,
            tuning and tuning.folds and "--folds",
            "It would carry labels from one fold to another. Use --valid.",
        ),
    ]


def _flags(options: Any, name: str) -> str:
    return as_flags({name: getattr(options, name)})


def ruling_out(name: str, options: TrainOptions) -> Iterator[str]:
    """The choices under which this option means nothing."""
    for choice, decided in _DECIDES.items():
        if name in decided.split() and name not in _SPECS[choice][getattr(options, choice)].options:
            yield choice


def is_open(name: str, options: TrainOptions) -> bool:
    """Whether the option is left for training to pick."""
    given = getattr(options, name), getattr(options, name.removesuffix("_sum"), None)
    return given == (None, None) and not any(ruling_out(name, options))


def check(options: TrainOptions, resumed: bool = False) -> TrainOptions:
    _refuse(_conflicts_of_specs(options, resumed))
    for name in ("l1", "l2"):
        if getattr(options, name) is not None and getattr(options, f"{name}_sum") is not None:
            raise UsageError(f"Give --{name} or --{name}-sum, not both.")
    optimizer_of(options).check(options)
    model_of(options).check(options)
    return options


def with_implied(options: TrainOptions) -> TrainOptions:
    implied = model_of(options).implied
    return options.replace(**{name: implied[name] for name in implied.keys() - options.given})


def leaves_optimizer_open(options: TrainOptions) -> bool:
    return "optimizer" not in options.given | model_of(options).implied.keys()


def resolve(options: TrainOptions) -> TrainOptions:
    """The options of a new model, with those that the others imply, checked."""
    options = with_implied(options)
    if leaves_optimizer_open(options) and "optimizer" not in options.changed():
        options = options.replace(optimizer=_first_optimizer_for(options))
    if options.cap_outliers is None:
        options = options.replace(cap_outliers=caps_by_default(options))
    return check(options)


def _first_optimizer_for(options: TrainOptions) -> str:
    """An option counts even at its default, or `tune --lr-decay 0,1` would compare optimizers."""
    names = options.given.union(options.changed()).intersection(_DECIDES["optimizer"].split())
    model, loss = model_of(options), loss_of(options)
    for name in OPTIMIZERS:
        spec = OPTIMIZERS[name]
        if names <= spec.options and model.takes_optimizer(spec) and spec.takes_loss(loss):
            return name
    chosen = [_flags(options, name) for name in ("model", "loss") if name in options.changed()]
    flags = in_words([*chosen, *map(flag_of, sorted(names))], "and")
    raise UsageError(f"No optimizer goes with {flags} together. Drop one of them.")


def caps_by_default(options: TrainOptions) -> bool:
    """Under an unbounded loss a huge value may well belong to a huge label."""
    return optimizer_of(options).caps_outliers and loss_of(options).bounded_gradient


def resolved(
    options: FitOptions, resumed: TrainedModel | None = None, tuning: TuneOptions | None = None
) -> FitOptions:
    """With what is implied, or stored in the model that is resumed. Raises UsageError."""
    if resumed is None:
        options = options.replace(train=resolve(options.train))
    else:
        options = _without_search(options)
        read = options.data.read
        read = read.replace(positive_label=read.positive_label or resumed.positive_label)
        train = _resumed_options(resumed, options.train)
        options = options.replace(train=train, data=options.data.replace(read=read))
    _refuse(_conflicts_of_a_run(options, resumed, tuning))
    return options


def search_flag(options: FitOptions) -> str | None:
    """The option that asks for a search before training, if any does."""
    if model_of(options.train).searches:
        return _flags(options.train, "model")
    if options.data.encode.searches_crosses:
        return "--cross auto"
    return "--trees" if options.train.trees else None


def tree_conflict(options: FitOptions) -> str | None:
    """An option under which no blend can be made."""
    train, encode = options.train, options.data.encode
    conflicts = {
        _flags(train, "model"): model_of(train).has_layers,
        _flags(train, "optimizer"): not isinstance(optimizer_of(train), DescentSpec),
        "--no-bias": not train.bias,
        "--position": encode.position,  # the trees would learn its effect as the ads'
    }
    return next((flag for flag, given in conflicts.items() if given), encode.counts_conflict())


def _without_search(options: FitOptions) -> FitOptions:
    """For --resume with the first run's options, which keeps what that run found."""
    train, encode = options.train, options.data.encode
    if model_of(train).searches:
        train = train.replace(given=train.given - {"model"})
        encode = encode.replace(given=encode.given - _FOUND)
    if encode.searches_crosses:
        encode = encode.replace(cross=(), given=encode.given - {"cross"})
    return options.replace(train=train, data=options.data.replace(encode=encode))


def _resumed_options(model: TrainedModel, given: TrainOptions) -> TrainOptions:
    """The stored options, with those given anew in their place."""
    if model.is_frozen:
        raise ModelError(
            "A serving export cannot be resumed: it has no optimizer state. Give --resume the "
            "model that it was exported from."
        )
    stored, asked = model.options, given.explicit()
    anew = {name: value for name, value in asked.items() if value != getattr(stored, name)}
    if anew.get("cap_outliers") is False and not stored.cap_outliers:
        del anew["cap_outliers"]
    for name in anew:
        if model.checkpoint is not None or not options_of(TrainOptions)[name].adjustable:
            kind = "model" if model.checkpoint is None else "checkpoint"
            was = f"no {flag_of(name)}" if getattr(stored, name) is None else _flags(stored, name)
            raise UsageError(f"{flag_of(name)} cannot change on --resume: the {kind} has {was}.")
    retired = {other for name in anew for other in _FOLLOWERS.get(name, ())}
    retired &= set(model.history.picked)
    retired |= {other for name in anew for other in _REPLACES.get(name, ())}
    kept = {x: value for x, value in stored.changed().items() if x in asked or x not in retired}
    return check(TrainOptions(**{**kept, **anew}), resumed=True)
