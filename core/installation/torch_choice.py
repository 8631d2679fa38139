"""Chooses the torch to install, by asking the indexes which builds of a release exist."""

import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llama_wizard import hardware
from llama_wizard.errors import MachineError, UserError
from llama_wizard.hardware import Gpu
from llama_wizard.installation.systems import require_disk
from llama_wizard.installation.torch_builds import CPU, DEFAULT, INDEX_VARIABLE, best_build, index_url, is_for_display
from llama_wizard.units import format_bytes

AUTO = "auto"

_GIB = 2**30
# Estimates for torch and its libraries: the download, and the disk that a whole environment takes while installing.
_CPU_BYTES = (_GIB // 5, 2 * _GIB)
_CUDA_BYTES = (3 * _GIB, 10 * _GIB)
_ROCM_BYTES = (6 * _GIB, 24 * _GIB)
_ANY_NVIDIA_CARD = Gpu("an NVIDIA card", (8, 0), 0)
_ASKING_SECONDS = 120


@dataclass(frozen=True)
class Target:
    """The system and Python that will run the torch."""

    system: str = sys.platform
    python: str = "{}.{}".format(*sys.version_info)

    def pip_options(self) -> list[str]:
        options = ["--python-version", self.python]
        if self.system != sys.platform:  # a Linux image, built on a Mac
            processor = {"arm64": "aarch64", "AMD64": "x86_64"}.get(platform.machine(), platform.machine())
            options += [f"--platform=manylinux_2_{glibc}_{processor}" for glibc in range(17, 42)]
        return options


@dataclass(frozen=True)
class TorchChoice:
    """One build of one release, and where to get it."""

    release: str
    build: str
    system: str = sys.platform
    index: str | None = None  # None where pip's own settings offer it
    note: str = ""  # why this is not the build that suits the machine
    is_plain: bool = False  # only the wheel with no build in its version will do, though pip would prefer one with

    @property
    def version(self) -> str:
        return self.release if self.build == DEFAULT else f"{self.release}+{self.build}"

    @property
    def requirement(self) -> str:
        return f"torch{'===' if self.is_plain else '=='}{self.version}"

    @property
    def index_options(self) -> list[str]:
        """For every install into the environment: ROCm's Triton, for one, is nowhere else."""
        return ["--extra-index-url", self.index] if self.index else []

    @property
    def _sizes(self) -> tuple[int, int]:
        if self.build == CPU or (self.build == DEFAULT and self.system != "linux"):
            return _CPU_BYTES
        return _ROCM_BYTES if self.build.startswith("rocm") else _CUDA_BYTES

    @property
    def disk_bytes(self) -> int:
        return self._sizes[1]

    def announcement(self) -> str:
        return f"torch {self.version} is a download of about {format_bytes(self._sizes[0])}, unless it is on disk."

    def require_room_to_download(self) -> None:
        """Pip downloads into the temporary folder, which is often a small disk of its own."""
        require_disk(Path(tempfile.gettempdir()), self._sizes[0], "Point TMPDIR at a larger disk.")

    def verify(self, installed: str | None) -> None:
        any_build_will_do = self.build == DEFAULT and not self.is_plain
        if installed and self.version == (installed.partition("+")[0] if any_build_will_do else installed):
            return
        raise UserError(
            f"torch {self.version} was chosen, but {installed or 'none'} was installed.",
            "Look for another torch in `packages`, or in the installer's constraints and overrides.",
        )


def pip_command(*arguments: str) -> subprocess.CompletedProcess[str] | None:
    """Runs whichever pip there is, since uv and pipx install us without one. None if there is none, or it hangs."""
    pythons = (sys.executable, getattr(sys, "_base_executable", sys.executable))
    programs = filter(None, map(shutil.which, ("pip3", "pip")))
    for pip in (*([python, "-m", "pip"] for python in pythons), *([program] for program in programs)):
        try:
            answer = subprocess.run(
                [*pip, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_ASKING_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired):
            return None
        if "No module named pip" not in answer.stderr:
            return answer
    return None


def offered_versions(target: Target, index: str | None = None) -> list[str]:
    """The versions of torch that have a wheel for the target, newest first. Empty if the index is unreachable.

    Pip does the asking, so the user's mirrors, folders of wheels, proxy and certificates all apply.
    """
    options = ["--no-input", "--disable-pip-version-check", "--retries=1", "--timeout=15", *target.pip_options()]
    answer = pip_command("index", "versions", "torch", *options, *(["--index-url", index] if index else []))
    listed = re.search(r"Available versions: (.*)", answer.stdout if answer else "")
    return listed[1].strip().split(", ") if listed else []


def cards_to_serve(device: str, takes_display_cards: bool = False) -> list[Gpu]:
    """The cards that torch should be built for, all of one maker. Empty for the CPU."""
    found = [] if device == "cpu" else [gpu for gpu in hardware.gpus() if gpu.platform != "mps"]
    is_asked_for = device.startswith("cuda")
    cards = [gpu for gpu in found if not is_for_display(gpu)] or (found if is_asked_for or takes_display_cards else [])
    if not cards:
        return [_ANY_NVIDIA_CARD] if is_asked_for else []  # an export, for another machine
    return [gpu for gpu in cards if gpu.platform == cards[0].platform]


def no_build_error(release: str, cards: Sequence[Gpu], other_release: str | None = None) -> MachineError:
    older = f"take torch {other_release} with `packages: [torch=={other_release}]`, " if other_release else ""
    update = "Update the NVIDIA driver, " if cards[0].platform == "cuda" else "Choose another Python, "
    return MachineError(
        f"torch {release} has no build for {cards[0].name} with driver {cards[0].driver or 'unknown'}.",
        f"{update}{older}or use `--device cpu`.",
    )


def _builds_of(release: str, versions: Sequence[str]) -> list[str]:
    return [version.partition("+")[2] for version in versions if version.startswith(f"{release}+")]


def _without_pytorchs_index(release: str, cards: Sequence[Gpu], target: Target, own: Sequence[str]) -> TorchChoice:
    cause = f"PyTorch's index can't be reached, or lacks torch {release} ({INDEX_VARIABLE} can name a mirror)."
    wants_cuda = bool(cards) and cards[0].platform == "cuda"
    if CPU in _builds_of(release, own) and not (wants_cuda and release in own):
        return TorchChoice(release, CPU, target.system, note=f"{cause} Your own index's CPU build is taken instead.")
    note = f"{cause} PyPI's build is taken instead: it runs on the CPU, and on NVIDIA cards with a recent driver."
    return TorchChoice(release, DEFAULT, target.system, note=note, is_plain=release in own)


def choose(release: str, wanted: str, cards: Sequence[Gpu], target: Target) -> TorchChoice:
    """`wanted` is `auto`, `default` or a build. Pip's own settings are asked first, and PyTorch's index second."""
    if wanted == DEFAULT or target.system == "darwin":  # macOS has one build, for its CPU and its GPU
        return TorchChoice(release, DEFAULT, target.system)

    def pick(versions: Sequence[str], of_release: str = release) -> str | None:
        builds = _builds_of(of_release, versions)
        return best_build(builds, cards) if wanted == AUTO else wanted if wanted in builds else None

    own = offered_versions(target)
    if build := pick(own):
        return TorchChoice(release, build, target.system)
    # Pip lists the user's folders of wheels along with any index.
    theirs = [version for version in offered_versions(target, index_url()) if version not in own]
    if build := pick(theirs):
        return TorchChoice(release, build, target.system, index_url(build))
    existing = _builds_of(release, theirs)
    if wanted != AUTO and not theirs:  # the network may be back by the install, or the build be for another machine
        return TorchChoice(release, wanted, target.system, index_url(wanted))
    if wanted != AUTO:
        raise MachineError(
            f"torch {release} has no {wanted} build for Python {target.python} on this system.",
            f"Set `torch` in `environment` to one of: {', '.join([AUTO, *sorted(existing)])}.",
        )
    if existing and cards:
        releases = (version.partition("+")[0] for version in theirs)
        raise no_build_error(release, cards, next((other for other in releases if pick(theirs, other)), None))
    if own and release not in own and not _builds_of(release, own):
        raise MachineError(
            f"No index that answered has a wheel of torch {release} for Python {target.python} on this system.",
            "Use one of the systems and Pythons that the README lists.",
        )
    return _without_pytorchs_index(release, cards, target, own)
