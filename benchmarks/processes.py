"""Starting, watching and stopping the programs under test."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from llama_wizard import hardware

REPOSITORY = Path(__file__).resolve().parent.parent

Command = Sequence[str | int | Path]


class BenchmarkError(Exception):
    """A failure that the user can act on, shown without a traceback."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def failure(what: str, log: Path) -> BenchmarkError:
    tail = "\n".join(log.read_text(errors="replace").splitlines()[-15:])
    return BenchmarkError(f"{what}. The end of {log}:\n{tail}")


@contextmanager
def running(
    command: Command, log: Path, env: Mapping[str, str] | None = None, *, piped: bool = False
) -> Iterator[subprocess.Popen[bytes]]:
    """The process and its descendants end with the block."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with (
        log.open("wb") as output,
        subprocess.Popen(
            [str(word) for word in command],
            cwd=REPOSITORY,
            env={**os.environ, **(env or {})},
            stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
            stdout=subprocess.PIPE if piped else output,
            stderr=output,
        ) as process,
    ):
        try:
            yield process
        finally:
            if process.poll() is None:
                _stop(_family(process.pid))


def run(command: Command, log: Path, env: Mapping[str, str] | None = None) -> None:
    with running(command, log, env) as process:
        if process.wait():
            raise failure(f"`{' '.join(map(str, command))}` failed", log)


def _family(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def _stop(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    for process in psutil.wait_procs(processes, timeout=5)[1]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def peak_resident_bytes(pid: int) -> int:
    """Linux's own high-water marks, which miss no spike as sampling would. They count mapped weights."""
    return sum(hardware.peak_resident_bytes(process.pid) or 0 for process in _family(pid))
