"""Launches attention: rotate and store, attend, and merge if a long context was split among programs."""

import torch
import triton
from torch import Tensor

from llama_wizard import gpu_kernels
from llama_wizard.architecture.mixers import AttentionSpec
from llama_wizard.hardware import Gpu
from llama_wizard.memory import ceil_div
from llama_wizard.providers.reference.kernels.gpu.step import Step
from llama_wizard.providers.reference.kernels.gpu.triton_kernels import OPTIONS
from llama_wizard.providers.reference.kernels.gpu.triton_kernels import attention as kernels
from llama_wizard.providers.reference.model.operations import Attention

_SMALLEST_DOT = 16
_HEADS_IN_A_PROGRAM = 8
_PROGRAMS_FOR_EACH_PROCESSOR = 2
_NO_WINDOW = 2**30
_WIDEST_HEAD = 256


def _padded(size: int) -> int:
    return max(int(triton.next_power_of_2(size)), _SMALLEST_DOT)


def has_kernel(spec: AttentionSpec) -> bool:
    """The others run in plain torch."""
    is_unusual = spec.has_sinks or spec.norms_values or spec.values_from_keys or spec.query_growth
    return not is_unusual and spec.kv_source is None and spec.head_dim <= _WIDEST_HEAD


def tile_tokens(specs: list[AttentionSpec], gpu: Gpu, for_prefill: bool) -> int:
    """How many of a sequence's tokens attend together. All layers share the tiles, so the tightest one decides."""

    def most(spec: AttentionSpec) -> int:
        queries = 64 if spec.head_dim <= 128 else 32
        if not for_prefill or not gpu_kernels.has_bf16(gpu):
            queries = _SMALLEST_DOT
        return max(queries // (spec.heads // spec.kv_heads), 1)

    return min(map(most, specs), default=_SMALLEST_DOT)


def splits_for(spec: AttentionSpec, step: Step, processors: int) -> int:
    """A few sequences would leave most of the card idle, so each one's blocks are shared among programs."""
    wanted = _PROGRAMS_FOR_EACH_PROCESSOR * processors // (step.shape.tiles * spec.kv_heads)
    return min(max(wanted, 1), int(kernels.MOST_SPLITS.value))


def attend(qkv: Tensor, attention: Attention, step: Step, gpu: Gpu, splits: int) -> Tensor:
    spec, tokens, dim = attention.spec, len(qkv), _padded(attention.spec.head_dim)
    keys, values, is_fp8 = attention.keys, attention.values, attention.format == "e4m3"
    slots, tiles = (step.window_slots, step.window_tiles) if spec.window else (step.slots, step.tiles)
    scales = attention.key_scales, attention.value_scales
    sizes = {"HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "HEAD_DIM": spec.head_dim, "VALUE_DIM": values.shape[-1]}

    queries = qkv.new_empty(tokens, spec.heads * spec.head_dim, dtype=torch.float16 if is_fp8 else keys.dtype)
    kernels.rotate_and_store[tokens, ceil_div(spec.heads + 2 * spec.kv_heads, _HEADS_IN_A_PROGRAM)](
        qkv,
        step.positions,
        slots,
        attention.cos,
        attention.sin,
        attention.query_norm,
        attention.key_norm,
        *scales,
        queries,
        keys,
        values,
        float(attention.epsilon),
        **sizes,
        HALF_ROTARY=attention.cos.shape[1],
        TILE_HEADS=_HEADS_IN_A_PROGRAM,
        DIM=dim,
        **OPTIONS,
    )

    parts = qkv.new_empty(tokens, spec.heads * splits * spec.head_dim)
    masses = qkv.new_empty(tokens, spec.heads * splits) if splits > 1 else None
    kernels.attend[step.shape.tiles, spec.kv_heads, splits](
        queries,
        keys,
        values,
        *scales,
        tiles,
        step.tables,
        parts,
        masses,
        float(spec.scale),
        min(spec.window or _NO_WINDOW, _NO_WINDOW),
        splits,
        **sizes,
        QUERIES=_padded(step.shape.tile_tokens * spec.heads // spec.kv_heads),
        DIM=dim,
        **OPTIONS,
        num_stages=3 if dim <= 128 and gpu.platform == "cuda" else 1,
    )
    if masses is None:
        return parts
    result = qkv.new_empty(queries.shape)
    kernels.merge_splits[(tokens * spec.heads,)](
        parts, masses, result, splits, HEAD_DIM=spec.head_dim, DIM=dim, **OPTIONS
    )
    return result
