"""Reads a GGUF file's tensors as transformers would hold them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from llama_wizard import ggml_types
from llama_wizard.checkpoint import gguf_tensors
from llama_wizard.checkpoint.gguf_tensors import GgufTensor, Swap
from llama_wizard.checkpoint.stored import FLOAT_FORMATS, StoredTensor
from llama_wizard.providers.reference.formats.sources import TORCH_TYPES, read_bytes
from llama_wizard.providers.reference.model.ggml_blocks import matrix_of
from llama_wizard.providers.reference.model.matrix import Matrix

_SLICE_ELEMENTS = 2**22


def _places(swap: Swap, count: int) -> Tensor:
    """Where the file has each of `count` rows or columns."""
    swapped = torch.arange(swap.start, count).view(-1, swap.outer, swap.inner, swap.size).transpose(1, 2)
    return torch.cat([torch.arange(swap.start), swapped.flatten()])


def read_rows(tensor: StoredTensor) -> Tensor:
    """uint8 [rows, bytes], with the rows in transformers' order."""
    assert isinstance(tensor, GgufTensor)
    rows = read_bytes(tensor).view(tensor.shape[0], -1)
    return rows[_places(tensor.row_swap, len(rows))] if tensor.row_swap else rows


def _matrix_of(tensor: StoredTensor, rows: np.ndarray) -> Matrix:
    try:
        return matrix_of(ggml_types.BY_NAME[tensor.dtype], rows)
    except ValueError as error:
        raise tensor.refuse("holds NaN or infinity") from error


def column_order(tensor: StoredTensor) -> Tensor | None:
    """Moving columns would break up their blocks, so the product takes its inputs in the file's order instead."""
    assert isinstance(tensor, GgufTensor)
    return _places(tensor.column_swap, tensor.shape[1]).argsort().int() if tensor.column_swap else None


def read_matrix(tensor: StoredTensor) -> Matrix:
    """A quantized matrix, with the file's own codes and scales."""
    return replace(_matrix_of(tensor, read_rows(tensor).numpy()), column_order=column_order(tensor))


def read_table(tensor: StoredTensor) -> np.ndarray:
    """A quantized embedding, left in its blocks once their scales are checked."""
    rows: np.ndarray = read_rows(tensor).numpy()
    step = _SLICE_ELEMENTS // tensor.shape[1] + 1
    for start in range(0, len(rows), step):
        _matrix_of(tensor, rows[start : start + step])
    return rows


def _dequantized(tensor: StoredTensor, rows: Tensor) -> Tensor:
    """In slices, since dequantizing makes several copies of what it works on."""
    values, step = torch.empty(tensor.shape), _SLICE_ELEMENTS // tensor.shape[1] + 1
    for start in range(0, len(rows), step):
        values[start : start + step] = _matrix_of(tensor, rows[start : start + step].numpy()).dequantize()
    return values


class GgufSource:
    """Gives every tensor as floats. `read_matrix` and `read_table` keep a quantized one as it is."""

    def __init__(self, view: Path) -> None:
        assert not gguf_tensors.is_for_planning(view), "the model must be fetched first"
        self.tensors = gguf_tensors.view_tensors(view)

    def read(self, tensor: StoredTensor) -> Tensor:
        assert isinstance(tensor, GgufTensor)
        rows = read_rows(tensor)
        if tensor.dtype in FLOAT_FORMATS:
            values = rows.view(TORCH_TYPES[tensor.dtype]).view(tensor.shape)
        else:
            values = _dequantized(tensor, rows)
        if tensor.column_swap:
            values = values[:, _places(tensor.column_swap, tensor.shape[1])]
        if tensor.change == "negative_exp":
            # An exponential too small for float32 was stored as zero, whose logarithm is not finite.
            return torch.where(values == 0, torch.finfo(torch.float32).tiny, -values.float()).log()
        return values.float() - 1 if tensor.change == "plus_one" else values

    def map(self, tensor: StoredTensor) -> Tensor:
        return self.read(tensor)
