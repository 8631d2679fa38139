"""llama-wizard, through the commands that its users run."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.engines.base import FULL_CONTEXT, STREAMS, Setup
from benchmarks.engines.client import concurrently, events, wait_until_ready
from benchmarks.processes import failure, free_port, running
from benchmarks.timing import Stream
from benchmarks.workload import Prompt

_LLAMA = Path(sys.executable).with_name("llama")


@dataclass(frozen=True)
class Ours:
    url: str
    pid: int

    def generate(self, prompts: Sequence[Prompt], tokens: int) -> list[Stream]:
        return concurrently(lambda prompt: self._stream(prompt, tokens, ignore_eos=True), prompts)

    def answer(self, prompts: Sequence[Prompt], tokens: int) -> list[Stream]:
        """Stops at the end token: what follows one tends to repeat, which would flatter speculation."""
        return concurrently(lambda prompt: self._stream(prompt, tokens, ignore_eos=False), prompts)

    def _stream(self, prompt: Prompt, tokens: int, *, ignore_eos: bool) -> Stream:
        body = {
            "prompt": prompt.tokens,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": ignore_eos,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sent = time.perf_counter()
        *steps, (_, summary) = events(f"{self.url}/v1/completions", body)
        return Stream(sent, [arrived for arrived, _ in steps], summary["usage"]["completion_tokens"])


def _flags(setup: Setup, quantization: str) -> list[str | int]:
    return [
        *("--quantization", quantization, "--device", "cpu"),
        *("--max-seq-len", FULL_CONTEXT, "--threads", setup.threads),
    ]


@contextmanager
def serve(
    setup: Setup,
    quantization: str,
    *,
    streams: int = STREAMS,
    speculation: str = "none",
    draft_model: str | None = None,
    home: Path | None = None,
) -> Iterator[Ours]:
    port = free_port()
    command: list[str | int | Path] = [_LLAMA, "serve", setup.model, *_flags(setup, quantization)]
    command += ["--max-batch-size", streams, "--speculation", speculation, "--port", port]
    if draft_model:
        command += ["--draft-model", draft_model]
    env = {"LLAMA_WIZARD_HOME": str(home or setup.workspace.home)}
    variant = (quantization, streams, speculation, draft_model and "draft")
    url, log = f"http://127.0.0.1:{port}", setup.workspace.log("-".join(map(str, filter(None, variant))))
    with running(command, log, env) as server:
        wait_until_ready(f"{url}/health", server, log)
        yield Ours(url, server.pid)


def seconds_to_first_token(setup: Setup, question: str) -> float:
    """From starting `llama run` to the first byte of its answer."""
    command: list[str | int | Path] = [_LLAMA, "run", setup.model, question, *_flags(setup, "fp8")]
    command += ["--max-tokens", 1, "--temperature", 0]
    log, started = setup.workspace.log("run"), time.perf_counter()
    with running(command, log, {"LLAMA_WIZARD_HOME": str(setup.workspace.home)}, piped=True) as process:
        assert process.stdin and process.stdout
        process.stdin.close()  # `llama run` reads piped input to its end
        first_byte = process.stdout.read(1)
        seconds = time.perf_counter() - started
        if process.wait() or not first_byte:
            raise failure("`llama run` gave no answer", log)
    return seconds
