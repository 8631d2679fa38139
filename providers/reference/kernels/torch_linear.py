"""Matrix products in plain torch, for every scheme."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from llama_wizard.providers.reference.kernels import bit_planes
from llama_wizard.providers.reference.model.matrix import DTYPES, Matrix, encode_fp8, quantize
from llama_wizard.providers.reference.model.weights import Linear
from llama_wizard.schemes import BITS, Scheme

FP8_CORE_MULTIPLE = 16
# Weights are widened a slice at a time: cache-sized on a CPU, few launches on a GPU.
_CPU_SLICE_ELEMENTS = 2**18
_GPU_SLICE_ELEMENTS = 2**25


def pack(matrix: Matrix, for_fp8_cores: bool) -> dict[str, Tensor]:
    """A row of a superblock format's `codes` holds the bit planes of its codes, and then those of its factors."""
    arrays = matrix.arrays
    rows, columns = matrix.codes.shape
    if for_fp8_cores:
        arrays["codes"] = pad(matrix.codes, (0, -columns % FP8_CORE_MULTIPLE, 0, -rows % FP8_CORE_MULTIPLE))
    elif superblock := matrix.scheme.superblock:
        planes = bit_planes.split(matrix.codes, superblock.bits)
        planes += bit_planes.split(arrays.pop("factors"), superblock.factor_bits)
        arrays["codes"] = torch.cat(planes, dim=1).view(torch.uint8)
    elif BITS[matrix.scheme.format] == 4:
        codes = pad(matrix.codes, (0, columns % 2))
        arrays["codes"] = (codes[:, 0::2] & 15) | (codes[:, 1::2] << 4)
    if matrix.scheme.format == "e2m1":
        arrays["scales"] = arrays["scales"].bfloat16()  # as on a CPU: exact for MXFP4, and within 0.4% for NVFP4
    return arrays if matrix.column_order is None else arrays | {"column_order": matrix.column_order}


def _unpacked(packed: Matrix, columns: int) -> Matrix:
    codes = packed.codes
    if superblock := packed.scheme.superblock:
        words, code_words = codes.view(torch.int32), columns * superblock.bits // 32
        factors = bit_planes.join(words[:, code_words:], superblock.factor_bits)
        return replace(packed, codes=bit_planes.join(words[:, :code_words], superblock.bits), factors=factors)
    if BITS[packed.scheme.format] == 4:
        return replace(packed, codes=torch.stack([codes << 4 >> 4, codes >> 4], dim=2).flatten(1)[:, :columns])
    return packed


def weight_only(x: Tensor, layer: Linear, dtype: torch.dtype) -> Tensor:
    grids = {name: layer.arrays.get(name) for name in ("scales", "zeros", "offsets")}
    stored = Matrix(layer.scheme, layer.arrays["codes"], **grids)
    if "column_order" in layer.arrays:
        x = x[:, layer.arrays["column_order"]]
    x = x.to(dtype)
    if stored.codes.dtype == dtype:
        return linear(x, stored.codes).float()
    step = (_CPU_SLICE_ELEMENTS if x.is_cpu else _GPU_SLICE_ELEMENTS) // layer.columns + 1
    results = []
    for start in range(0, layer.rows, step):
        part = _unpacked(stored.take_rows(slice(start, start + step)), layer.columns)
        results.append(linear(x, part.dequantize().to(dtype)))
    return torch.cat(results, dim=1).float()


def scaled_mm(x: Tensor, layer: Linear) -> Tensor:
    """FP8 tensor cores, with activations in e4m3: at the checkpoint's static scale, or else one for each token.

    Scales are applied afterwards. torch's own row-wise scaling is missing on some cards and can't
    return float32; unit scales work on all of them.
    """
    codes = layer.arrays["codes"].view(DTYPES[layer.scheme.format])
    if layer.input_scale is None:
        peaks = x.abs().amax(1, keepdim=True).clamp(1e-30, layer.input_ceiling)
        token_scales = peaks / torch.finfo(torch.float8_e4m3fn).max
    else:
        token_scales = x.new_full((1, 1), layer.input_scale)
    inputs = encode_fp8(pad(x / token_scales, (0, codes.shape[1] - layer.columns)), "e4m3")
    one = x.new_ones(())
    product = torch._scaled_mm(inputs.view(torch.float8_e4m3fn), codes.t(), one, one, out_dtype=torch.float32)
    row_scales: Tensor = layer.arrays["scales"]
    return product[:, : layer.rows] * token_scales * row_scales.t()


def fp8_cores_fault(device: torch.device, scheme: Scheme) -> str | None:
    """Tries a small product on the device, and says what went wrong, if anything did."""
    generator = torch.Generator().manual_seed(0)
    matrix = quantize(torch.randn(40, 72, generator=generator), scheme)
    x = torch.randn(3, 72, generator=generator)
    try:
        arrays = {name: array.to(device) for name, array in pack(matrix, for_fp8_cores=True).items()}
        result = scaled_mm(x.to(device), Linear(scheme, 40, 72, arrays, None)).cpu()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    expected = x @ matrix.dequantize().t()
    return None if (result - expected).norm() < 0.1 * expected.norm() else "its results are wrong"
