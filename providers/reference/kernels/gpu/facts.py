"""What a report about a card should say. `llama doctor` and the GPU benchmark both start with it."""

import statistics
import time
from importlib import metadata

import torch

_READS = 10


def of_card(device: torch.device) -> dict[str, str | float]:
    """Call it before anything is put on the card."""
    torch.zeros(1, device=device).cpu()  # the driver makes its context on first use
    free, total = torch.cuda.mem_get_info(device)
    packages = metadata.packages_distributions().get("triton", [])  # ROCm's has another name
    return {
        "ROCm" if torch.version.hip else "CUDA": str(torch.version.hip or torch.version.cuda),
        "Triton": metadata.version(packages[0]) if packages else "not installed",
        "multiprocessors": torch.cuda.get_device_properties(device).multi_processor_count,
        "GB taken by the context and other programs": round((total - free) / 1e9, 2),
    }


def read_bandwidth(device: torch.device, size: int) -> float:
    """Bytes a second. `size` should be far more than the device's caches hold."""
    data = torch.ones(size // 4, device=device)

    def seconds() -> float:
        started = time.perf_counter()
        torch.stack([data.sum() for _ in range(_READS)]).cpu()
        return time.perf_counter() - started

    seconds()
    return _READS * size / statistics.median(seconds() for _ in range(3))
