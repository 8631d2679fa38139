"""A server as a service of the user's: a systemd unit, or on macOS a launchd agent."""

import os
import plistlib
import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from llama_wizard.distributions import store
from llama_wizard.distributions.tools import last_line, perform
from llama_wizard.errors import BadInputError, MachineError
from llama_wizard.files import home, write_text
from llama_wizard.server.listener import DRAIN_SECONDS

_RESTART_SECONDS = 5
_STOP_SECONDS = DRAIN_SECONDS + 30


def keys_file() -> Path:
    """Where the user keeps the variables that hold a service's keys. We never write it."""
    return home() / "service.env"


@dataclass(frozen=True)
class Program:
    """What a service runs."""

    command: Sequence[str]
    variables: Mapping[str, str]
    keys: Path | None = None  # a file of NAME=VALUE lines


class Service(ABC):
    """The service of one distribution, or of the front."""

    def __init__(self, name: str) -> None:
        self._name = name

    @property
    @abstractmethod
    def path(self) -> Path: ...

    @abstractmethod
    def text(self, program: Program) -> str: ...

    @abstractmethod
    def _enable(self) -> None: ...

    @abstractmethod
    def _disable(self) -> None: ...

    @abstractmethod
    def restart(self) -> None:
        """Starts it if it is not running."""

    def install(self, program: Program) -> None:
        """Enables it. If that fails, the file is as it was before."""
        previous = self.path.read_text("utf-8") if self.path.exists() else None
        write_text(self.path, self.text(program))
        try:
            self._enable()
        except BaseException:
            if previous is None:
                self.path.unlink()
            else:
                write_text(self.path, previous)
            raise

    def remove(self) -> None:
        self._disable()
        self.path.unlink()


def _run(*command: str) -> None:
    if not shutil.which(command[0]):
        raise MachineError(f"This machine has no {command[0]}.", "Use `llama start`, or your own service manager.")
    answer = perform(*command)
    if answer.returncode:
        raise MachineError(
            f"`{' '.join(command)}` failed: {last_line(answer.stderr)}",
            "A service needs a login session of your own, which sudo and su don't give. Or use `llama start`.",
        )


def _unit_word(text: str) -> str:
    """Quoted, so that systemd finds no separator, escape or specifier in it."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return '"' + "".join(each if each >= " " else f"\\x{ord(each):02x}" for each in escaped) + '"'


class SystemdService(Service):
    """A unit of the user's own systemd."""

    @property
    def path(self) -> Path:
        folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "systemd" / "user"
        return folder / ("llama-wizard.service" if self._name == store.FRONT else f"llama-wizard-{self._name}.service")

    def text(self, program: Program) -> str:
        executable, *arguments = program.command
        # In arguments, systemd would also expand variables.
        words = [executable, *(argument.replace("$", "$$") for argument in arguments)]
        if program.keys and not str(program.keys).isprintable():
            raise BadInputError(f"A unit can't name {str(program.keys)!r}.", "Set LLAMA_WIZARD_HOME to another folder.")
        lines = [
            "[Unit]",
            f"Description=llama-wizard: {'several models' if self._name == store.FRONT else self._name}",
            "",
            "[Service]",
            "Type=exec",
            f"ExecStart={' '.join(map(_unit_word, words))}",
            *(f"Environment={_unit_word(f'{name}={value}')}" for name, value in program.variables.items()),
            *([f"EnvironmentFile={str(program.keys).replace('%', '%%')}"] if program.keys else []),
            "Restart=on-failure",
            f"RestartSec={_RESTART_SECONDS}",
            "# Wrong settings would only fail again.",
            f"RestartPreventExitStatus={BadInputError.exit_code}",
            "# One model may be killed for memory without the others, and a stop lets answers finish.",
            "OOMPolicy=continue",
            "KillMode=mixed",
            f"TimeoutStopSec={_STOP_SECONDS}",
            "",
            "[Install]",
            "WantedBy=default.target",
        ]
        return "\n".join(lines) + "\n"

    def _enable(self) -> None:
        _run("systemctl", "--user", "daemon-reload")
        _run("systemctl", "--user", "enable", self.path.name)

    def _disable(self) -> None:
        _run("systemctl", "--user", "disable", "--now", self.path.name)

    def restart(self) -> None:
        _run("systemctl", "--user", "restart", self.path.name)

    def remove(self) -> None:
        super().remove()
        _run("systemctl", "--user", "daemon-reload")


class LaunchdService(Service):
    """An agent of the user's login session on macOS."""

    @property
    def _label(self) -> str:
        return "llama-wizard" if self._name == store.FRONT else f"llama-wizard.{self._name}"

    @property
    def _domain(self) -> str:
        return f"gui/{os.getuid()}"

    @property
    def path(self) -> Path:
        return Path.home() / "Library" / "LaunchAgents" / f"{self._label}.plist"

    def text(self, program: Program) -> str:
        command = list(program.command)
        if program.keys:  # launchd reads no file of variables, so a shell does
            command = ["/bin/sh", "-c", 'set -a; . "$0"; exec "$@"', str(program.keys), *command]
        agent = {
            "Label": self._label,
            "ProgramArguments": command,
            "EnvironmentVariables": dict(program.variables),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ExitTimeOut": _STOP_SECONDS,
            "ProcessType": "Interactive",  # launchd would otherwise throttle its use of the processor
        }
        return plistlib.dumps(agent).decode()

    def _enable(self) -> None:
        _run("launchctl", "enable", f"{self._domain}/{self._label}")

    def _disable(self) -> None:
        perform("launchctl", "bootout", f"{self._domain}/{self._label}")  # fails if it is not loaded

    def restart(self) -> None:
        """Loads it again, so that launchd reads its file."""
        self._disable()
        _run("launchctl", "bootstrap", self._domain, str(self.path))


def service_of(name: str) -> Service:
    return LaunchdService(name) if sys.platform == "darwin" else SystemdService(name)
