"""Makes SIGTERM and SIGHUP clean up as Ctrl-C does, by raising a kind of KeyboardInterrupt."""

import os
import signal
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any, Self

# A closing terminal sends SIGHUP twice, and the second must not cut the clean-up short.
_REPEAT_IGNORED_SECONDS = 5


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP arrived. Code that carries on after Ctrl-C, as the chat does, must let this one pass."""


def _interrupt_children() -> None:
    """Ctrl-C reaches the whole process group, such as pip and its compilers, but `kill` reaches only us."""
    import psutil

    # Children inherit an ignored SIGINT, as in a shell script's background job.
    number = signal.SIGTERM if signal.getsignal(signal.SIGINT) == signal.SIG_IGN else signal.SIGINT
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError):
            if os.getpgid(child.pid) == os.getpgrp():
                child.send_signal(number)


class Termination:
    """Handles both signals while its `with` block runs. `exit_code` is set once one has interrupted the program."""

    def __init__(self) -> None:
        self.exit_code: int | None = None
        self._ignore_until = 0.0
        self._terminals = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._interrupt)
            # Under nohup, SIGHUP is ignored and must stay so.
            if os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                self._previous[signal.SIGHUP] = signal.signal(signal.SIGHUP, self._hang_up)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _hang_up(self, number: int, frame: FrameType | None) -> None:
        # Printing to a terminal that is gone would fail in the middle of the clean-up.
        for descriptor in self._terminals:
            if not os.isatty(descriptor):
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        # A running server has its own handler for SIGTERM, which lets its answers finish.
        on_terminate = signal.getsignal(signal.SIGTERM)
        if callable(on_terminate) and on_terminate != self._interrupt:
            on_terminate(signal.SIGTERM, frame)
        else:
            self._interrupt(number, frame)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if time.monotonic() < self._ignore_until:
            return
        self._ignore_until = time.monotonic() + _REPEAT_IGNORED_SECONDS
        self.exit_code = 128 + number  # as a shell reports it
        with suppress(ImportError, AttributeError):  # psutil may be half imported, and Windows has no process groups
            _interrupt_children()
        raise Terminated
