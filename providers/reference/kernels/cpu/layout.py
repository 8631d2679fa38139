"""Repacks a matrix into the panels that csrc/matmul_f32.h describes."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from llama_wizard.memory import ceil_div
from llama_wizard.providers.reference.kernels.cpu.matrices import COLUMN_MULTIPLE, PANEL_ROWS, interleaves
from llama_wizard.providers.reference.model.matrix import Matrix
from llama_wizard.providers.reference.model.pages import untouched
from llama_wizard.schemes import BITS


def _panels(values: Tensor, column_multiple: int) -> Tensor:
    padding = (0, -values.shape[1] % column_multiple, 0, -values.shape[0] % PANEL_ROWS)
    padded = pad(values, padding) if any(padding) else values.contiguous()
    return padded.view(-1, PANEL_ROWS, padded.shape[1])


def _flat_copy(array: Tensor) -> Tensor:
    return untouched(array.shape, array.dtype, huge=True).copy_(array).view(-1).view(torch.uint8)


def pack(matrix: Matrix, isa: str) -> dict[str, Tensor]:
    """Flat bytes."""
    format = matrix.scheme.format
    panels = _panels(matrix.codes, COLUMN_MULTIPLE)
    if format == "fp16":
        packed = panels.transpose(1, 2)
    elif format == "int4":
        nibbles = (panels[:, :16] & 15) | (panels[:, 16:] << 4)
        packed = nibbles.view(len(panels), 16, -1, 2, 2).permute(0, 2, 1, 4, 3)
    else:
        pairs = panels.view(torch.int16 if BITS[format] == 8 else torch.int32)
        if BITS[format] == 8 and interleaves(isa):
            # Each 16-byte lane holds four rows of the panel's first half, then four of its second.
            pairs = pairs.view(len(panels), 2, 4, 4, -1).transpose(1, 2).reshape(pairs.shape)
        packed = pairs.transpose(1, 2)
    arrays = {"codes": packed}
    groups = ceil_div(panels.shape[2], matrix.scheme.columns_per_scale(panels.shape[2]))
    for name, grid in (("scales", matrix.scales), ("zeros", matrix.zeros)):
        if grid is not None:
            arrays[name] = _panels(grid, groups).transpose(1, 2)
    if matrix.column_order is not None:
        arrays["column_order"] = matrix.column_order
    return {name: _flat_copy(array) for name, array in arrays.items()}
