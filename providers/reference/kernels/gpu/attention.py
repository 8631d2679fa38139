"""Launches attention: rotate and store, attend, and merge if a long context was split among programs."""

import torch
import triton
from torch import Tensor

from llama_wizard import gpu_kernels
from llama_wizard.architecture.mixers import AttentionSpec
from llama_wizard.hardware import Gpu
from llama_wizard.memory import BLOCK_TOKENS, ceil_div
from llama_wizard.providers.reference.kernels.gpu.launching import launcher
from llama_wizard.providers.reference.kernels.gpu.step import Step
from llama_wizard.providers.reference.kernels.gpu.triton_kernels import attention as kernels
from llama_wizard.providers.reference.model.operations import Attention

_SMALLEST_DOT = 16
_HEADS_IN_A_PROGRAM = 8
_PROGRAMS_FOR_EACH_PROCESSOR = 4
_MERGED_VALUES = 256  # the results that one program merges
_NO_WINDOW = 2**30
_WIDE_HEAD = 256  # beyond this, a whole block of keys and values overflows shared memory


def _padded(size: int) -> int:
    return max(int(triton.next_power_of_2(size)), _SMALLEST_DOT)


def tile_tokens(specs: list[AttentionSpec], gpu: Gpu, for_prefill: bool) -> int:
    """How many of a sequence's tokens attend together. All layers share the tiles, so the tightest one decides."""

    def most(spec: AttentionSpec) -> int:
        queries = 64 if spec.head_dim <= 128 else 32
        if not for_prefill or spec.head_dim > _WIDE_HEAD or not gpu_kernels.has_bf16(gpu):
            queries = _SMALLEST_DOT
        return max(queries // (spec.heads // spec.kv_heads), 1)

    return min(map(most, specs), default=_SMALLEST_DOT)


def spare_items(specs: list[AttentionSpec], processors: int) -> int:
    """How many work items splitting may add to a step: enough for a few sequences to fill the card."""
    return ceil_div(_PROGRAMS_FOR_EACH_PROCESSOR * processors, max(spec.kv_heads for spec in specs)) if specs else 1


def _stages(queries: int, dim: int, gpu: Gpu) -> int:
    if dim > 128 or gpu.platform != "cuda":
        return 1
    # The block table's own load takes stages, so five are needed to get two buffers of keys and values.
    return 5 if queries == _SMALLEST_DOT else 3


def attend(qkv: Tensor, attention: Attention, step: Step, gpu: Gpu) -> Tensor:
    spec, tokens, dim = attention.spec, len(qkv), _padded(attention.spec.head_dim)
    keys, values, is_fp8 = attention.keys, attention.values, attention.format == "e4m3"
    shape, paging = step.shape, step.windows if spec.window else step.pages
    scales = attention.key_scales, attention.value_scales
    sizes = {"HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "HEAD_DIM": spec.head_dim, "VALUE_DIM": values.shape[-1]}

    queries = qkv.new_empty(tokens, spec.heads * spec.head_dim, dtype=torch.float16 if is_fp8 else keys.dtype)
    heads = spec.heads + (2 * spec.kv_heads if spec.kv_source is None else 0)
    launcher(kernels.rotate_and_store, tokens, ceil_div(heads, _HEADS_IN_A_PROGRAM))(
        qkv,
        step.positions,
        paging.slots,
        attention.cos,
        attention.sin,
        attention.query_norm,
        attention.key_norm,
        attention.value_norm,
        attention.query_scales,
        *scales,
        queries,
        keys,
        values,
        float(attention.epsilon),
        **sizes,
        SOURCE_HEADS=qkv.shape[1] // spec.head_dim,
        HALF_ROTARY=attention.cos.shape[1],
        TILE_HEADS=_HEADS_IN_A_PROGRAM,
        DIM=dim,
    )

    result = qkv.new_empty(queries.shape)
    masses = qkv.new_empty(2 * shape.spare, shape.tile_tokens, spec.heads)
    parts = qkv.new_empty(*masses.shape, spec.head_dim)
    tile_queries = _padded(shape.tile_tokens * spec.heads // spec.kv_heads)
    launcher(kernels.attend, shape.items * spec.kv_heads)(
        queries,
        keys,
        values,
        *scales,
        attention.sinks,
        paging.items,
        step.tables,
        result,
        parts,
        masses,
        float(spec.scale),
        min(spec.window or _NO_WINDOW, _NO_WINDOW),
        TILE_TOKENS=shape.tile_tokens,
        **sizes,
        QUERIES=tile_queries,
        KEYS=BLOCK_TOKENS if dim <= _WIDE_HEAD else _SMALLEST_DOT,
        DIM=dim,
        num_warps=4 if dim <= _WIDE_HEAD else 8,
        num_stages=_stages(tile_queries, dim, gpu),
    )
    tile_heads = max(_MERGED_VALUES // dim, 1)
    launcher(kernels.merge_splits, shape.merges, ceil_div(spec.heads, tile_heads))(
        paging.merges,
        parts,
        masses,
        result,
        TILE_TOKENS=shape.tile_tokens,
        HEADS=spec.heads,
        HEAD_DIM=spec.head_dim,
        TILE_HEADS=tile_heads,
        DIM=dim,
    )
    return result
