"""Launches the matrix product, on weights as torch_linear.pack lays them out."""

from typing import Any

import torch
from torch import Tensor

from llama_wizard import gpu_kernels
from llama_wizard.memory import ceil_div
from llama_wizard.providers.reference.kernels.gpu.inputs import InputFormat, Prepared
from llama_wizard.providers.reference.kernels.gpu.tiles import Tile, group_of
from llama_wizard.providers.reference.kernels.gpu.triton_kernels import OPTIONS, matmul
from llama_wizard.providers.reference.kernels.torch_linear import FP8_CORE_MULTIPLE
from llama_wizard.providers.reference.model.matrix import DTYPES
from llama_wizard.providers.reference.model.weights import Linear
from llama_wizard.schemes import Scheme


def kernel_of(scheme: Scheme, tile: Tile) -> str:
    if tile.library:
        return gpu_kernels.TORCH_FP8_CORES if tile.fp8_cores else gpu_kernels.TORCH_SIXTEEN_BIT
    if tile.fp8_cores:
        return gpu_kernels.FP8_CORES
    return gpu_kernels.WEIGHT_ONLY if scheme.is_quantized else gpu_kernels.SIXTEEN_BIT


def input_format(scheme: Scheme, tile: Tile) -> InputFormat:
    """Quantized weights decode exactly to fp16, which with a scale for each token is also finer than bf16."""
    return "e4m3" if tile.fp8_cores else "bf16" if scheme.format == "bf16" else "fp16"


def with_library(choices: list[Tile], layer: Linear) -> list[Tile]:
    """Adds torch's own product (cuBLAS) wherever it takes the same weights and inputs, for the tuner to time too."""
    fp8_cores = choices[0].fp8_cores
    is_aligned = layer.rows % FP8_CORE_MULTIPLE == 0 and layer.columns % FP8_CORE_MULTIPLE == 0
    suits = is_aligned and gpu_kernels.suits_torch_fp8(layer.scheme) if fp8_cores else not layer.scheme.is_quantized
    return [Tile(0, 0, 0, 0, 0, fp8_cores, library=True), *choices] if suits else choices


def _multiply_in_library(inputs: Prepared, layer: Linear, residual: Tensor | None) -> Tensor:
    x, weights = inputs.codes, layer.arrays["codes"].view(DTYPES[layer.scheme.format]).t()
    if layer.scheme.is_fp8:
        one = inputs.scales.new_ones(())  # see torch_linear.scaled_mm for why the scales come afterwards
        result = torch._scaled_mm(x.view(torch.float8_e4m3fn), weights, one, one, out_dtype=torch.float32)
        result *= layer.arrays["scales"].t()
    else:
        result = torch.mm(x, weights, out_dtype=torch.float32)
    result *= inputs.scales[:, None]
    for addend in (layer.bias, residual):
        if addend is not None:
            result += addend
    return result


def weight_arguments(layer: Linear, tile: Tile) -> dict[str, Any]:
    """The arguments that describe a matrix and its tile, for the dense product and for the experts'."""
    codes, scales = layer.arrays["codes"], layer.arrays.get("scales")
    return {
        "codes": codes.view(DTYPES[layer.scheme.format]) if tile.fp8_type and layer.scheme.is_fp8 else codes,
        "scales": scales.view(torch.int16) if scales is not None and scales.dtype == torch.bfloat16 else scales,
        "zeros": layer.arrays.get("zeros"),
        "bias": layer.bias,
        "columns": layer.columns,
        "stride": codes.shape[1],
        "groups": 1 if scales is None else scales.shape[1],
        "FORMAT": layer.scheme.format,
        "GROUP": group_of(layer.scheme),
        "TOKENS": tile.tokens,
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "EVEN": layer.columns % tile.columns == 0,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        **OPTIONS,
    }


def multiply(inputs: Prepared, layer: Linear, tile: Tile, residual: Tensor | None = None) -> Tensor:
    if tile.library:
        return _multiply_in_library(inputs, layer, residual)
    x = inputs.codes.view(torch.float8_e4m3fn) if tile.fp8_cores else inputs.codes
    result = inputs.scales.new_empty(len(x), layer.rows)
    matmul.multiply[ceil_div(len(x), tile.tokens), ceil_div(layer.rows, tile.rows)](
        x,
        inputs.scales,
        residual=residual,
        target=result,
        tokens=len(x),
        rows=layer.rows,
        FP8_CORES=tile.fp8_cores,
        **weight_arguments(layer, tile),
    )
    return result
