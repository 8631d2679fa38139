"""Environments that are a folder on this machine: a venv, or a conda prefix."""

import importlib.util
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from llama_wizard.distributions import tools
from llama_wizard.distributions.build import own_package
from llama_wizard.distributions.build.builder import lock_step, torch_fix, write_files
from llama_wizard.distributions.build.recipe import Recipe
from llama_wizard.distributions.build.steps import Command, Step, require_disk
from llama_wizard.distributions.environment_config import RUNNING_PYTHON, CondaEnvironment, VenvEnvironment
from llama_wizard.errors import MachineError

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


def torch_step(recipe: Recipe, title: str, fetch: Command) -> list[Step]:
    """The user's own index or folder of wheels comes before PyTorch's."""
    if not recipe.torch:
        return []
    command = [*fetch, "--no-deps", recipe.torch]
    return [
        Step(f"{title} {recipe.torch}", [command, [*command, "--index-url", recipe.torch_index]], fix=torch_fix(recipe))
    ]


def _filling_steps(recipe: Recipe, folder: Path, install: Command, wheelhouse: Path | None) -> list[Step]:
    lists: Command = ["-r", folder / "requirements.txt", "-c", folder / "constraints.txt"]
    if wheelhouse:
        install = [*install, "--no-index", "--find-links", wheelhouse]
    # Where the running install has no kernels, a compiler may have arrived since.
    compiles = bool(recipe.torch_build) and not own_package.has_kernels() and not wheelhouse
    ours = folder / ("source" if compiles else own_package.wheel_name())

    def prepare() -> None:
        write_files(folder, recipe.files())
        own_package.write_sources(ours) if compiles else own_package.write_wheel(folder)

    return [
        Step("Copying this llama-wizard", action=prepare),
        *torch_step(recipe, "Installing", install),
        Step("Installing packages", [[*install, *lists]]),
        Step("Installing llama-wizard", [[*install, "--no-deps", ours]]),
        lock_step([str(python_in(folder))], folder),
    ]


@dataclass(frozen=True)
class VenvBuilder:
    recipe: Recipe
    settings: VenvEnvironment
    root: Path
    wheelhouse: Path | None = None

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
        require_disk(self.root, self.recipe.disk_bytes)

    def steps(self, folder: Path) -> list[Step]:
        create = venv_command(self._base_python(), folder)
        install: Command = [*pip_in(python_in(folder)), "install"]
        if self.settings.installer == "uv":
            uv = tools.require("uv", ["uv"])[0]
            create = [uv, "venv", "--no-project", "--python", self._base_python(), folder / _PREFIX]
            install = [uv, "pip", "install", "--compile-bytecode", "--python", python_in(folder)]
        first = Step("Making the venv", [create], fix="Check that this Python has its venv module.")
        return [first, *_filling_steps(self.recipe, folder, install, self.wheelhouse)]


@dataclass(frozen=True)
class CondaBuilder:
    """Conda brings Python, and pip the rest: conda-forge's versions are not those that are running."""

    recipe: Recipe
    settings: CondaEnvironment
    root: Path

    def _tool(self) -> str:
        return tools.require("conda", tools.CONDA_TOOLS if self.settings.tool == "auto" else [self.settings.tool])[0]

    def check(self) -> None:
        self._tool()
        require_disk(self.root, self.recipe.disk_bytes)

    def steps(self, folder: Path) -> list[Step]:
        def write_lock() -> None:
            # Names alone, since a channel's address can hold a token.
            records = sorted((folder / _PREFIX / "conda-meta").glob("*.json"))
            write_files(folder, {"conda.lock": "".join("=".join(p.stem.rsplit("-", 2)) + "\n" for p in records)})

        create: Command = [self._tool(), "create", "--yes", "--prefix", folder / _PREFIX]
        packages = ["--override-channels", "--channel", "conda-forge", f"python={self.recipe.python}", "pip"]
        fix = "Check the network and conda's settings."
        python = folder / _PREFIX / "python.exe" if os.name == "nt" else python_in(folder)
        return [
            Step(f"Installing Python {self.recipe.python} from conda-forge", [[*create, *packages]], write_lock, fix),
            *_filling_steps(self.recipe, folder, [*pip_in(python), "install"], None),
        ]
