"""Describes a packed matrix to the C kernels, without torch. It mirrors csrc/matrix.h."""

import ctypes
from ctypes import c_int64, c_void_p
from typing import Any, Literal

from llama_wizard.memory import round_up
from llama_wizard.schemes import SUPERBLOCKS, Scheme

PANEL_ROWS = 32
COLUMN_MULTIPLE = 32
FORMATS = ("e4m3", "e5m2", "int8", "int4", "bf16", "fp16", "fp32", "e2m1", *SUPERBLOCKS)

# Part of the weight cache's key: raise it whenever packing or quantization changes its output.
LAYOUT_VERSION = 2


class PackedMatrix(ctypes.Structure):
    _fields_ = (
        ("format", c_int64),
        ("group", c_int64),
        ("codes", c_void_p),
        ("scales", c_void_p),
        ("zeros", c_void_p),
        ("offsets", c_void_p),
        ("column_order", c_void_p),
        ("bias", c_void_p),
    )


def fp8_layout(isa: str) -> Literal["floats", "interleaved", "integers"]:
    """The only part of the layout that depends on the instruction set."""
    if isa in ("amx", "avx512-bf16"):
        return "interleaved"
    return "integers" if isa.startswith("avx") else "floats"


def layout_name(isa: str) -> str:
    return f"panels-{LAYOUT_VERSION}-{fp8_layout(isa)}"


def kernel_name(isa: str, scheme: Scheme) -> str:
    """The instruction set that multiplies such a matrix, which may be a part of `isa`."""
    if isa == "avx512-bf16" and scheme.format != "bf16" and not scheme.is_fp8:
        return "avx512-vnni" if scheme.is_quantized else "avx512"
    if isa == "neon-i8mm" and scheme.superblock:
        return "neon-dotprod"
    if isa.startswith("neon") and (scheme.is_fp8 or not scheme.is_quantized):
        return "neon"
    if not scheme.is_quantized and (isa, scheme.format) != ("amx", "bf16"):
        return {"avx-vnni": "avx2", "avx512-vnni": "avx512", "amx": "avx512"}.get(isa, isa)
    return isa


def matrix_fields(scheme: Scheme, columns: int, arrays: dict[str, Any]) -> dict[str, Any]:
    """Those of a `PackedMatrix` but its bias, for the arrays that `layout.pack` made."""
    group = scheme.columns_per_scale(round_up(columns, COLUMN_MULTIPLE))
    return {"format": FORMATS.index(scheme.format), "group": group, **arrays}
