"""Sets the planner's memory beside the measured peak, with the KV cache full.

    python -m benchmarks.planner [MODEL ...]

Each case starts twice in a new home. The first start quantizes, and the next maps the weight cache.
The peak is the system's own count.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from llama_wizard.model_names import resolve_model

MODELS = ("SmolLM2-135M-Instruct", "pythia-160m", "granite4:350m", "granite3.1-moe:1b", "SmolLM2-1.7B-Instruct")
QUANTIZATIONS = ("fp8", "none")
SIZES = ((512, 1), (2048, 2))
TOLERANCE = 0.1
_LLAMA = (sys.executable, "-m", "llama_wizard")
# A child's peak starts at the size of its parent, so a small process stands between.
_WITH_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _one_start(arguments: list[str], home: str) -> tuple[int, int]:
    env = {**os.environ, "LLAMA_WIZARD_HOME": home}
    plan = json.loads(subprocess.check_output([*_LLAMA, "plan", *arguments], env=env))
    command = [sys.executable, "-c", _WITH_PEAK, *_LLAMA, "doctor", *arguments, "--fill-cache"]
    *report, peak = subprocess.check_output(command, env=env, stderr=subprocess.DEVNULL, text=True).splitlines()
    assert json.loads("\n".join(report))["kv_cache_full"]
    return plan["memory"]["total_bytes"], int(peak) * (1 if sys.platform == "darwin" else 1024)


def starts(model: str, quantization: str, length: int, batch: int) -> Iterator[tuple[int, int]]:
    """The predicted and the measured bytes of a first start, and then of the next."""
    flags = ["--quantization", quantization, "--max-seq-len", str(length), "--max-batch-size", str(batch)]
    arguments = [resolve_model(model), *flags, "--device", "cpu", "--json"]
    with tempfile.TemporaryDirectory() as home:
        yield _one_start(arguments, home)
        if quantization != "none":  # only quantized weights are cached
            yield _one_start(arguments, home)


def main() -> int:
    print("| Model | Weights | Length x batch | Start | Predicted, MiB | Measured, MiB | Error |")
    print("|---|---|---|---|---|---|---|")
    errors = []
    for model, quantization, (length, batch) in itertools.product(sys.argv[1:] or MODELS, QUANTIZATIONS, SIZES):
        weights = "FP8" if quantization == "fp8" else "16-bit"
        for index, (predicted, measured) in enumerate(starts(model, quantization, length, batch)):
            errors.append(predicted / measured - 1)
            figures = f"{predicted / 2**20:,.0f} | {measured / 2**20:,.0f} | {errors[-1]:+.1%}"
            print(
                f"| {model} | {weights} | {length} x {batch} | {'warm' if index else 'first'} | {figures} |", flush=True
            )
    return int(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
