"""Loads the C kernels, and calls them."""

import ctypes
import functools
import importlib.util
import itertools
import os
import sys
from ctypes import c_char_p, c_int, c_int64, c_uint64, c_void_p

from llama_wizard.errors import MachineError
from llama_wizard.providers.reference.kernels.cpu.structs import MIRRORS, BatchView, Op

ISA_VARIABLE = "LLAMA_WIZARD_CPU_KERNEL"
HOW_TO_BUILD = (
    "Install a C compiler (`apt install build-essential`, or `xcode-select --install` on a Mac), then "
    "run `pip install --force-reinstall --no-deps --no-cache-dir SOURCE`, with llama-wizard's checkout or git URL."
)
if sys.platform == "win32":
    HOW_TO_BUILD = (
        "The kernels can't be built on Windows. "
        "Install llama-wizard inside WSL 2 (https://learn.microsoft.com/windows/wsl/install)."
    )


def _require_same_structs(library: ctypes.CDLL) -> None:
    """A library built from other sources would read each field from the wrong place."""
    stale = OSError("they were compiled from another version of llama-wizard")
    if not hasattr(library, "lw_size_of"):
        raise stale
    library.lw_size_of.argtypes, library.lw_size_of.restype = [c_char_p], c_int64
    if any(library.lw_size_of(name.encode()) != ctypes.sizeof(mirror) for name, mirror in MIRRORS.items()):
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
