"""Reads the blocks of a GGUF tensor into a `Matrix`, keeping their codes and scales.

Each reader takes uint8 [blocks, bytes] and gives the matrix's fields, with a row for each block.
"""

from collections.abc import Callable

import numpy as np
import torch

from llama_wizard.ggml_types import GgmlType
from llama_wizard.providers.reference.model.matrix import DTYPES, Matrix
from llama_wizard.schemes import IQ4_VALUES

Fields = dict[str, np.ndarray]

_SLICE_BYTES = 2**18  # whose unpacked codes stay in the processor's cache


def _cut(blocks: np.ndarray, *sizes: int) -> list[np.ndarray]:
    return [part.copy() for part in np.split(blocks, np.cumsum(sizes)[:-1], axis=1)]


def _bits(packed: np.ndarray, width: int, run: int) -> np.ndarray:
    """Unpacks values of `width` bits. Each `run` of bytes holds that many in its lowest bits, the next above them."""
    whole_run = np.dtype(f"V{run}")  # numpy moves these far faster than short rows of bytes
    parts = [((packed >> shift) & (2**width - 1)).view(whole_run) for shift in range(0, 8, width)]
    return np.stack(parts, axis=2).view(np.uint8).reshape(len(packed), -1)


def _five_bits(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    codes: np.ndarray = _bits(low, 4, 16) + np.unpackbits(high, axis=1, bitorder="little") * np.uint8(16)
    return codes.view(np.int8)


def _q4_0(blocks: np.ndarray) -> Fields:
    scales, codes = _cut(blocks, 2, 16)
    return {"codes": _bits(codes, 4, 16).view(np.int8) - 8, "scales": scales.view(np.float16)}


def _q4_1(blocks: np.ndarray) -> Fields:
    """Our 4-bit codes are signed, so the offset moves to the middle of their range."""
    scales, lowest, codes = _cut(blocks, 2, 2, 16)
    offsets = lowest.view(np.float16) + 8 * scales.view(np.float16).astype(np.float32)
    return {"codes": _bits(codes, 4, 16).view(np.int8) - 8, "scales": scales.view(np.float16), "offsets": offsets}


def _q5_0(blocks: np.ndarray) -> Fields:
    scales, high, low = _cut(blocks, 2, 4, 16)
    return {"codes": _five_bits(low, high) - 16, "scales": scales.view(np.float16)}


def _q5_1(blocks: np.ndarray) -> Fields:
    scales, lowest, high, low = _cut(blocks, 2, 2, 4, 16)
    offsets = lowest.view(np.float16).astype(np.float32)
    return {"codes": _five_bits(low, high), "scales": scales.view(np.float16), "offsets": offsets}


def _q8_0(blocks: np.ndarray) -> Fields:
    scales, codes = _cut(blocks, 2, 32)
    return {"codes": codes.view(np.int8), "scales": scales.view(np.float16)}


def _iq4_nl(blocks: np.ndarray) -> Fields:
    scales, codes = _cut(blocks, 2, 16)
    return {"codes": np.array(IQ4_VALUES, np.int8).take(_bits(codes, 4, 16)), "scales": scales.view(np.float16)}


def _mxfp4(blocks: np.ndarray) -> Fields:
    exponents, codes = _cut(blocks, 1, 16)
    scales = np.ldexp(np.float32(1), exponents.astype(np.int32) - 127)
    return {"codes": _bits(codes, 4, 16).view(np.int8), "scales": scales}


def _superblocks(codes: np.ndarray, factors: np.ndarray, scales: np.ndarray, mins: np.ndarray | None = None) -> Fields:
    """The file subtracts its mins, where we add offsets."""
    fields = {"codes": codes, "factors": factors, "scales": scales.view(np.float16)}
    return fields if mins is None else fields | {"offsets": -mins.view(np.float16)}


def _q2_k(blocks: np.ndarray) -> Fields:
    factors, codes, scales, mins = _cut(blocks, 16, 64, 2, 2)
    return _superblocks(_bits(codes, 2, 32), _bits(factors, 4, 16), scales, mins)


def _q3_k(blocks: np.ndarray) -> Fields:
    high, low, low_factors, high_factors, scales = _cut(blocks, 32, 64, 8, 4, 2)
    factors = _bits(low_factors, 4, 8) + _bits(high_factors, 2, 4) * np.uint8(16)
    return _superblocks(_bits(low, 2, 32) + _bits(high, 1, 32) * np.uint8(4), factors, scales)


def _six_bit_factors(packed: np.ndarray) -> np.ndarray:
    """The first four factors of each kind fill a word. The last four have their top bits there, and share a third."""
    on_scale, on_min, rest = packed.view(np.uint32).T
    runs = []
    for first, last in ((on_scale, rest), (on_min, rest >> 4)):
        runs += [first & 0x3F3F3F3F, (last & 0x0F0F0F0F) | (first >> 2 & 0x30303030)]
    return np.stack(runs, axis=1).view(np.uint8)


def _q4_k(blocks: np.ndarray) -> Fields:
    scales, mins, factors, codes = _cut(blocks, 2, 2, 12, 128)
    return _superblocks(_bits(codes, 4, 32), _six_bit_factors(factors), scales, mins)


def _q5_k(blocks: np.ndarray) -> Fields:
    scales, mins, factors, high, low = _cut(blocks, 2, 2, 12, 32, 128)
    return _superblocks(_bits(low, 4, 32) + _bits(high, 1, 32) * np.uint8(16), _six_bit_factors(factors), scales, mins)


def _q6_k(blocks: np.ndarray) -> Fields:
    low, high, signed_factors, scales = _cut(blocks, 128, 64, 16, 2)
    return _superblocks(_bits(low, 4, 64) + _bits(high, 2, 32) * np.uint8(16), signed_factors ^ 128, scales)


def _iq4_xs(blocks: np.ndarray) -> Fields:
    """Its factors count from 32 in six bits, and ours from 128 in eight."""
    scales, high_factors, low_factors, codes = _cut(blocks, 2, 2, 4, 128)
    factors = _bits(low_factors, 4, 1) + _bits(high_factors, 2, 1) * np.uint8(16) + np.uint8(128 - 32)
    return _superblocks(_bits(codes, 4, 16), factors, scales)


_READERS: dict[str, Callable[[np.ndarray], Fields]] = {
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "IQ4_NL": _iq4_nl,
    "MXFP4": _mxfp4,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
}


def matrix_of(type: GgmlType, blocks: np.ndarray) -> Matrix:
    """A copy of uint8 [rows, bytes of a row]. Raises ValueError if a scale is not finite."""
    assert type.scheme is not None, f"no kernel runs {type.name}"
    if not type.scheme.is_quantized:
        return Matrix(type.scheme, torch.from_numpy(blocks.copy()).view(DTYPES[type.scheme.format]), None)
    listed, step = blocks.reshape(-1, type.block_bytes), _SLICE_BYTES // type.block_bytes
    fields: Fields = {}
    for start in range(0, len(listed), step):
        with np.errstate(over="ignore", invalid="ignore"):  # such scales are refused below
            parts = _READERS[type.name](listed[start : start + step])
        for name, part in parts.items():
            if name not in fields:
                fields[name] = np.empty((len(listed), part.shape[1]), part.dtype)
            fields[name][start : start + step] = part
    if not all(np.isfinite(fields[name]).all() for name in ("scales", "offsets") if name in fields):
        raise ValueError("holds a scale that is not a finite number")
    return Matrix(type.scheme, **{name: torch.from_numpy(each).view(len(blocks), -1) for name, each in fields.items()})
