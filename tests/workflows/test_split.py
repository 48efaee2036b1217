import csv
import gzip
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as parquet
import pytest

from ctrlr.features.sidecar import find_sidecar
from ctrlr.io.inputs import Input

PARTS = ("train", "valid", "test")


def log(times, header="t,id\n"):
    return header + "".join(f"{time},{number}\n" for number, time in enumerate(times))


def contents(extension="csv", folder="out"):
    return [Path(folder, f"{part}.{extension}").read_bytes() for part in PARTS]


def tables(**dialect):
    lines = (content.decode().splitlines(keepends=True) for content in contents())
    return [list(csv.reader(part, **dialect)) for part in lines]


def column(place=0):
    return [[row[place] for row in part[1:]] for part in tables()]


def test_a_cut_moves_to_the_nearest_boundary_and_the_earlier_on_a_tie(ctrlr, write):
    write("a.csv", log([5, 1, 3, 6, 2, 4, 1, 5, 3, 2]))
    said = ctrlr("split", "a.csv", "--time", "t", "-o", "out").out
    train, valid, test = column()
    assert (sorted(train), valid, test) == (list("1122334"), ["5", "5"], ["6"])
    assert "moved 1 row earlier" in said
    summary = ctrlr("split", "a.csv", "--time", "t", "-o", "out", "--json").json
    assert summary["cuts_moved"] == [-1, 0]
    assert [(part["rows"], part["first"], part["last"]) for part in summary["parts"].values()] == [
        (7, "1", "4"),
        (2, "5", "5"),
        (1, "6", "6"),
    ]


@pytest.mark.parametrize(
    "times",
    [
        ["9", "10", "100"],
        ["2024-01-05T12:00+09:00", "2024-01-05T04:00Z", "2024-01-04T23:00-08:00"],
        ["999999999", "1704438489", "1704438489001"],
        ["14102123", "14102200", "14110100"],
        ["20130606000104828", "20130606000104829", "20130607000000000"],
        ["31/01/2024", "01/02/2024", "02/02/2024"],
    ],
)
def test_times_are_ordered_as_instants(ctrlr, write, times):
    ctrlr("split", write("a.csv", log(times[::-1])), "--time", "T", "--ratio", "1:1:1", "-o", "out")
    assert column() == [[time] for time in times]


def test_an_ambiguous_date_needs_a_format_unless_a_later_file_tells(ctrlr, write):
    write("a.csv", log(["01/03/2024", "02/02/2024", "03/01/2024"]))
    line = ["split", "--time", "t", "--ratio", "1:1:1", "-o", "out", "a.csv"]
    assert "--time-format" in ctrlr(*line, status=1).err
    assert not Path("out").exists()
    ctrlr(*line, "--time-format", "%m/%d/%Y")
    assert column(1) == [["0"], ["1"], ["2"]]
    ctrlr(*line, write("b.csv", log(["13/01/2024"])))
    assert column()[2] == ["01/03/2024"]


@pytest.mark.parametrize(("times", "cause"), [([1] * 9 + [2], "share a time"), ([1, 2], "too few")])
def test_an_empty_part_is_an_error(ctrlr, write, times, cause):
    error = ctrlr("split", write("a.csv", log(times)), "--time", "t", "-o", "out", status=1).err
    assert "would be empty" in error
    assert cause in error
    assert not Path("out").exists()


def test_the_parts_are_those_of_a_plain_sort_whatever_the_memory_and_threads(ctrlr, write):
    draw = random.Random(0)
    times = [draw.choice([7, draw.randrange(-(10**6), 10**6)]) for _ in range(60000)]
    for day in range(20):
        write(f"day_{day}.csv", log(times[3000 * day : 3000 * (day + 1)]))
    rows = [[str(time), str(number % 3000)] for number, time in enumerate(times)]
    line = ["split", "day_*.csv", "--time", "t", "-o", "out"]

    ctrlr(*line, "--no-shuffle", "--memory", "1")
    train, valid, test = (part[1:] for part in tables())
    assert train + valid + test == sorted(rows, key=lambda row: int(row[0]))
    assert (len(valid), len(test)) == (6000, 6000)

    ctrlr(*line, "--memory", "1", "--threads", 3)
    shuffled, small = tables()[0][1:], contents()
    assert shuffled != train
    assert sorted(shuffled) == sorted(train)
    ctrlr(*line, "--threads", 1)
    assert contents() == small
    ctrlr(*line, "--seed", 1)
    assert [new == old for new, old in zip(contents(), small, strict=True)] == [False, True, True]


@pytest.mark.parametrize(
    ("late", "tied", "sizes"),
    [([], 0, (3000, 3000)), ([5], 0, (3000, 3000)), ([], 9000, (9000, 1500))],
)
def test_rows_that_come_in_order_are_cut_as_sorted_ones(ctrlr, write, late, tied, sizes):
    times = [number // 3 for number in range(30000)]
    times[19500 : 19500 + tied] = [6500] * tied  # the first cut moves back to where these begin
    days = [times[start : start + 1500] for start in range(0, 30000, 1500)] + [late]
    names = [write(f"day_{day:02}.csv", log(each)) for day, each in enumerate(days)]
    rows = [[str(time), str(number)] for each in days for number, time in enumerate(each)]
    ctrlr("split", *names, "--time", "t", "--no-shuffle", "--threads", 1, "-o", "out")
    train, valid, test = (part[1:] for part in tables())
    assert train + valid + test == sorted(rows, key=lambda row: int(row[0]))
    assert (len(valid), len(test)) == sizes


def test_records_pass_through_unchanged(ctrlr, write):
    first, second, third = b'1;"two\r\nlines; ""quoted"""\r\n', b"2;=1+1\r\n", b'3;"<script>\t"'
    title = b"\xef\xbb\xbfClicks of May;\r\n\r\n"
    write("a.csv", title + b"t;text\r\n" + second + b"\r\n;\r\n" + first + third)
    ctrlr("split", "a.csv", "--time", "t", "--ratio", "1:1:1", "-o", "out")
    assert contents() == [b"t;text\r\n" + row for row in (first, second, third + b"\r\n")]


def test_later_files_are_matched_by_name(ctrlr, write):
    write("a.csv", "t,text\n1,a\n")
    write("b.csv", 'Text;new;t\nb, "c";x;2\n')
    write("c.csv", "3,no header\n")
    line = ["split", "--time", "t", "--ratio", "1:1:1", "-o", "out", "a.csv", "b.csv", "c.csv"]
    assert "'new'" in ctrlr(*line).err
    assert column(1) == [["a"], ['b, "c"'], ["no header"]]
    assert "no column 'text'" in ctrlr(*line, write("d.csv", "t,other\n4,x\n"), status=1).err


@pytest.mark.parametrize(
    ("row", "cause"), [("9", "1 column"), ("x,9", "not a time"), (",9", "empty")]
)
def test_a_bad_row_is_named_or_skipped(ctrlr, write, row, cause):
    write("a.csv", f't,id\n1,"a\nb"\n{row}\n2,b\n3,c\n')
    line = ["split", "a.csv", "--time", "t", "--ratio", "1:1:1", "-o", "out"]
    error = ctrlr(*line, status=1).err
    assert "a.csv, line 4" in error
    assert cause in error
    ctrlr(*line, "--skip-bad-rows", 1)
    assert column(1) == [["a\nb"], ["b"], ["c"]]


def test_libsvm_from_a_pipe_keeps_its_order(ctrlr):
    rows = [b"%d %d:1\n" % (number % 2, number) for number in range(10)]
    packed = gzip.compress(b"# a note\n\n" + b"".join(rows).rstrip())
    ctrlr("split", "-", "--no-shuffle", "-o", "out", stdin=packed)
    assert contents("svm") == [b"".join(rows[:8]), rows[8], rows[9]]


def test_parquet_keeps_its_types(ctrlr):
    days = list(range(20000))
    table = pa.table(
        {
            "when": pa.array([day * 86_400_000 for day in days], pa.timestamp("ms", "UTC")),
            "site": pa.array([f"s{day % 7}" for day in days]).dictionary_encode(),
            "tags": [[day, 1] if day % 3 else None for day in days],
        }
    )
    parquet.write_table(table.take(days[::-1]), "a.parquet")
    line = ["split", "a.parquet", "--time", "when", "--no-shuffle", "-o", "out"]
    ctrlr(*line, "--memory", "1")
    small = contents("parquet")
    joined = pa.concat_tables(parquet.read_table(f"out/{part}.parquet") for part in PARTS)
    assert joined.schema.types == table.schema.types
    assert joined.to_pylist() == table.to_pylist()
    ctrlr(*line)
    assert contents("parquet") == small


def test_an_input_is_never_replaced(ctrlr, write):
    write("train.csv", log(range(10)))
    assert "also an input" in ctrlr("split", "train.csv", "-o", ".", status=2).err
    assert Path("train.csv").read_text() == log(range(10))


@pytest.mark.parametrize(
    ("content", "flags", "status", "cause"),
    [
        ("", [], 1, "empty"),
        ("t,id\n", ["--time", "t"], 1, "empty"),
        ("1 2:1\n" * 10, ["--time", "t"], 2, "LibSVM"),
        ("1,2\n" * 10, ["--time", "t"], 1, "--columns"),
        (log(range(10), "hour,id\n"), ["--time", "huor"], 1, "Did you mean 'hour'"),
        (log(range(10)), ["--ratio", "8:2"], 2, "three shares"),
        (log(range(10)), ["--ratio", "8:0:2"], 2, "above 0"),
    ],
)
def test_mistakes_are_named(ctrlr, write, content, flags, status, cause):
    assert cause in ctrlr("split", write("a", content), "-o", "out", *flags, status=status).err


def test_the_shuffled_avazu_sample_is_cut_between_hours(ctrlr, real_data):
    ctrlr("split", real_data / "logs/avazu.csv.gz", "--time", "hour", "-o", "out")
    train, valid, test = column(tables()[0][0].index("hour"))
    assert len(train + valid + test) == 23299
    assert max(train) < min(valid) <= max(valid) < min(test)


def test_the_parts_of_an_encoded_file_keep_its_encoder_weights_and_sampling(ctrlr, write):
    write("a.csv", "y,w,site\n" + "".join(f"{row % 2},3,s{row % 5}\n" for row in range(200)))
    encode = ["encode", "a.csv", "--label", "y", "--weight", "w", "-o"]
    ctrlr(*encode, "a.svm.gz", "--keep-negatives", 0.5)
    summary = ctrlr("split", "a.svm.gz", "-o", "out", "--json").json
    for part in summary["parts"].values():
        sidecar = find_sidecar(Input(part["path"]))
        assert sidecar.encoder.options.label == "y"
        assert (sidecar.data.weighted, sidecar.data.negatives_kept) == (True, 0.5)

    ctrlr(*encode, "b.svm")
    assert "b.svm: it was not" in ctrlr("split", "a.svm.gz", "b.svm", "-o", "out", status=1).err
    ctrlr("split", write("plain.svm", "1 2:1\n" * 10), "-o", "out")
    assert not list(Path("out").glob("*.json"))
