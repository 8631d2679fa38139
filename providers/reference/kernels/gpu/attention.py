"""Launches attention: rotate and store, attend, and merge if a long context was split among programs."""

from typing import NamedTuple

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
_PROGRAMS_FOR_EACH_PROCESSOR = 2
_MERGED_VALUES = 256  # the results that one program merges
_NO_WINDOW = 2**30
_LONGEST_SHARE = 2048
_WIDE_HEAD = 256  # beyond this, a whole block of keys and values overflows shared memory


class Splits(NamedTuple):
    """Among how many programs a context is shared. More than `least` are used to keep to `longest_share` tokens."""

    least: int
    most: int
    longest_share: int = _LONGEST_SHARE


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


def splits_for(attention: Attention, step: Step, processors: int) -> Splits:
    """A few sequences would leave most of the card idle, and one long sequence would keep the others waiting."""
    spec, limit = attention.spec, int(kernels.MOST_SPLITS.value)
    to_fill_card = _PROGRAMS_FOR_EACH_PROCESSOR * processors // (step.shape.tiles * spec.kv_heads)
    least = min(max(to_fill_card, 1), limit)
    if step.shape.tokens > gpu_kernels.MOST_SPLIT_TOKENS:
        return Splits(least, least)
    # A graph serves contexts of every length, so its grid must allow for the longest.
    longest = min(spec.window or _NO_WINDOW, len(attention.cos))
    return Splits(least, min(max(ceil_div(longest, _LONGEST_SHARE), least), limit))


def _stages(queries: int, dim: int, gpu: Gpu) -> int:
    if dim > 128 or gpu.platform != "cuda":
        return 1
    # The block table's own load takes stages, so five are needed to get two buffers of keys and values.
    return 5 if queries == _SMALLEST_DOT else 3


def attend(qkv: Tensor, attention: Attention, step: Step, gpu: Gpu, split: Splits) -> Tensor:
    splits = split.most
    spec, tokens, dim = attention.spec, len(qkv), _padded(attention.spec.head_dim)
    keys, values, is_fp8 = attention.keys, attention.values, attention.format == "e4m3"
    slots, tiles = (step.window_slots, step.window_tiles) if spec.window else (step.slots, step.tiles)
    scales = attention.key_scales, attention.value_scales
    sizes = {"HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "HEAD_DIM": spec.head_dim, "VALUE_DIM": values.shape[-1]}

    queries = qkv.new_empty(tokens, spec.heads * spec.head_dim, dtype=torch.float16 if is_fp8 else keys.dtype)
    heads = spec.heads + (2 * spec.kv_heads if spec.kv_source is None else 0)
    launcher(kernels.rotate_and_store, tokens, ceil_div(heads, _HEADS_IN_A_PROGRAM))(
        qkv,
        step.positions,
        slots,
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

    parts = qkv.new_empty(tokens, spec.heads * splits * spec.head_dim)
    masses = qkv.new_empty(tokens, spec.heads * splits) if splits > 1 else None
    tile_queries = _padded(step.shape.tile_tokens * spec.heads // spec.kv_heads)
    launcher(kernels.attend, step.shape.tiles, spec.kv_heads, splits)(
        queries,
        keys,
        values,
        *scales,
        attention.sinks,
        tiles,
        step.tables,
        parts,
        masses,
        float(spec.scale),
        min(spec.window or _NO_WINDOW, _NO_WINDOW),
        splits,
        split.least,
        split.longest_share,
        **sizes,
        QUERIES=tile_queries,
        KEYS=BLOCK_TOKENS if dim <= _WIDE_HEAD else _SMALLEST_DOT,
        DIM=dim,
        num_warps=4 if dim <= _WIDE_HEAD else 8,
        num_stages=_stages(tile_queries, dim, gpu),
    )
    if masses is None:
        return parts
    result = qkv.new_empty(queries.shape)
    all_heads, tile_heads = tokens * spec.heads, max(_MERGED_VALUES // dim, 1)
    launcher(kernels.merge_splits, ceil_div(all_heads, tile_heads))(
        parts, masses, result, all_heads, splits, HEAD_DIM=spec.head_dim, TILE_HEADS=tile_heads, DIM=dim
    )
    return result
