"""Tables for the rotary embedding."""

import math

import torch
from torch import Tensor

from llama_wizard.architecture import Rope


def rotary_tables(rope: Rope, length: int) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each [position, dimensions / 2]."""
    # In float32, because models were trained with that rounding of the angles.
    frequencies = 1.0 / rope.theta ** (torch.arange(0, rope.dimensions, 2).float() / rope.dimensions)
    slowed = frequencies / rope.factor
    if scaling := rope.llama3:
        turns = frequencies * scaling.original_context / (2 * math.pi)
        band = max(scaling.high_frequency_factor - scaling.low_frequency_factor, 1e-9)
        slowed = torch.lerp(slowed, frequencies, ((turns - scaling.low_frequency_factor) / band).clamp(0, 1))
    angles = torch.outer(torch.arange(length).float(), slowed)
    return angles.cos(), angles.sin()
