"""Which of torch's builds suits this machine. PyPI's is several GB of CUDA, for the newest drivers only."""

import sys
from contextlib import suppress
from importlib import metadata

from llama_wizard import hardware
from llama_wizard.errors import MachineError

INDEX = "https://download.pytorch.org/whl"
DEFAULT = "default"  # whatever the user's index has under the plain version

_OLDEST_CARD_FOR_CUDA_13 = (7, 5)
_NEWEST_CARD_FOR_CUDA_12 = (9, 0)


def _driver_cuda() -> int:
    """The newest major version of CUDA that the driver runs."""
    import pynvml

    pynvml.nvmlInit()
    try:
        return int(pynvml.nvmlSystemGetCudaDriverVersion()) // 1000
    finally:
        pynvml.nvmlShutdown()


def _running_rocm() -> str:
    """Each release of torch is built for other versions of ROCm, so only the running one is known to exist."""
    with suppress(metadata.PackageNotFoundError):
        if (build := metadata.version("torch").partition("+")[2]).startswith("rocm"):
            return build
    raise MachineError(
        "This machine has an AMD GPU, and the running torch does not say which ROCm build suits it.",
        "Name one in environment.torch, such as rocm7.2, or use `--device cpu`.",
    )


def choose(wanted: str, device: str, platform: str = sys.platform) -> str:
    """`platform` is the environment's, which for an image is Linux."""
    if platform == "darwin":  # one build serves its CPU and its GPU
        return DEFAULT
    if wanted != "auto":
        return wanted
    gpus = [] if device == "cpu" else [gpu for gpu in hardware.gpus() if gpu.platform != "mps"]
    if not gpus:
        return "cu130" if device.startswith("cuda") else "cpu"
    if gpus[0].platform == "rocm":
        return _running_rocm()
    cuda, cards = _driver_cuda(), [gpu.capability for gpu in gpus]
    if cuda >= 13 and min(cards) >= _OLDEST_CARD_FOR_CUDA_13:
        return "cu130"
    if cuda >= 12 and max(cards) <= _NEWEST_CARD_FOR_CUDA_12:
        return "cu126"
    raise MachineError(
        f"torch has no build for {gpus[0].name} with a driver for CUDA {cuda}.",
        "Update the NVIDIA driver, use `--device cpu`, or name a build in environment.torch.",
    )
