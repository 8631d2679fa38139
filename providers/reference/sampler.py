"""Chooses a token from a row of logits. In numpy, whose single thread leaves the cores to the kernels."""

from dataclasses import dataclass

import numpy as np

from llama_wizard.generation import Sampling
from llama_wizard.providers.reference.kernels.interface import Logits

_GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class Score:
    """Log-probabilities under the model itself, before any sampling setting."""

    logprob: float
    alternatives: list[tuple[int, float]]


def score(logits: Logits, token: int, alternatives: int) -> Score:
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    count = min(alternatives, len(logits))
    best = np.argpartition(-logprobs, count - 1)[:count].tolist() if count else []
    ranked = sorted(((index, float(logprobs[index])) for index in best), key=lambda pair: (-pair[1], pair[0]))
    return Score(float(logprobs[token]), ranked)


class Sampler:
    """One request's random stream. Each token takes one draw, however steps are batched or drafted."""

    def __init__(self, sampling: Sampling, seed: int) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(seed % 2**64)

    def _penalised(self, logits: Logits, tokens: list[int], prompt_length: int) -> Logits:
        repetition = self._sampling.repetition_penalty or 1
        presence, frequency = self._sampling.presence_penalty or 0, self._sampling.frequency_penalty or 0
        if repetition == 1 and not presence and not frequency:
            return logits
        logits = logits.copy()
        seen = np.unique(tokens)
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / repetition, logits[seen] * repetition)
        generated, counts = np.unique(np.array(tokens[prompt_length:], dtype=np.int64), return_counts=True)
        logits[generated] -= presence + frequency * counts
        return logits

    def choose(self, logits: Logits, tokens: list[int], prompt_length: int) -> int:
        sampling = self._sampling
        logits = self._penalised(logits, tokens, prompt_length)
        best = int(logits.argmax())
        temperature = 1.0 if sampling.temperature is None else sampling.temperature
        if temperature < _GREEDY_BELOW:
            return best

        weights = np.exp((logits - logits[best]) * np.float32(1 / temperature))
        if sampling.top_k and 0 < sampling.top_k < len(weights):
            weights[logits < np.partition(logits, -sampling.top_k)[-sampling.top_k]] = 0
        floor = sampling.min_p or 0.0
        if sampling.top_p is not None and sampling.top_p < 1:
            total = float(weights.sum())
            # Tokens below this can't reach the nucleus even all together, so they need no sorting.
            ranked = np.sort(weights[weights >= min(1.0, (1 - sampling.top_p) * total / len(weights))])[::-1]
            last = int(np.searchsorted(ranked.cumsum(dtype=np.float64), sampling.top_p * total))
            floor = max(floor, float(ranked[min(last, len(ranked) - 1)]))
        candidates = np.flatnonzero(weights >= floor if floor else weights > 0)
        bounds = weights[candidates].cumsum(dtype=np.float64)
        return int(candidates[np.searchsorted(bounds, self._random.random() * bounds[-1])])
