"""Samples a whole batch where its logits are, by the rule of sampler.py. Nothing here waits for the card."""

import math
from collections.abc import Callable

import torch
import triton
from torch import Tensor

from llama_wizard.memory import ceil_div
from llama_wizard.providers.reference.kernels.gpu.launching import launcher
from llama_wizard.providers.reference.kernels.gpu.triton_kernels import sampling as kernels
from llama_wizard.providers.reference.model.batch import Draw, Score

_MOST_COLUMNS = 2048
Upload = Callable[[Tensor], Tensor]


def _settings(draws: list[Draw]) -> Tensor:
    settings = [(draw.temperature, draw.top_k, draw.top_p, draw.min_p, draw.uniform) for draw in draws]
    return torch.tensor(settings, dtype=torch.float32)


def sample(logits: Tensor, draws: list[Draw], upload: Upload) -> Tensor:
    """A token for each row, or -1 if its logits are not finite."""
    rows, size = logits.shape
    columns = min(triton.next_power_of_2(ceil_div(size, kernels.TILE_ROWS.value)), _MOST_COLUMNS)
    tokens = logits.new_empty(rows, dtype=torch.int32)
    launcher(kernels.draw, rows)(
        logits.contiguous(), upload(_settings(draws)), tokens, size, COLUMNS=columns, num_warps=ceil_div(columns, 128)
    )
    return tokens


def score(logits: Tensor, tokens: Tensor, alternatives: int) -> Tensor:
    """For each row: its token's log-probability, the best ones, and then their tokens, as floats."""
    logprobs = logits.log_softmax(1)
    own = logprobs.gather(1, tokens.clamp(min=0).long()[:, None])
    best = logprobs.topk(min(alternatives, logits.shape[1]))
    return torch.cat([own, best.values, best.indices.float()], dim=1)


def read_score(numbers: list[float], alternatives: int) -> Score:
    """From a row that `score` made. Of equals, the lower token comes first."""
    count = len(numbers) // 2
    best = zip(map(int, numbers[1 + count :]), numbers[1 : 1 + count], strict=True)
    return Score(numbers[0], sorted(best, key=lambda pair: (-pair[1], pair[0]))[:alternatives])


def _floors(scores: Tensor, draws: list[Draw], top_k: Tensor, top_p: Tensor) -> Tensor:
    """The lowest score that top_k, and then top_p, keep in each row."""
    vocabulary = scores.shape[1]
    needed = max(draw.top_k or vocabulary for draw in draws if draw.top_k or draw.top_p < 1)
    ranked = scores.topk(needed).values if needed < vocabulary else scores.sort(descending=True).values
    kth = ranked.gather(1, (top_k.long() - 1).clamp(0, needed - 1)).where(top_k > 0, -math.inf)
    total = scores.exp().where(scores >= kth, 0).sum(1, keepdim=True)
    last = (ranked.exp().cumsum(1) < top_p * total).sum(1, keepdim=True).clamp(max=needed - 1)
    return kth.maximum(ranked.gather(1, last).where(top_p < 1, -math.inf))


def sample_in_torch(logits: Tensor, draws: list[Draw]) -> Tensor:
    """On the host: the reference for `sample`, and its replacement."""
    peaks, tokens = logits.max(1, keepdim=True)
    if any(draw.temperature for draw in draws):
        temperature, top_k, top_p, min_p, uniform = _settings(draws).split(1, 1)
        scores = (logits - peaks) / temperature.where(temperature > 0, 1)
        weights = scores.exp()
        kept = (weights >= min_p) & (weights > 0)
        if any(draw.top_k or draw.top_p < 1 for draw in draws):
            kept &= scores >= _floors(scores, draws, top_k, top_p)
        bounds = weights.where(kept, 0).cumsum(1)
        # A parallel sum is not quite monotonic, so a search could land on a token that was ruled out.
        found, drawn = (kept & (bounds >= uniform * bounds[:, -1:])).to(torch.uint8).max(1, keepdim=True)
        tokens = drawn.where((found > 0) & (temperature > 0), tokens)
    return tokens.where(peaks.isfinite(), -1).flatten()
