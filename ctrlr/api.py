"""The Python API. Its public names are those that `ctrlr` itself exports."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ctrlr.config import scoring
from ctrlr.config.common import ReadOptions, Resources
from ctrlr.config.encode import DataOptions
from ctrlr.config.options import AnyOptions, Options, integer, refuse_unknown
from ctrlr.config.train import CheckOptions, FitOptions, RunOptions, SchemaOptions, TrainOptions
from ctrlr.data.block import NO_GROUP, Labels, RowSpec, Source, Targets
from ctrlr.errors import DataError, UsageError
from ctrlr.evaluation.calibrate import calibrate_model
from ctrlr.evaluation.compare import compare_models
from ctrlr.evaluation.evaluate import evaluate_clicks, evaluate_model
from ctrlr.evaluation.inspect import describe_model, explain_rows, strongest_weights
from ctrlr.export.formats import check_export, export_model, format_for
from ctrlr.features.dataset import Data, open_for_scoring
from ctrlr.inference.predictor import Predictor
from ctrlr.io.frames import as_table, is_table
from ctrlr.io.inputs import Matrix, find_inputs
from ctrlr.io.scores import checked_arrays
from ctrlr.models.trained import TrainedModel
from ctrlr.persistence.container import MODEL_FILE
from ctrlr.persistence.model_file import load_model, save_model
from ctrlr.runtime.arrays import Array, memory_limit
from ctrlr.runtime.files import temporary_folder
from ctrlr.runtime.outputs import Guard
from ctrlr.training.resume import with_newer_tables
from ctrlr.workflows.train import train

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Path = str | os.PathLike[str]
Paths = Path | Sequence[Path]
PerRow = ArrayLike | None  # the labels or the weights of a matrix

_WIDEST = (1 << 63) - 1


class Model:
    """A trained model, from `fit` or `load`. It never changes, so threads may share it."""

    __module__ = "ctrlr"  # pickles name the public class, wherever its code may move

    def __init__(self, stored: TrainedModel) -> None:
        self._stored = stored

    def predict(self, data: Any, *, margin: bool = False, **options: Any) -> Array:
        """What `ctrlr predict` writes: a score for each row, or one for each class or output.

        `data` is a matrix, a table or paths. With `margin` the scores are logits. A bad row that
        `skip_bad_rows` lets pass scores NaN.
        """
        _, reading = _with_reading(Options, options)
        predictor = Predictor(self._stored, all_outputs=True)
        parts = []
        for block, margins in predictor.stream(_data_of(data), reading, labelled=False):
            scores = margins if margin else predictor.scores(margins)
            parts.append(np.insert(scores, block.skipped, np.nan, axis=0))
        return np.concatenate(parts)

    def score(self, row: Mapping[str, Any]) -> Any:
        """One raw row's score, as `predict` would give it, in microseconds.

        `row` maps each column to text, a number or None. The score is a float or, for softmax,
        an array. The first call makes the model ready, and takes far longer.
        """
        return self._predictor.score(row)

    def rank(self, context: Mapping[str, Any], candidates: Sequence[Mapping[str, Any]]) -> Any:
        """`score({**context, **candidate})` for each candidate, in their order, and far faster.

        To a model that was trained on lists, the candidates are one.
        """
        return self._predictor.rank(context, candidates)

    @functools.cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._stored)

    def live(self) -> "Live":
        """For a model trained with `live=`: a scorer that can be told of new events."""
        return Live(self._stored)

    def update(self, **options: Any) -> "Model":
        """A new model with the newer side tables of `lookup=`, as from `ctrlr update`."""
        return Model(with_newer_tables(self._stored, _with_reading(Options, options)[1].read))

    def evaluate(
        self, data: Any, labels: PerRow = None, weights: PerRow = None, **options: Any
    ) -> dict[str, Any]:
        """What `ctrlr eval --json` prints. Only a matrix takes `labels` and `weights`."""
        judging, reading = _with_reading(scoring.EvalOptions, options)
        data = _data_of(data, labels, weights)
        metrics = evaluate_model(self._stored, data, judging, reading).metrics
        if isinstance(data, Matrix):
            del metrics["unseen_entries"]
        return metrics

    def calibrate(
        self, data: Any, labels: PerRow = None, weights: PerRow = None, **options: Any
    ) -> "Model":
        """A new model whose probabilities fit these held-out rows, as from `ctrlr calibrate`."""
        how, reading = _with_reading(scoring.CalibrateOptions, options)
        data = _data_of(data, labels, weights)
        return Model(calibrate_model(self._stored.copy(), data, how.method, reading)[0])

    def explain(self, data: Any, **options: Any) -> list[dict[str, Any]]:
        """Each row's margin as a sum of terms: the `rows` of `ctrlr inspect --explain --json`."""
        explaining, reading = _with_reading(scoring.InspectOptions, options)
        return explain_rows(self._stored, _data_of(data), explaining, reading)

    def inspect(self, top: int = 20) -> dict[str, Any]:
        """What `ctrlr inspect --json` prints, with the `top` strongest weights."""
        top = scoring.InspectOptions.parse({"top": top}).top
        return describe_model(self._stored) | {"strongest": strongest_weights(self._stored, top)}

    def save(self, path: Path, *, force: bool = False) -> None:
        """It replaces an earlier model, and with `force` any file."""
        Guard(force=force).check(os.fspath(path), MODEL_FILE)
        save_model(self._stored, path)

    def export(self, path: Path, format: str | None = None, *, force: bool = False) -> None:
        """Write "serving", "onnx", "liblinear" or "tsv"; by default, as the extension says."""
        path = os.fspath(path)
        chosen = format_for(path, scoring.ExportOptions.parse({"format": format}))
        check_export(path, chosen, Guard(force=force))
        export_model(self._stored, path, chosen)

    @property
    def classes(self) -> tuple[int, ...]:
        """The class of each column of a softmax model's scores. Other models have none."""
        return self._stored.classes

    @property
    def outputs(self) -> tuple[str, ...]:
        """With `labels=` or `value=`, the name of each column of scores. `score` and `rank` then
        give a dict by these."""
        return self._stored.outputs

    def __repr__(self) -> str:
        options, count = self._stored.options, self._stored.feature_count
        return f"<ctrlr.Model: {options.model}, {options.loss} loss, {count:,} features>"

    def __getstate__(self) -> bytes:
        """A pickle holds the model's file, which later versions will read too."""
        with temporary_folder(None) as folder:
            save_model(self._stored, path := os.path.join(folder, "model"))
            with open(path, "rb") as file:
                return file.read()

    def __setstate__(self, content: bytes) -> None:
        with temporary_folder(None) as folder:
            with open(path := os.path.join(folder, "model"), "wb") as file:
                file.write(content)
            self._stored = load_model(path)


class Live:
    """A model with counters of its own, from `Model.live`. Threads may share it."""

    __module__ = "ctrlr"

    def __init__(self, stored: TrainedModel) -> None:
        from ctrlr.inference.feed import Feed  # it loads pyarrow

        if not (stored.encoder and stored.encoder.options.live):
            raise UsageError("The model was trained without live=, so it takes no events.")
        self._stored, self._encoder, self._feed = stored, stored.encoder, Feed(stored.encoder)
        self._predictor = Predictor(stored, self._feed)

    def observe(self, rows: Any) -> int:
        """Count impressions, each with its time and label, and return how many were new.

        `rows` is a list of dicts, a table or paths. If one is bad, none counts.
        """
        is_empty = isinstance(rows, list | tuple) and not rows
        return 0 if is_empty else self._feed.observe(_data_of(rows))

    def score(self, row: Mapping[str, Any]) -> Any:
        """As `Model.score`, with the events that are at least the model's delay older."""
        return self._predictor.score(row)

    def rank(self, context: Mapping[str, Any], candidates: Sequence[Mapping[str, Any]]) -> Any:
        """Likewise for `Model.rank`."""
        return self._predictor.rank(context, candidates)

    def save(self, path: Path, *, force: bool = False) -> None:
        """The model, with the counters as they are now."""
        encoder = self._encoder.copy()
        if self._feed.is_live:
            encoder.history.snapshots = (self._feed.snapshot(),)
        Model(dataclasses.replace(self._stored, encoder=encoder)).save(path, force=force)


def fit(
    data: Any,
    labels: PerRow = None,
    weights: PerRow = None,
    *,
    valid: Any = None,
    resume: Model | Path | None = None,
    **options: Any,
) -> Model:
    """Train as `ctrlr train` does. `options` are its flags, as in `model="fm", factors=8`.

    `data` is paths, a table, or a matrix with its `labels` and perhaps `weights`. So is `valid`,
    where a matrix comes as `(matrix, labels)` or `(matrix, labels, weights)`. A model given as
    `resume` is left as it is. For paths and tables, `labels` names columns, as --labels does.
    """
    are_names = all(isinstance(each, str) for each in _listed(labels))
    if are_names and (is_table(data) or _are_paths(data)):
        options, labels = options | {"labels": labels}, None
    refuse_unknown(options, TrainOptions, DataOptions, RunOptions, SchemaOptions, CheckOptions)
    fitting = FitOptions.parse(options)
    if fitting.run.checkpoint_every is not None:
        raise UsageError("Checkpoints are for the command line: use `ctrlr train`.")
    held_out = None
    if valid is not None:
        several = isinstance(valid, tuple) and len(valid) in (2, 3)
        parts = valid if several and not isinstance(valid[1], str | os.PathLike) else (valid,)
        held_out = _data_of(*parts, name="the validation matrix")
    reload = None
    if resume is not None:
        reload = resume._stored.copy if isinstance(resume, Model) else lambda: load_model(resume)
    rows, resumed = _data_of(data, labels, weights), reload() if reload else None
    return Model(train(rows, fitting, held_out, resumed, reload=reload))


def load(path: Path) -> Model:
    """Read a model that `Model.save` or the command line wrote."""
    return Model(load_model(path))


def compare(
    baseline: Model | Path,
    candidate: Model | Path,
    data: Any,
    labels: PerRow = None,
    weights: PerRow = None,
    **options: Any,
) -> dict[str, Any]:
    """What `ctrlr compare --json` prints. Its "outcome" is "better", "worse" or "unclear"."""
    comparing, reading = _with_reading(scoring.CompareOptions, options)
    first, second = (x if isinstance(x, Model) else load(x) for x in (baseline, candidate))
    data = _data_of(data, labels, weights)
    return compare_models(first._stored, second._stored, data, comparing, reading).metrics


def evaluate(
    labels: ArrayLike,
    scores: ArrayLike,
    weights: PerRow = None,
    *,
    margin: bool = False,
    threshold: float | None = None,
    at: int | None = None,
) -> dict[str, Any]:
    """What `ctrlr eval --scores --json` prints, for probabilities or, with `margin`, logits."""
    options = scoring.EvalOptions.parse({"threshold": threshold, "at": at})
    scored = checked_arrays(labels, scores, weights, probabilities=not margin)
    return evaluate_clicks([scored], margin, options).metrics


@overload
def read_libsvm(
    paths: Paths, *, width: int | None = None, extras: Literal[False] = False, **options: Any
) -> tuple["csr_array", Array]: ...
@overload
def read_libsvm(
    paths: Paths, *, width: int | None = None, extras: Literal[True], **options: Any
) -> tuple["csr_array", Array, dict[str, Array]]: ...
def read_libsvm(
    paths: Paths, *, width: int | None = None, extras: bool = False, **options: Any
) -> tuple[Any, ...]:
    """Read LibSVM or libffm rows into a float32 matrix and their labels, as they are written.

    Index k is column k in every file. `width` is the number of columns; by default the highest
    index is the last. With `extras`, a third result has the rows' "weights" and "qid", where the
    files have them. `options` are the flags for reading, such as `weighted=True`.
    """
    _, reading = _with_reading(Options, options)
    kind = Labels.BINARY if reading.read.positive_label else Labels.REAL
    needs = RowSpec(Labels.IGNORED if reading.read.no_labels else kind)
    inputs = find_inputs([paths] if isinstance(paths, str | os.PathLike) else paths)
    source = open_for_scoring(inputs, reading, needs).source
    try:
        width = None if width is None else integer(1).parse(width)
    except ValueError as error:
        raise UsageError(f"width: {error}") from None
    matrix, parts = _read_matrix(source, width, extras)
    if any(each.groups is not None for each in parts):
        for place, each in enumerate(parts):
            if each.groups is None:
                parts[place] = each._replace(groups=np.full(len(each.labels), NO_GROUP, np.uint64))
    labels, weights, groups, *_ = Targets.joined(parts)
    if needs.labels is Labels.IGNORED:
        labels[:] = np.nan
    more = {name: x for name, x in (("weights", weights), ("qid", groups)) if x is not None}
    return (matrix, labels, more) if extras else (matrix, labels)


def _read_matrix(
    source: Source, width: int | None, takes_weights: bool
) -> tuple["csr_array", list[Targets]]:
    """Entries go straight to their final arrays, so the matrix is not held twice."""
    from scipy.sparse import csr_array  # it is slow to import

    indices: Array = np.empty(0, np.int32)
    values: Array = np.empty(0, np.float32)
    ends, parts, end, highest = [np.zeros(1, np.int64)], [], 0, 0
    for block in source.blocks():
        if block.targets.weights is not None and not takes_weights:
            raise UsageError(f"{source.name} has row weights. Ask for them with extras=True.")
        highest = max(highest, int(block.indices.max(initial=0)))
        if highest >= (width or _WIDEST):
            bound = f"width={width:,}" if width else "a scipy matrix"
            advice = "" if width else " Pass the file itself to `fit` and `predict`."
            raise DataError(f"the index {highest:,} is too large for {bound}.{advice}", source.name)
        start, end = end, end + len(block.indices)
        kind = np.int32 if max(highest + 1, end) < 1 << 31 else np.int64
        if end > len(values) or kind != indices.dtype:
            # Pages cost nothing until written. Reading runs ahead, so the guess tends to be low.
            guess = min(8 * end / (source.fraction_read() or 1), memory_limit() / 16)
            size = max(2 * end, int(guess))
            values = _with_room(values[:start], size, np.float32)
            indices = _with_room(indices[:start], size, kind)
        indices[start:end] = block.indices
        values[start:end] = 1 if block.values is None else block.values
        ends.append(block.offsets[1:] + start)
        parts.append(block.targets)
    for array in (indices, values):
        array.resize(end, refcheck=False)
    offsets = np.concatenate(ends, dtype=indices.dtype)
    shape = len(offsets) - 1, width or highest + 1
    matrix = csr_array((values, indices, offsets), shape)
    matrix.sort_indices()
    return matrix, parts


def _with_room(array: Array, size: int, kind: DTypeLike) -> Array:
    larger = np.empty(size, kind)
    larger[: len(array)] = array
    return larger


def _with_reading(
    cls: type[AnyOptions], given: Mapping[str, Any]
) -> tuple[AnyOptions, DataOptions]:
    """Keywords are options of `cls`, or of how the data is read."""
    refuse_unknown(given, cls, ReadOptions, Resources)
    return cls.parse(given), DataOptions.parse(given)


def _data_of(
    data: Any, labels: Any = None, weights: Any = None, *, name: str = "the matrix"
) -> Data:
    """Only a matrix has labels and weights that come apart from it."""
    if not (_are_paths(data) or is_table(data)):
        return Matrix(data, labels, weights, name)
    if labels is not None or weights is not None:
        raise UsageError(
            "Files and tables hold their own labels and weights: a table's columns are named "
            "by label= and weight=. To use a table as a matrix of numbers, pass .to_numpy()."
        )
    return find_inputs(_listed(data)) if _are_paths(data) else as_table(data)


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _are_paths(data: Any) -> bool:
    return all(isinstance(each, str | os.PathLike) for each in _listed(data))
