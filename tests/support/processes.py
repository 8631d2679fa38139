"""Waiting for other processes, and fetching wheels that can't be installed beside ours."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil


def wait_until(condition, seconds=120):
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
    wait_until(lambda: not any(map(is_alive, pids)), 60)


def download_wheel(requirement, folder):
    """The wheel alone: nothing is built, and nothing that it needs is fetched."""
    options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--dest", str(folder)]
    done = subprocess.run([sys.executable, "-m", "pip", "download", *options, requirement], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return next(folder.glob("*.whl"))
