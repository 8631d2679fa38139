"""Loads a real server with mixed traffic, then compares its throughput with the bare engine's.

    python -m benchmarks.load

Prints JSON, and exits with 1 if a target is missed. The throughput needs an otherwise idle machine.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil

from benchmarks.engines.client import wait_until_ready
from benchmarks.processes import BenchmarkError, free_port, running, say
from benchmarks.traffic import Call, fault_in, mixed_calls, send

LEAST_THROUGHPUT = 0.9
MOST_GROWTH = 0.03
_PROMPT_TOKENS, _ANSWER_TOKENS, _CONTEXT = 4, 32, 256


def _metrics(port: int) -> dict[str, float]:
    _, reply = asyncio.run(send(port, Call("whole", "/metrics", b"")))
    return {name: float(value) for name, value in re.findall(r"^llama_wizard_(\S+) (\S+)$", reply.decode(), re.M)}


async def _soak(port: int, server: psutil.Process, calls: list[Call], clients: int) -> dict[str, Any]:
    waiting, resident = iter(calls), []
    statuses: Counter[str] = Counter()
    faults: Counter[str] = Counter()

    async def client() -> None:
        for call in waiting:
            try:
                status, reply = await send(port, call)
                statuses[f"{call.kind} {status or 'unanswered'}"] += 1
                if fault := fault_in(call, status, reply):
                    faults[fault] += 1
            except OSError as error:
                faults["a request hung" if isinstance(error, TimeoutError) else f"a connection failed: {error}"] += 1
                return
            resident.append(server.memory_info().rss)
            if len(resident) % 200 == 0:
                say(f"{len(resident)} of {len(calls)} requests")

    started = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    # The first quarter fills the KV cache and builds the grammar's index.
    quarter = max(len(resident) // 4, 1)
    early, late = (statistics.median(part or [0]) for part in (resident[quarter : 2 * quarter], resident[-quarter:]))
    return {
        "seconds": round(time.perf_counter() - started, 1),
        "statuses": dict(sorted(statuses.items())),
        "faults": dict(faults),
        "resident_bytes": {"second_quarter": int(early), "last_quarter": int(late)},
    }


def _settled_metrics(port: int) -> dict[str, float]:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        metrics = _metrics(port)
        if not (metrics["kv_blocks_used"] or metrics["answers_under_way"]):
            break
        time.sleep(0.1)
    return metrics


async def _through_http(port: int, prompts: list[list[int]]) -> None:
    options = {"max_tokens": _ANSWER_TOKENS, "temperature": 1, "ignore_eos": True, "stream": True}
    bodies = (json.dumps({"prompt": prompt, "seed": seed, **options}).encode() for seed, prompt in enumerate(prompts))
    calls = [Call("whole", "/v1/completions", body) for body in bodies]
    for call, answer in zip(calls, await asyncio.gather(*(send(port, call) for call in calls)), strict=True):
        if fault := fault_in(call, *answer):
            raise BenchmarkError(fault)


def _throughput(port: int, settings: dict[str, Any], clients: int, rounds: int) -> dict[str, Any]:
    """Both do the same work in turns, so that a change in the machine's speed falls on both."""
    from llama_wizard.generation import Sampling
    from llama_wizard.providers.reference.assembly import assemble
    from llama_wizard.providers.reference.config import ReferenceConfig
    from llama_wizard.providers.reference.engine.loop import Engine
    from llama_wizard.providers.reference.engine.speculation import Speculator
    from llama_wizard.providers.registry import LoggingReporter

    parts = assemble(ReferenceConfig(**settings), LoggingReporter())
    engine, chance = Engine(parts.loaded, parts.limits, speculator=Speculator()), random.Random(0)

    def bare(prompts: list[list[int]]) -> None:
        for seed, prompt in enumerate(prompts):
            sampling = Sampling(max_tokens=_ANSWER_TOKENS, temperature=1, seed=seed)
            engine.add(prompt, sampling.over(parts.text.defaults))
        while engine.has_work:
            engine.step()

    ways = {"engine": bare, "http": lambda prompts: asyncio.run(_through_http(port, prompts))}
    rates: dict[str, list[float]] = {way: [] for way in ways}
    bare([[5, 6]] * parts.limits.max_batch_size)  # the server is warm already
    for number in range(rounds):
        say(f"Throughput, round {number + 1} of {rounds}")
        prompts = [[chance.randrange(10, 250) for _ in range(_PROMPT_TOKENS)] for _ in range(clients)]
        for way in sorted(ways, reverse=number % 2 == 1):
            started = time.perf_counter()
            ways[way](prompts)
            rates[way].append(round(clients * _ANSWER_TOKENS / (time.perf_counter() - started), 1))
    ratios = [http / own for http, own in zip(rates["http"], rates["engine"], strict=True)]
    return {"tokens_per_second": rates, "ratio": round(statistics.median(ratios), 3)}


def _misses(report: dict[str, Any]) -> list[str]:
    resident = report["resident_bytes"]
    checks = {
        "every request is answered as it should be": not report["faults"],
        "the server logs no failure": not report["logged_failures"],
        "every KV block is free": not (report["kv_blocks_used"] or report["answers_under_way"]),
        "memory is flat": resident["last_quarter"] <= resident["second_quarter"] * (1 + MOST_GROWTH),
        "HTTP keeps the engine's throughput": report.get("ratio", 1) >= LEAST_THROUGHPUT,
    }
    return [target for target, is_met in checks.items() if not is_met]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--max-batch-size", type=int, default=16)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5, help="of the throughput comparison; 0 leaves it out")
    options = parser.parse_args()
    settings = {"model": options.model, "max_seq_len": _CONTEXT, "max_batch_size": options.max_batch_size}
    settings |= {"threads": options.threads} if options.threads else {}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items() if name != "model"]

    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "server.log")
        with running(
            [sys.executable, "-m", "llama_wizard", "serve", options.model, "--port", port, *flags], log
        ) as server:
            wait_until_ready(f"http://127.0.0.1:{port}/health", server, log)
            calls = mixed_calls(options.requests, options.model)
            report = asyncio.run(_soak(port, psutil.Process(server.pid), calls, options.clients))
            metrics = _settled_metrics(port)
            report |= {name: int(metrics[name]) for name in ("kv_blocks_used", "answers_under_way")}
            report["cancelled_answers"] = int(metrics['answers_total{outcome="cancelled"}'])
            if options.rounds:
                report |= _throughput(port, settings, options.clients, options.rounds)
        report["logged_failures"] = len(re.findall("Traceback|A request failed", log.read_text()))
    report["missed"] = _misses(report)
    print(json.dumps(report, indent=2))
    return 1 if report["missed"] else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchmarkError as error:
        sys.exit(str(error))
