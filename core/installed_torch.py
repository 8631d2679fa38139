"""What the installed torch was built for, and whether it can use a card. Importing torch would take seconds."""

import importlib.util
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from llama_wizard.hardware import Gpu
from llama_wizard.installation import torch_builds

_PLATFORM_NAMES = {"cpu": "the CPU only", "cuda": "NVIDIA cards", "rocm": "AMD cards"}


@dataclass(frozen=True)
class InstalledTorch:
    """The facts in torch's version file."""

    release: str
    build: str  # empty for a torch that PyTorch did not build, and on macOS
    platform: str  # cpu, cuda or rocm
    cuda: tuple[int, int] | None

    @classmethod
    def read(cls, package: Path) -> "InstalledTorch | None":
        """`package` is torch's folder."""
        file = package / "version.py"
        if not file.is_file():
            return None
        facts = dict(re.findall(r"(?m)^(\w+)[^=\n]*= *['\"]([^'\"]*)", file.read_text("utf-8")))
        release, _, build = facts.get("__version__", "").partition("+")
        cuda = re.match(r"(\d+)\.(\d+)", facts.get("cuda", ""))
        platform = "rocm" if facts.get("hip") else "cuda" if cuda else "cpu"
        return cls(release, build, platform, (int(cuda[1]), int(cuda[2])) if cuda else None)

    def why_not(self, gpu: Gpu) -> str | None:
        """Why it can't use this card, or None if it can."""
        if gpu.platform == "mps":  # macOS has one build, which serves its GPU too
            return None
        subject = f"The installed torch {self.release} is built for"
        if gpu.platform != self.platform:
            return f"{subject} {_PLATFORM_NAMES[self.platform]}, so it can't use {gpu.name}."
        is_official = torch_builds.cuda_version(self.build) is not None
        if self.cuda and (fault := torch_builds.cuda_fault(self.cuda, gpu, is_official)):
            return f"{subject} CUDA {self.cuda[0]}.{self.cuda[1]}, and {fault}."
        return None


def find() -> InstalledTorch | None:
    """The torch that `import torch` would load."""
    spec = importlib.util.find_spec("torch")
    return InstalledTorch.read(Path(spec.origin).parent) if spec and spec.origin else None


def _reinstall_command(release: str, build: str) -> str:
    if importlib.util.find_spec("pip"):
        install = [sys.executable, "-m", "pip", "install", "--force-reinstall"]
    else:  # uv makes its environments without pip
        install = ["uv", "pip", "install", "--python", sys.executable, "--reinstall-package", "torch"]
    # With <=, the index gives its last release where that build has since been discontinued.
    return shlex.join([*install, f"torch<={release}", "--index-url", torch_builds.index_url(build)])


def card_fault(gpu: Gpu) -> tuple[str, str] | None:
    """Why the installed torch can't use this card, and the fix, as two sentences. None if it can, or is absent."""
    torch = find()
    if not torch or not (cause := torch.why_not(gpu)):
        return None
    if torch_builds.is_for_display(gpu):
        return cause, "That card is too old or too small to be of use, so choose `--device cpu`."
    if build := torch_builds.best_build(torch_builds.USUAL_BUILDS, [gpu]):
        return cause, f"Run `{_reinstall_command(torch.release, build)}`."
    return cause, "Update the NVIDIA driver to version 580 or newer, then run `llama doctor`."
