"""Runs the GPU benchmark and then the GPU tests, in at most 8 minutes, with no install and no network.

Needs only torch, Triton, transformers and pytest. Other arguments go to the benchmark.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from bootstrap import ROOT, SOURCE_FOLDERS

BENCHMARK_SECONDS, TOTAL_SECONDS = 280, 470
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
# Run side by side, since compiling takes most of their time. The other files are for machines with no card.
TESTS = [
    *(f"test_products.py -k ragged and {tokens}-" for tokens in ("1-21", "19-70", "67-131")),
    "test_products.py -k not ragged",
    "test_attention.py",
    "test_experts.py",
    "test_recurrent.py",
    "test_sampling.py",
    *(f"test_backend.py -k {part}" for part in ("neox", "qwen3", "gemma3", "gemma4", "replaced", "doctors")),
    "test_backend.py -k not (neox or qwen3 or gemma3 or gemma4 or replaced or doctors)",
]


def linked_environment(folder: Path, output: Path) -> dict[str, str]:
    """Variables under which `llama_wizard` is this checkout, by way of links in `folder`.

    Its home is `output`, so that the timings of tiles are kept there.
    """
    package = folder / "llama_wizard"
    package.mkdir()
    for source in [*(ROOT / "core").iterdir(), *(ROOT / name for name in SOURCE_FOLDERS if name != "core")]:
        (package / source.name).symlink_to(source)
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "LLAMA_WIZARD_HOME": str(output),
        "HF_HUB_OFFLINE": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }


def passes(name: str, process: subprocess.Popen[bytes], deadline: float) -> bool:
    try:
        return process.wait(max(deadline - time.monotonic(), 0)) == 0
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # so that pytest reports what it has
        with suppress(subprocess.TimeoutExpired):
            process.wait(2)
        process.kill()
        print(f"\n{name} ran out of time. Triton keeps what it compiled, so another run gets further.")
        return False


def run_benchmark(arguments: list[str], environment: dict[str, str], output: Path, deadline: float) -> bool:
    """Shows its lines as they come, and keeps them."""
    command = [sys.executable, "-m", "benchmarks.gpu", "--json", str(output / "figures.json"), *arguments]
    process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    def relay() -> None:
        with (output / "benchmark.log").open("wb", buffering=0) as log:
            for line in process.stdout or ():
                log.write(line)
                print(line.decode(errors="replace"), end="", flush=True)

    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    passed = passes("The benchmark", process, deadline)
    reader.join(2)
    return passed


def run_tests(environment: dict[str, str], output: Path, deadline: float) -> dict[str, bool]:
    logs = {test: output / (re.sub(r"\W+", "-", test).strip("-") + ".log") for test in TESTS}
    running, results = {}, {}
    for test, path in logs.items():
        with path.open("wb") as log:
            command = [*PYTEST, *f"tests/gpu/{test}".split(maxsplit=2)]
            running[test] = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
    while running:
        time.sleep(0.1)
        is_late = time.monotonic() > deadline
        for test in [test for test, process in running.items() if is_late or process.poll() is not None]:
            results[test] = passes(test, running.pop(test), deadline)
            print(f"== {test}\n{logs[test].read_text(errors='replace')}", flush=True)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--no-tests", action="store_true", help="run only the benchmark")
    parser.add_argument("--output", type=Path, metavar="DIR", help="keep every figure, log and tile timing here")
    options, arguments = parser.parse_known_args()
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as name:
        output = (options.output or Path(name, "output")).resolve()
        try:
            output.mkdir(parents=True, exist_ok=True)
            (output / "figures.json").write_text("{}")  # an earlier run's figures must not pass for this one's
        except OSError as error:
            parser.error(f"Can't write to {output}: {error.strerror}. Give --output another folder.")
        environment = linked_environment(Path(name), output)
        allowed = TOTAL_SECONDS if options.no_tests else BENCHMARK_SECONDS
        results = {"the benchmark": run_benchmark(arguments, environment, output, started + allowed)}
        if not options.no_tests:
            results |= run_tests(environment, output, started + TOTAL_SECONDS)
    failed = [name for name, passed in results.items() if not passed]
    print(f"Failed: {', '.join(failed)}." if failed else f"Passed in {time.monotonic() - started:.0f} s.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
