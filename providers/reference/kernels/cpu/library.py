"""Loads the C kernels. The structs and numbers here mirror csrc/kernels.h."""

import ctypes
import functools
import importlib.util
import itertools
import os
from ctypes import c_char_p, c_double, c_int, c_int64, c_uint64, c_void_p

from llama_wizard.errors import MachineError

ISA_VARIABLE = "LLAMA_WIZARD_CPU_KERNEL"
HOW_TO_BUILD = (
    "Install a C compiler (`apt install build-essential`, or `xcode-select --install` on a Mac), then "
    "run `pip install --force-reinstall --no-deps --no-cache-dir SOURCE`, with llama-wizard's checkout or git URL."
)

PANEL_ROWS = 32
COLUMN_MULTIPLE = 32
FORMATS = ("e4m3", "e5m2", "int8", "int4", "bf16", "fp16", "fp32")
KINDS = ("matmul", "norm", "activate", "attend", "select", "join")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")


class Op(ctypes.Structure):
    _fields_ = (
        ("kind", c_int64),
        ("selected", c_int64),
        ("input", c_void_p),
        ("output", c_void_p),
        ("in_width", c_int64),
        ("out_width", c_int64),
        ("weight", c_void_p),
        ("bias", c_void_p),
        ("residual", c_void_p),
        ("format", c_int64),
        ("scales", c_void_p),
        ("group", c_int64),
        ("zeros", c_void_p),
        ("column_order", c_void_p),
        ("right", c_void_p),
        ("epsilon", c_double),
        ("centred", c_int64),
        ("activation", c_int64),
        ("keys", c_void_p),
        ("values", c_void_p),
        ("cos", c_void_p),
        ("sin", c_void_p),
        ("heads", c_int64),
        ("kv_heads", c_int64),
        ("head_dim", c_int64),
        ("rotary_dim", c_int64),
        ("window", c_int64),
        ("score_scale", c_double),
        ("query_norm", c_void_p),
        ("key_norm", c_void_p),
        ("key_scales", c_void_p),
        ("value_scales", c_void_p),
    )


class BatchView(ctypes.Structure):
    _fields_ = (
        ("tokens", c_int64),
        ("outputs", c_int64),
        ("sequences", c_int64),
        ("table_width", c_int64),
        ("positions", c_void_p),
        ("slots", c_void_p),
        ("starts", c_void_p),
        ("tables", c_void_p),
        ("output_rows", c_void_p),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    spec = importlib.util.find_spec(f"{__package__}._native")
    if spec is None or spec.origin is None:
        raise FileNotFoundError("they were not compiled when llama-wizard was installed")
    library = ctypes.CDLL(spec.origin)
    library.lw_isa.argtypes, library.lw_isa.restype = [c_int], c_char_p
    library.lw_run.argtypes = [c_char_p, c_int, c_void_p, c_int64, c_void_p]
    library.lw_checksum.argtypes, library.lw_checksum.restype = [c_int, c_void_p, c_uint64], c_uint64
    return library


def load_fault() -> str | None:
    try:
        _library()
    except OSError as error:
        return f"The C kernels are unavailable ({error})"
    return None


def supported_isas() -> list[str]:
    """Best first."""
    return [name.decode() for name in itertools.takewhile(bool, map(_library().lw_isa, itertools.count()))]


def choose_isa() -> str:
    supported = supported_isas()
    wanted = os.environ.get(ISA_VARIABLE, "").strip().lower() or supported[0]
    if wanted not in supported:
        raise MachineError(
            f"{ISA_VARIABLE} is {wanted!r}, which this processor can't run.",
            f"Unset it, or choose from: {', '.join(supported)}.",
        )
    return wanted


def run(isa: str, threads: int, ops: ctypes.Array[Op], batch: BatchView) -> None:
    """Releases the interpreter's lock for the whole program."""
    status = _library().lw_run(isa.encode(), threads, ops, len(ops), ctypes.byref(batch))
    if status == 1:
        raise MemoryError("The C kernels could not allocate their working memory.")
    if status:
        raise ValueError(f"This processor can't run {isa}.")


def checksum(address: int, size: int, threads: int) -> int:
    return int(_library().lw_checksum(threads, address, size))
