"""Picks the device and its kernels, and says so whenever that is less than was asked for."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from llama_wizard import hardware
from llama_wizard.errors import MachineError
from llama_wizard.providers.reference.kernels import torch_linear
from llama_wizard.providers.reference.kernels.cpu import library
from llama_wizard.providers.reference.kernels.cpu.backend import NativeBackend
from llama_wizard.providers.reference.kernels.interface import Backend
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.quantize import DTYPES
from llama_wizard.schemes import QUANTIZED_HEAD, FloatFormat, Scheme

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Choice:
    backend: Backend
    scheme: Scheme
    head: Scheme
    half: FloatFormat  # the 16-bit format for a KV cache


def _why_no_cuda(gpus: list[hardware.Gpu]) -> tuple[str, str]:
    if not torch.backends.cuda.is_built():
        return (
            f"torch {torch.__version__} is a CPU-only build",
            "Install a CUDA build of torch from https://pytorch.org/get-started/.",
        )
    if gpus:
        return (
            f"torch, built for CUDA {torch.version.cuda}, can't start on this driver",
            "Update the NVIDIA driver, or install a build of torch for an older CUDA.",
        )
    return "no GPU is visible", "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES. A container needs `--gpus all`."


def launch_fault(device: torch.device) -> str | None:
    """torch calls a card available even if it has no kernels for it."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return f"torch can't run on it ({str(error).splitlines()[0]})"
    return None


def choose_device(wanted: str, warn: Warn) -> torch.device:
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
    else:
        fault = None
    gpus = hardware.nvidia_gpus()
    cause, fix = (fault, "Install a build of torch that supports this card.") if fault else _why_no_cuda(gpus)
    if wanted != "auto":
        raise MachineError(f"device is {wanted}, but {cause}.", f"{fix} Or use `--device cpu`.")
    if gpus or fault:
        warn(f"Running on the CPU, not on the {gpus[0].name if gpus else 'GPU'}: {cause}. {fix}")
    return torch.device("cpu")


def choose_kernels(device: torch.device, scheme: Scheme, stored: FloatFormat, threads: int, warn: Warn) -> Choice:
    if device.type != "cpu":
        return _gpu_kernels(device, scheme, stored, warn)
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


def _gpu_kernels(device: torch.device, scheme: Scheme, stored: FloatFormat, warn: Warn) -> Choice:
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    # A model trained in fp16 can depend on its extra precision, and cards before Ampere lack bf16.
    half: FloatFormat = "bf16" if stored != "fp16" and capability >= (8, 0) else "fp16"
    if scheme.format in ("bf16", "fp16"):
        half = scheme.format
    fp8_cores = capability >= (8, 9) and torch_linear.suits_fp8_cores(scheme)
    if fp8_cores and (fault := torch_linear.fp8_cores_fault(device, scheme)):
        warn(f"torch's FP8 product failed on this GPU ({fault}). Using the slower weight-only path.")
        fp8_cores = False
    plain = Scheme(half) if scheme.is_quantized else scheme
    return Choice(TorchBackend(device, DTYPES[plain.format], fp8_cores), scheme, plain, half)
