"""A machine's devices, and which of them a `device` setting means. The planner and the engine both ask here."""

import importlib.util
import os
from dataclasses import dataclass, replace

from llama_wizard import gpu_kernels, hardware, installed_torch
from llama_wizard.errors import MachineError
from llama_wizard.gpu_kernels import KERNEL_VARIABLE
from llama_wizard.hardware import Gpu
from llama_wizard.installation.torch_builds import is_for_display
from llama_wizard.providers.reference.kernels.cpu import library, matrices
from llama_wizard.providers.reference.model.decision import Decision, Device
from llama_wizard.providers.reference.model.shares import rank_cards

TRITON_NEEDS = "Triton needs Linux, a C compiler and Python's headers: `apt install gcc python3-dev`."


def wants_triton() -> bool:
    wanted = os.environ.get(KERNEL_VARIABLE, "").strip().lower() or "triton"
    if wanted not in ("triton", "torch"):
        raise MachineError(f"{KERNEL_VARIABLE} is {wanted!r}.", "Set it to triton or torch, or unset it.")
    return wanted == "triton"


def cpu_device(isa: str | None, notes: tuple[str, ...] = ()) -> Device:
    fault = None if isa else library.load_fault() or "The C kernels are unavailable"
    return Device("cpu", isa=isa, kernel_fault=fault, kernel_fix=library.HOW_TO_BUILD, notes=notes)


def _own_isa() -> str | None:
    return None if library.load_fault() else library.choose_isa()


def this_cpu(notes: tuple[str, ...] = ()) -> Device:
    return cpu_device(_own_isa(), notes)


@dataclass(frozen=True)
class Machine:
    """The processor, memory and cards that a plan is made for."""

    name: str | None  # None for this one
    free_memory: int | None  # None for the host of a described card
    threads: int
    cpu_kernel: str | None  # None without the C kernels
    gpus: tuple[Gpu, ...] = ()
    torch_platform: str | None = None  # what the installed torch was built for, if it is the one that will run
    faults: tuple[tuple[str, str] | None, ...] = ()  # for each card, why that torch can't use it, and the fix

    def fault_of(self, index: int) -> tuple[str, str] | None:
        return self.faults[index] if self.torch_platform and self.faults else None

    def usable_gpus(self) -> list[Gpu]:
        return [gpu for index, gpu in enumerate(self.gpus) if not self.fault_of(index)]

    def _card(self, name: str, gpu: Gpu) -> Device:
        if not wants_triton():
            return Device(name, gpu, has_triton=False)
        if self.torch_platform and not importlib.util.find_spec("triton"):
            return Device(name, gpu, has_triton=False, kernel_fault="Triton is not installed", kernel_fix=TRITON_NEEDS)
        return Device(name, gpu)

    def device_for(self, wanted: str) -> Device:
        """`auto` takes the first card if torch can use it. It passes over an Apple GPU for the faster NEON kernels."""
        kind, _, number = wanted.partition(":")
        cards = [at for at, gpu in enumerate(self.gpus) if (gpu.platform == "mps") == (kind == "mps")]
        # torch numbers only the cards of the maker that it was built for.
        cards = [at for at in cards if self.gpus[at].platform == self.torch_platform] or cards
        if kind == "cpu" or (kind == "auto" and not cards):
            return cpu_device(self.cpu_kernel)
        if (index := int(number or 0)) >= len(cards):
            raise MachineError(
                f"device is {wanted}, but {self.name or 'this machine'} has no such GPU.",
                "Use `--device auto`. `llama doctor` shows what was found.",
            )
        gpu = self.gpus[cards[index]]
        if not (fault := self.fault_of(cards[index])):
            return self._card("mps" if kind == "mps" else f"cuda:{index}", gpu)
        cause, fix = fault
        if kind != "auto":
            raise MachineError(f"device is {wanted}. {cause}", f"{fix} Or use `--device cpu`.")
        note = f"Running on the CPU, not on the {gpu.name}. {cause} {fix}"
        return cpu_device(self.cpu_kernel, () if is_for_display(gpu) else (note,))

    def rank_devices(self, wanted: str, size: int) -> list[Device]:
        """A CUDA card for each rank, counted from the one that `wanted` names, or else the same device for all."""
        first = self.device_for(wanted)
        if not first.name.startswith("cuda:") or size == 1:
            return [first] * size
        visible = sum(first.gpu is not None and gpu.platform == first.gpu.platform for gpu in self.gpus)
        return [
            self.device_for(f"cuda:{at}") for at in rank_cards(int(first.name.removeprefix("cuda:")), size, visible)
        ]


def installed_torch_platform() -> str | None:
    """cuda, rocm or cpu. None without torch."""
    torch = installed_torch.find()
    return torch.platform if torch else None


def this_machine(uses_our_torch: bool = True) -> Machine:
    """Pass False for an environment that we build: it gets a torch of its own, for any card that is worth one."""
    # Whoever has installed ROCm's torch has chosen to use even a small AMD card, and builds follow that choice.
    skips_display_cards = not uses_our_torch and installed_torch_platform() != "rocm"
    gpus = tuple(gpu for gpu in hardware.gpus() if not (skips_display_cards and is_for_display(gpu)))
    machine = Machine(None, hardware.available_memory(), hardware.usable_threads(), _own_isa(), gpus)
    if not uses_our_torch:
        return machine
    return replace(
        machine, torch_platform=installed_torch_platform(), faults=tuple(map(installed_torch.card_fault, gpus))
    )


def find_device(wanted: str) -> Device:
    """The device to run on here. torch is loaded only to try a card, and has the last word on it."""
    if wanted == "cpu":
        return this_cpu()
    if wanted == "auto" and not (device := this_machine().device_for(wanted)).gpu:
        return device
    from llama_wizard.providers.reference.kernels import probe

    try:
        device = probe.try_card(wanted)
    except probe.UnusableCardError as error:
        if wanted != "auto":
            raise MachineError(f"device is {wanted}. {error.problem}", f"{error.fix} Or use `--device cpu`.") from error
        return this_cpu((f"Running on the CPU, not on the GPU. {error}",))
    if not wants_triton():
        return replace(device, has_triton=False)
    if fault := probe.triton_fault(device):
        return replace(device, has_triton=False, kernel_fault=f"Triton can't run ({fault})", kernel_fix=TRITON_NEEDS)
    return device


def kernel_names(decision: Decision) -> tuple[str, str]:
    """The kernels to expect for decoding and for prefill. A card's self-check may still rule one out."""
    device = decision.device
    if device.gpu:
        return gpu_kernels.kernel_names(device.gpu, decision.scheme, decision.backend == "triton")
    name = matrices.kernel_name(device.isa, decision.scheme) if device.isa and decision.backend == "native" else "torch"
    return name, name
