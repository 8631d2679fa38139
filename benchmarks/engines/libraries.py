"""llama.cpp and transformers, through the workers that host them."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.engines.base import Setup
from benchmarks.processes import Command, failure, running
from benchmarks.timing import Stream
from benchmarks.workload import Prompt


@dataclass(frozen=True)
class Worker:
    process: subprocess.Popen[bytes]
    log: Path

    def generate(self, prompts: Sequence[Prompt], tokens: int) -> list[Stream]:
        arrivals = self._call("generate", [prompt.tokens for prompt in prompts], tokens)
        return [Stream(0, arrivals, len(arrivals)) for _ in prompts]

    def save_logits(self, tokens: list[int], file: Path) -> None:
        self._call("save_logits", tokens, str(file))

    def receive(self) -> Any:
        assert self.process.stdout
        if line := self.process.stdout.readline():
            return json.loads(line)
        raise failure("A peer stopped", self.log)

    def _call(self, *request: object) -> Any:
        assert self.process.stdin
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        self.process.stdin.flush()
        return self.receive()


@contextmanager
def _worker(command: Command, log: Path) -> Iterator[Worker]:
    with running(command, log, piped=True) as process:
        worker = Worker(process, log)
        worker.receive()  # sent once the model has loaded
        yield worker


def llama_cpp(setup: Setup, quantization: str, *, flash: bool) -> AbstractContextManager[Worker]:
    workspace = setup.workspace
    program = (workspace.llama_cpp_python(), "-m", "benchmarks.workers.llama_cpp_host")
    arguments = (workspace.gguf(setup.model, quantization), setup.threads, int(flash))
    return _worker([*program, *arguments], workspace.log(f"llama.cpp-{quantization}"))


def transformers(setup: Setup, dtype: str) -> AbstractContextManager[Worker]:
    program = (sys.executable, "-m", "benchmarks.workers.transformers_host")
    return _worker([*program, setup.folder, setup.threads, dtype], setup.workspace.log("transformers"))
