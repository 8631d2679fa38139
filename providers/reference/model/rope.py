"""Tables for the rotary embedding."""

import math

import torch
from torch import Tensor

from llama_wizard.architecture.spec import Llama3Scaling, LongScaling, Rope, YarnScaling


def rotary_tables(rope: Rope, length: int) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each [position, dimensions / 2]."""
    # In float32, because models were trained with that rounding of the angles.
    frequencies = 1.0 / rope.theta ** (torch.arange(0, rope.dimensions, 2).float() / rope.dimensions)
    slowed = frequencies / rope.factor
    match scaling := rope.scaling:
        case Llama3Scaling():
            turns = frequencies * scaling.original_context / (2 * math.pi)
            band = max(scaling.high_frequency_factor - scaling.low_frequency_factor, 1e-9)
            slowed = torch.lerp(slowed, frequencies, ((turns - scaling.low_frequency_factor) / band).clamp(0, 1))
        case YarnScaling():
            ramp = (torch.arange(len(frequencies)) - scaling.first) / (scaling.last - scaling.first or 1e-3)
            slowed = torch.lerp(frequencies, slowed, ramp.clamp(0, 1))
        case LongScaling():
            slowed = frequencies / torch.tensor(scaling.long if length > scaling.original_context else scaling.short)
    angles = torch.outer(torch.arange(length).float(), slowed)
    return angles.cos() * rope.magnitude, angles.sin() * rope.magnitude
