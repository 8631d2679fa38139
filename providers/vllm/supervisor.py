"""Starts `vllm serve`, keeps its log, and starts it again if it dies."""

import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

from llama_wizard.errors import UserError
from llama_wizard.providers.vllm import keeper

_POLL_SECONDS = 0.1
_LAST_OUTPUT_SECONDS = 60  # the longest wait for a dead process's output to reach the log
_LINES_SHOWN = 12
_MOST_RESTARTS = 3
_RESTART_WINDOW_SECONDS = 3600


class Supervisor:
    """Owns the vLLM process. `fault` says why it can't answer, and is None while it is ready."""

    def __init__(
        self, command: list[str], variables: Mapping[str, str], log: Path, is_ready: Callable[[], bool], secret: str
    ) -> None:
        self.fault: str | None = "vLLM is starting."
        self._command, self._variables, self._log = command, variables, log
        self._is_ready, self._secret = is_ready, secret
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._last_lines: deque[str] = deque(maxlen=_LINES_SHOWN)

    def _copy_output(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout
        with process.stdout as output, self._log.open("a", encoding="utf-8", buffering=1) as log:
            for raw in output:
                line = raw.decode(errors="replace").rstrip().replace(self._secret, "***")
                self._last_lines.extend([line[:300]] if line else [])
                log.write(f"{line}\n")

    def start(self) -> None:
        """Waits without a limit: a large model loads for many minutes, and other nodes may come later still."""
        with self._lock:
            if self._closed.is_set():
                return
            self._release()
            self._last_lines.clear()
            self._process = process = subprocess.Popen(
                [sys.executable, "-I", keeper.__file__, *self._command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=self._variables,
                start_new_session=True,  # Ctrl-C in a chat stops only the answer
            )
        copier = threading.Thread(target=self._copy_output, args=(process,), daemon=True)
        copier.start()
        while not self._is_ready():
            if process.poll() is not None:
                copier.join(_LAST_OUTPUT_SECONDS)
                quoted = "".join(f"\n  {line}" for line in list(self._last_lines))
                problem = f"vLLM ended with status {process.returncode} before it was ready:{quoted}"
                raise UserError(problem, f"The whole log is {self._log}.")
            time.sleep(_POLL_SECONDS)
        self.fault = None

    def watch(self, may_restart: bool, warn: Callable[[str], None]) -> None:
        """Runs until `close`, or until it gives up."""
        restarts: deque[float] = deque(maxlen=_MOST_RESTARTS)
        while self._process:
            ended = f"vLLM ended with status {self._process.wait()}."
            if self._closed.is_set():
                return
            is_looping = len(restarts) == _MOST_RESTARTS and time.monotonic() - restarts[0] < _RESTART_WINDOW_SECONDS
            if is_looping or not may_restart:
                break
            restarts.append(time.monotonic())
            self.fault = f"{ended} It is starting again."
            warn(f"{self.fault} Its log is {self._log}.")
            try:
                self.start()
            except UserError:
                break
        if not self._closed.is_set():
            self.fault = f"{ended} It will not start again by itself."
            warn(f"{self.fault} Its log is {self._log}.")

    def _release(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()
            self._process.wait()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._release()
            self.fault = "The model has been unloaded."
