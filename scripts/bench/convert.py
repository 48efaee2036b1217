"""A Criteo-layout log in another format: `python convert.py LOG FORMAT COPIES OUTPUT`."""

import sys
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

COUNTS, CATEGORIES = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
TYPES = dict.fromkeys(["label", *COUNTS], pa.int64()) | dict.fromkeys(CATEGORIES, pa.string())


def joined(*pieces: Any) -> Any:
    """Null if any of them is."""
    return pc.binary_join_element_wise(*(pc.cast(each, pa.string()) for each in pieces), "")


def lines(*pieces: Any) -> Any:
    return pc.binary_join_element_wise(*pieces, "\n", "", null_handling="skip")


def vw(batch: Any) -> Any:
    """Each value is a feature, named with its column."""
    counts, categories = (
        [joined(f" {name}=", batch[name]) for name in names] for names in (COUNTS, CATEGORIES)
    )
    return lines(
        pc.if_else(pc.equal(batch["label"], 1), "1 |i", "-1 |i"), *counts, " |c", *categories
    )


def jsonl(batch: Any) -> Any:
    counts = [joined(f',"{name}":', batch[name]) for name in COUNTS]
    categories = [joined(f',"{name}":"', batch[name], '"') for name in CATEGORIES]
    return lines(joined('{"label":', batch["label"]), *counts, *categories, "}")


def batches(log: str, copies: int) -> Iterator[Any]:
    reading = pyarrow.csv.ReadOptions(column_names=list(TYPES), block_size=32 << 20)
    parsing = pyarrow.csv.ParseOptions(delimiter="\t")
    converting = pyarrow.csv.ConvertOptions(column_types=TYPES, strings_can_be_null=True)
    for _ in range(copies):
        yield from pyarrow.csv.open_csv(log, reading, parsing, converting)


def convert(log: str, form: str, copies: str, output: str) -> None:
    rows, schema = batches(log, int(copies)), pa.schema(TYPES)
    if form in ("vw", "jsonl"):
        with open(output, "wb") as file:
            for text in map(globals()[form], rows):
                file.write(text.buffers()[2][: pc.sum(pc.binary_length(text)).as_py()])
        return
    plain = pyarrow.csv.WriteOptions(quoting_style="none")
    with (
        pyarrow.parquet.ParquetWriter(output, schema)
        if form == "parquet"
        else pyarrow.csv.CSVWriter(output, schema, write_options=plain)
    ) as writer:
        for batch in rows:
            writer.write_batch(batch)


if __name__ == "__main__":
    convert(*sys.argv[1:])
