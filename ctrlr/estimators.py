"""scikit-learn estimators. They need the `sklearn` extra."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from scipy.special import log_expit, log_softmax

from ctrlr.api import Model
from ctrlr.config.common import Resources, usable_cores
from ctrlr.config.encode import DataOptions, EncodeOptions, SamplingOptions, column_key
from ctrlr.config.options import options_of, refuse_unknown
from ctrlr.config.train import FitOptions, TrainOptions
from ctrlr.errors import DataError, UsageError, import_extra
from ctrlr.features.dataset import Data
from ctrlr.inference.coefficients import Coefficients
from ctrlr.io.frames import as_table, is_table
from ctrlr.io.inputs import Matrix
from ctrlr.registry import LOSSES, MODELS, OPTIMIZERS, Registry
from ctrlr.runtime.arrays import Array
from ctrlr.workflows.init.sample import ColumnProfile, Target, draw_sample, is_amount
from ctrlr.workflows.train import train

import_extra("sklearn", "sklearn", "ctrlr.estimators")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.model_selection import train_test_split  # noqa: E402
from sklearn.utils import check_array, check_random_state, column_or_1d  # noqa: E402
from sklearn.utils.metaestimators import available_if  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["CtrlrClassifier", "CtrlrRegressor"]

_MATRIX = {"accept_sparse": "csr", "dtype": "numeric"}


def _is_number(kind: Any) -> bool:
    checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    return any(check(kind) for check in checks)


def _with_outcomes(table: Any, labels: Array, weights: Array | None) -> tuple[Any, dict[str, str]]:
    """The table with columns for them, and the options that name those columns."""
    taken, options = set(map(column_key, table.column_names)), {}
    for option, values in (("label", labels), ("weight", weights)):
        if values is None:
            continue
        if np.shape(values) != (len(table),):
            raise DataError(f"There are {len(table):,} rows, but {len(values):,} {option}s.")
        name = option
        while name in taken:
            name += "_"
        table, options[option] = table.append_column(name, pa.array(values)), name
    return table, options


def _kinds_by_type(table: Any, options: Mapping[str, Any], clicks: bool) -> dict[str, Any]:
    """`options`, and a role for each column that they leave open. None is dropped.

    Lists are tags, the first time gives hour and weekday, and numbers are amounts or ids.
    """
    given = EncodeOptions.parse(options)
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    named = {column_key(name) for name, _ in given.with_outcomes_among(table.column_names).roles()}
    kinds = {
        each.name: each.type
        for each in table.schema
        if not any(f"{column_key(each.name)}.".startswith(f"{key}.") for key in named)
    }
    found = dict(options)
    lists = [name for name, kind in kinds.items() if pa.types.is_nested(kind)]
    found["multi"] = (*given.multi, *lists)
    times = [name for name, kind in kinds.items() if pa.types.is_timestamp(kind)]
    found["time"] = given.time or next(iter(times), None)
    numbers = [name for name, kind in kinds.items() if _is_number(kind)]
    if numbers:
        columns = draw_sample(table.select([given.label, *numbers]), DataOptions()).columns
        labels = ColumnProfile("", columns[given.label or ""]).numbers
        assert labels is not None
        target = Target(labels, clicks)
        profiles = (ColumnProfile(name, columns[name]) for name in numbers)
        amounts = [each.name for each in profiles if is_amount(each, target, len(table))]
        role = "numeric" if clicks else "real"
        found[role] = (*getattr(given, role), *amounts)
    return found


def _ask(specs: Registry, name: Any, question: str, otherwise: bool = False) -> bool:
    """scikit-learn asks about an estimator before `fit` has checked its parameters."""
    return bool(getattr(specs[name], question)) if name in specs else otherwise


@dataclass(kw_only=True, repr=False, eq=False)
class _Estimator(BaseEstimator):  # type: ignore[misc]
    """A parameter is the flag of `ctrlr train` by that name, and None leaves it to ctrlr."""

    model: str = "linear"
    optimizer: str | None = None
    lr: float | None = None
    l2: float | None = None
    l1: float | None = None
    epochs: int | None = None
    batch_size: int | str | None = None
    factors: int | None = None
    hidden: tuple[int, ...] | None = None
    dropout: float | None = None
    bias: bool | None = None
    shuffle: bool | None = None
    validation_fraction: float | None = None  # of the rows, held out to stop early on
    random_state: Any = 0
    n_jobs: int | None = None
    options: dict[str, Any] | None = None  # any other option of training or encoding, by name

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _takes_steps(self) -> bool:
        online = _ask(OPTIMIZERS, self.optimizer, "online", True)
        return online and not _ask(MODELS, self.model, "fits_itself")

    def _reads_tables(self) -> bool:
        return self.model_._stored.encoder is not None

    def _validated(self, X: Any, y: Any, reset: bool, y_numeric: bool = False) -> tuple[Any, Array]:
        """A matrix or, for a frame that is more than numbers, an Arrow table."""
        if is_table(X):
            table = as_table(X)
            numeric = all(_is_number(x) or pa.types.is_boolean(x) for x in table.schema.types)
            raw = EncodeOptions.parse(self.options or {}).given or not numeric
            if raw if reset else self._reads_tables():
                if reset:
                    self.n_features_in_ = table.num_columns
                    self.feature_names_in_ = np.array(table.column_names, object)
                y = column_or_1d(y, warn=True)
                return table, check_array(y, ensure_2d=False, dtype=float if y_numeric else None)
        X, y = validate_data(self, X, y, reset=reset, y_numeric=y_numeric, **_MATRIX)
        return X, y

    def _learn(self, X: Any, y: Array, weights: Any, loss: str, partial: bool) -> Self:
        if weights is not None:
            weights = np.full(len(y), weights) if np.isscalar(weights) else weights
            weights = check_array(weights, ensure_2d=False, input_name="sample_weight")
            if not weights.any():
                raise DataError("Every sample weight is zero, so there is nothing to learn.")
        resumed = self.model_._stored if partial and hasattr(self, "model_") else None
        named = self._named_options(loss, partial)
        examples: Data = Matrix(X, y, weights)
        if is_table(X):
            # An encoder is fixed by the first call, and a later one may bring weights.
            weights = np.ones(len(y)) if partial and weights is None else weights
            examples, outcomes = _with_outcomes(X, y, weights)
            if resumed is None:
                clicks = isinstance(self, ClassifierMixin)
                named = _kinds_by_type(examples, named | outcomes, clicks)
            else:
                named = {k: v for k, v in named.items() if k not in options_of(EncodeOptions)}
        refuse_unknown(named, TrainOptions, EncodeOptions, SamplingOptions, Resources)
        options, held_out = FitOptions.parse(named), None
        if self.validation_fraction is not None and not partial:
            examples, held_out = self._split(examples, y, options.train.seed)
        self.model_: Model = Model(train(examples, options, held_out, resumed))
        return self

    def _named_options(self, loss: str, partial: bool) -> dict[str, Any]:
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(1 << 31, dtype=np.int64)
        named = {name: getattr(self, name, None) for name in options_of(TrainOptions)}
        named |= {"loss": loss, "seed": seed, "threads": self._threads(), **(self.options or {})}
        return named | ({"epochs": 1} if partial else {})

    def _threads(self) -> int:
        jobs = self.n_jobs or 1
        return jobs if jobs > 0 else max(1, usable_cores() + 1 + jobs)

    def _split(self, examples: Data, y: Array, seed: int) -> tuple[Data, Data]:
        def split(*arrays: Any) -> Any:
            return train_test_split(
                *(array for array in arrays if array is not None),
                test_size=self.validation_fraction,
                random_state=seed % (1 << 32),
                stratify=y if isinstance(self, ClassifierMixin) else None,
            )

        if isinstance(examples, Matrix):
            parts = split(examples.values, y, examples.weights)
            return Matrix(*parts[::2]), replace(Matrix(*parts[1::2]), name="the validation matrix")
        table: Any = examples
        first, second = map(table.take, split(np.arange(len(y))))
        return first, second

    def _scores(self, X: Any, margin: bool) -> Array:
        check_is_fitted(self)
        if not self._reads_tables():
            X = validate_data(self, X, reset=False, **_MATRIX)
        elif not is_table(X):
            raise DataError("This was fitted on a frame with named columns, so pass such a frame.")
        return self.model_.predict(X, margin=margin, threads=self._threads())

    def _linear_terms(self) -> tuple[Array, Array]:
        """The weights as [outputs, columns], and the intercepts."""
        check_is_fitted(self)
        model = self.model_._stored
        if self._reads_tables():
            raise AttributeError("Fitted on a frame, it has no coef_: see model_.inspect().")
        if not model.spec.has_weights or model.spec.has_embeddings or model.optimizer.has_variance:
            raise AttributeError("Only a plain linear model has coef_ and intercept_.")
        numbers = Coefficients.in_use(model)
        weights = np.zeros((len(numbers.bias), self.n_features_in_))
        weights[:, numbers.indices] = numbers.weights.T
        return weights, numbers.bias + model.sampling_shift

    @property
    def intercept_(self) -> Array:
        return self._linear_terms()[1]


@dataclass(kw_only=True, repr=False, eq=False)
class CtrlrClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Logistic regression, SVMs, factorization machines and networks, for matrices or frames.

    More than two classes are learned by softmax, which needs the linear model and logistic loss.
    docs/python.md lists the parameters. After `fit`, `model_` is the `ctrlr.Model`.
    """

    loss: str = "logistic"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self._takes_many_classes()
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = self._validated(X, y, reset=True)
        check_classification_targets(y)
        self._set_classes(y)
        return self._learn_classes(X, y, sample_weight, partial=False)

    @available_if(_Estimator._takes_steps)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One pass over more rows. The first call names all the `classes` that will come."""
        first = not hasattr(self, "model_")
        X, y = self._validated(X, y, reset=first)
        check_classification_targets(y)
        if first:
            if classes is None:
                raise UsageError("The first call to partial_fit needs classes.")
            self._set_classes(classes)
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise UsageError(f"classes must stay {self.classes_}, as on the first call.")
        if len(unknown := np.setdiff1d(y, self.classes_)):
            raise DataError(f"The label {unknown[0]} is not among the classes {self.classes_}.")
        return self._learn_classes(X, y, sample_weight, partial=True)

    def decision_function(self, X: Any) -> Array:
        """The margin of `classes_[1]` or, with more than two classes, one for each."""
        return self._scores(X, margin=True)

    def predict(self, X: Any) -> Array:
        margins = self.decision_function(X)
        places = margins.argmax(axis=1) if margins.ndim == 2 else (margins > 0).astype(int)
        return self.classes_.take(places)

    @available_if(lambda self: _ask(LOSSES, self.loss, "log_odds"))  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Array:
        scores = self._scores(X, margin=False)
        return scores if scores.ndim == 2 else np.column_stack([1 - scores, scores])

    @available_if(lambda self: _ask(LOSSES, self.loss, "log_odds"))  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any) -> Array:
        """From the margins, so it stays finite where a probability rounds to 0."""
        margins = self.decision_function(X)
        if margins.ndim == 2:
            return np.asarray(log_softmax(margins, axis=1))
        return np.column_stack([log_expit(-margins), log_expit(margins)])

    @property
    def coef_(self) -> Array:
        return self._linear_terms()[0]

    def _takes_many_classes(self) -> bool:
        return (
            _ask(MODELS, self.model, "multiclass")
            and _ask(LOSSES, self.loss, "log_odds")
            and not _ask(OPTIMIZERS, self.optimizer, "has_variance")
        )

    def _set_classes(self, labels: Any) -> None:
        if not _ask(LOSSES, self.loss, "binary"):
            binary = (name for name, spec in LOSSES.items() if spec.binary)
            raise UsageError(f"loss is one of {', '.join(binary)}, not {self.loss!r}.")
        classes = np.unique(labels)
        if len(classes) < 2:
            raise DataError("There is only one class, and a classifier needs two.")
        if len(classes) > 2 and not self._takes_many_classes():
            raise DataError(
                "Only binary classification is supported by this model, loss and optimizer. "
                "Wrap it in OneVsRestClassifier."
            )
        self.classes_: Array = classes

    def _learn_classes(self, X: Any, y: Array, weights: Any, partial: bool) -> Self:
        count = len(self.classes_)
        loss = self.loss if count == 2 else "softmax"
        self._learn(X, self.classes_.searchsorted(y), weights, loss, partial)
        if count > 2:  # classes that are yet to come get their columns now
            self.model_._stored.parameters.add_classes(np.arange(count), "the matrix")
        return self


class CtrlrRegressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """Least squares with a linear model, a factorization machine or a network.

    docs/python.md lists the parameters. After `fit`, `model_` is the `ctrlr.Model`.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = self._validated(X, y, reset=True, y_numeric=True)
        return self._learn(X, y, sample_weight, "squared", partial=False)

    @available_if(_Estimator._takes_steps)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One pass over more rows."""
        X, y = self._validated(X, y, reset=not hasattr(self, "model_"), y_numeric=True)
        return self._learn(X, y, sample_weight, "squared", partial=True)

    def predict(self, X: Any) -> Array:
        return self._scores(X, margin=True)

    @property
    def coef_(self) -> Array:
        return self._linear_terms()[0].reshape(-1)
