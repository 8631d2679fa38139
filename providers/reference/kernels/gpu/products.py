"""Launches the matrix product, on weights as torch_linear.pack lays them out."""

from typing import Any

import torch
from torch import Tensor

from llama_wizard import gpu_kernels
from llama_wizard.memory import ceil_div
from llama_wizard.providers.reference.kernels.gpu.inputs import InputFormat, Prepared
from llama_wizard.providers.reference.kernels.gpu.launching import launcher
from llama_wizard.providers.reference.kernels.gpu.tiles import Tile, group_of
from llama_wizard.providers.reference.kernels.gpu.triton_kernels import matmul
from llama_wizard.providers.reference.kernels.torch_linear import FP8_CORE_MULTIPLE
from llama_wizard.providers.reference.model.matrix import DTYPES
from llama_wizard.providers.reference.model.weights import Linear
from llama_wizard.schemes import Scheme

_WIDENED_TILE = {"ROWS": 8, "COLUMNS": 256}
_FINISHED_ROWS = 1024
_FEWEST_STEPS_IN_A_SPLIT = 2


def kernel_of(scheme: Scheme, tile: Tile) -> str:
    if tile.library:
        without_cores = gpu_kernels.TORCH_WIDENED if scheme.is_quantized else gpu_kernels.TORCH_SIXTEEN_BIT
        return gpu_kernels.TORCH_FP8_CORES if tile.fp8_cores else without_cores
    if tile.fp8_cores:
        return gpu_kernels.FP8_CORES
    return gpu_kernels.WEIGHT_ONLY if scheme.is_quantized else gpu_kernels.SIXTEEN_BIT


def input_format(scheme: Scheme, tile: Tile) -> InputFormat:
    """Quantized weights decode exactly to fp16, which with a scale for each token is also finer than bf16."""
    return "e4m3" if tile.fp8_cores else "bf16" if scheme.format == "bf16" else "fp16"


def _suits_library(layer: Linear, tokens: int, fp8_cores: bool) -> bool:
    if fp8_cores:
        is_aligned = layer.rows % FP8_CORE_MULTIPLE == 0 and layer.columns % FP8_CORE_MULTIPLE == 0
        return is_aligned and gpu_kernels.suits_torch_fp8(layer.scheme)
    if not layer.scheme.is_quantized:
        return True
    # Widening writes the whole matrix and reads it again, which only many tokens can repay.
    fits = layer.rows * layer.columns <= gpu_kernels.MOST_WIDENED_WEIGHTS
    return fits and tokens >= gpu_kernels.FP8_CORES_FROM_TOKENS


def with_rivals(choices: list[Tile], layer: Linear, tokens: int, processors: int) -> list[Tile]:
    """Adds what the tuner should time beside these tiles: torch's own product (cuBLAS), and split-K."""
    first = choices[0]
    rivals = []
    if _suits_library(layer, tokens, first.fp8_cores):
        rivals.append(Tile(0, 0, 0, 0, 0, first.fp8_cores, first.fp8_type, library=True))
    # With few tokens, a matrix of few rows makes too few programs to keep the card's memory busy.
    for tile in choices if 1 < tokens < gpu_kernels.FP8_CORES_FROM_TOKENS else ():
        programs = ceil_div(layer.rows, tile.rows) * ceil_div(tokens, tile.tokens)
        most = min(4 * processors // programs, layer.columns // (_FEWEST_STEPS_IN_A_SPLIT * tile.columns))
        if tile.tokens > 1 and most > 1:
            rivals.append(tile._replace(splits=4 if most >= 4 else 2))
    return [*rivals, *choices]


def _finish(
    parts: Tensor, layer: Linear, residual: Tensor | None, input_scales: Tensor | None, row_scales: Tensor | None
) -> Tensor:
    splits, tokens, rows = parts.shape
    result = parts[0] if splits == 1 else parts.new_empty(tokens, rows)
    launcher(matmul.finish, tokens, ceil_div(rows, _FINISHED_ROWS))(
        parts, input_scales, row_scales, layer.bias, residual, result, tokens, rows, SPLITS=splits, ROWS=_FINISHED_ROWS
    )
    return result


def _widen(layer: Linear, weights: dict[str, Any]) -> Tensor:
    names = ("codes", "scales", "zeros", "columns", "stride", "groups", "FORMAT", "GROUP")
    result: Tensor = weights["codes"].new_empty(layer.rows, layer.columns, dtype=torch.float16)
    grid = ceil_div(layer.rows, _WIDENED_TILE["ROWS"]), ceil_div(layer.columns, _WIDENED_TILE["COLUMNS"])
    launcher(matmul.widen, *grid)(
        target=result, rows=layer.rows, **{name: weights[name] for name in names}, **_WIDENED_TILE
    )
    return result


def _multiply_in_library(inputs: Prepared, layer: Linear, tile: Tile, residual: Tensor | None) -> Tensor:
    x, weights = inputs.codes, weight_arguments(layer, tile)
    if tile.fp8_cores:
        one = inputs.scales.new_ones(())  # see torch_linear.scaled_mm for why the scales come afterwards
        sums = torch._scaled_mm(x.view(torch.float8_e4m3fn), weights["codes"].t(), one, one, out_dtype=torch.float32)
    else:
        matrix = _widen(layer, weights) if layer.scheme.is_quantized else weights["codes"]
        sums = torch.mm(x, matrix.t(), out_dtype=torch.float32)
    return _finish(sums[None], layer, residual, inputs.scales, None if weights["GROUP"] else weights["scales"])


def _reads_words(layer: Linear, tile: Tile) -> bool:
    is_whole = layer.columns % 8 == 0 and group_of(layer.scheme) % 8 == 0
    return tile.tokens == 1 and layer.scheme.format in ("int4", "e2m1") and not layer.scheme.has_offsets and is_whole


def weight_arguments(layer: Linear, tile: Tile) -> dict[str, Any]:
    """The arguments that describe a matrix and its tile, for the dense product and for the experts'."""
    codes, scales = layer.arrays["codes"], layer.arrays.get("scales")
    if _reads_words(layer, tile):
        codes = codes.view(torch.int32)
    return {
        "codes": codes.view(DTYPES[layer.scheme.format]) if tile.fp8_type and layer.scheme.is_fp8 else codes,
        "scales": scales.view(torch.int16) if scales is not None and scales.dtype == torch.bfloat16 else scales,
        "zeros": layer.arrays.get("offsets" if layer.scheme.has_offsets else "zeros"),
        "bias": layer.bias,
        "columns": layer.columns,
        "stride": codes.shape[1],
        "groups": 1 if scales is None else scales.shape[1],
        "FORMAT": layer.scheme.format,
        "GROUP": group_of(layer.scheme),
        "TOKENS": tile.tokens,
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "EVEN": not tile.library and layer.columns % tile.columns == 0,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


def multiply(inputs: Prepared, layer: Linear, tile: Tile, residual: Tensor | None = None) -> Tensor:
    if tile.library:
        return _multiply_in_library(inputs, layer, tile, residual)
    x = inputs.codes.view(torch.float8_e4m3fn) if tile.fp8_cores else inputs.codes
    parts = inputs.scales.new_empty(tile.splits, len(x), layer.rows)
    addends = {"residual": residual} if tile.splits == 1 else {"residual": None, "bias": None}
    launcher(matmul.multiply, ceil_div(len(x), tile.tokens), ceil_div(layer.rows, tile.rows), tile.splits)(
        x,
        inputs.scales,
        target=parts,
        tokens=len(x),
        rows=layer.rows,
        FP8_CORES=tile.fp8_cores,
        SPLITS=tile.splits,
        **weight_arguments(layer, tile) | addends,
    )
    return parts[0] if tile.splits == 1 else _finish(parts, layer, residual, None, None)
