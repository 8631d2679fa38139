"""The outside programs that builds use: finding them, asking them short questions and giving them work."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from llama_wizard.errors import MachineError

CONDA_TOOLS = ("micromamba", "mamba", "conda")
ENGINES = ("docker", "podman")
HOW_TO_GET = {
    "conda": "Install micromamba (https://mamba.readthedocs.io), or use `--environment venv`.",
    "container": "Install Docker or Podman, or use `--environment venv`.",
    "uv": "Install uv (https://docs.astral.sh/uv), or set `installer: pip`.",
}
_PATIENCE_SECONDS = 60
_WORK_SECONDS = 900


def locate(name: str) -> str | None:
    """The program's path. Conda's shell set-up defines only a function, so its variables are read too."""
    named = [os.environ.get(variable, "") for variable in ("MAMBA_EXE", "CONDA_EXE")]
    paths = [path for path in named if re.search(rf"[/\\]{name}(\.exe)?$", path)]
    return next(filter(None, map(shutil.which, [name, *paths])), None)


def either(names: Sequence[str]) -> str:
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def require(kind: str, names: Sequence[str]) -> list[str]:
    """The paths of those programs in `names` that are installed. Raises if none is."""
    if found := [path for name in names if (path := locate(name))]:
        return found
    raise MachineError(f"This environment needs {either(names)}, which is not on the PATH.", HOW_TO_GET[kind])


def _run(command: Sequence[str], seconds: float) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=seconds
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", getattr(error, "strerror", None) or "It did not answer.")


def ask(*command: str) -> subprocess.CompletedProcess[str]:
    """Never raises: a program that can't start, or hangs, has failed."""
    return _run(command, _PATIENCE_SECONDS)


def perform(*command: str) -> subprocess.CompletedProcess[str]:
    """Like `ask`, with far more patience: an image's gigabytes take minutes on a slow disk."""
    return _run(command, _WORK_SECONDS)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def working_engine(names: Sequence[str], arguments: Sequence[str] = ()) -> str:
    """The first of them that answers: a docker client is often installed with no daemon behind it."""
    faults = []
    for program in require("container", names):
        answer = ask(program, *arguments, "images", "--quiet")
        if answer.returncode == 0:
            return program
        faults.append(f"{program} does not work: {last_line(answer.stderr)}")
    raise MachineError("\n".join(faults), "Start the engine, and check that your user may use it.")


@dataclass(frozen=True)
class ToolStatus:
    """The program found for one kind of tool, or why there is none."""

    kind: str
    name: str | None = None
    version: str | None = None
    fault: str | None = None


def report() -> list[ToolStatus]:
    """The tool that a build would take for each kind, or why there is none."""
    statuses = []
    for kind, names in (("conda", CONDA_TOOLS), ("container", ENGINES), ("uv", ("uv",))):
        try:
            program = working_engine(names) if kind == "container" else require(kind, names)[0]
        except MachineError as error:
            fault = str(error) if any(map(locate, names)) else f"No {either(names)} on the PATH. {error.fix}"
            statuses.append(ToolStatus(kind, fault=fault))
            continue
        version = re.search(r"\d+(\.\d+)+", ask(program, "--version").stdout)
        name = next(name for name in names if locate(name) == program)
        statuses.append(ToolStatus(kind, name, version and version[0], None if version else f"{program} does not run."))
    return statuses
