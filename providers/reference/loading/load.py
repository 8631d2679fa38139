"""From a model's folder to a loaded model: choose kernels, check the fit, load, allocate."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from llama_wizard import gpu_kernels, hardware, memory, weight_cache
from llama_wizard.architecture import ModelSpec
from llama_wizard.checkpoint.inventory import Holding
from llama_wizard.errors import MachineError
from llama_wizard.hub import Progress, ignore_progress
from llama_wizard.providers.reference.formats.opened import Checkpoint
from llama_wizard.providers.reference.kernels.choose import Choice, choose_device, choose_kernels
from llama_wizard.providers.reference.kernels.interface import Model
from llama_wizard.providers.reference.loading.cached_weights import CachedWeights
from llama_wizard.providers.reference.loading.slices import SliceLoader
from llama_wizard.providers.reference.loading.weights import Loader
from llama_wizard.providers.reference.model.forward import Runnable
from llama_wizard.providers.reference.model.host_memory import release_heap
from llama_wizard.providers.reference.model.kv_cache import KVCache
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.link import Link
from llama_wizard.providers.reference.model.shares import Share, require_divisible
from llama_wizard.schemes import CacheFormat, Scheme
from llama_wizard.units import format_bytes

_SHRINK = "Lower max_seq_len or max_batch_size."


@dataclass(frozen=True, kw_only=True)
class Settings:
    limits: Limits
    scheme: Scheme | None  # None keeps the stored precision
    auto: bool = False  # `scheme` is only for a checkpoint that is not quantized
    device: str = "auto"
    kv_cache_format: CacheFormat | None = None
    threads: int | None = None
    adapter: Path | None = None
    trust_remote_code: bool = False
    caches_weights: bool = True


@dataclass(frozen=True, kw_only=True)
class LoadedModel(Runnable):
    model: object
    choice: Choice
    threads: int
    kv_cache_bytes: int


def _free_bytes(device: torch.device, spec: ModelSpec, limits: Limits) -> int:
    if device.type != "cuda":
        return hardware.available_memory()
    return max(torch.cuda.mem_get_info(device)[0] - gpu_kernels.workspace_bytes(spec, limits.max_batch_size), 0)


def _check_fit(
    name: str, device: torch.device, free: int, weights: int, cache: int, warn: Callable[[str], None]
) -> None:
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
    checkpoint: Checkpoint, wanted: CacheFormat | None, choice: Choice, warn: Callable[[str], None]
) -> CacheFormat:
    spec, asks_for_fp8 = checkpoint.spec, checkpoint.inventory.quantization.fp8_cache
    format = wanted or memory.default_cache_format(spec, choice.scheme, choice.half, asks_for_fp8)
    fix = f"Set kv_cache_dtype to {'fp16' if asks_for_fp8 else 'auto'}."
    if format == "e4m3" and choice.backend.device.type == "mps":
        raise MachineError("torch can't round to FP8 on an Apple GPU.", fix)
    if spec.needs_fp16_keys and format in ("e4m3", "bf16"):
        warn(f"The architecture of {checkpoint.name} loses much accuracy in this KV cache. {fix}")
    layers = checkpoint.inventory.model.layers if checkpoint.inventory.model else []
    unscaled = [layer.name for layer in layers if not layer.scales.key]
    if format == "e4m3" and 0 < len(unscaled) < len(layers):
        warn(f"{checkpoint.name} has KV scales, but none for {unscaled[0]}, whose FP8 cache may clip. {fix}")
    return format


def warn_of_rounding(checkpoint: Checkpoint, stored: Scheme | None, held: Scheme, warn: Callable[[str], None]) -> None:
    if stored and held != stored and held.is_quantized:
        warn(
            f"{checkpoint.name} is stored in {stored}, so {held} rounds it a second time. "
            "Set quantization to auto, or use the original model."
        )
    elif stored and held == stored and checkpoint.adapter:
        warn(
            f"{checkpoint.name} is already quantized, so the layers that the adapter changes are rounded again, "
            "to 8 bits. The original model is more exact."
        )


@contextmanager
def loading_threads(count: int) -> Iterator[Executor]:
    """Threads of our own. torch's meet after every operation, which on a busy machine takes 20 times as long."""
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(count) as pool:
            yield pool
    finally:
        torch.set_num_threads(count)


def _load_with_transformers(
    checkpoint: Checkpoint, settings: Settings, threads: int, warn: Callable[[str], None], progress: Progress
) -> LoadedModel:
    from llama_wizard.providers.reference.fallback.model import ForeignModel  # transformers takes seconds to import

    name, device = checkpoint.name, choose_device(settings.device, warn)
    foreign = ForeignModel(checkpoint, settings.adapter, settings.trust_remote_code)
    warn(f"{name} runs through transformers, which is slower: {checkpoint.spec.fallback}.")
    scheme = foreign.main_scheme(settings.scheme, settings.auto)
    choice = choose_kernels(device, scheme, checkpoint.inventory.stored, threads, warn, progress)
    warn_of_rounding(checkpoint, foreign.scheme, choice.scheme, warn)
    format = foreign.cache_format(choice)
    if (settings.kv_cache_format or ("e4m3" if checkpoint.inventory.quantization.fp8_cache else format)) != format:
        warn(f"transformers keeps the KV cache in {format}, whatever kv_cache_dtype or the checkpoint says.")
    weights_bytes = foreign.weights_bytes(choice)
    cache_bytes = memory.kv_cache_bytes(foreign.spec, settings.limits.blocks, format)
    _check_fit(name, device, _free_bytes(device, foreign.spec, settings.limits), weights_bytes, cache_bytes, warn)
    with loading_threads(threads) as pool:
        sessions = foreign.load(choice, settings.limits, pool, warn, progress)
    release_heap()
    return LoadedModel(
        model=sessions,
        spec=sessions.spec,
        cache=sessions.cache,
        forward=sessions.forward,
        choice=choice,
        threads=threads,
        weights_bytes=weights_bytes,
        kv_cache_bytes=cache_bytes,
    )


def load_model(
    name: str,
    folder: Path,
    settings: Settings,
    warn: Callable[[str], None],
    progress: Progress = ignore_progress,
    link: Link | None = None,
) -> LoadedModel:
    """With a `link`, it loads that rank's slice."""
    checkpoint = Checkpoint(name, folder, settings.adapter, settings.trust_remote_code)
    share = Share(checkpoint.spec, link.rank, link.size) if link else Share(checkpoint.spec)
    require_divisible(name, share.whole, share.size)
    spec, inventory, limits = share.spec, checkpoint.inventory, settings.limits
    threads = settings.threads or hardware.usable_threads()
    if spec.fallback:
        return _load_with_transformers(checkpoint, settings, threads, warn, progress)
    device, scheme = choose_device(settings.device, warn), inventory.main_scheme(settings.scheme, settings.auto)
    choice = choose_kernels(device, scheme, inventory.stored, threads, warn, progress)
    warn_of_rounding(checkpoint, inventory.scheme, choice.scheme, warn)
    if spec.short_context < min(limits.max_seq_len, spec.context):
        warn(
            f"With max_seq_len above {spec.short_context}, {name} uses its long-context rotary factors at every "
            "position, which is a little less exact for short texts."
        )
    holding = Holding(choice.scheme, choice.head, choice.scheme == inventory.scheme, checkpoint.adapted)
    loading = (checkpoint, holding, choice.backend, limits.max_seq_len)
    loader = SliceLoader(*loading, link) if link else Loader(*loading)

    cache_format = _cache_format(checkpoint, settings.kv_cache_format, choice, warn)
    whole_bytes = inventory.weights_bytes(choice.scheme, choice.head, checkpoint.adapted)
    weights_bytes = share.weights_bytes(whole_bytes, choice.scheme, choice.head)
    cache_bytes = memory.kv_cache_bytes(spec, limits.blocks, cache_format)
    if device.type != "cpu":
        _check_fit(share.label(name), device, _free_bytes(device, spec, limits), weights_bytes, cache_bytes, warn)
    elif share.rank == 0:  # the ranks share one memory, which the others find partly taken
        _check_fit(name, device, _free_bytes(device, spec, limits), whole_bytes, share.size * cache_bytes, warn)

    try:
        cache = KVCache(spec, limits.blocks, cache_format, device)
    except (OSError, OverflowError, torch.OutOfMemoryError) as error:
        raise MachineError(f"Can't reserve {format_bytes(cache_bytes)} for the KV cache.", _SHRINK) from error
    with loading_threads(threads) as pool:
        build = functools.partial(loader.pack_matrices, pool, progress)
        if choice.backend.layout and choice.scheme.is_quantized and settings.caches_weights:
            fingerprint = weight_cache.fingerprint(checkpoint.files, (spec, inventory.quantization, choice.head))
            label = f"{choice.scheme} with {settings.adapter}" if settings.adapter else str(choice.scheme)
            label = share.label(label)
            packed = CachedWeights(name, folder, label, choice.backend.layout, fingerprint, threads).load(build, warn)
        else:
            packed = dict(build())

    model = Model(spec, loader.assemble(packed), cache)
    release_heap()
    forward = choice.backend.compile(model, limits)
    return LoadedModel(
        model=model,
        spec=spec,
        cache=cache,
        forward=forward,
        sample=getattr(forward, "sample", None),
        choice=choice,
        threads=threads,
        weights_bytes=weights_bytes,
        kv_cache_bytes=cache_bytes,
    )
