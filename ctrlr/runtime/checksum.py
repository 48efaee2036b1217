"""CRC-32 as zlib defines it, by the fastest code at hand."""

from typing import Any

try:
    from isal.isal_zlib import crc32 as _crc32  # ten times as fast, but not built everywhere
except ImportError:
    from zlib import crc32 as _crc32


def crc32(content: Any, running: int = 0) -> int:
    return int(_crc32(content, running))
