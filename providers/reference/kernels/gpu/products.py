"""Launches the matrix product, on weights as torch_linear.pack lays them out."""

import torch
from torch import Tensor

from llama_wizard import gpu_kernels
from llama_wizard.memory import ceil_div
from llama_wizard.providers.reference.kernels.gpu.inputs import InputFormat, Prepared
from llama_wizard.providers.reference.kernels.gpu.tiles import Tile, group_of
from llama_wizard.providers.reference.kernels.gpu.triton_kernels import OPTIONS, matmul
from llama_wizard.providers.reference.model.matrix import DTYPES
from llama_wizard.providers.reference.model.weights import Linear
from llama_wizard.schemes import Scheme


def kernel_of(scheme: Scheme, tile: Tile) -> str:
    if tile.fp8_cores:
        return gpu_kernels.FP8_CORES
    return gpu_kernels.WEIGHT_ONLY if scheme.is_quantized else gpu_kernels.SIXTEEN_BIT


def input_format(scheme: Scheme, tile: Tile) -> InputFormat:
    """Quantized weights decode exactly to fp16, which with a scale for each token is also finer than bf16."""
    return "e4m3" if tile.fp8_cores else "bf16" if scheme.format == "bf16" else "fp16"


def multiply(inputs: Prepared, layer: Linear, tile: Tile, residual: Tensor | None = None) -> Tensor:
    x, codes, scales = inputs.codes, layer.arrays["codes"], layer.arrays.get("scales")
    if tile.fp8_cores:
        x = x.view(torch.float8_e4m3fn)
    if tile.fp8_type:
        codes = codes.view(DTYPES[layer.scheme.format])
    result = inputs.scales.new_empty(len(x), layer.rows)
    matmul.multiply[ceil_div(len(x), tile.tokens), ceil_div(layer.rows, tile.rows)](
        x,
        inputs.scales,
        codes,
        scales,
        layer.arrays.get("zeros"),
        layer.bias,
        residual,
        result,
        len(x),
        layer.rows,
        layer.columns,
        codes.shape[1],
        1 if scales is None else scales.shape[1],
        FORMAT=layer.scheme.format,
        FP8_CORES=tile.fp8_cores,
        GROUP=group_of(layer.scheme),
        TOKENS=tile.tokens,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        EVEN=layer.columns % tile.columns == 0,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **OPTIONS,
    )
    return result
