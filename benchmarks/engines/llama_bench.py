"""Any build of llama.cpp or of a fork, through its `llama-bench` program, which times itself."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.processes import BenchmarkError, Command, failure, running


@dataclass(frozen=True)
class LlamaBench:
    """Rates are in tokens a second. Each one starts the program anew, and leaves out its loading."""

    program: Path
    gguf: Path
    threads: int
    log: Path
    usage: str  # what `--help` printed, since the forks' options differ

    def prefill(self, tokens: int, repetitions: int = 1) -> float:
        return self._rate("-p", tokens, "-n", 0, "-r", repetitions)

    def decode(self, tokens: int, depth: int = 0) -> float:
        """After `depth` tokens of context."""
        if not depth:
            return self._rate("-p", 0, "-n", tokens, "-r", 1)
        if "--n-depth" in self.usage:
            return self._rate("-p", 0, "-n", tokens, "-d", depth, "-r", 1)
        return self._rate("-p", 0, "-n", 0, "-gp", f"{depth},{tokens}", "-r", 1)

    def _rate(self, *test: str | int) -> float:
        common: Command = [self.program, "-m", self.gguf, "-t", self.threads, "-ngl", 0, "-o", "json"]
        with running([*common, *tuning(self.usage), *test], self.log, piped=True) as process:
            printed = process.communicate()[0].decode(errors="replace")
        if process.returncode or '"samples_ts"' not in printed:
            raise failure(f"{self.program} gave no result", self.log)
        # Some builds print progress lines among their JSON.
        samples, _ = json.JSONDecoder().raw_decode(printed.partition('"samples_ts":')[2].lstrip())
        return float(median(samples))


def tuning(usage: str) -> list[str]:
    """ik_llama.cpp is fastest when it repacks the weights as it loads them."""
    return ["-rtr", "1"] if "--run-time-repack" in usage else []


def read_usage(program: Path, log: Path) -> str:
    if not program.is_file():
        raise BenchmarkError(f"There is no program at {program}. Give --llama-bench the path of a built llama-bench.")
    with running([program, "--help"], log, piped=True) as process:
        usage = process.communicate()[0].decode(errors="replace")
    if "--n-prompt" not in usage:
        raise BenchmarkError(f"{program} is not a llama-bench: its --help lists no --n-prompt.")
    return usage
