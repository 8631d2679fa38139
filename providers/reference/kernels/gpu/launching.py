"""How a Triton kernel is started, and how many can be compiled at once before any is."""

import contextvars
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton

from llama_wizard.providers.reference.kernels.gpu.triton_kernels import OPTIONS

_only_compiles = contextvars.ContextVar("only_compiles", default=False)


def launcher(kernel: Any, *grid: int) -> Callable[..., object]:
    """As `kernel[grid]`, with the options that all our kernels share."""
    return functools.partial(kernel.run, grid=grid, warmup=_only_compiles.get(), **OPTIONS)


def compile_side_by_side(launches: Callable[[], object], threads: int) -> None:
    """Compiles every kernel that `launches` would start, and starts none, so their results are unwritten memory.

    A kernel that fails to compile raises its error when it is really launched.
    """

    def compile_all() -> None:
        _only_compiles.set(True)
        with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            launches()

    contextvars.copy_context().run(compile_all)  # Triton's mode is a context variable too, so both end with the call
