"""Draws a token from each row of logits. top_k and top_p search for their threshold, so nothing is sorted."""

import triton
import triton.language as tl

TILE_ROWS = tl.constexpr(8)  # a thread holds a column of these, so most of a reduction stays inside it
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _tokens_from(first: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return first + tl.arange(0, TILE_ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _extremes(logits: tl.tensor, size: tl.tensor, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The lowest finite logit, the highest, and the first token that has it. NaN counts as infinite."""
    lowest, highest = tl.full((COLUMNS,), _INFINITY, tl.float32), tl.full((COLUMNS,), -_INFINITY, tl.float32)
    best = tl.zeros((COLUMNS,), tl.int32)
    for first in range(0, size, TILE_ROWS * COLUMNS):
        token = _tokens_from(first, COLUMNS)
        x = tl.load(logits + token, token < size, -_INFINITY)
        x = tl.where(x < _INFINITY, x, _INFINITY)
        lowest = tl.minimum(lowest, tl.min(tl.where(x > -_INFINITY, x, _INFINITY), 0))
        peaks = tl.max(x, 0)
        best = tl.where(peaks > highest, tl.min(tl.where(x == peaks[None, :], token, size), 0), best)
        highest = tl.maximum(highest, peaks)
    peak = tl.max(highest)
    return tl.min(lowest), peak, tl.min(tl.where(highest == peak, best, size))


@triton.jit
def _threshold(
    logits: tl.tensor,
    size: tl.tensor,
    low: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    goal: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The highest logit, from `low` up, such that the tokens at or above it reach `goal` in number or in weight.

    It bisects, and moves each bound on to a real logit, so it ends as soon as the two neighbours are told apart.
    """
    high = peak
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where(pivot > low, pivot, high)
        reached = tl.zeros((COLUMNS,), tl.float32)
        above, below = tl.full((COLUMNS,), _INFINITY, tl.float32), tl.full((COLUMNS,), -_INFINITY, tl.float32)
        for first in range(0, size, TILE_ROWS * COLUMNS):
            token = _tokens_from(first, COLUMNS)
            x = tl.load(logits + token, token < size, -_INFINITY)
            reached += tl.sum(tl.where(x >= pivot, tl.exp((x - peak) * coldness) if BY_WEIGHT else 1.0, 0.0), 0)
            above = tl.minimum(above, tl.min(tl.where(x >= pivot, x, _INFINITY), 0))
            below = tl.maximum(below, tl.max(tl.where(x < pivot, x, -_INFINITY), 0))
        is_enough = tl.sum(reached) >= goal
        low, high = tl.where(is_enough, tl.min(above), low), tl.where(is_enough, high, tl.max(below))
    return low


@triton.jit
def _kept_weights(
    logits: tl.tensor,
    token: tl.tensor,
    size: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    min_p: tl.tensor,
) -> tl.tensor:
    x = tl.load(logits + token, token < size, -_INFINITY)
    weights = tl.exp((x - peak) * coldness)
    return tl.where((x >= floor) & (weights >= min_p), weights, 0.0)


@triton.jit
def _total_weight(
    logits: tl.tensor,
    size: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    min_p: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    totals = tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, size, TILE_ROWS * COLUMNS):
        totals += tl.sum(_kept_weights(logits, _tokens_from(first, COLUMNS), size, floor, peak, coldness, min_p), 0)
    return tl.sum(totals)


@triton.jit
def _locate(
    logits: tl.tensor,
    size: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    min_p: tl.tensor,
    point: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The last kept token whose weight starts at or before `point`. However sums round, there is one."""
    start, tile_start, tile = tl.zeros((), tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.int32)
    for first in range(0, size, TILE_ROWS * COLUMNS):
        weights = _kept_weights(logits, _tokens_from(first, COLUMNS), size, floor, peak, coldness, min_p)
        weight = tl.sum(tl.sum(weights, 0))
        is_reached = (weight > 0) & (start <= point)
        tile, tile_start = tl.where(is_reached, first, tile), tl.where(is_reached, start, tile_start)
        start += weight
    found = tl.zeros((COLUMNS,), tl.int32)
    for row in range(TILE_ROWS):
        token = tile + row * COLUMNS + tl.arange(0, COLUMNS)
        kept = _kept_weights(logits, token, size, floor, peak, coldness, min_p)
        found = tl.where((kept > 0) & (tile_start + (tl.cumsum(kept, 0) - kept) <= point), token, found)
        tile_start += tl.sum(kept)
    return tl.max(found)


@triton.jit
def draw(logits: tl.tensor, settings: tl.tensor, target: tl.tensor, size: tl.tensor, COLUMNS: tl.constexpr) -> None:
    """A program for each row. Its five settings are the first five fields of a `Draw`."""
    row = tl.program_id(0).to(tl.int64)
    logits, settings = logits + row * size, settings + 5 * row
    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    min_p, uniform = tl.load(settings + 3), tl.load(settings + 4)
    floor, peak, token = _extremes(logits, size, COLUMNS)
    is_finite = tl.abs(peak) < _INFINITY
    if is_finite & (temperature > 0):
        coldness = 1 / temperature
        if top_k > 0:
            floor = _threshold(logits, size, floor, peak, coldness, top_k, False, COLUMNS)
        if top_p < 1:
            goal = top_p * _total_weight(logits, size, floor, peak, coldness, 0.0, COLUMNS)
            floor = _threshold(logits, size, floor, peak, coldness, goal, True, COLUMNS)
        point = uniform * _total_weight(logits, size, floor, peak, coldness, min_p, COLUMNS)
        token = _locate(logits, size, floor, peak, coldness, min_p, point, COLUMNS)
    tl.store(target + row, tl.where(is_finite, token, -1))
