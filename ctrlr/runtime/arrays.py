"""Arrays: their type, their checksum, and large ones that cost memory only where written."""

import contextlib
import functools
import mmap
import os
import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ctrlr.config.common import memory_limits

try:
    from isal.isal_zlib import crc32 as crc32  # ten times as fast, but not built everywhere
except ImportError:
    from zlib import crc32 as crc32

Array = np.ndarray[Any, np.dtype[Any]]
# Multiples of the golden ratio spread evenly, and fall in with no period that a log may have.
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64


def zeros(count: int, dtype: DTypeLike) -> Array:
    """Zeros that start on a cache line and, when large, lie on huge pages.

    Weights are read at random, and on ordinary pages most such reads would miss the TLB.
    """
    size = count * np.dtype(dtype).itemsize
    if size >= _HUGE_PAGE and sys.platform == "linux":
        alignment = _HUGE_PAGE
        try:
            pages = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise MemoryError from error
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        raw = np.frombuffer(pages, np.uint8)
    else:
        alignment = _CACHE_LINE
        raw = np.zeros(size + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + size].view(dtype)


def reserved(count: int, dtype: DTypeLike) -> Array:
    """For a lasting buffer of which little is written. In the heap it would pin used pages."""
    pages = mmap.mmap(-1, count * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, dtype)


def grown(array: Array, used: int, count: int) -> Array:
    """A longer array with the same first `used` elements, and zeros after them."""
    longer = zeros(count, array.dtype)
    longer[:used] = array[:used]
    return longer


@functools.cache
def memory_limit() -> int:
    """The most bytes this process can hold: the machine's, its container's or its ulimit's."""
    found = [1 << 46, *memory_limits()]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        found.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    if sys.platform != "win32":
        import resource

        found.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    return min(limit for limit in found if limit > 0)


def bits_at(bits: Array, places: Array) -> Array:
    """As a mask. The lowest bit of a byte comes first, and those past the end are not set."""
    found = bits.take(places >> 3, mode="clip") >> (places & 7) & 1
    return np.asarray((found > 0) & (places < 8 * len(bits)))
