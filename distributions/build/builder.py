"""What a builder does. A build has a folder of its own, and is never changed once it is made."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from llama_wizard.distributions.build import own_package
from llama_wizard.distributions.build.recipe import format_pins, parse_pins
from llama_wizard.distributions.build.steps import Step
from llama_wizard.distributions.tools import last_line, perform
from llama_wizard.errors import UserError
from llama_wizard.installation.torch_choice import TorchChoice

LOCK_FILE = "requirements.lock"

_LIST_VERSIONS = (
    "import importlib.metadata as m, json, platform, sysconfig; "
    "print(json.dumps([platform.python_version(), sysconfig.get_platform(), "
    "[f'{d.name}=={d.version}' for d in m.distributions()]]))"
)


class Builder(Protocol):
    """Makes one kind of environment."""

    def check(self) -> None:
        """Raises if a tool or the disk space is missing. Changes nothing, and needs no network."""

    def choose_torch(self) -> TorchChoice | None:
        """Asks the indexes, and raises if no build suits or the disk can't hold it. None if no torch is to come."""

    def steps(self, folder: Path) -> list[Step]:
        """Running them makes the environment, and writes its lock into `folder`."""


def write_files(folder: Path, files: Mapping[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8", newline="\n")


def lock_text(python: str, platform: str, pins: Mapping[str, str]) -> str:
    others = {name: version for name, version in pins.items() if name != own_package.NAME}
    return f"# Python {python} on {platform}, for {own_package.NAME} {own_package.digest()}\n{format_pins(others)}"


def lock_step(python: list[str], folder: Path, torch: TorchChoice | None = None) -> Step:
    def write_lock() -> None:
        answer = perform(*python, "-I", "-c", _LIST_VERSIONS)
        if answer.returncode:
            raise UserError(f"The new environment's Python does not run: {last_line(answer.stderr)}")
        version, platform, packages = json.loads(last_line(answer.stdout))
        pins = parse_pins("\n".join(packages))
        if torch:
            torch.verify(pins.get("torch"))
        write_files(folder, {LOCK_FILE: lock_text(version, platform, pins)})

    return Step("Recording the exact versions", action=write_lock)
