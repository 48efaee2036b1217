"""What a model is, which of its weights are the strongest, and a row's margin as a sum of terms."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ctrlr.config.encode import DataOptions
from ctrlr.config.options import as_flags
from ctrlr.config.scoring import InspectOptions
from ctrlr.data.block import Block
from ctrlr.data.feature_map import BIAS, FIRST_FEATURE, UNSEEN
from ctrlr.errors import ModelError, UsageError, about, masked
from ctrlr.evaluation.scores import is_libsvm
from ctrlr.evaluation.wording import epoch_figures
from ctrlr.features.dataset import Data
from ctrlr.inference.coefficients import Coefficients
from ctrlr.inference.predictor import Predictor, ScoredStream
from ctrlr.io.inputs import Matrix, replayable
from ctrlr.models.trained import TrainedModel
from ctrlr.registry import MODELS
from ctrlr.rules import caps_by_default
from ctrlr.runtime.arrays import Array

log = logging.getLogger(__name__)

Term = dict[str, Any]

# Pairs are listed among this many of a row's features, those with the longest x·v.
_PAIRED = 512


def describe_model(model: TrainedModel) -> dict[str, Any]:
    """The facts that `inspect --json` prints before the weights."""
    options, history, encoder = model.options, model.history, model.encoder
    bias = nonzero = encoding = None
    # An export of format 2 may have taken an address from its vocabulary for one.
    tests = [row for row in model.test_rows if all(masked(t) == t for t in row["tokens"])]
    if model.spec.has_weights:
        weights = model.parameters.weights()
        bias = (weights[BIAS] if model.classes else weights[BIAS, 0]).tolist()
        nonzero = int(np.count_nonzero(weights[FIRST_FEATURE:]))
    if encoder is not None:
        encoding = {
            "fields": list(encoder.field_names),
            "dimensions": encoder.dimensions,
            "options": encoder.options.as_dict(),
        }
    return {
        "model": options.model,
        "loss": options.loss,
        "optimizer": options.optimizer,
        "features": model.feature_count,
        "nonzero_weights": nonzero,
        "bias": bias,
        "classes": list(model.classes) or None,
        "rows": history.rows,
        "positives": history.positives if model.loss.binary else None,
        "positive_label": model.positive_label,
        "negatives_kept": model.negatives_kept,
        "passes": history.passes,
        "best_epoch": history.best_epoch,
        "epochs": [dict(epoch) for epoch in history.epochs],
        "input_fingerprints": list(history.inputs),
        "checkpoint": model.checkpoint is not None,
        "calibration": None if model.calibration is None else model.calibration.stored(),
        "encoding": encoding,
        "picked": {name: getattr(options, name) for name in history.picked},
        "options": options.as_dict(),
    } | ({"serving": {"test_rows": tests}} if model.is_frozen else {})


def model_facts(model: TrainedModel, described: Mapping[str, Any]) -> list[tuple[str, str]]:
    """What `describe_model` gave, in words."""
    history, encoder, bias = model.history, model.encoder, described["bias"]
    trained, features, epoch = f"{history.rows:,} rows", f"{model.feature_count:,}", ""
    if model.loss.binary and history.rows:
        share = history.positives / history.rows
        trained += about(model.event, f", {history.positives:,} clicks ({share:.3%})")
    if described["nonzero_weights"] is not None:
        features += f", with {described['nonzero_weights']:,} non-zero weights"
    if 1 <= history.best_epoch <= len(history.epochs):
        figures = ", ".join(epoch_figures(history.epochs[history.best_epoch - 1]))
        epoch = f"{history.best_epoch} of {len(history.epochs)}: {figures}"
    given = {k: v for k, v in model.options.changed().items() if k not in history.picked}
    if given.get("cap_outliers") == caps_by_default(model.options):
        del given["cap_outliers"]
    kept = model.negatives_kept
    facts = {
        "model": "{model}, {loss} loss, {optimizer}".format_map(described),
        "state": "a checkpoint: finish it with `ctrlr train --resume`" * described["checkpoint"],
        "kind": "a serving export, which cannot be resumed" * model.is_frozen,
        "features": features,
        "bias": "" if model.classes or bias is None else f"{bias:+.6g}",
        "classes": ", ".join(map(str, model.classes)),
        "trained on": trained,
        "positive label": model.positive_label,
        about(model.event, "non-clicks kept"): f"{kept:g}" * (kept < 1),
        "passes": f"{history.passes:,}",
        "epoch kept": epoch,
        "options given": as_flags(given),
        "options picked": as_flags(described["picked"]),
        "encoding": encoder and encoder.summary(),
        "encoded with": encoder and as_flags(encoder.options.changed()),
        "side tables": encoder
        and ", ".join(f"{len(x.keys):,} rows for {x.key}" for x in encoder.tables),
        "outputs": model.outputs and f"{', '.join(model.outputs)}; the rest is about the first",
        "calibration": model.calibration and model.calibration.method,
    }
    return [(name, text) for name, text in facts.items() if text]


def strongest_weights(
    model: TrainedModel,
    count: int,
    logs: Any = None,
    options: DataOptions = DataOptions(),
    thorough: bool = True,
) -> list[dict[str, Any]]:
    """The largest linear weights by size, each with its `index`, `name` and perhaps `class`.

    A hashed model's names come from `logs`: inputs, or a pyarrow Table.
    """
    if not model.spec.has_weights:
        return []
    weights = model.parameters.weights()[FIRST_FEATURE:]
    features, outputs = np.divmod(largest(weights.reshape(-1), count), weights.shape[1])
    indices = model.features.ids[FIRST_FEATURE + features].tolist()
    names = feature_names(model, indices, logs, options, thorough)
    return [
        {"index": index, "name": names.get(index), "weight": float(weights[feature, output])}
        | ({"class": model.classes[output]} if model.classes else {})
        for index, feature, output in zip(indices, features, outputs, strict=True)
    ]


def feature_names(
    model: TrainedModel,
    indices: Iterable[int],
    logs: Any,
    options: DataOptions,
    thorough: bool = True,
) -> dict[int, str]:
    if model.encoder is None:
        if logs is not None:
            raise UsageError("The model was trained on plain LibSVM, so no log names its features.")
        return {}
    if logs is None:
        names = model.encoder.names(indices)
    else:
        from ctrlr.features.logs import name_features

        names = name_features(model.encoder, indices, logs, options, thorough)
    return {index: " | ".join(map(masked, name.split(" | "))) for index, name in names.items()}


def largest(numbers: Array, count: int) -> Array:
    """The places of the `count` numbers farthest from 0, the farthest first. Zeros are left out."""
    sizes = np.abs(numbers)
    least = np.partition(sizes, -count)[-count] if 0 < count < len(sizes) else 0
    places = np.flatnonzero(sizes >= least if least else sizes)
    return places[np.argsort(-sizes[places], kind="stable")[:count]]


def explain_rows(
    model: TrainedModel,
    data: Data,
    options: InspectOptions,
    data_options: DataOptions,
    logs: Data | None = None,
) -> list[dict[str, Any]]:
    """The first rows, each with its `margin` and `terms`.

    Hashed features are named after `logs` or, if the data is a raw log, after that.
    """
    if not model.spec.additive:
        able = MODELS.names_where(lambda spec: spec.additive, "and")
        kind = model.options.model
        raise ModelError(f"--explain is for {able} models, and this is --model {kind}.")
    hashed = model.encoder is not None and model.encoder.vocabulary is None
    if logs is None and hashed and not isinstance(data, Matrix):
        if not isinstance(data, Sequence):
            logs = data
        elif not any(is_libsvm([each], data_options) for each in data):
            data = logs = replayable(data, data_options.resources)
    stream = Predictor(model).stream(data, data_options, labelled=False)
    explained = _Explainer(model, options.top).rows(stream)
    rows = list(itertools.islice(explained, options.rows))
    if next(explained, None) is not None:
        log.info("Stopped at --rows %d, before the end of the data.", options.rows)
    del explained, stream  # stops the reader, as the inputs may be read again

    features = [each for row in rows for term in row["terms"] for each in term.get("features", ())]
    names = feature_names(model, {each["index"] for each in features}, logs, data_options)
    for feature in features:
        feature["name"] = names.get(feature["index"])
    return rows


class _Explainer:
    def __init__(self, model: TrainedModel, most_terms: int) -> None:
        self._model, self._most_terms = model, most_terms
        self._numbers = Coefficients.by_slot(model)

    def rows(self, stream: ScoredStream) -> Iterator[dict[str, Any]]:
        before, plain, encoder = 0, self._model.plain, self._model.encoder
        fallback = plain and _Explainer(plain, self._most_terms)
        for block, margins in stream:
            scores, terms_of = stream.predictor.scores(margins), self._terms_in(block)
            stale = set(encoder.stale_rows(block).tolist() if fallback and encoder else ())
            if stale and fallback and encoder:
                plain_terms_of = fallback._terms_in(encoder.for_member(block, live=False))
            for row in range(block.rows):
                # Skipped rows count, so that the number is that of the row's line from predict.
                number = before + row + 1 + int(block.skipped.searchsorted(row, "right"))
                output = int(margins[row].argmax())
                terms, unseen = (plain_terms_of if row in stale else terms_of)(row, output)
                yield {
                    "row": number,
                    **({"class": self._model.classes[output]} if self._model.classes else {}),
                    "margin": _sum(terms),
                    "score": float(scores[row].max()),
                    "unseen": unseen,
                    "terms": terms,
                }
            before += block.rows + len(block.skipped)

    def _terms_in(self, block: Block) -> Callable[[int, int], tuple[list[Term], int]]:
        """For a row and an output: the terms, and how many values are unseen."""
        rows = Predictor(self._model).rows(block)
        values = np.ones(len(rows.slots)) if block.values is None else rows.values.astype(float)
        unseen = np.zeros(block.rows) + self._model.unseen_margins(rows)

        def terms_of(row: int, output: int) -> tuple[list[Term], int]:
            span = slice(*block.offsets[row : row + 2])
            terms = self._terms(rows.slots[span], values[span], output, unseen[row])
            return terms, int(np.count_nonzero(rows.slots[span] == UNSEEN))

        return terms_of

    def _terms(self, slots: Array, values: Array, output: int, unseen: float) -> list[Term]:
        model, numbers = self._model, self._numbers
        terms = [_term("bias", numbers.bias[output]), *self._feature_terms(slots, values, output)]
        if numbers.variances.shape[1]:
            variance = numbers.bias_variance + numbers.variances[slots, 0] @ values**2
            confidence = 1 / math.sqrt(1 + math.pi / 8 * variance)
            terms.append(_term("shrinkage", (confidence - 1) * _sum(terms)))
        if unseen:
            terms.append(_term("unseen", unseen))
        if model.sampling_shift:
            terms.append(_term("sampling", model.sampling_shift))
        if model.calibration is not None:
            margin = np.array(_sum(terms))
            terms.append(_term("calibration", model.calibration.apply(margin) - margin))
        return terms

    def _feature_terms(self, slots: Array, values: Array, output: int) -> list[Term]:
        """The largest terms of single features and of pairs, then the rest as one."""
        numbers = self._numbers
        singles = numbers.weights[slots, output] * values
        firsts, seconds, pairs, of_all_pairs = _pairs(numbers.vectors[slots], values)
        amounts = np.concatenate([singles, pairs])
        listed = largest(amounts, self._most_terms)
        terms = []
        for place in listed:
            pair = place - len(singles)
            entries = [place] if pair < 0 else [firsts[pair], seconds[pair]]
            features = [
                {"index": int(numbers.indices[slots[entry]]), "value": float(values[entry])}
                for entry in entries
            ]
            kind = "feature" if pair < 0 else "pair"
            terms.append(_term(kind, amounts[place]) | {"features": features})
        if len(listed) < np.count_nonzero(amounts) or (len(pairs) and len(slots) > _PAIRED):
            terms.append(_term("others", singles.sum() + of_all_pairs - _sum(terms)))
        return terms


def _pairs(vectors: Array, values: Array) -> tuple[Array, Array, Array, float]:
    """The two entries and the term of each pair that may be listed, and the sum over all pairs."""
    scaled = vectors.sum(axis=1) * values[:, None]
    squares = np.square(scaled).sum(axis=1)
    entries = np.sort(largest(squares, _PAIRED))
    firsts, seconds = np.triu_indices(len(entries), 1)
    products = scaled[entries] @ scaled[entries].T
    whole = (np.square(scaled.sum(axis=0)).sum() - squares.sum()) / 2
    return entries[firsts], entries[seconds], products[firsts, seconds], float(whole)


def _term(kind: str, amount: Any) -> Term:
    return {"kind": kind, "amount": float(amount)}


def _sum(terms: Sequence[Term]) -> float:
    return math.fsum(term["amount"] for term in terms)
