"""The last check that a model fits, against the memory that is really free."""

from collections.abc import Callable

from llama_wizard import gpu_kernels, hardware
from llama_wizard.architecture import ModelSpec
from llama_wizard.errors import MachineError
from llama_wizard.providers.reference.model.decision import Device
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.units import format_bytes

SHRINK = "Lower max_seq_len or max_batch_size, or share a smaller cache with kv_cache_tokens."


def _free_bytes(device: Device, spec: ModelSpec, limits: Limits) -> int:
    if device.gpu is None or device.gpu.platform == "mps":
        return hardware.available_memory()
    # torch measured the card from inside this process's CUDA context, so the free memory already lacks that.
    still_to_come = gpu_kernels.workspace_bytes(spec, limits.max_batch_size) - gpu_kernels.CONTEXT_BYTES
    return max(device.gpu.free_bytes - still_to_come, 0)


def check_fit(
    name: str, device: Device, spec: ModelSpec, limits: Limits, weights: int, cache: int, warn: Callable[[str], None]
) -> None:
    """A CPU's cache takes memory only as it fills, so there a cache that may not fit is only warned of."""
    free = _free_bytes(device, spec, limits)
    if weights > free:
        raise MachineError(
            f"The weights of {name} need {format_bytes(weights)}, and {device.name} has {format_bytes(free)} free.",
            "Choose a smaller model or quantization, or free some memory.",
        )
    if weights + cache > free:
        problem = (
            f"{name} needs {format_bytes(weights)} for weights and {format_bytes(cache)} for a full KV cache, "
            f"and {device.name} has {format_bytes(free)} free."
        )
        if device.gpu:
            raise MachineError(problem, SHRINK)
        warn(f"{problem} It will run out if the cache fills. {SHRINK}")
