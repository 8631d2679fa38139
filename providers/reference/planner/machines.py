"""The machine to plan for: this one, or one that `--hardware` describes."""

import functools
import re
from dataclasses import dataclass
from importlib import resources
from typing import Any

from llama_wizard import hardware, installed_torch
from llama_wizard.errors import BadInputError, MachineError
from llama_wizard.hardware import Gpu
from llama_wizard.installation.torch_builds import is_for_display
from llama_wizard.providers.reference.kernels.cpu import library
from llama_wizard.providers.reference.model.shares import rank_cards
from llama_wizard.suggest import advise

_SPEC = re.compile(r"(?:([1-9]\d{0,2})x)?([a-z][a-z0-9]*?)(?::(\d{1,6}(?:\.\d{1,3})?)([mgt])(?:i?b)?)?", re.ASCII)
_MAKERS = re.compile(r"nvidia|geforce|tesla|amd|instinct")
_UNITS = {"m": 2**20, "g": 2**30, "t": 2**40}
_DRIVER_SHARE = 0.02  # the share of a card's memory that its driver keeps
_TYPICAL_CORES, _TYPICAL_KERNEL = 8, "avx2"


@dataclass(frozen=True)
class Machine:
    """The processor, memory and cards that a plan is made for."""

    name: str | None  # None for this one
    free_memory: int | None  # None for the host of a described card
    threads: int
    cpu_kernel: str | None  # None without the C kernels
    gpus: tuple[Gpu, ...] = ()
    torch_platform: str | None = None  # what the installed torch was built for, if it is the one that will run

    def usable_gpus(self) -> list[Gpu]:
        return [gpu for gpu in self.gpus if gpu.platform == "mps" or self.torch_platform in (None, gpu.platform)]

    def find_gpu(self, device: str) -> tuple[str, Gpu] | None:
        """The card that the engine takes for a `device` setting, with its name as a device. None is the CPU."""
        kind, _, number = device.partition(":")
        cards = [gpu for gpu in self.usable_gpus() if (gpu.platform == "mps") == (kind == "mps")]
        if kind == "cpu" or (kind == "auto" and not cards):
            return None
        if (index := int(number or 0)) >= len(cards):
            raise MachineError(
                f"device is {device}, but {self.name or 'this machine'} has no such GPU that torch can use.",
                "Use `--device auto`. `llama doctor` shows what was found.",
            )
        return "mps" if kind == "mps" else f"cuda:{index}", cards[index]

    def rank_gpus(self, device: str, size: int) -> list[tuple[str, Gpu]]:
        """As `find_gpu`, for each rank of a model on CUDA cards. Empty for any other device."""
        name, _ = self.find_gpu(device) or ("cpu", None)
        if not name.startswith("cuda:"):
            return []
        cards = [gpu for gpu in self.usable_gpus() if gpu.platform != "mps"]
        return [(f"cuda:{at}", cards[at]) for at in rank_cards(int(name.removeprefix("cuda:")), size, len(cards))]


def installed_torch_platform() -> str | None:
    """cuda, rocm or cpu. None without torch."""
    torch = installed_torch.find()
    return torch.platform if torch else None


def this_machine(uses_our_torch: bool = True) -> Machine:
    """Pass False for an environment that we build: it gets a torch of its own, for any card that is worth one."""
    # Whoever has installed ROCm's torch has chosen to use even a small AMD card, and builds follow that choice.
    skips_display_cards = not uses_our_torch and installed_torch_platform() != "rocm"
    return Machine(
        name=None,
        free_memory=hardware.available_memory(),
        threads=hardware.usable_threads(),
        cpu_kernel=None if library.load_fault() else library.choose_isa(),
        gpus=tuple(gpu for gpu in hardware.gpus() if not (skips_display_cards and is_for_display(gpu))),
        torch_platform=installed_torch_platform() if uses_our_torch else None,
    )


@functools.cache
def _cards() -> dict[str, dict[str, Any]]:
    import yaml

    text = resources.files("llama_wizard.templates").joinpath("gpus.yaml").read_text()
    return dict(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))


def card_names() -> list[str]:
    return list(_cards())


def _spelling(text: str) -> str:
    return _MAKERS.sub("", re.sub(r"[-_\s]", "", text.lower())).replace("\N{MULTIPLICATION SIGN}", "x")


def read_hardware(written: str) -> Machine:
    """Reads `h100`, `RTX 4090`, `4xt4`, `a100:40gb` and `cpu:16gb`."""
    match = _SPEC.fullmatch(_spelling(written))
    count, kind, amount, unit = match.groups() if match else (None,) * 4
    size = int(float(amount) * _UNITS[unit]) if amount and unit else None
    if kind == "cpu" and size and not count:
        return Machine(written.strip(), size, _TYPICAL_CORES, _TYPICAL_KERNEL)
    cards = {_spelling(name): card for key, card in _cards().items() for name in (card["name"], key)}
    card = cards.get(f"{kind}{amount}{unit}b") or cards.get(kind or "")  # the 40 GB A100 is also a slower card
    if card is None or size == 0:
        raise BadInputError(
            f"{written!r} is not hardware that can be planned for.",
            f"{advise(kind or written, ['cpu:16gb', *_cards()])} A count goes first and a size last: 4xt4, a100:40gb.",
        )
    total = size or card["memory"] * 2**20
    major, minor = card["capability"]
    gpu = Gpu(card["name"], (major, minor), int(total * (1 - _DRIVER_SHARE)), total, "", card.get("platform", "cuda"))
    return Machine(written.strip(), None, _TYPICAL_CORES, _TYPICAL_KERNEL, (gpu,) * int(count or 1))


def _model_words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", _MAKERS.sub("", name.lower())))


def bandwidth_of(gpu: Gpu) -> float | None:
    """Bytes a second, or None for a card that we don't know. A variant (Ti, NVL, laptop) is a card of its own."""
    words = _model_words(gpu.name)

    def is_this_card(card: dict[str, Any]) -> bool:
        own = _model_words(card["name"])
        return own <= words <= own | _model_words(card.get("also", ""))

    return next((float(card["bandwidth"]) * 1e9 for card in _cards().values() if is_this_card(card)), None)
