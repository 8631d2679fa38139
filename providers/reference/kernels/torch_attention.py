"""Attention over the paged KV cache, in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from llama_wizard.memory import BLOCK_TOKENS, ceil_div
from llama_wizard.providers.reference.model.batch import Batch, Span
from llama_wizard.providers.reference.model.matrix import decode_fp8, encode_fp8
from llama_wizard.providers.reference.model.operations import Attention


class Places:
    """A batch's positions and cache slots, on the device."""

    def __init__(self, batch: Batch, device: str) -> None:
        numbers = torch.tensor([batch.positions, batch.slots, batch.window_slots], dtype=torch.long, device=device)
        self.positions, self.slots, self.window_slots = numbers


def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    """Without a weight, there is no norm."""
    return x if weight is None else x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight


def _rotate(heads: Tensor, attention: Attention, positions: Tensor) -> Tensor:
    cos, sin = attention.cos[positions, None], attention.sin[positions, None]
    half = cos.shape[-1]
    first, second, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def split_heads(qkv: Tensor, attention: Attention, positions: Tensor) -> list[Tensor]:
    """q, k and v, normed and rotated, each [token, head, head_dim]. Only q, if the layer reads another's cache."""
    spec = attention.spec

    def heads(first: int, width: int, norm: Tensor | None) -> Tensor:
        return rms_norm(qkv[:, first : first + width].unflatten(1, (-1, spec.head_dim)), norm, attention.epsilon)

    queries = _rotate(heads(0, spec.query_width, attention.query_norm), attention, positions)
    if attention.query_scales is not None:
        queries = queries * attention.query_scales[positions, None, None]
    if spec.kv_source is not None:
        return [queries]
    keys = _rotate(heads(spec.query_width, spec.kv_width, attention.key_norm), attention, positions)
    return [queries, keys, heads(spec.value_column, spec.kv_width, attention.value_norm)]


def _encode(values: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    if dtype == torch.uint8:
        return encode_fp8(values if scales is None else values / scales[:, None], "e4m3")
    return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def _gather(storage: Tensor, table: list[int], length: int, scales: Tensor | None) -> Tensor:
    """[kv head, position, head_dim] in float32."""
    stored = storage[table].transpose(0, 1).flatten(1, 2)[:, :length]
    if stored.dtype != torch.uint8:
        return stored.float()
    return decode_fp8(stored, "e4m3") * (1 if scales is None else scales[:, None, None])


def _attend_span(queries: Tensor, keys: Tensor, values: Tensor, attention: Attention, span: Span) -> Tensor:
    """`keys` and `values` are the cache, each [block, kv head, token, head_dim]."""
    spec = attention.spec
    # Blocks behind the window have been recycled, so they are not read at all.
    first_block = max(span.start + 1 - spec.window, 0) // BLOCK_TOKENS if spec.window else 0
    table = (span.window_table if spec.window else span.blocks)[first_block : ceil_div(span.end, BLOCK_TOKENS)]
    cached = torch.arange(first_block * BLOCK_TOKENS, span.end, device=queries.device)
    ages = torch.arange(span.start, span.end, device=queries.device)[:, None] - cached
    mask = (ages >= 0) & (ages < (spec.window or span.end))
    keys = _gather(keys, table, len(cached), attention.key_scales)
    values = _gather(values, table, len(cached), attention.value_scales)
    if attention.sinks is not None:  # one more key and value of zeros, whose score comes from the mask
        keys, values = (functional.pad(each, (0, 0, 0, 1)) for each in (keys, values))
        scores = torch.where(mask, 0.0, -torch.inf).expand(spec.heads, -1, -1)
        mask = torch.cat([scores, attention.sinks[:, None, None].expand(-1, len(queries), 1)], dim=2)
    result = functional.scaled_dot_product_attention(
        queries.transpose(0, 1)[None], keys[None], values[None], attn_mask=mask, scale=spec.scale, enable_gqa=True
    )
    return result[0].transpose(0, 1).flatten(1)


def attend(heads: list[Tensor], attention: Attention, batch: Batch, places: Places) -> Tensor:
    """`heads` are from `split_heads`."""
    queries, *new = heads
    keys, values = attention.keys.transpose(2, 3), attention.values[..., : attention.spec.head_dim]
    slots = places.window_slots if attention.spec.window else places.slots
    for cache, added, scales in zip((keys, values), new, (attention.key_scales, attention.value_scales), strict=False):
        cache[slots // BLOCK_TOKENS, :, slots % BLOCK_TOKENS] = _encode(added, scales, cache.dtype)
    by_span = queries.split([len(span.tokens) for span in batch.spans])
    return torch.cat(
        [_attend_span(own, keys, values, attention, span) for own, span in zip(by_span, batch.spans, strict=True)]
    )
