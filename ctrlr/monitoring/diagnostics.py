"""Signs that a log, a run or a model is going wrong, which its user could not see otherwise.

Each check is a function that yields findings. To add one, write it and list it where `warn` is
called for its moment: on a log's first rows, before, after reading, after training, or scoring.
"""

import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ctrlr.config.train import CheckOptions, TrainOptions
from ctrlr.data.block import Labels
from ctrlr.data.profile import LogProfile, most_unseen, past_of
from ctrlr.data.windows import Rows, Window
from ctrlr.errors import DataError, ModelError, about, quoted
from ctrlr.features.fields import CATEGORY, FieldPart
from ctrlr.features.hashing import hash_cells
from ctrlr.losses.base import loss_of
from ctrlr.metrics.results import log_losses, sigmoid
from ctrlr.models import linear
from ctrlr.models.base import ModelSpec
from ctrlr.models.trained import TrainedModel
from ctrlr.monitoring.drift import Finding, find_changes
from ctrlr.monitoring.statistics import LabelTotals, StatsCollector, explained_share
from ctrlr.optim.objective import solver_of
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.progress import Observer

log = logging.getLogger(__name__)

_FIRST_ROWS, _FEWEST_ROWS, _FEWEST_OF_A_CLASS = 10_000, 50, 5  # for a log's columns
_UNIQUE_SHARE, _EXPLAINED_SHARE = 0.95, 0.9
_NUMBER = re.compile(r"\s*[-+]?(?=[.]?\d)\d*(?:[.](\d*))?([eE][-+]\d+)?\s*")
_ROWS_TO_TELL = 100
_LARGELY, _NEARLY_ALL = 0.5, 0.8  # of a column's rows. The second is for want of a profile.
_SLIGHT = 1e-3  # of the loss
_CHANCE_NATS = 4.0  # a gain in summed log loss that luck alone may bring
_FEWEST_OF_A_LABEL = 30  # rows; with fewer, held-out rows flatter a model by chance
_FAR = 6.0  # standard deviations


def warn(*checks: Iterable[Finding], about: str = "", most: int = 10) -> None:
    """`about` names the data. What does not fail is only a note."""
    for check in checks:
        findings = list(check)
        for each in findings[:most]:
            level = logging.WARNING if each.fails else logging.INFO
            log.log(level, "%s%s", f"{about}: " * bool(about), each.message)
        if len(findings) > most:
            log.warning("the same goes for %d more.", len(findings) - most)


class ColumnChecks(Observer):
    """Columns that are likely mistakes, going by a raw log's first rows."""

    def __init__(self) -> None:
        self._parts: list[FieldPart] = []
        self._fractional: list[FieldPart] = []
        self._values: list[Array] = []
        self._labels: list[Array] = []
        self._room = _FIRST_ROWS

    def on_batch(self, batch: Any, checked: Any, featurizer: Any, block: Any, /) -> None:
        rows, labels = (each[: self._room] for each in checked.outcomes[:2])
        if not len(rows):
            return
        alone = {each.parts[0] for each in featurizer.encoder.column_fields if len(each.parts) == 1}
        self._parts = [part for part in featurizer.parts if part in alone]
        if not self._labels:
            self._fractional = [part for part in self._parts if _is_fractional(batch, part)]
        buckets = checked.numbers[: len(featurizer.numbers)].view(np.uint64) >> 50
        values = np.concatenate([hash_cells(checked.cells), buckets.astype(np.uint32)])
        self._values.append(values[np.ix_([part in alone for part in featurizer.parts], rows)])
        self._labels.append(labels)
        self._room -= len(rows)
        if not self._room:
            self.on_read(None)

    def on_window(self, window: Window, ids: Array, /) -> None:
        if window.is_short:
            self.on_read(None)

    def on_read(self, data: Any, /) -> None:
        if not self._labels:
            return
        labels, values = np.concatenate(self._labels), np.hstack(self._values)
        self._labels, self._values, self._room = [], [], 0
        clicks, ones, unique, leaking = labels == 1, np.ones(len(labels)), [], []
        binary = np.isin(labels, (-1, 0, 1)).all()
        enough = binary and min(clicks.sum(), (~clicks).sum()) >= _FEWEST_OF_A_CLASS
        for part, own in zip(self._parts, values, strict=True) if len(ones) >= _FEWEST_ROWS else ():
            _, codes, counts = np.unique(own, return_inverse=True, return_counts=True)
            codes[counts[codes] < 3] = len(counts)  # that a value is rare may itself tell
            if part.kind == CATEGORY and len(counts) >= _UNIQUE_SHARE * len(codes):
                unique += [part] * (part not in self._fractional)
            elif enough and explained_share(clicks, codes, ones) >= _EXPLAINED_SHARE:
                leaking.append(part)
        for check, parts, fault in (
            (
                "fractional",
                self._fractional,
                "holds fractional numbers, and each is a category of its own. "
                "Name it with --numeric or --real.",
            ),
            (
                "unique",
                unique,
                "is nearly unique per row, so it teaches nothing and fills the model. "
                "Leave it out with --drop.",
            ),
            (
                "leak",
                leaking,
                "all but gives the label away: it may leak. If it is not known before the label, "
                "leave it out with --outcomes.",
            ),
        ):
            warn(Finding(check, x.column, f"the column {quoted(x.column)} {fault}") for x in parts)


def _is_fractional(batch: Any, part: FieldPart) -> bool:
    words = batch.cells([part.column]).words(0, 100) if part.kind == CATEGORY else ()
    cells = [cell for cell in words if cell]
    if not any("." in cell or "," in cell for cell in cells):
        return False
    numbers = [match for cell in cells if (match := _NUMBER.fullmatch(cell.replace(",", ".")))]
    return len(numbers) >= 0.9 * len(cells) and any(
        (match[1] or "").strip("0") for match in numbers
    )


class Diagnostics(Observer):
    """Those of one run of training. Its `stats` must observe the run too, ahead of it."""

    def __init__(self, options: TrainOptions) -> None:
        self.stats, self._options = StatsCollector(options), options
        self._name, self._held_out = "", None

    def before_training(self, name: str, negatives_kept: float) -> None:
        self._name = name
        warn(_shifts(self._options, negatives_kept))

    def on_read(self, data: Any, /) -> None:
        self._held_out = data and data.validation
        encoder = data and data.dataset.encoder
        # Rows that come again for their late labels may bring none.
        if not (self.stats.totals.sums[1, 0] or (encoder and encoder.options.delay)):
            raise DataError(
                "every row has a weight of 0, so there is nothing to learn.", self._name
            )
        warn(_one_label(self.stats.totals, self._options), about=self._name)

    def check_held_out(self, model: TrainedModel, held_out: Any) -> None:
        warn(_unknown_classes(model, held_out))

    def after_training(self, model: TrainedModel) -> None:
        """While the held-out rows are still there."""
        self.check_held_out(model, self._held_out)
        if not self.stats.totals.sums[1, 0]:
            return
        warn(_outliers(model, self.stats), about=self._name, most=3)
        warn(_convergence(model), worse := list(_divergence(model, self.stats.totals)))
        if not worse:
            warn(_no_better_than_a_constant(model, self.stats), about=self._name)


def _shifts(options: TrainOptions, negatives_kept: float) -> Iterator[Finding]:
    log_odds = loss_of(options).log_odds
    if options.positive_weight != 1 and log_odds:
        message = (
            "--positive-weight shifts predictions on purpose, and that is not undone. "
            "For true rates, run `ctrlr calibrate` afterwards."
        )
        yield Finding("shift", None, message)
    if negatives_kept != 1 and not log_odds:
        message = "only the logistic loss can correct for --keep-negatives or --negatives-kept."
        yield Finding("shift", None, message)


def _one_label(totals: LabelTotals, options: TrainOptions) -> Iterator[Finding]:
    if loss_of(options).labels is not Labels.REAL and not totals.changes and totals.rows > 1:
        yield Finding("label", None, "every row has the same label.")


def _unknown_classes(model: TrainedModel, held_out: Any) -> Iterator[Finding]:
    windows = held_out.spool if model.classes and held_out else ()
    if not all(np.isin(each.rows.labels, model.classes).all() for each in windows):
        message = f"{held_out.name}: its log loss leaves out classes that training lacks."
        yield Finding("classes", None, message)


def _outliers(model: TrainedModel, stats: StatsCollector) -> Iterator[Finding]:
    encoder = model.encoder if stats.outliers else None
    columns = encoder.real_columns() if encoder else {}
    for index, found in sorted(stats.outliers.items(), key=lambda item: -item[1].count):
        column = columns.get(index)
        name = encoder.title(index) if encoder else f"feature {index}"
        message = (
            f"{name} is far above its usual size in "
            f"{found.count:,} row{'s' * (found.count > 1)}, at over {found.largest / 2:.6g}. The "
            f"model caps it at {model.caps[index]:g}, when scoring too. "
            + "If that is a code for no value, name it with --missing. " * bool(column)
            + "To keep such values, give --no-cap-outliers."
        )
        yield Finding("outliers", column, message)


def _convergence(model: TrainedModel) -> Iterator[Finding]:
    options, best, notes = model.options, model.history.best, list[str | None]()
    if model.spec.fits_itself:
        notes.append(model.spec.describe_fit(options, best["rows"]))
    elif not model.optimizer.online:
        if tolerance := solver_of(options).loosened(options, best["rows"]):
            notes.append(f"Picked --tolerance {tolerance:g} for this many rows.")
        if best["converged"]:
            notes.append(f"{options.optimizer} converged after {best['passes']} passes.")
    elif best.get("converged"):
        notes.append("The data is small, so the model is its exact optimum.")
    yield from (Finding("convergence", None, note, 0) for note in notes if note)
    if not best.get("converged", True):
        flag = "--epochs" if best["passes"] >= (options.epochs or math.inf) else "--l2"
        stopped = f"{options.optimizer} stopped after {best['passes']} passes"
        yield Finding("convergence", None, f"{stopped}, before it converged. Raise {flag}.")


def _divergence(model: TrainedModel, totals: LabelTotals) -> Iterator[Finding]:
    (weight, _, squares), loss = totals.sums[1], model.history.best["train_loss"]
    null = model.loss.null_loss(squares / weight, len(model.classes))
    if null and loss > 1000 * null:
        raise ModelError(f"Training diverged: its loss is {loss:.3g}. Lower --lr, or omit it.")
    if null and loss > 2 * null and totals.rows >= _ROWS_TO_TELL:
        message = f"the training loss of {loss:.3g} is worse than guessing. Lower --lr."
        yield Finding("divergence", None, message)


class _Outcome(NamedTuple):
    """Weighted sums over some rows."""

    weight: float
    clicks: float
    predicted: float
    loss: float
    variance: float  # of clicks less predicted, by chance

    @classmethod
    def of(cls, model: TrainedModel, spec: ModelSpec, parts: Sequence[Rows]) -> "_Outcome":
        sums = np.zeros(5)
        for rows in parts:
            margins, weights = spec.margins(model.parameters, rows), rows.weights.astype(float)
            losses, chances = log_losses(rows.labels > 0, margins), sigmoid(margins)
            errors = weights * (rows.labels - chances) ** 2
            terms = np.ones(len(weights)), rows.labels, chances, losses, errors
            sums += [(weights * term).sum() for term in terms]
        return cls(*sums.tolist())

    def is_far_off(self, ratio: float) -> bool:
        least, most = sorted((self.clicks, self.predicted))
        return most > ratio * least and most - least > _FAR * math.sqrt(max(self.variance, most))

    def in_words(self, event: str) -> str:
        predicted, actual = (each / self.weight for each in (self.predicted, self.clicks))
        return f"the model predicts a {event} rate of {predicted:.3g}, where it is {actual:.3g}"


def _no_better_than_a_constant(model: TrainedModel, stats: StatsCollector) -> Iterator[Finding]:
    """With --positive-weight it is meant to be off, and training has said so."""
    totals, tells = stats.totals, model.loss.log_odds and model.options.positive_weight == 1
    if tells and totals.rows >= _ROWS_TO_TELL and totals.changes:
        weight, clicks, _ = totals.sums[1].tolist()
        for message in _shortcomings(model, clicks, weight, stats.thinned.parts):
            yield Finding("model", None, message)


def _shortcomings(
    model: TrainedModel, clicks: float, weight: float, sample: Sequence[Rows]
) -> Iterator[str]:
    """`clicks` and `weight` are of all training rows, and `sample` has a few of those."""
    history = model.history
    best, base = history.best, _entropy(clicks / weight)
    own = _Outcome.of(model, model.spec, sample)
    name, loss, constant, rows = "training", best["train_loss"], base, weight
    if "valid_ctr" in best:
        name, loss, rows = "validation", best["valid_log_loss"], best["valid_weight"]
        constant = _entropy(best["valid_ctr"])
    elif "cv_normalized_entropy" in best:
        name, loss = "cross-validated", base * best["cv_normalized_entropy"]
    elif model.optimizer.online:
        name, loss = "progressive", model.history.epochs[0]["train_loss"]
    rows = min(rows * _rows_per_weight(sample), 100 * best["rows"])
    if constant and loss > constant * (1 - _SLIGHT) - _CHANCE_NATS / rows:
        yield (
            f"the {name} log loss of {loss:.4g} is not clearly below the base rate's "
            f"{constant:.4g}. {_advice(model)}"
        )
    elif (rarer := min(history.positives, history.rows - history.positives)) < _FEWEST_OF_A_LABEL:
        labels = (
            ("clicks", "non-clicks")
            if model.event == "click"
            else (model.event, f"no {model.event}")
        )
        label = labels[rarer != history.positives]
        yield f"with {label} in only {rarer} rows, the model may be no better than the base rate."
    elif own.weight and own.loss > own.weight * _entropy(own.clicks / own.weight) + 3 * _FAR:
        yield (
            "on the rows that it learned from, the final model is worse than the base rate. If "
            "they are sorted by anything but time, shuffle them with `ctrlr split --random`."
        )
    elif model.spec.has_embeddings and not model.spec.has_layers and own.weight:
        without = _Outcome.of(model, linear.SPEC, sample)
        if without.loss < own.loss * (1 + _SLIGHT):
            yield "the interactions added nothing, so --model linear does as well, and is faster."
    if own.weight and own.is_far_off(1.5):
        yield (
            f"on the rows that it learned from, {own.in_words(model.event)}. Unless the rate "
            "changed that much in time, shuffle the rows with `ctrlr split --random`, or leave "
            "out --lr."
        )
    elif "valid_ctr" in best:
        counts = (rows * best[key] for key in ("valid_ctr", "valid_mean_prediction"))
        if (held_out := _Outcome(rows, next(counts), next(counts), loss, 0.0)).is_far_off(1.2):
            yield (
                f"on the validation rows {held_out.in_words(model.event)}. If "
                f"{about(model.event, 'non-clicks')} were sampled, give --negatives-kept. If the "
                "rate has changed, run `ctrlr calibrate` on recent rows."
            )


def _rows_per_weight(sample: Sequence[Rows]) -> float:
    """Weights that are no counts would make a few rows pass for many (Kish)."""
    weights = np.concatenate([np.zeros(0), *(rows.weights for rows in sample)])
    return float(weights.sum() / (weights @ weights)) if (weights % 1).any() else 1.0


def _entropy(rate: float) -> float:
    return -sum(share * math.log(share) for share in (rate, 1 - rate) if share > 0)


def _advice(model: TrainedModel) -> str:
    if model.optimizer.self_tuning and {"lr", "prior_variance"} <= set(model.history.picked):
        return "Check the label and the columns, add rows, or try --model fm or --cross."
    return "Try the default --optimizer with no rate or penalty, and check the label and columns."


def warn_of_drift(
    model: TrainedModel, period: LogProfile, options: CheckOptions, name: str
) -> None:
    """For a log that is about to join the model's profile."""
    found = find_changes(period, model, options) if model.profile else []
    unlike = "it is unlike the logs learned before."
    failing = (Finding(x.check, x.column, f"{unlike} {x.message}") for x in found if x.fails)
    warn(failing, about=name, most=8)


def unseen_values(
    model: TrainedModel, stats: StatsCollector, entries: int, unseen: int, is_matrix: bool
) -> Iterator[Finding]:
    """Among rows that were scored, unless that is usual for the column, as for a user's id."""
    if unseen > 0.9 * entries and (model.encoder if is_matrix else entries >= _ROWS_TO_TELL):
        cause = "It was trained on a table or a raw log, so give it one." * is_matrix
        cause = cause or "Was it encoded another way?"
        yield Finding("unseen", None, f"the model knows under a tenth of its features. {cause}")
    elif model.encoder is not None and stats.sample.rows_seen >= _ROWS_TO_TELL:
        from ctrlr.monitoring.profile import sampled_rows, unseen_shares  # LibSVM needs neither

        unusual = []
        for column, share in unseen_shares(
            model, sampled_rows(stats.sample, model.encoder)
        ).items():
            past = past_of(model.profile, column)
            if column in (each.key for each in model.encoder.tables):
                continue  # its table tells of new ones, or the lack of them is counted
            if share > (max(_LARGELY, most_unseen(past, 0.1)) if past else _NEARLY_ALL):
                unusual.append(f"{quoted(column)} ({share:.0%})")
        if unusual:
            names = ", ".join(unusual[:5]) + ", …" * (len(unusual) > 5)
            message = (
                f"the model has never seen most values of {names}, so it cannot tell them "
                "apart. They may be spelled in a new way, or in the wrong column."
            )
            yield Finding("unseen", None, message)
