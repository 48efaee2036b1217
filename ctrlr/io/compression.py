"""The compression formats: known by content when read, and by name when written."""

import functools
import importlib
import os
import re
import sys
from collections.abc import Callable
from typing import Any

Text = bytes | memoryview

MAGIC_BYTES = 10
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
_SUFFIXES = {
    ".gz": "gzip", ".gzip": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd",
}  # fmt: skip


def compression_of(start: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if re.match(magic, start)), None)


def library(compression: str) -> Any:
    """A module with `open` and `compress`."""
    if compression == "gzip":
        try:
            # Twice as fast as zlib, but not built for every processor.
            return importlib.import_module("isal.igzip")
        except ImportError:
            return importlib.import_module("gzip")
    zstd = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    return importlib.import_module({"bzip2": "bz2", "xz": "lzma", "zstd": zstd}[compression])


def plain_name(name: str) -> str:
    """Without the suffix of an archive."""
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in _SUFFIXES else name


def packer(name: str) -> Callable[[Text], Text]:
    """Compresses as a file's name asks. Packed pieces can be joined, so threads can share it."""
    compression = _SUFFIXES.get(os.path.splitext(name)[1].lower())
    if compression is None:
        return lambda text: text
    settings = {"mtime": 0, "compresslevel": 2} if compression == "gzip" else {}
    return functools.partial(library(compression).compress, **settings)
