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

from ctrlr.data.block import RowSpec
from ctrlr.features.dataset import open_for_training
from ctrlr.io.inputs import find_inputs, fraction_read
from ctrlr.io.sorting import Ranks
from tests.logs import as_csv, options, tokens_of

SITES = ["a", "007", "x/y=z %, é", None]
TABLE = pa.table({"click": [1, 0, 0] * 8, "ad": list("pq") * 12, "site": SITES * 6})


def lake(kind, table=TABLE, **settings):
    settings |= {"partitioning": ["site"], "partitioning_flavor": "hive"}
    pyarrow.dataset.write_dataset(table, "lake", format=kind, use_threads=False, **settings)


def vocabulary(*data, **given):
    settings = options(label="click", one_hot=True, **given)
    return set(
        open_for_training(find_inputs(data), settings, RowSpec()).encoder.vocabulary.tokens()
    )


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


def names_in(*data):
    return [Path(each.name).name for each in find_inputs(data)]


def test_json_logs_are_read_whatever_lies_beside_them(ctrlr, write):
    Path("logs/_day=2").mkdir(parents=True)
    write("logs/a.csv", "click,ad\n1,p\n0,p\n")
    write("logs/b.json", '{"click": 1, "ad": "q"}\n')
    write("logs/c-summary.json", '{"click": 1, "ad": "r"}\n{"click": 0, "ad": "r"}\n')
    write("logs/_day=2/part-0.json", '{"click": 0, "ad": "s"}\n')
    for name in ("day=2_$folder$", "empty", "d.csv._COPYING_"):
        write(f"logs/{name}", "click,ad\n1," * name.startswith("d.csv"))
    for name in ("a.csv.json", "manifest.json"):
        write(f"logs/{name}", json.dumps({"rows": 2}, indent=1))
    by_the_shell = sorted(map(str, Path("logs").iterdir()))
    for data in (["logs"], ["logs/*"], by_the_shell):
        assert names_in(*data) == ["part-0.json", "a.csv", "b.json", "c-summary.json", "empty"]
    Path("logs/_day=2").rename("logs/later")
    assert vocabulary("logs") == {"ad=p", "ad=q", "ad=r", "ad=s"}
    ctrlr("train", "logs", "--label", "click", "-o", "m")
    assert len(ctrlr("predict", "m", "logs").out.split()) == 6

    write("logs/ad_stats.json", '[{"click": 1, "ad": "t"}]')
    assert "ad_stats.json, line 1" in ctrlr("predict", "m", "logs", status=1).err
    Path("logs/ad_stats.json").unlink()
    write("logs/stray.json", '{"rows": 2}')
    assert "stray.json: none of its keys" in ctrlr("predict", "m", "logs", status=1).err


@pytest.mark.parametrize(("table", "lines"), [("1.csv", "2.json"), ("2.csv", "1.json")])
def test_run_takes_json_logs_beside_a_csv(ctrlr, write, table, lines):
    Path("logs").mkdir()
    rows = [
        (int(row % 3 == 0), ['a,"\\\n\x02', "é", ""][row % 3 * (row % 5 > 0)]) for row in range(300)
    ]
    write(f"logs/{table}", as_csv([("click", "ad"), *rows]))
    write(f"logs/{lines}", "".join(json.dumps({"ad": b, "click": a}) + "\n" for a, b in rows))
    ctrlr("split", "logs", "--no-shuffle", "-o", "out")
    assert tokens_of(*parts(min(table, lines)[2:])) == tokens_of(f"logs/{table}") * 2
    ctrlr("run", "logs", "-o", "ran")
    assert json.loads(Path("ran/metrics.json").read_text())["rows"] == 60


def stream_batch(name, *files, action="add"):
    entries = [{"path": f"s3a://old/place/{file}", "size": 9, "action": action} for file in files]
    Path("lake/_spark_metadata", name).write_text("\n".join(["v1", *map(json.dumps, entries)]))


def test_of_a_spark_stream_only_the_listed_files_are_read(ctrlr, write):
    for folder in ("_spark_metadata", "site=a b", "site=c"):
        Path("lake", folder).mkdir(parents=True)
    for name in ("site=a b/p1", "site=a b/p2", "site=c/p1", "site=c/p3", "site=c/p4", "site=c/p5"):
        write(f"lake/{name}", "click,ad\n1,p\n")
    assert "has not committed" in ctrlr("split", "lake", "-o", "out", status=1).err
    stream_batch("8", "site=c/p4")
    stream_batch("9.compact", "site=a%20b/p1", "site=c/p5")
    stream_batch("10", "site=c/p3")
    stream_batch("11", "site=c/p5", action="delete")
    stream_batch(".12.tmp", "site=a%20b/p2")
    for data in (["lake"], ["lake/site=*/p*"], sorted(map(str, Path("lake").glob("site=*/*")))):
        assert [each.name for each in find_inputs(data)] == ["lake/site=a b/p1", "lake/site=c/p3"]
    assert names_in("lake/site=c") == ["p3"]
    assert names_in("lake/site=c/p4") == ["p4"]
    write("lake/_spark_metadata/12", 'v1\n{"path": "s3a://old/pl')
    assert "_spark_metadata/12: this list" in ctrlr("split", "lake", "-o", "out", status=1).err


def test_of_a_databricks_folder_only_the_committed_files_are_read(ctrlr, write):
    Path("lake").mkdir()
    replaced, kept, retried, unfinished, unlisted = (
        f"part-0-tid-{job}-{task}.csv" for job, task in ("1a", "2a", "2b", "3a", "4a")
    )
    for name in (replaced, kept, retried, unfinished, "_started_2", "_started_3"):
        write(f"lake/{name}", "")
    write("lake/_committed_1", json.dumps({"added": [replaced], "removed": []}))
    write("lake/_committed_2", json.dumps({"added": [kept], "removed": [replaced]}))
    assert names_in("lake") == names_in("lake/*.csv") == [kept]
    write(f"lake/{unlisted}", "")
    assert f"{unlisted}: no _committed_" in ctrlr("split", "lake", "-o", "out", status=1).err
    write("lake/_committed_vacuum5", json.dumps({"added": [], "removed": ["_committed_4"]}))
    assert names_in("lake") == [kept, unlisted]


def test_progress_looks_at_no_more_files_as_they_grow_in_number():
    looks = []

    class Counted:
        size = 10

        @property
        def bytes_read(self):
            looks.append(self)
            return 5

    assert fraction_read([Counted()] * 100_000) == 0.5
    assert len(looks) <= 100


def test_split_measures_the_keys_of_each_file_once():
    looks = []

    class Counted(list):
        def __len__(self):
            looks.append(self)
            return 1

    ranks = Ranks(None)
    for _ in range(1000):
        ranks.add(Counted())
    assert len(looks) <= 1000
