"""Waiting for other processes, and fetching wheels that can't be installed beside ours."""

import itertools
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil

# Only a hang takes this long. A busy disk can stall any step for a minute or more.
HANG_SECONDS = 300
# Below the range that the system hands out, and apart for each worker, so that nobody takes one before it is used.
_PORTS = itertools.count(20000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]))


def free_port():
    while True:
        port = next(_PORTS)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_until(condition, seconds=HANG_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)
    return result


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def wait_until_gone(pids):
    wait_until(lambda: not any(map(is_alive, pids)))


def download_wheel(requirement, folder):
    """The wheel alone: nothing is built, and nothing that it needs is fetched."""
    options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--dest", str(folder)]
    done = subprocess.run([sys.executable, "-m", "pip", "download", *options, requirement], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return next(folder.glob("*.whl"))
