"""Which of torch's builds can run which card. A build is named as in torch's version: cpu, cu130 or rocm7.2."""

import os
import re
from collections.abc import Collection, Sequence

from llama_wizard.errors import BadInputError
from llama_wizard.hardware import Gpu

INDEX_VARIABLE = "LLAMA_WIZARD_TORCH_INDEX"
CPU = "cpu"
DEFAULT = "default"  # whatever the user's index has under the plain version

# One build for each generation of drivers and cards. They stand in where the index can't be asked.
USUAL_BUILDS = ("cu130", "cu126", "cu128", "rocm7.2")

_OLDEST_CUDA_CARD = (5, 0)
_FIRST_DRIVERS = {13: 580, 12: 525, 11: 450}  # for each major version of CUDA
# What ROCm's wheels have kernels for, apart from laptops' built-in graphics, which share the CPU's slow memory.
_ROCM_TARGETS = re.compile(r"gfx(90[068a]|9[45]\w|1030|110[012]|1151|1[2-9]\w\w)")
_DISPLAY_CARD_BYTES = 6 * 2**30


def index_url(build: str = "") -> str:
    """PyTorch's index for one build, or the one that lists them all."""
    root = os.environ.get(INDEX_VARIABLE) or "https://download.pytorch.org/whl"
    # The address goes into commands and exported files, so it may hold no login.
    if not re.fullmatch(r"https?://[\w.:/%~+\[\]-]+", root):
        raise BadInputError(
            f"{INDEX_VARIABLE} is not a plain http or https address.",
            "Give one such as https://mirror.example/whl, and keep any login in ~/.netrc.",
        )
    return f"{root.rstrip('/')}/{build}".rstrip("/")


def cuda_version(build: str) -> tuple[int, int] | None:
    match = re.fullmatch(r"cu(\d+)(\d)", build)
    return (int(match[1]), int(match[2])) if match else None


def _driver_cuda(gpu: Gpu) -> int | None:
    """The newest major version of CUDA that the card's driver runs. None for a card that is only described."""
    if gpu.driver_cuda:
        return gpu.driver_cuda
    number = gpu.driver.partition(".")[0]
    if not number.isdigit():
        return None
    return max((major for major, first in _FIRST_DRIVERS.items() if int(number) >= first), default=10)


def cuda_fault(cuda: tuple[int, int], gpu: Gpu, is_official: bool = True) -> str | None:
    """Why a torch built with this version of CUDA can't use an NVIDIA card, as the end of a sentence."""
    if (newest := _driver_cuda(gpu)) and cuda[0] > newest:
        return f"the driver of {gpu.name} runs only CUDA {newest}"
    # CUDA 13 dropped the cards before Turing. PyTorch's own wheels did so from 12.8, which added Blackwell.
    oldest = (7, 5) if cuda >= ((12, 8) if is_official else (13, 0)) else _OLDEST_CUDA_CARD
    if gpu.capability < oldest or (cuda < (12, 8) and gpu.capability >= (10, 0)):
        return f"has no kernels for {gpu.name} (compute capability {gpu.capability[0]}.{gpu.capability[1]})"
    return None


def is_for_display(gpu: Gpu) -> bool:
    """Whether this is built-in graphics, or a card too old or small to be worth a GPU build of torch."""
    if gpu.platform == "rocm":
        is_target = not gpu.architecture or _ROCM_TARGETS.fullmatch(gpu.architecture)
        return not is_target or max(gpu.total_bytes, gpu.free_bytes) <= _DISPLAY_CARD_BYTES
    return gpu.platform == "cuda" and gpu.capability < _OLDEST_CUDA_CARD


def best_build(builds: Collection[str], cards: Sequence[Gpu]) -> str | None:
    """The one of `builds` to take for these cards, which are all of one maker. With no cards, that is `cpu`."""
    if not cards:
        return CPU if CPU in builds else None
    if cards[0].platform == "rocm":
        versions = {build: re.findall(r"\d+", build) for build in builds if build.startswith("rocm")}
        return max(versions, key=lambda build: [int(part) for part in versions[build]], default=None)
    running = {
        build: cuda
        for build in builds
        if (cuda := cuda_version(build)) and not any(cuda_fault(cuda, card) for card in cards)
    }
    # The newest major version, at its oldest minor version: that one suits every driver of its generation.
    return max(running, key=lambda build: (running[build][0], -running[build][1]), default=None)
