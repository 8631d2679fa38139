"""Tables for the rotary embedding, and for what else depends on a token's position."""

import math

import numpy as np
import numpy.typing as npt

from llama_wizard.architecture.mixers import QueryGrowth
from llama_wizard.architecture.rope import Llama3Scaling, LongScaling, Rope, YarnScaling

Floats = npt.NDArray[np.float32]


def _blend(first: np.ndarray, second: np.ndarray, share: np.ndarray) -> np.ndarray:
    share = share.clip(0, 1)
    blended: np.ndarray = first * (1 - share) + second * share
    return blended


def rotary_tables(rope: Rope, length: int) -> tuple[Floats, Floats]:
    """Cosines and sines, each [position, dimensions / 2]."""
    # Each step is rounded to float32, because models were trained with that rounding of the angles.
    indices = np.arange(rope.dimensions // 2, dtype=np.float32)
    periods = rope.theta ** (2 * indices / rope.dimensions).astype(np.float64)
    frequencies = 1 / periods.astype(np.float32)
    slowed: np.ndarray = frequencies / np.float32(rope.factor)
    match scaling := rope.scaling:
        case Llama3Scaling():
            turns = frequencies * scaling.original_context / (2 * math.pi)
            band = max(scaling.high_frequency_factor - scaling.low_frequency_factor, 1e-9)
            slowed = _blend(slowed, frequencies, (turns - scaling.low_frequency_factor) / band)
        case YarnScaling():
            slowed = _blend(frequencies, slowed, (indices - scaling.first) / (scaling.last - scaling.first or 1e-3))
        case LongScaling():
            factors = scaling.long if length > scaling.original_context else scaling.short
            slowed = frequencies / np.array(factors, np.float32)
    if rope.turning is not None:
        slowed[rope.turning :] = 0
    angles = np.outer(np.arange(length, dtype=np.float32), slowed)
    cos, sin = ((function(angles) * rope.magnitude).astype(np.float32, copy=False) for function in (np.cos, np.sin))
    return cos, sin


def query_scales(growth: QueryGrowth, length: int) -> Floats:
    """A factor for each position."""
    return (1 + growth.rate * np.log1p(np.arange(length) // growth.period)).astype(np.float32)
