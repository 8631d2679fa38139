"""Reads each way of storing quantized weights into the one internal form."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from llama_wizard.checkpoint.claims import CHECK_CONFIG
from llama_wizard.checkpoint.matrices import StoredMatrix
from llama_wizard.checkpoint.quantization import QuantizationConfig
from llama_wizard.checkpoint.stored import StoredTensor
from llama_wizard.memory import ceil_div
from llama_wizard.providers.reference.formats import gguf
from llama_wizard.providers.reference.formats.sources import Source, require_finite
from llama_wizard.providers.reference.model.matrix import Matrix, encode, encode_fp8, peak_of, quantize
from llama_wizard.schemes import Scheme

_NOT_FINITE = {"F8_E4M3": 0x7F, "F8_E5M2": 0x7C}  # magnitudes from this code up

# Codes by row and column, and zero points on the grid of the stored scales.
_Codes = tuple[Tensor, Tensor | None]


def _unpack(words: Tensor, bits: int, count: int | None = None) -> Tensor:
    """Along the last axis, low bits first, and centred on zero."""
    octets = words.contiguous().view(torch.uint8)
    # Eight fields fill `bits` bytes, and some of them straddle two.
    runs = pad(octets, (0, -octets.shape[1] % bits)).view(len(octets), -1, bits)
    fields = []
    for byte, shift in (divmod(index * bits, 8) for index in range(8)):
        low = runs[:, :, byte] >> shift
        fields.append((low | runs[:, :, byte + 1] << (8 - shift) if shift + bits > 8 else low) & ((1 << bits) - 1))
    return (torch.stack(fields, dim=2).flatten(1)[:, :count] - (1 << (bits - 1))).view(torch.int8)


def _is_integer(scheme: Scheme) -> bool:
    """The scales of integers are held in float16."""
    return scheme.format in ("int4", "int8")


def _grid(values: Tensor, stored: StoredMatrix) -> Tensor:
    return values.reshape(ceil_div(stored.rows, stored.tile[0]), -1)


def _read_positive(source: Source, tensor: StoredTensor) -> Tensor:
    values = require_finite(source.read(tensor), tensor).float()
    if values.min() <= 0:
        raise tensor.refuse(f"holds {float(values.min()):g}, and a scale must be positive")
    return values


def _read_scales(source: Source, stored: StoredMatrix) -> Tensor:
    assert stored.scales is not None
    values = source.read(stored.scales)
    values = (values.view(torch.float8_e8m0fnu) if values.dtype == torch.uint8 else values).float()
    require_finite(values, stored.scales)
    if stored.global_scale:
        factors = _read_positive(source, stored.global_scale).flatten()
        factors = factors.repeat_interleave(stored.rows // len(factors))[:, None]
        values = values / factors if stored.global_scale_divides else values * factors
    if _is_integer(stored.scheme) and peak_of(values) > torch.finfo(torch.float16).max:
        raise stored.scales.refuse(f"holds {peak_of(values):g}, too large to be a scale")
    return values.t() if stored.packing in ("gptq", "awq") else _grid(values, stored)


def _spread(grid: Tensor, stored: StoredMatrix, columns_per_scale: int) -> Tensor:
    """From the stored tiles to a row of groups for each row."""
    tall, wide = stored.tile
    if (tall, wide) == (1, columns_per_scale):
        return grid.contiguous()
    return grid[torch.arange(stored.rows) // tall][:, torch.arange(0, stored.columns, columns_per_scale) // wide]


def _plain_zeros(source: Source, stored: StoredMatrix) -> Tensor | None:
    return None if stored.zeros is None else _grid(source.read(stored.zeros).float(), stored)


def _bytes(source: Source, stored: StoredMatrix, config: QuantizationConfig) -> _Codes:
    codes = source.read(stored.weight)
    if stored.weight.dtype == "F8_E4M3FNUZ":  # AMD's variant: e4m3 holds all of its values from 2^-6 up exactly
        codes = encode_fp8(require_finite(codes.float(), stored.weight), "e4m3")
    elif stored.scheme.is_fp8:
        codes = codes.view(torch.uint8)
        if (codes & 0x7F).amax() >= _NOT_FINITE[stored.weight.dtype]:
            raise stored.weight.refuse("holds NaN or infinity")
    return codes, _plain_zeros(source, stored)


def _uncompressed(source: Source, stored: StoredMatrix, config: QuantizationConfig) -> _Codes:
    order, zeros = read_column_order(source, stored), _plain_zeros(source, stored)

    def by_column(grid: Tensor) -> Tensor:
        return _spread(grid, stored, 1)[:, slice(None) if order is None else order.argsort()]

    weight = require_finite(source.read(stored.weight), stored.weight).float()
    scaled = (weight / by_column(_read_scales(source, stored))).nan_to_num_(0, 0, 0)
    return encode(scaled if zeros is None else scaled + by_column(zeros), stored.scheme.format), zeros


def _words(source: Source, stored: StoredMatrix, config: QuantizationConfig) -> _Codes:
    if stored.shape and (shape := source.read(stored.shape).tolist()) != [stored.rows, stored.columns]:
        raise stored.shape.refuse(f"is {shape}, but the config implies {[stored.rows, stored.columns]}", CHECK_CONFIG)
    codes = _unpack(source.read(stored.weight), stored.bits, stored.columns)
    if stored.zeros and stored.zeros.dtype == "I32":
        return codes, _unpack(source.read(stored.zeros).t(), stored.bits, stored.rows).t()
    return codes, _plain_zeros(source, stored)


def _gptq(source: Source, stored: StoredMatrix, config: QuantizationConfig) -> _Codes:
    assert stored.zeros is not None
    words, bits = source.read(stored.zeros), stored.bits
    if config.zeros_less_one and 32 % bits == 0:
        # Stored less one, a zero point of 0 borrows from the next field. Adding to whole words undoes that too.
        zeros = _unpack(words + sum(1 << shift for shift in range(0, 32, bits)), bits, stored.rows)
    else:
        zeros = _unpack(words, bits, stored.rows) + int(config.zeros_less_one)
    return _unpack(source.read(stored.weight).t(), bits, stored.columns), zeros.t()


def _awq(source: Source, stored: StoredMatrix, config: QuantizationConfig) -> _Codes:
    def unpack(tensor: StoredTensor) -> Tensor:
        evens_then_odds = _unpack(source.read(tensor), 4).unflatten(1, (-1, 2, 4))
        return torch.transpose(evens_then_odds, 2, 3).flatten(1)[:, : stored.rows].t()

    assert stored.zeros is not None
    return unpack(stored.weight), unpack(stored.zeros)


def _fp4(source: Source, stored: StoredMatrix, config: QuantizationConfig) -> _Codes:
    pairs = source.read(stored.weight)
    return torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)[:, : stored.columns].view(torch.int8), None


_READERS: dict[str, Callable[[Source, StoredMatrix, QuantizationConfig], _Codes]] = {
    "bytes": _bytes,
    "uncompressed": _uncompressed,
    "words": _words,
    "gptq": _gptq,
    "awq": _awq,
    "fp4": _fp4,
}


def read_column_order(source: Source, stored: StoredMatrix) -> Tensor | None:
    """The order that makes each group's columns neighbours, unless they already are."""
    if stored.packing == "ggml":
        return gguf.column_order(stored.weight)
    if stored.groups is None or stored.widened_from:
        return None
    groups, in_order = source.read(stored.groups).long(), torch.arange(stored.columns) // stored.tile[1]
    if torch.equal(groups, in_order) or (groups == -1).all():  # compressed-tensors' mark for no order
        return None
    order = groups.argsort(stable=True)
    if not torch.equal(groups[order], in_order):
        raise stored.groups.refuse(f"does not put {stored.tile[1]} columns in each group")
    return order.int()


def read_matrix(source: Source, stored: StoredMatrix, config: QuantizationConfig) -> Matrix:
    if stored.packing == "ggml":
        return gguf.read_matrix(stored.weight)
    if stored.widened_from:
        weight = read_matrix(
            source, replace(stored, scheme=stored.widened_from, widened_from=None), config
        ).dequantize()
        return quantize(weight / _read_positive(source, stored.divisors) if stored.divisors else weight, stored.scheme)
    scheme, order = stored.scheme, read_column_order(source, stored)
    codes, zeros = _READERS[stored.packing](source, stored, config)
    group = scheme.columns_per_scale(stored.columns)
    scales = _spread(_read_scales(source, stored), stored, group)
    if stored.zeros and zeros is not None and not scheme.has_zeros and zeros.any():
        raise stored.zeros.refuse("holds zero points, though the quantization is symmetric", CHECK_CONFIG)
    return Matrix(
        scheme,
        (codes if order is None else codes[:, order]).contiguous(),
        scales.half() if _is_integer(scheme) else scales,
        _spread(zeros, stored, group).to(torch.int8) if zeros is not None and scheme.has_zeros else None,
        order,
    )
