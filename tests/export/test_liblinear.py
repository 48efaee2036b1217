import os

import numpy as np
import pytest

from tests.shipped import ISOTONIC, PLATT, labels_for, predicted, random_rows, train, write_rows

EXPORT = ("export", "model", "--format", "liblinear", "-o", "model.txt")


def by_liblinear(ctrlr, rows, flags=""):
    """LIBLINEAR's labels, and its decision values or probabilities."""
    liblinear = pytest.importorskip("liblinear.liblinearutil")
    ctrlr(*EXPORT)
    entries = [{index: value for _, index, value in row} for row in rows]
    model = liblinear.load_model("model.txt")
    labels, _, values = liblinear.predict([], entries, model, f"-q {flags}")
    return np.array(labels), np.array(values)


@pytest.mark.parametrize(
    ("flags", "calibration"),
    [
        ("--optimizer sgd --lr 0.1 --l2 0.05", None),
        ("--optimizer ftrl --l1 0.01", None),
        ("--optimizer ftrl --l1 100", None),
        ("--negatives-kept 0.1 --no-bias", PLATT),
        ("--loss hinge", PLATT),
    ],
)
def test_probabilities_agree_with_predict(ctrlr, flags, calibration):
    labels, probabilities = by_liblinear(ctrlr, train(ctrlr, flags, calibration), "-b 1")
    np.testing.assert_allclose(probabilities[:, 0], predicted(ctrlr), rtol=0, atol=1e-5)
    np.testing.assert_array_equal(labels, predicted(ctrlr, "--threshold", 0.5))


@pytest.mark.parametrize("loss", ["hinge", "perceptron", "squared"])
def test_margins_agree_with_predict(ctrlr, loss):
    _, margins = by_liblinear(ctrlr, train(ctrlr, f"--loss {loss}"))
    np.testing.assert_allclose(margins[:, 0], predicted(ctrlr), rtol=0, atol=1e-5)


def test_softmax_gives_classes_and_margins_and_says_so(ctrlr):
    labels, margins = by_liblinear(ctrlr, train(ctrlr, "--loss softmax"))
    np.testing.assert_allclose(margins, predicted(ctrlr, "--margin"), rtol=0, atol=1e-5)
    np.testing.assert_array_equal(labels, np.array([-1, 2, 7])[predicted(ctrlr).argmax(axis=1)])
    assert "no probabilities" in ctrlr(*EXPORT).err


def test_softmax_over_two_classes_keeps_its_probabilities(ctrlr):
    rows = random_rows(200, 0)
    write_rows("test.svm", rows, labels_for(rows) + 3)
    ctrlr("train", "test.svm", "--loss", "softmax", "-o", "model")
    np.testing.assert_allclose(by_liblinear(ctrlr, rows, "-b 1")[1], predicted(ctrlr), atol=1e-5)


def test_weights_keep_their_lines_across_pieces(ctrlr):
    _, probabilities = by_liblinear(ctrlr, train(ctrlr, first=2**18 - 20), "-b 1")
    np.testing.assert_allclose(probabilities[:, 0], predicted(ctrlr), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("how", "named"),
    [
        ({"flags": "--model fm"}, "--model fm. Use --format onnx, tsv or serving"),
        ({"flags": "--optimizer bayes"}, "--optimizer bayes"),
        ({"calibration": ISOTONIC}, "isotonic calibration"),
        ({"first": 0}, "feature 0"),
        ({"first": 2_000_000_000}, "feature 2,000,000,047"),
        ({"first": 2**64 - 60}, "the limit"),
    ],
)
def test_what_it_cannot_express_is_refused_by_name(ctrlr, how, named):
    train(ctrlr, **how)
    assert named in ctrlr(*EXPORT, status=1).err
    assert not os.path.exists("model.txt")


def test_a_class_past_32_bits_is_refused(ctrlr, write):
    ctrlr("train", write("a.svm", "1 1:1\n4294967296 2:1\n"), "--loss", "softmax", "-o", "model")
    assert "class 4294967296" in ctrlr(*EXPORT, status=1).err
