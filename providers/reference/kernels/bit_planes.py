"""Packs unsigned values of 2 to 8 bits without waste, in a way that vector instructions undo quickly.

The low bits of all the values go in one plane, and the rest in a second, so that each plane's width divides a byte.
A plane's 32-bit word holds several runs of four values. Shifting and masking it gives a run, as four bytes.
"""

import torch
from torch import Tensor

_EACH_BYTE = 0x01010101


def _planes(bits: int) -> list[tuple[int, int]]:
    """The lowest bit and the width of each."""
    low = 1 << (bits.bit_length() - 1)
    return [(0, low)] if low == bits else [(0, low), (low, bits - low)]


def split(values: Tensor, bits: int) -> list[Tensor]:
    """The planes of uint8 [rows, count], each as int32 [rows, words]."""
    runs, planes = values.contiguous().view(torch.int32), []
    for lowest, width in _planes(bits):
        part = runs if width == bits else (runs >> lowest) & ((1 << width) - 1) * _EACH_BYTE
        while width < 8:
            part = torch.add(part[:, 0::2], part[:, 1::2], alpha=1 << width)
            width *= 2
        planes.append(part)
    return planes


def join(words: Tensor, bits: int) -> Tensor:
    """Undoes `split`, given its planes side by side."""
    if bits == 8:
        return words.contiguous().view(torch.uint8)
    runs = words.new_zeros(len(words), words.shape[1] * 8 // bits)
    for lowest, width in _planes(bits):
        plane = words[:, words.shape[1] * lowest // bits : words.shape[1] * (lowest + width) // bits]
        shifts = torch.arange(0, 8, width, dtype=torch.int32, device=words.device)
        runs |= ((plane[:, :, None] >> shifts) & ((1 << width) - 1) * _EACH_BYTE).flatten(1) << lowest
    return runs.view(torch.uint8)
