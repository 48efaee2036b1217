import importlib
import pickle
import sys

import numpy as np
import pytest

pytest.importorskip("sklearn")

from sklearn.feature_extraction import FeatureHasher
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import ctrlr
from ctrlr.estimators import CtrlrClassifier, CtrlrRegressor
from tests.shipped import labels_for, random_rows, write_log, write_rows


def unlike_repeated_rows(estimator):
    reason = "a row of weight 2 takes one larger step, not two, as in scikit-learn's own SGD"
    return {
        f"check_sample_weight_equivalence_on_{form}_data": reason for form in ("dense", "sparse")
    }


@parametrize_with_checks(
    [CtrlrClassifier(), CtrlrClassifier(model="fm"), CtrlrRegressor()],
    expected_failed_checks=unlike_repeated_rows,
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.fixture
def data():
    return ctrlr.read_libsvm(write_rows("rows.svm", random_rows(600, 0)))


def test_grid_search_over_a_pipeline_finds_the_sound_setting_and_pickles():
    rows = write_log("log.csv", 600, 0)
    labels = ["yes" if row.pop("click") == "1" else "no" for row in rows]
    pipeline = make_pipeline(FeatureHasher(alternate_sign=False), CtrlrClassifier())
    grid = {"ctrlrclassifier__l2": [10.0, 1e-3]}
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=3).fit(rows, labels)
    assert search.best_params_ == {"ctrlrclassifier__l2": 1e-3}
    restored = pickle.loads(pickle.dumps(search))
    assert restored.predict([{"site": "a"}, {"site": "b"}]).tolist() == ["yes", "no"]


def test_it_trains_the_model_that_fit_does(data):
    X, y = data
    weights = np.arange(len(y)) % 3
    estimator = CtrlrClassifier(random_state=5, options={"negatives_kept": 0.5}).fit(X, y, weights)
    expected = ctrlr.fit(X, y, weights, seed=5, negatives_kept=0.5)
    np.testing.assert_array_equal(estimator.predict_proba(X)[:, 1], expected.predict(X))
    margins = X @ estimator.coef_[0] + estimator.intercept_
    np.testing.assert_allclose(margins, estimator.decision_function(X), atol=1e-5)


@pytest.mark.parametrize("kind", [CtrlrClassifier, CtrlrRegressor])
def test_partial_fits_equal_one_fit(data, kind):
    X, y = data
    whole, parts = (kind(lr=0.1, l2=1e-3, shuffle=False) for _ in range(2))
    classes = {"classes": [0, 1]} if kind is CtrlrClassifier else {}
    for rows in np.array_split(np.arange(len(y)), 4):
        parts = pickle.loads(pickle.dumps(parts.partial_fit(X[rows], y[rows], **classes)))
    np.testing.assert_array_equal(parts.coef_, whole.fit(X, y).coef_)


def test_partial_fit_has_a_column_for_a_class_yet_to_come(data):
    X, y = data[0], labels_for(random_rows(600, 0), "softmax")
    estimator = CtrlrClassifier().partial_fit(X[y != 2], y[y != 2], classes=[7, 2, -1])
    assert estimator.predict_proba(X).shape == (600, 3)
    assert np.mean(estimator.predict(X[y != 2]) == y[y != 2]) > 0.8
    assert 2 in estimator.partial_fit(X, y).predict(X)
    with pytest.raises(ValueError, match="label 3 is not among"):
        estimator.partial_fit(X[:1], [3])


def test_validation_fraction_trains_until_the_gain_ends(data):
    facts = CtrlrClassifier(validation_fraction=0.25).fit(*data).model_.inspect()
    assert facts["rows"] == 450
    assert len(facts["epochs"]) > 1


@pytest.mark.parametrize(
    "estimator", [CtrlrRegressor(optimizer="exact"), CtrlrRegressor(model="kernel")], ids=str
)
def test_solvers_fit_what_can_be_fitted(estimator):
    X = np.random.default_rng(0).normal(size=(200, 2))
    assert estimator.fit(X, X @ [2, -1]).score(X, X @ [2, -1]) > 0.95


def test_what_a_model_lacks_is_no_attribute(data):
    assert not hasattr(CtrlrClassifier(loss="hinge"), "predict_proba")
    assert not hasattr(CtrlrRegressor(optimizer="exact"), "partial_fit")
    assert not hasattr(CtrlrClassifier(model="fm").fit(*data), "coef_")


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    monkeypatch.delitem(sys.modules, "ctrlr.estimators")
    with pytest.raises(ImportError, match=r'pip install "\.\[sklearn\]"'):
        importlib.import_module("ctrlr.estimators")


def raw_frame(count, seed):
    """Clicks go by a word, an id, a tag and an amount."""
    pd = pytest.importorskip("pandas")
    random = np.random.default_rng(seed)
    site, ad = random.choice(["a", "b", None], count), random.integers(1000, 1020, count)
    price, tag = random.lognormal(0, 1, count), random.choice(["x", "y"], count)
    margin = 1.5 * ((site == "a") + ad % 2 + (tag == "x")) + np.log(price) - 2
    columns = {"label": site, "ad": ad, "price": price, "tags": [[each, "z"] for each in tag]}
    return pd.DataFrame(columns), np.where(random.logistic(size=count) < margin, "yes", "no")


def test_raw_frames_are_encoded_by_their_types():
    polars = pytest.importorskip("polars")
    (X, y), (later, truth) = raw_frame(2000, 0), raw_frame(500, 1)
    fitted = pickle.loads(pickle.dumps(CtrlrClassifier(validation_fraction=0.1).fit(X, y)))
    assert fitted.score(later, truth) > 0.72
    assert fitted.feature_names_in_.tolist() == list(X)
    options = fitted.model_._stored.encoder.options
    assert options.multi == ("tags",) and "price" in options.named() and "ad" not in options.numeric
    again = CtrlrClassifier(validation_fraction=0.1).fit(polars.from_pandas(X).lazy(), y)
    scores = again.predict_proba(polars.from_pandas(later[list(later)[::-1]]))
    np.testing.assert_array_equal(scores, fitted.predict_proba(later))
    assert not hasattr(fitted, "coef_")
    with pytest.raises(ValueError, match="named columns"):
        fitted.predict(np.eye(4))


def test_raw_frames_go_through_searches_partial_fits_and_regression():
    X, y = raw_frame(600, 0)
    search = GridSearchCV(CtrlrClassifier(), {"l2": [10.0, 1e-3]}, scoring="neg_log_loss", cv=2)
    assert search.fit(X, y).best_params_ == {"l2": 1e-3}
    parts = CtrlrClassifier().partial_fit(X[:300], y[:300], classes=["no", "yes"])
    assert parts.partial_fit(X[300:], y[300:], sample_weight=2).model_.inspect()["rows"] == 600
    amounts = 2 * X["price"] + 3 * (X["label"] == "a")
    assert CtrlrRegressor(optimizer="exact").fit(X, amounts).score(X, amounts) > 0.95


@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_log_probabilities_and_a_scalar_weight(data, loss):
    X, y = data[0], labels_for(random_rows(600, 0), loss)
    fitted = CtrlrClassifier().fit(X, y, sample_weight=2.0)
    expected = CtrlrClassifier().fit(X, y, np.full(600, 2.0)).predict_proba(X)
    np.testing.assert_allclose(np.exp(fitted.predict_log_proba(X)), expected, atol=1e-6)
    assert np.isfinite(fitted.predict_log_proba(X * 1e4)).all()
