"""The options of training, and which of them go together."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ctrlr import limits
from ctrlr.config.common import DEFAULT_SEED
from ctrlr.config.options import (
    SEED,
    SWITCH,
    Kind,
    Options,
    choice,
    flag_of,
    integer,
    listed,
    number,
    option,
    select,
)
from ctrlr.errors import UsageError, quoted

VECTOR_MODELS = ("fm", "ffm", "dnn", "deepfm")
NETWORKS = ("dnn", "deepfm")
BINARY_LOSSES = ("logistic", "hinge", "perceptron")
SOLVERS = ("lbfgs", "exact")  # they take all rows at once, where the others take steps
_DESCENT = ("adagrad", "sgd")
_ONLINE = (*_DESCENT, "ftrl", "bayes")

_RATE = number(above=0, most=1e30)
_PENALTY = number(least=0, most=1e30)
_BATCH = Kind("N|all", lambda value: "all" if value == "all" else integer(1).parse(value))


@dataclass(frozen=True)
class TrainOptions(Options):
    """What is None here, training picks."""

    GROUP = "Learning"

    model: str = option(
        "linear", choice("linear", *VECTOR_MODELS, "kernel"), "The kind of model.", "Model"
    )
    loss: str = option(
        "logistic", choice(*BINARY_LOSSES, "squared", "softmax"), "What to minimise.", "Model"
    )
    bias: bool = option(
        True, SWITCH, "Learn an intercept, never penalised. For kernel, only if given.", "Model"
    )
    optimizer: str = option("adagrad", choice(*_ONLINE, *SOLVERS), "How to minimise it.")
    lr: float | None = option(None, _RATE, "The learning rate. Default: picked.")
    lr_decay: float = option(
        0.0, number(least=0, most=1e6), "The rate becomes lr / (1 + X · epoch)."
    )
    l2: float | None = option(None, _PENALTY, "λ in mean loss + λ/2 · |w|². Default: picked.")
    l2_sum: float | None = option(
        None, _PENALTY, "Instead of --l2: λ is X over the rows read so far. LIBLINEAR's 1/C."
    )
    l2_mode: str = option(
        "lazy", choice("lazy", "touched"), "Decay all weights at each step, or a row's own."
    )
    l1: float | None = option(None, _PENALTY, "For ftrl: adds X · Σ|w| to the mean loss.")
    l1_sum: float | None = option(None, _PENALTY, "Instead of --l1: X over the rows read so far.")
    prior_variance: float | None = option(
        None, number(least=1e-12, most=1e12), "For bayes: each weight's prior. Default: picked."
    )
    forget: float = option(
        0.0, number(least=0, most=1), "For bayes: the share of certainty to drop at each --resume."
    )
    batch_size: int | str | None = option(
        None, _BATCH, "Rows for each step. Default: 1, or 512 for a network."
    )
    positive_weight: float = option(
        1.0, number(above=0, most=1e12), "Count each click X times. This inflates predictions."
    )
    shuffle: bool = option(True, SWITCH, "Shuffle rows, within windows of 65,536.")
    seed: int = option(DEFAULT_SEED, SEED, "Fixes shuffling, sampling and random starts.")
    epochs: int | None = option(
        None,
        integer(1),
        "Passes over the data; with --valid or a solver, the most. Default: 1, or picked.",
        "Stopping",
    )
    tolerance: float | None = option(
        None,
        number(above=0, below=1),
        "For lbfgs and exact: the relative gain, or residual, at which they have converged.",
        "Stopping",
    )
    metric: str = option("log_loss", choice("log_loss", "auc"), "What --valid watches.", "Stopping")
    patience: int = option(2, integer(1), "Stop after N epochs with no gain.", "Stopping")
    factors: int | None = option(
        None,
        integer(1, 4096, "K"),
        "Numbers in each embedding. Default: 8; 4 for ffm; 32 for a network without fields.",
        "Embeddings",
    )
    fields: int | None = option(
        None, integer(1, limits.FIELDS), "How many fields. Default: those seen first.", "Embeddings"
    )
    factor_lr: float | None = option(
        None, _RATE, "The embeddings' learning rate. Default: --lr, or picked.", "Embeddings"
    )
    factor_l2_sum: float | None = option(
        None,
        _PENALTY,
        "The embeddings' --l2-sum. Default: as the weights, or picked.",
        "Embeddings",
    )
    hidden: tuple[int, ...] = option(
        (128, 64), listed(integer(1, 1 << 16), "N,N,…"), "Widths of the layers.", "Networks"
    )
    layer_lr: float | None = option(
        None, _RATE, "The layers' learning rate. Default: a tenth of --lr, or picked.", "Networks"
    )
    activation: str = option("relu", choice("relu", "sigmoid"), "After each layer.", "Networks")
    dropout: float = option(
        0.0, number(least=0, below=1), "The share of hidden units to drop.", "Networks"
    )

    kernel: str = option(
        "rbf",
        choice("rbf", "poly", "linear"),
        "exp(−γ·|x − z|²), (γ·x·z + 1)^degree, or x·z.",
        "Kernel ridge",
    )
    gamma: float | None = option(None, _RATE, "The kernel's γ. Default: picked.", "Kernel ridge")
    degree: int = option(3, integer(1, 100), "Of the poly kernel.", "Kernel ridge")
    landmarks: int = option(
        2000,
        integer(1, limits.LANDMARKS, "M"),
        "Exact up to M rows; beyond, an approximation on M of them.",
        "Kernel ridge",
    )

    def __post_init__(self) -> None:
        for name in self.changed():
            for deciding, allowed, advice in _ONLY_WITH.get(name, ()):
                self._require(flag_of(name), deciding, allowed, advice)
        for (name, value), needs in _VALUE_ONLY_WITH.items():
            for deciding, allowed in needs.items() if getattr(self, name) == value else ():
                self._require(f"{flag_of(name)} {value}", deciding, allowed, "")
        for name in ("l1", "l2"):
            if getattr(self, name) is not None and getattr(self, f"{name}_sum") is not None:
                raise UsageError(f"Give --{name} or --{name}-sum, not both.")
        if self.optimizer == "sgd" and (self.lr or 0) * (self.l2 or 0) >= 1:
            raise UsageError("With sgd, --lr times --l2 must be below 1. Lower one of them.")
        if self.optimizer == "bayes" and (self.epochs or 1) > 1:
            raise UsageError("bayes makes one pass: a second would count each row twice.")
        if self.batch_size not in (None, 1) and self.model in ("fm", "ffm"):
            raise UsageError(f"--model {self.model} learns row by row: drop --batch-size.")
        if self.in_batches and self.l2_mode == "touched":
            raise UsageError("--l2-mode touched goes row by row: drop it, or --batch-size.")
        if self.batch_size == "all" and self.model in NETWORKS:
            raise UsageError("A network needs mini-batches: give --batch-size a number.")
        if self.model in NETWORKS and not 1 <= len(self.hidden) <= 32:
            raise UsageError("--hidden needs from 1 to 32 widths, as in 128,64.")

    def _require(self, subject: str, deciding: str, allowed: tuple[str, ...], advice: str) -> None:
        if (value := getattr(self, deciding)) not in allowed:
            either = " or ".join(filter(None, (", ".join(allowed[:-1]), allowed[-1])))
            raise UsageError(
                f"{subject} does not go with {flag_of(deciding)} {value}. "
                f"Use {flag_of(deciding)} {either}{advice or ', or drop it'}."
            )

    @property
    def wants_fields(self) -> bool:
        return self.model in ("ffm", *NETWORKS)

    @property
    def in_batches(self) -> bool:
        """Whether a linear model steps by more than one row."""
        return self.model == "linear" and self.batch_size not in (None, 1)


def train_options(given: Mapping[str, Any]) -> TrainOptions:
    """From the user's options of any class, with those that the others imply."""
    return TrainOptions.parse(_with_implied(select(TrainOptions, given)))


def _with_implied(values: Mapping[str, Any]) -> Mapping[str, Any]:
    if values.get("model") == "kernel":
        return {"loss": "squared", "optimizer": "exact", "bias": False, **values}
    return values


def applicable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Checked values, less those to which the others leave no meaning."""
    deciding = {**vars(TrainOptions()), **_with_implied(values)}
    return {
        name: value
        for name, value in values.items()
        if all(deciding[other] in allowed for other, allowed, _ in _ONLY_WITH.get(name, ()))
    }


_STEPPED = ("optimizer", (*_DESCENT, "ftrl"), "")
_PENALISED = ("optimizer", (*_DESCENT, "ftrl", *SOLVERS), ", or give --prior-variance instead")
_WITH_VECTORS, _WITH_LAYERS = ("model", VECTOR_MODELS, ""), ("model", NETWORKS, "")
_WITH_KERNEL = ("model", ("kernel",), "")

# For each option: another that decides whether it means anything, and the values at which it does.
_ONLY_WITH: dict[str, list[tuple[str, tuple[str, ...], str]]] = {
    "lr": [_STEPPED],
    "lr_decay": [("optimizer", _DESCENT, "")],
    "l2": [_PENALISED],
    "l2_sum": [_PENALISED],
    "l2_mode": [("optimizer", _DESCENT, "")],
    "l1": [("optimizer", ("ftrl",), "")],
    "l1_sum": [("optimizer", ("ftrl",), "")],
    "prior_variance": [("optimizer", ("bayes",), "")],
    "forget": [("optimizer", ("bayes",), "")],
    "batch_size": [("optimizer", _DESCENT, "")],
    "tolerance": [("optimizer", SOLVERS, ""), ("model", ("linear",), "")],
    "epochs": [("model", ("linear", *VECTOR_MODELS), "")],
    "patience": [("optimizer", _ONLINE, "")],
    "positive_weight": [("loss", BINARY_LOSSES, ", or give rows weights")],
    "metric": [("loss", BINARY_LOSSES, "")],
    "bias": [("model", ("linear", "fm", "ffm", "kernel"), "")],
    "factors": [_WITH_VECTORS],
    "factor_lr": [_WITH_VECTORS],
    "factor_l2_sum": [_WITH_VECTORS],
    "fields": [("model", ("ffm", *NETWORKS), "")],
    "hidden": [_WITH_LAYERS],
    "layer_lr": [_WITH_LAYERS],
    "activation": [_WITH_LAYERS],
    "dropout": [_WITH_LAYERS],
    "kernel": [_WITH_KERNEL],
    "gamma": [_WITH_KERNEL, ("kernel", ("rbf", "poly"), "")],
    "degree": [_WITH_KERNEL, ("kernel", ("poly",), "")],
    "landmarks": [_WITH_KERNEL],
}
_VALUE_ONLY_WITH: dict[tuple[str, str], dict[str, tuple[str, ...]]] = {
    **{("model", model): {"optimizer": _DESCENT} for model in VECTOR_MODELS},
    ("model", "kernel"): {"loss": ("squared",), "optimizer": ("exact",)},
    ("loss", "softmax"): {"model": ("linear",)},
    ("optimizer", "bayes"): {"loss": ("logistic",)},
    ("optimizer", "lbfgs"): {"loss": ("logistic", "squared", "softmax")},
    ("optimizer", "exact"): {"loss": ("squared",)},
}


@dataclass(frozen=True)
class Interval:
    rows: int | None = None
    seconds: float | None = None


def _interval(value: Any) -> Interval:
    if isinstance(value, Interval):
        return value
    # As everywhere, 5m is minutes and 5M is millions.
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?(s|m|min|h|k|K|M)", str(value).strip())
    if not match:
        try:
            return Interval(rows=integer(1).parse(value))
        except ValueError:
            raise ValueError(f"{quoted(str(value))} is neither rows nor 90s, 10m or 2h") from None
    if match[2] in "kKM":
        return Interval(rows=max(1, round(float(match[1]) * (1e6 if match[2] == "M" else 1e3))))
    return Interval(seconds=float(match[1]) * {"s": 1, "h": 3600}.get(match[2], 60))


@dataclass(frozen=True)
class RunOptions(Options):
    """How one run of training goes about it. A model stores none of this."""

    GROUP = "Resources"

    checkpoint_every: Interval | None = option(
        None,
        Kind("ROWS|TIME", _interval),
        "Save MODEL.ckpt this often, as in 5000000 or 10m, and when stopped by a signal.",
    )
    hogwild: bool = option(False, SWITCH, "Learn on all threads at once. Runs then differ a bit.")
