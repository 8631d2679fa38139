import ctypes
import mmap
import os
import sys
from pathlib import Path

import pytest

from llama_wizard.providers.reference.kernels.cpu import memory_nodes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these system calls")


def test_a_node_counts_only_if_we_may_run_on_one_of_its_cores(tmp_path, monkeypatch):
    for node, cores in {0: (0, 1), 1: (2, 3), 12: (4, 10)}.items():
        for core in cores:
            (tmp_path / f"node{node}" / f"cpu{core}").mkdir(parents=True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 10})
    assert memory_nodes.usable_nodes(tmp_path) == [0, 12]


def test_the_kernel_interleaves_the_pages_and_keeps_their_contents():
    policies, nodes = Path("/proc/self/numa_maps"), memory_nodes.usable_nodes()
    memory = mmap.mmap(-1, 4 * mmap.PAGESIZE)
    memory[:] = b"w" * len(memory)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    if not (nodes and policies.exists() and memory_nodes.interleave(address + 5, len(memory) - 5, nodes)):
        pytest.skip("this system allows no memory policies")
    assert f"{address:x} interleave:{nodes[0]}" in policies.read_text()
    assert memory[:] == b"w" * len(memory)
