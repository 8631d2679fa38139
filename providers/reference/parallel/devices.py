"""Where each rank runs."""

import torch

from llama_wizard.providers.reference.model.link import require_support
from llama_wizard.providers.reference.model.shares import rank_cards


def rank_devices(first: str, size: int) -> list[torch.device]:
    """A card for each, counted from the device `first`, or else the CPU for all."""
    device = torch.device(first)
    devices = [device] * size
    if device.type == "cuda":
        devices = [torch.device("cuda", card) for card in rank_cards(device.index, size, torch.cuda.device_count())]
    require_support(device)
    return devices
