"""Cards to pretend to be, and a simulation of one on the CPU, where Triton's interpreter runs the kernels."""

import contextlib
import functools
import importlib.util
import os
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from llama_wizard.ggml_types import BY_NAME
from llama_wizard.hardware import Gpu
from llama_wizard.memory import ceil_div
from llama_wizard.providers.reference.kernels.gpu.card import Card, describe
from llama_wizard.providers.reference.model.matrix import Matrix, quantize
from support.ggml import random_ggml_matrix

T4 = Gpu("Tesla T4", (7, 5), 2**34, driver="470.57")
A100 = Gpu("A100", (8, 0), 2**36)
RTX3090 = Gpu("RTX 3090", (8, 6), 2**34)
RTX4090 = Gpu("RTX 4090", (8, 9), 2**34)
H100 = Gpu("H100", (9, 0), 2**36)
RTX5090 = Gpu("RTX 5090", (12, 0), 2**35)
MI300 = Gpu("MI300X", (9, 4), 2**37, platform="rocm")

aten = torch.ops.aten


class _Capture(TorchDispatchMode):
    """As in a CUDA graph, a replay repeats the recorded work on the same memory, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.work = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation.overloadpacket not in (aten.item, aten._local_scalar_dense), "A capture can't read the card."
        options = options or {}
        # Nothing has been computed yet, so an index holds no meaningful value.
        shaped = (*arguments[:2], arguments[2] * 0) if operation is aten.index_select.default else arguments
        result = operation(*shaped, **options)

        def repeat():
            again = operation(*arguments, **options)
            if operation is aten.new_empty.default:
                result.view(torch.uint8).fill_(255)  # NaN in every format: memory is shared among graphs
            elif torch.is_tensor(again) and again.data_ptr() != result.data_ptr():
                result.copy_(again)

        self.work.append(repeat)
        return result


@functools.cache
def _offer_float32_products():
    """torch has this form of its product, from 16 bits to float32, only on a card."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm.dtype", lambda left, right, dtype: left.to(dtype) @ right.to(dtype), "CPU")
    return library


class SimulatedCard(Card):
    processors = 4
    compiler_threads = 1

    def __init__(self, gpu=H100):
        super().__init__(torch.device("cpu"), gpu)
        _offer_float32_products()
        self.timings = self.replays = 0
        if os.environ.get("TRITON_INTERPRET") and importlib.util.find_spec("triton"):
            from support.interpreter import hasten

            hasten()

    def active(self):
        return contextlib.nullcontext()

    def upload(self, source, target=None):
        return source.clone() if target is None else target.copy_(source)

    def seconds(self, launch):
        """Makes the last tile the fastest, since the interpreter is quickest with large ones."""
        self.timings += 1
        return 1 / self.timings

    def warm_up(self, launch):
        """Left out, since the interpreter is slow and has no memory to set aside."""

    @contextlib.contextmanager
    def capturing(self):
        from triton.runtime.interpreter import InterpretedFunction

        capture, run = _Capture(), InterpretedFunction.run

        def record(*arguments, **options):
            capture.work.append(lambda: run(*arguments, **options))

        def replay():
            self.replays += 1
            for work in capture.work:
                work()

        with mock.patch.object(InterpretedFunction, "run", record), capture:
            yield replay


def real_or_simulated(gpu=H100):
    if not torch.cuda.is_available():
        return SimulatedCard(gpu)
    return Card(torch.device("cuda", 0), describe(torch.device("cuda", 0)))


def random_matrix(values, scheme):
    """`values` in that scheme. Nothing quantizes to e2m1 or to GGUF's own types, so those get random codes."""
    if scheme.superblock or scheme.has_offsets:
        return random_ggml_matrix(next(name for name in BY_NAME if BY_NAME[name].scheme == scheme), *values.shape)
    if scheme.format != "e2m1":
        return quantize(values, scheme)
    rows, columns = values.shape
    scales = torch.rand(rows, ceil_div(columns, scheme.group_size)) * values.std()
    return Matrix(scheme, torch.randint(16, values.shape, dtype=torch.int8), scales.bfloat16().float())
