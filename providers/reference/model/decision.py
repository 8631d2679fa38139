"""The one decision on how a model runs: its device, schemes, kernels and cache.

The planner prints it and the loader carries it out. It needs no torch, and reads no file.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from llama_wizard import gpu_kernels
from llama_wizard.architecture import ModelSpec
from llama_wizard.errors import MachineError
from llama_wizard.hardware import Gpu
from llama_wizard.inventory.contents import StoredAs
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.schemes import QUANTIZED_HEAD, CacheFormat, FloatFormat, Scheme
from llama_wizard.units import counted

OffloadSetting = Literal["auto", "none", "experts"] | int  # a number is of whole layers, from 1


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What was asked for."""

    limits: Limits
    scheme: Scheme | None  # None keeps the stored precision
    auto: bool = False  # `scheme` is only for a checkpoint that is not quantized
    device: str = "auto"
    kv_cache_format: CacheFormat | None = None
    threads: int | None = None
    adapter: Path | None = None
    trust_remote_code: bool = False
    caches_weights: bool = True
    offload: OffloadSetting = "auto"
    reserved_bytes: int = 0  # of the card, which a split leaves free for a draft model


@dataclass(frozen=True)
class Device:
    """Where a model will run, and which of our kernels can run there."""

    name: str  # as torch spells it
    gpu: Gpu | None = None
    isa: str | None = None  # the instruction set of the C kernels; None on a GPU, or without them
    has_triton: bool = True
    kernel_fault: str | None = None  # why the C kernels or Triton are missing, unless the user turned them off
    kernel_fix: str = ""
    notes: tuple[str, ...] = ()  # why a card was passed over

    def limits(self, limits: Limits) -> Limits:
        """A card needs longer chunks of a prompt to be kept busy."""
        if self.gpu is None or self.gpu.platform == "mps":
            return limits
        return replace(
            limits,
            prefill_tokens=gpu_kernels.PREFILL_TOKENS,
            prefill_tokens_beside_decoding=gpu_kernels.PREFILL_TOKENS_BESIDE_DECODING,
        )


@dataclass(frozen=True, kw_only=True)
class Offload:
    """The part of a model that runs on the CPU, beside a card. model/offload.py chooses it."""

    host: Device
    layers: int  # the first so many run there whole, with their KV cache
    expert_layers: tuple[int, ...]  # later layers, of which only the experts do
    model_layers: int
    weights_bytes: int
    active_bytes: int  # what one token reads of those,
    card_active_bytes: int  # and of the rest

    def __str__(self) -> str:
        whole = counted(self.model_layers, "layer")
        if not self.layers:
            return f"the experts of {len(self.expert_layers)} of {whole}"
        return f"{self.layers} of {whole}{' and the experts of the rest' * bool(self.expert_layers)}"


@dataclass(frozen=True, kw_only=True)
class Decision:
    """How the model will be held and run."""

    device: Device
    backend: Literal["native", "triton", "torch"]
    scheme: Scheme
    head: Scheme
    half: FloatFormat  # the 16-bit format of a card's activations
    cache: CacheFormat
    caches_weights: bool  # on disk, for the next start
    label: str = ""  # the scheme in words, with any large part that is held otherwise
    notes: tuple[str, ...]  # wherever this is less than was asked for, or less exact than it seems
    offload: Offload | None = None

    def own_layers(self, spec: ModelSpec) -> range:
        """Those that run on `device`."""
        return range(self.offload.layers if self.offload else 0, len(spec.layers))

    def limits(self, limits: Limits) -> Limits:
        """With a part on the CPU, a card's long chunks of a prompt would pause every other stream for many seconds."""
        if not self.offload:
            return limits
        return replace(
            limits,
            prefill_tokens=min(limits.prefill_tokens, Limits.prefill_tokens),
            prefill_tokens_beside_decoding=min(
                limits.prefill_tokens_beside_decoding, Limits.prefill_tokens_beside_decoding
            ),
        )


def _on_gpu(device: Device, gpu: Gpu, wanted: Scheme, stored: StoredAs) -> Decision:
    scheme, head, half = gpu_kernels.precisions(gpu, wanted, stored.precision)
    suits_triton, notes = gpu_kernels.suits_triton(gpu, scheme), []
    if scheme != wanted:
        notes.append(f"The {gpu.name} has no {wanted}, so the weights are held in {scheme}.")
    if suits_triton and device.kernel_fault:
        notes.append(
            f"{device.kernel_fault}, so the GPU uses plain torch, which is several times slower. {device.kernel_fix}"
        )
    return Decision(
        device=device,
        backend="triton" if suits_triton and device.has_triton else "torch",
        scheme=scheme,
        head=head,
        half=half,
        cache=half,
        caches_weights=False,
        notes=tuple(notes),
    )


def _on_cpu(device: Device, wanted: Scheme, stored: StoredAs) -> Decision:
    is_native, scheme, notes = device.isa is not None and wanted.format != "fp32", wanted, []
    if device.isa is None and wanted.format != "fp32":
        instead = ""
        if wanted.is_quantized:  # widening every weight at every step would be slower still
            scheme = Scheme("fp16" if stored.precision == "fp16" else "bf16")
            instead = f"weights are held in 16 bits ({scheme}), not in {wanted}, and "
        notes.append(f"{device.kernel_fault}, so {instead}generation is several times slower. {device.kernel_fix}")
    return Decision(
        device=device,
        backend="native" if is_native else "torch",
        scheme=scheme,
        head=QUANTIZED_HEAD if scheme.is_quantized else scheme,
        half="fp16",
        cache="fp16",
        caches_weights=scheme.is_quantized,
        notes=tuple(notes),
    )


def _rounding_notes(name: str, stored: StoredAs, held: Scheme) -> list[str]:
    if stored.scheme and held != stored.scheme and held.is_quantized:
        return [
            f"{name} is stored in {stored.scheme}, so {held} rounds it a second time. "
            "Set quantization to auto, or use the original model."
        ]
    if held == stored.scheme and stored.is_adapted:
        return [
            f"{name} is already quantized, so the layers that the adapter changes are rounded again, "
            "to 8 bits. The original model is more exact."
        ]
    if held == stored.scheme and stored.widened:
        return [f"{name} has weights in {stored.widened}, which are widened and take more memory than in the file."]
    return []


def _cache_of_transformers(
    stored: StoredAs, asked: CacheFormat | None, base: Decision
) -> tuple[CacheFormat, list[str]]:
    """Its cache is in the precision of all that is not a linear layer."""
    format: CacheFormat = "fp32"
    if base.scheme.format != "fp32" and base.device.gpu:
        format = base.half
    elif base.scheme.format != "fp32" and stored.is_mostly_experts:  # they would double in float32
        format = stored.precision
    if asked in (None, format):
        return format, []
    return format, [f"transformers keeps the KV cache in {format}, whatever kv_cache_dtype or the checkpoint says."]


def _our_cache(
    name: str, spec: ModelSpec, stored: StoredAs, asked: CacheFormat | None, base: Decision
) -> tuple[CacheFormat, list[str]]:
    format = asked or ("fp32" if base.scheme.format == "fp32" else "fp16" if spec.needs_fp16_keys else base.half)
    fix, notes = f"Set kv_cache_dtype to {'fp16' if stored.fp8_cache else 'auto'}.", []
    if format == "e4m3" and base.device.name == "mps":
        raise MachineError("torch can't round to FP8 on an Apple GPU.", fix)
    if spec.needs_fp16_keys and format in ("e4m3", "bf16"):
        notes.append(f"The architecture of {name} loses much accuracy in this KV cache. {fix}")
    if format == "e4m3" and stored.unscaled_layer:
        notes.append(f"{name} has KV scales, but none for {stored.unscaled_layer}, whose FP8 cache may clip. {fix}")
    return format, notes


def decide(name: str, spec: ModelSpec, stored: StoredAs, settings: Settings, device: Device) -> Decision:
    """`name` is the model's, for the notes."""
    wanted = stored.main_scheme(settings.scheme, settings.auto)
    base = _on_gpu(device, device.gpu, wanted, stored) if device.gpu else _on_cpu(device, wanted, stored)
    notes = [*device.notes, *base.notes, *_rounding_notes(name, stored, base.scheme)]
    asked = settings.kv_cache_format or ("e4m3" if stored.fp8_cache else None)
    if spec.fallback:
        notes.insert(0, f"{name} runs through transformers, which is slower: {spec.fallback}.")
        cache, cache_notes = _cache_of_transformers(stored, asked, base)
    else:
        cache, cache_notes = _our_cache(name, spec, stored, asked, base)
    if spec.short_context < min(settings.limits.max_seq_len, spec.context):
        notes.append(
            f"With max_seq_len above {spec.short_context}, {name} uses its long-context rotary factors at every "
            "position, which is a little less exact for short texts."
        )
    if spec.is_multimodal:
        notes.append(f"Only the text model of {name} is loaded, so it takes no images.")
    return replace(
        base,
        cache=cache,
        label=stored.label(base.scheme, cache),
        caches_weights=base.caches_weights and settings.caches_weights and not spec.fallback,
        notes=(*notes, *cache_notes),
    )
