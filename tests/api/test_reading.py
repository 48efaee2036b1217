import gzip

import numpy as np
import pytest

import ctrlr
from tests.shipped import random_rows, write_rows


def test_it_agrees_with_scikit_learn_over_many_blocks(write):
    datasets = pytest.importorskip("sklearn.datasets")
    with open(write_rows("few.svm", random_rows(1000, 0)), "rb") as file:
        text = file.read() * 150
    expected, labels = datasets.load_svmlight_file(write("rows.svm", text), zero_based=True)
    for name in ("rows.svm", write("rows.gz", gzip.compress(text, 1))):
        X, y = ctrlr.read_libsvm(name)
        assert X.shape == expected.shape and X.dtype == np.float32 and (expected != X).nnz == 0
        np.testing.assert_array_equal(y, labels)


def test_index_k_is_column_k_and_labels_are_as_written(write):
    X, y = ctrlr.read_libsvm([write("a", "-1 3:1 1:2 3:4\n2.5\n"), write("b", "7 0:0:1 1:2:3\n")])
    assert X.toarray().tolist() == [[0, 2, 0, 5], [0, 0, 0, 0], [1, 0, 3, 0]]
    assert X.has_canonical_format
    assert y.tolist() == [-1, 2.5, 7]
    assert ctrlr.read_libsvm("a", positive_label=2.5)[1].tolist() == [0, 1]
    assert np.isnan(ctrlr.read_libsvm(write("c", "1:1 2:1\n"), no_labels=True)[1]).all()


def test_width_pads_and_never_cuts(write):
    write("rows.svm", "1 3:1\n")
    assert ctrlr.read_libsvm("rows.svm", width=10)[0].shape == (1, 10)
    with pytest.raises(ctrlr.DataError, match="index 3 is too large for width=3"):
        ctrlr.read_libsvm("rows.svm", width=3)
    with pytest.raises(ctrlr.UsageError, match="width"):
        ctrlr.read_libsvm("rows.svm", width=0)


def test_indices_go_as_far_as_scipy_does(write):
    X, _ = ctrlr.read_libsvm([write("a", "1 5:1\n"), write("b", f"0 {2**31}:1 {2**63 - 2}:1\n")])
    assert X.indices.tolist() == [5, 2**31, 2**63 - 2]
    with pytest.raises(ctrlr.DataError, match="Pass the file itself"):
        ctrlr.read_libsvm(write("c", f"0 {2**63 - 1}:1\n"))


def test_weights_and_qids_come_as_extras(write):
    write("rows.svm", "0:3 qid:7 2:1\n1 2:1\n")
    _, y, extras = ctrlr.read_libsvm("rows.svm", weighted=True, extras=True)
    assert y.tolist() == [0, 1]
    assert extras["weights"].tolist() == [3, 1]
    assert extras["qid"].tolist() == [7, 2**64 - 1]
    assert ctrlr.read_libsvm(write("plain.svm", "1 2:1\n"), extras=True)[2] == {}
    with pytest.raises(ctrlr.UsageError, match="extras=True"):
        ctrlr.read_libsvm("rows.svm", weighted=True)


def test_a_bad_row_is_named_or_skipped(write):
    write("rows.svm", "1 1:1\n0 2:nan\n")
    with pytest.raises(ctrlr.DataError) as raised:
        ctrlr.read_libsvm("rows.svm")
    assert (raised.value.file, raised.value.line) == ("rows.svm", 2)
    assert ctrlr.read_libsvm("rows.svm", skip_bad_rows=1)[0].shape == (1, 2)
