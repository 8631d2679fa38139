"""Times a Llama-3.1-8B-shaped model with random weights on a GPU: our FP8, our 16-bit path, and transformers."""

import argparse
import functools
import gc
import importlib
import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from llama_wizard import gpu_kernels
from llama_wizard.errors import MachineError
from llama_wizard.generation import Sampling
from llama_wizard.providers.reference.engine.loop import Engine
from llama_wizard.providers.reference.kernels.choose import make_backend
from llama_wizard.providers.reference.kernels.machine import find_device
from llama_wizard.providers.reference.loading.load import LoadedModel
from llama_wizard.providers.reference.loading.synthetic import decide_for, llama_spec, random_model
from llama_wizard.providers.reference.model.decision import Settings
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.schemes import FloatFormat, Scheme

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
TINY = LLAMA_8B | {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
PROMPT_TOKENS, SHORT_ANSWER, ROUNDS = 32, 128, 3
CACHE_BYTES_A_TOKEN, OTHER_BYTES = 2**17, 18 * 2**30


def seconds(device: torch.device, work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def median_seconds(device: torch.device, work: Callable[[], object]) -> float:
    work()
    return statistics.median(seconds(device, work) for _ in range(ROUNDS))


def read_bandwidth(device: torch.device, size: int) -> float:
    data = torch.ones(size // 4, device=device)
    return 10 * size / median_seconds(device, lambda: [data.sum() for _ in range(10)])


def shrunk_to_fit(batch: int, answer: int, free_bytes: int) -> tuple[int, int]:
    """Shorter answers first, then fewer, until their cache fits beside 16-bit weights."""
    while batch > 16 and batch * (PROMPT_TOKENS + answer) * CACHE_BYTES_A_TOKEN > free_bytes - OTHER_BYTES:
        batch, answer = (batch, answer // 2) if answer > SHORT_ANSWER else (batch // 2, answer)
    return batch, answer


class Figures:
    """Prints each figure as it is measured, and saves them all so far, so that a run that is cut short loses none."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._values: dict[str, float | str] = {}

    def add(self, name: str, value: float | str) -> None:
        self._values[name] = value
        print(f"{name}: {value if isinstance(value, str) else round(value, 2)}", flush=True)
        if self._path:
            self._path.write_text(json.dumps(self._values, indent=1))


def load_checked(device: torch.device, config: dict[str, Any], scheme: Scheme, limits: Limits) -> LoadedModel:
    """Ends the program if anything stands in for a kernel, since the figures would then not be the kernels'."""
    spec = llama_spec(config)
    decision = decide_for(spec, Settings(limits=limits, scheme=scheme), find_device(str(device)))
    warnings = list(decision.notes)
    loaded = random_model(spec, decision, make_backend(decision, 1, warnings.append), limits)
    if warnings:
        sys.exit("\n".join([f"error: {scheme} did not start cleanly.", *warnings]))
    return loaded


def ours(
    device: torch.device, config: dict[str, Any], scheme: Scheme, batch: int, answer: int, figures: Figures
) -> list[float]:
    """Bytes of weights, and tokens a second alone and in the batch. Scheduling, prefill and sampling count."""
    prefill = gpu_kernels.PREFILL_TOKENS, gpu_kernels.PREFILL_TOKENS_BESIDE_DECODING
    limits = Limits(PROMPT_TOKENS + max(answer, SHORT_ANSWER), batch, *prefill)
    loaded, chance = load_checked(device, config, scheme, limits), random.Random(0)
    figures.add(f"{scheme}, kernels", loaded.backend.kernel_name(scheme))

    def generate(streams: int, tokens: int, prompt_tokens: int = PROMPT_TOKENS, top_p: float = 1) -> None:
        """Greedy, unless there is a `top_p`. One stream then asks for log-probabilities too, as real traffic does."""
        engine, sampling = (
            Engine(loaded, limits),
            Sampling(temperature=float(top_p < 1), top_p=top_p, max_tokens=tokens),
        )
        for stream in range(streams):
            prompt = chance.choices(range(config["vocab_size"]), k=prompt_tokens)
            engine.add(prompt, replace(sampling, logprobs=1) if top_p < 1 and stream == 0 else sampling)
        while engine.has_work:
            for output in engine.step():
                if output.error:
                    raise output.error

    alone = SHORT_ANSWER / median_seconds(device, lambda: generate(1, SHORT_ANSWER))
    figures.add(f"{scheme}, tokens a second at batch 1", alone)
    prompt = min(gpu_kernels.PREFILL_TOKENS, limits.max_seq_len - 1)
    figures.add(f"{scheme}, ms to prefill {prompt}", 1000 * median_seconds(device, lambda: generate(1, 1, prompt)))
    generate(batch, 2, top_p=0.9)
    short = min(answer, SHORT_ANSWER)
    mixed = batch * short / seconds(device, lambda: generate(batch, short, top_p=0.9))
    figures.add(f"{scheme}, tokens a second at batch {batch} with top_p and logprobs", mixed)
    batched = batch * answer / seconds(device, lambda: generate(batch, answer))
    figures.add(f"{scheme}, tokens a second at batch {batch}", batched)
    if device.type == "cuda":
        workspace = torch.cuda.max_memory_allocated() - loaded.weights_bytes - loaded.kv_cache_bytes
        planned = gpu_kernels.workspace_bytes(loaded.spec, batch) - gpu_kernels.CONTEXT_BYTES
        figures.add(f"{scheme}, peak workspace as a share of the plan's", workspace / planned)
    return [loaded.weights_bytes, alone, batched]


def theirs(
    device: torch.device, config: dict[str, Any], half: FloatFormat, batch: int, figures: Figures
) -> list[float]:
    from transformers import AutoModelForCausalLM, LlamaConfig

    with device:
        dtype = torch.bfloat16 if half == "bf16" else torch.float16
        model = AutoModelForCausalLM.from_config(LlamaConfig(**config), dtype=dtype).eval()

    def rate(streams: int) -> float:
        prompts = torch.randint(config["vocab_size"], (streams, PROMPT_TOKENS), device=device)
        generate = functools.partial(model.generate, prompts, attention_mask=torch.ones_like(prompts), pad_token_id=0)
        generate(max_new_tokens=2)
        work = functools.partial(generate, min_new_tokens=SHORT_ANSWER, max_new_tokens=SHORT_ANSWER)
        measured = streams * SHORT_ANSWER / seconds(device, work)
        figures.add(f"transformers {half}, tokens a second at batch {streams}", measured)
        return measured

    return [sum(parameter.nbytes for parameter in model.parameters()), rate(1), rate(batch)]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--batch", type=int, default=128, help="streams in the large batch (%(default)s)")
    parser.add_argument("--answer-tokens", type=int, default=2048, help="for each of those streams (%(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model on the CPU, to try this script itself")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures here")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.exit(3, "error: torch finds no GPU. Check `llama doctor`, or add --rehearse.\n")
    device, config = (torch.device("cpu"), TINY) if options.rehearse else (torch.device("cuda", 0), LLAMA_8B)
    half: FloatFormat = "bf16" if options.rehearse or torch.cuda.get_device_capability() >= (8, 0) else "fp16"
    batch, answer = options.batch, options.answer_tokens
    if not options.rehearse:
        batch, answer = shrunk_to_fit(batch, answer, torch.cuda.mem_get_info()[0])

    figures = Figures(options.json)
    figures.add("device", "A rehearsal on the CPU" if options.rehearse else torch.cuda.get_device_name())
    figures.add("torch", torch.__version__)
    if not options.rehearse:
        figures.add("Triton", importlib.import_module("triton").__version__)
        free, total = torch.cuda.mem_get_info()
        figures.add("GB taken by the context and other programs", (total - free) / 1e9)
    bandwidth = read_bandwidth(device, 2**24 if options.rehearse else 2**31)
    figures.add("GB/s read", bandwidth / 1e9)
    runs = {
        "llama-wizard FP8": functools.partial(ours, device, config, Scheme("e4m3"), batch, answer, figures),
        f"llama-wizard {half}": functools.partial(ours, device, config, Scheme(half), batch, answer, figures),
        f"transformers {half}": functools.partial(theirs, device, config, half, batch, figures),
    }
    sizes = {}
    table = [
        f"| Engine | Weights on the card | Batch 1 | Of the bandwidth limit | Batch {batch} |",
        "|---|--:|--:|--:|--:|",
    ]
    for engine, run in runs.items():
        try:
            size, alone, batched = run()
        except (torch.OutOfMemoryError, MemoryError, MachineError) as error:
            if not isinstance(error.__cause__ or error, torch.OutOfMemoryError | MemoryError):
                raise
            table.append(f"| {engine} | does not fit | | | |")
        else:
            sizes[engine] = size
            table.append(
                f"| {engine} | {size / 1e9:.2f} GB | {alone:.0f} | {alone * size / bandwidth:.0%} | {batched:.0f} |"
            )
        gc.collect()
        if not options.rehearse:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
    print(f"\nTokens a second, with prompts of {PROMPT_TOKENS} tokens.")
    print(f"Answers have {SHORT_ANSWER} tokens, but {answer} in our large batch.\n", *table, sep="\n")
    if len(sizes) == len(runs):
        fp8, sixteen_bit, _ = sizes.values()
        print(f"\nFP8 weights take {fp8 / sixteen_bit:.1%} of the memory of our {half} weights.")
    return 0 if "llama-wizard FP8" in sizes else 1


if __name__ == "__main__":
    sys.exit(main())
