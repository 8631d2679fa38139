"""Environments that are a folder on this machine: a venv, or a conda prefix."""

import importlib.util
import os
import shutil
import sys
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from llama_wizard.distributions import tools
from llama_wizard.distributions.build import own_package
from llama_wizard.distributions.build.builder import lock_step, write_files
from llama_wizard.distributions.build.pip_settings import PipSettings
from llama_wizard.distributions.build.recipe import Recipe
from llama_wizard.distributions.build.steps import Command, Step
from llama_wizard.distributions.environment_config import RUNNING_PYTHON, CondaEnvironment, VenvEnvironment
from llama_wizard.errors import MachineError
from llama_wizard.installation import torch_builds
from llama_wizard.installation.systems import require_disk
from llama_wizard.installation.torch_choice import TorchChoice

_PREFIX = "env"


def python_in(folder: Path) -> Path:
    prefix = folder / _PREFIX
    if os.name != "nt":
        return prefix / "bin" / "python"
    return prefix / "python.exe" if (prefix / "conda-meta").exists() else prefix / "Scripts" / "python.exe"


def venv_command(python: str, folder: Path) -> Command:
    return [python, "-m", "venv", folder / _PREFIX]


def pip_in(python: Path) -> Command:
    return [python, "-m", "pip", "--disable-pip-version-check", "--no-input"]


def _uv_index_options(index: str) -> list[str]:
    """By default uv would take each package from this index alone, whose copies lag behind our pins."""
    return ["--extra-index-url", index, "--index-strategy", "unsafe-best-match"]


def _uv_torch_sources(torch: TorchChoice) -> list[list[str]]:
    """Where uv may find torch, in the order to try. Pip has seen the wheel, but uv does not read pip's settings."""
    if torch.index:
        return [_uv_index_options(torch.index)]
    folders = [word for folder in PipSettings.read().wheel_folders for word in ("--find-links", str(folder))]
    if torch.build == torch_builds.DEFAULT:
        return [folders]
    return [folders, _uv_index_options(torch_builds.index_url(torch.build))]


@dataclass(frozen=True)
class _PrefixBuilder:
    """What venvs and conda prefixes share: everything after their Python is in place."""

    recipe: Recipe
    root: Path
    wheelhouse: Path | None = field(default=None, kw_only=True)  # a bundle's wheels, to install from alone

    @cached_property
    def _torch(self) -> TorchChoice | None:
        return self.recipe.nominal_torch if self.wheelhouse else self.recipe.choose_torch()

    def choose_torch(self) -> TorchChoice | None:
        require_disk(self.root, self.recipe.disk_bytes(self._torch))
        if self.wheelhouse or not self._torch:
            return None
        self._torch.require_room_to_download()
        return self._torch

    def _filling_steps(self, folder: Path, install: Command, is_uv: bool = False) -> list[Step]:
        recipe, torch = self.recipe, self._torch
        if self.wheelhouse:
            install = [*install, "--no-index", "--find-links", self.wheelhouse]
        constrained: Command = [*install, "-c", folder / "constraints.txt"]
        # Where the running install has no kernels, a compiler may have arrived since.
        compiles = bool(recipe.torch_build) and not own_package.has_kernels() and not self.wheelhouse
        ours = folder / ("source" if compiles else own_package.wheel_name())

        def prepare() -> None:
            write_files(folder, recipe.files(torch, is_from_bundle=bool(self.wheelhouse)))
            own_package.write_sources(ours) if compiles else own_package.write_wheel(folder)

        steps = [Step("Copying this llama-wizard", action=prepare)]
        index = torch.index_options if torch else []
        if is_uv and torch and torch.index:
            index = _uv_index_options(torch.index)
        if torch:
            sources = _uv_torch_sources(torch) if is_uv and not self.wheelhouse else [index]
            attempts = [[*constrained, torch.requirement, *source] for source in sources]
            steps.append(Step(f"Installing torch {torch.version}", attempts))
        return [
            *steps,
            Step("Installing packages", [[*constrained, *index, "-r", folder / "requirements.txt"]]),
            Step("Installing llama-wizard", [[*install, "--no-deps", ours]]),
            lock_step([str(python_in(folder))], folder, torch),
        ]


@dataclass(frozen=True)
class VenvBuilder(_PrefixBuilder):
    """Makes a venv, with pip or uv."""

    settings: VenvEnvironment

    def _base_python(self) -> str:
        if self.recipe.python == RUNNING_PYTHON or sys.version.startswith(f"{self.recipe.python} "):
            return sys.executable
        if self.settings.installer == "uv":  # which finds or downloads it
            return self.recipe.python
        wanted = self.recipe.python
        program = shutil.which(f"python{'.'.join(wanted.split('.')[:2])}")
        if program and f"{tools.ask(program, '--version').stdout.strip()}.".startswith(f"Python {wanted}."):
            return program
        raise MachineError(
            f"Python {wanted} is not on the PATH.",
            "Install it, remove `python` from `environment`, or let conda or `installer: uv` fetch it.",
        )

    def check(self) -> None:
        if self.settings.installer == "uv":
            tools.require("uv", ["uv"])
        elif self._base_python() == sys.executable and not importlib.util.find_spec("ensurepip"):
            raise MachineError("This Python can't make a venv.", "On Debian and Ubuntu, `apt install python3-venv`.")
        require_disk(self.root, self.recipe.disk_bytes())

    def steps(self, folder: Path) -> list[Step]:
        create = venv_command(self._base_python(), folder)
        install: Command = [*pip_in(python_in(folder)), "install"]
        is_uv = self.settings.installer == "uv"
        if is_uv:
            uv = tools.require("uv", ["uv"])[0]
            create = [uv, "venv", "--no-project", "--python", self._base_python(), folder / _PREFIX]
            compiles = [] if "UV_COMPILE_BYTECODE" in os.environ else ["--compile-bytecode"]  # as pip does
            install = [uv, "pip", "install", *compiles, "--python", python_in(folder)]
        first = Step("Making the venv", [create], fix="Check that this Python has its venv module.")
        return [first, *self._filling_steps(folder, install, is_uv)]


@dataclass(frozen=True)
class CondaBuilder(_PrefixBuilder):
    """Conda brings Python, and pip the rest: conda-forge's versions are not those that are running."""

    settings: CondaEnvironment

    def _tool(self) -> str:
        return tools.require("conda", tools.CONDA_TOOLS if self.settings.tool == "auto" else [self.settings.tool])[0]

    def check(self) -> None:
        self._tool()
        require_disk(self.root, self.recipe.disk_bytes())

    def steps(self, folder: Path) -> list[Step]:
        def write_lock() -> None:
            # Names alone, since a channel's address can hold a token.
            records = sorted((folder / _PREFIX / "conda-meta").glob("*.json"))
            write_files(folder, {"conda.lock": "".join("=".join(p.stem.rsplit("-", 2)) + "\n" for p in records)})

        create: Command = [self._tool(), "create", "--yes", "--prefix", folder / _PREFIX]
        packages = ["--override-channels", "--channel", "conda-forge", f"python={self.recipe.python}", "pip"]
        fix = "Check conda's settings, and that conda-forge has this Python."
        python = folder / _PREFIX / "python.exe" if os.name == "nt" else python_in(folder)
        return [
            Step(f"Installing Python {self.recipe.python} from conda-forge", [[*create, *packages]], write_lock, fix),
            *self._filling_steps(folder, [*pip_in(python), "install"]),
        ]
