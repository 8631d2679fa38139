"""Launches a mixture of experts. The host never learns the routing, so a CUDA graph can hold all of it."""

import torch
import triton
from torch import Tensor

from llama_wizard.architecture.feed_forward import ExpertsSpec
from llama_wizard.hardware import Gpu
from llama_wizard.memory import ceil_div
from llama_wizard.providers.reference.kernels.gpu import inputs, products, tiles
from llama_wizard.providers.reference.kernels.gpu.inputs import Deferred
from llama_wizard.providers.reference.kernels.gpu.launching import launcher
from llama_wizard.providers.reference.kernels.gpu.tiles import Tile
from llama_wizard.providers.reference.kernels.gpu.triton_kernels import experts as kernels
from llama_wizard.providers.reference.model.operations import Experts
from llama_wizard.providers.reference.model.weights import Linear
from llama_wizard.schemes import BITS

_VECTOR = 1024  # the elements that a program of the small kernels takes at once


def tokens_per_expert(spec: ExpertsSpec, tokens: int) -> int:
    """On average, which decides the tile. It is 1 only for a lone token, whose pairs need no grouping."""
    return 1 if tokens == 1 else max(tokens * spec.active // spec.count, 2)


def candidates(gpu: Gpu, experts: Experts, tokens: int) -> list[Tile]:
    """Weight-only tiles that fit both products."""
    widest = max(experts.up.scheme, experts.down.scheme, key=lambda scheme: BITS[scheme.format])
    return tiles.candidates(gpu, widest, tokens_per_expert(experts.spec, tokens))[-1]


def route(scores: Tensor, experts: Experts, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their weights."""
    spec, tokens = experts.spec, len(scores)
    chosen, weights = scores.new_empty(tokens, spec.active, dtype=torch.int32), scores.new_empty(tokens, spec.active)
    launcher(kernels.route, tokens)(
        scores,
        slots,
        experts.choice_bias,
        experts.scales,
        chosen,
        weights,
        float(spec.sum_epsilon),
        float(spec.routed_scale),
        SCORING=spec.scoring,
        NORMALIZES=spec.normalizes,
        COUNT=spec.count,
        ACTIVE=spec.active,
        EXPERTS=triton.next_power_of_2(spec.count),
        num_warps=1,
    )
    return chosen, weights


def mix(
    x: Deferred, scores: Tensor, experts: Experts, slots: Tensor, tile: Tile, residual: Tensor | None = None
) -> Tensor:
    """`slots` are the step's, which mark the rows of padding."""
    spec, tokens = experts.spec, len(scores)
    chosen, weights = route(scores, experts, slots)
    pairs, members, counts = chosen.numel(), None, None
    if tile.tokens > 1:
        members, counts = chosen.new_empty(spec.count, tokens), chosen.new_empty(spec.count)
        launcher(kernels.group_pairs, spec.count)(chosen, members, counts, pairs, tokens, PAIRS=_VECTOR)
    most_tiles = min(pairs, pairs // tile.tokens + spec.count)  # each expert's last tile may be partly empty

    def multiply(rows: Deferred, stack: Linear) -> Tensor:
        prepared = inputs.prepare(rows, products.input_format(stack.scheme, tile))
        result = scores.new_empty(pairs, stack.rows // spec.count)
        launcher(kernels.multiply_experts, most_tiles, ceil_div(result.shape[1], tile.rows))(
            prepared.codes,
            prepared.scales,
            chosen,
            members,
            counts,
            result,
            tokens,
            result.shape[1],
            PAIRS_PER_INPUT=pairs // len(prepared.codes),
            COUNT=spec.count,
            EXPERTS=triton.next_power_of_2(spec.count),
            **products.weight_arguments(stack, tile),
        )
        return result

    both = multiply(x, experts.up)
    inner = Deferred(both, spec.activation, gated=True, padding=both.shape[1] // 2 - spec.width, limit=spec.limit)
    results, total = multiply(inner, experts.down), scores.new_empty(tokens, x.width)
    launcher(kernels.combine, tokens, ceil_div(x.width, _VECTOR))(
        results, weights, residual, total, x.width, results.shape[1], ACTIVE=spec.active, COLUMNS=_VECTOR
    )
    return total
