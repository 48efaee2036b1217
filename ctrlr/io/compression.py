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
_DECOMPRESSORS = {"bzip2": "BZ2Decompressor", "xz": "LZMADecompressor"}
_PIECE_BYTES = 1 << 18


def compression_of(start: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if re.match(magic, start)), None)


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
        readinto: Callable[[memoryview], int] = library.open(file, "rb").readinto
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
