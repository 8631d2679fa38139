"""Asks torch whether a card really works. The driver's word, which the planner goes by, can't tell everything."""

import torch

from llama_wizard import hardware, installed_torch
from llama_wizard.errors import MachineError
from llama_wizard.providers.reference.kernels.gpu.card import describe
from llama_wizard.providers.reference.kernels.gpu.checks import describe_error
from llama_wizard.providers.reference.model.decision import Device


class UnusableCardError(MachineError):
    """The CPU would still do."""


def _why_no_cuda() -> tuple[str, str]:
    gpu = next((gpu for gpu in hardware.gpus() if gpu.platform != "mps"), None)
    if gpu is None and torch.backends.cuda.is_built():
        return "No GPU is visible.", "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES. A container needs `--gpus all`."
    if gpu is None:
        return f"No GPU is visible, and torch {torch.__version__} is a CPU-only build.", "Run `llama doctor`."
    return installed_torch.card_fault(gpu) or (
        f"torch {torch.__version__} can't start on driver {gpu.driver}.",
        "Update the driver, then run `llama doctor`.",
    )


def launch_fault(device: torch.device) -> str | None:
    """torch calls a card available even if it has no kernels for it."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return describe_error(error)
    return None


def try_card(wanted: str) -> Device:
    """`wanted` is any `device` setting but cpu."""
    if wanted == "mps":
        if not torch.backends.mps.is_available():
            raise UnusableCardError("torch finds no Apple GPU.", "It needs Apple silicon.")
        return Device("mps", describe(torch.device("mps")))
    if not torch.cuda.is_available():
        raise UnusableCardError(*_why_no_cuda())
    index, count = int(wanted.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise MachineError(
            f"device is {wanted}, but only {count} GPU(s) are visible.", f"Choose cuda:0 to cuda:{count - 1}."
        )
    device = torch.device("cuda", index)
    if fault := launch_fault(device):
        fix = "Free its memory, or install a build of torch that supports it."
        raise UnusableCardError(f"torch can't run on that card ({fault}).", fix)
    return Device(str(device), describe(device))


def triton_fault(device: Device) -> str | None:
    if device.name == "mps":  # Triton is never used there, so its absence is no fault
        return None
    try:
        import triton

        with torch.cuda.device(device.name):
            triton.runtime.driver.active.get_current_target()  # compiles its launcher, the first time
    except Exception as error:  # missing, or failing to build
        return describe_error(error)
    return None
