"""Ollama, through a private server."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from benchmarks.engines.base import Setup
from benchmarks.engines.client import concurrently, events, wait_until_ready
from benchmarks.processes import free_port, run, running
from benchmarks.timing import Stream
from benchmarks.workload import Prompt
from benchmarks.workspace import Workspace, slug


@dataclass(frozen=True)
class Ollama:
    url: str
    pid: int
    model: str
    options: dict[str, int]

    def generate(self, prompts: Sequence[Prompt], tokens: int) -> list[Stream]:
        return concurrently(lambda prompt: self._stream(prompt, tokens), prompts)

    def seconds_to_first_token(self, prompt: Prompt) -> float:
        """With the server already up, as it is for its users. The model is left unloaded again."""
        seconds = self._stream(prompt, 1).first_token_seconds
        list(events(f"{self.url}/api/generate", {"model": self.model, "keep_alive": 0}))
        while any(event["models"] for _, event in events(f"{self.url}/api/ps")):
            time.sleep(0.1)
        return seconds

    def _stream(self, prompt: Prompt, tokens: int) -> Stream:
        options = {**self.options, "num_predict": tokens, "temperature": 0, "top_k": 1, "repeat_penalty": 1}
        body = {"model": self.model, "prompt": prompt.text, "raw": True, "options": options}
        sent = time.perf_counter()
        *steps, (ended, summary) = events(f"{self.url}/api/generate", body)
        arrivals = [arrived for arrived, _ in steps]
        if summary["done_reason"] == "stop" or not arrivals:  # the end token takes a step, and has no text
            arrivals.append(ended)
        return Stream(sent, arrivals, summary.get("eval_count", len(arrivals)))


@contextmanager
def _server(workspace: Workspace, settings: dict[str, str]) -> Iterator[tuple[dict[str, str], int]]:
    home, port = workspace.root / "ollama-home", free_port()
    home.mkdir(parents=True, exist_ok=True)
    env = {
        "HOME": str(home),
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_HOST": f"http://127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_KEEP_ALIVE": "-1",
        **settings,
    }
    log = workspace.log(f"ollama-{settings.get('OLLAMA_NUM_PARALLEL', 'import')}")
    with running([workspace.ollama(), "serve"], log, env) as server:
        wait_until_ready(f"{env['OLLAMA_HOST']}/api/version", server, log)
        yield env, server.pid


def _imported(setup: Setup, quantization: str) -> str:
    """The model's name in Ollama. A server of its own imports it, so no measured one pays for that."""
    workspace, name = setup.workspace, f"{slug(setup.model)[-60:].strip('-._')}:{quantization}".lower()
    gguf = workspace.gguf(setup.model, quantization)
    modelfile, done = gguf.with_suffix(".modelfile"), workspace.root / "ollama-home" / f"{gguf.stem}.imported"
    if not done.exists():
        modelfile.write_text(f'FROM "{gguf}"\n')
        with _server(workspace, {}) as (env, _):
            run([workspace.ollama(), "create", name, "-f", modelfile], workspace.log("ollama-create"), env)
        done.touch()
    return name


@contextmanager
def serve(setup: Setup, quantization: str, *, context: int, streams: int, flash: bool) -> Iterator[Ollama]:
    name = _imported(setup, quantization)
    settings = {"OLLAMA_NUM_PARALLEL": str(streams), "OLLAMA_FLASH_ATTENTION": str(int(flash))}
    with _server(setup.workspace, settings) as (env, pid):
        yield Ollama(env["OLLAMA_HOST"], pid, name, {"num_ctx": context, "num_thread": setup.threads})
