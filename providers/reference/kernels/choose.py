"""Picks the device and its kernels, and says so whenever that is less than was asked for."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch

from llama_wizard import gpu_kernels, hardware
from llama_wizard.errors import MachineError
from llama_wizard.hub import Progress, ignore_progress
from llama_wizard.providers.reference.kernels import torch_linear
from llama_wizard.providers.reference.kernels.cpu import library
from llama_wizard.providers.reference.kernels.cpu.backend import NativeBackend
from llama_wizard.providers.reference.kernels.gpu.card import Card, describe
from llama_wizard.providers.reference.kernels.gpu.checks import KERNEL_VARIABLE, describe_error
from llama_wizard.providers.reference.kernels.interface import Backend
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.model.matrix import DTYPES
from llama_wizard.schemes import QUANTIZED_HEAD, FloatFormat, Scheme

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Choice:
    backend: Backend
    scheme: Scheme
    head: Scheme
    half: FloatFormat  # the 16-bit format for a KV cache


def _why_no_cuda(gpu: hardware.Gpu | None) -> tuple[str, str]:
    wanted = "ROCm" if gpu and gpu.platform == "rocm" else "CUDA"
    install = f"Install a {wanted} build of torch from https://pytorch.org/get-started/."
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is a CPU-only build", install
    if gpu is None:
        return "no GPU is visible", "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES. A container needs `--gpus all`."
    if (wanted == "ROCm") != bool(torch.version.hip):
        return f"torch {torch.__version__} is built for another maker's GPUs", install
    return (
        f"torch, built for {wanted} {torch.version.hip or torch.version.cuda}, can't start on driver {gpu.driver}",
        f"Update the driver, or install a build of torch for an older {wanted}.",
    )


def launch_fault(device: torch.device) -> str | None:
    """torch calls a card available even if it has no kernels for it."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return describe_error(error)
    return None


def choose_device(wanted: str, warn: Warn) -> torch.device:
    """`auto` passes over an Apple GPU, where we have only plain torch, for the NEON kernels."""
    if wanted == "cpu":
        return torch.device("cpu")
    if wanted == "mps":
        if not torch.backends.mps.is_available():
            raise MachineError("device is mps, but torch finds no Apple GPU.", "Use `--device cpu`.")
        return torch.device("mps")
    if torch.cuda.is_available():
        index, count = int(wanted.partition(":")[2] or 0), torch.cuda.device_count()
        if index >= count:
            raise MachineError(
                f"device is {wanted}, but only {count} GPU(s) are visible.",
                f"Choose cuda:0 to cuda:{count - 1}.",
            )
        if not (fault := launch_fault(torch.device("cuda", index))):
            return torch.device("cuda", index)
        name, cause = "GPU", f"torch can't run on that card ({fault})"
        fix = "Free its memory, or install a build of torch that supports it."
    else:
        gpu = next((gpu for gpu in hardware.gpus() if gpu.platform != "mps"), None)
        name, (cause, fix) = gpu.name if gpu else "", _why_no_cuda(gpu)
    if wanted != "auto":
        raise MachineError(f"device is {wanted}, but {cause}.", f"{fix} Or use `--device cpu`.")
    if name:
        warn(f"Running on the CPU, not on the {name}: {cause}. {fix}")
    return torch.device("cpu")


def choose_kernels(
    device: torch.device,
    scheme: Scheme,
    stored: FloatFormat,
    threads: int,
    warn: Warn,
    progress: Progress = ignore_progress,
) -> Choice:
    if device.type != "cpu":
        return gpu_kernels_for(Card(device, describe(device)), scheme, stored, warn, progress)
    if scheme.format != "fp32":
        if fault := library.load_fault():
            held = Scheme("fp16" if stored == "fp16" else "bf16") if scheme.is_quantized else scheme
            instead = f"weights are held in 16 bits ({held}), not in {scheme}, and " if scheme.is_quantized else ""
            warn(f"{fault}, so {instead}generation is several times slower. {library.HOW_TO_BUILD}")
            scheme = held
        else:
            head = QUANTIZED_HEAD if scheme.is_quantized else scheme
            return Choice(NativeBackend(library.choose_isa(), threads), scheme, head, "fp16")
    return Choice(TorchBackend(device), scheme, scheme, "fp16")


def triton_fault(card: Card) -> str | None:
    try:
        import triton

        with card.active():
            triton.runtime.driver.active.get_current_target()  # compiles its launcher, the first time
    except Exception as error:  # missing, or failing to build
        return describe_error(error)
    return None


def _wants_triton(card: Card, scheme: Scheme, warn: Warn) -> bool:
    wanted = os.environ.get(KERNEL_VARIABLE, "").strip().lower() or "triton"
    if wanted not in ("triton", "torch"):
        raise MachineError(f"{KERNEL_VARIABLE} is {wanted!r}.", "Set it to triton or torch, or unset it.")
    if wanted == "torch" or not gpu_kernels.suits_triton(card.gpu, scheme):
        return False
    if fault := triton_fault(card):
        warn(
            f"Triton can't run ({fault}), so the GPU uses plain torch, which is several times slower. "
            "Triton needs Linux, a C compiler and Python's headers: `apt install gcc python3-dev`."
        )
    return not fault


def gpu_kernels_for(
    card: Card, wanted: Scheme, stored: FloatFormat, warn: Warn, progress: Progress = ignore_progress
) -> Choice:
    scheme, plain, half = gpu_kernels.precisions(card.gpu, wanted, stored)
    if scheme != wanted:
        warn(f"The {card.gpu.name} has no {wanted}, so the weights are held in {scheme}.")
    if _wants_triton(card, scheme, warn):
        from llama_wizard.providers.reference.kernels.gpu.backend import TritonBackend

        return Choice(TritonBackend(card, DTYPES[half], warn, progress), scheme, plain, half)

    fp8_cores = card.gpu.has_fp8_cores and torch_linear.suits_fp8_cores(scheme)
    if fp8_cores and (fault := torch_linear.fp8_cores_fault(card.device, scheme)):
        warn(f"torch's FP8 product failed on this GPU ({fault}). Using the slower weight-only path.")
        fp8_cores = False
    return Choice(TorchBackend(card.device, DTYPES[plain.format], fp8_cores), scheme, plain, half)
