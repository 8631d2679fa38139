"""Chooses a token from a row of logits. In numpy, whose single thread leaves the cores to the kernels."""

import math

import numpy as np
import numpy.typing as npt

from llama_wizard.errors import UserError
from llama_wizard.generation import Sampling
from llama_wizard.providers.reference.model.batch import Draw, Score
from llama_wizard.providers.reference.model.forward import Logits

GREEDY = Draw(0.0, 0, 1.0, 0.0, 0.0)
_COLDEST = 1e-5  # a lower temperature is greedy
_HOTTEST = 1e6
_RUN = 256  # tokens whose weights are summed together, since a running total over all of them is slow
_64_BITS = 2**64 - 1


def not_finite() -> UserError:
    return UserError("The model produced NaN or infinite logits.", "Try `--quantization bf16` or `fp32`.")


def log_softmax(logits: Logits) -> Logits:
    if not math.isfinite(highest := logits.max()):
        raise not_finite()
    shifted: Logits = logits - highest
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def ranked_tokens(values: Logits, count: int) -> npt.NDArray[np.intp]:
    """The tokens with the highest values, best first. Of equals, the lower token comes first."""
    count = min(count, len(values))
    best = np.argpartition(values, -count)[-count:]
    return best[np.lexsort((best, -values[best]))]


def best_tokens(values: Logits, count: int) -> list[tuple[int, float]]:
    """`ranked_tokens`, each with its value."""
    return [(token, float(values[token])) for token in ranked_tokens(values, count).tolist()] if count else []


def score(logits: Logits, token: int, alternatives: int) -> Score:
    logprobs = log_softmax(logits)
    return Score(float(logprobs[token]), best_tokens(logprobs, alternatives))


def _kept_weights(logits: Logits, highest: float, draw: Draw) -> Logits:
    weights: Logits = logits - np.float32(highest)
    weights *= np.float32(1 / draw.temperature)
    np.exp(weights, out=weights)
    if draw.top_k:
        weights *= logits >= np.partition(logits, -draw.top_k)[-draw.top_k]
    floor = draw.min_p
    if draw.top_p < 1:
        total = float(weights.sum())
        # Tokens below this can't reach the nucleus even all together, so they need no sorting.
        ranked = np.sort(weights[weights >= min(1.0, (1 - draw.top_p) * total / len(weights))])[::-1]
        last = int(np.searchsorted(ranked.cumsum(dtype=np.float64), draw.top_p * total))
        floor = max(floor, float(ranked[min(last, len(ranked) - 1)]))
    if floor:
        weights *= weights >= floor
    return weights


def _locate(weights: Logits, uniform: float) -> tuple[int, float]:
    """The entry in which `uniform` falls, and how far into that entry, from 0 to 1. It skips weights of 0."""
    bounds = weights.cumsum(dtype=np.float64)
    point = min(uniform * bounds[-1], math.nextafter(bounds[-1], 0))
    index = int(bounds.searchsorted(point, "right"))
    return index, float((point - (bounds[index - 1] if index else 0)) / weights[index])


def pick(logits: Logits, draw: Draw) -> int:
    """The token, or -1 if the highest logit is not finite."""
    best = int(logits.argmax())  # NaN counts as the highest
    if not math.isfinite(highest := logits[best]):
        return -1
    if not draw.temperature:
        return best
    weights = _kept_weights(logits, highest, draw)
    run, within = _locate(np.add.reduceat(weights, np.arange(0, len(weights), _RUN)), draw.uniform)
    return run * _RUN + _locate(weights[run * _RUN : (run + 1) * _RUN], within)[0]


def _scramble(value: int) -> int:
    """SplitMix64's output for the `value`th step of its counter."""
    value = value * 0x9E3779B97F4A7C15 & _64_BITS
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _64_BITS
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _64_BITS
    return value ^ value >> 31


class Sampler:
    """One request's draws. Each depends on the seed and its position alone, however steps are batched or drafted."""

    def __init__(self, sampling: Sampling, seed: int, vocab_size: int) -> None:
        temperature = 1.0 if sampling.temperature is None else sampling.temperature
        self._temperature = min(temperature, _HOTTEST) if temperature >= _COLDEST else 0.0
        self._top_k = sampling.top_k if sampling.top_k and 0 < sampling.top_k < vocab_size else 0
        self._top_p = self._first_top_p = 1.0 if sampling.top_p is None else sampling.top_p
        self._sampling = sampling
        self._greedy = Draw(0.0, 0, 1.0, 0.0, 0.0, sampling.logprobs)
        self._stream = _scramble(int(seed))

    def _top_p_after(self, top_p: float, token: int) -> float:
        sampling = self._sampling
        if sampling.top_p_decay is None or token in sampling.top_p_reset_ids:
            return self._first_top_p
        return max(top_p * sampling.top_p_decay, min(sampling.top_p_min or 0.0, self._first_top_p))

    def _draw(self, position: int, top_p: float) -> Draw:
        if not self._temperature:
            return self._greedy
        uniform = (_scramble(self._stream + position) >> 11) / 2**53
        return Draw(
            self._temperature, self._top_k, top_p, self._sampling.min_p or 0.0, uniform, self._sampling.logprobs
        )

    def draws(self, position: int, draft: list[int]) -> list[Draw]:
        """For the token at `position`, and for the one after each draft token, should the draft prove right."""
        top_p = self._top_p
        draws = [self._draw(position, top_p)]
        for token in draft:
            top_p = self._top_p_after(top_p, token)
            draws.append(self._draw(position + len(draws), top_p))
        return draws

    def accept(self, token: int) -> None:
        self._top_p = self._top_p_after(self._top_p, token)
