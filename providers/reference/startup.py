"""From a model's folder to a loaded model: choose kernels, check the fit, load, allocate."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from llama_wizard import checkpoint, hardware, memory, weight_cache
from llama_wizard.architecture import ModelSpec, read_spec
from llama_wizard.errors import MachineError
from llama_wizard.hub import Progress, ignore_progress
from llama_wizard.providers.reference.cached_weights import CachedWeights
from llama_wizard.providers.reference.kernels.choose import Choice, choose_device, choose_kernels
from llama_wizard.providers.reference.kernels.interface import Forward, Model
from llama_wizard.providers.reference.kv_cache import KVCache
from llama_wizard.providers.reference.loader import Loader
from llama_wizard.providers.reference.rope import rotary_tables
from llama_wizard.providers.reference.scheduler import Limits
from llama_wizard.schemes import CacheFormat, Scheme
from llama_wizard.units import format_bytes

_SHRINK = "Lower max_seq_len or max_batch_size."
_GPU_WORKSPACE_BYTES = 2**30


@dataclass(frozen=True, kw_only=True)
class Settings:
    limits: Limits
    scheme: Scheme | None  # None keeps the stored precision
    device: str = "auto"
    kv_cache_format: CacheFormat | None = None
    threads: int | None = None


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    forward: Forward
    choice: Choice
    threads: int
    weights_bytes: int
    kv_cache_bytes: int


def _check_fit(name: str, device: torch.device, weights: int, cache: int, warn: Callable[[str], None]) -> None:
    on_card = device.type == "cuda"
    free = max(torch.cuda.mem_get_info(device)[0] - _GPU_WORKSPACE_BYTES, 0) if on_card else hardware.available_memory()
    if weights > free:
        raise MachineError(
            f"The weights of {name} need {format_bytes(weights)}, and {device} has {format_bytes(free)} free.",
            "Choose a smaller model or quantization, or free some memory.",
        )
    if weights + cache > free:
        problem = (
            f"{name} needs {format_bytes(weights)} for weights and {format_bytes(cache)} for a full KV cache, "
            f"and {device} has {format_bytes(free)} free."
        )
        if device.type != "cpu":
            raise MachineError(problem, _SHRINK)
        warn(f"{problem} It will run out if the cache fills. {_SHRINK}")


def _cache_format(
    name: str, spec: ModelSpec, wanted: CacheFormat | None, choice: Choice, warn: Callable[[str], None]
) -> CacheFormat:
    if wanted is None:
        return "fp32" if choice.scheme.format == "fp32" else "fp16" if spec.needs_fp16_keys else choice.half
    if wanted == "e4m3" and choice.backend.device.type == "mps":
        raise MachineError("torch can't round to FP8 on an Apple GPU.", "Set kv_cache_dtype to auto.")
    if spec.needs_fp16_keys and wanted in ("e4m3", "bf16"):
        warn(f"The architecture of {name} loses much accuracy in this KV cache. Set kv_cache_dtype to auto.")
    return wanted


@contextmanager
def _loading_threads(count: int) -> Iterator[Executor]:
    """Threads of our own. torch's meet after every operation, which on a busy machine takes 20 times as long."""
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(count) as pool:
            yield pool
    finally:
        torch.set_num_threads(count)


def load_model(
    name: str,
    folder: Path,
    settings: Settings,
    warn: Callable[[str], None],
    progress: Progress = ignore_progress,
) -> LoadedModel:
    spec, tensors, limits = read_spec(folder, name), checkpoint.read_headers(folder), settings.limits
    stored = checkpoint.stored_format(tensors)
    threads = settings.threads or hardware.usable_threads()
    device = choose_device(settings.device, warn)
    choice = choose_kernels(device, settings.scheme or Scheme(stored), stored, threads, warn)
    loader = Loader(folder, spec, tensors, choice)

    cache_format = _cache_format(name, spec, settings.kv_cache_format, choice, warn)
    weights_bytes = memory.weights_bytes(spec, choice.scheme, choice.head)
    cache_bytes = memory.kv_cache_bytes(spec, limits.blocks, cache_format)
    _check_fit(name, device, weights_bytes, cache_bytes, warn)

    try:
        cache = KVCache(spec, limits.blocks, cache_format, device)
    except (OSError, OverflowError, torch.OutOfMemoryError) as error:
        raise MachineError(f"Can't reserve {format_bytes(cache_bytes)} for the KV cache.", _SHRINK) from error
    with _loading_threads(threads) as pool:
        build = functools.partial(loader.pack_matrices, pool, progress)
        if choice.backend.layout and choice.scheme.is_quantized:
            fingerprint = weight_cache.fingerprint(checkpoint.weight_files(folder), (spec, choice.head))
            cached = CachedWeights(name, folder, str(choice.scheme), choice.backend.layout, fingerprint, threads)
            packed = cached.load(build, warn)
        else:
            packed = dict(build())

    cos, sin = rotary_tables(spec.rope, limits.max_seq_len)
    model = Model(spec, loader.assemble(packed), cache, cos.to(device), sin.to(device))
    forward = choice.backend.compile(model, limits.max_step_tokens)
    return LoadedModel(model, forward, choice, threads, weights_bytes, cache_bytes)
