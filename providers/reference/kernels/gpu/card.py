"""All that the back end asks of CUDA itself. Tests put a simulation in its place."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from llama_wizard.hardware import Gpu, usable_threads

_MOST_COMPILER_THREADS = 16


def describe(device: torch.device) -> Gpu:
    """As torch sees it, since the driver may list cards in another order."""
    if device.type == "mps":
        return Gpu("Apple GPU", (0, 0), 0, platform="mps")
    torch.cuda.empty_cache()  # or what an unloaded model has freed would count as taken
    return Gpu(
        torch.cuda.get_device_name(device),
        torch.cuda.get_device_capability(device),
        *torch.cuda.mem_get_info(device),
        platform="rocm" if torch.version.hip else "cuda",
    )


def seeded_generator(device: torch.device) -> torch.Generator:
    """The `meta` device, whose tensors have no values, takes the host's."""
    return torch.Generator("cpu" if device.type == "meta" else device).manual_seed(0)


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

    @property
    def compiler_threads(self) -> int:
        return min(usable_threads(), _MOST_COMPILER_THREADS)

    @cached_property
    def _graph_resources(self) -> tuple[Any, torch.cuda.Stream]:
        """Memory for all graphs to share, and a stream. torch's own stream stays on the card that first captured."""
        return torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)

    def active(self) -> AbstractContextManager[object]:
        """Triton launches on the calling thread's current card."""
        return torch.cuda.device(self.device)

    def upload(self, source: Tensor, target: Tensor | None = None) -> Tensor:
        """Does not wait for the card. torch keeps the pinned copy until it has been read."""
        target = torch.empty_like(source, device=self.device) if target is None else target
        return target.copy_(source.pin_memory(), non_blocking=True)

    def download(self, source: Tensor) -> Tensor:
        """Waits for the card."""
        return source.cpu()

    def seconds(self, launch: Callable[[], object]) -> float:
        """With a cold L2 cache, as a model's weights always meet it."""
        from triton.testing import do_bench

        return float(do_bench(launch, warmup=1, rep=8, return_mode="median")) / 1000

    def warm_up(self, launch: Callable[[], object]) -> None:
        """torch keeps the memory that this took, so the same work can't run out later."""
        launch()
        torch.cuda.synchronize(self.device)

    @contextmanager
    def capturing(self) -> Iterator[Callable[[], None]]:
        """Records the work that is launched inside, and gives what replays it afterwards."""
        graph, (memory, stream) = torch.cuda.CUDAGraph(), self._graph_resources
        # The outer context restores the current stream, which a failed capture leaves switched.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
            yield graph.replay
