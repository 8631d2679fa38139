"""A build as a list of steps, to print or to run."""

import os
import re
import shlex
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TextIO

from llama_wizard.errors import UserError, describe_os_error
from llama_wizard.installation import failures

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
    """Is told of each step, and of each line that its commands print."""

    def step(self, title: str) -> None: ...

    def line(self, text: str) -> None: ...


@dataclass(frozen=True)
class Step:
    """Commands to run, then something to do in this process."""

    title: str
    commands: Sequence[Command] = ()  # tried in turn, until one works
    action: Callable[[], object] | None = None
    fix: str = ""  # said where the output shows no cause that we know
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)  # may hold secrets

    def shown(self) -> str:
        return " ||\n  ".join(map(_shown, self.commands))


def _run(command: Command, step: Step, log: TextIO, watcher: Watcher) -> list[str] | None:
    """Returns the command's output if it fails, and None if it works."""
    variables = {key: value for key, value in os.environ.items() if key not in _FOREIGN_VARIABLES}
    log.write(f"$ {_shown(command)}\n")
    lines = []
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
                    lines.append(text)
                    watcher.line(text)
        except BaseException:
            process.terminate()
            raise
    return lines if process.returncode else None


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
                quoted = "".join(f"\n  {line[:300]}" for line in failure[-_LINES_SHOWN:])
                fix = failures.explain("\n".join(failure)) or step.fix
                raise UserError(f"{step.title} failed:{quoted}", f"{fix} The whole log is {log_path}.".strip())
            try:
                if step.action:
                    step.action()
            except UserError as error:
                log.write(f"{error}\n")
                raise
