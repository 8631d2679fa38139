"""What the machine can do at best: decoding is bound by reading, and prefill by arithmetic."""

import os
import shutil
import time
from pathlib import Path

import torch

from benchmarks.processes import BenchmarkError, run
from benchmarks.workspace import Workspace


def read_bandwidth(workspace: Workspace, threads: int) -> float:
    """Bytes a second."""
    compiler = shutil.which(os.environ.get("CC", "cc"))
    if compiler is None:
        raise BenchmarkError("Measuring bandwidth needs a C compiler. Install one, or set CC.")
    source, program = Path(__file__).with_name("bandwidth.c"), workspace.root / "bandwidth"
    log = workspace.log("bandwidth")
    run([compiler, "-O3", "-march=native", "-pthread", source, "-o", program], log)
    run([program, threads], log)
    return float(log.read_text())


def matrix_rate(threads: int) -> float:
    """Floating-point operations a second, in the fastest of a second's worth of products."""
    torch.set_num_threads(threads)
    size = 2048
    inputs, weights = torch.randn(2, size, size).bfloat16()
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds) < 1:
        started = time.perf_counter()
        torch.nn.functional.linear(inputs, weights)
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
