"""A client for the two servers, light enough not to take processor time from them."""

import json
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.processes import BenchmarkError, failure
from benchmarks.timing import Stream
from benchmarks.workload import Prompt

_TIMEOUT_SECONDS = 900
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # loopback needs no proxy


def events(url: str, body: object = None) -> Iterator[tuple[float, dict[str, Any]]]:
    """Each JSON line or server-sent event of the answer, with the moment at which it arrived."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with _DIRECT.open(request, timeout=_TIMEOUT_SECONDS) as response:
            for line in response:
                arrived, payload = time.perf_counter(), line.removeprefix(b"data: ")
                if payload.startswith(b"{"):
                    event = json.loads(payload)
                    if "error" in event:
                        raise BenchmarkError(f"{url} failed: {event['error']}")
                    yield arrived, event
    except urllib.error.HTTPError as error:
        raise BenchmarkError(f"{url} answered {error.code}: {error.read().decode()}") from error


def wait_until_ready(url: str, server: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            with _DIRECT.open(url, timeout=5):
                return
        except OSError:
            time.sleep(0.1)
    raise failure("A server did not start", log)


def concurrently(request: Callable[[Prompt], Stream], prompts: Sequence[Prompt]) -> list[Stream]:
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(request, prompts))
