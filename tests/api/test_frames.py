import uuid

import numpy as np
import pyarrow as pa
import pytest

import ctrlr as api
from tests.shipped import random_rows, write_log, write_rows

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")


@pytest.fixture
def rows():
    return write_log("log.csv", 400, 0)


@pytest.fixture
def model(rows):
    return api.fit("log.csv", label="click", drop=["price"])


def test_a_dict_of_single_values_is_one_row(model):
    one = model.predict({"site": "a", "ad": "ad1"})
    np.testing.assert_array_equal(one, model.predict({"site": ["a"], "ad": ["ad1"]}))
    assert one.shape == (1,)
    assert model.predict({"site": "s1", "ad": "33"}).shape == (1,)
    assert model.predict({"site": None, "ad": 33}).shape == (1,)
    with pytest.raises(api.DataError, match=r"'site' has one value.*\[row\]"):
        model.predict({"site": "ab", "ad": ["ad1", "ad2"]})


@pytest.mark.parametrize(
    "frame",
    [
        list,
        pl.DataFrame,
        pl.LazyFrame,
        lambda rows: pl.DataFrame(rows).cast({"site": pl.Categorical, "click": pl.Int128}),
        lambda rows: pl.DataFrame(rows).cast({"site": pl.Enum(list("dcba"))}),
        lambda rows: pd.DataFrame(rows).astype({"site": "category", "ad": object}),
        lambda rows: pd.DataFrame(rows).astype({"click": int}).astype({"click": "Sparse[int]"}),
        lambda rows: dict(pd.DataFrame(rows).items()),
    ],
)
def test_frames_give_the_model_of_their_log(rows, model, frame):
    fitted = api.fit(frame(rows), label="click", drop=["price"])
    np.testing.assert_array_equal(fitted.predict(frame(rows)), model.predict("log.csv"))


IDS = [uuid.UUID(int=1), uuid.UUID(int=2)]


@pytest.mark.parametrize(
    ("column", "texts"),
    [
        (pd.cut([1, 7, np.nan], [0, 5, 10]), ["(0, 5]", "(5, 10]", ""]),
        (pd.arrays.SparseArray([0.0, 2.0, np.nan]), ["0", "2", ""]),
        ([*IDS, None], [*map(str, IDS), ""]),
        (["a", 3.0, pd.NA], ["a", "3", ""]),
        ([True, "b", 2**70], ["1", "b", str(2**70)]),
        (pd.period_range("2024-01", periods=3, freq="M"), ["2024-01", "2024-02", "2024-03"]),
    ],
)
def test_awkward_columns_are_read_as_they_print(column, texts):
    model = api.fit(pd.DataFrame({"y": [1, 0, 1], "x": column}), label="y", one_hot=True)
    names = {each["name"] for each in model.inspect()["strongest"]}
    assert names == {f"x={text}" for text in texts}


@pytest.mark.parametrize("hidden", ["", "old"], ids=["no bytes", "bytes"])
def test_a_null_is_empty_whatever_bytes_lie_under_it(hidden):
    _, ends, content = pa.array(["cut", "a", hidden, "b"]).buffers()
    marks = pa.py_buffer(bytes([0b1011]))
    column = pa.Array.from_buffers(pa.string(), 4, [marks, ends, content]).slice(1)
    model = api.fit(pa.table({"y": [1, 0, 1], "x": column}), label="y", one_hot=True)
    assert {each["name"] for each in model.inspect()["strongest"]} == {"x=a", "x=", "x=b"}


def test_a_dropped_column_is_never_an_error():
    odd = {"a": [object(), 1], "b": [{"k": 1}, [2]], "c": [1j, 2j], "d": [{"k": 1}, {"k": 2}]}
    frames = (
        pd.DataFrame({"y": [1, 0], "x": ["p", "q"], **odd}),
        pl.DataFrame({"y": [1, 0], "x": ["p", "q"]}).with_columns(
            pl.Series(name, cells, pl.Object) for name, cells in odd.items()
        ),
    )
    for frame in frames:
        first, second = api.fit(frame, label="y", drop=list(odd)).predict(frame)
        assert first > second


def test_compare_calibrate_and_explain_give_what_the_commands_give(ctrlr, rows, model):
    model.save("a")
    api.fit("log.csv", label="click", drop=["price", "site"]).save("b")
    frame = pd.DataFrame(write_log("held_out.csv", 400, 1))
    by = ["--by", "site", "--by", "price"]
    compared = api.compare("b", model, frame, by=["site", "price"])
    assert compared["outcome"] == "better"
    assert compared == ctrlr("compare", "b", "a", "held_out.csv", *by, "--json").json

    before = model.predict(frame)
    ctrlr("calibrate", "a", "held_out.csv", "--method", "isotonic", "-o", "c")
    calibrated = model.calibrate(frame, method="isotonic").predict(frame)
    np.testing.assert_array_equal(calibrated, api.load("c").predict(frame))
    np.testing.assert_array_equal(model.predict(frame), before)

    printed = ctrlr("inspect", "a", "--explain", "held_out.csv", "--rows", 3, "--json").json
    assert model.explain(frame, rows=3) == printed["rows"]


def test_compare_calibrate_and_explain_take_a_matrix():
    X, y = api.read_libsvm(write_rows("rows.svm", random_rows(400, 0)))
    weak, model = api.fit(X, y, l2=100), api.fit(X, y)
    assert api.compare(weak, model, X, y) == api.compare(weak, model, "rows.svm")
    assert weak.calibrate(X, y).predict(X).mean() == pytest.approx(y.mean(), abs=0.01)
    margins = [row["margin"] for row in model.explain(X[:5])]
    np.testing.assert_allclose(margins, model.predict(X[:5], margin=True), atol=1e-5)
    with pytest.raises(api.UsageError, match="not of a matrix"):
        api.compare(weak, model, X, y, by="site")


def test_by_twice_gives_the_segments_of_both(ctrlr, model):
    model.save("m")
    line = ["eval", "m", "log.csv"]
    both = ctrlr(*line, "--by", "site", "--by", "price", "--json").json
    assert both["by"] == ["site", "price"]
    assert both["segments"] == [
        {"column": column} | segment
        for column in both["by"]
        for segment in ctrlr(*line, "--by", column, "--json").json["segments"]
    ]
    shown = ctrlr(*line, "--by", "site", "--by", "price").out
    assert "\nsite " in shown and "\nprice " in shown


@pytest.mark.parametrize(
    "line",
    [
        "train log.csv --config c.toml -o ./c.toml",
        "encode log.csv --config c.toml -o c.toml",
        "eval m log.csv --config c.toml --report c.toml",
        "tune log.csv --folds 2 --config c.toml -o c",
        "run c.toml log.csv -o c.toml",
    ],
)
def test_an_output_never_replaces_the_config(ctrlr, write, rows, line):
    write("c.toml", text := '[encode]\nlabel = "click"\n')
    assert "config" in ctrlr(*line.split(), status=2).err
    with open("c.toml") as file:
        assert file.read() == text
