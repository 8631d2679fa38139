"""All that the back end asks of CUDA itself. Tests put a simulation in its place."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from llama_wizard.hardware import Gpu


def describe(device: torch.device) -> Gpu:
    """As torch sees it, since the driver may list cards in another order."""
    if device.type == "mps":
        return Gpu("Apple GPU", (0, 0), 0, platform="mps")
    return Gpu(
        torch.cuda.get_device_name(device),
        torch.cuda.get_device_capability(device),
        *torch.cuda.mem_get_info(device),
        platform="rocm" if torch.version.hip else "cuda",
    )


class Card:
    """One GPU, as torch reaches it."""

    def __init__(self, device: torch.device, gpu: Gpu) -> None:
        self.device, self.gpu = device, gpu

    @property
    def name(self) -> str:
        return f"{self.device} ({self.gpu.name})"

    @cached_property
    def processors(self) -> int:
        return int(torch.cuda.get_device_properties(self.device).multi_processor_count)

    @cached_property
    def _capturing(self) -> tuple[Any, torch.cuda.Stream]:
        """Memory for all graphs to share, and a stream. torch's own stream stays on the card that first captured."""
        return torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)

    def active(self) -> AbstractContextManager[object]:
        """Triton launches on the calling thread's current card."""
        return torch.cuda.device(self.device)

    def upload(self, source: Tensor, target: Tensor | None = None) -> Tensor:
        """Does not wait for the card. torch keeps the pinned copy until it has been read."""
        target = torch.empty_like(source, device=self.device) if target is None else target
        return target.copy_(source.pin_memory(), non_blocking=True)

    def seconds(self, launch: Callable[[], object]) -> float:
        """With a cold L2 cache, as a model's weights always meet it."""
        from triton.testing import do_bench

        return float(do_bench(launch, warmup=1, rep=8, return_mode="median")) / 1000

    def capture(self, launch: Callable[[], object]) -> Callable[[], None]:
        """Returns what replays it."""
        graph, (memory, stream) = torch.cuda.CUDAGraph(), self._capturing
        # The outer context restores the current stream, which a failed capture leaves switched.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
            launch()
        return graph.replay
