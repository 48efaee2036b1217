"""JSON Lines."""

import json
import random
import tomllib
from pathlib import Path

import pytest

from ctrlr.errors import DataError
from ctrlr.features.encoder import SPELLINGS
from ctrlr.io.inputs import HEAD_BYTES, Input
from ctrlr.io.reader import TableReader
from ctrlr.io.tables.columns import ColumnSpec
from tests.logs import as_csv, click_log, fitted, options, rows_of, tokens_of

EXAMPLE = '{"click": 1, "site": "a", "tags": ["x"], "geo": {"city": "b"}}\n'
ROWS = [json.loads(EXAMPLE)] * 2


def as_lines(rows, **settings):
    return "".join(json.dumps(row, **settings) + "\n" for row in rows)


def cells(path, names, spelling=2, **given):
    reader = TableReader(
        [Input(path)], options(**given), ColumnSpec(names, rules=SPELLINGS[spelling])
    )
    batches = reader.map(lambda batch: [batch.columns[name].to_pylist() for name in names])
    return [list(row) for columns in batches for row in zip(*columns, strict=True)]


def test_keys_are_columns_and_a_missing_one_is_an_empty_cell(write):
    write("log", EXAMPLE + '{"geo": null, "CLICK": false}\n')
    assert list(map(set, tokens_of("log", multi="tags"))) == [
        {"site=a", "tags=x", "geo.city=b"},
        {"site=", "tags=", "geo.city="},
    ]
    assert set(tokens_of("log", drop="geo,tags")[0]) == {"site=a"}


def test_cells_are_what_python_reads(write):
    draw = random.Random(0)

    def word():
        return "".join(draw.choices('ab ,"\\/\n\t\0é北😀{}[]:', k=draw.choice([0, 1, 3, 9, 90])))

    def value():
        return draw.choice([word(), word(), 7, -3, 2**70, 0.25, -1e-7, 3.0, 0, True, None])

    def text(value):
        value = int(value) if value == 3.0 else value
        return "" if value is None else value if isinstance(value, str) else json.dumps(value)

    rows = []
    for _ in range(2000):
        row = {"a": value(), 'é"': value(), "g": {"x": {"y": value()}}, "z": [{"q": [word()]}, 1]}
        rows.append(dict(draw.sample(list(row.items()), draw.randrange(5))))
    flat = [[row.get("a"), row.get('é"'), row.get("g", {}).get("x", {}).get("y")] for row in rows]
    for settings in ({}, {"ensure_ascii": False, "separators": (",", ":")}):
        write("log", as_lines(rows, **settings))
        assert cells("log", ["a", 'é"', "g.x.y"]) == [list(map(text, row)) for row in flat]


def test_a_list_is_spelled_as_in_parquet(write):
    write("log", '{"tags": ["x,y", 7, null, "\\"", ""]}\n{"tags": [ ]}\n')
    assert cells("log", ["tags"]) == [['["x,y","7","\\""]'], [""]]
    assert cells("log", ["tags"], spelling=1) == [['x,y,7,"'], [""]]


def test_it_gives_the_rows_that_the_csv_does(write):
    header, *rows = log = click_log(300)
    write("log.jsonl", as_lines(dict(zip(header, row, strict=True)) for row in rows))
    write("log.csv", as_csv(log))
    given = {"numeric": "price", "multi": "tags", "time": "when"}
    assert rows_of(fitted("log.jsonl", **given).source) == rows_of(
        fitted("log.csv", **given).source
    )


def test_a_decimal_comma_is_for_strings_alone(write):
    write("log", '{"click": 1, "x": 1.125}\n{"click": 1, "x": "1,125"}\n')
    assert tokens_of("log", real="x", decimal="comma") == [{"x": 1.125}] * 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"click": 1, "site": "a"', "not JSON"),
        ('{"click": 1, "site": "a}', "not JSON"),
        ('{"click": 1,}', "not JSON"),
        ('{"click": 1} {"click": 0}', "not JSON"),
        ("{'click': 1}", "not JSON"),
        ('{"click": 01}', "not JSON"),
        ('{"click": 1, "tags": [1 2]}', "not JSON"),
        ('{"click": 1, "site": "\\x"}', "not JSON"),
        ("[1, 2]", "not a JSON object"),
        ('{"click": 1, "Click": 0}', "a key twice"),
        ('{"click": 1, "site": "\xe9"}', "--encoding"),
        ('{"click": 1, "tags": ' + "[" * 99 + "]" * 99 + "}", "deeper than the limit"),
        ('{"site": "a"}', "is empty"),
    ],
)
def test_a_bad_line_is_named_and_can_be_skipped(write, line, cause):
    write("log", f"{EXAMPLE}\n{line}\n{EXAMPLE}".encode("latin-1"))
    with pytest.raises(DataError, match=f"log, line 3: .*{cause}"):
        rows_of(fitted("log").source)
    assert len(rows_of(fitted("log", skip_bad_rows=1).source)) == 2


@pytest.mark.parametrize(
    "document",
    [json.dumps(each, indent=indent) for each, indent in ((ROWS, None), (ROWS, 2), (ROWS[0], 2))],
)
def test_a_whole_document_is_explained(ctrlr, write, document):
    said = ctrlr("train", write("log", document), "--label", "click", "-o", "m", status=1).err
    assert "log, line 1" in said
    assert "one whole object" in said


def test_vectors_are_an_error_unless_they_are_dropped(ctrlr, write):
    rows = [{"click": row % 2, "site": f"s{row % 5}", "v": [0.5, row]} for row in range(200)]
    write("log", as_lines(rows))
    assert "--drop" in ctrlr("train", "log", "--label", "click", "-o", "m", status=1).err
    ctrlr("init", "log", "--drop", "v", "-o", "config.toml")
    ctrlr("train", "log", "--config", "config.toml", "-o", "m")


LONG = EXAMPLE * (HEAD_BYTES // len(EXAMPLE) + 1)
LATE = '{"click": 0, "geo": {"zip": 7}, "a\\"d": "x", "site": {"id": 3}, "none": null}\n'


@pytest.mark.parametrize("threads", [1, 3])
def test_a_key_that_comes_late_is_a_column_like_any_other(write, caplog, threads):
    early = tokens_of(write("early", LATE.replace(', "none": null', "") + LONG * 5), multi="tags")
    assert {"geo.zip=7", 'a"d=x', "site.id=3"} < set(early[0])
    for files in ([write("log", LONG * 5 + LATE)], [write("a", LONG * 5), write("b", LATE)]):
        assert tokens_of(*files, multi="tags", threads=threads) == [*early[1:], early[0]]
    assert "key" not in caplog.text


def test_a_pipe_has_its_late_keys_too(ctrlr, write):
    ctrlr("train", write("log", LONG + LATE), "--label", "click", "-o", "m")
    ctrlr("train", "-", "--label", "click", "-o", "piped", stdin=Path("log").read_bytes())
    assert ctrlr("predict", "piped", "log").out == ctrlr("predict", "m", "log").out


def test_named_columns_spare_the_search_for_keys(write, caplog):
    found = tokens_of(write("log", LONG + LATE), columns="geo.zip")[-1]
    assert "geo.zip=7" in found
    assert "ignoring the key 'a\"d'" in caplog.text


def test_late_keys_are_guessed_and_checked_for_leaks(ctrlr, write):
    draw = random.Random(0)
    Path("days").mkdir()
    for day in range(12):
        rows = [{"click": int(draw.random() < 0.3), "ad": draw.choice("abc")} for _ in range(200)]
        for row in rows * (day == 11):
            row |= {"price": draw.random(), **({"dwell": 5} if row["click"] else {})}
        write(f"days/{day}.json", as_lines(rows))
    ctrlr("run", "days", "-o", "out")
    guessed = tomllib.loads(Path("out/config.toml").read_text())["encode"]
    assert (guessed["outcomes"], guessed["numeric"]) == (["dwell"], ["price"])


def test_keys_that_are_data_are_refused_unless_they_are_dropped(write):
    write("log", LONG + as_lines({"click": 0, "seen": {f"ad{row}": 1}} for row in range(20_000)))
    with pytest.raises(DataError, match="--drop an object"):
        fitted("log")
    assert len(fitted("log", drop="seen").encoder.fields) == 3


def test_a_file_without_one_of_the_keys_is_scored_with_a_warning(ctrlr, write):
    ctrlr("train", write("log", EXAMPLE + '{"click": 0}'), "--label", "click", "-o", "m")
    whole = ctrlr("predict", "m", write("whole", '{"site": "a", "tags": null, "geo.city": ""}'))
    short = ctrlr("predict", "m", write("short", '{"site": "a"}'))
    assert short.out == whole.out
    assert "no key 'tags', 'geo.city'" in short.err


def test_run_takes_a_partitioned_folder(ctrlr, write):
    for site in range(3):
        Path(f"lake/site=s{site}").mkdir(parents=True)
        rows = [
            {"click": int(row * 7 % 10 < 2 + 3 * site), "ad": f"é{row % 7}"} for row in range(300)
        ]
        write(f"lake/site=s{site}/part-0.json", as_lines(rows, ensure_ascii=False).encode("cp1252"))
    ctrlr("run", "lake", "--random", "--encoding", "cp1252", "-o", "out")
    assert json.loads(Path("out/metrics.json").read_text())["auc"] > 0.65
    first = json.loads(Path("out/parts/test.json").read_text().splitlines()[0])
    assert (list(first), first["ad"][0]) == (["click", "ad", "site"], "é")
