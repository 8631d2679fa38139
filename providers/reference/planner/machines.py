"""The machines that `--hardware` can describe."""

import functools
import re
from importlib import resources
from typing import Any

from llama_wizard.errors import BadInputError
from llama_wizard.hardware import Gpu
from llama_wizard.providers.reference.kernels.machine import Machine
from llama_wizard.suggest import advise

_SPEC = re.compile(r"(?:([1-9]\d{0,2})x)?([a-z][a-z0-9]*?)(?::(\d{1,6}(?:\.\d{1,3})?)([mgt])(?:i?b)?)?", re.ASCII)
_MAKERS = re.compile(r"nvidia|geforce|tesla|amd|instinct")
_UNITS = {"m": 2**20, "g": 2**30, "t": 2**40}
_DRIVER_SHARE = 0.02  # the share of a card's memory that its driver keeps
_TYPICAL_CORES, _TYPICAL_KERNEL = 8, "avx2"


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
