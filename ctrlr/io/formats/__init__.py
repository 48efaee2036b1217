"""The registry of formats. Each name is a module of this package, with a class named FORMAT.

Nothing is imported here, so that `--help` is instant and a LibSVM run never loads pyarrow.
Of two formats that match a file equally well, the earlier is taken.
"""

# Rows of features, as a model takes them. Each is a `SparseFormat`.
SPARSE_FORMATS = ("libsvm", "ffm", "vw")
# Raw logs: rows of named cells, which an encoder turns into features.
TABLE_FORMATS = ("csv", "tsv", "parquet", "jsonl")
FORMATS = (*SPARSE_FORMATS, *TABLE_FORMATS)

# What `encode` writes: without fields, and with them.
ENCODED_FORMATS = ("libsvm", "ffm")
