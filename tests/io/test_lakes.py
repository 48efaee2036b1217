"""Folders and files as Spark, Hive and pandas leave them."""

import datetime
import importlib
import json
import sys
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as parquet
import pytest

from ctrlr.data.block import Needs
from ctrlr.features.dataset import open_for_training
from ctrlr.io.inputs import find_inputs
from tests.logs import options

SITES = ["a", "007", "x/y=z %, é", None]
TABLE = pa.table({"click": [1, 0, 0] * 8, "ad": list("pq") * 12, "site": SITES * 6})


def lake(kind, table=TABLE, **settings):
    settings |= {"partitioning": ["site"], "partitioning_flavor": "hive"}
    pyarrow.dataset.write_dataset(table, "lake", format=kind, use_threads=False, **settings)


def vocabulary(*data, **given):
    settings = options(label="click", one_hot=True, **given)
    return set(open_for_training(find_inputs(data), settings, Needs()).encoder.vocabulary.tokens())


def parts(extension="parquet"):
    return [f"out/{name}.{extension}" for name in ("train", "valid", "test")]


EXPECTED = {"ad=p", "ad=q", "site=a", "site=007", "site=x/y=z %, é", "site="}


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_partition_is_a_column(ctrlr, kind):
    lake(kind)
    files = sorted(map(str, Path("lake").glob("*/*")))
    for data in (["lake"], ["lake/*/*"], files):
        assert vocabulary(*data) == EXPECTED
    ctrlr("split", "lake", "-o", "out")
    assert vocabulary(*parts(kind)) == EXPECTED
    ctrlr("train", "lake", "--label", "click", "-o", "m")
    scored = ctrlr("predict", "m", f"lake/site=007/part-0.{kind}", "--keep", "site")
    assert [line.split("\t")[0] for line in scored.out.splitlines()] == ["007"] * 6


def test_a_folder_that_holds_all_the_data_is_no_column():
    lake("csv")
    assert vocabulary("lake/site=a") == vocabulary("lake/site=a/*") == {"ad=p"}


def test_a_partitioned_log_without_a_header(ctrlr, write):
    for day in ("2024-03-01", "2024-03-02", "2024-03-03"):
        Path(f"lake/day={day}").mkdir(parents=True)
        write(f"lake/day={day}/000000_0", "1\x01p\n0\x01q\n")
    names = ["--columns", "click,ad"]
    ctrlr("split", "lake", *names, "--time", "day", "--ratio", "1:1:1", "-o", "out")
    assert Path("out/test.csv").read_text().replace("\x01", ",") == (
        "click,ad,day\n1,p,2024-03-03\n0,q,2024-03-03\n"
    )
    ctrlr("train", "lake", *names, "--label", "click", "-o", "m")
    scores = ctrlr("predict", "m", "lake/day=2024-03-03").out
    assert scores == ctrlr("predict", "m", "out/test.csv").out


def test_what_a_job_leaves_beside_its_data_is_no_data(write):
    Path("job/_temporary/0").mkdir(parents=True)
    for name in ("part-0", "_SUCCESS", ".part-0.crc", "part-0.crc", "_temporary/0/part-1"):
        write(f"job/{name}", "x")
    by_the_shell = ["job/_SUCCESS", "job/_temporary", "job/part-0", "job/part-0.crc"]
    for data in (["job"], ["job/*"], ["job/**/part-*"], by_the_shell):
        assert [each.path for each in find_inputs(data)] == ["job/part-0"]


def test_old_and_new_files_of_a_delta_table_are_never_read_together(ctrlr):
    lake("parquet")
    Path("lake/_delta_log").mkdir()
    files = sorted(Path("lake").glob("*/*.parquet"))
    for data in (["lake"], ["lake/*/*.parquet"], ["lake/site=a"], files):
        assert "Delta Lake" in ctrlr("train", *data, "--label", "click", "-o", "m", status=1).err


def test_a_bad_page_checksum_is_an_error(ctrlr):
    table = pa.table({"click": [1, 0], "ad": ["apple", "pear"]})
    settings = {"compression": None, "write_statistics": False, "write_page_checksum": True}
    parquet.write_table(table, "log", **settings)
    Path("log").write_bytes(Path("log").read_bytes().replace(b"apple", b"apply"))
    assert "checksum" in ctrlr("train", "log", "--label", "click", "-o", "m", status=1).err


def test_late_times_structs_and_the_index_of_pandas():
    columns = {
        "click": [1],
        "until": [datetime.datetime(9999, 12, 31, 23)],
        "geo": [{"city": "b", "at": {"zip": 7}}],
        "__index_level_0__": [5],
    }
    parquet.write_table(pa.table(columns), "log", use_deprecated_int96_timestamps=True)
    times = {"until:hour=23", "until:weekday=Fri"}
    assert vocabulary("log", time="until") == {*times, "geo.city=b", "geo.at.zip=7"}
    assert vocabulary("log", time="until", drop="geo") == times


def test_split_changes_no_value_where_types_and_categories_differ(ctrlr):
    def day(first, number, missing):
        names = pa.array([f"s{first + row}" for row in range(100)])
        sites = names.dictionary_encode().cast(pa.dictionary(pa.int8(), pa.string()))
        tags = pa.ListArray.from_arrays(range(101), sites)
        return pa.table({"site": sites, "tags": tags, "x": number, "y": missing})

    days = [
        day(0, pa.array([0.5] * 100, pa.float32()), [None] * 100),
        day(100, [0.1] * 100, ["007"] * 100),
        day(200, [2**40 + 1] * 100, ["a"] * 100),
    ]
    for number, table in enumerate(days):
        parquet.write_table(table, f"day{number}.parquet")
    ctrlr("split", "day*", "--no-shuffle", "-o", "out")
    written = [row for part in parts() for row in parquet.read_table(part).to_pylist()]
    assert written == [row for table in days for row in table.to_pylist()]

    for unfit in (["007"] * 100, [2**60 + 1] * 100):
        parquet.write_table(day(0, unfit, ["a"] * 100), "day3.parquet")
        said = ctrlr("split", "day*", "-o", "other", status=1).err
        assert "day3.parquet: its types differ" in said


def test_zstd_with_a_long_window_is_read(write):
    zstd = importlib.import_module(
        "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    )
    packed = bytearray(zstd.ZstdCompressor().compress(b"click,ad\n1,p\n", mode=1) + b"\1\0\0")
    packed[5] = (31 - 10) << 3  # the window's size, as `zstd --long=31` writes it to a pipe
    assert vocabulary(write("log.zst", bytes(packed))) == {"ad=p"}


@pytest.mark.parametrize(
    ("name", "content", "compression"),
    [
        ("log", pa.compress(b"click,ad\n1,p\n", "lz4", asbytes=True), "lz4"),
        ("log.csv.lz4", b"\0\0\0\x0d\0\0\0\x0e\xd0click,ad\n1,p\n", "lz4"),
        ("log.csv.snappy", b"\0\0\0\x0d\0\0\0\x0f\x0d0click,ad\n1,p\n", "snappy"),
        ("log.csv.deflate", zlib.compress(b"click,ad\n1,p\n", 1), "deflate"),
        ("log", zlib.compress(b"click,ad\n1,p\n"), "deflate"),
    ],
)
def test_another_compression_is_named(ctrlr, write, name, content, compression):
    said = ctrlr("train", write(name, content), "--label", "click", "-o", "m", status=1).err
    assert f"compressed with {compression}" in said


@pytest.mark.parametrize(("kind", "header"), [("parquet", True), ("csv", True), ("csv", False)])
def test_run_learns_from_the_partitions(ctrlr, kind, header):
    rows = range(900)
    table = pa.table({
        "click": [int(row * 7 % 10 < 2 + 2 * (row % 3)) for row in rows],
        "ad": [f"a{row % 7}" for row in rows],
        "site": [f"s{row % 3}" for row in rows],
    })  # fmt: skip
    writing = pyarrow.dataset.CsvFileFormat().make_write_options(include_header=False)
    lake(kind, table, **({} if header else {"file_options": writing}))
    ctrlr("run", "lake", "--random", "-o", "out")
    assert json.loads(Path("out/metrics.json").read_text())["auc"] > 0.6
