"""The machine to plan for: this one, or one that `--hardware` describes."""

import functools
import importlib.util
import re
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from llama_wizard import hardware
from llama_wizard.errors import BadInputError, MachineError
from llama_wizard.hardware import Gpu
from llama_wizard.providers.reference.kernels.cpu import library
from llama_wizard.providers.reference.model.shares import rank_cards
from llama_wizard.suggest import advise

_SPEC = re.compile(r"(?:([1-9]\d{0,2})x)?([a-z][a-z0-9]*?)(?::(\d{1,6}(?:\.\d{1,3})?)([mgt])(?:i?b)?)?", re.ASCII)
_MAKERS = re.compile(r"nvidia|geforce|tesla|amd|instinct")
_UNITS = {"m": 2**20, "g": 2**30, "t": 2**40}
_DRIVER_SHARE = 0.02  # of a card's memory, which is never free
_TYPICAL_CORES, _TYPICAL_KERNEL = 8, "avx2"


@dataclass(frozen=True)
class Machine:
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
    """cuda, rocm or cpu, read from torch's version file."""
    found = importlib.util.find_spec("torch")
    if found is None or found.origin is None or not (file := Path(found.origin).with_name("version.py")).exists():
        return None
    built_for = re.findall(r"(?m)^(cuda|hip)\b[^=\n]*= *['\"]", file.read_text("utf-8"))
    return "rocm" if "hip" in built_for else "cuda" if built_for else "cpu"


def this_machine(uses_our_torch: bool = True) -> Machine:
    """An environment that we build gets a torch that suits the cards, whatever ours is."""
    return Machine(
        None,
        hardware.available_memory(),
        hardware.usable_threads(),
        None if library.load_fault() else library.choose_isa(),
        tuple(hardware.gpus()),
        installed_torch_platform() if uses_our_torch else None,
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


def bandwidth_of(gpu: Gpu) -> float | None:
    """Bytes a second, if it is a card that we know. A laptop's card has a desktop one's name, and is slower."""

    def words(name: str) -> set[str]:
        return set(re.findall(r"[a-z0-9]+", _MAKERS.sub("", name.lower())))

    known = [card for card in _cards().values() if words(card["name"]) <= words(gpu.name)]
    if not known or "laptop" in words(gpu.name):
        return None
    return float(max(known, key=lambda card: len(words(card["name"])))["bandwidth"]) * 1e9
