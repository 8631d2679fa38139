"""Checks and times models with random weights on a GPU: a Llama 3.1 8B, a mixture, a hybrid and an offloaded one."""

import argparse
import gc
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

from benchmarks.gpu_models import HYBRID, LLAMA_8B, MIXTURE, OFFLOADED, TINY
from benchmarks.gpu_stages import FP8, Figures, Speed, Stages
from benchmarks.gpu_traffic import SHORT_ANSWER, STEPS
from llama_wizard.errors import MachineError
from llama_wizard.memory import BLOCK_TOKENS
from llama_wizard.providers.reference.kernels.gpu import facts
from llama_wizard.schemes import FloatFormat, Scheme

CACHE_BYTES_A_TOKEN, OTHER_BYTES = 2**17, 20 * 2**30
Result = TypeVar("Result")


def shrunk_to_fit(batch: int, longest: int, free_bytes: int) -> tuple[int, int]:
    """Shorter contexts first, then fewer, until their cache fits beside 16 GB of weights."""
    while batch > 16 and batch * (longest + BLOCK_TOKENS + STEPS) * CACHE_BYTES_A_TOKEN > free_bytes - OTHER_BYTES:
        batch, longest = (batch, longest // 2) if longest > SHORT_ANSWER else (batch // 2, longest)
    return batch, longest


def if_it_fits(name: str, stage: Callable[[], Result]) -> Result | None:
    """Leaves the card empty for the next stage."""
    print(f"\n== {name}", flush=True)
    result = None
    try:
        result = stage()
    except (torch.OutOfMemoryError, MemoryError, MachineError) as error:
        if not isinstance(error.__cause__ or error, torch.OutOfMemoryError | MemoryError):
            raise
        print("It does not fit this card.")
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return result


def print_table(speeds: dict[str, Speed | None], batch: int, bandwidth: float) -> None:
    print("\nTokens a second for the 8B model, with short contexts.\n")
    print(f"| Engine | Weights on the card | Batch 1 | Of the bandwidth limit | Batch {batch} |\n|---|--:|--:|--:|--:|")
    for engine, speed in speeds.items():
        if speed:
            size, share = speed.weights_bytes / 1e9, speed.alone * speed.weights_bytes / bandwidth
            print(f"| {engine} | {size:.2f} GB | {speed.alone:.0f} | {share:.0%} | {speed.batched:.0f} |")
        else:
            print(f"| {engine} | does not fit | | | |")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--batch", type=int, default=128, help="streams in the large batch (%(default)s)")
    parser.add_argument("--answer-tokens", type=int, default=2048, help="their longest context (%(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="tiny models on the CPU, to try this script itself")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures here")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.exit(3, "error: torch finds no GPU. Check `llama doctor`, or add --rehearse.\n")
    device, shrink = (torch.device("cpu"), TINY) if options.rehearse else (torch.device("cuda", 0), {})
    half: FloatFormat = "bf16" if options.rehearse or torch.cuda.get_device_capability() >= (8, 0) else "fp16"
    batch, longest, figures = options.batch, options.answer_tokens, Figures(options.json)
    figures.add("device", "A rehearsal on the CPU" if options.rehearse else torch.cuda.get_device_name())
    figures.add("torch", torch.__version__)
    if not options.rehearse:
        for name, value in facts.of_card(device).items():
            figures.add(name, value)
        batch, longest = shrunk_to_fit(batch, longest, torch.cuda.mem_get_info()[0])
    bandwidth = facts.read_bandwidth(device, 2**24 if options.rehearse else 2**31)
    figures.add("GB/s read", bandwidth / 1e9)

    stages, dense = Stages(device, figures, batch, longest), LLAMA_8B | shrink
    fp8 = if_it_fits("Llama 3.1 8B in FP8", lambda: stages.dense(dense, FP8))
    if_it_fits("A mixture of experts", lambda: stages.family("mixture", MIXTURE | shrink))
    if_it_fits("A hybrid", lambda: stages.family("hybrid", HYBRID | shrink))
    if_it_fits("An offloaded mixture", lambda: stages.offloaded(OFFLOADED | shrink))
    speeds = {
        "llama-wizard FP8": fp8,
        f"llama-wizard {half}": if_it_fits(f"Llama 3.1 8B in {half}", lambda: stages.dense(dense, Scheme(half))),
        f"transformers {half}": if_it_fits("The same in transformers", lambda: stages.transformers(dense, half)),
    }
    print_table(speeds, batch, bandwidth)
    return 0 if fp8 else 1


if __name__ == "__main__":
    sys.exit(main())
