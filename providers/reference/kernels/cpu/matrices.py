"""Describes a packed matrix to the C kernels, without torch. It mirrors csrc/matrix.h."""

import ctypes
from ctypes import c_int64, c_void_p
from typing import Any

from llama_wizard.memory import round_up
from llama_wizard.schemes import Scheme

PANEL_ROWS = 32
COLUMN_MULTIPLE = 32
FORMATS = ("e4m3", "e5m2", "int8", "int4", "bf16", "fp16", "fp32")

# Part of the weight cache's key: raise it whenever packing or quantization changes its output.
LAYOUT_VERSION = 1


class MatrixPart(ctypes.Structure):
    _fields_ = (
        ("format", c_int64),
        ("group", c_int64),
        ("codes", c_void_p),
        ("scales", c_void_p),
        ("zeros", c_void_p),
        ("column_order", c_void_p),
        ("bias", c_void_p),
    )


def layout_name(isa: str) -> str:
    return f"panels-{LAYOUT_VERSION}" + ("-interleaved" if interleaves(isa) else "")


def interleaves(isa: str) -> bool:
    return isa == "avx512-bf16"


def kernel_name(isa: str, scheme: Scheme) -> str:
    """The instruction set that multiplies such a matrix."""
    return "avx512" if scheme.format == "fp16" and isa == "avx512-bf16" else isa


def matrix_fields(scheme: Scheme, columns: int, arrays: dict[str, Any]) -> dict[str, Any]:
    """Those of a `MatrixPart` but its bias, for the arrays that `layout.pack` made."""
    group = scheme.columns_per_scale(round_up(columns, COLUMN_MULTIPLE))
    return {"format": FORMATS.index(scheme.format), "group": group, **arrays}
