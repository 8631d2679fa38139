"""Spreads weights over the memory nodes (NUMA) of a machine that has several, on Linux.

Decoding is bound by reading the weights. Pages lie on the node of whichever thread first touched them, so
without this one node's memory channels may have to serve every core.
"""

import ctypes
import mmap
import os
import platform
import sys
from pathlib import Path

_NODES = Path("/sys/devices/system/node")
_MBIND = {"x86_64": 237, "aarch64": 235}  # the C library has no function for this system call
_MPOL_INTERLEAVE = 3
_MPOL_MF_MOVE = 2


def usable_nodes(folder: Path = _NODES) -> list[int]:
    """The nodes with a core that this process may run on."""
    if sys.platform != "linux":
        return []
    links = (link for core in os.sched_getaffinity(0) for link in folder.glob(f"node*/cpu{core}"))
    return sorted({int(link.parent.name.removeprefix("node")) for link in links})


def interleave(address: int, size: int, nodes: list[int]) -> bool:
    """Moves the pages that are already there. Returns False if the system refuses, as containers often do."""
    if platform.machine() not in _MBIND:
        return False
    words = max(nodes) // 64 + 1
    mask = sum(1 << node for node in nodes).to_bytes(8 * words, "little")
    start = address - address % mmap.PAGESIZE
    call, place = _MBIND[platform.machine()], (start, address + size - start)
    arguments = (*map(ctypes.c_ulong, (call, *place, _MPOL_INTERLEAVE)), mask)
    # The kernel reads one bit fewer than it is told to.
    return not ctypes.CDLL(None).syscall(*arguments, ctypes.c_ulong(64 * words + 1), ctypes.c_ulong(_MPOL_MF_MOVE))


def spread(address: int, size: int) -> None:
    """Call it once the memory has been read or written. With one node it does nothing."""
    if len(list(_NODES.glob("node*"))) > 1 and len(nodes := usable_nodes()) > 1:
        interleave(address, size, nodes)
