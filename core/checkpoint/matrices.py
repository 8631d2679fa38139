"""Recognises how one linear layer is stored, from the names, types and shapes of its tensors."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from llama_wizard import ggml_types
from llama_wizard.checkpoint.claims import CHECK_CONFIG, Claims
from llama_wizard.checkpoint.gguf_tensors import GgufTensor
from llama_wizard.checkpoint.quantization import INTEGER_BITS, MXFP4, NVFP4, QuantizationConfig
from llama_wizard.checkpoint.stored import FLOAT_FORMATS, TYPES, StoredTensor
from llama_wizard.memory import ceil_div
from llama_wizard.schemes import BLOCK_SIZE, DEFAULT_INT8, GROUP_SIZES, SMALLEST_GROUP, Format, Scheme

Packing = Literal["plain", "bytes", "uncompressed", "words", "gptq", "awq", "fp4", "ggml"]

WEIGHT_NAMES = ("weight", "weight_packed", "qweight")

_BYTE_FORMATS: dict[str, Format] = {"F8_E4M3": "e4m3", "F8_E4M3FNUZ": "e4m3", "F8_E5M2": "e5m2", "I8": "int8"}
_EXPONENT_TYPES = ("F8_E8M0", "U8")  # the scales of FP8 and FP4 may be bare powers of two
_FP4_SCHEMES = {"F8_E4M3": NVFP4, "F8_E8M0": MXFP4, "U8": MXFP4}  # by the type of the scales
_GGML_SCHEMES = {name: each.scheme for name, each in ggml_types.BY_NAME.items() if each.scheme and each.block_size > 1}
_WORDS = ("I32",)
_INDICES = ("I32", "I64")

TABLE_TYPES = (*FLOAT_FORMATS, *_GGML_SCHEMES)  # only GGUF quantizes embeddings


@dataclass(frozen=True, kw_only=True)
class StoredMatrix:
    """The tensors of one linear layer, and how to read them."""

    name: str
    rows: int
    columns: int
    packing: Packing
    scheme: Scheme  # that holds it exactly, unless it is widened
    weight: StoredTensor
    bits: int = 8  # of each code in a word
    scales: StoredTensor | None = None
    tile: tuple[int, int] = (1, 1)  # the rows and columns that share a stored scale
    zeros: StoredTensor | None = None
    groups: StoredTensor | None = None  # the group of each column
    shape: StoredTensor | None = None
    input_scale: StoredTensor | None = None
    bias: StoredTensor | None = None
    widened_from: Scheme | None = None  # the codes' own scheme, if they can't be kept and are rounded to `scheme`
    divisors: StoredTensor | None = None  # one for each column, folded into the weights
    # NVFP4's second level of scales: one for the matrix, or one for each half of its rows.
    global_scale: StoredTensor | None = None
    global_scale_divides: bool = False  # compressed-tensors stores the reciprocal of ModelOpt's

    def widened(self) -> "StoredMatrix":
        """Held in 8 bits, which lose next to nothing of 4-bit weights."""
        return replace(self, scheme=DEFAULT_INT8, widened_from=self.scheme)


def _span(size: int, count: int, config: QuantizationConfig) -> int | None:
    """How many of `size` rows or columns share each of `count` scales."""
    if count == 1:
        return size
    if count == size:
        return 1
    even = [size // count] if count and size % count == 0 else []
    spans = [
        *config.group_sizes,
        *(span for span in even if span % SMALLEST_GROUP == 0),
        BLOCK_SIZE,
        *GROUP_SIZES,
        *even,
    ]
    return next((span for span in spans if ceil_div(size, span) == count), None)


def _with_scales(matrix: StoredMatrix, scales: StoredTensor, config: QuantizationConfig) -> StoredMatrix:
    shape, rows, columns = scales.shape, matrix.rows, matrix.columns
    if len(shape) == 4 and shape[1] == shape[3] == 1:  # ModelOpt's blocks
        shape = shape[::2]
    grid = shape[::-1] if matrix.packing in ("gptq", "awq") else (*shape, 1, 1)[: max(len(shape), 2)]
    # Only a grid of blocks may have fewer rows than the matrix.
    fits = len(grid) == 2 and (grid[0] == rows or grid == (1, 1) or (len(shape) == 2 and matrix.scheme.is_fp8))
    tall, wide = (_span(rows, grid[0], config), _span(columns, grid[1], config)) if fits else (None, None)
    if tall is None or wide is None or (1 < tall < rows and tall not in (*config.group_sizes, BLOCK_SIZE)):
        raise scales.refuse(f"has shape {list(scales.shape)}, which fits no {rows} by {columns} matrix", CHECK_CONFIG)

    if tall > 1 and matrix.scheme.is_fp8 and wide in (BLOCK_SIZE, columns) and _is_blocked(grid, config):
        scheme = replace(matrix.scheme, granularity="block")
    elif grid[1] == 1:
        scheme = replace(matrix.scheme, granularity="tensor" if grid[0] == 1 and matrix.scheme.is_fp8 else "row")
    else:
        # The kernels know only some group sizes, so the scale of any other is repeated.
        if (group := math.gcd(wide, max(GROUP_SIZES))) < SMALLEST_GROUP:
            raise scales.refuse(f"has groups of {wide} columns", f"Use a copy whose groups divide by {SMALLEST_GROUP}.")
        scheme = replace(matrix.scheme, granularity="group", group_size=group)
    return replace(matrix, scheme=scheme, scales=scales, tile=(tall, wide))


def _is_blocked(grid: tuple[int, ...], config: QuantizationConfig) -> bool:
    return grid != (1, 1) or BLOCK_SIZE in config.group_sizes


def _packed(name: str, rows: int, columns: int, packing: Packing, weight: StoredTensor) -> StoredMatrix | None:
    for bits in (4,) if packing == "awq" else INTEGER_BITS:
        shapes = {
            "words": (rows, ceil_div(columns * bits, 32)),
            "gptq": (ceil_div(columns * bits, 32), rows),
            "awq": (columns, ceil_div(rows * bits, 32)),
        }
        if weight.shape == shapes[packing]:
            scheme = Scheme("int8" if bits > 4 else "int4")
            return StoredMatrix(
                name=name, rows=rows, columns=columns, packing=packing, scheme=scheme, weight=weight, bits=bits
            )
    return None


def _misshapen(weight: StoredTensor, rows: int, columns: int) -> Exception:
    fault = f"has shape {list(weight.shape)}, which is no {rows} by {columns} matrix of packed integers"
    return weight.refuse(fault, CHECK_CONFIG)


def _with_zeros(matrix: StoredMatrix, zeros: StoredTensor | None, symmetric: bool) -> StoredMatrix:
    return replace(matrix, zeros=zeros, scheme=replace(matrix.scheme, has_zeros=zeros is not None and not symmetric))


def _gptq_or_awq(claims: Claims, name: str, rows: int, columns: int, config: QuantizationConfig) -> StoredMatrix:
    weight = claims.take(f"{name}.qweight", dtypes=_WORDS)
    if config.method is None:
        raise weight.refuse("is quantized, and the config does not say how", "Restore its quantization_config.")
    matrix = _packed(name, rows, columns, "gptq", weight) or _packed(name, rows, columns, "awq", weight)
    if matrix is None:
        raise _misshapen(weight, rows, columns)
    matrix = _with_scales(matrix, claims.take(f"{name}.scales"), config)
    zeros_shape = (ceil_div(columns, matrix.tile[1]), ceil_div(rows * matrix.bits, 32))
    matrix = _with_zeros(matrix, claims.take(f"{name}.qzeros", zeros_shape, _WORDS), config.symmetric)
    return replace(matrix, groups=claims.take_if_there(f"{name}.g_idx", (columns,), _INDICES))


def _words(claims: Claims, name: str, rows: int, columns: int, config: QuantizationConfig) -> StoredMatrix:
    weight = claims.take(f"{name}.weight_packed", dtypes=_WORDS)
    if (matrix := _packed(name, rows, columns, "words", weight)) is None:
        raise _misshapen(weight, rows, columns)
    matrix = _with_scales(matrix, claims.take(f"{name}.weight_scale"), config)
    return replace(matrix, shape=claims.take_if_there(f"{name}.weight_shape", (2,), _INDICES))


def _unpacked(claims: Claims, name: str, rows: int, columns: int, config: QuantizationConfig) -> StoredMatrix:
    weight = claims.take(f"{name}.weight", (rows, columns), [*FLOAT_FORMATS, *_BYTE_FORMATS])
    scales = f"{name}.weight_scale_inv" if f"{name}.weight_scale_inv" in claims else f"{name}.weight_scale"
    packing: Packing
    if weight.dtype in _BYTE_FORMATS:
        packing, format = "bytes", _BYTE_FORMATS[weight.dtype]
    elif config.uncompressed and scales in claims:
        packing, format = "uncompressed", config.uncompressed
    else:
        packing, format = "plain", FLOAT_FORMATS[weight.dtype]
    matrix = StoredMatrix(name=name, rows=rows, columns=columns, packing=packing, scheme=Scheme(format), weight=weight)
    if packing == "plain":
        return matrix
    dtypes = [*FLOAT_FORMATS, *(_EXPONENT_TYPES if matrix.scheme.is_fp8 else ())]
    return _with_scales(matrix, claims.take(scales, dtypes=dtypes), config)


def _ggml(claims: Claims, name: str, rows: int, columns: int) -> StoredMatrix:
    """GGUF's blocks hold their own scales."""
    weight = claims.take(f"{name}.weight", (rows, columns), _GGML_SCHEMES)
    scheme = _GGML_SCHEMES[weight.dtype]
    return StoredMatrix(name=name, rows=rows, columns=columns, packing="ggml", scheme=scheme, weight=weight)


def _fp4_weight(claims: Claims, name: str) -> str | None:
    """The name of the layer's weight, if that holds two 4-bit floats in each byte."""
    spellings = (f"{name}.weight", f"{name}.weight_packed")
    return next((each for each in spellings if each in claims and claims.unclaimed[each].dtype == "U8"), None)


def _fp4(claims: Claims, name: str, weight_name: str, rows: int, columns: int) -> StoredMatrix:
    weight = claims.take(weight_name, (rows, ceil_div(columns, 2)), ("U8",))
    scales = claims.take(f"{name}.weight_scale", dtypes=_FP4_SCHEMES)
    scheme = _FP4_SCHEMES[scales.dtype]
    if scales.shape != (expected := (rows, ceil_div(columns, scheme.group_size))):
        raise scales.refuse(f"has shape {list(scales.shape)}, but the config implies {list(expected)}", CHECK_CONFIG)
    matrix = StoredMatrix(name=name, rows=rows, columns=columns, packing="fp4", scheme=scheme, weight=weight, bits=4)
    matrix = replace(matrix, scales=scales, tile=(1, scheme.group_size))
    claims.take_if_there(f"{name}.input_global_scale")  # activations are never held in 4 bits
    if scheme != NVFP4:
        return matrix
    divides = weight_name.endswith("_packed")
    global_name = f"{name}.weight_global_scale" if divides else f"{name}.weight_scale_2"
    global_scale = claims.take_scale([global_name]) or claims.take(global_name)  # which is refused as missing
    return replace(matrix, global_scale=global_scale, global_scale_divides=divides)


def _with_compressed_tensors_extras(claims: Claims, matrix: StoredMatrix) -> StoredMatrix:
    assert matrix.scales is not None
    name, zeros = f"{matrix.name}.weight_zero_point", None
    if name in claims and claims.unclaimed[name].dtype == "I32" and matrix.packing == "words":
        grid = (ceil_div(matrix.rows * matrix.bits, 32), ceil_div(matrix.columns, matrix.tile[1]))
        zeros = claims.take(name, grid, _WORDS)
    elif name in claims:
        zeros = claims.take(name, matrix.scales.shape, TYPES if matrix.scheme.is_fp8 else ("I8",))
    groups = claims.take_if_there(f"{matrix.name}.weight_g_idx", (matrix.columns,), _INDICES)
    return replace(_with_zeros(matrix, zeros, symmetric=matrix.scheme.is_fp8), groups=groups)


def with_divided_input(claims: Claims, matrix: StoredMatrix, name: str) -> StoredMatrix:
    """AWQ divides an ungated activation by a vector. That is folded into the weights, which then need 8 bits."""
    if matrix.packing != "awq" or name not in claims:
        return matrix
    return replace(matrix.widened(), divisors=claims.take(name, (matrix.columns,)))


def require_declared_groups(matrices: list[StoredMatrix], config: QuantizationConfig) -> None:
    """Refuses a few layers whose groups differ from the config's. If most layers differ, the config is wrong."""
    odd: list[StoredTensor] = []
    usual: list[StoredTensor] = []
    for matrix in matrices:
        if matrix.scales and matrix.packing != "fp4" and config.only_groups:
            declared = matrix.tile[1] in (min(size, matrix.columns) for size in config.group_sizes)
            (usual if declared else odd).append(matrix.scales)
    if odd and len(odd) < len(usual):
        raise odd[0].refuse(f"has shape {list(odd[0].shape)}, unlike the config and the other layers", CHECK_CONFIG)


def is_stored(claims: Claims, name: str) -> bool:
    return any(f"{name}.{weight}" in claims for weight in WEIGHT_NAMES)


def claim_matrix(
    claims: Claims, name: str, rows: int, columns: int, config: QuantizationConfig, needs_bias: bool = False
) -> StoredMatrix:
    if f"{name}.qweight" in claims or (f"{name}.qzeros" in claims and not is_stored(claims, name)):
        matrix = _gptq_or_awq(claims, name, rows, columns, config)
    elif isinstance(weight := claims.unclaimed.get(f"{name}.weight"), GgufTensor) and weight.dtype in _GGML_SCHEMES:
        matrix = _ggml(claims, name, rows, columns)
    elif fp4_weight := _fp4_weight(claims, name):
        matrix = _fp4(claims, name, fp4_weight, rows, columns)
    else:
        is_packed = f"{name}.weight_packed" in claims or f"{name}.weight_shape" in claims
        matrix = (_words if is_packed else _unpacked)(claims, name, rows, columns, config)
        if matrix.scales:
            matrix = _with_compressed_tensors_extras(claims, matrix)
    if matrix.scales:
        # Activations are never held in integers, so their zero point is not needed.
        claims.take_if_there(f"{name}.input_zero_point", dtypes=TYPES)
        matrix = replace(matrix, input_scale=claims.take_scale([f"{name}.input_scale", f"{name}.activation_scale"]))
    take = claims.take if needs_bias else claims.take_if_there
    return replace(matrix, bias=take(f"{name}.bias", (rows,)))
