"""Starts any engine by its description, with a peer's attention set to whichever is faster for it."""

import time
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace

from benchmarks.engines import libraries, ollama, ours
from benchmarks.engines.base import SHORT_CONTEXT, STREAMS, Engine, Setup
from benchmarks.names import Contender
from benchmarks.workload import Prompts

HAVE_FLASH_ATTENTION = ("ollama", "llama.cpp")


def launch(setup: Setup, contender: Contender, *, context: int, flash: bool) -> AbstractContextManager[Engine]:
    """Only Ollama takes `context`: it fills every stream's whole cache with zeros as it loads."""
    match contender.family:
        case "ours" if contender.reads_gguf:
            return ours.serve(replace(setup, model=str(setup.workspace.gguf(setup.model, contender.weights))), "auto")
        case "ours":
            return ours.serve(setup, contender.weights)
        case "ollama":
            return ollama.serve(setup, contender.weights, context=context, streams=STREAMS, flash=flash)
        case "llama.cpp":
            return libraries.llama_cpp(setup, contender.weights, flash=flash)
        case _:
            return libraries.transformers(setup, contender.weights)


def flash_attention_is_faster(setup: Setup, contender: Contender, prompts: Prompts) -> bool:
    """A trial of prefill and decode together. A small model shows the difference soonest."""
    seconds: dict[bool, list[float]] = {False: [], True: []}
    with ExitStack() as stack:
        engines = {
            flash: stack.enter_context(launch(setup, contender, context=SHORT_CONTEXT, flash=flash))
            for flash in seconds
        }
        for length, tokens in ((8, 2), (512, 48), (512, 48)):
            prompt = prompts.passage(length)
            for flash, engine in engines.items():
                started = time.perf_counter()
                engine.generate([prompt], tokens)
                seconds[flash].append(time.perf_counter() - started)
    return min(seconds[True][1:]) < min(seconds[False][1:])  # the first request only warms up
