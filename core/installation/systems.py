"""What an install needs of the machine, checked before anything is downloaded."""

import os
import platform
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from llama_wizard.errors import MachineError
from llama_wizard.units import format_bytes

# Within these limits, every version in constraints.txt has a wheel. The packaging tests ask PyPI.
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
OLDEST_GLIBC = (2, 31)
OLDEST_MACOS = (14, 0)

_USE_CONTAINER = "run llama-wizard in a container such as python:3.12"


def _version(text: str) -> tuple[int, ...]:
    """Its first two numbers."""
    return (*(int(part) for part in text.split(".") if part.isdigit()), 0, 0)[:2]


@dataclass(frozen=True)
class System:
    """The facts that decide which wheels fit."""

    name: str  # as in sys.platform
    processor: str
    version: str  # of macOS or of glibc. Empty on a Linux with another C library.
    python: str  # such as 3.12, or 3.13t for a free-threaded build

    @classmethod
    def running(cls) -> "System":
        library, version = platform.libc_ver()
        version = version if library == "glibc" else platform.mac_ver()[0]
        threading = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
        return cls(sys.platform, platform.machine(), version, f"{sys.version_info[0]}.{sys.version_info[1]}{threading}")

    def _check_macos(self) -> None:
        if self.processor != "arm64":
            raise MachineError(
                "torch has no wheel for Intel Macs, nor for an Intel Python under Rosetta.",
                f"On Apple silicon, use an arm64 Python. On an Intel Mac, {_USE_CONTAINER}.",
            )
        if _version(self.version) < OLDEST_MACOS:
            raise MachineError(
                f"torch has no wheel for macOS {self.version}.", f"Update to macOS {OLDEST_MACOS[0]} or newer."
            )

    def _check_linux(self) -> None:
        if self.processor not in ("x86_64", "aarch64"):
            raise MachineError(f"torch has no wheel for {self.processor}.", "Use a 64-bit x86 or Arm system.")
        if _version(self.version) < OLDEST_GLIBC:
            found = f"glibc {self.version}" if self.version else "another C library, as Alpine does"
            raise MachineError(
                f"Some packages have no wheel without glibc 2.{OLDEST_GLIBC[1]} or newer, and this system has {found}.",
                f"Use Debian 11, Ubuntu 20.04, RHEL 9 or newer, or {_USE_CONTAINER}.",
            )

    def check(self) -> None:
        """Raises unless the pinned packages can be installed here."""
        if self.name == "darwin":
            self._check_macos()
        elif self.name == "linux":
            self._check_linux()
        elif self.name in ("win32", "cygwin"):
            raise MachineError(
                "llama-wizard's kernels can't be built on Windows.",
                "Run `wsl --install`, then clone it and run this again inside WSL 2.",
            )
        else:
            raise MachineError(f"torch has no wheel for {self.name}.", "Use Linux or macOS.")
        if self.python not in PYTHONS:
            raise MachineError(
                f"Some of the pinned packages have no wheel for Python {self.python}.",
                f"Run this with Python {PYTHONS[0]} to {PYTHONS[-1]}.",
            )


def require_disk(folder: Path, needed: int, fix: str = "Free some space, or move LLAMA_WIZARD_HOME.") -> None:
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110
    if (free := shutil.disk_usage(existing).free) < needed:
        raise MachineError(
            f"This needs about {format_bytes(needed)} in {folder}, and {format_bytes(free)} is free.", fix
        )
