"""Where each rank runs."""

from collections.abc import Callable

import torch

from llama_wizard.providers.reference.kernels.choose import choose_device
from llama_wizard.providers.reference.model.link import require_support
from llama_wizard.providers.reference.model.shares import rank_cards


def rank_devices(wanted: str, size: int, warn: Callable[[str], None]) -> list[torch.device]:
    """A card for each, counted from the one that `wanted` names, or else the CPU for all."""
    first = choose_device(wanted, warn)
    if size == 1:
        return [first]
    if first.type == "cuda":
        devices = [torch.device("cuda", card) for card in rank_cards(first.index, size, torch.cuda.device_count())]
    else:
        devices = [first] * size
    require_support(first)
    return devices
