"""What the server of several models costs: its throughput as a share of a direct server's.

Run it as `python -m benchmarks.forwarding [MODEL]`. It exits with 1 if a share is below 95%.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.processes import BenchmarkError, failure, free_port, running

LEAST_SHARE = 0.95
_TOKENS = 64
_POLL_SECONDS = 0.1


def _start(servers: ExitStack, folder: Path, name: str, targets: list[str]) -> int:
    """Returns its port."""
    port = free_port()
    log = folder / f"{name}.log"
    # Speculation adapts to the load, which would add noise that has nothing to do with forwarding.
    command = [sys.executable, "-m", "llama_wizard", "serve", *targets, "--port", str(port), "--speculation", "none"]
    process = servers.enter_context(running(command, log, {"LLAMA_WIZARD_HOME": str(folder / "home")}))
    while "Serving " not in log.read_text():
        if process.poll() is not None:
            raise failure(f"The {name} server did not start", log)
        time.sleep(_POLL_SECONDS)
    return port


def _stream(port: int, model: str) -> None:
    body = {"model": model, "prompt": "Once", "max_tokens": _TOKENS, "ignore_eos": True, "temperature": 0}
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}))
        reply = connection.getresponse().read()
    if b'"length"' not in reply:
        raise BenchmarkError(f"An answer did not reach its length: {reply[-300:]!r}")


def _rate(port: int, model: str, clients: int) -> float:
    """Tokens a second, from the first request to the last byte."""
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(_stream, [port] * clients, [model] * clients))
    return clients * _TOKENS / (time.perf_counter() - started)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A Hub id.")
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    shares = []
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        direct = _start(servers, Path(folder), "direct", [options.model])
        front = _start(servers, Path(folder), "front", [options.model, options.model])  # two targets make a front
        for clients in (1, 4):
            rates: dict[int, list[float]] = {direct: [], front: []}
            for port in rates:
                _rate(port, options.model, clients)  # loads and warms it
            for number in range(options.rounds):
                for port in (direct, front) if number % 2 else (front, direct):
                    rates[port].append(_rate(port, options.model, clients))
            alone, forwarded = map(statistics.median, rates.values())
            shares.append(forwarded / alone)
            print(f"{clients} at once: direct {alone:.1f} tokens/s, forwarded {forwarded:.1f}, {shares[-1]:.1%}")
    return int(min(shares) < LEAST_SHARE)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchmarkError as error:
        sys.exit(str(error))
