"""A background server's log: writing it, rotating it and reading it."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import IO

from llama_wizard.distributions import store

# Names the file that a server writes its output to. Whoever starts it in the background sets it.
LOG_VARIABLE = "LLAMA_WIZARD_LOG"
LARGEST_LOG = 10 * 2**20
_SECONDS_BETWEEN_CHECKS = 2
_POLL_SECONDS = 0.05


def _rotate(log: Path) -> None:
    paths = [log, *map(log.with_name, store.OLDER_SERVER_LOGS)]
    for newer, older in reversed(list(pairwise(paths))):
        with suppress(OSError):  # it may be absent, and Windows can't rename a file that is open
            newer.replace(older)


def begin(log: Path) -> IO[bytes]:
    """An empty log. The last one is kept, since it may tell why its server ended."""
    log.parent.mkdir(parents=True, exist_ok=True)
    _rotate(log)
    log.write_bytes(b"")
    return log.open("ab")


def _send_output_to(log: Path) -> None:
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())


def _keep_small(log: Path) -> None:
    while True:
        time.sleep(_SECONDS_BETWEEN_CHECKS)
        with suppress(OSError):
            if log.stat().st_size > LARGEST_LOG:
                _rotate(log)
                _send_output_to(log)


def take_over() -> None:
    """If this process was given a log, its output goes there from now on, and the log is rotated as it fills."""
    if path := os.environ.pop(LOG_VARIABLE, None):
        _send_output_to(Path(path))
        threading.Thread(target=_keep_small, args=(Path(path),), daemon=True).start()


def tail_offset(log: Path, count: int) -> int:
    """Where the last `count` lines start."""
    with log.open("rb") as file:
        lengths = deque(map(len, file), maxlen=count)
        return file.tell() - sum(lengths)


def _was_rotated(log: Path, file: IO[bytes]) -> bool:
    try:
        return not os.path.samestat(log.stat(), os.fstat(file.fileno()))
    except FileNotFoundError:  # its successor is not there yet
        return False


def follow(log: Path, is_running: Callable[[], bool], offset: int = 0) -> Iterator[str]:
    """Whole lines as they are written, across rotations, until the writer has ended."""
    pending = b""
    while True:
        with log.open("rb") as file:
            file.seek(offset)
            was_rotated = False
            while not was_rotated:
                # Both are asked before the read, so that no last line is missed.
                was_running = is_running()
                was_rotated = _was_rotated(log, file)
                *lines, pending = (pending + file.read()).split(b"\n")
                is_over = not was_running and not was_rotated
                for line in (*lines, pending) if is_over and pending else lines:
                    yield line.decode(errors="replace").rstrip("\r")
                if is_over:
                    return
                time.sleep(_POLL_SECONDS)
        offset = 0
