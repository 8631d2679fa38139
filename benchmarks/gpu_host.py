"""Times the host's share of a GPU step, with a null card: 128 streams with top_p, one of which asks for logprobs.

The real worker, engine, back end and detokenizer run. Times are the engine thread's CPU time.
"""

import argparse
import os
import queue
import random
import statistics
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import torch

from benchmarks.gpu_models import LLAMA_8B, card_limits
from benchmarks.null_card import NullCard
from llama_wizard import hub
from llama_wizard.generation import Chunk, Request, Sampling
from llama_wizard.providers.reference.engine.loop import Engine
from llama_wizard.providers.reference.engine.speculation import Speculator
from llama_wizard.providers.reference.loading.synthetic import llama_spec
from llama_wizard.providers.reference.text.answer import Answer
from llama_wizard.providers.reference.text.model_text import ModelText
from llama_wizard.providers.reference.text.prompts import PromptReader
from llama_wizard.providers.reference.worker import Job, Worker
from llama_wizard.schemes import Scheme
from llama_wizard.server.listener import collecting_often

TARGET_MS = 1.5
STEPS = 100
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def measure(text: ModelText, batch: int, context: int, speculates: bool) -> tuple[float, float]:
    """The median milliseconds of a step in which the card would stand idle, and of those that overlap its work."""
    # A graph is one call however many layers it has.
    spec = llama_spec(LLAMA_8B | {"num_hidden_layers": 1})
    limits = card_limits(context + STEPS + 2, batch)
    card, chance = NullCard(), random.Random(0)
    reader, ends = PromptReader(text, limits, spec.vocab_size), queue.SimpleQueue[Chunk | Exception]()
    stamps: list[tuple[str, float]] = []

    def sink(event: Chunk | Exception) -> None:
        if isinstance(event, Exception) or event.finish_reason:
            ends.put(event)

    sampling = Sampling(temperature=0.8, top_p=0.9, max_tokens=STEPS, ignore_eos=True)
    shared = chance.choices(range(100, 4000), k=context)  # so that it is read once, and all streams start together
    prompts = [
        reader.read(Request([*shared, at], replace(sampling, logprobs=None if at else 5))) for at in range(batch)
    ]
    with card.plugged_in():
        loaded = card.load(spec, Scheme("e4m3"), limits)
        card.on_event = lambda event: stamps.append((event, time.thread_time()))
        worker = Worker(Engine(loaded, limits, speculator=Speculator() if speculates else None))
        with closing(worker), collecting_often():  # as in a server
            for prompt in prompts:
                worker.submit(Job(Answer(text, prompt), sink))
            for _ in prompts:
                if isinstance(end := ends.get(), Exception):
                    raise end
    spans: dict[tuple[str, str], list[float]] = {}
    for (first, start), (second, stop) in pairwise(stamp for stamp in stamps if stamp[0] != "launch"):
        spans.setdefault((first, second), []).append(1000 * (stop - start))
    return statistics.median(spans["wait", "replay"]), statistics.median(spans["replay", "wait"])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_host", description=__doc__)
    parser.add_argument("--batch", type=int, default=128, help="streams (%(default)s)")
    parser.add_argument("--context", type=int, default=1024, help="prompt tokens of each (%(default)s)")
    parser.add_argument("--no-speculation", action="store_true", help="as with `speculation: none`")
    options = parser.parse_args()
    torch.set_num_threads(1)
    text = ModelText(Path(hub.fetch(TOKENIZER)))
    with tempfile.TemporaryDirectory() as home:
        os.environ["LLAMA_WIZARD_HOME"] = home  # for the null card's timings of tiles
        idle, overlapped = measure(text, options.batch, options.context, not options.no_speculation)
    print(f"Host work in a step of {options.batch} streams, {options.context} tokens into their contexts:")
    print(f"{idle:.2f} ms while the card waits (the target is under {TARGET_MS} ms)")
    print(f"{overlapped:.2f} ms while the card works")
    return int(idle >= TARGET_MS)


if __name__ == "__main__":
    sys.exit(main())
