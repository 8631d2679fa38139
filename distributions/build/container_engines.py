"""Docker and Podman: how each is called, and what it must have before a build may start."""

import json
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from llama_wizard.distributions import tools
from llama_wizard.errors import MachineError

CDI_FOLDERS = (Path("/etc/cdi"), Path("/var/run/cdi"))

_FIRST_DOCKER_WITHOUT_BUILDKIT = 23  # from this version on, the client leaves BuildKit to the buildx plug-in
_NVIDIA_HOOKS = ("nvidia-container-runtime-hook", "nvidia-cdi-hook")  # Docker's --gpus needs one of them
_GET_TOOLKIT = "Install it (https://docs.nvidia.com/datacenter/cloud-native/container-toolkit/)"


@dataclass(frozen=True)
class Engine:
    """The program, with the arguments that go before each of its commands."""

    command: list[str]
    is_podman: bool

    @classmethod
    def at(cls, program: str, *arguments: str) -> "Engine":
        # Podman may be installed under the name `docker`.
        return cls([program, *arguments], "podman" in tools.ask(program, "--version").stdout.lower())

    def ask(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return tools.ask(*self.command, *arguments)

    def perform(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return tools.perform(*self.command, *arguments)

    @cached_property
    def _info(self) -> dict[str, Any]:
        """The engine's description of itself. Empty if it gives none."""
        try:
            return dict(json.loads(self.ask("info", "--format", "{{json .}}").stdout))
        except (ValueError, TypeError):
            return {}

    @property
    def storage(self) -> Path | None:
        """Where images are kept. None if that is inside a virtual machine."""
        folder = self._info.get("store", {}).get("graphRoot") or self._info.get("DockerRootDir")
        return Path(folder) if folder and Path(folder).parent.is_dir() and not self._is_docker_desktop else None

    @property
    def _is_docker_desktop(self) -> bool:
        return "Docker Desktop" in self._info.get("OperatingSystem", "")

    @property
    def is_rootless_docker(self) -> bool:
        """There, root in a container is the user who runs the daemon, and every other id is a stranger."""
        return not self.is_podman and "name=rootless" in (self._info.get("SecurityOptions") or ())

    @property
    def remaps_users(self) -> bool:
        """With Docker's userns-remap, no id in a container is one of this machine's users."""
        return "name=userns" in (self._info.get("SecurityOptions") or ())

    def check_can_build(self) -> None:
        if self.is_podman:
            return
        if self._info.get("DockerRootDir", "").startswith("/var/snap/"):
            raise MachineError(
                "This Docker is a snap, which can't read hidden folders such as the model cache, "
                "or run a container without new privileges.",
                "Install Docker from https://docs.docker.com/engine/install/ in its place, "
                "or use Podman or `--environment venv`.",
            )
        version = re.search(r"version (\d+)", tools.ask(self.command[0], "--version").stdout)
        if version and int(version[1]) >= _FIRST_DOCKER_WITHOUT_BUILDKIT and self.ask("buildx", "version").returncode:
            raise MachineError(
                "Docker lacks its buildx plug-in, which builds the image.",
                "Run `sudo apt install docker-buildx` (`docker-buildx-plugin` with Docker's own packages, "
                "`brew install docker-buildx` on a Mac).",
            )

    def check_can_use_nvidia(self) -> None:
        if not self._info or self._is_docker_desktop:  # Docker Desktop brings its own toolkit
            return
        if self.is_podman:
            specifications = (file for folder in CDI_FOLDERS for file in folder.glob("*") if file.is_file())
            if not any(b"nvidia.com/gpu" in file.read_bytes() for file in specifications):
                raise MachineError(
                    "Podman needs a description of the GPU from NVIDIA's container toolkit, and has none.",
                    f"{_GET_TOOLKIT} and run `sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`, "
                    "or use `--device cpu`.",
                )
        elif "nvidia" not in (self._info.get("Runtimes") or ()) and not any(map(shutil.which, _NVIDIA_HOOKS)):
            raise MachineError(
                "Docker needs NVIDIA's container toolkit to give a container the GPU, and it is not installed.",
                f"{_GET_TOOLKIT} and restart Docker, or use `--device cpu`.",
            )
