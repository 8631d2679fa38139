"""Runs the GPU tests and then the GPU benchmark, in at most 8 minutes, with no install and no network.

Needs only torch, Triton, transformers and pytest. Arguments go to the benchmark.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from bootstrap import ROOT, SOURCE_FOLDERS

TEST_SECONDS, TOTAL_SECONDS = 210, 470
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
# Run side by side, since compiling takes most of their time. The other files are for machines with no card.
TESTS = [
    *(f"test_products.py -k ragged and {tokens}-" for tokens in ("1-21", "19-70", "67-131")),
    "test_products.py -k not ragged",
    "test_attention.py",
    "test_sampling.py",
    *(f"test_backend.py -k {part}" for part in ("neox", "qwen3", "gemma3", "replaced", "doctors")),
    "test_backend.py -k not (neox or qwen3 or gemma3 or replaced or doctors)",
]


def linked_environment(folder: Path) -> dict[str, str]:
    """Variables under which `llama_wizard` is this checkout, by way of links in `folder`."""
    package = folder / "llama_wizard"
    package.mkdir()
    for source in [*(ROOT / "core").iterdir(), *(ROOT / name for name in SOURCE_FOLDERS if name != "core")]:
        (package / source.name).symlink_to(source)
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "LLAMA_WIZARD_HOME": str(folder / "home"),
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


def main() -> int:
    started, results = time.monotonic(), {}
    arguments = [argument for argument in sys.argv[1:] if argument != "--no-tests"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = linked_environment(folder)
        running = {}
        for test in [] if "--no-tests" in sys.argv else TESTS:
            with (folder / f"{test}.log").open("wb") as log:
                command = [*PYTEST, *f"tests/gpu/{test}".split(maxsplit=2)]
                running[test] = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        for test, process in running.items():
            results[test] = passes(test, process, started + TEST_SECONDS)
            print(f"== {test}\n{(folder / f'{test}.log').read_text(errors='replace')}", flush=True)
        benchmark = subprocess.Popen([sys.executable, "-m", "benchmarks.gpu", *arguments], cwd=ROOT, env=environment)
        results["the benchmark"] = passes("The benchmark", benchmark, started + TOTAL_SECONDS)
    failed = [name for name, passed in results.items() if not passed]
    print(f"Failed: {', '.join(failed)}." if failed else f"Passed in {time.monotonic() - started:.0f} s.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
