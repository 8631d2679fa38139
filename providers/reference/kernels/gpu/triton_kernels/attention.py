"""Paged attention over a 16-bit or FP8 cache, laid out as `operations.Attention` describes."""

import triton
import triton.language as tl

from llama_wizard import memory
from llama_wizard.providers.reference.kernels.gpu import work_items
from llama_wizard.providers.reference.kernels.gpu.triton_kernels.fp8 import (
    E4M3_FACTOR,
    FP16_MAX,
    decode_e4m3,
    encode_e4m3,
)

BLOCK = tl.constexpr(memory.BLOCK_TOKENS)
MOST_SPLITS = tl.constexpr(work_items.MOST_SPLITS)
_ITEM_NUMBERS = tl.constexpr(work_items.ITEM_NUMBERS)
_MERGE_NUMBERS = tl.constexpr(work_items.MERGE_NUMBERS)
_LOG2_E = tl.constexpr(1.4426950408889634)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row with nothing to see yet gives no NaN


@triton.jit
def _narrow(x: tl.tensor, target: tl.tensor) -> tl.tensor:
    if target.dtype.element_ty == tl.uint8:
        x = encode_e4m3(x)
    elif target.dtype.element_ty == tl.float16:
        x = tl.where(x > FP16_MAX, FP16_MAX, tl.where(x < -FP16_MAX, -FP16_MAX, x))
    return x


@triton.jit
def _norm_factors(
    factors: tl.tensor, weight: tl.tensor, applies: tl.tensor, inverse: tl.tensor, dim: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Puts an RMS norm's factors in the heads that it applies to, if there is such a norm."""
    if weight is not None:
        factors = tl.where(applies, inverse * tl.load(weight + dim, inside, 0.0), factors)
    return factors


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,  # -1 for a row of padding
    cos: tl.tensor,
    sin: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
    query_scales: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SOURCE_HEADS: tl.constexpr,  # in a row of `qkv`, which may lack values, or both keys and values
    HALF_ROTARY: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """A program takes some of a token's heads, which are numbered through queries, keys and values."""
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    dim = tl.arange(0, DIM)[None, :]
    is_dim = dim < HEAD_DIM
    inside = (head < (HEADS if SOURCE_HEADS == HEADS else HEADS + 2 * KV_HEADS)) & is_dim
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    is_key = ~is_query & ~is_value
    turns = dim < 2 * HALF_ROTARY
    partner = tl.where(dim < HALF_ROTARY, dim + HALF_ROTARY, dim - HALF_ROTARY)

    source_head = tl.where(head < SOURCE_HEADS, head, head - KV_HEADS)  # values that are missing come from the keys
    source = qkv + (token * SOURCE_HEADS + source_head) * HEAD_DIM
    x, other = tl.load(source + dim, inside, 0.0), tl.load(source + partner, inside & turns, 0.0)
    inverse = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + epsilon)
    ones = tl.full((TILE_HEADS, DIM), 1.0, tl.float32)
    factors = _norm_factors(ones, query_norm, is_query, inverse, dim, is_dim)
    factors = _norm_factors(factors, key_norm, is_key, inverse, dim, is_dim)
    x *= _norm_factors(factors, value_norm, is_value, inverse, dim, is_dim)
    factors = _norm_factors(ones, query_norm, is_query, inverse, partner, turns)
    other *= _norm_factors(factors, key_norm, is_key, inverse, partner, turns)

    position = tl.load(positions + token)
    angle = position * HALF_ROTARY + dim % HALF_ROTARY
    turned = x * tl.load(cos + angle) + tl.where(dim < HALF_ROTARY, -other, other) * tl.load(sin + angle)
    x = tl.where(turns & ~is_value, turned, x)
    if query_scales is not None:
        x *= tl.where(is_query, tl.load(query_scales + position), 1.0)
    tl.store(queries + (token * HEADS + head) * HEAD_DIM + dim, _narrow(x, queries), inside & is_query)

    kv_head = (head + KV_HEADS - HEADS % KV_HEADS) % KV_HEADS
    if key_scales is not None:
        x /= tl.where(is_value, tl.load(value_scales + kv_head), tl.load(key_scales + kv_head))
    slot = tl.load(slots + token).to(tl.int64)
    page, offset = slot // BLOCK * KV_HEADS + kv_head, slot % BLOCK
    stored, kept = _narrow(x, keys), tl.where(inside, slot, -1) >= 0
    tl.store(keys + (page * HEAD_DIM + dim) * BLOCK + offset, stored, kept & is_key)
    tl.store(values + (page * BLOCK + offset) * VALUE_DIM + dim, stored, kept & is_value)


@triton.jit(do_not_specialize=["window"])
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    sinks: tl.tensor,
    items: tl.tensor,  # as work_items.py makes them
    tables: tl.tensor,
    target: tl.tensor,  # [token, head, dim]
    parts: tl.tensor,  # [item, token of its tile, head, dim]: the results of tiles that were split
    masses: tl.tensor,  # [item, token of its tile, head]: log2 of each part's total weight
    scale: tl.tensor,
    window: tl.tensor,
    TILE_TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,  # in one round of the loop: a block, or a part of one
    DIM: tl.constexpr,
) -> None:
    """A program takes the queries that read one KV head for a tile of tokens, over one share of the keys."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    FP8: tl.constexpr = keys.dtype.element_ty == tl.uint8
    number, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    item = items + _ITEM_NUMBERS * number
    count = tl.load(item + 1)
    if count == 0:  # padding
        return
    first_row, first_position, table = tl.load(item), tl.load(item + 2), tl.load(item + 3)
    split, splits = tl.load(item + 4), tl.load(item + 5)
    query, dim, offset = tl.arange(0, QUERIES), tl.arange(0, DIM), tl.arange(0, KEYS)
    is_query, is_dim = query < count * GROUP, dim < HEAD_DIM
    position = first_position + query // GROUP
    head = (first_row + query // GROUP).to(tl.int64) * HEADS + kv_head * GROUP + query % GROUP

    value_factor = tl.full((), E4M3_FACTOR if FP8 else 1.0, tl.float32)
    score_factor = value_factor * scale * _LOG2_E
    if key_scales is not None:
        score_factor *= tl.load(key_scales + kv_head)
        value_factor *= tl.load(value_scales + kv_head)

    length = first_position + count
    oldest, end = tl.maximum(first_position + 1 - window, 0) // KEYS, tl.cdiv(length, KEYS)
    share = tl.cdiv(end - oldest, splits)
    start = oldest + split * share
    is_query &= start < end  # a split with no keys reads and writes no vectors
    q = tl.load(queries + head[:, None] * HEAD_DIM + dim[None, :], is_query[:, None] & is_dim[None, :], 0.0)
    best, mass = tl.full((QUERIES,), _NO_SCORE, tl.float32), tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, DIM), tl.float32)
    if sinks is not None:  # the first split starts as if it had seen one key, whose value is zero
        best = tl.where(split == 0, tl.load(sinks + kv_head * GROUP + query % GROUP) * _LOG2_E, best)
        mass = tl.where(split == 0, 1.0, mass)
    for part in range(start, tl.minimum(start + share, end)):
        block = part if KEYS == BLOCK else part * KEYS // BLOCK
        page = tl.load(tables + table + block).to(tl.int64) * KV_HEADS + kv_head
        at = part * KEYS + offset
        within = offset if KEYS == BLOCK else (part * KEYS - block * BLOCK) + offset
        k = tl.load(keys + (page * HEAD_DIM + dim[:, None]) * BLOCK + within[None, :], is_dim[:, None], 0.0)
        # Past the end, a block holds what some other request left, and no weight is small enough for NaN.
        written = (at[:, None] < length) & is_dim[None, :]
        v = tl.load(values + (page * BLOCK + within[:, None]) * VALUE_DIM + dim[None, :], written, 0.0)
        if FP8:
            k, v = decode_e4m3(k), decode_e4m3(v)
        age = position[:, None] - at[None, :]
        scores = tl.where((age >= 0) & (age < window), tl.dot(q, k) * score_factor, -float("inf"))
        higher = tl.maximum(best, tl.max(scores, 1))
        weights, fading = tl.exp2(scores - higher[:, None]), tl.exp2(best - higher)
        best, mass = higher, mass * fading + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * fading[:, None])

    mass = tl.maximum(mass, 1e-30)
    result = total * (value_factor / mass)[:, None]
    inside = is_query[:, None] & is_dim[None, :]
    if splits == 1:
        tl.store(target + head[:, None] * HEAD_DIM + dim[None, :], result, inside)
    else:
        place = head + (number * TILE_TOKENS - first_row) * HEADS
        tl.store(parts + place[:, None] * HEAD_DIM + dim[None, :], result, inside)
        tl.store(masses + place, tl.where(is_query, best + tl.log2(mass), -float("inf")), query < count * GROUP)


@triton.jit
def merge_splits(
    merges: tl.tensor,  # as work_items.py makes them
    parts: tl.tensor,
    masses: tl.tensor,
    target: tl.tensor,
    TILE_TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """A program takes a few heads of a tile that was split, as [head, split, dim]."""
    merge = merges + _MERGE_NUMBERS * tl.program_id(0)
    count = tl.load(merge + 1)
    if count == 0:  # padding
        return
    first_row, first_part, splits = tl.load(merge), tl.load(merge + 2), tl.load(merge + 3)
    head = tl.program_id(1).to(tl.int64) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None, None]
    split, dim = tl.arange(0, MOST_SPLITS)[None, :, None], tl.arange(0, DIM)[None, None, :]
    inside = (head < HEADS) & (dim < HEAD_DIM)
    for token in range(count):
        place = ((first_part + split) * TILE_TOKENS + token) * HEADS + head
        mass = tl.load(masses + place, (head < HEADS) & (split < splits), -float("inf"))
        weights = tl.exp2(mass - tl.max(mass, 1, keep_dims=True))
        part = tl.load(parts + place * HEAD_DIM + dim, inside & (mass > -float("inf")), 0.0)
        result = tl.sum(part * weights, 1, keep_dims=True) / tl.sum(weights, 1, keep_dims=True)
        tl.store(target + ((first_row + token) * HEADS + head) * HEAD_DIM + dim, result, inside)
