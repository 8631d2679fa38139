"""Tensors on memory pages of their own, which go straight back to the system when freed."""

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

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


def untouched(shape: tuple[int, ...], dtype: torch.dtype, huge: bool = False) -> Tensor:
    """Zeroed host memory that costs nothing until it is written, a page at a time."""
    size = math.prod(shape) * dtype.itemsize
    if sys.platform == "linux":
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _LINUX_MAP_NORESERVE)
    else:
        pages = mmap.mmap(-1, size)
    if huge:
        prefer_huge_pages(pages)
    return torch.frombuffer(pages, dtype=dtype).view(shape)
