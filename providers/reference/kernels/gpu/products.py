"""Launches the matrix product, on weights as torch_linear.pack lays them out."""

from typing import Any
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
