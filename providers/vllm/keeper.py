"""A program that runs a command until its own input closes, and then ends all that the command started.

The input closes however our process ends, even by SIGKILL, so no worker stays behind on a GPU.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

GRACE_SECONDS = 15


def _signal_group(process: "subprocess.Popen[bytes]", number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def _stop_with_input(process: "subprocess.Popen[bytes]") -> None:
    while os.read(0, 1024):
        pass
    _signal_group(process, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    _signal_group(process, signal.SIGKILL)


def keep(command: list[str]) -> int:
    """The command's status, as a shell gives it."""
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"Can't run {command[0]}: {error.strerror}.")
        return 127
    signal.signal(signal.SIGTERM, lambda *_: _signal_group(process, signal.SIGTERM))
    threading.Thread(target=_stop_with_input, args=(process,), daemon=True).start()
    status = process.wait()
    _signal_group(process, signal.SIGKILL)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(keep(sys.argv[1:]))
