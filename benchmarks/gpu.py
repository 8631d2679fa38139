"""Times a Llama-3.1-8B-shaped model with random weights on a GPU: our FP8, our 16-bit path, and transformers."""

import argparse
import functools
import gc
import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from llama_wizard import gpu_kernels
from llama_wizard.generation import Sampling
from llama_wizard.providers.reference.engine.loop import Engine
from llama_wizard.providers.reference.kernels.choose import make_backend
from llama_wizard.providers.reference.kernels.machine import find_device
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


def ours(device: torch.device, config: dict[str, Any], scheme: Scheme, batch: int, answer: int) -> list[float]:
    """Bytes of weights, and tokens a second alone and in the batch. Scheduling, prefill and sampling count."""
    prefill = gpu_kernels.PREFILL_TOKENS, gpu_kernels.PREFILL_TOKENS_BESIDE_DECODING
    limits = Limits(PROMPT_TOKENS + max(answer, SHORT_ANSWER), batch, *prefill)
    decision = decide_for(llama_spec(config), Settings(limits=limits, scheme=scheme), find_device(str(device)))
    for note in decision.notes:
        print(note, file=sys.stderr)
    loaded, chance = random_model(llama_spec(config), decision, make_backend(decision, 1, print), limits), random.Random(0)
    print(f"{scheme} runs on {loaded.backend.kernel_name(scheme)}.", file=sys.stderr)

    def generate(streams: int, tokens: int) -> None:
        engine = Engine(loaded, limits)
        for _ in range(streams):
            prompt = chance.choices(range(config["vocab_size"]), k=PROMPT_TOKENS)
            engine.add(prompt, Sampling(temperature=0, max_tokens=tokens))
        while engine.has_work:
            for output in engine.step():
                if output.error:
                    raise output.error

    alone = SHORT_ANSWER / median_seconds(device, lambda: generate(1, SHORT_ANSWER))
    generate(batch, 2)
    return [loaded.weights_bytes, alone, batch * answer / seconds(device, lambda: generate(batch, answer))]


def theirs(device: torch.device, config: dict[str, Any], half: FloatFormat, batch: int) -> list[float]:
    from transformers import AutoModelForCausalLM, LlamaConfig

    with device:
        dtype = torch.bfloat16 if half == "bf16" else torch.float16
        model = AutoModelForCausalLM.from_config(LlamaConfig(**config), dtype=dtype).eval()

    def rate(streams: int) -> float:
        prompts = torch.randint(config["vocab_size"], (streams, PROMPT_TOKENS), device=device)
        generate = functools.partial(model.generate, prompts, attention_mask=torch.ones_like(prompts), pad_token_id=0)
        generate(max_new_tokens=2)
        work = functools.partial(generate, min_new_tokens=SHORT_ANSWER, max_new_tokens=SHORT_ANSWER)
        return streams * SHORT_ANSWER / seconds(device, work)

    return [sum(parameter.nbytes for parameter in model.parameters()), rate(1), rate(batch)]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--batch", type=int, default=128, help="streams in the large batch (%(default)s)")
    parser.add_argument("--answer-tokens", type=int, default=2048, help="for each of those streams (%(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model on the CPU, to try this script itself")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.exit(3, "error: torch finds no GPU. Check `llama doctor`, or add --rehearse.\n")
    device, config = (torch.device("cpu"), TINY) if options.rehearse else (torch.device("cuda", 0), LLAMA_8B)
    half: FloatFormat = "bf16" if options.rehearse or torch.cuda.get_device_capability() >= (8, 0) else "fp16"
    batch, answer = options.batch, options.answer_tokens
    if not options.rehearse:
        batch, answer = shrunk_to_fit(batch, answer, torch.cuda.mem_get_info()[0])

    bandwidth = read_bandwidth(device, 2**24 if options.rehearse else 2**31)
    name = "A rehearsal on the CPU" if options.rehearse else torch.cuda.get_device_name()
    print(f"{name}: {bandwidth / 1e9:.0f} GB/s read. Tokens a second, with prompts of {PROMPT_TOKENS} tokens.")
    print(f"Answers have {SHORT_ANSWER} tokens, but {answer} in our large batch.\n")
    print(f"| Engine | Weights on the card | Batch 1 | Of the bandwidth limit | Batch {batch} |\n|---|--:|--:|--:|--:|")
    runs = {
        "llama-wizard FP8": functools.partial(ours, device, config, Scheme("e4m3"), batch, answer),
        f"llama-wizard {half}": functools.partial(ours, device, config, Scheme(half), batch, answer),
        f"transformers {half}": functools.partial(theirs, device, config, half, batch),
    }
    sizes = {}
    for engine, run in runs.items():
        try:
            size, alone, batched = run()
        except torch.OutOfMemoryError:
            print(f"| {engine} | does not fit | | | |")
        else:
            sizes[engine] = size
            print(f"| {engine} | {size / 1e9:.2f} GB | {alone:.0f} | {alone * size / bandwidth:.0%} | {batched:.0f} |")
        gc.collect()
        torch.cuda.empty_cache()
    if len(sizes) == len(runs):
        fp8, sixteen_bit, _ = sizes.values()
        print(f"\nFP8 weights take {fp8 / sixteen_bit:.1%} of the memory of our {half} weights.")
    return 0 if "llama-wizard FP8" in sizes else 1


if __name__ == "__main__":
    sys.exit(main())
