"""Repacks a matrix into the panels that csrc/matrix.h describes."""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from llama_wizard.memory import ceil_div
from llama_wizard.providers.reference.kernels import bit_planes
from llama_wizard.providers.reference.kernels.cpu.matrices import COLUMN_MULTIPLE, PANEL_ROWS, fp8_layout
from llama_wizard.providers.reference.model.matrix import Matrix, decode_fp8
from llama_wizard.providers.reference.model.pages import untouched
from llama_wizard.schemes import BITS, Format, Superblock

_SLICE_ELEMENTS = 2**17
_SUPERBLOCK_SLICE_ELEMENTS = 2**20
_MANTISSA_BITS = {"e4m3": 3, "e5m2": 2}


def _panels(values: Tensor, column_multiple: int) -> Tensor:
    padding = (0, -values.shape[1] % column_multiple, 0, -values.shape[0] % PANEL_ROWS)
    padded = pad(values, padding) if any(padding) else values.contiguous()
    return padded.view(-1, PANEL_ROWS, padded.shape[1])


def _flat_copy(array: Tensor) -> Tensor:
    return untouched(array.shape, array.dtype, huge=True).copy_(array).view(-1).view(torch.uint8)


@functools.cache
def _recoding(format: Format) -> tuple[Tensor, Tensor]:
    """By the exponent of a group's largest code: the new code for each old one, and the factor on its scale.

    The new codes hold the group's top eight binades exactly. Smaller weights are rounded, by at most
    a 2,048th of the largest.
    """
    values = decode_fp8(torch.arange(256, dtype=torch.uint8), format).nan_to_num(0, 0, 0)
    first_of_binade = values[: 128 : 2 ** _MANTISSA_BITS[format]]
    units = first_of_binade.clamp(min=float(first_of_binade[1])) / 1024
    whole = (values / units[:, None]).round().clamp(-1920, 1920)  # 15 * 2**7; the group has none beyond
    powers = (whole.frexp().exponent - 4).clamp(min=0)
    numbers = (whole / 2**powers).int()
    return (numbers * 8 + powers).to(torch.int8).view(torch.uint8), units / 8


def _fp8_as_integers(matrix: Matrix) -> tuple[Tensor, Tensor]:
    """The codes and scales for the integer products."""
    assert matrix.scales is not None
    rows, columns = matrix.codes.shape
    group = matrix.scheme.columns_per_scale(columns)
    table, factors = _recoding(matrix.scheme.format)
    codes, scales = torch.empty(rows, columns, dtype=torch.uint8), matrix.scales.float().clone()
    step = _SLICE_ELEMENTS // columns + 1
    for start in range(0, rows, step):
        part = slice(start, start + step)
        groups = pad(matrix.codes[part], (0, -columns % group)).unflatten(1, (-1, group)).numpy()
        exponents = (groups & 127).max(2, keepdims=True) >> _MANTISSA_BITS[matrix.scheme.format]
        recoded = table.numpy().take(exponents.astype(np.uint16) * 256 + groups)
        codes.numpy()[part] = recoded.reshape(len(groups), -1)[:, :columns]
        scales.numpy()[part] *= factors.numpy()[exponents[:, :, 0]]
    return codes, scales


def _steps(panels: Tensor, format: Format, isa: str) -> Tensor:
    """[panel][row][step], where an element holds all of a row's columns in that step."""
    if format == "fp16":
        return panels
    if BITS[format] == 4:
        fours = panels.view(torch.int32) & 0x0F0F0F0F
        both = fours[:, :, 0::2] | fours[:, :, 1::2] << 4
        return both ^ -0x77777778 if format == "int4" else both  # flipping each nibble's top bit adds 8
    if format in ("bf16", "int8") or fp8_layout(isa) == "integers":
        return panels.view(torch.int32)
    pairs = panels.view(torch.int16)
    if fp8_layout(isa) == "interleaved":
        # Each 16-byte lane holds four rows of the panel's first half, then four of its second.
        return pairs.view(len(panels), 2, 4, 4, -1).transpose(1, 2).reshape(pairs.shape)
    return pairs


def _superblocks(matrix: Matrix, superblock: Superblock) -> Tensor:
    """[panel][superblock][word][row], as csrc/superblocks.h describes them."""
    assert matrix.scales is not None
    rows, count = matrix.scales.shape
    packed = untouched((ceil_div(rows, PANEL_ROWS), count, PANEL_ROWS * superblock.size), torch.uint8, huge=True)
    step = ceil_div(_SUPERBLOCK_SLICE_ELEMENTS, PANEL_ROWS * matrix.codes.shape[1])
    for first in range(0, len(packed), step):
        arrays = matrix.take_rows(slice(first * PANEL_ROWS, (first + step) * PANEL_ROWS)).arrays
        fields = [arrays[name] for name in ("scales", "offsets") if name in arrays]
        fields += bit_planes.split(arrays["factors"], superblock.factor_bits)
        fields += bit_planes.split(arrays["codes"], superblock.bits)
        sizes = [PANEL_ROWS * field[0].nbytes // count for field in fields]
        for field, target in zip(fields, packed[first : first + step].split(sizes, dim=2), strict=True):
            source = _panels(field, 1).unflatten(2, (count, -1)).permute(0, 2, 3, 1)
            target.view(field.dtype).view(source.shape).copy_(source)
    return packed.view(-1)


def pack(matrix: Matrix, isa: str) -> dict[str, Tensor]:
    """The arrays of a `PackedMatrix`, as flat bytes. Those of whole panels can be joined end to end."""
    order = {} if matrix.column_order is None else {"column_order": _flat_copy(matrix.column_order)}
    if matrix.scheme.superblock:
        return {"codes": _superblocks(matrix, matrix.scheme.superblock)} | order
    format, codes, scales = matrix.scheme.format, matrix.codes, matrix.scales
    if matrix.scheme.is_fp8 and fp8_layout(isa) == "integers":
        codes, scales = _fp8_as_integers(matrix)
    elif format == "e2m1" and scales is not None:
        scales = (scales.float() / 2).bfloat16()
    panels = _panels(codes, COLUMN_MULTIPLE)
    arrays = {"codes": _steps(panels, format, isa).transpose(1, 2)}
    groups = ceil_div(panels.shape[2], matrix.scheme.columns_per_scale(panels.shape[2]))
    for name, grid in (("scales", scales), ("zeros", matrix.zeros), ("offsets", matrix.offsets)):
        if grid is not None:
            arrays[name] = _panels(grid, groups).transpose(1, 2)
    return {name: _flat_copy(array) for name, array in arrays.items()} | order
