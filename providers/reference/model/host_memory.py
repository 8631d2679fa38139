"""Arrays on memory pages of their own, which go straight back to the system when freed."""

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import numpy.typing as npt

_LINUX_MAP_NORESERVE = 0x4000


def prefer_huge_pages(pages: mmap.mmap) -> None:
    """Fewer faults and TLB misses, where the system offers that."""
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)


@functools.cache
def _heap_trimmer() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_heap() -> None:
    """glibc keeps freed memory resident until it is told not to."""
    if trim := _heap_trimmer():
        trim(0)


def zeroed(shape: tuple[int, ...], dtype: npt.DTypeLike, huge: bool = False) -> np.ndarray:
    """Host memory that costs nothing until it is written, a page at a time."""
    count = math.prod(shape)
    size = max(count * np.dtype(dtype).itemsize, 1)  # no mapping can be empty
    if sys.platform == "linux":
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _LINUX_MAP_NORESERVE)
    else:
        pages = mmap.mmap(-1, size)
    if huge:
        prefer_huge_pages(pages)
    return np.frombuffer(pages, dtype, count).reshape(shape)
