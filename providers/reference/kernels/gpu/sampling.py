"""Samples a whole batch where its logits are, by the rule of sampler.py. Nothing here waits for the card."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from llama_wizard.providers.reference.model.batch import Draw


def _floors(scores: Tensor, draws: list[Draw], top_k: Tensor, top_p: Tensor) -> Tensor:
    """The lowest score that top_k, and then top_p, keep in each row."""
    vocabulary = scores.shape[1]
    needed = max(draw.top_k or vocabulary for draw in draws if draw.top_k or draw.top_p < 1)
    ranked = scores.topk(needed).values if needed < vocabulary else scores.sort(descending=True).values
    kth = ranked.gather(1, (top_k.long() - 1).clamp(0, needed - 1)).where(top_k > 0, -math.inf)
    total = scores.exp().where(scores >= kth, 0).sum(1, keepdim=True)
    last = (ranked.exp().cumsum(1) < top_p * total).sum(1, keepdim=True).clamp(max=needed - 1)
    return kth.maximum(ranked.gather(1, last).where(top_p < 1, -math.inf))


def sample(logits: Tensor, draws: list[Draw], upload: Callable[[Tensor], Tensor]) -> Tensor:
    """A token for each row, or -1 if its logits are not finite."""
    peaks, tokens = logits.max(1, keepdim=True)
    if any(draw.temperature for draw in draws):
        settings = [(draw.temperature, draw.top_k, draw.top_p, draw.min_p, draw.uniform) for draw in draws]
        temperature, top_k, top_p, min_p, uniform = upload(torch.tensor(settings, dtype=torch.float32)).split(1, 1)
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
