"""Loads the C kernels. The structs and numbers here mirror csrc/kernels.h."""

import ctypes
import functools
import importlib.util
import itertools
import os
from ctypes import c_char_p, c_double, c_int, c_int64, c_uint64, c_void_p

from llama_wizard.errors import MachineError
from llama_wizard.providers.reference.kernels.cpu.matrices import MatrixPart

ISA_VARIABLE = "LLAMA_WIZARD_CPU_KERNEL"
HOW_TO_BUILD = (
    "Install a C compiler (`apt install build-essential`, or `xcode-select --install` on a Mac), then "
    "run `pip install --force-reinstall --no-deps --no-cache-dir SOURCE`, with llama-wizard's checkout or git URL."
)

KINDS = ("matmul", "norm", "activate", "attend", "select", "join", "columns", "gate", "scale")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "sigmoid", "identity", "clamped_swiglu")


class NormPart(ctypes.Structure):
    _fields_ = (
        ("weight", c_void_p),
        ("bias", c_void_p),
        ("width", c_int64),
        ("centred", c_int64),
        ("epsilon", c_double),
    )


class ActivatePart(ctypes.Structure):
    _fields_ = (("function", c_int64), ("limit", c_double))


class AttentionPart(ctypes.Structure):
    _fields_ = (
        ("format", c_int64),
        ("keys", c_void_p),
        ("values", c_void_p),
        ("cos", c_void_p),
        ("sin", c_void_p),
        ("heads", c_int64),
        ("kv_heads", c_int64),
        ("head_dim", c_int64),
        ("rotary_dim", c_int64),
        ("value_column", c_int64),
        ("reads_only", c_int64),
        ("window", c_int64),
        ("score_scale", c_double),
        ("epsilon", c_double),
        ("query_norm", c_void_p),
        ("key_norm", c_void_p),
        ("value_norm", c_void_p),
        ("key_scales", c_void_p),
        ("value_scales", c_void_p),
        ("query_scales", c_void_p),
        ("sinks", c_void_p),
    )


class ScalePart(ctypes.Structure):
    _fields_ = (("factor", c_double), ("cap", c_double))


class _Parts(ctypes.Union):
    _fields_ = (
        ("matrix", MatrixPart),
        ("norm", NormPart),
        ("activate", ActivatePart),
        ("attention", AttentionPart),
        ("scale", ScalePart),
        ("first_column", c_int64),
    )


class Op(ctypes.Structure):
    _anonymous_ = ("part",)
    _fields_ = (
        ("kind", c_int64),
        ("selected", c_int64),
        ("input", c_void_p),
        ("other", c_void_p),
        ("residual", c_void_p),
        ("output", c_void_p),
        ("in_width", c_int64),
        ("other_width", c_int64),
        ("out_width", c_int64),
        ("part", _Parts),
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
        ("window_slots", c_void_p),
        ("window_tables", c_void_p),
    )


_MIRRORS = {
    "lw_op": Op,
    "lw_batch": BatchView,
    "lw_matrix": MatrixPart,
    "lw_norm": NormPart,
    "lw_activate": ActivatePart,
    "lw_attention": AttentionPart,
    "lw_scale": ScalePart,
}


def _require_same_structs(library: ctypes.CDLL) -> None:
    """A library built from other sources would read each field from the wrong place."""
    stale = OSError("they were compiled from another version of llama-wizard")
    if not hasattr(library, "lw_size_of"):
        raise stale
    library.lw_size_of.argtypes, library.lw_size_of.restype = [c_char_p], c_int64
    if any(library.lw_size_of(name.encode()) != ctypes.sizeof(mirror) for name, mirror in _MIRRORS.items()):
        raise stale


@functools.cache
def _library() -> ctypes.CDLL:
    spec = importlib.util.find_spec(f"{__package__}._native")
    if spec is None or spec.origin is None:
        raise FileNotFoundError("they were not compiled when llama-wizard was installed")
    library = ctypes.CDLL(spec.origin)
    _require_same_structs(library)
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
