"""A build as a list of steps, to print or to run."""

import os
import re
import shlex
import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TextIO

from llama_wizard.errors import MachineError, UserError, describe_os_error
from llama_wizard.units import format_bytes

Command = Sequence[str | Path]

_LINES_SHOWN = 12
# A login or a conda token inside an address.
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=/t/)[\w-]{16,}")
# These would send packages somewhere else, or make those of another Python look installed.
_FOREIGN_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_PYTHON")
_OWN_VARIABLES = {"PYTHONNOUSERSITE": "1", "PIP_USER": "0", "PIP_REQUIRE_VIRTUALENV": "0", "PYTHONUNBUFFERED": "1"}


def _shown(command: Command) -> str:
    return _CREDENTIALS.sub("***", shlex.join(map(str, command)))


class Watcher(Protocol):
    def step(self, title: str) -> None: ...

    def line(self, text: str) -> None: ...


@dataclass(frozen=True)
class Step:
    title: str
    commands: Sequence[Command] = ()  # tried in turn, until one works
    action: Callable[[], object] | None = None
    fix: str = "Check the network and pip's settings."
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)  # may hold secrets

    def shown(self) -> str:
        return " ||\n  ".join(map(_shown, self.commands))


def require_disk(folder: Path, needed: int, fix: str = "Free some space, or move LLAMA_WIZARD_HOME.") -> None:
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110
    if (free := shutil.disk_usage(existing).free) < needed:
        raise MachineError(
            f"This needs about {format_bytes(needed)} in {folder}, and {format_bytes(free)} is free.", fix
        )


def _run(command: Command, step: Step, log: TextIO, watcher: Watcher) -> list[str] | None:
    """The last lines of its output if it fails."""
    variables = {key: value for key, value in os.environ.items() if key not in _FOREIGN_VARIABLES}
    log.write(f"$ {_shown(command)}\n")
    last: deque[str] = deque(maxlen=_LINES_SHOWN)
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**variables, **_OWN_VARIABLES, **step.variables},
            text=True,
            errors="replace",
        )
    except OSError as error:
        return [f"Can't run {command[0]}: {describe_os_error(error)}."]
    with process:
        try:
            for line in process.stdout or ():
                if text := _CREDENTIALS.sub("***", line).rstrip():
                    log.write(f"{text}\n")
                    last.append(text[:300])
                    watcher.line(text)
        except BaseException:
            process.terminate()
            raise
    return list(last) if process.returncode else None


def run_steps(steps: Sequence[Step], log_path: Path, watcher: Watcher) -> None:
    with log_path.open("w", encoding="utf-8", buffering=1) as log:
        for number, step in enumerate(steps, 1):
            watcher.step(f"[{number}/{len(steps)}] {step.title}")
            log.write(f"# {step.title}\n")
            failure = None
            for command in step.commands:
                if (failure := _run(command, step, log, watcher)) is None:
                    break
            if failure is not None:
                quoted = "".join(f"\n  {line}" for line in failure)
                raise UserError(f"{step.title} failed:{quoted}", f"{step.fix} The whole log is {log_path}.")
            try:
                if step.action:
                    step.action()
            except UserError as error:
                log.write(f"{error}\n")
                raise
