"""From a model's folder to a loaded model: decide, check the fit, load, allocate and compile.

With its weights in the cache, a model on a CPU loads without torch. So what needs torch is imported where it is used.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from llama_wizard import footprint, gpu_kernels, hardware
from llama_wizard.architecture import ModelSpec
from llama_wizard.errors import MachineError
from llama_wizard.footprint import WeightSizes
from llama_wizard.hub import Progress, ignore_progress
from llama_wizard.providers.reference.kernels.choose import make_backend
from llama_wizard.providers.reference.kernels.interface import Backend, RunStage
from llama_wizard.providers.reference.kernels.machine import find_device, this_cpu
from llama_wizard.providers.reference.loading.cached_weights import CachedWeights
from llama_wizard.providers.reference.loading.description import Description
from llama_wizard.providers.reference.loading.fit import SHRINK, check_fit
from llama_wizard.providers.reference.model.binding import Model, bind
from llama_wizard.providers.reference.model.decision import Decision, Device, Settings, decide
from llama_wizard.providers.reference.model.forward import Runnable
from llama_wizard.providers.reference.model.host_memory import release_heap
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.offload import require_offloadable, state_bytes, with_offload
from llama_wizard.providers.reference.model.shares import Share, require_divisible
from llama_wizard.providers.reference.model.storage import Storage
from llama_wizard.providers.reference.model.weights import Entry, Stage, Weights, assemble
from llama_wizard.providers.reference.model.widening import widened
from llama_wizard.schemes import CacheFormat
from llama_wizard.units import format_bytes

if TYPE_CHECKING:
    from llama_wizard.providers.reference.model.link import Link

__all__ = ["LoadedModel", "Settings", "bind_to_new_state", "compile_model", "load_model"]

Warn = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class LoadedModel(Runnable):
    """A model that is ready to run, and how it came to be held."""

    model: Model | None  # None if transformers runs it. With an offload, it is the card's stage.
    decision: Decision
    backend: Backend
    threads: int
    kv_cache_bytes: int
    offloaded_bytes: int = 0  # the CPU's part of the weights and the cache, if the rest is on a card


def bind_to_new_state(
    spec: ModelSpec, weights: Weights, backend: Backend, limits: Limits, format: CacheFormat
) -> Model:
    capacity = limits.capacity(footprint.state_of(spec))
    try:
        storage = Storage(
            {index: spec.layers[index].mixer for index in weights.layers}, capacity, format, backend.allocate
        )
    except MemoryError as error:
        size = format_bytes(footprint.state_bytes(spec, capacity, format))
        raise MachineError(f"Can't reserve {size} for the KV cache.", SHRINK) from error
    return bind(spec, weights, storage, limits.max_seq_len, backend.upload)


def compile_model(model: Model, decision: Decision, backend: Backend, limits: Limits, threads: int) -> LoadedModel:
    compiled = backend.compile(model, limits)
    return LoadedModel(
        spec=model.spec,
        state=footprint.state_of(model.spec),
        cache=model.storage,
        forward=compiled.run,
        sample=compiled.sample,
        fetch_logits=compiled.fetch_logits,
        fetch_scores=compiled.fetch_scores,
        prepare=compiled.prepare,
        weights_bytes=model.weights.matrix_bytes,
        kv_cache_bytes=model.storage.nbytes,
        model=model,
        decision=decision,
        backend=backend,
        threads=threads,
    )


def _placed(
    name: str, spec: ModelSpec, sizes: WeightSizes, settings: Settings, decision: Decision, ranks: int = 1
) -> Decision:
    """For a card, which torch measured after it had made its context."""
    assert decision.device.gpu is not None
    free = decision.device.gpu.free_bytes + gpu_kernels.CONTEXT_BYTES
    return widened(spec, settings, decision, free, ranks) or with_offload(
        name, spec, sizes, settings, decision, host=this_cpu(), free_bytes=free, ranks=ranks
    )


def _backend_for(description: Description, decision: Decision, threads: int, warn: Warn, progress: Progress) -> Backend:
    """A card also takes over quantizing, which every start on it repeats."""
    backend = make_backend(decision, threads, warn, progress)
    if decision.device.gpu and decision.device.name != "mps":
        from llama_wizard.providers.reference.kernels.gpu.quantizing import CardQuantizer

        description.checkpoint.quantize = CardQuantizer(backend.device, warn)
    return backend


def _load_with_transformers(
    description: Description, settings: Settings, device: Device, threads: int, warn: Warn, progress: Progress
) -> LoadedModel:
    from llama_wizard.providers.reference.fallback.model import ForeignModel
    from llama_wizard.providers.reference.loading.threads import loading_threads

    name, limits = description.name, settings.limits
    foreign = ForeignModel(description.checkpoint, settings.trust_remote_code)
    stored = replace(description.stored, scheme=foreign.scheme, is_mostly_experts=foreign.is_mostly_experts)
    decision = decide(name, foreign.spec, stored, settings, device)
    weights_bytes = foreign.weights_bytes(decision)
    if device.gpu:  # only to learn why it can't be offloaded
        decision = _placed(name, foreign.spec, WeightSizes(weights_bytes, weights_bytes), settings, decision)
    for note in decision.notes:
        warn(note)
    backend = _backend_for(description, decision, threads, warn, progress)
    cache_bytes = footprint.state_bytes(foreign.spec, limits.capacity(footprint.state_of(foreign.spec)), decision.cache)
    check_fit(name, device, foreign.spec, limits, weights_bytes, cache_bytes, warn)
    with loading_threads(threads) as pool:
        sessions = foreign.load(decision, backend, limits, pool, warn, progress)
    release_heap()
    return LoadedModel(
        spec=sessions.spec,
        cache=sessions.cache,
        forward=sessions.forward,
        weights_bytes=weights_bytes,
        kv_cache_bytes=cache_bytes,
        model=None,
        decision=decision,
        backend=backend,
        threads=threads,
    )


def _check_share(
    description: Description, share: Share, decision: Decision, limits: Limits, whole_bytes: int, warn: Warn
) -> None:
    name, spec, device = description.name, share.spec, decision.device
    cache_bytes = footprint.state_bytes(spec, limits.capacity(footprint.state_of(spec)), decision.cache)
    if device.gpu:
        own_bytes = share.weights_bytes(whole_bytes, decision.scheme, decision.head)
        check_fit(share.label(name), device, spec, limits, own_bytes, cache_bytes, warn)
    elif share.rank == 0:  # the ranks share one memory, which the others find partly taken
        check_fit(name, device, spec, limits, whole_bytes, share.size * cache_bytes, warn)


def _read_weights(
    description: Description, share: Share, decision: Decision, backend: Backend, threads: int, progress: Progress
) -> Iterator[tuple[str, Entry]]:
    from llama_wizard.providers.reference.loading.slices import SliceLoader
    from llama_wizard.providers.reference.loading.threads import loading_threads
    from llama_wizard.providers.reference.loading.weights import Loader

    checkpoint = description.checkpoint
    policy = checkpoint.inventory.policy(decision.scheme, decision.head, checkpoint.adapted)
    with loading_threads(threads) as pool:
        loader = (
            SliceLoader(checkpoint, policy, backend, pool, share)
            if share.size > 1
            else Loader(checkpoint, policy, backend, pool)
        )
        yield from loader.entries(Stage.whole(checkpoint.spec), progress)


def _check_offloaded(description: Description, decision: Decision, limits: Limits, warn: Warn) -> None:
    name, spec, offload = description.name, description.spec, decision.offload
    assert offload is not None
    own_bytes = description.weights_bytes(decision) - offload.weights_bytes
    own_cache = sum(state_bytes(spec, decision.own_layers(spec), decision, limits))
    check_fit(f"the GPU's part of {name}", decision.device, spec, limits, own_bytes, own_cache, warn)
    tables = description.checkpoint.inventory.table_bytes
    host_cache = sum(state_bytes(spec, range(offload.layers), decision, limits))
    check_fit(f"the CPU's part of {name}", offload.host, spec, limits, offload.weights_bytes + tables, host_cache, warn)


def _load_offloaded(
    description: Description, decision: Decision, card: Backend, limits: Limits, threads: int, progress: Progress
) -> LoadedModel:
    from llama_wizard.providers.reference.kernels.cpu.backend import NativeBackend
    from llama_wizard.providers.reference.loading.offloaded import JoinedCache, read_parts

    spec, offload = description.spec, decision.offload
    assert offload is not None and offload.host.isa is not None
    host = NativeBackend(offload.host.isa, threads)
    on_host, on_card = read_parts(description.checkpoint, decision, card, host, progress)
    release_heap()
    last = bind_to_new_state(spec, on_card, card, limits, decision.cache)
    loaded = compile_model(last, decision, card, limits, threads)
    loaded = replace(
        loaded,
        prepare=None,  # the host computes its own part of each step, so a launch would not return early
        weights_bytes=loaded.weights_bytes + offload.weights_bytes,
        offloaded_bytes=offload.weights_bytes,
    )
    if on_host is None:
        return loaded
    first = bind_to_new_state(spec, on_host, host, limits, decision.cache)
    run_first, run_last = host.compile(first, limits).run, cast(RunStage, loaded.forward)
    return replace(
        loaded,
        forward=lambda batch: run_last(batch, run_first(batch)),
        sample=None,  # it takes no rows, and copying the logits costs little beside the CPU's layers
        fetch_logits=None,
        cache=JoinedCache(first.storage, last.storage),
        kv_cache_bytes=loaded.kv_cache_bytes + first.storage.nbytes,
        offloaded_bytes=offload.weights_bytes + first.storage.nbytes,
    )


def load_model(
    name: str,
    folder: Path,
    settings: Settings,
    warn: Warn,
    progress: Progress = ignore_progress,
    link: "Link | None" = None,
) -> LoadedModel:
    """With a `link`, it loads that rank's slice. The engine must keep to the `limits` of the model's decision."""
    description = Description(name, folder, settings)
    share = Share(description.spec, link.rank, link.size) if link else Share(description.spec)
    require_divisible(name, share.whole, share.size)
    require_offloadable(name, share.whole, settings.offload)
    device, threads = find_device(settings.device), settings.threads or hardware.usable_threads()
    if share.whole.fallback:
        return _load_with_transformers(description, settings, device, threads, warn, progress)
    decision = decide(name, share.whole, description.stored, settings, device)
    if device.gpu:
        checkpoint = description.checkpoint
        sizes = checkpoint.inventory.weight_sizes(decision.scheme, decision.head, checkpoint.adapted)
        decision = _placed(name, share.whole, sizes, settings, decision, share.size)
    for note in decision.notes:
        warn(note)
    backend = _backend_for(description, decision, threads, warn, progress)
    if decision.offload:
        limits = decision.limits(settings.limits)
        _check_offloaded(description, decision, limits, warn)
        return _load_offloaded(description, decision, backend, limits, threads, progress)
    _check_share(description, share, decision, settings.limits, description.weights_bytes(decision), warn)

    def read() -> Iterator[tuple[str, Entry]]:
        return _read_weights(description, share, decision, backend, threads, progress)

    if decision.caches_weights and backend.layout:
        label = f"{decision.scheme} with {settings.adapter}" if settings.adapter else str(decision.scheme)
        cached = CachedWeights(
            model=name,
            source=folder,
            scheme=share.label(label),
            layout=backend.layout,
            fingerprint=description.fingerprint,
            description=description.as_json(decision),
            threads=threads,
        )
        entries = cached.load(read, warn)
    else:
        entries = dict(read())
    release_heap()

    spec = share.spec
    weights = assemble(spec, Stage.whole(spec), entries)
    if link:
        from llama_wizard.providers.reference.loading.slices import add_collectives

        add_collectives(weights, share, link)
    model = bind_to_new_state(spec, weights, backend, settings.limits, decision.cache)
    return compile_model(model, decision, backend, settings.limits, threads)
