"""`llama bench`: speeds as a client sees them, peak memory, and accuracy."""

import gc
import os
import queue
import statistics
import time
from dataclasses import asdict
from importlib import resources
from typing import Any

from llama_wizard import hardware
from llama_wizard.distributions.build.environments import Build
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.file.answers import with_answers
from llama_wizard.distributions.run import launching
from llama_wizard.errors import BadInputError, MachineError, UserError
from llama_wizard.generation import Chunk, Request, Sampling
from llama_wizard.providers.embeddings import wrong_task
from llama_wizard.providers.protocol import Provider
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.server.config import ServerConfig
from llama_wizard.units import format_bytes
from llama_wizard.wizard import output
from llama_wizard.wizard.actions import building
from llama_wizard.wizard.actions.running import running

PROMPT_TOKENS = 256
ANSWER_TOKENS = 32
_SHORTEST_CONTEXT = 64


class _Stopwatch:
    """Times prompts that share no prefix, so that nothing comes from the cache."""

    def __init__(self, provider: Provider, tokens: list[int]) -> None:
        self._provider = provider
        self._tokens = tokens
        self._first_token = 0

    def run(self, streams: int, prompt_tokens: int, answer_tokens: int) -> tuple[float, float]:
        """Tokens a second for the prompts, and for the answers while all streams are generating."""
        events: queue.SimpleQueue[tuple[float, Chunk | Exception]] = queue.SimpleQueue()
        sampling = Sampling(temperature=0, max_tokens=answer_tokens, ignore_eos=True)
        started = time.perf_counter()
        for _ in range(streams):
            self._first_token = (self._first_token + 1) % max(self._tokens)
            prompt = [self._first_token, *self._tokens[: prompt_tokens - 1]]
            self._provider.submit(Request(prompt, sampling), lambda event: events.put((time.perf_counter(), event)))
        times = []
        for _ in range(streams * answer_tokens):  # without speculation, a chunk is a token
            at, event = events.get()
            if isinstance(event, Exception):
                raise event
            times.append(at)
        # Each stream's first token ends its prefill, and all later ones are decoding.
        prefill = streams * prompt_tokens / (times[streams - 1] - started)
        return prefill, (len(times) - streams) / max(times[-1] - times[streams - 1], 1e-9)


def _speeds(provider: Provider, tokens: list[int], streams: int, rounds: int) -> dict[str, Any]:
    if provider.info.max_seq_len < _SHORTEST_CONTEXT:
        raise BadInputError("max_seq_len is too short to measure.", f"Use `--max-seq-len {_SHORTEST_CONTEXT}` or more.")
    stopwatch = _Stopwatch(provider, tokens)
    prompt_tokens = min(PROMPT_TOKENS, provider.info.max_seq_len - ANSWER_TOKENS)
    stopwatch.run(1, 8, 2)
    single, batched = [], []
    for number in range(rounds):
        output.say(f"Measuring speed, round {number + 1} of {rounds}...")
        single.append(stopwatch.run(1, prompt_tokens, ANSWER_TOKENS))
        if streams > 1:
            batched.append(stopwatch.run(streams, 2, ANSWER_TOKENS)[1])
    return {
        "prompt_tokens": prompt_tokens,
        "prefill_tokens_per_second": statistics.median(rates[0] for rates in single),
        "decode_tokens_per_second": statistics.median(rates[1] for rates in single),
        "streams": streams,
        "batched_decode_tokens_per_second": statistics.median(batched) if batched else None,
    }


def _print(report: dict[str, Any]) -> None:
    rows = [
        (f"Prefill, {report['prompt_tokens']} tokens", f"{report['prefill_tokens_per_second']:.1f} tokens/s"),
        ("Decode, 1 stream", f"{report['decode_tokens_per_second']:.1f} tokens/s"),
    ]
    if batched := report["batched_decode_tokens_per_second"]:
        rows.append((f"Decode, {report['streams']} streams", f"{batched:.1f} tokens/s"))
    rows.append(("Peak resident memory", format_bytes(report["peak_resident_bytes"])))
    if quality := report["quality"]:
        change = quality["perplexity"] / quality["reference_perplexity"] - 1
        rows.append((f"Mean KL from unquantized, {quality['tokens']} tokens", f"{quality['kl']:.4f}"))
        rows.append(("Perplexity", f"{quality['perplexity']:.2f} ({change:+.1%} from unquantized)"))
    output.print_table(rows)


def _run_in(build: Build, distribution: Distribution, options: dict[str, object]) -> None:
    """Runs the benchmark inside a built environment, which prints its own results and errors."""
    call = launching.invocation(
        distribution.model_copy(update={"server": ServerConfig()}), build, {"bench": options, "tied": True}
    )
    with call.spawn(True, None) as process:
        if code := process.wait():
            raise SystemExit(code if code > 0 else UserError.exit_code)


def measured_elsewhere(distribution: Distribution, options: dict[str, object]) -> bool:
    """Whether it has an environment of its own, in which the benchmark has now run and printed its results."""
    if distribution.provider.type != "reference":
        raise BadInputError(
            f"{distribution.name} uses the {distribution.provider.type} provider.",
            "Only the bundled engine can be measured.",
        )
    if build := building.ready_build(distribution):
        _run_in(build, distribution, options)
    return build is not None


def without_speculation(distribution: Distribution) -> Distribution:
    """What speculation gains depends on the text, so the plain rate is the one to compare."""
    return with_answers(distribution, {"speculation": "none", "draft_model": None})


def config_of(distribution: Distribution) -> ReferenceConfig:
    assert isinstance(distribution.provider, ReferenceConfig)
    return distribution.provider


def prose_tokens(config: ReferenceConfig) -> list[int]:
    from llama_wizard.providers.reference.quantizer import quality

    return quality.tokenize(config, resources.files("llama_wizard.templates").joinpath("prose.txt").read_text("utf-8"))


def measure_speeds(distribution: Distribution, rounds: int) -> dict[str, Any]:
    """Loads the model, and has let go of it on return."""
    config = config_of(distribution)
    with running(distribution, attach=False) as provider:
        if provider.info.task:
            raise wrong_task(provider.info, "be measured by the speed of its answers")
        speeds = _speeds(provider, prose_tokens(config), config.max_batch_size, rounds)
        return {"model": config.model, "summary": provider.info.summary, **speeds}


def run_benchmark(distribution: Distribution, rounds: int, with_quality: bool, as_json: bool) -> None:
    if measured_elsewhere(distribution, {"rounds": rounds, "with_quality": with_quality, "as_json": as_json}):
        return
    from llama_wizard.providers.reference.quantizer import quality

    distribution = without_speculation(distribution)
    config = config_of(distribution)
    measured = measure_speeds(distribution, rounds)
    measured |= {"peak_resident_bytes": hardware.peak_resident_bytes(os.getpid()), "quality": None}
    if with_quality:
        gc.collect()  # frees the weights before they are loaded again
        with output.TerminalReporter() as reporter:
            try:
                measured["quality"] = asdict(quality.measure(config, prose_tokens(config), reporter))
            except MachineError as error:  # the unquantized model may not fit, and the speeds still stand
                reporter.warn(f"Accuracy was not measured. {error.problem}")
    (output.print_json if as_json else _print)(measured)
