"""Makes the back end that a decision names. Each one is imported only when it is chosen."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from llama_wizard import gpu_kernels
from llama_wizard.hub import Progress, ignore_progress
from llama_wizard.providers.reference.kernels.interface import Backend
from llama_wizard.providers.reference.kernels.machine import kernel_names
from llama_wizard.providers.reference.model.decision import Decision

if TYPE_CHECKING:
    from llama_wizard.providers.reference.kernels.gpu.card import Card


def open_card(decision: Decision) -> "Card":
    import torch

    from llama_wizard.providers.reference.kernels.gpu.card import Card

    assert decision.device.gpu is not None
    return Card(torch.device(decision.device.name), decision.device.gpu)


def _gpu_backend(decision: Decision, warn: Callable[[str], None], progress: Progress) -> Backend:
    from llama_wizard.providers.reference.kernels import torch_linear
    from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
    from llama_wizard.providers.reference.model.matrix import DTYPES

    card = open_card(decision)
    if decision.backend == "triton":
        from llama_wizard.providers.reference.kernels.gpu.backend import TritonBackend

        return TritonBackend(card, DTYPES[decision.half], warn, progress)
    fp8_cores = gpu_kernels.TORCH_FP8_CORES in kernel_names(decision)
    if fp8_cores and (fault := torch_linear.fp8_cores_fault(card.device, decision.scheme)):
        warn(f"torch's FP8 product failed on this GPU ({fault}). Using the slower weight-only path.")
        fp8_cores = False
    return TorchBackend(card.device, DTYPES[decision.head.format], fp8_cores)


def make_backend(
    decision: Decision, threads: int, warn: Callable[[str], None], progress: Progress = ignore_progress
) -> Backend:
    if decision.device.gpu:
        return _gpu_backend(decision, warn, progress)
    if decision.device.isa and decision.backend == "native":
        from llama_wizard.providers.reference.kernels.cpu.backend import NativeBackend

        return NativeBackend(decision.device.isa, threads)
    from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend

    return TorchBackend("cpu")
