"""The threads that read and quantize weights."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

import torch


@contextmanager
def loading_threads(count: int) -> Iterator[Executor]:
    """Threads of our own. torch's meet after every operation, which on a busy machine takes 20 times as long."""
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(count) as pool:
            yield pool
    finally:
        torch.set_num_threads(count)
