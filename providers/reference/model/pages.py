"""Tensors on memory pages of their own, which go straight back to the system when freed."""

import math

import numpy as np
import torch
from torch import Tensor

from llama_wizard.providers.reference.model.host_memory import zeroed


def untouched(shape: tuple[int, ...], dtype: torch.dtype, huge: bool = False) -> Tensor:
    """Zeroed host memory that costs nothing until it is written, a page at a time."""
    return torch.from_numpy(zeroed((math.prod(shape) * dtype.itemsize,), np.uint8, huge)).view(dtype).view(shape)
