"""A mixture of experts. A pair is a token and one of its experts, numbered token * ACTIVE + place."""

import triton
import triton.language as tl

from llama_wizard.providers.reference.kernels.gpu.triton_kernels.matmul import product_tile

_LOWEST = tl.constexpr(-3e38)


@triton.jit
def route(
    scores: tl.tensor,
    slots: tl.tensor,  # -1 for a row of padding
    choice_bias: tl.tensor,
    expert_scales: tl.tensor,
    chosen: tl.tensor,  # [pair]: the expert, or -1 for padding, which then reads no weights
    weights: tl.tensor,
    sum_epsilon: tl.tensor,
    routed_scale: tl.tensor,
    SCORING: tl.constexpr,
    NORMALIZES: tl.constexpr,
    COUNT: tl.constexpr,
    ACTIVE: tl.constexpr,
    EXPERTS: tl.constexpr,  # COUNT, rounded up to a power of two
) -> None:
    """A program for each token."""
    token, expert = tl.program_id(0), tl.arange(0, EXPERTS)
    exists = expert < COUNT
    score = tl.load(scores + token * COUNT + expert, exists, -float("inf"))
    if SCORING == "sigmoid":
        weight = tl.sigmoid(score)
    else:
        weight = tl.exp(score - tl.max(score))
        weight /= tl.sum(weight)
    if choice_bias is not None:
        score = weight + tl.load(choice_bias + expert, exists, 0.0)
    # Even a row of NaN must choose distinct experts that exist, since they become addresses.
    score = tl.where(exists, tl.where(score > _LOWEST, score, _LOWEST), -float("inf"))
    place = tl.full((EXPERTS,), -1, tl.int32)
    for rank in range(ACTIVE):
        is_best = expert == tl.argmax(score, 0)
        place = tl.where(is_best, rank, place)
        score = tl.where(is_best, -float("inf"), score)
    is_chosen = place >= 0
    if NORMALIZES:
        weight /= tl.sum(tl.where(is_chosen, weight, 0.0)) + sum_epsilon
    if expert_scales is not None:
        weight *= tl.load(expert_scales + expert, exists, 0.0)
    pair = token * ACTIVE + place
    tl.store(chosen + pair, tl.where(tl.load(slots + token) >= 0, expert, -1), is_chosen)
    tl.store(weights + pair, weight * routed_scale, is_chosen)


@triton.jit(do_not_specialize=["pairs", "tokens"])
def group_pairs(
    chosen: tl.tensor,
    members: tl.tensor,  # [expert, tokens]: each expert's pairs, in order
    counts: tl.tensor,  # [expert]
    pairs: tl.tensor,
    tokens: tl.tensor,
    PAIRS: tl.constexpr,
) -> None:
    """A program for each expert."""
    expert, count = tl.program_id(0), tl.zeros((), tl.int32)
    for first in range(0, pairs, PAIRS):
        pair = first + tl.arange(0, PAIRS)
        is_own = tl.load(chosen + pair, pair < pairs, -1) == expert
        tl.store(members + expert * tokens + count + tl.cumsum(is_own.to(tl.int32), 0) - 1, pair, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["tokens"])
def multiply_experts(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    chosen: tl.tensor,
    members: tl.tensor,  # None if TOKENS is 1, when each pair is a tile of its own
    counts: tl.tensor,
    target: tl.tensor,  # [pair, rows]
    tokens: tl.tensor,
    rows: tl.tensor,  # of one expert
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    groups: tl.tensor,
    PAIRS_PER_INPUT: tl.constexpr,  # how many consecutive pairs read the same row of `inputs`
    COUNT: tl.constexpr,
    EXPERTS: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    """A program takes up to TOKENS pairs of one expert. The grid suits any routing, so some programs have no work."""
    tile = tl.program_id(0)
    if TOKENS == 1:
        expert = tl.load(chosen + tile)
    else:
        # Tiles are numbered through the first expert's pairs, then the second's, and so on.
        every = tl.arange(0, EXPERTS)
        tiles = tl.cdiv(tl.load(counts + every, every < COUNT, 0), TOKENS)
        is_before = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(is_before.to(tl.int32))
        tile -= tl.sum(tl.where(is_before, tiles, 0))
    if (expert >= 0) & (expert < COUNT):
        member = tile * TOKENS + tl.arange(0, TOKENS)
        if TOKENS == 1:
            pair, is_pair = member, member >= 0
        else:
            count = tl.load(counts + expert)
            pair, is_pair = tl.load(members + expert * tokens + tl.minimum(member, count - 1)), member < count
        row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
        read_token = (pair // PAIRS_PER_INPUT).to(tl.int64)
        read_row = expert.to(tl.int64) * rows + tl.minimum(row, rows - 1)
        total = product_tile(
            inputs, input_scales, codes, scales, zeros, bias, read_token, read_row, columns, stride, groups,
            FORMAT, False, GROUP, TOKENS, ROWS, COLUMNS, EVEN,
        )  # fmt: skip
        places = pair.to(tl.int64)[None, :] * rows + row[:, None]
        tl.store(target + places, total, is_pair[None, :] & (row[:, None] < rows))


@triton.jit
def combine(
    results: tl.tensor,  # [pair, stride]
    weights: tl.tensor,
    residual: tl.tensor,
    target: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    ACTIVE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds up a token's weighted results in a fixed order, so that the sum repeats exactly."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside, total = column < width, tl.zeros((COLUMNS,), tl.float32)
    for place in tl.static_range(ACTIVE):
        pair = token * ACTIVE + place
        total += tl.load(results + pair * stride + column, inside, 0.0) * tl.load(weights + pair)
    if residual is not None:
        total += tl.load(residual + token * width + column, inside, 0.0)
    tl.store(target + token * width + column, total, inside)
