"""The compression formats: known by content when read, and by name when written."""

import functools
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator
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
# These are not read. Hadoop's have no signature, and show only by their names.
_UNREAD_MAGIC = {
    "lz4": rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18",
    "snappy": rb"\xff\x06\x00\x00sNaPpY|\x82SNAPPY\x00",
    "lzo": rb"\x89LZO\x00",
    "deflate": rb"\x78\x9c",
}
_UNREAD_SUFFIXES = {
    ".lz4": "lz4", ".snappy": "snappy", ".lzo": "lzo", ".deflate": "deflate", ".br": "brotli",
}  # fmt: skip
_ZSTD_LONGEST_WINDOW = 31  # as a power of two: `zstd --long=31`
_DECOMPRESSORS = {"bzip2": "BZ2Decompressor", "xz": "LZMADecompressor"}
_PIECE_BYTES = 1 << 18


def compression_of(start: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if re.match(magic, start)), None)


def unread_compression(start: bytes, name: str) -> str | None:
    """Its name, if the file is compressed in another way than those."""
    for compression, magic in _UNREAD_MAGIC.items():
        if re.match(magic, start):
            return compression
    binary = re.search(rb"[\0\2-\x08\x80-\xff]", start) and not start.startswith(b"PAR1")
    return _UNREAD_SUFFIXES.get(os.path.splitext(name)[1].lower()) if binary else None


def _library(compression: str) -> Any:
    """A module with `open` and `compress`."""
    if compression == "gzip":
        try:
            # Twice as fast as zlib, but not built for every processor.
            return importlib.import_module("isal.igzip")
        except ImportError:
            return importlib.import_module("gzip")
    zstd = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    return importlib.import_module({"bzip2": "bz2", "xz": "lzma", "zstd": zstd}[compression])


def decompressed(file: Any, compression: str) -> Callable[[memoryview], int]:
    """A `readinto` for the content. It raises EOFError if the file is cut short."""
    library = _library(compression)
    if compression not in _DECOMPRESSORS:
        settings = {}
        if compression == "zstd":
            limit = library.DecompressionParameter.window_log_max
            settings = {"options": {limit: _ZSTD_LONGEST_WINDOW}}
        readinto: Callable[[memoryview], int] = library.open(file, "rb", **settings).readinto
        return readinto
    return piecewise(_every_stream(file, getattr(library, _DECOMPRESSORS[compression])))


def _every_stream(file: Any, new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """`bz2.open` and `lzma.open` take a damaged later stream, or padding, for the end."""
    rest = b""
    while data := rest or file.read(_PIECE_BYTES):
        if rest := data.lstrip(b"\0"):
            decompressor = new_decompressor()
            yield decompressor.decompress(rest, _PIECE_BYTES)
            while not decompressor.eof:
                data = file.read(_PIECE_BYTES) if decompressor.needs_input else b""
                if decompressor.needs_input and not data:
                    raise EOFError
                yield decompressor.decompress(data, _PIECE_BYTES)
            rest = decompressor.unused_data


def piecewise(pieces: Iterator[bytes]) -> Callable[[memoryview], int]:
    """A `readinto` for these bytes, end to end."""
    rest = memoryview(b"")

    def readinto(buffer: memoryview) -> int:
        nonlocal rest
        rest = rest or memoryview(next(filter(None, pieces), b""))
        count = min(len(buffer), len(rest))
        buffer[:count], rest = rest[:count], rest[count:]
        return count

    return readinto


def plain_name(name: str) -> str:
    """Without the suffix of a compressed file."""
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in _SUFFIXES else name


def compressor(name: str) -> Callable[[Text], Text]:
    """Compresses as a file's name asks. The pieces can be joined, so threads can share it."""
    compression = _SUFFIXES.get(os.path.splitext(name)[1].lower())
    if compression is None:
        return lambda text: text
    settings = {"mtime": 0, "compresslevel": 2} if compression == "gzip" else {}
    return functools.partial(_library(compression).compress, **settings)
